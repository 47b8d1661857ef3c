//! What an endpoint says of itself to `weftline top`, `why` and `metrics`, and in a trace.
//!
//! Each endpoint has an abstract datagram socket, on which it answers its own user and root as part of its
//! housekeeping. Questions and answers are JSON, so that a command can read the libraries of other releases.

pub mod metrics;
mod snapshot;
mod tags;
pub mod words;

use serde::{Deserialize, Serialize};

pub use self::snapshot::{Job, LinkTotals, Party, Snapshot, Standing, Totals, Wait, What, Who};
pub use self::tags::{Dialect, Reading};
pub use crate::expiry::uncounted;

/// A socket's name is this, and then the user's number, the process's and the endpoint's public name.
pub const PREFIX: &str = "weftline-status-2";
/// No answer is longer.
pub const MAX_ANSWER_BYTES: usize = 1 << 16;

/// What the socket is asked. An answer has a [`Snapshot`] on each line.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    /// Its own, with its totals and its longest waits.
    Totals,
    /// Its own, with as many of its waits as fit.
    Pending,
    /// Those of the job's endpoints that have come since this was last asked.
    Job(Survey),
}

/// A question that each endpoint passes on to its peers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Survey {
    /// Random. An endpoint answers each once.
    pub id: u64,
    /// Each rank also calls a few ranks that it knows of, and has had no need to call.
    pub is_wide: bool,
}

/// Makes the user's key file, if that is missing and can be made.
pub fn make_key_file() {
    let _ = crate::Config::from_env().map(|config| crate::key_file::read(config.key_file.as_deref()));
}
