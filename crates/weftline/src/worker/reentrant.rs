//! The biased lock, for an API that holds its own state across its users' callbacks.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::lock::{BiasedLock, Held, Token};

/// A lock that its holder may take again. One thread that has it to itself pays no locked instruction.
pub struct ReentrantLock {
    lock: BiasedLock,
    /// The thread that is inside. Each thread compares it only with itself.
    holder: AtomicUsize,
    /// How it holds the lock, unless that is by the bias. A hold that was leaked is never let go.
    mutex: UnsafeCell<Option<ManuallyDrop<Held<'static>>>>,
}

/// Keeps other threads out until it is dropped.
pub struct Hold<'a>(Option<&'a ReentrantLock>, PhantomData<*const ()>);

// SAFETY: only the thread that is inside touches `mutex`, which it takes and lets go itself.
unsafe impl Sync for ReentrantLock {}
// SAFETY: as above. A hold borrows the lock, which so moves only while `mutex` is empty.
unsafe impl Send for ReentrantLock {}

impl Drop for Hold<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(lock) = self.0 {
            lock.leave();
        }
    }
}

impl Default for ReentrantLock {
    fn default() -> Self {
        Self { lock: BiasedLock::new(), holder: AtomicUsize::new(0), mutex: None.into() }
    }
}

impl ReentrantLock {
    /// Takes the lock, if there is one and this thread does not have it.
    #[inline(always)]
    pub fn hold(lock: Option<&Self>) -> Hold<'_> {
        Hold(lock.filter(|lock| lock.enter()), PhantomData)
    }

    #[inline(never)]
    fn enter(&self) -> bool {
        let (thread, token) = (weftline_sys::thread::token().get(), Token::thread());
        if self.holder.load(Relaxed) == thread {
            return false;
        } else if !self.lock.enter(token) {
            let held = self.lock.lock(Some(token));
            // SAFETY: this thread is inside, and takes it out again before its borrow of the lock ends.
            unsafe {
                *self.mutex.get() =
                    Some(ManuallyDrop::new(std::mem::transmute::<Held<'_>, Held<'static>>(held)))
            };
        }
        self.holder.store(thread, Relaxed);
        true
    }

    #[inline(never)]
    fn leave(&self) {
        self.holder.store(0, Relaxed);
        // SAFETY: this thread is inside.
        match unsafe { &mut *self.mutex.get() }.take() {
            Some(held) => self.lock.unlock(ManuallyDrop::into_inner(held), true),
            None => self.lock.leave(),
        }
    }

    /// Whether another thread waits for it.
    #[inline(always)]
    pub fn is_wanted(&self) -> bool {
        self.lock.is_wanted()
    }
}

#[cfg(all(test, not(loom)))]
#[test]
fn one_thread_is_inside_at_a_time_however_often_it_enters() {
    let (lock, count) = (ReentrantLock::default(), AtomicUsize::new(0));
    let add = || {
        let _outer = ReentrantLock::hold(Some(&lock));
        let before = count.load(Relaxed);
        drop(ReentrantLock::hold(Some(&lock)));
        std::hint::spin_loop();
        count.store(before + 1, Relaxed);
    };
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| (0..5000).for_each(|_| add()))));
    assert_eq!(count.into_inner(), 20_000);
}
