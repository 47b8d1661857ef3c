//! Prints Weftline's `tracing` events to stderr, for programs that have no subscriber of their own.

use std::fmt::{self, Write as _};
use std::io::Write as _;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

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
        let mut line = format!("weftline[{}]:", std::process::id());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        line.push('\n');
        // One write, so that the lines of a job's processes do not mingle.
        let _ = std::io::stderr().write_all(line.as_bytes());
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
