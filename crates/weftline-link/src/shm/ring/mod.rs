//! Two rings of frames between two processes, one each way, each with one writer.
//!
//! A frame fills whole 32-byte cells and starts with a word that is stored last and holds its
//! position, so flag, head and a small payload share a cache line. A frame near the end runs on into
//! slack, so none is ever split.
//!
//! There is also a pair of lines, the *reply slot*, that the two sides write in turn: whoever last read a frame
//! from it may put the next small frame there in place of its cell. A reply then travels in the line
//! that the request came in, which takes 30% off a round trip (`weftline bench latency`).

mod first_word;
mod slot_use;
#[cfg(test)]
pub(super) mod tests;

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use weftline_sys::memory::prefetch_for_writing;

use self::first_word::FirstWord;
use self::slot_use::SlotUse;
use super::bulk::BulkCursor;
use crate::sync::AtomicU64;
use crate::{Flow, Head, MAX_HEAD_WORDS, MAX_PAYLOAD, Reach, Span, SpanMut};

pub(super) const CELLS: u32 = if cfg!(loom) { 4 } else { 512 };
pub(super) const CELL_BYTES: u32 = 32;
pub(super) const RING_BYTES: u32 = CELLS * CELL_BYTES;
pub(super) const SLOT_WORDS: usize = 16;
/// Only a frame of one line is put in the slot. Between cores that share no cache, the two sides take a second line from
/// each other while it is being written, and it arrives later than in the ring (`weftline bench latency --size 64`).
const MOST_SLOTTED: usize = 64;
const MAX_INLINE: usize = if cfg!(loom) { 0 } else { MAX_PAYLOAD };
/// With a head of one word, a payload of this length fills the reply slot.
const MAX_BRIEF: u64 = if cfg!(loom) { 0 } else { Reach::Line as u64 };
/// The writer asks for the line this far ahead, which the reader still holds from the last lap. One that is
/// further is often taken back by the reader's own prefetching (`weftline bench rate`).
const PREFETCH_BYTES: usize = 192;
/// A frame in the reply slot takes no cell, so a ping-pong touches no line of the rings. It moves the position on
/// by this much, which changes the stamp and not the cell, and is more than is ever unread or unpublished.
const SLOT_STRIDE: u32 = 1 << 15;
/// One ring with its slack.
pub(super) const RING_WORDS: usize = RING_BYTES as usize / 8 + 1 + MAX_HEAD_WORDS + MAX_INLINE / 8;

/// A position counts bytes, which leaves its low bits to name the writer. Zeros are nobody's frame.
fn first_position(start: u32, side: usize) -> u32 {
    start.wrapping_mul(CELL_BYTES) | 2 | side as u32
}

/// The whole cells that a frame with this many head words and inline bytes takes, in bytes.
#[inline(always)]
fn stride(words: usize, inline: usize) -> u32 {
    ((8 + 8 * words + inline) as u32).wrapping_add(CELL_BYTES - 1) & !(CELL_BYTES - 1)
}

/// The position after a frame in the ring.
#[inline(always)]
fn past(position: u32, stride: u32) -> u32 {
    // By a branch, so that the look at the next frame need not wait for this one's line.
    if stride <= CELL_BYTES {
        position.wrapping_add(CELL_BYTES)
    } else {
        std::hint::cold_path();
        position.wrapping_add(stride)
    }
}

/// How much of the ring the frames between two positions have taken, if that is less than two laps.
#[inline(always)]
pub(super) fn ring_bytes_between(earlier: u32, later: u32) -> u32 {
    later.wrapping_sub(earlier) & (SLOT_STRIDE - CELL_BYTES)
}

/// The same, with a cell for each frame in the reply slot.
pub(super) fn traffic_between(earlier: u32, later: u32) -> u32 {
    ring_bytes_between(earlier, later) + later.wrapping_sub(earlier) / SLOT_STRIDE * CELL_BYTES
}

