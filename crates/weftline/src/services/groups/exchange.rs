//! Running a group's exchanges on its [`Board`].

use weftline_collective::Exchange;
use weftline_proto::Fault;

use super::board::{Board, Late};
use super::entry::Entry;
use super::run::{Blocker, Halt, Patience, span};
use crate::services::messages::Kind;
use crate::worker::{Core, Guard};

/// Before it polls the links, a waiter looks so often at the board, which outlasts two switches on another core. And it
/// gives its own core to its mates so often.
pub(super) const LOOKS: u32 = 256;
pub(super) const MOST_TURNS: u32 = 8;

impl Entry {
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
            unsafe {
                exchange.finish(
                    self.members.len(),
                    #[inline(always)]
                    |rank, len| board.data(rank, len),
                )
            };
        }
        if wakes && board.has_sleepers() {
            self.adoption.tell(core, (Kind::Wake, 0), |rank| board.sleeps(rank));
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
