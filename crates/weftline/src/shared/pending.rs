//! Messages and remote access on a shared endpoint.

use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use weftline_link::Reach;
use weftline_proto::{Envelope, Lane, Peer, RequestId, Standing};
use weftline_trace::Op;

use super::watch::{Wait, limit};
use super::{SharedEndpoint, check_context, waiting};
use crate::buffer::{Buffer, aside, take_vector};
use crate::error::{Result, inherited};
use crate::finished::{Finished, spent};
use crate::header::{Claim, Filter, Header};
use crate::remote::{Atomic, Piece, Remote, Word};
use crate::traced::{calls_for, end};
use crate::transfer::Transfer;
use crate::worker::{Access, Core, Guard, Lease, Receiving, Topic};

/// An operation that has started. It owns its buffer until it has [`Finished`].
///
/// Dropping it cancels it. A send is then received whole or not at all. A receive loses nothing:
/// a message that it had taken goes to the next receive, in its old place in the order.
#[must_use = "dropping it cancels the operation"]
pub struct Pending {
    /// It has one while it has a request, or a message that may have to go back.
    lease: Option<Lease>,
    /// Only [`Pending::give_up`] drops it, so that a future which has ended costs one test.
    stage: ManuallyDrop<Stage>,
}

enum Stage {
    /// With whether it was complete as soon as it had started.
    Started(RequestId, OnDrop, bool),
    /// It succeeded at once, and has nothing to tell.
    Done(Buffer),
    Received(Received),
    Over(Box<Finished>),
    Taken,
}

/// A message that had come before its receive. The endpoint is to have it back if nobody takes it.
struct Received {
    bytes: Vec<u8>,
    envelope: Envelope,
    standing: Standing,
}

#[derive(Clone, Copy)]
pub(crate) enum OnDrop {
    Cancel,
    GoOn,
    /// Abandon it, and have the message that it took received again.
    PutBack,
    /// Abandon it, and discard the body with this sender and tag.
    DiscardBody(Peer, u64),
}

/// Ends a receive now, in one hold of the lock so that no other overtakes the message that it may have taken.
fn put_back(core: &mut Core, request: RequestId) -> Finished {
    core.stop(request);
    let standing = core.engine.standing(request);
    let mut finished = core.abandon(request);
    if let Ok(Some(envelope)) = finished.result {
        // SAFETY: the target is gone before the buffer is used again.
        match unsafe { finished.buffer.target() }.and_then(|mut target| Ok(target.read_now(envelope.len)?)) {
            Ok(bytes) => core.engine.put_back(standing, envelope, bytes),
            Err(error) => weftline_trace::log_later!(WARN, "a dropped receive lost its message: {error}"),
        }
    }
    finished
}

impl Pending {
    #[inline(always)]
    fn at(stage: Stage, lease: Option<Lease>) -> Self {
        Self { lease, stage: ManuallyDrop::new(stage) }
    }

    /// For an operation that has just been started on [`Lane::Caller`].
    #[inline(always)]
    pub(crate) fn new(mut guard: Guard<'_>, request: RequestId, on_drop: OnDrop) -> Self {
        let core = &mut guard.state().core;
        let is_complete = core.is_complete(request);
        if is_complete
            && !matches!(on_drop, OnDrop::PutBack)
            && let Some(finished) = core.take(request)
        {
            return Self::ended(finished);
        }
        let pending = Self::at(Stage::Started(request, on_drop, is_complete), Some(guard.lease()));
        // First, so that if a waker or a logger panics, the operation is given up with the lock free.
        drop(guard);
        pending
    }

    #[inline(always)]
    fn received(bytes: &mut Vec<u8>, envelope: Envelope, standing: Standing, lease: Lease) -> Self {
        Self::at(Stage::Received(Received { bytes: take_vector(bytes), envelope, standing }), Some(lease))
    }

    /// One that is over before it began.
    #[inline(always)]
    pub(crate) fn over(buffer: Buffer, result: Result<Option<Envelope>>) -> Self {
        Self::ended(Finished::unnamed(buffer, result))
    }

