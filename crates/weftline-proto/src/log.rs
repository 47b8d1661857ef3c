//! A channel's numbered frames: those that wait for a path, and those kept in case theirs dies.
//!
//! Frames lie in blocks, which are released whole: an acknowledgement neither moves nor reads one. So a
//! replay may begin with frames that the peer has acknowledged, and it drops those by their numbers.

use std::collections::VecDeque;

use weftline_link::{Head, InPlaceLink, MAX_HEAD_WORDS, MAX_PAYLOAD, PathId, Span, packet};

/// Eight of the longest frames.
const BLOCK_WORDS: usize = 8 * (2 + MAX_HEAD_WORDS + MAX_PAYLOAD / 8);
/// An empty log keeps no more room than this, which serves short messages between two acknowledgements.
const IDLE_WORDS: usize = 512;
/// Enough for a few peers at full speed.
const POOLED_BLOCKS: usize = 64;
/// Once all logs together hold this much, longer messages wait in their own buffers.
const CROWDED_WORDS: usize = (16 << 20) / 8;

/// The memory of all an endpoint's logs.
#[derive(Debug, Default)]
pub(crate) struct LogPool {
    spare: Vec<Vec<u64>>,
    borrowed_words: usize,
}

impl LogPool {
    pub fn is_crowded(&self) -> bool {
        self.borrowed_words > CROWDED_WORDS
    }

    /// Room for at least `words`. It is a whole block while those are plentiful.
    fn borrow(&mut self, words: usize) -> Vec<u64> {
        let whole = words > IDLE_WORDS && self.borrowed_words < POOLED_BLOCKS * BLOCK_WORDS;
        let words = if whole { BLOCK_WORDS } else { words.next_power_of_two().min(BLOCK_WORDS) };
        let spare = self.spare.pop_if(|_| words == BLOCK_WORDS);
        let room = spare.unwrap_or_else(|| Vec::with_capacity(words));
        self.borrowed_words += room.capacity();
        room
    }

    fn take_back(&mut self, mut room: Vec<u64>) {
        self.borrowed_words -= room.capacity();
        if room.capacity() == BLOCK_WORDS && self.spare.len() < POOLED_BLOCKS {
            room.clear();
            self.spare.push(room);
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Log {
    /// The block being filled, with frames as in [`packet`].
    open: Vec<u64>,
    /// The short room that `open` has outgrown, for when the log is empty again.
    outgrown: Vec<u64>,
    /// The blocks before it, each with the number of the frame after its last.
    full: VecDeque<(Vec<u64>, u64)>,
    full_words: usize,
    /// The numbers of the oldest frame kept, and of the next.
    oldest: u64,
    next: u64,
    /// The first frame that the active path has not taken, if `unsent_words` says that there is one.
    unsent: Cursor,
    unsent_words: usize,
}

#[derive(Clone, Copy, Debug, Default)]
struct Cursor {
    /// An index into `full`, or one past it for `open`.
    block: usize,
    at: usize,
    number: u64,
}

impl Log {
    /// Adds a frame that the active path has taken, as it has every earlier one. Returns its size in words.
    #[inline(always)]
    pub fn push_sent(&mut self, pool: &mut LogPool, head: Head<'_>, payload: Span<'_>) -> usize {
        let words = packet::words_of(head, payload.len());
        while packet::append(&mut self.open, 0, head, payload).is_none() {
            self.make_room(pool, words);
        }
        self.next += 1;
        words
    }

    /// Adds a frame and has an adapter [send it](InPlaceLink::send_packet) from here, or does neither.
    #[inline(always)]
    pub fn push_packet(
        &mut self,
        links: &mut impl InPlaceLink,
        path: PathId,
        frame: (Head<'_>, Span<'_>),
    ) -> bool {
        let sent = links.send_packet(path, frame, Some(&mut self.open));
        if sent {
            self.next += 1;
        }
        sent
    }

    pub fn push_unsent(&mut self, pool: &mut LogPool, head: Head<'_>, payload: Span<'_>) {
        let words = self.push_sent(pool, head, payload);
        if self.unsent_words == 0 {
            self.unsent =
                Cursor { block: self.full.len(), at: self.open.len() - words, number: self.next - 1 };
        }
        self.unsent_words += words;
    }

    #[cold]
    fn make_room(&mut self, pool: &mut LogPool, words: usize) {
        let needed = self.open.len() + words;
        let mut old = std::mem::replace(&mut self.open, pool.borrow(needed));
        if needed > BLOCK_WORDS {
            self.full_words += old.len();
            self.full.push_back((old, self.next));
        } else {
            self.open.extend_from_slice(&old);
            if old.capacity() <= IDLE_WORDS && self.open.capacity() > IDLE_WORDS {
                old.clear();
                std::mem::swap(&mut old, &mut self.outgrown);
            }
            pool.take_back(old);
        }
    }

    /// Offers the unsent frames to `send`, until it refuses one. Returns whether it took any.
    pub fn send_with(&mut self, mut send: impl FnMut(Head<'_>, Span<'_>) -> bool) -> bool {
        let before = self.unsent_words;
        while self.unsent_words > 0 {
            let Cursor { block, at, number } = self.unsent;
            let words = self.full.get(block).map_or(&self.open, |(words, _)| words);
            let Some((head, payload, size)) = packet::first(&words[at..]) else {
                self.unsent = Cursor { block: block + 1, at: 0, number };
                continue;
            };
            if !send(head, payload) {
                break;
            }
            self.unsent = Cursor { block, at: at + size, number: number + 1 };
            self.unsent_words -= size;
        }
        self.unsent_words != before
    }

    /// The number of the first frame that the active path has not taken.
    pub fn first_unsent(&self) -> u64 {
        if self.unsent_words > 0 { self.unsent.number } else { self.next }
    }

    /// Makes every frame kept unsent again, and returns the first one's number.
    pub fn rewind(&mut self) -> u64 {
        self.unsent = Cursor { block: 0, at: 0, number: self.oldest };
        self.unsent_words = self.full_words + self.open.len();
        self.oldest
    }

    /// Drops the blocks whose frames have all been sent and are numbered below `number`. A replay
    /// sends even those acknowledged meanwhile, since a path's numbers have no gaps.
    pub fn release(&mut self, pool: &mut LogPool, number: u64) {
        let replaying = self.unsent_words > 0;
        let number = number.min(if replaying { self.unsent.number } else { self.next });
        while let Some((words, end)) = self.full.pop_front_if(|(_, end)| *end <= number) {
            (self.oldest, self.full_words) = (end, self.full_words - words.len());
            pool.take_back(words);
            // A cursor in this block was at its end.
            match self.unsent.block.checked_sub(1) {
                Some(block) => self.unsent.block = block,
                None => self.unsent.at = 0,
            }
        }
        if number == self.next {
            self.oldest = number;
            self.open.clear();
            if self.open.capacity() > IDLE_WORDS {
                pool.take_back(std::mem::replace(&mut self.open, std::mem::take(&mut self.outgrown)));
            }
        }
    }

    /// Gives all its memory back, for a channel that has ended.
    pub fn discard(self, pool: &mut LogPool) {
        for (words, _) in self.full {
            pool.take_back(words);
        }
        pool.take_back(self.open);
        pool.take_back(self.outgrown);
    }

    pub fn next_number(&self) -> u64 {
        self.next
    }

    #[inline]
    pub fn unsent_bytes(&self) -> usize {
        8 * self.unsent_words
    }

    #[inline]
    pub fn kept_bytes(&self) -> usize {
        8 * (self.full_words + self.open.len())
    }
}
