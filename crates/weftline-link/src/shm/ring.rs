//! Two rings of frames between two processes, one each way, each with one writer.
//!
//! A frame fills whole 32-byte cells and starts with a word that is stored last and holds its
//! position, so flag, head and a small payload share a cache line. A frame near the end runs on into
//! slack, so none is ever split.
//!
//! There is also one line, the *baton*, that the two sides write in turn: whoever last read a frame
//! from it may put the next small frame there in place of its cell. A reply then travels in the line
//! that the request came in, which takes 30% off a round trip (`weftline bench latency`).

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::AtomicU64;
use crate::{Brief, Glance, Head, MAX_HEAD_WORDS, MAX_PAYLOAD, Span, SpanMut};

pub(super) const CELLS: u32 = if cfg!(loom) { 4 } else { 512 };
const CELL_WORDS: usize = 4;
const CELL_BYTES: usize = 8 * CELL_WORDS;
pub(super) const BATON_WORDS: usize = 8;
const MAX_INLINE: usize = if cfg!(loom) { 0 } else { MAX_PAYLOAD };
/// One ring with its slack.
pub(super) const RING_WORDS: usize = CELLS as usize * CELL_WORDS + 1 + MAX_HEAD_WORDS + MAX_INLINE / 8;

// A frame's first word: position in bits 0..24, writer's side in 24, "always set" in 25 (so that zeros
// are no frame), "payload is elsewhere" in 26, head words in 27..30, length in 30..48, code in 48..64.
const POSITION_MASK: u32 = (1 << 24) - 1;
const STAMP_MASK: u64 = (1 << 26) - 1;
const APART: u64 = 1 << 26;
pub(super) const MAX_APART: usize = (1 << 18) - 1;

fn side_mark(side: usize) -> u32 {
    (2 | side as u32) << 24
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
    /// How many of each ring's cells its reader is done with.
    pub consumed: [NonNull<AtomicU64>; 2],
    pub baton: NonNull<AtomicU64>,
}

/// One side's end of both rings.
pub(super) struct Duplex {
    outgoing: NonNull<AtomicU64>,
    incoming: NonNull<AtomicU64>,
    baton: NonNull<AtomicU64>,
    /// Cells written and read so far. They wrap.
    written: u32,
    read: u32,
    /// `written` may reach this without another look at what the peer has consumed.
    write_limit: u32,
    own_mark: u32,
    peer_mark: u32,
    holds_baton: bool,
    passed_baton: bool,
    peer_consumed: NonNull<AtomicU64>,
    own_consumed: NonNull<AtomicU64>,
}

// SAFETY: the pointers lead to shared memory, which any thread may use.
unsafe impl Send for Duplex {}

/// The word `index` places after `start`.
///
/// # Safety
/// It lies within the same ring or baton, which outlives `'a`.
#[inline(always)]
unsafe fn word<'a>(start: NonNull<AtomicU64>, index: usize) -> &'a AtomicU64 {
    // SAFETY: as the caller says.
    unsafe { start.add(index).as_ref() }
}

/// # Safety
/// `ring` is a ring of the layout.
#[inline(always)]
unsafe fn cell(ring: NonNull<AtomicU64>, position: u32) -> NonNull<AtomicU64> {
    // SAFETY: the remainder is a cell of the ring.
    unsafe { ring.add((position % CELLS) as usize * CELL_WORDS) }
}

impl Duplex {
    /// `start` is the first position in both rings, and what the `consumed` words hold.
    ///
    /// # Safety
    /// The layout's parts have the sizes above and outlive the duplex.
    pub unsafe fn new(layout: Layout, side: usize, start: u32) -> Self {
        Self {
            outgoing: layout.rings[side],
            incoming: layout.rings[1 - side],
            baton: layout.baton,
            written: start,
            read: start,
            write_limit: start.wrapping_add(CELLS - 1),
            own_mark: side_mark(side),
            peer_mark: side_mark(1 - side),
            holds_baton: side == 0,
            passed_baton: false,
            peer_consumed: layout.consumed[side],
            own_consumed: layout.consumed[1 - side],
        }
    }

