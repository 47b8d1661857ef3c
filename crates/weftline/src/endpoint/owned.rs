//! Non-blocking operations. The endpoint keeps each one's buffer, so no handle need be kept alive.

use std::mem::ManuallyDrop;

use weftline_link::Reach;
use weftline_proto::{Envelope, Label, Lane, Peer, RequestId};
use weftline_trace::Op;

use super::Endpoint;
use crate::buffer::{Buffer, aside, take_vector};
use crate::error::{Error, Result};
use crate::finished::{Finished, Operation};
use crate::header::{Claim, Filter, Header};
use crate::remote::{Atomic, Piece, Remote, Word};
use crate::traced::{calls_for, end};
use crate::transfer::Transfer;
use crate::worker::{Access, Core, Topic};

/// The request of an operation of this layer, until its end has been taken.
#[inline(always)]
fn resolve(core: &mut Core, operation: Operation) -> Result<RequestId> {
    #[cold]
    fn unknown() -> Error {
        Error::Invalid("this operation has been taken already, or is another endpoint's".into())
    }
    let requests = core.engine.requests();
    requests
        .resolve(operation.0)
        .filter(|&request| requests[request].lane() == Lane::Owned)
        .ok_or_else(unknown)
}

#[inline(always)]
fn take_any(core: &mut Core) -> Option<Finished> {
    let request = core.engine.requests().first(Lane::Owned)?;
    core.take(request)
}

impl Endpoint {
    /// In a forked child nothing starts, and waiting for it says why.
    #[inline(always)]
    fn start(&self, start: impl FnOnce(&mut Core) -> RequestId) -> Operation {
        let Some(mut guard) = self.caller().try_lock() else { return Operation::NONE };
        let core = &mut guard.state().core;
        let request = start(core);
        Operation(core.engine.requests()[request].id())
    }

    /// Starts a [`send`](Endpoint::send). Like every `start_` call, it reports even a refusal to
    /// start through [`Finished`], so that the buffer always comes back.
    #[inline(always)]
    pub fn start_send(
        &mut self,
        to: Peer,
        header: impl Into<Header>,
        buffer: impl Into<Buffer>,
    ) -> Operation {
        let (header, this) = (header.into(), &*self);
        buffer.into().start_with(
            #[inline(always)]
            |bytes| {
                if header.suits(Reach::Line, bytes.len()) {
                    return this.exclusive().start_send_in_place(Reach::Line, to, header.label(), bytes);
                } else if !header.suits(Reach::Frame, bytes.len()) {
                    return None;
                }
                // A copy, so that a shorter send can keep its vector in registers.
                let (Label { context, tag, data }, mut copy) =
                    (header.label(), ManuallyDrop::new(take_vector(bytes)));
                let started = this.start_longer_send((to, context), tag, data, &mut copy);
                std::mem::forget(std::mem::replace(bytes, take_vector(&mut copy)));
                Some(started).filter(|&started| started != Operation::NONE)
            },
            #[inline(always)]
            |buffer| this.start_any_send(to, aside(header), buffer),
        )
    }

    /// It takes a label in pieces, which come in registers. Reading a whole one back from memory would wait for
    /// the last message's bytes to leave the core. So it gives [`Operation::NONE`] if it has started nothing.
    #[inline(never)]
    fn start_longer_send(
        &self,
        (to, context): (Peer, u16),
        tag: u64,
        data: Option<u64>,
        bytes: &mut Vec<u8>,
    ) -> Operation {
        let label = Label { context, tag, data };
        self.exclusive().start_send_in_place(Reach::Frame, to, label, bytes).unwrap_or(Operation::NONE)
    }

    #[inline(never)]
    fn start_any_send(&self, to: Peer, header: Header, buffer: Buffer) -> Operation {
        let _call = self.worker().enter_call(Op::StartSend, header.values(to, buffer.len()));
        self.start(|core| core.start_send(Lane::Owned, to, header, buffer))
    }

    /// Starts a [`recv`](Endpoint::recv).
    #[inline(always)]
    pub fn start_recv(&mut self, filter: impl Into<Filter>, buffer: impl Into<Buffer>) -> Operation {
        let (filter, this) = (filter.into(), &*self);
        buffer.into().start_with(
            #[inline(always)]
            |bytes| this.exclusive().start_receive_in_place(filter, bytes),
            #[inline(always)]
            |buffer| this.start_any_receive(aside(filter), buffer, None),
        )
    }

    /// Starts a [`recv_vec`](Endpoint::recv_vec).
    pub fn start_recv_vec(&mut self, filter: impl Into<Filter>, max_len: usize) -> Operation {
        self.start_any_receive(filter.into(), Buffer::NONE, Some(max_len))
    }

    #[inline(never)]
    fn start_any_receive(&self, filter: Filter, buffer: Buffer, max_len: Option<usize>) -> Operation {
        let _call = self.worker().enter_call(Op::StartRecv, filter.values(buffer.len()));
        self.start(|core| core.start_receive(Lane::Owned, filter, buffer, max_len))
    }

    /// Starts a [`recv_claimed`](Endpoint::recv_claimed).
    pub fn start_recv_claimed(&mut self, claim: Claim, buffer: impl Into<Buffer>) -> Operation {
        let (Envelope { peer, tag, .. }, buffer) = (claim.envelope, buffer.into());
        let _call = self.worker().enter_call(Op::StartRecv, Filter::tag(tag).peer(peer).values(buffer.len()));
        self.start(|core| core.start_receive_claimed(Lane::Owned, claim.id, buffer))
    }

