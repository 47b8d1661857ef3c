//! Posting sends and receives.

use weftline_link::Link;
use weftline_proto::Room;
use weftline_trace::{Op, is_on};

use super::parts::{source, target, total_len};
use super::{Bytes, ClaimId, Location, OpId, Post, Posted, Raw};
use crate::runtime::Core;
use crate::traced::end;
use crate::{Envelope, Fault, Filter, Header, Peer};

impl Raw<'_> {
    /// Posts a send of the parts, end to end.
    ///
    /// # Safety
    /// See the [module](super).
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        to: Peer,
        header: Header,
        parts: &[Bytes],
        post: Post,
    ) -> Result<Posted, Fault> {
        // SAFETY: as the caller says.
        unsafe {
            if self.send_short(false, to, header, parts, post) {
                Ok(Posted::Done)
            } else {
                self.send_otherwise(to, header, parts, post)
            }
        }
    }

    #[inline(always)]
    unsafe fn send_short(
        &mut self,
        traced: bool,
        to: Peer,
        header: Header,
        parts: &[Bytes],
        post: Post,
    ) -> bool {
        let ([only], Location::Host) = (parts, post.location) else { return false };
        // SAFETY: as the caller says.
        self.0.send_short_if(traced, to, header, unsafe { only.span() })
    }

    #[inline(never)]
    unsafe fn send_otherwise(
        &mut self,
        to: Peer,
        header: Header,
        parts: &[Bytes],
        post: Post,
    ) -> Result<Posted, Fault> {
        let call = is_on().then(|| self.0.enter(Op::StartSend, header.values(to, total_len(parts))));
        // SAFETY: as the caller says.
        unsafe {
            let is_done = call.is_some() && self.send_short(true, to, header, parts, post);
            end(call, if is_done { Ok(Posted::Done) } else { self.send_in_general(to, header, parts, post) })
        }
    }

    #[inline(always)]
    unsafe fn send_in_general(
        &mut self,
        to: Peer,
        header: Header,
        parts: &[Bytes],
        post: Post,
    ) -> Result<Posted, Fault> {
        // With no helper, what is kept here for later might never leave.
        let is_alone = !self.0.runtime.has_helper();
        let Core { engine, links, .. } = &mut *self.0.runtime.enter();
        // SAFETY: as the caller says.
        let source = unsafe { source(self.0.drivers, parts, post) }?;
        let posted = engine.send(links, to, source, header.options(post.inject, post.report()))?;
        if is_alone && posted == Posted::Done {
            links.flush();
        }
        Ok(posted)
    }

    /// Posts a receive. It always has a completion, even if the message was waiting.
    ///
    /// # Safety
    /// See the [module](super).
    #[inline(always)]
    pub unsafe fn recv(&mut self, filter: Filter, parts: &[Bytes], post: Post) -> Result<OpId, Fault> {
        // SAFETY: as the caller says.
        unsafe {
            match self.recv_plain(false, filter, parts, post) {
                Some(op) => Ok(op),
                None => self.recv_otherwise(filter, parts, post),
            }
        }
    }

    #[inline(always)]
    unsafe fn recv_plain(
        &mut self,
        traced: bool,
        filter: Filter,
        parts: &[Bytes],
        post: Post,
    ) -> Option<OpId> {
        let ([only], Location::Host) = (parts, post.location) else { return None };
        // SAFETY: as the caller says.
        let (room, engine) = (unsafe { only.span_mut() }, &mut self.0.runtime.enter_if(traced)?.engine);
        engine.receive_plain(filter.space, filter.pattern(), room, post.report(), traced)
    }

    #[inline(never)]
    unsafe fn recv_otherwise(&mut self, filter: Filter, parts: &[Bytes], post: Post) -> Result<OpId, Fault> {
        let call = is_on().then(|| self.0.enter(Op::StartRecv, filter.values(total_len(parts))));
        // SAFETY: as the caller says.
        unsafe {
            let posted = call.as_ref().and_then(|_| self.recv_plain(true, filter, parts, post));
            end(call, posted.map_or_else(|| self.recv_in_general(filter, parts, post), Ok))
        }
    }

    #[inline(always)]
    unsafe fn recv_in_general(&mut self, filter: Filter, parts: &[Bytes], post: Post) -> Result<OpId, Fault> {
        let Core { engine, links, .. } = &mut *self.0.runtime.enter();
        // SAFETY: as the caller says.
        engine.receive(
            links,
            filter.space,
            filter.pattern(),
            Room::Given(unsafe { target(self.0.drivers, parts, post) }?),
            post.report(),
        )
    }

    /// Posts a buffer that takes messages one after another, until fewer than `least` bytes remain or
    /// one does not fit. Each has a completion. A [`Kind::Release`](super::Kind::Release) follows them all, and frees it.
    ///
    /// # Safety
    /// See the [module](super).
    pub unsafe fn recv_many(
        &mut self,
        filter: Filter,
        buffer: Bytes,
        least: usize,
        post: Post,
    ) -> Result<OpId, Fault> {
        let _call = is_on().then(|| self.0.enter(Op::StartRecv, filter.values(buffer.len)));
        let Core { engine, links, .. } = &mut *self.0.runtime.enter();
        // SAFETY: as the caller says.
        engine.receive(
            links,
            filter.space,
            filter.pattern(),
            Room::Many(unsafe { target(self.0.drivers, &[buffer], post) }?, least),
            post.report(),
        )
    }

    /// The oldest waiting message that `filter` accepts. It makes no progress itself.
    pub fn probe(&mut self, filter: Filter) -> Result<Option<Envelope>, Fault> {
        self.0.traced(
            || (Op::Probe, filter.values(0)),
            |this, _| {
                let Core { engine, links, .. } = &mut *this.runtime.enter();
                engine.probe(links, filter.space, filter.pattern())
            },
        )
    }

    /// As [`Raw::probe`], and sets the message aside.
    pub fn claim(&mut self, filter: Filter) -> Result<Option<(ClaimId, Envelope)>, Fault> {
        self.0.traced(
            || (Op::Probe, filter.values(0)),
            |this, _| {
                let Core { engine, links, .. } = &mut *this.runtime.enter();
                engine.claim(links, filter.space, filter.pattern())
            },
        )
    }

    /// Posts the receive of a claimed message, or with `None` discards it.
    ///
    /// # Safety
    /// See the [module](super).
    pub unsafe fn recv_claimed(
        &mut self,
        claim: ClaimId,
        parts: Option<&[Bytes]>,
        post: Post,
    ) -> Result<OpId, Fault> {
        let _call =
            is_on().then(|| self.0.enter(Op::StartRecv, Filter::ANY.values(parts.map_or(0, total_len))));
        let Core { engine, links, .. } = &mut *self.0.runtime.enter();
        // SAFETY: as the caller says.
        let target = parts.map(|parts| unsafe { target(self.0.drivers, parts, post) }).transpose()?;
        engine.receive_claimed(links, claim, target.map(Room::Given), post.report())
    }
}
