//! What each thread keeps: its ring, the call that it is in, and tools' ids.

use std::cell::{Cell, RefCell};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::collector::Collector;
use crate::record::Head;
use crate::ring::Ring;
use crate::{MAX_TEXT, Op};

/// A thread takes this many correlation ids at a time.
const IDS_PER_BLOCK: u64 = 1 << 16;
/// The collector is woken each time that one such share of a ring has been written.
const WAKES_PER_LAP: u64 = 8;

/// It has no destructor, so that reaching it takes no test.
pub(crate) struct Local {
    ring: Cell<Option<Ring>>,
    /// The total of words that may be written before `write_slowly` is due.
    limit: Cell<u64>,
    last_id: Cell<u64>,
    /// Of the call under way. It is 0 outside one.
    pub correlation: Cell<u64>,
    pub call_op: Cell<Op>,
    /// It is 0 until the clock has been read.
    pub call_began: Cell<u64>,
    /// It is 0 unless a hook has read the clock as the call's last act.
    pub call_ended: Cell<u64>,
    pub external: Cell<Option<u64>>,
    /// A tool's code is running.
    pub in_tool: Cell<bool>,
}

/// Gives the ring back as its thread ends.
struct Holder;

impl Drop for Holder {
    fn drop(&mut self) {
        with(|local| local.ring.take().inspect(Ring::release));
    }
}

thread_local! {
    static LOCAL: Local = const {
        Local {
            ring: Cell::new(None),
            limit: Cell::new(0),
            last_id: Cell::new(0),
            correlation: Cell::new(0),
            call_op: Cell::new(Op::Open),
            call_began: Cell::new(0),
            call_ended: Cell::new(0),
            external: Cell::new(None),
            in_tool: Cell::new(false),
        }
    };
    static HOLDER: Holder = const { Holder };
    /// The ids beneath `Local::external`.
    static OUTER_IDS: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
}

#[inline(always)]
pub(crate) fn with<R>(work: impl FnOnce(&Local) -> R) -> R {
    let local = LOCAL.with(std::ptr::from_ref);
    // SAFETY: it has no destructor, so it lasts as long as this thread. `work` stays outside
    // `LocalKey::with` because that is not inlined around a large closure.
    work(unsafe { &*local })
}

impl Local {
    #[inline(always)]
    pub fn next_id(&self) -> u64 {
        static BLOCKS: AtomicU64 = AtomicU64::new(0);
        let mut last = self.last_id.get();
        if last.is_multiple_of(IDS_PER_BLOCK) {
            last = BLOCKS.fetch_add(IDS_PER_BLOCK, Relaxed);
        }
        self.last_id.set(last + 1);
        last + 1
    }

    /// Writes a record, or counts it as dropped. `fixed` is its begin, end and correlation id.
    #[inline(always)]
    pub fn write<const N: usize>(&self, op: Op, fixed: [u64; 3], values: [u64; N]) {
        let head = Head::new(op, N, 0);
        if let Some(ring) = self.ring.get() {
            let (start, len) = (ring.written(), head.words());
            if start + len as u64 <= self.limit.get()
                && let Some(words) = ring.words.get(ring.index(start)..ring.index(start) + len)
            {
                words[0].store(head.0, Relaxed);
                (0..3).for_each(|index| words[1 + index].store(fixed[index], Relaxed));
                (0..N).for_each(|index| words[4 + index].store(values[index], Relaxed));
                return ring.publish(start + len as u64);
            }
        }
        std::hint::cold_path();
        self.write_slowly(op, fixed, &values, &[]);
    }

    /// The same, for one that has text, wraps around, or is a thread's first.
    #[inline(never)]
    pub fn write_slowly(&self, op: Op, fixed: [u64; 3], values: &[u64], text: &[u8]) {
        let Some(ring) = self.ring.get().or_else(|| self.hold_ring()) else {
            return Collector::get().count_unplaced();
        };
        let text = &text[..text.len().min(MAX_TEXT)];
        let (head, start) = (Head::new(op, values.len(), text.len()), ring.written());
        let end = start + head.words() as u64;
        if end > self.limit.get() {
            let capacity = ring.words.len() as u64;
            let room = ring.taken() + capacity;
            if end > room {
                return ring.count_dropped(1);
            }
            self.limit.set(room.min(end + capacity / WAKES_PER_LAP));
            Collector::get().wake();
        }
        let mut number = start;
        let mut put = |word: u64| {
            ring.words[ring.index(number)].store(word, Relaxed);
            number += 1;
        };
        [&[head.0][..], &fixed, values].into_iter().flatten().copied().for_each(&mut put);
        for bytes in text.chunks(8) {
            put(u64::from_ne_bytes(std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))));
        }
        ring.publish(end);
    }

    #[cold]
    fn hold_ring(&self) -> Option<Ring> {
        // A thread that is already ending, as the main one is in `exit`, keeps its ring for good.
        let _ = HOLDER.try_with(|_| ());
        self.limit.set(0);
        self.ring.set(Collector::get().lend_ring());
        self.ring.get()
    }

    /// In a forked child, the ring is the parent's.
    pub fn forget_ring(&self) {
        self.ring.set(None);
    }
}

/// Ties `id` to each call that this thread makes until the matching [`pop_external_id`]. Each gets an
/// [`Op::External`] record, and callbacks can ask for [`external_id`].
pub fn push_external_id(id: u64) {
    let outer = with(|local| local.external.replace(Some(id)));
    let _ = OUTER_IDS.try_with(|ids| ids.borrow_mut().extend(outer));
}

/// Undoes the latest [`push_external_id`], and returns its id.
pub fn pop_external_id() -> Option<u64> {
    let outer = OUTER_IDS.try_with(|ids| ids.borrow_mut().pop()).ok().flatten();
    with(|local| local.external.replace(outer))
}

/// The id that this thread pushed last, and has not popped.
pub fn external_id() -> Option<u64> {
    with(|local| local.external.get())
}
