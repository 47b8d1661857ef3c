//! Chooses, by measuring both, between a pipelined copy and a cross-process fetch.
//!
//! Between cores that share a cache the pipeline is up to four times as fast as the fetch; between
//! cores that do not, it can be six times as slow. Processes move, so the loser gets regular trials.

use std::time::{Duration, Instant};

use crate::Chunk;

/// Trials of the slower way get one part in this many of the time.
const TRIAL_SHARE: u32 = 50;
const LEAST_TRIAL_GAP: Duration = Duration::from_millis(10);
/// A trial moves this much, and only its second half counts: the first finds the bytes in the wrong caches.
const TRIAL_BYTES: u64 = 4 << 20;
/// A few bytes that were slow to come would cost more, and put the next trial off for days.
const WORST_COST: u64 = 1 << 26;
/// The pipeline is timed over at least this much of one transfer.
const SAMPLE_BYTES: u64 = 96 << 10;
/// It is judged only after this much. Its first laps are short, or meet page faults.
const WARM_UP_BYTES: u64 = 2 * super::bulk::AREA_BYTES as u64;

/// A running estimate of nanoseconds a MiB. Zero is unknown.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cost(pub u64);

impl Cost {
    /// Follows the quicker samples, since page faults and preemption only ever add time.
    pub fn record(&mut self, bytes: u64, took: Duration) {
        let sample = Self::of(bytes, took);
        if sample < self.0 { self.0 = (self.0 + 3 * sample) / 4 } else { self.average(bytes, took) }
    }

    /// Follows all samples, but for how slow the slowest are.
    fn average(&mut self, bytes: u64, took: Duration) {
        let sample = Self::of(bytes, took);
        self.0 = if self.0 == 0 { sample } else { (7 * self.0 + sample.min(3 * self.0)) / 8 };
    }

    fn of(bytes: u64, took: Duration) -> u64 {
        (took.as_nanos().min(1 << 32) as u64).wrapping_shl(20).div_euclid(bytes.max(1)).min(WORST_COST)
    }
}

/// The reader's choice for one direction.
#[derive(Debug, Default)]
pub(super) struct Chooser {
    pipeline: Cost,
    fetch: Cost,
    fetch_is_best: bool,
    /// How much of the slower way's trial is still to come.
    trial_left: u64,
    last_trial: Option<Instant>,
    /// All that has come by the pipeline.
    pipelined: u64,
    /// The chunk that would come next, and the time and offset at which its sample began.
    sample: Option<(Chunk, Instant, u64)>,
}

impl Chooser {
    /// Whether the writer should hold bytes back for a fetch.
    pub fn advises_fetch(&self) -> bool {
        self.fetch_is_best || self.trial_left > 0
    }

    /// Whether to fetch the next `len` bytes of a transfer that has `left` to go. If not, all of those take the
    /// pipeline.
    pub fn takes_fetch(&mut self, len: u64, left: u64) -> bool {
        if self.trial_left == 0 || (self.fetch_is_best && left > TRIAL_BYTES) {
            return self.fetch_is_best;
        }
        let (cost, bytes) =
            if self.fetch_is_best { (&mut self.pipeline, left) } else { (&mut self.fetch, len) };
        if self.trial_left >= TRIAL_BYTES / 2 {
            *cost = Cost::default();
        }
        (self.trial_left, self.last_trial) = (self.trial_left.saturating_sub(bytes), None);
        !self.fetch_is_best
    }

    pub fn fetched(&mut self, bytes: u64, took: Duration) {
        self.fetch.average(bytes, took);
        self.sample = None;
    }

    /// `len` bytes have come by the pipeline. Its cost is the time between chunks, so waits for the writer count.
    pub fn pipelined(&mut self, chunk: Chunk, len: u64, clock: impl FnOnce() -> Instant) {
        let next = Chunk { offset: chunk.offset.wrapping_add(len), ..chunk };
        self.pipelined += len;
        self.sample = match self.sample.filter(|sample| sample.0 == chunk) {
            Some((_, since, from)) if next.offset.wrapping_sub(from) < SAMPLE_BYTES => {
                Some((next, since, from))
            }
            ended => {
                let now = clock();
                if let Some((_, since, from)) = ended.filter(|_| self.pipelined >= WARM_UP_BYTES) {
                    self.pipeline.average(next.offset.wrapping_sub(from), now - since);
                }
                Some((next, now, next.offset))
            }
        };
    }

    /// Chooses again. The pipeline is no quicker than its `writer`, though a reader that has fallen behind finds it so.
    pub fn review(&mut self, now: Instant, writer: Cost) {
        let (pipeline, fetch) = (self.pipeline.0.max(writer.0.min(WORST_COST)), self.fetch.0);
        if self.pipeline.0 != 0 && fetch != 0 && matches!(self.trial_left, 0 | TRIAL_BYTES) {
            // The gap keeps a near tie from flapping. A tie goes to the fetch, since the pipeline's cost leaves out
            // the time that each transfer takes to fill it.
            self.fetch_is_best = pipeline * 16 > fetch * if self.fetch_is_best { 13 } else { 15 };
        }
        let trial_time = Duration::from_nanos((pipeline.max(fetch) * TRIAL_BYTES) >> 20);
        let gap = LEAST_TRIAL_GAP.max(trial_time * TRIAL_SHARE);
        let is_due = now >= *self.last_trial.get_or_insert(now) + gap;
        if self.trial_left == 0 && (self.pipeline.0 != 0 || self.fetch_is_best) && (is_due || fetch == 0) {
            self.trial_left = TRIAL_BYTES;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Moves 1 MiB a thousand times at the given costs, and counts the fetches. The first two of a run of fetches
    /// take twice as long.
    fn fetches(chooser: &mut Chooser, now: &mut Instant, pipeline_us: u64, fetch_us: u64) -> usize {
        let mut run = 0;
        let fetched = |&transfer: &u64| {
            let fetch = chooser.takes_fetch(MIB, MIB);
            run = if fetch { run + 1 } else { 0 };
            if fetch {
                let took = Duration::from_micros(fetch_us * if run <= 2 { 2 } else { 1 });
                *now += took;
                chooser.fetched(MIB, took);
            }
            for offset in (0..MIB).step_by(32 << 10).filter(|_| !fetch) {
                *now += Duration::from_micros(pipeline_us) / 32;
                chooser.pipelined(Chunk { transfer, offset }, 32 << 10, || *now);
            }
            chooser.review(*now, Cost::default());
            fetch
        };
        (0..1000).filter(fetched).count()
    }

    #[test]
    fn one_slow_byte_does_not_end_the_trials() {
        let (mut chooser, mut now) = (Chooser::default(), Instant::now());
        chooser.fetch.record(1, Duration::from_secs(5));
        fetches(&mut chooser, &mut now, 110, 60);
        now += Duration::from_secs(60);
        assert_ne!(fetches(&mut chooser, &mut now, 110, 60), 0);
    }

    #[test]
    fn choice_follows_the_machine_both_ways() {
        let (mut chooser, mut now) = (Chooser::default(), Instant::now());
        assert!((1..30).contains(&fetches(&mut chooser, &mut now, 30, 60)));
        assert!((970..1000).contains(&fetches(&mut chooser, &mut now, 110, 60)));
        assert!((1..600).contains(&fetches(&mut chooser, &mut now, 30, 60)));
        assert!((1..30).contains(&fetches(&mut chooser, &mut now, 30, 60)));
    }
}
