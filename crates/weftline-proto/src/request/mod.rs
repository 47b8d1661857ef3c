//! Requests: one record for each operation, from its posting until its user has taken its completion.
//!
//! The record is the posted receive, and then the completion, which is written in place. Records never
//! move, and the lists that they are on run through them, so nothing here copies, searches or allocates.

mod pool;
mod run;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ptr::NonNull;

use weftline_link::SpanMut;

pub(crate) use self::pool::List;
pub use self::pool::Requests;
pub(crate) use self::run::Run;
use crate::completion::{Completion, Fault, Kind, Lane, OpId, Report};
use crate::memory::Target;
use crate::peer::Peer;

/// A record of one engine's pool. It must be shown to no other engine, and so never to a user, who gets
/// an [`OpId`] instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(NonNull<Record>);

// SAFETY: it leads to its record only through the pool, which is borrowed for that.
unsafe impl Send for RequestId {}
// SAFETY: as above.
unsafe impl Sync for RequestId {}

/// How far a request has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Free,
    /// A receive in its queue, which no message has passed over.
    Posted,
    /// One that has been passed over, and is found through the index.
    Indexed,
    /// A receive that has its message, or any other operation that has not ended.
    Active,
    Complete,
}

/// The room of a receive, if that is not one piece of host memory.
#[derive(Debug)]
pub(crate) enum OtherRoom {
    Given(Target),
    /// A vector of up to this length.
    Allocated(usize),
    Many(ManyRoom),
}

/// A buffer that takes messages one after another.
#[derive(Debug)]
pub(crate) struct ManyRoom {
    pub rest: Target,
    /// It is released once fewer bytes than this remain.
    pub least: usize,
    pub is_untouched: bool,
    /// How many parts of it are in use, plus one while it is posted.
    pub users: usize,
    /// The arrival, sender and transfer of each message whose part of it is still being filled.
    pub filling: BTreeSet<(u64, Peer, u64)>,
    pub fault: Option<Fault>,
}

/// One operation.
#[repr(C, align(64))]
pub struct Record {
    /// While a receive is posted, this has its source and tag, the bits to ignore in `data`, and its room
    /// in `address` and `len`. Once it is active, `peer` is its sender and `data` that one's transfer.
    pub(crate) completion: Completion,
    /// Its neighbours on a list. The pool's free records have only a next, and the last has none.
    next: Option<RequestId>,
    previous: RequestId,
    /// Orders it among all requests, and names it to the peer.
    pub(crate) serial: u64,
    pub(crate) other_room: Option<Box<OtherRoom>>,
    /// The buffer that the operation owns, if that is one vector. The engine never looks at it.
    pub vector: Option<Vec<u8>>,
    slot: u32,
    /// The context in which a receive matches.
    pub(crate) context_id: u16,
    lane: Lane,
    pub(crate) stage: Stage,
}

const _: () = assert!(size_of::<Record>() == 128);

impl Record {
    /// Its end, once it has one.
    #[inline(always)]
    pub fn completion(&self) -> Option<&Completion> {
        (self.stage == Stage::Complete).then_some(&self.completion)
    }

    /// The name by which its user may come back to it.
    #[inline(always)]
    pub fn id(&self) -> OpId {
        OpId { serial: self.serial, slot: self.slot }
    }

    /// Whether that is its name.
    #[inline(always)]
    pub fn is(&self, op: OpId) -> bool {
        self.serial == op.serial
    }

    /// A small number that no other request has until this one is released, for tables beside the pool.
    #[inline(always)]
    pub fn slot(&self) -> usize {
        self.slot as usize
    }

    /// What it does.
    #[inline(always)]
    pub fn kind(&self) -> Kind {
        self.completion.kind
    }

    /// What will come back in its completion.
    #[inline(always)]
    pub fn label(&self) -> u32 {
        self.completion.label
    }

    /// Where its end is reported.
    #[inline(always)]
    pub fn lane(&self) -> Lane {
        self.lane
    }

    /// Its room, if that is a buffer for many messages.
    pub(crate) fn many_room(&mut self) -> Option<&mut ManyRoom> {
        if let Some(OtherRoom::Many(many)) = self.other_room.as_deref_mut() { Some(many) } else { None }
    }

    pub(crate) fn report(&self) -> Report {
        Report { context: self.completion.context, label: self.completion.label, lane: self.lane }
    }

    /// The room of a receive that is still posted, if it is one piece of host memory and holds this many bytes.
    #[inline(always)]
    pub(crate) fn room_for(&self, needed: usize) -> Option<SpanMut<'static>> {
        debug_assert!(matches!(self.stage, Stage::Posted | Stage::Indexed));
        let Completion { address, len, .. } = self.completion;
        // SAFETY: until the receive stops being posted, these are the room that it was opened with.
        let room = unsafe { SpanMut::from_raw(std::ptr::with_exposed_provenance_mut(address), len) };
        // With another kind of room, this one is empty.
        (len >= needed && (needed > 0 || self.other_room.is_none())).then_some(room)
    }
}
