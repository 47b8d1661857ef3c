//! Stopping things early: cancelling and abandoning operations, and ending channels.

use weftline_link::Transport;

use super::Engine;
use crate::common::Common;
use crate::completion::{Completion, Fault, Kind, Lane, OpId};
use crate::message::Receive;
use crate::peer::Peer;
use crate::peers::{Past, PeerEvent};
use crate::request::Stage;

impl Engine {
    /// Asks an operation to end early. It completes as cancelled, or as usual if it is too far along.
    pub fn cancel(&mut self, links: &mut impl Transport, op: OpId) {
        let Some(request) = self.common.requests.resolve(op) else { return };
        let Common { inbox, requests, .. } = &mut self.common;
        let Completion { kind, peer, .. } = requests[request].completion;
        match requests[request].stage {
            Stage::Posted | Stage::Indexed => inbox.fail_posted(requests, request, Fault::Cancelled),
            Stage::Active if kind != Kind::Receive => {
                if let Some(channel) = peer.and_then(|peer| self.channels.get_mut(peer)) {
                    channel.withdraw(&mut self.common, op.serial);
                }
            }
            _ => {}
        }
        self.pump(links);
    }

    /// Ends an operation now, whatever the peer does: on return it has completed, and nothing touches
    /// its memory. A message that a receive had begun to take waits for another. A send or an access
    /// may still have taken effect, and a put in part.
    pub fn abandon(&mut self, links: &mut impl Transport, op: OpId) {
        self.cancel(links, op);
        let Some(request) = self.common.requests.resolve(op) else { return };
        let record = &mut self.common.requests[request];
        if record.stage != Stage::Active {
            return;
        }
        let Completion { kind, peer, data, .. } = record.completion;
        if kind == Kind::Receive {
            let filling = record.many_room().map(|many| std::mem::take(&mut many.filling));
            self.abandon_parked(Some(op.serial));
            if let Some(filling) = filling {
                for (_, peer, id) in filling {
                    self.abandon_filling(links, op, peer, id);
                }
            } else if let Some(peer) = peer {
                self.abandon_filling(links, op, peer, data);
            }
        } else if let Some(channel) = peer.and_then(|peer| self.channels.get_mut(peer)) {
            channel.abandon(&mut self.common, links, op.serial, Fault::Cancelled);
        }
        self.pump(links);
    }

    /// Takes a receive away from the peer's eager message that is arriving, or from its transfer `id`.
    fn abandon_filling(&mut self, links: &mut impl Transport, op: OpId, peer: Peer, id: u64) {
        let Some(channel) = self.channels.get_mut(peer) else { return };
        let chosen = |receive: &Receive| receive.serial == op.serial;
        channel.abandon_arrival(&mut self.common, chosen);
        channel.abandon_rendezvous_receive(&mut self.common, links, id, chosen);
    }

    /// Closes the channel to a peer, for good, once what is pending has been delivered.
    pub fn disconnect(&mut self, links: &mut impl Transport, peer: Peer) {
        if let Some(channel) = self.channels.get_mut(peer) {
            channel.begin_closing(&mut self.common);
        } else if !self.peers.has_ended(peer) {
            self.peers.end(peer, Past::never("this endpoint closed the channel", true));
        }
        self.pump(links);
    }

    /// Begins to close every channel. Receives are abandoned, and so is all of the raw lane.
    pub fn begin_closing(&mut self, links: &mut impl Transport) {
        self.closing = true;
        let Common { inbox, requests, .. } = &mut self.common;
        let queues = self.channels.iter().map(|channel| channel.receives());
        for queue in queues.chain([inbox.posted.wildcards()]).chain(self.unanswerable) {
            inbox.fail_queue(requests, queue, Fault::Cancelled);
        }
        self.abandon_parked(None);
        for channel in self.channels.iter_mut() {
            channel.begin_closing(&mut self.common);
            channel.abandon_receives(&mut self.common, links);
            let requests = &self.common.requests;
            let is_raw = |request| matches!(requests[request].lane(), Lane::Raw | Lane::RawFailure);
            for id in channel.pending_ids(|request| request.is_some_and(is_raw)) {
                channel.abandon(&mut self.common, links, id, Fault::Cancelled);
            }
        }
        self.pump(links);
    }

    /// Whether everything that has completed would reach its peer even if this process ended now.
    pub fn is_flushed(&self) -> bool {
        self.channels.iter().all(|channel| !channel.holds_copies() && channel.is_flushed())
    }

    /// Ends a peer's channel now. Whatever is pending fails.
    pub fn give_up(&mut self, links: &mut impl Transport, peer: Peer, reason: &str) {
        if let Some(channel) = self.channels.get_mut(peer) {
            channel.close(&mut self.common, reason.into(), false);
        }
        self.pump(links);
    }

    /// Fails all that concerns a closed channel, and drops it. Eager messages that came stay.
    pub(super) fn end_channel(&mut self, links: &mut impl Transport, peer: Peer) {
        let Some(mut channel) = self.channels.slot(peer).take() else { return };
        let Some(record) = self.peers.get(peer) else { return };
        let Some(past) = channel.end(&mut self.common, links, &record.address) else { return };
        for (total, more) in self.past_traffic.iter_mut().zip(channel.traffic()) {
            *total = [*total, *more].into_iter().sum();
        }
        self.peers.end(peer, past);
        let (receives, silent) = (channel.receives(), self.queue_of_silent(peer));
        let Common { inbox, requests, .. } = &mut self.common;
        while let Some((queue, request)) = { silent.zip(receives.iter(requests).next()) } {
            inbox.posted.remove(requests, request);
            requests[request].stage = Stage::Posted;
            inbox.posted.push(requests, queue, request);
        }
        inbox.fail_queue(requests, receives, Fault::PeerFailed);
        receives.discard(requests);
        self.common.announce(PeerEvent::Ended(peer));
    }
}
