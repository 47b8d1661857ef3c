//! A lock that is biased to one caller, the *owner*, who pays two stores and no locked instruction for it.
//!
//! Anyone else takes a mutex, and gets the bias as it lets go of that. An owner gives the bias up whenever it
//! waits, so threads that take turns each run at full speed. From one that does not, the bias is revoked with a
//! heavy fence. That is dear, and once it has happened too often everyone uses the mutex for a while.

use std::num::NonZeroUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, PoisonError};

use hashbrown::HashMap;
#[cfg(loom)]
use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};
#[cfg(loom)]
use loom::sync::{Mutex, MutexGuard};
#[cfg(not(loom))]
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};
#[cfg(not(loom))]
use std::sync::{Mutex, MutexGuard};

/// The bias is given while the budget is above zero. A hold by way of the mutex earns one, a bias that is given
/// up earns the second number, and one that is revoked costs the third.
const MOST_BUDGET: i32 = 8 * REVOCATION;
const SURRENDER: i32 = 32;
const REVOCATION: i32 = 1024;
/// How long a caller spins for the owner to give the bias up: about as long as a heavy fence takes.
const COURTESY_SPINS: u32 = if cfg!(loom) { 0 } else { 100 };
/// How often a caller on a crowded core yields before it sleeps for the mutex.
const YIELDS_FOR_MUTEX: u32 = 6;

/// A [`Presence`] has this added while its caller is inside.
const INSIDE: usize = 1;

/// What keeps the owner from entering. With the first it must take the mutex too. The second is set in a
/// forked child, and the third stops only work in place.
const REVOKED: usize = 1;
const FORKED: usize = 2;
const TRACED: usize = 4;

/// Stands for a caller. It is a multiple of eight, and no two threads use the same one at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Token(NonZeroUsize);

impl Token {
    /// Whoever holds the `&mut` of an [`Endpoint`](crate::Endpoint), on any thread.
    pub const EXCLUSIVE: Self = Self(NonZeroUsize::new(8).unwrap());
    /// An endpoint that was lent by one who holds the lock. It never gets the bias.
    pub const LENT: Self = Self(NonZeroUsize::new(16).unwrap());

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

/// One caller's token, and whether it is inside. Only that caller writes it, so one that has lost the bias and
/// does not know it yet can do no harm.
#[repr(align(64))]
struct Presence(AtomicUsize);

/// Apart from the state, since other threads spin on it.
#[repr(align(64))]
pub(super) struct BiasedLock {
    /// The owner's token, and what keeps it from entering. Only the holder of the mutex clears [`REVOKED`].
    gate: AtomicUsize,
    /// The owner's. It changes only under the mutex, with nobody inside.
    presence: AtomicPtr<AtomicUsize>,
    /// That of [`Token::EXCLUSIVE`], which stands here so that its caller need not look for it.
    exclusive: AtomicUsize,
    /// How many threads wait for the lock, and whether several have had the bias.
    wanted: AtomicU32,
    is_shared: AtomicBool,
    /// Other threads want our cores, and soon give them back.
    is_crowded: AtomicBool,
    history: Mutex<History>,
}

/// How the bias has fared.
pub(super) struct History {
    /// Without heavy fences there is none, and no bias.
    budget: Option<i32>,
    /// The last hold ended with a bias.
    was_biased: bool,
    /// By token, for all who have ever had the bias. Threads that have ended leave their tokens to new ones.
    presences: HashMap<usize, Arc<Presence>>,
}

impl History {
    fn presence(&mut self, word: usize) -> &AtomicUsize {
        &self.presences.entry(word).or_insert_with(|| Arc::new(Presence(word.into()))).0
    }

    fn earn(&mut self, amount: i32) {
        self.budget = self.budget.map(|budget| (budget + amount).min(MOST_BUDGET));
    }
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
        let budget = (cfg!(loom) || weftline_sys::fence::enable_across_threads()).then_some(MOST_BUDGET);
        let mut history = History { budget, was_biased: false, presences: HashMap::new() };
        Self {
            gate: AtomicUsize::new(REVOKED),
            presence: AtomicPtr::new(std::ptr::from_ref(history.presence(0)).cast_mut()),
            exclusive: AtomicUsize::new(Token::EXCLUSIVE.word()),
            wanted: AtomicU32::new(0),
            is_shared: AtomicBool::new(false),
            is_crowded: AtomicBool::new(false),
            history: Mutex::new(history),
        }
    }

    #[inline(always)]
    fn presence(&self) -> &AtomicUsize {
        // SAFETY: it is the history's or ours, and a lock that is in use never moves. Pairs with the Release in
        // `unlock`.
        unsafe { &*self.presence.load(Acquire) }
    }

    /// Enters, if the lock is biased to `caller`. Follow it with [`Self::leave`].
    #[inline(always)]
    pub fn enter(&self, caller: Token) -> bool {
        self.enter_asking(caller, || true)
    }

