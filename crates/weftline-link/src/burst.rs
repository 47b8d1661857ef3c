//! When a link that pays a system call for each write may hold a message back in the hope of more.
//!
//! A *burst* is a run of messages with no poll between them. What is held goes at the next poll. If the
//! program computes instead, it waits for the progress thread, which may have to win a core first. So messages
//! are held only for a program that has just been polling right after its bursts, or deep into a long one.

use std::time::{Duration, Instant};

/// A message this soon after another belongs to its burst.
const GAP: Duration = Duration::from_micros(50);
/// A poll this soon after a burst is prompt. The progress thread never comes so soon.
const PROMPT: Duration = Duration::from_micros(20);
/// A burst that begins within the time of this many writes follows on from the last, as one that waited for an answer does.
const WRITES_TO_ANSWER: u32 = 8;
/// The longest that a prompt poll is remembered. Rarer bursts gain little from being held.
const TRUST: Duration = Duration::from_millis(1);
/// After a burst this long another is likely, so its first message waits for the rest. While messages are
/// held, the clock is read only this often.
const LONG: u32 = 8;
/// Writing this many singly takes longer than the progress thread does to come.
const ENDLESS: u32 = 64;
/// The most prompt polls in a row that a program must show, having computed with messages held.
const MOST_PROOF: u32 = 64;

/// How often bursts of this length must come to be worth holding. That spares all but two of their writes, and has the
/// progress thread wake often for a while, which takes a quarter of a core that it shares with the caller.
fn trust_in(messages: u32) -> Duration {
    GAP.saturating_mul(messages.saturating_sub(2)).min(TRUST)
}

/// The bursts on one path or stream.
#[derive(Debug, Default)]
pub struct Burst {
    messages: u32,
    /// When the latest came, or had been written.
    latest: Option<Instant>,
    is_holding: bool,
    /// When the last burst ended, if that was promptly, and how many messages it had.
    prompt_end: Option<(Instant, u32)>,
    /// How long it took to write what was then held.
    flush_time: Duration,
    /// How many bursts in a row have ended promptly, and how many more than one must. A long one counts as
    /// several: it has more to gain, and preemption causes lapses too.
    prompt_ends: u32,
    proof: u32,
}

impl Burst {
    /// Counts a message, and returns whether it may wait.
    #[inline]
    pub fn may_hold(&mut self, clock: impl FnOnce() -> Instant) -> bool {
        self.messages = self.messages.wrapping_add(1).max(1);
        if self.is_holding && self.messages > LONG && !self.messages.is_multiple_of(LONG) {
            return true;
        } else if self.messages == 1 && !matches!(self.prompt_end, Some((_, LONG..))) {
            return false;
        }
        let now = clock();
        let since = self.latest.replace(now).map_or(Duration::MAX, |latest| now - latest);
        if self.messages > 1 && since >= GAP {
            self.note_lapse();
            self.messages = 1;
        }
        let trusted = self.prompt_end.filter(|_| self.prompt_ends > self.proof);
        self.is_holding |= match self.messages {
            1 => trusted.is_some_and(|(ended, _)| {
                now - ended < (WRITES_TO_ANSWER * self.flush_time).clamp(GAP, TRUST)
            }),
            count => {
                count > ENDLESS
                    || trusted.is_some_and(|(ended, last)| now - ended < trust_in(count.max(last)))
            }
        };
        self.is_holding
    }

    /// The link has written, which took a while.
    pub fn note_write(&mut self, now: Instant) {
        self.latest = Some(now);
    }

    /// Whether [`Self::end`] has anything to do.
    pub fn is_open(&self) -> bool {
        self.messages > 0
    }

