//! The bytes that a non-blocking operation owns until it has finished.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use weftline_link::{Span, SpanMut};
use weftline_proto::{Place, Source, Target};

use crate::device::{self, DeviceBuffer, DeviceSlice};
use crate::error::{Error, Result};
use crate::foreign::{Foreign, not_in_one_part};
use crate::lend;
use crate::remote::Piece;

/// Bytes that an operation takes, and hands back when it has finished or failed.
///
/// A receive or a get fills the bytes that a vector has, and never changes its length.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Buffer {
    /// One vector.
    Vec(Vec<u8>),
    /// Several, to gather from or scatter to.
    Parts(Vec<Vec<u8>>),
    /// Bytes that many sends and puts may read at once.
    Shared(Arc<[u8]>),
    /// GPU memory. Many sends and puts may share it, but a receive or a get must have the only handle.
    Device(Arc<DeviceBuffer>),
    /// Memory that stays its owner's. It has no bytes to give as a vector.
    Foreign(Foreign),
}

/// Moves a vector word by word. Wider loads would wait for the stores that have just written it.
#[inline(always)]
pub(crate) fn take_vector(bytes: &mut Vec<u8>) -> Vec<u8> {
    let (start, len, capacity) = (bytes.as_mut_ptr(), bytes.len(), bytes.capacity());
    // SAFETY: the parts are those of a vector, which is overwritten without being dropped.
    unsafe {
        std::ptr::write(bytes, Vec::new());
        Vec::from_raw_parts(start, len, capacity)
    }
}

/// The same for one that may be missing.
#[inline(always)]
pub(crate) fn take_some_vector(place: &mut Option<Vec<u8>>) -> Option<Vec<u8>> {
    let bytes = place.as_mut()?;
    let (start, len, capacity) = (bytes.as_mut_ptr(), bytes.len(), bytes.capacity());
    // SAFETY: as above.
    unsafe {
        std::ptr::write(place, None);
        Some(Vec::from_raw_parts(start, len, capacity))
    }
}

/// Passes a value to or from a call that is seldom made, by way of memory of its own. The code that spares
/// that call can then keep the value in registers.
#[inline(always)]
pub(crate) fn aside<T>(value: T) -> T {
    std::hint::cold_path();
    std::hint::black_box(&mut Some(value)).take().expect("it was just put there")
}

