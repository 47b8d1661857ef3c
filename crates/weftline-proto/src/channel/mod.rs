//! A channel: all that this endpoint has going with one peer, in order and exactly once.
//!
//! Frames are numbered by their place. They travel on one path at a time, the *lead*, and stay in the
//! log until acknowledged, so that another path can take over. Code that a link calls may not call
//! links, so it only logs frames and marks the channel for [`Channel::pump`].

mod log;
mod paths;
mod stripe;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use hashbrown::{HashMap, HashSet};
use weftline_link::{Exposure, Head, Link, LinkId, PathId, Span};
use weftline_trace::hook::Origin;

use self::log::Log;
pub(crate) use self::log::LogPool;
use self::paths::{Pathless, Rail};
use crate::access::Accesses;
use crate::device::ChannelDevices;
use crate::engine::Common;
use crate::frame::{Frame, Label};
use crate::inbound::Arriving;
use crate::limits::{BACKLOG_BYTES, MAX_ANSWER_BYTES, MAX_NOTIFICATIONS, eager_cost};
use crate::send::QueuedSend;
use crate::transfer::{Flight, Landing};
use crate::{Kind, PathCounters, Peer, Report, Source, Traffic};

/// An acknowledgement joins an outgoing frame once this much is owed, and goes alone at eight times it.
const ACK_BYTES: usize = 32 << 10;
/// What a frame adds to that beyond its payload.
const ACK_BYTES_PER_FRAME: usize = 256;
/// New operations wait once this much is unacknowledged, or the eager budget if that is more.
const MIN_KEPT_BYTES: usize = 4 << 20;

/// The peer did what the protocol forbids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub &'static str);

/// An operation that the peer has been told of, or a long get of the peer's that we are serving.
#[derive(Debug)]
pub(crate) struct Op {
    pub kind: Kind,
    pub report: Report,
    pub len: usize,
    pub source: Source,
    pub exposure: Option<Exposure>,
    /// The bytes still to send behind the header, on its path, and those that the peer has asked for.
    pub push: Range<usize>,
    pub pull: Range<usize>,
    /// How many bytes have gone as frames or bulk.
    pub streamed: usize,
    /// It is in `streams`.
    pub streaming: bool,
    /// Its user has gone, and its memory with them. It stays only to be answered.
    pub abandoned: bool,
    /// Its source is our own copy.
    pub held: bool,
    /// Its share of the limit on accesses.
    pub weight: u16,
    /// A send's space and tag.
    pub tag: Option<(u8, u64)>,
}

