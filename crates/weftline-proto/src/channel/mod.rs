//! A channel: all that this endpoint has going with one peer, in order and exactly once.
//!
//! Each part keeps its fields to itself, and its module holds the methods of [`Channel`] that need them.
//! Code that a link calls may not call links, so it only logs frames and marks the channel for
//! [`Channel::pump`].

mod access;
mod close;
mod credit;
mod frames;
mod handover;
mod in_place;
mod inbound;
mod ops;
mod outbound;
mod paths;
mod rdma;
mod rendezvous;
mod replay;
mod stop;
mod traced;
mod unreceived;

use std::time::Instant;

use weftline_link::{EndpointId, Link, LinkId, MAX_TICKET, PathId, Span};

use self::access::Accesses;
use self::close::Closing;
use self::credit::Credit;
use self::handover::Handover;
pub(crate) use self::handover::Scope;
use self::inbound::Inbound;
use self::ops::Ops;
use self::outbound::Outbound;
use self::paths::Paths;
use self::rdma::RdmaTable;
use self::rendezvous::Rendezvous;
use self::replay::Replay;
use self::unreceived::Unreceived;
use crate::common::Common;
use crate::completion::Step;
use crate::frame::{Frame, Label};
use crate::identity::{Identity, title};
use crate::matching::ReceiveQueue;
use crate::peer::Peer;
use crate::peers::Traffic;
use crate::request::RequestId;

/// The peer did what the protocol forbids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub &'static str);

