//! Bytes as the kernel takes them in a list.
//!
//! Unlike [`std::io::IoSlice`], these can name bytes that another process or a device touches meanwhile.

use std::marker::PhantomData;

/// Bytes that the kernel may read for `'a`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct IoVec<'a> {
    pub(crate) start: *const u8,
    pub(crate) len: usize,
    borrow: PhantomData<&'a [u8]>,
}

/// Bytes that the kernel may write for `'a`.
#[derive(Debug)]
#[repr(transparent)]
pub struct IoVecMut<'a>(pub(crate) IoVec<'a>);

#[cfg(unix)]
const _: () = assert!(
    size_of::<IoVec<'_>>() == size_of::<libc::iovec>()
        && std::mem::offset_of!(IoVec<'_>, len) == std::mem::offset_of!(libc::iovec, iov_len)
);

impl IoVec<'_> {
    /// # Safety
    /// The `len` bytes at `start` stay readable for as long as this is used.
    #[inline(always)]
    pub const unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self { start, len, borrow: PhantomData }
    }
}

impl IoVecMut<'_> {
    /// # Safety
    /// The `len` bytes at `start` stay writable for as long as this is used, and no Rust reference to
    /// them is used meanwhile.
    #[inline(always)]
    pub const unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self(IoVec { start, len, borrow: PhantomData })
    }
}

impl<'a> From<&'a [u8]> for IoVec<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), borrow: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for IoVecMut<'a> {
    #[inline(always)]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self(IoVec { start: bytes.as_mut_ptr(), len: bytes.len(), borrow: PhantomData })
    }
}
