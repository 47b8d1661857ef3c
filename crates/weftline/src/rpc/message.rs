//! What requests and replies have in common: a header, and a body that came with it or waits at its sender.

use std::time::Duration;

use weftline_link::{Span, SpanMut};
use weftline_proto::limits::BODY_SPACE;
use weftline_proto::{ClaimId, Posted, Room};

use super::MAX_HEADER;
use crate::runtime::Core;
use crate::shared::parcel::Kind;
use crate::shared::{OnDrop, State};
use crate::{
    Buffer, Claim, Envelope, Error, Fault, Filter, Header, Operation, Peer, Pending, Result, SharedEndpoint,
    Wait, lend,
};

/// With its tag and data, this much fills one cache line of shared memory.
const INLINE_BYTES: usize = 40;

/// The immediate data of a request or a reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Shape {
    pub port: u16,
    /// How many of the parcel's bytes, at its end, are the body.
    pub body_len: u16,
    /// The body is a message of its own, sent just before, with the same tag.
    pub apart: bool,
    /// A one-way call that wants a receipt.
    pub receipt: bool,
    /// The call's time limit. Zero is none.
    pub micros: u32,
}

impl Shape {
    #[inline(always)]
    pub fn encode(self) -> u64 {
        let Self { port, body_len, apart, receipt, micros } = self;
        let middle = u64::from(body_len) | u64::from(apart) << 14 | u64::from(receipt) << 15;
        u64::from(port) | middle << 16 | u64::from(micros) << 32
    }

    #[inline(always)]
    pub fn decode(data: u64) -> Self {
        let middle = (data >> 16) as u16;
        let (apart, receipt) = (middle & 1 << 14 != 0, middle & 1 << 15 != 0);
        Self { port: data as u16, body_len: middle & 0x3fff, apart, receipt, micros: (data >> 32) as u32 }
    }

    #[inline(always)]
    pub fn timeout(self) -> Option<Duration> {
        (self.micros != 0).then(|| Duration::from_micros(self.micros.into()))
    }
}

/// A body to send.
pub(super) enum Outgoing {
    Owned(Buffer),
    /// Its lender abandons the call before it takes the bytes back.
    Lent(Span<'static>),
}

#[inline(always)]
pub(super) fn check_header(header: &[u8]) -> Result<()> {
    #[cold]
    fn too_long(len: usize) -> Error {
        Error::Invalid(format!(
            "a header has {len} bytes, and the limit is {MAX_HEADER}: put the rest in the body"
        ))
    }
    if header.len() <= MAX_HEADER { Ok(()) } else { Err(too_long(header.len())) }
}

impl State {
    /// Sends a header and a body that fit one parcel.
    #[inline(always)]
    pub(super) fn post_together(
        &mut self,
        (to, kind, id): (Peer, Kind, u64),
        shape: Shape,
        header: &[u8],
        body: Span<'_>,
    ) -> Result<(), Fault> {
        let label = kind.header(id).data(Shape { body_len: body.len() as u16, ..shape }.encode());
        if body.is_empty() { self.post(to, label, header) } else { self.post_joined(to, label, header, body) }
    }

    #[inline(never)]
    fn post_joined(&mut self, to: Peer, label: Header, header: &[u8], body: Span<'_>) -> Result<(), Fault> {
        let mut joined = std::mem::take(&mut self.parcels.scratch);
        joined.clear();
        joined.extend_from_slice(header);
        body.append_to(&mut joined);
        let posted = self.post(to, label, &joined);
        self.parcels.scratch = joined;
        posted
    }

    /// Sends a header and any body. Returns the body's send, or its buffer and the outcome if that is over.
    pub(super) fn post_message(
        &mut self,
        (to, kind, id): (Peer, Kind, u64),
        shape: Shape,
        header: &[u8],
        body: Outgoing,
    ) -> Result<Operation, (Buffer, Result<()>)> {
        let (buffer, source) = match body {
            // SAFETY: the source is used only while this holds the buffer, or the table does.
            Outgoing::Owned(buffer) => match unsafe { buffer.source() } {
                Ok(source) => (buffer, source),
                Err(error) => return Err((buffer, Err(error))),
            },
            Outgoing::Lent(span) => (Buffer::NONE, span.into()),
        };
        if let Some(body) = source.whole().filter(|body| header.len() + body.len() <= MAX_HEADER) {
            let posted = self.post_together((to, kind, id), shape, header, body);
            return Err((buffer, posted.map_err(|fault| self.explain(to, fault))));
        }
        let label = kind.header(id).space(BODY_SPACE);
        let operation = self.endpoint.start(Some(to), buffer, |engine, links, _, report| {
            Ok(engine.send(links, to, source, label.options(false, report))?)
        });
        self.seat.disturb();
        match self.outcome(operation) {
            Some(crate::Finished { buffer, result: Err(error), .. }) => Err((buffer, Err(error))),
            over => {
                // Had the peer gone, the body's send would have failed.
                let _ = self.post(to, kind.header(id).data(Shape { apart: true, ..shape }.encode()), header);
                over.map_or(Ok(operation), |finished| Err((finished.buffer, Ok(()))))
            }
        }
    }

