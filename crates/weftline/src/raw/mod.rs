//! The post-and-poll layer, for faces in other languages and for programs that manage their own memory.
//!
//! Posting is `unsafe` because nothing ties an operation to its memory. Unless a post returns an
//! error, [`Posted::Done`] or [`Posted::Busy`], its memory must stay valid until its [`Completion`]
//! has been polled, [`Raw::abandon`] has returned, or the endpoint has closed. Until then the caller
//! must not write memory that is being read, nor touch memory that is being written. The slices that
//! list the memory need last only for the call.

mod messages;
mod parts;
mod remote;

use std::time::Duration;

pub use weftline_proto::{AtomicOp, ClaimId, Completion, Datatype, Kind, OpId, Posted};
use weftline_proto::{Lane, Report};
use weftline_trace::{Op, is_on};

pub use self::parts::{Bytes, Location};
pub use self::remote::Registration;
use crate::device::Stream;
pub use crate::foreign::{Foreign, List};
use crate::runtime::Core;
use crate::{Endpoint, Error, Fault, Level, Notification, Peer};

/// How long a call that has timed out waits to hear whether the peer could still cancel it.
#[doc(hidden)]
pub const CANCEL_GRACE: Duration = crate::endpoint::CANCEL_GRACE;

/// How an operation is posted and reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Post {
    /// Comes back in the completion.
    pub context: u64,
    /// So does this.
    pub label: u32,
    /// Only a failure has a completion.
    pub quiet: bool,
    /// The memory of a send or a put, of up to [`MAX_INJECT`](crate::limits::MAX_INJECT) bytes, is
    /// free on return, even if the peer is not yet connected.
    pub inject: bool,
    /// An access starts only once every earlier access to the peer has completed. Without it, only
    /// atomics, and puts and gets of up to 8 KiB, keep their order.
    pub fence: bool,
    /// When a put completes. A send's level is in its [`Header`](crate::Header).
    pub level: Level,
    /// Where the parts are. An atomic's operands are always on the host.
    pub location: Location,
    /// GPU memory is not touched until the work now queued on this stream has ended.
    pub after: Option<Stream>,
}

impl Post {
    /// With this context, and all else off.
    #[inline(always)]
    pub fn new(context: u64) -> Self {
        Self { context, ..Self::default() }
    }

    #[inline(always)]
    fn report(self) -> Report {
        Report { context: self.context, label: self.label, lane: Lane::Raw, quiet: self.quiet }
    }
}

/// An endpoint's raw layer. Its completions are apart from those of the other calls.
#[derive(Debug)]
pub struct Raw<'a>(&'a mut Endpoint);

impl Endpoint {
    /// The [raw](crate::raw) layer.
    #[inline(always)]
    pub fn raw(&mut self) -> Raw<'_> {
        Raw(self)
    }
}

impl Raw<'_> {
    /// Starts to connect to a peer, unless that has been done, and returns whether it has answered.
    /// Until then, injected operations wait here as copies.
    pub fn connect(&mut self, peer: Peer) -> Result<bool, Fault> {
        let Core { engine, links, .. } = &mut *self.0.runtime.enter();
        engine.connect(links, peer)?;
        Ok(engine.is_connected(peer) == Some(true))
    }

    /// An operation with this context that could still be cancelled. It looks at all that are pending.
    pub fn find(&mut self, context: u64) -> Option<OpId> {
        self.0.runtime.enter().engine.find(Lane::Raw, context)
    }

    /// Asks an operation to end early. It completes as [`Fault::Cancelled`], or as usual.
    pub fn cancel(&mut self, op: OpId) {
        let _call = is_on().then(|| self.0.enter(Op::Cancel, [0; 2]));
        let Core { engine, links, .. } = &mut *self.0.runtime.enter();
        engine.cancel(links, op);
    }

    /// Ends an operation now, whatever the peer does. Its completion is ready, and its memory free.
    /// A send or an access may still take effect.
    pub fn abandon(&mut self, op: OpId) {
        let _call = is_on().then(|| self.0.enter(Op::Cancel, [0; 2]));
        let Core { engine, links, .. } = &mut *self.0.runtime.enter();
        engine.abandon(links, op);
    }

    /// The next completion that is ready. It makes no progress itself.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Completion> {
        self.0.runtime.enter().engine.next_completion(Lane::Raw)
    }

    /// Shows `take` the completions that are ready, with no copy, until it returns `false`. That one
    /// stays next. It makes no progress itself.
    #[inline(always)]
    pub fn take_while(&mut self, take: impl FnMut(&Completion) -> bool) {
        self.0.runtime.enter().engine.take_completions(Lane::Raw, take);
    }

    /// The next completion, making progress if none is ready. A caller may spin on it: it yields a
    /// core that others need.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        if !self.0.runtime.enter().engine.has_completion(Lane::Raw) {
            self.progress();
        }
        self.take()
    }

    /// Makes progress as [`Raw::poll`] does, and returns whether a completion is ready.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.0.traced_as(
            Op::Poll,
            #[inline(always)]
            |this| this.runtime.poll(|core| core.engine.has_completion(Lane::Raw).then_some(())).is_some(),
        )
    }

    /// Waits for the next completion: spinning, and then asleep.
    #[inline]
    pub fn wait(&mut self, timeout: Option<Duration>) -> Option<Completion> {
        if !self.0.runtime.enter().engine.has_completion(Lane::Raw) {
            self.0.traced_as(
                Op::Wait,
                #[inline(always)]
                |this| this.runtime.wait(timeout, |core| core.engine.has_completion(Lane::Raw).then_some(())),
            );
        }
        self.take()
    }

    /// The next notification that is ready. It makes no progress itself.
    #[inline]
    pub fn take_notification(&mut self) -> Option<Notification> {
        self.0.runtime.enter().engine.next_notification()
    }

    /// A fault in words, naming the peer and what happened to it.
    pub fn explain(&mut self, peer: Option<Peer>, fault: Fault) -> Error {
        Error::of_fault(&self.0.runtime.enter().engine, peer, fault)
    }
}
