//! Operations that own their buffers. The core keeps each with its request, so no handle need be kept.

use std::mem::ManuallyDrop;
use std::time::Instant;

use weftline_link::Reach;
use weftline_proto::{
    Ahead, ClaimId, Completion, Envelope, Fault, Kind, Label, Lane, Level, Packet, Peer, Place, Record,
    Report, Request, RequestId, Room, Source, Standing, Target,
};

use weftline_trace::Op;

use super::core::{Core, Timer, UNSETTLED};
use super::state::Purpose;
use super::{Caller, Exclusive, Guard, Lease};
use crate::buffer::Buffer;
use crate::error::{Error, Result};
use crate::finished::{Finished, Operation};
use crate::header::{Filter, Header};
use crate::lend;
use crate::remote::{Piece, Remote};
use crate::traced::calls_for;
use crate::transfer::Transfer;

/// In a request's label: the engine allocates its buffer. The bits above hold a [`Purpose`]'s kind, plus one.
const ALLOCATES: u32 = 1;
/// The label of a request that the service [watches](Core::watch).
const WATCHED: u32 = u32::MAX;

/// What an access does with the buffer that it owns.
#[derive(Clone, Copy)]
pub(crate) enum Access<'a> {
    /// With the pieces of a list, and the data of a notification.
    Put(Option<&'a [Piece]>, Option<u64>),
    Get(Option<&'a [Piece]>),
    /// It makes the request that puts the old value there.
    Atomic(&'a dyn Fn(Target) -> Request),
    Flush,
}

impl Access<'_> {
    fn kind(self) -> Kind {
        match self {
            Self::Put(..) => Kind::Put,
            Self::Get(_) => Kind::Get,
            Self::Atomic(_) => Kind::Atomic,
            Self::Flush => Kind::Flush,
        }
    }

    /// The traced call that starts it.
    pub fn op(self) -> Op {
        calls_for(self.kind()).1
    }

    /// # Safety
    /// As for [`Buffer::source`].
    unsafe fn describe(self, remote: Remote, buffer: &mut Buffer) -> Result<(Request, Place)> {
        // SAFETY: as the caller says.
        unsafe {
            Ok(match self {
                Self::Put(None, notify) => (Request::Put(buffer.source()?, notify), remote.place()),
                Self::Put(Some(pieces), notify) => {
                    let (source, place) = buffer.gather(pieces, remote.offset)?;
                    (Request::Put(source, notify), place)
                }
                Self::Get(None) => (Request::Get(buffer.target()?), remote.place()),
                Self::Get(Some(pieces)) => {
                    let (target, place) = buffer.scatter(pieces, remote.offset)?;
                    (Request::Get(target), place)
                }
                Self::Atomic(request) => (request(buffer.target()?), remote.place()),
                Self::Flush => (Request::Flush, Place::At(0)),
            })
        }
    }
}

/// Either kind of refusal to post.
pub(crate) enum Refusal {
    Early(Error),
    Fault(Fault),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Early(error)
    }
}

impl From<Fault> for Refusal {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

/// The parts of a [`Finished`] that has one vector and no error, which the compiler can keep in registers.
struct Success(Operation, Option<Envelope>, Vec<u8>);

impl Success {
    #[inline(always)]
    fn into_finished(self) -> Finished {
        Finished { operation: self.0, result: Ok(self.1), buffer: Buffer::Vec(self.2) }
    }
}

/// The message of an operation that is a receive.
#[inline(always)]
fn received(done: &Completion) -> Option<Envelope> {
    if done.kind == Kind::Receive { Envelope::of(done) } else { None }
}

/// What has become of a receive in its first hold of the lock.
pub(crate) enum Receiving {
    Taken(Envelope, Standing),
    Started(RequestId),
}

impl Guard<'_> {
    /// As [`Core::take`] after a poll, if that takes no call.
    #[inline(always)]
    pub fn finish_in_place(&mut self, request: RequestId) -> Option<Finished> {
        if self.flags != 0 || self.worker().signals.get() != 0 || weftline_trace::is_on() {
            return None;
        }
        let wanted = |next, record: &Record| next == request && record.lane() == Lane::Caller;
        self.state().core.finish_next(wanted).map(Success::into_finished)
    }
}

