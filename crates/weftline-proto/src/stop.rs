//! Stopping things early: cancelling and abandoning operations, and ending channels.

use weftline_link::{Link, LinkId, Span, Transport};

use crate::channel::{Channel, Phase};
use crate::engine::{Common, channel_of};
use crate::frame::Frame;
use crate::inbound::Arrival;
use crate::peers::Past;
use crate::receive::{Body, Message, Receive};
use crate::transfer::{Purpose, SERVED};
use crate::{Ending, Engine, Fault, Kind, Lane, OpId, Pattern, Peer, PeerEvent, Report, Traffic};

impl Engine {
    /// An operation with this context that could still be cancelled. It looks at all that are pending.
    pub fn find(&self, lane: Lane, context: u64) -> Option<OpId> {
        let chosen = |report: &Report| report.lane == lane && report.context == context;
        let mut posted = self.common.inbox.posted.iter();
        let receive = posted.find_map(|posted| posted.oldest(|receive| chosen(&receive.report)));
        receive.map(|serial| OpId { serial, peer: None }).or_else(|| {
            let mut channels = self.channels.iter().flatten();
            channels.find_map(|channel| {
                Some(OpId { serial: channel.pending_ids(chosen).pop()?, peer: Some(channel.peer) })
            })
        })
    }

    /// Asks an operation to end early. It completes as cancelled, or as usual if it is too far along.
    pub fn cancel(&mut self, links: &mut impl Transport, op: OpId) {
        match op.peer.map(|peer| channel_of(&mut self.channels, peer)) {
            None => self.cancel_posted(op.serial),
            Some(Some(channel)) => channel.withdraw(&mut self.common, op.serial),
            Some(None) => {}
        }
        self.pump(links);
    }

    /// Ends an operation now, whatever the peer does: on return it has completed, and nothing touches
    /// its memory. A message that a receive had begun to take waits for another. A send or an access
    /// may still have taken effect, and a put in part.
    pub fn abandon(&mut self, links: &mut impl Transport, op: OpId) {
        self.cancel(links, op);
        match op.peer.map(|peer| channel_of(&mut self.channels, peer)) {
            None => {
                self.abandon_parked(|receive| receive.serial == op.serial);
                for channel in self.channels.iter_mut().flatten() {
                    channel.abandon_receives(&mut self.common, links, |receive| receive.serial == op.serial);
                }
            }
            Some(Some(channel)) => channel.abandon(&mut self.common, links, op.serial, Fault::Cancelled),
            Some(None) => {}
        }
        self.pump(links);
    }

    fn cancel_posted(&mut self, serial: u64) {
        if let Some((pattern, receive)) =
            self.common.inbox.posted.iter_mut().find_map(|posted| posted.cancel(serial))
        {
            self.common.fail_posted(receive, pattern.source(), Fault::Cancelled);
        }
    }

    fn fail_posted(&mut self, chosen: impl Fn(Pattern) -> bool, fault: Fault) {
        for space in 0..self.common.inbox.posted.len() {
            for serial in self.common.inbox.posted[space].serials(&chosen) {
                if let Some((pattern, receive)) = self.common.inbox.posted[space].cancel(serial) {
                    self.common.fail_posted(receive, pattern.source(), fault);
                }
            }
        }
    }

    /// Closes the channel to a peer, for good, once what is pending has been delivered.
    pub fn disconnect(&mut self, links: &mut impl Transport, peer: Peer) {
        if let Some(channel) = channel_of(&mut self.channels, peer) {
            channel.begin_closing(&mut self.common);
        } else if !self.peers.has_ended(peer) {
            self.peers.end(peer, Past::never("this endpoint closed the channel", true));
        }
        self.pump(links);
    }

    /// Begins to close every channel. Receives are abandoned, and so is all of the raw lane.
    pub fn begin_closing(&mut self, links: &mut impl Transport) {
        self.closing = true;
        self.fail_posted(|_| true, Fault::Cancelled);
        self.abandon_parked(|_| true);
        for channel in self.channels.iter_mut().flatten() {
            channel.begin_closing(&mut self.common);
            channel.abandon_receives(&mut self.common, links, |_| true);
            for id in channel.pending_ids(|report| report.lane == Lane::Raw) {
                channel.abandon(&mut self.common, links, id, Fault::Cancelled);
            }
        }
        self.pump(links);
    }

    /// The peers that have a channel.
    pub fn open_peers(&self) -> impl Iterator<Item = Peer> {
        self.channels.iter().flatten().map(|channel| channel.peer)
    }

