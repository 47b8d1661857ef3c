//! Seals frames and bulk into the buffer that a link writes from, and notices when records go missing.
//!
//! Records that vanish from the end of a stream fail no check, and whoever took them has acknowledged them to our
//! kernel. So each end sends receipts.

use std::time::{Duration, Instant};

use super::{HEAD_BYTES, MAX_BODY_BYTES, Tally, head, kind, seal_onto};
use crate::cipher::{Generation, Sequence};
use crate::{Chunk, Head, PathEvent, Span, stream};

/// A shorter part of bulk is copied into a record with its neighbours, which costs less than one of its own.
const LONE_PART_BYTES: usize = 4 << 10;
const RECEIPT_GAP: Duration = Duration::from_millis(200);
/// Records that go this long without a receipt are in doubt.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Writer {
    keys: Sequence,
    /// Where the record starts that is being filled, and is not sealed yet.
    open_at: Option<usize>,
    /// How many data records have been sealed.
    sealed: u64,
    /// The count in our last receipt.
    told: u64,
    /// How many bytes had come by the last check.
    heard: u64,
    next_receipt: Option<Instant>,
    waiting_since: Option<Instant>,
    is_doubted: bool,
}

impl Writer {
    pub fn new(key: Generation) -> Self {
        Self {
            keys: Sequence::new(key),
            open_at: None,
            sealed: 0,
            told: 0,
            heard: 0,
            next_receipt: None,
            waiting_since: None,
            is_doubted: false,
        }
    }

    /// Appends a frame. It shares a record with those around it, until [`Self::finish`].
    #[inline]
    pub fn frame(&mut self, head: Head<'_>, payload: Span<'_>, out: &mut Vec<u8>) {
        self.make_room(8 + 8 * head.words.len() + payload.len(), out);
        stream::encode(head, payload, out);
    }

    /// Appends what goes before `parts`. Each must follow through [`Self::bulk`], whole or in pieces.
    pub fn bulk_head(&mut self, chunk: Chunk, parts: &[Span<'_>], out: &mut Vec<u8>) {
        self.make_room(stream::BULK_HEAD_BYTES, out);
        stream::encode_bulk_head(chunk, parts.iter().map(|part| part.len()).sum(), out);
    }

    /// Appends bytes of bulk. Unless they are few, they are sealed straight from where they lie.
    pub fn bulk(&mut self, mut bytes: Span<'_>, out: &mut Vec<u8>) {
        while bytes.len() >= LONE_PART_BYTES {
            self.append(kind::DATA, bytes.take(MAX_BODY_BYTES), out);
            (bytes, self.sealed) = (bytes.skip(MAX_BODY_BYTES), self.sealed + 1);
        }
        if !bytes.is_empty() {
            self.make_room(bytes.len(), out);
            bytes.append_to(out);
        }
    }

    /// Seals the record that is being filled. No byte may be taken from `out` before this.
    #[inline]
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        let Some(start) = self.open_at.take() else { return };
        let (room, body) = out[start..].split_at_mut(HEAD_BYTES);
        room.copy_from_slice(&head(kind::DATA, body.len()));
        let tag = self.keys.next().seal_in_place(room, body.into());
        out.extend_from_slice(&tag);
        self.sealed += 1;
    }

    /// Tells the peer that one of its records has failed.
    pub fn rejection(&mut self, out: &mut Vec<u8>) {
        self.append(kind::REJECTION, Span::EMPTY, out);
    }

    /// Appends a receipt if one is due, and says when ours fall into doubt or out of it. The wait for them begins again
    /// while the wire `is_moving` earlier bytes, and whenever anything comes, since a receipt may be behind it.
    pub fn check(
        &mut self,
        now: Instant,
        tally: Tally,
        is_moving: bool,
        out: &mut Vec<u8>,
    ) -> Option<PathEvent> {
        if tally.here != self.told && self.next_receipt.is_none_or(|due| due <= now) {
            self.append(kind::RECEIPT, tally.here.to_le_bytes()[..].into(), out);
            (self.told, self.next_receipt) = (tally.here, Some(now + RECEIPT_GAP));
        }
        if std::mem::replace(&mut self.heard, tally.heard) != tally.heard || (is_moving && !self.is_doubted) {
            self.waiting_since = None;
        }
        let is_doubted =
            tally.there < self.sealed && now >= *self.waiting_since.get_or_insert(now) + PATIENCE;
        if is_doubted && !self.is_doubted {
            // A reader that has lost part of a record waits for the rest. This fills any gap, and so fails there.
            let mut filler = vec![0; MAX_BODY_BYTES];
            filler[..8].copy_from_slice(&self.told.to_le_bytes());
            self.append(kind::RECEIPT, filler[..].into(), out);
        }
        (std::mem::replace(&mut self.is_doubted, is_doubted) != is_doubted)
            .then_some(PathEvent::Doubted(is_doubted))
    }

    /// Whether [`Self::check`] has more to do, even if nothing else is sent or comes.
    pub fn needs_checks(&self, tally: Tally) -> bool {
        let awaits_receipt = tally.there < self.sealed && !self.is_doubted;
        awaits_receipt || (tally.here, tally.heard) != (self.told, self.heard)
    }

    #[inline]
    fn make_room(&mut self, len: usize, out: &mut Vec<u8>) {
        if self.open_at.is_none_or(|start| out.len() - start + len > HEAD_BYTES + MAX_BODY_BYTES) {
            self.finish(out);
            self.open_at = Some(out.len());
            out.extend_from_slice(&[0; HEAD_BYTES]);
        }
    }

    fn append(&mut self, kind: u8, body: Span<'_>, out: &mut Vec<u8>) {
        self.finish(out);
        seal_onto(&mut self.keys, kind, body, out);
    }
}
