//! One operation's buffer in GPU memory.

use std::sync::Arc;

use super::activity::Way;
use super::context::Count;
use super::copies::{Copies, Flight};
use super::driver::{Allocation, ListEntry, Origin, Stream};
use super::exports::Export;
use super::gdrcopy::HostEnd;
use super::layout::Layout;
use super::mark::Mark;
use super::pieces::Pieces;
use super::sharing::Source;
use super::staging::{Reader, Writer};
use super::{Block, DeviceError, Drivers, Result, ticket};

/// The pieces of one buffer, of which at least one is on a GPU, as one row of bytes.
///
/// Only one call waits for the program's stream. Dropping it waits for the copies that it started.
pub struct Memory {
    // The copies come first, so that they end before what they use is dropped.
    reader: Reader,
    writer: Writer,
    fetches: Vec<Fetch>,
    exports: Vec<Export>,
    pieces: Pieces,
    /// The work that must end before we touch the bytes: the program's, or that on the source of a fetch.
    after: Option<Arc<Mark>>,
    /// The one that our ticket names, which must not be recorded again meanwhile.
    shown: Option<Arc<Mark>>,
}

struct Fetch {
    flight: Option<Flight>,
    entries: Vec<ListEntry>,
    _source: Source,
}

impl std::fmt::Debug for Memory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes of {} memory", self.len(), self.pieces.context.driver.vendor)
    }
}

impl Memory {
    /// The buffer made of `pieces`, each an address and a length, or `None` if none is on a GPU. It is
    /// not touched until the work now queued on `after` is done.
    ///
    /// # Safety
    /// Until it is dropped the pieces stay allocated, and others neither write to them nor, if it is
    /// written to, read them.
    ///
    /// # Errors
    /// A piece runs out of its allocation, or the driver has failed.
    pub unsafe fn new(
        drivers: &'static Drivers,
        pieces: impl IntoIterator<Item = (usize, usize)>,
        after: Option<Stream>,
    ) -> Result<Option<Self>> {
        Self::of(drivers, Layout::new(&|address| drivers.allocation_at(address), pieces.into_iter())?, after)
    }

    /// As [`Self::new`], for pieces that are said to be on a GPU: `None` means that they are empty.
    ///
    /// # Safety
    /// As for [`Self::new`].
    ///
    /// # Errors
    /// As for [`Self::new`], or a piece is not on a GPU.
    pub unsafe fn on_device(
        drivers: &'static Drivers,
        pieces: impl IntoIterator<Item = (usize, usize)>,
        after: Option<Stream>,
    ) -> Result<Option<Self>> {
        let layout = Layout::new(&|address| drivers.allocation_at(address), pieces.into_iter())?;
        match layout.first_on_host {
            Some(address) => Err(drivers.not_on_device(address)),
            None => Self::of(drivers, layout, after),
        }
    }

    fn of(drivers: &'static Drivers, layout: Layout, after: Option<Stream>) -> Result<Option<Self>> {
        let Some(first) = layout.allocations.first() else { return Ok(None) };
        let context = drivers.context(first.vendor, first.ordinal, Some(first.context))?;
        let is_near = |other: &Allocation| (other.ordinal, other.context) == (first.ordinal, first.context);
        let reachable = layout.first_on_host.is_none() && layout.allocations.iter().all(is_near);
        let after = after.map_or(Ok(None), |stream| context.mark_if_busy(stream))?;
        Ok(Some(Self::idle(Pieces { context, layout, reachable }, after.map(Arc::new))))
    }

    fn idle(pieces: Pieces, after: Option<Arc<Mark>>) -> Self {
        let (reader, writer) = Default::default();
        Self { reader, writer, fetches: Vec::new(), exports: Vec::new(), pieces, after, shown: None }
    }

    /// Takes up to `len` bytes off the front of a buffer that is not yet in use. Both parts wait for
    /// the program's stream, and either may be left empty.
    pub fn split_off_front(&mut self, len: usize) -> Self {
        let layout = self.pieces.layout.split_off_front(len.min(self.len()));
        Self::idle(Pieces { layout, ..self.pieces }, self.after.clone())
    }

