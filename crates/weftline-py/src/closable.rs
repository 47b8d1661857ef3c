//! The part of a handle that Python can close.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use weftline::Error;

use crate::errors::plain;

pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Something that `close()` drops, whoever else is using it.
pub struct Closable<T>(Mutex<Option<T>>);

impl<T> Closable<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value).into())
    }

    /// `work` keeps the GIL.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> PyResult<R> {
        let done = locked(&self.0).as_mut().map(work);
        done.ok_or_else(|| plain(Error::Closed))
    }

    pub fn take(&self) -> Option<T> {
        locked(&self.0).take()
    }
}
