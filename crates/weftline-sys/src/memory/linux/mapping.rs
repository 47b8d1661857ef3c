//! A range of addresses that is unmapped when dropped. The public types are built on it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};

use rustix::mm::{self, MapFlags, ProtFlags};

pub(super) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

#[derive(Debug)]
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it hands out only raw addresses, and any thread may unmap them.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeros that belong to this process.
    pub fn zeros(len: usize) -> io::Result<Self> {
        Self::private(len, READ_WRITE)
    }

    /// Part of a file, which grows to hold it.
    pub fn of_file(file: &File, offset: u64, len: usize) -> io::Result<Self> {
        crate::limits::check_file_size(offset.saturating_add(len as u64))?;
        // Otherwise a full disk would show as SIGBUS at some later store.
        // SAFETY: it touches no memory.
        match unsafe { libc::posix_fallocate(file.as_raw_fd(), offset as libc::off_t, len as libc::off_t) } {
            0 => Self::shared(file.as_fd(), offset, len, READ_WRITE),
            error => Err(io::Error::from_raw_os_error(error)),
        }
    }

    /// Zeros with these rights.
    pub fn private(len: usize, rights: ProtFlags) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE) }?;
        Self::new(start.cast(), len)
    }

    /// Part of a file, as everyone else who maps it sees it.
    pub fn shared(file: BorrowedFd<'_>, offset: u64, len: usize, rights: ProtFlags) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, rights, MapFlags::SHARED, file, offset) }?;
        Self::new(start.cast(), len)
    }

    /// The same at exactly this address.
    ///
    /// # Safety
    /// Nothing uses what is mapped there now.
    pub unsafe fn shared_at(
        address: *mut u8,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<Self> {
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: as the caller says.
        Self::new(unsafe { mm::mmap(address.cast(), len, READ_WRITE, flags, file, offset) }?.cast(), len)
    }

    /// Zeroed pages at an address that `random` picks from the lowest 64 TiB, or where the system likes.
    pub fn anywhere(len: usize, random: u64) -> io::Result<Self> {
        let hint = ptr::without_provenance_mut((random % (1 << 46)) as usize & !(super::page_size() - 1));
        // SAFETY: without `FIXED`, the kernel takes the address only if it is free.
        let start = unsafe { mm::mmap_anonymous(hint, len, READ_WRITE, MapFlags::PRIVATE) }?;
        Self::new(start.cast(), len)
    }

    fn new(start: *mut u8, len: usize) -> io::Result<Self> {
        Ok(Self { start: NonNull::new(start).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    #[inline(always)]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn addresses(&self) -> Range<usize> {
        let start = self.start.as_ptr().expose_provenance();
        start..start + self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and no borrow of it is left.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
