//! On Linux.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

/// Readable from [`raise`](Self::raise) until [`clear`](Self::clear).
#[derive(Debug)]
pub struct Event(OwnedFd);

impl Event {
    /// An event that is not raised.
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Makes it readable.
    pub fn raise(&self) {
        // It fails only if the event is raised already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Makes it unreadable, however often it was raised.
    pub fn clear(&self) {
        // It fails only if the event is clear already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Event {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Readable from when it goes off until it is next [`set`](Self::set).
#[derive(Debug)]
pub struct Timer(OwnedFd);

impl Timer {
    /// A timer that is not set.
    pub fn new() -> io::Result<Self> {
        Ok(Self(time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?))
    }

    /// Has it go off once after `delay`, or never. That replaces any earlier setting.
    pub fn set(&self, delay: Option<Duration>) {
        const LONGEST: Timespec = Timespec { tv_sec: i32::MAX as _, tv_nsec: 0 };
        // The kernel takes zero to mean never.
        let it_value = match delay {
            Some(delay) => delay.max(Duration::from_nanos(1)).try_into().unwrap_or(LONGEST),
            None => Timespec::default(),
        };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        // It fails only for arguments that are wrong.
        let _ = time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once);
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
