//! Prints Weftline's `tracing` events to stderr, for programs that have no subscriber of their own.
//!
//! A line has the time, the level, and the process's host, rank and id.

use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};
use weftline_proto::Identity;

static HOST: OnceLock<String> = OnceLock::new();
/// One more than the rank, or zero.
static RANK: AtomicU64 = AtomicU64::new(0);
static SINK: OnceLock<fn(Line)> = OnceLock::new();

/// Has lines bear an endpoint's rank, if it has one.
pub(crate) fn introduce(identity: &Identity) {
    identity.rank.into_iter().for_each(|rank| RANK.store(u64::from(rank) + 1, Relaxed));
}

/// One line of the log.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Line {
    pub time: SystemTime,
    pub level: Level,
    pub host: &'static str,
    pub rank: Option<u64>,
    pub text: String,
}

impl Line {
    fn new(level: Level, text: String) -> Self {
        let rank = RANK.load(Relaxed).checked_sub(1);
        Self { time: SystemTime::now(), level, host: HOST.get_or_init(weftline_sys::host::name), rank, text }
    }

    /// Has `sink` take every line from now on, in place of stderr. It is called on any thread.
    pub fn divert(sink: fn(Self)) {
        SINK.get_or_init(|| sink);
    }

    /// Prints an error that the program's own interface has no words for, whatever the level.
    pub fn complain(what: impl fmt::Display) {
        Self::new(Level::ERROR, what.to_string()).print();
    }

    /// It is one write, so that the lines of a job's processes do not mingle.
    pub fn print(&self) {
        let Self { time, level, host, rank, text } = self;
        let (time, pid) = (humantime::format_rfc3339_millis(*time), std::process::id());
        let rank = rank.map_or(String::new(), |rank| format!(" rank {rank}"));
        let _ = std::io::stderr()
            .write_all(format!("{time} {level} {host}{rank} weftline[{pid}]: {text}\n").as_bytes());
    }
}

/// How much Weftline prints to stderr. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Log {
    /// Nothing.
    Off,
    /// Failovers, failed peers, and what else is wrong.
    Warn,
    /// Every change of a path, and quiet fallbacks.
    Info,
    /// Details for Weftline's developers.
    Debug,
}

impl Log {
    /// Becomes the process's subscriber, unless it has one.
    pub(crate) fn install(self) {
        let most = match self {
            Self::Off => return,
            Self::Warn => LevelFilter::WARN,
            Self::Info => LevelFilter::INFO,
            Self::Debug => LevelFilter::DEBUG,
        };
        weftline_trace::hook::rank().into_iter().for_each(|rank| RANK.store(rank.saturating_add(1), Relaxed));
        let _ = tracing::subscriber::set_global_default(Stderr(most));
    }
}

struct Stderr(LevelFilter);

impl Subscriber for Stderr {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.0 && metadata.target().starts_with("weftline")
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.0)
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        let line = Line::new(*event.metadata().level(), text);
        match SINK.get() {
            Some(sink) => sink(line),
            None => line.print(),
        }
    }

    // Weftline opens no spans.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
