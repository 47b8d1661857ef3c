//! Naming peers, and what the engine can say of each.

use weftline_link::{Address, Link, LinkId, PathInfo, Protection};

use super::Engine;
use crate::changes::{PathChange, PathCounters};
use crate::completion::Fault;
use crate::identity::{Identity, title};
use crate::peer::Peer;
use crate::peers::{Ending, PeerEvent, Traffic};

impl Engine {
    /// The peer at `address`. Nothing is sent. If its channel has ended or is closing, the next use begins another.
    pub fn peer(&mut self, address: &Address) -> Peer {
        let peer = self.caller(address);
        if let Some(record) = self.peers.get_mut(peer) {
            record.given = true;
        }
        let common = &mut self.common;
        match self.channels.get_mut(peer).map(|channel| channel.newest()) {
            Some(channel) if channel.is_open() || common.is_closing => {}
            Some(channel) => {
                common.inbox.fail_queue(&mut common.requests, channel.receives(), Fault::PeerFailed);
                channel.reopen(common);
                common.tell_layer_above(peer);
            }
            // Whoever asks for a peer again knows that the old operations are over.
            None => self.peers.revive(peer).into_iter().for_each(|past| past.has_unflushed_puts = false),
        }
        peer
    }

    /// As [`Engine::peer`], for one that called us rather than being named by the user.
    pub fn caller(&mut self, address: &Address) -> Peer {
        self.peers.find(address).unwrap_or_else(|| self.learn(address))
    }

    /// The peers that are known, in the order learned.
    pub fn known_peers(&self) -> Vec<Peer> {
        let mut peers: Vec<_> = self.peers.known().collect();
        peers.sort_unstable();
        peers
    }

    /// Whether a peer ended so long ago that nothing is known of it.
    pub fn has_forgotten(&self, peer: Peer) -> bool {
        self.peers.is_forgotten(peer)
    }

    fn learn(&mut self, address: &Address) -> Peer {
        // Only newcomers push the past out, so a job whose peers all end at once hears of each.
        self.forget_one();
        self.forget_one();
        let peer = self.peers.learn(address);
        self.channels.grow_to(self.peers.slot_count());
        peer
    }

    fn forget_one(&mut self) {
        let (peers, channels) = (&mut self.peers, &self.channels);
        if peers.forget_one(|peer| channels.get(peer).is_some()) {
            let events = &mut self.common.events;
            while events.pop_front_if(|&mut PeerEvent::Ended(peer)| peers.is_forgotten(peer)).is_some() {}
        }
    }

    /// The peers that have a channel.
    pub fn open_peers(&self) -> impl Iterator<Item = Peer> {
        self.channels.iter().map(|channel| channel.peer())
    }

    /// A known peer's address.
    pub fn address(&self, peer: Peer) -> Option<&Address> {
        Some(&self.peers.get(peer)?.address)
    }

    /// Has the paths that come up from now on tell their peers who this is.
    pub fn set_identity(&mut self, identity: &Identity) {
        self.common.identity = identity.encode();
    }

    /// Who a peer has said that it is.
    pub fn identity(&self, peer: Peer) -> Option<&Identity> {
        let past = || self.peers.past(peer)?.identity.as_deref();
        self.channel(peer).and_then(|channel| channel.identity()).or_else(past)
    }

    /// What messages call a peer: its rank and host where those are known, and its number.
    pub fn title(&self, peer: Peer) -> String {
        title(peer, self.identity(peer))
    }

    /// Sends up to [`MAX_INJECT`](crate::limits::MAX_INJECT) bytes to the owner of a peer's engine, ahead of all that
    /// waits and with no credit. Returns whether a path had room. If that path then fails, they are lost.
    pub fn send_aside(&self, links: &mut impl Link, to: Peer, bytes: &[u8]) -> bool {
        self.channel(to).is_some_and(|channel| !channel.is_closed() && channel.send_aside(links, bytes))
    }

    /// The oldest of those that peers have sent.
    pub fn next_aside(&mut self) -> Option<(Peer, Vec<u8>)> {
        self.common.asides.pop_front()
    }

    /// How the peer's last channel ended, if one has.
    pub fn ending(&self, peer: Peer) -> Option<&Ending> {
        Some(&self.peers.past(peer)?.ending)
    }

    /// `None` if the peer has no channel, and else whether it has begun to carry messages.
    pub fn is_connected(&self, peer: Peer) -> Option<bool> {
        Some(self.channel(peer)?.lineage().last()?.is_greeted())
    }

    /// Whether something for the peer waits for room in a link.
    pub fn waits_for_links(&self, peer: Peer) -> bool {
        self.channel(peer).is_some_and(|channel| channel.waits_for_links())
    }

    /// The usable paths to a peer, the active path first.
    pub fn paths(&self, peer: Peer) -> Vec<(LinkId, &PathInfo)> {
        self.channel(peer).map_or(Vec::new(), |channel| channel.paths().describe())
    }

    /// The traffic with a peer, for each link that has carried some.
    pub fn traffic(&self, peer: Peer) -> Vec<(LinkId, Traffic)> {
        match self.channel(peer) {
            Some(channel) => channel.traffic_by_link().collect(),
            None => self.peers.past(peer).map_or(Vec::new(), |past| past.traffic.to_vec()),
        }
    }

    /// Each kind of protection that a peer's paths have had, by link.
    pub fn protections(&self, peer: Peer) -> &[(LinkId, Protection)] {
        let past = || self.peers.past(peer).map(|past| &*past.protections);
        self.channel(peer).map(|channel| channel.paths().protections()).or_else(past).unwrap_or_default()
    }

    /// The traffic with every peer that there has been, for each link that has carried some.
    pub fn total_traffic(&self) -> Vec<(LinkId, Traffic)> {
        let all = || self.channels.iter().map(|channel| channel.traffic()).chain([&self.past.traffic]);
        let links = (0..LinkId::COUNT).filter_map(LinkId::from_index);
        let totals = links.map(|link| (link, all().map(|by_link| by_link[link.index()]).sum::<Traffic>()));
        totals.filter(|(_, total)| *total != Traffic::default()).collect()
    }

    /// Whether there may be news of a peer.
    #[inline(always)]
    pub fn has_event(&self) -> bool {
        !self.common.events.is_empty()
    }

    /// The next news of a peer.
    pub fn next_event(&mut self) -> Option<PeerEvent> {
        let mut events = std::iter::from_fn(|| self.common.events.pop_front());
        events.find(|&PeerEvent::Ended(peer)| !self.peers.is_forgotten(peer))
    }

    /// The oldest news of a path that has not been taken.
    pub fn next_path_change(&mut self) -> Option<PathChange> {
        self.common.path_changes.pop_front()
    }

    /// How often a peer's paths have changed.
    pub fn path_counters(&self, peer: Peer) -> PathCounters {
        let past = || self.peers.past(peer).map(|past| past.counters);
        self.channel(peer).map(|channel| channel.paths().counters()).or_else(past).unwrap_or_default()
    }
}
