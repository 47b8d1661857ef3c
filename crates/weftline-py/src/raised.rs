//! Carrying a Python exception through Rust code that knows of none.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;

use crate::closable::locked;
use crate::errors::plain;

/// What a signal's handler or a store has raised while the GIL was let go.
#[derive(Clone, Default)]
pub struct Raised(Arc<Mutex<Option<PyErr>>>);

impl Raised {
    pub fn catch<T>(&self, work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Option<T> {
        let keep = |error| *locked(&self.0) = Some(error);
        Python::try_attach(work)?.map_err(keep).ok()
    }

    pub fn is_interrupted(&self) -> bool {
        self.catch(|py| py.check_signals()).is_none()
    }

    pub fn take(&self) -> Option<PyErr> {
        locked(&self.0).take()
    }

    /// The exception that is behind a failure, or else the failure's own.
    pub fn check<T>(&self, result: weftline::Result<T>) -> PyResult<T> {
        let raised = self.take();
        result.map_err(|error| raised.unwrap_or_else(|| plain(error)))
    }
}
