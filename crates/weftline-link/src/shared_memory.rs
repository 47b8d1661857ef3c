//! Memory that an endpoint allocates so that peers on its host can map it.
//!
//! The segment's first page holds one word, nonzero while the memory is open as a region.

use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use weftline_sys::descriptor::{AsFd, BorrowedFd, OwnedFd};

use weftline_sys::memory::{SharedMapping, page_size};

use crate::SpanMut;

pub(crate) fn segment_bytes(len: usize) -> io::Result<usize> {
    len.checked_add(page_size()).ok_or(io::ErrorKind::OutOfMemory.into())
}

pub(crate) fn open_word(mapping: &SharedMapping) -> &AtomicU64 {
    // SAFETY: a segment is at least a page, and its first word is only used as an atomic.
    unsafe { mapping.at(0).as_ref() }
}

/// Page-aligned zeros in a segment of their own, which is never reused.
#[derive(Debug)]
pub struct SharedMemory {
    mapping: SharedMapping,
    /// `None` if peers must not map it.
    file: Option<OwnedFd>,
    len: usize,
    /// How many endpoints have it open.
    regions: AtomicUsize,
}

impl SharedMemory {
    /// The kernel stops peers from writing unless `peers_write`.
    pub fn new(len: usize, peers_write: bool) -> io::Result<Self> {
        // A segment's pages are charged only when touched, which would turn a refusal into a crash.
        if !weftline_sys::limits::can_allocate(len) {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let bytes = segment_bytes(len)?;
        let (mapping, file) = match SharedMapping::create("weftline-region", bytes, peers_write) {
            Ok((mapping, file)) => (mapping, Some(file)),
            // There may be no segments, or before Linux 5.1 no seal that keeps a peer from writing.
            Err(error) => {
                let (mapping, why) = (SharedMapping::private(bytes)?, crate::explain(&error));
                weftline_trace::log_later!(
                    INFO,
                    "local peers cannot map a region, so frames serve it: {why}"
                );
                (mapping, None)
            }
        };
        Ok(Self { mapping, file, len, regions: AtomicUsize::new(0) })
    }

    /// Its bytes.
    pub fn bytes(&self) -> SpanMut<'_> {
        // SAFETY: they follow the first page of the mapping, and no reference to them is made.
        unsafe { SpanMut::from_raw(self.mapping.at(page_size()).as_ptr(), self.len) }
    }

    /// Maps its bytes once more, at exactly this address.
    ///
    /// # Safety
    /// Nothing uses what is mapped there now.
    pub unsafe fn again_at(&self, address: *mut u8) -> io::Result<SharedMapping> {
        let file = self.file().ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: as the caller says.
        unsafe { SharedMapping::again_at(address, file, page_size(), self.len) }
    }

    /// An endpoint has opened it as a region.
    pub fn open(&self) {
        self.regions.fetch_add(1, Ordering::Relaxed);
        open_word(&self.mapping).store(1, Ordering::Release);
    }

    /// Undoes that. After the last, it tells the peers that have mapped it to stop.
    pub fn revoke(&self) {
        if self.regions.fetch_sub(1, Ordering::Relaxed) == 1 {
            open_word(&self.mapping).store(0, Ordering::SeqCst);
        }
    }

    pub(crate) fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }
}