    /// Whether everything that has completed would reach its peer even if this process ended now.
    pub fn is_flushed(&self) -> bool {
        self.channels.iter().flatten().all(|channel| channel.held_bytes == 0 && channel.is_flushed())
    }

    /// Ends a peer's channel now. Whatever is pending fails.
    pub fn give_up(&mut self, links: &mut impl Transport, peer: Peer, reason: &str) {
        if let Some(channel) = channel_of(&mut self.channels, peer) {
            channel.condemn(&mut self.common, reason.into(), false);
        }
        self.pump(links);
    }

    /// Fails all that concerns a condemned channel, and drops it. Eager messages that came stay.
    pub(crate) fn end_channel(&mut self, links: &mut impl Transport, peer: Peer) {
        let slot = peer.slot(self.channels.len());
        let Some(mut channel) = self.channels[slot].take() else { return };
        let Some(mut doom) = channel.doom.take() else { return };
        let Some(record) = self.peers.get(peer) else { return };
        let common = &mut self.common;
        // A peer that vanishes once it has everything has cost nothing.
        doom.orderly |= channel.phase != Phase::Open && channel.is_settled() && channel.is_flushed();
        let retryable = !channel.greeted
            && channel.held_bytes == 0
            && channel.phase == Phase::Open
            && channel.received == 0;
        if channel.ack_due {
            channel.acknowledge(common, links);
        }
        let tried = links.forget(&record.address);
        if channel.pathless.is_some() && !tried.is_empty() && !doom.orderly {
            doom.reason = format!("{}; {tried}", doom.reason);
        }
        for rail in std::mem::take(&mut channel.rails) {
            common.close_path(links, rail.path);
            channel.forget_path(common, rail.path);
        }
        channel.fail_everything(common);
        channel.discard_log(common);
        channel.leave_regions(common);
        common.retractions.drain(..).for_each(|exposure| links.retract(exposure));

        if doom.orderly {
            tracing::debug!(?peer, "channel ended: {}", doom.reason);
        } else {
            tracing::warn!(?peer, address = ?record.address, "peer failed: {}", doom.reason);
        }
        let ending = Ending { reason: doom.reason.into(), orderly: doom.orderly, retryable };
        self.past_traffic =
            std::array::from_fn(|link| [self.past_traffic[link], channel.traffic[link]].into_iter().sum());
        let traffic = channel.traffic_by_link().collect();
        self.peers
            .end(peer, Past { ending, counters: channel.counters, traffic, received: channel.received });
        common.timed.retain(|&timed| timed != peer);
        common.announce(PeerEvent::Ended(peer));
        self.fail_posted(|pattern| pattern.source() == Some(peer), Fault::PeerFailed);
    }
}

impl Channel {
    pub fn traffic_by_link(&self) -> impl Iterator<Item = (LinkId, Traffic)> {
        let all = (0..LinkId::COUNT).filter_map(LinkId::from_index).zip(self.traffic);
        all.filter(|(_, traffic)| *traffic != Traffic::default())
    }

    fn begin_closing(&mut self, common: &mut Common) {
        if self.phase == Phase::Open {
            (self.phase, self.express) = (Phase::Closing, None);
            // Or two sides that close at once would each wait for the other's receives.
            self.turn_all_away(common, Fault::PeerClosing);
            self.mark(common);
        }
    }

    fn turn_all_away(&mut self, common: &mut Common, fault: Fault) {
        let mut ids: Vec<_> = self.waiting.keys().copied().collect();
        ids.sort_unstable();
        ids.into_iter().for_each(|id| _ = self.turn_away(common, id, fault));
    }

    /// Our operations whose reports `chosen` picks, newest first.
    fn pending_ids(&self, chosen: impl Fn(&Report) -> bool) -> Vec<u64> {
        let issued = self.ops.iter().filter(|(id, _)| *id & SERVED == 0).map(|(&id, op)| (id, op.report));
        let queued = self.sends.iter().map(|send| (send.id, send.options.report));
        let all = issued.chain(queued).chain(self.accesses.unfinished());
        let mut ids: Vec<_> = all.filter(|(_, report)| chosen(report)).map(|(id, _)| id).collect();
        ids.sort_unstable_by(|a, b| b.cmp(a));
        ids.dedup();
        ids
    }

