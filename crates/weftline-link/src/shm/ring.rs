//! Two rings of frames between two processes, one each way, each with one writer.
//!
//! A frame fills whole 32-byte cells and starts with a word that is stored last and holds its
//! position, so flag, head and a small payload share a cache line. A frame near the end runs on into
//! slack, so none is ever split.
//!
//! There is also a pair of lines, the *reply slot*, that the two sides write in turn: whoever last read a frame
//! from it may put the next small frame there in place of its cell. A reply then travels in the line
//! that the request came in, which takes 30% off a round trip (`weftline bench latency`).

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use weftline_sys::memory::prefetch_for_writing;

use crate::sync::AtomicU64;
use crate::{Flow, Head, MAX_HEAD_WORDS, MAX_PAYLOAD, Reach, Span, SpanMut};

pub(super) const CELLS: u32 = if cfg!(loom) { 4 } else { 512 };
pub(super) const CELL_BYTES: u32 = 32;
pub(super) const RING_BYTES: u32 = CELLS * CELL_BYTES;
pub(super) const SLOT_WORDS: usize = 16;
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
pub(super) const MAX_APART: usize = (1 << 22) - 1;

/// A frame's first word: its stamp in bits 0..16, its code in 16..32, and its shape above.
///
/// The stamp is the low bits of the writer's position. The shape has the length in bits 0..22, "the payload
/// is in the bulk area" in 22, and from 23 the count of head words with its lowest bit flipped. So the
/// shape of the commonest frame is its length, and one comparison checks all of it.
#[derive(Clone, Copy)]
struct FirstWord(u64);

impl FirstWord {
    const APART: u64 = 1 << 22;
    const TWO_WORDS: u64 = (2 ^ 1) << 23;

    #[inline(always)]
    fn new(position: u32, head: Head<'_>, payload: Payload<'_>) -> Self {
        let len = match payload {
            Payload::Inline(bytes) => bytes.len() as u64,
            Payload::Apart(len) => len as u64 | Self::APART,
        };
        let shape = len | (head.words.len() as u64 ^ 1) << 23;
        Self(u64::from(position as u16) | u64::from(head.code) << 16 | shape << 32)
    }

    #[inline(always)]
    fn is_at(self, position: u32) -> bool {
        self.0 as u16 == position as u16
    }

    #[inline(always)]
    fn is_at_with(self, position: u32, code: u16) -> bool {
        self.0 as u32 == u32::from(position as u16) | u32::from(code) << 16
    }

    #[inline(always)]
    fn code(self) -> u16 {
        (self.0 >> 16) as u16
    }

    #[inline(always)]
    fn shape(self) -> u64 {
        self.0 >> 32
    }

    #[inline(always)]
    fn len(self) -> usize {
        self.shape() as usize & MAX_APART
    }

    #[inline(always)]
    fn is_apart(self) -> bool {
        self.shape() & Self::APART != 0
    }

    #[inline(always)]
    fn word_count(self) -> usize {
        (self.shape() >> 23 & 7 ^ 1) as usize
    }
}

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
    /// Next in the bulk area, with this [marked](super::bulk::BulkCursor::mark) length.
    Apart(usize),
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
    /// What that was when last [asked](Self::begins_to_await_slot).
    awaited: u32,
    slot_use: SlotUse,
    peer_consumed: NonNull<AtomicU64>,
    own_consumed: NonNull<AtomicU64>,
}

/// The reply slot slows two sides that send at the same time, by a sixth in a halo exchange. Each then has it for only
/// every other frame, and leaves it alone for a while.
#[derive(Default)]
struct SlotUse {
    /// How many of our frames in the slot, in a row, have followed one in the ring.
    breaks: u8,
    /// How many frames that could take the slot are still to take the ring.
    rest: u8,
}

impl SlotUse {
    const MOST_BREAKS: u8 = 3;
    const REST: u8 = 128;

    #[inline(always)]
    fn is_due(&mut self) -> bool {
        if self.rest == 0 {
            return true;
        }
        self.rest -= 1;
        false
    }

