//! The program's own marks and ranges, and spans that something else timed.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::hook::{self, Origin, Ticks, is_on};
use crate::{Op, Phase, registry};

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    /// Each stack but the usual one, with its depth.
    static OTHER_DEPTHS: RefCell<Vec<(u64, u32)>> = const { RefCell::new(Vec::new()) };
}

#[inline]
fn note<const N: usize>(op: Op, values: [u64; N], name: &[u8]) {
    if is_on() {
        let origin = Origin::now();
        hook::record_text(op, origin, origin.at, values, name);
        if crate::switches::is_called_back(op) {
            registry::call_back(Phase::Enter, op, origin.correlation, &values, name);
        }
    }
}

/// Changes a stack's depth, and returns what it was. Depths are kept even while nothing is traced.
fn change_depth(stack: u64, change: impl FnOnce(u32) -> u32) -> u32 {
    if stack == 0 {
        return DEPTH.replace(change(DEPTH.get()));
    }
    let old = OTHER_DEPTHS.try_with(|depths| {
        let mut depths = depths.borrow_mut();
        let old = depths.iter().position(|known| known.0 == stack).map_or(0, |at| depths.swap_remove(at).1);
        depths.extend(Some((stack, change(old))).filter(|new| new.1 > 0));
        old
    });
    old.unwrap_or(0)
}

/// Marks this moment on this thread's track.
pub fn mark(name: impl AsRef<[u8]>) {
    note(Op::Mark, [], name.as_ref());
}

/// Begins a range inside this thread's open ones, and returns how many of those there are.
pub fn push_range(name: impl AsRef<[u8]>) -> u32 {
    push_range_on(0, name)
}

/// Ends this thread's innermost range, and returns what its [`push_range`] did. `None` if none is open.
pub fn pop_range() -> Option<u32> {
    pop_range_on(0)
}

/// As [`push_range`], on another stack than 0. Ranges on different stacks need not nest.
pub fn push_range_on(stack: u64, name: impl AsRef<[u8]>) -> u32 {
    note(Op::Push, [stack], name.as_ref());
    change_depth(stack, |depth| depth.saturating_add(1))
}

/// As [`pop_range`], on that stack.
pub fn pop_range_on(stack: u64) -> Option<u32> {
    change_depth(stack, |depth| depth.saturating_sub(1))
        .checked_sub(1)
        .inspect(|_| note(Op::Pop, [stack], &[]))
}

/// A nested range that ends when this is dropped.
#[derive(Debug)]
#[must_use = "the range ends when this is dropped"]
pub struct Range(PhantomData<*const ()>);

/// [`push_range`] now, and [`pop_range`] at the end of the scope.
pub fn range(name: impl AsRef<[u8]>) -> Range {
    push_range(name);
    Range(PhantomData)
}

impl Drop for Range {
    fn drop(&mut self) {
        pop_range();
    }
}

/// Names a range that any thread may stop. It is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RangeId(pub u64);

/// Begins a range that need not nest, and that any thread may stop.
#[must_use = "the range lasts until `stop_range` is given this"]
pub fn start_range(name: impl AsRef<[u8]>) -> RangeId {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let id = NEXT.fetch_add(1, Relaxed);
    note(Op::Start, [id], name.as_ref());
    RangeId(id)
}

/// Ends it.
pub fn stop_range(id: RangeId) {
    note(Op::Stop, [id.0], &[]);
}

/// Work that something else timed. Spans may overlap, and come in any order from any thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span<'a> {
    /// The name of a track of this process, such as `GPU 0 stream 7`.
    pub track: &'a str,
    /// What it is.
    pub name: &'a str,
    /// When it began, by the clock of [`now_ns`](crate::now_ns).
    pub begin_ns: u64,
    /// When it ended.
    pub end_ns: u64,
    /// The [`correlation`](crate::correlation) id of the call that set it off, or 0.
    pub correlation: u64,
    /// How many bytes it moved, or 0.
    pub bytes: u64,
    /// Unless it is 0, the span goes on the track of the thread with this number instead.
    pub thread: u32,
    /// Unless it is 0, arrows join this process's spans that have the same, in order of time.
    pub chain: u64,
}

/// Records a span, as an [`Op::Span`] whose text is its track and then its name.
pub fn span(span: Span<'_>) {
    if is_on() && hook::is_recorded(Op::Span) {
        let origin = Origin { at: Ticks(span.begin_ns), correlation: span.correlation };
        let values = [span.bytes, span.track.len() as u64, span.thread.into(), span.chain];
        let text = [span.track, span.name].concat();
        hook::record_text(Op::Span, origin, Ticks(span.end_ns), values, text.as_bytes());
    }
}
