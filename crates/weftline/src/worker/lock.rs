//! A lock that is biased to one caller, who pays a store and two loads for it.
//!
//! Anyone else takes a mutex, revokes the bias with a heavy fence, and waits for the owner to leave. From
//! then on everyone takes the mutex, until one caller has had it many times in a row and gets the bias.
//! The owner's word is written only by the owner, or while there is none, so ownership passes on only
//! when the owner itself comes by and gives it up.

use std::num::NonZeroUsize;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

#[cfg(loom)]
use loom::sync::atomic::{AtomicU8, AtomicU32, AtomicUsize};
#[cfg(loom)]
use loom::sync::{Mutex, MutexGuard};
#[cfg(not(loom))]
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicUsize};
#[cfg(not(loom))]
use std::sync::{Mutex, MutexGuard};

/// How many holds in a row earn the bias. It doubles, up to the second number, each time that another
/// caller revokes it, so that threads that contend pay few heavy fences.
const STREAK: [u32; 2] = if cfg!(loom) { [1, 1] } else { [64, 1 << 16] };
/// The owner's word has this added while the owner is inside.
const INSIDE: usize = 1;
const NO_OWNER: usize = 0;

/// What keeps the owner from entering. With the first it must take the mutex too. The second is set in a
/// forked child, and the third stops only work in place.
const REVOKED: u8 = 1;
const FORKED: u8 = 2;
const TRACED: u8 = 4;

/// Stands for a caller. It is even, and no two threads use the same one at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token(NonZeroUsize);

impl Token {
    /// Whoever holds the `&mut` of an [`Endpoint`](crate::Endpoint), on any thread.
    pub const EXCLUSIVE: Self = Self(NonZeroUsize::new(2).unwrap());
    /// An endpoint that was lent by one who holds the lock. It never gets the bias.
    pub const LENT: Self = Self(NonZeroUsize::new(4).unwrap());

    /// The calling thread.
    #[inline(always)]
    pub fn thread() -> Self {
        Self(weftline_sys::thread::token())
    }

    #[inline(always)]
    fn word(self) -> usize {
        self.0.get()
    }
}

pub(super) struct BiasedLock {
    owner: AtomicUsize,
    /// Only the owner clears [`REVOKED`], or one who becomes the owner.
    barriers: AtomicU8,
    /// How many threads wait for the lock.
    wanted: AtomicU32,
    history: Mutex<History>,
}

/// Who has taken the mutex lately.
pub(super) struct History {
    last: Option<Token>,
    streak: u32,
    /// The streak that earns the bias. Without heavy fences there is none.
    needed: Option<u32>,
}

/// A hold by way of the mutex.
pub(super) struct Held<'a> {
    history: MutexGuard<'a, History>,
    caller: Option<Token>,
}

impl Held<'_> {
    pub fn caller(&self) -> Option<Token> {
        self.caller
    }
}

/// Pairs with [`heavy_fence`].
#[inline(always)]
fn light_fence() {
    #[cfg(loom)]
    loom::sync::atomic::fence(SeqCst);
    std::sync::atomic::compiler_fence(SeqCst);
}

