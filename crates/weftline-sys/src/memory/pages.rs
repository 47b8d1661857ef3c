//! Whole pages that belong to this process.

use std::io;
use std::ops::{Deref, DerefMut};
use std::slice;

use super::Mapping;

/// Bytes that start at a page and share no page with anything else.
#[derive(Debug)]
pub struct Pages {
    mapping: Mapping,
    len: usize,
}

impl Pages {
    /// Maps `len` zeros.
    pub fn zeroed(len: usize) -> io::Result<Self> {
        Ok(Self { mapping: Mapping::zeros(len.max(1))?, len })
    }
}

impl Deref for Pages {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is ours alone, and holds `len` bytes.
        unsafe { slice::from_raw_parts(self.mapping.start().as_ptr(), self.len) }
    }
}

impl DerefMut for Pages {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.mapping.start().as_ptr(), self.len) }
    }
}
