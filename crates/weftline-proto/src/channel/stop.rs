//! Giving up a channel's operations.

use weftline_link::{Link, Span};

use super::Channel;
use crate::common::Common;
use crate::completion::Fault;
use crate::frame::{Frame, SERVED};
use crate::request::RequestId;

impl Channel {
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
            && !self.withdraw_series(common, id)
            && self.ops.get(id).is_some_and(|op| !op.is_abandoned())
        {
            self.queue(common, Frame::Withdraw { id, abandoned: false }, Span::EMPTY);
        }
    }

    pub fn abandon(&mut self, common: &mut Common, links: &mut impl Link, id: u64, fault: Fault) {
        self.stop_rdma(common, links, id, false);
        self.stop_rdma(common, links, id | SERVED, true);
        if self.dequeue(common, id, fault) || self.abandon_series(common, links, id, fault) {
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

    /// The paths are closed already.
    pub(super) fn fail_everything(&mut self, common: &mut Common) {
        let fault = Fault::PeerFailed;
        self.fail_arrival(common, fault);
        for id in self.rendezvous.receive_ids() {
            self.fail_rendezvous_receive(common, id, fault);
        }
        for id in self.unreceived_ids() {
            self.lose_message(common, id, fault);
        }
        for id in self.pending_ids(|_| true).into_iter().rev() {
            if !self.dequeue(common, id, fault) {
                self.end_op(common, id, Err(fault));
            }
        }
        common.retractions.extend(std::mem::take(&mut self.ops).into_exposures());
    }
}
