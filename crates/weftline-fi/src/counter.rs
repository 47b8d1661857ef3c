//! Counters of completed operations.

use std::sync::Arc;

use crate::wait::Waiter;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Counts {
    pub successes: u64,
    pub errors: u64,
}

#[derive(Default)]
pub struct Counter {
    now: Counts,
    /// As the program last read them.
    seen: Counts,
    /// As a poll set last saw them, or the program last wrote them.
    polled: Counts,
    pub endpoints: Vec<usize>,
    /// How many regions are bound to it.
    pub regions: usize,
    pub poll_sets: usize,
    pub waiter: Option<Arc<Waiter>>,
}

impl Counter {
    pub fn new(waiter: Option<Arc<Waiter>>) -> Self {
        Self { waiter, ..Self::default() }
    }

    pub fn record(&mut self, operations: u64, succeeded: bool) {
        let count = if succeeded { &mut self.now.successes } else { &mut self.now.errors };
        *count = count.wrapping_add(operations);
        self.notify();
    }

    /// Changes the counts for the program, which is no news to a poll set.
    pub fn write(&mut self, change: impl FnOnce(&mut Counts)) {
        change(&mut self.now);
        self.polled = self.now;
        self.notify();
    }

    pub fn errors(&self) -> u64 {
        self.now.errors
    }

    /// The counts, which the program has now seen.
    pub fn read(&mut self) -> Counts {
        self.seen = self.now;
        self.now
    }

    /// Whether the counts have changed since they were last seen. They are seen from now on.
    pub fn take_news(&mut self) -> bool {
        std::mem::replace(&mut self.seen, self.now) != self.now
    }

    /// Whether a poll set that has read `counts` has yet to report them.
    pub fn poll(&mut self, counts: Counts) -> bool {
        std::mem::replace(&mut self.polled, counts) != counts
    }

    fn notify(&self) {
        if let Some(waiter) = &self.waiter {
            waiter.notify();
        }
    }
}
