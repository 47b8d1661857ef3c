//! What lies where in the segment that a pair of endpoints shares, and in a doorbell's.

use std::io;
use std::ptr::NonNull;
use weftline_sys::descriptor::OwnedFd;

use weftline_sys::memory::SharedMapping;

use super::bulk::AREA_BYTES;
use super::doorbell::Doorbell;
use super::ring::{Duplex, Layout, RING_WORDS, SLOT_WORDS};
use crate::SpanMut;
use crate::sync::AtomicU64;

/// Two cache lines, since processors fetch them in pairs.
#[repr(C, align(128))]
pub(super) struct Line<T>(T);

impl<T> std::ops::Deref for Line<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// What a direction's reader is done with.
#[repr(C)]
pub(super) struct Consumed {
    ring_bytes: AtomicU64,
    pub bulk_bytes: AtomicU64,
}

/// Written seldom by a direction's reader, and read often by its writer.
#[repr(C)]
pub(super) struct Advice {
    /// Nonzero while the reader polls this ring.
    pub polled: AtomicU64,
    /// Nonzero while the reader would rather fetch than have bytes pushed at it.
    pub fetch: AtomicU64,
}

/// Written seldom by a direction's writer.
#[repr(C)]
pub(super) struct WriterState {
    /// Nonzero if it sleeps until there is room.
    pub wants_room: AtomicU64,
    /// What copying into the bulk area costs it, in nanoseconds a MiB.
    pub copy_cost: AtomicU64,
    /// Nonzero once it has closed the path.
    pub has_left: AtomicU64,
}

/// The control words of one direction.
#[repr(C)]
pub(super) struct Lane {
    pub consumed: Line<Consumed>,
    pub advice: Line<Advice>,
    pub writer: Line<WriterState>,
    /// How the reader's latest [grant](super::grant) stands.
    pub grant: Line<AtomicU64>,
}

#[repr(C, align(4096))]
struct Pages<T>(T);

#[repr(C)]
struct Contents {
    reply_slot: Line<[AtomicU64; SLOT_WORDS]>,
    lanes: [Lane; 2],
    rings: [Pages<[AtomicU64; RING_WORDS]>; 2],
    bulk: [Pages<[u8; AREA_BYTES]>; 2],
}

/// One side's view of a pair's segment. Side 0 made it.
pub(super) struct Segment {
    pub duplex: Duplex,
    /// The lanes and bulk areas that this side writes and reads, in that order.
    lanes: [NonNull<Lane>; 2],
    bulk: [NonNull<u8>; 2],
    _mapping: SharedMapping,
}

// SAFETY: the pointers lead into the mapping, which any thread may use.
unsafe impl Send for Segment {}

/// A segment's parts, borrowed apart.
pub(super) struct Parts<'a> {
    pub duplex: &'a mut Duplex,
    pub outgoing: &'a Lane,
    pub incoming: &'a Lane,
    pub outgoing_bulk: SpanMut<'a>,
    pub incoming_bulk: SpanMut<'a>,
}

/// The words of the grants for the bytes that this side sends, and for those that it receives.
pub(super) struct GrantWords<'a> {
    pub outgoing: &'a AtomicU64,
    pub incoming: &'a AtomicU64,
}

impl Segment {
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let (mapping, file) = SharedMapping::create("weftline-pair", size_of::<Contents>(), true)?;
        Ok((Self::over(mapping, 0), file))
    }

    pub fn open(file: &OwnedFd) -> io::Result<Self> {
        Ok(Self::over(SharedMapping::open(file, size_of::<Contents>(), true)?, 1))
    }

    fn over(mapping: SharedMapping, side: usize) -> Self {
        use std::mem::offset_of;
        let lane = |side: usize| offset_of!(Contents, lanes) + side * size_of::<Lane>();
        let ring =
            |side: usize| offset_of!(Contents, rings) + side * size_of::<Pages<[AtomicU64; RING_WORDS]>>();
        let layout = Layout {
            rings: [0, 1].map(|side| mapping.at(ring(side))),
            consumed: [0, 1].map(|side| mapping.at(lane(side) + offset_of!(Lane, consumed))),
            reply_slot: mapping.at(offset_of!(Contents, reply_slot)),
        };
        Self {
            // SAFETY: the parts are fields of `Contents`, and the mapping is dropped with the duplex.
            duplex: unsafe { Duplex::new(layout, side, 0) },
            lanes: [side, 1 - side].map(|side| mapping.at(lane(side))),
            bulk: [side, 1 - side].map(|side| mapping.at(offset_of!(Contents, bulk) + side * AREA_BYTES)),
            _mapping: mapping,
        }
    }

    pub fn grant_words(&self) -> GrantWords<'_> {
        // SAFETY: a lane is all atomics, inside the mapping, which the borrow keeps.
        let [outgoing, incoming] = self.lanes.map(|lane| &*unsafe { lane.as_ref() }.grant);
        GrantWords { outgoing, incoming }
    }

    #[inline(always)]
    pub fn parts(&mut self) -> Parts<'_> {
        // SAFETY: as above.
        let [outgoing, incoming] = self.lanes.map(|lane| unsafe { lane.as_ref() });
        // SAFETY: so is each bulk area, and no reference to its bytes is ever made.
        let [outgoing_bulk, incoming_bulk] =
            self.bulk.map(|at| unsafe { SpanMut::from_raw(at.as_ptr(), AREA_BYTES) });
        Parts { duplex: &mut self.duplex, outgoing, incoming, outgoing_bulk, incoming_bulk }
    }
}

/// A doorbell in a segment of its own.
pub(super) struct MappedDoorbell(SharedMapping);

impl MappedDoorbell {
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        SharedMapping::create("weftline-doorbell", size_of::<Doorbell>(), true)
            .map(|(mapping, file)| (Self(mapping), file))
    }

    /// One that nobody can ring.
    pub fn private() -> io::Result<Self> {
        SharedMapping::private(size_of::<Doorbell>()).map(Self)
    }

    pub fn open(file: &OwnedFd) -> io::Result<Self> {
        SharedMapping::open(file, size_of::<Doorbell>(), true).map(Self)
    }
}

impl std::ops::Deref for MappedDoorbell {
    type Target = Doorbell;

    #[inline(always)]
    fn deref(&self) -> &Doorbell {
        // SAFETY: the mapping is one doorbell, which is all atomics.
        unsafe { self.0.at(0).as_ref() }
    }
}
