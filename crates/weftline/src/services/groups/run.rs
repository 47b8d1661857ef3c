//! Carrying out the plans of a group's collectives, one after another.

use weftline_collective::{Action, Block, Call, Exchange, Step};
use weftline_link::{Answer, InPlace, Link, Reach, SpanMut};
use weftline_proto::{Completion, Envelope, Fault, Peer, RequestId};

use super::entry::Entry;
use crate::header::{Filter, Header};
use crate::limits::contexts::COLLECTIVES;
use crate::services::topics;
use crate::worker::{BLOCKING, Core};

/// A shorter message is not worth combining where it lies.
const LEAST_LENT: usize = 4096;

/// How the caller of [`Entry::advance`] can wait.
#[derive(Clone, Copy, Default)]
pub(super) struct Patience {
    /// With any, messages may be taken with no poll, and looked for so often.
    pub spins: Option<u32>,
    /// How often to look at the board.
    pub looks: u32,
    /// It will give its core to a [mate](Blocker::Mate).
    pub has_turn: bool,
}

/// What a collective needs before its next step.
#[derive(Clone, Copy)]
pub(super) enum Blocker {
    Request(RequestId),
    /// A notice on the board. The last rank to write one wakes this.
    Board,
    /// The notice of a rank that needs this core. Nobody wakes this.
    Mate,
}

/// Why a collective cannot take its next step.
pub(super) enum Halt {
    For(Blocker),
    Trouble,
}

#[inline(always)]
pub(super) fn span(block: Block) -> SpanMut<'static> {
    // SAFETY: whoever submits a job keeps its memory until it has an outcome, and by then no request is under way. The
    // scratch changes only between plans.
    unsafe { SpanMut::from_raw(block.as_ptr(), block.len) }
}

/// Starts a send. Up to `most_whole` bytes go as one frame if the link has room, which spares both ranks a round trip.
#[inline(always)]
fn send(
    core: &mut Core,
    to: Peer,
    header: Header,
    bytes: Block,
    most_whole: usize,
) -> Result<Option<RequestId>, Fault> {
    let bytes = span(bytes).span();
    if bytes.len() > Reach::Frame as usize && bytes.len() <= most_whole && core.send_long(to, header, bytes) {
        return Ok(None);
    }
    core.send(to, header, bytes.into(), false, BLOCKING).map(|posted| core.request_of(posted))
}

/// Takes a short message where it lies, if it has come or does within some `spins`.
#[inline(always)]
fn take(core: &mut Core, from: Filter, room: Block, spins: Option<u32>) -> Option<Envelope> {
    let spins = spins.filter(|_| room.len <= Reach::Frame as usize)?;
    let wanted = (COLLECTIVES, from.pattern(), span(room));
    let taken = core.engine.take_next(
        Reach::Frame,
        &mut core.links,
        wanted,
        #[inline(always)]
        |frames| _ = frames.wait(spins, Answer::CROSSING, || ()),
    );
    if core.engine.is_alert() {
        core.disturb();
    }
    taken
}

impl Entry {
    /// Does all that can be done now, unless a thread attends. Wait for what it returns, or [leave](Self::leave) that.
    #[inline(never)]
    pub(super) fn advance(&mut self, core: &mut Core, patience: Patience) -> Option<Blocker> {
        if self.is_attended {
            return None;
        } else if let Some(request) = self.watched.take() {
            core.unwatch(request);
        }
        let mut blocker = None;
        while !(self.has_failed()
            || self.queue.is_empty()
            || self.progress.suspect.is_some()
            || blocker.is_some())
        {
            match self.run_first(core, patience) {
                Ok(()) => self.finish_first(core),
                Err(Halt::For(next)) => blocker = Some(next),
                Err(Halt::Trouble) => {}
            }
        }
        if self.has_failed() {
            self.wind_up(core);
        }
        if core.links.holds_frames() {
            core.links.flush();
        }
        blocker
    }

    /// Has whoever makes progress go on from here.
    #[inline(always)]
    pub(super) fn leave(&mut self, core: &mut Core, blocker: Option<Blocker>) {
        match blocker {
            Some(Blocker::Request(request)) => core.watch(*self.watched.insert(request), self.id.into()),
            Some(Blocker::Mate) => self.go_on(core),
            Some(Blocker::Board) | None => {}
        }
    }

    pub(super) fn go_on(&mut self, core: &mut Core) {
        let blocker = self.advance(core, Patience::default());
        self.leave(core, blocker);
    }

    #[inline(always)]
    fn begin_first(&mut self) -> u32 {
        let job = &self.queue[0].job;
        self.plan.turn_to(&self.topology, self.sizes, job);
        self.adoption.seconds = 0;
        *self.progress.digest.insert(job.call.digest(self.done) as u32)
    }

    #[inline(always)]
    fn finish_first(&mut self, core: &mut Core) {
        if let Some(first) = self.queue.pop_front() {
            self.count(first.job.call);
            first.trace(core, self.done, 0);
            self.spare.push(first);
        }
        (self.progress.digest, self.progress.next_step, self.progress.roll_call) = (None, 0, None);
        core.wake(topics::group(self.id));
    }

    /// A collective has ended well.
    #[inline(always)]
    pub(super) fn count(&mut self, call: Call) {
        (self.last, self.done) = (Some(call), self.done + 1);
        (self.progress.is_on_board, self.progress.has_slept) = (false, false);
    }

    #[inline(always)]
    fn run_first(&mut self, core: &mut Core, patience: Patience) -> Result<(), Halt> {
        let exchange = Exchange::of(&self.queue[0].job);
        if let (Some(exchange), Some(_)) = (&exchange, &self.board) {
            return self.exchange(core, exchange, patience);
        }
        self.run_steps(core, patience.spins)?;
        if exchange.is_some() {
            self.board = self.adoption.after_exchange(core);
        }
        Ok(())
    }