    /// A poll has come, at which `flush` sends what is held.
    pub fn end<T>(&mut self, clock: impl Fn() -> Instant, flush: impl FnOnce() -> T) -> T {
        let messages = std::mem::take(&mut self.messages);
        let is_burst = messages > 1 || self.is_holding;
        let polled = self
            .latest
            .filter(|_| is_burst)
            .and_then(|latest| Some(clock()).filter(|&now| now - latest < PROMPT));
        let flushed = flush();
        if let Some(polled) = polled {
            let now = clock();
            self.flush_time = now - polled;
            self.prompt_ends = self.prompt_ends.saturating_add((messages / 4).clamp(1, 16));
            self.proof = if self.prompt_ends > 2 * MOST_PROOF { 0 } else { self.proof };
            (self.prompt_end, self.is_holding) = (Some((now, messages)), false);
        } else if is_burst {
            self.note_lapse();
        } else if let (1, Some((_, last))) = (messages, &mut self.prompt_end) {
            *last = (*last).min(LONG - 1);
        }
        flushed
    }

    /// A burst has ended with no prompt poll.
    fn note_lapse(&mut self) {
        if std::mem::take(&mut self.is_holding) {
            self.proof = (2 * self.proof + 1).min(MOST_PROOF);
        }
        (self.prompt_end, self.prompt_ends) = (None, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Program(Burst, Instant);

    impl Program {
        /// Sends a burst, computes for some microseconds, and polls. Returns how many messages were held.
        fn step(&mut self, messages: usize, computes: u64) -> usize {
            let Self(burst, now) = self;
            let mut send = |_: &usize| {
                let held = burst.may_hold(|| *now);
                if !held {
                    *now += Duration::from_micros(5);
                    burst.note_write(*now);
                }
                held
            };
            let held = (0..messages).filter(&mut send).count();
            *now += Duration::from_micros(computes);
            burst.end(|| *now, || ());
            held
        }
    }

    fn program() -> Program {
        Program(Burst::default(), Instant::now())
    }

    #[test]
    fn program_that_computes_after_its_bursts_has_nothing_held() {
        let mut program = program();
        assert_eq!([(); 3].map(|()| program.step(16, 200)), [0; 3]);
    }

    #[test]
    fn program_that_polls_after_its_bursts_has_them_held_from_the_second() {
        let mut program = program();
        assert_eq!([4, 4, 16, 16, 1, 1].map(|messages| program.step(messages, 1)), [0, 3, 15, 16, 1, 0]);
        program.1 += TRUST;
        assert_eq!(program.step(16, 1), 0);
    }

    #[test]
    fn short_bursts_are_held_only_if_they_spare_writes_often() {
        for (messages, gap_us, held) in [(2, 0, 0), (4, 50, 3), (4, 500, 0), (16, 500, 15)] {
            let mut program = program();
            program.step(messages, 1);
            program.1 += Duration::from_micros(gap_us);
            assert_eq!(program.step(messages, 1), held, "{messages} after {gap_us} µs");
        }
    }

    #[test]
    fn program_that_does_both_in_turn_is_caught_out_once() {
        let mut program = program();
        let round = |()| {
            program.step(4, 1);
            program.step(4, 200)
        };
        assert_eq!([(); 4].map(round), [3, 0, 0, 0]);
    }

    #[test]
    fn long_bursts_are_soon_held_again_however_often_they_were_interrupted() {
        let mut program = program();
        for _ in 0..10 {
            assert!((0..6).any(|_| program.step(64, 1) > 0));
            program.step(64, 200);
        }
    }

    #[test]
    fn first_message_after_an_answer_is_held_only_where_a_write_is_slow_beside_the_wait() {
        for (write_us, held) in [(5, 15), (30, 16)] {
            let mut program = program();
            program.step(16, 1);
            let now = std::cell::Cell::new(program.1);
            (0..16).for_each(|_| _ = program.0.may_hold(|| now.get()));
            program.0.end(|| now.get(), || now.set(now.get() + Duration::from_micros(write_us)));
            program.1 = now.get() + Duration::from_micros(120);
            assert_eq!(program.step(16, 1), held);
        }
    }

    #[test]
    fn long_burst_is_held_whatever_came_before() {
        assert_eq!(program().step(1000, 200), 1000 - ENDLESS as usize);
    }
}
