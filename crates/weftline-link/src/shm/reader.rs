//! A way to take the smallest frames with no [`Sink`](crate::Sink). Its user looks up what a path
//! leads to once, before any frame has come, and keeps it in registers for a run of them.

use super::bulk::{BulkCursor, CHUNK_BYTES};
use super::doorbell::Doorbell;
use super::ring::{Cursor, Payload};
use crate::Span;

/// A frame with a head of at most two words, and a payload of at most [`Brief::MAX_PAYLOAD`].
#[derive(Clone, Copy, Debug)]
pub struct Brief<'a> {
    /// As in its head.
    pub code: u16,
    /// How many of `words` belong to the head.
    pub count: usize,
    /// The head's words, and then anything.
    pub words: [u64; 2],
    /// Its payload.
    pub payload: Span<'a>,
}

impl Brief<'_> {
    /// Longer copies are left to a poll, which times them.
    pub const MAX_PAYLOAD: usize = 4096;
}

/// What a glance found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Glance<T> {
    /// Something, of which the taker made this.
    Taken(T),
    /// A poll would have found nothing either.
    Nothing,
    /// Something that needs a poll. It is still there.
    More,
}

/// One polled ring, lent for a glance.
#[derive(Clone)]
pub struct Reader<'a> {
    pub(super) cursor: Cursor<'a>,
    pub(super) bulk: Span<'a>,
    pub(super) bulk_read: BulkCursor,
    pub(super) bulk_offered: u64,
    /// The doorbell, if it is the only other place at which anything can come.
    pub(super) elsewhere: Option<&'a Doorbell>,
}

impl Reader<'_> {
    /// Spins up to `spins` times for a frame, unless that would keep another path waiting.
    #[inline(always)]
    pub fn await_frame(&self, spins: u32) {
        let Some(doorbell) = self.elsewhere else { return };
        for _ in 0..spins {
            if self.cursor.has_frame() || doorbell.has_rung() {
                return;
            }
            std::hint::spin_loop();
        }
    }

    /// The next frame's code, if it has come.
    #[inline(always)]
    pub fn next_code(&self) -> Option<u16> {
        self.cursor.next_code()
    }

    /// Whether to go on, or else to end the glance so that the writer gets room back.
    #[inline(always)]
    pub fn may_go_on(&self) -> bool {
        self.bulk_read.total - self.bulk_offered < CHUNK_BYTES as u64
    }

    /// Offers the next frame to `take` if it is brief, and consumes it if that makes something of it.
    #[inline(always)]
    pub fn take<T>(&mut self, take: impl FnOnce(Brief<'_>) -> Option<T>) -> Glance<T> {
        let (bulk, bulk_read) = (self.bulk, &mut self.bulk_read);
        self.cursor.glance(
            #[inline(always)]
            |code, count, words, payload| {
                let mut after = *bulk_read;
                let payload = match payload {
                    Payload::Inline(bytes) => bytes,
                    Payload::Apart(marked) => {
                        let (offset, len) = after.advance(marked);
                        bulk.skip(offset).take(len)
                    }
                };
                take(Brief { code, count, words, payload }).inspect(|_| *bulk_read = after)
            },
        )
    }
}
