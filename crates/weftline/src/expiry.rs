//! Why a thread's last wait ran out.
//!
//! Programs match on [`Error::TimedOut`](crate::Error::TimedOut) as a bare name, so it can hold no words. They are kept
//! for the thread instead, as `errno` is.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// A shorter wait is a poll, and is not worth explaining.
pub(crate) const LEAST_EXPLAINED: Duration = Duration::from_millis(1);
/// A call reports its timeout this soon after the wait that ran out, even if it first cancels.
const FRESH: Duration = Duration::from_millis(200);

struct Expiry {
    at: Instant,
    why: String,
    /// Its endpoint's count of timeouts.
    count: Arc<AtomicU64>,
}

thread_local! {
    /// The last wait that ran out, which may be only a slice of a longer one.
    static LAST: RefCell<Option<Expiry>> = const { RefCell::new(None) };
    /// The words of the last that became an error.
    static REPORTED: RefCell<String> = const { RefCell::new(String::new()) };
    static IS_SLICING: Cell<bool> = const { Cell::new(false) };
}

/// A wait has run out.
pub(crate) fn note(why: String, count: &Arc<AtomicU64>) {
    let _ =
        LAST.try_with(|last| last.replace(Some(Expiry { at: Instant::now(), why, count: count.clone() })));
}

/// The caller is about to be told so.
pub(crate) fn report() {
    if IS_SLICING.get() {
        return;
    }
    let expiry = LAST.try_with(RefCell::take).ok().flatten().filter(|expiry| expiry.at.elapsed() < FRESH);
    expiry.iter().for_each(|expiry| _ = expiry.count.fetch_add(1, Relaxed));
    let _ = REPORTED.try_with(|words| words.replace(expiry.map(|expiry| expiry.why).unwrap_or_default()));
}

/// What follows the error's own words.
pub(crate) fn explanation() -> String {
    let words = REPORTED.try_with(|words| words.borrow().clone()).unwrap_or_default();
    if words.is_empty() { words } else { format!(": {words}") }
}

/// Runs a call whose timeout is only a slice of its caller's.
#[inline(always)]
pub fn uncounted<R>(call: impl FnOnce() -> R) -> R {
    IS_SLICING.set(true);
    let outcome = call();
    IS_SLICING.set(false);
    outcome
}
