//! The groups of an endpoint, and waiting for their collectives.
//!
//! Each rank numbers its own groups, so a message bears the number that its receiver gave. `run` carries a plan out as
//! messages, `exchange` runs short collectives in shared memory, and `inquiry` finds out why one is stuck.
//! `docs/collectives.md` lists the messages.

mod adoption;
mod board;
mod crowd;
mod entry;
mod exchange;
mod failure;
mod inquiry;
mod run;
mod standing;

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use weftline_collective::{Job, Topology};
use weftline_proto::{Pattern, Peer};

pub use self::entry::Member;
pub(crate) use self::entry::{Entry, TIMERS};
use self::exchange::{LOOKS, MOST_TURNS};
pub(crate) use self::failure::{Failure, list};
use self::run::{Blocker, Patience};
use super::Services;
use crate::error::{Error, Result};
use crate::limits::contexts::{COLLECTIVES, GROUP_MESSAGES};
use crate::worker::{Company, Core, Guard, Topic};

#[derive(Default)]
pub(crate) struct Groups {
    formed: HashMap<u32, Box<Entry>>,
    /// Others may have formed these, and seen them fail.
    reserved: HashMap<u32, Option<Failure>>,
    last_id: u32,
}

pub(crate) fn digest_of(name: &str) -> u64 {
    let hash = blake3::hash(name.as_bytes());
    u64::from_le_bytes(std::array::from_fn(|at| hash.as_bytes()[at]))
}

/// Drops the messages that wait for a group.
fn drain(core: &mut Core, context: u16, id: u32) {
    let any = Pattern::new(None, u64::from(id) << 32, u32::MAX.into());
    while let Ok(Some((claim, _))) = core.engine.claim(&mut core.links, context, any) {
        core.discard(claim);
    }
}

impl Services<'_> {
    /// A number for a group that is about to be formed. Follow it with [`Self::close_group`].
    pub fn reserve_group(&mut self) -> Result<u32> {
        self.core.check_open()?;
        let next = self.groups.last_id.checked_add(1).filter(|&id| id <= i32::MAX as u32);
        self.groups.last_id =
            next.ok_or_else(|| Error::Invalid("this endpoint has made 2^31 groups".into()))?;
        self.groups.reserved.insert(self.groups.last_id, None);
        Ok(self.groups.last_id)
    }

    pub fn form_group(&mut self, members: Arc<[Member]>, topology: Topology) {
        let mut entry = Box::new(Entry::new(members, topology));
        entry.failure = self.groups.reserved.remove(&entry.id).flatten();
        self.groups.formed.insert(entry.id, entry);
    }

    /// Afterwards nothing touches the memory of its collectives.
    pub fn close_group(&mut self, id: u32) {
        self.groups.reserved.remove(&id);
        if let Some(mut entry) = self.groups.formed.remove(&id) {
            entry.close(self.core);
        }
        [COLLECTIVES, GROUP_MESSAGES].into_iter().for_each(|context| drain(self.core, context, id));
    }

    #[inline(always)]
    fn group(&mut self, id: u32) -> (&mut Core, &mut Entry) {
        (self.core, self.groups.formed.get_mut(&id).expect("a group has its entry"))
    }

    /// Fails the collectives that are under way, and all later ones, on every rank.
    pub fn abort_group(&mut self, id: u32, why: &str) {
        let (core, entry) = self.group(id);
        entry.give_up(core, why);
        entry.go_on(core);
    }

    /// Queues the job that `fill` makes of a spare one. Returns its number.
    #[inline(always)]
    pub fn submit(
        &mut self,
        id: u32,
        timeout: Option<Duration>,
        fill: impl FnOnce(&mut Job) -> Result<()>,
    ) -> Result<u64> {
        let (core, entry) = self.group(id);
        core.check_open()?;
        entry.submit(core, timeout, fill)
    }

    /// Takes a group as far as it can go now, and has the rest done by whoever makes progress.
    pub fn advance_group(&mut self, id: u32) {
        if let Some(entry) = self.groups.formed.get_mut(&id) {
            entry.go_on(self.core);
        }
    }

    pub fn outcome(&mut self, id: u32, number: u64) -> Option<Result<()>> {
        let (core, entry) = self.group(id);
        entry.outcome(core, number)
    }

    pub fn on_group_timer(&mut self, id: u32) {
        if let Some(entry) = self.groups.formed.get_mut(&id) {
            entry.on_tick(self.core);
            entry.go_on(self.core);
        }
    }

    pub fn end_groups(&mut self) {
        for entry in self.groups.formed.values_mut().filter(|entry| entry.is_busy()) {
            entry.give_up(self.core, "closed its endpoint");
            entry.go_on(self.core);
        }
    }

    /// Those that wait on a board have no request to fail.
    pub fn review_groups(&mut self) {
        for entry in self.groups.formed.values_mut().filter(|entry| entry.progress.is_on_board) {
            entry.go_on(self.core);
        }
    }

    pub fn on_board(&mut self, peer: Peer, id: u64, key: u64) {
        if let Some(entry) = u32::try_from(id).ok().and_then(|id| self.groups.formed.get_mut(&id)) {
            entry.adoption.note_key(peer, key);
        }
    }

    /// A rank says that a group has failed.
    pub fn on_abort(&mut self, peer: Peer, id: u64, bytes: &[u8]) {
        let (Ok(id), Some(failure)) = (u32::try_from(id), Failure::decode(bytes)) else { return };
        match (self.groups.formed.get_mut(&id), self.groups.reserved.get_mut(&id)) {
            (Some(entry), _) if entry.rank_of(peer).is_some() => {
                entry.note_failure(self.core, failure);
                entry.go_on(self.core);
            }
            (None, Some(known)) if known.as_ref().is_none_or(|known| failure.from < known.from) => {
                *known = Some(failure)
            }
            (None, None) => drain(self.core, COLLECTIVES, id),
            _ => {}
        }
    }

    pub fn on_ask(&mut self, peer: Peer, id: u64, their_id: u64, bytes: &[u8]) {
        let (Ok(id), Ok(number)) = (u32::try_from(id), bytes.try_into().map(u64::from_le_bytes)) else {
            return;
        };
        let answer = match self.groups.formed.get_mut(&id) {
            Some(entry) if entry.rank_of(peer).is_some() => {
                entry.look_for_the_lost(self.core, number);
                entry.go_on(self.core);
                entry.answer(number)
            }
            _ => inquiry::Answer::without_group(number, self.groups.reserved.contains_key(&id)),
        };
        answer.send(self.core, peer, their_id);
    }

    pub fn on_tell(&mut self, peer: Peer, id: u64, bytes: &[u8]) {
        if let Some(entry) = u32::try_from(id).ok().and_then(|id| self.groups.formed.get_mut(&id)) {
            entry.on_answer(self.core, peer, bytes);
            entry.go_on(self.core);
        }
    }
}

