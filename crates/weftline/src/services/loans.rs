//! A write of several chunks, sent from where it lies.
//!
//! Its bytes are needed again only if a path fails before the peer has them. By the time that the last chunk has gone
//! the peer has confirmed most of the others, so only the rest are copied (`weftline bench stream-bandwidth`).

use weftline_link::Span;
use weftline_proto::RequestId;

use super::CHUNK;
use super::chunks::CHUNK_BYTES;
use super::messages::Kind;
use super::streams::WINDOW_BYTES;
use crate::buffer::Buffer;
use crate::lend;
use crate::worker::Guard;

/// Each chunk costs a call and an answer, so they are long: just under eight of the kernel's largest packets.
const LENT_BYTES: usize = 508 << 10;
/// The last is always copied, so it lasts only until the answer to the one before has come.
const TAIL_BYTES: usize = 120 << 10;

/// The chunks in which `bytes` are lent.
fn chunks_of(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let (body, tail) = bytes.split_at(bytes.len() - TAIL_BYTES);
    body.chunks(LENT_BYTES).chain([tail])
}

/// The sends of a stream that borrow its writer's bytes, oldest first. Dropping it ends their loans.
struct Loans<'a, 'g> {
    guard: &'a mut Guard<'g>,
    stream: u64,
    open: Vec<(RequestId, &'a [u8])>,
}

impl Guard<'_> {
    /// Writes as much of `bytes` as the link takes at once, if that is worth lending. Returns how much.
    #[inline(always)]
    pub(crate) fn lend_to_stream(&mut self, id: u64, bytes: &[u8]) -> usize {
        if bytes.len() <= CHUNK_BYTES {
            0
        } else {
            Loans { guard: self, stream: id, open: Vec::new() }.write(bytes)
        }
    }
}

impl<'a> Loans<'a, '_> {
    #[inline(never)]
    fn write(mut self, bytes: &'a [u8]) -> usize {
        let len = bytes.len().min(self.guard.services().stream(self.stream).lendable()).min(WINDOW_BYTES);
        if len <= CHUNK_BYTES {
            return 0;
        }
        let written = chunks_of(&bytes[..len]).take_while(|chunk| self.send(chunk)).map(<[u8]>::len).sum();
        // Answers go on coming while the newest are copied.
        while !self.open.is_empty() {
            self.guard.help();
            self.end_newest();
        }
        written
    }

    /// Returns whether the chunk went.
    fn send(&mut self, chunk: &'a [u8]) -> bool {
        let others_wait = !self.open.is_empty() && self.guard.is_wanted();
        let services = self.guard.services();
        let (entry, core) = (services.streams.entry(self.stream), &mut *services.core);
        if others_wait || !core.engine.pushes_at_once(&mut core.links, entry.peer, LENT_BYTES) {
            return false;
        }
        entry.count_chunk(chunk.len());
        // SAFETY: `end_newest` ends the loan, at the latest when we are dropped.
        let source = unsafe { lend::span(chunk) }.into();
        let request = core.start_sending(entry.peer, Kind::Data.header(entry.theirs), Buffer::NONE, source);
        self.open.push((request, chunk));
        true
    }

    fn end_newest(&mut self) {
        let Some((request, chunk)) = self.open.pop() else { return };
        let services = self.guard.services();
        if !services.core.is_complete(request) {
            let mut copy = services.streams.pool.empty(chunk.len());
            Span::from(chunk).append_to(&mut copy);
            services.core.replace_source(request, copy);
        }
        services.core.detach(request, Some((CHUNK, self.stream)));
    }
}

/// Only a panic leaves any.
impl Drop for Loans<'_, '_> {
    fn drop(&mut self) {
        while !self.open.is_empty() {
            self.end_newest();
        }
    }
}
