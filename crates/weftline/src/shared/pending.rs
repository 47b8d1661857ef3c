//! Messages and remote access on a shared endpoint.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use weftline_proto::Standing;
use weftline_proto::limits::BODY_SPACE;

use super::state::Purpose;
use super::watch::{Wait, limit, spent};
use super::{Guard, SharedEndpoint, State, Topic};
use crate::{
    Atomic, Buffer, Claim, Endpoint, Envelope, Error, Filter, Finished, Header, Operation, Peer, Piece,
    Remote, Result, Word,
};

/// An operation that has started. It owns its buffer until it has [`Finished`].
///
/// Dropping it cancels it. A send is then received whole or not at all. A receive loses nothing:
/// a message that it had taken goes to the next receive, in its old place in the order.
#[must_use = "dropping it cancels the operation"]
pub struct Pending {
    /// `None` once the outcome has been taken.
    stage: Option<Stage>,
    on_drop: OnDrop,
}

enum Stage {
    Started(Operation, SharedEndpoint),
    /// With the endpoint, if dropping it would have to undo it.
    Over(Finished, Option<SharedEndpoint>),
}

#[derive(Clone, Copy)]
pub(crate) enum OnDrop {
    Cancel,
    GoOn,
    PutBack(Standing),
    /// Abandon it, and discard the body with this sender and tag.
    DiscardBody(Peer, u64),
}

pub(super) fn check_space(space: u8) -> Result<()> {
    let reserved =
        || format!("tag space {space} is not a shared endpoint's to use: 0 to {} are", BODY_SPACE - 1);
    if space < BODY_SPACE { Ok(()) } else { Err(Error::Invalid(reserved())) }
}

impl State {
    /// An operation's outcome, if it has one.
    #[inline]
    pub(crate) fn outcome(&mut self, operation: Operation) -> Option<Finished> {
        let mut finished = self.endpoint.table.take(operation)?;
        if self.closed && matches!(finished.result, Err(Error::Cancelled | Error::PeerFailed { .. })) {
            finished.result = Err(Error::Closed);
        }
        Some(finished)
    }

    /// Ends an operation now, whatever the peer does.
    pub(crate) fn abandon(&mut self, operation: Operation) -> Finished {
        self.seat.forget(Topic::Operation(operation));
        self.purposes.remove(&operation);
        self.endpoint.abandon(operation);
        self.seat.disturb();
        self.outcome(operation).expect("an operation that is abandoned is over")
    }

    /// Has the message that a receive took, if any, received again.
    fn put_back(&mut self, standing: Standing, finished: &mut Finished) {
        if let Ok(Some(envelope)) = finished.result {
            // SAFETY: the target is gone before the buffer is used again.
            match unsafe { finished.buffer.target() }
                .and_then(|mut target| Ok(target.read_now(envelope.len)?))
            {
                Ok(bytes) => self.endpoint.runtime.enter().engine.put_back(standing, envelope, bytes),
                Err(error) => tracing::warn!("a dropped receive lost its message: {error}"),
            }
        }
        self.settle();
    }
}

impl Pending {
    /// For an operation that has just been started.
    #[inline]
    pub(crate) fn new(
        endpoint: &SharedEndpoint,
        mut state: Guard<'_>,
        operation: Operation,
        on_drop: OnDrop,
    ) -> Self {
        state.endpoint.collect();
        let stage = match state.outcome(operation) {
            Some(finished) => {
                Stage::Over(finished, matches!(on_drop, OnDrop::PutBack(_)).then(|| endpoint.clone()))
            }
            None => Stage::Started(operation, endpoint.clone()),
        };
        let pending = Self { stage: Some(stage), on_drop };
        state.settle();
        drop(state);
        pending
    }

    /// One that is over before it began.
    pub(crate) fn over(buffer: Buffer, result: Result<Option<Envelope>>) -> Self {
        let finished = Finished { operation: Operation::NONE, result, buffer };
        Self { stage: Some(Stage::Over(finished, None)), on_drop: OnDrop::GoOn }
    }

