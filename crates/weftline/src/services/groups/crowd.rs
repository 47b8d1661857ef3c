//! Waiting where ranks outnumber cores.
//!
//! A waiter that loses its core for long takes the winner for a hog, and sleeps where it would yield. That is wrong if the
//! winner is a rank of its own. So ranks on crowded cores tell each other those, as their messages' immediate data.

use crate::header::Header;
use crate::worker::{Company, Core};

pub(super) struct Crowd {
    /// In the high half of a core's name. Containers on one machine have the same.
    machine: u64,
    /// Our core while it is crowded, and each rank's as of its last message.
    own: Option<u64>,
    cores: Vec<Option<u64>>,
}

impl Crowd {
    pub fn new(size: usize) -> Self {
        let boot = blake3::hash(weftline_sys::host::boot_id().as_bytes());
        let machine = u64::from_le_bytes(std::array::from_fn(|at| boot.as_bytes()[at])) << 32;
        Self { machine, own: None, cores: vec![None; size] }
    }

    #[inline(always)]
    pub fn find_own_core(&mut self, core: &Core) {
        self.own = core.is_crowded().then(|| self.machine | weftline_sys::thread::current_cpu() as u64);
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
