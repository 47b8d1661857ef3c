//! The post-and-poll layer, for the APIs in other languages and for programs that manage their own memory.
//!
//! Posting is `unsafe` because nothing ties an operation to its memory. Unless a post returns an
//! error, [`Posted::Done`] or [`Posted::Busy`], its memory must stay valid until its [`Completion`]
//! has been polled, [`Raw::abandon`] has returned, or the endpoint has closed. Until then the caller
//! must not write memory that is being read, nor touch memory that is being written. The slices that
//! list the memory need last only for the call.

mod callbacks;
mod foreign;
mod messages;
mod remote;
mod reply_wait;

use std::time::Duration;

#[doc(hidden)]
pub use weftline_link::{Reach, SharedMemory};
pub use weftline_proto::{AccessCounts, AtomicOp, ClaimId, Completion, Datatype, Kind, OpId, Posted};
#[doc(hidden)]
pub use weftline_proto::{Ahead, Standing};
use weftline_proto::{Fault, Lane, Level, Notification, Peer, Report, RequestId};
use weftline_trace::Op;

#[doc(hidden)]
pub use self::callbacks::{Found, Glance, Mapped, Waiting};
pub use self::remote::{Prepared, Registration};
pub use self::reply_wait::ReplyWait;
use crate::device::Stream;
use crate::error::{Error, inherited};
pub use crate::foreign::{Foreign, Keeper, List};
pub use crate::parts::{Bytes, Location};
use crate::traced::end;
use crate::worker::{Caller, Core, Guard, Topic};
#[doc(hidden)]
pub use crate::worker::{INTERRUPT_GAP, ReentrantLock};

/// How long a call that has timed out waits to hear whether the peer could still cancel it.
#[doc(hidden)]
pub const CANCEL_GRACE: Duration = crate::worker::CANCEL_GRACE;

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
    ending: Ending,
}

/// Who learns of an operation's end. Only the APIs in other languages choose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Ending {
    /// Whoever polls, unless it is done at once.
    #[default]
    Polled,
    /// Whoever polls, in any case.
    AlwaysPolled,
    /// Its caller, who goes on to wait for it.
    Awaited,
}

impl Post {
    /// With this context, and all else off.
    #[inline(always)]
    pub fn new(context: u64) -> Self {
        Self { context, ..Self::default() }
    }

    #[inline(always)]
    fn report(self) -> Report {
        let polled = if self.quiet { Lane::RawFailure } else { Lane::Raw };
        let lane = if self.ending == Ending::Awaited { Lane::Caller } else { polled };
        Report { context: self.context, label: self.label, lane }
    }

    #[inline(always)]
    fn memory(self) -> (Location, Option<Stream>) {
        (self.location, self.after)
    }
}

/// An endpoint's raw layer. Its completions are apart from those of the other calls.
pub struct Raw<'a>(Caller<'a>);

impl std::fmt::Debug for Raw<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Raw").field(&self.0.worker.address).finish()
    }
}

/// The name of a request that has just been posted, which [`Raw::find`] now knows.
#[inline(always)]
fn named(core: &mut Core, request: RequestId, post: Post) -> OpId {
    let requests = core.engine.requests();
    let op = requests[request].id();
    requests.note_raw(op, post.context);
    op
}

/// Follows the posting of a send or an access.
#[inline(always)]
fn posted(core: &mut Core, posted: Posted, (kind, peer, len): (Kind, Peer, usize), post: Post) -> Posted {
    match posted {
        Posted::Pending(op) => core.engine.requests().note_raw(op, post.context),
        Posted::Done if post.ending == Ending::AlwaysPolled => {
            core.engine.requests().report(post.report(), kind, Some(peer), Ok(len));
        }
        _ => {}
    }
    posted
}

impl<'a> Raw<'a> {
    #[inline(always)]
    pub(crate) fn new(caller: Caller<'a>) -> Self {
        Self(caller)
    }

