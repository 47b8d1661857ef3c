//! Failures as UCX's numbers, with Weftline's own words on the terminal.

use std::fmt::Display;
use std::sync::{Mutex, PoisonError};

use weftline::{Error, Fault};

use crate::abi::*;

pub type Result<T = (), E = Status> = std::result::Result<T, E>;

/// `ucs_status_ptr_t`: null for an operation that is done, a status that is an error, or else a handle.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Outcome(pub *mut c_void);

impl Outcome {
    pub const DONE: Self = Self(std::ptr::null_mut());

    #[inline(always)]
    pub fn of(status: Status) -> Self {
        Self(std::ptr::without_provenance_mut(status as isize as usize))
    }

    /// `UCS_INPROGRESS` for a handle.
    #[inline(always)]
    pub fn status(self) -> Status {
        let number = self.0.addr() as isize;
        if (UCS_ERR_LAST.into()..=0).contains(&number) { number as Status } else { UCS_INPROGRESS }
    }
}

pub fn check(status: Status) -> Result {
    if status == UCS_OK { Ok(()) } else { Err(status) }
}

#[cold]
pub fn of_fault(fault: Fault) -> Status {
    match fault {
        Fault::Cancelled => UCS_ERR_CANCELED,
        Fault::Truncated => UCS_ERR_MESSAGE_TRUNCATED,
        Fault::TooLong => UCS_ERR_NO_MEMORY,
        Fault::PeerFailed | Fault::PeerClosing | Fault::Withdrawn => UCS_ERR_CONNECTION_RESET,
        Fault::OutOfBounds => UCS_ERR_OUT_OF_RANGE,
        Fault::BadKey | Fault::Forbidden => UCS_ERR_INVALID_ADDR,
        Fault::Misaligned | Fault::Invalid => UCS_ERR_INVALID_PARAM,
        _ => UCS_ERR_IO_ERROR,
    }
}

/// Tells the user what a bare number cannot.
#[cold]
pub fn complain(status: Status, what: impl Display) -> Status {
    weftline::LogLine::complain(what);
    status
}

#[cold]
pub fn invalid(what: impl Display) -> Status {
    complain(UCS_ERR_INVALID_PARAM, what)
}

#[cold]
pub fn explain(error: impl Into<Error>) -> Status {
    let error = error.into();
    let status = match &error {
        Error::System { source, .. } if source.kind() == std::io::ErrorKind::AddrInUse => UCS_ERR_BUSY,
        Error::Connect { .. } | Error::PeerFailed { .. } => UCS_ERR_UNREACHABLE,
        Error::Config(_) | Error::Invalid(_) => UCS_ERR_INVALID_PARAM,
        _ => UCS_ERR_IO_ERROR,
    };
    complain(status, error)
}

/// Says so the first time.
#[cold]
pub fn unsupported(what: &'static str) -> Status {
    static SAID: Mutex<Vec<&str>> = Mutex::new(Vec::new());
    let mut said = SAID.lock().unwrap_or_else(PoisonError::into_inner);
    if !said.contains(&what) {
        said.push(what);
        complain(UCS_OK, format_args!("its UCX interface does not offer {what}"));
    }
    UCS_ERR_UNSUPPORTED
}

/// Runs the body of a call from C. A panic, which has been printed, ends in `failed`.
#[inline(always)]
pub fn guard<T>(failed: T, body: impl FnOnce() -> T) -> T {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).unwrap_or(failed)
}

#[inline(always)]
pub fn call(body: impl FnOnce() -> Result) -> Status {
    guard(UCS_ERR_IO_ERROR, || body().err().unwrap_or(UCS_OK))
}

#[inline(always)]
pub fn operation(body: impl FnOnce() -> Result<Outcome>) -> Outcome {
    guard(Outcome::of(UCS_ERR_IO_ERROR), || body().unwrap_or_else(Outcome::of))
}
