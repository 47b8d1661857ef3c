//! A channel's numbered frames: those that wait for a path, and those kept in case theirs dies.

use weftline_link::{Head, Span};
use zerocopy::IntoBytes;

#[derive(Debug, Default)]
pub(crate) struct Log {
    /// For each frame: a word of code, word count and length; its head; its payload, padded.
    words: Vec<u64>,
    /// Where the oldest frame kept is, and its number.
    oldest: Cursor,
    /// The same for the first that the lead path has not taken.
    unsent: Cursor,
    /// The number of the next frame.
    next: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Cursor {
    at: usize,
    number: u64,
}

impl Log {
    pub fn push(&mut self, head: Head<'_>, payload: Span<'_>) {
        self.words
            .push(u64::from(head.code) | (head.words.len() as u64) << 16 | (payload.len() as u64) << 32);
        self.words.extend_from_slice(head.words);
        payload.append_to_words(&mut self.words);
        self.next += 1;
    }

    fn frame_at(&self, cursor: Cursor) -> Option<(Head<'_>, Span<'_>, Cursor)> {
        let (&shape, rest) = self.words[cursor.at..].split_first()?;
        let (count, len) = (usize::from((shape >> 16) as u16), (shape >> 32) as usize);
        let after = Cursor { at: cursor.at + 1 + count + len.div_ceil(8), number: cursor.number + 1 };
        Some((
            Head { code: shape as u16, words: &rest[..count] },
            rest[count..].as_bytes()[..len].into(),
            after,
        ))
    }

    /// Offers the unsent frames to `send`, until it refuses one. Returns whether it took any.
    pub fn send_with(&mut self, mut send: impl FnMut(Head<'_>, Span<'_>) -> bool) -> bool {
        let before = self.unsent.number;
        while let Some((head, payload, after)) = self.frame_at(self.unsent) {
            if !send(head, payload) {
                break;
            }
            self.unsent = after;
        }
        self.unsent.number != before
    }

    /// The path has taken every frame, by way of the caller.
    pub fn mark_sent(&mut self) {
        self.unsent = Cursor { at: self.words.len(), number: self.next };
    }

    /// Makes every frame kept unsent again, and returns the first one's number.
    pub fn rewind(&mut self) -> u64 {
        self.unsent = self.oldest;
        self.oldest.number
    }

    /// Drops the frames that have been sent and are numbered below `number`. A replay sends even
    /// those acknowledged meanwhile, since a path's numbers have no gaps.
    pub fn release(&mut self, number: u64) {
        if number >= self.unsent.number {
            self.oldest = self.unsent;
        }
        while self.oldest.number < number.min(self.unsent.number) {
            self.oldest = self.frame_at(self.oldest).expect("it has been sent").2;
        }
        if 2 * self.oldest.at >= self.words.len() {
            self.words.drain(..self.oldest.at);
            self.unsent.at -= std::mem::take(&mut self.oldest.at);
        }
    }

    pub fn next_number(&self) -> u64 {
        self.next
    }

    #[inline]
    pub fn unsent_bytes(&self) -> usize {
        8 * (self.words.len() - self.unsent.at)
    }

    pub fn kept_bytes(&self) -> usize {
        8 * (self.words.len() - self.oldest.at)
    }

    pub fn shrink(&mut self) {
        self.words.shrink_to(512);
    }
}
