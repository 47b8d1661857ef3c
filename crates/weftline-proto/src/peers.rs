//! The peers that an endpoint knows. One that is silent costs only its address, and one that
//! ended long ago nothing.

use hashbrown::HashMap;
use weftline_link::{Address, EndpointId, LinkId, Protection};

use crate::changes::PathCounters;
use crate::completion::Fault;
use crate::identity::Identity;
use crate::limits::PAST_PEERS;
use crate::peer::Peer;
use crate::queue::IdQueue;

/// Messages, and the bytes of messages, puts, gets and atomics. Bulk that is sent again counts again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
// Counts that grow together lie apart, or the compiler spends vector instructions on them.
#[repr(C)]
pub struct Traffic {
    pub messages_sent: u64,
    pub messages_received: u64,
    pub bytes_sent: u64,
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
    /// The peer had answered on it.
    pub had_begun: bool,
    /// It never began and nothing was lost, so the next use tries again.
    pub retryable: bool,
    /// The peer has closed its endpoint, and so will never be back.
    pub is_final: bool,
}

impl Ending {
    pub(crate) fn new(reason: &str, orderly: bool) -> Self {
        Self { reason: reason.into(), orderly, had_begun: true, retryable: false, is_final: false }
    }
}

/// News of a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerEvent {
    /// Its channel ended.
    Ended(Peer),
}

pub(crate) struct PeerRecord {
    peer: Peer,
    pub address: Address,
    /// Its last channel, with the number of that one's end.
    past: Option<Box<(u64, Past)>>,
    /// The user gave its address, and so may use it again after a call that came to nothing.
    pub given: bool,
    /// A probe has waited on its channel, and none has heard of that channel's end.
    pub probed: bool,
}

/// What is kept of a channel that has ended.
pub(crate) struct Past {
    pub ending: Ending,
    pub identity: Option<Box<Identity>>,
    pub counters: PathCounters,
    pub traffic: Box<[(LinkId, Traffic)]>,
    pub protections: Box<[(LinkId, Protection)]>,
    /// How many of its frames had come.
    pub received: u64,
    /// The peer's number for it, or zero if it had no path.
    pub epoch: u64,
    /// Puts had completed that no flush had confirmed.
    pub has_unflushed_puts: bool,
}

impl Past {
    /// Of a channel that this endpoint closed before it began.
    pub fn disconnected() -> Self {
        Self {
            ending: Ending::new("this endpoint closed the channel", true),
            identity: None,
            counters: Default::default(),
            traffic: Box::default(),
            protections: Box::default(),
            received: 0,
            epoch: 0,
            has_unflushed_puts: false,
        }
    }
}

impl PeerRecord {
    fn is_over(&self) -> bool {
        self.past.as_ref().is_some_and(|past| !(past.1.ending.retryable && self.given))
    }
}

/// A peer's slot is the low bits of its number, and a number whose slot is taken is passed over. So
/// slots are reused though numbers are not, and finding one takes no hashing.
#[derive(Default)]
pub(crate) struct Peers {
    /// Its length is a power of two, and that of the engine's table of channels.
    slots: Vec<Option<PeerRecord>>,
    by_id: HashMap<EndpointId, Peer>,
    /// What `by_id` has room for. Its own `capacity` shrinks as removals leave tombstones.
    by_id_capacity: usize,
    next_index: u32,
    /// Those that may be forgotten, by the numbers of their ends.
    over: IdQueue<Peer>,
    /// The number of the last end.
    endings: u64,
}

impl Peers {
    pub fn get(&self, peer: Peer) -> Option<&PeerRecord> {
        self.slots.get(peer.slot(self.slots.len()))?.as_ref().filter(|record| record.peer == peer)
    }

    pub fn get_mut(&mut self, peer: Peer) -> Option<&mut PeerRecord> {
        let slot = peer.slot(self.slots.len());
        self.slots.get_mut(slot)?.as_mut().filter(|record| record.peer == peer)
    }

    pub fn find(&self, address: &Address) -> Option<Peer> {
        self.by_id.get(&address.id()).copied()
    }

    /// When tombstones fill a hash table, it clears them in place if it is at most half full, and otherwise
    /// doubles. So this one is kept at most half full, and grows only when the number of peers does.
    fn index(&mut self, id: EndpointId, peer: Peer) {
        let len = self.by_id.len();
        if 2 * (len + 1) > self.by_id_capacity {
            self.by_id.reserve(len + 2);
            self.by_id_capacity = self.by_id.capacity();
        }
        self.by_id.insert(id, peer);
    }

    pub fn past(&self, peer: Peer) -> Option<&Past> {
        self.get(peer)?.past.as_deref().map(|(_, past)| past)
    }

    pub fn has_ended(&self, peer: Peer) -> bool {
        self.past(peer).map_or(self.is_forgotten(peer), |past| !past.ending.retryable)
    }

