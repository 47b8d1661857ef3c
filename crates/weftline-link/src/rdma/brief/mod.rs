//! The usual packet: one short frame, in clear, on a path that has nothing else to do.
//!
//! It needs no send buffer and waits in no queue. The checks are made once for some thirty packets, which gives a
//! *budget* for sending or for receiving on one path. Whatever these steps turn away goes through `packets`, which
//! reads and writes the same bytes.

mod receive;
mod send;

use std::ops::{Deref, DerefMut};

use self::receive::ReceiveBudget;
use self::send::SendBudget;
use super::Rdma;
use super::path::{Path, Stage};
use crate::{LinkId, PathId};

/// A packet's head, a frame's prefix, two words and 192 bytes.
const MOST_BYTES: usize = 224;
/// The most packets in a budget.
const MOST_PACKETS: u32 = 32;
const NO_PATH: PathId = PathId::new(LinkId::RDMA, 1 << super::path::SLOT_BITS);

/// The link with its budgets. They point into the link and count on it to stand still, so other modules can change it
/// only through [`DerefMut`], which ends them.
pub(crate) struct RdmaDriver {
    sending: SendBudget,
    receiving: ReceiveBudget,
    /// For a packet that its sender does not keep.
    scratch: Vec<u64>,
    link: Rdma,
}

impl RdmaDriver {
    pub(super) fn new(link: Rdma) -> Self {
        let scratch = Vec::with_capacity(MOST_BYTES / 8);
        Self { sending: SendBudget::default(), receiving: ReceiveBudget::default(), scratch, link }
    }
}

impl Deref for RdmaDriver {
    type Target = Rdma;

    fn deref(&self) -> &Rdma {
        &self.link
    }
}

impl DerefMut for RdmaDriver {
    #[inline(never)]
    fn deref_mut(&mut self) -> &mut Rdma {
        self.sending.end(&mut self.link);
        self.receiving.end(&mut self.link);
        &mut self.link
    }
}

impl Drop for RdmaDriver {
    fn drop(&mut self) {
        self.deref_mut();
    }
}

impl Path {
    fn is_plain(&self) -> bool {
        self.stage == Stage::Up && self.sealing.is_none()
    }
}
