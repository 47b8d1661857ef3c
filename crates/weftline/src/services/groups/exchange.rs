//! Running a group's exchanges on a [`Board`], and coming to have one.
//!
//! Forming a group waits for none of this. Once a few exchanges have gone as messages, each rank shares a segment. One
//! that has mapped all the others' says so in its messages, and the first exchange in which all say so is the last that
//! has any. If some rank never can, they go on as messages, with the same results.

use std::sync::Arc;

use weftline_collective::Exchange;
use weftline_link::{Rights, SharedMemory, SpanMut};
use weftline_proto::{Fault, Peer, RegionSpec};
use weftline_trace::is_on;

use super::board::{Board, Late};
use super::entry::Entry;
use super::run::{Blocker, Halt, Patience, span};
use crate::remote::Key;
use crate::services::messages::{Kind, post};
use crate::worker::{Core, Guard};

/// A group that has had fewer is not worth a segment.
const EXCHANGES_FOR_BOARD: u32 = 8;

/// Before it polls the links, a waiter looks so often at the board, which outlasts two switches on another core. And it
/// gives its own core to its mates so often.
pub(super) const LOOKS: u32 = 256;
pub(super) const MOST_TURNS: u32 = 8;

/// How far a group has come towards its board.
#[derive(Default)]
pub(super) struct Adoption {
    exchanges: u32,
    /// Our segment and its key, and the others' keys by rank.
    own: Option<(Arc<SharedMemory>, u64)>,
    keys: Vec<Option<u64>>,
    /// It is mapped, and the ranks have yet to agree on it.
    proposed: Option<Board>,
    /// How many others have said in this exchange that theirs is.
    pub seconds: usize,
}

impl Adoption {
    /// Whether to say so in this exchange.
    #[inline(always)]
    pub fn proposes(&self) -> bool {
        self.proposed.is_some()
    }

    pub fn note_key(&mut self, rank: usize, key: u64) {
        self.keys.resize(self.keys.len().max(rank + 1), None);
        self.keys[rank] = Some(key);
    }

    pub fn close(&mut self, core: &mut Core) {
        if let Some((_, key)) = self.own.take() {
            core.engine.revoke(&mut core.links, key);
        }
    }
}

impl Entry {
    /// An exchange has ended, which went as messages.
    #[inline(never)]
    pub(super) fn approach_board(&mut self, core: &mut Core) {
        let (adoption, size) = (&mut self.adoption, self.members.len());
        adoption.exchanges = adoption.exchanges.saturating_add(1);
        if adoption.proposes() && adoption.seconds + 1 == size {
            self.board = adoption.proposed.take();
        } else if adoption.exchanges == EXCHANGES_FOR_BOARD && !is_on() {
            // A trace would not show what goes by the board.
            self.share_segment(core);
        } else if let (Some((own, _)), false) = (&adoption.own, adoption.proposes()) {
            adoption.proposed = Board::new(own, (self.topology.rank(), size), |rank, take| {
                let key = adoption.keys.get(rank).copied().flatten();
                key.and_then(|key| core.engine.window(&mut core.links, self.members[rank].peer, key))
                    .map(take);
            });
        }
    }

    #[cold]
    fn share_segment(&mut self, core: &mut Core) {
        let (Ok(memory), Ok(key)) = (SharedMemory::new(Board::BYTES, false), Key::random()) else { return };
        let (memory, key) = (Arc::new(memory), key.to_bits());
        // SAFETY: the engine keeps the memory for as long as it uses it.
        let bytes = unsafe { SpanMut::from_raw(memory.bytes().as_ptr(), Board::BYTES) };
        let spec = RegionSpec {
            bytes,
            base: 0,
            rights: Rights::READ,
            native_atomics: false,
            backing: Some(memory.clone()),
        };
        if core.engine.register(key, spec).is_err() {
            return;
        }
        self.adoption.own = Some((memory, key));
        for rank in (0..self.members.len()).filter(|&rank| rank != self.topology.rank()) {
            core.engine.share(&mut core.links, self.members[rank].peer, key);
            self.tell_rank(core, rank, Kind::Board, key);
        }
    }

    fn tell_rank(&self, core: &mut Core, rank: usize, kind: Kind, data: u64) {
        let (peer, id): (Peer, u32) = (self.members[rank].peer, self.members[rank].id);
        if !core.has_lost(peer) {
            // If it has gone, that shows elsewhere.
            let _ = post(core, peer, kind.header(id.into()).data(data), &[]);
        }
    }

