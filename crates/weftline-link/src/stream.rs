//! Frames and bulk as a stream of bytes, for links that carry one.
//!
//! Each starts with a little-endian prefix word: the code in bits 0..16, the count of head words in
//! 16..24, the length of the padding in 24..32 and the payload's in 32..64. The head words, the padding and the
//! payload follow. Bulk has the code `u16::MAX` and two words: the transfer and the offset. Only it is padded.

use crate::{Chunk, Flow, Head, MAX_HEAD_WORDS, MAX_PAYLOAD, PathId, Sink, Span};

pub(crate) const BULK_CODE: u16 = u16::MAX;
/// What goes before bulk, but for its padding.
pub(crate) const BULK_HEAD_BYTES: usize = 24;
/// The longest encoded frame.
pub(crate) const MAX_FRAME_BYTES: usize = 8 + 8 * MAX_HEAD_WORDS + MAX_PAYLOAD;

/// The stream is not made of frames.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the peer sent a malformed frame (prefix {0:#018x})")]
pub struct Malformed(u64);

#[inline]
pub(crate) fn prefix(head: Head<'_>, payload_len: usize) -> u64 {
    u64::from(head.code) | (head.words.len() as u64) << 16 | (payload_len as u64) << 32
}

pub(crate) fn encode_head(head: Head<'_>, payload_len: usize, out: &mut Vec<u8>) {
    out.extend_from_slice(&prefix(head, payload_len).to_le_bytes());
    for word in head.words {
        out.extend_from_slice(&word.to_le_bytes());
    }
}

/// Appends a frame to `out`.
pub fn encode(head: Head<'_>, payload: Span<'_>, out: &mut Vec<u8>) {
    encode_head(head, payload.len(), out);
    payload.append_to(out);
}

/// Appends what goes before `len` bytes of bulk. `len` is below 4 GiB.
pub fn encode_bulk_head(chunk: Chunk, len: usize, out: &mut Vec<u8>) {
    encode_head(Head { code: BULK_CODE, words: &[chunk.transfer, chunk.offset] }, len, out);
}

/// The same, with this much padding.
pub(crate) fn encode_padded_bulk_head(chunk: Chunk, len: usize, padding: u8, out: &mut Vec<u8>) {
    let start = out.len();
    encode_bulk_head(chunk, len, out);
    out[start + 3] = padding;
    out.resize(out.len() + usize::from(padding), 0);
}

/// Turns a stream back into frames and bulk.
#[derive(Debug, Default)]
pub struct Decoder {
    /// The bulk in progress, and how many of its bytes are still to come.
    bulk: Option<(Chunk, usize)>,
}

impl Decoder {
    /// Delivers from `bytes` until only part of a frame is left or the sink pauses, and returns how
    /// many were used. The caller brings the rest again, with what follows it.
    pub fn feed<S>(&mut self, path: PathId, bytes: &[u8], sink: &mut S) -> Result<(usize, Flow), Malformed>
    where
        S: Sink + ?Sized,
    {
        let (mut rest, mut flow) = (bytes, Flow::Continue);
        while flow == Flow::Continue && !rest.is_empty() {
            if let Some((chunk, left)) = self.bulk {
                let here;
                (here, rest) = rest.split_at(left.min(rest.len()));
                self.bulk_arrived(here.len());
                flow = sink.bulk(path, chunk, here.into());
                continue;
            }
            let Some((prefix, body)) = rest.split_first_chunk() else { break };
            let prefix = u64::from_le_bytes(*prefix);
            let (code, len) = (prefix as u16, (prefix >> 32) as usize);
            let [count, padding] = [16, 24].map(|shift| usize::from((prefix >> shift) as u8));
            let valid = match code {
                BULK_CODE => count == 2,
                _ => count <= MAX_HEAD_WORDS && padding == 0 && len <= MAX_PAYLOAD,
            };
            if !valid {
                return Err(Malformed(prefix));
            }
            let Some((head, body)) = body.split_at_checked(8 * count + padding) else { break };
            let mut words = [0; MAX_HEAD_WORDS];
            for (word, bytes) in words.iter_mut().zip(head.as_chunks().0) {
                *word = u64::from_le_bytes(*bytes);
            }
            if code == BULK_CODE {
                self.bulk = (len > 0).then_some((Chunk { transfer: words[0], offset: words[1] }, len));
                rest = body;
                continue;
            }
            let Some((payload, after)) = body.split_at_checked(len) else { break };
            rest = after;
            flow = sink.frame(path, Head { code, words: &words[..count] }, payload.into());
        }
        Ok((bytes.len() - rest.len(), flow))
    }

    /// Where the next bytes of the stream belong and how many, if they are bulk.
    pub(crate) fn bulk_ahead(&self) -> Option<(Chunk, usize)> {
        self.bulk
    }

    /// Passes over `len` bytes of the bulk ahead, which the caller delivered itself.
    pub(crate) fn bulk_arrived(&mut self, len: usize) {
        self.bulk = self.bulk.filter(|&(_, left)| left > len).map(|(chunk, left)| {
            (Chunk { offset: chunk.offset.wrapping_add(len as u64), ..chunk }, left - len)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::LinkId;
    use crate::conformance::{Arrival, Recorder};

    const WIRE: &[u8] = b"\x02\x01\x01\0\x02\0\0\0\x09\0\0\0\0\0\0\0hi\
        \xff\xff\x02\x02\x03\0\0\0\x05\0\0\0\0\0\0\0\x40\0\0\0\0\0\0\0\0\0abc";

    #[test]
    fn encoding_is_pinned() {
        let mut out = Vec::new();
        encode(Head { code: 0x102, words: &[9] }, b"hi"[..].into(), &mut out);
        encode_padded_bulk_head(Chunk { transfer: 5, offset: 64 }, 3, 2, &mut out);
        out.extend(b"abc");
        assert_eq!(out, WIRE);
    }

    #[test]
    fn stream_decodes_wherever_it_is_cut() {
        for cut in 0..=WIRE.len() {
            let (mut decoder, mut sink) = (Decoder::default(), Recorder::default());
            let path = PathId::new(LinkId::TCP, 0);
            let (used, _) = decoder.feed(path, &WIRE[..cut], &mut sink).unwrap();
            assert_eq!(decoder.feed(path, &WIRE[used..], &mut sink), Ok((WIRE.len() - used, Flow::Continue)));
            let frame = Arrival::Frame { code: 0x102, words: vec![9], payload: b"hi".into() };
            let bulk = Arrival::Bulk { chunk: Chunk { transfer: 5, offset: 64 }, bytes: b"abc".into() };
            assert_eq!(sink.arrivals, [frame, bulk]);
        }
    }

    #[test]
    fn huge_length_is_refused_at_its_prefix() {
        let prefix = (1u64 << 63).to_le_bytes();
        let result = Decoder::default().feed(PathId::new(LinkId::TCP, 0), &prefix, &mut Recorder::default());
        assert_eq!(result, Err(Malformed(1 << 63)));
    }
}
