//! Where a stream's bytes are kept between a write and the link, and between the link and a read.

use std::collections::VecDeque;

use weftline_link::{Span, SpanMut};

/// Shorter runs of bytes are copied together, and their buffers are not worth keeping.
const SMALL_BYTES: usize = 16 << 10;
/// The most that an endpoint keeps in spare buffers.
const SPARE_BYTES: usize = 4 << 20;

/// Buffers for reuse, since fresh ones of this size cost a page fault for each page.
#[derive(Default)]
pub(crate) struct Pool {
    spare: Vec<Vec<u8>>,
    bytes: usize,
}

impl Pool {
    /// One that `len` bytes fill at least half of, so that a window bounds the memory too.
    fn take(&mut self, len: usize) -> Vec<u8> {
        let found = self.spare.iter().rposition(|spare| (len..=2 * len).contains(&spare.capacity()));
        let spare =
            found.map(|index| self.spare.remove(index)).inspect(|spare| self.bytes -= spare.capacity());
        spare.unwrap_or_else(|| Vec::with_capacity(len))
    }

    /// `len` bytes of anything.
    pub fn room(&mut self, len: usize) -> Vec<u8> {
        let mut room = self.take(len);
        room.resize(len, 0);
        room
    }

    /// No bytes, and room for `len`.
    pub fn empty(&mut self, len: usize) -> Vec<u8> {
        let mut empty = self.take(len);
        empty.clear();
        empty
    }

    pub fn recycle(&mut self, buffer: Vec<u8>) {
        if buffer.capacity() >= SMALL_BYTES {
            self.bytes += buffer.capacity();
            self.spare.push(buffer);
        }
        while self.bytes > SPARE_BYTES {
            self.bytes -= self.spare.remove(0).capacity();
        }
    }
}

/// The bytes that have come and not been read.
#[derive(Default)]
pub(crate) struct Unread {
    /// The last may be empty, and is then kept for the next small run.
    runs: VecDeque<Vec<u8>>,
    /// How much of the first has been read.
    offset: usize,
    len: usize,
}

impl Unread {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Adds the first `len` of `bytes`, taking the vector if they are many.
    #[inline]
    pub fn push(&mut self, bytes: &mut Vec<u8>, len: usize) {
        if len < SMALL_BYTES {
            return self.append(bytes[..len].into());
        }
        self.len += len;
        bytes.truncate(len);
        self.runs.push_back(std::mem::take(bytes));
    }

    /// Adds a copy of a few bytes.
    #[inline]
    pub fn append(&mut self, bytes: Span<'_>) {
        self.len += bytes.len();
        if self.runs.back().is_none_or(|last| last.len() >= SMALL_BYTES) {
            self.runs.push_back(Vec::new());
        }
        self.runs.back_mut().into_iter().for_each(|last| bytes.append_to(last));
    }

    /// Moves as much as fits to `room`, and returns how much that was.
    #[inline]
    pub fn take(&mut self, room: &mut [u8], pool: &mut Pool) -> usize {
        let (wanted, mut done) = (room.len().min(self.len), 0);
        while done < wanted {
            let is_last = self.runs.len() == 1;
            let run = &mut self.runs[0];
            let len = (run.len() - self.offset).min(wanted - done);
            SpanMut::from(&mut room[done..][..len]).copy_from(run[self.offset..].into());
            (done, self.offset) = (done + len, self.offset + len);
            if self.offset == run.len() {
                self.offset = 0;
                if is_last && run.capacity() < SMALL_BYTES {
                    run.clear();
                } else {
                    self.runs.pop_front().into_iter().for_each(|run| pool.recycle(run));
                }
            }
        }
        self.len -= done;
        done
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_pushes_and_takes_give_the_bytes_in_order() {
        const LENS: [usize; 7] = [0, 1, 7, 4096, SMALL_BYTES - 1, SMALL_BYTES, 70_000];
        let (mut unread, mut pool, mut model) = (Unread::default(), Pool::default(), VecDeque::<u8>::new());
        let mut seed = 1u32;
        for step in 0..600 {
            seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let len = LENS[(seed >> 8) as usize % LENS.len()];
            if seed >> 31 == 0 {
                let mut bytes = pool.room(len + 3);
                bytes.iter_mut().enumerate().for_each(|(index, byte)| *byte = (index * 7 + step) as u8);
                model.extend(&bytes[..len]);
                unread.push(&mut bytes, len);
            } else {
                let mut room = vec![0; len];
                let taken = unread.take(&mut room, &mut pool);
                assert_eq!(room[..taken], Vec::from_iter(model.drain(..len.min(model.len()))));
            }
            assert_eq!(unread.is_empty(), model.is_empty());
        }
    }
}
