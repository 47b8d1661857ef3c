//! Blocking reads, and the one descriptor that a queue or a counter offers to an event loop.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use weftline_sys::descriptor::{AsFd, BorrowedFd, RawFd};
use weftline_sys::event::Event;
use weftline_sys::poll::{PollSet, Pollable, wait_readable};

use crate::abi::*;
use crate::boundary::{Errno, Result, require};
use crate::lock::lock;

/// About what falling asleep and being woken costs.
const SPIN: Duration = Duration::from_micros(50);
/// Threads that wait on one object share its bell, so one can take a ring that was meant for both.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// Readable when the bell has rung, or when a watched endpoint has work.
pub struct Waiter {
    poller: PollSet,
    bell: Event,
    /// What the program has been given to wait on.
    offered: OnceLock<Pollable>,
    /// Set before, and read under, the lock of the object that is waited for.
    armed: AtomicBool,
    /// The handles of the queues and counters that ring it: one, unless it is a wait set's.
    members: Mutex<Vec<usize>>,
}

impl Waiter {
    pub fn new() -> Result<Self> {
        let waiter = Self {
            poller: PollSet::new()?,
            bell: Event::new()?,
            offered: OnceLock::new(),
            armed: AtomicBool::new(false),
            members: Mutex::default(),
        };
        waiter.watch(waiter.bell.as_fd())?;
        Ok(waiter)
    }

    pub fn members(&self) -> MutexGuard<'_, Vec<usize>> {
        lock(&self.members)
    }

    pub fn watch(&self, descriptor: BorrowedFd<'_>) -> Result<()> {
        match self.poller.add(descriptor, 0) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error.into()),
            _ => Ok(()),
        }
    }

    pub fn unwatch(&self, descriptor: BorrowedFd<'_>) {
        // Fails only if it was not being watched.
        let _ = self.poller.remove(descriptor);
    }

    /// Silences the bell, and has the next [`Waiter::notify`] ring it.
    pub fn arm(&self) {
        self.bell.clear();
        self.armed.store(true, Relaxed);
    }

    /// Follows [`Waiter::arm`] and the look for work, before a sleep.
    pub fn refresh(&self) {
        self.poller.refresh();
        self.offered.get().inspect(|offered| offered.refresh());
    }

    /// The descriptor for an event loop.
    pub fn offer(&self) -> Result<RawFd> {
        let fresh = self.offered.get().is_none().then(|| Pollable::new(&self.poller)).transpose()?;
        Ok(self.offered.get_or_init(|| fresh.expect("there was none")).raw())
    }

    #[inline]
    pub fn notify(&self) {
        if self.armed.load(Relaxed) {
            self.armed.store(false, Relaxed);
            self.ring();
        }
    }

    #[cold]
    pub fn ring(&self) {
        self.bell.raise();
    }

    /// Repeats `attempt` until it gives anything but `FI_EAGAIN`, or the time is up. A negative timeout
    /// has no end. `is_idle` prepares to sleep, and says whether there is still nothing to do.
    pub fn block<T>(
        &self,
        timeout_ms: c_int,
        mut attempt: impl FnMut() -> Result<T>,
        mut is_idle: impl FnMut() -> bool,
    ) -> Result<T> {
        let timeout = u64::try_from(timeout_ms).map_or(Duration::MAX, Duration::from_millis);
        let mut started = None;
        loop {
            match attempt() {
                Err(Errno(FI_EAGAIN)) => {}
                outcome => return outcome,
            }
            let waited = started.get_or_insert_with(Instant::now).elapsed();
            require(waited < timeout, FI_EAGAIN)?;
            if waited <= SPIN {
                continue;
            }
            self.arm();
            if is_idle() {
                self.refresh();
                wait_readable([self.poller.as_fd()], Some((timeout - waited).min(LONGEST_SLEEP)))?;
            }
        }
    }
}
