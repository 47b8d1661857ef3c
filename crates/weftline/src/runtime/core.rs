//! The engine joined to the links: one step of progress, and getting ready to sleep.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use weftline_link::{Interest, Links, Notice, Watched};
use weftline_proto::{Engine, Lane};

use super::signal::{Alarms, Signal};
use crate::status::Responder;
use crate::{Address, Error, Peer, Result};

/// Chores that are merely welcome are done no more often than this.
const CHORE_GAP: Duration = Duration::from_micros(100);

/// What [`Core::arm`] found.
pub(crate) enum Armed {
    /// Something happened: do not sleep.
    Busy,
    /// Sleep, at most until this.
    Until(Option<Instant>),
}

pub(crate) struct Core {
    pub engine: Engine,
    pub links: Links,
    /// For each listener, the peers that have yet to be accepted.
    pub arrivals: HashMap<u64, VecDeque<Peer>>,
    /// Why callers are being kept waiting, until that has been reported.
    pub cannot_accept: Option<String>,
    /// For each introduction under way, its outcome once it has one.
    pub introductions: HashMap<u64, Option<Result<Address, String>>>,
    /// `WEFTLINE_STATS` has yet to be heeded.
    pub owes_stats: bool,
    responder: Option<Responder>,
    notices: u64,
    last_chores: Instant,
    armed: bool,
    /// Ends a sleep, for a visitor who has changed what it should wait for.
    nudge: Watched<Signal>,
    nudged: bool,
    pub alarms: Option<Alarms>,
    /// Whether the alarms have been touched since they were last cleared.
    alarmed: bool,
    /// The news that the user's event loop has been told of.
    reported_news: u64,
    /// The news at which the alarm was raised.
    alarmed_news: Option<u64>,
}

impl Core {
    pub fn new(engine: Engine, links: Links) -> std::io::Result<Self> {
        Ok(Self {
            nudge: links.poller().watch(Signal::new()?, 0, Interest::Read)?,
            responder: Responder::open(&links),
            owes_stats: false,
            engine,
            links,
            arrivals: HashMap::new(),
            cannot_accept: None,
            introductions: HashMap::new(),
            notices: 0,
            last_chores: Instant::now(),
            armed: false,
            nudged: false,
            alarms: None,
            alarmed: false,
            reported_news: 0,
            alarmed_news: None,
        })
    }

    /// Takes what has come on busy paths, and answers it. Returns whether anything moved.
    #[inline(never)]
    pub fn step(&mut self) -> bool {
        self.links.poll(&mut self.engine) | self.engine.pump(&mut self.links)
    }

    /// Serves quiet paths, callers and timers. Returns whether anything moved, and when to do so again.
    #[inline(never)]
    pub fn chores(&mut self) -> (bool, Option<Instant>) {
        let mut moved = self.links.look(&mut self.engine);
        self.last_chores = Instant::now();
        let next = self.links.tick(self.last_chores, &mut self.engine);
        moved |= self.engine.pump(&mut self.links);
        let next = self.engine.tick(self.last_chores).into_iter().chain(next).min();
        moved |= self.engine.pump(&mut self.links) | self.sort_notices();
        if self.links.take_knock() {
            self.responder.iter().for_each(|responder| responder.answer(&self.engine));
        }
        (moved, next)
    }

    /// As the endpoint closes, or the process exits with it open.
    pub fn print_stats(&mut self) {
        if std::mem::take(&mut self.owes_stats) {
            crate::status::print(&self.engine, self.links.address().id().to_bits());
        }
    }

    /// Does the chores, unless they have only just been done.
    pub fn chores_if_stale(&mut self) -> bool {
        self.last_chores.elapsed() >= CHORE_GAP && self.chores().0
    }

    pub fn sort_notices(&mut self) -> bool {
        let before = self.notices;
        while let Some(notice) = self.links.next_notice() {
            self.notices += 1;
            match notice {
                Notice::Accepted(listener, address) => {
                    self.arrivals.entry(listener).and_modify(|peers| {
                        peers.push_back(self.engine.caller(&address));
                        // A server need never accept.
                        while peers.pop_front_if(|&mut peer| self.engine.has_forgotten(peer)).is_some() {}
                    });
                }
                Notice::CannotAccept(reason) => self.cannot_accept = Some(reason),
                Notice::Introduced(request, outcome) => {
                    _ = self.introductions.entry(request).and_modify(|slot| *slot = Some(outcome))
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

    /// Makes whatever happens next show on the links' descriptor, and looks one last time.
    pub fn arm(&mut self) -> Armed {
        self.disarm();
        if self.step() {
            return Armed::Busy;
        }
        self.links.arm();
        self.armed = true;
        match (self.step(), self.chores()) {
            (false, (false, next)) => Armed::Until(next),
            _ => Armed::Busy,
        }
    }

    pub fn disarm(&mut self) {
        if std::mem::take(&mut self.armed) {
            self.links.disarm();
        }
        if std::mem::take(&mut self.nudged) {
            self.nudge.clear();
        }
    }

    /// Has whoever sleeps look again.
    pub fn nudge(&mut self) {
        if self.armed && !std::mem::replace(&mut self.nudged, true) {
            self.nudge.raise();
        }
    }

    #[inline(always)]
    pub fn news(&self) -> u64 {
        self.engine.news() + self.notices
    }

    fn has_news(&self) -> bool {
        self.news() != self.reported_news
            || self.engine.has_completion(Lane::Raw)
            || self.engine.has_completion(Lane::Owned)
    }

    /// Whether there is something that the user's event loop has not been told of. Now it has.
    pub fn take_news(&mut self) -> bool {
        let unreported = self.has_news();
        self.reported_news = self.news();
        unreported
    }

    /// Makes the user's descriptor readable, if there is one and a reason.
    pub fn alarm_if_news(&mut self) {
        if let Some(alarms) =
            self.alarms.as_ref().filter(|_| self.has_news() && self.alarmed_news != Some(self.news()))
        {
            alarms.finished.raise();
            (self.alarmed, self.alarmed_news) = (true, Some(self.news()));
        }
    }

    pub fn set_alarm_timer(&mut self, deadline: Option<Instant>) {
        if let Some(alarms) = self.alarms.as_ref().filter(|_| deadline.is_some()) {
            alarms.set_timer(deadline);
            self.alarmed = true;
        }
    }

    /// The owner is back.
    pub fn reclaim(&mut self) {
        self.disarm();
        self.alarmed_news = None;
        if let Some(alarms) = self.alarms.as_ref().filter(|_| std::mem::take(&mut self.alarmed)) {
            alarms.finished.clear();
            alarms.set_timer(None);
        }
    }
}