    /// The ranks whose notices the first collective waits for.
    pub(super) fn late_on_board(&self) -> impl Iterator<Item = usize> {
        let board = self.board.as_ref().filter(|_| self.progress.is_on_board);
        (0..self.members.len()).filter(move |&rank| board.is_some_and(|board| !board.has_come(rank)))
    }

    /// Writes the notice of the next collective, unless it has been.
    #[inline(always)]
    fn begin_exchange(&mut self, exchange: &Exchange) -> Option<&Board> {
        let board = self.board.as_mut()?;
        if !std::mem::replace(&mut self.progress.is_on_board, true) {
            board.write(self.done, exchange.call.digest(self.done), span(exchange.input).span());
        }
        Some(board)
    }

    /// Once every notice has come. It fails with a rank that disagrees.
    #[inline(always)]
    fn end_exchange(&self, core: &mut Core, exchange: &Exchange, wakes: bool) -> Result<(), usize> {
        let board = self.board.as_ref().expect("it has begun");
        let dissenter = board.dissenter();
        if dissenter.is_none() {
            // SAFETY: as in `span`, and the board keeps the notices mapped.
            unsafe { exchange.finish(self.members.len(), |rank, len| board.data(rank, len)) };
        }
        if wakes && board.has_sleepers() {
            self.wake_sleepers(core, board);
        }
        dissenter.map_or(Ok(()), Err)
    }

    /// Takes the first of the queue as far as it goes, on the board.
    pub(super) fn exchange(
        &mut self,
        core: &mut Core,
        exchange: &Exchange,
        patience: Patience,
    ) -> Result<(), Halt> {
        let late = self.begin_exchange(exchange).expect("the caller has seen it").watch(patience.looks);
        // One that has slept can leave it to the last to come to wake the rest.
        let wakes = !self.progress.has_slept;
        if late == Late::Mate && patience.has_turn {
            return Err(Halt::For(Blocker::Mate));
        } else if late != Late::Nobody {
            self.sleep_on_board(core)?;
        }
        self.end_exchange(core, exchange, wakes).map_err(|rank| self.suspect(core, rank, [0; 2]))
    }

    #[cold]
    fn wake_sleepers(&self, core: &mut Core, board: &Board) {
        for rank in (0..self.members.len()).filter(|&rank| rank != self.topology.rank() && board.sleeps(rank))
        {
            self.tell_rank(core, rank, Kind::Wake, 0);
        }
    }

    /// It halts, unless every notice has come after all.
    #[inline(never)]
    fn sleep_on_board(&mut self, core: &mut Core) -> Result<(), Halt> {
        self.board.iter().for_each(Board::fall_asleep);
        let lost = self.late_on_board().find(|&rank| core.has_lost(self.members[rank].peer));
        if let Some(rank) = lost {
            if core.engine.ending(self.members[rank].peer).is_some_and(|ending| !ending.orderly) {
                self.lose(core, rank, Fault::PeerFailed, self.done);
                return Err(Halt::Trouble);
            }
            // It may only have been disconnected, and a question calls it again.
            self.heard[rank].is_asked = false;
            self.ask(core, rank);
        }
        let has_slept = self.late_on_board().next().is_some();
        self.progress.has_slept = has_slept;
        if has_slept { Err(Halt::For(Blocker::Board)) } else { Ok(()) }
    }
}

impl Guard<'_> {
    /// Does an exchange with no place in the queue, if that is empty and the others come soon. Returns whether it did. If
    /// not, submit it before the lock is let go, since its notice may have been written.
    ///
    /// # Safety
    /// Its input can be read, and its output written.
    #[inline(always)]
    pub(crate) unsafe fn exchange_now(&mut self, id: u32, exchange: &Exchange) -> bool {
        let (is_free, worker) = (self.may_take_in_place() && self.may_spin(None), self.worker());
        let mut services = self.services();
        let (core, entry) = services.group(id);
        if !is_free || entry.is_busy() || entry.failure.is_some() || core.is_closed() {
            return false;
        }
        let Some(board) = entry.begin_exchange(exchange) else { return false };
        let (mut late, mut turns) = (board.watch(LOOKS), 0);
        while late == Late::Mate && turns < MOST_TURNS && worker.give_way_holding(core) {
            (late, turns) = (board.watch(LOOKS), turns + 1);
        }
        let has_ended = late == Late::Nobody && entry.end_exchange(core, exchange, true).is_ok();
        if has_ended {
            entry.count(exchange.call);
        }
        has_ended
    }
}
