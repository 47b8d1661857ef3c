//! Gives rings to threads, and empties them into the file and to tools.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Mutex, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use crate::clock::{Reading, Scale};
use crate::file::{Packer, Writer};
use crate::lock::lock;
use crate::paired::GAP;
use crate::record::{Head, Raw};
use crate::ring::{HEADER_WORDS, Ring};
use crate::settings::Settings;
use crate::warn::warn;
use crate::{local, registry};

/// The longest that a record waits in a quiet ring.
const PERIOD: Duration = Duration::from_millis(100);
/// The most that is taken from a ring at a time. It stays in the cache, and exceeds any record.
const BATCH_WORDS: usize = 1 << 15;

/// Null until something is recorded, and again in a forked child. What it points to is never freed.
static CURRENT: AtomicPtr<Collector> = AtomicPtr::new(std::ptr::null_mut());

#[derive(Default)]
pub(crate) struct Collector {
    started: OnceLock<Started>,
    rings: Mutex<Vec<Ring>>,
    /// Held while rings are emptied, and so while tools run. No recording thread takes it.
    scratch: Mutex<Scratch>,
    /// Records of threads that could get no ring.
    unplaced: AtomicU64,
}

#[derive(Default)]
struct Scratch {
    words: Vec<u64>,
    packer: Packer,
    /// The rings whose latest records the file did not take.
    gaps: BTreeSet<usize>,
    /// How many words of each ring have their pages.
    populated: Vec<usize>,
}

struct Started {
    first_reading: Reading,
    file: Option<Mutex<Writer>>,
    thread: Option<Thread>,
}

pub(crate) extern "C" fn forget_parent() {
    CURRENT.store(std::ptr::null_mut(), Relaxed);
    // The ring is the parent's.
    local::with(|local| local.ring.set(None));
}

impl Collector {
    fn current() -> Option<&'static Self> {
        // SAFETY: it is null, or was leaked by `get`, whose exchange this Acquire pairs with.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }

    pub fn get() -> &'static Self {
        loop {
            if let Some(collector) = Self::current() {
                return collector;
            }
            let new = Box::leak(Box::default());
            let _ = CURRENT.compare_exchange(std::ptr::null_mut(), new, AcqRel, Relaxed);
        }
    }

    fn start(&'static self) -> Started {
        let first_reading = Reading::now();
        let file = Settings::get().directory.as_ref().and_then(|directory| {
            let refusal = |error| warn(format_args!("cannot trace to {}: {error}", directory.display()));
            Writer::create(directory, first_reading).map_err(refusal).ok()
        });
        let work = move || {
            loop {
                std::thread::park_timeout(PERIOD);
                self.empty_rings();
            }
        };
        let thread = weftline_sys::thread::spawn("weftline-trace", work);
        let thread = thread.map_err(|error| warn(format_args!("cannot start the tracing thread: {error}")));
        Started {
            first_reading,
            file: file.map(Mutex::new),
            thread: thread.ok().map(|it| it.thread().clone()),
        }
    }

    /// A ring for the calling thread: one that an ended thread has left empty, or else a new one.
    pub fn take_ring(&'static self) -> Option<Ring> {
        let started = self.started.get_or_init(|| self.start());
        let mut rings = lock(&self.rings);
        if let Some(ring) = rings.iter().find(|ring| ring.try_hold()) {
            return Some(*ring);
        }
        let words = HEADER_WORDS + Settings::get().ring_words;
        let in_file = started.file.as_ref().and_then(|file| lock(file).map_ring(rings.len(), words));
        let ring = Ring::new(in_file.or_else(|| weftline_sys::memory::leak_words(words).ok())?);
        rings.push(ring);
        ring.try_hold().then_some(ring)
    }

    pub fn wake(&self) {
        self.started.get().and_then(|started| started.thread.as_ref()).into_iter().for_each(Thread::unpark);
    }

    pub fn count_unplaced(&self) {
        self.unplaced.fetch_add(1, Relaxed);
    }

    fn dropped(&self) -> u64 {
        self.unplaced.load(Relaxed) + lock(&self.rings).iter().map(Ring::dropped).sum::<u64>()
    }

    fn empty_rings(&self) {
        let Some(started) = self.started.get() else { return };
        let Scratch { words, packer, gaps, populated } = &mut *lock(&self.scratch);
        let rings = lock(&self.rings).clone();
        populated.resize(rings.len(), 0);
        for (number, ring) in rings.iter().enumerate() {
            let (mut taken, written) = (ring.taken(), ring.written());
            while taken < written {
                ring.copy_out(taken, BATCH_WORDS.min((written - taken) as usize), words);
                let (reading, thread) = (Reading::now(), ring.thread());
                let mut rest = &words[..];
                let mut count = 0;
                packer.clear();
                if gaps.remove(&number) {
                    packer.push(Raw { numbers: &[Head::new(GAP, 0, 0).0, 0, 0, 0], text: &[] });
                }
                loop {
                    let repeats = packer.push_repeats(rest);
                    (rest, count) = (&rest[repeats..], count + repeats as u64);
                    let Some(raw) = Raw::take(&mut rest) else { break };
                    count += 1;
                    if started.file.is_some() {
                        packer.push(raw);
                    }
                }
                // Nothing is whole only if something else has written to the file.
                taken = if count == 0 { written } else { taken + (words.len() - rest.len()) as u64 };
                if let Some(file) = &started.file
                    && !lock(file).append(number, taken, thread, reading, packer.bytes())
                {
                    ring.count_dropped(count);
                    gaps.insert(number);
                }
                ring.free_up_to(taken);

                let (scale, mut rest) = (Scale::new(started.first_reading, reading), &words[..]);
                let records = std::iter::from_fn(move || Raw::take(&mut rest));
                registry::deliver(
                    records.flat_map(|raw| raw.decode(thread[0] as u32, &scale)),
                    self.dropped(),
                );
            }
            populated[number] = ring.populate(populated[number]);
        }
    }
}

/// Gives the file and the collecting tools every record made so far. In a tool's code it does nothing.
pub fn flush() {
    if let Some(collector) = Collector::current().filter(|_| !local::with(|local| local.in_tool.get())) {
        collector.empty_rings();
    }
}

/// How many records this process has lost to a full buffer or a full disk.
pub fn dropped() -> u64 {
    Collector::current().map_or(0, Collector::dropped)
}
