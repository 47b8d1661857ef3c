//! Records as differences, which makes them a tenth as long.
//!
//! Each is its operation's number; a varint with a bit for each word before the text that differs from
//! the chunk's last record of that operation; those differences, as zigzag varints; and its text. A repeat
//! stays as it is.

use crate::MAX_ARGS;
use crate::record::{FIXED_WORDS, Head, REPEAT, Raw};

const WORDS: usize = FIXED_WORDS + MAX_ARGS;
/// The most that a record takes before its text.
const MOST_BYTES: usize = 3 + 10 * WORDS;

type Latest = [[u64; WORDS]; 64];

pub(crate) struct Packer {
    latest: Box<Latest>,
    /// Only the first `len` count.
    bytes: Vec<u8>,
    len: usize,
}

impl Default for Packer {
    fn default() -> Self {
        Self { latest: Box::new([[0; WORDS]; 64]), bytes: Vec::new(), len: 0 }
    }
}

impl Packer {
    pub fn clear(&mut self) {
        self.latest.as_flattened_mut().fill(0);
        self.len = 0;
    }

    /// Adds the repeats at the start of `words`, and returns how many there were.
    #[inline(always)]
    pub fn push_repeats(&mut self, words: &[u64]) -> usize {
        let count = words.iter().take_while(|&&word| Head(word).op_number() == REPEAT).count();
        let end = self.len + 8 * count;
        if self.bytes.len() < end {
            self.bytes.resize(2 * end, 0);
        }
        let room = self.bytes[self.len..end].as_chunks_mut().0;
        room.iter_mut().zip(words).for_each(|(bytes, word)| *bytes = word.to_le_bytes());
        self.len = end;
        count
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    #[inline(always)]
    pub fn push(&mut self, raw: Raw<'_>) {
        let most = self.len + MOST_BYTES + raw.text.len();
        if self.bytes.len() < most {
            self.bytes.resize(2 * most, 0);
        }
        let (op, out) = (Head(raw.numbers[0]).op_number(), &mut self.bytes[self.len..most]);
        let (mut len, mut changed) = (3, 0u16);
        for (index, (old, &new)) in self.latest[usize::from(op)].iter_mut().zip(raw.numbers).enumerate() {
            if *old != new {
                changed |= 1 << index;
                let difference = new.wrapping_sub(std::mem::replace(old, new)) as i64;
                let mut rest = (difference << 1 ^ difference >> 63) as u64;
                while rest >= 0x80 {
                    out[len] = rest as u8 | 0x80;
                    (len, rest) = (len + 1, rest >> 7);
                }
                out[len] = rest as u8;
                len += 1;
            }
        }
        // Always two bytes, so that their place is known beforehand.
        out[..3].copy_from_slice(&[op, changed as u8 | 0x80, (changed >> 7) as u8]);
        if !raw.text.is_empty() {
            out[len..][..raw.text.len()].copy_from_slice(raw.text);
        }
        self.len += len + raw.text.len();
    }
}

fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// Visits each record. `None` if the bytes end in the middle of one, or are damaged.
pub(crate) fn unpack(mut bytes: &[u8], mut visit: impl FnMut(Raw<'_>)) -> Option<()> {
    let mut latest: Latest = [[0; WORDS]; 64];
    while let Some(&op) = bytes.first() {
        if op == REPEAT {
            let word = u64::from_le_bytes(*bytes.split_off(..8)?.first_chunk()?);
            visit(Raw { numbers: &[word], text: &[] });
            continue;
        }
        bytes = &bytes[1..];
        let (words, mut changed) = (latest.get_mut(usize::from(op))?, take_varint(&mut bytes)?);
        while changed != 0 {
            let (word, zigzag) =
                (words.get_mut(changed.trailing_zeros() as usize)?, take_varint(&mut bytes)?);
            *word = word.wrapping_add(zigzag >> 1 ^ (zigzag & 1).wrapping_neg());
            changed &= changed - 1;
        }
        let head = Some(Head(words[0])).filter(|head| head.is_possible() && head.op_number() == op)?;
        visit(Raw { numbers: &words[..head.numbers()], text: bytes.split_off(..head.text_len())? });
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Op;

    #[test]
    fn packed_form_is_pinned() {
        let mut packer = Packer::default();
        for (time, text) in [(100, b"a"), (99, b"b")] {
            packer.push(Raw { numbers: &[Head::new(Op::Mark as u8, 0, 1).0, time, time, 0], text });
        }
        assert_eq!(packer.bytes(), b"\x38\x87\x00\xf0\x80\x08\xc8\x01\xc8\x01a\x38\x86\x00\x01\x01b");
    }

    #[test]
    fn records_come_back_as_they_went() {
        bolero::check!().with_type::<Vec<(u8, [u64; WORDS], Vec<u8>)>>().with_iterations(200).for_each(
            |all| {
                let (mut packer, mut packed, mut unpacked) = (Packer::default(), Vec::new(), Vec::new());
                for (choice, mut words, text) in all.iter().cloned() {
                    let op = Op::ALL[usize::from(choice) % Op::ALL.len()];
                    words[0] = Head::new(op as u8, op.args().len(), text.len()).0;
                    let numbers = &words[..Head(words[0]).numbers()];
                    packer.push(Raw { numbers, text: &text });
                    packed.push((numbers.to_vec(), text));
                }
                unpack(packer.bytes(), |raw| unpacked.push((raw.numbers.to_vec(), raw.text.to_vec())))
                    .unwrap();
                assert_eq!(unpacked, packed);
            },
        );
    }
}
