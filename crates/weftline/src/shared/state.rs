//! All that the handles of an endpoint share, its lock, and passing on what the engine has done.

use std::collections::BTreeSet;
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::thread::Thread;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use weftline_link::{Link, Poller};
use weftline_proto::Lane;
use weftline_proto::limits::SERVICE_SPACE;

use super::parcel::{Line, Parcels};
use super::seat::{Errand, Seat, Topic};
use crate::rpc::Calls;
use crate::runtime::{Alarms, Core, Signal};
use crate::stream::Streams;
use crate::{Endpoint, Error, Fault, Finished, Operation, Peer, Result};

pub(crate) struct Hub {
    state: Mutex<State>,
    /// How many threads wait for the lock. One that spins with it lets them in.
    pub(super) wanted: AtomicU32,
    /// Raised by the stand-in each period, and lowered by whoever drives.
    pub(super) chores_due: AtomicBool,
    /// Tasks wait, and the stand-in should drive at once.
    pub(super) summoned: AtomicBool,
    pub(super) stand_in: OnceLock<Thread>,
    /// There is no stand-in.
    pub(super) manual: bool,
    /// Ends the sleep on the links. Only the sleeper clears it.
    pub(super) rouse: Signal,
    pub(super) links: Poller,
    pub(super) alarms: OnceLock<(Alarms, std::os::fd::OwnedFd)>,
    pub(super) spin: Duration,
    process: u32,
}

pub(crate) struct State {
    pub endpoint: Endpoint,
    pub seat: Seat,
    pub closed: bool,
    pub streams: Streams,
    pub calls: Calls,
    pub parcels: Parcels,
    /// The operations that no future waits for.
    pub purposes: HashMap<Operation, Purpose>,
    pub timers: BTreeSet<(Instant, Timer)>,
    /// The engine's news that has been passed on, or that was only a parcel.
    pub(super) news: u64,
    endings: u64,
}

/// Why an operation was started.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Purpose {
    /// Only its buffer needs freeing.
    Orphan,
    /// It sends some of this stream.
    Chunk(u64),
    /// It fetches a parcel.
    Landing(Line),
    /// It sends the body of this call.
    Body(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    /// The deadline of this call.
    Call(u64),
    /// Whoever waits for news should look again.
    News,
}

/// The lock. Wakers are called, and users' buffers freed, only once it has been let go.
pub(crate) struct Guard<'a> {
    pub(super) hub: &'a Hub,
    /// `None` only within this module's methods.
    state: Option<MutexGuard<'a, State>>,
}

impl Hub {
    pub(super) fn new(mut endpoint: Endpoint, manual: bool) -> io::Result<Self> {
        let (links, spin) = (endpoint.runtime.enter().links.poller().clone(), endpoint.config.spin);
        let state = State {
            endpoint,
            seat: Seat::default(),
            closed: false,
            streams: Streams::default(),
            calls: Calls::default(),
            parcels: Parcels::default(),
            purposes: HashMap::new(),
            timers: BTreeSet::new(),
            news: 0,
            endings: 0,
        };
        Ok(Self {
            state: Mutex::new(state),
            wanted: 0.into(),
            chores_due: true.into(),
            summoned: false.into(),
            stand_in: OnceLock::new(),
            manual,
            rouse: Signal::new()?,
            links,
            alarms: OnceLock::new(),
            spin,
            process: std::process::id(),
        })
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_> {
        Guard { hub: self, state: Some(self.acquire()) }
    }

    /// Whether this is a forked child's copy, which must leave the parent's links alone.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// The lock, for a `Drop`.
    pub fn lock_unless_inherited(&self) -> Option<Guard<'_>> {
        (!self.is_inherited()).then(|| self.lock())
    }

    #[inline(always)]
    fn acquire(&self) -> MutexGuard<'_, State> {
        match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => self.queue_up(),
        }
    }

    #[cold]
    fn queue_up(&self) -> MutexGuard<'_, State> {
        self.wanted.fetch_add(1, Relaxed);
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        self.wanted.fetch_sub(1, Relaxed);
        state
    }

    pub(super) fn unpark_stand_in(&self) {
        self.stand_in.get().into_iter().for_each(Thread::unpark);
    }
}

impl Guard<'_> {
    pub(super) fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        self.release();
        let result = work();
        self.state = Some(self.hub.acquire());
        result
    }

    #[inline(always)]
    fn release(&mut self) {
        match self.state.take() {
            Some(state) if state.seat.has_errands => run_errands(self.hub, state),
            state => drop(state),
        }
    }
}

impl State {
    /// Tells the sleeper and the event loop, if they need to look again.
    pub(super) fn signal(&mut self, hub: &Hub) {
        let Self { seat, endpoint, .. } = self;
        let disturbed = std::mem::take(&mut seat.disturbed);
        if disturbed && hub.manual {
            endpoint.runtime.enter().links.flush();
        }
        if disturbed && seat.asleep && !std::mem::replace(&mut seat.roused, true) {
            hub.rouse.raise();
        }
        if (disturbed || seat.unreported) && std::mem::take(&mut seat.watched) {
            hub.alarms.get().into_iter().for_each(|(alarms, _)| alarms.finished.raise());
            seat.alarmed = true;
        }
    }
}

