//! Who waits for what, and which of them leads: polls the links for everyone, or sleeps on them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use smallvec::SmallVec;
use weftline_proto::RequestId;

use super::pace::{Odds, Pacer};
use crate::buffer::Buffer;

/// After this many calls that do not wait, the progress thread stops leading, and the lock may be biased.
const CALLS_TO_DISMISS: u8 = 32;

/// What a thread or a task waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    /// Its waker lies in the request itself.
    Request(RequestId),
    /// A waiting message, a notification, an event, a connection, or a completion on a lane that is polled.
    News,
    /// Something of the service's: a kind, and which one.
    Service(u8, u64),
    /// The progress thread waits for nothing.
    Nothing,
}

/// What is done once the lock has been let go.
pub(crate) enum Errand {
    Wake(Waker),
    Forget(Waker),
    Free(Buffer),
    Unpark(Thread),
}

#[must_use]
pub(super) struct Errands(Option<SmallVec<[Errand; 4]>>);

impl Errands {
    #[inline(always)]
    pub fn run(self) {
        #[inline(never)]
        fn run_all(errands: SmallVec<[Errand; 4]>) {
            for errand in errands {
                match errand {
                    Errand::Wake(waker) => waker.wake(),
                    Errand::Forget(waker) => drop(waker),
                    Errand::Free(buffer) => drop(buffer),
                    Errand::Unpark(thread) => thread.unpark(),
                }
            }
        }
        if let Some(errands) = self.0 {
            run_all(errands);
        }
        weftline_trace::log::flush();
    }
}

/// A thread that waits while another leads. It does not park, so it serves while the process exits too.
#[derive(Default)]
pub(super) struct Follower {
    woken: AtomicBool,
    is_asleep: Mutex<bool>,
    changed: Condvar,
}

impl Wake for Follower {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, Release);
        if *self.is_asleep.lock().unwrap_or_else(PoisonError::into_inner) {
            self.changed.notify_one();
        }
    }
}

impl Follower {
    pub fn is_woken(&self) -> bool {
        // Pairs with the Release in `wake`.
        self.woken.load(Acquire)
    }

    pub fn sleep(&self, deadline: Option<Instant>) {
        let mut is_asleep = self.is_asleep.lock().unwrap_or_else(PoisonError::into_inner);
        *is_asleep = true;
        let goes_on = |_: &mut bool| !self.is_woken();
        let left =
            deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        *self
            .changed
            .wait_timeout_while(is_asleep, left, goes_on)
            .unwrap_or_else(PoisonError::into_inner)
            .0 = false;
    }
}

/// The one thread that polls the links, or sleeps on them.
#[derive(Clone, Copy, Debug)]
struct Leader {
    /// Tells it whether another has taken its place.
    ticket: u64,
    topic: Topic,
}

#[derive(Default)]
pub(crate) struct Waiters {
    leader: Option<Leader>,
    last_ticket: u64,
    /// A thread sleeps on the links, and has or has not been told to wake. It may lead no longer.
    pub(super) asleep: bool,
    pub(super) roused: bool,
    /// Nobody leads, but the last leader is expected back at once.
    pub(super) reserved: bool,
    /// The progress thread waits for the sleeper to wake.
    pub(super) thread_parked: bool,
    /// An event loop may be asleep on the descriptor; the descriptor needs clearing.
    pub(super) watched: bool,
    pub(super) alarmed: bool,
    /// Some topic has come up since the event loop last armed.
    pub(super) unreported: bool,
    /// A future has been pending, at some time.
    pub(super) has_tasks: bool,
    errands: Vec<Errand>,
    followers: Vec<(Topic, Arc<Follower>)>,
    /// Kept for the next thread that follows. A late wake-up only makes that one look again.
    spare_followers: Vec<Arc<Follower>>,
    tasks: HashMap<Topic, Vec<Waker>>,
    pub(super) pacer: Pacer,
    pub(super) odds: Odds,
    /// Polls since the clock was read, with no progress thread to keep time.
    pub(super) polls: u8,
    /// Calls since the present leader began.
    calls: u8,
}

