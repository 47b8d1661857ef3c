//! Waiting where ranks outnumber cores.
//!
//! A waiter that loses its core for long takes the winner for a hog, and sleeps where it would yield. That is wrong if the
//! winner is a rank of its own. So ranks on crowded cores tell each other those, as their messages' immediate data.

use super::entry::Entry;
use crate::header::Header;
use crate::worker::{Company, Core};

pub(super) struct Crowd {
    /// Our core while it is crowded, and each rank's as of its last message.
    own: Option<u64>,
    cores: Vec<Option<u64>>,
}

impl Crowd {
    pub fn new(size: usize) -> Self {
        Self { own: None, cores: vec![None; size] }
    }

    #[inline(always)]
    pub fn sign(&self, header: Header) -> Header {
        self.own.map_or(header, |core| header.data(core))
    }

    #[inline(always)]
    pub fn note(&mut self, rank: usize, core: Option<u64>) {
        self.cores[rank] = core;
    }

    #[inline(always)]
    pub fn company(&self) -> Company {
        if self.own.is_some() && self.cores.contains(&self.own) {
            Company::OnThisCore
        } else {
            Company::OnOtherCores
        }
    }
}

impl Entry {
    #[inline(always)]
    pub(super) fn find_own_core(&mut self, core: &Core) {
        let is_crowded = core.is_crowded() && self.topology.is_on_one_host();
        self.crowd.own = is_crowded.then(|| weftline_sys::thread::current_cpu() as u64);
    }
}