    #[inline(always)]
    fn ended(finished: Finished) -> Self {
        let stage = match finished {
            Finished { result: Ok(None), buffer, .. } => Stage::Done(buffer),
            finished => Stage::Over(Box::new(finished)),
        };
        Self::at(stage, None)
    }

    /// Whether it was over as soon as it had started, so that waiting for it costs nothing.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_over(&self) -> bool {
        !matches!(*self.stage, Stage::Started(_, _, false))
    }

    /// Asks it to end early; see [`Endpoint::cancel`](crate::Endpoint::cancel). It still has to be awaited.
    pub fn cancel(&self) {
        if let (Some(lease), &Stage::Started(request, ..)) = (&self.lease, &*self.stage) {
            let _call = lease.this_thread().worker.enter_call(Op::Cancel, [0; 2]);
            if let Some(mut core) = lease.this_thread().try_lock() {
                core.cancel(request);
            }
        }
    }

    /// Ends it now, whatever the peer does, and hands the buffer back. It has succeeded, or ends as
    /// [`Error::Cancelled`](crate::Error::Cancelled), though a send or an access that the peer had begun may
    /// still take effect.
    pub fn abandon(mut self) -> Finished {
        let abandon = |core: &mut Guard<'_>, request, on_drop| {
            let finished = core.abandon(request);
            if let OnDrop::DiscardBody(peer, tag) = on_drop {
                core.discard_body(peer, tag);
            }
            Some(finished)
        };
        self.take(abandon).expect("it was just ended")
    }

    /// Lets it go on with nobody waiting. Its buffer is freed when it ends.
    pub fn detach(mut self) {
        if let Stage::Started(_, on_drop, _) = &mut *self.stage {
            *on_drop = OnDrop::GoOn;
        } else {
            drop(self.take_outcome());
        }
    }

    #[inline(always)]
    fn take(
        &mut self,
        wait: impl FnOnce(&mut Guard<'_>, RequestId, OnDrop) -> Option<Finished>,
    ) -> Option<Finished> {
        if let Stage::Started(request, on_drop, _) = *self.stage {
            let stage = &mut *self.stage;
            return Lease::end_if(
                &mut self.lease,
                #[inline(always)]
                |guard| {
                    let finished = match guard {
                        Some(guard) => wait(guard, request, on_drop)?,
                        None => Finished::unnamed(Buffer::NONE, Err(inherited())),
                    };
                    // It holds nothing to drop.
                    std::mem::forget(std::mem::replace(stage, Stage::Taken));
                    Some(finished)
                },
            );
        }
        Some(self.take_outcome())
    }

    /// For one that has no request.
    #[inline(always)]
    fn take_outcome(&mut self) -> Finished {
        match std::mem::replace(&mut *self.stage, Stage::Taken) {
            Stage::Done(buffer) => Finished::unnamed(buffer, Ok(None)),
            Stage::Received(Received { bytes, envelope, .. }) => {
                Lease::end_if(&mut self.lease, |_| Some(()));
                Finished::unnamed(bytes.into(), Ok(Some(envelope)))
            }
            Stage::Over(finished) => *finished,
            _ => Finished::unnamed(Buffer::NONE, Err(spent())),
        }
    }

    #[inline(never)]
    fn give_up(&mut self) {
        if !matches!(*self.stage, Stage::Started(..)) {
            if let Stage::Received(Received { mut bytes, envelope, standing }) =
                std::mem::replace(&mut *self.stage, Stage::Taken)
            {
                bytes.truncate(envelope.len);
                Lease::end_if(&mut self.lease, |guard| {
                    if let Some(core) = guard {
                        core.engine.put_back(standing, envelope, bytes);
                    }
                    Some(())
                });
            }
            return;
        }
        // The buffer, if it comes back, is freed with the lock let go.
        let _finished = self.take(|core, request, on_drop| {
            Some(match on_drop {
                OnDrop::PutBack => put_back(core, request),
                OnDrop::DiscardBody(peer, tag) => {
                    let finished = core.abandon(request);
                    core.discard_body(peer, tag);
                    finished
                }
                OnDrop::Cancel | OnDrop::GoOn => {
                    if let OnDrop::Cancel = on_drop {
                        core.cancel(request);
                    }
                    core.detach(request, None);
                    Finished::unnamed(Buffer::NONE, Ok(None))
                }
            })
        });
    }
}

