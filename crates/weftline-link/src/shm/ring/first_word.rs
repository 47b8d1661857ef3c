//! The word that a frame starts with, and that is stored last.

use super::Payload;
use crate::Head;

const MAX_APART: usize = (1 << 22) - 1;

/// A frame's first word: its stamp in bits 0..16, its code in 16..32, and its shape above.
///
/// The stamp is the low bits of the writer's position. The shape has the length in bits 0..22, "the payload
/// is in the bulk area" in 22, and from 23 the count of head words with its lowest bit flipped. So the
/// shape of the commonest frame is its length, and one comparison checks all of it.
#[derive(Clone, Copy)]
pub(super) struct FirstWord(pub u64);

impl FirstWord {
    const APART: u64 = 1 << 22;
    pub const TWO_WORDS: u64 = (2 ^ 1) << 23;

    #[inline(always)]
    pub fn new(position: u32, head: Head<'_>, payload: Payload<'_>) -> Self {
        let len = match payload {
            Payload::Inline(bytes) => bytes.len() as u64,
            Payload::Apart(len) => len as u64 | Self::APART,
        };
        let shape = len | (head.words.len() as u64 ^ 1) << 23;
        Self(u64::from(position as u16) | u64::from(head.code) << 16 | shape << 32)
    }

    #[inline(always)]
    pub fn is_at(self, position: u32) -> bool {
        self.0 as u16 == position as u16
    }

    #[inline(always)]
    pub fn is_at_with(self, position: u32, code: u16) -> bool {
        self.0 as u32 == u32::from(position as u16) | u32::from(code) << 16
    }

    #[inline(always)]
    pub fn code(self) -> u16 {
        (self.0 >> 16) as u16
    }

    #[inline(always)]
    pub fn shape(self) -> u64 {
        self.0 >> 32
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.shape() as usize & MAX_APART
    }

    #[inline(always)]
    pub fn is_apart(self) -> bool {
        self.shape() & Self::APART != 0
    }

    #[inline(always)]
    pub fn word_count(self) -> usize {
        (self.shape() >> 23 & 7 ^ 1) as usize
    }
}
