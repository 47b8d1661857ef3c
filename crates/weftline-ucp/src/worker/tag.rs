//! Tagged messages. A receive names no peer: callers put the sender in the tag.

use std::mem::take;
use std::time::Duration;

use weftline::raw::{Bytes, ClaimId, OpId, Post, Raw, Reach, Waiting};
use weftline::status::Dialect;
use weftline::{Envelope, Fault, Filter, Header, Level, Peer};

use super::endpoint::{AtClose, Endpoint, send};
use super::request::{Ending, Kind, Request};
use super::{UNPACKS, Worker};
use crate::abi::*;
use crate::datatype::Buffer;
use crate::status::{Outcome, Result};

/// A longer message may wait at its sender for an answer, which the progress thread gives if the caller is away.
const MOST_UNAIDED: usize = 64 << 10;

/// `ucp_tag_message_h`, for a message that has been set aside.
pub struct Message(pub ClaimId);

impl Endpoint {
    /// Sends a short message with no call, if it can.
    #[inline(always)]
    pub fn send_in_place(&self, peer: Peer, tag: u64, bytes: Bytes) -> bool {
        let (worker, header) = (self.worker(), Header::tag(tag));
        // SAFETY: the caller vouches for the bytes, and every post has a request.
        unsafe {
            if peer != worker.own_peer {
                return worker.raw().send_now(Reach::Line, (peer, header), bytes, None);
            }
            let Some((context, _)) = worker.raw().send_to_own_receive(peer, header, bytes) else {
                return false;
            };
            worker.finish(Request::of_context(context), Ending::received(tag, bytes.len));
        }
        true
    }

    /// Sends a message of any kind.
    #[inline(always)]
    pub fn send(&self, header: Header, buffer: Buffer, param: Param<'_>) -> Result<Outcome> {
        match (self.open_peer(), buffer.on_host()) {
            // SAFETY: the caller vouches for the bytes.
            (Some(peer), Some(bytes)) if unsafe { self.worker().send_frame(peer, header, bytes) } => {
                Ok(self.worker().done(param))
            }
            _ => self.post_send(header, buffer, param),
        }
    }

    #[inline(never)]
    fn post_send(&self, header: Header, buffer: Buffer, param: Param<'_>) -> Result<Outcome> {
        let (worker, peer) = (self.worker(), self.open_peer());
        let send_packed = |len, pack: &mut dyn FnMut(Bytes) -> bool| {
            peer.is_some_and(|peer| {
                len > Reach::Line as usize && worker.raw().send_filled((peer, header), len, pack)
            })
        };
        let Some(parts) = buffer.source_unless(send_packed)? else { return Ok(worker.done(param)) };
        if let (None, Some(peer), Some(packed)) = (buffer.on_host(), peer, parts.on_host())
            // SAFETY: the parts keep the bytes.
            && unsafe { worker.send_frame(peer, header, packed) }
        {
            return Ok(worker.done(param));
        } else if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return Ok(self.call_at_once(parts.len(), send(header, parts)));
        }
        Ok(self.call(param, AtClose::Copy, send(header, parts)))
    }

    pub fn send_synchronously(&self, tag: u64, buffer: Buffer, param: Param<'_>) -> Result<Outcome> {
        if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return Err(UCS_ERR_NO_RESOURCE);
        }
        Ok(self.call(param, AtClose::Cancel, send(Header::tag(tag).level(Level::Matched), buffer.source()?)))
    }
}

impl Worker {
    /// Sends a message of one frame, if that can be done at once.
    ///
    /// # Safety
    /// The bytes are on the host, and can be read.
    #[inline(never)]
    pub(super) unsafe fn send_frame(&self, peer: Peer, header: Header, bytes: Bytes) -> bool {
        // SAFETY: as the caller says.
        unsafe { self.raw().send_soon(peer, header, bytes) }
    }

    /// Posts a receive with no call, if it can.
    #[inline(always)]
    pub fn post_in_place(&self, filter: Filter, room: Bytes, param: Param<'_>) -> Option<Outcome> {
        let request = (room.len <= MOST_UNAIDED).then(|| self.try_request(Kind::Tag, param))??;
        // SAFETY: the caller vouches for the room until the request has ended.
        let Some(op) = (unsafe { self.raw().post_in_place(room, || (filter, request.post())) }) else {
            self.drop_request(request, param);
            return None;
        };
        request.set_op(op);
        self.expects_reply.set(self.is_under_mpich);
        Some(request.outcome())
    }

