//! What all channels of an engine share.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use weftline_link::{Exposure, Link, PathId, Span, SpanMut};
use weftline_trace::is_on;

use crate::changes::PathChange;
use crate::completion::{Kind, Posted, Report};
use crate::device::Devices;
use crate::inbox::Inbox;
use crate::log::LogPool;
use crate::matching::Pattern;
use crate::message::Room;
use crate::notifications::Notifications;
use crate::peer::Peer;
use crate::peers::PeerEvent;
use crate::region::{AccessCounts, Region};
use crate::request::{ManyRoom, OtherRoom, RequestId, Requests};

/// Events that no one takes are dropped, oldest first, past this many.
const MAX_EVENTS: usize = 1 << 16;
const MAX_PATH_CHANGES: usize = 1 << 12;
/// Past this many asides that the owner has not taken, new ones are dropped.
const MAX_ASIDES: usize = 1 << 12;

/// What the user may choose.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The most that the unexpected messages of all peers may hold here.
    pub eager_budget: usize,
    /// How long a peer may have no path before it has failed.
    pub peer_timeout: Option<Duration>,
    /// How long closing waits at most. With none, it never gives up a send that has completed while its peer lives.
    pub close_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct PathState {
    /// `None` once nothing more from it is to be heard.
    pub peer: Option<Peer>,
    /// The same, once it carries all of the peer's frames, so that they need no numbers.
    pub unnumbered_peer: Option<Peer>,
    /// The same, while it has brought the last new frame. Its next is then new too.
    pub leading_peer: Option<Peer>,
    /// It has been introduced, and not closed.
    pub known: bool,
    /// Its link loses nothing while the peer lives.
    pub needs_no_replay: bool,
    /// Its rail, as the connector numbers them.
    pub rank: u8,
    /// The number of its next frame, unless it leads.
    pub next: u64,
}

impl PathState {
    pub fn stop_hearing(&mut self) {
        (self.peer, self.unnumbered_peer, self.leading_peer) = (None, None, None);
    }
}

/// What all channels share.
pub(crate) struct Common {
    pub settings: Settings,
    pub requests: Requests,
    pub inbox: Inbox,
    pub regions: HashMap<u64, Region>,
    /// A peer has used one since the owner last [asked](crate::Engine::take_served).
    pub has_served: bool,
    /// One of them has been counted.
    pub counts_accesses: bool,
    /// By the keys of counted regions, what the owner has yet to take.
    pub access_counts: BTreeMap<u64, AccessCounts>,
    pub notifications: Notifications,
    pub events: VecDeque<PeerEvent>,
    pub path_changes: VecDeque<PathChange>,
    /// Who this endpoint is, as its paths tell their peers.
    pub identity: Vec<u8>,
    pub asides: VecDeque<(Peer, Vec<u8>)>,
    /// How many puts, gets and atomics have been started.
    pub accesses: [u64; 3],
    /// Counts what a user may be waiting for, other than completions.
    pub news: u64,
    /// The peers whose channels have ended, until the layer above has heard.
    pub endings: VecDeque<Peer>,
    /// The layer above takes each message of this context as soon as it has come.
    pub drained_context: Option<u16>,
    /// See [`Engine::follow_mpi`](crate::Engine::follow_mpi).
    pub follows_mpi: bool,
    /// The endpoint is closing, and takes no new peers; and the first tick that found it so.
    pub is_closing: bool,
    pub closing_since: Option<Instant>,
    /// Several threads call, and share cores.
    pub callers_take_turns: bool,
    /// The channels to pump.
    pub marked: Vec<Peer>,
    /// The channels whose timers the next tick runs, of which some may have ended; and when the rest must run.
    pub timed: Vec<Peer>,
    pub deadlines: BTreeSet<(Instant, Peer)>,
    /// To be retracted before any completion is seen.
    pub retractions: Vec<Exposure>,
    pub paths: Vec<PathState>,
    pub logs: LogPool,
    pub scratch: Vec<u8>,
    pub devices: Devices,
}

