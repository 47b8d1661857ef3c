//! Hands the library's log lines to `weftline._log`.
//!
//! A line may come on the progress thread, or from a call that holds one of our locks. Either could wait for the GIL
//! for ever, so a short-lived thread of its own takes that.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, UNIX_EPOCH};

use pyo3::prelude::*;
use weftline::{Log, LogLine};

/// Past this many lines that Python has not taken, new ones go to stderr.
const MOST_LINES: usize = 4096;
/// How long an exit waits for handlers.
const PATIENCE: Duration = Duration::from_secs(2);

static CARRIED: Condvar = Condvar::new();

struct Backlog {
    lines: VecDeque<LogLine>,
    /// The process in which a thread is handing them over. A forked child has none.
    carrier: Option<u32>,
    /// The process whose interpreter is ending.
    ending: Option<u32>,
}

fn backlog() -> MutexGuard<'static, Backlog> {
    static BACKLOG: Mutex<Backlog> =
        Mutex::new(Backlog { lines: VecDeque::new(), carrier: None, ending: None });
    BACKLOG.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Diverts the log, and returns its level: the one that was set, or else that of the logger `weftline`.
pub fn start(py: Python<'_>, set: Option<Log>) -> PyResult<Log> {
    LogLine::divert(take);
    let number = match set {
        Some(Log::Info) => Some(20),
        Some(Log::Debug) => Some(10),
        _ => None,
    };
    let level: u32 = py.import("weftline._log")?.call_method1("choose_level", (number,))?.extract()?;
    Ok(set.unwrap_or(match level {
        1..=10 => Log::Debug,
        11..=20 => Log::Info,
        _ => Log::Warn,
    }))
}

fn take(line: LogLine) {
    let (mut backlog, this) = (backlog(), Some(std::process::id()));
    if backlog.carrier != this && backlog.ending != this {
        // Any lines are a parent's.
        backlog.lines.clear();
        let carry = || Python::try_attach(hand_over);
        backlog.carrier = std::thread::Builder::new().name("weftline-log".into()).spawn(carry).ok().and(this);
    }
    if backlog.carrier == this && backlog.ending != this && backlog.lines.len() < MOST_LINES {
        backlog.lines.push_back(line);
    } else {
        line.print();
    }
}

fn next_line() -> Option<LogLine> {
    let mut backlog = backlog();
    let line = backlog.lines.pop_front();
    if line.is_none() {
        backlog.carrier = None;
        CARRIED.notify_all();
    }
    line
}

fn hand_over(py: Python<'_>) {
    while let Some(line) = next_line() {
        let created = line.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let record = (line.level.as_str(), &line.text, created, line.host, line.rank);
        let is_taken =
            py.import("weftline._log").and_then(|module| module.call_method1("emit", record)?.is_truthy());
        if !is_taken.unwrap_or(false) {
            line.print();
        }
    }
}

/// The interpreter is about to end, and would stop the thread halfway through a line. Later lines go to stderr.
#[pyfunction]
pub fn finish_log(py: Python<'_>) {
    let this = Some(std::process::id());
    py.detach(|| {
        let mut backlog = backlog();
        backlog.ending = this;
        let waited = CARRIED.wait_timeout_while(backlog, PATIENCE, |backlog| backlog.carrier == this);
        let (mut backlog, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if backlog.carrier == this {
            backlog.lines.drain(..).for_each(|line| line.print());
        }
    });
}
