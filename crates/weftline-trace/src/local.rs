//! What each thread keeps: its ring, the call that it is in, and tools' ids.

use std::cell::{Cell, RefCell};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::Op;
use crate::paired::Recent;
use crate::ring::Ring;

/// A thread takes this many correlation ids at a time.
pub(crate) const IDS_PER_BLOCK: u64 = 1 << 16;

/// It has no destructor, so that reaching it takes no test.
pub(crate) struct Local {
    pub ring: Cell<Option<Ring>>,
    /// The total of words that may be written before `write_slowly` is due.
    pub limit: Cell<u64>,
    /// Changes with the limit, and whenever a record is dropped.
    pub lap: Cell<u64>,
    pub recent: Recent,
    last_id: Cell<u64>,
    /// Of the call under way. It is 0 outside one.
    pub correlation: Cell<u64>,
    pub call_op: Cell<Op>,
    /// It is 0 until the clock has been read.
    pub call_began: Cell<u64>,
    /// It is 0 unless a hook has read the clock as the call's last act.
    pub call_ended: Cell<u64>,
    /// Unless it is 0, when the next call began.
    pub began_early: Cell<u64>,
    pub external: Cell<Option<u64>>,
    /// A tool's code is running.
    pub in_tool: Cell<bool>,
}

thread_local! {
    static LOCAL: Local = const {
        Local {
            ring: Cell::new(None),
            limit: Cell::new(0),
            lap: Cell::new(1),
            recent: Recent::new(),
            last_id: Cell::new(0),
            correlation: Cell::new(0),
            call_op: Cell::new(Op::Open),
            call_began: Cell::new(0),
            call_ended: Cell::new(0),
            began_early: Cell::new(0),
            external: Cell::new(None),
            in_tool: Cell::new(false),
        }
    };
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

/// The correlation id that follows `last`, or with 0 the first of a series.
#[inline(always)]
pub(crate) fn id_after(mut last: u64) -> u64 {
    static BLOCKS: AtomicU64 = AtomicU64::new(0);
    if last.is_multiple_of(IDS_PER_BLOCK) {
        last = BLOCKS.fetch_add(IDS_PER_BLOCK, Relaxed);
    }
    last + 1
}

impl Local {
    #[inline(always)]
    pub fn next_id(&self) -> u64 {
        self.last_id.set(id_after(self.last_id.get()));
        self.last_id.get()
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