/// Where a frame's payload is.
#[derive(Clone, Copy, Debug)]
pub(super) enum Payload<'a> {
    /// In the frame.
    Inline(Span<'a>),
    /// Next in the bulk area, with this [marked](BulkCursor::mark) length.
    Apart(usize),
}

impl<'a> Payload<'a> {
    /// Its bytes, unless they lie outside the bulk `area`, in which the cursor moves past them.
    #[inline(always)]
    pub fn bytes(self, area: Span<'a>, cursor: &mut BulkCursor) -> Option<Span<'a>> {
        match self {
            Self::Inline(bytes) => Some(bytes),
            Self::Apart(marked) => {
                let (offset, len) = cursor.advance(marked);
                area.get(offset, len)
            }
        }
    }
}

/// The peer wrote a frame that cannot be.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the peer wrote an impossible frame ({0:#018x}) into shared memory")]
pub(super) struct Corrupt(pub u64);

/// The memory of a duplex. Index 0 is what side 0 writes.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub rings: [NonNull<AtomicU64>; 2],
    /// How many bytes of each ring its reader is done with.
    pub consumed: [NonNull<AtomicU64>; 2],
    pub reply_slot: NonNull<AtomicU64>,
}

/// One side's end of both rings.
pub(super) struct Duplex {
    outgoing: NonNull<AtomicU64>,
    incoming: NonNull<AtomicU64>,
    reply_slot: NonNull<AtomicU64>,
    /// The positions of the next frames. They wrap.
    written: u32,
    read: u32,
    /// How far `written` may go without another look at what the peer has consumed.
    limit: u32,
    holds_slot: bool,
    /// The position after our last frame in the reply slot.
    after_slot: u32,
    /// What `written` was when this side last [began to wait](Self::begin_wait).
    written_at_wait: u32,
    slot_use: SlotUse,
    peer_consumed: NonNull<AtomicU64>,
    own_consumed: NonNull<AtomicU64>,
}

// SAFETY: the pointers lead to shared memory, which any thread may use.
unsafe impl Send for Duplex {}

/// The word `index` places after `start`.
///
/// # Safety
/// It lies within the same ring or reply slot, which outlives `'a`.
#[inline(always)]
unsafe fn word<'a>(start: NonNull<AtomicU64>, index: usize) -> &'a AtomicU64 {
    // SAFETY: as the caller says.
    unsafe { start.add(index).as_ref() }
}

/// # Safety
/// `ring` is a ring of the layout.
#[inline(always)]
unsafe fn cell(ring: NonNull<AtomicU64>, position: u32) -> NonNull<AtomicU64> {
    // SAFETY: the masked position is a cell of the ring.
    unsafe { ring.byte_add((position & (RING_BYTES - CELL_BYTES)) as usize / 8 * size_of::<AtomicU64>()) }
}

impl Duplex {
    /// `start` is the first cell of both rings, and the `consumed` words hold it in bytes.
    ///
    /// # Safety
    /// The layout's parts have the sizes above and outlive the duplex.
    pub unsafe fn new(layout: Layout, side: usize, start: u32) -> Self {
        Self {
            outgoing: layout.rings[side],
            incoming: layout.rings[1 - side],
            reply_slot: layout.reply_slot,
            written: first_position(start, side),
            read: first_position(start, 1 - side),
            limit: first_position(start, side),
            holds_slot: side == 0,
            after_slot: 0,
            written_at_wait: first_position(start, side),
            slot_use: SlotUse::default(),
            peer_consumed: layout.consumed[side],
            own_consumed: layout.consumed[1 - side],
        }
    }

    /// Whether a frame with this many head words and inline bytes fits now.
    #[inline(always)]
    pub fn has_room(&mut self, words: usize, inline: usize) -> bool {
        if self.limit.wrapping_sub(self.written) >= stride(words, inline) {
            return true;
        }
        std::hint::cold_path();
        // SAFETY: it is a word of the layout. Pairs with the Release in `publish_consumed`.
        let consumed = unsafe { word(self.peer_consumed, 0) }.load(Acquire) as u32;
        let unread = ring_bytes_between(consumed, self.written);
        // One cell stays free for `push` to clear. A peer that claims too much gets no room.
        let room = (RING_BYTES - CELL_BYTES).saturating_sub(unread);
        self.limit = self.written.wrapping_add(room);
        room >= stride(words, inline)
    }

