//! What a C caller expects from its C library: error numbers, and memory that it can `free`.

use std::ffi::{c_int, c_void};
use std::io;

#[cfg(windows)]
use windows_sys::Win32::System::Memory::{GetProcessHeap, HEAP_ZERO_MEMORY, HeapAlloc, HeapFree};

/// The `errno` for an error of the system's.
#[cfg(unix)]
pub fn errno_of(error: &io::Error) -> Option<c_int> {
    error.raw_os_error()
}

/// The `errno` for an error of the system's, whose own numbers are others.
#[cfg(windows)]
pub fn errno_of(error: &io::Error) -> Option<c_int> {
    use io::ErrorKind::*;
    error.raw_os_error().map(|_| match error.kind() {
        AddrInUse => libc::EADDRINUSE,
        AddrNotAvailable => libc::EADDRNOTAVAIL,
        ConnectionRefused => libc::ECONNREFUSED,
        ConnectionReset => libc::ECONNRESET,
        HostUnreachable | NetworkUnreachable => libc::EHOSTUNREACH,
        InvalidInput => libc::EINVAL,
        OutOfMemory => libc::ENOMEM,
        PermissionDenied => libc::EACCES,
        TimedOut => libc::ETIMEDOUT,
        _ if crate::descriptor::is_exhausted(error) => libc::EMFILE,
        _ => libc::EIO,
    })
}

/// Zeros that are aligned for any C type, or null.
#[cfg(unix)]
pub fn allocate(len: usize) -> *mut c_void {
    // SAFETY: it has no preconditions.
    unsafe { libc::calloc(1, len) }
}

/// Zeros that are aligned for any C type, or null. They are on the heap that Microsoft's C library uses.
#[cfg(windows)]
pub fn allocate(len: usize) -> *mut c_void {
    // SAFETY: it has no preconditions.
    unsafe { HeapAlloc(GetProcessHeap(), HEAP_ZERO_MEMORY, len) }
}

/// # Safety
/// It is null, or from [`allocate`] or that library's `malloc`, and is not used again.
#[cfg(windows)]
pub unsafe fn free(memory: *mut c_void) {
    // SAFETY: as the caller says.
    unsafe { HeapFree(GetProcessHeap(), 0, memory) };
}
