//! How many of the process's descriptors go to local peers. They are the program's too, so each use has its part of
//! the limit, for all endpoints together.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    /// A call of ours, until it has become a path.
    Dial,
    /// The same for another's.
    Answer,
    /// The socket of a pair that shares memory.
    Pair,
}

static HELD: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];

/// Counts one descriptor until it is dropped.
#[derive(Debug)]
pub(crate) struct Counted(Use);

impl Use {
    pub fn of_call(dialed: bool) -> Self {
        if dialed { Self::Dial } else { Self::Answer }
    }

    pub fn has_room(self) -> bool {
        let part = if let Self::Pair = self { 4 } else { 16 };
        let limit = weftline_sys::limits::descriptor_limit().soft.unwrap_or(u64::MAX);
        (HELD[self as usize].load(Relaxed) as u64) < limit / part
    }

    pub fn count(self) -> Counted {
        HELD[self as usize].fetch_add(1, Relaxed);
        Counted(self)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        HELD[self.0 as usize].fetch_sub(1, Relaxed);
    }
}
