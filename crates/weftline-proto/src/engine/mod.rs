//! The engine: its table of channels, and the entry points by which its owner and time drive it.

mod access;
mod channels;
mod dispatch;
mod peers;
mod pending;
mod receive;
mod regions;
mod rematch;
mod send;
mod sink;
mod stop;
#[cfg(test)]
mod tests;

use std::time::Instant;

use weftline_link::{Destination, EndpointId, LinkId, PathId, Span, Transport};
use weftline_trace::{Op, hook, is_on};

use self::channels::Channels;
pub use self::dispatch::{Intercept, Standing};
pub use self::pending::{Pending, Totals};
pub use self::receive::{Ahead, Borrowed};
pub use self::send::Packet;
use crate::channel::Channel;
use crate::common::{Common, Settings};
use crate::completion::{Completion, Fault, Lane};
use crate::frame::{Frame, Label};
use crate::matching::ReceiveQueue;
use crate::peer::Peer;
use crate::peers::{Peers, Traffic};
use crate::request::Requests;

/// The counts of the channels that have ended.
#[derive(Default)]
struct Ended {
    traffic: [Traffic; LinkId::COUNT],
    failed: u64,
    failovers: u64,
    rejected: u64,
}

/// The protocol state of one endpoint.
pub struct Engine {
    channels: Channels,
    common: Common,
    peers: Peers,
    /// Paths from peers that have ended, to be told so and closed.
    unwelcome: Vec<(PathId, Destination)>,
    pumping: Vec<Peer>,
    past: Ended,
    trusts_paths: bool,
    /// Where receives from peers that have closed wait to be cancelled, if they are not to fail.
    unanswerable: Option<ReceiveQueue>,
}

impl Engine {
    /// An engine that knows no peer.
    pub fn new(settings: Settings) -> Self {
        Self {
            channels: Channels::new(),
            common: Common::new(settings),
            peers: Peers::default(),
            unwelcome: Vec::new(),
            pumping: Vec::new(),
            past: Ended::default(),
            trusts_paths: false,
            unanswerable: None,
        }
    }

    /// Assumes that no later path needs replay: a yardstick for what failover costs. Peers must do the same.
    pub fn trust_paths(&mut self) {
        self.trusts_paths = true;
    }

    /// Closes the path that a peer's frames take. The connector replaces it.
    pub fn cut_active_path(&mut self, links: &mut impl Transport, peer: Peer) {
        if let Some(channel) = self.channels.get_mut(peer)
            && let Some(path) = channel.paths().active()
        {
            channel.cut(&mut self.common, links, path);
        }
    }

    /// From now on it does three things as MPI has them. A peer that closes is merely silent: receives from it stay
    /// posted, and probes find nothing. A receive keeps the message that it has matched, however slow that is. And
    /// closing waits for sends that have not completed as it does for those that have.
    pub fn follow_mpi(&mut self) {
        self.common.follows_mpi = true;
        self.unanswerable.get_or_insert_with(|| ReceiveQueue::new(&mut self.common.requests));
    }

    /// The queue for receives from a peer that is silent in that way.
    fn queue_of_silent(&self, peer: Peer) -> Option<ReceiveQueue> {
        self.unanswerable
            .filter(|_| !self.common.is_closing && self.ending(peer).is_some_and(|ending| ending.orderly))
    }

    #[inline(always)]
    fn channel(&self, peer: Peer) -> Option<&Channel> {
        self.channels.get(peer)
    }

    /// Starts connecting to a peer, unless that has been done.
    pub fn connect(&mut self, links: &mut impl Transport, peer: Peer) -> Result<(), Fault> {
        self.open(links, peer).map(|_| ())
    }

    /// As [`Engine::open`], for an operation that needs only the channel.
    fn reach(&mut self, links: &mut impl Transport, peer: Peer) -> Result<&mut Channel, Fault> {
        self.open(links, peer).map(|(channel, _)| channel)
    }

    /// The channel to a peer, for a new operation.
    #[inline]
    fn open(&mut self, links: &mut impl Transport, peer: Peer) -> Result<(&mut Channel, &mut Common), Fault> {
        if self.channel(peer).is_none() {
            let address = self.peers.get(peer).ok_or(self.peers.absence(peer))?.address;
            self.begin_channel(peer).ok_or(Fault::PeerFailed)?;
            if let Some(new) = self.channels.get_mut(peer) {
                new.start_timers(&mut self.common);
            }
            links.reach(&address);
        }
        let channel = self.channels.get_mut(peer).and_then(Channel::taker);
        Ok((channel.ok_or(Fault::PeerFailed)?, &mut self.common))
    }

    /// A known peer's channel, which is made if it may be.
    fn begin_channel(&mut self, peer: Peer) -> Option<&mut Channel> {
        let (slot, common) = (self.channels.slot(peer), &mut self.common);
        if slot.is_none() && !self.peers.has_ended(peer) && !common.is_closing {
            let receives = ReceiveQueue::new(&mut common.requests);
            if let Some(silent) = self.unanswerable.filter(|_| self.peers.past(peer).is_some()) {
                common.inbox.posted.move_from(&mut common.requests, peer, silent, receives);
            }
            let channel = slot.insert(Channel::new(common, peer, receives));
            if self.peers.past(peer).is_some_and(|past| past.has_unflushed_puts) {
                channel.inherit_unflushed_puts();
            }
        }
        slot.as_deref_mut()
    }

