//! Memory that the APIs in other languages lend to an operation, and keep owning.

use std::sync::Arc;

use weftline_link::SpanMut;
use weftline_mem::device::{Drivers, Memory};

use crate::device::{DeviceSlice, Place, Stream};
use crate::error::{Error, Result};
use crate::lend;
use crate::parts::{Bytes, Location};
use crate::remote::Piece;

/// A [`Buffer`](crate::Buffer) that someone else owns, on the host or on a GPU.
///
/// It is good for one operation. A clone, and the one that comes back, name the memory but do not lend it:
/// an operation refuses them.
#[derive(Debug, PartialEq, Eq)]
pub struct Foreign {
    start: usize,
    len: usize,
    gpu: Option<Arc<OnGpu>>,
    state: State,
}

/// A whole word, so that a buffer has no padding to copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
enum State {
    Fresh,
    Spent,
}

impl Clone for Foreign {
    fn clone(&self) -> Self {
        Self { gpu: self.gpu.clone(), state: State::Spent, ..*self }
    }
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
    /// # Safety
    /// As for [`Foreign::new`].
    #[inline(always)]
    pub(crate) unsafe fn with_drivers(
        drivers: &'static Drivers,
        bytes: Bytes,
        location: Location,
        after: Option<Stream>,
    ) -> Self {
        let (start, len) = (bytes.start.expose_provenance(), bytes.len);
        // A driver's failure is reported when the operation starts.
        let is_gpu = location != Location::Host
            && len > 0
            && (location == Location::Device
                || matches!(drivers.locate(start), Ok(Place::Device(_)) | Err(_)));
        Self { start, len, gpu: is_gpu.then(|| Arc::new(OnGpu { drivers, after })), state: State::Fresh }
    }

    #[inline(always)]
    pub(crate) fn check_unspent(&self) -> Result<()> {
        let spent =
            || Error::Invalid("this foreign buffer has been used, or is a clone: make a new one".into());
        if self.state == State::Spent { Err(spent()) } else { Ok(()) }
    }

    /// Begins its one loan.
    #[inline(always)]
    pub(crate) fn spend(&mut self) -> Result<()> {
        self.check_unspent().map(|()| self.state = State::Spent)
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
