//! Calls, as callbacks and traces see them.

use weftline_proto::{ClaimId, Completion, Envelope, Fault, Kind, Notification, OpId, Peer, Posted};
use weftline_trace::Op;
use weftline_trace::hook::{Call, OTHER_ERROR};

use crate::error::Error;

/// The indices into [`Arg::ERRORS`](weftline_trace::Arg::ERRORS) of those that are no [`Fault`].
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

/// How many bytes a stream has read or written.
pub(crate) struct Moved(pub usize);

impl Outcome for Moved {
    #[inline(always)]
    fn amend(&self, values: &mut [u64]) -> Option<u64> {
        values[2] = self.0 as u64;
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

/// The call that blocks for such an access, and the one that starts it.
#[inline(always)]
pub(crate) fn calls_for(kind: Kind) -> (Op, Op) {
    match kind {
        Kind::Put => (Op::Put, Op::StartPut),
        Kind::Get => (Op::Get, Op::StartGet),
        Kind::Atomic => (Op::Atomic, Op::StartAtomic),
        _ => (Op::Flush, Op::StartFlush),
    }
}

#[test]
fn errors_have_their_names_in_traces() {
    assert_eq!(
        [TIMED_OUT, BUSY, OTHER_ERROR].map(|error| weftline_trace::Arg::ERRORS[error as usize]),
        ["timed_out", "busy", "other"]
    );
}
