//! The peers that an endpoint knows. One that is silent costs only its address.

use std::num::NonZeroU32;

use hashbrown::HashMap;
use weftline_link::{Address, EndpointId, LinkId};

/// An endpoint's name for another endpoint. It means nothing to any other, and is never reused.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Peer(NonZeroU32);

impl Peer {
    /// Peers are numbered from 0, in the order that their endpoint learned of them.
    #[inline(always)]
    pub fn index(self) -> u32 {
        self.0.get() - 1
    }

    /// The peer with this number. Using one that the endpoint never gave out is an error.
    #[inline(always)]
    pub fn from_index(index: u32) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index))
    }

    #[inline(always)]
    pub(crate) fn slot(self) -> usize {
        self.index() as usize
    }
}

impl std::fmt::Debug for Peer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "peer {}", self.index())
    }
}

/// Messages, and the bytes of messages, puts, gets and atomics. Bulk that is sent again counts again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Traffic {
    pub messages_sent: u64,
    pub bytes_sent: u64,
    pub messages_received: u64,
    pub bytes_received: u64,
}

impl std::iter::Sum for Traffic {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, more| Self {
            messages_sent: sum.messages_sent + more.messages_sent,
            bytes_sent: sum.bytes_sent + more.bytes_sent,
            messages_received: sum.messages_received + more.messages_received,
            bytes_received: sum.bytes_received + more.bytes_received,
        })
    }
}

/// How a channel ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ending {
    /// For people.
    pub reason: Box<str>,
    /// One side closed it on purpose, and nothing that this side still had to deliver was given up.
    pub orderly: bool,
    /// It never began and nothing was lost, so the next use tries again.
    pub retryable: bool,
}

/// News of a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerEvent {
    /// Its channel ended.
    Ended(Peer),
}

pub(crate) struct Record {
    pub address: Address,
    pub past: Option<Box<Past>>,
    /// A probe has waited on its channel, and none has heard of that channel's end.
    pub probed: bool,
}

/// What is kept of a channel that has ended.
pub(crate) struct Past {
    pub ending: Ending,
    pub counters: crate::PathCounters,
    pub traffic: Box<[(LinkId, Traffic)]>,
}

#[derive(Default)]
pub(crate) struct Peers {
    pub records: Vec<Record>,
    by_id: HashMap<EndpointId, Peer>,
}

impl Peers {
    pub fn learn(&mut self, address: &Address) -> Peer {
        *self.by_id.entry(address.id()).or_insert_with(|| {
            self.records.push(Record { address: *address, past: None, probed: false });
            Peer::from_index(self.records.len() as u32 - 1)
        })
    }

    pub fn past(&self, peer: Peer) -> Option<&Past> {
        self.records.get(peer.slot())?.past.as_deref()
    }

    pub fn has_ended(&self, peer: Peer) -> bool {
        self.past(peer).is_some_and(|past| !past.ending.retryable)
    }
}