    /// Fails an operation that the peer has not heard of. Returns whether `id` was one.
    fn dequeue(&mut self, common: &mut Common, id: u64, fault: Fault) -> bool {
        let send = self
            .sends
            .binary_search_by_key(&id, |send| send.id)
            .ok()
            .and_then(|index| self.sends.remove(index));
        let ended = send.map(|send| (Kind::Send, send.options.report, send.held, send.source.len()));
        let Some((kind, report, held, len)) = ended.or_else(|| self.accesses.dequeue(id)) else {
            return false;
        };
        self.unhold(held, len);
        self.trace_end(common, id, Err(fault));
        common.completions.end(report, kind, Some(self.peer), Err(fault));
        if !matches!(kind, Kind::Send | Kind::Flush) {
            // One that a device gave back is queued again, perhaps after a flush has counted it.
            self.accesses.tell_flushes(&mut common.completions, self.peer, id, Err(fault));
        }
        self.mark(common);
        true
    }

    fn withdraw(&mut self, common: &mut Common, id: u64) {
        if !self.dequeue(common, id, Fault::Cancelled) && self.ops.get(&id).is_some_and(|op| !op.abandoned) {
            self.queue(common, Frame::Withdraw { id, abandoned: false }, Span::EMPTY);
        }
    }

    pub fn abandon(&mut self, common: &mut Common, links: &mut impl Link, id: u64, fault: Fault) {
        self.ground(common, links, id, false);
        self.ground(common, links, id | SERVED, true);
        if self.dequeue(common, id, fault) {
            return;
        }
        let Some(mut op) = self.ops.remove(&id) else { return };
        if !std::mem::replace(&mut op.abandoned, true) {
            self.release_source(common, &mut op);
            self.trace_end(common, id, Err(fault));
            let report = std::mem::replace(&mut op.report, Report::NOBODY);
            common.completions.end(report, op.kind, Some(self.peer), Err(fault));
            self.queue(common, Frame::Withdraw { id, abandoned: true }, Span::EMPTY);
            if self.landings.remove(&(id | SERVED)).is_some() {
                // Only we would have ended a get that has all been sent.
                self.queue(common, Frame::Flush { id }, Span::EMPTY);
            }
        }
        self.ops.insert(id, op);
    }

    /// Cancels the receives that `chosen` picks among those taking this peer's messages.
    fn abandon_receives(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        chosen: impl Fn(&Receive) -> bool,
    ) {
        let cancel = |common: &mut Common, receive: &Receive| {
            common.inbox.fail(&mut common.completions, receive, None, Fault::Cancelled)
        };
        if let Some(arriving) = &mut self.arriving {
            match &mut arriving.into {
                Arrival::Posted(receive) if chosen(receive) => {
                    let mut bytes = common.inbox.buffer(arriving.incoming.len);
                    receive
                        .target
                        .range(0, arriving.filled)
                        .for_each(|part| part.span().append_to(&mut bytes));
                    cancel(common, receive);
                    arriving.into = Arrival::Staged(bytes, None);
                }
                Arrival::Staged(_, receive) => receive
                    .take_if(|receive| chosen(receive))
                    .iter()
                    .for_each(|receive| cancel(common, receive)),
                Arrival::Posted(_) => {}
            }
        }
        for id in
            self.landing_ids(|purpose| matches!(purpose, Purpose::Receive(receive, _) if chosen(receive)))
        {
            self.ground(common, links, id, true);
            if let Some(Purpose::Receive(receive, incoming)) =
                self.landings.remove(&id).map(|landing| landing.purpose)
            {
                cancel(common, &receive);
                self.place(common, Message { incoming, body: Body::Remote(Vec::new()) });
            }
        }
    }

    /// The paths are closed already.
    fn fail_everything(&mut self, common: &mut Common) {
        let fault = Fault::PeerFailed;
        if let Some(arriving) = self.arriving.take()
            && let Arrival::Posted(receive) | Arrival::Staged(_, Some(receive)) = arriving.into
        {
            common.inbox.finish(&mut common.completions, receive, &arriving.incoming, Err(fault));
        }
        self.landing_ids(|_| true).into_iter().for_each(|id| self.fail_landing(common, id, fault));
        self.turn_all_away(common, fault);
        for id in self.pending_ids(|_| true).into_iter().rev() {
            if !self.dequeue(common, id, fault) {
                self.end_op(common, id, Err(fault));
            }
        }
        common.retractions.extend(self.ops.drain().filter_map(|(_, served)| served.exposure));
    }
}
