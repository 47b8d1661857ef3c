//! Times a step that two sides repeat together, and turns the time into a figure.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// A row's time is cut into about this many batches.
const BATCHES: u32 = 16;
/// Single steps timed for the 99th percentile, at most.
const MOST_SINGLES: u64 = 100_000;

/// How long to measure.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pace {
    pub time: Duration,
    pub with_p99: bool,
}

/// The seconds that one step takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    pub median: f64,
    pub p99: Option<f64>,
}

/// What a test found.
#[derive(Clone, Copy, Debug)]
pub struct Figure {
    pub value: f64,
    /// The same figure for the step at the 99th percentile of slowness.
    pub p99: Option<f64>,
    pub unit: &'static str,
}

/// Times `step`. Before each batch, `announce` has the other side get ready for that many steps.
///
/// The median comes from whole batches, so no clock is read between their steps.
pub fn lead<C>(
    context: &mut C,
    pace: Pace,
    mut announce: impl FnMut(&mut C, u64) -> Result<()>,
    mut step: impl FnMut(&mut C) -> Result<()>,
) -> Result<Timing> {
    let median = median_of_batches(pace.time, |steps| {
        announce(context, steps)?;
        let start = Instant::now();
        repeat(context, steps, &mut step)?;
        Ok(start.elapsed())
    })?;
    if !pace.with_p99 {
        return Ok(Timing { median, p99: None });
    }
    let steps = ((pace.time.as_secs_f64() / 2.0 / median) as u64).clamp(2, MOST_SINGLES);
    // Filled with something other than zero, so that its pages are not first touched while timing.
    let mut marks = vec![Instant::now(); steps as usize + 1];
    announce(context, steps)?;
    marks[0] = Instant::now();
    for mark in &mut marks[1..] {
        repeat(context, 1, &mut step)?;
        *mark = Instant::now();
    }
    let singles = marks.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64());
    // A pass of very few steps can miss every slow one that the batches saw.
    Ok(Timing { median, p99: Timing::of(singles.collect()).p99.map(|p99| p99.max(median)) })
}

/// The hot loop. Having one copy of it lets `step` be inlined.
#[inline(never)]
pub fn repeat<C>(context: &mut C, steps: u64, step: &mut impl FnMut(&mut C) -> Result<()>) -> Result<()> {
    (0..steps).try_for_each(|_| step(context))
}

/// After a warm-up, batches grow until they are long enough to time, then repeat until `time` is spent.
fn median_of_batches(time: Duration, mut batch: impl FnMut(u64) -> Result<Duration>) -> Result<f64> {
    let mut warm_up = 1;
    while batch(warm_up)? < time / 4 {
        warm_up *= 2;
    }
    let (mut steps, mut samples, mut spent) = (1, Vec::new(), Duration::ZERO);
    while samples.len() < 2 || spent < time {
        let took = batch(steps)?;
        if took < time / BATCHES / 2 {
            (steps, samples, spent) = (steps * 2, Vec::new(), Duration::ZERO);
        } else {
            samples.push(took.as_secs_f64() / steps as f64);
            spent += took;
        }
    }
    Ok(Timing::of(samples).median)
}

impl Timing {
    /// The percentiles, by nearest rank, of at least one sample.
    pub fn of(mut seconds: Vec<f64>) -> Self {
        seconds.sort_by(f64::total_cmp);
        let percentile = |percent: usize| seconds[(seconds.len() * percent).div_ceil(100) - 1];
        Self { median: percentile(50), p99: Some(percentile(99)) }
    }

    /// The time for one of the step's equal `parts`, such as the two ways of a round trip.
    pub fn time_each(self, parts: usize) -> Figure {
        self.figure("ns", |seconds| seconds * 1e9 / parts as f64)
    }

    pub fn rate(self, messages: usize) -> Figure {
        self.figure("msg/s", |seconds| messages as f64 / seconds)
    }

    pub fn bandwidth(self, bytes: usize) -> Figure {
        self.figure("MB/s", |seconds| bytes as f64 / seconds / 1e6)
    }

    fn figure(self, unit: &'static str, convert: impl Fn(f64) -> f64) -> Figure {
        Figure { value: convert(self.median), p99: self.p99.map(convert), unit }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let timing = Timing::of((1..=200).rev().map(f64::from).collect());
        assert_eq!((timing.median, timing.p99), (100.0, Some(198.0)));
    }

    #[test]
    fn one_long_stall_does_not_move_the_median() {
        for stalled_batch in 0..30 {
            let mut batches = 0..;
            let median = median_of_batches(Duration::from_millis(10), |steps| {
                let stall = if batches.next() == Some(stalled_batch) { 1_000_000 } else { 0 };
                Ok(Duration::from_micros(steps + stall))
            });
            assert!((median.unwrap() - 1e-6).abs() < 1e-12, "stall in batch {stalled_batch}");
        }
    }

    #[test]
    fn every_step_is_announced() {
        let mut owed = 0_i64;
        let pace = Pace { time: Duration::from_millis(1), with_p99: true };
        let announce = |owed: &mut i64, steps| {
            assert_eq!(std::mem::replace(owed, steps as i64), 0);
            Ok(())
        };
        let step = |owed: &mut i64| {
            *owed = std::hint::black_box(*owed - 1);
            Ok(())
        };
        assert!(lead(&mut owed, pace, announce, step).unwrap().p99.is_some());
        assert_eq!(owed, 0);
    }

    #[test]
    fn units_follow_from_the_step() {
        let timing = Timing { median: 0.5, p99: Some(2.0) };
        assert_eq!(timing.time_each(2).value, 2.5e8);
        assert_eq!(timing.rate(64).value, 128.0);
        assert_eq!(timing.bandwidth(4_000_000).p99, Some(2.0));
    }
}
