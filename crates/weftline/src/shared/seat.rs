//! Who waits for what, and which of them drives progress.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::Waker;
use std::thread::Thread;

use hashbrown::HashMap;

use crate::runtime::Pacer;
use crate::{Buffer, Operation};

/// What a thread or a task waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    Operation(Operation),
    /// A waiting message, a notification, an event, a connection or a raw completion.
    News,
    /// Bytes, or the end, of this stream.
    Readable(u64),
    /// Its acceptance, room in it, or the end of its sends.
    Writable(u64),
    /// A stream to accept at this port.
    Streams(u16),
    /// The end of this call.
    Call(u64),
    /// A request to serve at this port.
    Requests(u16),
    /// A client has given up a call.
    Cancellations,
    /// The stand-in waits for nothing.
    Nothing,
}

/// What is done once the lock has been let go.
pub(crate) enum Errand {
    Wake(Waker),
    Forget(Waker),
    Free(Buffer),
    Unpark(Arc<Follower>),
    Summon,
}

/// A thread that waits while another drives.
pub(crate) struct Follower {
    woken: AtomicBool,
    thread: Thread,
}

impl Follower {
    pub fn current() -> Arc<Self> {
        Arc::new(Self { woken: false.into(), thread: std::thread::current() })
    }

    pub fn wake(&self) {
        self.woken.store(true, Release);
        self.thread.unpark();
    }

    pub fn is_woken(&self) -> bool {
        // Pairs with the Release in `wake`.
        self.woken.load(Acquire)
    }
}

/// The one thread that polls the links, or sleeps on them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Driver {
    /// Tells it whether another has taken its place.
    pub ticket: u64,
    pub topic: Topic,
    /// Its topic has come up since it last looked.
    pub woken: bool,
}

#[derive(Default)]
pub(crate) struct Seat {
    pub(super) driver: Option<Driver>,
    pub(super) last_ticket: u64,
    /// A thread sleeps on the links. It may have lost the seat since.
    pub(super) asleep: bool,
    pub(super) roused: bool,
    /// The seat is empty, but its last driver is expected back at once.
    pub(super) reserved: bool,
    /// The stand-in waits for the sleeper to wake.
    pub(super) stand_in_parked: bool,
    /// The engine has been used since the links were armed, so whoever armed them must do so again.
    pub(super) disturbed: bool,
    /// An event loop may be asleep on the descriptor; the descriptor needs clearing.
    pub(super) watched: bool,
    pub(super) alarmed: bool,
    /// Some topic has come up since the event loop last armed.
    pub(super) unreported: bool,
    /// A future has been pending, at some time.
    pub(super) has_tasks: bool,
    pub(super) has_errands: bool,
    pub(super) errands: Vec<Errand>,
    pub(super) followers: Vec<(Topic, Arc<Follower>)>,
    tasks: HashMap<Topic, Vec<Waker>>,
    pub(super) pacer: Pacer,
    /// Polls since the clock was read, with no stand-in to keep time.
    pub(super) polls: u8,
}

impl Seat {
    pub fn defer(&mut self, errand: Errand) {
        self.errands.push(errand);
        self.has_errands = true;
    }

    #[inline(always)]
    pub fn disturb(&mut self) {
        (self.disturbed, self.has_errands) = (true, true);
    }

    /// Whether more has been done with the lock than to write to a ring.
    #[inline(always)]
    pub fn is_disturbed(&self) -> bool {
        self.disturbed
    }

    /// Has all who wait for `topic` look again.
    #[inline]
    pub fn wake(&mut self, topic: Topic) {
        self.wake_some(topic, usize::MAX);
    }

    /// Has one thread, and every task, look at a queue that now holds `queued` things.
    #[inline]
    pub fn wake_for_one(&mut self, topic: Topic, queued: usize) {
        let driver_takes_it = queued == 1 && self.driver.is_some_and(|driver| driver.topic == topic);
        self.wake_some(topic, usize::from(!driver_takes_it));
    }

    #[inline]
    fn wake_some(&mut self, topic: Topic, threads: usize) {
        self.unreported = true;
        self.has_errands |= self.watched;
        if let Some(driver) = self.driver.as_mut().filter(|driver| driver.topic == topic) {
            driver.woken = true;
            if self.asleep {
                self.disturb();
            }
        }
        if !(self.followers.is_empty() && self.tasks.is_empty()) {
            self.wake_others(topic, threads);
        }
    }

    #[inline(never)]
    fn wake_others(&mut self, topic: Topic, threads: usize) {
        let followers = self.followers.extract_if(.., |follower| follower.0 == topic).take(threads);
        self.errands.extend(followers.map(|follower| Errand::Unpark(follower.1)));
        self.errands.extend(self.tasks.remove(&topic).into_iter().flatten().map(Errand::Wake));
        self.has_errands |= !self.errands.is_empty();
    }

    pub(super) fn wake_everyone(&mut self) {
        self.errands.extend(self.followers.drain(..).map(|follower| Errand::Unpark(follower.1)));
        self.errands.extend(self.tasks.drain().flat_map(|(_, wakers)| wakers).map(Errand::Wake));
        (self.driver, self.unreported) = (None, true);
        self.disturb();
    }

    pub(super) fn register(&mut self, topic: Topic, waker: &Waker) {
        let wakers = self.tasks.entry(topic).or_default();
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        if !std::mem::replace(&mut self.has_tasks, true) {
            // The stand-in spins less from now on.
            self.wake(Topic::Nothing);
        }
    }

    /// Lets go of a task that may wait for `topic` no longer. It is woken, in case it does.
    pub(super) fn withdraw(&mut self, topic: Topic, waker: &Waker) {
        let Some(wakers) = self.tasks.get_mut(&topic) else { return };
        self.errands.extend(wakers.extract_if(.., |known| known.will_wake(waker)).map(Errand::Wake));
        self.has_errands |= !self.errands.is_empty();
        if wakers.is_empty() {
            self.tasks.remove(&topic);
        }
    }

    /// Drops the wakers of a topic that will never come up again.
    #[inline]
    pub fn forget(&mut self, topic: Topic) {
        if !self.tasks.is_empty() {
            self.tasks
                .remove(&topic)
                .into_iter()
                .flatten()
                .for_each(|waker| self.defer(Errand::Forget(waker)));
        }
    }

    pub(super) fn is_held_by(&self, ticket: u64) -> bool {
        self.driver.is_some_and(|driver| driver.ticket == ticket)
    }

    pub(super) fn is_held_by_stand_in(&self) -> bool {
        self.driver.is_some_and(|driver| driver.topic == Topic::Nothing)
    }

    /// Whether one who has no more time to spin should take the seat.
    pub(super) fn is_on_offer(&self) -> bool {
        self.driver.is_none() && !self.asleep && !self.reserved
    }

    /// Sends the stand-in back to keeping time.
    pub(super) fn dismiss_stand_in(&mut self) {
        (self.driver, self.reserved) = (None, true);
        self.disturb();
    }

    /// Offers the empty seat to a thread that waits. Returns whether there is one.
    pub(super) fn offer(&mut self) -> bool {
        self.reserved = false;
        // A sleeper that lost the seat is waking already.
        if !self.asleep && !self.followers.is_empty() {
            let (_, follower) = self.followers.remove(0);
            self.defer(Errand::Unpark(follower));
            return true;
        }
        self.asleep
    }
}
