//! How much may be in flight, and how fast it may leave.
//!
//! The window grows by half each round trip until the first sign of congestion, then grows by a step and
//! shrinks by a factor. Loss counts as congestion only when a queue is standing or the loss is heavy:
//! backing off at every stray loss would leave a fast, slightly faulty link idle.

use super::inbox::ACK_DELAY_NS;

const INITIAL_WINDOW_BYTES: usize = 64 << 10;
const MIN_WINDOW_BYTES: usize = 24 << 10;
const MIN_STEP_BYTES: usize = 8 << 10;
/// Delay that the hosts' own batching explains, and that is therefore no sign of a queue.
const BATCHING_NS: u64 = 500_000;
/// Losing more than one datagram in this many is congestion, queue or no queue.
const HEAVY_LOSS: u32 = 20;
/// Heavy loss is judged over this many datagrams, so that one unlucky round does not count.
const LOSS_SAMPLE: u32 = 128;
/// A sleeping thread wakes about this precisely, so this much sending time may go out in one burst.
const BURST_NS: u64 = 1_000_000;
/// The shortest round trip is forgotten after this long, in case the route has changed.
const MIN_RTT_LIFE_NS: u64 = 10_000_000_000;

/// Estimates of the round-trip time.
pub struct Rtt {
    pub smooth_ns: u64,
    variation_ns: u64,
    pub min_ns: u64,
    min_at: Option<u64>,
}

impl Rtt {
    fn new() -> Self {
        Self { smooth_ns: 1_000_000, variation_ns: 500_000, min_ns: 1_000_000, min_at: None }
    }

    fn sample(&mut self, rtt_ns: u64, now: u64) {
        // A peer that was away from its socket says nothing about the network.
        let rtt_ns = rtt_ns.clamp(1_000, 4 * self.smooth_ns + 2_000_000);
        if self.min_at.is_none() {
            (self.smooth_ns, self.variation_ns) = (rtt_ns, rtt_ns / 2);
        }
        if rtt_ns <= self.min_ns || self.min_at.is_none_or(|at| now > at + MIN_RTT_LIFE_NS) {
            (self.min_ns, self.min_at) = (rtt_ns, Some(now));
        }
        self.variation_ns = (3 * self.variation_ns + self.smooth_ns.abs_diff(rtt_ns)) / 4;
        self.smooth_ns = (7 * self.smooth_ns + rtt_ns) / 8;
    }

    /// How long an answer may take before we ask again.
    pub fn patience_ns(&self) -> u64 {
        self.smooth_ns + 4 * self.variation_ns + ACK_DELAY_NS + ACK_DELAY_NS / 2
    }
}

/// What has been seen since the window was last judged.
#[derive(Default)]
struct Round {
    /// It ends when a transmission after this one is settled.
    last_serial: u64,
    lost: bool,
    filled_window: bool,
    min_rtt_ns: Option<u64>,
}

pub struct Congestion {
    pub rtt: Rtt,
    window_bytes: usize,
    max_window_bytes: usize,
    starting: bool,
    round: Round,
    /// Losses up to this serial belong to congestion that has been answered already.
    answered_serial: u64,
    sampled: u32,
    sampled_lost: u32,
    /// When everything sent so far would have left, at the paced rate.
    paced_until: u64,
}

impl Congestion {
    pub fn new(max_window_bytes: usize) -> Self {
        let max_window_bytes = max_window_bytes.max(MIN_WINDOW_BYTES);
        Self {
            rtt: Rtt::new(),
            window_bytes: INITIAL_WINDOW_BYTES.min(max_window_bytes),
            max_window_bytes,
            starting: true,
            round: Round::default(),
            answered_serial: 0,
            sampled: 0,
            sampled_lost: 0,
            paced_until: 0,
        }
    }

    /// How many more bytes the window admits.
    pub fn room(&self, in_flight_bytes: usize) -> usize {
        self.window_bytes.saturating_sub(in_flight_bytes)
    }

    /// When pacing next lets something leave.
    pub fn send_at(&self) -> u64 {
        self.paced_until.saturating_sub(BURST_NS)
    }

    /// The most that may leave in one burst.
    pub fn burst_bytes(&self) -> usize {
        (2 * self.window_bytes as u64 * BURST_NS / self.rtt.smooth_ns) as usize
    }

    pub fn sent(&mut self, bytes: usize, in_flight_bytes: usize, now: u64) {
        // Two windows a round trip: even enough for a switch, and never the limit itself.
        let cost_ns = bytes as u64 * self.rtt.smooth_ns / (2 * self.window_bytes as u64);
        self.paced_until = self.paced_until.max(now) + cost_ns;
        self.round.filled_window |= in_flight_bytes >= self.window_bytes / 2;
    }

    pub fn measured(&mut self, rtt_ns: u64, now: u64) {
        self.rtt.sample(rtt_ns, now);
        // Waiting for a loss would overshoot by a whole window.
        self.starting &= !self.is_queued(self.rtt.smooth_ns) || self.window_bytes <= INITIAL_WINDOW_BYTES;
        self.round.min_rtt_ns = Some(self.round.min_rtt_ns.map_or(rtt_ns, |min| min.min(rtt_ns)));
    }

    /// Transmission `serial` has arrived or been lost; `newest_serial` is the last one sent.
    pub fn settled(&mut self, serial: u64, lost: bool, newest_serial: u64) {
        if serial > self.answered_serial {
            self.round.lost |= lost;
            self.sampled += 1;
            self.sampled_lost += u32::from(lost);
        }
        if self.sampled_lost > LOSS_SAMPLE / HEAVY_LOSS + 1 {
            return self.shrink(newest_serial);
        }
        if self.sampled >= LOSS_SAMPLE {
            (self.sampled, self.sampled_lost) = (0, 0);
        }
        if serial > self.round.last_serial {
            self.end_round(newest_serial);
        }
    }

    fn is_queued(&self, rtt_ns: u64) -> bool {
        rtt_ns > self.rtt.min_ns + self.rtt.min_ns / 4 + BATCHING_NS
    }

    fn end_round(&mut self, newest_serial: u64) {
        let queued = self.round.min_rtt_ns.is_some_and(|rtt_ns| self.is_queued(rtt_ns));
        if self.round.lost && queued {
            return self.shrink(newest_serial);
        }
        if self.round.filled_window {
            let step = match (self.starting, queued) {
                (true, _) => self.window_bytes / 2,
                (false, false) => MIN_STEP_BYTES.max(self.window_bytes / 16),
                (false, true) => MIN_STEP_BYTES,
            };
            self.window_bytes = (self.window_bytes + step).min(self.max_window_bytes);
        }
        self.round = Round { last_serial: newest_serial, ..Round::default() };
    }

    fn shrink(&mut self, newest_serial: u64) {
        self.window_bytes = (self.window_bytes * 7 / 10).max(MIN_WINDOW_BYTES);
        self.starting = false;
        self.answered_serial = newest_serial;
        (self.sampled, self.sampled_lost) = (0, 0);
        self.round = Round { last_serial: newest_serial, ..Round::default() };
    }
}