    /// Whether it was over as soon as it had started, so that waiting for it costs nothing.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_over(&self) -> bool {
        !matches!(self.stage, Some(Stage::Started(..)))
    }

    /// Asks it to end early; see [`Endpoint::cancel`]. It still has to be awaited.
    pub fn cancel(&self) {
        if let Some(Stage::Started(operation, endpoint)) = &self.stage {
            endpoint.lock().with(|endpoint| endpoint.cancel(*operation));
        }
    }

    /// Ends it now, whatever the peer does, and hands the buffer back. It has succeeded, or ends as
    /// [`Error::Cancelled`], though a send or an access that the peer had begun may still take effect.
    pub fn abandon(mut self) -> Finished {
        let on_drop = self.on_drop;
        let abandon = |mut state: Guard<'_>, operation| {
            let finished = state.abandon(operation);
            if let OnDrop::DiscardBody(peer, tag) = on_drop {
                state.discard_body(peer, tag);
            }
            state.settle();
            Some(finished)
        };
        self.take(abandon).expect("it was just ended")
    }

    /// Lets it go on with nobody waiting. Its buffer is freed when it ends.
    pub fn detach(mut self) {
        self.on_drop = OnDrop::GoOn;
    }

    #[inline]
    fn take(&mut self, wait: impl FnOnce(Guard<'_>, Operation) -> Option<Finished>) -> Option<Finished> {
        if let Some(Stage::Started(operation, endpoint)) = &self.stage {
            return wait(endpoint.lock(), *operation).inspect(|_| self.stage = None);
        }
        Some(match self.stage.take() {
            Some(Stage::Over(finished, _)) => finished,
            _ => Finished { operation: Operation::NONE, result: Err(spent()), buffer: Buffer::NONE },
        })
    }

    #[inline(never)]
    fn give_up(&mut self) {
        let Some(Stage::Started(_, endpoint) | Stage::Over(_, Some(endpoint))) = &self.stage else { return };
        let endpoint = endpoint.clone();
        if endpoint.hub().is_inherited() {
            return;
        }
        match (self.on_drop, &self.stage) {
            (OnDrop::PutBack(standing), _) => {
                // One hold of the lock, or another receive could overtake the message.
                let mut state = endpoint.lock();
                let mut finished = match self.stage.take() {
                    Some(Stage::Started(operation, _)) => state.abandon(operation),
                    Some(Stage::Over(finished, _)) => finished,
                    None => return,
                };
                state.put_back(standing, &mut finished);
                drop(state);
            }
            (OnDrop::DiscardBody(..), _) => {
                drop(Self { stage: self.stage.take(), on_drop: self.on_drop }.abandon())
            }
            (on_drop, &Some(Stage::Started(operation, _))) => {
                let mut state = endpoint.lock();
                if let OnDrop::Cancel = on_drop {
                    state.endpoint.cancel(operation);
                }
                state.seat.forget(Topic::Operation(operation));
                state.assign(operation, Purpose::Orphan);
                state.settle();
            }
            _ => {}
        }
    }
}

