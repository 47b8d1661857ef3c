//! Non-blocking operations. The endpoint keeps each one's buffer, so no handle need be kept alive.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use slab::Slab;
use weftline_link::Links;
use weftline_proto::{Engine, Kind, Lane, OpId, Place, Posted, Report, Request, Room};
use weftline_trace::hook::Call;
use weftline_trace::{Op, is_on};

use crate::runtime::Core;
use crate::traced::end;
use crate::{
    Atomic, Buffer, Claim, Endpoint, Envelope, Error, Fault, Filter, Header, Level, Peer, Piece, Remote,
    Result, Word,
};

/// Names an operation that has been started, until its [`Finished`] has been taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operation {
    slot: usize,
    serial: u64,
}

impl Operation {
    /// Stands for one that never started.
    pub(crate) const NONE: Self = Self { slot: usize::MAX, serial: 0 };
}

/// The end of an operation.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct Finished {
    /// Which one.
    pub operation: Operation,
    /// Whether it succeeded, and for a receive with which message.
    pub result: Result<Option<Envelope>>,
    /// The buffer that it was given; or the one allocated for a message, or for an atomic's old value.
    pub buffer: Buffer,
}

struct Entry {
    serial: u64,
    buffer: Buffer,
    allocates: bool,
    state: State,
}

enum State {
    Pending(OpId),
    Over(Result<Option<Envelope>, Box<Error>>),
}

pub(crate) struct Table {
    entries: Slab<Entry>,
    /// Those that are over, oldest first. Some have been taken since.
    over: VecDeque<Operation>,
    last_serial: u64,
}

impl Default for Table {
    fn default() -> Self {
        // So that one endpoint knows another's operations for strangers.
        static TABLES: AtomicU64 = AtomicU64::new(0);
        Self {
            entries: Slab::new(),
            over: VecDeque::new(),
            last_serial: TABLES.fetch_add(1, Ordering::Relaxed) << 44,
        }
    }
}

impl Table {
    fn entry(&self, operation: Operation) -> Option<&Entry> {
        self.entries.get(operation.slot).filter(|entry| entry.serial == operation.serial)
    }

    pub fn collect(&mut self, engine: &mut Engine) {
        while let Some(completion) = engine.next_completion(Lane::Owned) {
            let slot = completion.context as usize;
            let entry = &mut self.entries[slot];
            if entry.allocates {
                entry.buffer = engine.take_allocated(&completion).into();
            }
            let envelope =
                |done: weftline_proto::Completion| Envelope::of(&done).filter(|_| done.kind == Kind::Receive);
            entry.state = State::Over(Error::check(engine, completion).map(envelope).map_err(Box::new));
            self.over.push_back(Operation { slot, serial: entry.serial });
        }
    }

    #[inline(always)]
    pub fn has_over(&self) -> bool {
        !self.over.is_empty()
    }

    /// The next that is over and has not been taken. `take_any` no longer finds it.
    pub fn next_over(&mut self) -> Option<Operation> {
        std::iter::from_fn(|| self.over.pop_front())
            .find(|over| self.entries.get(over.slot).is_some_and(|entry| entry.serial == over.serial))
    }

    pub fn take(&mut self, operation: Operation) -> Option<Finished> {
        self.entry(operation).filter(|entry| matches!(entry.state, State::Over(_)))?;
        let Entry { buffer, state: State::Over(result), .. } = self.entries.remove(operation.slot) else {
            return None;
        };
        if self.over.pop_front_if(|oldest| *oldest == operation).is_none()
            && self.over.len() > 2 * self.entries.len()
        {
            let entries = &self.entries;
            self.over.retain(|over| entries.get(over.slot).is_some_and(|entry| entry.serial == over.serial));
        }
        Some(Finished { operation, result: result.map_err(|error| *error), buffer })
    }

    fn take_any(&mut self) -> Option<Finished> {
        while self.entry(*self.over.front()?).is_none() {
            self.over.pop_front();
        }
        self.take(self.over[0])
    }
}

/// Either kind of refusal to post.
pub(crate) enum Unposted {
    Early(Error),
    Fault(Fault),
}

impl From<Error> for Unposted {
    fn from(error: Error) -> Self {
        Self::Early(error)
    }
}

impl From<Fault> for Unposted {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl Endpoint {
    /// `post` may lend the buffer: the table keeps it, unused, until the operation has completed or
    /// the engine is gone.
    #[inline]
    pub(crate) fn start(
        &mut self,
        peer: Option<Peer>,
        buffer: Buffer,
        post: impl FnOnce(&mut Engine, &mut Links, &mut Buffer, Report) -> Result<Posted, Unposted>,
    ) -> Operation {
        let table = &mut self.table;
        table.last_serial += 1;
        let slot = table.entries.insert(Entry {
            serial: table.last_serial,
            buffer,
            allocates: false,
            state: State::Over(Ok(None)),
        });
        let (operation, entry) = (Operation { slot, serial: table.last_serial }, &mut table.entries[slot]);
        let Core { engine, links, .. } = &mut *self.runtime.enter();
        entry.state = match post(engine, links, &mut entry.buffer, Report::new(Lane::Owned, slot as u64)) {
            Ok(Posted::Pending(op)) => State::Pending(op),
            Ok(_) => State::Over(Ok(None)),
            Err(Unposted::Early(error)) => State::Over(Err(error.into())),
            Err(Unposted::Fault(fault)) => State::Over(Err(Error::of_fault(engine, peer, fault).into())),
        };
        table.over.extend(matches!(entry.state, State::Over(_)).then_some(operation));
        operation
    }