    /// Publishes a frame, or returns `false` if there is no room.
    #[inline(always)]
    pub fn push(&mut self, head: Head<'_>, payload: Payload<'_>) -> bool {
        let inline = if let Payload::Inline(bytes) = payload { bytes } else { Span::EMPTY };
        let count = head.words.len();
        assert!(count <= MAX_HEAD_WORDS && inline.len() <= MAX_INLINE);
        let position = self.written;
        let (frame, next_position);
        if self.holds_slot && 8 + 8 * count + inline.len() <= MOST_SLOTTED && self.slot_use.is_due() {
            (frame, next_position, self.holds_slot) =
                (self.reply_slot, position.wrapping_add(SLOT_STRIDE), false);
            self.limit = self.limit.wrapping_add(SLOT_STRIDE);
            if std::mem::replace(&mut self.after_slot, next_position) != position {
                std::hint::cold_path();
                self.slot_use.note_break();
                self.prepare_for_burst();
            } else {
                self.slot_use.note_run();
            }
        } else if self.has_room(count, inline.len()) {
            let stride = stride(count, inline.len());
            // SAFETY: it is a ring of the layout.
            frame = unsafe { cell(self.outgoing, position) };
            next_position = position.wrapping_add(stride);
            // A brief frame asks for two lines, and a longer one for as many as it fills.
            let more = if inline.len() <= MAX_BRIEF as usize { 1 } else { stride as usize / 64 };
            let start = frame.as_ptr().cast::<u8>();
            prefetch_for_writing::<PREFETCH_BYTES>(start);
            for line in 0..more {
                prefetch_for_writing::<{ PREFETCH_BYTES + 64 }>(start.wrapping_add(64 * line));
            }
        } else {
            return false;
        }
        self.written = next_position;

        // The reader looks at the next cell next, where old bytes might pass for its frame.
        // SAFETY: it is a cell of our ring.
        let next = unsafe { word(cell(self.outgoing, next_position), 0) };
        if FirstWord(next.load(Relaxed)).is_at(next_position) {
            std::hint::cold_path();
            next.store(0, Relaxed);
        }

        for (index, &value) in head.words.iter().enumerate() {
            // SAFETY: the frame fits the reply slot, or by the assertion the ring and its slack.
            unsafe { word(frame, 1 + index) }.store(value, Relaxed);
        }
        // SAFETY: as above, and the reader leaves these bytes alone until the store below.
        unsafe { SpanMut::from_raw(frame.add(1 + count).as_ptr().cast(), inline.len()) }.copy_from(inline);
        // SAFETY: it is the frame's first word. Pairs with the Acquires in `peek`.
        unsafe { word(frame, 0) }.store(FirstWord::new(position, head, payload).0, Release);
        true
    }

    /// Frames followed the last one in the slot, so some will follow this. The reader has taken their first lines
    /// back while it waited.
    #[inline(always)]
    fn prepare_for_burst(&self) {
        // SAFETY: it is a ring of the layout.
        let start = unsafe { cell(self.outgoing, self.written) }.as_ptr().cast::<u8>();
        for at in (0..=PREFETCH_BYTES).step_by(64) {
            prefetch_for_writing::<0>(start.wrapping_add(at));
        }
    }

