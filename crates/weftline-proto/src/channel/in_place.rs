//! Taking whole messages where a link has them in place, with no call.

use weftline_link::{Flow, Head, InPlace, InPlaceLink, Link, LinkId, Span, SpanMut};

use super::Channel;
use crate::common::Common;
use crate::frame::Label;
use crate::limits::eager_cost;
use crate::matching::Pattern;
use crate::message::{Envelope, describe};
use crate::request::{List, RequestId};

impl Channel {
    /// The receive at which the peer's next message would look first, and its queue, unless that has others.
    #[inline(always)]
    pub fn only_receive(&self, common: &Common) -> Option<(RequestId, List)> {
        let queue = common.inbox.posted.front_queue(&common.requests, self.receives)?;
        Some((common.requests.only(queue)?, queue))
    }

    /// Gives that one a whole message, which is in place, if it has plain room for it. The receive is then on no
    /// list, and has yet to be described. It declines when credit is due, which [`Self::on_short`] sends.
    #[inline(always)]
    pub fn match_only(
        &mut self,
        common: &mut Common,
        (request, queue): (RequestId, List),
        (link, label): (LinkId, Label),
        payload: Span<'_>,
    ) -> Option<()> {
        let Common { inbox, requests, .. } = common;
        let record = Some(&requests[request]).filter(|record| record.context_id == label.context)?;
        let room = inbox.posted.room_for(record, label.tag, payload.len())?;
        if self.is_mid_message() || self.credit.is_due_after(eager_cost(payload.len())) {
            return None;
        }
        self.count_whole(link, payload.len());
        inbox.posted.remove_only(requests, queue);
        room.copy_from(payload);
        Some(())
    }

    /// The same for a message that this endpoint sends to itself, and that no link has carried.
    #[inline(always)]
    pub fn match_own(
        &mut self,
        common: &mut Common,
        (request, queue): (RequestId, List),
        label: Label,
        bytes: Span<'_>,
    ) -> Option<()> {
        let Common { inbox, requests, .. } = common;
        let record = Some(&requests[request]).filter(|record| record.context_id == label.context)?;
        let room = inbox.posted.room_for(record, label.tag, bytes.len())?;
        self.count_sent(LinkId::SELF, bytes.len());
        self.count_received(LinkId::SELF, bytes.len());
        inbox.posted.remove_only(requests, queue);
        room.copy_from(bytes);
        Some(())
    }

    /// The same for a run of messages, and of receives from the front of the queue, which complete. Returns
    /// whether there were any. Follow it with [`Self::grant_if_due`].
    #[inline(always)]
    pub fn match_run(&mut self, common: &mut Common, frames: &mut InPlace<'_>) -> bool {
        let (Common { inbox, requests, .. }, peer) = (common, self.peer);
        let queue = inbox.posted.front_queue(requests, self.receives).filter(|_| !self.is_mid_message());
        let Some(mut run) = queue.and_then(|queue| requests.start_run(queue)) else { return false };
        let (context, mut count, mut bytes) = (run.context(), 0, 0);
        frames.take_all(
            Label::short_code(context),
            #[inline(always)]
            |head, payload| {
                let label = Label::of_short(head).filter(|label| label.context == context)?;
                let record = run.next(requests)?;
                let room = inbox.posted.room_for(record, label.tag, payload.len())?;
                (count, bytes) = (count + 1, bytes + payload.len() as u64);
                describe(&mut record.completion, peer, label, payload.len());
                let goes_on = run.advance(requests);
                room.copy_from(payload);
                Some(if goes_on { Flow::Continue } else { Flow::Pause })
            },
        );
        let traffic = &mut self.traffic[LinkId::IN_PLACE.index()];
        traffic.messages_received += count;
        traffic.bytes_received += bytes;
        self.credit.count_arrived(bytes + count * eager_cost(0));
        inbox.posted.complete_run(requests, run, count as usize);
        count > 0
    }

    /// If the link has no room for it, the next message brings the grant, or else the peer asks for it.
    #[inline(always)]
    pub fn grant_if_due(&mut self, common: &Common, links: &mut impl Link) {
        if self.credit.is_due_after(0) {
            std::hint::cold_path();
            self.acknowledge(common, links);
        }
    }

    /// Copies a whole message, which is in place, to a receive that has not been posted, if it fits that one
    /// and no posted receive wants it. The pattern must accept this peer. It too declines when credit is due.
    #[inline(always)]
    pub fn take_unwanted(
        &mut self,
        common: &mut Common,
        (context, pattern, room): (u16, Pattern, SpanMut<'_>),
        frame: (LinkId, Head<'_>),
        payload: Span<'_>,
    ) -> Option<Envelope> {
        let receives = self.receives;
        let envelope = self.offer(
            context,
            frame,
            payload,
            #[inline(always)]
            |envelope @ Envelope { tag, len, .. }, _| {
                let is_ours = pattern.accepts_tag(tag)
                    && len <= room.len()
                    && common.inbox.posted.has_none_for(&common.requests, receives, tag);
                is_ours.then_some(envelope)
            },
        )?;
        common.inbox.newest_receive = 0;
        room.copy_from(payload);
        Some(envelope)
    }

    /// The same for the next frame of an adapter's, if it is this peer's and [alone in a packet](InPlaceLink::take_packet).
    #[inline(always)]
    pub fn take_unwanted_packet(
        &mut self,
        common: &mut Common,
        links: &mut impl InPlaceLink,
        wanted: (u16, Pattern, SpanMut<'_>),
    ) -> Option<Envelope> {
        links.take_packet(
            #[inline(always)]
            |path, head, payload| {
                self.take_packet(
                    common,
                    (path, payload.len()),
                    #[inline(always)]
                    |channel, common| channel.take_unwanted(common, wanted, (LinkId::RDMA, head), payload),
                )
            },
        )
    }

    /// The whole message that a frame holds, if it fits the pattern and no posted receive wants it.
    #[inline(always)]
    pub fn unwanted(
        &self,
        common: &Common,
        (context, pattern): (u16, Pattern),
        head: Head<'_>,
        len: usize,
    ) -> Option<Envelope> {
        self.whole(context, head, len).filter(|&Envelope { tag, .. }| {
            pattern.accepts(self.peer, tag)
                && common.inbox.posted.has_none_for(&common.requests, self.receives, tag)
        })
    }

    /// Offers `take` a whole message of `context`, which is in place. It too declines when credit is due.
    #[inline(always)]
    pub fn offer<T>(
        &mut self,
        context: u16,
        (link, head): (LinkId, Head<'_>),
        payload: Span<'_>,
        take: impl FnOnce(Envelope, Span<'_>) -> Option<T>,
    ) -> Option<T> {
        let envelope = self.whole(context, head, payload.len())?;
        if self.credit.is_due_after(eager_cost(envelope.len)) {
            return None;
        }
        let taken = take(envelope, payload)?;
        self.count_whole(link, envelope.len);
        Some(taken)
    }

    /// The whole message of `context` that a frame holds, if it is that one's turn.
    #[inline(always)]
    pub fn whole(&self, context: u16, head: Head<'_>, len: usize) -> Option<Envelope> {
        let Label { tag, data, .. } = Label::of_short(head).filter(|label| label.context == context)?;
        (!self.is_mid_message()).then_some(Envelope { peer: self.peer, tag, data, len })
    }

    /// Counts one that has been taken in place. Credit may then be [due](Self::grant_if_due).
    #[inline(always)]
    pub fn count_whole(&mut self, link: LinkId, len: usize) {
        self.credit.count_arrived(eager_cost(len));
        self.count_received(link, len);
    }
}
