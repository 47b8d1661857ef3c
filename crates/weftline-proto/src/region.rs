//! Memory that is open to peers.

use std::collections::BTreeSet;
use std::sync::Arc;

use weftline_link::{Rights, SharedMemory, Span, SpanMut};

use crate::completion::Fault;
use crate::peer::Peer;

/// Memory to open to peers.
#[derive(Debug)]
pub struct RegionSpec {
    /// Written only as far as `rights` allow.
    pub bytes: SpanMut<'static>,
    /// The offset by which peers name its first byte.
    pub base: u64,
    /// What they may do.
    pub rights: Rights,
    /// A network card may run atomics on it, which are not atomic against the processor's.
    pub native_atomics: bool,
    /// What backs it, if peers may map that.
    pub backing: Option<Arc<SharedMemory>>,
}

pub(crate) struct Region {
    /// They came from a [`SpanMut`].
    pub bytes: Span<'static>,
    pub base: u64,
    pub rights: Rights,
    pub native_atomics: bool,
    pub backing: Option<Arc<SharedMemory>>,
    /// Who has used it.
    pub peers: BTreeSet<Peer>,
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