    /// The next frame's place and first word, and whether that is the reply slot, if it has come.
    #[inline(always)]
    fn peek(&self) -> Option<(NonNull<AtomicU64>, FirstWord, bool)> {
        if !self.holds_slot {
            // SAFETY: it is the slot's first word. Pairs with the Release in `push`.
            let first = FirstWord(unsafe { word(self.reply_slot, 0) }.load(Acquire));
            if first.is_at(self.read) {
                return Some((self.reply_slot, first, true));
            }
        }
        // SAFETY: it is a ring of the layout.
        let in_ring = unsafe { cell(self.incoming, self.read) };
        // SAFETY: it is a cell's first word. Pairs with the same Release.
        let first = FirstWord(unsafe { word(in_ring, 0) }.load(Acquire));
        first.is_at(self.read).then_some((in_ring, first, false))
    }

    /// Moves past a frame.
    #[inline(always)]
    fn pass(&mut self, in_slot: bool, stride: u32) {
        if in_slot {
            (self.read, self.holds_slot) = (self.read.wrapping_add(SLOT_STRIDE), true);
        } else {
            self.read = past(self.read, stride);
        }
    }

    /// Whether the next frame may come in the reply slot, and the ring has neither it nor the one that would
    /// follow. It leaves the slot's line alone.
    #[inline(always)]
    pub fn awaits_slot(&self) -> bool {
        // SAFETY: it is the first word of a cell of the ring.
        let in_ring = || unsafe { word(cell(self.incoming, self.read), 0) }.load(Relaxed);
        !self.holds_slot && !(in_ring() as u32 ^ self.read).is_multiple_of(SLOT_STRIDE)
    }

    #[inline(always)]
    pub fn has_just_written(&self) -> bool {
        self.written != self.written_at_wait
    }

    /// Returns whether our last frame took the reply slot, and we [await](Self::awaits_slot) that.
    #[inline(always)]
    pub fn begin_wait(&mut self) -> bool {
        self.written_at_wait = self.written;
        self.written == self.after_slot && self.awaits_slot()
    }

    /// As [`Self::has_frame`]. It runs `meanwhile` once it has asked for the lines, and before it needs them.
    #[inline(always)]
    pub fn has_frame_with(&self, meanwhile: impl FnOnce()) -> bool {
        // SAFETY: they are the first words of the slot and of a cell of the ring.
        let load = |frame| FirstWord(unsafe { word(frame, 0) }.load(Relaxed));
        // SAFETY: it is a ring of the layout.
        let in_ring = load(unsafe { cell(self.incoming, self.read) });
        let in_slot = if self.holds_slot { in_ring } else { load(self.reply_slot) };
        meanwhile();
        in_slot.is_at(self.read) || in_ring.is_at(self.read)
    }

