//! Frames kept as words, laid out so that an adapter can send one from where it is kept.
//!
//! Each has a spare word for the link's own head. Then comes the frame as in a [stream], padded to a word.

use zerocopy::IntoBytes;

use crate::{Head, Span, SpanMut, stream};

const _: () = assert!(cfg!(target_endian = "little"), "the words are sent as they are kept");

/// The spare word and the prefix.
const LEADING_WORDS: usize = 2;

/// How many bytes an adapter sends for a frame.
#[inline(always)]
pub fn bytes_of(head: Head<'_>, payload_len: usize) -> usize {
    8 * (LEADING_WORDS + head.words.len()) + payload_len
}

/// How many words it takes.
#[inline(always)]
#[expect(clippy::manual_div_ceil, reason = "it takes four instructions more, for a sum that cannot overflow")]
pub fn words_of(head: Head<'_>, payload_len: usize) -> usize {
    (bytes_of(head, payload_len) + 7) / 8
}

/// Whether a frame can be [appended](append).
#[inline(always)]
pub fn fits(kept: &Vec<u64>, head: Head<'_>, payload_len: usize) -> bool {
    kept.len() + words_of(head, payload_len) <= kept.capacity()
}

/// Adds a frame, unless the vector would have to grow. Returns the frame's words.
#[inline(always)]
pub fn append<'a>(
    kept: &'a mut Vec<u64>,
    spare: u64,
    head: Head<'_>,
    payload: Span<'_>,
) -> Option<&'a [u64]> {
    let (start, count) = (kept.len(), words_of(head, payload.len()));
    if !fits(kept, head, payload.len()) {
        return None;
    }
    // SAFETY: there is room for that many words. The last is zeroed first, so all of them are filled.
    unsafe {
        let room = kept.as_mut_ptr().add(start);
        room.add(count - 1).write(0);
        room.write(spare);
        room.add(1).write(stream::prefix(head, payload.len()));
        match *head.words {
            [word] => room.add(LEADING_WORDS).write(word),
            _ => room.add(LEADING_WORDS).copy_from_nonoverlapping(head.words.as_ptr(), head.words.len()),
        }
        kept.set_len(start + count);
        SpanMut::from_raw(room.add(LEADING_WORDS + head.words.len()).cast(), payload.len())
            .copy_from(payload);
        Some(std::slice::from_raw_parts(room, count))
    }
}

/// The first of the frames that have been appended, and how many words it takes.
pub fn first(kept: &[u64]) -> Option<(Head<'_>, Span<'_>, usize)> {
    let (&[_, prefix], rest) = kept.split_first_chunk()?;
    let (words, rest) = rest.split_at(usize::from((prefix >> 16) as u8));
    let (head, len) = (Head { code: prefix as u16, words }, (prefix >> 32) as usize);
    Some((head, rest.as_bytes()[..len].into(), words_of(head, len)))
}
