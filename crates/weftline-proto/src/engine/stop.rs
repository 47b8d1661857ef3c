//! Stopping things early: cancelling and abandoning operations, and ending channels.

use weftline_link::Transport;

use super::Engine;
use crate::channel::{Channel, Scope};
use crate::common::Common;
use crate::completion::{Completion, Fault, Kind, Lane, OpId};
use crate::peer::Peer;
use crate::peers::{Past, PeerEvent};
use crate::request::{Record, Stage};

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
                    channel.owner_of(op.serial).withdraw(&mut self.common, op.serial);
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
            channel.owner_of(op.serial).abandon(&mut self.common, links, op.serial, Fault::Cancelled);
        }
        self.pump(links);
    }

    /// Takes a receive away from the peer's eager message that is arriving, or from its transfer `id`.
    fn abandon_filling(&mut self, links: &mut impl Transport, op: OpId, peer: Peer, id: u64) {
        let Some(channel) = self.channels.get_mut(peer) else { return };
        if let Some(receive) = channel.take_back(&mut self.common, links, id, op.serial) {
            self.common.inbox.fail(&mut self.common.requests, receive.request, Fault::Cancelled);
        }
    }

    /// Closes the channel to a peer once what is pending has been delivered.
    pub fn disconnect(&mut self, links: &mut impl Transport, peer: Peer) {
        if let Some(channel) = self.channels.get_mut(peer) {
            channel.newest().begin_closing(&mut self.common, Scope::Unmatched);
        } else if !self.peers.has_ended(peer) {
            self.peers.end(peer, Past::disconnected());
        }
        self.pump(links);
    }

    /// Begins to close every channel. Receives are abandoned, and so are the raw lane's accesses.
    pub fn begin_closing(&mut self, links: &mut impl Transport) {
        self.common.is_closing = true;
        let Common { inbox, requests, .. } = &mut self.common;
        let queues = self.channels.iter().map(|channel| channel.receives());
        for queue in queues.chain([inbox.posted.wildcards()]).chain(self.unanswerable) {
            inbox.fail_queue(requests, queue, Fault::Cancelled);
        }
        self.abandon_parked(None);
        self.channels.for_each(|channel| {
            channel.begin_closing(&mut self.common, Scope::Everything);
            channel.abandon_receives(&mut self.common, links);
            let requests = &self.common.requests;
            let is_raw_access = |request| {
                let record: &Record = &requests[request];
                matches!(record.lane(), Lane::Raw | Lane::RawFailure) && record.kind() != Kind::Send
            };
            for id in channel.pending_ids(|request| request.is_some_and(is_raw_access)) {
                channel.abandon(&mut self.common, links, id, Fault::Cancelled);
            }
        });
        self.pump(links);
    }

    /// For a process that ends without closing: has peers keep the injected sends that wait for their receives.
    pub fn hand_over_copies(&mut self, links: &mut impl Transport) {
        self.channels.for_each(|channel| channel.hand_over(&mut self.common, Scope::Copies));
        self.pump(links);
    }

    /// Whether the peers have confirmed all that was sent, or need not.
    pub fn is_flushed(&self) -> bool {
        let mut channels = self.channels.iter().flat_map(Channel::lineage);
        channels.all(|channel| !channel.holds_copies() && channel.is_flushed())
    }

    /// Whether everything that has completed would reach its peer even if this process ended now.
    pub fn owes_nothing(&self, links: &mut impl Transport) -> bool {
        self.channels.iter().flat_map(Channel::lineage).all(|channel| channel.owes_nothing(links))
    }

    /// Ends a peer's channel now. Whatever is pending fails.
    pub fn give_up(&mut self, links: &mut impl Transport, peer: Peer, reason: &str) {
        while let Some(channel) = self.channels.get_mut(peer) {
            channel.close(&mut self.common, reason.into(), false);
            self.pump(links);
        }
    }

    /// Fails all that concerns a closed channel, and drops it. The messages whose bytes have come stay.
    pub(super) fn end_channel(&mut self, links: &mut impl Transport, peer: Peer) {
        let Some(mut channel) = self.channels.slot(peer).take() else { return };
        let Some(address) = self.peers.get(peer).map(|record| record.address) else { return };
        let Some(past) = channel.end(&mut self.common, links, &address) else { return };
        for (total, more) in self.past.traffic.iter_mut().zip(channel.traffic()) {
            *total = [*total, *more].into_iter().sum();
        }
        self.past.failed += u64::from(!past.ending.orderly);
        self.past.failovers += past.counters.failovers;
        self.past.rejected = self.past.rejected.saturating_add(past.counters.rejected);
        let has_begun = !past.ending.retryable;
        self.peers.end(peer, past);
        self.common.announce(PeerEvent::Ended(peer));
        let receives = channel.receives();
        if let Some(successor) = channel.into_successor(&mut self.common) {
            *self.channels.slot(peer) = Some(successor);
            return links.reach(&address);
        }
        let silent = self.queue_of_silent(peer);
        let Common { inbox, requests, .. } = &mut self.common;
        match silent {
            Some(silent) => inbox.posted.move_from(requests, peer, receives, silent),
            None => inbox.fail_queue(requests, receives, Fault::PeerFailed),
        }
        receives.discard(requests);
        if has_begun {
            self.common.tell_layer_above(peer);
        }
    }
}
