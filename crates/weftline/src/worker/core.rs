//! The engine joined to the links: their housekeeping, and getting ready to sleep.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::task::Waker;
use std::time::{Duration, Instant};

use weftline_link::{Address, Links, Notice};
use weftline_proto::{Engine, Fault, OpId, Peer};
use weftline_trace::is_on;

use super::ages::{Ages, Presence};
use super::buffers::Buffers;
use super::sighting::{Detail, Sighting};
use super::waiters::{Errand, Topic, Waiters};
use crate::error::{Error, Result};
use crate::status::What;

/// Housekeeping that is merely welcome is done no more often than this.
const HOUSEKEEPING_GAP: Duration = Duration::from_micros(100);

/// In [`Core::flags`]: the lock is not held by the bias; whoever sleeps must look again; there is
/// something to pass on, or to do once the lock has been let go.
pub(super) const HELD_SLOWLY: u8 = 1;
pub(super) const DISTURBED: u8 = 2;
pub(super) const UNSETTLED: u8 = 4;

/// What the progress thread tells those who poll.
pub(super) struct Signals(AtomicU8);

impl Signals {
    /// A period has passed since anyone did the housekeeping.
    pub const DUE: u8 = 1;
    /// And a descriptor was ready then.
    pub const DESCRIPTORS: u8 = 2;
    /// There is no progress thread, so those who poll keep the time themselves.
    pub const MANUAL: u8 = 4;

    pub fn new(bits: u8) -> Self {
        Self(bits.into())
    }

    #[inline(always)]
    pub fn get(&self) -> u8 {
        self.0.load(Relaxed)
    }

    pub fn set(&self, bits: u8) {
        self.0.store(bits, Relaxed);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    /// Whoever waits for news should look again.
    News,
    /// The same, since the introduction with this number has run out of time.
    Connection(u64),
    /// The operation whose request has this slot is to be abandoned.
    Operation(usize),
    /// The service's, with this number.
    Service(u64),
}

/// All of a worker's state but its service.
pub(crate) struct Core {
    /// Unless this is zero, leaving the lock takes more than a store.
    pub(super) flags: u8,
    pub engine: Engine,
    /// Dropped before the buffers, so that nothing touches those when they are freed.
    pub links: Links,
    pub(super) buffers: Buffers,
    /// By slot, why an operation was refused before the engine saw it.
    pub(super) refusals: HashMap<usize, Error>,
    /// By slot, the operations that have a [`Timer::Operation`].
    pub(super) deadlines: HashMap<usize, (Instant, OpId)>,
    pub waiters: Waiters,
    pub(super) closed: bool,
    /// The service may be holding bytes back.
    pub(super) service_holds: bool,
    pub(super) timers: BTreeSet<(Instant, Timer)>,
    /// For each listener, the peers that have yet to be accepted.
    pub arrivals: HashMap<u64, VecDeque<Peer>>,
    /// Why callers are being kept waiting, until that has been reported.
    cannot_accept: Option<String>,
    /// For each introduction under way, its outcome once it has one.
    pub introductions: HashMap<u64, Option<Result<Address, String>>>,
    /// The last number given to a listener or an introduction.
    last_number: u64,
    /// The endpoint's public name.
    pub name: u64,
    pub(super) ages: Ages,
    pub(super) presence: Presence,
    /// The last probe or search for a notification, if it found nothing; and how many leads had begun when it last looked.
    look: Option<(Sighting, u64)>,
    pub timeouts: Arc<AtomicU64>,
    notices: u64,
    /// The news that has been passed on, or that concerned only the service.
    pub(super) seen_news: u64,
    pub(super) last_housekeeping: Instant,
    is_armed: bool,
}

impl Drop for Core {
    fn drop(&mut self) {
        self.buffers.outlive(self.engine.requests());
    }
}

impl Core {
    pub(super) fn new(engine: Engine, links: Links) -> Self {
        Self {
            flags: 0,
            name: links.address().id().to_bits(),
            engine,
            links,
            buffers: Buffers::default(),
            refusals: HashMap::new(),
            deadlines: HashMap::new(),
            waiters: Waiters::default(),
            closed: false,
            service_holds: false,
            timers: BTreeSet::new(),
            arrivals: HashMap::new(),
            cannot_accept: None,
            introductions: HashMap::new(),
            last_number: 0,
            ages: Ages::new(),
            presence: Presence::new(Instant::now()),
            look: None,
            timeouts: Arc::default(),
            notices: 0,
            seen_news: 0,
            last_housekeeping: Instant::now(),
            is_armed: false,
        }
    }

