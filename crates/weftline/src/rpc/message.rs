//! A request or a reply, as its user holds it.

use std::time::Duration;

use weftline_link::SpanMut;
use weftline_proto::{ClaimId, Envelope, Fault, Lane, Room};

use crate::buffer::Buffer;
use crate::error::{Error, Result};
use crate::lend;
use crate::services::contents::{Carried, Contents};
use crate::shared::{OnDrop, Pending, SharedEndpoint};
use crate::worker::{BLOCKING, Guard, Loan};

/// A reply, or what a [`Request`](super::Request) brought. A body that is not read is discarded.
pub struct Message {
    carried: Carried,
    far: Option<Box<Far>>,
}

/// A body that was sent apart.
struct Far {
    envelope: Envelope,
    timeout: Option<Duration>,
    /// Nobody has asked for it yet.
    waits: bool,
    endpoint: SharedEndpoint,
}

impl Message {
    #[inline(always)]
    pub(super) fn whole(carried: Carried) -> Self {
        Self { carried, far: None }
    }

    #[inline]
    pub(super) fn new(contents: Contents, endpoint: &SharedEndpoint, timeout: Option<Duration>) -> Self {
        let far = |envelope| Box::new(Far { envelope, timeout, waits: true, endpoint: endpoint.clone() });
        Self { carried: contents.carried, far: contents.apart.map(far) }
    }

    /// All of it that needs dropping.
    #[inline(always)]
    pub(super) fn into_heap(self) -> impl Sized {
        (self.carried.into_heap(), self.far)
    }

    /// The header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        self.carried.header()
    }

    /// The body's length in bytes.
    #[inline]
    pub fn body_len(&self) -> usize {
        self.far.as_ref().map_or(self.carried.body().len(), |far| far.envelope.len)
    }

    fn check_room(&self, room: usize) -> Result<()> {
        let len = self.body_len();
        let too_long =
            || Error::Invalid(format!("a body of {len} bytes is longer than the {room} allowed for it"));
        if len <= room { Ok(()) } else { Err(too_long()) }
    }

    /// Moves the body to the start of `room`, and returns its length. A long one comes straight from its
    /// sender's buffer, so it can be read only once, and takes at most the call's time limit.
    ///
    /// # Errors
    /// If it does not fit, it still waits. [`Error::Cancelled`] if its sender has given it up.
    pub fn read_body(&mut self, room: &mut [u8]) -> Result<usize> {
        self.check_room(room.len())?;
        let Some(far) = &mut self.far else {
            return Ok(SpanMut::from(room).copy_from(self.carried.body().into()));
        };
        let (Envelope { peer, tag, len, .. }, timeout) = (far.envelope, far.timeout);
        let (mut guard, claim) = far.claim()?;
        // SAFETY: the loan ends before this returns.
        let (room, core) = (Room::Given(unsafe { lend::span_mut(room) }.into()), &mut *guard);
        let request = core.engine.receive_claimed(&mut core.links, claim, Some(room), BLOCKING);
        let request = request.map_err(|fault| core.explain(peer, fault))?;
        let Err(error) = Loan::new(guard, request).finish(timeout) else { return Ok(len) };
        let mut core = far.endpoint.lock()?;
        core.discard_body(peer, tag);
        core.check_open().and(Err(error))
    }

    /// As [`Message::read_body`], into a new vector. A body longer than `max_len` is refused first.
    pub fn body_to_vec(&mut self, max_len: usize) -> Result<Vec<u8>> {
        self.check_room(max_len)?;
        let len = self.body_len();
        let mut bytes = zerocopy::FromZeros::new_vec_zeroed(len)
            .map_err(|_| Error::Invalid(format!("a body of {len} bytes could not be allocated")))?;
        self.read_body(&mut bytes).map(|_| bytes)
    }

    /// As [`Message::read_body`], as a future with no time limit. Dropping that discards the body.
    /// A body that came with its header is copied before this returns, after a GPU buffer's stream.
    pub fn recv_body(&mut self, buffer: impl Into<Buffer>) -> Pending {
        let mut buffer = buffer.into();
        // SAFETY: the target is gone before the buffer is used again.
        let written =
            buffer.check_unspent().and_then(|()| unsafe { buffer.target() }).and_then(|mut target| {
                self.check_room(target.len())?;
                if self.far.is_none() {
                    target.write_now(self.carried.body())?;
                }
                Ok(())
            });
        let (Ok(()), Some(far)) = (&written, &mut self.far) else {
            return Pending::over(buffer, written.map(|()| None));
        };
        let on_drop = OnDrop::DiscardBody(far.envelope.peer, far.envelope.tag);
        match far.claim() {
            Ok((mut guard, claim)) => {
                let request = guard.start_receive_claimed(Lane::Caller, claim, buffer);
                Pending::new(guard, request, on_drop)
            }
            Err(error) => Pending::over(buffer, Err(error)),
        }
    }
}

impl Far {
    /// The lock, and the body's message.
    fn claim(&mut self) -> Result<(Guard<'_>, ClaimId)> {
        if !std::mem::take(&mut self.waits) {
            return Err(Error::Invalid("this body has been read already".into()));
        }
        let (mut core, Envelope { peer, tag, .. }) = (self.endpoint.lock()?, self.envelope);
        match core.claim_body(peer, tag) {
            Some(claim) => Ok((core, claim)),
            None if core.is_closed() || core.has_lost(peer) => Err(core.explain(peer, Fault::PeerFailed)),
            None => Err(Error::Cancelled),
        }
    }
}

impl Drop for Far {
    fn drop(&mut self) {
        if self.waits
            && let Some(mut core) = self.endpoint.try_lock()
        {
            core.discard_body(self.envelope.peer, self.envelope.tag);
        }
    }
}

impl std::fmt::Debug for Message {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "header of {} bytes and body of {}", self.header().len(), self.body_len())
    }
}
