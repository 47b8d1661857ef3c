//! What traced code calls. Test [`is_on`] first, and leave for a function of its own if it is.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::switches::{SWITCHES, is_called_back};
use crate::{Op, Ops, Phase, clock, control, local, registry};

pub use crate::clock::Ticks;
pub use crate::control::mirror;
pub use crate::pairing::Paired;
pub use crate::settings::rank;
pub use crate::switches::{Mirror, is_on};
pub use crate::warn::warn;

/// The index into [`Arg::ERRORS`](crate::Arg::ERRORS) of a failure that has no name there.
pub const OTHER_ERROR: u64 = 16;

#[inline(always)]
fn prepare() {
    // Pairs with the Release in `switches::set`.
    if !SWITCHES.ready.load(Acquire) {
        control::start();
    }
}

/// Whether a file or a tool wants records of this operation.
#[inline(always)]
pub fn is_recorded(op: Op) -> bool {
    prepare();
    Ops(SWITCHES.recorded.load(Relaxed)).contains(op)
}

/// Reads the clock that records use.
#[inline(always)]
pub fn now() -> Ticks {
    prepare();
    let ticks = clock::ticks();
    local::with(|local| {
        if local.call_began.get() == 0 {
            local.call_began.set(ticks);
        }
    });
    Ticks(ticks)
}

/// The correlation id of the traced call that this thread is in, or 0.
#[inline(always)]
pub fn correlation() -> u64 {
    local::with(|local| local.correlation.get())
}

/// When some work began, and on behalf of which call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// When.
    pub at: Ticks,
    /// The call's correlation id, or 0.
    pub correlation: u64,
}

impl Origin {
    /// The start of the call that this thread is in, which costs no reading of the clock; or else now.
    #[inline(always)]
    pub fn of_call() -> Self {
        let (correlation, began) = local::with(|local| (local.correlation.get(), local.call_began.get()));
        Self { at: if correlation == 0 || began == 0 { now() } else { Ticks(began) }, correlation }
    }

    /// Now, on behalf of the call that this thread is in.
    #[inline(always)]
    pub fn now() -> Self {
        Self { at: now(), correlation: correlation() }
    }
}

/// Reads the clock. If the call under way is an `op`, this is its last act, and so its end too.
#[inline(always)]
pub fn end_of(op: Op) -> Ticks {
    let now = now();
    local::with(|local| local.call_ended.set(if local.call_op.get() == op { now.0 } else { 0 }));
    now
}

/// Records an activity, if it is wanted. `values` are those of [`Op::args`].
#[inline(always)]
pub fn record<const N: usize>(op: Op, origin: Origin, end: Ticks, values: [u64; N]) {
    debug_assert_eq!(op.args().len(), N, "{op:?}");
    if is_recorded(op) {
        local::with(
            #[inline(always)]
            |local| local.write(op as u8, [origin.at.0, end.0, origin.correlation], values),
        );
    }
}

/// As [`record`], with a text.
pub fn record_text<const N: usize>(op: Op, origin: Origin, end: Ticks, values: [u64; N], text: &[u8]) {
    debug_assert_eq!(op.args().len(), N, "{op:?}");
    if is_recorded(op) {
        local::with(|local| {
            local.write_slowly(op as u8, [origin.at.0, end.0, origin.correlation], &values, text)
        });
    }
}

/// Records an activity that takes no time.
#[inline(never)]
pub fn record_moment<const N: usize>(op: Op, values: [u64; N]) {
    let origin = Origin::now();
    record(op, origin, origin.at, values);
}

/// A call under way, which ends when this is dropped. One made inside another, or by a tool, is not traced.
#[derive(Debug)]
#[must_use]
pub struct Call<const N: usize> {
    op: Op,
    /// Those of [`Op::args`], as its end reports them.
    pub values: [u64; N],
    /// Set this to leave no record. Callbacks still hear of its end.
    pub is_idle: bool,
    is_outermost: bool,
    this_thread: PhantomData<*const ()>,
}

impl<const N: usize> Call<N> {
    /// Which call it is.
    #[inline(always)]
    pub fn op(&self) -> Op {
        self.op
    }

    /// Begins a call.
    #[inline(always)]
    pub fn enter(op: Op, values: [u64; N]) -> Self {
        debug_assert_eq!(op.args().len(), N, "{op:?}");
        prepare();
        let is_outermost = local::with(
            #[inline(always)]
            |local| {
                let is_outermost = local.correlation.get() == 0 && !local.in_tool.get();
                if is_outermost {
                    local.correlation.set(local.next_id());
                    local.call_op.set(op);
                    // Most polls find nothing, so one is timed only from its first sign of work.
                    let early = local.began_early.take();
                    local.call_began.set(if op == Op::Poll || early != 0 { early } else { clock::ticks() });
                    local.call_ended.set(0);
                }
                is_outermost
            },
        );
        let call = Self { op, values, is_idle: false, is_outermost, this_thread: PhantomData };
        if is_outermost && is_called_back(op) {
            registry::call_back(Phase::Enter, op, correlation(), &{ values }, &[]);
        }
        call
    }
}

impl<const N: usize> Drop for Call<N> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.is_outermost {
            return;
        }
        let correlation = local::with(
            #[inline(always)]
            |local| {
                let correlation = local.correlation.replace(0);
                let began = || Some(local.call_began.get()).filter(|&at| at != 0).unwrap_or_else(|| now().0);
                if !self.is_idle && is_recorded(self.op) {
                    let ended =
                        Some(local.call_ended.get()).filter(|&at| at != 0).unwrap_or_else(clock::ticks);
                    local.write(self.op as u8, [began(), ended, correlation], self.values);
                }
                if let Some(id) = local.external.get().filter(|_| !self.is_idle && is_recorded(Op::External))
                {
                    local.write_slowly(Op::External as u8, [began(), began(), correlation], &[id], &[]);
                }
                correlation
            },
        );
        if is_called_back(self.op) && !std::thread::panicking() {
            registry::call_back(Phase::Exit, self.op, correlation, &{ self.values }, &[]);
        }
    }
}
