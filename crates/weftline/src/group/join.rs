//! Joining: each rank says hello to the first, which answers with the list of all.
//!
//! Only ranks that are alive are counted, so nothing that an earlier attempt has left in a store can be taken for one.

use std::time::{Duration, Instant};

use weftline_proto::Peer;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::card::{Card, random_tag};
use super::meeting::{Guest, Meeting, Place};
use super::roster::{Group, Record, Ticket, hear, records_in, tell};
use crate::error::{Error, GroupFault, Result};
use crate::header::{Filter, Header};
use crate::services::groups::{Failure, list};
use crate::shared::{Pending, SharedEndpoint, Wait, Watch};
use crate::worker::State;

/// The gap between looks at a store doubles from the first to the second.
const FIRST_GAP: Duration = Duration::from_millis(1);
const LONGEST_GAP: Duration = Duration::from_millis(100);
/// How long the first rank has to say who is missing.
const LAST_WORD: Duration = Duration::from_secs(1);

/// Its answer is a list of records, or else has immediate data and is a failure.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Hello {
    record: Record,
    size: U32,
    /// Its time has run out, and it asks who is missing.
    is_leaving: U32,
    answer_tag: U64,
}

fn failure(fault: GroupFault, ranks: Vec<usize>, reason: String) -> Failure {
    Failure { from: 0, fault, ranks, reason }
}

impl Guest {
    fn refuse(&self, endpoint: &SharedEndpoint, failure: &Failure) {
        tell(endpoint, self.peer, Header::tag(self.tag).data(0), &failure.encode()).detach();
    }

    pub(super) fn welcome(&self, endpoint: &SharedEndpoint, records: &[Record]) -> Pending {
        tell(endpoint, self.peer, self.tag.into(), records.as_bytes())
    }
}

impl Group {
    /// Joins the job that started this process, and waits for its other ranks. See [`Meeting::from_env`].
    pub fn join(endpoint: &SharedEndpoint) -> Result<Self> {
        Meeting::from_env()?.join(endpoint)
    }
}

/// A later rank's search for the first.
#[derive(Default)]
struct Search {
    card: Option<Vec<u8>>,
    connecting: Option<Watch<Peer>>,
    /// The first rank, and the tag that it has been greeted under.
    greeted: Option<(Peer, u64)>,
    /// What has gone wrong last.
    trouble: Option<String>,
}

impl Meeting {
    /// Waits until every rank has called it.
    pub fn join(&mut self, endpoint: &SharedEndpoint) -> Result<Group> {
        if self.rank > 0 {
            return self.rejoin(endpoint);
        }
        self.name_endpoint(endpoint)?;
        let (ticket, deadline) = (Ticket::new(endpoint)?, Instant::now().checked_add(self.timeout));
        let gathered = self.gather(endpoint, deadline);
        let (missing, guests) = (self.missing(), self.close());
        if !gathered? {
            guests.values().for_each(|guest| guest.refuse(endpoint, &missing));
            return Err(missing.into());
        }
        let records =
            Vec::from_iter([ticket.record(0)].into_iter().chain(guests.values().map(|guest| guest.record)));
        for welcome in Vec::from_iter(guests.values().map(|guest| guest.welcome(endpoint, &records))) {
            // A rank that has died meanwhile fails the first collective.
            let _ = { welcome }.wait_for(self.timeout);
        }
        ticket.form(records, None)
    }

    fn name_endpoint(&self, endpoint: &SharedEndpoint) -> Result<()> {
        let mut guard = endpoint.lock()?;
        let State { core, monitor, .. } = guard.state();
        monitor.take_rank(core, self.rank, self.size);
        Ok(())
    }