impl Future for Pending {
    type Output = Finished;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Finished> {
        self.poll_then(context, |_, _| ())
    }
}

/// The two ways to wait. `then` is shown the request once it is complete, unless its message was taken in place.
impl Pending {
    #[inline(always)]
    pub(super) fn poll_then(
        &mut self,
        context: &mut Context<'_>,
        then: impl FnOnce(&Core, RequestId),
    ) -> Poll<Finished> {
        let polled = self.take(
            #[inline(always)]
            |guard, request, _| {
                if !guard.state().core.is_complete(request)
                    && let finished @ Some(_) = guard.finish_in_place(request)
                {
                    return finished;
                }
                let is_complete =
                    |state: &mut crate::worker::State| state.core.is_complete(request).then_some(());
                guard.poll(Topic::Request(request), context, is_complete)?;
                then(guard, request);
                guard.state().core.take(request)
            },
        );
        polled.map_or(Poll::Pending, Poll::Ready)
    }

    #[inline(always)]
    pub(super) fn wait_then(
        &mut self,
        timeout: Duration,
        then: impl FnOnce(&Core, RequestId),
    ) -> Option<Finished> {
        let (timeout, worker) = (limit(timeout), self.lease.as_ref().map(|lease| lease.this_thread().worker));
        let call = worker.and_then(|worker| worker.enter_call(waiting(timeout), [0; 2]));
        let finished = self.take(|guard, request, _| {
            if let finished @ Some(_) = guard.finish_in_place(request) {
                return finished;
            }
            guard.wait(Topic::Request(request), timeout, |state| {
                state.core.is_complete(request).then_some(())
            })?;
            then(guard, request);
            guard.state().core.take(request)
        });
        end(call, finished.is_some());
        finished
    }
}

impl Wait for Pending {
    #[inline(always)]
    fn wait(self) -> Finished {
        #[inline(never)]
        fn wait_for_ever(mut pending: Pending) -> Finished {
            pending.wait_for(Duration::MAX).expect("that time never runs out")
        }
        // With nothing to drop on any way out, it can stay in registers.
        let mut this = ManuallyDrop::new(self);
        let Self { lease, stage } = &mut *this;
        let (bytes, envelope) = match &mut **stage {
            Stage::Done(Buffer::Vec(bytes)) => (ManuallyDrop::new(take_vector(bytes)), None),
            Stage::Received(Received { bytes, envelope, .. }) => {
                let taken = (ManuallyDrop::new(take_vector(bytes)), Some(*envelope));
                Lease::end_if(&mut lease.take(), |_| Some(()));
                taken
            }
            _ => return aside(wait_for_ever(aside(ManuallyDrop::into_inner(this)))),
        };
        Finished::unnamed(ManuallyDrop::into_inner(bytes).into(), Ok(envelope))
    }

    #[inline]
    fn wait_for(&mut self, timeout: Duration) -> Option<Finished> {
        self.wait_then(timeout, |_, _| ())
    }
}

impl Drop for Pending {
    #[inline(always)]
    fn drop(&mut self) {
        if !matches!(*self.stage, Stage::Taken) {
            let stage = std::mem::replace(&mut *self.stage, Stage::Taken);
            ManuallyDrop::new(aside(Self::at(stage, self.lease.take()))).give_up();
        }
    }
}

impl std::fmt::Debug for Pending {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

impl SharedEndpoint {
    #[inline(always)]
    pub(crate) fn start(
        &self,
        buffer: Buffer,
        on_drop: OnDrop,
        start: impl FnOnce(&mut Core, Buffer) -> RequestId,
    ) -> Pending {
        match self.this_thread().lock_open() {
            Ok(mut guard) => {
                let request = start(&mut guard.state().core, buffer);
                Pending::new(guard, request, on_drop)
            }
            Err(error) => Pending::over(buffer, Err(error)),
        }
    }

