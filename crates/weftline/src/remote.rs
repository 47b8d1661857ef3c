//! Access to peers' regions: what describes it, and the calls that block.

use weftline_proto::{AccessOptions, AtomicOp, AtomicRequest, Datatype, Place, Report, Request, Target};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::endpoint::BLOCKING;
use crate::traced::{calls_for, end};
use crate::{Endpoint, Key, Level, Peer, Result, lend};

/// A place in a peer's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Remote {
    pub(crate) peer: Peer,
    key: Key,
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

/// An integer that remote atomics work on: `u32`, `i32`, `u64` or `i64`. It must be aligned.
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

impl Endpoint {
    #[inline(always)]
    pub(crate) fn access(&mut self, remote: Remote, request: Request, place: Place) -> Result<()> {
        let options = remote.options(Level::Delivered, BLOCKING);
        let call =
            weftline_trace::is_on().then(|| self.enter_access(calls_for(&request).0, remote, request.len()));
        let outcome = self
            .block(Some(remote.peer), |engine, links| {
                engine.access(links, remote.peer, request, place, options)
            })
            .map(|_| ());
        end(call, outcome)
    }

    /// Writes to a peer's region, and returns once the bytes are visible there.
    #[inline]
    pub fn put(&mut self, to: Remote, bytes: &[u8]) -> Result<()> {
        // SAFETY: `block` ends the loan before it returns.
        self.access(to, Request::Put(unsafe { lend::span(bytes) }.into(), None), to.place())
    }

    /// As [`Endpoint::put`], and then the peer gets a [`Notification`](crate::Notification) with `data`.
    pub fn put_notify(&mut self, to: Remote, bytes: &[u8], data: u64) -> Result<()> {
        // SAFETY: `block` ends the loan before it returns.
        self.access(to, Request::Put(unsafe { lend::span(bytes) }.into(), Some(data)), to.place())
    }

    /// Writes up to [`MAX_PIECES`](crate::limits::MAX_PIECES) pieces of `bytes` as one operation,
    /// with one notification if `notify` has its data. If any piece is out of bounds, none is written.
    pub fn put_list(
        &mut self,
        to: Remote,
        bytes: &[u8],
        pieces: &[Piece],
        notify: Option<u64>,
    ) -> Result<()> {
        let place = lend::place_of(pieces, bytes.len(), to.offset)?;
        // SAFETY: `block` ends the loan before it returns.
        self.access(
            to,
            Request::Put(lend::gather_pieces(unsafe { lend::span(bytes) }, pieces), notify),
            place,
        )
    }

    /// Fills `buffer` from a peer's region.
    #[inline]
    pub fn get(&mut self, from: Remote, buffer: &mut [u8]) -> Result<()> {
        // SAFETY: `block` ends the loan before it returns.
        self.access(from, Request::Get(unsafe { lend::span_mut(buffer) }.into()), from.place())
    }

    /// Fills pieces of `buffer` as one operation.
    pub fn get_list(&mut self, from: Remote, buffer: &mut [u8], pieces: &[Piece]) -> Result<()> {
        let place = lend::place_of(pieces, buffer.len(), from.offset)?;
        // SAFETY: `block` ends the loan before it returns.
        self.access(
            from,
            Request::Get(lend::scatter_pieces(unsafe { lend::span_mut(buffer) }, pieces)),
            place,
        )
    }

    /// Waits until every access to `peer` that has been started is complete and visible there.
    ///
    /// # Errors
    /// It reports a put that failed after its buffer had been handed back.
    pub fn flush(&mut self, peer: Peer) -> Result<()> {
        self.access(Remote::whole(peer), Request::Flush, Place::At(0))
    }

    /// Adds to a word in a peer's region, wrapping, and returns what it was.
    pub fn fetch_add<W: Word>(&mut self, at: Remote, value: W) -> Result<W> {
        self.atomic(at, Atomic::FetchAdd(value))
    }

    /// Replaces a word in a peer's region, and returns what it was.
    pub fn swap<W: Word>(&mut self, at: Remote, value: W) -> Result<W> {
        self.atomic(at, Atomic::Swap(value))
    }

    /// Replaces a word in a peer's region if it is `expected`, and returns what it was.
    pub fn compare_swap<W: Word>(&mut self, at: Remote, expected: W, new: W) -> Result<W> {
        self.atomic(at, Atomic::CompareSwap { expected, new })
    }

    #[inline]
    fn atomic<W: Word>(&mut self, at: Remote, atomic: Atomic<W>) -> Result<W> {
        let mut old = W::default();
        // SAFETY: `block` ends the loan before it returns.
        self.access(at, atomic.request(unsafe { lend::span_mut(old.as_mut_bytes()) }.into()), at.place())?;
        Ok(old)
    }
}
