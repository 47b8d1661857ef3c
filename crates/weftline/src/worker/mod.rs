//! The worker: the engine and the links behind one lock, with one wait loop and one progress thread.
//!
//! Every API is a view of a worker. A call takes the lock once, as a [`Caller`]. While one caller has the
//! worker to itself the lock is biased to it, and leaving costs a test and a store. Otherwise, leaving
//! [settles](Guard::leave_slowly): it passes on what the call did to those who wait.

mod ages;
mod blocking;
mod buffers;
mod callbacks;
mod core;
mod event_loop;
mod exit;
mod lock;
mod monitor;
mod operations;
mod owner;
mod pace;
mod paired;
mod plans;
mod progress;
mod reentrant;
mod sighting;
mod state;
mod thread;
mod wait;
mod waiters;

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{OnceLock, Weak};

use weftline_link::{Address, Link, Poller};
use weftline_mem::device::Drivers;
use weftline_sys::event::Event;
use weftline_sys::fork::Origin;
use weftline_trace::Op;
use weftline_trace::hook::Call;

pub(crate) use self::blocking::{BLOCKING, CANCEL_GRACE, Finder, Loan};
pub use self::callbacks::Waiting;
pub(crate) use self::core::{Core, Timer};
use self::core::{DISTURBED, HELD_SLOWLY, Signals};
use self::event_loop::Alarms;
pub(crate) use self::lock::Token;
use self::lock::{BiasedLock, Held};
pub(crate) use self::monitor::Witness;
pub(crate) use self::operations::{Access, Receiving};
pub use self::owner::{INTERRUPT_GAP, link_options};
pub(crate) use self::owner::{Lease, Owner};
pub(crate) use self::pace::Company;
pub use self::reentrant::ReentrantLock;
pub(crate) use self::sighting::{Detail, Sighting};
pub(crate) use self::state::{Purpose, Service, State};
use self::thread::ProgressThread;
pub(crate) use self::waiters::{Errand, Topic};
use crate::config::Config;
use crate::error::{Result, inherited};

/// What every handle of one endpoint shares.
pub(crate) struct Worker {
    lock: BiasedLock,
    signals: Signals,
    /// It is dropped by [`Worker::destroy`], and in a forked child never.
    state: UnsafeCell<ManuallyDrop<State>>,
    /// How the lock is held, unless that is by the bias. Only the holder touches it.
    hold: UnsafeCell<Hold>,
    leases: UnsafeCell<owner::Leases>,
    this: Weak<Self>,
    is_destroyed: AtomicBool,
    origin: Origin,
    thread: ProgressThread,
    links: Poller,
    /// Ends the sleep on the links. Only the sleeper clears it.
    rouse: Event,
    alarms: OnceLock<Alarms>,
    pub config: Config,
    pub address: Address,
    /// The endpoint's public name, as traces give it.
    pub name: u64,
    pub drivers: &'static Drivers,
}

// SAFETY: the state, the hold and the leases are reached only by whoever has the lock, and the state may be sent.
unsafe impl Sync for Worker where State: Send {}
// SAFETY: as above. A hold ends on the thread that began it, since a guard stays there.
unsafe impl Send for Worker where State: Send {}

impl weftline_sys::fork::Watcher for Worker {
    fn on_fork(&self) {
        self.lock.set_forked();
    }
}

impl weftline_trace::hook::Mirror for Worker {
    fn switch(&self, on: bool) {
        self.lock.set_traced(on);
    }
}

impl std::panic::RefUnwindSafe for Worker {}
impl std::panic::UnwindSafe for Worker {}

#[derive(Default)]
struct Hold {
    /// It borrows the worker's own lock.
    mutex: Option<Held<'static>>,
    /// The holder has lent the endpoint, whose calls come and go under this hold.
    is_lent: bool,
}

/// One who calls a worker.
#[derive(Clone, Copy)]
pub(crate) struct Caller<'a> {
    pub worker: &'a Worker,
    token: Token,
}

/// The caller with [`Token::EXCLUSIVE`], who enters and leaves with one store each.
#[derive(Clone, Copy)]
pub(crate) struct Exclusive<'a>(&'a Worker);

/// The lock. Wakers are called, users' buffers freed and logs written only once it has been let go.
pub(crate) struct Guard<'a> {
    /// Not a reference, since the worker may be freed as soon as the lock is.
    worker: NonNull<Worker>,
    borrow: PhantomData<&'a Worker>,
}

/// The lock, held by the bias for work that leaves nothing to settle.
struct Entered<'a>(Guard<'a>);

