//! The biased lock, for an API that holds its own state across its users' callbacks.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::lock::{BiasedLock, Held, Token};

/// A lock that its holder may take again. One thread that has it to itself pays no locked instruction.
pub struct ReentrantLock {
    lock: BiasedLock,
    /// The thread that is inside. Each thread compares it only with itself.
    holder: AtomicUsize,
}

struct Hold<'a>(&'a ReentrantLock, Option<Held<'a>>);

impl Drop for Hold<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.holder.store(0, Relaxed);
        match self.1.take() {
            Some(held) => self.0.lock.unlock(held, true),
            None => self.0.lock.leave(),
        }
    }
}

impl Default for ReentrantLock {
    fn default() -> Self {
        Self { lock: BiasedLock::new(), holder: AtomicUsize::new(0) }
    }
}

impl ReentrantLock {
    /// Keeps other threads out until the result is dropped.
    #[inline(always)]
    pub fn hold(&self) -> impl Sized {
        let (thread, token) = (weftline_sys::thread::token().get(), Token::thread());
        (self.holder.load(Relaxed) != thread).then(|| {
            let hold = Hold(self, (!self.lock.enter(token)).then(|| self.lock_slowly(token)));
            self.holder.store(thread, Relaxed);
            hold
        })
    }

    #[inline(never)]
    fn lock_slowly(&self, token: Token) -> Held<'_> {
        self.lock.lock(Some(token))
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
        let _outer = lock.hold();
        let before = count.load(Relaxed);
        drop(lock.hold());
        std::hint::spin_loop();
        count.store(before + 1, Relaxed);
    };
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| (0..5000).for_each(|_| add()))));
    assert_eq!(count.into_inner(), 20_000);
}
