//! How long things have waited, with no clock reading for each operation.
//!
//! All that the engine starts has a serial number. Housekeeping notes the newest serial with the time, so an operation
//! is at least as old as the first note that covers it.

use std::time::{Duration, Instant};

use weftline_trace::Op;
use weftline_trace::hook::{self, Origin};

/// Notes are merged if that makes no age too low by more than this share of it, or by more than the second.
const TOLERANCE: u32 = 16;
const LEAST_GAP: Duration = Duration::from_millis(2);
/// About what a day needs.
const MARKS: usize = 512;
/// A program that polls, and is back this soon, was waiting all along: an MPI yields its core between polls.
const LONGEST_YIELD: Duration = Duration::from_millis(250);

/// The serials after the mark before, up to this one, were first seen between these two times.
#[derive(Clone, Copy)]
struct Mark {
    serial: u64,
    first: Instant,
    last: Instant,
}

pub(crate) struct Ages(Vec<Mark>);

impl Ages {
    pub fn new() -> Self {
        Self(Vec::with_capacity(MARKS))
    }

    pub fn note(&mut self, serial: u64, now: Instant) {
        match self.0.last_mut() {
            Some(mark) if mark.serial == serial => {}
            Some(mark) if now < mark.first + LEAST_GAP => (mark.serial, mark.last) = (serial, now),
            _ => {
                if self.0.len() == self.0.capacity() {
                    self.thin(now);
                }
                self.0.push(Mark { serial, first: now, last: now });
            }
        }
    }

    fn thin(&mut self, now: Instant) {
        self.0.dedup_by(|later, earlier| {
            let merges = (later.last - earlier.first) * TOLERANCE <= now - later.last;
            if merges {
                (earlier.serial, earlier.last) = (later.serial, later.last);
            }
            merges
        });
        self.0.reserve(MARKS / 8);
    }

    /// The age of what has this serial.
    pub fn of(&self, serial: u64, now: Instant) -> Duration {
        let covering = self.0.get(self.0.partition_point(|mark| mark.serial < serial));
        covering.map_or(Duration::ZERO, |mark| now - mark.last)
    }
}

/// When the program was last seen in a call.
pub(crate) struct Presence {
    pub opened: Instant,
    last_call: Instant,
    /// The same by a trace's clock, if there is one.
    traced_call: Option<Origin>,
    /// The progress thread has stood in since.
    pub is_away: bool,
    /// The engine's fingerprint then; and whether the program had receives posted, and had done nothing but poll.
    fingerprint: (u64, usize),
    was_polling: bool,
    /// The sum of the absences that have ended.
    away: Duration,
}

impl Presence {
    pub fn new(now: Instant) -> Self {
        Self {
            opened: now,
            last_call: now,
            traced_call: None,
            is_away: false,
            fingerprint: (0, 0),
            was_polling: false,
            away: Duration::ZERO,
        }
    }

    /// The progress thread is about to stand in. The program may have done more since it was last seen.
    pub fn take_over(&mut self, fingerprint: (u64, usize)) {
        self.was_polling &= self.fingerprint == fingerprint;
    }

    /// The program is in a call to the endpoint with this name.
    pub fn see(&mut self, now: Instant, name: u64, fingerprint: (u64, usize)) {
        let traced = weftline_trace::is_on().then(|| Origin { at: hook::now(), correlation: 0 });
        if !self.idle(now).is_zero() {
            self.away += now - self.last_call;
            if let Some((left, back)) = self.traced_call.zip(traced) {
                hook::record(Op::Away, left, back.at, [name]);
            }
        }
        (self.last_call, self.traced_call, self.is_away) = (now, traced, false);
        self.was_polling =
            std::mem::replace(&mut self.fingerprint, fingerprint) == fingerprint && fingerprint.1 > 0;
    }

    pub fn idle(&self, now: Instant) -> Duration {
        let idle = now - self.last_call;
        if self.is_away && !(self.was_polling && idle < LONGEST_YIELD) { idle } else { Duration::ZERO }
    }

    pub fn away(&self, now: Instant) -> Duration {
        self.away + self.idle(now)
    }
}

#[test]
fn ages_are_never_too_high_and_at_most_a_sixteenth_too_low_in_bounded_memory() {
    let (start, mut ages) = (Instant::now(), Ages::new());
    let at = |serial: u64| start + Duration::from_micros(700 * serial);
    const LAST: u64 = 2_000_000;
    (1..=LAST).for_each(|serial| ages.note(serial, at(serial)));
    for serial in (0..21).map(|power| LAST + 1 - (1 << power)) {
        let (told, true_age) = (ages.of(serial, at(LAST)), at(LAST) - at(serial));
        assert!(told <= true_age && true_age - told <= LEAST_GAP.max(true_age / TOLERANCE), "{serial}");
    }
    assert_eq!((ages.of(LAST + 1, at(LAST)), ages.0.capacity()), (Duration::ZERO, MARKS));
}

#[test]
fn a_gap_between_vain_polls_is_no_absence_unless_it_is_long() {
    let start = Instant::now();
    let (mut presence, at) = (Presence::new(start), |millis| start + Duration::from_millis(millis));
    // When it is back, and what it has done by then: it posts a receive, polls thrice, and takes the message.
    let returns = [(0, (1, 1)), (40, (1, 1)), (50, (1, 1)), (1050, (1, 1)), (1060, (1, 0)), (1080, (1, 0))];
    let told = returns.map(|(millis, fingerprint)| {
        presence.see(at(millis), 0, fingerprint);
        presence.take_over(fingerprint);
        presence.is_away = true;
        presence.away(at(millis)).as_millis()
    });
    assert_eq!(told, [0, 40, 40, 1040, 1040, 1060]);
}
