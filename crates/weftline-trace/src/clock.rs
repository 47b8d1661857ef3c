//! Time as cheap ticks now, and as nanoseconds later.
//!
//! Nothing is calibrated beforehand: readings of both clocks, taken as the program runs, give the scale.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use weftline_sys::clock;

/// Whether ticks are the processor's. Otherwise they are nanoseconds.
static COUNTS_CYCLES: AtomicBool = AtomicBool::new(false);

/// A reading of the clock that records use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticks(pub(crate) u64);

impl Ticks {
    /// How many have passed since `earlier`. Each is a nanosecond or less.
    #[inline(always)]
    pub fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// Called once, before any tick is read.
pub(crate) fn choose() {
    COUNTS_CYCLES.store(cfg!(target_arch = "x86_64") && clock::cycle_counter_is_steady(), Relaxed);
}

pub(crate) fn counts_cycles() -> bool {
    COUNTS_CYCLES.load(Relaxed)
}

#[inline(always)]
pub(crate) fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    if COUNTS_CYCLES.load(Relaxed) {
        // SAFETY: every x86-64 processor has the instruction.
        return unsafe { std::arch::x86_64::_rdtsc() };
    }
    now_ns()
}

/// The time on the timeline: `CLOCK_MONOTONIC`, in nanoseconds.
pub fn now_ns() -> u64 {
    clock::monotonic_ns()
}

/// Both clocks at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Reading {
    pub ticks: u64,
    pub ns: u64,
}

impl Reading {
    pub fn now() -> Self {
        let attempts = std::array::from_fn::<_, 4, _>(|_| (ticks(), now_ns(), ticks()));
        let tightest = attempts.into_iter().min_by_key(|(before, _, after)| after.wrapping_sub(*before));
        let (before, ns, after) = tightest.unwrap_or_default();
        Self { ticks: if counts_cycles() { before.midpoint(after) } else { ns }, ns }
    }
}

/// The line through two readings.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scale {
    origin: Reading,
    ns_per_tick: f64,
}

impl Scale {
    pub fn new(first: Reading, last: Reading) -> Self {
        let ticks = last.ticks.saturating_sub(first.ticks).max(1);
        Self { origin: first, ns_per_tick: last.ns.saturating_sub(first.ns) as f64 / ticks as f64 }
    }

    #[inline]
    pub fn ns(&self, ticks: u64) -> u64 {
        let since = ticks.wrapping_sub(self.origin.ticks) as i64;
        self.origin.ns.saturating_add_signed((since as f64 * self.ns_per_tick) as i64)
    }
}
