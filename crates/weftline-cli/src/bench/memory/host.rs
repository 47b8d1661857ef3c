//! Memory that the CPU can use.

use anyhow::Result;
use weftline::{Key, Region};

use crate::bench::buffer::Memory;
use crate::bench::pages::Pages;

pub struct Heap {
    start: *mut u8,
    _pages: Pages,
}

impl Heap {
    pub fn new(len: usize) -> Result<Self> {
        let mut pages = Pages::zeroed(len)?;
        Ok(Self { start: pages.as_mut_ptr(), _pages: pages })
    }
}

impl Memory for Heap {
    fn start(&self) -> *mut u8 {
        self.start
    }
}

impl Memory for Region {
    fn start(&self) -> *mut u8 {
        self.as_ptr()
    }

    fn key(&self) -> Option<Key> {
        Some(self.key())
    }
}
