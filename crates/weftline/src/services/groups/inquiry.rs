//! Finding out why a collective is stuck, or has had a wrong message: by asking ranks what they have called.
//!
//! Their progress threads answer, so a rank that computes is told apart from one that has died.

use std::time::{Duration, Instant};

use weftline_collective::{Action, Call, Datatype, Kind, Reduction};
use weftline_proto::{Fault, Peer};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use super::entry::Entry;
use super::failure::{Failure, list};
use crate::error::{Error, GroupFault};
use crate::services::messages::{self, post};
use crate::worker::Core;

/// How long ranks have to say whether they have arrived, once a collective's time has run out.
const ROLL_CALL: Duration = Duration::from_millis(500);
/// A rank that has arrived only waits too, and is asked again at one look in this many, in case it has left.
const LOOKS_TO_ASK_AGAIN: u32 = 6;

#[derive(Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u64)]
enum Standing {
    Absent,
    /// It has made the call that comes with this.
    Arrived,
    /// It has gone further, or the group has failed there.
    Past,
    /// It has dropped the group.
    Left,
}

/// What a rank knows of the collective with a number.
#[derive(TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Answer {
    number: u64,
    standing: Standing,
    call: Call,
}

impl Answer {
    fn without_call(number: u64, standing: Standing) -> Self {
        Self { number, standing, call: Call::new(Kind::Barrier, Datatype::U8, Reduction::Sum, 0) }
    }

    pub fn without_group(number: u64, is_forming: bool) -> Self {
        Self::without_call(number, if is_forming { Standing::Absent } else { Standing::Left })
    }

    pub fn send(&self, core: &mut Core, to: Peer, id: u64) {
        let _ = post(core, to, messages::Kind::Tell.header(messages::id_of(id)), self.as_bytes());
    }
}

impl Entry {
    fn name(&self, rank: usize) -> &str {
        &self.members[rank].name
    }

    pub(super) fn answer(&self, number: u64) -> Answer {
        let call = match number.checked_sub(self.done) {
            Some(ahead) => self.queue.get(ahead as usize).map(|queued| queued.job.call),
            None => self.last.filter(|_| number + 1 == self.done),
        };
        match call {
            Some(call) => Answer { number, standing: Standing::Arrived, call },
            None if number < self.done || self.has_failed() => Answer::without_call(number, Standing::Past),
            None => Answer::without_call(number, Standing::Absent),
        }
    }

    /// A rank has only one question at a time, so that one which is stopped does not pile them up.
    #[cold]
    pub(super) fn ask(&mut self, core: &mut Core, rank: usize) {
        if rank != self.topology.rank() && !std::mem::replace(&mut self.heard[rank].is_asked, true) {
            let header = messages::Kind::Ask.header(self.members[rank].id.into()).data(self.id.into());
            let _ = post(core, self.members[rank].peer, header, &self.done.to_le_bytes());
        }
    }

    pub(super) fn on_answer(&mut self, core: &mut Core, peer: Peer, bytes: &[u8]) {
        let (Some(rank), Ok(answer)) = (self.rank_of(peer), Answer::try_read_from_bytes(bytes)) else {
            return;
        };
        self.heard[rank].is_asked = false;
        let Some(own) = self.queue.front().map(|first| first.job.call) else { return };
        let suspect = self.progress.suspect.filter(|suspect| suspect.0 == rank);
        if answer.number != self.done {
            if suspect.is_some() || self.progress.roll_call.is_some() {
                self.ask(core, rank);
            }
            return;
        }
        let theirs = (answer.standing == Standing::Arrived).then_some(answer.call);
        if theirs.is_some_and(|theirs| theirs.digest(0) != own.digest(0)) || suspect.is_some() {
            return self.disagree(core, rank, own, theirs);
        }
        // Whatever it had sent has come before this answer.
        let is_missed = |(awaited, request)| awaited == rank && !core.is_complete(request);
        let is_needed = self.awaited().any(is_missed) || self.late_on_board().any(|late| late == rank);
        if answer.standing == Standing::Left && is_needed {
            let reason = format!("{} has left the group, and {own} needs it", self.name(rank));
            return self
                .fail(core, Failure { from: self.done, fault: GroupFault::Lost, ranks: vec![rank], reason });
        }
        if answer.standing != Standing::Absent {
            self.heard[rank].started = self.done + 1;
        }
        if self.progress.roll_call.is_some() && self.heard.iter().all(|heard| !heard.is_asked) {
            self.time_out(core);
        }
    }

