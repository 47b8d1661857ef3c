//! Weftline's errors as the exceptions in `weftline._errors`.

use pyo3::prelude::*;
use weftline::{Error, GroupFault};

fn class_of(error: &Error) -> &'static str {
    match error {
        Error::PeerFailed { .. } => "PeerFailedError",
        Error::Refused { .. } => "RefusedError",
        Error::Truncated { .. } => "TruncatedError",
        Error::TooLong { .. } => "TooLongError",
        Error::TimedOut => "TimedOutError",
        Error::Cancelled => "WithdrawnError",
        Error::Closed => "ClosedError",
        Error::NotListening { .. } | Error::Connect { .. } => "ConnectError",
        Error::Overloaded { .. } => "OverloadedError",
        Error::CallFailed { .. } => "CallFailedError",
        Error::StreamClosed { .. } => "StreamClosedError",
        Error::Group { fault: GroupFault::Mismatch, .. } => "MismatchError",
        Error::Group { fault: GroupFault::Lost, .. } => "RankLostError",
        Error::Group { fault: GroupFault::TimedOut, .. } => "RanksMissingError",
        Error::Group { .. } => "GroupError",
        Error::Invalid(_) | Error::Config(_) | Error::Address(_) => "InvalidError",
        Error::System { .. } => "SystemCallError",
        Error::Device(_) => "DeviceError",
        _ => "Error",
    }
}

/// `annotate` adds the attributes that only the caller knows.
#[cold]
pub fn exception(error: &Error, annotate: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<()>) -> PyErr {
    of_class(class_of(error), error, annotate)
}

pub fn exception_named(class: &str, error: &Error) -> PyErr {
    of_class(class, error, |_| Ok(()))
}

fn of_class(class: &str, error: &Error, annotate: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<()>) -> PyErr {
    let make = |py: Python<'_>| {
        let class = py.import("weftline._errors")?.getattr(class)?;
        let exception = class.call1((error.to_string(),))?;
        if let Error::System { source, .. } = error {
            exception.setattr("errno", source.raw_os_error())?;
        } else if let Error::Group { ranks, .. } = error {
            exception.setattr("ranks", ranks)?;
        }
        annotate(&exception)?;
        Ok(PyErr::from_value(exception))
    };
    Python::attach(make).unwrap_or_else(|failure: PyErr| failure)
}

pub fn plain(error: impl Into<Error>) -> PyErr {
    exception(&error.into(), |_| Ok(()))
}

#[cold]
pub fn invalid(text: impl Into<String>) -> PyErr {
    plain(Error::Invalid(text.into()))
}
