//! Puts registrations into the trace.

use std::io;
use std::ops::Range;

use weftline_trace::Op;
use weftline_trace::hook::{self, Origin};

/// A registration under way, and its length, for the trace.
pub struct Pinning(Option<Origin>, usize);

impl Pinning {
    pub fn begin(range: &Range<usize>) -> Self {
        Self(weftline_trace::is_on().then(Origin::now), range.len())
    }

    pub fn end<T>(self, outcome: io::Result<T>) -> io::Result<T> {
        if let Self(Some(origin), len) = self {
            hook::record(
                Op::Pin,
                origin,
                hook::now(),
                [len as u64, if outcome.is_ok() { 0 } else { hook::OTHER_ERROR }],
            );
        }
        outcome
    }
}