    /// Starts a [`send`](Endpoint::send). Like every `start_` call, it reports even a refusal to
    /// start through [`Finished`], so that the buffer always comes back.
    pub fn start_send(
        &mut self,
        to: Peer,
        header: impl Into<Header>,
        buffer: impl Into<Buffer>,
    ) -> Operation {
        let (header, buffer) = (header.into(), buffer.into());
        let call = is_on().then(|| self.enter(Op::StartSend, header.values(to, buffer.len())));
        let traced = call.is_some();
        self.start(Some(to), buffer, |engine, links, buffer, report| {
            // SAFETY: see `start`.
            let (source, options) = (unsafe { buffer.source() }?, header.options(false, report));
            if source.whole().is_some_and(|bytes| engine.send_short_if(traced, links, to, bytes, &options)) {
                return Ok(Posted::Done);
            }
            Ok(engine.send(links, to, source, options)?)
        })
    }

    /// Starts a [`recv`](Endpoint::recv).
    pub fn start_recv(&mut self, filter: impl Into<Filter>, buffer: impl Into<Buffer>) -> Operation {
        // SAFETY: see `start`.
        self.start_receive(filter.into(), buffer.into(), |buffer| unsafe { buffer.target() }.map(Room::Given))
    }

    /// Starts a [`recv_vec`](Endpoint::recv_vec).
    pub fn start_recv_vec(&mut self, filter: impl Into<Filter>, max_len: usize) -> Operation {
        let operation = self.start_receive(filter.into(), Buffer::NONE, |_| Ok(Room::Allocated(max_len)));
        self.table.entries[operation.slot].allocates = true;
        operation
    }

    #[inline]
    fn start_receive(
        &mut self,
        filter: Filter,
        buffer: Buffer,
        room: impl FnOnce(&mut Buffer) -> Result<Room>,
    ) -> Operation {
        let _call = self.enter_receive(filter, &buffer);
        self.start(filter.source, buffer, |engine, links, buffer, report| {
            Ok(Posted::Pending(engine.receive(
                links,
                filter.space,
                filter.pattern(),
                room(buffer)?,
                report,
            )?))
        })
    }

    #[inline(always)]
    fn enter_receive(&self, filter: Filter, buffer: &Buffer) -> Option<Call<6>> {
        is_on().then(|| self.enter(Op::StartRecv, filter.values(buffer.len())))
    }

    /// Starts a [`recv_claimed`](Endpoint::recv_claimed).
    pub fn start_recv_claimed(&mut self, claim: Claim, buffer: impl Into<Buffer>) -> Operation {
        let (Envelope { peer, tag, .. }, buffer) = (claim.envelope, buffer.into());
        let _call = self.enter_receive(Filter::tag(tag).peer(peer), &buffer);
        self.start(None, buffer, |engine, links, buffer, report| {
            // SAFETY: see `start`.
            Ok(Posted::Pending(engine.receive_claimed(
                links,
                claim.id,
                Some(Room::Given(unsafe { buffer.target() }?)),
                report,
            )?))
        })
    }

    fn start_access(
        &mut self,
        op: Op,
        remote: Remote,
        buffer: Buffer,
        describe: impl FnOnce(&mut Buffer) -> Result<(Request, Place)>,
    ) -> Operation {
        let _call = is_on().then(|| self.enter_access(op, remote, buffer.len()));
        self.start(Some(remote.peer), buffer, |engine, links, buffer, report| {
            let (request, place) = describe(buffer)?;
            Ok(engine.access(links, remote.peer, request, place, remote.options(Level::Buffered, report))?)
        })
    }

    /// Starts a put, with a notification if `notify` has its data. It finishes once the buffer is
    /// free; a [`flush`](Endpoint::flush) shows that it is visible, or that it failed after that.
    pub fn start_put(&mut self, to: Remote, buffer: impl Into<Buffer>, notify: Option<u64>) -> Operation {
        self.start_access(Op::StartPut, to, buffer.into(), |buffer| {
            // SAFETY: see `start`.
            Ok((Request::Put(unsafe { buffer.source() }?, notify), to.place()))
        })
    }

