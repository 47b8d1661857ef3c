//! One group: its ranks, its queue of collectives, and its end.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weftline_collective::{Call, Datatype, Job, Kind, Plan, Reduction, Sizes, Topology};
use weftline_proto::{Peer, RequestId};
use weftline_trace::hook::{self, OTHER_ERROR, Origin};
use weftline_trace::{Op, is_on};

use super::adoption::Adoption;
use super::board::{Board, Late};
use super::crowd::Crowd;
use super::failure::Failure;
use crate::error::{Error, GroupFault, Result};
use crate::services::{messages, topics};
use crate::worker::{Company, Core, Timer};

/// Set in the number of a group's timer, and in no call's.
pub const TIMERS: u64 = 1 << 63;
/// A collective that has not moved between two of these is looked into.
pub(super) const TICK: Duration = Duration::from_millis(400);

/// A rank, as this endpoint reaches it.
#[derive(Clone, Debug)]
pub struct Member {
    pub peer: Peer,
    /// The number that it has given the group.
    pub id: u32,
    /// For people.
    pub name: Box<str>,
    /// Its rank in the job, and its host.
    pub origin: u32,
    pub host: Box<str>,
}

pub(super) struct Queued {
    pub job: Job,
    /// With the timeout that it came of.
    pub deadline: Option<(Instant, Duration)>,
    /// When it was submitted, as the engine's serial and by a trace's clock.
    pub serial: u64,
    pub traced: Option<Origin>,
}

impl Queued {
    /// It has ended.
    #[inline(always)]
    pub fn trace(&self, core: &Core, number: u64, error: u64) {
        if let Some(origin) = self.traced {
            let name = self.job.call.kind.name().as_bytes();
            hook::record_text(Op::Collective, origin, hook::now(), [core.name, number, error], name);
        }
    }
}

/// How far the first of the queue has come.
#[derive(Default)]
pub(super) struct Progress {
    /// What the tags of its messages end in, once it has begun.
    pub digest: Option<u32>,
    pub next_step: usize,
    /// The steps that are under way, oldest first.
    pub flying: VecDeque<(usize, RequestId)>,
    /// Its notice has been written, and it has asked to be woken.
    pub is_on_board: bool,
    pub has_slept: bool,
    /// The rank whose message was not what it should be, and the lengths expected and sent.
    pub suspect: Option<(usize, [usize; 2])>,
    /// Its time has run out, and the ranks have until then to say whether they have arrived.
    pub roll_call: Option<Instant>,
    /// How often it has been looked into.
    pub looks: u32,
}

/// What a rank has said when asked about a collective.
#[derive(Clone, Copy, Default)]
pub(super) struct Heard {
    pub is_asked: bool,
    /// How many it is known to have started.
    pub started: u64,
}

pub(crate) struct Entry {
    pub(super) id: u32,
    pub(super) members: Arc<[Member]>,
    /// The ranks, in the order of their peers.
    by_peer: Box<[u32]>,
    pub(super) topology: Topology,
    pub(super) sizes: Sizes,
    /// How many collectives have ended well, which is the number of the first in the queue.
    pub(super) done: u64,
    pub(super) queue: VecDeque<Box<Queued>>,
    /// The one before, which a slower rank may ask about.
    pub(super) last: Option<Call>,
    #[expect(clippy::vec_box, reason = "they move to the queue and back")]
    pub(super) spare: Vec<Box<Queued>>,
    pub(super) crowd: Crowd,
    pub(super) board: Option<Board>,
    pub(super) adoption: Adoption,
    pub(super) plan: Plan,
    pub(super) progress: Progress,
    /// A thread waits on the oldest request, and so only that one may release any.
    pub(super) is_attended: bool,
    pub(super) watched: Option<RequestId>,
    pub(super) alarm: Option<Instant>,
    /// Where it stood at the last tick.
    pub(super) seen: (u64, usize, usize),
    pub(super) heard: Vec<Heard>,
    pub(super) failure: Option<Failure>,
    has_told: bool,
}

impl Entry {
    pub(super) fn new(members: Arc<[Member]>, topology: Topology) -> Self {
        let on_board = if topology.suits_exchanges() { &members[..] } else { &[] };
        let mut by_peer = Box::from_iter(0..members.len() as u32);
        by_peer.sort_by_key(|&rank| members[rank as usize].peer);
        Self {
            by_peer,
            adoption: Adoption::new(topology.rank(), on_board.iter().map(|member| (member.peer, member.id))),
            id: members[topology.rank()].id,
            heard: vec![Heard::default(); members.len()],
            crowd: Crowd::new(members.len()),
            members,
            sizes: Sizes::of(&topology),
            topology,
            done: 0,
            queue: VecDeque::new(),
            last: None,
            spare: Vec::new(),
            board: None,
            plan: Plan::default(),
            progress: Progress::default(),
            is_attended: false,
            watched: None,
            alarm: None,
            seen: (u64::MAX, 0, 0),
            failure: None,
            has_told: false,
        }
    }

    pub(super) fn rank_of(&self, peer: Peer) -> Option<usize> {
        let place = self.by_peer.binary_search_by_key(&peer, |&rank| self.members[rank as usize].peer);
        Some(self.by_peer[place.ok()?] as usize)
    }