#[inline(never)]
fn run_errands(hub: &Hub, mut state: MutexGuard<'_, State>) {
    state.signal(hub);
    state.seat.has_errands = false;
    let errands = std::mem::take(&mut state.seat.errands);
    drop(state);
    for errand in errands {
        match errand {
            Errand::Wake(waker) => waker.wake(),
            Errand::Forget(waker) => drop(waker),
            Errand::Free(buffer) => drop(buffer),
            Errand::Unpark(follower) => follower.wake(),
            Errand::Summon => {
                hub.summoned.store(true, Relaxed);
                hub.unpark_stand_in();
            }
        }
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.release();
    }
}

impl Deref for Guard<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        self.state.as_ref().expect("the lock is held")
    }
}

impl DerefMut for Guard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        self.state.as_mut().expect("the lock is held")
    }
}

impl State {
    /// The endpoint, unless it has been closed.
    #[inline(always)]
    pub fn open(&mut self) -> Result<&mut Endpoint> {
        if self.closed { Err(Error::Closed) } else { Ok(&mut self.endpoint) }
    }

    /// Runs something that may post, complete or make progress.
    #[inline]
    pub fn with<R>(&mut self, visit: impl FnOnce(&mut Endpoint) -> R) -> R {
        let result = visit(&mut self.endpoint);
        self.settle();
        result
    }

    /// Follows anything that may have posted, completed or made progress.
    #[inline]
    pub fn settle(&mut self) {
        self.seat.disturb();
        self.pass_on(true);
    }

    /// Passes on all that the engine has done. Returns whether there was anything.
    #[inline]
    pub fn dispatch(&mut self) -> bool {
        let core = self.endpoint.runtime.enter();
        let any = core.engine.has_completion(Lane::Owned) || core.news() != self.news;
        drop(core);
        (any || self.endpoint.table.has_over()) && self.dispatch_all()
    }

    #[inline(never)]
    fn dispatch_all(&mut self) -> bool {
        loop {
            while self.take_parcel() {}
            self.endpoint.collect();
            let Some(operation) = self.endpoint.table.next_over() else {
                let engine = &self.endpoint.runtime.enter().engine;
                if engine.has_waiting(SERVICE_SPACE) {
                    continue;
                }
                break;
            };
            let purpose = if self.purposes.is_empty() { None } else { self.purposes.remove(&operation) };
            match purpose {
                None => self.seat.wake(Topic::Operation(operation)),
                Some(purpose) => {
                    self.endpoint.table.take(operation).into_iter().for_each(|done| self.serve(purpose, done))
                }
            }
        }
        let core = self.endpoint.runtime.enter();
        let (news, endings) = (core.news(), core.engine.endings());
        drop(core);
        if std::mem::replace(&mut self.news, news) != news {
            self.seat.wake(Topic::News);
        }
        if std::mem::replace(&mut self.endings, endings) != endings {
            self.fail_streams_of_lost_peers();
            self.fail_calls_of_lost_peers();
            self.dispatch();
        }
        true
    }

    fn serve(&mut self, purpose: Purpose, finished: Finished) {
        match purpose {
            Purpose::Orphan => self.seat.defer(Errand::Free(finished.buffer)),
            Purpose::Chunk(stream) => self.on_chunk_sent(stream, finished),
            Purpose::Landing(line) => self.on_landed(line, finished),
            Purpose::Body(call) => self.on_body_sent(call, finished),
        }
    }

    /// Has an operation that may be over already served when it is.
    pub fn assign(&mut self, operation: Operation, purpose: Purpose) {
        match self.endpoint.table.take(operation) {
            Some(finished) => self.serve(purpose, finished),
            None => _ = self.purposes.insert(operation, purpose),
        }
        self.seat.disturb();
    }

    #[inline(always)]
    pub(super) fn report_raw(&mut self) {
        if self.endpoint.runtime.enter().engine.has_completion(Lane::Raw) {
            self.seat.wake(Topic::News);
        }
    }

    pub fn set_timer(&mut self, at: Instant, timer: Timer) {
        if self.timers.first().is_none_or(|first| at < first.0) {
            self.seat.disturb();
        }
        self.timers.insert((at, timer));
    }

    /// Runs the timers that are due, and returns when the next is.
    pub(super) fn run_timers(&mut self) -> Option<Instant> {
        loop {
            let &(at, timer) = self.timers.first()?;
            if at > Instant::now() {
                return Some(at);
            }
            self.timers.pop_first();
            match timer {
                Timer::Call(call) => self.fail_call(call, Error::TimedOut),
                Timer::News => self.seat.wake(Topic::News),
            }
        }
    }

    /// Whether the channel to a peer that has been used has ended.
    pub fn has_lost(&mut self, peer: Peer) -> bool {
        self.endpoint.runtime.enter().engine.is_connected(peer).is_none()
    }

    #[cold]
    pub fn explain(&mut self, peer: Peer, fault: Fault) -> Error {
        let Core { engine, .. } = &*self.endpoint.runtime.enter();
        if self.closed { Error::Closed } else { Error::of_fault(engine, Some(peer), fault) }
    }

    pub(super) fn close(&mut self) -> Result<()> {
        if self.closed {
            return Ok(());
        }
        self.end_streams();
        self.end_calls();
        self.closed = true;
        let outcome = self.with(Endpoint::shut_down);
        self.seat.wake_everyone();
        outcome
    }
}