    /// In a forked child every operation is invalid, and [`Raw::explain`] says why.
    #[inline(always)]
    fn lock(&mut self) -> Result<Guard<'a>, Fault> {
        self.0.try_lock().ok_or(Fault::Invalid)
    }

    /// Starts to connect to a peer, unless that has been done, and returns whether it has answered.
    /// Until then, injected operations wait here as copies.
    pub fn connect(&mut self, peer: Peer) -> Result<bool, Fault> {
        let mut guard = self.lock()?;
        if guard.engine.sends_in_place(peer) {
            return Ok(true);
        }
        let Core { engine, links, .. } = &mut *guard;
        engine.connect(links, peer)?;
        Ok(engine.is_connected(peer) == Some(true))
    }

    /// The oldest operation with this context that could still be cancelled.
    pub fn find(&mut self, context: u64) -> Option<OpId> {
        self.0.try_lock()?.state().core.engine.requests().find(context)
    }

    /// Asks an operation to end early. It completes as [`Fault::Cancelled`], or as usual.
    pub fn cancel(&mut self, op: OpId) {
        let _call = self.0.worker.enter_call(Op::Cancel, [0; 2]);
        if let Some(mut guard) = self.0.try_lock() {
            let Core { engine, links, .. } = &mut *guard;
            engine.cancel(links, op);
        }
    }

    /// Ends an operation now, whatever the peer does. Its completion is ready, and its memory free.
    /// A send or an access may still take effect.
    pub fn abandon(&mut self, op: OpId) {
        let _call = self.0.worker.enter_call(Op::Cancel, [0; 2]);
        if let Some(mut guard) = self.0.try_lock() {
            let Core { engine, links, .. } = &mut *guard;
            engine.abandon(links, op);
        }
    }

    /// The next completion that is ready. It makes no progress itself.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Completion> {
        self.0.try_lock()?.state().core.engine.next_completion(Lane::Raw)
    }

    /// From now on three things are as MPI has them.
    ///
    /// - A peer that closes is merely silent: receives from it stay posted until they are cancelled, and probes find
    ///   nothing. A peer that fails still fails them.
    /// - A receive from anyone keeps the message that it has matched, even if its sender stops.
    /// - Closing waits for sends that have not completed as it does for those that have.
    pub fn follow_mpi(&mut self) {
        self.0.try_lock().into_iter().for_each(|mut guard| guard.engine.follow_mpi());
    }

    /// Says which of our interfaces this endpoint serves, for `weftline run`; and whose tags it carries, for `weftline why`.
    #[doc(hidden)]
    pub fn serve_interface(&mut self, name: &str, dialect: crate::status::Dialect) {
        if let Some(mut guard) = self.0.try_lock() {
            let monitor = &mut guard.state().monitor;
            monitor.start_report(name);
            monitor.set_dialect(dialect);
        }
    }

    /// Tells `weftline run` now what has been carried, for a program that may end without `exit`.
    #[doc(hidden)]
    pub fn finish_report(&mut self) {
        if let Some(mut guard) = self.0.try_lock() {
            let state = guard.state();
            state.monitor.update_report(&state.core, true);
        }
    }

    /// Shows `take` the completions that are ready, with no copy, until it returns `false`. That one
    /// stays next. It makes no progress itself.
    #[inline(always)]
    pub fn take_while(&mut self, mut take: impl FnMut(&Completion) -> bool) {
        let Some(mut guard) = self.0.try_lock() else { return };
        let requests = guard.state().core.engine.requests();
        while requests.pop(Lane::Raw, |completion| take(completion).then_some(())).is_some() {}
    }

    /// The next completion, making progress if none is ready. A caller may spin on it: it yields a
    /// core that others need.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        if let completion @ Some(_) = self.pop_in_place(Ahead::Anywhere, |completion| *completion) {
            return completion;
        }
        self.progress().then(|| self.take())?
    }

    /// Makes progress as [`Raw::poll`] does, and returns whether a completion is ready.
    #[inline]
    pub fn progress(&mut self) -> bool {
        let call = self.0.worker.enter_call(Op::Poll, [0; 2]);
        let is_ready = |mut guard: Guard<'_>| {
            guard.test(|state| state.core.engine.has_completion(Lane::Raw).then_some(()))
        };
        end(call, self.0.try_lock().and_then(is_ready).is_some())
    }

    /// Waits for the next completion: spinning, and then asleep.
    #[inline(always)]
    pub fn wait(&mut self, timeout: Option<Duration>) -> Option<Completion> {
        if let completion @ Some(_) = self.pop_in_place(Ahead::Anywhere, |completion| *completion) {
            return completion;
        }
        self.wait_briefly(timeout).or_else(|| self.wait_in_loop(timeout))
    }

    #[inline(never)]
    fn wait_briefly(&mut self, timeout: Option<Duration>) -> Option<Completion> {
        self.match_soon(timeout);
        self.pop_in_place(Ahead::Anywhere, |completion| *completion)
    }

    #[doc(hidden)]
    #[inline(never)]
    pub fn wait_in_loop(&mut self, timeout: Option<Duration>) -> Option<Completion> {
        let op = if timeout == Some(Duration::ZERO) { Op::Poll } else { Op::Wait };
        let call = self.0.worker.enter_call(op, [0; 2]);
        let next = |state: &mut crate::worker::State| state.core.engine.next_completion(Lane::Raw);
        let completion = self.0.try_lock().and_then(|mut guard| guard.wait(Topic::News, timeout, next));
        end(call, completion.is_some());
        completion
    }

    /// The next notification that is ready. It makes no progress itself.
    #[inline]
    pub fn take_notification(&mut self) -> Option<Notification> {
        self.0.try_lock()?.state().core.engine.next_notification()
    }

    /// A fault in words, naming the peer and what happened to it.
    pub fn explain(&mut self, peer: Option<Peer>, fault: Fault) -> Error {
        self.0.try_lock().map_or_else(inherited, |guard| Error::of_fault(&guard.engine, peer, fault))
    }
}