    /// Whether `pop` would find something.
    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.peek().is_some()
    }

    /// Whether that has its payload in the bulk area.
    #[inline(always)]
    pub fn next_is_apart(&self) -> Option<bool> {
        self.peek().map(|(_, first, _)| first.is_apart())
    }

    /// Shows `take` the next frame, if it has come, has a head of one word or two, and would fit the reply
    /// slot. It is gone if that makes something of it.
    #[inline(always)]
    pub fn pop_brief<T>(&mut self, take: impl FnOnce(Head<'_>, Span<'_>) -> Option<T>) -> Option<T> {
        let (frame, first, in_slot) = self.peek()?;
        // SAFETY: each use follows a check of the length against the slot, which is less than the slack.
        let load = |index: usize| unsafe { word(frame, 1 + index) }.load(Relaxed);
        // SAFETY: as above. The borrow keeps it mapped.
        let payload = |words: usize, len: u64| unsafe {
            Span::from_raw(frame.add(1 + words).as_ptr().cast(), len as usize)
        };
        let (taken, stride) = if first.shape() <= MAX_BRIEF {
            let len = first.shape();
            (take(Head { code: first.code(), words: &[load(0)] }, payload(1, len))?, stride(1, len as usize))
        } else {
            std::hint::cold_path();
            let len = Some(first.shape() ^ FirstWord::TWO_WORDS).filter(|&len| len + 8 <= MAX_BRIEF)?;
            let words = [load(0), load(1)];
            (take(Head { code: first.code(), words: &words }, payload(2, len))?, stride(2, len as usize))
        };
        self.pass(in_slot, stride);
        Some(taken)
    }

    /// Shows `take` frame after frame, while they are in the ring and of the commonest shape: brief, with this code
    /// and a head of one word. It pauses if `take` does, or declines one.
    #[inline(always)]
    pub fn pop_briefs(
        &mut self,
        code: u16,
        take: &mut impl FnMut(Head<'_>, Span<'_>) -> Option<Flow>,
    ) -> Flow {
        // Copies, which can live in registers.
        let (ring, mut read, mut flow) = (self.incoming, self.read, Flow::Continue);
        while flow == Flow::Continue {
            // SAFETY: it is a ring of the layout.
            let frame = unsafe { cell(ring, read) };
            // SAFETY: it is a cell's first word. Pairs with the Release in `push`.
            let first = FirstWord(unsafe { word(frame, 0) }.load(Acquire));
            if !first.is_at_with(read, code) {
                break;
            }
            let len = first.shape();
            // SAFETY: it lies in the cell.
            let head = Head { code, words: &[unsafe { word(frame, 1) }.load(Relaxed)] };
            // SAFETY: each use follows a check of the length against the slack. The borrow keeps it mapped.
            let payload = || unsafe { Span::from_raw(frame.add(2).as_ptr().cast(), len as usize) };
            // There are two calls, so that the first needs no test of the length for its copy or its stride.
            let (taken, stride) = if (8..=16).contains(&len) {
                (take(head, payload()), CELL_BYTES)
            } else if len <= MAX_BRIEF {
                std::hint::cold_path();
                (take(head, payload()), stride(1, len as usize))
            } else {
                break;
            };
            let Some(taken) = taken else {
                flow = Flow::Pause;
                break;
            };
            (read, flow) = (past(read, stride), taken);
        }
        self.read = read;
        flow
    }

    /// As [`Self::pop_brief`], for a frame of any shape.
    #[inline(always)]
    pub fn pop<T>(
        &mut self,
        take: impl FnOnce(Head<'_>, Payload<'_>) -> Option<T>,
    ) -> Result<Option<T>, Corrupt> {
        let Some((frame, first, in_slot)) = self.peek() else { return Ok(None) };
        let (count, len) = (first.word_count(), first.len());
        let inline = if first.is_apart() { 0 } else { len };
        let stride = stride(count, inline);
        if inline > MAX_INLINE || (in_slot && stride as usize > 8 * SLOT_WORDS) {
            return Err(Corrupt(first.0));
        }
        // The peer could change the head while it is being checked, so take a copy. Most have one
        // word or two, which every cell holds.
        let mut words = [0; MAX_HEAD_WORDS];
        // SAFETY: the first two lie in the cell; the rest were checked against the slot or the slack.
        let load = |index: usize| unsafe { word(frame, 1 + index) }.load(Relaxed);
        (words[0], words[1]) = (load(0), load(1));
        if count > 2 {
            (2..count).for_each(|index| words[index] = load(index));
        }
        let payload = if first.is_apart() {
            Payload::Apart(len)
        } else {
            // SAFETY: the length was checked above, and the borrow of `self` keeps it mapped.
            Payload::Inline(unsafe { Span::from_raw(frame.add(1 + count).as_ptr().cast(), len) })
        };
        let taken = take(Head { code: first.code(), words: &words[..count] }, payload);
        if taken.is_some() {
            self.pass(in_slot, stride);
        }
        Ok(taken)
    }

    /// Grows with each frame. It wraps.
    #[inline(always)]
    pub fn read_position(&self) -> u32 {
        self.read
    }

    /// Lets the peer reuse the cells read so far.
    pub fn publish_consumed(&self) {
        // SAFETY: it is a word of the layout. Pairs with the Acquire in `has_room`.
        unsafe { word(self.own_consumed, 0) }.store((self.read & !(CELL_BYTES - 1)).into(), Release);
    }
}
