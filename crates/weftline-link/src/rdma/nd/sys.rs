//! Work requests, their results and rights, under the names that the shared code has from verbs.

use super::spi::Status;
pub use super::spi::{Completion, Sge};

// The first four are NetworkDirect's own bits. The others mean nothing to it.
pub const ACCESS_LOCAL_WRITE: u32 = 1;
pub const ACCESS_REMOTE_READ: u32 = 2;
pub const ACCESS_REMOTE_WRITE: u32 = 4;
pub const ACCESS_READ_SINK: u32 = 8;
pub const ACCESS_REMOTE_ATOMIC: u32 = 1 << 8;
pub const ACCESS_MW_BIND: u32 = 1 << 9;
pub const ACCESS_ON_DEMAND: u32 = 1 << 10;
pub const ACCESS_RELAXED_ORDERING: u32 = 1 << 11;

pub const WR_SEND: u32 = 0;
pub const WR_RDMA_READ: u32 = 1;
pub const WR_RDMA_WRITE: u32 = 2;
// No adapter has these two, so they are never posted.
pub const WR_ATOMIC_CMP_AND_SWP: u32 = 3;
pub const WR_ATOMIC_FETCH_AND_ADD: u32 = 4;

/// NetworkDirect has the opposite in this place, `ND_OP_FLAG_SILENT_SUCCESS`. The other two are its own.
pub const SEND_SIGNALED: u32 = 1;
pub const SEND_FENCE: u32 = 2;
pub const SEND_INLINE: u32 = 0x20;

pub const WC_SUCCESS: u32 = Status::SUCCESS.0;
pub const WC_WR_FLUSH_ERR: u32 = Status::CANCELED.0;

#[derive(Clone, Copy, Default)]
pub struct SendWr {
    pub wr_id: u64,
    pub next: *mut SendWr,
    pub sg_list: *mut Sge,
    pub num_sge: u32,
    pub opcode: u32,
    pub send_flags: u32,
    pub remote_addr: u64,
    pub remote_key: u32,
}

impl SendWr {
    #[inline]
    pub fn set_key(&mut self, remote_key: u32, _operands: [u64; 2]) {
        self.remote_key = remote_key;
    }

    /// That is for XRC alone.
    #[inline]
    pub fn set_queue(&mut self, _queue: u32) {}
}

#[derive(Clone, Copy, Default)]
pub struct RecvWr {
    pub wr_id: u64,
    pub next: *mut RecvWr,
    pub sg_list: *mut Sge,
    pub num_sge: u32,
}

#[derive(Clone, Copy)]
pub struct QpCap {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}
