//! Where payloads go in a bulk area. The writer goes round it in laps, and the reader follows.
//!
//! A line that is still in the reader's private cache is slow to write again. So a busy pair takes
//! laps that outrun that cache, which made the pipeline four times as fast on Zen 4.

/// The pipeline's step, and the longest payload (`weftline bench bandwidth`).
pub(super) const CHUNK_BYTES: usize = 32 << 10;
/// One direction's area, and a long lap. Its pages exist only once they have been used.
pub(super) const AREA_BYTES: usize = 2 << 20;
const SHORT_LAP_BYTES: usize = 256 << 10;
/// The least that any lap covers, so a writer this far ahead overwrites nothing unread.
pub(super) const MOST_UNREAD: u64 = (SHORT_LAP_BYTES - CHUNK_BYTES) as u64;
/// Set in a payload's length, as its frame gives it, if it starts a lap.
const NEW_LAP: usize = 1 << 17;

/// A position in a bulk area.
#[derive(Clone, Copy, Default)]
pub(super) struct BulkCursor {
    /// The bytes that all payloads so far have taken.
    pub total: u64,
    offset: usize,
}

impl BulkCursor {
    /// The length that a frame gives for a payload of `len` bytes, which is never split.
    #[inline]
    pub fn mark(self, len: usize, long_laps: bool) -> usize {
        let lap = if long_laps { AREA_BYTES } else { SHORT_LAP_BYTES };
        if self.offset + len > lap { len | NEW_LAP } else { len }
    }

    /// Moves past the payload that `marked` gives, to a line's start. Returns its offset and length.
    #[inline]
    pub fn advance(&mut self, marked: usize) -> (usize, usize) {
        let (offset, len) = (if marked & NEW_LAP == 0 { self.offset } else { 0 }, marked & !NEW_LAP);
        let taken = (len + 63) & !63;
        *self = Self { total: self.total + taken as u64, offset: offset + taken };
        (offset, len)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn unread_payloads_never_overlap_as_laps_change() {
        bolero::check!().with_type::<Vec<(u16, bool)>>().with_iterations(100).for_each(|steps| {
            let (mut cursor, mut unread) = (BulkCursor::default(), VecDeque::new());
            for (index, &(len, long_laps)) in steps.iter().cycle().take(600).enumerate() {
                let (len, began) = (usize::from(len) % CHUNK_BYTES + 1, cursor.total);
                let (offset, placed) = cursor.advance(cursor.mark(len, long_laps || index % 300 > 100));
                assert!(placed == len && offset + len <= AREA_BYTES);
                unread.retain(|&(began, _, _)| cursor.total - began <= MOST_UNREAD);
                assert!(unread.iter().all(|&(_, start, end)| end <= offset || offset + len <= start));
                unread.push_back((began, offset, offset + len));
            }
        });
    }
}
