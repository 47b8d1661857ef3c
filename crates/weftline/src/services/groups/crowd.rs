//! What ranks tell each other as their messages' immediate data.
//!
//! A waiter that loses its core for long takes the winner for a hog, and sleeps where it would yield. That is wrong if the
//! winner is a rank of its own. So ranks on crowded cores name those.

use std::sync::LazyLock;

use crate::header::Header;
use crate::worker::{Company, Core};

/// The high half of a core's name, whose lowest bit is clear. Containers on one machine have the same.
static MACHINE: LazyLock<u64> = LazyLock::new(|| super::digest_of(&weftline_sys::host::boot_id()) << 32);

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
    pub fn find_own_core(&mut self, core: &Core) {
        self.own = core.is_crowded().then(|| *MACHINE | (weftline_sys::thread::current_cpu() as u64) << 1);
    }

    #[inline(always)]
    pub fn sign(&self, header: Header, proposes_board: bool) -> Header {
        match self.own.unwrap_or(0) | u64::from(proposes_board) {
            0 => header,
            data => header.data(data),
        }
    }

    /// Returns whether the rank proposes a board.
    #[inline(always)]
    pub fn note(&mut self, rank: usize, data: Option<u64>) -> bool {
        self.cores[rank] = data.map(|data| data & !1);
        data.is_some_and(|data| data & 1 != 0)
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