    /// The same, unless calls are being traced and `may_enter`, which is asked only then, says no.
    #[inline(always)]
    pub fn enter_asking(&self, caller: Token, may_enter: impl FnOnce() -> bool) -> bool {
        let (word, presence) = (caller.word(), self.presence());
        if presence.load(Relaxed) != word {
            std::hint::cold_path();
            return false;
        }
        self.pass_gate(presence, word, may_enter)
    }

    /// Enters as [`Token::EXCLUSIVE`], whose borrow shows that it is not inside already, unless calls are traced.
    #[inline(always)]
    pub fn enter_exclusively(&self) -> bool {
        self.pass_gate(&self.exclusive, Token::EXCLUSIVE.word(), || false)
    }

    #[inline(always)]
    pub fn leave_exclusively(&self) {
        // As in `leave`.
        self.exclusive.store(Token::EXCLUSIVE.word(), Release);
    }

    #[inline(always)]
    fn pass_gate(&self, presence: &AtomicUsize, word: usize, if_traced: impl FnOnce() -> bool) -> bool {
        presence.store(word + INSIDE, Relaxed);
        // Either we see the gate shut, or whoever shuts it sees us inside.
        light_fence();
        let gate = self.gate.load(Relaxed);
        if gate != word {
            std::hint::cold_path();
            if !(gate == word | TRACED && if_traced()) {
                presence.store(word, Release);
                return false;
            }
        }
        true
    }

    #[inline(always)]
    pub fn leave(&self) {
        let presence = self.presence();
        // Pairs with the Acquire in `exclude_owner`.
        presence.store(presence.load(Relaxed) - INSIDE, Release);
    }

    /// The caller that has entered.
    pub fn entrant(&self) -> Token {
        let word = self.presence().load(Relaxed) - INSIDE;
        Token(NonZeroUsize::new(word).expect("it is a token's word"))
    }

    /// As [`Self::leave`], and gives the bias up, so that the next to come needs no heavy fence.
    pub fn surrender(&self) {
        // Pairs with the Acquire in `is_biased`, whose caller then sees us inside or gone.
        self.gate.fetch_or(REVOKED, Release);
        self.leave();
    }

    pub fn set_forked(&self) {
        self.gate.fetch_or(FORKED, Relaxed);
    }

    pub fn set_traced(&self, is_traced: bool) {
        if is_traced {
            self.gate.fetch_or(TRACED, Relaxed)
        } else {
            self.gate.fetch_and(!TRACED, Relaxed)
        };
    }

    /// Whether another thread waits for the lock.
    #[inline(always)]
    pub fn is_wanted(&self) -> bool {
        self.wanted.load(Relaxed) > 0
    }

    /// Whether someone was inside a moment ago.
    pub fn is_held(&self) -> bool {
        self.presence().load(Relaxed) & INSIDE != 0 || self.history.try_lock().is_err()
    }

    /// Whether several callers have had the bias.
    pub fn is_shared(&self) -> bool {
        self.is_shared.load(Relaxed)
    }

    pub fn set_crowded(&self, is_crowded: bool) {
        if self.is_crowded.load(Relaxed) != is_crowded {
            self.is_crowded.store(is_crowded, Relaxed);
        }
    }

    #[inline(always)]
    fn is_biased(&self) -> bool {
        self.gate.load(Acquire) & REVOKED == 0
    }

