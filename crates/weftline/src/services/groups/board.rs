//! Notices in shared memory, by which the few ranks of one host trade short data with no message.
//!
//! Each rank writes only its own segment, and the others map that to read. A rank is at most one exchange ahead of
//! another, so three notices can take turns: the last, the present, and the next, whose line it takes back meanwhile.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use weftline_collective::{Block, MOST_EXCHANGED, MOST_IN_ONE_ROUND};
use weftline_link::{SharedMemory, Span, SpanMut, Window};
use weftline_sys::memory::{SharedMapping, prefetch_for_writing};

/// Processors fetch lines in pairs.
const HEAD_BYTES: usize = 128;
const NOTICE_BYTES: usize = HEAD_BYTES + MOST_EXCHANGED;
/// Data of up to this length shares the head's line.
const MOST_BRIEF: usize = 64 - size_of::<Head>();

/// A peer's may be mapped without the right to write, where only relaxed loads are allowed.
#[repr(C)]
struct Head {
    /// One more than the collective's number, stored last.
    stamp: AtomicU64,
    /// The same, once its writer has stopped looking and must be woken.
    sleeps: AtomicU64,
    digest: AtomicU64,
    /// One more than the core that its writer ran on.
    core: AtomicU64,
}

/// Where one rank's notices start.
#[derive(Clone, Copy)]
struct Notices(*mut u8);

// SAFETY: it is shared memory, which any thread may use.
unsafe impl Send for Notices {}

/// Another rank's, which stay mapped even once it has left.
pub(super) struct Segment {
    rank: usize,
    notices: Notices,
    _mapping: Arc<SharedMapping>,
}

impl Segment {
    pub fn of(rank: usize, window: Window<'_>) -> Option<Self> {
        let notices = Notices(window.bytes.as_ptr().cast_mut());
        (window.bytes.len() == Board::BYTES).then(|| Self { rank, notices, _mapping: window.mapping.clone() })
    }
}

/// Whose notices have yet to come.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Late {
    Nobody,
    /// Only ranks that last ran on other cores.
    Others,
    /// One that needs our core.
    Mate,
}

pub(super) struct Board {
    /// By rank. Ours stand in for the ranks that a smaller group lacks.
    notices: [Notices; MOST_IN_ONE_ROUND],
    rank: usize,
    /// Of the exchange that is under way, or else of the last.
    offset: usize,
    stamp: u64,
    digest: u64,
    core: u64,
    _own: Arc<SharedMemory>,
    _theirs: Vec<Segment>,
}

impl Board {
    /// What a rank's segment holds.
    pub const BYTES: usize = 3 * NOTICE_BYTES;

    /// With a segment for each other rank.
    pub fn new(rank: usize, own: Arc<SharedMemory>, theirs: Vec<Segment>) -> Self {
        assert_eq!(own.bytes().len(), Self::BYTES);
        let mut notices = [Notices(own.bytes().as_ptr()); MOST_IN_ONE_ROUND];
        theirs.iter().for_each(|segment| notices[segment.rank] = segment.notices);
        Self { notices, rank, offset: 0, stamp: 0, digest: 0, core: 0, _own: own, _theirs: theirs }
    }

    #[inline(always)]
    fn head(&self, notices: Notices) -> &Head {
        // SAFETY: it is one of ours, which starts a page of `BYTES` that we keep mapped. Any bytes are a head.
        unsafe { &*notices.0.add(self.offset).cast() }
    }

    /// Where a notice has data of this length.
    #[inline(always)]
    pub fn data(&self, rank: usize, len: usize) -> Block {
        assert!(len <= MOST_EXCHANGED);
        let start = if len <= MOST_BRIEF { size_of::<Head>() } else { HEAD_BYTES };
        Block { start: self.notices[rank].0.expose_provenance() + self.offset + start, len }
    }

    /// Begins the exchange of the collective with this number.
    #[inline(always)]
    pub fn write(&mut self, number: u64, digest: u64, bytes: Span<'_>) {
        let next =
            |offset: usize| if offset + NOTICE_BYTES < Self::BYTES { offset + NOTICE_BYTES } else { 0 };
        (self.offset, self.stamp, self.digest) = (next(self.offset), number + 1, digest);
        self.core = weftline_sys::thread::current_cpu() as u64 + 1;
        // SAFETY: it lies within our own notice, which every other rank has done with.
        unsafe { SpanMut::from_raw(self.data(self.rank, bytes.len()).as_ptr(), bytes.len()) }
            .overwrite(bytes);
        let head = self.head(self.notices[self.rank]);
        head.digest.store(digest, Relaxed);
        head.core.store(self.core, Relaxed);
        // Pairs with the fence in `dissenter`.
        head.stamp.store(self.stamp, Release);
        prefetch_for_writing::<0>(self.notices[self.rank].0.wrapping_add(next(self.offset)));
    }

    #[inline(always)]
    pub fn has_come(&self, rank: usize) -> bool {
        self.head(self.notices[rank]).stamp.load(Relaxed) == self.stamp
    }

    #[inline(always)]
    pub fn look(&self) -> Late {
        if self
            .notices
            .iter()
            .fold(true, |all, &notices| all & (self.head(notices).stamp.load(Relaxed) == self.stamp))
        {
            return Late::Nobody;
        }
        let late = |&notices: &Notices| match self.head(notices) {
            head if head.stamp.load(Relaxed) == self.stamp => Late::Nobody,
            head if head.core.load(Relaxed) == self.core => Late::Mate,
            _ => Late::Others,
        };
        self.notices.iter().map(late).fold(Late::Nobody, Late::max)
    }

    /// Looks up to so many more times, while only ranks on other cores are late.
    #[inline(always)]
    pub fn watch(&self, mut looks: u32) -> Late {
        let mut late = self.look();
        while late == Late::Others && looks > 0 {
            std::hint::spin_loop();
            (late, looks) = (self.look(), looks - 1);
        }
        late
    }

    /// Once every notice has come, the first rank whose digest is not ours.
    #[inline(always)]
    pub fn dissenter(&self) -> Option<usize> {
        fence(Acquire);
        let digest = |&notices: &Notices| self.head(notices).digest.load(Relaxed);
        self.notices.iter().position(|notices| digest(notices) != self.digest)
    }

    /// Asks to be woken. Then [look](Self::look) again: either that finds the last notice, or its writer finds us among
    /// the [sleepers](Self::has_sleepers).
    pub fn fall_asleep(&self) {
        self.head(self.notices[self.rank]).sleeps.store(self.stamp, Relaxed);
        fence(SeqCst);
    }

    /// Whether any rank has done so in this exchange.
    #[inline(always)]
    pub fn has_sleepers(&self) -> bool {
        fence(SeqCst);
        self.notices.iter().any(|&notices| self.head(notices).sleeps.load(Relaxed) == self.stamp)
    }

    pub fn sleeps(&self, rank: usize) -> bool {
        self.head(self.notices[rank]).sleeps.load(Relaxed) == self.stamp
    }
}
