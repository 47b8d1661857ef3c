//! Tagged messages: what describes them, and the calls that block.

use std::io::{IoSlice, IoSliceMut};
use std::time::Duration;

use weftline_link::Span;
use weftline_proto::{ClaimId, Completion, Engine, Pattern, Posted, Report, Room, SendOptions, Source};
use weftline_trace::{Arg, Op, is_on};

use crate::endpoint::BLOCKING;
use crate::runtime::Core;
use crate::traced::{Outcome, end};
use crate::{Endpoint, Envelope, Error, Fault, Level, Peer, Result, lend};

/// All of a message but its bytes. A bare `u64` converts to one with that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Header {
    tag: u64,
    data: Option<u64>,
    level: Level,
    pub(crate) space: u8,
}

impl Header {
    /// A message with this tag.
    #[inline]
    pub const fn tag(tag: u64) -> Self {
        Self { tag, data: None, level: Level::Buffered, space: 0 }
    }

    /// With 64 bits of immediate data, which its receiver finds in the [`Envelope`].
    #[inline]
    pub const fn data(self, data: u64) -> Self {
        Self { data: Some(data), ..self }
    }

    /// Whose send completes at this level, rather than once its buffer is free.
    #[inline]
    pub const fn level(self, level: Level) -> Self {
        Self { level, ..self }
    }

    /// In another of the [`SPACES`](crate::limits::SPACES) sets of tags than the first. Only receives
    /// in the same space match it.
    #[inline]
    pub const fn space(self, space: u8) -> Self {
        Self { space, ..self }
    }

    #[inline(always)]
    pub(crate) fn options(self, inject: bool, report: Report) -> SendOptions {
        SendOptions { space: self.space, tag: self.tag, data: self.data, level: self.level, inject, report }
    }

    /// Those of a traced send.
    #[inline(always)]
    pub(crate) fn values(self, to: Peer, len: usize) -> [u64; 5] {
        [0, to.index().into(), self.tag, len as u64, 0]
    }
}

impl From<u64> for Header {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

/// Which messages a receive takes. A bare `u64` converts to one for that tag, from anyone.
///
/// A receive takes the oldest message that it accepts, and a message the oldest receive that accepts
/// it. One peer's messages arrive in the order sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Filter {
    pub(crate) source: Option<Peer>,
    tag: u64,
    mask: u64,
    pub(crate) space: u8,
}

impl Filter {
    /// Any tag, from anyone.
    pub const ANY: Self = Self::tag(0).mask(0);

    /// This tag, from anyone.
    #[inline]
    pub const fn tag(tag: u64) -> Self {
        Self { source: None, tag, mask: u64::MAX, space: 0 }
    }

    /// Comparing only the bits of the tag that are set in `mask`.
    #[inline]
    pub const fn mask(self, mask: u64) -> Self {
        Self { mask, ..self }
    }

    /// From this peer alone. The receive fails if the peer does.
    #[inline]
    pub const fn peer(self, peer: Peer) -> Self {
        Self { source: Some(peer), ..self }
    }

    /// See [`Header::space`].
    #[inline]
    pub const fn space(self, space: u8) -> Self {
        Self { space, ..self }
    }

    #[inline(always)]
    pub(crate) fn pattern(self) -> Pattern {
        Pattern::new(self.source, self.tag, !self.mask)
    }

    /// Those of a traced receive or probe.
    #[inline(always)]
    pub(crate) fn values(self, len: usize) -> [u64; 6] {
        [0, self.source.map_or(Arg::ANY, |peer| peer.index().into()), self.tag, self.mask, len as u64, 0]
    }
}

impl From<u64> for Filter {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

/// A message that has been set aside for [`Endpoint::recv_claimed`] or [`Endpoint::discard`].
#[derive(Debug)]
#[must_use = "the message, and its sender, wait until it is received or discarded"]
pub struct Claim {
    pub(crate) id: ClaimId,
    pub(crate) envelope: Envelope,
}

impl Claim {
    /// What is known of the message.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }
}

#[inline(always)]
fn received(completion: Option<Completion>) -> (Envelope, Completion) {
    let both = completion.and_then(|completion| Some((Envelope::of(&completion)?, completion)));
    both.expect("a receive succeeds only with a message")
}

impl Endpoint {
    /// Sends a message, connecting first if need be. It returns once the buffer is free, which for
    /// a long message, or when the peer has too many waiting, is once it has been received.
    #[inline]
    pub fn send(&mut self, to: Peer, header: impl Into<Header>, bytes: &[u8]) -> Result<()> {
        let header = header.into();
        if self.send_short_if(false, to, header, bytes.into()) {
            Ok(())
        } else {
            self.send_otherwise(to, header, bytes)
        }
    }

