//! Chooses, by measuring both, between a pipelined copy and a cross-process fetch.
//!
//! Between cores that share a cache the pipeline is up to four times as fast as the fetch; between
//! cores that do not, it can be six times as slow. Processes move, so the loser gets regular trials.

use std::time::{Duration, Instant};

/// Trials of the slower way get one part in this many of the time.
const TRIAL_SHARE: u32 = 80;
const LEAST_TRIAL_GAP: Duration = Duration::from_millis(10);
/// A trial of the pipeline moves the last bytes of a transfer, at most this many.
const TRIAL_BYTES: u64 = 1 << 20;

/// A running estimate of nanoseconds a MiB. Zero is unknown.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cost(pub u64);

impl Cost {
    pub fn record(&mut self, bytes: usize, took: Duration) {
        let sample = ((took.as_nanos() as u64) << 20) / bytes.max(1) as u64;
        // Page faults and preemption only ever add time, so the estimate falls fast and rises slowly.
        self.0 = match self.0 {
            0 => sample,
            old if sample < old => (old + 3 * sample) / 4,
            old => (3 * old + sample.min(2 * old)) / 4,
        };
    }
}

/// The reader's choice for one direction.
#[derive(Debug, Default)]
pub(super) struct Chooser {
    /// The reader's side of the pipeline.
    pub pipeline: Cost,
    fetch: Cost,
    fetch_is_best: bool,
    trial_due: bool,
    /// How much the latest trial moved.
    trial_bytes: u64,
    last_trial: Option<Instant>,
}

impl Chooser {
    /// Whether the writer should hold bytes back for a fetch.
    pub fn advises_fetch(&self) -> bool {
        self.fetch_is_best || self.trial_due
    }

    /// Whether to fetch the next part of a transfer that has `left` bytes to go.
    pub fn takes_fetch(&mut self, left: u64) -> bool {
        if !self.trial_due || (self.fetch_is_best && left > TRIAL_BYTES) {
            return self.fetch_is_best;
        }
        (self.trial_due, self.trial_bytes, self.last_trial) = (false, left.min(TRIAL_BYTES), None);
        *(if self.fetch_is_best { &mut self.pipeline } else { &mut self.fetch }) = Cost::default();
        !self.fetch_is_best
    }

    pub fn fetched(&mut self, bytes: usize, took: Duration) {
        self.fetch.record(bytes, took);
    }

    /// Chooses again. The pipeline runs at the pace of its slower side.
    pub fn review(&mut self, now: Instant, writer: Cost) {
        let (pipeline, fetch) = (self.pipeline.0.max(writer.0.min(1 << 40)), self.fetch.0);
        if self.pipeline.0 != 0 && fetch != 0 {
            // The margin keeps a near tie from flapping.
            self.fetch_is_best = if self.fetch_is_best { pipeline > fetch } else { 7 * pipeline > 8 * fetch };
        }
        let trial_time = Duration::from_nanos(pipeline.max(fetch).saturating_mul(self.trial_bytes) >> 20);
        let gap = LEAST_TRIAL_GAP.max(trial_time * TRIAL_SHARE);
        self.trial_due |= (fetch == 0 && pipeline != 0) || now >= *self.last_trial.get_or_insert(now) + gap;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Moves 1 MiB a millisecond for a second at the given costs, and counts the fetches.
    fn fetches(chooser: &mut Chooser, now: &mut Instant, pipeline_us: u64, fetch_us: u64) -> usize {
        let fetched = |_: &usize| {
            let fetch = chooser.takes_fetch(1 << 20);
            match fetch {
                true => chooser.fetched(1 << 20, Duration::from_micros(fetch_us)),
                false => chooser.pipeline.record(1 << 20, Duration::from_micros(pipeline_us)),
            }
            *now += Duration::from_millis(1);
            chooser.review(*now, Cost::default());
            fetch
        };
        (0..1000).filter(fetched).count()
    }

    #[test]
    fn choice_follows_the_machine_both_ways() {
        let (mut chooser, mut now) = (Chooser::default(), Instant::now());
        assert!((1..120).contains(&fetches(&mut chooser, &mut now, 30, 90)));
        assert!((940..1000).contains(&fetches(&mut chooser, &mut now, 500, 90)));
        assert!((1..160).contains(&fetches(&mut chooser, &mut now, 30, 90)));
    }
}