impl Core {
    #[inline(always)]
    fn start_receive_in_place(
        &mut self,
        (lane, filter): (Lane, Filter),
        bytes: &mut Vec<u8>,
    ) -> Option<(RequestId, Operation)> {
        // SAFETY: as in `start`.
        let (room, report) = (unsafe { lend::span_mut(bytes) }, Report::new(lane, 0));
        let request =
            self.engine.post_in_place(&mut self.links, filter.context, filter.pattern(), room, report)?;
        let record = &mut self.engine.requests()[request];
        self.buffers.put_vector(record, bytes);
        Some((request, Operation(record.id())))
    }

    /// Starts an operation, which always gets a request. `post` may lend the buffer, which is kept, unused,
    /// until the request is complete or the engine has gone. It gives no request if it was done at once.
    #[inline(always)]
    pub fn start(
        &mut self,
        (lane, kind, peer): (Lane, Kind, Option<Peer>),
        buffer: Buffer,
        post: impl FnOnce(&mut Self, &mut Buffer, Report) -> Result<Option<RequestId>, Refusal>,
    ) -> RequestId {
        // Were a bug to panic, the engine might still hold it.
        let (mut buffer, report) = (ManuallyDrop::new(buffer), Report::new(lane, 0));
        let posted = buffer.spend().map_err(Refusal::Early).and_then(|()| post(self, &mut buffer, report));
        let request = match posted {
            Ok(Some(request)) => request,
            Ok(None) => self.engine.requests().report(report, kind, peer, Ok(0)),
            Err(refusal) => self.refuse(report, kind, peer, refusal),
        };
        let record = &mut self.engine.requests()[request];
        self.buffers.put(record, ManuallyDrop::into_inner(buffer), record.label() & ALLOCATES == 0);
        if self.engine.is_alert() {
            self.flags |= UNSETTLED;
        }
        request
    }

    /// Starts an operation whose buffer has been spent on it, and lent as `source`, already.
    pub fn start_sending(&mut self, to: Peer, header: Header, buffer: Buffer, source: Source) -> RequestId {
        let buffer = ManuallyDrop::new(buffer);
        let request = self.start((Lane::Caller, Kind::Send, Some(to)), Buffer::NONE, |core, _, report| {
            let posted = core.send(to, header, source, false, report)?;
            Ok(core.request_of(posted))
        });
        self.replace_buffer(request, ManuallyDrop::into_inner(buffer));
        request
    }

    /// Gives a send of borrowed bytes a copy of them, and so ends the loan.
    pub fn replace_source(&mut self, request: RequestId, copy: Vec<u8>) {
        // SAFETY: the bytes stay where they are when the vector moves, and the request keeps that.
        let source = unsafe { lend::span(&copy) }.into();
        self.replace_buffer(request, copy.into());
        let op = self.engine.requests()[request].id();
        self.engine.replace_source(&mut self.links, op, source);
        self.disturb();
    }

    /// For a request that was started with none.
    fn replace_buffer(&mut self, request: RequestId, buffer: Buffer) {
        let record = &mut self.engine.requests()[request];
        self.buffers.take(record);
        self.buffers.put(record, buffer, true);
    }

    #[cold]
    fn refuse(&mut self, report: Report, kind: Kind, peer: Option<Peer>, refusal: Refusal) -> RequestId {
        let error = match refusal {
            Refusal::Early(error) => error,
            Refusal::Fault(fault) => Error::of_fault(&self.engine, peer, fault),
        };
        let request = self.engine.requests().report(report, kind, peer, Err(Fault::Invalid));
        self.refusals.insert(self.engine.requests()[request].slot(), error);
        request
    }

    pub fn start_send(&mut self, lane: Lane, to: Peer, header: Header, buffer: Buffer) -> RequestId {
        self.start((lane, Kind::Send, Some(to)), buffer, |core, buffer, report| {
            // SAFETY: see `start`.
            let source = unsafe { buffer.source() }?;
            let posted = core.send(to, header, source, false, report)?;
            Ok(core.request_of(posted))
        })
    }

