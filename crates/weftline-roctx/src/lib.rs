//! The library that `weftline trace` injects, so that a program's ROCTX and NVTX ranges need no rebuild.
//!
//! It is preloaded for ROCTX, and NVTX loads it through `NVTX_INJECTION64_PATH`. Its file is
//! `libweftline_roctx.so`, but its SONAME is AMD's: keep it out of the folders that `ldconfig` scans.

mod gpu;
mod nvtx;
mod roctx;

use std::ffi::{CStr, c_char, c_int};

/// # Safety
/// `text` is null, or a C string that outlives the result.
unsafe fn bytes_of<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: as the caller says.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

/// A range's level as both interfaces return it: from 0, or negative if there is no range.
fn level(depth: Option<u32>) -> c_int {
    depth.map_or(-1, |depth| depth.try_into().unwrap_or(c_int::MAX))
}
