//! Giving up a channel's operations, and closing the channel.

use weftline_link::{Address, Link, Span, Transport};

use super::{Channel, CloseReason, Phase};
use crate::common::Common;
use crate::completion::Fault;
use crate::frame::{Frame, SERVED};
use crate::peers::{Ending, Past};
use crate::request::RequestId;

impl Channel {
    /// Whether new operations may be posted.
    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    /// Whether it ends at the next pump.
    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.close_reason.is_some()
    }

    /// Ends the channel at the next pump.
    pub fn close(&mut self, common: &mut Common, reason: String, orderly: bool) {
        self.close_reason.get_or_insert(CloseReason { text: reason, orderly });
        self.inline_limit = 0;
        self.mark(common);
    }

    pub fn begin_closing(&mut self, common: &mut Common) {
        if self.phase == Phase::Open {
            (self.phase, self.inline_limit) = (Phase::Closing, 0);
            // Or two sides that close at once would each wait for the other's receives.
            self.turn_all_away(common, Fault::PeerClosing);
            self.mark(common);
        }
    }

    /// Whether all that this side started has been done, or handed to the log.
    fn is_settled(&self) -> bool {
        !self.outbound.has_queued() && !self.accesses.has_queued() && !self.ops.any_awaited()
    }

    pub(super) fn go_on_closing(&mut self, common: &mut Common, links: &mut impl Link) -> bool {
        let before = self.phase;
        if self.phase == Phase::Closing && self.is_settled() {
            self.phase = Phase::SaidBye(self.replay.next_number());
            self.emit(common, links, Frame::Bye, Span::EMPTY, false);
        }
        // With no path, `Bye` is not worth waiting for.
        if self.phase != Phase::Closing
            && (!self.replay.keeps_frames() || (self.paths.active().is_none() && self.is_flushed()))
        {
            self.close(common, "this endpoint closed the channel".into(), true);
        }
        self.phase != before
    }

    /// Our operations whose requests `chosen` picks, newest first.
    pub fn pending_ids(&self, chosen: impl Fn(Option<RequestId>) -> bool) -> Vec<u64> {
        let issued = self.ops.ours().map(|(id, op)| (id, op.request));
        let queued = self.outbound.queued().map(|send| (send.id, send.request));
        let all = issued.chain(queued).chain(self.accesses.unfinished());
        let mut ids: Vec<_> = all.filter(|&(_, request)| chosen(request)).map(|(id, _)| id).collect();
        ids.sort_unstable_by(|a, b| b.cmp(a));
        ids.dedup();
        ids
    }

    /// Fails an operation that the peer has not heard of, or a flush. Returns whether `id` was one.
    fn dequeue(&mut self, common: &mut Common, id: u64, fault: Fault) -> bool {
        if let Some(send) = self.outbound.dequeue(id) {
            self.outbound.unhold(send.held, send.source.len());
            common.requests.end(send.request, Err(fault));
        } else if !self.dequeue_access(common, id, fault) {
            return false;
        }
        self.trace_end(common, id, Err(fault));
        self.mark(common);
        true
    }

    pub fn withdraw(&mut self, common: &mut Common, id: u64) {
        if !self.dequeue(common, id, Fault::Cancelled)
            && self.ops.get(id).is_some_and(|op| !op.is_abandoned())
        {
            self.queue(common, Frame::Withdraw { id, abandoned: false }, Span::EMPTY);
        }
    }

    pub fn abandon(&mut self, common: &mut Common, links: &mut impl Link, id: u64, fault: Fault) {
        self.stop_rdma(common, links, id, false);
        self.stop_rdma(common, links, id | SERVED, true);
        if self.dequeue(common, id, fault) {
            return;
        }
        let Some(mut op) = self.ops.remove(id) else { return };
        if !op.is_abandoned() {
            self.release_source(common, &mut op);
            self.trace_end(common, id, Err(fault));
            common.requests.end(op.request.take(), Err(fault));
            self.queue(common, Frame::Withdraw { id, abandoned: true }, Span::EMPTY);
            if self.rendezvous.drop_get(id) {
                // Only we would have ended a get that has all been sent.
                self.queue(common, Frame::Flush { id }, Span::EMPTY);
            }
        }
        self.ops.insert(id, op.into_abandoned());
    }

    /// Fails all that is pending on a closed channel but its posted receives, and returns what is to be kept of it.
    pub fn end(
        &mut self,
        common: &mut Common,
        links: &mut impl Transport,
        address: &Address,
    ) -> Option<Past> {
        let CloseReason { mut text, mut orderly } = self.close_reason.take()?;
        let (peer, received) = (self.peer, self.replay.received());
        // A peer that vanishes once it has everything has cost nothing.
        orderly |= !self.is_open() && self.is_settled() && self.is_flushed();
        let retryable = !self.credit.is_greeted() && !self.holds_copies() && self.is_open() && received == 0;
        if let Some(active) = self.paths.active().filter(|_| self.replay.is_ack_due()) {
            // The peer's close may wait for it.
            links
                .send_last(active, Frame::Ack { received, eager_limit: 0, notifications: 0 }.encode().head());
        }
        let tried = links.forget(address);
        if self.paths.is_timing_out() && !tried.is_empty() && !orderly {
            text = format!("{text}; {tried}");
        }
        self.close_paths(common, links);
        self.fail_everything(common);
        self.replay.discard(&mut common.logs);
        self.leave_regions(common);
        for exposure in common.retractions.drain(..) {
            links.retract(exposure);
        }
        self.set_deadline(common, None);

        if orderly {
            weftline_trace::log_later!(DEBUG, "{peer:?}: channel ended: {text}");
        } else {
            weftline_trace::log_later!(WARN, "peer failed: {text} ({peer:?}, {address:?})");
        }
        let ending = Ending { reason: text.into(), orderly, retryable };
        Some(Past {
            ending,
            counters: self.paths.counters(),
            traffic: self.traffic_by_link().collect(),
            received,
        })
    }

    /// The paths are closed already.
    fn fail_everything(&mut self, common: &mut Common) {
        let fault = Fault::PeerFailed;
        self.fail_arrival(common, fault);
        for id in self.rendezvous.receive_ids() {
            self.fail_rendezvous_receive(common, id, fault);
        }
        self.turn_all_away(common, fault);
        for id in self.pending_ids(|_| true).into_iter().rev() {
            if !self.dequeue(common, id, fault) {
                self.end_op(common, id, Err(fault));
            }
        }
        common.retractions.extend(std::mem::take(&mut self.ops).into_exposures());
    }
}
