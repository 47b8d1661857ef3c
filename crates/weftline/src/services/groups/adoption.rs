//! How a group comes to have a [`Board`].
//!
//! Forming a group waits for none of this. Once a few exchanges have gone as messages, each rank shares a segment. One
//! that has mapped all the others' says so in its messages, and the first exchange in which all say so is the last that
//! has any. If some rank never can, they go on as messages, with the same results.

use std::sync::Arc;

use weftline_link::{Rights, SharedMemory, SpanMut};
use weftline_proto::{Peer, RegionSpec};
use weftline_trace::is_on;

use super::board::{Board, Segment};
use crate::remote::Key;
use crate::services::messages::{Kind, post};
use crate::worker::Core;

/// A group that has had fewer is not worth a segment.
const EXCHANGES_FOR_BOARD: u32 = 8;

struct Other {
    rank: usize,
    peer: Peer,
    /// Its number for the group, and the key of its segment.
    id: u32,
    key: Option<u64>,
}

pub(super) struct Adoption {
    rank: usize,
    /// None, if the group can have no board.
    others: Vec<Other>,
    exchanges: u32,
    /// Our segment and its key.
    own: Option<(Arc<SharedMemory>, u64)>,
    /// It is mapped, and the ranks have yet to agree on it.
    proposed: Option<Board>,
    /// How many others have said in this collective that theirs is.
    pub seconds: usize,
}

impl Adoption {
    /// Each of the `ranks` is a peer and its number for the group.
    pub fn new(own_rank: usize, ranks: impl Iterator<Item = (Peer, u32)>) -> Self {
        let others = ranks.enumerate().filter(|(rank, _)| *rank != own_rank);
        let others = others.map(|(rank, (peer, id))| Other { rank, peer, id, key: None }).collect();
        Self { rank: own_rank, others, exchanges: 0, own: None, proposed: None, seconds: 0 }
    }

    /// Whether to say that it is mapped.
    #[inline(always)]
    pub fn proposes(&self) -> bool {
        self.proposed.is_some()
    }

    pub fn note_key(&mut self, peer: Peer, key: u64) {
        self.others.iter_mut().filter(|other| other.peer == peer).for_each(|other| other.key = Some(key));
    }

    /// An exchange has ended, which went as messages. Returns the board, if the next goes by that.
    #[inline(never)]
    pub fn after_exchange(&mut self, core: &mut Core) -> Option<Board> {
        self.exchanges = self.exchanges.saturating_add(1);
        if self.proposes() {
            return self.proposed.take_if(|_| self.seconds == self.others.len());
        } else if let Some((own, _)) = &self.own {
            let segment = |other: &Other| {
                Segment::of(other.rank, core.engine.window(&mut core.links, other.peer, other.key?)?)
            };
            let segments: Option<_> = self.others.iter().map(segment).collect();
            self.proposed = segments.map(|segments| Board::new(self.rank, own.clone(), segments));
        } else if self.exchanges == EXCHANGES_FOR_BOARD && !self.others.is_empty() && !is_on() {
            // A trace would not show what goes by the board.
            self.own = self.share_segment(core);
        }
        None
    }

    #[cold]
    fn share_segment(&self, core: &mut Core) -> Option<(Arc<SharedMemory>, u64)> {
        let (memory, key) =
            (Arc::new(SharedMemory::new(Board::BYTES, false).ok()?), Key::random().ok()?.to_bits());
        // SAFETY: the engine keeps the memory for as long as it uses it.
        let bytes = unsafe { SpanMut::from_raw(memory.bytes().as_ptr(), Board::BYTES) };
        let spec = RegionSpec {
            is_writable: false,
            bytes,
            base: 0,
            rights: Rights::READ,
            native_atomics: false,
            is_counted: false,
            backing: Some(memory.clone()),
        };
        core.engine.register(key, spec).ok()?;
        self.others.iter().for_each(|other| core.engine.share(&mut core.links, other.peer, key));
        self.tell(core, (Kind::Board, key), |_| true);
        Some((memory, key))
    }

    /// Sends a word to the other ranks that are `chosen`. If one has gone, that shows elsewhere.
    #[cold]
    pub fn tell(&self, core: &mut Core, (kind, data): (Kind, u64), chosen: impl Fn(usize) -> bool) {
        for other in self.others.iter().filter(|other| chosen(other.rank)) {
            if !core.has_lost(other.peer) {
                let _ = post(core, other.peer, kind.header(other.id.into()).data(data), &[]);
            }
        }
    }

    pub fn close(&mut self, core: &mut Core) {
        if let Some((_, key)) = self.own.take() {
            core.engine.revoke(&mut core.links, [key]);
        }
    }
}
