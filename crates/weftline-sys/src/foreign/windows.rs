//! On Windows, where nothing is found.

use std::io;

use crate::descriptor::OwnedFd;

/// It fails.
pub fn copy_descriptor(_pid: u32, _descriptor: u32) -> io::Result<OwnedFd> {
    Err(crate::windows::linux_only())
}

/// It never changes.
pub fn library_loads() -> u64 {
    0
}

/// None are listed.
pub fn loaded_libraries() -> Vec<String> {
    Vec::new()
}
