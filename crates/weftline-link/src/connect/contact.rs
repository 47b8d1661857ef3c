//! What the connector knows of one peer: the routes to it, and which of them to dial when.
//!
//! The local socket is tried first, and the network only if that gives no shared memory. The side
//! that made the first path keeps every rail up; the other dials only when it has no path at all.
//! This file does no I/O.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::card::Card;
use super::handshake::Epochs;
use super::narrowing::Narrowing;
use super::own::Own;
use crate::Rails;
use crate::{Address, LinkId, PathId, plugin};

const FIRST_RETRY: Duration = Duration::from_millis(10);
/// The longest gaps between tries: when the peer has no path, and when only one rail is missing.
const URGENT_RETRY: Duration = Duration::from_millis(200);
const SPARE_RETRY: Duration = Duration::from_secs(2);
/// A rail that has never worked is given up after this many tries.
const TRIES_OF_A_NEW_RAIL: u32 = 4;
/// On one host loopback goes first, by this much.
const LOOPBACK_LEAD: Duration = Duration::from_millis(50);
/// A peer whose port refuses for this long on every route has gone. A firewall that is being reloaded is quicker.
const REFUSALS: Duration = Duration::from_millis(1500);
/// A path in doubt is given up once the peer has answered this many calls, this far apart. One that has just woken, or
/// that polls only now and then, has sent its receipt by the last.
const DOUBT_ANSWERS: u32 = 3;
const DOUBT_GAP: Duration = Duration::from_millis(300);
/// After this many calls in a row that were taken and came to nothing, one more is no sign of life.
const REBUFFS: u32 = 2;
/// The rail of a way that is on no card.
const UNLISTED: u8 = u8::MAX;

/// One thing to dial.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Target {
    /// `None` is the local socket.
    pub way: Option<SocketAddr>,
    pub link: LinkId,
    pub rail: u8,
}

impl Target {
    pub const LOCAL: Self = Self { way: None, link: LinkId::SHM, rail: 0 };

    pub fn same_rail(self, other: Self) -> bool {
        (self.link, self.rail) == (other.link, other.rail)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.way {
            Some(way) => write!(f, "{} to {way}", self.link.name()),
            None => f.write_str("the local socket"),
        }
    }
}

#[derive(Debug)]
struct Route {
    target: Target,
    /// When it may next be dialled, or `None` while it is being dialled.
    due: Option<Instant>,
    failures: u32,
    has_worked: bool,
    /// The peer itself has answered at this very address, which on another way some other host may hold.
    is_proven: bool,
    /// How it last failed, and whether that showed the peer not to be there.
    failure: Option<(String, bool)>,
    /// The times of the first and the last in the present run of such failures.
    refused: Option<(Instant, Instant)>,
    /// How many calls in a row were taken, and came to nothing.
    rebuffs: u32,
    narrowing: Narrowing,
}

/// A path that a link has adopted.
#[derive(Debug)]
pub(super) struct Live {
    pub path: PathId,
    pub target: Target,
    /// Our address, if the path lives or dies with its interface.
    pub from: Option<IpAddr>,
    pub dialed: bool,
    pub born: Instant,
    pub up: bool,
    /// Since when.
    pub stalled: Option<Instant>,
    pub doubt: Option<Doubt>,
}

/// A path has gone without receipts, though its peer may only be busy.
#[derive(Clone, Copy, Debug)]
pub(super) struct Doubt {
    /// How many calls the peer has answered since, and when the next counts.
    answers: u32,
    next: Instant,
}

impl Doubt {
    pub fn new(now: Instant) -> Self {
        Self { answers: 0, next: now }
    }
}

/// What trying the local socket showed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Local {
    Unknown,
    Absent,
    /// The peer answers there, but shares no memory with us.
    Present,
    Shared,
}

pub(super) struct Contact {
    pub address: Address,
    card: Option<Card>,
    /// Where a listener was found, which may be the only way through a mapped port.
    pub found_at: Option<SocketAddr>,
    routes: Vec<Route>,
    /// A target of each rail on which a link has failed to start a path, until one comes up there.
    unstarted: Vec<Target>,
    pub paths: Vec<Live>,
    pub local: Local,
    /// The engine knows this peer. Until then nothing is dialled.
    pub wanted: bool,
    pub has_had_path: bool,
    pub epochs: Epochs,
    /// It only stands in for one that has been forgotten, to a peer that does not know that yet.
    pub is_stale: bool,
    /// A listener was found there after it had had a path, perhaps for the channel that is to follow.
    pub is_found_again: bool,
    pub keeps_rails: bool,
    /// Since when its idle paths have been closed. They are not replaced.
    pub resting_since: Option<Instant>,
    /// The listeners that accept it once it has a path.
    pub listeners: Vec<u64>,
    /// Its local call waits for its turn.
    pub is_deferred: bool,
    /// When to report that it has given us up, or to forget it if it is still not wanted.
    pub ends_at: Option<Instant>,
    /// When next to report it busy, if it leaves shared memory half set up.
    pub busy_at: Option<Instant>,
}

