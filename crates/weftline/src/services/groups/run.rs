//! Carrying out the plans of a group's collectives, one after another.

use weftline_collective::{Action, Block, Step};
use weftline_link::{Link, SpanMut};
use weftline_proto::{Completion, Fault, RequestId};

use super::DATA;
use super::entry::Entry;
use crate::header::{Filter, Header};
use crate::services::topics;
use crate::worker::{BLOCKING, Core};

/// Why a collective cannot take its next step.
enum Halt {
    For(RequestId),
    Trouble,
}

#[inline(always)]
fn span(block: Block) -> SpanMut<'static> {
    // SAFETY: whoever submits a job keeps its memory until it has an outcome, and by then no request is under way. The
    // scratch changes only between plans.
    unsafe { SpanMut::from_raw(block.as_ptr(), block.len) }
}

impl Entry {
    /// Does all that can be done now, unless a thread attends. Returns the request that must end first. Wait on that, or
    /// [leave](Self::leave) it.
    #[inline(never)]
    pub(super) fn advance(&mut self, core: &mut Core) -> Option<RequestId> {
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
            match self.run_first(core) {
                Ok(()) => self.finish_first(core),
                Err(Halt::For(request)) => blocker = Some(request),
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
    pub(super) fn leave(&mut self, core: &mut Core, blocker: Option<RequestId>) {
        if let Some(request) = blocker {
            core.watch(*self.watched.insert(request), self.id.into());
        }
    }

    pub(super) fn go_on(&mut self, core: &mut Core) {
        let blocker = self.advance(core);
        self.leave(core, blocker);
    }

    #[inline(always)]
    fn begin_first(&mut self) -> u32 {
        let job = &self.queue[0].job;
        if self.last.as_ref() != Some(job) {
            self.plan.write(&self.topology, self.sizes, job);
        }
        *self.progress.digest.insert(job.call.digest(self.done) as u32)
    }

    #[inline(always)]
    fn finish_first(&mut self, core: &mut Core) {
        let job = self.queue.pop_front().map(|first| first.job);
        self.spare.extend(std::mem::replace(&mut self.last, job));
        self.done += 1;
        (self.progress.digest, self.progress.next_step, self.progress.roll_call) = (None, 0, None);
        core.wake(topics::group(self.id));
    }

    #[inline(always)]
    fn run_first(&mut self, core: &mut Core) -> Result<(), Halt> {
        let digest = self.progress.digest.unwrap_or_else(|| self.begin_first());
        while let Some(&Step { action, after }) = self.plan.steps().get(self.progress.next_step) {
            self.retire(core, after, digest)?;
            let (rank, started) = match action {
                Action::Send(to, bytes) => {
                    let member = &self.members[to];
                    let header = Header::tag(u64::from(member.id) << 32 | u64::from(digest)).in_context(DATA);
                    let posted = core.send(member.peer, header, span(bytes).span().into(), false, BLOCKING);
                    (to, posted.map(|posted| core.request_of(posted)))
                }
                Action::Receive(from, room) => {
                    let any = Filter::tag(u64::from(self.id) << 32).mask(u64::MAX << 32).in_context(DATA);
                    (
                        from,
                        core.receive_into(any.peer(self.members[from].peer), span(room), BLOCKING).map(Some),
                    )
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

    /// Sees the first `count` steps to their ends.
    #[inline(always)]
    fn retire(&mut self, core: &mut Core, count: usize, digest: u32) -> Result<(), Halt> {
        while let Some(&(step, request)) = self.progress.flying.front().filter(|oldest| oldest.0 < count) {
            let requests = core.engine.requests();
            let &Completion { tag, full_len, fault, .. } =
                requests[request].completion().ok_or(Halt::For(request))?;
            requests.release(request);
            self.progress.flying.pop_front();
            match (self.plan.steps()[step].action, fault) {
                (Action::Receive(_, room), None) if tag as u32 == digest && full_len == room.len => continue,
                (Action::Receive(from, room), None | Some(Fault::Truncated)) => {
                    self.progress.suspect = Some((from, [room.len, full_len]));
                    self.ask(core, from);
                }
                (Action::Send(rank, _) | Action::Receive(rank, _), Some(fault)) => {
                    self.lose(core, rank, fault, self.done)
                }
                _ => continue,
            }
            return Err(Halt::Trouble);
        }
        Ok(())
    }
}
