//! A group's ranks, and messages between two of them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use weftline_collective::Topology;
use weftline_link::Address;
use weftline_proto::{Lane, Peer};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::staging::Pool;
use crate::buffer::Buffer;
use crate::error::{Error, Result};
use crate::header::{Filter, Header};
use crate::limits::contexts::{FORMING, GROUP_MESSAGES};
use crate::services::groups::Member;
use crate::shared::{OnDrop, Pending, SharedEndpoint};

/// The most ranks in a group.
pub const MAX_RANKS: usize = 1 << 16;

/// A rank, as it describes itself to the others.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Record {
    pub address: [u8; Address::BYTES],
    /// Its number for the group, and for the first of the groups that have shrunk or grown into this one.
    pub id: U32,
    pub first_id: U32,
    /// The rank that it joined the job as.
    pub origin: U32,
    /// The same for ranks that reach each other through shared memory.
    place: [u8; 12],
    host: [u8; 64],
}

/// An endpoint's number for a group, which it frees unless that has been formed.
pub(super) struct Ticket {
    pub endpoint: SharedEndpoint,
    pub id: u32,
}

impl Ticket {
    pub fn new(endpoint: &SharedEndpoint) -> Result<Self> {
        let id = endpoint.lock()?.services().reserve_group()?;
        Ok(Self { endpoint: endpoint.clone(), id })
    }

    pub fn record(&self, origin: usize) -> Record {
        let (address, id) = (self.endpoint.address().to_bytes(), self.id.into());
        let (name, mut host) = (weftline_sys::host::name(), [0; 64]);
        host.iter_mut().zip(name.bytes()).for_each(|(place, byte)| *place = byte);
        let config = &self.endpoint.worker().config;
        let place = match &config.socket_dir {
            _ if !config.allows_link("shm") => address.to_vec(),
            Some(_) => weftline_sys::host::boot_id().into(),
            None => (weftline_sys::host::boot_id() + &weftline_sys::host::loopback_id()).into(),
        };
        let place = std::array::from_fn(|at| blake3::hash(&place).as_bytes()[at]);
        Record { address, id, first_id: id, origin: (origin as u32).into(), place, host }
    }

    /// The group of these ranks, of which one is ours.
    pub fn form(self, records: Vec<Record>, timeout: Option<Duration>) -> Result<Group> {
        let address = self.endpoint.address().to_bytes();
        let rank = records.iter().position(|record| record.id == self.id && record.address == address);
        let rank = rank.ok_or_else(|| Error::Invalid("a list of ranks came that lacks this one".into()))?;
        let member = |(rank, record): (usize, &Record)| {
            let peer = self.endpoint.peer(&Address::from_bytes(&record.address)?);
            Ok(Member {
                peer,
                id: record.id.get(),
                name: record.name(rank).into(),
                origin: record.origin.get(),
                host: record.host().into(),
            })
        };
        let members: Arc<[_]> = records.iter().enumerate().map(member).collect::<Result<_>>()?;
        let topology = Topology::new(rank, records.iter().map(|record| record.place));
        self.endpoint.lock()?.services().form_group(members.clone(), topology);
        let (orphans, staging, timeout_ns) = Default::default();
        let group =
            Group(Arc::new(Inner { ticket: self, rank, members, records, timeout_ns, orphans, staging }));
        group.set_timeout(timeout);
        Ok(group)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(mut guard) = self.endpoint.try_lock() {
            guard.services().close_group(self.id);
        }
    }
}

impl Record {
    fn host(&self) -> String {
        weftline_trace::printable(self.host.split(|&byte| byte == 0).next().unwrap_or_default())
    }

    pub fn name(&self, rank: usize) -> String {
        match self.origin.get() as usize {
            origin if origin == rank => format!("rank {rank} (on {})", self.host()),
            origin => format!("rank {rank} (the job's rank {origin}, on {})", self.host()),
        }
    }
}

/// What a collective that has no handle any more keeps, by its number.
pub(super) type Orphan = (u64, Box<dyn Send>);

pub(super) struct Inner {
    /// First, so that the collectives have stopped before their memory goes.
    pub ticket: Ticket,
    pub rank: usize,
    pub members: Arc<[Member]>,
    pub records: Vec<Record>,
    timeout_ns: AtomicU64,
    pub orphans: Mutex<Vec<Orphan>>,
    pub staging: Pool,
}

/// Processes that know each other by rank. A clone is another handle to the same group.
///
/// Every rank calls a group's collectives in the same order. Once one has failed, so do all that follow it, on every
/// rank: [`Group::shrink`] then makes a group of those that are left.
#[derive(Clone)]
pub struct Group(pub(super) Arc<Inner>);