    /// Whether a frame with this many head words and inline bytes fits now.
    #[inline(always)]
    pub fn has_room(&mut self, words: usize, inline: usize) -> bool {
        let cells = (8 + 8 * words + inline).div_ceil(CELL_BYTES) as u32;
        self.write_limit.wrapping_sub(self.written) >= cells || self.reload_room() >= cells
    }

    #[cold]
    fn reload_room(&mut self) -> u32 {
        // SAFETY: it is a word of the layout. Pairs with the Release in `publish_consumed`.
        let consumed = unsafe { word(self.peer_consumed, 0) }.load(Acquire) as u32;
        // One cell stays free for `push` to clear. A peer that claims too much gets no room.
        if self.written.wrapping_sub(consumed) < CELLS {
            self.write_limit = consumed.wrapping_add(CELLS - 1);
        }
        self.write_limit.wrapping_sub(self.written)
    }

    /// Publishes a frame, or returns `false` if there is no room.
    #[inline(always)]
    pub fn push(&mut self, head: Head<'_>, payload: Payload<'_>) -> bool {
        let (inline, shape) = match payload {
            Payload::Inline(bytes) => (bytes, (bytes.len() as u64) << 30),
            Payload::Apart(len) => (Span::EMPTY, (len as u64) << 30 | APART),
        };
        let count = head.words.len();
        assert!(count <= MAX_HEAD_WORDS && inline.len() <= MAX_INLINE);
        if !self.has_room(count, inline.len()) {
            return false;
        }
        let bytes = 8 + 8 * count + inline.len();
        let position = self.written;
        self.written = position.wrapping_add(bytes.div_ceil(CELL_BYTES) as u32);
        let frame = if self.holds_baton && bytes <= 8 * BATON_WORDS {
            (self.holds_baton, self.passed_baton) = (false, true);
            self.baton
        } else {
            // SAFETY: it is a ring of the layout.
            unsafe { cell(self.outgoing, position) }
        };

        // The reader looks at the next cell next, where old bytes might pass for its frame.
        // SAFETY: it is a cell of our ring.
        let next = unsafe { word(cell(self.outgoing, self.written), 0) };
        if next.load(Relaxed) & STAMP_MASK == u64::from(self.written & POSITION_MASK | self.own_mark) {
            next.store(0, Relaxed);
        }

        for (index, &value) in head.words.iter().enumerate() {
            // SAFETY: the frame fits the baton, or by the assertion the ring and its slack.
            unsafe { word(frame, 1 + index) }.store(value, Relaxed);
        }
        // SAFETY: as above, and the reader leaves these bytes alone until the store below.
        unsafe { SpanMut::from_raw(frame.add(1 + count).as_ptr().cast(), inline.len()) }.copy_from(inline);
        let stamp = u64::from(position & POSITION_MASK | self.own_mark);
        let first = stamp | shape | (count as u64) << 27 | u64::from(head.code) << 48;
        // SAFETY: it is the frame's first word. Pairs with the Acquires in `peek`.
        unsafe { word(frame, 0) }.store(first, Release);
        true
    }