    #[inline(always)]
    fn run_steps(&mut self, core: &mut Core, spins: Option<u32>) -> Result<(), Halt> {
        let digest = self.progress.digest.unwrap_or_else(|| self.begin_first());
        self.crowd.find_own_core(core);
        while let Some(&Step { action, after }) = self.plan.steps().get(self.progress.next_step) {
            self.retire(core, after, digest)?;
            let (rank, started) = match action {
                Action::Send(to, bytes) => {
                    let member = &self.members[to];
                    let header =
                        Header::tag(u64::from(member.id) << 32 | u64::from(digest)).in_context(COLLECTIVES);
                    // With more ranks, such a frame often comes before its receive, and is copied twice. That pays
                    // only where every send goes so.
                    let most_whole = if self.members.len() == 2 { self.sizes.piece } else { 0 };
                    let header = self.crowd.sign(header, self.adoption.proposes());
                    (to, send(core, member.peer, header, bytes, most_whole))
                }
                Action::Receive(from, room) => {
                    let any =
                        Filter::tag(u64::from(self.id) << 32).mask(u64::MAX << 32).in_context(COLLECTIVES);
                    let filter = any.peer(self.members[from].peer);
                    if self.combine_in_place(core, (from, filter, room), digest, spins)? {
                        (from, Ok(None))
                    } else if let Some(Envelope { tag, len, data, .. }) = take(core, filter, room, spins) {
                        self.note_data(from, data);
                        self.check(core, (from, room), (tag as u32 == digest, len))?;
                        (from, Ok(None))
                    } else {
                        (from, core.receive_into(filter, span(room), BLOCKING).map(Some))
                    }
                }
                Action::Local(local) => {
                    // SAFETY: as in `span`, and every step that uses the same bytes is over.
                    unsafe { local.run() };
                    (0, Ok(None))
                }
            };
            match started {
                Ok(request) => {
                    self.progress.flying.extend(request.map(|request| (self.progress.next_step, request)))
                }
                Err(fault) => {
                    self.lose(core, rank, fault, self.done);
                    return Err(Halt::Trouble);
                }
            }
            self.progress.next_step += 1;
        }
        self.retire(core, usize::MAX, digest)
    }

    /// Does a receive and the step that combines its bytes at once, where those lie in the link. Returns whether it could.
    #[inline(always)]
    fn combine_in_place(
        &mut self,
        core: &mut Core,
        (from, filter, room): (usize, Filter, Block),
        digest: u32,
        spins: Option<u32>,
    ) -> Result<bool, Halt> {
        let step = self.progress.next_step;
        let is_ready = room.len >= LEAST_LENT && self.progress.flying.is_empty();
        let Some(spins) = spins.filter(|_| is_ready && self.plan.sole_reader(step, 0).is_some()) else {
            return Ok(false);
        };
        // The peer is copying it in meanwhile.
        let spins = spins * (1 + (room.len / LEAST_LENT).min(16) as u32);
        let wait = |frames: &mut InPlace<'_>| _ = frames.wait(spins, Answer::CROSSING, || ());
        let Some((Envelope { tag, len, data, .. }, bytes)) =
            core.engine.borrow_wanted(&mut core.links, (COLLECTIVES, filter.pattern(), room.len), wait)
        else {
            return Ok(false);
        };
        let is_ours = tag as u32 == digest;
        if let Some(combine) = self.plan.sole_reader(step, bytes.expose_provenance()).filter(|_| is_ours) {
            // SAFETY: as in `span`. No step is under way, and the loan has not ended.
            unsafe { combine.run() };
            self.progress.next_step += 1;
        }
        core.links.end_loan();
        self.note_data(from, data);
        self.check(core, (from, room), (is_ours, len)).map(|()| true)
    }

    /// Sees the first `count` steps to their ends.
    #[inline(always)]
    fn retire(&mut self, core: &mut Core, count: usize, digest: u32) -> Result<(), Halt> {
        while let Some(&(step, request)) = self.progress.flying.front().filter(|oldest| oldest.0 < count) {
            let requests = core.engine.requests();
            let &Completion { tag, full_len, fault, data, has_data, .. } =
                requests[request].completion().ok_or(Halt::For(Blocker::Request(request)))?;
            requests.release(request);
            self.progress.flying.pop_front();
            match (self.plan.steps()[step].action, fault) {
                (Action::Receive(from, room), None | Some(Fault::Truncated)) => {
                    self.note_data(from, has_data.then_some(data));
                    self.check(core, (from, room), (tag as u32 == digest, full_len))?
                }
                (Action::Send(rank, _) | Action::Receive(rank, _), Some(fault)) => {
                    self.lose(core, rank, fault, self.done);
                    return Err(Halt::Trouble);
                }
                _ => {}
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn note_data(&mut self, from: usize, data: Option<u64>) {
        self.adoption.seconds += usize::from(self.crowd.note(from, data));
    }

    /// Asks a rank what it has called, if its message is of another call or length.
    #[inline(always)]
    fn check(
        &mut self,
        core: &mut Core,
        (from, room): (usize, Block),
        (is_ours, len): (bool, usize),
    ) -> Result<(), Halt> {
        if is_ours && len == room.len {
            return Ok(());
        }
        Err(self.suspect(core, from, [room.len, len]))
    }

    #[cold]
    pub(super) fn suspect(&mut self, core: &mut Core, from: usize, lens: [usize; 2]) -> Halt {
        self.progress.suspect = Some((from, lens));
        self.ask(core, from);
        Halt::Trouble
    }
}