impl Guard<'_> {
    /// Runs a group's collectives up to this one, unless another thread is doing so, until the time runs out.
    #[inline(always)]
    pub(crate) fn await_collective(
        &mut self,
        id: u32,
        number: u64,
        timeout: Option<Duration>,
    ) -> Option<Result<()>> {
        let (deadline, mut has_time) =
            (timeout.and_then(|timeout| Instant::now().checked_add(timeout)), true);
        let mut turns = 0;
        loop {
            // Those who only trade on a board would otherwise never poll.
            if !self.may_take_in_place() {
                self.help();
            }
            let (spins, may_look) =
                (self.may_take_in_place().then(|| self.spins_in_place(timeout)), self.may_spin(timeout));
            let patience = Patience {
                spins,
                looks: if may_look && has_time { LOOKS } else { 0 },
                has_turn: may_look && has_time && turns < MOST_TURNS,
            };
            let mut services = self.services();
            let (core, entry) = services.group(id);
            let (blocker, outcome) = (entry.advance(core, patience), entry.outcome(core, number));
            if outcome.is_some() || !has_time {
                entry.leave(core, blocker);
                return outcome;
            } else if let Some(Blocker::Mate) = blocker {
                turns += 1;
                self.give_way();
                continue;
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            core.set_company(entry.company());
            let Some(Blocker::Request(request)) = blocker else {
                let outcome =
                    self.wait(super::topics::group(id), left, |state| state.services().outcome(id, number));
                self.state().core.set_company(Company::None);
                return outcome;
            };
            entry.is_attended = true;
            let look = &mut |guard: &mut Self| guard.state().core.is_complete(request);
            has_time = self.wait_until(Topic::Request(request), left, look) && left != Some(Duration::ZERO);
            let mut services = self.services();
            let (core, entry) = services.group(id);
            core.set_company(Company::None);
            entry.is_attended = false;
        }
    }
}
