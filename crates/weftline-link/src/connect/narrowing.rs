//! Finding a rail that passes small packets and drops large ones without a word.
//!
//! Calls get through it, and every path stalls as soon as it carries data. Each time that happens in a row, the next
//! call asks for smaller segments. If the smallest do not help, the rail is tried only now and then.

use std::time::{Duration, Instant};

/// The segments after each strike. One strike may be any brief outage.
const SEGMENT_BYTES: [Option<u32>; 5] = [None, None, Some(1160), Some(512), Some(128)];
/// A call that ends within this long of a stall has passed where the data could not.
const PROMPTLY: Duration = Duration::from_millis(500);
/// A path that stalls later than this has worked.
const YOUNG: Duration = Duration::from_secs(3);
const REST: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Narrowing {
    strikes: usize,
}

impl Narrowing {
    /// The most that a TCP segment of the next call may hold.
    pub fn segment_bytes(self) -> Option<u32> {
        SEGMENT_BYTES[self.strikes.min(SEGMENT_BYTES.len() - 1)]
    }

    pub fn has_strikes(self) -> bool {
        self.strikes > 0
    }

    /// A call had small packets answered, and not its large one.
    pub fn strike(&mut self) {
        self.strikes += 1;
    }

    /// A new path has replaced one that was born and stalled at these times.
    pub fn on_replaced(&mut self, born: Instant, stalled: Instant, now: Instant) {
        let earlier = if stalled < born + YOUNG { self.strikes } else { 0 };
        self.strikes = if now < stalled + PROMPTLY { earlier + 1 } else { 0 };
    }

    /// How long to leave the rail alone, if the peer has another.
    pub fn rest(self) -> Option<Duration> {
        (self.strikes >= SEGMENT_BYTES.len()).then_some(REST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_young_paths_that_stall_in_a_row_while_calls_pass_narrow_a_rail() {
        let (born, mut rail) = (Instant::now(), Narrowing::default());
        let mut replace = |age: u64, outage: u64| {
            let stalled = born + Duration::from_secs(age);
            rail.on_replaced(born, stalled, stalled + Duration::from_secs(outage));
            (rail.segment_bytes(), rail.rest().is_some())
        };
        assert_eq!([replace(60, 0), replace(60, 0), replace(0, 1), replace(0, 0)], [(None, false); 4]);
        let narrowed = [(); 4].map(|()| replace(0, 0));
        assert_eq!(
            narrowed,
            [(Some(1160), false), (Some(512), false), (Some(128), false), (Some(128), true)]
        );
        assert_eq!(replace(60, 0), (None, false));
    }
}