    /// Starts a receive into `buffer`, or with `max_len` into a vector of up to that length.
    pub fn start_receive(
        &mut self,
        lane: Lane,
        filter: Filter,
        buffer: Buffer,
        max_len: Option<usize>,
    ) -> RequestId {
        self.start((lane, Kind::Receive, filter.source), buffer, |core, buffer, mut report| {
            report.label = if max_len.is_some() { ALLOCATES } else { 0 };
            // SAFETY: see `start`.
            let room = max_len
                .map_or_else(|| unsafe { buffer.target() }.map(Room::Given), |it| Ok(Room::Allocated(it)))?;
            Ok(Some(core.receive(filter, room, report)?))
        })
    }

    /// Starts the receive of a claimed message.
    pub fn start_receive_claimed(&mut self, lane: Lane, claim: ClaimId, buffer: Buffer) -> RequestId {
        self.disturb();
        self.start((lane, Kind::Receive, None), buffer, |core, buffer, report| {
            // SAFETY: see `start`.
            let room = Room::Given(unsafe { buffer.target() }?);
            Ok(Some(core.engine.receive_claimed(&mut core.links, claim, Some(room), report)?))
        })
    }

    /// Drops a claimed message.
    pub fn discard(&mut self, claim: ClaimId) {
        self.disturb();
        // It fails only for another endpoint's claim.
        let _ = self.engine.receive_claimed(&mut self.links, claim, None, Report::new(Lane::Nobody, 0));
    }

    /// Starts an access. Its `buffer` is where the old value of an atomic goes.
    pub fn start_access(
        &mut self,
        lane: Lane,
        remote: Remote,
        buffer: Buffer,
        access: Access<'_>,
    ) -> RequestId {
        self.start((lane, access.kind(), Some(remote.peer)), buffer, |core, buffer, report| {
            // SAFETY: see `start`.
            let (request, place) = unsafe { access.describe(remote, buffer) }?;
            let options = remote.options(Level::Buffered, report);
            let posted = core.access(remote.peer, request, place, options)?;
            Ok(core.request_of(posted))
        })
    }

    /// Checks a transfer, and makes its request.
    pub fn prepare(&mut self, transfer: Transfer) -> Result<Request> {
        Ok(self.engine.prepare(transfer.into_series()?)?)
    }

    /// Starts a transfer, which only keeps `buffer`.
    pub fn start_transfer(&mut self, lane: Lane, transfer: Transfer, buffer: Buffer) -> RequestId {
        let remote = transfer.remote();
        self.start((lane, transfer.kind, Some(remote.peer)), buffer, |core, _, report| {
            let request = core.prepare(transfer)?;
            let posted =
                core.access(remote.peer, request, remote.place(), remote.options(Level::Delivered, report))?;
            Ok(core.request_of(posted))
        })
    }

    /// How many operations have been started, and not taken.
    #[inline(always)]
    pub fn operations(&self) -> usize {
        self.buffers.held()
    }

    /// The request of this operation if it has ended, or else of the oldest on [`Lane::Owned`] that has.
    #[inline(always)]
    pub fn find_complete(&mut self, operation: Option<Operation>) -> Option<RequestId> {
        let requests = self.engine.requests();
        match operation {
            Some(operation) => requests.resolve_complete(operation.0),
            None => requests.first(Lane::Owned),
        }
    }

    /// An operation's outcome, if it has one. Its request is then released.
    #[inline(always)]
    pub fn take(&mut self, request: RequestId) -> Option<Finished> {
        if let Some(success) = self.take_success(request) {
            return Some(success.into_finished());
        }
        self.is_complete(request).then(|| self.take_slowly(request))
    }

    /// The same, if that takes no call.
    #[inline(always)]
    fn take_success(&mut self, request: RequestId) -> Option<Success> {
        let record = &mut self.engine.requests()[request];
        let done = record.completion().filter(|done| done.fault.is_none() && record.lane() != Lane::Woken)?;
        let (operation, envelope) = (Operation(record.id()), received(done));
        let bytes = self.buffers.take_vector(&mut record.vector)?;
        self.engine.requests().release(request);
        Some(Success(operation, envelope, bytes))
    }