impl Future for Pending {
    type Output = Finished;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Finished> {
        let polled = self.take(|state, operation| {
            state.poll(Topic::Operation(operation), context, |state| state.outcome(operation))
        });
        polled.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Wait for Pending {
    #[inline]
    fn wait_for(&mut self, timeout: Duration) -> Option<Finished> {
        self.take(|state, operation| {
            state.wait(Topic::Operation(operation), limit(timeout), |state| state.outcome(operation))
        })
    }
}

impl Drop for Pending {
    #[inline]
    fn drop(&mut self) {
        if self.stage.is_some() {
            self.give_up();
        }
    }
}

impl std::fmt::Debug for Pending {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

impl SharedEndpoint {
    #[inline]
    fn start(
        &self,
        buffer: Buffer,
        start: impl FnOnce(&mut Endpoint, Buffer) -> (Operation, OnDrop),
    ) -> Pending {
        let mut state = self.lock();
        if state.closed {
            return Pending::over(buffer, Err(Error::Closed));
        }
        let (operation, on_drop) = start(&mut state.endpoint, buffer);
        Pending::new(self, state, operation, on_drop)
    }

    #[inline]
    fn start_access(
        &self,
        buffer: Buffer,
        start: impl FnOnce(&mut Endpoint, Buffer) -> Operation,
    ) -> Pending {
        self.start(buffer, |endpoint, buffer| (start(endpoint, buffer), OnDrop::Cancel))
    }

    #[inline]
    fn start_receive(
        &self,
        filter: Filter,
        buffer: Buffer,
        start: impl FnOnce(&mut Endpoint, Buffer) -> Operation,
    ) -> Pending {
        if let Err(error) = check_space(filter.space) {
            return Pending::over(buffer, Err(error));
        }
        self.start(buffer, |endpoint, buffer| {
            let standing = endpoint.runtime.enter().engine.standing(filter.space, filter.pattern());
            (start(endpoint, buffer), OnDrop::PutBack(standing))
        })
    }

    /// See [`Endpoint::start_send`].
    pub fn send(&self, to: Peer, header: impl Into<Header>, buffer: impl Into<Buffer>) -> Pending {
        let (header, buffer) = (header.into(), buffer.into());
        match check_space(header.space) {
            Ok(()) => self.start_access(buffer, |endpoint, buffer| endpoint.start_send(to, header, buffer)),
            Err(error) => Pending::over(buffer, Err(error)),
        }
    }

    /// See [`Endpoint::start_recv`].
    pub fn recv(&self, filter: impl Into<Filter>, buffer: impl Into<Buffer>) -> Pending {
        let filter = filter.into();
        self.start_receive(filter, buffer.into(), |endpoint, buffer| endpoint.start_recv(filter, buffer))
    }

    /// See [`Endpoint::start_recv_vec`].
    pub fn recv_vec(&self, filter: impl Into<Filter>, max_len: usize) -> Pending {
        let filter = filter.into();
        self.start_receive(filter, Buffer::NONE, |endpoint, _| endpoint.start_recv_vec(filter, max_len))
    }

    /// See [`Endpoint::start_recv_claimed`]. If it is dropped, the message waits for any receive again.
    pub fn recv_claimed(&self, claim: Claim, buffer: impl Into<Buffer>) -> Pending {
        self.start(buffer.into(), |endpoint, buffer| {
            let standing = endpoint.runtime.enter().engine.standing_of(claim.id);
            (endpoint.start_recv_claimed(claim, buffer), standing.map_or(OnDrop::Cancel, OnDrop::PutBack))
        })
    }

    /// See [`Endpoint::discard`].
    pub fn discard(&self, claim: Claim) {
        self.lock().discard(claim.id);
    }

    /// See [`Endpoint::start_put`].
    pub fn put(&self, to: Remote, buffer: impl Into<Buffer>, notify: Option<u64>) -> Pending {
        self.start_access(buffer.into(), |endpoint, buffer| endpoint.start_put(to, buffer, notify))
    }

    /// See [`Endpoint::start_put_list`].
    pub fn put_list(
        &self,
        to: Remote,
        buffer: impl Into<Buffer>,
        pieces: &[Piece],
        notify: Option<u64>,
    ) -> Pending {
        self.start_access(buffer.into(), |endpoint, buffer| {
            endpoint.start_put_list(to, buffer, pieces, notify)
        })
    }

    /// See [`Endpoint::start_get`].
    pub fn get(&self, from: Remote, buffer: impl Into<Buffer>) -> Pending {
        self.start_access(buffer.into(), |endpoint, buffer| endpoint.start_get(from, buffer))
    }

    /// See [`Endpoint::start_get_list`].
    pub fn get_list(&self, from: Remote, buffer: impl Into<Buffer>, pieces: &[Piece]) -> Pending {
        self.start_access(buffer.into(), |endpoint, buffer| endpoint.start_get_list(from, buffer, pieces))
    }

    /// See [`Endpoint::start_atomic`].
    pub fn atomic<W: Word>(&self, at: Remote, atomic: Atomic<W>) -> Pending {
        self.start_access(Buffer::NONE, |endpoint, _| endpoint.start_atomic(at, atomic))
    }

    /// See [`Endpoint::start_flush`].
    pub fn flush(&self, peer: Peer) -> Pending {
        self.start_access(Buffer::NONE, |endpoint, _| endpoint.start_flush(peer))
    }
}
