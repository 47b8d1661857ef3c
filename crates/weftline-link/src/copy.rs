//! Copying spans past the cache, on processors that can.

use crate::gather::prefetch_starts;
use crate::{Span, SpanMut};

/// Whether [`stream`] is any different from a plain copy.
pub(crate) const CAN_STREAM: bool = cfg!(target_arch = "x86_64");

/// Copies `parts` end to end into `room`, past the cache where the processor can.
pub(crate) fn stream(mut room: SpanMut<'_>, parts: &[Span<'_>]) {
    prefetch_starts(parts);
    copy_each(parts.iter().enumerate().map(|(index, &part)| {
        let to = room.take(part.len());
        room = room.skip(to.len());
        (to, part, parts.get(index + 1).map(|next| next.as_ptr()))
    }));
}

/// The same from one span into many, which it is long enough to fill.
pub fn scatter<'a>(rooms: impl Iterator<Item = SpanMut<'a>>, mut bytes: Span<'_>) {
    copy_each(rooms.map(|room| {
        let from = bytes;
        bytes = bytes.skip(room.len());
        (room, from, None)
    }));
}

/// Where to, where from, and where the next copy will start to read unless that is where this one ends.
type Step<'a, 'b> = (SpanMut<'a>, Span<'b>, Option<*const u8>);

fn copy_each<'a, 'b>(steps: impl Iterator<Item = Step<'a, 'b>>) {
    #[cfg(target_arch = "x86_64")]
    x86::stream(steps);
    #[cfg(not(target_arch = "x86_64"))]
    steps.for_each(|(to, from, _)| _ = to.copy_from(from));
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    use super::Step;
    use crate::memmove::{AHEAD_BYTES, prefetch};

    /// This much is loaded before any of it is stored. A load waits for a streaming store to the same place in another
    /// page, and `malloc` puts large buffers 16 bytes into theirs: vector by vector, Zen 2 is then seven times as slow.
    const RUN_BYTES: usize = 256;

    /// # Safety
    /// Both hold `VECTORS` times 16 bytes, `to` is aligned to 16, and a fence follows.
    #[inline(always)]
    unsafe fn stream_run<const VECTORS: usize>(from: *const u8, to: *mut u8) {
        // SAFETY: as the caller says.
        unsafe {
            let run: [_; VECTORS] = std::array::from_fn(|at| _mm_loadu_si128(from.add(16 * at).cast()));
            for (at, vector) in run.into_iter().enumerate() {
                _mm_stream_si128(to.add(16 * at).cast(), vector);
            }
        }
    }

    pub fn stream<'a, 'b>(steps: impl Iterator<Item = Step<'a, 'b>>) {
        for (to, from, next) in steps {
            let to = to.take(from.len());
            let head = to.take(to.as_ptr().align_offset(64)).copy_from(from);
            let end = head + (to.len() - head) / 64 * 64;
            let ask_ahead = |line: usize| {
                let past_end = next.filter(|_| line + AHEAD_BYTES >= to.len());
                let start = past_end.map_or(from.as_ptr(), |next| next.wrapping_sub(to.len()));
                prefetch(start.wrapping_add(line + AHEAD_BYTES));
            };
            let runs_end = end - (end - head) % RUN_BYTES;
            for run in (head..runs_end).step_by(RUN_BYTES) {
                (0..RUN_BYTES).step_by(64).for_each(|line| ask_ahead(run + line));
                // SAFETY: this run lies in both spans, is aligned in `to`, and is fenced below.
                unsafe { stream_run::<{ RUN_BYTES / 16 }>(from.as_ptr().add(run), to.as_ptr().add(run)) };
            }
            for line in (runs_end..end).step_by(64) {
                ask_ahead(line);
                // SAFETY: the same.
                unsafe { stream_run::<4>(from.as_ptr().add(line), to.as_ptr().add(line)) };
            }
            to.skip(end).copy_from(from.skip(end));
        }
        // SAFETY: SSE is part of x86-64. No Release orders streaming stores, so this must.
        unsafe { _mm_sfence() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memmove::tests::{assert_holds_only, pattern};

    #[test]
    fn streaming_copies_exactly_the_parts_at_any_alignment() {
        let source = pattern(900);
        for (start, cut, len) in (0..70).flat_map(|start| [(start, 0, 3), (start, 5, 200), (start, 130, 900)])
        {
            let mut out = [0; 980];
            stream(SpanMut::from(&mut out[start..]), &[source[..cut].into(), source[cut..len].into()]);
            assert_holds_only(&out, start, &source[..len]);
        }
    }
}