impl Worker {
    /// # Safety
    /// While the caller is in use, no other thread uses one with this token. With [`Token::LENT`], this
    /// thread is inside [`Guard::lend`]. The worker has not been destroyed.
    #[inline(always)]
    pub unsafe fn caller(&self, token: Token) -> Caller<'_> {
        Caller { worker: self, token }
    }

    /// # Safety
    /// As for [`Self::caller`] with [`Token::EXCLUSIVE`], or else that token can no longer have the bias.
    #[inline(always)]
    pub unsafe fn exclusive(&self) -> Exclusive<'_> {
        Exclusive(self)
    }

    /// Whether this is a forked child's copy, which shares the parent's links and must leave them alone.
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Begins a call, if calls are being traced. It lasts until it is dropped, or given to
    /// [`end`](crate::traced::end). `values` has zeros for the endpoint and the error.
    #[inline(always)]
    pub fn enter_call<const N: usize>(&self, op: Op, values: [u64; N]) -> Option<Call<N>> {
        #[inline(never)]
        fn enter<const N: usize>(name: u64, op: Op, mut values: [u64; N]) -> Call<N> {
            values[0] = name;
            Call::enter(op, values)
        }
        weftline_trace::is_on().then(|| enter(self.name, op, values))
    }

    /// The lock, for one who may outlive the endpoint and comes seldom. `None` if it has gone.
    pub fn visit(&self) -> Option<Guard<'_>> {
        (!self.is_inherited()).then(|| self.lock.lock(None)).and_then(|held| self.guard(held))
    }

    #[inline(always)]
    fn guard<'a>(&'a self, held: Held<'a>) -> Option<Guard<'a>> {
        if self.is_destroyed.load(Relaxed) {
            return None;
        }
        let mut guard = Guard { worker: self.into(), borrow: PhantomData };
        // SAFETY: the guard takes it out again, before its own borrow of the worker ends.
        guard.hold().mutex = Some(unsafe { std::mem::transmute::<Held<'a>, Held<'static>>(held) });
        guard.state().core.flags |= HELD_SLOWLY;
        Some(guard)
    }

    /// Frees the links and all else, though regions and listeners may keep the worker.
    ///
    /// # Safety
    /// No [`Caller`] is used from now on, and nobody waits.
    unsafe fn destroy(&self) {
        let held = self.lock.lock(None);
        if self.is_destroyed.swap(true, Relaxed) {
            return;
        }
        // SAFETY: we hold the lock, and visitors now find nothing.
        let state = unsafe { ManuallyDrop::take(&mut *self.state.get()) };
        drop(held);
        drop(state);
        weftline_trace::log::flush();
    }
}

impl<'a> Caller<'a> {
    /// The lock, if it is biased to this caller.
    #[inline(always)]
    fn enter(self) -> Option<Entered<'a>> {
        self.enter_asking(|| true)
    }

    /// The lock for work in place, unless calls are being traced.
    #[inline(always)]
    fn enter_untraced(self) -> Option<Entered<'a>> {
        self.enter_asking(|| false)
    }

    /// The same, unless they are and `may_enter`, which is asked only then, says no.
    #[inline(always)]
    fn enter_asking(self, may_enter: impl FnOnce() -> bool) -> Option<Entered<'a>> {
        let has_entered = self.worker.lock.enter_asking(self.token, may_enter);
        has_entered.then(|| Entered(Guard { worker: self.worker.into(), borrow: PhantomData }))
    }

    /// The lock, unless this is a forked child.
    #[inline(always)]
    pub fn try_lock(self) -> Option<Guard<'a>> {
        match self.enter() {
            Some(entered) => Some(entered.into_guard()),
            None => self.lock_slowly(),
        }
    }

    /// The same, with the error for a forked child.
    #[inline(always)]
    pub fn lock(self) -> Result<Guard<'a>> {
        self.try_lock().ok_or_else(inherited)
    }

    /// The same, unless the endpoint has been closed.
    #[inline(always)]
    pub fn lock_open(self) -> Result<Guard<'a>> {
        self.lock().and_then(|guard| guard.check_open().map(|()| guard))
    }

    #[inline(never)]
    fn lock_slowly(self) -> Option<Guard<'a>> {
        let worker = self.worker;
        if worker.is_inherited() {
            return None;
        } else if self.token != Token::LENT {
            return worker.guard(worker.lock.lock(Some(self.token)));
        }
        let mut guard = Guard { worker: worker.into(), borrow: PhantomData };
        guard.state().core.flags |= HELD_SLOWLY;
        Some(guard)
    }
}

impl<'a> Exclusive<'a> {
    /// As [`Caller::enter_untraced`].
    #[inline(always)]
    fn enter(self) -> Option<Entered<'a>> {
        self.0.lock.enter_exclusively().then(|| Entered(Guard { worker: self.0.into(), borrow: PhantomData }))
    }

    /// As [`Entered::leave`].
    #[inline(always)]
    fn leave(self, entered: Entered<'a>) {
        std::mem::forget(entered);
        self.0.lock.leave_exclusively();
    }
}

