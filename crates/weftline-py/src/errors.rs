//! Weftline's errors as the exceptions in `weftline._errors`.

use pyo3::prelude::*;
use weftline::Error;

use crate::endpoint::Site;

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
        Error::Invalid(_) | Error::Config(_) | Error::Address(_) => "InvalidError",
        Error::System { .. } => "SystemCallError",
        Error::Device(_) => "DeviceError",
        _ => "Error",
    }
}

/// With a `site`, it also has the peer or the message that it is about.
#[cold]
pub fn exception(error: Error, site: Option<&Site>) -> PyErr {
    let make = |py: Python<'_>| {
        let class = py.import("weftline._errors")?.getattr(class_of(&error))?;
        let exception = class.call1((error.to_string(),))?;
        match (&error, site) {
            (Error::PeerFailed { peer, .. } | Error::Refused { peer, .. }, Some(site)) => {
                exception.setattr("peer", site.wrap(*peer))?;
            }
            (Error::Truncated { envelope, .. } | Error::TooLong { envelope, .. }, Some(site)) => {
                exception.setattr("envelope", site.envelope(*envelope))?;
            }
            (Error::System { source, .. }, _) => exception.setattr("errno", source.raw_os_error())?,
            _ => {}
        }
        Ok(PyErr::from_value(exception))
    };
    Python::attach(make).unwrap_or_else(|failure: PyErr| failure)
}

pub fn plain(error: impl Into<Error>) -> PyErr {
    exception(error.into(), None)
}

#[cold]
pub fn invalid(text: impl Into<String>) -> PyErr {
    plain(Error::Invalid(text.into()))
}
