//! Noticing a fork without a system call, and keeping a forked child from holding its parent's sockets.
//!
//! Windows has no fork.

#[cfg(unix)]
mod linux;
#[cfg(windows)]
mod windows;

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

#[cfg(unix)]
pub use self::linux::*;
#[cfg(windows)]
pub use self::windows::*;

/// Greater in a child than in its parent. It changes only while the process has one thread.
static GENERATION: AtomicUsize = AtomicUsize::new(0);

/// The process that made an object. A forked child's copy shares the parent's descriptors and shared
/// memory, and must leave them alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(usize);

impl Origin {
    /// This process.
    pub fn here() -> Self {
        extern "C" fn count() {
            GENERATION.fetch_add(1, Relaxed);
        }
        // Not a `Once`, which a child could inherit locked. Two threads may both register, and a fork
        // that is counted twice is still noticed.
        static COUNTING: AtomicBool = AtomicBool::new(false);
        // Pairs with the store below, so that whoever sees the flag has the handler in place.
        if !COUNTING.load(Acquire) {
            run_in_child(count);
            COUNTING.store(true, Release);
        }
        Self(GENERATION.load(Relaxed))
    }

    /// Whether a fork lies between that process and this one. It costs one load.
    #[inline(always)]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}

/// A value that each process makes for itself, since a forked child could inherit a lock in it shut.
pub struct PerProcess<T: 'static>(AtomicPtr<(Origin, &'static T)>);

impl<T: Sync> PerProcess<T> {
    /// None is made yet.
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// This process's value. Of threads that race to `make` it, one's is kept.
    pub fn get_or_try<E>(&self, make: impl Fn() -> Result<&'static T, E>) -> Result<&'static T, E> {
        loop {
            // Pairs with the exchange below.
            let current = self.0.load(Acquire);
            // SAFETY: only leaked boxes are stored.
            if let Some((_, value)) = unsafe { current.as_ref() }.filter(|(origin, _)| !origin.is_inherited())
            {
                return Ok(value);
            }
            let fresh = Box::into_raw(Box::new((Origin::here(), make()?)));
            let _ = self.0.compare_exchange(current, fresh, AcqRel, Acquire);
        }
    }
}

impl<T: Sync> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

/// Learns of a fork in a word that it tests anyway, which costs it nothing.
pub trait Watcher: Send + Sync {
    /// Runs in the child, before `fork` returns. It must take no lock.
    fn on_fork(&self);
}
