//! How much may be in flight, and how fast it may leave.
//!
//! The window grows by half each round trip until the first sign of congestion, then grows by a step and
//! shrinks by a factor. Loss counts as congestion only when a queue is standing or the loss is heavy:
//! backing off at every stray loss would leave a fast, slightly faulty link idle.
//!
//! It also stops at a short queue of its own, or it would crowd out TCP that keeps one: BBR does, and so does any TCP
//! whose bottleneck is its own interface. Where other flows keep a long queue, ours may be nearly as long. To tell
//! theirs from ours, the pipe now and then lets its own drain.

use super::inbox::ACK_DELAY_NS;

const INITIAL_WINDOW_BYTES: usize = 64 << 10;
const MIN_WINDOW_BYTES: usize = 24 << 10;
const DRAIN_WINDOW_BYTES: usize = 4 << 10;
const MIN_STEP_BYTES: usize = 8 << 10;
/// With more between acknowledgements, the copies that wait for them would leave the cache.
const MAX_ANSWER_BYTES: usize = 256 << 10;
/// Delay that the hosts' own batching explains, and that is therefore no sign of a queue.
const BATCHING_NS: u64 = 500_000;
/// Losing more than one datagram in this many is congestion, queue or no queue.
const HEAVY_LOSS: u32 = 20;
/// Heavy loss is judged over this many datagrams, so that one unlucky round does not count.
const LOSS_SAMPLE: u32 = 128;
/// A sleeping thread wakes about this precisely, so this much sending time may go out in one burst.
const BURST_NS: u64 = 1_000_000;
/// A busy peer makes round trips long. Sending it single datagrams would make it busier.
const MIN_BURST_BYTES: usize = MIN_WINDOW_BYTES;
/// The shortest round trip is forgotten after this long, in case the route has changed.
const MIN_RTT_LIFE_NS: u64 = 10_000_000_000;
/// A queue within both of these is never too long. It keeps the wire busy while our thread is away, and Linux lets
/// a TCP connection keep about as much at its interface.
const SHORT_QUEUE_BYTES: u64 = 56 << 10;
const SHORT_QUEUE_NS: u64 = 4_000_000;
/// A drain costs about a round trip. They are at least this far apart, in time and in round trips.
const DRAIN_EVERY_NS: u64 = 1_000_000_000;
const DRAIN_EVERY_TRIPS: u64 = 40;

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
    /// It began with a refusal by the wire.
    is_refused: bool,
    /// It keeps to a tiny window, so that its last round trip meets no queue of ours.
    is_drain: bool,
    min_rtt_ns: Option<u64>,
}

pub struct Congestion {
    pub rtt: Rtt,
    window_bytes: usize,
    max_window_bytes: usize,
    starting: bool,
    /// The round trip with the queues of others and none of ours, and when a drain last showed it.
    drained_rtt_ns: Option<u64>,
    drained_at: u64,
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
            drained_rtt_ns: None,
            drained_at: 0,
            round: Round::default(),
            answered_serial: 0,
            sampled: 0,
            sampled_lost: 0,
            paced_until: 0,
        }
    }

    /// How many more bytes the window admits.
    pub fn room(&self, in_flight_bytes: usize) -> usize {
        let window_bytes = if self.round.is_drain { DRAIN_WINDOW_BYTES } else { self.window_bytes };
        window_bytes.saturating_sub(in_flight_bytes)
    }

    /// How much may be sent for each acknowledgement.
    pub fn answer_bytes(&self) -> usize {
        (self.window_bytes / 4).min(MAX_ANSWER_BYTES)
    }

    /// When pacing next lets something leave.
    pub fn send_at(&self) -> u64 {
        self.paced_until.saturating_sub(BURST_NS)
    }

    /// The most that may leave in one burst.
    pub fn burst_bytes(&self) -> usize {
        MIN_BURST_BYTES.max((2 * self.window_bytes as u64 * BURST_NS / self.rtt.smooth_ns) as usize)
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
    pub fn settled(&mut self, serial: u64, lost: bool, newest_serial: u64, now: u64) {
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
            self.end_round(newest_serial, now);
        }
    }

    /// The wire had no room: a queue on this host is full.
    pub fn refused(&mut self, newest_serial: u64) {
        if !self.round.is_refused {
            self.shrink(newest_serial);
            self.round.is_refused = true;
        }
    }

    fn is_queued(&self, rtt_ns: u64) -> bool {
        rtt_ns > self.rtt.min_ns + self.rtt.min_ns / 4 + BATCHING_NS
    }

    /// Whether our own queue is not short, and nearly as long as the rest of the round trip.
    fn is_crowding(&self, rtt_ns: u64) -> bool {
        let rest_ns = self.drained_rtt_ns.unwrap_or(self.rtt.min_ns);
        let own_ns = rtt_ns.saturating_sub(rest_ns + BATCHING_NS);
        own_ns > rest_ns / 4 * 3
            && (own_ns > SHORT_QUEUE_NS || self.window_bytes as u64 * own_ns / rtt_ns > SHORT_QUEUE_BYTES)
    }

    fn end_round(&mut self, newest_serial: u64, now: u64) {
        let next = Round { last_serial: newest_serial, ..Round::default() };
        let Round { lost, filled_window, is_drain, min_rtt_ns, .. } =
            std::mem::replace(&mut self.round, next);
        let queued = min_rtt_ns.is_some_and(|rtt_ns| self.is_queued(rtt_ns));
        if is_drain {
            (self.drained_rtt_ns, self.drained_at) = (min_rtt_ns, now);
        }
        if lost && queued {
            self.shrink(newest_serial);
        } else if min_rtt_ns.is_some_and(|rtt_ns| self.is_crowding(rtt_ns)) {
            self.window_bytes = (self.window_bytes * 15 / 16).max(MIN_WINDOW_BYTES);
            self.starting = false;
        } else if filled_window {
            let step = match (self.starting, queued) {
                (true, _) => self.window_bytes / 2,
                (false, false) => MIN_STEP_BYTES.max(self.window_bytes / 16),
                (false, true) => MIN_STEP_BYTES,
            };
            self.window_bytes = (self.window_bytes + step).min(self.max_window_bytes);
        }
        let pause_ns = DRAIN_EVERY_NS.max(DRAIN_EVERY_TRIPS * self.rtt.smooth_ns);
        let is_due = self.drained_rtt_ns.is_none() || now >= self.drained_at + pause_ns;
        self.round.is_drain = queued && filled_window && is_due;
    }

    fn shrink(&mut self, newest_serial: u64) {
        // Where others fill most of a queue, it drops our runs long before their single packets.
        let is_theirs = self.drained_rtt_ns.is_some_and(|rest_ns| self.rtt.smooth_ns < rest_ns / 4 * 7);
        let percent = if is_theirs && self.is_queued(self.rtt.smooth_ns) { 90 } else { 70 };
        self.window_bytes = (self.window_bytes * percent / 100).max(MIN_WINDOW_BYTES);
        self.starting = false;
        self.answered_serial = newest_serial;
        (self.sampled, self.sampled_lost) = (0, 0);
        self.round = Round { last_serial: newest_serial, ..Round::default() };
    }
}