    fn find_body<T>(&mut self, peer: Peer, tag: u64, find: crate::message::Finder<T>) -> Option<T> {
        let Core { engine, links, .. } = &mut *self.endpoint.runtime.enter();
        find(engine, links, BODY_SPACE, Filter::tag(tag).peer(peer).pattern()).ok()?
    }

    fn claim_body(&mut self, peer: Peer, tag: u64) -> Option<(ClaimId, Envelope)> {
        self.find_body(peer, tag, weftline_proto::Engine::claim)
    }

    pub(crate) fn discard_body(&mut self, peer: Peer, tag: u64) {
        self.claim_body(peer, tag).into_iter().for_each(|(claim, _)| self.discard(claim));
    }

    /// A parcel's contents, unless its body has been withdrawn.
    #[inline]
    pub(super) fn unpack(&mut self, peer: Peer, tag: u64, shape: Shape, bytes: Span<'_>) -> Option<Contents> {
        let apart = match shape.apart {
            true => Some(self.find_body(peer, tag, weftline_proto::Engine::probe)?),
            false => None,
        };
        Some(Contents { message: Message::new(shape, bytes), apart })
    }
}

/// A message that has yet to be handed out. It holds no handle, so it may be dropped under the lock.
pub(super) struct Contents {
    message: Message,
    pub apart: Option<Envelope>,
}

impl Contents {
    pub fn empty() -> Self {
        Self { message: Message::new(Shape::default(), Span::EMPTY), apart: None }
    }

    #[inline]
    pub fn hand_out(self, endpoint: &SharedEndpoint, timeout: Option<Duration>) -> Message {
        let far = |envelope| Box::new(Far { envelope, timeout, waits: true, endpoint: endpoint.clone() });
        Message { far: self.apart.map(far), ..self.message }
    }

    pub fn discard(self, state: &mut State) {
        self.apart.into_iter().for_each(|body| state.discard_body(body.peer, body.tag));
    }
}

/// A reply, or what a [`Request`](super::Request) brought. A body that is not read is discarded.
pub struct Message {
    inline: [u8; INLINE_BYTES],
    /// In place of `inline`, if that is too short.
    long: Option<Box<[u8]>>,
    header_len: u32,
    len: u32,
    far: Option<Box<Far>>,
}

/// A body that was sent apart.
struct Far {
    envelope: Envelope,
    timeout: Option<Duration>,
    /// Nobody has asked for it yet.
    waits: bool,
    endpoint: SharedEndpoint,
}

impl Message {
    #[inline(always)]
    pub(super) fn new(shape: Shape, bytes: Span<'_>) -> Self {
        let (len, mut inline) = (bytes.len() as u32, [0; INLINE_BYTES]);
        let long = (bytes.len() > INLINE_BYTES).then(|| bytes.to_vec().into());
        if long.is_none() {
            SpanMut::from(&mut inline[..]).copy_from(bytes);
        }
        Self { inline, long, header_len: len.saturating_sub(shape.body_len.into()), len, far: None }
    }

    #[inline(always)]
    fn bytes(&self) -> &[u8] {
        self.long.as_deref().unwrap_or_else(|| &self.inline[..self.len as usize])
    }

    fn near_body(&self) -> &[u8] {
        &self.bytes()[self.header_len as usize..]
    }

    /// The header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        &self.bytes()[..self.header_len as usize]
    }

    /// The body's length in bytes.
    #[inline]
    pub fn body_len(&self) -> usize {
        self.far.as_ref().map_or((self.len - self.header_len) as usize, |far| far.envelope.len)
    }