pub(super) fn send(endpoint: &SharedEndpoint, to: Peer, header: Header, buffer: Buffer) -> Pending {
    match endpoint.this_thread().lock_open() {
        Ok(mut guard) => {
            let request = guard.start_send(Lane::Caller, to, header, buffer);
            Pending::new(guard, request, OnDrop::Cancel)
        }
        Err(error) => Pending::over(buffer, Err(error)),
    }
}

fn receive(endpoint: &SharedEndpoint, filter: Filter, buffer: Buffer, max_len: Option<usize>) -> Pending {
    match endpoint.this_thread().lock_open() {
        Ok(mut guard) => {
            let request = guard.start_receive(Lane::Caller, filter, buffer, max_len);
            Pending::new(guard, request, OnDrop::PutBack)
        }
        Err(error) => Pending::over(buffer, Err(error)),
    }
}

/// Sends a message about forming a group.
pub(super) fn tell(endpoint: &SharedEndpoint, to: Peer, header: Header, bytes: &[u8]) -> Pending {
    send(endpoint, to, header.in_context(FORMING), bytes.to_vec().into())
}

/// Receives one.
pub(super) fn hear(endpoint: &SharedEndpoint, filter: Filter) -> Pending {
    receive(endpoint, filter.in_context(FORMING), Buffer::NONE, Some(MAX_RANKS * size_of::<Record>()))
}

pub(super) fn records_in(bytes: &[u8]) -> Result<Vec<Record>> {
    let records = <[Record]>::ref_from_bytes(bytes).map(<[_]>::to_vec);
    records.map_err(|_| Error::Invalid("a list of ranks came damaged".into()))
}

impl Group {
    /// This process's, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// How many ranks it has.
    pub fn size(&self) -> usize {
        self.0.members.len()
    }

    /// The endpoint that it runs on.
    pub fn endpoint(&self) -> &SharedEndpoint {
        &self.0.ticket.endpoint
    }

    /// A rank as a peer of that endpoint.
    pub fn peer(&self, rank: usize) -> Result<Peer> {
        Ok(self.member(rank)?.peer)
    }

    /// The rank that a peer is, if it is one.
    pub fn rank_of(&self, peer: Peer) -> Option<usize> {
        self.0.members.iter().position(|member| member.peer == peer)
    }

    /// The name of each rank's host.
    pub fn hosts(&self) -> Vec<String> {
        self.0.records.iter().map(Record::host).collect()
    }

    /// The rank that each had when it joined the job.
    pub fn job_ranks(&self) -> Vec<usize> {
        self.0.records.iter().map(|record| record.origin.get() as usize).collect()
    }

    /// Limits each later collective, and those of the groups that are made from this one. With `None`, the default, one
    /// waits for as long as the other ranks live.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        let nanoseconds = timeout.and_then(|timeout| timeout.as_nanos().try_into().ok());
        self.0.timeout_ns.store(nanoseconds.unwrap_or(u64::MAX), Relaxed);
    }

    /// See [`Group::set_timeout`].
    #[inline]
    pub fn timeout(&self) -> Option<Duration> {
        Some(self.0.timeout_ns.load(Relaxed)).filter(|&it| it != u64::MAX).map(Duration::from_nanos)
    }

    /// Fails the collectives that are under way, and all later ones, on every rank.
    pub fn abort(&self) {
        self.abort_for("aborted the group");
    }

    pub(super) fn abort_for(&self, why: &str) {
        if let Some(mut guard) = self.endpoint().try_lock() {
            guard.services().abort_group(self.0.ticket.id, why);
        }
    }

    pub(super) fn member(&self, rank: usize) -> Result<&Member> {
        let absent = || Error::Invalid(format!("a group of {} has no rank {rank}", self.size()));
        self.0.members.get(rank).ok_or_else(absent)
    }

    /// As [`SharedEndpoint::send`], to a rank. Only this group's [`Group::recv`] takes it.
    pub fn send(&self, to: usize, tag: u32, buffer: impl Into<Buffer>) -> Pending {
        match self.member(to) {
            Ok(member) => {
                let header = Header::tag(u64::from(member.id) << 32 | u64::from(tag));
                send(self.endpoint(), member.peer, header.in_context(GROUP_MESSAGES), buffer.into())
            }
            Err(error) => Pending::over(buffer.into(), Err(error)),
        }
    }

    /// As [`SharedEndpoint::recv`], from a rank or from any. [`Group::rank_of`] tells which sent it.
    pub fn recv(&self, from: Option<usize>, tag: u32, buffer: impl Into<Buffer>) -> Pending {
        let any = Filter::tag(u64::from(self.0.ticket.id) << 32 | u64::from(tag)).in_context(GROUP_MESSAGES);
        match from.map_or(Ok(any), |rank| self.peer(rank).map(|peer| any.peer(peer))) {
            Ok(filter) => receive(self.endpoint(), filter, buffer.into(), None),
            Err(error) => Pending::over(buffer.into(), Err(error)),
        }
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} of a group of {}", self.rank(), self.size())
    }
}
