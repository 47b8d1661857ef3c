//! Bytes that have come, and that the caller may be given to keep.

use weftline::raw::Bytes;

use crate::staging::Staging;
use crate::status::Result;

/// Its bytes stay where they are when it moves, and no two start at one address.
#[derive(Default)]
pub struct Block {
    room: Staging,
    skipped: usize,
    len: usize,
}

impl Block {
    /// One that has yet to be filled. `alignment` is a power of two.
    pub fn new(len: usize, alignment: usize) -> Result<Self> {
        let room = Staging::new(len.saturating_add(alignment))?;
        Ok(Self { skipped: room.0.as_ptr().align_offset(alignment), room, len })
    }

    pub fn copy_of(bytes: &[u8], alignment: usize) -> Result<Self> {
        let mut block = Self::new(bytes.len(), alignment)?;
        block.room.0.resize(block.skipped, 0);
        block.room.0.extend_from_slice(bytes);
        Ok(block)
    }

    #[inline(always)]
    pub fn bytes(&mut self) -> Bytes {
        Bytes::new(self.room.0.as_mut_ptr().wrapping_add(self.skipped), self.len)
    }

    /// Its first `len` bytes.
    ///
    /// # Safety
    /// They have been filled.
    #[inline(always)]
    pub unsafe fn filled(&self, len: usize) -> &[u8] {
        // SAFETY: as the caller says.
        unsafe { std::slice::from_raw_parts(self.room.0.as_ptr().add(self.skipped), len.min(self.len)) }
    }
}

/// The bytes of a note.
pub enum Payload<'a> {
    /// The next note overwrites them.
    Borrowed(&'a [u8]),
    /// The block has been filled.
    Owned(Kept),
}

/// A block that has been filled, and the part of it that is still wanted.
pub struct Kept {
    block: Block,
    pub range: std::ops::Range<usize>,
}

impl Kept {
    /// # Safety
    /// The block has been filled.
    pub unsafe fn new(block: Block) -> Self {
        Self { range: 0..block.len, block }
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
            Self::Borrowed(bytes) => Ok(unsafe { Kept::new(Block::copy_of(bytes, alignment)?) }),
            Self::Owned(kept) => Ok(kept),
        }
    }
}