fn checked_ticket(payload: Span<'_>) -> Result<Vec<u8>, Violation> {
    if payload.len() > MAX_TICKET { Err(Violation("sent too long a ticket")) } else { Ok(payload.to_vec()) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Open,
    /// What is pending may finish.
    Closing,
    /// `Bye` has this number.
    SaidBye(u64),
}

// The fields that every short message touches come first, down to `inbound`.
#[repr(C)]
pub(crate) struct Channel {
    /// The credit's limit while a short message can go straight to `inline_path`, and otherwise zero.
    inline_limit: u64,
    inline_path: PathId,
    peer: Peer,
    receives: ReceiveQueue,
    credit: Credit,
    traffic: [Traffic; LinkId::COUNT],
    inbound: Inbound,

    replay: Replay,
    paths: Paths,
    outbound: Outbound,
    ops: Ops,
    handover: Handover,
    unreceived: Unreceived,
    rendezvous: Rendezvous,
    rdma: RdmaTable,
    accesses: Accesses,

    /// The public name of the peer's endpoint, once it has a path.
    name: u64,
    /// Who the peer says it is.
    identity: Option<Box<Identity>>,
    /// It is on the engine's list of channels to pump.
    marked: bool,
    /// It is on the list of those whose timers the next tick runs.
    is_timed: bool,
    /// When they must run otherwise, as the engine's deadlines have it.
    deadline: Option<Instant>,
    phase: Phase,
    closing: Closing,
    /// The peer's number for it, once it has a path.
    epoch: u64,
    /// The channel that follows it, if the peer was asked for again while this one was closing. That one only queues
    /// what is posted, and shares `receives`.
    successor: Option<Box<Self>>,
    /// All its operations have later serials.
    first_serial: u64,
}

const _: () = assert!(std::mem::offset_of!(Channel, traffic) <= 128);

impl Channel {
    pub fn new(common: &mut Common, peer: Peer, receives: ReceiveQueue) -> Box<Self> {
        common.inbox.budget.add_peer();
        Box::new(Self {
            inline_limit: 0,
            inline_path: PathId::new(LinkId::SELF, 0),
            peer,
            receives,
            credit: Credit::default(),
            traffic: Default::default(),
            inbound: Inbound::default(),
            replay: Replay::default(),
            paths: Paths::default(),
            outbound: Outbound::default(),
            ops: Ops::default(),
            handover: Handover::default(),
            unreceived: Unreceived::default(),
            rendezvous: Rendezvous::default(),
            rdma: RdmaTable::default(),
            accesses: Accesses::default(),
            name: 0,
            identity: None,
            marked: false,
            is_timed: false,
            deadline: None,
            phase: Phase::Open,
            closing: Closing::default(),
            epoch: 0,
            successor: None,
            first_serial: common.next_serial(),
        })
    }

    #[inline(always)]
    pub fn peer(&self) -> Peer {
        self.peer
    }

    pub fn receives(&self) -> ReceiveQueue {
        self.receives
    }

    /// The queue for a receive from this peer, whose path the next poll reads first.
    #[inline(always)]
    pub fn expect_message(&self, links: &mut impl Link) -> ReceiveQueue {
        links.expect(self.inline_path);
        self.receives
    }

    pub fn paths(&self) -> &Paths {
        &self.paths
    }

    /// A path has said who is at the other end.
    pub fn meet(&mut self, name: EndpointId, epoch: u64) {
        (self.name, self.epoch) = (name.to_bits(), epoch);
    }

    pub fn identity(&self) -> Option<&Identity> {
        self.identity.as_deref()
    }

    fn title(&self) -> String {
        title(self.peer, self.identity())
    }

    fn on_identity(&mut self, payload: Span<'_>) {
        if self.identity.is_none()
            && let Some(identity) = Identity::decode(payload)
        {
            weftline_trace::log_later!(INFO, "{:?} is {identity}", self.peer);
            self.identity = Some(identity.into());
        }
    }

    /// Sends an aside ahead of all that waits. Returns whether a path had room for it.
    pub fn send_aside(&self, links: &mut impl Link, bytes: &[u8]) -> bool {
        let head = Frame::Aside.encode();
        self.paths.active().is_some_and(|active| links.send(active, head.head(), bytes.into(), false))
    }

    /// It, and those that are to follow it.
    pub fn lineage(&self) -> impl Iterator<Item = &Self> + Clone {
        std::iter::successors(Some(self), |channel| channel.successor.as_deref())
    }

    /// The one of those that has the operation with this serial.
    pub fn owner_of(&mut self, serial: u64) -> &mut Self {
        if self.successor.as_ref().is_none_or(|next| serial < next.first_serial) {
            return self;
        }
        self.successor.as_mut().expect("it was just seen").owner_of(serial)
    }

    /// The one that takes new operations.
    pub fn newest(&mut self) -> &mut Self {
        self.owner_of(u64::MAX)
    }

    pub fn successor(&mut self) -> Option<&mut Self> {
        self.successor.as_deref_mut()
    }

    /// Whether it has begun to carry messages.
    pub fn is_greeted(&self) -> bool {
        self.credit.is_greeted()
    }

    pub fn traffic(&self) -> &[Traffic; LinkId::COUNT] {
        &self.traffic
    }

    pub fn total_traffic(&self) -> Traffic {
        self.traffic.into_iter().sum()
    }

    pub fn traffic_by_link(&self) -> impl Iterator<Item = (LinkId, Traffic)> {
        let all = (0..LinkId::COUNT).filter_map(LinkId::from_index).zip(self.traffic);
        all.filter(|(_, traffic)| *traffic != Traffic::default())
    }

    /// The counters of the link that frames take.
    fn active_traffic(&mut self) -> &mut Traffic {
        &mut self.traffic[self.paths.active_link().index()]
    }

    /// Has the channel pumped.
    pub fn mark(&mut self, common: &mut Common) {
        if !std::mem::replace(&mut self.marked, true) {
            common.marked.push(self.peer);
        }
        common.requests.alert = true;
    }

    /// The engine has taken it off the list of channels to pump.
    pub fn unmark(&mut self) {
        self.marked = false;
    }

    /// Has the next tick run its timers.
    #[inline(always)]
    pub fn start_timers(&mut self, common: &mut Common) {
        if !self.is_timed {
            std::hint::cold_path();
            self.is_timed = true;
            common.timed.push(self.peer);
        }
    }

    /// Runs them, and notes when they next need to run.
    pub fn run_timers(&mut self, common: &mut Common, now: Instant) {
        self.is_timed = false;
        self.check_futility(common, now);
        let deadlines = [
            self.check_timeout(common, now),
            self.check_ack_delay(common, now),
            self.check_close(common, now),
        ];
        self.set_deadline(common, deadlines.into_iter().flatten().filter(|&due| due > now).min());
    }

    fn set_deadline(&mut self, common: &mut Common, due: Option<Instant>) {
        let old = std::mem::replace(&mut self.deadline, due);
        if old != due {
            if let Some(old) = old {
                common.deadlines.remove(&(old, self.peer));
            }
            common.deadlines.extend(due.map(|due| (due, self.peer)));
        }
    }

    /// Does what the links allow of all that is waiting. Returns whether anything moved.
    pub fn pump(&mut self, common: &mut Common, links: &mut impl Link) -> bool {
        let mut moved = self.paths.have_changed();
        if moved {
            self.review_rails(common, links);
        }
        self.offer_regions(common, links);
        // Answers go out between fetches, so that the peer has work meanwhile.
        moved |= self.fetch_next(common, links);
        if self.rendezvous.waits_for_gpu() {
            moved |= self.pump_devices(common, links);
        }
        // The layer above must hear that a peer's last channel has ended before anything comes on its next.
        if self.replay.is_ack_due() && (self.credit.has_granted() || common.endings.is_empty()) {
            self.acknowledge(common, links);
            moved |= !self.replay.is_ack_due();
        }
        moved |= self.send_log(common, links);
        moved |= self.issue_sends(common, links);
        if self.handover.is_due() {
            self.ask_to_keep(common, links);
        }
        moved |= self.issue_accesses(common, links);
        if self.has_segment_due() {
            moved |= self.issue_segments(common, links);
        }
        moved |= self.stream(common, links);
        if self.phase != Phase::Open {
            moved |= self.go_on_closing(common, links);
        }
        self.review_inline_limit();
        moved
    }

    fn review_inline_limit(&mut self) {
        let is_open = !self.outbound.has_queued() && self.is_open() && !self.is_closed();
        self.inline_limit = 0;
        if let Some(active) = self.ready_path().filter(|_| is_open) {
            (self.inline_limit, self.inline_path) = (self.credit.limit(), active);
        }
    }

    /// Whether pumping again could move something without more news from the peer.
    pub fn waits_for_links(&self) -> bool {
        let frames =
            self.replay.is_ack_due() || self.ready_path().is_none() || self.rendezvous.has_bulk_to_send();
        let queued = self.credit.is_greeted()
            && (self.outbound.has_queued() || self.accesses.has_queued() || self.has_segment_due());
        self.is_closed()
            || self.paths.have_changed()
            || self.rendezvous.has_fetches()
            || self.rendezvous.waits_for_gpu()
            || (self.paths.active().is_some() && (frames || queued))
    }

    /// How many sends have not completed.
    pub fn unfinished_sends(&self) -> usize {
        self.outbound.queued_count() + self.ops.sends()
    }

    /// Each operation that waits.
    pub fn pending(&self) -> impl Iterator<Item = Unfinished> {
        let label = |Label { context, tag, .. }| Some((context, tag));
        let sends = self.outbound.queued().map(move |send| Unfinished {
            step: Step::QueuedSend,
            tag: label(send.options.label),
            len: send.source.len(),
            serial: send.id,
            request: send.request,
        });
        let ops = self.ops.ours().filter(|&(id, op)| !op.is_abandoned() && [0, id].contains(&op.series));
        let ops = ops.map(|(serial, op)| Unfinished {
            step: Step::Unanswered(op.kind),
            tag: op.tag,
            len: op.len,
            serial,
            request: op.request,
        });
        let accesses = self.accesses.queued().map(|access| Unfinished {
            step: Step::Unanswered(access.request.kind()),
            tag: None,
            len: access.request.len(),
            serial: access.id,
            request: access.record,
        });
        let arrivals = self.rendezvous.arriving_messages().map(move |(incoming, request)| Unfinished {
            step: Step::Arriving,
            tag: label(incoming.label),
            len: incoming.len,
            serial: incoming.arrival,
            request: Some(request),
        });
        sends.chain(ops).chain(accesses).chain(arrivals)
    }
}

/// An operation that waits in a channel.
pub(crate) struct Unfinished {
    pub step: Step,
    /// A message's context and tag.
    pub tag: Option<(u16, u64)>,
    pub len: usize,
    pub serial: u64,
    pub request: Option<RequestId>,
}
