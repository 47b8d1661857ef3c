//! What the faces in other languages need of a shared endpoint: a way to lend it their memory.

use std::sync::Arc;

use weftline_link::SpanMut;
use weftline_mem::device::{Drivers, Memory};

use crate::device::{DeviceSlice, Place, Stream};
use crate::raw::{Bytes, Location, Registration};
use crate::shared::Topic;
use crate::{Buffer, Envelope, Error, Key, Peer, Piece, Result, SharedEndpoint, Traffic, lend};

/// A [`Buffer`] that someone else owns, on the host or on a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Foreign {
    start: usize,
    len: usize,
    gpu: Option<Arc<OnGpu>>,
}

struct OnGpu {
    drivers: &'static Drivers,
    after: Option<Stream>,
}

impl PartialEq for OnGpu {
    fn eq(&self, other: &Self) -> bool {
        self.after == other.after
    }
}

impl Eq for OnGpu {}

impl std::fmt::Debug for OnGpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "after {:?}", self.after)
    }
}

impl Foreign {
    /// GPU memory is not touched until the work queued on `after`, when its operation starts, has ended.
    ///
    /// # Safety
    /// The bytes stay valid, as the [raw](crate::raw) layer demands, until the operation that takes this
    /// has handed it back. A call, a receive and the reading of a body also let go when they are dropped.
    #[inline(always)]
    pub unsafe fn new(
        endpoint: &SharedEndpoint,
        bytes: Bytes,
        location: Location,
        after: Option<Stream>,
    ) -> Self {
        let (start, len) = (bytes.start.expose_provenance(), bytes.len);
        let gpu = (location != Location::Host && len > 0).then(|| endpoint.lock().endpoint.drivers);
        // A driver's failure is reported when the operation starts.
        let is_gpu = |drivers: &&Drivers| {
            location == Location::Device || matches!(drivers.locate(start), Ok(Place::Device(_)) | Err(_))
        };
        Self { start, len, gpu: gpu.filter(is_gpu).map(|drivers| Arc::new(OnGpu { drivers, after })) }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// Its bytes, if they are on the host.
    #[inline(always)]
    pub(crate) fn span(&self) -> SpanMut<'static> {
        // SAFETY: `new`'s caller vouches for them, and only a receive or a get writes through this.
        unsafe { SpanMut::from_raw(std::ptr::with_exposed_provenance_mut(self.start), self.len) }
    }

    /// Its bytes on a GPU, or the local side of `pieces` that have been checked against its length.
    pub(crate) fn on_gpu(&self, pieces: Option<&[Piece]>) -> Result<Option<Memory>> {
        let Some(OnGpu { drivers, after }) = self.gpu.as_deref() else { return Ok(None) };
        // SAFETY: `new`'s caller vouches for them.
        unsafe {
            let bytes = DeviceSlice::from_raw(self.span().as_ptr(), self.len);
            after.map_or(bytes, |stream| bytes.after(stream)).lend(drivers, pieces)
        }
    }
}

impl From<Foreign> for Buffer {
    #[inline(always)]
    fn from(bytes: Foreign) -> Self {
        Self::Foreign(bytes)
    }
}

/// A list of pieces, as the raw layer's puts and gets take it.
#[doc(hidden)]
pub struct List {
    pub parts: Vec<Bytes>,
    pub pieces: Vec<[u64; 2]>,
}

impl List {
    /// Checks the pieces against the buffer that they are of.
    pub fn new(buffer: Bytes, pieces: impl ExactSizeIterator<Item = Piece> + Clone) -> Result<Self> {
        lend::check_pieces(pieces.clone(), buffer.len)?;
        let sides = |Piece { local, remote, len }| {
            (Bytes::new(buffer.start.wrapping_add(local), len), [remote, len as u64])
        };
        let (parts, pieces) = pieces.map(sides).unzip();
        Ok(Self { parts, pieces })
    }
}

#[doc(hidden)]
impl Error {
    pub fn truncated(envelope: Envelope, stored: usize) -> Self {
        Self::Truncated { envelope, stored }
    }
}

#[doc(hidden)]
impl SharedEndpoint {
    /// # Safety
    /// As for [`Raw::register`](crate::raw::Raw::register), until [`SharedEndpoint::revoke`].
    pub unsafe fn register_raw(&self, bytes: Bytes, registration: Registration) -> Result<Key> {
        // SAFETY: as the caller says.
        unsafe { self.lock().open()?.raw().register(bytes, registration) }
    }

    /// Closes a region. In a forked child it does nothing.
    pub fn revoke(&self, key: Key) {
        if let Some(mut state) = self.hub().lock_unless_inherited() {
            state.with(|endpoint| endpoint.raw().revoke(key));
        }
    }

    /// Has those in [`SharedEndpoint::wait_until`] or `accept`, and the event loop, look again.
    pub fn announce(&self) {
        if let Some(mut state) = self.hub().lock_unless_inherited() {
            state.seat.wake(Topic::News);
        }
    }

    /// The traffic with one peer or all, on one link or all; and those peers' failovers.
    pub fn totals(&self, only: Option<Peer>, link: Option<&str>) -> (Traffic, u64) {
        let peers = || self.peers().filter(|&peer| only.is_none_or(|only| only == peer));
        let chosen = |name: &str| link.is_none_or(|link| link.trim().eq_ignore_ascii_case(name));
        let links = peers().flat_map(|peer| self.traffic(peer)).filter(|(name, _)| chosen(name));
        (
            links.map(|(_, traffic)| traffic).sum(),
            peers().map(|peer| self.path_counters(peer).failovers).sum(),
        )
    }
}