    /// Takes the lock for anyone. A visitor, who has no token, never gets the bias.
    ///
    /// # Panics
    /// The caller has entered already.
    #[inline(always)]
    pub fn lock(&self, caller: Option<Token>) -> Held<'_> {
        let is_inside = caller.is_some_and(|caller| self.presence().load(Relaxed) == caller.word() + INSIDE);
        assert!(!is_inside, "an endpoint was called from within one of its own calls");
        let history = self.try_mutex().or_else(|| caller.and_then(|_| self.yield_for_mutex()));
        let (history, is_counted) = match history {
            Some(history) => (history, false),
            None => (self.await_mutex(caller.is_some()), true),
        };
        self.exclude_owner(Held { history, caller }, is_counted, u32::MAX).expect("it has no limit")
    }

    /// The mutex, if it is free and there is no bias.
    #[inline(always)]
    fn try_mutex(&self) -> Option<MutexGuard<'_, History>> {
        let history = (!self.is_biased()).then(|| self.history.try_lock().ok())??;
        (!self.is_biased()).then_some(history)
    }

    /// The same within a few turns on a crowded core, where others have work to do meanwhile.
    #[cold]
    fn yield_for_mutex(&self) -> Option<MutexGuard<'_, History>> {
        (0..YIELDS_FOR_MUTEX).take_while(|_| self.is_crowded.load(Relaxed)).find_map(|_| {
            std::thread::yield_now();
            self.try_mutex()
        })
    }

    /// Counts itself among those who want the lock, and takes the mutex. A caller first gives the owner a
    /// moment to come to a wait.
    #[cold]
    fn await_mutex(&self, is_caller: bool) -> MutexGuard<'_, History> {
        self.wanted.fetch_add(1, Relaxed);
        let mut spins = if is_caller { COURTESY_SPINS } else { 0 };
        loop {
            while spins > 0 && self.is_biased() {
                spins -= 1;
                std::hint::spin_loop();
            }
            let history = self.history.lock().unwrap_or_else(PoisonError::into_inner);
            if spins == 0 || !self.is_biased() {
                return history;
            }
        }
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
        let was_biased = std::mem::take(&mut history.was_biased);
        if self.is_biased() {
            self.gate.fetch_or(REVOKED, SeqCst);
            heavy_fence();
            // Visitors come seldom.
            history.earn(if caller.is_some() { -REVOCATION } else { 0 });
        } else {
            history.earn(if was_biased { SURRENDER } else { 1 });
        }
        let mut count = 0;
        // Pairs with the Release in `leave`.
        while self.presence().load(Acquire) & INSIDE != 0 {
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
        Some(held)
    }

    /// Ends a hold. If `may_bias`, its caller gets the bias, while the budget lasts.
    #[inline(always)]
    pub fn unlock(&self, mut held: Held<'_>, may_bias: bool) {
        if let Some(caller) = held.caller.filter(|_| may_bias && held.history.budget > Some(0)) {
            held.history.was_biased = true;
            let presence = if caller == Token::EXCLUSIVE {
                &self.exclusive
            } else {
                held.history.presence(caller.word())
            };
            self.presence.store(std::ptr::from_ref(presence).cast_mut(), Release);
            // The first is nobody's.
            self.is_shared.store(held.history.presences.len() > 2, Relaxed);
            let open = |gate| Some(gate & (FORKED | TRACED) | caller.word());
            let _ = self.gate.fetch_update(Relaxed, Relaxed, open);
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
            if caller == Some(Token::EXCLUSIVE) && !revokes && self.lock.enter_exclusively() {
                let count = add();
                self.lock.leave_exclusively();
                return (count, true);
            } else if caller.is_some_and(|caller| self.lock.enter(caller)) {
                let count = add();
                if revokes {
                    self.lock.surrender()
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

    /// An owner, and another caller or a visitor.
    fn rivals() -> [[Option<Token>; 2]; 3] {
        [[token(1), None], [token(1), token(2)], [Some(Token::EXCLUSIVE), None]]
    }

    /// Each comes `times` times.
    fn contend([owner, other]: [Option<Token>; 2], times: u64) {
        let counted = Counted::new();
        counted.bump(owner, false);
        let theirs = counted.clone();
        let thread = thread::spawn(move || (0..times).for_each(|_| _ = theirs.bump(other, false)));
        (0..times).for_each(|time| _ = counted.bump(owner, time % 100 == 1));
        thread.join().unwrap();
        assert_eq!(counted.bump(None, false).0, 2 * times + 2);
    }

    #[cfg(loom)]
    #[test]
    fn loom_owner_never_overlaps_a_visitor_or_a_caller_that_takes_the_bias() {
        for pair in rivals() {
            let mut model = loom::model::Builder::new();
            model.preemption_bound = Some(2);
            model.check(move || contend(pair, 2));
        }
    }

    #[cfg(not(loom))]
    #[test]
    fn holders_never_overlap() {
        for pair in rivals() {
            contend(pair, 50_000);
        }
    }

    #[cfg(not(loom))]
    #[test]
    fn bias_outlives_a_visit_and_passes_from_an_owner_that_never_comes_back() {
        let counted = Counted::new();
        let is_biased_after = |caller, times| (0..=times).fold(false, |_, _| counted.bump(caller, false).1);
        if !is_biased_after(token(1), 1) {
            return assert!(!weftline_sys::fence::enable_across_threads());
        }
        counted.bump(None, false);
        assert!(is_biased_after(token(1), 1));
        assert!(is_biased_after(token(2), 1));
        assert!(!is_biased_after(token(1), 0));
    }

    #[cfg(not(loom))]
    #[test]
    fn callers_keep_getting_the_bias_only_if_they_give_it_up() {
        let biased_turns = |surrenders: bool| {
            let counted = Counted::new();
            let is_biased = |&turn: &usize| {
                counted.bump(token(1 + turn % 2), false);
                counted.bump(token(1 + turn % 2), surrenders).1
            };
            (0..2000).filter(is_biased).count()
        };
        if weftline_sys::fence::enable_across_threads() {
            assert_eq!(biased_turns(true), 2000);
            assert!((1..20).contains(&biased_turns(false)));
        }
    }
}