    /// The reading end, as a value that can live in registers. Pass it back to `catch_up`.
    #[inline(always)]
    pub fn cursor(&self) -> Cursor<'_> {
        let Self { incoming, baton, read, peer_mark, holds_baton, .. } = *self;
        Cursor { incoming, baton, read, peer_mark, holds_baton, duplex: PhantomData }
    }

    /// Consumes what a cursor has.
    #[inline(always)]
    pub fn catch_up(&mut self, (read, holds_baton): (u32, bool)) {
        (self.read, self.holds_baton) = (read, holds_baton);
    }

    /// Whether the baton has been passed since this was last asked.
    #[inline(always)]
    pub fn just_passed_baton(&mut self) -> bool {
        self.passed_baton && std::mem::take(&mut self.passed_baton)
    }

    /// Whether the next frame is in the ring. It leaves the baton alone.
    #[inline(always)]
    pub fn has_frame_in_ring(&self) -> bool {
        Cursor { holds_baton: true, ..self.cursor() }.has_frame()
    }

    /// Whether `pop` would find something.
    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.cursor().has_frame()
    }

    /// Passes the next frame to `deliver`, if it has come.
    #[inline(always)]
    pub fn pop<R>(&mut self, deliver: impl FnOnce(Head<'_>, Payload<'_>) -> R) -> Result<Option<R>, Corrupt> {
        let Some((frame, first)) = self.cursor().peek() else { return Ok(None) };
        let (count, len) = ((first >> 27 & 7) as usize, (first >> 30) as usize & MAX_APART);
        let inline = if first & APART == 0 { len } else { 0 };
        let bytes = 8 + 8 * count + inline;
        let in_baton = frame == self.baton;
        if inline > MAX_INLINE || (in_baton && bytes > 8 * BATON_WORDS) {
            return Err(Corrupt(first));
        }
        // The peer could change the head while it is being checked, so take a copy. Most have one
        // word or two, which every cell holds.
        let mut words = [0; MAX_HEAD_WORDS];
        // SAFETY: the first two lie in the cell; the rest were checked against the baton or the slack.
        let load = |index: usize| unsafe { word(frame, 1 + index) }.load(Relaxed);
        (words[0], words[1]) = (load(0), load(1));
        for (index, value) in words.iter_mut().enumerate().take(count).skip(2) {
            *value = load(index);
        }
        let payload = match first & APART {
            // SAFETY: the length was checked above, and the borrow of `self` keeps it mapped.
            0 => Payload::Inline(unsafe { Span::from_raw(frame.add(1 + count).as_ptr().cast(), len) }),
            _ => Payload::Apart(len),
        };
        self.read = self.read.wrapping_add(bytes.div_ceil(CELL_BYTES) as u32);
        self.holds_baton |= in_baton;
        Ok(Some(deliver(Head { code: (first >> 48) as u16, words: &words[..count] }, payload)))
    }

    /// Cells read so far. It wraps.
    #[inline(always)]
    pub fn cells_read(&self) -> u32 {
        self.read
    }

    /// Lets the peer reuse the cells read so far.
    pub fn publish_consumed(&self) {
        // SAFETY: it is a word of the layout. Pairs with the Acquire in `reload_room`.
        unsafe { word(self.own_consumed, 0) }.store(self.read.into(), Release);
    }
}

/// Where the next frame will be.
#[derive(Clone)]
pub(super) struct Cursor<'a> {
    incoming: NonNull<AtomicU64>,
    baton: NonNull<AtomicU64>,
    read: u32,
    peer_mark: u32,
    holds_baton: bool,
    duplex: PhantomData<&'a Duplex>,
}

