//! A short wait for a reply, for an interface whose caller polls.

use std::time::{Duration, Instant};

const LONGEST: Duration = Duration::from_micros(2);
const POLLS_PER_CLOCK: usize = 8;
const MOST_SKIPS: u16 = 1023;

/// MPICH may yield its core after every poll, which takes longer than a round trip through shared memory. So the first
/// poll for a reply waits a moment. A program whose replies do not come that soon is made to wait ever more seldom.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplyWait {
    /// How many chances were to be passed over after the last wait, and how many still are.
    skips: u16,
    skips_left: u16,
}

impl ReplyWait {
    /// Calls `poll` until it finds something, or for as long as is worthwhile. Returns whether it did.
    #[inline]
    pub fn run(&mut self, mut poll: impl FnMut() -> bool) -> bool {
        if let Some(left) = self.skips_left.checked_sub(1) {
            self.skips_left = left;
            return false;
        }
        let mut began = None;
        let found = loop {
            if (0..POLLS_PER_CLOCK).any(|_| poll()) {
                break true;
            }
            if began.get_or_insert_with(Instant::now).elapsed() >= LONGEST {
                break false;
            }
        };
        self.skips = if found { self.skips / 2 } else { (2 * self.skips + 1).min(MOST_SKIPS) };
        self.skips_left = self.skips;
        found
    }
}

#[test]
fn waits_become_rare_while_they_fail_and_return_once_they_succeed() {
    let mut wait = ReplyWait::default();
    let mut waits_in = |chances: usize, replied: bool| {
        let waited = |_: &usize| {
            let mut polled = false;
            let found = wait.run(|| std::mem::replace(&mut polled, true) && replied);
            assert_eq!(found, polled && replied);
            polled
        };
        (0..chances).filter(waited).count()
    };
    assert_eq!(waits_in(100, true), 100);
    assert_eq!(waits_in(10_000, false), 18);
    waits_in(2100, true);
    assert_eq!(waits_in(100, true), 100);
}
