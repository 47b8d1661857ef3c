//! Reads, writes and atomics that the adapter has yet to finish.

use std::ops::Range;
use std::sync::Arc;

use super::system::Registration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The engine's, with its token.
    Engine(u64),
    /// Shows that a new path crosses the fabric.
    Proof,
    /// Shows that a closed path's frames have all arrived.
    Farewell,
    /// Shows that a quiet path still works.
    Pulse,
}

/// Requests that end together, and what they hold until then.
pub struct PendingRdma {
    pub path: usize,
    pub sender: usize,
    pub purpose: Purpose,
    pub buffer: Option<u32>,
    pub word: Option<u16>,
    /// Where the contents of the buffer or the word go at the end.
    pub copy_to: Range<usize>,
    /// What the word must hold at the end.
    pub stamp: Option<u64>,
    pub registrations: Vec<Arc<Registration>>,
}

impl PendingRdma {
    pub fn is_the_engines(&self) -> bool {
        matches!(self.purpose, Purpose::Engine(_))
    }
}
