//! Sleeping until a worker has something to do.

use std::os::fd::{AsFd, BorrowedFd};

use weftline::SharedEndpoint;
use weftline_sys::event::Event;
use weftline_sys::poll::{PollSet, is_readable};

use super::Worker;
use super::note::SPACE;
use crate::abi::*;
use crate::status::{Result, complain, explain, invalid};

/// Any thread may use it.
pub struct Wakeup {
    pub signal: Event,
    /// That, and the endpoint's own descriptor.
    all: PollSet,
}

impl Wakeup {
    pub fn new(endpoint: &SharedEndpoint) -> Result<Self> {
        let descriptor = endpoint.descriptor().map_err(explain)?;
        let make = || {
            let wakeup = Self { signal: Event::new()?, all: PollSet::new()? };
            [descriptor, wakeup.signal.as_fd()].into_iter().try_for_each(|part| wakeup.all.add(part, 0))?;
            std::io::Result::Ok(wakeup)
        };
        make().map_err(|error| {
            complain(UCS_ERR_IO_ERROR, format_args!("cannot make a worker's descriptor: {error}"))
        })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.all.as_fd()
    }
}

impl Worker {
    pub fn wakeup(&self) -> Result<&Wakeup> {
        self.wakeup
            .as_ref()
            .ok_or_else(|| invalid("the worker's context was made without UCP_FEATURE_WAKEUP"))
    }

    /// Returns whether the caller may sleep.
    pub fn arm(&self) -> Result<bool> {
        let signal = &self.wakeup()?.signal;
        if is_readable(signal) {
            signal.clear();
            return Ok(false);
        }
        // A dial looks at the links itself, so it comes first. What ends it after that is news to the endpoint.
        if self.is_dialling.get() && self.advance_dials() > 0 {
            return Ok(false);
        }
        let is_armed = self.raw().arm();
        self.take_events();
        Ok(is_armed && !self.raw().has_waiting(SPACE) && !self.has_chores.get())
    }
}