    /// The engine or the links have been used, so whoever armed them must do so again.
    #[inline(always)]
    pub fn disturb(&mut self) {
        self.flags |= DISTURBED;
    }

    /// The service holds bytes back in the hope of more. It is told to send them when a caller next waits, or at
    /// the next housekeeping.
    pub fn hold_for_service(&mut self) {
        self.service_holds = true;
        self.flags |= UNSETTLED;
    }

    /// Has all who wait for `topic` look again.
    #[inline]
    pub fn wake(&mut self, topic: Topic) {
        self.wake_some(topic, usize::MAX);
    }

    /// Has one thread, and every task, look at a queue that now holds `queued` things.
    #[inline]
    pub fn wake_for_one(&mut self, topic: Topic, queued: usize) {
        let leader_takes_it = queued == 1 && self.waiters.leader_awaits(topic);
        self.wake_some(topic, usize::from(!leader_takes_it));
    }

    #[inline]
    fn wake_some(&mut self, topic: Topic, threads: usize) {
        if self.waiters.asleep && self.waiters.leader_awaits(topic) {
            self.disturb();
        }
        if self.waiters.wake(topic, threads) {
            self.flags |= UNSETTLED;
        }
    }

    /// Lets go of a task that may wait for `topic` no longer.
    pub fn remove_task(&mut self, topic: Topic, waker: &Waker) {
        self.waiters.remove_task(topic, waker);
        self.flags |= UNSETTLED;
    }

    /// Has something done once the lock has been let go.
    pub fn defer(&mut self, errand: Errand) {
        self.waiters.defer(errand);
        self.flags |= UNSETTLED;
    }

    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.closed
    }

    #[inline(always)]
    pub fn check_open(&self) -> Result<()> {
        if self.closed { Err(Error::Closed) } else { Ok(()) }
    }

    /// The peer at `address`. If its channel was closing, what was pending on that fails now.
    pub fn peer(&mut self, address: &Address) -> Peer {
        let peer = self.engine.peer(address);
        if self.engine.is_alert() {
            self.disturb();
        }
        peer
    }

    /// Whether the channel to a peer that has been used has ended.
    pub fn has_lost(&self, peer: Peer) -> bool {
        self.engine.is_connected(peer).is_none()
    }

    #[cold]
    pub fn explain(&self, peer: Peer, fault: Fault) -> Error {
        if self.closed { Error::Closed } else { Error::of_fault(&self.engine, Some(peer), fault) }
    }

    pub fn set_timer(&mut self, at: Instant, timer: Timer) {
        if self.timers.first().is_none_or(|first| at < first.0) {
            self.disturb();
        }
        self.timers.insert((at, timer));
    }

    pub fn cancel_timer(&mut self, at: Instant, timer: Timer) {
        self.timers.remove(&(at, timer));
    }

    /// Has those who wait for news look again by `at`. One timer serves them all.
    pub fn wake_for_news_by(&mut self, at: Instant) {
        if !self.timers.iter().take_while(|timer| timer.0 <= at).any(|timer| timer.1 == Timer::News) {
            self.set_timer(at, Timer::News);
        }
    }

    /// A number for a listener or an introduction.
    pub fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// Changes whenever there is something new that is no completion.
    #[inline(always)]
    pub(super) fn news(&self) -> u64 {
        self.engine.news() + self.notices
    }

    /// The service has taken a waiting message, which is then no news to anyone else.
    pub fn note_taken(&mut self) {
        self.seen_news += 1;
    }

    /// Serves timers and, with `descriptors`, quiet paths and callers. Returns whether anything moved, and
    /// when to do so again.
    #[inline(never)]
    pub(super) fn keep_house(&mut self, descriptors: bool) -> (bool, Option<Instant>) {
        let mut moved = descriptors && self.links.look(&mut self.engine);
        self.last_housekeeping = Instant::now();
        let next = self.links.tick(self.last_housekeeping, &mut self.engine);
        moved |= self.engine.pump(&mut self.links);
        let next = self.engine.tick(self.last_housekeeping).into_iter().chain(next).min();
        moved |= self.engine.pump(&mut self.links) | self.sort_notices();
        self.ages.note(self.engine.last_serial(), self.last_housekeeping);
        if self.waiters.is_unattended() && !self.engine.requests().has_wakers() {
            self.presence.is_away = true;
        } else {
            self.presence.see(self.last_housekeeping, self.name, self.engine.fingerprint());
        }
        // The links may have logged.
        self.flags |= UNSETTLED;
        (moved, next)
    }

