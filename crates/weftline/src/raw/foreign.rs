//! What the APIs in other languages need of the raw layer beyond its posts: calls that block, on an
//! endpoint that threads share.

use std::time::Duration;

use weftline_link::Reach;
use weftline_proto::{Ahead, Completion, Envelope, Fault, Lane, Peer, Posted};
use weftline_trace::Op;

use super::{Ending, Post, Raw};
use crate::error::{Error, Result};
use crate::header::{Filter, Header};
use crate::parts::Bytes;
use crate::traced::end;
use crate::worker::Loan;

#[doc(hidden)]
impl Post {
    /// One that has a completion even if it is done at once.
    #[inline(always)]
    pub fn always_polled(self) -> Self {
        Self { ending: Ending::AlwaysPolled, ..self }
    }
}

#[doc(hidden)]
impl Raw<'_> {
    /// Completes a send of host memory that is within `reach`, if it can at once. With a post, it has a
    /// completion.
    ///
    /// # Safety
    /// The bytes can be read.
    #[inline(always)]
    pub unsafe fn send_now(
        &mut self,
        reach: Reach,
        (to, header): (Peer, Header),
        bytes: Bytes,
        post: Option<Post>,
    ) -> bool {
        // SAFETY: as the caller says.
        let (bytes, report) = (unsafe { bytes.span() }, post.map(Post::report));
        match reach {
            Reach::Line => self.0.send_in_place(to, header, bytes, report),
            Reach::Frame => self.0.send_now(Op::StartSend, to, header, bytes, report),
        }
    }

    /// Posts a receive into host memory, if that takes no call.
    ///
    /// # Safety
    /// See the [module](super).
    #[inline(always)]
    pub unsafe fn post_in_place(
        &mut self,
        room: Bytes,
        wanted: impl FnOnce() -> (Filter, Post),
    ) -> Option<super::OpId> {
        let wanted = || {
            let (filter, post) = wanted();
            (filter, post.report())
        };
        // SAFETY: as the caller says.
        self.0.post_in_place(unsafe { room.span_mut() }, wanted)
    }

    /// Receives into host memory, if the message has come and that takes no call.
    ///
    /// # Safety
    /// The room can be written.
    #[inline(always)]
    pub unsafe fn recv_in_place(&mut self, filter: Filter, room: Bytes) -> Option<Envelope> {
        // SAFETY: as the caller says.
        self.0.receive_in_place(filter, unsafe { room.span_mut() })
    }

    /// The same from an adapter, within a moment.
    ///
    /// # Safety
    /// As for [`Raw::recv_in_place`].
    #[inline(always)]
    pub unsafe fn recv_packet(
        &mut self,
        filter: Filter,
        room: Bytes,
        timeout: Option<Duration>,
    ) -> Option<Envelope> {
        // SAFETY: as the caller says.
        self.0.receive_packet(filter, unsafe { room.span_mut() }, timeout)
    }

    /// The same for any message of one frame that waits, or comes next and within a moment.
    ///
    /// # Safety
    /// The room can be written.
    #[inline(always)]
    pub unsafe fn recv_now(
        &mut self,
        filter: Filter,
        room: Bytes,
        timeout: Option<Duration>,
    ) -> Option<Envelope> {
        // SAFETY: as the caller says.
        self.0.receive_now(filter, unsafe { room.span_mut() }, timeout)
    }

    /// Shows `take` the next completion and takes it, if it is a success. With `ahead`, it may be one that
    /// the next frame brings with no call.
    #[inline(always)]
    pub fn pop_in_place<T>(&mut self, ahead: Ahead, take: impl FnMut(&Completion) -> T) -> Option<T> {
        self.0.pop_in_place(ahead, (|_| true, false), take)
    }

    /// The same, if its label is `wanted` and no notification waits.
    #[inline(always)]
    pub fn pop_labelled<T>(
        &mut self,
        ahead: Ahead,
        wanted: impl Fn(u32) -> bool + Copy,
        take: impl FnMut(&Completion) -> T,
    ) -> Option<T> {
        self.0.pop_in_place(ahead, (wanted, true), take)
    }

    /// Unless there is a completion, completes the receives whose messages are in place or come within a moment.
    #[inline(always)]
    pub fn match_soon(&mut self, timeout: Option<Duration>) {
        self.0.match_soon(timeout, |core| !core.engine.has_completion(Lane::Raw));
    }

    /// Has `start` post one operation with the [`Post`] that it is given, and waits for it. On return
    /// nothing touches its memory. A receive gives its message.
    #[inline(always)]
    pub fn block(
        &mut self,
        (peer, post): (Option<Peer>, Post),
        timeout: Option<Duration>,
        start: impl FnOnce(&mut Self, Post) -> Result<Posted, Fault>,
    ) -> Result<Option<Envelope>> {
        match start(self, Post { ending: Ending::Awaited, ..post }) {
            Ok(Posted::Pending(op)) => self.finish(op, timeout),
            Ok(_) => Ok(None),
            Err(fault) => Err(self.explain(peer, fault)),
        }
    }

    #[inline(never)]
    fn finish(&mut self, op: super::OpId, timeout: Option<Duration>) -> Result<Option<Envelope>> {
        let call = self.0.worker.enter_call(Op::Wait, [0; 2]);
        let mut guard = self.0.lock()?;
        let request = guard.state().core.engine.requests().resolve(op).expect("only its caller releases it");
        let finished = Loan::new(guard, request).finish(timeout).map(|completion| completion.message());
        end(call, !matches!(finished, Err(Error::TimedOut)));
        finished
    }

    /// The error that a completion stands for, if any.
    pub fn check(&mut self, completion: Completion) -> Result<()> {
        if completion.fault.is_none() {
            return Ok(());
        }
        Error::check(&self.0.lock()?.engine, completion).map(|_| ())
    }

    /// As [`Endpoint::arm`](crate::Endpoint::arm).
    pub fn arm(&mut self) -> bool {
        self.0.try_lock().is_some_and(|mut guard| guard.arm(true))
    }
}
