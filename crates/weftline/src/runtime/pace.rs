//! How hard to spin: flat out on a core of our own, and hardly at all on one that others need.

use std::time::{Duration, Instant};

/// Idle polls between looks at the clock.
const POLLS_PER_CHECK: u32 = 64;
/// Idle for this long, we offer the core to whoever wants it. It is above a round trip over TCP.
pub(crate) const PATIENCE: Duration = Duration::from_micros(20);
/// A yield that takes this long ran someone else.
const SWITCH: Duration = Duration::from_micros(1);
/// One that takes this long ran someone who does not yield back.
const HOG: Duration = Duration::from_micros(500);
/// How many quick yields show the core to be ours again, and how many waits a hog is remembered for.
const CROWDED_YIELDS: u8 = 8;
const HOGGED_WAITS: u8 = 32;

#[derive(Debug, Default)]
pub(crate) struct Pacer {
    idle_polls: u32,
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

    /// How many times to glance for a message before waiting for it properly.
    #[inline(always)]
    pub fn glances(&self) -> u32 {
        if self.crowded == 0 { POLLS_PER_CHECK } else { 1 }
    }

    /// Nothing happened. Now and then returns for how long that has been so; for a caller that
    /// `may_sleep`, that is for ever when sleeping would get the core back sooner than yielding.
    #[inline(always)]
    pub fn relax(&mut self, may_sleep: bool) -> Option<Duration> {
        self.idle_polls = self.idle_polls.wrapping_add(1);
        if self.crowded == 0 && !self.idle_polls.is_multiple_of(POLLS_PER_CHECK) {
            std::hint::spin_loop();
            return None;
        }
        Some(self.check(may_sleep))
    }

    #[cold]
    fn check(&mut self, may_sleep: bool) -> Duration {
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
        std::thread::yield_now();
        let took = now.elapsed();
        self.crowded = if took >= SWITCH { CROWDED_YIELDS } else { self.crowded.saturating_sub(1) };
        if took >= HOG {
            (self.hogged, self.crowded) = (HOGGED_WAITS, if may_sleep { 0 } else { self.crowded });
        }
        idle + took
    }
}