    pub(super) fn housekeeping_is_stale(&self) -> bool {
        self.last_housekeeping.elapsed() >= HOUSEKEEPING_GAP
    }

    /// Notes what a search that leaves nothing in the engine is for, for as long as it finds nothing.
    #[inline(always)]
    pub(super) fn note_look(&mut self, wanted: (What, Option<Peer>, Detail), has_found: bool) {
        let (mut sighting, leads) = (Sighting::new(wanted, 0, Some(Topic::News)), self.waiters.leads());
        match &mut self.look {
            _ if has_found => self.look = None,
            Some(last) if last.0.wanted == sighting.wanted => last.1 = leads,
            _ => {
                sighting.serial = self.engine.requests().next_serial();
                self.look = Some((sighting, leads));
            }
        }
    }

    /// That search, if whoever waits for news has been making it.
    pub(super) fn last_look(&self) -> Option<Sighting> {
        let is_current =
            |leads| leads == self.waiters.leads() || self.waiters.is_awaited_by_others(Topic::News);
        self.look.filter(|look| is_current(look.1)).map(|look| look.0)
    }

    /// What errors call a peer.
    #[cold]
    pub fn title(&self, peer: Peer) -> Box<str> {
        self.engine.title(peer).into()
    }

    pub fn sort_notices(&mut self) -> bool {
        let before = self.notices;
        while let Some(notice) = self.links.next_notice() {
            self.notices += 1;
            self.flags |= UNSETTLED;
            match notice {
                Notice::Accepted(listener, address) => {
                    if let Some(peers) = self.arrivals.get_mut(&listener) {
                        peers.push_back(self.engine.caller(&address));
                        // A server need never accept.
                        while peers.pop_front_if(|&mut peer| self.engine.has_forgotten(peer)).is_some() {}
                    }
                }
                Notice::CannotAccept(reason) => self.cannot_accept = Some(reason),
                Notice::Introduced(request, outcome) => {
                    if let Some(slot) = self.introductions.get_mut(&request) {
                        *slot = Some(outcome);
                    }
                }
            }
        }
        self.notices != before
    }

    /// The next peer at a listener, or why there can be none now.
    pub fn next_arrival(&mut self, listener: u64) -> Option<Result<Peer>> {
        self.sort_notices();
        let Some(arrivals) = self.arrivals.get_mut(&listener) else { return Some(Err(Error::Closed)) };
        let trouble = |reason| Err(Error::system("accepting a connection")(std::io::Error::other(reason)));
        arrivals.pop_front().map(Ok).or_else(|| self.cannot_accept.take().map(trouble))
    }

    fn step(&mut self) -> bool {
        self.poll_links() | self.engine.pump(&mut self.links)
    }

    /// Delivers what has come on busy paths.
    #[inline(never)]
    pub(super) fn poll_links(&mut self) -> bool {
        // A run ends where a poll would have paused.
        (!is_on() && self.engine.match_in_place(&mut self.links)) || self.links.poll(&mut self.engine)
    }

    /// Makes whatever happens next show on the links' descriptor, and looks one last time. Unless something
    /// moved, returns until when a sleep may last.
    pub(super) fn arm_links(&mut self) -> Option<Option<Instant>> {
        self.disarm();
        if self.step() {
            return None;
        }
        self.links.arm();
        self.is_armed = true;
        match (self.step(), self.keep_house(true)) {
            (false, (false, next)) => Some(next),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn disarm(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            self.links.disarm();
        }
    }

    /// Counts a call that came by the mutex. A run of them sends the progress thread back to keeping time.
    #[inline(always)]
    pub(super) fn note_call(&mut self) {
        if self.presence.is_away {
            self.note_return();
        }
        if self.waiters.note_call() && !self.engine.requests().has_wakers() {
            self.dismiss_progress_thread();
        }
    }

    #[cold]
    fn note_return(&mut self) {
        self.presence.see(Instant::now(), self.name, self.engine.fingerprint());
        // The progress thread may sleep on, and the next call must be noticed too.
        self.presence.is_away = self.waiters.is_unattended() && !self.engine.requests().has_wakers();
    }

    pub(super) fn dismiss_progress_thread(&mut self) {
        self.waiters.dismiss_leader();
        self.disarm();
        self.disturb();
    }
}
