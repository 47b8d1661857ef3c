//! The bytes that a non-blocking operation owns until it has finished.

use std::sync::Arc;

use weftline_link::{Span, SpanMut};
use weftline_proto::{Source, Target};

use crate::{Error, Result, lend};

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
}

impl Buffer {
    pub(crate) const NONE: Self = Self::Vec(Vec::new());

    /// The bytes as one vector, copied unless they already are one.
    pub fn into_vec(self) -> Vec<u8> {
        match self {
            Self::Vec(bytes) => bytes,
            Self::Parts(parts) => parts.concat(),
            Self::Shared(bytes) => bytes.to_vec(),
        }
    }

    /// # Safety
    /// The buffer is kept, unused, until the loan ends. So for the three below.
    pub(crate) unsafe fn source(&self) -> Source {
        // SAFETY: as the caller says. Moving a buffer does not move its bytes.
        unsafe {
            match self {
                Self::Vec(bytes) => lend::span(bytes).into(),
                Self::Parts(parts) => lend::gather(parts),
                Self::Shared(bytes) => lend::span(bytes).into(),
            }
        }
    }

    pub(crate) unsafe fn target(&mut self) -> Result<Target> {
        // SAFETY: as in `source`.
        unsafe {
            match self {
                Self::Parts(parts) => Ok(lend::scatter(parts)),
                other => other.whole_mut().map(Target::from),
            }
        }
    }

    pub(crate) unsafe fn whole(&self) -> Result<Span<'static>> {
        let bytes = match self {
            Self::Vec(bytes) => &bytes[..],
            Self::Shared(bytes) => bytes,
            Self::Parts(_) => {
                return Err(Error::Invalid("a list of pieces needs a buffer in one part".into()));
            }
        };
        // SAFETY: as in `source`.
        Ok(unsafe { lend::span(bytes) })
    }

    pub(crate) unsafe fn whole_mut(&mut self) -> Result<SpanMut<'static>> {
        match self {
            // SAFETY: as in `source`.
            Self::Vec(bytes) => Ok(unsafe { lend::span_mut(bytes) }),
            Self::Parts(_) => Err(Error::Invalid("a list of pieces needs a buffer in one part".into())),
            Self::Shared(_) => Err(Error::Invalid("a shared buffer cannot be written".into())),
        }
    }
}

impl From<Vec<u8>> for Buffer {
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