    fn start_access(&self, remote: Remote, buffer: Buffer, access: Access<'_>) -> Pending {
        let _call = self.worker().enter_call(access.op(), remote.values(buffer.len()));
        self.start(buffer, OnDrop::Cancel, |core, buffer| {
            core.start_access(Lane::Caller, remote, buffer, access)
        })
    }

    /// See [`Endpoint::start_send`](crate::Endpoint::start_send).
    #[inline(always)]
    pub fn send(&self, to: Peer, header: impl Into<Header>, buffer: impl Into<Buffer>) -> Pending {
        let header = header.into();
        buffer.into().start_with(
            #[inline(always)]
            |bytes| {
                let is_sent = header.context < crate::limits::BODY_SPACE.into()
                    && self.this_thread().send_in_place(to, header, bytes[..].into(), None);
                is_sent.then(|| Pending::at(Stage::Done(take_vector(bytes).into()), None))
            },
            #[inline(always)]
            |buffer| aside(self.start_send(to, aside(header), buffer)),
        )
    }

    #[inline(never)]
    fn start_send(&self, to: Peer, header: Header, buffer: Buffer) -> Pending {
        if let Err(error) = check_context(header.context) {
            return Pending::over(buffer, Err(error));
        } else if let Buffer::Vec(bytes) = &buffer
            && self.this_thread().send_now(Op::StartSend, to, header, bytes[..].into(), None)
        {
            return Pending::at(Stage::Done(buffer), None);
        }
        let _call = self.worker().enter_call(Op::StartSend, header.values(to, buffer.len()));
        self.start(buffer, OnDrop::Cancel, |core, buffer| core.start_send(Lane::Caller, to, header, buffer))
    }

    /// See [`Endpoint::start_recv`](crate::Endpoint::start_recv).
    #[inline(always)]
    pub fn recv(&self, filter: impl Into<Filter>, buffer: impl Into<Buffer>) -> Pending {
        let filter = filter.into();
        buffer.into().start_with(
            #[inline(always)]
            |bytes| {
                if filter.context >= crate::limits::BODY_SPACE.into() {
                    return None;
                }
                if let Some((receiving, lease)) = self.this_thread().receive_or_start_in_place(filter, bytes)
                {
                    return Some(match receiving {
                        Receiving::Taken(envelope, standing) => {
                            Pending::received(bytes, envelope, standing, lease)
                        }
                        Receiving::Started(request) => {
                            Pending::at(Stage::Started(request, OnDrop::PutBack, false), Some(lease))
                        }
                    });
                }
                let (envelope, standing, mut guard) = self.take_arrived(filter, bytes)?;
                let pending = Pending::received(bytes, envelope, standing, guard.lease());
                // First, as in `Pending::new`.
                drop(guard);
                Some(pending)
            },
            #[inline(always)]
            |buffer| aside(self.start_receive(aside(filter), buffer, None)),
        )
    }

    /// Receives a message of one frame that has come, which spares it a request.
    #[inline(never)]
    fn take_arrived(&self, filter: Filter, room: &mut [u8]) -> Option<(Envelope, Standing, Guard<'_>)> {
        let mut guard = (!weftline_trace::is_on()).then(|| self.try_lock())?.filter(|it| !it.is_closed())?;
        let wanted = (filter.context, filter.pattern(), room.into());
        let (envelope, standing) =
            guard.take_now(filter, |engine, links| engine.take_next_for_now(Reach::Frame, links, wanted))?;
        Some((envelope, standing, guard))
    }

    /// See [`Endpoint::start_recv_vec`](crate::Endpoint::start_recv_vec).
    pub fn recv_vec(&self, filter: impl Into<Filter>, max_len: usize) -> Pending {
        self.start_receive(filter.into(), Buffer::NONE, Some(max_len))
    }

