//! Weftline's tracing: callbacks, activity records and markers. It is usable without the rest.
//!
//! ```
//! use weftline_trace::{self as trace, Domain};
//!
//! let (sender, lines) = std::sync::mpsc::channel();
//! let tool = trace::collect(Domain::Marker, move |batch| {
//!     batch.records.iter().for_each(|record| sender.send(record.to_string()).unwrap());
//! });
//! trace::mark("step 1");
//! drop(tool);
//! assert_eq!(lines.recv().unwrap(), r#"mark("step 1")"#);
//! ```
//!
//! | to | use |
//! |---|---|
//! | hear of each call as it begins and ends | [`subscribe`] |
//! | get records in batches | [`collect`] |
//! | put the program's own phases on the timeline | [`mark`], [`range`], [`start_range`] |
//! | add work that something else timed, such as a GPU's | [`span`] |
//! | record to files, and read them | `WEFTLINE_TRACE=DIR`, and [`file`](mod@file) |
//!
//! Each thread writes records to a ring of its own. A collecting thread empties the rings.

mod clock;
mod collector;
mod control;
pub mod file;
#[doc(hidden)]
pub mod hook;
mod local;
mod lock;
#[doc(hidden)]
pub mod log;
mod markers;
mod paired;
mod pairing;
mod record;
mod recorder;
mod registry;
mod ring;
mod settings;
mod switches;
mod table;
mod tools;
mod warn;

pub use clock::now_ns;
pub use collector::{dropped, flush};
pub use control::select_for_file;
pub use hook::{correlation, is_on, is_recorded};
pub use local::{external_id, pop_external_id, push_external_id};
pub use markers::{
    Range, RangeId, Span, mark, pop_range, pop_range_on, push_range, push_range_on, range, span, start_range,
    stop_range,
};
pub use record::{MAX_ARGS, MAX_TEXT, Record, printable};
pub use registry::{Batch, Phase};
pub use settings::VARIABLES;
pub use table::{Arg, Domain, Op, Ops, UnknownOp, Value};
pub use tools::{Tool, collect, subscribe};
