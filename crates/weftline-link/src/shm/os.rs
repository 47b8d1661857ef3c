//! The operating system's part in shared memory: sealed segments and cross-process copies.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{MemfdFlags, SealFlags};
pub(super) use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags};
pub(super) use rustix::param::page_size;

use crate::SpanMut;

/// A mapped segment that cannot shrink, so touching it cannot raise a signal.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it hands out only raw addresses, of memory that is shared anyway.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// A new segment of zeros. Whoever is given the descriptor can write only if `peers_write`.
    pub fn create(name: &str, len: usize, peers_write: bool) -> io::Result<(Self, OwnedFd)> {
        let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, len as u64)?;
        let mapping = Self::map(&file, len, true)?;
        let mut seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        seals.set(SealFlags::FUTURE_WRITE, !peers_write);
        rustix::fs::fcntl_add_seals(&file, seals)?;
        Ok((mapping, file))
    }

    /// Maps a segment that a peer sent.
    pub fn open(file: &OwnedFd, len: usize, writable: bool) -> io::Result<Self> {
        let sealed = rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        if !sealed || rustix::fs::fstat(file)?.st_size as u64 != len as u64 {
            return Err(io::Error::other("the peer's segment is unsealed or has the wrong size"));
        }
        Self::map(file, len, writable)
    }

    fn map(file: impl AsFd, len: usize, writable: bool) -> io::Result<Self> {
        let protection = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { rustix::mm::mmap(ptr::null_mut(), len, protection, MapFlags::SHARED, file, 0)? };
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    /// The address `offset` bytes in.
    pub fn at<T>(&self, offset: usize) -> NonNull<T> {
        assert!(offset <= self.len);
        // SAFETY: it lies inside the mapping, or just past it.
        unsafe { self.start.add(offset).cast() }
    }

    /// Makes the pages of `bytes` in one call, which spares a fault for each. Old kernels refuse.
    pub fn populate(bytes: SpanMut<'_>) {
        let bytes = whole_pages(bytes, page_size());
        // SAFETY: it changes no byte.
        let _ =
            unsafe { rustix::mm::madvise(bytes.as_ptr().cast(), bytes.len(), Advice::LinuxPopulateWrite) };
    }

    /// Gives the whole pages within `bytes` back to the kernel; they read as zeros afterwards.
    pub fn release(bytes: SpanMut<'_>) {
        let bytes = whole_pages(bytes, page_size());
        // SAFETY: this only zeroes bytes that may be written anyway.
        let _ = unsafe { rustix::mm::madvise(bytes.as_ptr().cast(), bytes.len(), Advice::LinuxRemove) };
    }
}

/// A segment is laid out for 4 KiB pages. With larger ones, the kernel would refuse the start of a
/// range, or round its end up over what follows.
fn whole_pages(bytes: SpanMut<'_>, page_bytes: usize) -> SpanMut<'_> {
    let start = bytes.as_ptr().addr();
    let aligned = bytes.skip(start.next_multiple_of(page_bytes) - start);
    aligned.take(aligned.len() / page_bytes * page_bytes)
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` made, and what points into it is dropped with it.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// An address and a length in another process. It is laid out as an `iovec`.
pub(crate) type Remote = [usize; 2];

/// Copies `from`, in process `pid`, to `into`, in order. Returns how many bytes came.
pub(crate) fn read_process(pid: i32, into: &[SpanMut<'_>], from: &[Remote]) -> io::Result<usize> {
    // SAFETY: both lists are laid out as `iovec`s, and the kernel writes only to the spans.
    let read = unsafe {
        libc::process_vm_readv(
            pid,
            into.as_ptr().cast(),
            into.len() as _,
            from.as_ptr().cast(),
            from.len() as _,
            0,
        )
    };
    usize::try_from(read).map_err(|_| io::Error::last_os_error())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_pages_are_released_whatever_their_size() {
        let mut memory = vec![0; 1 << 20];
        let start = memory.as_ptr().align_offset(64 << 10) + 4096;
        let bytes = SpanMut::from(&mut memory[start..][..256 << 10]);
        for (page_kib, skipped_kib, len_kib) in [(4, 0, 256), (16, 12, 240), (64, 60, 192)] {
            let pages = whole_pages(bytes, page_kib << 10);
            assert_eq!(
                (pages.as_ptr(), pages.len()),
                (bytes.skip(skipped_kib << 10).as_ptr(), len_kib << 10)
            );
        }
    }
}