    /// Every request. Call [`Engine::pump`] between a link's delivery and a look at their completions.
    #[inline(always)]
    pub fn requests(&mut self) -> &mut Requests {
        &mut self.common.requests
    }

    /// The next completion of a lane.
    #[inline(always)]
    pub fn next_completion(&mut self, lane: Lane) -> Option<Completion> {
        self.common.requests.pop(lane, |completion| Some(*completion))
    }

    /// Whether a lane has a completion.
    #[inline(always)]
    pub fn has_completion(&self, lane: Lane) -> bool {
        self.common.requests.first(lane).is_some()
    }

    /// Whether there is something to pump, [news](Engine::news), or a request on the woken or the detached
    /// lane.
    #[inline(always)]
    pub fn is_alert(&self) -> bool {
        self.common.requests.alert
    }

    /// The same, and it is not so again until more has happened.
    pub fn take_alert(&mut self) -> bool {
        std::mem::take(&mut self.common.requests.alert)
    }

    /// Whether nothing waits to be pumped.
    #[inline(always)]
    pub fn is_calm(&self) -> bool {
        self.common.marked.is_empty()
    }

    /// Changes whenever a message starts waiting, or a notification or an event comes.
    #[inline(always)]
    pub fn news(&self) -> u64 {
        self.common.news
    }

    /// Sends what is waiting, as far as the links allow. Returns whether anything moved.
    #[inline(always)]
    pub fn pump(&mut self, links: &mut impl Transport) -> bool {
        !self.common.marked.is_empty() && self.pump_marked(links)
    }

    #[inline(never)]
    fn pump_marked(&mut self, links: &mut impl Transport) -> bool {
        let mut moved = false;
        std::mem::swap(&mut self.pumping, &mut self.common.marked);
        for index in 0..self.pumping.len() {
            let peer = self.pumping[index];
            let Some(channel) = self.channels.get_mut(peer) else { continue };
            if !channel.is_closed() {
                moved |= channel.pump(&mut self.common, links);
            }
            if channel.is_closed() {
                self.end_channel(links, peer);
                moved = true;
            } else if channel.waits_for_links() {
                self.common.marked.push(peer);
            } else {
                channel.unmark();
            }
        }
        self.pumping.clear();
        if self.common.devices.parked_count() > 0 {
            moved |= self.pump_parked();
        }
        if self.common.inbox.budget.take_warning() {
            weftline_trace::log_later!(WARN, "{}", self.describe_full_budget());
        }
        for (path, Destination { address, epoch, .. }) in std::mem::take(&mut self.unwelcome) {
            // The last acknowledgement may have died with its path, and the peer's close waits for it.
            let peer = self.peers.find(&address);
            let past = peer.and_then(|peer| self.peers.past(peer));
            if let Some(past) =
                past.filter(|past| past.ending.orderly && past.epoch == epoch && past.received > 0)
            {
                links.send(path, Frame::last_ack(past.received).encode().head(), Span::EMPTY, true);
            }
            // A number that no frame can have makes the peer end the channel too.
            links.send(path, Frame::Resume { next: u64::MAX }.encode().head(), Span::EMPTY, false);
            if peer.and_then(|peer| self.channel(peer)).is_none() {
                links.forget(&address);
            }
            self.common.close_path(links, path);
        }
        for exposure in self.common.retractions.drain(..) {
            links.retract(exposure);
        }
        if self.common.inbox.may_rematch() {
            moved |= self.rematch(links).is_some();
        }
        links.flush();
        self.common.requests.alert |= !self.common.marked.is_empty();
        moved
    }

    /// Runs timers, and returns when they next need to run. Pump afterwards.
    pub fn tick(&mut self, now: Instant) -> Option<Instant> {
        if is_on() {
            self.trace_queues();
        }
        let common = &mut self.common;
        while let Some(&(_, peer)) = common.deadlines.first().filter(|first| first.0 <= now) {
            common.deadlines.pop_first();
            common.timed.push(peer);
        }
        while let Some(peer) = common.timed.pop() {
            if let Some(channel) = self.channels.get_mut(peer) {
                channel.run_timers(common, now);
            }
        }
        let next = common.deadlines.first().map(|due| due.0).into_iter().chain(self.check_watch(now));
        next.chain(self.common.devices.tick(now, !self.common.marked.is_empty())).min()
    }

    /// Tells it the endpoint's public name, which its records bear.
    pub fn set_name(&mut self, name: EndpointId) {
        self.common.inbox.tracer.name = name.to_bits();
    }

    /// The values of the record of a message that is moved in place: the last that was, or else the next.
    #[inline(always)]
    pub fn moved_values(&mut self, which: (Op, bool), peer: Peer, label: Label, len: usize) -> [u64; 8] {
        let Some(channel) = self.channels.get_mut(peer) else { return [0; 8] };
        channel.moved_values(&self.common, which, label, len)
    }

    /// Samples the queues as they are now, however lately that was done.
    #[inline(never)]
    fn trace_queues(&mut self) {
        self.common.inbox.tracer.sending = self.depths()[2];
        self.common.inbox.sample_now(hook::now());
    }
}