    /// Whom a wait is for.
    pub(super) fn company(&self) -> Company {
        match &self.board {
            Some(board) if self.progress.is_on_board && board.look() == Late::Mate => Company::OnThisCore,
            _ => self.crowd.company(),
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Whether the failure has caught up with this rank.
    #[inline(always)]
    pub(super) fn has_failed(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.from <= self.done)
    }

    #[inline(always)]
    pub(super) fn outcome(&self, core: &Core, number: u64) -> Option<Result<()>> {
        #[cold]
        fn error(core: &Core, failure: &Failure) -> Error {
            if core.is_closed() { Error::Closed } else { failure.clone().into() }
        }
        if number < self.done {
            return Some(Ok(()));
        }
        self.failure.as_ref().filter(|_| self.has_failed()).map(|failure| Err(error(core, failure)))
    }

    #[inline(always)]
    pub(super) fn submit(
        &mut self,
        core: &mut Core,
        timeout: Option<Duration>,
        fill: impl FnOnce(&mut Job) -> Result<()>,
    ) -> Result<u64> {
        let blank = || Job::new(Call::new(Kind::Barrier, Datatype::U8, Reduction::Sum, 0));
        let mut queued = self
            .spare
            .pop()
            .unwrap_or_else(|| Box::new(Queued { job: blank(), deadline: None, serial: 0, traced: None }));
        fill(&mut queued.job)?;
        let deadline = timeout.and_then(|timeout| Some((Instant::now().checked_add(timeout)?, timeout)));
        queued.deadline = deadline;
        (queued.serial, queued.traced) = (core.engine.requests().next_serial(), is_on().then(Origin::now));
        self.queue.push_back(queued);
        if self.alarm.is_none_or(|alarm| deadline.is_some_and(|deadline| deadline.0 < alarm)) {
            self.set_alarm(core);
        }
        Ok(self.done + self.queue.len() as u64 - 1)
    }

    #[cold]
    pub(super) fn set_alarm(&mut self, core: &mut Core) {
        self.cancel_alarm(core);
        let end = self.progress.roll_call.or(self.queue.front().and_then(|first| Some(first.deadline?.0)));
        let at = end.into_iter().fold(Instant::now() + TICK, Instant::min);
        core.set_timer(*self.alarm.insert(at), Timer::Service(TIMERS | u64::from(self.id)));
    }

    fn cancel_alarm(&mut self, core: &mut Core) {
        if let Some(at) = self.alarm.take() {
            core.cancel_timer(at, Timer::Service(TIMERS | u64::from(self.id)));
        }
    }

    /// Takes up a failure, unless an earlier one is known. Returns whether it did.
    pub(super) fn note_failure(&mut self, core: &mut Core, failure: Failure) -> bool {
        let is_new =
            !self.has_failed() && self.failure.as_ref().is_none_or(|known| failure.from < known.from);
        if is_new {
            (self.failure, self.has_told) = (Some(failure), false);
        }
        if self.has_failed() {
            for &(_, request) in &self.progress.flying {
                let op = core.engine.requests()[request].id();
                core.engine.abandon(&mut core.links, op);
            }
            core.disturb();
            core.wake(topics::group(self.id));
        }
        is_new
    }

    /// This rank has found the failure, and tells all the others.
    #[cold]
    pub(super) fn fail(&mut self, core: &mut Core, failure: Failure) {
        let (fault, reason) = (failure.fault, failure.reason.clone());
        if self.note_failure(core, failure) {
            if fault != GroupFault::Aborted {
                weftline_trace::log_later!(WARN, "a group has failed: {reason}");
            }
            self.tell(core, |core, peer| core.engine.ending(peer).is_none() || !core.has_lost(peer));
            self.has_told = self.has_failed();
        }
    }

    fn tell(&self, core: &mut Core, is_told: impl Fn(&Core, Peer) -> bool) {
        let Some(bytes) = self.failure.as_ref().map(Failure::encode) else { return };
        for (rank, member) in self.members.iter().enumerate() {
            if rank != self.topology.rank() && is_told(core, member.peer) {
                // One that cannot be told has no need to know.
                let _ =
                    messages::post(core, member.peer, messages::Kind::Abort.header(member.id.into()), &bytes);
            }
        }
    }

    pub(super) fn give_up(&mut self, core: &mut Core, why: &str) {
        let rank = self.topology.rank();
        let reason = format!("{} {why}", self.members[rank].name);
        self.fail(core, Failure { from: self.done, fault: GroupFault::Aborted, ranks: vec![rank], reason });
    }

    /// Lets go of all that a group which has failed still holds.
    #[cold]
    pub(super) fn wind_up(&mut self, core: &mut Core) {
        for (_, request) in self.progress.flying.drain(..) {
            core.stop(request);
            core.engine.requests().release(request);
        }
        for (ahead, queued) in self.queue.drain(..).enumerate() {
            queued.trace(core, self.done + ahead as u64 + 1, OTHER_ERROR);
        }
        self.cancel_alarm(core);
        if !std::mem::replace(&mut self.has_told, true) {
            // It follows the last of our data, which they can then drop.
            self.tell(core, |core, peer| !core.has_lost(peer));
        }
        super::drain(core, crate::limits::contexts::COLLECTIVES, self.id);
        core.wake(topics::group(self.id));
    }

    pub(super) fn close(&mut self, core: &mut Core) {
        if self.is_busy() {
            self.give_up(core, "left the group with a collective under way");
            self.wind_up(core);
        }
        self.cancel_alarm(core);
        self.adoption.close(core);
    }
}