    fn check_interrupt(&mut self) -> Result<()> {
        if self.is_interrupted.as_mut().is_some_and(|ask| ask()) { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// Returns whether all have come.
    fn gather(&mut self, endpoint: &SharedEndpoint, deadline: Option<Instant>) -> Result<bool> {
        while self.size > 1 + self.reception.as_ref().map_or(0, |reception| reception.guests.len()) {
            let left =
                deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
            self.take_hellos(endpoint, left.min(LONGEST_GAP), &[0])?;
            self.check_interrupt()?;
            if left.is_zero() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn missing_beside(&self, present: &[usize]) -> Failure {
        let has_come = |rank: &usize| {
            self.reception.as_ref().is_some_and(|reception| reception.guests.contains_key(rank))
        };
        let ranks = Vec::from_iter(
            (0..self.size).filter(|rank| present.binary_search(rank).is_err() && !has_come(rank)),
        );
        let who = match ranks.len() {
            0 => "the group did not admit this rank".into(),
            1 => format!("rank {} did not come", ranks[0]),
            _ => format!("ranks {} did not come", list(&ranks, |rank| rank.to_string())),
        };
        failure(
            GroupFault::TimedOut,
            ranks,
            format!("joining a group of {} at {} timed out: {who}", self.size, self.describe()),
        )
    }

    fn missing(&self) -> Failure {
        self.missing_beside(&[0])
    }

    /// Takes the hellos that have come, waiting a while for the first. `present` has the ranks that need none, in order.
    pub(super) fn take_hellos(
        &mut self,
        endpoint: &SharedEndpoint,
        mut patience: Duration,
        present: &[usize],
    ) -> Result<()> {
        loop {
            let reception = self.open(endpoint)?;
            let Some(heard) = reception.next.wait_for(std::mem::take(&mut patience)) else { break };
            reception.next = hear(endpoint, Filter::tag(reception.tag));
            let Some(envelope) = heard.result? else { continue };
            if let Ok(hello) = Hello::read_from_bytes(&heard.buffer.into_vec()) {
                self.on_hello(endpoint, envelope.peer, hello, present)?;
            }
        }
        let reception = self.open(endpoint)?;
        // They need no accepting, but the listener would list them for ever.
        while reception
            .listener
            .as_ref()
            .and_then(|it| endpoint.accept(it).wait_for(Duration::ZERO))
            .is_some_and(|it| it.is_ok())
        {}
        let guard = endpoint.lock()?;
        reception.guests.retain(|_, guest| !guard.has_lost(guest.peer));
        Ok(())
    }

    fn on_hello(
        &mut self,
        endpoint: &SharedEndpoint,
        peer: Peer,
        hello: Hello,
        present: &[usize],
    ) -> Result<()> {
        let (guest, rank) = (
            Guest { peer, tag: hello.answer_tag.get(), record: hello.record },
            hello.record.origin.get() as usize,
        );
        let name = hello.record.name(rank);
        if hello.size != self.size as u32 || rank >= self.size {
            let reason = format!(
                "{name} joins a group of {}, where the group at {} has {}",
                hello.size,
                self.describe(),
                self.size
            );
            guest.refuse(endpoint, &failure(GroupFault::Mismatch, vec![rank], reason));
        } else if hello.is_leaving != 0 {
            guest.refuse(endpoint, &self.missing_beside(present));
            self.open(endpoint)?.guests.retain(|_, known| known.tag != guest.tag);
        } else if rank == 0 && self.rank == 0 {
            let reason = format!("{name} joins as the rank that is waiting at {}", self.describe());
            guest.refuse(endpoint, &failure(GroupFault::Mismatch, vec![rank], reason));
        } else if let Some(earlier) =
            self.open(endpoint)?.guests.insert(rank, guest).filter(|it| it.tag != hello.answer_tag.get())
        {
            earlier.refuse(
                endpoint,
                &failure(GroupFault::Mismatch, vec![rank], format!("another process has joined as {name}")),
            );
        }
        Ok(())
    }

    /// Joins a group that is running, in place of a rank that it has lost. It waits until that calls [`Group::admit`].
    pub fn rejoin(&mut self, endpoint: &SharedEndpoint) -> Result<Group> {
        self.name_endpoint(endpoint)?;
        let (ticket, key, answer_tag) = (Ticket::new(endpoint)?, self.prepare(endpoint)?, random_tag()?);
        let (record, size) = (ticket.record(self.rank), (self.size as u32).into());
        let mut hello = Hello { record, size, is_leaving: 0.into(), answer_tag: answer_tag.into() };
        let (deadline, mut answer) =
            (Instant::now().checked_add(self.timeout), hear(endpoint, Filter::tag(answer_tag)));
        let (mut search, mut gap) = (Search::default(), FIRST_GAP);
        let answer = loop {
            if let Some((peer, tag)) = self.look(endpoint, &key, &mut search)? {
                tell(endpoint, peer, tag.into(), hello.as_bytes()).detach();
            }
            if let Some(answer) = answer.wait_for(gap) {
                break Some(answer);
            }
            gap = LONGEST_GAP.min(2 * gap);
            let is_late = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            let interruption = self.check_interrupt();
            if is_late || interruption.is_err() {
                hello.is_leaving = 1.into();
                search
                    .greeted
                    .inspect(|&(peer, tag)| tell(endpoint, peer, tag.into(), hello.as_bytes()).detach());
                interruption?;
                break search.greeted.and_then(|_| answer.wait_for(LAST_WORD));
            }
        };
        let Some(answer) = answer else {
            let why = search.trouble.map_or(String::new(), |trouble| format!("; {trouble}"));
            let reason = format!(
                "joining a group of {} at {} timed out: rank 0 did not come{why}",
                self.size,
                self.describe()
            );
            return Err(failure(GroupFault::TimedOut, vec![0], reason).into());
        };
        let is_failure = answer.result?.is_some_and(|envelope| envelope.data.is_some());
        let bytes = answer.buffer.into_vec();
        match is_failure.then(|| Failure::decode(&bytes)).flatten() {
            Some(failure) => Err(failure.into()),
            None => ticket.form(records_in(&bytes)?, None),
        }
    }

    /// A first rank that has yet to be greeted, if one has appeared.
    fn look(
        &mut self,
        endpoint: &SharedEndpoint,
        key: &[u8],
        search: &mut Search,
    ) -> Result<Option<(Peer, u64)>> {
        if let Some((peer, _)) = search.greeted
            && endpoint.lock()?.has_lost(peer)
        {
            search.greeted = None;
            search.trouble = Some("the one that was there has gone, or cannot be reached".into());
        }
        let found = match &self.place {
            Place::Socket(_) if search.greeted.is_some() => None,
            Place::Socket(at) => {
                let connecting = search.connecting.get_or_insert_with(|| endpoint.connect(at, Some(key)));
                let Some(connected) = connecting.wait_for(Duration::ZERO) else { return Ok(None) };
                search.connecting = None;
                connected
                    .inspect_err(|error| search.trouble = Some(error.to_string()))
                    .ok()
                    .map(|peer| (peer, self.socket_tag()))
            }
            _ => {
                let Some(sealed) = self.read_card()?.filter(|sealed| Some(sealed) != search.card.as_ref())
                else {
                    return Ok(None);
                };
                let card = Card::open(search.card.insert(sealed), key);
                search.trouble =
                    card.is_none().then(|| "one that was there had another key (WEFTLINE_KEY_FILE)".into());
                card.map(|card| (endpoint.peer(&card.address), card.tag))
            }
        };
        search.greeted = found.or(search.greeted);
        Ok(found)
    }
}