    /// Up to `len` bytes from `offset` of a buffer that is not used itself, and outlives them.
    pub fn part(&self, offset: usize, len: usize) -> Self {
        let layout = self.pieces.layout.part(offset, len.min(self.len().saturating_sub(offset)));
        Self::idle(Pieces { layout, ..self.pieces }, self.after.clone())
    }

    /// Has it wait for another buffer's [`Self::busy_until`], in place of its own.
    pub fn wait_for(&mut self, mark: Option<Arc<Mark>>) {
        self.after = mark;
    }

    /// Where it starts.
    pub fn address(&self) -> usize {
        self.pieces.layout.runs.first().map_or(0, |run| run.address)
    }

    /// Its length in bytes.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.pieces.layout.len
    }

    /// Its bytes, if they are one block that a network card could be given.
    pub fn as_block(&self) -> Option<Block> {
        let layout = &self.pieces.layout;
        let [only] = &layout.allocations[..] else { return None };
        let start = layout.runs.first()?.address;
        let is_whole = layout.runs.is_sorted_by(|run, next| run.address + run.len as usize == next.address);
        let block = Block { start, len: layout.len, allocation: *only, drivers: self.drivers() };
        (is_whole && layout.first_on_host.is_none() && only.origin != Origin::Managed).then_some(block)
    }

    /// The drivers that it was made with.
    pub fn drivers(&self) -> &'static Drivers {
        self.pieces.context.drivers
    }

    /// The end of the program's work on it, unless that is known to be over.
    pub fn busy_until(&self) -> Option<Arc<Mark>> {
        self.after.clone()
    }

    /// Whether the program's stream has finished with it.
    ///
    /// # Errors
    /// Here and below: the driver has failed.
    pub fn is_ready(&mut self) -> Result<bool> {
        if self.after.as_deref().map_or(Ok(false), Mark::is_passed)? {
            self.after = None;
        }
        Ok(self.after.is_none())
    }

    /// Waits until the program's stream has finished with it.
    pub fn wait_until_ready(&mut self) -> Result<()> {
        self.after.take().map_or(Ok(()), |after| after.wait())
    }

    /// Some of the bytes from `offset` up to `end`, or `None` until they have come from the GPU. It
    /// reads ahead as far as `end`, and gives a range of at most [`SMALL_BYTES`](super::SMALL_BYTES) whole.
    pub fn read(&mut self, offset: usize, end: usize) -> Result<Option<&[u8]>> {
        if !self.is_ready()? {
            return Ok(None);
        }
        self.reader.read(&self.pieces, offset, end.min(self.pieces.layout.len))
    }

    /// Gives back what was read ahead. It can be read again.
    pub fn end_reading(&mut self) {
        self.reader = Reader::default();
    }

    /// Room for some of the `len` bytes that belong at `offset`. Follow it with [`Self::wrote`].
    pub fn room(&mut self, offset: usize, len: usize) -> Result<&mut [u8]> {
        let len = len.min(self.len().saturating_sub(offset));
        let ready = self.is_ready()?;
        self.writer.room(&self.pieces, offset, len, ready)
    }

    /// The first `len` bytes of the latest room are filled.
    pub fn wrote(&mut self, len: usize) -> Result<()> {
        self.writer.wrote(&self.pieces, len, self.after.is_none())
    }

    /// Writes `bytes` at `offset`, as far as they fit.
    pub fn write(&mut self, mut offset: usize, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() && offset < self.len() {
            let room = self.room(offset, bytes.len())?;
            let part;
            (part, bytes) = bytes.split_at(room.len());
            room.copy_from_slice(part);
            self.wrote(part.len())?;
            offset += part.len();
        }
        Ok(())
    }

    /// Moves writes and fetches along, and returns whether all are visible on the GPU.
    pub fn settle(&mut self) -> Result<bool> {
        if !self.is_ready()? {
            return Ok(false);
        }
        self.start_fetches()?;
        while let Some(Fetch { flight: Some(flight), .. }) = self.fetches.last_mut()
            && flight.has_landed()?
        {
            self.fetches.pop();
        }
        Ok(self.writer.settle(&self.pieces)? && self.fetches.is_empty())
    }

    /// Whether a [ticket](Self::ticket) can be given now, since it is ready or a peer can see when it is.
    pub fn can_give_ticket(&self) -> bool {
        self.after.as_ref().is_none_or(|after| after.handle().is_some())
    }

    /// Appends to `out` what another process on this host needs to [`Self::fetch`] these bytes, which
    /// it may do until this is dropped. Returns `false` if none could.
    pub fn ticket(&mut self, out: &mut Vec<u8>) -> Result<bool> {
        self.is_ready()?;
        let Pieces { context, layout, .. } = &self.pieces;
        if layout.first_on_host.is_some() || !self.can_give_ticket() {
            return Ok(false);
        }
        let drivers = context.drivers;
        self.exports = layout.allocations.iter().map(|one| drivers.export(one)).collect::<Result<_>>()?;
        self.shown = self.after.clone();
        ticket::write(out, layout, &self.exports, self.shown.as_deref().and_then(Mark::handle));
        Ok(true)
    }

    /// Starts to fill the first `len` bytes from the memory of a peer's `ticket`, which is not trusted.
    /// Returns `false` if they cannot be reached from here. Follow it with [`Self::settle`].
    pub fn fetch(&mut self, ticket: &[u8], len: usize) -> Result<bool> {
        let Pieces { context, layout, .. } = &self.pieces;
        let Some(ticket) = ticket::Ticket::parse(ticket, context.driver.vendor) else { return Ok(false) };
        let Some(source) = Source::open(context, &context.imports, &ticket) else { return Ok(false) };
        let Some(entries) = source.copies(ticket.runs, layout, len) else { return Ok(false) };
        if let Some(event) = ticket.event {
            // A receiver asks for bytes only once its own stream is done, so there is one wait at a time.
            let Some(mark) = Mark::open(context, event).filter(|_| self.after.is_none()) else {
                return Ok(false);
            };
            self.after = Some(mark.into());
        }
        context.count(Count::Direct, len.min(layout.len));
        self.pieces.reachable &= source.is_reachable;
        self.fetches.push(Fetch { flight: None, entries, _source: source });
        if self.is_ready()? {
            self.start_fetches()?;
        }
        Ok(true)
    }

    /// Ends its fetches, so that it can be filled from elsewhere. One that has not started never does.
    pub fn end_fetches(&mut self) {
        self.fetches.clear();
        self.after.take_if(|after| after.is_a_peers());
    }

    fn check_range(&self, start: usize, len: usize) -> Result<()> {
        let end = self.len();
        if start <= end && len <= end - start {
            Ok(())
        } else {
            Err(DeviceError::OutOfRange { start, len, end })
        }
    }

    fn start_fetches(&mut self) -> Result<()> {
        for fetch in self.fetches.iter_mut().filter(|fetch| fetch.flight.is_none()) {
            let copies =
                Copies { entries: &fetch.entries, reachable: self.pieces.reachable, way: Way::Direct };
            // SAFETY: the fetch holds its source mapped, and is dropped before our pieces are given back.
            fetch.flight = Some(unsafe { copies.start(self.pieces.context)? });
        }
        Ok(())
    }

    /// Fills `out` from `offset` before it returns, whatever the program's stream is doing.
    pub fn read_now(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.check_range(offset, out.len())?;
        // SAFETY: `out` is borrowed for the call.
        unsafe { self.pieces.copy_now(offset, out.len(), HostEnd::To(out.as_mut_ptr())) }
    }

    /// Makes `bytes` visible at `offset` before it returns, whatever the program's stream is doing.
    pub fn write_now(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.check_range(offset, bytes.len())?;
        // SAFETY: `bytes` is borrowed for the call.
        unsafe { self.pieces.copy_now(offset, bytes.len(), HostEnd::From(bytes.as_ptr())) }
    }
}
