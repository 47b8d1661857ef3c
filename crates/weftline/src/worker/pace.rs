//! How hard to spin: flat out on a core of our own, and hardly at all on one that others need.

use std::cell::Cell;
use std::time::Duration;

use weftline_sys::clock::monotonic_ns;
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
/// See [`Odds`]: the length of a spin and of a switch, what a lost spin costs, and how many wins are remembered.
const TURN_POLLS: u16 = 160;
const SWITCH_POLLS: u16 = 48;
const WINS_PER_LOSS: u8 = 8;
const MOST_CREDIT: u8 = 64;
/// With no credit, spins are tried for the first of these times in each second one.
const TRIAL_NS: u64 = 24_000;
const TRIAL_GAP_NS: u64 = 1 << 20;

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
    idle_since_ns: u64,
    /// When the last yield ended.
    yielded_ns: u64,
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

    /// Another is known to want the core.
    #[inline(always)]
    pub fn note_crowd(&mut self) {
        self.crowded = CROWDED_YIELDS;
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
                && Duration::from_nanos(monotonic_ns() - self.idle_since_ns) >= PATIENCE)
    }

    /// Yields if others may need the core, and returns for how long nothing has happened. For a caller
    /// that `may_sleep`, that is for ever when sleeping would get the core back sooner than yielding.
    #[cold]
    pub fn check(&mut self, may_sleep: bool) -> Duration {
        let now = monotonic_ns();
        if self.idle_polls <= POLLS_PER_CHECK {
            (self.idle_polls, self.idle_since_ns) = (POLLS_PER_CHECK, now);
        }
        let idle = Duration::from_nanos(now - self.idle_since_ns);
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
        self.yielded_ns = monotonic_ns();
        let took = Duration::from_nanos(self.yielded_ns - now);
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
/// If its partner is running on another core and spins too, the two then trade many messages with no switch at all. If
/// not, or if the answer takes longer than a switch, the spin is lost. It takes several wins to pay for a loss: in a
/// collective some message often comes at once, and the next needs the very rank that has been kept from the core.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Odds {
    credit: u8,
}

impl Odds {
    /// How many polls the next wait may spin for. Trials go by the host's clock, so that partners meet in them.
    pub fn polls(self, pacer: &Pacer) -> u16 {
        if self.credit > 0 || pacer.yielded_ns % TRIAL_GAP_NS < TRIAL_NS { TURN_POLLS } else { 0 }
    }

    /// A thread's spin has been answered. That says more than a rank's, since it waits for one partner.
    pub fn find_partner(&mut self) {
        self.credit = MOST_CREDIT;
    }

    /// A spin has ended with so many of its polls left.
    pub fn settle(&mut self, left: u16) {
        self.credit = match left >= TURN_POLLS - SWITCH_POLLS {
            true => MOST_CREDIT.min(self.credit + 1),
            false => self.credit.saturating_sub(WINS_PER_LOSS),
        };
    }
}

#[test]
fn spins_are_left_to_trials_unless_their_wins_have_paid_for_their_losses() {
    let [in_trial, between] =
        [TRIAL_GAP_NS, TRIAL_NS].map(|yielded_ns| Pacer { yielded_ns, ..Pacer::default() });
    let mut odds = Odds::default();
    for (wins, losses) in
        [(0, 0), (1, 1), (WINS_PER_LOSS, 1), (WINS_PER_LOSS + 1, 2), (255, MOST_CREDIT / WINS_PER_LOSS)]
    {
        (0..wins).for_each(|_| odds.settle(TURN_POLLS - SWITCH_POLLS));
        for _ in 0..losses {
            assert_eq!(odds.polls(&between), TURN_POLLS);
            odds.settle(TURN_POLLS / 2);
        }
        assert_eq!([&in_trial, &between].map(|pacer| odds.polls(pacer)), [TURN_POLLS, 0]);
    }
}
