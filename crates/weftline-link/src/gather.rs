//! Copying a list of spans into one.
//!
//! A copy that comes to a new page waits for it to be looked up, and then for the processor's prefetching to start.
//! So four places in the list are copied abreast, and their waits overlap (`weftline bench list`). That takes plain stores,
//! so where a long copy [overwrites blindly](overwrites_blindly) the parts go in turn, each after a request for the next.

use crate::memmove::{self, overwrites_blindly, prefetch};
use crate::{Span, SpanMut};

const LANES: usize = 4;
const LINE_BYTES: usize = 64;
/// How far ahead each lane asks for its bytes.
const AHEAD_BYTES: usize = 512;
/// Parts that are shorter on average are over before any prefetching starts.
const LEAST_ABREAST: usize = 1 << 10;
/// How much of the next part is asked for, when they go in turn.
const HEAD_START_BYTES: usize = 1 << 10;

/// Asks for the first line of each of several parts, so that their pages are all looked up at once.
#[inline(always)]
pub(crate) fn prefetch_starts(parts: &[Span<'_>]) {
    parts.iter().skip(1).for_each(|part| prefetch(part.as_ptr()));
}

/// Copies `parts` end to end, as far as they fit in `room`.
#[inline(always)]
pub(crate) fn gather(room: SpanMut<'_>, parts: &[Span<'_>]) {
    match parts {
        &[only] => _ = room.overwrite(only),
        _ => gather_many(room, parts),
    }
}

#[inline(never)]
fn gather_many(room: SpanMut<'_>, parts: &[Span<'_>]) {
    prefetch_starts(parts);
    if room.len() < LEAST_ABREAST * parts.len() || overwrites_blindly() {
        gather_in_turn(room, parts)
    } else {
        gather_abreast(room, parts)
    }
}

fn gather_in_turn(mut room: SpanMut<'_>, mut parts: &[Span<'_>]) {
    while let Some(&part) = parts.split_off_first() {
        if let Some(next) = parts.first() {
            let lines = (LINE_BYTES..next.len().min(HEAD_START_BYTES)).step_by(LINE_BYTES);
            lines.for_each(|at| prefetch(next.as_ptr().wrapping_add(at)));
        }
        room = room.skip(room.overwrite(part));
    }
}

fn gather_abreast(room: SpanMut<'_>, parts: &[Span<'_>]) {
    let share = room.len().div_ceil(LANES).next_multiple_of(LINE_BYTES);
    let mut lanes =
        std::array::from_fn(|lane| Lane::new(room.skip(lane * share).take(share), parts, lane * share));
    while let Some(len @ 1..) = lanes.iter().map(Lane::run).min() {
        copy_abreast(&lanes, len);
        lanes.iter_mut().for_each(|lane| lane.advance(len));
    }
    lanes.into_iter().for_each(Lane::finish);
}

/// Copies the next `len` bytes of every lane, a line of each in turn.
fn copy_abreast(lanes: &[Lane<'_>; LANES], len: usize) {
    assert!(lanes.iter().all(|lane| lane.run() >= len));
    let lines_end = len - len % LINE_BYTES;
    let last_ahead = lines_end.saturating_sub(AHEAD_BYTES);
    let here = lanes.each_ref().map(|lane| lane.part.as_ptr());
    let next = lanes.each_ref().map(|lane| lane.start_after(len).wrapping_sub(len));
    let rooms = lanes.each_ref().map(|lane| lane.room.as_ptr());
    for (range, ahead) in [(0..last_ahead, here), (last_ahead..lines_end, next)] {
        for at in range.step_by(LINE_BYTES) {
            for lane in 0..LANES {
                prefetch(ahead[lane].wrapping_add(at + AHEAD_BYTES));
                // SAFETY: this line ends within `len`, which each lane's part and room were seen to hold.
                unsafe { memmove::copy(here[lane].add(at), rooms[lane].add(at), LINE_BYTES) };
            }
        }
    }
    for lane in lanes {
        lane.room.take(len).skip(lines_end).copy_from(lane.part.skip(lines_end));
    }
}

/// A stretch of the room, and the parts that are still to fill it.
struct Lane<'a> {
    room: SpanMut<'a>,
    /// Empty only if no bytes are left.
    part: Span<'a>,
    rest: &'a [Span<'a>],
}

impl<'a> Lane<'a> {
    /// Its bytes start `offset` bytes into `parts`.
    fn new(room: SpanMut<'a>, parts: &'a [Span<'a>], offset: usize) -> Self {
        let mut lane = Self { room, part: Span::EMPTY, rest: parts };
        lane.skip_bytes(offset);
        lane
    }

    /// How many bytes can be copied before a part or the room ends.
    fn run(&self) -> usize {
        self.room.len().min(self.part.len())
    }

    /// Where it reads once `len` bytes of its run have been copied.
    fn start_after(&self, len: usize) -> *const u8 {
        let next = self.rest.first().filter(|_| len == self.part.len());
        next.map_or(self.part.skip(len).as_ptr(), |next| next.as_ptr())
    }

    fn advance(&mut self, len: usize) {
        self.room = self.room.skip(len);
        self.skip_bytes(len);
    }

    fn skip_bytes(&mut self, mut len: usize) {
        while len >= self.part.len()
            && let Some(&next) = self.rest.split_off_first()
        {
            (len, self.part) = (len - self.part.len(), next);
        }
        self.part = self.part.skip(len);
    }

    /// Copies all that is left of it.
    fn finish(mut self) {
        while let len @ 1.. = self.room.copy_from(self.part) {
            self.advance(len);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memmove::tests::{assert_holds_only, pattern};

    #[test]
    fn any_list_is_copied_exactly_as_far_as_it_fits() {
        let source = pattern(1 << 17);
        let cases = bolero::check!().with_type::<(Vec<(u16, u16)>, u8, i16)>().with_iterations(300);
        cases.for_each(|(places, start, spare)| {
            let piece =
                |&(offset, len): &(u16, u16)| &source[offset.into()..][..usize::from(len >> (len % 8))];
            let pieces: Vec<_> = places.iter().take(12).map(piece).collect();
            let (whole, start) = (pieces.concat(), usize::from(*start));
            let room = whole.len().saturating_add_signed((spare / 64).into());
            let parts: Vec<_> = pieces.into_iter().map(Span::from).collect();
            for way in [gather, gather_in_turn, gather_abreast] {
                let mut out = vec![0; start + room + 100];
                way(SpanMut::from(&mut out[start..][..room]), &parts);
                assert_holds_only(&out, start, &whole[..whole.len().min(room)]);
            }
        });
    }
}