    #[inline(never)]
    fn start_receive(&self, filter: Filter, buffer: Buffer, max_len: Option<usize>) -> Pending {
        let _call = self.worker().enter_call(Op::StartRecv, filter.values(buffer.len()));
        let mut guard = match check_context(filter.context).and_then(|()| self.this_thread().lock_open()) {
            Ok(guard) => guard,
            Err(error) => return Pending::over(buffer, Err(error)),
        };
        let request = guard.state().core.start_receive(Lane::Caller, filter, buffer, max_len);
        Pending::new(guard, request, OnDrop::PutBack)
    }

    /// See [`Endpoint::start_recv_claimed`](crate::Endpoint::start_recv_claimed). If it is dropped, the message waits for any receive again.
    pub fn recv_claimed(&self, claim: Claim, buffer: impl Into<Buffer>) -> Pending {
        let (Envelope { peer, tag, .. }, buffer) = (claim.envelope, buffer.into());
        let _call = self.worker().enter_call(Op::StartRecv, Filter::tag(tag).peer(peer).values(buffer.len()));
        self.start(buffer, OnDrop::PutBack, |core, buffer| {
            core.start_receive_claimed(Lane::Caller, claim.id, buffer)
        })
    }

    /// See [`Endpoint::discard`](crate::Endpoint::discard).
    pub fn discard(&self, claim: Claim) {
        if let Some(mut core) = self.try_lock() {
            core.discard(claim.id);
        }
    }

    /// See [`Endpoint::start_put`](crate::Endpoint::start_put).
    pub fn put(&self, to: Remote, buffer: impl Into<Buffer>, notify: Option<u64>) -> Pending {
        self.start_access(to, buffer.into(), Access::Put(None, notify))
    }

    /// See [`Endpoint::start_put_list`](crate::Endpoint::start_put_list).
    pub fn put_list(
        &self,
        to: Remote,
        buffer: impl Into<Buffer>,
        pieces: &[Piece],
        notify: Option<u64>,
    ) -> Pending {
        self.start_access(to, buffer.into(), Access::Put(Some(pieces), notify))
    }

    /// See [`Endpoint::start_get`](crate::Endpoint::start_get).
    pub fn get(&self, from: Remote, buffer: impl Into<Buffer>) -> Pending {
        self.start_access(from, buffer.into(), Access::Get(None))
    }

    /// See [`Endpoint::start_get_list`](crate::Endpoint::start_get_list).
    pub fn get_list(&self, from: Remote, buffer: impl Into<Buffer>, pieces: &[Piece]) -> Pending {
        self.start_access(from, buffer.into(), Access::Get(Some(pieces)))
    }

    /// See [`Endpoint::start_transfer`](crate::Endpoint::start_transfer).
    pub fn transfer(&self, transfer: Transfer) -> Pending {
        self.transfer_keeping(transfer, Buffer::NONE, None)
    }

    /// The same, which keeps a buffer. With a waker it is also polled, in the same hold of the lock and with no progress.
    #[doc(hidden)]
    pub fn transfer_keeping(&self, transfer: Transfer, buffer: Buffer, waker: Option<&Waker>) -> Pending {
        let _call = self.worker().enter_call(calls_for(transfer.kind).1, transfer.remote().values(0));
        let mut guard = match self.this_thread().lock_open() {
            Ok(guard) => guard,
            Err(error) => return Pending::over(buffer, Err(error)),
        };
        let request = guard.state().core.start_transfer(Lane::Caller, transfer, buffer);
        if let Some(waker) = waker.filter(|_| !guard.state().core.is_complete(request)) {
            guard.register(Topic::Request(request), waker);
        }
        Pending::new(guard, request, OnDrop::Cancel)
    }

    /// See [`Endpoint::start_atomic`](crate::Endpoint::start_atomic).
    pub fn atomic<W: Word>(&self, at: Remote, atomic: Atomic<W>) -> Pending {
        self.start_access(at, vec![0u8; size_of::<W>()].into(), Access::Atomic(&|old| atomic.request(old)))
    }

    /// See [`Endpoint::start_flush`](crate::Endpoint::start_flush).
    pub fn flush(&self, peer: Peer) -> Pending {
        self.start_access(Remote::whole(peer), Buffer::NONE, Access::Flush)
    }
}
