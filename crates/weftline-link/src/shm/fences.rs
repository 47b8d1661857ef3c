//! Heavy fences, each with a second look after it.
//!
//! Linux leaves a core out of a `membarrier` between processes once a thread has ended there, until another process has
//! run on it. A peer on that core may then miss that it has to wake us, while we miss its frame or the room that it
//! has freed. Its stores show within microseconds, so a later look finds them.

use std::time::{Duration, Instant};

use crate::sync::heavy_fence;

/// That is rare, and each look wakes a sleeper, so it is not soon.
const DELAY: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Fences {
    /// One has run since the next look was planned.
    has_run: bool,
    pub look_at: Option<Instant>,
}

impl Fences {
    pub fn run(&mut self) {
        heavy_fence();
        self.has_run = true;
    }

    /// Plans the next look. Returns whether one is due now.
    pub fn tick(&mut self, now: Instant) -> bool {
        let is_due = self.look_at.take_if(|at| now >= *at).is_some();
        if self.look_at.is_none() && std::mem::take(&mut self.has_run) {
            self.look_at = Some(now + DELAY);
        }
        is_due
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::conformance::Joined;
    use crate::{Driver, Head, Link, LinkId, Links, Options, Span};

    fn joined_by_shm() -> Joined {
        let options = Options { shm: true, ..Options::default() };
        Joined::new([0, 1].map(|_| Links::open(&options).unwrap()), LinkId::SHM)
    }

    fn send(joined: &mut Joined) -> bool {
        joined.links[0].send(joined.paths[0], Head { code: 1, words: &[7] }, Span::EMPTY, false)
    }

    /// Has a side sleep on its timers alone, until it has none.
    fn sleep(joined: &mut Joined, side: usize) -> usize {
        let (links, sink, mut now) = (&mut joined.links[side], &mut joined.sinks[side], Instant::now());
        for wakings in 0..10 {
            links.arm();
            let Some(next) = links.shm().tick(now, sink) else { return wakings };
            now = next;
        }
        panic!("it never comes to rest");
    }

    #[test]
    fn a_sleeper_finds_a_frame_whose_writer_missed_the_fence() {
        let mut joined = joined_by_shm();
        joined.run_until("a polled ring", |joined| send(joined) && joined.links[1].shm().is_busy());
        while joined.step(1) {}
        joined.links[1].arm();
        while joined.step(1) {}
        joined.sinks[1].arrivals.clear();

        // The writer still sees this.
        joined.links[1].shm().paths.get(joined.paths[1]).unwrap().pair.set_polled(true);
        assert!(send(&mut joined));
        assert!(!weftline_sys::poll::is_readable(joined.links[1].poller()));
        sleep(&mut joined, 1);
        assert_eq!(joined.sinks[1].arrivals.len(), 1);
    }

    #[test]
    fn a_writer_that_has_asked_for_room_looks_once_more_and_then_rests() {
        let mut joined = joined_by_shm();
        for wakings in [1, 0] {
            while send(&mut joined) {}
            assert_eq!(sleep(&mut joined, 0), wakings);
        }
    }
}