impl<'a> Entered<'a> {
    #[inline(always)]
    fn into_guard(self) -> Guard<'a> {
        Guard { worker: ManuallyDrop::new(self).0.worker, borrow: PhantomData }
    }

    #[inline(always)]
    fn core(&mut self) -> &mut Core {
        &mut self.0.state().core
    }

    /// Leaves, with no test for work that it cannot have left.
    #[inline(always)]
    fn leave(self) {
        ManuallyDrop::new(self).0.worker().lock.leave();
    }
}

impl<'a> Guard<'a> {
    #[inline(always)]
    pub fn worker(&self) -> &'a Worker {
        // SAFETY: it is borrowed for `'a`.
        unsafe { self.worker.as_ref() }
    }

    /// The state, for work that [disturbs](Core::disturb) nobody unless it says so.
    #[inline(always)]
    pub fn state(&mut self) -> &mut State {
        // SAFETY: this guard has the lock, and so the only way to the state.
        unsafe { &mut *self.worker().state.get() }
    }

    #[inline(always)]
    fn hold(&mut self) -> &mut Hold {
        // SAFETY: as in `state`.
        unsafe { &mut *self.worker().hold.get() }
    }

    /// Runs `work`, in which callers with [`Token::LENT`] use this hold as their own.
    pub fn lend<R>(&mut self, work: impl FnOnce() -> R) -> R {
        struct Lending<'g, 'a>(&'g mut Guard<'a>, bool);
        impl Drop for Lending<'_, '_> {
            fn drop(&mut self) {
                self.0.hold().is_lent = self.1;
            }
        }
        let was_lent = std::mem::replace(&mut self.hold().is_lent, true);
        let _lending = Lending(self, was_lent);
        work()
    }

    /// Runs `work` with the lock let go.
    fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        /// Takes the lock back even after a panic, since the guard will let go of it again.
        struct Away<'a>(&'a Worker, Option<Token>);
        impl Drop for Away<'_> {
            fn drop(&mut self) {
                // A waker may have called the endpoint, and earned the bias.
                let (worker, token) = (self.0, self.1);
                if !token.is_some_and(|token| worker.lock.enter(token)) {
                    let guard = worker.guard(worker.lock.lock(token));
                    std::mem::forget(guard.expect("a worker is not destroyed while someone waits"));
                }
            }
        }
        if self.hold().is_lent {
            return work();
        }
        let worker = self.worker();
        let token = self.hold().mutex.as_ref().map_or_else(|| Some(worker.lock.entrant()), Held::caller);
        let errands = self.unlock(false);
        let _away = Away(worker, token);
        errands.run();
        work()
    }

    /// Settles, lets go of the lock, and does what had to wait for that.
    #[inline(never)]
    fn leave_slowly(&mut self) {
        if self.hold().is_lent {
            self.state().dispatch();
        } else {
            self.unlock(true).run();
        }
    }

    /// Passes on what has been done to those who wait, and lets go of the lock. Unless the call `is_over`, the
    /// bias goes too.
    #[inline(always)]
    fn unlock(&mut self, is_over: bool) -> waiters::Errands {
        let (worker, held) = (self.worker(), self.hold().mutex.take());
        /// Lets go even if a bug panics below.
        struct Unlock<'a>(&'a Worker, Option<Held<'a>>, bool);
        impl Drop for Unlock<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                match (self.1.take(), self.2) {
                    (Some(held), may_bias) => self.0.lock.unlock(held, may_bias),
                    (None, true) => self.0.lock.leave(),
                    (None, false) => self.0.lock.surrender(),
                }
            }
        }
        let is_caller = held.as_ref().is_none_or(|held| held.caller().is_some());
        let mut unlock = Unlock(worker, held, false);
        let state = self.state();
        // Whoever has armed the links may sleep for long, and without our thread nobody may come at all.
        if state.core.waiters.asleep || state.core.waiters.watched || worker.thread.is_absent() {
            state.flush_service();
        }
        state.dispatch();
        let core = &mut state.core;
        if is_caller {
            core.note_call();
            if core.flags & DISTURBED != 0 {
                worker.thread.need(core);
            }
        }
        if core.links.holds_frames() {
            worker.send_held_frames_soon(core);
        }
        worker.signal(core);
        core.flags = 0;
        unlock.2 = is_over && core.waiters.allow_bias();
        core.waiters.take_errands()
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.flags == 0 {
            self.worker().lock.leave();
        } else {
            std::hint::cold_path();
            // A copy, so that this one need not live in memory.
            ManuallyDrop::new(Guard { worker: self.worker, borrow: PhantomData }).leave_slowly();
        }
    }
}

impl Deref for Guard<'_> {
    type Target = Core;

    #[inline(always)]
    fn deref(&self) -> &Core {
        // SAFETY: as in `state`.
        &unsafe { &*self.worker().state.get() }.core
    }
}

/// Whatever is done this way is taken to [disturb](Core::disturb) those who wait.
impl DerefMut for Guard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Core {
        let core = &mut self.state().core;
        core.disturb();
        core
    }
}