impl Buffer {
    pub(crate) const NONE: Self = Self::Vec(Vec::new());

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Vec(bytes) => bytes.len(),
            Self::Parts(parts) => parts.iter().map(Vec::len).sum(),
            Self::Shared(bytes) => bytes.len(),
            Self::Device(buffer) => buffer.len(),
            Self::Foreign(bytes) => bytes.len(),
        }
    }

    /// Lets `start` take its bytes, if they are one vector. If that makes nothing of them, `otherwise` gets it.
    #[inline(always)]
    pub(crate) fn start_with<T>(
        self,
        start: impl FnOnce(&mut Vec<u8>) -> Option<T>,
        otherwise: impl FnOnce(Self) -> T,
    ) -> T {
        // With nothing to drop on any way out, it can stay in registers.
        let mut this = ManuallyDrop::new(self);
        if let Self::Vec(bytes) = &mut *this {
            let mut bytes = ManuallyDrop::new(take_vector(bytes));
            return match start(&mut bytes) {
                Some(started) => started,
                None => otherwise(aside(Self::Vec(take_vector(&mut bytes)))),
            };
        }
        otherwise(aside(ManuallyDrop::into_inner(this)))
    }

    /// Checks that it could be spent.
    pub(crate) fn check_unspent(&self) -> Result<()> {
        if let Self::Foreign(bytes) = self { bytes.check_unspent() } else { Ok(()) }
    }

    /// Hands it back from an operation that never took it.
    #[inline(always)]
    pub(crate) fn handed_back(mut self) -> Self {
        let _ = self.spend();
        self
    }

    /// The bytes as one vector, copied unless they already are one.
    ///
    /// # Panics
    /// They are on a GPU whose driver has failed. [`Buffer::into_device`] never panics.
    #[inline(always)]
    pub fn into_vec(self) -> Vec<u8> {
        match self {
            Self::Vec(mut bytes) => take_vector(&mut bytes),
            other => take_vector(&mut aside(other).copy_to_vec()),
        }
    }

    #[cold]
    #[inline(never)]
    fn copy_to_vec(self) -> Vec<u8> {
        match self {
            Self::Vec(bytes) => bytes,
            Self::Parts(parts) => parts.concat(),
            Self::Shared(bytes) => bytes.to_vec(),
            Self::Foreign(_) => Vec::new(),
            Self::Device(buffer) => {
                let mut bytes = vec![0; buffer.len()];
                buffer.read(0, &mut bytes).expect("the GPU's driver has failed");
                bytes
            }
        }
    }

    /// The GPU memory, if it is that and this is its only handle. Otherwise the buffer comes back.
    pub fn into_device(self) -> Result<DeviceBuffer, Self> {
        if let Self::Device(buffer) = self {
            Arc::try_unwrap(buffer).map_err(Self::Device)
        } else {
            Err(self)
        }
    }

    /// Checks that it may be given to an operation, as each must before anything below.
    #[inline(always)]
    pub(crate) fn spend(&mut self) -> Result<()> {
        if let Self::Foreign(bytes) = self { bytes.spend() } else { Ok(()) }
    }

    /// # Safety
    /// The buffer has been [spent](Self::spend) on this operation, and is kept, unused, until the loan
    /// ends. So for those below.
    pub(crate) unsafe fn source(&self) -> Result<Source> {
        // SAFETY: as the caller says. Moving a buffer does not move its bytes.
        unsafe {
            Ok(match self {
                Self::Vec(bytes) => lend::span(bytes).into(),
                Self::Parts(parts) => lend::gather(parts),
                Self::Shared(bytes) => lend::span(bytes).into(),
                Self::Foreign(bytes) if bytes.is_on_gpu() => device::source(bytes.on_gpu(None)?),
                Self::Foreign(bytes) => match bytes.span() {
                    Some(whole) => whole.span().into(),
                    None => Source::gather(bytes.spans().map(SpanMut::span)),
                },
                Self::Device(buffer) => {
                    device::source(DeviceSlice::from(&**buffer).lend(buffer.drivers(), None)?)
                }
            })
        }
    }

    pub(crate) unsafe fn target(&mut self) -> Result<Target> {
        // SAFETY: as in `source`.
        unsafe {
            match self {
                Self::Parts(parts) => Ok(lend::scatter(parts)),
                Self::Device(buffer) => device_target(buffer, None),
                Self::Foreign(bytes) if bytes.is_on_gpu() => bytes.on_gpu(None).map(device::target),
                Self::Foreign(bytes) if bytes.span().is_none() => Ok(Target::scatter(bytes.spans())),
                other => other.whole_mut().map(Target::from),
            }
        }
    }

    /// The local and the remote side of a list, whose remote offsets count from `offset`.
    pub(crate) unsafe fn gather(&self, pieces: &[Piece], offset: u64) -> Result<(Source, Place)> {
        // SAFETY: as in `source`.
        unsafe {
            if let Self::Device(buffer) = self {
                let place = lend::place_of(pieces, buffer.len(), offset)?;
                return Ok((
                    device::source(DeviceSlice::from(&**buffer).lend(buffer.drivers(), Some(pieces))?),
                    place,
                ));
            }
            if let Self::Foreign(bytes) = self
                && bytes.is_on_gpu()
            {
                let place = lend::place_of(pieces, bytes.len(), offset)?;
                return Ok((device::source(bytes.on_gpu(Some(pieces))?), place));
            }
            let place = lend::place_of(pieces, self.whole()?.len(), offset)?;
            Ok((lend::gather_pieces(self.whole()?, pieces), place))
        }
    }

    pub(crate) unsafe fn scatter(&mut self, pieces: &[Piece], offset: u64) -> Result<(Target, Place)> {
        // SAFETY: as in `source`.
        unsafe {
            if let Self::Device(buffer) = self {
                let place = lend::place_of(pieces, buffer.len(), offset)?;
                return Ok((device_target(buffer, Some(pieces))?, place));
            }
            if let Self::Foreign(bytes) = self
                && bytes.is_on_gpu()
            {
                let place = lend::place_of(pieces, bytes.len(), offset)?;
                return Ok((device::target(bytes.on_gpu(Some(pieces))?), place));
            }
            let bytes = self.whole_mut()?;
            let place = lend::place_of(pieces, bytes.len(), offset)?;
            Ok((lend::scatter_pieces(bytes, pieces), place))
        }
    }

    unsafe fn whole(&self) -> Result<Span<'static>> {
        let bytes = match self {
            Self::Vec(bytes) => &bytes[..],
            Self::Shared(bytes) => bytes,
            Self::Foreign(bytes) => return bytes.span().map(SpanMut::span).ok_or_else(not_in_one_part),
            Self::Parts(_) | Self::Device(_) => {
                return Err(not_in_one_part());
            }
        };
        // SAFETY: as in `source`.
        Ok(unsafe { lend::span(bytes) })
    }

    unsafe fn whole_mut(&mut self) -> Result<SpanMut<'static>> {
        match self {
            // SAFETY: as in `source`.
            Self::Vec(bytes) => Ok(unsafe { lend::span_mut(bytes) }),
            Self::Foreign(bytes) => bytes.span().ok_or_else(not_in_one_part),
            Self::Parts(_) | Self::Device(_) => Err(not_in_one_part()),
            Self::Shared(_) => Err(Error::Invalid("a shared buffer cannot be written".into())),
        }
    }
}

/// # Safety
/// As for [`Buffer::source`].
unsafe fn device_target(buffer: &mut Arc<DeviceBuffer>, pieces: Option<&[Piece]>) -> Result<Target> {
    let buffer =
        Arc::get_mut(buffer).ok_or_else(|| Error::Invalid("a shared buffer cannot be written".into()))?;
    // SAFETY: as the caller says, and no other handle exists.
    Ok(device::target(unsafe { DeviceSlice::from(&*buffer).lend(buffer.drivers(), pieces) }?))
}

/// No bytes.
impl Default for Buffer {
    #[inline(always)]
    fn default() -> Self {
        Self::NONE
    }
}

impl From<Foreign> for Buffer {
    #[inline(always)]
    fn from(bytes: Foreign) -> Self {
        Self::Foreign(bytes)
    }
}

impl From<DeviceBuffer> for Buffer {
    fn from(buffer: DeviceBuffer) -> Self {
        Self::Device(buffer.into())
    }
}

impl From<Arc<DeviceBuffer>> for Buffer {
    fn from(buffer: Arc<DeviceBuffer>) -> Self {
        Self::Device(buffer)
    }
}

impl From<Vec<u8>> for Buffer {
    #[inline(always)]
    fn from(bytes: Vec<u8>) -> Self {
        Self::Vec(bytes)
    }
}

impl From<Vec<Vec<u8>>> for Buffer {
    fn from(parts: Vec<Vec<u8>>) -> Self {
        Self::Parts(parts)
    }
}

impl From<Arc<[u8]>> for Buffer {
    fn from(bytes: Arc<[u8]>) -> Self {
        Self::Shared(bytes)
    }
}