    /// Starts a [`put_list`](Endpoint::put_list).
    pub fn start_put_list(
        &mut self,
        to: Remote,
        buffer: impl Into<Buffer>,
        pieces: &[Piece],
        notify: Option<u64>,
    ) -> Operation {
        self.start_access(Op::StartPut, to, buffer.into(), |buffer| {
            // SAFETY: see `start`.
            let (source, place) = unsafe { buffer.gather(pieces, to.offset) }?;
            Ok((Request::Put(source, notify), place))
        })
    }

    /// Starts a [`get`](Endpoint::get).
    pub fn start_get(&mut self, from: Remote, buffer: impl Into<Buffer>) -> Operation {
        self.start_access(Op::StartGet, from, buffer.into(), |buffer| {
            // SAFETY: see `start`.
            Ok((Request::Get(unsafe { buffer.target() }?), from.place()))
        })
    }

    /// Starts a [`get_list`](Endpoint::get_list).
    pub fn start_get_list(&mut self, from: Remote, buffer: impl Into<Buffer>, pieces: &[Piece]) -> Operation {
        self.start_access(Op::StartGet, from, buffer.into(), |buffer| {
            // SAFETY: see `start`.
            let (target, place) = unsafe { buffer.scatter(pieces, from.offset) }?;
            Ok((Request::Get(target), place))
        })
    }

    /// Starts an atomic. Its buffer comes back holding the old value, in this machine's byte order.
    pub fn start_atomic<W: Word>(&mut self, at: Remote, atomic: Atomic<W>) -> Operation {
        self.start_access(Op::StartAtomic, at, vec![0u8; size_of::<W>()].into(), |old| {
            // SAFETY: see `start`.
            Ok((atomic.request(unsafe { old.target() }?), at.place()))
        })
    }

    /// Starts a [`flush`](Endpoint::flush).
    pub fn start_flush(&mut self, peer: Peer) -> Operation {
        self.start_access(Op::StartFlush, Remote::whole(peer), Buffer::NONE, |_| {
            Ok((Request::Flush, Place::At(0)))
        })
    }

    /// Asks an operation to end early. It finishes with [`Error::Cancelled`], or as usual if it is too
    /// far along. A cancelled message is never received; a cancelled put may be written in part.
    pub fn cancel(&mut self, operation: Operation) {
        let _call = is_on().then(|| self.enter(Op::Cancel, [0; 2]));
        if let Some(&Entry { state: State::Pending(op), .. }) = self.table.entry(operation) {
            let Core { engine, links, .. } = &mut *self.runtime.enter();
            engine.cancel(links, op);
        }
    }

    /// Ends an operation now, whatever the peer does.
    pub(crate) fn abandon(&mut self, operation: Operation) {
        if let Some(&Entry { state: State::Pending(op), .. }) = self.table.entry(operation) {
            let Core { engine, links, .. } = &mut *self.runtime.enter();
            engine.abandon(links, op);
            self.table.collect(engine);
        }
    }

    #[inline]
    pub(crate) fn collect(&mut self) {
        self.table.collect(&mut self.runtime.enter().engine);
    }

    /// Waits for an operation to finish. After [`Error::TimedOut`] it is still going on.
    pub fn wait(&mut self, operation: Operation) -> Result<Finished> {
        self.known(operation)?;
        self.await_table(|table| table.take(operation))
    }

    /// Waits for the next operation to finish, whichever it is.
    pub fn wait_any(&mut self) -> Result<Finished> {
        if self.table.entries.is_empty() {
            return Err(Error::Invalid("no operation has been started, so none can finish".into()));
        }
        self.await_table(Table::take_any)
    }

    /// As [`Endpoint::wait`], without waiting.
    pub fn test(&mut self, operation: Operation) -> Result<Option<Finished>> {
        self.known(operation)?;
        Ok(self.poll_table(|table| table.take(operation)))
    }

    /// As [`Endpoint::wait_any`], without waiting.
    pub fn test_any(&mut self) -> Option<Finished> {
        self.poll_table(Table::take_any)
    }

    fn known(&self, operation: Operation) -> Result<()> {
        let unknown =
            || Error::Invalid("this operation has been taken already, or is another endpoint's".into());
        self.table.entry(operation).map(|_| ()).ok_or_else(unknown)
    }

    fn await_table(&mut self, take: impl Fn(&mut Table) -> Option<Finished>) -> Result<Finished> {
        let call = is_on().then(|| self.enter(Op::Wait, [0; 2]));
        let table = &mut self.table;
        let found = take(table).or_else(|| {
            self.runtime.wait(self.timeout, |core| {
                table.collect(&mut core.engine);
                take(table)
            })
        });
        end(call, found.ok_or(Error::TimedOut))
    }

    fn poll_table(&mut self, take: impl Fn(&mut Table) -> Option<Finished>) -> Option<Finished> {
        self.traced_as(
            Op::Poll,
            #[inline(always)]
            |Self { table, runtime, .. }| {
                take(table).or_else(|| {
                    runtime.poll(|core| {
                        table.collect(&mut core.engine);
                        take(table)
                    })
                })
            },
        )
    }
}
