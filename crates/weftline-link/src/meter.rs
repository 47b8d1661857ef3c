//! Measures how fast a path delivers while it has something to deliver.

use crate::Pace;

/// Fewer bytes than this between two looks were short messages, whose time says nothing of speed.
const MIN_SAMPLE_BYTES: u64 = 16 << 10;
/// The kernel counts busy time in ticks of up to 10 ms, so less than this is mostly rounding.
const MIN_BUSY_NS: u64 = 4_000_000;
/// Older samples count half each time that this much has been seen.
const MEMORY_NS: u64 = 200_000_000;

#[derive(Default)]
pub(crate) struct Meter {
    /// The totals and the backlog at the last look.
    last: (u64, u64, usize),
    bytes: u64,
    busy_ns: u64,
}

impl Meter {
    /// Takes the totals of bytes acknowledged and of time spent with some unacknowledged.
    pub fn look(&mut self, delivered_bytes: u64, busy_ns: u64, backlog_bytes: usize) -> Pace {
        let (bytes_before, ns_before, backlog_before) =
            std::mem::replace(&mut self.last, (delivered_bytes, busy_ns, backlog_bytes));
        let bytes = delivered_bytes.saturating_sub(bytes_before);
        if bytes.max(backlog_before as u64) >= MIN_SAMPLE_BYTES {
            self.bytes += bytes;
            self.busy_ns += busy_ns.saturating_sub(ns_before);
        }
        if self.busy_ns > MEMORY_NS {
            (self.bytes, self.busy_ns) = (self.bytes / 2, self.busy_ns / 2);
        }
        let known = self.busy_ns >= MIN_BUSY_NS;
        let bytes_per_second = if known { (self.bytes as f64 * 1e9 / self.busy_ns as f64) as u64 } else { 0 };
        Pace { bytes_per_second, backlog_bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn speed_follows_bulk_and_ignores_short_messages() {
        let (mut meter, mut totals) = (Meter::default(), (0, 0));
        let mut speed_after = |bytes: u64, millis: u64| {
            totals = (totals.0 + bytes, totals.1 + millis * 1_000_000);
            meter.look(totals.0, totals.1, 0).bytes_per_second
        };
        assert_eq!(speed_after(100_000, 1), 0);
        assert_eq!(speed_after(900_000, 9), 100_000_000);
        assert_eq!(speed_after(100, 40), 100_000_000);
        let slowed = (0..100).map(|_| speed_after(100_000, 10)).last().unwrap();
        assert!((10_000_000..10_100_000).contains(&slowed), "{slowed}");
    }
}