    /// The same for the oldest on [`Lane::Owned`].
    #[inline(always)]
    fn pop_success(&mut self) -> Option<Success> {
        let Self { engine, buffers, .. } = self;
        engine.requests().pop_owning(
            Lane::Owned,
            #[inline(always)]
            |op, done, vector| {
                let bytes = done.fault.is_none().then(|| buffers.take_vector(vector))??;
                Some(Success(Operation(op), received(done), bytes))
            },
        )
    }

    /// The success of an operation of this module that is `wanted`, if the next frame brings it in place.
    #[inline(always)]
    fn finish_next(&mut self, wanted: impl FnOnce(RequestId, &Record) -> bool) -> Option<Success> {
        let Self { engine, links, buffers, .. } = self;
        engine.finish_next(
            Ahead::Anywhere,
            links,
            #[inline(always)]
            |request, record| record.vector.is_some() && wanted(request, record),
            #[inline(always)]
            |op, done, vector| {
                Success(Operation(op), Envelope::of(done), buffers.take_vector(vector).unwrap_or_default())
            },
        )
    }

    #[inline(never)]
    fn take_slowly(&mut self, request: RequestId) -> Finished {
        self.redirect(request, Lane::Caller);
        self.clear_deadline(request);
        let record = &mut self.engine.requests()[request];
        let (operation, slot) = (Operation(record.id()), record.slot());
        let completion = *record.completion().expect("only a complete request is taken");
        let mut buffer = self.buffers.take(record);
        self.engine.requests().release(request);
        if completion.label & ALLOCATES != 0 {
            buffer = self.engine.take_allocated(&completion).into();
        }
        let result =
            match self.refusals.remove(&slot).map_or_else(|| Error::check(&self.engine, completion), Err) {
                Err(Error::Cancelled | Error::PeerFailed { .. }) if self.closed => Err(Error::Closed),
                checked => checked.map(|done| received(&done)),
            };
        Finished { operation, result, buffer }
    }

    /// Ends an operation now, whatever the peer does.
    pub fn abandon(&mut self, request: RequestId) -> Finished {
        self.stop(request);
        self.take_slowly(request)
    }

    /// Has an operation abandoned at `deadline`, unless it has been taken or detached by then.
    pub fn set_deadline(&mut self, request: RequestId, deadline: Instant) {
        let record = &mut self.engine.requests()[request];
        // So that it is taken by the way that clears the deadline.
        let buffer = self.buffers.take(record);
        self.buffers.put(record, buffer, false);
        let (slot, op) = (record.slot(), record.id());
        self.deadlines.insert(slot, (deadline, op));
        self.set_timer(deadline, Timer::Operation(slot));
    }

    fn clear_deadline(&mut self, request: RequestId) {
        let slot = self.engine.requests()[request].slot();
        if let Some((deadline, _)) = self.deadlines.remove(&slot) {
            self.cancel_timer(deadline, Timer::Operation(slot));
        }
    }

    pub(super) fn on_deadline(&mut self, slot: usize) {
        if let Some((_, op)) = self.deadlines.remove(&slot) {
            self.engine.abandon(&mut self.links, op);
            self.disturb();
        }
    }

    /// Asks an operation to end early.
    pub fn cancel(&mut self, request: RequestId) {
        let op = self.engine.requests()[request].id();
        self.engine.cancel(&mut self.links, op);
        self.disturb();
    }

    /// Lets an operation, which may be over already, go on with nobody waiting. Its end goes to the service
    /// with this kind and number, or else only its buffer is freed.
    pub fn detach(&mut self, request: RequestId, purpose: Option<(u8, u64)>) {
        let requests = self.engine.requests();
        let (kind, number) = purpose.map_or((0, 0), |(kind, number)| (u32::from(kind) + 1, number));
        requests.relabel(request, number, kind << 1 | requests[request].label() & ALLOCATES);
        self.redirect(request, Lane::Detached);
        self.clear_deadline(request);
        self.flags |= UNSETTLED;
    }

    /// Has the service told, with this number, when a request on [`Lane::Caller`] has completed.
    pub fn watch(&mut self, request: RequestId, number: u64) {
        self.engine.requests().relabel(request, number, WATCHED);
        self.redirect(request, Lane::Detached);
        self.flags |= UNSETTLED;
    }

