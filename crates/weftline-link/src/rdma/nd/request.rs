//! Overlapped requests, which a provider may finish at once or later.

use std::io;
use std::sync::Arc;

use weftline_sys::event::Event;
use weftline_sys::network_direct::Overlapped;

use super::spi::{Interface, Object, Overlapping, Raw, Status};

enum State {
    Idle,
    Pending(Object<Overlapping>),
    Ended(Status),
}

/// Room for one request at a time. Dropping it cancels every request on the object of that one.
pub struct Request {
    state: State,
    overlapped: Overlapped,
}

impl Request {
    pub fn new() -> io::Result<Self> {
        Ok(Self { state: State::Idle, overlapped: Overlapped::new()? })
    }

    /// It is raised when [`Self::outcome`] has something.
    pub fn event(&self) -> &Arc<Event> {
        self.overlapped.event()
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle)
    }

    /// Starts one. It must be idle.
    ///
    /// # Safety
    /// `call` passes the `OVERLAPPED` to a method of `object`, whose table starts with that of [`Overlapping`].
    pub unsafe fn start<T: Interface>(&mut self, object: &Object<T>, call: impl FnOnce(Raw) -> Status) {
        assert!(self.is_idle());
        // SAFETY: it is idle.
        unsafe { self.overlapped.reset() };
        self.state = match call(self.overlapped.as_ptr()) {
            // SAFETY: as the caller says.
            Status::PENDING => State::Pending(unsafe { object.to_overlapping() }),
            // The provider raises the event only for a request that it has left pending.
            status => {
                self.event().raise();
                State::Ended(status)
            }
        };
    }

    /// How the request ended, once.
    pub fn outcome(&mut self) -> Option<Status> {
        self.event().clear();
        self.ask(false)
    }

    /// Waits for the request that has been started.
    pub fn wait(&mut self) -> Status {
        assert!(!self.is_idle());
        // A request in several phases is pending again after each but the last.
        loop {
            if let Some(status) = self.ask(true) {
                self.event().clear();
                return status;
            }
        }
    }

    fn ask(&mut self, waits: bool) -> Option<Status> {
        let status = match &self.state {
            State::Idle => return None,
            State::Ended(status) => *status,
            // SAFETY: the request was started on this object.
            State::Pending(on) => unsafe {
                (on.get_overlapped_result)(on.raw(), self.overlapped.as_ptr(), waits.into())
            },
        };
        if status == Status::PENDING {
            return None;
        }
        self.state = State::Idle;
        Some(status)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let State::Pending(on) = &self.state else { return };
        // SAFETY: the object is alive.
        if unsafe { (on.cancel_overlapped_requests)(on.raw()) } == Status::SUCCESS {
            self.wait();
        } else if self.ask(false).is_none() {
            self.overlapped.leak();
        }
    }
}
