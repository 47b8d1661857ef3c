//! Log lines that wait until no lock is held.
//!
//! A subscriber is the user's code, and may block, panic or call back. So code that runs under an
//! endpoint's lock logs through [`log_later!`](crate::log_later), and whoever lets go calls [`flush`].

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::lock::lock;

/// Past this many lines that nobody has flushed, the oldest are dropped.
const MOST_LINES: usize = 4096;

/// A text, and what logs it from the place where it was made.
type Line = (String, fn(&str));

static LINES: Mutex<VecDeque<Line>> = Mutex::new(VecDeque::new());
static PENDING: AtomicBool = AtomicBool::new(false);

/// Logs as `tracing` would at this level, at the next [`flush`](crate::log::flush).
#[doc(hidden)]
#[macro_export]
macro_rules! log_later {
    ($level:ident, $($format:tt)+) => {
        if ::tracing::Level::$level <= ::tracing::level_filters::LevelFilter::current() {
            $crate::log::push(format!($($format)+), |text| ::tracing::event!(::tracing::Level::$level, "{text}"));
        }
    };
}

#[cold]
pub fn push(text: String, emit: fn(&str)) {
    let mut lines = lock(&LINES);
    if lines.len() == MOST_LINES {
        lines.pop_front();
    }
    lines.push_back((text, emit));
    PENDING.store(true, Relaxed);
}

#[inline(always)]
pub fn is_pending() -> bool {
    PENDING.load(Relaxed)
}

/// Logs the lines that wait. The caller holds no lock.
#[inline(always)]
pub fn flush() {
    if is_pending() {
        flush_pending();
    }
}

#[cold]
fn flush_pending() {
    // A subscriber that panicked once would now abort the process.
    while is_pending() && !std::thread::panicking() {
        let mut lines = lock(&LINES);
        let line = lines.pop_front();
        PENDING.store(!lines.is_empty(), Relaxed);
        drop(lines);
        if let Some((text, emit)) = line {
            emit(&text);
        }
    }
}
