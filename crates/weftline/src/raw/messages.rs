//! Posting sends and receives.

use weftline_link::Span;
use weftline_proto::{Engine, Envelope, Fault, Kind, Peer, Report, Room};
use weftline_trace::Op;

use super::{Bytes, ClaimId, Ending, Location, OpId, Post, Posted, Raw, named, posted};
use crate::header::{Filter, Header};
use crate::parts::{source, target, total_len};
use crate::traced::end;
use crate::worker::Core;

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
        if let ([only], Location::Host) = (parts, post.location) {
            let report = (post.ending == Ending::AlwaysPolled).then(|| post.report());
            // SAFETY: as the caller says.
            let bytes = unsafe { only.span() };
            if self.0.send_in_place(to, header, bytes, report) || self.send_span(to, header, bytes, report) {
                return Ok(Posted::Done);
            }
        }
        // SAFETY: as the caller says.
        unsafe { self.send_any(to, header, parts, post) }
    }

    #[inline(never)]
    fn send_span(&mut self, to: Peer, header: Header, bytes: Span<'_>, report: Option<Report>) -> bool {
        self.0.send_now(Op::StartSend, to, header, bytes, report)
    }

    #[inline(never)]
    unsafe fn send_any(
        &mut self,
        to: Peer,
        header: Header,
        parts: &[Bytes],
        post: Post,
    ) -> Result<Posted, Fault> {
        let len = total_len(parts);
        let call = self.0.worker.enter_call(Op::StartSend, header.values(to, len));
        // SAFETY: as the caller says.
        let outcome = unsafe { source(self.0.worker.drivers, parts, post.memory()) }.and_then(|source| {
            let mut guard = self.lock()?;
            let core = &mut guard.state().core;
            let outcome = core.send(to, header, source, post.inject, post.report())?;
            Ok(posted(core, outcome, (Kind::Send, to, len), post))
        });
        end(call, outcome)
    }

    /// Posts a receive. It always has a completion, even if the message was waiting.
    ///
    /// # Safety
    /// See the [module](super).
    #[inline(always)]
    pub unsafe fn recv(&mut self, filter: Filter, parts: &[Bytes], post: Post) -> Result<OpId, Fault> {
        if let ([only], Location::Host) = (parts, post.location)
            // SAFETY: as the caller says.
            && let Some(op) = self.0.post_in_place(unsafe { only.span_mut() }, || (filter, post.report()))
        {
            return Ok(op);
        }
        // SAFETY: as the caller says.
        unsafe { self.recv_any(filter, parts, None, post) }
    }

    /// With `least`, the one part is a buffer for many messages.
    #[inline(never)]
    unsafe fn recv_any(
        &mut self,
        filter: Filter,
        parts: &[Bytes],
        least: Option<usize>,
        post: Post,
    ) -> Result<OpId, Fault> {
        let call = self.0.worker.enter_call(Op::StartRecv, filter.values(total_len(parts)));
        // SAFETY: as the caller says.
        let outcome = unsafe { target(self.0.worker.drivers, parts, post.memory()) }.and_then(|target| {
            let room = match least {
                Some(least) => Room::Many(target, least),
                None => Room::Given(target),
            };
            let mut guard = self.lock()?;
            let core = &mut guard.state().core;
            let request = core.receive(filter, room, post.report())?;
            Ok(named(core, request, post))
        });
        end(call, outcome)
    }

    /// Posts a buffer that takes messages one after another, until fewer than `least` bytes remain or
    /// one does not fit. Each has a completion. A [`Kind::Release`]
    /// follows them all, and frees it.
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
        // SAFETY: as the caller says.
        unsafe { self.recv_any(filter, &[buffer], Some(least), post) }
    }

    /// The oldest waiting message that `filter` accepts. It makes no progress itself.
    pub fn probe(&mut self, filter: Filter) -> Result<Option<Envelope>, Fault> {
        let call = self.0.worker.enter_call(Op::Probe, filter.values(0));
        end(call, self.lock().and_then(|mut guard| guard.state().core.find_message(filter, Engine::probe)))
    }

    /// As [`Raw::probe`], and sets the message aside.
    pub fn claim(&mut self, filter: Filter) -> Result<Option<(ClaimId, Envelope)>, Fault> {
        let call = self.0.worker.enter_call(Op::Probe, filter.values(0));
        end(call, self.lock().and_then(|mut guard| guard.state().core.find_message(filter, Engine::claim)))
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
        let _call = self.0.worker.enter_call(Op::StartRecv, Filter::ANY.values(parts.map_or(0, total_len)));
        // SAFETY: as the caller says.
        let target =
            parts.map(|parts| unsafe { target(self.0.worker.drivers, parts, post.memory()) }).transpose()?;
        let core: &mut Core = &mut *self.lock()?;
        let request =
            core.engine.receive_claimed(&mut core.links, claim, target.map(Room::Given), post.report())?;
        Ok(named(core, request, post))
    }
}
