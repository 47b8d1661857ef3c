//! Where payloads go in a bulk area. The writer goes round it in laps, and the reader follows.
//!
//! A line that is still in the reader's private cache is slow to write again. So a busy pair takes
//! laps that outrun that cache, which made the pipeline four times as fast on Zen 4, and a third faster on Zen 5.

/// The pipeline's step (`weftline bench bandwidth`).
pub(super) const CHUNK_BYTES: usize = 32 << 10;
/// One direction's area, and a long lap. Its pages exist only once they have been used.
pub(super) const AREA_BYTES: usize = 2 << 20;
const SHORT_LAP_BYTES: usize = 256 << 10;
/// The least that any lap covers, so a writer this far ahead overwrites nothing unread.
pub(super) const MOST_UNREAD: u64 = (SHORT_LAP_BYTES - CHUNK_BYTES) as u64;
/// Set in a payload's length, as its frame gives it, if it starts a lap.
const NEW_LAP: usize = 1 << 21;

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

    /// The same for a payload of any length in the whole area, if it overwrites none of the last `unread` bytes.
    pub fn mark_long(self, len: usize, unread: u64) -> Option<usize> {
        let oldest = self.offset.checked_sub(usize::try_from(unread).ok()?)?;
        if self.offset as u64 >= MOST_UNREAD && (unread == 0 || len <= oldest) {
            return Some(len | NEW_LAP);
        }
        (self.offset + len <= AREA_BYTES).then_some(len)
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
        bolero::check!().with_type::<Vec<(u16, u8, bool)>>().with_iterations(100).for_each(|steps| {
            let (mut cursor, mut unread) = (BulkCursor::default(), VecDeque::<(u64, usize, usize)>::new());
            for (index, &(len, kind, long_laps)) in steps.iter().cycle().take(600).enumerate() {
                let (is_long, began) = (kind % 8 == 0, cursor.total);
                let len = if is_long { usize::from(len) * 12 } else { usize::from(len) % CHUNK_BYTES } + 1;
                // The reader does as little as lets the payload in.
                let marked = loop {
                    let behind = unread.front().map_or(0, |oldest| began - oldest.0);
                    let marked = match is_long {
                        true => cursor.mark_long(len, behind),
                        false => (behind + len.next_multiple_of(64) as u64 <= MOST_UNREAD)
                            .then(|| cursor.mark(len, long_laps || index % 300 > 100)),
                    };
                    match marked {
                        Some(marked) => break marked,
                        None => _ = unread.pop_front().expect("an empty area has room"),
                    }
                };
                let (offset, placed) = cursor.advance(marked);
                assert!(placed == len && offset + len <= AREA_BYTES);
                assert!(unread.iter().all(|&(_, start, end)| end <= offset || offset + len <= start));
                unread.push_back((began, offset, offset + len));
            }
        });
    }
}