impl Cursor<'_> {
    /// The next frame's place and first word, if it has come.
    #[inline(always)]
    fn peek(&self) -> Option<(NonNull<AtomicU64>, u64)> {
        let stamp = u64::from(self.read & POSITION_MASK | self.peer_mark);
        if !self.holds_baton {
            // SAFETY: it is the baton's first word. Pairs with the Release in `push`.
            let first = unsafe { word(self.baton, 0) }.load(Acquire);
            if first & STAMP_MASK == stamp {
                return Some((self.baton, first));
            }
        }
        // SAFETY: it is a ring of the layout.
        let in_ring = unsafe { cell(self.incoming, self.read) };
        // SAFETY: it is a cell's first word. Pairs with the same Release.
        let first = unsafe { word(in_ring, 0) }.load(Acquire);
        (first & STAMP_MASK == stamp).then_some((in_ring, first))
    }

    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.peek().is_some()
    }

    #[inline(always)]
    pub fn next_code(&self) -> Option<u16> {
        self.peek().map(|(_, first)| (first >> 48) as u16)
    }

    /// Offers `take` the next frame's code, word count, words and payload, if the frame is brief.
    /// Moves past it if that makes something of it.
    #[inline(always)]
    pub fn glance<T>(
        &mut self,
        take: impl FnOnce(u16, usize, [u64; 2], Payload<'_>) -> Option<T>,
    ) -> Glance<T> {
        let Some((frame, first)) = self.peek() else { return Glance::Nothing };
        let (count, len) = ((first >> 27 & 7) as usize, (first >> 30) as usize & MAX_APART);
        let (bytes, in_baton) =
            (8 + 8 * count + if first & APART == 0 { len } else { 0 }, frame == self.baton);
        if count > 2 || len > Brief::MAX_PAYLOAD.min(MAX_INLINE) || (in_baton && bytes > 8 * BATON_WORDS) {
            return Glance::More;
        }
        // SAFETY: a cell holds three words.
        let words = [1, 2].map(|index| unsafe { word(frame, index) }.load(Relaxed));
        let payload = match first & APART {
            // SAFETY: the length was checked above, and the borrow of the duplex keeps it mapped.
            0 => Payload::Inline(unsafe { Span::from_raw(frame.add(1 + count).as_ptr().cast(), len) }),
            _ => Payload::Apart(len),
        };
        let Some(taken) = take((first >> 48) as u16, count, words, payload) else { return Glance::More };
        self.read = self.read.wrapping_add(bytes.div_ceil(CELL_BYTES) as u32);
        self.holds_baton |= in_baton;
        Glance::Taken(taken)
    }

    /// For [`Duplex::catch_up`].
    #[inline(always)]
    pub fn position(&self) -> (u32, bool) {
        (self.read, self.holds_baton)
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
            consumed: [words(1, start.into()), words(1, start.into())],
            baton: words(BATON_WORDS, 0),
        };
        // SAFETY: the parts have the right sizes, and are leaked.
        [0, 1].map(|side| unsafe { Duplex::new(layout, side, start) })
    }

    pub fn push_number(end: &mut Duplex, number: u64) -> bool {
        end.push(Head { code: 1, words: &[number] }, Payload::Inline(Span::EMPTY))
    }

    pub fn pop_number(end: &mut Duplex) -> Option<u64> {
        end.pop(|head, _| head.words[0]).unwrap()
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
                        let got = ends[side].pop(|head, payload| match payload {
                            Payload::Inline(bytes) => (head.code, head.words.to_vec(), bytes.to_vec()),
                            Payload::Apart(_) => unreachable!(),
                        });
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
        let forged = u64::from((CELLS + 2) | side_mark(0)).to_le_bytes().repeat(8);
        assert!(writer.push(Head { code: 1, words: &[] }, Payload::Inline(forged[..].into())));
        assert_eq!(reader.pop(|_, _| ()), Ok(Some(())));
        for number in 0..2 * u64::from(CELLS) {
            reader.publish_consumed();
            assert!(push_number(&mut writer, number));
            assert_eq!(pop_number(&mut reader), Some(number));
            assert!(!reader.has_frame());
        }
    }

    #[cfg(not(loom))]
    #[test]
    fn impossible_length_is_an_error() {
        let [writer, mut reader] = ends(0);
        let first = u64::from(side_mark(0)) | (MAX_PAYLOAD as u64 + 1) << 30;
        // SAFETY: it is the ring's first word.
        unsafe { word(writer.outgoing, 0) }.store(first, Relaxed);
        assert_eq!(reader.pop(|_, _| ()), Err(Corrupt(first)));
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
    fn loom_baton_passes_back_and_forth() {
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
