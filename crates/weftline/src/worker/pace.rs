//! How hard to spin: flat out on a core of our own, and hardly at all on one that others need.

use std::cell::Cell;
use std::time::{Duration, Instant};

use weftline_sys::thread::involuntary_switches as switches;

/// Idle polls between looks at the clock.
const POLLS_PER_CHECK: u32 = 64;
/// Idle for this long, we offer the core to whoever wants it. It is above a round trip over TCP.
pub(crate) const PATIENCE: Duration = Duration::from_micros(20);
/// A yield that takes this long ran someone who does not yield back.
const HOG: Duration = Duration::from_micros(500);
/// On a crowded core, this many yields pass between checks that they still run someone else.
const CROWDED_YIELDS: u8 = 8;
/// How many waits a hog is remembered for.
const HOGGED_WAITS: u8 = 32;

thread_local! {
    /// How often this thread had lost its core. A yield's length cannot tell: on some machines one that runs
    /// nobody takes as long as a switch does on others.
    static SWITCHES: Cell<u64> = const { Cell::new(0) };
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pacer {
    idle_polls: u32,
    /// The yields left until the next check, or zero on a core of our own.
    crowded: u8,
    hogged: u8,
    /// Good only while `idle_polls` is past its first check.
    idle_since: Option<Instant>,
}

impl Pacer {
    /// Something happened.
    #[inline(always)]
    pub fn reset(&mut self) {
        self.idle_polls = 0;
    }

    /// How many polls are worth spinning for before waiting properly.
    #[inline(always)]
    pub fn spins(&self) -> u32 {
        if self.crowded == 0 { POLLS_PER_CHECK - 1 } else { 0 }
    }

    /// Whether others want the core.
    pub fn is_crowded(&self) -> bool {
        self.crowded > 0
    }

    /// Nothing happened. Returns whether it is time for a [check](Self::check).
    #[inline(always)]
    pub fn spin(&mut self) -> bool {
        self.idle_polls = self.idle_polls.wrapping_add(1);
        if self.crowded == 0 && !self.idle_polls.is_multiple_of(POLLS_PER_CHECK) {
            std::hint::spin_loop();
            return false;
        }
        true
    }

    /// Whether the next check is likely to give up the core.
    pub fn may_yield(&self) -> bool {
        self.crowded > 0
            || (self.idle_polls > POLLS_PER_CHECK
                && self.idle_since.is_some_and(|it| it.elapsed() >= PATIENCE))
    }

    /// Yields if others may need the core, and returns for how long nothing has happened. For a caller
    /// that `may_sleep`, that is for ever when sleeping would get the core back sooner than yielding.
    #[cold]
    pub fn check(&mut self, may_sleep: bool) -> Duration {
        let now = Instant::now();
        if self.idle_polls <= POLLS_PER_CHECK {
            self.idle_polls = POLLS_PER_CHECK;
            self.idle_since = Some(now);
        }
        let idle = now - *self.idle_since.get_or_insert(now);
        if self.crowded == 0 && idle < PATIENCE {
            return idle;
        }
        if may_sleep && self.hogged > 0 {
            self.hogged -= 1;
            return Duration::MAX;
        }
        if self.crowded == 0 {
            SWITCHES.set(switches());
        }
        std::thread::yield_now();
        let took = now.elapsed();
        if took >= HOG {
            // Beside so long a turn, spinning before the next yield costs others nothing.
            (self.hogged, self.crowded, self.idle_polls) = (HOGGED_WAITS, 0, 0);
        } else if self.crowded > 1 {
            self.crowded -= 1;
        } else {
            let before = SWITCHES.replace(switches());
            self.crowded = if SWITCHES.get() == before { 0 } else { CROWDED_YIELDS };
        }
        idle + took
    }
}
