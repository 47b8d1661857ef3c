//! Keeps a log of the memory that has been unmapped, moved or discarded.
//!
//! A thread that unmaps watched memory waits, perhaps inside `free`, until its event is read. So the
//! reader is a thread of its own that never allocates, and lives as long as the process.

use std::io;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use weftline_sys::descriptor::AsFd;

use weftline_sys::fork::{Origin, PerProcess};
use weftline_sys::memory::{StepFailed, UnmapEvents};
use weftline_sys::{library, poll, thread};

/// A cache that falls further behind than this forgets everything.
pub const LOG_LEN: usize = 128;
const SETTLE_TRIES: usize = 64;

/// Why the address space cannot be watched, so that nothing is cached.
#[derive(Debug, thiserror::Error)]
#[error("cannot watch the address space ({step}: {source})")]
pub struct Unwatchable {
    step: &'static str,
    source: io::Error,
}

/// The latest changes. Whoever holds its lock must neither allocate nor free.
#[derive(Clone)]
struct Log {
    count: u64,
    ranges: [Range<usize>; LOG_LEN],
}

/// The ranges that lost their pages since a cache last asked.
pub struct Changes {
    log: Log,
    first: u64,
}

impl Changes {
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let overrun = self.log.count - self.first > LOG_LEN as u64;
        let kept = if overrun { 0..0 } else { self.first..self.log.count };
        let kept = kept.map(|number| self.log.ranges[number as usize % LOG_LEN].clone());
        kept.chain(overrun.then_some(0..usize::MAX))
    }
}

pub struct Watcher {
    events: UnmapEvents,
    origin: Origin,
    log: Mutex<Log>,
}

impl Watcher {
    /// This process's watcher. There is one, as a mapping can report to only one descriptor.
    pub fn shared() -> Result<&'static Self, Unwatchable> {
        static SHARED: PerProcess<Watcher> = PerProcess::new();
        SHARED.get_or_try(|| {
            let fresh: &'static Self = Box::leak(Box::new(Self::open()?));
            fresh.start().map_err(|source| Unwatchable { step: "starting a thread", source })?;
            Ok(fresh)
        })
    }

    pub fn open() -> Result<Self, Unwatchable> {
        let events =
            UnmapEvents::open().map_err(|StepFailed { step, source }| Unwatchable { step, source })?;
        let log = Mutex::new(Log { count: 0, ranges: [const { 0..0 }; LOG_LEN] });
        Ok(Self { events, origin: Origin::here(), log })
    }

    /// True in a forked child, whose memory it does not see.
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Asks for reports on `range`, and says whether they will come.
    pub fn watch(&self, range: &Range<usize>) -> bool {
        self.events.watch(range)
    }

    /// Waits briefly until no change is on its way to the log, and says whether that came about.
    pub fn settle(&self) -> bool {
        for _ in 0..SETTLE_TRIES {
            if self.events.is_settled() {
                return true;
            }
            std::thread::yield_now();
        }
        false
    }

    /// The changes after the first `seen`, which it advances.
    pub fn changes_since(&self, seen: &mut u64) -> Option<Changes> {
        let log = self.log();
        (log.count != *seen).then(|| Changes { log: log.clone(), first: std::mem::replace(seen, log.count) })
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn start(&'static self) -> io::Result<()> {
        // libfabric unloads its providers, and the reader would wake up in unmapped code.
        library::keep_this_code_loaded();
        // Starting a thread allocates, so that must be over before any memory is watched.
        let (started, has_started) = std::sync::mpsc::sync_channel(0);
        thread::spawn("weftline-unmap", move || {
            let _ = started.send(());
            self.record_for_ever();
        })?;
        has_started.recv().map_err(io::Error::other)
    }

    fn record_for_ever(&self) -> ! {
        loop {
            let _ = poll::wait_readable([self.events.as_fd()], None);
            // Taking an event releases the thread that made the change, whose next look-up must wait for us.
            let mut log = self.log();
            while let Some(range) = self.events.take() {
                let slot = log.count as usize % LOG_LEN;
                log.ranges[slot] = range;
                log.count += 1;
            }
        }
    }
}