    fn start_access(&mut self, remote: Remote, buffer: Buffer, access: Access<'_>) -> Operation {
        let _call = self.worker().enter_call(access.op(), remote.values(buffer.len()));
        self.start(|core| core.start_access(Lane::Owned, remote, buffer, access))
    }

    /// Starts a put, with a notification if `notify` has its data. It finishes once the buffer is
    /// free; a [`flush`](Endpoint::flush) shows that it is visible, or that it failed after that.
    pub fn start_put(&mut self, to: Remote, buffer: impl Into<Buffer>, notify: Option<u64>) -> Operation {
        self.start_access(to, buffer.into(), Access::Put(None, notify))
    }

    /// Starts a [`put_list`](Endpoint::put_list).
    pub fn start_put_list(
        &mut self,
        to: Remote,
        buffer: impl Into<Buffer>,
        pieces: &[Piece],
        notify: Option<u64>,
    ) -> Operation {
        self.start_access(to, buffer.into(), Access::Put(Some(pieces), notify))
    }

    /// Starts a [`get`](Endpoint::get).
    pub fn start_get(&mut self, from: Remote, buffer: impl Into<Buffer>) -> Operation {
        self.start_access(from, buffer.into(), Access::Get(None))
    }

    /// Starts a [`get_list`](Endpoint::get_list).
    pub fn start_get_list(&mut self, from: Remote, buffer: impl Into<Buffer>, pieces: &[Piece]) -> Operation {
        self.start_access(from, buffer.into(), Access::Get(Some(pieces)))
    }

    /// Starts a [`transfer`](Endpoint::transfer). It moves no bytes itself.
    pub fn start_transfer(&mut self, transfer: Transfer) -> Operation {
        let _call = self.worker().enter_call(calls_for(transfer.kind).1, transfer.remote().values(0));
        self.start(|core| core.start_transfer(Lane::Owned, transfer, Buffer::NONE))
    }

    /// Starts an atomic. Its buffer comes back holding the old value, in this machine's byte order.
    pub fn start_atomic<W: Word>(&mut self, at: Remote, atomic: Atomic<W>) -> Operation {
        self.start_access(at, vec![0u8; size_of::<W>()].into(), Access::Atomic(&|old| atomic.request(old)))
    }

    /// Starts a [`flush`](Endpoint::flush).
    pub fn start_flush(&mut self, peer: Peer) -> Operation {
        self.start_access(Remote::whole(peer), Buffer::NONE, Access::Flush)
    }

    /// Asks an operation to end early. It finishes with [`Error::Cancelled`], or as usual if it is too
    /// far along. A cancelled message is never received; a cancelled put may be written in part.
    pub fn cancel(&mut self, operation: Operation) {
        let _call = self.worker().enter_call(Op::Cancel, [0; 2]);
        if let Some(mut core) = self.caller().try_lock()
            && let Ok(request) = resolve(&mut core, operation)
        {
            core.cancel(request);
        }
    }

    /// Waits for an operation to finish. After [`Error::TimedOut`] it is still going on.
    #[inline(always)]
    pub fn wait(&mut self, operation: Operation) -> Result<Finished> {
        #[inline(never)]
        fn soon(endpoint: &mut Endpoint, operation: Operation) -> Result<Finished> {
            endpoint.wait_soon(Some(operation))
        }
        match self.exclusive().take_in_place(Some(operation)) {
            Some(finished) => Ok(finished),
            None => aside(soon(self, operation)),
        }
    }

    /// Waits for the next operation to finish, whichever it is.
    #[inline(always)]
    pub fn wait_any(&mut self) -> Result<Finished> {
        #[inline(never)]
        fn soon(endpoint: &mut Endpoint) -> Result<Finished> {
            endpoint.wait_soon(None)
        }
        match self.exclusive().take_in_place(None) {
            Some(finished) => Ok(finished),
            None => aside(soon(self)),
        }
    }

    #[inline(always)]
    fn wait_soon(&mut self, operation: Option<Operation>) -> Result<Finished> {
        self.caller().match_soon(self.timeout, |core| core.find_complete(operation).is_none());
        match self.exclusive().take_in_place(operation) {
            Some(finished) => Ok(finished),
            None => self.wait_in_loop(operation),
        }
    }

    #[inline(never)]
    fn wait_in_loop(&mut self, operation: Option<Operation>) -> Result<Finished> {
        let call = self.worker().enter_call(Op::Wait, [0; 2]);
        let finished = self.caller().lock().and_then(|mut guard| {
            let core = &mut guard.state().core;
            let request = operation.map(|operation| resolve(core, operation)).transpose()?;
            request.inspect(|&request| core.engine.requests().prefetch(request));
            if core.operations() == 0 {
                return Err(Error::Invalid("no operation has been started, so none can finish".into()));
            }
            let finished = guard.wait(Topic::News, self.timeout, |state| match request {
                Some(request) => state.core.take(request),
                None => take_any(&mut state.core),
            });
            finished.ok_or_else(Error::timed_out)
        });
        end(call, finished)
    }

    /// As [`Endpoint::wait`], without waiting.
    pub fn test(&mut self, operation: Operation) -> Result<Option<Finished>> {
        let call = self.worker().enter_call(Op::Poll, [0; 2]);
        let finished = self.caller().lock().and_then(|mut guard| {
            let request = resolve(&mut guard.state().core, operation)?;
            Ok(guard.test(|state| state.core.take(request)))
        });
        end(call, finished)
    }

    /// As [`Endpoint::wait_any`], without waiting.
    pub fn test_any(&mut self) -> Option<Finished> {
        let call = self.worker().enter_call(Op::Poll, [0; 2]);
        let finished = self.caller().try_lock()?.test(|state| take_any(&mut state.core));
        end(call, finished)
    }
}
