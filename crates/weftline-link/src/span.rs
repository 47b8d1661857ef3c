//! Views of bytes that another process or a device may touch at the same time.
//!
//! Such bytes may never be a `&[u8]`, so they are only ever copied.

use std::marker::PhantomData;
use std::ptr;

/// Bytes that can be read for `'a`. It is laid out as an `iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Span<'a> {
    start: *const u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

/// Bytes that can be read and written for `'a`. It is laid out as an `iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct SpanMut<'a>(Span<'a>, PhantomData<*mut u8>);

// SAFETY: a span only reads, and its bytes are allowed to change under it.
unsafe impl Send for Span<'_> {}

impl<'a> Span<'a> {
    /// No bytes.
    pub const EMPTY: Self = Self { start: ptr::dangling(), len: 0, borrow: PhantomData };

    /// # Safety
    /// The `len` bytes at `start` stay readable for as long as the span is used.
    #[inline]
    pub const unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self { start, len, borrow: PhantomData }
    }

    /// The first byte's address.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// The length in bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The first `len` bytes, or all if there are fewer.
    #[inline]
    pub fn take(self, len: usize) -> Self {
        Self { len: self.len.min(len), ..self }
    }

    /// What follows the first `len` bytes, which may be nothing.
    #[inline]
    pub fn skip(self, len: usize) -> Self {
        let len = self.len.min(len);
        Self { start: self.start.wrapping_add(len), len: self.len - len, ..self }
    }

    /// Exactly `len` bytes from `offset`, if they lie inside.
    #[inline]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= self.len).then(|| Self {
            start: self.start.wrapping_add(offset),
            len,
            ..self
        })
    }

    /// Copies the bytes to the end of `out`.
    #[inline]
    pub fn append_to(self, out: &mut Vec<u8>) {
        out.reserve(self.len);
        // SAFETY: the room was just reserved, and `out` is borrowed exclusively.
        let room = unsafe { SpanMut::from_raw(out.spare_capacity_mut().as_mut_ptr().cast(), self.len) };
        let len = out.len() + room.copy_from(self);
        // SAFETY: the copy filled every byte up to `len`.
        unsafe { out.set_len(len) };
    }

    /// As [`Span::append_to`], for a piece of a long stream.
    #[inline]
    pub(crate) fn append_piece_to(self, out: &mut Vec<u8>) {
        out.reserve(self.len);
        // SAFETY: the room was just reserved, `out` is borrowed exclusively, and the copy fills all of the room.
        unsafe {
            crate::memmove::copy_piece(self.start, out.spare_capacity_mut().as_mut_ptr().cast(), self.len);
            out.set_len(out.len() + self.len);
        }
    }

    /// Copies the bytes to the end of `out`, padded with zeros to whole words.
    #[inline]
    pub fn append_to_words(self, out: &mut Vec<u64>) {
        let count = self.len.div_ceil(8);
        out.reserve(count);
        let room = &mut out.spare_capacity_mut()[..count];
        room.last_mut().map(|last| last.write(0));
        // SAFETY: the room was just reserved, and `out` is borrowed exclusively.
        unsafe { SpanMut::from_raw(room.as_mut_ptr().cast(), self.len) }.copy_from(self);
        // SAFETY: the copy and the zeros filled every word.
        unsafe { out.set_len(out.len() + count) };
    }

    /// Copies the bytes into a new vector.
    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes);
        bytes
    }
}

impl<'a> SpanMut<'a> {
    /// # Safety
    /// The `len` bytes at `start` stay writable for as long as the span is used, and no Rust
    /// reference to them is used meanwhile.
    #[inline]
    pub const unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self(Span { start, len, borrow: PhantomData }, PhantomData)
    }

    /// The same bytes, for reading.
    #[inline]
    pub fn span(self) -> Span<'a> {
        self.0
    }

    /// The first byte's address.
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.0.start.cast_mut()
    }

    /// The length in bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.0.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.len == 0
    }

    /// See [`Span::take`].
    #[inline]
    pub fn take(self, len: usize) -> Self {
        Self(self.0.take(len), PhantomData)
    }

    /// See [`Span::skip`].
    #[inline]
    pub fn skip(self, len: usize) -> Self {
        Self(self.0.skip(len), PhantomData)
    }

    /// See [`Span::get`].
    #[inline]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        Some(Self(self.0.get(offset, len)?, PhantomData))
    }

    /// Copies as much of `source` as fits, and returns how much that was.
    #[inline(always)]
    pub fn copy_from(self, source: Span<'_>) -> usize {
        let len = self.len().min(source.len);
        // SAFETY: both spans hold `len` bytes, and the constructors vouch for the access.
        unsafe { crate::memmove::copy(source.start, self.as_ptr(), len) };
        len
    }

    /// The same, for bytes that another core reads.
    #[inline(always)]
    pub fn overwrite(self, source: Span<'_>) -> usize {
        let len = self.len().min(source.len);
        // SAFETY: as in `copy_from`.
        unsafe { crate::memmove::overwrite(source.start, self.as_ptr(), len) };
        len
    }

    /// Takes its lines from the cores that hold them, and leaves zeros.
    pub(crate) fn claim(self) {
        // SAFETY: a span can be written.
        unsafe { crate::memmove::claim(self.as_ptr(), self.len()) }
    }
}

impl<'a> From<&'a [u8]> for Span<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), borrow: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for SpanMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self(Span { start: bytes.as_mut_ptr(), len: bytes.len(), borrow: PhantomData }, PhantomData)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copy_of_every_small_length_touches_only_its_bytes() {
        let source: Vec<u8> = (1..=70).collect();
        for len in 0..=source.len() {
            let mut out = [0; 72];
            assert_eq!(SpanMut::from(&mut out[1..]).copy_from(source[..len].into()), len);
            assert_eq!(out[1..=len], source[..len]);
            assert!(out[0] == 0 && out[len + 1..].iter().all(|&byte| byte == 0));
        }
    }

    #[test]
    fn range_that_overflows_is_refused() {
        let span = Span::from(&[0; 8][..]);
        assert!(span.get(usize::MAX, 2).is_none() && span.get(4, 5).is_none());
        assert_eq!(span.get(8, 0).map(Span::len), Some(0));
    }
}
