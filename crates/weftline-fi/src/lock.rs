//! A lock that costs nothing when the program has promised to do the locking itself.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub struct OptionalLock<T> {
    enabled: AtomicBool,
    mutex: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: `with` is the only way in, and either the mutex or the promise of `unlocked` makes it exclusive.
unsafe impl<T: Send> Sync for OptionalLock<T> {}

impl<T> OptionalLock<T> {
    /// # Safety
    /// Until [`OptionalLock::enable`], the program serialises all calls, and none is nested in another.
    pub unsafe fn unlocked(value: T) -> Self {
        Self { enabled: AtomicBool::new(false), mutex: Mutex::new(()), value: UnsafeCell::new(value) }
    }

    pub fn enable(&self) {
        self.enabled.store(true, Relaxed);
    }

    /// As [`OptionalLock::with`], if that takes no mutex.
    #[inline(always)]
    pub fn try_unlocked<R>(&self, action: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        // SAFETY: the promise of `unlocked` still stands.
        if self.enabled.load(Relaxed) { None } else { action(unsafe { &mut *self.value.get() }) }
    }

    #[inline(always)]
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        let _held = self.enabled.load(Relaxed).then(|| lock(&self.mutex));
        // SAFETY: we hold the mutex, or else the promise of `unlocked` still stands.
        action(unsafe { &mut *self.value.get() })
    }
}

/// Locks `mutex` even after a panic, which the call that met it has already reported.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