    fn disagree(&mut self, core: &mut Core, rank: usize, own: Call, theirs: Option<Call>) {
        let (us, them) = (self.name(self.topology.rank()), self.name(rank));
        let other = theirs.map_or("something else".into(), |call| call.to_string());
        let mut reason = format!(
            "in collective {} of the group, {us} called {own} and {them} called {other}",
            self.done + 1
        );
        match (theirs.map(|theirs| theirs.digest(0) == own.digest(0)), self.progress.suspect) {
            (Some(true), Some((_, [expected, sent]))) => {
                reason +=
                    &format!("; the first expected {expected} bytes from the second, which sent {sent}");
            }
            _ if other == own.to_string() => reason += ", with other counts for the ranks",
            _ => {}
        }
        let mut ranks = vec![self.topology.rank(), rank];
        ranks.sort_unstable();
        self.fail(core, Failure { from: self.done, fault: GroupFault::Mismatch, ranks, reason });
    }

    #[cold]
    pub(super) fn lose(&mut self, core: &mut Core, rank: usize, fault: Fault, from: u64) {
        let why = match core.explain(self.members[rank].peer, fault) {
            Error::PeerFailed { reason, .. } => reason,
            Error::Refused { fault, .. } => fault.to_string(),
            other => other.to_string(),
        };
        if matches!(fault, Fault::Withdrawn | Fault::Cancelled) {
            // It has given the collective up, and its reason follows. If it does not, the next tick ends this.
            self.progress.suspect = Some((rank, [0; 2]));
            return;
        }
        let reason = format!("{} is gone: {why}", self.name(rank));
        self.fail(core, Failure { from, fault: GroupFault::Lost, ranks: vec![rank], reason });
    }

    /// Fails the group from a collective on, if some rank has died, whether or not this one waits for it.
    pub(super) fn look_for_the_lost(&mut self, core: &mut Core, from: u64) {
        let has_died =
            |peer| core.has_lost(peer) && core.engine.ending(peer).is_some_and(|ending| !ending.orderly);
        if let Some(rank) = self.members.iter().position(|member| has_died(member.peer)) {
            self.lose(core, rank, Fault::PeerFailed, from);
        }
    }

    /// The steps that are under way, by their ranks.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (usize, weftline_proto::RequestId)> {
        self.progress.flying.iter().filter_map(|&(step, request)| match self.plan.steps()[step].action {
            Action::Send(rank, _) | Action::Receive(rank, _) => Some((rank, request)),
            Action::Local(_) => None,
        })
    }

    pub(super) fn on_tick(&mut self, core: &mut Core) {
        self.alarm = None;
        let Some(deadline) = self.queue.front().map(|first| first.deadline) else { return };
        let (now, place) = (Instant::now(), (self.done, self.progress.next_step, self.progress.flying.len()));
        if std::mem::replace(&mut self.seen, place) == place {
            self.look_into(core);
        }
        match self.progress.roll_call {
            _ if self.has_failed() => {}
            Some(end) if now >= end => self.time_out(core),
            None if deadline.is_some_and(|deadline| now >= deadline.0) => {
                self.progress.roll_call = Some(now + ROLL_CALL);
                (0..self.members.len()).for_each(|rank| self.ask(core, rank));
            }
            _ => {}
        }
        if !self.has_failed() {
            self.set_alarm(core);
        }
    }

    fn look_into(&mut self, core: &mut Core) {
        self.look_for_the_lost(core, self.done);
        if let Some((rank, _)) = self.progress.suspect {
            if core.has_lost(self.members[rank].peer) {
                self.disagree(core, rank, self.queue[0].job.call, None);
            }
            return self.ask(core, rank);
        }
        Vec::from_iter(self.late_on_board()).into_iter().for_each(|rank| self.ask(core, rank));
        self.progress.looks += 1;
        let asks_all = self.progress.looks.is_multiple_of(LOOKS_TO_ASK_AGAIN);
        for (rank, request) in Vec::from_iter(self.awaited()) {
            match core.engine.requests()[request].completion().map(|completion| completion.fault) {
                Some(Some(fault @ (Fault::PeerFailed | Fault::PeerClosing))) => {
                    self.lose(core, rank, fault, self.done)
                }
                _ if asks_all || self.heard[rank].started <= self.done => self.ask(core, rank),
                _ => {}
            }
        }
    }

    fn time_out(&mut self, core: &mut Core) {
        let (first, own) = (&self.queue[0], self.topology.rank());
        let is_missing = |&rank: &usize| rank != own && self.heard[rank].started <= self.done;
        let ranks = Vec::from_iter((0..self.members.len()).filter(is_missing));
        let name = |rank: usize| {
            format!(
                "{}{}",
                self.name(rank),
                if self.heard[rank].is_asked { ", which does not answer," } else { "" }
            )
        };
        let who = if ranks.is_empty() {
            "though every rank had arrived".into()
        } else {
            format!("since {} did not arrive", list(&ranks, name).replace(",,", ","))
        };
        core.timeouts.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        let timeout = first.deadline.map_or(Duration::ZERO, |deadline| deadline.1);
        let reason =
            format!("{} reached its timeout of {timeout:?} on {}, {who}", first.job.call, self.name(own));
        self.fail(core, Failure { from: self.done, fault: GroupFault::TimedOut, ranks, reason });
    }
}
