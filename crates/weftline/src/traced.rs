//! Calls, as callbacks and traces see them.

use weftline_proto::{ClaimId, Completion, OpId, Posted, Request};
use weftline_trace::hook::{Call, OTHER_ERROR};
use weftline_trace::{Arg, Op, is_on};

use crate::{Endpoint, Envelope, Error, Fault, Finished, Key, Listener, Notification, Peer, Remote};

/// The indices into [`Arg::ERRORS`] of those that are no [`Fault`].
const TIMED_OUT: u64 = 14;
const BUSY: u64 = 15;

/// What a call's result tells a trace.
pub(crate) trait Outcome {
    /// Amends the call's values, and returns its error. `None` if it found nothing.
    #[inline(always)]
    fn amend(&self, _values: &mut [u64]) -> Option<u64> {
        Some(0)
    }
}

impl Outcome for () {}
impl Outcome for OpId {}
impl Outcome for Key {}
impl Outcome for Listener {}
impl Outcome for Notification {}

impl Outcome for bool {
    #[inline(always)]
    fn amend(&self, _: &mut [u64]) -> Option<u64> {
        self.then_some(0)
    }
}

impl Outcome for Posted {
    #[inline(always)]
    fn amend(&self, _: &mut [u64]) -> Option<u64> {
        Some(if *self == Self::Busy { BUSY } else { 0 })
    }
}

impl Outcome for Endpoint {
    fn amend(&self, values: &mut [u64]) -> Option<u64> {
        values[0] = self.name;
        Some(0)
    }
}

impl Outcome for Peer {
    fn amend(&self, values: &mut [u64]) -> Option<u64> {
        values[1] = self.index().into();
        Some(0)
    }
}

impl Outcome for Envelope {
    #[inline(always)]
    fn amend(&self, values: &mut [u64]) -> Option<u64> {
        (values[1], values[2], values[4]) = (self.peer.index().into(), self.tag, self.len as u64);
        Some(0)
    }
}

macro_rules! has_envelope {
    ($($type:ty => $field:tt),*) => {$(
        impl Outcome for $type {
            #[inline(always)]
            fn amend(&self, values: &mut [u64]) -> Option<u64> {
                self.$field.amend(values)
            }
        }
    )*};
}

has_envelope!((ClaimId, Envelope) => 1, (Envelope, Completion) => 0);

impl Outcome for Finished {
    #[inline(always)]
    fn amend(&self, values: &mut [u64]) -> Option<u64> {
        self.result.as_ref().map_or_else(|error| error.amend(values), |_| Some(0))
    }
}

impl Outcome for Fault {
    fn amend(&self, _: &mut [u64]) -> Option<u64> {
        Some(*self as u64)
    }
}

impl Outcome for Error {
    fn amend(&self, _: &mut [u64]) -> Option<u64> {
        let fault = match self {
            Self::PeerFailed { .. } => Fault::PeerFailed,
            Self::Refused { fault, .. } => *fault,
            Self::Truncated { .. } => Fault::Truncated,
            Self::TooLong { .. } => Fault::TooLong,
            Self::Cancelled => Fault::Cancelled,
            Self::Invalid(_) => Fault::Invalid,
            Self::Device(_) => Fault::Device,
            Self::TimedOut => return Some(TIMED_OUT),
            _ => return Some(OTHER_ERROR),
        };
        Some(fault as u64)
    }
}

impl<T: Outcome> Outcome for Option<T> {
    #[inline(always)]
    fn amend(&self, values: &mut [u64]) -> Option<u64> {
        self.as_ref()?.amend(values)
    }
}

impl<T: Outcome, E: Outcome> Outcome for Result<T, E> {
    #[inline(always)]
    fn amend(&self, values: &mut [u64]) -> Option<u64> {
        match self {
            Ok(value) => value.amend(values),
            Err(error) => error.amend(values),
        }
    }
}

/// Ends a call, if one was entered.
#[inline(always)]
pub(crate) fn end<const N: usize, R: Outcome>(call: Option<Call<N>>, outcome: R) -> R {
    if let Some(mut call) = call {
        let error = outcome.amend(&mut call.values);
        call.is_idle = error.is_none() && call.op() != Op::Wait;
        call.values[N - 1] = error.unwrap_or(if call.is_idle { 0 } else { TIMED_OUT });
    }
    outcome
}

/// Runs `body` as a call. `values` has room for the error at its end.
#[inline(always)]
pub(crate) fn call<const N: usize, R: Outcome>(op: Op, values: [u64; N], body: impl FnOnce() -> R) -> R {
    let call = Call::enter(op, values);
    end(Some(call), body())
}

impl Endpoint {
    /// Runs `body`, and tells it whether it is being traced. It is compiled once for each answer.
    /// `describe` gives the operation and its values, with zeros for the endpoint and the error.
    #[inline(always)]
    pub(crate) fn traced<const N: usize, R: Outcome>(
        &mut self,
        describe: impl FnOnce() -> (Op, [u64; N]),
        body: impl FnOnce(&mut Self, bool) -> R,
    ) -> R {
        if is_on() { self.call(describe, body) } else { body(self, false) }
    }

    #[inline(never)]
    fn call<const N: usize, R: Outcome>(
        &mut self,
        describe: impl FnOnce() -> (Op, [u64; N]),
        body: impl FnOnce(&mut Self, bool) -> R,
    ) -> R {
        let (op, mut values) = describe();
        values[0] = self.name;
        call(
            op,
            values,
            #[inline(always)]
            || body(self, true),
        )
    }

    /// The same for a call that has no values of its own.
    #[inline(always)]
    pub(crate) fn traced_as<R: Outcome>(&mut self, op: Op, body: impl FnOnce(&mut Self) -> R) -> R {
        self.traced(
            move || (op, [0; 2]),
            #[inline(always)]
            |this, _| body(this),
        )
    }

    /// The same for a call that ends with a peer.
    pub(crate) fn traced_meeting<R: Outcome>(&mut self, op: Op, body: impl FnOnce(&mut Self) -> R) -> R {
        self.traced(move || (op, [0, Arg::ANY, 0]), |this, _| body(this))
    }

    /// Begins a call whose arguments are too large to be moved into a closure for nothing. It lasts until
    /// it is dropped, or given to [`end`].
    #[inline(never)]
    pub(crate) fn enter<const N: usize>(&self, op: Op, mut values: [u64; N]) -> Call<N> {
        values[0] = self.name;
        Call::enter(op, values)
    }

    #[inline(always)]
    pub(crate) fn enter_access(&self, op: Op, remote: Remote, len: usize) -> Call<5> {
        self.enter(op, [0, remote.peer.index().into(), remote.offset, len as u64, 0])
    }
}

/// The call that blocks for such a request, and the one that starts it.
#[inline(always)]
pub(crate) fn calls_for(request: &Request) -> (Op, Op) {
    match request {
        Request::Put(..) => (Op::Put, Op::StartPut),
        Request::Get(_) => (Op::Get, Op::StartGet),
        Request::Atomic(_) => (Op::Atomic, Op::StartAtomic),
        Request::Flush => (Op::Flush, Op::StartFlush),
    }
}

#[test]
fn errors_have_their_names_in_traces() {
    assert_eq!(
        [TIMED_OUT, BUSY, OTHER_ERROR].map(|error| Arg::ERRORS[error as usize]),
        ["timed_out", "busy", "other"]
    );
}
