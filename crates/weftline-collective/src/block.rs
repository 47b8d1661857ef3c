//! Memory as a plan names it.

/// Some bytes, by address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Block {
    /// The first's, with its provenance exposed.
    pub start: usize,
    /// How many.
    pub len: usize,
}

impl Block {
    /// Up to `len` bytes from `offset`.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { start: self.start + offset, len: len.min(self.len - offset) }
    }

    /// Whether some byte is in both.
    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        self.start.max(other.start) < (self.start + self.len).min(other.start + other.len)
    }

    /// Where it starts.
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }
}
