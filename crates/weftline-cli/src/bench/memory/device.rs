//! Memory on a GPU.

use std::cell::RefCell;

use anyhow::Result;
use weftline::device::DeviceBuffer;

use crate::bench::buffer::Memory;

impl Memory for RefCell<DeviceBuffer> {
    fn start(&self) -> *mut u8 {
        self.borrow().as_ptr()
    }

    fn on_host(&self) -> bool {
        false
    }

    unsafe fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        Ok(self.borrow_mut().write(offset, bytes)?)
    }

    unsafe fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        Ok(self.borrow().read(offset, bytes)?)
    }
}
