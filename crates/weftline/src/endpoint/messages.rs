//! Tagged messages, by calls that block.

use std::io::{IoSlice, IoSliceMut};
use std::time::Duration;

use weftline_link::SpanMut;
use weftline_proto::{Completion, Engine, Envelope, Peer, Room, Source};
use weftline_trace::{Op, is_on};

use super::Endpoint;
use crate::buffer::aside;
use crate::error::{Error, Result};
use crate::header::{Claim, Filter, Header};
use crate::lend;
use crate::traced::{Outcome, end};
use crate::worker::{BLOCKING, Core, Finder};

#[inline(always)]
fn received(completion: Option<Completion>) -> (Envelope, Completion) {
    let both = completion.and_then(|completion| Some((Envelope::of(&completion)?, completion)));
    both.expect("a receive succeeds only with a message")
}

impl Endpoint {
    /// Sends a message, connecting first if need be. It returns once the buffer is free, which for
    /// a long message, or when the peer has too many waiting, is once it has been received.
    #[inline(always)]
    pub fn send(&mut self, to: Peer, header: impl Into<Header>, bytes: &[u8]) -> Result<()> {
        let header = header.into();
        if self.caller().send_line(to, header, bytes.into()) || self.send_soon(to, header, bytes) {
            return Ok(());
        }
        // SAFETY: `block` ends the loan before it returns.
        self.send_source(to, header, unsafe { lend::span(bytes) }.into())
    }

    #[inline(never)]
    fn send_soon(&mut self, to: Peer, header: Header, bytes: &[u8]) -> bool {
        self.caller().send_soon(Op::Send, to, header, bytes.into())
    }