    #[inline(always)]
    fn note_break(&mut self) {
        self.breaks += 1;
        if self.breaks == Self::MOST_BREAKS {
            *self = Self { breaks: 0, rest: Self::REST };
        }
    }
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
            awaited: 0,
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
        if self.holds_slot && 8 + 8 * count + inline.len() <= 8 * SLOT_WORDS && self.slot_use.is_due() {
            (frame, next_position, self.holds_slot) =
                (self.reply_slot, position.wrapping_add(SLOT_STRIDE), false);
            self.limit = self.limit.wrapping_add(SLOT_STRIDE);
            if std::mem::replace(&mut self.after_slot, next_position) != position {
                std::hint::cold_path();
                self.slot_use.note_break();
                self.prepare_for_burst();
            } else {
                self.slot_use.breaks = 0;
            }
        } else if self.has_room(count, inline.len()) {
            let stride = stride(count, inline.len());
            // SAFETY: it is a ring of the layout.
            frame = unsafe { cell(self.outgoing, position) };
            next_position = position.wrapping_add(stride);
            // A frame that fits the reply slot's lines asks for as many.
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

    /// The same, only the first time that it is asked after we have written the slot.
    #[inline(always)]
    pub fn begins_to_await_slot(&mut self) -> bool {
        std::mem::replace(&mut self.awaited, self.after_slot) != self.after_slot && self.awaits_slot()
    }

    /// Asks for the reply slot's second line, so that it comes together with the first. It costs nothing unless
    /// the peer has written that line.
    #[inline(always)]
    pub fn prefetch_slot(&self) {
        if !self.holds_slot {
            // SAFETY: it is a word of the slot.
            std::hint::black_box(unsafe { word(self.reply_slot, SLOT_WORDS / 2) }.load(Relaxed));
        }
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

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Both ends, over memory that is never freed.
    pub fn ends(start: u32) -> [Duplex; 2] {
        let words = |count: usize, value: u64| {
            NonNull::from(Vec::from_iter((0..count).map(|_| AtomicU64::new(value))).leak()).cast()
        };
        let layout = Layout {
            rings: [words(RING_WORDS, 0), words(RING_WORDS, 0)],
            consumed: [0; 2].map(|_| words(1, start.wrapping_mul(CELL_BYTES).into())),
            reply_slot: words(SLOT_WORDS, 0),
        };
        // SAFETY: the parts have the right sizes, and are leaked.
        [0, 1].map(|side| unsafe { Duplex::new(layout, side, start) })
    }

    pub fn push_number(end: &mut Duplex, number: u64) -> bool {
        end.push(Head { code: 1, words: &[number] }, Payload::Inline(Span::EMPTY))
    }

    pub fn pop_number(end: &mut Duplex) -> Option<u64> {
        end.pop_brief(|head, _| Some(head.words[0]))
    }

    #[cfg(not(loom))]
    #[test]
    fn generated_traffic_matches_a_queue() {
        use std::collections::VecDeque;
        bolero::check!().with_type::<(u16, Vec<(bool, u8, u16)>)>().with_iterations(300).for_each(
            |(back, steps)| {
                let mut ends = ends(0u32.wrapping_sub(u32::from(*back) % 2000));
                let mut model = [VecDeque::new(), VecDeque::new()];
                for (number, &(side, kind, len)) in steps.iter().cycle().take(2000).enumerate() {
                    let side = usize::from(side);
                    if kind % 2 == 0 {
                        let words = vec![number as u64; usize::from(kind / 2) % 8];
                        let payload =
                            vec![number as u8; (usize::from(len) % (MAX_PAYLOAD + 1)) >> (kind % 11)];
                        if ends[side]
                            .push(Head { code: len, words: &words }, Payload::Inline(payload[..].into()))
                        {
                            model[side].push_back((len, words, payload));
                        } else {
                            assert!(!model[side].is_empty(), "an empty ring refused a frame");
                        }
                    } else {
                        let copy = |head: Head<'_>, bytes: Span<'_>| {
                            Some((head.code, head.words.to_vec(), bytes.to_vec()))
                        };
                        // A frame that is declined stays.
                        assert_eq!(ends[side].pop_brief(|_, _| None::<()>), None);
                        assert_eq!(ends[side].pop(|_, _| None::<()>), Ok(None));
                        let got = match ends[side].pop_brief(copy) {
                            None => ends[side].pop(|head, payload| match payload {
                                Payload::Inline(bytes) => copy(head, bytes),
                                Payload::Apart(_) => unreachable!(),
                            }),
                            brief => Ok(brief),
                        };
                        assert_eq!(got, Ok(model[1 - side].pop_front()));
                        ends[side].publish_consumed();
                    }
                }
            },
        );
    }

    #[cfg(not(loom))]
    #[test]
    fn old_payload_is_never_taken_for_a_frame() {
        let [mut writer, mut reader] = ends(0);
        // The payload's last word starts cell 2, and looks like the frame due there one lap later.
        let forged = u64::from(first_position(CELLS + 2, 0)).to_le_bytes().repeat(8);
        assert!(writer.push(Head { code: 1, words: &[] }, Payload::Inline(forged[..].into())));
        assert_eq!(reader.pop(|_, _| Some(())), Ok(Some(())));
        for number in 0..2 * u64::from(CELLS) {
            reader.publish_consumed();
            assert!(push_number(&mut writer, number));
            assert_eq!(pop_number(&mut reader), Some(number));
            assert!(!reader.has_frame());
        }
    }

    #[cfg(not(loom))]
    #[test]
    fn reply_slot_rests_while_both_sides_send_and_serves_a_ping_pong_again() {
        let mut ends = ends(0);
        let mut in_slot = |both_at_once: bool| {
            let before = ends[0].read.wrapping_add(ends[1].read);
            for _ in 0..1000 {
                for [pushes, side] in if both_at_once {
                    [[1, 0], [1, 1], [0, 0], [0, 1]]
                } else {
                    [[1, 0], [0, 1], [1, 1], [0, 0]]
                } {
                    assert!(if pushes == 1 {
                        push_number(&mut ends[side], 7)
                    } else {
                        pop_number(&mut ends[side]) == Some(7)
                    });
                    ends[side].publish_consumed();
                }
            }
            ends[0].read.wrapping_add(ends[1].read).wrapping_sub(before) / SLOT_STRIDE
        };
        assert_eq!(in_slot(false), 2000);
        assert!(in_slot(true) < 50);
        assert!(in_slot(false) > 1700);
        assert_eq!(in_slot(false), 2000);
    }

    #[cfg(not(loom))]
    #[test]
    fn impossible_length_is_an_error() {
        let [writer, mut reader] = ends(0);
        let first = u64::from(first_position(0, 0)) | (MAX_PAYLOAD as u64 + 1) << 32;
        // SAFETY: it is the ring's first word.
        unsafe { word(writer.outgoing, 0) }.store(first, Relaxed);
        assert_eq!(reader.pop(|_, _| Some(())), Err(Corrupt(first)));
    }

    #[cfg(loom)]
    #[test]
    fn loom_frames_arrive_whole_and_in_order_across_a_wrap() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(2);
        model.check(|| {
            let [mut writer, mut reader] = ends(u32::MAX - 1);
            let writing = loom::thread::spawn(move || {
                for number in 1..=6 {
                    while !push_number(&mut writer, number) {
                        loom::thread::yield_now();
                    }
                }
            });
            for number in 1..=6 {
                assert_eq!(await_number(&mut reader), number);
                reader.publish_consumed();
            }
            writing.join().unwrap();
        });
    }

    #[cfg(loom)]
    #[test]
    fn loom_reply_slot_passes_back_and_forth() {
        loom::model(|| {
            let [mut asker, mut answerer] = ends(0);
            let answering = loom::thread::spawn(move || {
                for _ in 0..2 {
                    let question = await_number(&mut answerer);
                    assert!(push_number(&mut answerer, question + 10));
                }
            });
            for question in 1..=2 {
                assert!(push_number(&mut asker, question));
                assert_eq!(await_number(&mut asker), question + 10);
            }
            answering.join().unwrap();
        });
    }

    #[cfg(loom)]
    fn await_number(end: &mut Duplex) -> u64 {
        loop {
            match pop_number(end) {
                Some(number) => return number,
                None => loom::thread::yield_now(),
            }
        }
    }
}
