//! Access to peers' regions, by calls that block.

use weftline_proto::{Level, Peer, Place, Request};

use super::Endpoint;
use crate::error::Result;
use crate::lend;
use crate::remote::{Atomic, Piece, Remote, Word};
use crate::traced::{calls_for, end};
use crate::transfer::Transfer;
use crate::worker::BLOCKING;

impl Endpoint {
    #[inline(always)]
    pub(crate) fn access(&mut self, remote: Remote, request: Request, place: Place) -> Result<()> {
        let options = remote.options(Level::Delivered, BLOCKING);
        let call = self.worker().enter_call(calls_for(request.kind()).0, remote.values(request.len()));
        let outcome = self.caller().block(Some(remote.peer), self.timeout, |core| {
            let posted = core.access(remote.peer, request, place, options)?;
            Ok(core.request_of(posted))
        });
        let outcome = outcome.map(|_| ());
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

    /// Runs a [plan](crate::Plan), and returns once its bytes are visible.
    pub fn transfer(&mut self, transfer: Transfer) -> Result<()> {
        let (remote, request) =
            (transfer.remote(), self.caller().lock_open()?.state().core.prepare(transfer)?);
        self.access(remote, request, remote.place())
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