impl Op {
    pub fn new(kind: Kind, report: Report, len: usize) -> Self {
        let (push, pull, source) = (0..0, 0..0, Source::EMPTY);
        Self {
            kind,
            report,
            len,
            source,
            exposure: None,
            push,
            pull,
            streamed: 0,
            streaming: false,
            abandoned: false,
            held: false,
            weight: 0,
            tag: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Open,
    /// What is pending may finish.
    Closing,
    /// `Bye` has this number.
    SaidBye(u64),
}

/// Why a channel is about to end.
#[derive(Debug)]
pub(crate) struct Doom {
    pub reason: String,
    pub orderly: bool,
}

// The fields that every short message touches come first, and so share two cache lines.
#[repr(C)]
pub(crate) struct Channel {
    /// The lead, while it is durable and nothing waits, so that a frame can go straight to it.
    pub express: Option<PathId>,
    /// Totals of eager credit: spent by us and granted by the peer; freed for it, and to be freed
    /// before it is granted more.
    pub eager_spent: u64,
    pub eager_limit: u64,
    freed: u64,
    grant_at: u64,
    /// The number of the next frame expected.
    pub received: u64,
    pub peer: Peer,
    /// It is on the engine's list of channels to pump.
    pub marked: bool,
    pub phase: Phase,
    pub traffic: [Traffic; LinkId::COUNT],

    /// The public name of the peer's endpoint, once it has a path.
    pub name: u64,
    /// The credit that the peer's messages hold here.
    pub eager_held: u64,
    pub rails: Vec<Rail>,
    /// The latency first measured on each rail, by link and rank. A path that replaces another
    /// inherits it, so that noise cannot keep traffic from going back.
    latencies: Vec<((LinkId, u8), u32)>,
    pub lead: Option<PathId>,
    /// The lead is durable, and so is never replaced.
    pub durable: bool,
    /// The lead must be told the number of its next frame.
    resume: Option<u64>,
    /// Paths have come, gone or stalled since the lead was chosen.
    pub rails_changed: bool,
    /// Bulk may have been lost.
    rewind_due: bool,
    pub pathless: Option<Pathless>,
    /// Our name for the lead that failed, until another takes over.
    failed_lead: Option<u64>,
    pub counters: PathCounters,
    /// It is on the engine's list of channels with timers.
    pub timed: bool,
    log: Log,
    /// The peer has received every frame below this.
    pub acknowledged: u64,
    /// The peer has granted its first credit.
    pub greeted: bool,
    pub ack_due: bool,
    /// Roughly how much the peer keeps for lack of an acknowledgement, and since when.
    pub ack_owed: usize,
    pub ack_owed_since: Option<Instant>,
    pub doom: Option<Doom>,

    pub sends: VecDeque<QueuedSend>,
    pub ops: HashMap<u64, Op>,
    /// How many of those are sends, and the bytes of our copies of injected operations.
    pub sends_open: usize,
    pub held_bytes: usize,
    /// The ops with bulk to send.
    pub streams: VecDeque<u64>,
    /// A waiting message's id and how many of its bytes are pushed, until any of those has been dropped.
    pub pushing: Option<(u64, usize)>,
    pub accesses: Accesses,
    pub devices: ChannelDevices,

    pub arriving: Option<Arriving>,
    /// Space and slot of each waiting message that has an id.
    pub waiting: HashMap<u64, (u8, u32)>,
    pub landings: HashMap<u64, Landing>,
    /// The landings that have a ticket to use.
    pub fetches: VecDeque<u64>,
    pub flights: HashMap<u64, Flight>,
    /// The regions that have been shared along each path, or are about to be.
    pub offered: HashSet<(PathId, u64)>,
    pub to_offer: Vec<(PathId, u64)>,
    /// Our regions that list the peer among their users.
    pub regions_used: HashSet<u64>,
}

impl Channel {
    pub fn new(peer: Peer) -> Box<Self> {
        Box::new(Self {
            express: None,
            eager_spent: 0,
            eager_limit: 0,
            name: 0,
            eager_held: 0,
            freed: 0,
            grant_at: 0,
            received: 0,
            peer,
            marked: false,
            phase: Phase::Open,
            traffic: Default::default(),
            rails: Vec::new(),
            latencies: Vec::new(),
            lead: None,
            durable: false,
            resume: None,
            rails_changed: false,
            rewind_due: false,
            pathless: None,
            failed_lead: None,
            counters: PathCounters::default(),
            timed: false,
            log: Log::default(),
            acknowledged: 0,
            greeted: false,
            ack_due: false,
            ack_owed: 0,
            ack_owed_since: None,
            doom: None,
            sends: VecDeque::new(),
            ops: HashMap::new(),
            sends_open: 0,
            held_bytes: 0,
            streams: VecDeque::new(),
            pushing: None,
            accesses: Accesses::default(),
            devices: ChannelDevices::default(),
            arriving: None,
            waiting: HashMap::new(),
            landings: HashMap::new(),
            fetches: VecDeque::new(),
            flights: HashMap::new(),
            offered: HashSet::new(),
            to_offer: Vec::new(),
            regions_used: HashSet::new(),
        })
    }

    /// Has the channel pumped.
    pub fn mark(&mut self, common: &mut Common) {
        if !std::mem::replace(&mut self.marked, true) {
            common.marked.push(self.peer);
        }
    }

    /// Has the channel looked at in each tick, for as long as it has a timer.
    pub fn start_timers(&mut self, common: &mut Common) {
        if !std::mem::replace(&mut self.timed, true) {
            common.timed.push(self.peer);
        }
    }

    /// Ends the channel at the next pump.
    pub fn condemn(&mut self, common: &mut Common, reason: String, orderly: bool) {
        self.doom.get_or_insert(Doom { reason, orderly });
        self.express = None;
        self.mark(common);
    }

    /// The link that frames take.
    #[inline]
    pub fn lead_link(&self) -> LinkId {
        self.lead.or_else(|| self.rails.first().map(|rail| rail.path)).map_or(LinkId::SELF, PathId::link)
    }

    /// Its counters.
    pub fn lead_traffic(&mut self) -> &mut Traffic {
        &mut self.traffic[self.lead_link().index()]
    }

    /// The lead, if it has taken every frame so far.
    pub fn clear_lead(&self) -> Option<PathId> {
        self.lead.filter(|_| self.resume.is_none() && self.log.unsent_bytes() == 0)
    }

    /// Whether a new operation may add frames.
    pub fn takes_frames(&self, common: &Common) -> bool {
        self.greeted
            && self.lead.is_some()
            && self.log.unsent_bytes() < BACKLOG_BYTES
            && self.log.kept_bytes()
                < common.settings.eager_budget.clamp(MIN_KEPT_BYTES, MAX_ANSWER_BYTES / 2)
    }

    /// Logs a frame for the next pump.
    pub fn queue(&mut self, common: &mut Common, frame: Frame, payload: Span<'_>) {
        self.queue_head(common, frame.encode().head(), payload);
    }

    fn queue_head(&mut self, common: &mut Common, head: Head<'_>, payload: Span<'_>) {
        self.express = None;
        self.mark(common);
        if self.log.kept_bytes() > MAX_ANSWER_BYTES {
            return self.condemn(common, "it keeps asking, and reads no answers".into(), false);
        }
        self.log.push_unsent(&mut common.logs, head, payload);
    }

    /// Sends a frame now if the lead takes it, and otherwise at a later pump.
    pub fn emit(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        frame: Frame,
        payload: Span<'_>,
        more: bool,
    ) {
        let encoded = frame.encode();
        let Some(lead) = self.clear_lead() else { return self.queue_head(common, encoded.head(), payload) };
        if self.ack_owed >= ACK_BYTES {
            self.acknowledge(common, links);
        }
        if !links.send(lead, encoded.head(), payload, more) {
            self.queue_head(common, encoded.head(), payload);
        } else if !self.durable {
            // After the send, so that the copy overlaps the frame's flight.
            self.log.push_sent(&mut common.logs, encoded.head(), payload);
        }
    }

    /// What `Engine::send_short` does, for a lead that may die. Returns whether the message went.
    #[inline(always)]
    pub fn send_short_and_keep(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        label: Label,
        bytes: Span<'_>,
    ) -> bool {
        let spent = self.eager_spent + eager_cost(bytes.len());
        let plain = !self.durable && self.sends.is_empty() && self.ack_owed < ACK_BYTES;
        let fits = spent <= self.eager_limit && self.log.kept_bytes() < MIN_KEPT_BYTES;
        let Some(lead) = self.clear_lead().filter(|_| plain && fits) else { return false };
        let origin = weftline_trace::is_on().then(Origin::of_call);
        let (code, words, count) = label.short_head();
        let head = Head { code, words: &words[..count] };
        if !links.send(lead, head, bytes, false) {
            return false;
        }
        self.log.push_sent(&mut common.logs, head, bytes);
        self.eager_spent = spent;
        let traffic = &mut self.traffic[lead.link().index()];
        traffic.messages_sent += 1;
        traffic.bytes_sent += bytes.len() as u64;
        if let Some(origin) = origin {
            self.trace_sent(common, (origin, origin.at), label, bytes.len());
        }
        true
    }

    /// Notes a numbered frame from a path that may die.
    pub fn owe_ack(&mut self, common: &mut Common, payload_len: usize) {
        self.ack_owed += payload_len + ACK_BYTES_PER_FRAME;
        self.start_timers(common);
        if self.ack_owed >= 8 * ACK_BYTES {
            self.ack_soon(common);
        }
    }

    #[cold]
    pub fn ack_soon(&mut self, common: &mut Common) {
        self.ack_due = true;
        self.mark(common);
    }

    /// Frees the credit of eager messages that receives have taken.
    #[inline(always)]
    pub fn free_credit(&mut self, common: &mut Common, cost: u64) {
        self.freed += cost;
        if self.freed >= self.grant_at {
            self.ack_soon(common);
        }
    }

    /// The same, for one that held its credit for a while.
    pub fn free_held(&mut self, common: &mut Common, len: usize) {
        self.eager_held -= eager_cost(len);
        self.free_credit(common, eager_cost(len));
    }

    pub fn acknowledge(&mut self, common: &Common, links: &mut impl Link) {
        let (eager_limit, notifications) =
            (self.freed + common.settings.eager_budget as u64, self.accesses.notifications_taken);
        let ack = Frame::Ack { received: self.received, eager_limit, notifications }.encode();
        if self.lead.is_some_and(|lead| links.send(lead, ack.head(), Span::EMPTY, true)) {
            self.grant_at = self.freed + common.settings.eager_budget as u64 / 4;
            (self.ack_due, self.ack_owed, self.ack_owed_since) = (false, 0, None);
        }
    }

    pub fn on_ack(
        &mut self,
        common: &mut Common,
        received: u64,
        eager_limit: u64,
        notifications: u64,
    ) -> Result<(), Violation> {
        if !self.durable {
            if received > self.log.next_number() {
                return Err(Violation("acknowledged frames that were never sent"));
            }
            self.acknowledged = self.acknowledged.max(received);
            self.log.release(&mut common.logs, self.acknowledged);
        }
        // Acknowledgements may overtake each other on different paths.
        self.eager_limit = self.eager_limit.max(eager_limit);
        self.accesses.notification_limit =
            self.accesses.notification_limit.max(notifications.saturating_add(MAX_NOTIFICATIONS));
        common.news += u64::from(!std::mem::replace(&mut self.greeted, true));
        self.mark(common);
        Ok(())
    }

    /// Gives the lead what it will take of the log. Returns whether it took anything.
    pub fn send_log(&mut self, common: &mut Common, links: &mut impl Link) -> bool {
        let Some(lead) = self.lead else { return false };
        self.resume
            .take_if(|&mut next| links.send(lead, Frame::Resume { next }.encode().head(), Span::EMPTY, true));
        let sent = self.resume.is_none()
            && self.log.send_with(|head, payload| links.send(lead, head, payload, true));
        if sent {
            self.log.release(&mut common.logs, if self.durable { u64::MAX } else { self.acknowledged });
        }
        sent
    }

    /// Does what the links allow of all that is waiting. Returns whether anything moved.
    pub fn pump(&mut self, common: &mut Common, links: &mut impl Link) -> bool {
        let mut moved = self.rails_changed;
        if self.rails_changed {
            self.review_rails(common, links);
        }
        self.offer_regions(common, links);
        // Answers go out between fetches, so that the peer has work meanwhile.
        moved |= self.fetch_next(common, links);
        if self.devices.is_busy() {
            moved |= self.pump_devices(common, links);
        }
        if self.ack_due {
            self.acknowledge(common, links);
            moved |= !self.ack_due;
        }
        moved |= self.send_log(common, links);
        moved |= self.issue_sends(common, links);
        moved |= self.issue_accesses(common, links);
        moved |= self.stream(common, links);
        if self.phase != Phase::Open {
            moved |= self.go_on_closing(common, links);
        }
        self.express = self.clear_lead().filter(|_| {
            self.durable && self.sends.is_empty() && self.phase == Phase::Open && self.doom.is_none()
        });
        moved
    }

    /// Whether pumping again could move something without more news from the peer.
    pub fn waits_for_links(&self) -> bool {
        let frames = self.ack_due || self.clear_lead().is_none() || !self.streams.is_empty();
        let queued = self.greeted && (!self.sends.is_empty() || self.accesses.has_queued());
        self.doom.is_some()
            || self.rails_changed
            || !self.fetches.is_empty()
            || self.devices.is_busy()
            || (self.lead.is_some() && (frames || queued))
    }

    /// Whether all that this side started has been done, or handed to the log.
    pub fn is_settled(&self) -> bool {
        let pending = |(&id, op): (&u64, &Op)| !op.abandoned && id & crate::transfer::SERVED == 0;
        self.sends.is_empty() && !self.accesses.has_queued() && !self.ops.iter().any(pending)
    }

    /// Whether every frame so far will reach the peer even if this process ends now.
    pub fn is_flushed(&self) -> bool {
        self.log.kept_bytes() == 0
            || (!self.durable && matches!(self.phase, Phase::SaidBye(bye) if self.acknowledged >= bye))
    }

    fn go_on_closing(&mut self, common: &mut Common, links: &mut impl Link) -> bool {
        let before = self.phase;
        if self.phase == Phase::Closing && self.is_settled() {
            self.phase = Phase::SaidBye(self.log.next_number());
            self.emit(common, links, Frame::Bye, Span::EMPTY, false);
        }
        // With no path, `Bye` is not worth waiting for.
        if self.phase != Phase::Closing
            && (self.log.kept_bytes() == 0 || (self.lead.is_none() && self.is_flushed()))
        {
            self.condemn(common, "this endpoint closed the channel".into(), true);
        }
        self.phase != before
    }

    /// Drops the frames of a channel that has ended.
    pub fn discard_log(&mut self, common: &mut Common) {
        std::mem::take(&mut self.log).discard(&mut common.logs);
    }
}