impl Contact {
    pub fn new(address: Address, epoch: u64) -> Self {
        Self {
            address,
            card: None,
            found_at: None,
            routes: Vec::new(),
            unstarted: Vec::new(),
            paths: Vec::new(),
            local: Local::Unknown,
            wanted: false,
            has_had_path: false,
            epochs: Epochs { own: epoch, peer: 0 },
            is_stale: false,
            is_found_again: false,
            keeps_rails: false,
            resting_since: None,
            listeners: Vec::new(),
            is_deferred: false,
            ends_at: None,
            busy_at: None,
        }
    }

    pub fn learn(&mut self, card: Card, own: &Own, now: Instant) {
        self.card = Some(card);
        self.plan(own, now);
    }

    /// The rail that a path of `link` to or from `way` is on. `asked` is the dialler's number for it.
    pub fn rail_of(&self, link: LinkId, way: SocketAddr, asked: u8, own: &Own) -> u8 {
        match (own.card.links[link.index()], &self.card) {
            (Rails::Fixed(_), _) => asked,
            (_, Some(card)) if !own.shares_host_with(&self.address) => card
                .ways
                .iter()
                .find(|known| known.socket.ip() == way.ip())
                .map_or(UNLISTED, |known| known.interface),
            _ => 0,
        }
    }

    /// Lists the routes anew from all that is known, keeping the record of those that stay.
    pub fn plan(&mut self, own: &Own, now: Instant) {
        let port = self.address.port();
        let loopback = own.loopback.filter(|_| port != 0 && own.shares_host_with(&self.address));
        let mut ways: Vec<_> =
            loopback.map(|ip| SocketAddr::new(ip, port)).into_iter().chain(self.found_at).collect();
        match &self.card {
            Some(card) => ways.extend(card.ways.iter().map(|way| way.socket)),
            None => ways.extend(self.address.ways()),
        }
        let network =
            [LinkId::TCP, LinkId::RDMA, LinkId::OFI, LinkId::UDP].into_iter().chain(plugin::links());
        let network = network.filter(|&link| own.card.has(link));
        // Both would ride the same wires, and tcp is the quicker.
        let has_tcp =
            own.card.has(LinkId::TCP) && self.card.as_ref().is_none_or(|card| card.has(LinkId::TCP));
        let network = network.filter(|&link| link != LinkId::UDP || !has_tcp);
        // Until the peer's card has come, any one link will fetch it.
        let network = network.take(if self.card.is_some() { LinkId::COUNT } else { 1 });

        let mut targets = vec![Target::LOCAL];
        for link in network {
            let theirs = self.card.as_ref().map_or(Rails::PerInterface, |card| card.links[link.index()]);
            let rails = match (own.card.links[link.index()], theirs) {
                (_, Rails::None) => 0,
                (Rails::Fixed(ours), Rails::Fixed(theirs)) => ours.min(theirs),
                _ => 1,
            };
            for (asked, &way) in (0..rails).flat_map(|asked| ways.iter().map(move |way| (asked, way))) {
                let target = Target { way: Some(way), link, rail: self.rail_of(link, way, asked, own) };
                if !targets.contains(&target) {
                    targets.push(target);
                }
            }
        }
        let mut old = std::mem::take(&mut self.routes);
        for target in targets {
            let behind = loopback.is_some() && target.way.is_some_and(|way| Some(way.ip()) != loopback);
            let due = Some(if behind { now + LOOPBACK_LEAD } else { now });
            self.routes.push(match old.iter().position(|route| route.target == target) {
                Some(index) => old.swap_remove(index),
                None => Route {
                    target,
                    due,
                    failures: 0,
                    has_worked: false,
                    is_proven: false,
                    failure: None,
                    refused: None,
                    rebuffs: 0,
                    narrowing: Narrowing::default(),
                },
            });
        }
    }

    pub fn has_path(&self) -> bool {
        self.paths.iter().any(|live| live.stalled.is_none())
    }

    /// Its sound paths that need no device.
    pub fn sockets(&self) -> impl Iterator<Item = PathId> {
        let is_socket = |live: &&Live| [LinkId::TCP, LinkId::UDP].contains(&live.target.link);
        self.paths
            .iter()
            .filter(is_socket)
            .filter(|live| live.up && live.stalled.is_none())
            .map(|live| live.path)
    }