    /// Lets a peer that has ended have another channel, unless it has gone for good.
    pub fn revive(&mut self, peer: Peer) -> Option<&mut Past> {
        let record = self.get_mut(peer)?;
        let (_, past) = record.past.as_deref_mut().filter(|(_, past)| !past.ending.is_final)?;
        record.probed &= std::mem::replace(&mut past.ending.retryable, true);
        Some(past)
    }

    pub fn is_forgotten(&self, peer: Peer) -> bool {
        peer.index() < self.next_index && self.get(peer).is_none()
    }

    /// Why a peer that has no record cannot be used.
    pub fn absence(&self, peer: Peer) -> Fault {
        if self.is_forgotten(peer) { Fault::PeerFailed } else { Fault::Invalid }
    }

    pub fn end(&mut self, peer: Peer, mut past: Past) {
        self.endings += 1;
        let number = self.endings;
        let Some(record) = self.get_mut(peer) else { return };
        // A channel that never reached the peer has not heard who it is.
        past.identity = past.identity.or_else(|| record.past.as_mut()?.1.identity.take());
        let (earlier, is_over) = (record.past.replace(Box::new((number, past))), record.is_over());
        if let Some(earlier) = earlier {
            self.over.remove(earlier.0);
        }
        if is_over {
            self.over.insert(number, peer);
        }
    }

    /// The length of the table in which [`Peer::slot`] finds a peer.
    pub fn slot_count(&self) -> usize {
        self.slots.len()
    }

    pub fn known(&self) -> impl Iterator<Item = Peer> {
        self.by_id.values().copied()
    }

    /// Numbers a peer that is not known. The table may grow, which moves peers to other slots.
    pub fn learn(&mut self, address: &Address) -> Peer {
        loop {
            let (peer, len) = (Peer::from_index(self.next_index), self.slots.len());
            let slot = self.slots.get_mut(peer.slot(len)).filter(|slot| slot.is_none());
            if slot.is_none() && 2 * self.by_id.len() >= len {
                self.double_slots();
                continue;
            }
            // After four billion, numbers come round again.
            self.next_index = (peer.index() + 1) % (u32::MAX - 1);
            if let Some(slot) = slot {
                *slot = Some(PeerRecord { peer, address: *address, past: None, given: false, probed: false });
                self.index(address.id(), peer);
                return peer;
            }
        }
    }

    fn double_slots(&mut self) {
        let len = (2 * self.slots.len()).max(1);
        grow_table(&mut self.slots, len, |record| record.peer);
    }

    /// Forgets the peer that ended longest ago, if enough others have since. Returns whether it did.
    pub fn forget_one(&mut self, has_channel: impl Fn(Peer) -> bool) -> bool {
        if self.over.len() <= PAST_PEERS {
            return false;
        }
        let Some(peer) = self.over.pop_front() else { return false };
        // One that never began may have been tried again since.
        let slot = peer.slot(self.slots.len());
        let Some(record) = self.slots[slot].take_if(|record| record.is_over() && !has_channel(peer)) else {
            return false;
        };
        self.by_id.remove(&record.address.id());
        true
    }
}

/// Lengthens a table by [`Peer::slot`] to a higher power of two, and moves each entry to its new slot.
pub(crate) fn grow_table<T>(table: &mut Vec<Option<T>>, len: usize, peer_of: impl Fn(&T) -> Peer) {
    let old_len = table.len();
    table.resize_with(len, || None);
    for old in 0..old_len {
        let new = table[old].as_ref().map_or(old, |entry| peer_of(entry).slot(len));
        table.swap(old, new);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn index_keeps_its_size_while_peers_come_and_go() {
        let id = |number: usize| Address::new((number as u128).to_le_bytes(), [0; 6], 1, &[]).id();
        let mut peers = Peers::default();
        (0..=PAST_PEERS).for_each(|number| peers.index(id(number), Peer::from_index(0)));
        let bytes = peers.by_id.allocation_size();
        for number in 0..100_000 {
            peers.by_id.remove(&id(number));
            peers.index(id(number + PAST_PEERS + 1), Peer::from_index(0));
        }
        assert_eq!(peers.by_id.allocation_size(), bytes);
    }

    #[test]
    fn peer_that_ends_again_goes_last_in_logarithmic_steps() {
        const COUNT: usize = 4 * PAST_PEERS;
        let mut peers = Peers::default();
        let address = |index: usize| Address::new((index as u128).to_le_bytes(), [0; 6], 0, &[]);
        let all: Vec<_> = (0..COUNT).map(|index| peers.learn(&address(index))).collect();
        let steps = crate::steps::count(|| {
            for &peer in all.iter().chain(all.iter().rev()) {
                peers.end(peer, Past::disconnected());
            }
        });
        assert!(steps <= 20 * COUNT, "{steps} steps");
        while peers.forget_one(|_| false) {}
        assert!(
            all.iter().enumerate().all(|(index, &peer)| peers.is_forgotten(peer) == (index >= PAST_PEERS))
        );
    }
}
