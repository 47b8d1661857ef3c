//! Memory that is open to peers.

use std::collections::BTreeSet;
use std::sync::Arc;

use weftline_link::{Rights, SharedMemory, Span, SpanMut};

use crate::completion::Fault;
use crate::peer::Peer;

/// Memory to open to peers.
#[derive(Debug)]
pub struct RegionSpec {
    /// Written only as far as `rights` and `is_writable` allow.
    pub bytes: SpanMut<'static>,
    /// The offset by which peers name its first byte.
    pub base: u64,
    /// What they may do.
    pub rights: Rights,
    /// Our own gets may write it, whatever peers may do.
    pub is_writable: bool,
    /// A network card may run atomics on it, which are not atomic against the processor's.
    pub native_atomics: bool,
    /// Peers' accesses are [counted](crate::Engine::take_access_counts), and so are all served by us.
    pub is_counted: bool,
    /// What backs it, if peers may map that.
    pub backing: Option<Arc<SharedMemory>>,
}

pub(crate) struct Region {
    /// They came from a [`SpanMut`].
    pub bytes: Span<'static>,
    pub base: u64,
    pub rights: Rights,
    pub is_writable: bool,
    pub native_atomics: bool,
    pub backing: Option<Arc<SharedMemory>>,
    pub is_counted: bool,
    /// Who has used it.
    pub peers: BTreeSet<Peer>,
    /// For a grant, the key of the region whose bytes it has.
    pub parent: Option<u64>,
    /// The keys of its grants.
    pub grants: BTreeSet<u64>,
    /// A series of ours has read or written it.
    pub is_planned: bool,
}

impl RegionSpec {
    /// Memory that may be written, whose offsets start at zero, and which nothing else backs or counts.
    pub fn writable(bytes: SpanMut<'static>, rights: Rights) -> Self {
        Self {
            bytes,
            base: 0,
            rights,
            is_writable: true,
            native_atomics: false,
            is_counted: false,
            backing: None,
        }
    }
}

impl From<RegionSpec> for Region {
    fn from(
        RegionSpec { bytes, base, rights, is_writable, native_atomics, is_counted, backing }: RegionSpec,
    ) -> Self {
        let (peers, grants) = Default::default();
        Self {
            bytes: bytes.span(),
            base,
            rights,
            is_writable,
            native_atomics,
            is_counted,
            backing,
            peers,
            parent: None,
            grants,
            is_planned: false,
        }
    }
}

impl Region {
    /// The same bytes with fewer rights, for a region whose key is `key`.
    pub fn granted(&self, key: u64, rights: Rights) -> Self {
        let (peers, grants) = Default::default();
        Self {
            rights,
            native_atomics: false,
            backing: None,
            peers,
            parent: Some(key),
            grants,
            is_planned: false,
            ..*self
        }
    }
}

/// The accesses that peers have made to a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AccessCounts {
    /// Gets, and atomics that only read.
    pub reads: u64,
    /// Puts, and atomics that return nothing.
    pub writes: u64,
    /// The other atomics.
    pub updates: u64,
}

/// A put has become visible in one of our regions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notification {
    /// Who made it.
    pub peer: Peer,
    /// The value that came with it.
    pub data: u64,
    /// Where it, or its first piece, starts.
    pub offset: u64,
    /// Its length in bytes.
    pub len: usize,
    /// The region's key.
    pub key: u64,
}

/// The part of `bytes`, which peers know as starting at `base`, that they mean by `offset` and `len`.
#[inline(always)]
pub(crate) fn locate(bytes: Span<'_>, base: u64, offset: u64, len: u64) -> Result<Span<'_>, Fault> {
    let start = offset.checked_sub(base).and_then(|start| usize::try_from(start).ok());
    start
        .zip(usize::try_from(len).ok())
        .and_then(|(start, len)| bytes.get(start, len))
        .ok_or(Fault::OutOfBounds)
}