    pub fn is_setting_up_locally(&self) -> bool {
        (self.is_deferred && !self.has_path())
            || self.paths.iter().any(|live| !live.up && live.target == Target::LOCAL)
    }

    pub fn covers(&self, target: Target) -> bool {
        self.paths.iter().any(|live| live.stalled.is_none() && live.target.same_rail(target))
    }

    pub fn has_doubts(&self) -> bool {
        self.paths.iter().any(|live| live.doubt.is_some())
    }

    /// The peer has answered a call. Returns the paths that are still in doubt though it has had time to end that.
    pub fn settle_doubts(&mut self, now: Instant) -> Vec<PathId> {
        let mut lost = Vec::new();
        for live in &mut self.paths {
            if let Some(doubt) = live.doubt.as_mut().filter(|doubt| doubt.next <= now) {
                *doubt = Doubt { answers: doubt.answers + 1, next: now + DOUBT_GAP };
                lost.extend((doubt.answers >= DOUBT_ANSWERS).then_some(live.path));
            }
        }
        lost
    }

    /// When a route is next to be dialled, if it is.
    fn due(&self, route: &Route) -> Option<Instant> {
        let due = route.due?;
        if self.needs(route) {
            return Some(due);
        }
        // Any route will do, to learn whether the peer is awake.
        let doubts = self.paths.iter().filter_map(|live| live.doubt).filter(|_| route.target.way.is_some());
        doubts.map(|doubt| doubt.next.max(due)).min()
    }

    fn needs(&self, route: &Route) -> bool {
        let spare = self.keeps_rails
            && self.resting_since.is_none()
            && (route.has_worked || route.failures < TRIES_OF_A_NEW_RAIL);
        match (route.target.way, self.local) {
            _ if !self.wanted || self.covers(route.target) => false,
            (None, local) => local != Local::Absent && !self.has_path(),
            (_, Local::Unknown | Local::Shared) => false,
            _ if self.has_path() => spare && (route.target.rail != UNLISTED || route.has_worked),
            _ => true,
        }
    }

    /// Something to dial now. It is not returned again until `ended`.
    pub fn take_due(&mut self, now: Instant) -> Option<(Target, u32)> {
        let is_due = |route: &Route| self.due(route).is_some_and(|due| due <= now);
        let index = self.routes.iter().position(is_due)?;
        let route = &mut self.routes[index];
        (route.due, self.is_deferred) = (None, false);
        Some((route.target, route.failures))
    }

    /// Puts the local call that was due off.
    pub fn defer(&mut self, until: Instant) {
        self.is_deferred = true;
        self.routes
            .iter_mut()
            .filter(|route| route.target == Target::LOCAL)
            .for_each(|route| route.due = Some(until));
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.routes.iter().filter_map(|route| self.due(route)).chain(self.ends_at).chain(self.busy_at).min()
    }

    /// A dial of `target` is over, with this failure if it had one.
    pub fn ended(&mut self, target: Target, failure: Option<(String, bool)>, now: Instant) {
        let longest = if self.has_path() { SPARE_RETRY } else { URGENT_RETRY };
        let Some(route) = self.routes.iter_mut().find(|route| route.target == target) else { return };
        route.due = Some(now + longest.min(FIRST_RETRY * (1 << route.failures.min(10))));
        route.failures = route.failures.saturating_add(failure.is_some().into());
        let first = route.refused.map_or(now, |(first, _)| first);
        route.refused = failure.as_ref().is_some_and(|failure| failure.1).then_some((first, now));
        route.failure = failure.or(route.failure.take());
    }

    /// Whether the peer has no path, and whoever listens at `target` is or was the peer.
    pub fn hangs_on(&self, target: Target) -> bool {
        !self.has_path() && self.routes.iter().any(|route| route.target == target && route.is_proven)
    }

    /// A call to `target` was taken, and came to nothing. Returns whether the one before ended the same way.
    pub fn rebuffed(&mut self, target: Target, failure: &str) -> bool {
        let Some(route) = self.routes.iter_mut().find(|route| route.target == target) else { return false };
        route.rebuffs = route.rebuffs.saturating_add(1);
        route.failure.as_ref().is_some_and(|(last, _)| last == failure)
    }

    /// An answer at `target` is no longer a reason to wait for the peer.
    pub fn unprove(&mut self, target: Target) {
        self.routes
            .iter_mut()
            .filter(|route| route.target == target)
            .for_each(|route| route.is_proven = false);
    }