/// Acts as a full fence in every thread. A model has no such thing, and puts one on each side.
#[cold]
fn heavy_fence() {
    if cfg!(loom) {
        light_fence();
    } else if weftline_sys::fence::across_threads().is_err() {
        // A filter was installed after we registered. No store stays unseen for this long.
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

/// One step of a wait for the owner to leave.
#[cold]
fn pause(_count: u32) {
    #[cfg(loom)]
    loom::thread::yield_now();
    #[cfg(not(loom))]
    match _count {
        0..64 => std::hint::spin_loop(),
        64..256 => std::thread::yield_now(),
        _ => std::thread::sleep(std::time::Duration::from_micros(50)),
    }
}

impl BiasedLock {
    pub fn new() -> Self {
        let can_bias = cfg!(loom) || weftline_sys::fence::enable_across_threads();
        Self {
            owner: AtomicUsize::new(NO_OWNER),
            barriers: AtomicU8::new(REVOKED),
            wanted: AtomicU32::new(0),
            history: Mutex::new(History { last: None, streak: 0, needed: can_bias.then_some(STREAK[0]) }),
        }
    }

    /// Enters, if the lock is biased to `caller`. Follow it with [`Self::leave`].
    #[inline(always)]
    pub fn enter(&self, caller: Token) -> bool {
        self.enter_unless(caller, REVOKED | FORKED)
    }

    /// The same, unless calls are being traced.
    #[inline(always)]
    pub fn enter_untraced(&self, caller: Token) -> bool {
        self.enter_unless(caller, u8::MAX)
    }

    #[inline(always)]
    fn enter_unless(&self, caller: Token, barriers: u8) -> bool {
        let word = caller.word();
        if self.owner.load(Relaxed) != word {
            std::hint::cold_path();
            return false;
        }
        self.owner.store(word + INSIDE, Relaxed);
        // Either we see the flag, or whoever revokes sees us inside.
        light_fence();
        if self.barriers.load(Relaxed) & barriers != 0 {
            std::hint::cold_path();
            self.leave();
            return false;
        }
        true
    }

    #[inline(always)]
    pub fn leave(&self) {
        // Pairs with the Acquire in `exclude_owner`.
        self.owner.store(self.owner.load(Relaxed) - INSIDE, Release);
    }

    /// The caller that has entered.
    pub fn entrant(&self) -> Token {
        let word = self.owner.load(Relaxed) - INSIDE;
        Token(NonZeroUsize::new(word).expect("it is a token's word"))
    }

    /// As [`Self::leave`], and the next to come needs no heavy fence.
    pub fn leave_revoked(&self) {
        // Pairs with the Acquire in `exclude_owner`, which then sees us inside or gone.
        self.barriers.fetch_or(REVOKED, Release);
        self.leave();
    }

    pub fn set_forked(&self) {
        self.barriers.fetch_or(FORKED, Relaxed);
    }

    pub fn set_traced(&self, is_traced: bool) {
        if is_traced {
            self.barriers.fetch_or(TRACED, Relaxed)
        } else {
            self.barriers.fetch_and(!TRACED, Relaxed)
        };
    }

    /// Whether another thread waits for the lock.
    #[inline(always)]
    pub fn is_wanted(&self) -> bool {
        self.wanted.load(Relaxed) > 0
    }

    /// Takes the lock for anyone. A visitor, who has no token, leaves the bias as it would have been.
    ///
    /// # Panics
    /// The caller has entered already.
    #[inline(always)]
    pub fn lock(&self, caller: Option<Token>) -> Held<'_> {
        let is_inside = caller.is_some_and(|caller| self.owner.load(Relaxed) == caller.word() + INSIDE);
        assert!(!is_inside, "an endpoint was called from within one of its own calls");
        let (history, is_counted) = match self.history.try_lock() {
            Ok(history) => (history, false),
            Err(_) => (self.await_mutex(), true),
        };
        self.exclude_owner(Held { history, caller }, is_counted, u32::MAX).expect("it has no limit")
    }

    /// Counts itself among those who want the lock, and takes the mutex.
    #[cold]
    fn await_mutex(&self) -> MutexGuard<'_, History> {
        self.wanted.fetch_add(1, Relaxed);
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The same for a visitor that may have interrupted the holder, and so must give up in the end.
    pub fn lock_briefly(&self) -> Option<Held<'_>> {
        const TRIES: u32 = 1000;
        self.wanted.fetch_add(1, Relaxed);
        let history = (0..TRIES).find_map(|count| self.history.try_lock().inspect_err(|_| pause(count)).ok());
        let Some(history) = history else {
            self.wanted.fetch_sub(1, Relaxed);
            return None;
        };
        self.exclude_owner(Held { history, caller: None }, true, TRIES)
    }

    /// Revokes the bias, and waits up to `patience` steps for the owner to leave.
    #[inline(always)]
    fn exclude_owner<'a>(&self, mut held: Held<'a>, mut is_counted: bool, patience: u32) -> Option<Held<'a>> {
        let Held { history, caller } = &mut held;
        let is_owner = caller.is_some_and(|caller| self.owner.load(Relaxed) == caller.word());
        // Pairs with the Release in `leave_revoked`.
        if self.barriers.load(Acquire) & REVOKED == 0 {
            self.barriers.fetch_or(REVOKED, SeqCst);
            if !is_owner {
                heavy_fence();
            }
            if !is_owner && caller.is_some() {
                history.needed = history.needed.map(|needed| (2 * needed).min(STREAK[1]));
            }
        }
        let mut count = 0;
        // Pairs with the Release in `leave`.
        while self.owner.load(Acquire) & INSIDE != 0 {
            if !std::mem::replace(&mut is_counted, true) {
                self.wanted.fetch_add(1, Relaxed);
            }
            if count == patience {
                self.wanted.fetch_sub(1, Relaxed);
                return None;
            }
            pause(count);
            count = (count + 1).min(u32::MAX - 1);
        }
        if is_counted {
            self.wanted.fetch_sub(1, Relaxed);
        }
        if caller.is_some() && std::mem::replace(&mut history.last, *caller) != *caller {
            history.streak = 0;
            if is_owner {
                self.owner.store(NO_OWNER, Relaxed);
            }
        }
        history.streak = history.streak.saturating_add(caller.is_some().into());
        Some(held)
    }

    /// Ends a hold. If `may_bias`, a caller that has earned the bias gets it.
    #[inline(always)]
    pub fn unlock(&self, held: Held<'_>, may_bias: bool) {
        let History { streak, needed, .. } = *held.history;
        if let Some(caller) =
            held.caller.filter(|_| may_bias && needed.is_some_and(|needed| streak >= needed))
            && [NO_OWNER, caller.word()].contains(&self.owner.load(Relaxed))
        {
            self.owner.store(caller.word(), Relaxed);
            self.barriers.fetch_and(!REVOKED, Relaxed);
        }
    }

    /// Frees the bias of a caller that will not come again.
    pub fn retire(&self, caller: Token) {
        let _held = self.lock(Some(caller));
        if self.owner.load(Relaxed) == caller.word() {
            self.owner.store(NO_OWNER, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    #[cfg(not(loom))]
    use std::{sync::Arc, thread};

    #[cfg(loom)]
    use loom::{sync::Arc, thread};

    use super::*;

    /// A count that two holders at once would corrupt. Loom reports the race itself.
    struct Counted {
        lock: BiasedLock,
        #[cfg(loom)]
        count: loom::cell::UnsafeCell<u64>,
        #[cfg(not(loom))]
        count: std::cell::UnsafeCell<u64>,
    }

    // SAFETY: the count is reached only under the lock.
    unsafe impl Sync for Counted {}

    impl Counted {
        fn new() -> Arc<Self> {
            Arc::new(Self { lock: BiasedLock::new(), count: Default::default() })
        }

        /// Adds one. Returns the count, and whether the lock was biased to the caller.
        fn bump(&self, caller: Option<Token>, revokes: bool) -> (u64, bool) {
            let add = |count: *mut u64| {
                // SAFETY: the lock is held.
                let count = unsafe { &mut *count };
                *count = std::hint::black_box(*count) + 1;
                *count
            };
            #[cfg(loom)]
            let add = || self.count.with_mut(add);
            #[cfg(not(loom))]
            let add = || add(self.count.get());
            if caller.is_some_and(|caller| self.lock.enter(caller)) {
                let count = add();
                if revokes {
                    self.lock.leave_revoked()
                } else {
                    self.lock.leave()
                }
                return (count, true);
            }
            let held = self.lock.lock(caller);
            let count = add();
            self.lock.unlock(held, true);
            (count, false)
        }
    }

    fn token(number: usize) -> Option<Token> {
        Some(Token(NonZeroUsize::new(16 * number).unwrap()))
    }

    /// The owner and another caller, or a visitor, each come `times` times.
    fn contend(other: Option<Token>, times: u64) {
        let counted = Counted::new();
        (0..STREAK[0]).for_each(|_| _ = counted.bump(token(1), false));
        let theirs = counted.clone();
        let thread = thread::spawn(move || (0..times).for_each(|_| _ = theirs.bump(other, false)));
        (0..times).for_each(|time| _ = counted.bump(token(1), time % 100 == 1));
        thread.join().unwrap();
        assert_eq!(counted.bump(None, false).0, u64::from(STREAK[0]) + 2 * times + 1);
    }

    #[cfg(loom)]
    #[test]
    fn loom_owner_never_overlaps_a_visitor_or_a_caller_that_takes_the_bias() {
        for other in [None, token(2)] {
            let mut model = loom::model::Builder::new();
            model.preemption_bound = Some(2);
            model.check(move || contend(other, 2));
        }
    }

    #[cfg(not(loom))]
    #[test]
    fn holders_never_overlap() {
        for other in [None, token(2)] {
            contend(other, 50_000);
        }
    }

    #[cfg(not(loom))]
    #[test]
    fn bias_outlives_a_visit_and_passes_to_the_caller_that_stays() {
        let counted = Counted::new();
        let is_biased_after = |caller, times| (0..=times).fold(false, |_, _| counted.bump(caller, false).1);
        if !is_biased_after(token(1), STREAK[0]) {
            return assert!(!weftline_sys::fence::enable_across_threads());
        }
        counted.bump(None, false);
        assert!(is_biased_after(token(1), 1));
        assert!(!is_biased_after(token(2), 4 * STREAK[0]), "the owner has yet to give it up");
        assert!(!is_biased_after(token(1), 0));
        assert!(is_biased_after(token(2), 2 * STREAK[0]));
    }
}
