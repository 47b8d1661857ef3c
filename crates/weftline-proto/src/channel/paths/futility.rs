//! Failing a peer whose paths keep coming up and carry nothing, as where small packets pass and large ones are dropped.
//! The timeout for a peer with no path would never run out.

use std::time::{Duration, Instant};

use crate::channel::Channel;
use crate::common::Common;

/// This many paths in a row must have taken over in vain.
const TAKEOVERS: u32 = 6;

/// Something that should be moving, and what stood still while paths took over.
#[derive(Clone, Copy, Debug, Default)]
struct Standstill {
    count: u64,
    takeovers: u32,
    /// The time between takeovers. A long gap counts as a short one: somebody was away.
    counted: Duration,
    counted_at: Option<Instant>,
    is_uncounted: bool,
}

/// For our frames, and for the bulk that we wait for.
#[derive(Debug, Default)]
pub(super) struct Futility([Option<Standstill>; 2]);

impl Channel {
    /// How far each of those has come, if it has further to go.
    fn headway(&self) -> [Option<u64>; 2] {
        [self.replay.oldest_awaited(), self.rendezvous.headway()]
    }

    pub(super) fn note_takeover(&mut self, common: &mut Common) {
        for (count, still) in self.headway().into_iter().zip(&mut self.paths.futility.0) {
            let run = |count| {
                still.filter(|it| it.count == count).unwrap_or(Standstill { count, ..Standstill::default() })
            };
            *still = count.map(run).map(|run| Standstill {
                takeovers: run.takeovers + 1,
                is_uncounted: true,
                ..run
            });
        }
        self.start_timers(common);
    }

    /// It needs no timer of its own, since only another takeover can make it fail.
    pub(in crate::channel) fn check_futility(&mut self, common: &mut Common, now: Instant) {
        let (Some(timeout), headway) = (common.settings.peer_timeout, self.headway()) else { return };
        let mut is_futile = false;
        for (count, still) in headway.into_iter().zip(&mut self.paths.futility.0) {
            still.take_if(|still| Some(still.count) != count);
            if let Some(still) = still
                && std::mem::take(&mut still.is_uncounted)
            {
                still.counted += (now - still.counted_at.replace(now).unwrap_or(now)).min(timeout / 4);
                is_futile |= still.counted >= timeout && still.takeovers >= TAKEOVERS;
            }
        }
        if is_futile {
            let cause = match self.paths.counters.rejected {
                0 => "does the network drop large packets, or does something on the way swallow them?".into(),
                rejected => super::tampering(rejected),
            };
            let reason = format!(
                "its paths kept coming up and carried nothing for {timeout:?} (WEFTLINE_PEER_TIMEOUT); {cause}"
            );
            self.close(common, reason, false);
        }
    }
}