    #[inline(never)]
    fn send_otherwise(&mut self, to: Peer, header: Header, bytes: &[u8]) -> Result<()> {
        let call = is_on().then(|| self.enter(Op::Send, header.values(to, bytes.len())));
        if call.is_some() && self.send_short_if(true, to, header, bytes.into()) {
            return Ok(());
        }
        // SAFETY: `block` ends the loan before it returns.
        end(call, self.send_source(to, header, unsafe { lend::span(bytes) }.into()))
    }

    /// Sends a message if that completes it at once. Returns whether it did.
    #[inline(always)]
    pub(crate) fn send_short_if(&mut self, traced: bool, to: Peer, header: Header, bytes: Span<'_>) -> bool {
        let Some(mut core) = self.runtime.enter_if(traced) else { return false };
        let Core { engine, links, .. } = &mut *core;
        engine.send_short_if(traced, links, to, bytes, &header.options(false, BLOCKING))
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
        let (len, options) = (source.len(), header.options(false, BLOCKING));
        self.traced(
            move || (Op::Send, header.values(to, len)),
            #[inline(always)]
            |this, _| {
                this.block(Some(to), |engine, links| engine.send(links, to, source, options)).map(|_| ())
            },
        )
    }

    /// Receives a message into the start of `buffer`.
    ///
    /// # Errors
    /// [`Error::Truncated`] tells the true length of a message that did not fit.
    #[inline]
    pub fn recv(&mut self, filter: impl Into<Filter>, buffer: &mut [u8]) -> Result<Envelope> {
        let filter = filter.into();
        match self.runtime.receive_short(filter.space, filter.pattern(), (&mut *buffer).into(), false) {
            Some(envelope) => Ok(envelope),
            None => self.recv_otherwise(filter, buffer),
        }
    }

    #[inline(never)]
    fn recv_otherwise(&mut self, filter: Filter, buffer: &mut [u8]) -> Result<Envelope> {
        let call = is_on().then(|| self.enter(Op::Recv, filter.values(buffer.len())));
        if call.is_some()
            && let Some(envelope) =
                self.runtime.receive_short(filter.space, filter.pattern(), (&mut *buffer).into(), true)
        {
            return end(call, Ok(envelope));
        }
        // SAFETY: `block` ends the loan before it returns.
        end(
            call,
            self.receive(filter, Room::Given(unsafe { lend::span_mut(buffer) }.into()))
                .map(|(envelope, _)| envelope),
        )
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
        Ok((envelope, self.runtime.enter().engine.take_allocated(&completion)))
    }

    #[inline(never)]
    pub(crate) fn receive(&mut self, filter: Filter, room: Room) -> Result<(Envelope, Completion)> {
        let len = room.len();
        let post = |engine: &mut Engine, links: &mut _| {
            engine.receive(links, filter.space, filter.pattern(), room, BLOCKING).map(Posted::Pending)
        };
        self.traced(
            move || (Op::Recv, filter.values(len)),
            #[inline(always)]
            |this, _| this.block(filter.source, post).map(received),
        )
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
        self.traced(
            || (Op::Probe, filter.values(0)),
            |this, _| this.find(filter, this.timeout, find)?.ok_or(Error::TimedOut),
        )
    }

    fn find<T: Outcome>(
        &mut self,
        filter: Filter,
        timeout: Option<Duration>,
        find: Finder<T>,
    ) -> Result<Option<T>> {
        let look = |Core { engine, links, .. }: &mut Core| {
            let found = find(engine, links, filter.space, filter.pattern());
            found.map_err(|fault| Error::of_fault(engine, filter.source, fault)).transpose()
        };
        self.traced(|| (Op::Probe, filter.values(0)), |this, _| this.runtime.wait(timeout, look).transpose())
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
        let post = |engine: &mut Engine, links: &mut _| {
            engine.receive_claimed(links, claim.id, room, BLOCKING).map(Posted::Pending)
        };
        let Envelope { peer, tag, len, .. } = claim.envelope;
        self.traced(
            || (Op::Recv, Filter::tag(tag).peer(peer).values(len)),
            |this, _| Ok(received(this.block(None, post)?).0),
        )
    }
}

pub(crate) type Finder<T> =
    fn(&mut Engine, &mut weftline_link::Links, u8, Pattern) -> Result<Option<T>, Fault>;
