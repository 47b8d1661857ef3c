//! Error codes, and the text that goes with the latest failure.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};

use weftline::{Error, Fault, GroupFault};

/// `WEFTLINE_OK`, or why a call failed. The numbers never change, and later releases may add more.
pub type weftline_status = c_int;

/// Success.
pub const WEFTLINE_OK: weftline_status = 0;
/// An argument is wrong, or passes a limit.
pub const WEFTLINE_INVALID: weftline_status = 1;
/// The time ran out. With a timeout of 0: nothing is ready.
pub const WEFTLINE_TIMED_OUT: weftline_status = 2;
/// The operation was cancelled in time.
pub const WEFTLINE_CANCELLED: weftline_status = 3;
/// The message was longer than the buffer, which holds its start.
pub const WEFTLINE_TRUNCATED: weftline_status = 4;
/// The peer died, closed its endpoint, or cannot be reached. Other peers are unharmed.
pub const WEFTLINE_PEER_FAILED: weftline_status = 5;
/// The peer would not, or could no longer, do its part.
pub const WEFTLINE_REFUSED: weftline_status = 6;
/// The peer has no region with this key.
pub const WEFTLINE_BAD_KEY: weftline_status = 7;
/// The range is outside the region.
pub const WEFTLINE_OUT_OF_BOUNDS: weftline_status = 8;
/// The region's rights do not allow the access.
pub const WEFTLINE_FORBIDDEN: weftline_status = 9;
/// No listener let us in.
pub const WEFTLINE_CANNOT_CONNECT: weftline_status = 10;
/// The operating system refused something.
pub const WEFTLINE_SYSTEM: weftline_status = 11;
/// GPU memory could not be used.
pub const WEFTLINE_DEVICE: weftline_status = 12;
/// A setting is wrong.
pub const WEFTLINE_BAD_SETTING: weftline_status = 13;
/// Some bytes or text are not an address.
pub const WEFTLINE_BAD_ADDRESS: weftline_status = 14;
/// A bug in Weftline.
pub const WEFTLINE_INTERNAL: weftline_status = 15;
/// The endpoint, the listener or the server has been closed.
pub const WEFTLINE_CLOSED: weftline_status = 16;
/// The peer has no stream listener, or no server, at this port.
pub const WEFTLINE_NOT_LISTENING: weftline_status = 17;
/// The peer's listener or server has as many streams or requests waiting as it may.
pub const WEFTLINE_OVERLOADED: weftline_status = 18;
/// The server failed the call, or freed its request unanswered.
pub const WEFTLINE_CALL_FAILED: weftline_status = 19;
/// The stream can carry no more in this direction.
pub const WEFTLINE_STREAM_CLOSED: weftline_status = 20;
/// The wait's time ran out, and the call, the transfer or the collective is still going on.
pub const WEFTLINE_IN_PROGRESS: weftline_status = 21;
/// Two ranks of a group made calls that do not fit together.
pub const WEFTLINE_MISMATCH: weftline_status = 22;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Keeps `text` for `weftline_last_error`.
#[cold]
pub(crate) fn fail(status: weftline_status, text: String) -> weftline_status {
    let text = CString::new(text.replace('\0', "\\0")).unwrap_or_default();
    // It is gone while a thread's destructors run.
    let _ = LAST_ERROR.try_with(|last| last.replace(text));
    status
}

#[cold]
pub(crate) fn report(error: &Error) -> weftline_status {
    fail(status_of(error), error.to_string())
}

fn status_of(error: &Error) -> weftline_status {
    match error {
        Error::TimedOut => WEFTLINE_TIMED_OUT,
        Error::Cancelled => WEFTLINE_CANCELLED,
        Error::Truncated { .. } => WEFTLINE_TRUNCATED,
        Error::PeerFailed { .. } => WEFTLINE_PEER_FAILED,
        Error::Refused { fault, .. } => match fault {
            Fault::BadKey => WEFTLINE_BAD_KEY,
            Fault::OutOfBounds => WEFTLINE_OUT_OF_BOUNDS,
            Fault::Forbidden => WEFTLINE_FORBIDDEN,
            Fault::Misaligned => WEFTLINE_INVALID,
            Fault::Device => WEFTLINE_DEVICE,
            _ => WEFTLINE_REFUSED,
        },
        Error::Group { fault, .. } => match fault {
            GroupFault::Mismatch => WEFTLINE_MISMATCH,
            GroupFault::TimedOut => WEFTLINE_TIMED_OUT,
            GroupFault::Aborted => WEFTLINE_CANCELLED,
            _ => WEFTLINE_PEER_FAILED,
        },
        Error::Connect { .. } => WEFTLINE_CANNOT_CONNECT,
        Error::System { .. } => WEFTLINE_SYSTEM,
        Error::Device(_) => WEFTLINE_DEVICE,
        Error::Config(_) => WEFTLINE_BAD_SETTING,
        Error::Address(_) => WEFTLINE_BAD_ADDRESS,
        Error::Closed => WEFTLINE_CLOSED,
        Error::NotListening { .. } => WEFTLINE_NOT_LISTENING,
        Error::Overloaded { .. } => WEFTLINE_OVERLOADED,
        Error::CallFailed { .. } => WEFTLINE_CALL_FAILED,
        Error::StreamClosed { .. } => WEFTLINE_STREAM_CLOSED,
        _ => WEFTLINE_INVALID,
    }
}

/// A few words for a status. The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn weftline_strerror(status: weftline_status) -> *const c_char {
    let text: &CStr = match status {
        WEFTLINE_OK => c"success",
        WEFTLINE_INVALID => c"invalid argument",
        WEFTLINE_TIMED_OUT => c"timed out",
        WEFTLINE_CANCELLED => c"cancelled",
        WEFTLINE_TRUNCATED => c"message truncated",
        WEFTLINE_PEER_FAILED => c"peer failed",
        WEFTLINE_REFUSED => c"refused by the peer",
        WEFTLINE_BAD_KEY => c"no region has this key",
        WEFTLINE_OUT_OF_BOUNDS => c"outside the region",
        WEFTLINE_FORBIDDEN => c"not allowed by the region's rights",
        WEFTLINE_CANNOT_CONNECT => c"cannot connect",
        WEFTLINE_SYSTEM => c"system call failed",
        WEFTLINE_DEVICE => c"GPU memory could not be used",
        WEFTLINE_BAD_SETTING => c"bad setting",
        WEFTLINE_BAD_ADDRESS => c"bad address",
        WEFTLINE_INTERNAL => c"internal error",
        WEFTLINE_CLOSED => c"closed",
        WEFTLINE_NOT_LISTENING => c"nothing listens at this port",
        WEFTLINE_OVERLOADED => c"the peer's backlog is full",
        WEFTLINE_CALL_FAILED => c"the server failed the call",
        WEFTLINE_STREAM_CLOSED => c"stream closed",
        WEFTLINE_IN_PROGRESS => c"still in progress",
        WEFTLINE_MISMATCH => c"ranks made different calls",
        _ => c"unknown status",
    };
    text.as_ptr()
}

/// What this thread's latest failure was, in full: which peer, which value, what was tried.
/// The text lasts until the thread's next failure. It is never null.
#[unsafe(no_mangle)]
pub extern "C" fn weftline_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn weftline_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
