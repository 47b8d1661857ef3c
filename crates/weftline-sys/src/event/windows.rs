//! On Windows.

use std::io;
use std::os::windows::io::{AsHandle, AsRawHandle, OwnedHandle};
use std::ptr::null;
use std::time::Duration;

use windows_sys::Win32::Foundation::HANDLE;
use windows_sys::Win32::System::Threading::{
    CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, CREATE_WAITABLE_TIMER_MANUAL_RESET, CreateEventW,
    CreateWaitableTimerExW, ResetEvent, SetEvent, SetWaitableTimer, TIMER_ALL_ACCESS,
};

use crate::descriptor::{AsFd, BorrowedFd};
use crate::windows::owned;

/// Readable from [`raise`](Self::raise) until [`clear`](Self::clear).
#[derive(Debug)]
pub struct Event(OwnedHandle);

impl Event {
    /// An event that is not raised.
    pub fn new() -> io::Result<Self> {
        // SAFETY: it is given no memory.
        unsafe { owned(CreateEventW(null(), 1, 0, null())) }.map(Self)
    }

    /// Makes it readable.
    pub fn raise(&self) {
        // SAFETY: the handle is open.
        unsafe { SetEvent(self.raw()) };
    }

    /// Makes it unreadable, however often it was raised.
    pub fn clear(&self) {
        // SAFETY: the handle is open.
        unsafe { ResetEvent(self.raw()) };
    }

    pub(crate) fn raw(&self) -> HANDLE {
        self.0.as_raw_handle()
    }
}

impl AsFd for Event {
    fn as_fd(&self) -> BorrowedFd<'_> {
        BorrowedFd::Handle(self.0.as_handle())
    }
}

/// Readable from when it goes off until it is next [`set`](Self::set).
#[derive(Debug)]
pub struct Timer(OwnedHandle);

impl Timer {
    /// A timer that is not set.
    pub fn new() -> io::Result<Self> {
        let flags = CREATE_WAITABLE_TIMER_MANUAL_RESET | CREATE_WAITABLE_TIMER_HIGH_RESOLUTION;
        // SAFETY: it is given no memory.
        unsafe { owned(CreateWaitableTimerExW(null(), null(), flags, TIMER_ALL_ACCESS)) }.map(Self)
    }

    /// Has it go off once after `delay`, or never. That replaces any earlier setting.
    pub fn set(&self, delay: Option<Duration>) {
        // Cancelling would leave it signalled.
        const NEVER: Duration = Duration::from_secs(i32::MAX as u64);
        // It counts in 100 ns, and a time that is relative is negative.
        let due = -(delay.unwrap_or(NEVER).min(NEVER).as_nanos().div_ceil(100).max(1) as i64);
        // SAFETY: the handle is open, and it reads only the time.
        unsafe { SetWaitableTimer(self.0.as_raw_handle(), &due, 0, None, null(), 0) };
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        BorrowedFd::Handle(self.0.as_handle())
    }
}
