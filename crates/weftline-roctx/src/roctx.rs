//! The functions of `roctx.h`, version 4.1. Each message is null or a C string.

use std::ffi::{c_char, c_int};

use weftline_trace::{self as trace, RangeId};

use crate::{bytes_of, level};

#[unsafe(no_mangle)]
extern "C" fn roctx_version_major() -> u32 {
    4
}

#[unsafe(no_mangle)]
extern "C" fn roctx_version_minor() -> u32 {
    1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn roctxMarkA(message: *const c_char) {
    // SAFETY: as `roctx.h` requires.
    trace::mark(unsafe { bytes_of(message) });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn roctxRangePushA(message: *const c_char) -> c_int {
    // SAFETY: as `roctx.h` requires.
    level(Some(trace::push_range(unsafe { bytes_of(message) })))
}

#[unsafe(no_mangle)]
extern "C" fn roctxRangePop() -> c_int {
    level(trace::pop_range())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn roctxRangeStartA(message: *const c_char) -> u64 {
    // SAFETY: as `roctx.h` requires.
    trace::start_range(unsafe { bytes_of(message) }).0
}

#[unsafe(no_mangle)]
extern "C" fn roctxRangeStop(id: u64) {
    trace::stop_range(RangeId(id));
}
