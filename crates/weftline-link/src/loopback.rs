//! The `self` link: a queue from an endpoint to itself, so that the engine needs no special case.

use crate::stream::{self, Decoder};
use crate::{Chunk, Head, Limits, Link, LinkId, PathId, Sink, Span};

const FULL_BYTES: usize = 128 << 10;

#[derive(Default)]
pub(crate) struct Loopback {
    pub in_use: bool,
    bytes: Vec<u8>,
    delivered: usize,
    decoder: Decoder,
}

impl Loopback {
    pub fn path() -> PathId {
        PathId::new(LinkId::SELF, 0)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn poll_into<S: Sink + ?Sized>(&mut self, sink: &mut S) -> bool {
        if self.is_empty() {
            return false;
        }
        let fed = self.decoder.feed(Self::path(), &self.bytes[self.delivered..], sink);
        self.delivered += fed.expect("we encoded these frames").0;
        if 2 * self.delivered >= self.bytes.len() {
            self.bytes.drain(..std::mem::take(&mut self.delivered));
        }
        true
    }
}

impl Link for Loopback {
    fn send(&mut self, _path: PathId, head: Head<'_>, payload: Span<'_>, _more: bool) -> bool {
        let fits = self.bytes.len() < FULL_BYTES;
        if fits {
            stream::encode(head, payload, &mut self.bytes);
        }
        fits
    }

    fn bulk_room(&mut self, _path: PathId) -> usize {
        FULL_BYTES.saturating_sub(self.bytes.len())
    }

    fn send_bulk(&mut self, _path: PathId, chunk: Chunk, parts: &[Span<'_>], _more: bool) {
        stream::encode_bulk_head(chunk, parts.iter().map(|part| part.len()).sum(), &mut self.bytes);
        parts.iter().for_each(|part| part.append_to(&mut self.bytes));
    }

    fn limits(&mut self, _path: PathId) -> Limits {
        Limits::default()
    }

    fn close(&mut self, _path: PathId) {
        *self = Self::default();
    }
}