    /// Whether it has no path, and every port at which it has answered keeps refusing.
    pub fn is_refused_everywhere(&self, now: Instant) -> bool {
        let keeps_refusing = |route: &Route| {
            route.refused.is_some_and(|(first, last)| last - first >= REFUSALS && now - last < REFUSALS)
        };
        let mut proven = self.routes.iter().filter(|route| route.is_proven).peekable();
        !self.has_path() && proven.peek().is_some() && proven.all(keeps_refusing)
    }

    /// Whether an answer to a small packet there may be all that ever comes.
    pub fn seems_narrow(&self, target: Target) -> bool {
        self.routes.iter().any(|route| route.target == target && route.narrowing.has_strikes())
    }

    pub fn keeps_rebuffing(&self, target: Target) -> bool {
        self.routes.iter().any(|route| route.target == target && route.rebuffs >= REBUFFS)
    }

    pub fn segment_bytes(&self, target: Target) -> Option<u32> {
        self.routes.iter().find(|route| route.target == target)?.narrowing.segment_bytes()
    }

    /// Has `note` tell each route on the rail of `target` what has become of its large packets.
    pub fn narrow(&mut self, target: Target, now: Instant, note: impl Fn(&mut Narrowing)) {
        let before = self.segment_bytes(target);
        for route in self.routes.iter_mut().filter(|route| route.target.same_rail(target)) {
            note(&mut route.narrowing);
            if let Some(rest) = route.narrowing.rest() {
                route.due = route.due.map(|_| now + rest);
            }
        }
        if let Some(bytes) = self.segment_bytes(target).filter(|&bytes| Some(bytes) != before) {
            weftline_trace::log_later!(
                WARN,
                "{target} passes small packets and seems to drop large ones, so check its MTU; \
                 the next call asks for segments of {bytes} bytes"
            );
        }
    }

    /// A link could not start a path on `target`'s rail. Returns whether that is news.
    pub fn failed_to_start(&mut self, target: Target) -> bool {
        let is_news = !self.unstarted.iter().any(|known| known.same_rail(target));
        self.unstarted.extend(is_news.then_some(target));
        is_news
    }

    /// A path on `target`'s rail came up.
    pub fn worked(&mut self, target: Target) {
        self.unstarted.retain(|known| !known.same_rail(target));
        for route in self.routes.iter_mut().filter(|route| route.target.same_rail(target)) {
            (route.failures, route.has_worked, route.failure, route.refused) = (0, true, None, None);
            route.rebuffs = 0;
            route.is_proven |= route.target.way.zip(target.way).is_some_and(|(a, b)| a.ip() == b.ip());
        }
    }

    /// A path died or stalled: if it was the last, every route is tried at once.
    pub fn hurry(&mut self, now: Instant) {
        if !self.has_path() {
            self.resting_since = None;
            self.routes.iter_mut().for_each(|route| route.due = route.due.map(|due| now.min(due)));
        }
    }

    /// The network has changed for the better, so earlier failures say little.
    pub fn retry_all(&mut self, now: Instant) {
        for route in &mut self.routes {
            (route.due, route.failures) = (route.due.map(|due| now.min(due)), 0);
        }
    }

    /// Whether the peer has never been reached, and every route shows that it is not there.
    pub fn is_hopeless(&self, own: &Own) -> bool {
        let hopeless = |route: &Route| match (route.target.way, self.local) {
            (None, Local::Absent) => true,
            (None, Local::Present) => {
                !(own.card.has(LinkId::SHM) && self.card.as_ref().is_some_and(|card| card.has(LinkId::SHM)))
            }
            _ => route.failure.as_ref().is_some_and(|failure| failure.1),
        };
        self.wanted && !self.has_had_path && self.paths.is_empty() && self.routes.iter().all(hopeless)
    }

    /// For people: each route, and how it went.
    pub fn account(&self, own: &Own) -> String {
        let tried = self.routes.iter().filter_map(|route| match (&route.failure, route.due) {
            (Some((failure, _)), _) => Some(format!("{}: {failure}", route.target)),
            (None, None) => Some(format!("{}: no answer yet", route.target)),
            _ => None,
        });
        let starting = self.paths.iter().filter(|live| !live.up);
        let starting = starting.map(|live| format!("{}: it answered, and then fell silent", live.target));
        let mut account: Vec<_> = tried.chain(starting).collect();
        if self.routes.len() == 1 && (self.local != Local::Shared || account.is_empty()) {
            let ours = own.card.link_names();
            account.push(match &self.card {
                Some(card) => {
                    format!("no usable link is common to ours ({ours}) and its ({})", card.link_names())
                }
                None => format!("no network route is open between its address and our links ({ours})"),
            });
        }
        format!("tried {}", account.join("; "))
    }
}
