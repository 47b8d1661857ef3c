//! Making a group from another: of some of its ranks, of those that are left, or with those that have come back.

use std::time::{Duration, Instant};

use zerocopy::{FromZeros, IntoBytes};

use super::meeting::Meeting;
use super::roster::{Group, Record, Ticket, hear, records_in, tell};
use crate::error::{Error, GroupFault, Result};
use crate::finished::Finished;
use crate::header::Filter;
use crate::shared::{Pending, Wait};
use crate::worker::INTERRUPT_GAP;

/// The tags of a rank's number for the next group, and of the list of those that are left.
const PROPOSAL: u64 = 0;
const VERDICT: u64 = 1;

/// They outlast a group, since some ranks may have shrunk it already when the one that decided dies.
fn tag_for(record: &Record, what: u64) -> u64 {
    u64::from(record.first_id.get()) << 32 | what
}

impl Group {
    /// A group for each colour, whose ranks are ordered by their keys and then as they are here. Every rank calls it, and
    /// one with no colour gets none.
    pub fn split(&self, colour: Option<i64>, key: i64) -> Result<Option<Self>> {
        let ticket = Ticket::new(self.endpoint())?;
        let all = self.all_gather(&[colour.is_some().into(), colour.unwrap_or(0), key, ticket.id.into()])?;
        let Some(colour) = colour else { return Ok(None) };
        let mut ranks =
            Vec::from_iter(all.chunks(4).zip(&self.0.records).filter(|(its, _)| its[..2] == [1, colour]));
        ranks.sort_by_key(|(its, _)| its[2]);
        let record = |(its, record): (&[i64], &Record)| {
            let mut record = *record;
            (record.id, record.first_id) = ((its[3] as u32).into(), (its[3] as u32).into());
            record
        };
        ticket.form(ranks.into_iter().map(record).collect(), self.timeout()).map(Some)
    }

    /// A group of these ranks, in this order. Every rank calls it, and those that it leaves out get none.
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Option<Self>> {
        ranks.iter().try_for_each(|&rank| self.member(rank).map(drop))?;
        // Ranks that give different lists get different groups, and not one that none has asked for.
        let colour =
            i64::from_le_bytes(std::array::from_fn(|at| blake3::hash(ranks.as_bytes()).as_bytes()[at]));
        let place = ranks.iter().position(|&rank| rank == self.rank());
        let group = self.split(place.map(|_| colour), place.unwrap_or(0) as i64)?;
        match group {
            Some(group) if group.size() != ranks.len() => Err(Error::Invalid(format!(
                "a subgroup of the ranks {ranks:?} has {}: the list repeats a rank, or another has given a different one",
                group.size()
            ))),
            group => Ok(group),
        }
    }

    /// Ends this group, and makes one of the ranks that live and call this too, in the same order.
    ///
    /// With a [timeout](Group::set_timeout), it leaves out a rank that takes longer. Ranks may have finished different
    /// collectives before a failure, so agree on where to go on from.
    pub fn shrink(&self) -> Result<Self> {
        self.shrink_unless(|| false)
    }

    /// The same, but while it waits it asks `is_interrupted` every 50 ms, and ends as cancelled if so.
    pub fn shrink_unless(&self, mut is_interrupted: impl FnMut() -> bool) -> Result<Self> {
        self.abort_for("is shrinking the group");
        let (endpoint, ticket) = (self.endpoint(), Ticket::new(self.endpoint())?);
        let mut own = self.0.records[self.rank()];
        own.id = ticket.id.into();
        let after = |factor| {
            self.timeout().and_then(|timeout| Instant::now().checked_add(timeout.checked_mul(factor)?))
        };
        let mut wait = |mut pending: Pending, deadline: Option<Instant>| loop {
            let left =
                deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
            match pending.wait_for(left.min(INTERRUPT_GAP)).map(Finished::into_vec) {
                Some(Err(Error::Closed)) => return Err(Error::Closed),
                Some(outcome) => return Ok(outcome.ok()),
                None if is_interrupted() => return Err(Error::Cancelled),
                None if left.is_zero() => return Ok(None),
                None => {}
            }
        };
        let ranks = || self.0.members.iter().map(|member| member.peer).zip(&self.0.records);
        // The lowest rank that lives decides.
        for (peer, record) in ranks().take(self.rank()) {
            tell(endpoint, peer, tag_for(record, PROPOSAL).into(), own.as_bytes()).detach();
            let Some(verdict) =
                wait(hear(endpoint, Filter::tag(tag_for(&own, VERDICT)).peer(peer)), after(2))?
            else {
                continue;
            };
            let records = records_in(&verdict)?;
            if !records.iter().any(|record| record.as_bytes() == own.as_bytes()) {
                let reason =
                    format!("the group has gone on without {}, which came too late", own.name(self.rank()));
                return Err(Error::Group { fault: GroupFault::TimedOut, ranks: vec![self.rank()], reason });
            }
            return ticket.form(records, self.timeout());
        }
        let (later, deadline, mut records) = (|| ranks().skip(self.rank() + 1), after(1), vec![own]);
        for proposal in Vec::from_iter(
            later().map(|(peer, _)| hear(endpoint, Filter::tag(tag_for(&own, PROPOSAL)).peer(peer))),
        ) {
            records.extend(wait(proposal, deadline)?.and_then(|bytes| records_in(&bytes).ok()?.pop()));
        }
        for (peer, record) in later() {
            if !endpoint.lock()?.has_lost(peer) {
                tell(endpoint, peer, tag_for(record, VERDICT).into(), records.as_bytes()).detach();
            }
        }
        ticket.form(records, self.timeout())
    }

    /// A group with the ranks that wait in [`Meeting::rejoin`] too, if there are any. All are ordered as they joined the
    /// job. Every rank calls it, with the meeting that it joined by.
    pub fn admit(&self, meeting: &mut Meeting) -> Result<Option<Self>> {
        let (endpoint, mut present) = (self.endpoint(), self.job_ranks());
        present.sort_unstable();
        let (mut guests, mut taken) = (Vec::new(), Ok(()));
        if self.rank() == 0 && present.len() < meeting.size {
            taken = meeting.take_hellos(endpoint, Duration::ZERO, &present);
            let waiting = meeting.reception.iter_mut().flat_map(|reception| {
                reception.guests.extract_if(.., |rank, _| present.binary_search(rank).is_err())
            });
            guests.extend(waiting.map(|(_, guest)| guest));
        } else {
            meeting.close();
        }
        // The others are told of none before this rank reports its own trouble.
        let mut count = [guests.len() as u32];
        self.broadcast(&mut count, 0)?;
        if count == [0] {
            return taken.map(|()| None);
        }
        let mut records = Vec::from_iter(guests.iter().map(|guest| guest.record));
        records.resize(meeting.size.min(count[0] as usize), Record::new_zeroed());
        self.broadcast(records.as_mut_bytes(), 0)?;
        let ticket = Ticket::new(endpoint)?;
        for (id, &(mut record)) in self.all_gather(&[ticket.id])?.into_iter().zip(&self.0.records) {
            record.id = id.into();
            records.push(record);
        }
        records.sort_by_key(|record| record.origin.get());
        guests.iter().for_each(|guest| guest.welcome(endpoint, &records).detach());
        if records.len() == meeting.size {
            meeting.close();
        }
        ticket.form(records, self.timeout()).map(Some)
    }
}
