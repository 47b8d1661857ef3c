//! Memory that an endpoint allocates so that peers on its host can map it.
//!
//! The segment's first page holds one word, nonzero until the region is revoked.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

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
        open_word(&mapping).store(1, Ordering::Release);
        Ok(Self { mapping, file, len })
    }

    /// Its bytes.
    pub fn bytes(&self) -> SpanMut<'_> {
        // SAFETY: they follow the first page of the mapping, and no reference to them is made.
        unsafe { SpanMut::from_raw(self.mapping.at(page_size()).as_ptr(), self.len) }
    }

    /// Tells the peers that have mapped it to stop.
    pub fn revoke(&self) {
        open_word(&self.mapping).store(0, Ordering::SeqCst);
    }

    pub(crate) fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }
}