    fn check_room(&self, room: usize) -> Result<()> {
        let len = self.body_len();
        let too_long =
            || Error::Invalid(format!("a body of {len} bytes is longer than the {room} allowed for it"));
        if len <= room { Ok(()) } else { Err(too_long()) }
    }

    /// Moves the body to the start of `room`, and returns its length. A long one comes straight from its
    /// sender's buffer, so it can be read only once, and takes at most the call's time limit.
    ///
    /// # Errors
    /// If it does not fit, it still waits. [`Error::Cancelled`] if its sender has given it up.
    pub fn read_body(&mut self, room: &mut [u8]) -> Result<usize> {
        self.check_room(room.len())?;
        let Some(far) = &mut self.far else {
            return Ok(SpanMut::from(room).copy_from(self.near_body().into()));
        };
        // SAFETY: the operation is abandoned when it is dropped, which is before this returns.
        let target = unsafe { lend::span_mut(room) }.into();
        let mut fetching = far.fetch(Buffer::NONE, |endpoint, claim, buffer| {
            endpoint.start(None, buffer, |engine, links, _, report| {
                Ok(Posted::Pending(engine.receive_claimed(
                    links,
                    claim.id,
                    Some(Room::Given(target)),
                    report,
                )?))
            })
        });
        let finished = fetching.wait_for(far.timeout.unwrap_or(Duration::MAX)).ok_or(Error::TimedOut)?;
        finished.result.map(|_| far.envelope.len)
    }

    /// As [`Message::read_body`], into a new vector. A body longer than `max_len` is refused first.
    pub fn body_to_vec(&mut self, max_len: usize) -> Result<Vec<u8>> {
        self.check_room(max_len)?;
        let len = self.body_len();
        let mut bytes = zerocopy::FromZeros::new_vec_zeroed(len)
            .map_err(|_| Error::Invalid(format!("a body of {len} bytes could not be allocated")))?;
        self.read_body(&mut bytes).map(|_| bytes)
    }

    /// As [`Message::read_body`], as a future with no time limit. Dropping that discards the body.
    /// A body that came with its header is copied before this returns, after a GPU buffer's stream.
    pub fn recv_body(&mut self, buffer: impl Into<Buffer>) -> Pending {
        let mut buffer = buffer.into();
        // SAFETY: the target is gone before the buffer is used again.
        let written = unsafe { buffer.target() }.and_then(|mut target| {
            self.check_room(target.len())?;
            if self.far.is_none() {
                target.write_now(self.near_body())?;
            }
            Ok(())
        });
        match (written, &mut self.far) {
            (Ok(()), Some(far)) => far.fetch(buffer, crate::Endpoint::start_recv_claimed),
            (written, _) => Pending::over(buffer, written.map(|()| None)),
        }
    }
}

impl Far {
    fn fetch(
        &mut self,
        buffer: Buffer,
        start: impl FnOnce(&mut crate::Endpoint, Claim, Buffer) -> Operation,
    ) -> Pending {
        if !std::mem::take(&mut self.waits) {
            return Pending::over(buffer, Err(Error::Invalid("this body has been read already".into())));
        }
        let (mut state, Envelope { peer, tag, .. }) = (self.endpoint.lock(), self.envelope);
        let Some((id, envelope)) = state.claim_body(peer, tag) else {
            let lost = state.closed || state.has_lost(peer);
            let error = if lost { state.explain(peer, Fault::PeerFailed) } else { Error::Cancelled };
            return Pending::over(buffer, Err(error));
        };
        let operation = start(&mut state.endpoint, Claim { id, envelope }, buffer);
        Pending::new(&self.endpoint, state, operation, OnDrop::DiscardBody(peer, tag))
    }
}

impl Drop for Far {
    fn drop(&mut self) {
        if self.waits
            && let Some(mut state) = self.endpoint.hub().lock_unless_inherited()
        {
            state.discard_body(self.envelope.peer, self.envelope.tag);
        }
    }
}

impl std::fmt::Debug for Message {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "header of {} bytes and body of {}", self.header_len, self.body_len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shape_is_pinned() {
        let shape =
            Shape { port: 0x1234, body_len: 0x1000, apart: true, receipt: false, micros: 0xabcd_0001 };
        assert_eq!(shape.encode(), 0xabcd_0001_5000_1234);
        assert_eq!(Shape::decode(0xabcd_0001_5000_1234), shape);
        assert_eq!(Shape::decode(1 << 31), Shape { receipt: true, ..Shape::default() });
    }
}
