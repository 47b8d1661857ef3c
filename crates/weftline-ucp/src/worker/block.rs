//! Bytes that have come, and that the caller may be given to keep.

use crate::staging::Staging;
use crate::status::Result;

/// The bytes of a note.
pub enum Payload<'a> {
    /// The next note overwrites them.
    Borrowed(&'a [u8]),
    /// The block has been filled.
    Owned(Kept),
}

/// A block that has been filled, and the part of it that is still wanted.
pub struct Kept {
    block: Staging,
    pub range: std::ops::Range<usize>,
}

impl Kept {
    /// # Safety
    /// The block has been filled.
    pub unsafe fn new(mut block: Staging) -> Self {
        Self { range: 0..block.bytes().len, block }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: as `new` was told.
        let all = unsafe { self.block.filled(usize::MAX) };
        &all[self.range.clone()]
    }
}

impl Payload<'_> {
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Owned(kept) => kept.bytes(),
        }
    }

    pub fn keep(self, alignment: usize) -> Result<Kept> {
        match self {
            // SAFETY: the copy fills it.
            Self::Borrowed(bytes) => Ok(unsafe { Kept::new(Staging::copy_of(&[bytes], alignment)?) }),
            Self::Owned(kept) => Ok(kept),
        }
    }
}
