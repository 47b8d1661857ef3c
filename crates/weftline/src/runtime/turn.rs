//! A lock that costs its owner two plain stores and a load, and everyone else a `membarrier`.
//!
//! The owner is whichever thread holds the endpoint. Visitors are the helper thread, and whoever
//! drops a region or a listener.

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, compiler_fence};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::thread::{MembarrierCommand, membarrier};

/// The owner must take the mutex before it next enters.
const ATTENTION: u8 = 1;
/// The owner must take no shortcut.
const DIVERTED: u8 = 2;

pub(crate) struct Turn<T> {
    inside: AtomicBool,
    flags: AtomicU8,
    /// Without `membarrier`, `ATTENTION` is never cleared.
    biased: bool,
    /// Whether the value is still there.
    visitors: Mutex<bool>,
    value: UnsafeCell<ManuallyDrop<T>>,
}

// SAFETY: one thread at a time reaches the value, as with a mutex.
unsafe impl<T: Send> Sync for Turn<T> {}

/// The owner's hold on the value.
pub(crate) struct Owned<'a, T>(&'a Turn<T>);

/// A visitor's.
pub(crate) struct Visit<'a, T> {
    turn: &'a Turn<T>,
    _present: MutexGuard<'a, bool>,
}

impl<T> Turn<T> {
    pub fn new(value: T) -> Self {
        let biased = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        let value = UnsafeCell::new(ManuallyDrop::new(value));
        Self {
            inside: false.into(),
            flags: if biased { 0 } else { ATTENTION }.into(),
            biased,
            visitors: Mutex::new(true),
            value,
        }
    }

    fn lock(&self) -> MutexGuard<'_, bool> {
        self.visitors.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Enters, unless someone has called for attention: then use `enter_slowly`.
    ///
    /// # Safety
    /// Only the owner calls this, while it holds no `Owned`, and never after `take`.
    #[inline(always)]
    pub unsafe fn try_enter(&self) -> Option<Owned<'_, T>> {
        self.enter_unless(ATTENTION)
    }

    /// The same, unless the owner has been [diverted](Self::divert) either.
    ///
    /// # Safety
    /// As for `try_enter`.
    #[inline(always)]
    pub unsafe fn try_enter_undiverted(&self) -> Option<Owned<'_, T>> {
        self.enter_unless(u8::MAX)
    }

    pub fn divert(&self, diverted: bool) {
        if diverted {
            self.flags.fetch_or(DIVERTED, Relaxed)
        } else {
            self.flags.fetch_and(!DIVERTED, Relaxed)
        };
    }

    #[inline(always)]
    fn enter_unless(&self, flags: u8) -> Option<Owned<'_, T>> {
        self.inside.store(true, Relaxed);
        // Pairs with the `membarrier` in `call_attention`: either we see its flag, or it sees ours.
        compiler_fence(SeqCst);
        let owned = Owned(self);
        (self.flags.load(Relaxed) & flags == 0).then_some(owned)
    }

    /// # Safety
    /// As for `try_enter`.
    pub unsafe fn enter_slowly(&self) -> Owned<'_, T> {
        let _no_visitor = self.lock();
        if self.biased {
            self.flags.fetch_and(!ATTENTION, Relaxed);
        }
        self.inside.store(true, Relaxed);
        Owned(self)
    }

    /// Makes sure that the owner stays out, once it is out.
    fn call_attention(&self) {
        // Pairs with the Release in `Owned::enter_slowly_next`.
        if self.flags.load(Acquire) & ATTENTION == 0 {
            self.flags.fetch_or(ATTENTION, SeqCst);
            if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
                // A filter was installed after we registered. No store stays unseen for this long.
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        }
    }

    /// Visits, unless the owner is inside or the value has been taken.
    pub fn try_visit(&self) -> Option<Visit<'_, T>> {
        let present = self.lock();
        if !*present || self.inside.load(Relaxed) {
            return None;
        }
        self.call_attention();
        // Pairs with the Release in `Owned::drop`.
        (!self.inside.load(Acquire)).then_some(Visit { turn: self, _present: present })
    }

    /// Visits once the owner is out, unless the value has been taken. The owner must not call this
    /// while it is inside.
    pub fn visit(&self) -> Option<Visit<'_, T>> {
        let present = Some(self.lock()).filter(|present| **present)?;
        self.call_attention();
        while self.inside.load(Acquire) {
            std::thread::yield_now();
        }
        Some(Visit { turn: self, _present: present })
    }

    /// Takes the value out, which is the only way that it is ever dropped.
    ///
    /// # Safety
    /// As for `try_enter`.
    pub unsafe fn take(&self) -> T {
        *self.lock() = false;
        // SAFETY: visitors now find nothing, and the owner is here, for the first and last time.
        unsafe { ManuallyDrop::take(&mut *self.value.get()) }
    }
}

impl<T> Owned<'_, T> {
    /// Makes the next `try_enter` fail.
    pub fn enter_slowly_next(&self) {
        self.0.flags.fetch_or(ATTENTION, Release);
    }
}

impl<T> Drop for Owned<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.inside.store(false, Release);
    }
}

macro_rules! holds_value {
    ($guard:ident, $turn:tt) => {
        impl<T> Deref for $guard<'_, T> {
            type Target = T;

            #[inline(always)]
            fn deref(&self) -> &T {
                // SAFETY: while a guard lives, no other thread reaches the value.
                unsafe { &*self.$turn.value.get() }
            }
        }

        impl<T> DerefMut for $guard<'_, T> {
            #[inline(always)]
            fn deref_mut(&mut self) -> &mut T {
                // SAFETY: as above.
                unsafe { &mut *self.$turn.value.get() }
            }
        }
    };
}

holds_value!(Owned, 0);
holds_value!(Visit, turn);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn owner_and_visitors_never_overlap() {
        let (turn, visiting) = (Turn::new(0u64), AtomicBool::new(true));
        let bump = |count: &mut u64| *count = std::hint::black_box(*count) + 1;
        let mut entries = 0;
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..2000 {
                    bump(&mut turn.visit().unwrap());
                    (0..200).for_each(|_| std::hint::spin_loop());
                }
                visiting.store(false, Relaxed);
            });
            while visiting.load(Relaxed) {
                // SAFETY: this thread is the only owner.
                let mut count = unsafe { turn.try_enter().unwrap_or_else(|| turn.enter_slowly()) };
                bump(&mut count);
                entries += 1;
            }
        });
        // SAFETY: as above.
        assert_eq!(unsafe { turn.take() }, entries + 2000);
        assert!(turn.visit().is_none());
    }
}
