//! Failures as libfabric's numbers, with Weftline's own words for `fi_cq_strerror` and the terminal.

use std::ffi::CStr;
use std::fmt::Display;

use weftline::Fault;

use crate::abi::*;
use crate::boundary::{Errno, copy_text_out};

/// Set in `prov_errno` when `err_data` is a C string.
const HAS_TEXT: c_int = 1 << 16;

#[derive(Clone)]
pub struct Failure {
    pub errno: Errno,
    /// Empty for a failure that is routine.
    pub reason: String,
}

impl From<Fault> for Errno {
    #[cold]
    fn from(fault: Fault) -> Self {
        Self(match fault {
            Fault::Cancelled => FI_ECANCELED,
            Fault::Truncated => FI_ETRUNC,
            Fault::TooLong => FI_EMSGSIZE,
            Fault::PeerFailed => FI_EHOSTUNREACH,
            Fault::PeerClosing | Fault::Withdrawn => FI_ECONNRESET,
            Fault::BadKey => FI_EKEYREJECTED,
            Fault::OutOfBounds | Fault::Forbidden => FI_EACCES,
            Fault::Misaligned | Fault::Invalid => FI_EINVAL,
            _ => FI_EIO,
        })
    }
}

impl Failure {
    pub fn new(errno: c_int, reason: impl Display) -> Self {
        Self { errno: Errno(errno), reason: reason.to_string() }
    }

    pub fn provider_errno(&self, with_reason: bool) -> c_int {
        self.errno.0 | if with_reason && !self.reason.is_empty() { HAS_TEXT } else { 0 }
    }

    pub fn error_data(&self) -> Vec<u8> {
        if self.reason.is_empty() { Vec::new() } else { [self.reason.as_bytes(), &[0]].concat() }
    }
}

/// Tells the user what a bare number cannot. No MPI shows a provider's own account of a failure.
pub fn complain(errno: c_int, what: impl Display) -> Errno {
    weftline::LogLine::complain(what);
    Errno(errno)
}

/// Gives an error entry its data: in the caller's buffer if it supplied one, else by pointing at `data`.
///
/// # Safety
/// From version 1.5 on, `buffer` is valid for `len` bytes.
pub unsafe fn hand_over(
    data: &mut [u8],
    is_text: bool,
    api_version: u32,
    buffer: &mut *mut c_void,
    len: &mut usize,
) {
    // Before 1.5 the entry had no length, so `len` is not the caller's memory.
    let has_len = api_version >= version(1, 5);
    if has_len && *len > 0 && !buffer.is_null() {
        *len = data.len().min(*len);
        if let Some(last) = data[..*len].last_mut().filter(|_| is_text) {
            *last = 0;
        }
        // SAFETY: promised by the caller.
        unsafe { buffer.cast::<u8>().copy_from(data.as_ptr(), *len) };
    } else {
        *buffer = if data.is_empty() { std::ptr::null_mut() } else { data.as_mut_ptr().cast() };
        if has_len {
            *len = data.len();
        }
    }
}

/// `fi_cq_strerror` and `fi_eq_strerror`.
pub unsafe extern "C" fn describe<Queue>(
    _queue: *mut Queue,
    provider_errno: c_int,
    data: *const c_void,
    buffer: *mut c_char,
    room: usize,
) -> *const c_char {
    let text = match provider_errno & !HAS_TEXT {
        // SAFETY: the caller passes an entry's `err_data`, which this bit says is a C string.
        _ if provider_errno & HAS_TEXT != 0 && !data.is_null() => unsafe { CStr::from_ptr(data.cast()) },
        FI_ETRUNC => c"the message is longer than the buffer",
        FI_ENOMSG => c"no message matches",
        FI_ECONNREFUSED => c"the connection was refused",
        _ => c"the operation failed; the entry's err_data has the reason",
    };
    // SAFETY: the caller's contract.
    unsafe { copy_text_out(text.to_bytes(), buffer, room) };
    if buffer.is_null() || room == 0 { text.as_ptr() } else { buffer }
}