    /// Takes a message of one frame that is here. It may also come within a moment, if it `is_reply`, or if the caller
    /// brings its own request and so is about to wait for it. Only a reply ends here if it is to end in a callback.
    #[inline(always)]
    pub fn receive_now(
        &self,
        filter: Filter,
        room: Bytes,
        param: Param<'_>,
        is_reply: bool,
    ) -> Option<Outcome> {
        if !is_reply && param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) && param.has(UCP_OP_ATTR_FIELD_CALLBACK) {
            return None;
        }
        let has_request = param.has(UCP_OP_ATTR_FIELD_REQUEST);
        let timeout = (self.has_probed.take() || !has_request).then_some(Duration::ZERO);
        let mut may_glance = is_reply;
        let received = loop {
            // SAFETY: the caller vouches for the room.
            let received = unsafe { self.raw().recv_now(filter, room, timeout) };
            if received.is_some() || !take(&mut may_glance) || self.glance_soon(&self.receive_wait).is_none()
            {
                break received;
            }
        };
        self.blocked.set((received.is_none() && has_request).then_some(Waiting::Blocked));
        let Envelope { tag, len, .. } = received?;
        Some(self.finish_now(self.request(Kind::Tag, param), param, Ending::received(tag, len)))
    }

    /// Whether a receive is MPICH's only one, and names its sender. MPICH may yield its core after every progress, even
    /// one that ends its wait. But it hangs if the callback of a receive from anyone runs before that call returns.
    #[inline(always)]
    pub fn is_for_reply(&self, mask: u64) -> bool {
        const SENDER: u64 = Dialect::MpichUcx.sender_bits();
        self.open_requests.get() == 0 && self.is_under_mpich && mask & SENDER == SENDER
    }

    pub fn receive(&self, filter: Filter, buffer: Buffer, param: Param<'_>) -> Result<Outcome> {
        if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return Err(UCS_ERR_NO_RESOURCE);
        }
        // SAFETY: the parts are kept until the request has ended.
        self.post_receive(Kind::Tag, buffer, param, |raw, parts, post| unsafe {
            raw.recv(filter, parts, post)
        })
    }

    /// Receives a message that has been set aside. If that cannot start, the message is dropped.
    pub fn receive_claimed(
        &self,
        kind: Kind,
        claim: ClaimId,
        buffer: Buffer,
        param: Param<'_>,
    ) -> Result<Outcome> {
        // SAFETY: as in `receive`.
        self.post_receive(kind, buffer, param, |raw, parts, post| unsafe {
            raw.recv_claimed(claim, Some(parts), post)
        })
        .inspect_err(|_| self.discard(claim))
    }

    pub fn discard(&self, claim: ClaimId) {
        let request = self.own_request();
        // SAFETY: it names no memory.
        if unsafe { self.raw().recv_claimed(claim, None, request.post()) }.is_err() {
            self.finish(request, Ending::of(UCS_OK));
        }
    }

    fn post_receive(
        &self,
        kind: Kind,
        buffer: Buffer,
        param: Param<'_>,
        post: impl FnOnce(&mut Raw<'_>, &[Bytes], Post) -> Result<OpId, Fault>,
    ) -> Result<Outcome> {
        let (sink, request) = (buffer.sink()?, self.request(kind, param));
        let mut how = sink.parts.post(request.post());
        how.label = if sink.is_plain() { 0 } else { UNPACKS };
        match post(&mut self.raw(), &sink.parts.list, how) {
            Ok(op) => request.set_op(op),
            Err(fault) => {
                self.drop_request(request, param);
                return sink.finish(0).and(Err(self.explain(None, fault)));
            }
        }
        if sink.parts.len() > MOST_UNAIDED {
            self.raw().expect_long();
        }
        if !sink.is_plain() {
            self.unpacking.set(self.unpacking.get() + 1);
            request.add_epilogue(|worker, ending| {
                worker.unpacking.set(worker.unpacking.get() - 1);
                let unpacked = match ending.lent {
                    Some(bytes) => (sink.finish_from(bytes), worker.raw().end_loan()).0,
                    None => sink.finish(ending.stored),
                };
                if let (Err(status), UCS_OK) = (unpacked, ending.status) {
                    ending.status = status;
                }
            });
        }
        Ok(request.outcome())
    }

    /// The oldest message with this tag under this mask, and its claim if it is to be `set_aside`.
    #[inline(always)]
    pub fn probe(&self, tag: u64, mask: u64, set_aside: bool) -> Option<(Option<ClaimId>, Envelope)> {
        let filter = Filter::tag(tag).mask(mask);
        // One sender's message can stay in its link, from where its receive then copies it once.
        let peeks = !set_aside && self.context.sender_mask.is_some_and(|sender| sender & !mask == 0);
        let found = if !self.raw().has_waiting(0) {
            peeks.then(|| self.raw().peek(filter)).flatten().map(|envelope| (None, envelope))
        } else if set_aside {
            self.raw().claim(filter).ok()?.map(|(claim, envelope)| (Some(claim), envelope))
        } else {
            self.raw().probe(filter).ok()?.map(|envelope| (None, envelope))
        };
        self.blocked.set(found.is_none().then_some(Waiting::Blocked));
        self.probing.set((peeks && found.is_none()).then_some(filter));
        self.has_probed.set(found.is_some());
        found
    }

    /// MPICH counts on the callback having run when this returns.
    pub fn cancel(&self, request: Request) {
        if request.pending_receive().is_some_and(|op| self.raw().withdraw_receive(op)) {
            self.finish(request, Ending::of(UCS_ERR_CANCELED));
        }
    }
}