    /// Sends the parts, end to end, as one message.
    pub fn send_vectored(
        &mut self,
        to: Peer,
        header: impl Into<Header>,
        parts: &[IoSlice<'_>],
    ) -> Result<()> {
        // SAFETY: `block` ends the loan before it returns.
        self.send_source(to, header.into(), unsafe { lend::gather(parts) })
    }

    #[inline(never)]
    pub(crate) fn send_source(&mut self, to: Peer, header: Header, source: Source) -> Result<()> {
        let call = self.worker().enter_call(Op::Send, header.values(to, source.len()));
        let sent = self.caller().block(Some(to), self.timeout, |core| {
            let posted = core.send(to, header, source, false, BLOCKING)?;
            Ok(core.request_of(posted))
        });
        end(call, sent.map(|_| ()))
    }

    /// Receives a message into the start of `buffer`.
    ///
    /// # Errors
    /// [`Error::Truncated`] tells the true length of a message that did not fit.
    #[inline(always)]
    pub fn recv(&mut self, filter: impl Into<Filter>, buffer: &mut [u8]) -> Result<Envelope> {
        let filter = filter.into();
        if let Some(envelope) = self.caller().receive_in_place(filter, buffer.into()) {
            return Ok(envelope);
        }
        let received =
            if is_on() { self.receive_traced(filter, buffer) } else { self.receive_now(filter, buffer) };
        if let Some(envelope) = received {
            return Ok(envelope);
        }
        // SAFETY: `block` ends the loan before it returns.
        aside(self.post_and_wait(filter, unsafe { lend::span_mut(buffer) }))
    }

    #[inline(never)]
    fn receive_now(&mut self, filter: Filter, room: &mut [u8]) -> Option<Envelope> {
        self.caller()
            .receive_packet(filter, room.into(), self.timeout)
            .or_else(|| self.receive_frame(filter, room))
    }

    #[inline(never)]
    fn receive_frame(&mut self, filter: Filter, room: &mut [u8]) -> Option<Envelope> {
        self.caller().receive_now(filter, room.into(), self.timeout)
    }

    #[inline(never)]
    fn receive_traced(&mut self, filter: Filter, room: &mut [u8]) -> Option<Envelope> {
        self.caller().receive_traced(filter, room.into(), self.timeout)
    }

    #[inline(never)]
    fn post_and_wait(&mut self, filter: Filter, room: SpanMut<'static>) -> Result<Envelope> {
        let call = self.worker().enter_call(Op::Recv, filter.values(room.len()));
        let post = |core: &mut Core| core.receive_into(filter, room, BLOCKING).map(Some);
        end(call, self.caller().block(filter.source, self.timeout, post).map(|done| received(done).0))
    }

    /// Receives a message into the parts, filling each before the next.
    pub fn recv_vectored(
        &mut self,
        filter: impl Into<Filter>,
        parts: &mut [IoSliceMut<'_>],
    ) -> Result<Envelope> {
        // SAFETY: `block` ends the loan before it returns.
        Ok(self.receive(filter.into(), Room::Given(unsafe { lend::scatter(parts) }))?.0)
    }

    /// Receives a message of up to `max_len` bytes into a new vector.
    ///
    /// # Errors
    /// After [`Error::TooLong`] the message still waits.
    pub fn recv_vec(&mut self, filter: impl Into<Filter>, max_len: usize) -> Result<(Envelope, Vec<u8>)> {
        let (envelope, completion) = self.receive(filter.into(), Room::Allocated(max_len))?;
        Ok((envelope, self.ask(|engine| engine.take_allocated(&completion))))
    }

    #[inline(never)]
    pub(crate) fn receive(&mut self, filter: Filter, room: Room) -> Result<(Envelope, Completion)> {
        let call = self.worker().enter_call(Op::Recv, filter.values(room.len()));
        let post = |core: &mut Core| core.receive(filter, room, BLOCKING).map(Some);
        end(call, self.caller().block(filter.source, self.timeout, post).map(received))
    }

    /// Waits for a message that `filter` accepts, and leaves it for a receive.
    pub fn probe(&mut self, filter: impl Into<Filter>) -> Result<Envelope> {
        self.await_message(filter.into(), Engine::probe)
    }

    /// As [`Endpoint::probe`], without waiting.
    pub fn try_probe(&mut self, filter: impl Into<Filter>) -> Result<Option<Envelope>> {
        self.find(filter.into(), Some(Duration::ZERO), Engine::probe)
    }

    /// Waits for a message that `filter` accepts, and sets it aside so that no other receive takes it.
    pub fn claim(&mut self, filter: impl Into<Filter>) -> Result<Claim> {
        let (id, envelope) = self.await_message(filter.into(), Engine::claim)?;
        Ok(Claim { id, envelope })
    }

    /// As [`Endpoint::claim`], without waiting.
    pub fn try_claim(&mut self, filter: impl Into<Filter>) -> Result<Option<Claim>> {
        Ok(self
            .find(filter.into(), Some(Duration::ZERO), Engine::claim)?
            .map(|(id, envelope)| Claim { id, envelope }))
    }

    fn await_message<T: Outcome>(&mut self, filter: Filter, find: Finder<T>) -> Result<T> {
        let call = self.worker().enter_call(Op::Probe, filter.values(0));
        end(call, self.find(filter, self.timeout, find).and_then(|found| found.ok_or_else(Error::timed_out)))
    }

    fn find<T: Outcome>(
        &mut self,
        filter: Filter,
        timeout: Option<Duration>,
        find: Finder<T>,
    ) -> Result<Option<T>> {
        let call = self.worker().enter_call(Op::Probe, filter.values(0));
        end(call, self.wait_for_news(timeout, |core| core.look_for_message(filter, find)))
    }

    /// Receives a claimed message. If that times out, the message waits for any receive again.
    pub fn recv_claimed(&mut self, claim: Claim, buffer: &mut [u8]) -> Result<Envelope> {
        // SAFETY: `block` ends the loan before it returns.
        self.take_claimed(claim, Some(Room::Given(unsafe { lend::span_mut(buffer) }.into())))
    }

    /// Drops a claimed message. Its send succeeds.
    pub fn discard(&mut self, claim: Claim) -> Result<()> {
        self.take_claimed(claim, None).map(|_| ())
    }

    pub(crate) fn take_claimed(&mut self, claim: Claim, room: Option<Room>) -> Result<Envelope> {
        let Envelope { peer, tag, len, .. } = claim.envelope;
        let call = self.worker().enter_call(Op::Recv, Filter::tag(tag).peer(peer).values(len));
        let done = self.caller().block(None, self.timeout, |core| {
            core.disturb();
            core.engine.receive_claimed(&mut core.links, claim.id, room, BLOCKING).map(Some)
        });
        end(call, done.map(|done| received(done).0))
    }
}