    pub fn unwatch(&mut self, request: RequestId) {
        self.redirect(request, Lane::Caller);
    }

    pub(super) fn next_watched(&mut self) -> Option<u64> {
        let request = self.engine.requests().first(Lane::Detached)?;
        let number =
            self.engine.requests()[request].completion().filter(|done| done.label == WATCHED)?.context;
        self.unwatch(request);
        Some(number)
    }

    pub(super) fn next_detached(&mut self) -> Option<(Option<Purpose>, Finished)> {
        let request = self.engine.requests().first(Lane::Detached)?;
        let &Completion { context: number, label, peer, .. } =
            self.engine.requests()[request].completion()?;
        let purpose = (label >> 1).checked_sub(1).map(|kind| Purpose { kind: kind as u8, peer, number });
        Some((purpose, self.take(request)?))
    }
}

/// The work in place of an [`Endpoint`](crate::Endpoint)'s own operations.
impl Exclusive<'_> {
    /// The success of this operation, or else of any, if that takes no call.
    #[inline(always)]
    pub fn take_in_place(self, operation: Option<Operation>) -> Option<Finished> {
        let mut entered = self.enter()?;
        let (signals, core) = (&entered.0.worker().signals, entered.core());
        let taken = match core.find_complete(operation) {
            Some(request) if operation.is_some() => core.take_success(request),
            Some(_) => core.pop_success(),
            None if signals.get() == 0 => core.finish_next(
                #[inline(always)]
                |_, record| operation.map_or(record.lane() == Lane::Owned, |it| record.is(it.0)),
            ),
            None => None,
        };
        self.leave(entered);
        taken.map(Success::into_finished)
    }

    /// Completes a send in place, if it can, and then takes the vector.
    #[inline(always)]
    pub fn start_send_in_place(
        self,
        reach: Reach,
        to: Peer,
        label: Label,
        bytes: &mut Vec<u8>,
    ) -> Option<Operation> {
        let mut entered = self.enter()?;
        let (Core { engine, links, buffers, .. }, report) = (entered.core(), Report::new(Lane::Owned, 0));
        // SAFETY: the bytes stay where they are when the vector moves, and have been copied by then.
        let message = (to, label, unsafe { lend::span(bytes) });
        let operation = engine.send_and_report(
            (reach, Packet::Inline),
            links,
            message,
            report,
            #[inline(always)]
            |record| {
                let operation = Operation(record.id());
                buffers.put_vector(record, bytes);
                operation
            },
        );
        self.leave(entered);
        operation
    }

    /// Posts a receive in place, if it can, and then takes the vector.
    #[inline(always)]
    pub fn start_receive_in_place(self, filter: Filter, bytes: &mut Vec<u8>) -> Option<Operation> {
        let mut entered = self.enter()?;
        let started = entered.core().start_receive_in_place((Lane::Owned, filter), bytes);
        self.leave(entered);
        started.map(|(_, operation)| operation)
    }
}

impl Caller<'_> {
    /// Posts a receive on [`Lane::Caller`] in place, if it can, unless its message is next in place and can be taken at once.
    #[inline(always)]
    pub fn receive_or_start_in_place(
        self,
        filter: Filter,
        bytes: &mut Vec<u8>,
    ) -> Option<(Receiving, Lease)> {
        let mut entered = self.enter_untraced()?;
        let (core, mut receiving) = (entered.core(), None);
        if self.worker.signals.get() == 0 && !core.closed {
            let wanted = (filter.context, filter.pattern(), (&mut bytes[..]).into());
            let taken = core.engine.take_next_for_now(Reach::Line, &mut core.links, wanted);
            receiving = taken.map(|(envelope, standing)| Receiving::Taken(envelope, standing));
        }
        if receiving.is_none() && !core.closed {
            let started = core.start_receive_in_place((Lane::Caller, filter), bytes);
            receiving = started.map(|(request, _)| Receiving::Started(request));
        }
        let leased = receiving.map(|receiving| (receiving, entered.0.lease()));
        entered.leave();
        leased
    }
}
