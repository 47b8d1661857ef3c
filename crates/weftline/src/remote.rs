//! What describes an access to a peer's region.

use weftline_proto::{
    AccessOptions, AtomicOp, AtomicRequest, Datatype, Level, Peer, Place, Report, Request, Target,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::{Error, Result};
use crate::traced::Outcome;

/// What a peer needs to use a region. Keep it as a password: `Debug` hides it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(u64);

impl Key {
    /// The key that [`Key::to_bits`] gave.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The key as a number, to send to a peer.
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    pub(crate) fn random() -> Result<Self> {
        let mut bits = 0u64;
        Self::randomise(bits.as_mut_bytes()).map(|()| Self(bits))
    }

    pub(crate) fn randomise(bytes: &mut [u8]) -> Result<()> {
        getrandom::fill(bytes).map_err(|error| Error::system("making a key")(std::io::Error::other(error)))
    }
}

impl std::fmt::Debug for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Key(..)")
    }
}

impl Outcome for Key {}

/// A place in a peer's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Remote {
    pub(crate) peer: Peer,
    pub(crate) key: Key,
    pub(crate) offset: u64,
    until_visible: bool,
}

impl Remote {
    /// The start of the region that `peer` has under `key`.
    pub const fn new(peer: Peer, key: Key) -> Self {
        Self { peer, key, offset: 0, until_visible: false }
    }

    /// This offset in the same region.
    pub const fn at(self, offset: u64) -> Self {
        Self { offset, ..self }
    }

    /// To which a put that does not block finishes only once it is visible, as one that blocks does.
    pub const fn until_visible(self) -> Self {
        Self { until_visible: true, ..self }
    }

    #[inline(always)]
    pub(crate) fn options(self, level: Level, report: Report) -> AccessOptions {
        let level = if self.until_visible { Level::Delivered } else { level };
        AccessOptions { key: self.key.to_bits(), level, inject: false, fence: false, report }
    }

    #[inline(always)]
    pub(crate) fn place(self) -> Place {
        Place::At(self.offset)
    }

    /// Those of a traced access.
    #[inline(always)]
    pub(crate) fn values(self, len: usize) -> [u64; 5] {
        [0, self.peer.index().into(), self.offset, len as u64, 0]
    }

    /// Stands for the whole peer, in a flush.
    pub(crate) fn whole(peer: Peer) -> Self {
        Self::new(peer, Key::from_bits(0))
    }
}

/// One piece of a list: `len` bytes at an offset in the local buffer, and at one in the region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Where it is in the local buffer.
    pub local: usize,
    /// Where it is in the region, from the [`Remote`]'s offset.
    pub remote: u64,
    /// Its length in bytes.
    pub len: usize,
}

/// An integer that remote atomics work on: `u32`, `i32`, `u64` or `i64`.
///
/// One that is not aligned is changed by the region's owner, and is atomic only against other remote atomics.
pub trait Word: sealed::Word {}

pub(crate) mod sealed {
    pub trait Word: Copy + Default + super::FromBytes + super::IntoBytes + super::Immutable {
        const DATATYPE: super::Datatype;
    }
}

macro_rules! words {
    ($($word:ty => $datatype:ident),*) => {$(
        impl Word for $word {}
        impl sealed::Word for $word {
            const DATATYPE: Datatype = Datatype::$datatype;
        }
    )*};
}

words!(u32 => U32, i32 => I32, u64 => U64, i64 => I64);

/// A change to one word, whose old value is returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic<W> {
    /// Adds this, wrapping.
    FetchAdd(W),
    /// Stores this.
    Swap(W),
    /// Stores `new` if the word is `expected`.
    #[allow(missing_docs)]
    CompareSwap { expected: W, new: W },
}

impl<W: Word> Atomic<W> {
    #[inline(always)]
    pub(crate) fn request(self, old: Target) -> Request {
        let (op, operands) = match self {
            Self::FetchAdd(value) => (AtomicOp::Add, [value; 2]),
            Self::Swap(value) => (AtomicOp::Swap, [value; 2]),
            Self::CompareSwap { expected, new } => (AtomicOp::SwapIfEqual, [new, expected]),
        };
        let operands = operands[..op.arity()].as_bytes().into();
        Request::Atomic(AtomicRequest { op, datatype: W::DATATYPE, count: 1, operands, old: Some(old) })
    }
}
