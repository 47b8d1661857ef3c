//! A peer's [`SharedMemory`](crate::SharedMemory), mapped into this process.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use weftline_sys::descriptor::OwnedFd;

use hashbrown::HashMap;
use weftline_sys::memory::{SharedMapping, page_size};

use crate::shared_memory::{open_word, segment_bytes};
use crate::{Rights, Span, Window};

#[derive(Clone)]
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

    #[inline(always)]
    fn window(&self) -> Window<'_> {
        let Self { ref mapping, bytes, base, rights } = *self;
        Window { bytes, base, rights, open: open_word(mapping), mapping }
    }

    fn is_open(&self) -> bool {
        open_word(&self.mapping).load(Ordering::Relaxed) != 0
    }
}

/// One peer's, by key.
#[derive(Default)]
pub(super) struct MappedRegions {
    /// The last one asked for, which then takes no hashing.
    recent: Option<(u64, MappedRegion)>,
    all: HashMap<u64, MappedRegion>,
}

impl MappedRegions {
    #[inline(always)]
    pub fn window(&mut self, key: u64) -> Option<Window<'_>> {
        if self.recent.as_ref().is_none_or(|recent| recent.0 != key) {
            self.recall(key);
        }
        Some(self.recent.as_ref()?.1.window())
    }

    #[inline(never)]
    fn recall(&mut self, key: u64) {
        self.recent = self.all.get(&key).map(|region| (key, region.clone()));
    }

    pub fn insert(&mut self, key: u64, region: MappedRegion) {
        self.recent = None;
        self.all.insert(key, region);
    }

    /// Unmaps those that their owner has revoked, and gives their keys.
    pub fn drop_revoked(&mut self) -> impl Iterator<Item = u64> {
        self.recent = None;
        self.all.extract_if(|_, region| !region.is_open()).map(|(key, _)| key)
    }
}
