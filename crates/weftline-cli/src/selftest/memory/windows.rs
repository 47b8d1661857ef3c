//! Windows can neither fork nor replace pages in place. The checks still run, since the other side may be on Linux.

use anyhow::Result;
use weftline::PageBuffer;

pub const IDLE_SHELL: [&str; 3] = ["cmd", "/c", "exit"];

pub fn replace_pages(_: &mut PageBuffer, _way: usize) -> Result<bool> {
    Ok(false)
}

pub struct Fork;

impl Fork {
    pub unsafe fn expecting(_: *const u8, _: &[u8]) -> Result<Self> {
        Ok(Self)
    }

    pub fn wait(self) -> Result<bool> {
        Ok(true)
    }
}
