//! A peer's [`SharedMemory`](crate::SharedMemory), mapped into this process.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use weftline_sys::memory::{SharedMapping, page_size};

use crate::shared_memory::{open_word, segment_bytes};
use crate::{Rights, Span, Window};

pub(super) struct MappedRegion {
    mapping: Arc<SharedMapping>,
    bytes: Span<'static>,
    base: u64,
    rights: Rights,
}

impl MappedRegion {
    pub fn open(file: &OwnedFd, len: usize, base: u64, rights: Rights) -> io::Result<Self> {
        let mapping = SharedMapping::open(file, segment_bytes(len)?, rights != Rights::READ)?;
        // SAFETY: they follow the first page of the mapping, and `window` ties them to its life.
        let bytes = unsafe { Span::from_raw(mapping.at(page_size()).as_ptr(), len) };
        Ok(Self { mapping: mapping.into(), bytes, base, rights })
    }

    #[inline]
    pub fn window(&self) -> Window<'_> {
        let Self { ref mapping, bytes, base, rights } = *self;
        Window { bytes, base, rights, open: open_word(mapping), mapping }
    }

    pub fn is_open(&self) -> bool {
        open_word(&self.mapping).load(Ordering::Relaxed) != 0
    }
}