impl Common {
    pub fn new(settings: Settings) -> Self {
        let mut requests = Requests::new();
        Self {
            settings,
            inbox: Inbox::new(&mut requests, settings.eager_budget),
            requests,
            regions: HashMap::new(),
            has_served: false,
            counts_accesses: false,
            access_counts: BTreeMap::new(),
            notifications: Notifications::default(),
            events: VecDeque::new(),
            path_changes: VecDeque::new(),
            identity: Vec::new(),
            asides: VecDeque::new(),
            accesses: [0; 3],
            news: 0,
            endings: VecDeque::new(),
            drained_context: None,
            follows_mpi: false,
            is_closing: false,
            closing_since: None,
            callers_take_turns: false,
            marked: Vec::new(),
            timed: Vec::new(),
            deadlines: BTreeSet::new(),
            retractions: Vec::new(),
            paths: Vec::new(),
            logs: LogPool::default(),
            scratch: Vec::new(),
            devices: Devices::default(),
        }
    }

    #[inline(always)]
    pub fn next_serial(&mut self) -> u64 {
        self.requests.next_serial()
    }

    /// An id for a send or an access, with a request unless its caller is told that it is `done`.
    pub fn begin(
        &mut self,
        report: Report,
        kind: Kind,
        peer: Peer,
        done: bool,
    ) -> (u64, Option<RequestId>, Posted) {
        if done {
            return (self.next_serial(), None, Posted::Done);
        }
        let request = self.requests.open(report, kind, Some(peer));
        let op = self.requests[request].id();
        (op.serial, Some(request), Posted::Pending(op))
    }

    /// A user may be waiting for what has just happened.
    pub fn note_news(&mut self) {
        self.news += 1;
        self.requests.alert = true;
    }

    /// Has the engine pumped, for work that is no channel's.
    pub fn mark_engine(&mut self) {
        if self.marked.is_empty() {
            // No channel has this number.
            self.marked.push(Peer::from_index(u32::MAX));
        }
        self.requests.alert = true;
    }

    /// Has `count` add an access that has ended, if its region is counted.
    #[inline]
    pub fn count_access(&mut self, key: u64, count: fn(&mut AccessCounts)) {
        if self.counts_accesses && self.regions.get(&key).is_some_and(|region| region.is_counted) {
            count(self.access_counts.entry(key).or_default());
            self.note_news();
        }
    }

    pub fn close_path(&mut self, links: &mut impl Link, path: PathId) {
        self.paths[path.index()] = PathState::default();
        links.close(path);
    }

    pub fn announce_path(&mut self, change: PathChange) {
        weftline_trace::log_later!(INFO, "{change}");
        if self.path_changes.len() == MAX_PATH_CHANGES {
            self.path_changes.pop_front();
        }
        self.path_changes.push_back(change);
        self.note_news();
    }

    pub fn keep_aside(&mut self, from: Peer, payload: Span<'_>) {
        if self.asides.len() < MAX_ASIDES {
            self.asides.push_back((from, payload.to_vec()));
        }
    }

    #[inline(always)]
    pub fn count_started(&mut self, kind: Kind) {
        match kind {
            Kind::Put => self.accesses[0] += 1,
            Kind::Get => self.accesses[1] += 1,
            Kind::Atomic => self.accesses[2] += 1,
            _ => {}
        }
    }

    pub fn announce(&mut self, event: PeerEvent) {
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
        self.note_news();
    }

    /// What that layer has going with a peer is over.
    pub fn tell_layer_above(&mut self, peer: Peer) {
        if self.drained_context.is_some() {
            self.endings.push_back(peer);
        }
        self.note_news();
    }

    pub fn open_receive(&mut self, report: Report, context: u16, pattern: Pattern, room: Room) -> RequestId {
        let mut plain = SpanMut::from(&mut [][..]);
        let other = match room {
            Room::Given(target) => {
                target.into_borrowed().map(|room| plain = room).err().map(OtherRoom::Given)
            }
            Room::Allocated(most) => Some(OtherRoom::Allocated(most)),
            Room::Many(rest, least) => Some(OtherRoom::Many(ManyRoom {
                rest,
                least,
                is_untouched: true,
                users: 1,
                filling: BTreeSet::new(),
                fault: None,
            })),
        };
        let request = self.requests.open_receive(report, context, pattern, plain);
        let record = &mut self.requests[request];
        record.other_room = other.map(Box::new);
        if is_on() {
            self.inbox.trace_posting(record.serial);
        }
        request
    }
}
