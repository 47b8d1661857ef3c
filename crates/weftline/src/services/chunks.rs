//! The chunks in which a stream's longer writes travel, and the joining of a burst of writes into one.
//!
//! A write of one chunk must be copied anyway, since a path may fail after it has returned. Copying a burst of them
//! into one buffer costs nothing more, and spares most of the system calls, short packets and answers.

use std::time::Instant;

use weftline_link::{Burst, Span};
use weftline_proto::Lane;

use super::messages::{Kind, inject};
use super::{CHUNK, Services};
use crate::error::Result;
use crate::worker::Guard;

/// The most in one message that is copied from the start.
pub(super) const CHUNK_BYTES: usize = weftline_link::TCP_BULK_BYTES;
/// With this many in flight, a writer looks for the answers that give their buffers back.
const CHUNKS_BEFORE_POLL: usize = 4;

/// What a stream's writer has left with us.
#[derive(Default)]
pub(super) struct Chunks {
    /// How many have been sent, and have yet to end.
    pub in_flight: usize,
    /// The start of the next, which waits for more.
    held: Vec<u8>,
    burst: Burst,
    /// The stream is among those whose bursts are to be ended.
    is_listed: bool,
}

impl Chunks {
    #[inline(always)]
    pub fn holds_bytes(&self) -> bool {
        !self.held.is_empty()
    }
}

impl Guard<'_> {
    /// Makes progress for a writer, who might never wait, if its stream needs that. The time is ours and not the
    /// program's, so it neither ends a burst nor counts as a pause in one.
    pub(crate) fn poll_between_writes(&mut self, id: u64) {
        let services = self.services();
        let entry = services.streams.entry(id);
        let (peer, chunks) = (entry.peer, &mut entry.chunks);
        let is_due = chunks.in_flight >= CHUNKS_BEFORE_POLL || services.core.engine.waits_for_links(peer);
        if chunks.holds_bytes() || !is_due {
            return;
        }
        let mut burst = std::mem::take(&mut chunks.burst);
        self.help();
        let mut services = self.services();
        if burst.is_open() {
            burst.note_write(Instant::now());
            services.list_burst(id);
        }
        services.stream(id).chunks.burst = burst;
    }
}

impl Services<'_> {
    fn list_burst(&mut self, id: u64) {
        if !std::mem::replace(&mut self.stream(id).chunks.is_listed, true) {
            self.streams.bursting.push(id);
        }
    }

    /// Takes some of `bytes`, and returns how many. If the write `may_wait`, it may be held for those that follow.
    #[inline(never)]
    pub(super) fn write_chunk(&mut self, id: u64, bytes: &[u8], may_wait: bool) -> Result<usize> {
        let entry = self.stream(id);
        let (peer, header, held) = (entry.peer, Kind::Data.header(entry.theirs), entry.chunks.held.len());
        if held == 0
            && inject(self.core, peer, header, bytes).map_err(|fault| self.core.explain(peer, fault))?
        {
            return Ok(bytes.len());
        }
        let (chunks, may_wait) = (&mut self.stream(id).chunks, may_wait && bytes.len() <= CHUNK_BYTES / 2);
        let waits = may_wait && chunks.burst.may_hold(Instant::now);
        if may_wait {
            self.list_burst(id);
        }
        let bytes = &bytes[..bytes.len().min(CHUNK_BYTES - held)];
        let mut chunk = match held {
            0 => self.streams.pool.empty(if waits { CHUNK_BYTES } else { bytes.len() }),
            _ => std::mem::take(&mut self.stream(id).chunks.held),
        };
        Span::from(bytes).append_to(&mut chunk);
        if waits && chunk.len() < CHUNK_BYTES {
            self.stream(id).chunks.held = chunk;
            self.core.hold_for_service();
        } else {
            self.send_chunk(id, chunk);
        }
        self.stream(id).chunks.burst.note_write(Instant::now());
        Ok(bytes.len())
    }

    fn send_chunk(&mut self, id: u64, mut chunk: Vec<u8>) {
        // A window bounds the memory only if its buffers are well filled.
        if chunk.len() < chunk.capacity() / 2 {
            let mut snug = self.streams.pool.empty(chunk.len());
            snug.extend_from_slice(&chunk);
            self.streams.pool.recycle(std::mem::replace(&mut chunk, snug));
        }
        let entry = self.stream(id);
        let (peer, header) = (entry.peer, Kind::Data.header(entry.theirs));
        entry.chunks.in_flight += 1;
        let request = self.core.start_send(Lane::Caller, peer, header, chunk.into());
        self.core.detach(request, Some((CHUNK, id)));
    }

    /// Sends what every stream holds, since the program has turned to something else.
    #[inline(always)]
    pub fn end_bursts(&mut self) {
        if !self.streams.bursting.is_empty() {
            self.end_listed_bursts();
        }
    }

    #[inline(never)]
    fn end_listed_bursts(&mut self) {
        while let Some(id) = self.streams.bursting.pop() {
            let chunks = &mut self.stream(id).chunks;
            let (mut burst, held) = (std::mem::take(&mut chunks.burst), std::mem::take(&mut chunks.held));
            chunks.is_listed = false;
            burst.end(Instant::now, || (!held.is_empty()).then(|| self.send_chunk(id, held)));
            self.stream(id).chunks.burst = burst;
        }
    }
}
