//! How a writer fills its bulk area: through its cache, or past it, whichever it measures to be better.
//!
//! Between cores that share no cache, a plain store must first take its line back from the reader.
//! Streaming stores take nothing, and double the pipeline's speed there. Between cores that share a
//! cache they halve it, because the reader then has to go to memory. A copy that [overwrites blindly](overwrites_blindly)
//! beats them anywhere.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::chooser::Cost;
use crate::copy::{self, CAN_STREAM};
use crate::gather::gather;
use crate::memmove::overwrites_blindly;
use crate::sync::fence;
use crate::{Span, SpanMut};

/// One timed copy in this many is a trial of the other way, and more at first.
const SAMPLES_PER_TRIAL: u64 = 16;

#[derive(Debug, Default)]
pub(super) struct Stores {
    may_stream: bool,
    cached: Cost,
    streamed: Cost,
    streaming: bool,
    samples: u64,
}

impl Stores {
    pub fn new() -> Self {
        Self { may_stream: CAN_STREAM && !overwrites_blindly(), ..Self::default() }
    }

    #[inline(always)]
    pub fn is_streaming(&self) -> bool {
        self.streaming
    }

    /// Fills `room`, and measures that if it is to be `timed`.
    #[inline(never)]
    pub fn copy(&mut self, room: SpanMut<'_>, payload: &[Span<'_>], timed: bool) {
        let (streamed, started) = (self.streams(timed), timed.then(Instant::now));
        if streamed {
            copy::stream(room, payload)
        } else {
            gather(room, payload)
        }
        if let Some(started) = started {
            // Until the stores have left the core, their cost has not been paid.
            fence(SeqCst);
            self.record(streamed, room.len(), started.elapsed());
        }
    }

    /// Whether to stream the next copy, which is `timed` or not.
    fn streams(&self, timed: bool) -> bool {
        let is_trial =
            || matches!(self.samples, 2 | 4 | 8) || self.samples % SAMPLES_PER_TRIAL == SAMPLES_PER_TRIAL - 1;
        self.may_stream && self.streaming != (timed && is_trial())
    }

    fn record(&mut self, streamed: bool, bytes: usize, took: Duration) {
        (if streamed { &mut self.streamed } else { &mut self.cached }).record(bytes as u64, took);
        self.samples += 1;
        // Streaming has to win by enough to pay for what it costs the reader.
        self.streaming = self.streamed.0 != 0 && 2 * self.cached.0 > 3 * self.streamed.0;
    }

    /// The cost of the way in use.
    pub fn cost(&self) -> Cost {
        if self.streaming { self.streamed } else { self.cached }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn choice_follows_the_machine_both_ways() {
        let mut stores = Stores { may_stream: true, ..Stores::default() };
        let mut streamed_of_1000 = |cached_us, streamed_us| {
            let streamed = |_: &usize| {
                let streamed = stores.streams(true);
                let took = Duration::from_micros(if streamed { streamed_us } else { cached_us });
                stores.record(streamed, 1 << 20, took);
                streamed
            };
            (0..1000).filter(streamed).count()
        };
        assert!(streamed_of_1000(45, 60) < 100);
        assert!(streamed_of_1000(170, 60) > 900);
        assert!(streamed_of_1000(45, 60) < 100);
    }
}
