//! Memory that is shared with another process by passing it a descriptor.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, ProtFlags};

use super::mapping::{Mapping, READ_WRITE};
use super::page_size;
use crate::IoVecMut;

/// A mapped segment that cannot shrink, so touching it cannot raise a signal. It has no name in any
/// file system, so it leaves nothing behind.
#[derive(Debug)]
pub struct SharedMapping(Mapping);

impl SharedMapping {
    /// A new segment of zeros, and the descriptor that opens it. `label` shows only in diagnostics.
    ///
    /// Whoever is given the descriptor can write only if `peers_write`. Linux before 5.1 cannot forbid
    /// that, and the error is then [`io::ErrorKind::InvalidInput`].
    pub fn create(label: &str, len: usize, peers_write: bool) -> io::Result<(Self, OwnedFd)> {
        crate::limits::check_file_size(len as u64)?;
        let file = fs::memfd_create(label, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, len as u64)?;
        let mapping = Mapping::shared(file.as_fd(), 0, len, READ_WRITE)?;
        let mut seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        seals.set(SealFlags::FUTURE_WRITE, !peers_write);
        fs::fcntl_add_seals(&file, seals)?;
        Ok((Self(mapping), file))
    }

    /// Zeros that no peer can be given, for where a segment cannot be made.
    pub fn private(len: usize) -> io::Result<Self> {
        Mapping::private(len, READ_WRITE).map(Self)
    }

    /// Maps a segment that a peer sent, which must have `len` bytes.
    pub fn open(file: &OwnedFd, len: usize, writable: bool) -> io::Result<Self> {
        let sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        if !sealed || fs::fstat(file)?.st_size as u64 != len as u64 {
            return Err(io::Error::other("the peer's segment is unsealed or has the wrong size"));
        }
        Mapping::shared(file.as_fd(), 0, len, if writable { READ_WRITE } else { ProtFlags::READ }).map(Self)
    }

    /// Maps part of a segment of ours once more, at exactly this address.
    ///
    /// # Safety
    /// Nothing uses what is mapped there now.
    pub unsafe fn again_at(
        address: *mut u8,
        file: BorrowedFd<'_>,
        offset: usize,
        len: usize,
    ) -> io::Result<Self> {
        // SAFETY: as the caller says.
        unsafe { Mapping::shared_at(address, file, offset as u64, len) }.map(Self)
    }

    /// The address `offset` bytes in.
    ///
    /// # Panics
    /// The offset lies beyond the end.
    #[inline]
    pub fn at<T>(&self, offset: usize) -> NonNull<T> {
        assert!(offset <= self.0.len());
        // SAFETY: it lies inside the mapping, or just past it.
        unsafe { self.0.start().add(offset).cast() }
    }
}

/// Makes the whole pages within `bytes` in one call, which spares a fault for each. Old kernels do nothing.
pub fn populate(bytes: IoVecMut<'_>) {
    let (start, len) = pages_within(&bytes);
    // SAFETY: it changes no byte.
    let _ = unsafe { mm::madvise(start.cast(), len, Advice::LinuxPopulateWrite) };
}

/// The same for words that other threads may be using.
pub fn populate_words(words: &[std::sync::atomic::AtomicU64]) {
    // SAFETY: atomics may be written through any reference, and only the range's bounds are used.
    populate(unsafe { IoVecMut::from_raw(words.as_ptr().cast_mut().cast(), size_of_val(words)) });
}

/// Gives back the whole pages within `bytes`, which lie in a [`SharedMapping`]. They read as zeros afterwards.
pub fn release_shared(bytes: IoVecMut<'_>) {
    let (start, len) = pages_within(&bytes);
    // SAFETY: this only zeroes bytes that may be written anyway.
    let _ = unsafe { mm::madvise(start.cast(), len, Advice::LinuxRemove) };
}

fn pages_within(IoVecMut(bytes): &IoVecMut<'_>) -> (*mut u8, usize) {
    let pages = whole_pages(bytes.start.addr()..bytes.start.addr() + bytes.len, page_size());
    (bytes.start.cast_mut().with_addr(pages.start), pages.len())
}

/// Segments are laid out for 4 KiB pages. With larger ones, the kernel would refuse the start of a range,
/// or round its end up over what follows.
fn whole_pages(bytes: Range<usize>, page_bytes: usize) -> Range<usize> {
    bytes.start.next_multiple_of(page_bytes)..bytes.end / page_bytes * page_bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_pages_are_released_whatever_their_size() {
        let start = (64 << 10) + 4096;
        for (page_kib, skipped_kib, len_kib) in [(4, 0, 256), (16, 12, 240), (64, 60, 192)] {
            let pages = whole_pages(start..start + (256 << 10), page_kib << 10);
            assert_eq!((pages.start, pages.len()), (start + (skipped_kib << 10), len_kib << 10));
        }
        assert_eq!(whole_pages(100..200, 4096).len(), 0);
    }

    #[test]
    fn a_segment_opens_only_at_its_size_and_with_the_rights_given() {
        let (_mapping, file) = SharedMapping::create("test", 8192, false).unwrap();
        assert!(SharedMapping::open(&file, 8192, false).is_ok());
        assert!(SharedMapping::open(&file, 8192, true).is_err());
        assert!(SharedMapping::open(&file, 4096, false).is_err());
    }
}