impl Waiters {
    /// Whether no thread and no event loop needs to hear of what a caller does.
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.leader.is_none() && !self.must_be_told()
    }

    #[inline(always)]
    fn must_be_told(&self) -> bool {
        (self.asleep && !self.roused) || self.watched || !self.followers.is_empty()
    }

    /// Whether a caller may have the lock to itself. A leader that has yielded its core will look for itself.
    #[inline(always)]
    pub(super) fn allow_bias(&self) -> bool {
        let has_yielded =
            |leader: Leader| self.pacer.is_crowded() && !self.asleep && leader.topic != Topic::Nothing;
        self.leader.is_none_or(has_yielded) && !self.must_be_told()
    }

    pub(super) fn defer(&mut self, errand: Errand) {
        self.errands.push(errand);
    }

    #[inline(always)]
    pub(super) fn has_errands(&self) -> bool {
        !self.errands.is_empty()
    }

    #[inline(always)]
    pub(super) fn take_errands(&mut self) -> Errands {
        Errands(self.has_errands().then(|| self.errands.drain(..).collect()))
    }

    /// Wakes every task that waits for `topic`, and up to this many threads. Returns whether anyone is to
    /// be told.
    #[inline]
    pub(super) fn wake(&mut self, topic: Topic, threads: usize) -> bool {
        self.unreported = true;
        if !(self.followers.is_empty() && self.tasks.is_empty()) {
            self.wake_others(topic, threads);
        }
        self.watched || self.has_errands()
    }

    #[inline(never)]
    fn wake_others(&mut self, topic: Topic, threads: usize) {
        let followers = self.followers.extract_if(.., |follower| follower.0 == topic).take(threads);
        self.errands.extend(followers.map(|follower| Errand::Wake(follower.1.into())));
        self.errands.extend(self.tasks.remove(&topic).into_iter().flatten().map(Errand::Wake));
    }

    pub(super) fn wake_everyone(&mut self) {
        self.errands.extend(self.followers.drain(..).map(|follower| Errand::Wake(follower.1.into())));
        self.errands.extend(self.tasks.drain().flat_map(|(_, wakers)| wakers).map(Errand::Wake));
        (self.leader, self.unreported) = (None, true);
    }

    pub(super) fn add_task(&mut self, topic: Topic, waker: &Waker) {
        let wakers = self.tasks.entry(topic).or_default();
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }

    /// Lets go of a task that may wait for `topic` no longer. It is woken, in case it does.
    pub fn remove_task(&mut self, topic: Topic, waker: &Waker) {
        let Some(wakers) = self.tasks.get_mut(&topic) else { return };
        self.errands.extend(wakers.extract_if(.., |known| known.will_wake(waker)).map(Errand::Wake));
        if wakers.is_empty() {
            self.tasks.remove(&topic);
        }
    }

    pub(super) fn add_follower(&mut self, topic: Topic) -> Arc<Follower> {
        let follower = self.spare_followers.pop().unwrap_or_default();
        follower.woken.store(false, Release);
        self.followers.push((topic, follower.clone()));
        follower
    }

    pub(super) fn remove_follower(&mut self, follower: Arc<Follower>) {
        self.followers.retain(|other| !Arc::ptr_eq(&other.1, &follower));
        self.spare_followers.push(follower);
    }

    pub(super) fn has_followers(&self) -> bool {
        !self.followers.is_empty()
    }

    /// Makes the caller the leader, in place of any other. Returns its ticket.
    #[inline(always)]
    pub(super) fn lead(&mut self, topic: Topic) -> u64 {
        self.last_ticket += 1;
        (self.leader, self.reserved, self.calls) =
            (Some(Leader { ticket: self.last_ticket, topic }), false, 0);
        self.last_ticket
    }

    /// How many leads have begun.
    pub(super) fn leads(&self) -> u64 {
        self.last_ticket
    }

    #[inline(always)]
    pub(super) fn has_leader(&self) -> bool {
        self.leader.is_some()
    }

    #[inline(always)]
    pub(super) fn is_led_by(&self, ticket: u64) -> bool {
        self.leader.is_some_and(|leader| leader.ticket == ticket)
    }

    #[inline(always)]
    pub(super) fn resign(&mut self, ticket: u64) {
        self.leader.take_if(|leader| leader.ticket == ticket);
    }

    #[inline(always)]
    pub(super) fn leader_awaits(&self, topic: Topic) -> bool {
        self.leader.is_some_and(|leader| leader.topic == topic)
    }

    /// Whether a task, or a thread that does not lead, waits for `topic`.
    pub(super) fn is_awaited_by_others(&self, topic: Topic) -> bool {
        self.tasks.contains_key(&topic) || self.followers.iter().any(|follower| follower.0 == topic)
    }

    /// Whether a thread waits for `topic`.
    pub(super) fn blocks_on(&self, topic: Topic) -> bool {
        self.leader_awaits(topic) || self.followers.iter().any(|follower| follower.0 == topic)
    }

    /// Whether the progress thread leads, and nobody waits for any topic.
    pub(super) fn is_unattended(&self) -> bool {
        self.leader_awaits(Topic::Nothing) && self.followers.is_empty() && self.tasks.is_empty()
    }

    /// Whether the progress thread leads, and no task depends on that.
    #[inline(always)]
    pub(super) fn may_dismiss_leader(&self) -> bool {
        self.leader_awaits(Topic::Nothing) && !self.has_tasks
    }

    /// Counts a call, and returns whether the leader should now be dismissed, unless a request has a waker.
    #[inline(always)]
    pub(super) fn note_call(&mut self) -> bool {
        self.calls = self.calls.saturating_add(1);
        self.calls >= CALLS_TO_DISMISS && self.leader_awaits(Topic::Nothing) && self.tasks.is_empty()
    }

    pub(super) fn dismiss_leader(&mut self) {
        (self.leader, self.reserved) = (None, true);
    }

    /// Whether one who has no more time to spin should lead.
    pub(super) fn is_on_offer(&self) -> bool {
        self.leader.is_none() && !self.asleep && !self.reserved
    }

    /// Offers the lead to a thread that waits. Returns whether there is one.
    pub(super) fn offer(&mut self) -> bool {
        self.reserved = false;
        // A sleeper that lost the lead is waking already.
        if !self.asleep && !self.followers.is_empty() {
            let (_, follower) = self.followers.remove(0);
            self.defer(Errand::Wake(follower.into()));
            return true;
        }
        self.asleep
    }
}
