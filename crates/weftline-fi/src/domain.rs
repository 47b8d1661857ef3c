//! A domain, and the state of all its objects under one optional lock.

use std::collections::HashMap;
use std::sync::Arc;

use slab::Slab;
use weftline::Key;

use crate::abi::*;
use crate::bound::Bound;
use crate::boundary::*;
use crate::cq::{Origin, Reader};
use crate::endpoint::Active;
use crate::fabric::Fabric;
use crate::lock::OptionalLock;
use crate::mr::Region;

pub struct Domain {
    pub state: OptionalLock<State>,
    pub fabric: Arc<Fabric>,
    pub format: u32,
    pub mr_mode: c_int,
}

#[derive(Default)]
pub struct State {
    pub endpoints: Slab<Active>,
    pub bound: Bound,
    pub regions: HashMap<u64, Region>,
}

// SAFETY: its pointers are the program's contexts and buffers, which belong to no one thread.
unsafe impl Send for State {}

/// A handle's way to its object: an index into one of the domain's slabs.
#[derive(Clone)]
pub struct Member {
    pub domain: Arc<Domain>,
    pub index: usize,
}

impl Member {
    pub fn new(domain: &Arc<Domain>, insert: impl FnOnce(&mut State) -> usize) -> Self {
        Self { domain: domain.clone(), index: domain.state.with(insert) }
    }

    #[inline(always)]
    pub fn with<R>(&self, action: impl FnOnce(&mut State, usize) -> R) -> R {
        self.domain.state.with(|state| action(state, self.index))
    }

    /// Removes its object from `slab`, unless that is in use.
    pub fn remove<T>(&self, slab: fn(&mut Bound) -> &mut Slab<T>, is_unused: fn(&T) -> bool) -> Result<()> {
        self.with(|state, index| {
            let slab = slab(&mut state.bound);
            require(is_unused(&slab[index]), FI_EBUSY).map(|()| drop(slab.remove(index)))
        })
    }

    /// The index of an object that is being bound to this one.
    pub fn sibling(&self, other: &Self) -> Result<usize> {
        require(Arc::ptr_eq(&self.domain, &other.domain), FI_EDOMAIN).map(|()| other.index)
    }
}

impl State {
    /// Has each endpoint prepare to sleep, and says whether all have nothing to do.
    pub fn arm(&mut self, endpoints: &[usize]) -> bool {
        endpoints.iter().all(|&index| self.endpoints[index].arm(&mut self.bound))
    }

    /// Makes progress on the endpoints that a counter counts for, and shows each to `then`.
    pub fn drive_counter(&mut self, counter: usize, mut then: impl FnMut(&mut Active, &mut Bound)) {
        let mut drive = |endpoint: &mut Active, bound: &mut Bound| {
            endpoint.progress(bound, &mut Reader::NONE.clone());
            then(endpoint, bound);
        };
        for at in 0..self.bound.counters[counter].endpoints.len() {
            drive(&mut self.endpoints[self.bound.counters[counter].endpoints[at]], &mut self.bound);
        }
        if self.bound.counters[counter].regions > 0 {
            for (_, endpoint) in &mut self.endpoints {
                if endpoint.reliable().is_some_and(|it| it.counts_accesses()) && endpoint.own().enabled {
                    drive(endpoint, &mut self.bound);
                }
            }
        }
    }

    /// Makes progress on the endpoints of a completion queue.
    #[inline(always)]
    pub fn drive(&mut self, queue: usize, reader: &mut Reader) {
        let mut at = 0;
        while let Some(&endpoint) = self.bound.queues[queue].endpoints.get(at) {
            self.endpoints[endpoint].progress(&mut self.bound, reader);
            at += 1;
        }
    }

    /// The address of whoever sent what an entry reports.
    pub fn source(&mut self, origin: Origin) -> fi_addr_t {
        match origin {
            Origin::Unknown => FI_ADDR_NOTAVAIL,
            Origin::Address(address) => address,
            Origin::Peer(endpoint, peer) => (self.endpoints[endpoint].reliable())
                .and_then(|endpoint| endpoint.source(&self.bound, peer))
                .unwrap_or(FI_ADDR_NOTAVAIL),
        }
    }

    /// Registers a region with every endpoint, or with none.
    pub fn open_region(&mut self, key: u64, region: Region) -> Result<()> {
        require(!self.regions.contains_key(&key), FI_ENOKEY)?;
        let opened = self.endpoints.iter_mut().try_for_each(|(_, endpoint)| region.open_on(endpoint));
        self.regions.insert(key, region);
        opened.inspect_err(|_| self.close_region(key))
    }

    pub fn close_region(&mut self, key: u64) {
        self.regions.remove(&key);
        for endpoint in self.endpoints.iter_mut().filter_map(|(_, endpoint)| endpoint.reliable()) {
            endpoint.port.inner.raw().revoke(Key::from_bits(key));
            endpoint.count_accesses(&mut self.bound);
        }
        if let Some(counter) = self.bound.region_counters.remove(&key) {
            self.bound.counters[counter].regions -= 1;
        }
    }
}
