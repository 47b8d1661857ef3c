//! What requests and replies have in common: a header, and a body that came with it or waits at its sender.

use std::time::Duration;

use weftline_link::{Span, SpanMut};
use weftline_proto::{ClaimId, Engine, Envelope, Expectation, Fault, Peer, RequestId};
use zerocopy::IntoBytes;

use super::Services;
use super::messages::{Kind, post};
use crate::buffer::Buffer;
use crate::error::{Error, Result};
use crate::finished::Finished;
use crate::header::{Filter, Header};
use crate::limits::BODY_SPACE;
use crate::worker::{Core, Finder};

/// The most bytes in a header.
pub const MAX_HEADER: usize = 4096;
/// With its tag and data, this much fills one cache line of shared memory.
const INLINE_BYTES: usize = 40;

/// The immediate data of a request or a reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Shape {
    pub port: u16,
    /// How many of the message's bytes, at its end, are the body.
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
pub(crate) enum Outgoing {
    Owned(Buffer),
    /// Its lender abandons the call before it takes the bytes back.
    Lent(Span<'static>),
}

#[inline(always)]
pub fn check_header(header: &[u8]) -> Result<()> {
    #[cold]
    fn too_long(len: usize) -> Error {
        Error::Invalid(format!(
            "a header has {len} bytes, and the limit is {MAX_HEADER}: put the rest in the body"
        ))
    }
    if header.len() <= MAX_HEADER { Ok(()) } else { Err(too_long(header.len())) }
}

impl Services<'_> {
    /// Sends a header and a body that fit one message.
    #[inline(always)]
    pub fn post_together(
        &mut self,
        (to, kind, id): (Peer, Kind, u64),
        shape: Shape,
        header: &[u8],
        body: Span<'_>,
    ) -> Result<(), Fault> {
        let label = kind.header(id).data(Shape { body_len: body.len() as u16, ..shape }.encode());
        if body.is_empty() {
            post(self.core, to, label, header)
        } else {
            self.post_joined(to, label, header, body)
        }
    }

    #[inline(never)]
    fn post_joined(&mut self, to: Peer, label: Header, header: &[u8], body: Span<'_>) -> Result<(), Fault> {
        let mut joined = std::mem::take(&mut self.lines.scratch);
        joined.clear();
        joined.extend_from_slice(header);
        body.append_to(&mut joined);
        let posted = post(self.core, to, label, &joined);
        self.lines.scratch = joined;
        posted
    }

    /// Sends a header and any body. Returns the body's send, or its buffer and the outcome if that is over.
    pub fn post_message(
        &mut self,
        (to, kind, id): (Peer, Kind, u64),
        shape: Shape,
        header: &[u8],
        body: Outgoing,
    ) -> Result<RequestId, (Buffer, Result<()>)> {
        let (buffer, source) = match body {
            // SAFETY: the source is used only while this holds the buffer, or the core does.
            Outgoing::Owned(mut buffer) => match buffer.spend().and_then(|()| unsafe { buffer.source() }) {
                Ok(source) => (buffer, source),
                Err(error) => return Err((buffer, Err(error))),
            },
            Outgoing::Lent(span) => (Buffer::NONE, span.into()),
        };
        if let Some(body) = source.whole().filter(|body| header.len() + body.len() <= MAX_HEADER) {
            let posted = self.post_together((to, kind, id), shape, header, body);
            return Err((buffer, posted.map_err(|fault| self.core.explain(to, fault))));
        }
        let label = kind.header(id).space(BODY_SPACE).expectation(Expectation::Unexpected);
        let request = self.core.start_sending(to, label, buffer, source);
        match self.core.take(request) {
            Some(Finished { buffer, result: Err(error), .. }) => Err((buffer, Err(error))),
            over => {
                // Had the peer gone, the body's send would have failed.
                let _ = post(
                    self.core,
                    to,
                    kind.header(id).data(Shape { apart: true, ..shape }.encode()),
                    header,
                );
                over.map_or(Ok(request), |finished| Err((finished.buffer, Ok(()))))
            }
        }
    }

    /// A message's contents, unless its body has been withdrawn.
    #[inline]
    pub fn unpack(&mut self, peer: Peer, tag: u64, shape: Shape, bytes: Span<'_>) -> Option<Contents> {
        let apart = match shape.apart {
            true => Some(self.core.find_body(peer, tag, Engine::probe)?),
            false => None,
        };
        Some(Contents { carried: Carried::new(shape, bytes), apart })
    }
}

impl Core {
    fn find_body<T>(&mut self, peer: Peer, tag: u64, find: Finder<T>) -> Option<T> {
        self.find_message(Filter::tag(tag).peer(peer).space(BODY_SPACE), find).ok()?
    }

    pub fn claim_body(&mut self, peer: Peer, tag: u64) -> Option<ClaimId> {
        self.find_body(peer, tag, Engine::claim).map(|(claim, _)| claim)
    }

    pub fn discard_body(&mut self, peer: Peer, tag: u64) {
        if let Some(claim) = self.claim_body(peer, tag) {
            self.discard(claim);
        }
    }
}

/// A request or a reply that has come. It holds no handle, so it may be dropped under the lock.
pub(crate) struct Contents {
    pub carried: Carried,
    /// The body, if that was sent apart.
    pub apart: Option<Envelope>,
}

impl Contents {
    pub fn empty() -> Self {
        Self { carried: Carried::new(Shape::default(), Span::EMPTY), apart: None }
    }

    pub fn discard(self, core: &mut Core) {
        if let Some(body) = self.apart {
            core.discard_body(body.peer, body.tag);
        }
    }
}

/// The bytes of one message: a header, and then any body that came with it.
pub(crate) struct Carried {
    inline: [u64; INLINE_BYTES / 8],
    /// In place of `inline`, if that is too short.
    long: Option<Box<[u8]>>,
    header_len: u32,
    len: u32,
}

impl Carried {
    #[inline(always)]
    pub fn new(shape: Shape, bytes: Span<'_>) -> Self {
        let (len, mut inline) = (bytes.len() as u32, [0u64; INLINE_BYTES / 8]);
        let long = (bytes.len() > INLINE_BYTES).then(|| bytes.to_vec().into());
        if long.is_none() {
            SpanMut::from(inline.as_mut_bytes()).copy_from(bytes);
        }
        // Word by word, so that it travels in registers. As one block it is copied at every return.
        // SAFETY: each is a reference.
        let inline = inline.each_ref().map(|word| unsafe { std::ptr::read_volatile(word) });
        Self { inline, long, header_len: len.saturating_sub(shape.body_len.into()), len }
    }

    #[inline(always)]
    pub fn into_heap(self) -> Option<Box<[u8]>> {
        self.long
    }

    #[inline(always)]
    fn bytes(&self) -> &[u8] {
        self.long.as_deref().unwrap_or_else(|| &self.inline.as_bytes()[..self.len as usize])
    }

    #[inline(always)]
    pub fn header(&self) -> &[u8] {
        &self.bytes()[..self.header_len as usize]
    }

    #[inline(always)]
    pub fn body(&self) -> &[u8] {
        &self.bytes()[self.header_len as usize..]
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
