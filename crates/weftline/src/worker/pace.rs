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
/// A wait for a [`Company`] spins so many times as long.
const COMPANY_SPINS: u32 = 20;
/// See [`Odds`]: the length of a spin, how many may be lost before they thin out, and to what.
const TURN_POLLS: u16 = 160;
const FREE_LOSSES: u8 = 16;
const MOST_SKIPS: u8 = 63;

thread_local! {
    /// How often this thread had lost its core. A yield's length cannot tell: on some machines one that runs
    /// nobody takes as long as a switch does on others.
    static SWITCHES: Cell<u64> = const { Cell::new(0) };
}

/// The ranks of a collective. If one sleeps, the others wait out its waking and then sleep too, and that can go on for ever.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Company {
    #[default]
    None,
    OnOtherCores,
    /// Its turns may be long, and it is no hog.
    OnThisCore,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pacer {
    pub company: Company,
    idle_polls: u32,
    /// The yields left until the next check, or zero on a core of our own.
    crowded: u8,
    hogged: u8,
    /// Several threads call the endpoint. One whose waits are all brief must still find out that it keeps the
    /// others from the core, so it offers that at its first check.
    pub is_shared: bool,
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

    /// The same, or one has lately kept it for long.
    #[inline(always)]
    pub fn is_contended(&self) -> bool {
        self.crowded | self.hogged > 0
    }

    /// Whether they do, and have had it only a few times in this wait. After that a caller must get through its own
    /// polls too: Open MPI advances its other work once in a hundred.
    #[inline(always)]
    pub fn yields_at_once(&self) -> bool {
        self.crowded > 0 && self.idle_polls < POLLS_PER_CHECK + 4
    }

    /// Whether those may be other callers of the endpoint.
    #[inline(always)]
    pub fn takes_turns(&self) -> bool {
        self.crowded > 0 && self.is_shared
    }

    /// Other callers were hard at work during the last yield, so it was no hog that had the core.
    pub fn note_busy_callers(&mut self) {
        (self.hogged, self.crowded, self.idle_polls) = (0, CROWDED_YIELDS, 0);
    }

    /// Nothing happened. Returns whether it is time for a [check](Self::check) on a core of our own.
    #[inline(always)]
    pub fn count_idle(&mut self) -> bool {
        self.idle_polls = self.idle_polls.wrapping_add(1);
        self.idle_polls.is_multiple_of(POLLS_PER_CHECK)
    }

    /// The same on any core, with a pause if it is not.
    #[inline(always)]
    pub fn spin(&mut self) -> bool {
        let is_due = self.count_idle() || self.crowded > 0;
        if !is_due {
            std::hint::spin_loop();
        }
        is_due
    }

    /// Whether the next check is likely to give up the core.
    pub fn may_yield(&self) -> bool {
        self.crowded > 0
            || self.is_shared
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
        if self.crowded == 0 && idle < PATIENCE && !self.is_shared {
            return idle;
        }
        if self.company == Company::OnThisCore {
            self.hogged = 0;
        } else if may_sleep && self.hogged > 0 {
            self.hogged -= 1;
            return Duration::MAX;
        }
        if self.crowded == 0 {
            SWITCHES.set(switches());
        }
        std::thread::yield_now();
        let took = now.elapsed();
        if took >= HOG && self.company != Company::OnThisCore {
            // Beside so long a turn, spinning before the next yield costs others nothing.
            (self.hogged, self.crowded, self.idle_polls) = (HOGGED_WAITS, 0, 0);
        } else if self.crowded > 1 {
            self.crowded -= 1;
        } else {
            let before = SWITCHES.replace(switches());
            self.crowded = if SWITCHES.get() == before { 0 } else { CROWDED_YIELDS };
        }
        let idle = idle + took;
        if self.company == Company::None { idle } else { idle.min(PATIENCE).max(idle / COMPANY_SPINS) }
    }
}

/// Whether a caller that shares its core with others should spin for a few switches' time before it yields.
///
/// If its partner is running on another core, the two then trade many messages with no switch at all. If not,
/// the spin is lost, and the next is put off for longer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Odds {
    /// How many spins in a row have been lost, and how many waits are to pass before the next.
    losses: u8,
    skips: u8,
}

impl Odds {
    /// How many polls the next wait may spin for.
    pub fn polls(&mut self) -> u16 {
        let polls = if self.skips == 0 { TURN_POLLS } else { 0 };
        self.skips = self.skips.saturating_sub(1);
        polls
    }

    pub fn win(&mut self) {
        *self = Self::default();
    }

    pub fn lose(&mut self) {
        self.losses = self.losses.saturating_add(1);
        self.skips = self.losses.saturating_sub(FREE_LOSSES).min(MOST_SKIPS);
    }
}

#[test]
fn spins_that_are_lost_become_rare_and_one_that_wins_brings_them_back() {
    let mut odds = Odds::default();
    let mut spins_in = |waits| {
        let mut spins = 0;
        for _ in 0..waits {
            if odds.polls() > 0 {
                odds.lose();
                spins += 1;
            }
        }
        spins
    };
    assert_eq!(spins_in(usize::from(FREE_LOSSES)), usize::from(FREE_LOSSES));
    spins_in(10_000);
    assert_eq!(spins_in(100 * (usize::from(MOST_SKIPS) + 1)), 100);
    odds.win();
    assert_eq!(odds.polls(), TURN_POLLS);
}
