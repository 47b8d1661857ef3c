//! Between an address vector's entries and the raw layer's peers, looked up once and then remembered.
//!
//! A socket address only names a listener. Its peer is known once we have called there, or once that peer has
//! called us and said by which name it goes.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;

use weftline::{Connecting, Peer};

use super::Endpoint;
use crate::abi::*;
use crate::bound::Bound;
use crate::boundary::*;
use crate::name::Name;
use crate::port::{Topic, explain};

#[derive(Default)]
pub struct Directory {
    /// By `fi_addr_t`.
    peers: Vec<Option<Peer>>,
    /// Where each peer is in `peers`.
    cached: BTreeSet<(Peer, fi_addr_t)>,
    /// By peer.
    sources: HashMap<Peer, fi_addr_t>,
    calls: HashMap<SocketAddr, Connecting>,
    by_socket: HashMap<SocketAddr, Peer>,
    /// Every name that each has gone by, oldest first.
    sockets: HashMap<Peer, Vec<SocketAddr>>,
}

impl Directory {
    /// The peer at `address`, if it has been looked up.
    #[inline(always)]
    pub fn known(&self, address: fi_addr_t) -> Option<Peer> {
        *self.peers.get(address as usize)?
    }

    pub fn learn(&mut self, at: SocketAddr, peer: Peer) {
        let replaced = self.by_socket.insert(at, peer);
        if replaced != Some(peer) {
            replaced.into_iter().for_each(|replaced| self.drop_cached(replaced));
            self.sockets.entry(peer).or_default().push(at);
        }
    }

    /// Another process may come to listen there, so it is called afresh.
    pub fn peer_gone(&mut self, peer: Peer) {
        let Some(names) = self.sockets.get(&peer) else { return };
        for at in names {
            if self.by_socket.get(at) == Some(&peer) {
                self.by_socket.remove(at);
            }
        }
        self.drop_cached(peer);
    }

    fn cache(&mut self, address: fi_addr_t, peer: Peer) {
        self.peers.resize(self.peers.len().max(address as usize + 1), None);
        self.peers[address as usize] = Some(peer);
        self.cached.insert((peer, address));
    }

    fn drop_cached(&mut self, peer: Peer) {
        for (_, address) in self.cached.extract_if((peer, 0)..=(peer, fi_addr_t::MAX), |_| true) {
            self.peers[address as usize] = None;
        }
    }
}

impl Endpoint {
    /// The peer that a transfer means by `address`.
    #[inline(always)]
    pub(super) fn peer(&mut self, bound: &Bound, address: fi_addr_t) -> Result<Peer> {
        self.directory.known(address).map_or_else(|| self.look_up(bound, address), Ok)
    }

    #[inline(never)]
    fn look_up(&mut self, bound: &Bound, address: fi_addr_t) -> Result<Peer> {
        require(self.own.enabled, FI_EOPBADSTATE)?;
        if self.info.endpoint.r#type == FI_EP_MSG {
            return self.connection.peer();
        }
        let peer = match bound.tables[self.own.table.ok_or(Errno(FI_ENOAV))?].name(address)? {
            Name::Native(address) => self.port.inner.peer(&address),
            Name::Socket(at) => self.call(at)?,
        };
        self.directory.cache(address, peer);
        Ok(peer)
    }

    /// Fails with `FI_EAGAIN` until whoever is at `at` has answered.
    fn call(&mut self, at: SocketAddr) -> Result<Peer> {
        if let Some(&peer) = self.directory.by_socket.get(&at) {
            self.directory.calls.remove(&at);
            return Ok(peer);
        }
        let call = match self.directory.calls.entry(at) {
            Entry::Occupied(call) => call.into_mut(),
            Entry::Vacant(none) => none.insert(self.port.inner.start_connect(at, None).map_err(explain)?),
        };
        let answer = self.port.inner.try_connect(call).transpose().ok_or(Errno(FI_EAGAIN))?;
        self.directory.calls.remove(&at);
        let peer = answer.map_err(explain)?;
        self.port.send_note(peer, Topic::Hello, self.port.name, &[])?;
        self.directory.learn(at, peer);
        Ok(peer)
    }

    /// The address vector's entry for a peer, if it has one.
    pub fn source(&mut self, bound: &Bound, peer: Peer) -> Option<fi_addr_t> {
        if let Some(&address) = self.directory.sources.get(&peer) {
            return Some(address);
        }
        let table = &bound.tables[self.own.table?];
        let names = [
            self.directory.sockets.get(&peer).map(|names| Name::Socket(names[0])),
            self.port.inner.address_of(peer).map(Name::Native),
        ];
        let address = *names.iter().flatten().find_map(|name| table.addresses_of(name).first())?;
        self.directory.sources.insert(peer, address);
        Some(address)
    }

    /// An entry has been removed from the address vector.
    pub fn forget(&mut self, address: fi_addr_t, name: Name) {
        if let Some(peer) = self.directory.peers.get_mut(address as usize).and_then(Option::take) {
            self.directory.cached.remove(&(peer, address));
        }
        self.directory.sources.clear();
        name.socket().map(|at| self.directory.calls.remove(&at));
    }
}
