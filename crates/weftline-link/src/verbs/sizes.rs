//! How large a port's queues and pools are, given the device's limits and the locked-memory limit.

use super::credits::MIN_WINDOW;
use super::ib::sys;
use super::wire::PacketHead;
use crate::cipher::TAG_BYTES;
use crate::stream::MAX_FRAME_BYTES;

/// A buffer holds one packet, which holds at least the longest frame and a tag.
pub const BUFFER_BYTES: usize = (size_of::<PacketHead>() + MAX_FRAME_BYTES + TAG_BYTES).next_multiple_of(64);
/// From here on, the locked-memory limit changes no size.
pub const AMPLE_LOCKED_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub send_buffers: u32,
    /// Work requests in flight on one queue pair.
    pub pair_requests: u32,
    /// Work requests in flight on all of them.
    pub port_requests: u32,
    /// Receive buffers are added this many at a time.
    pub receive_step: u32,
    /// Receive buffers that busy paths share out.
    pub receive_share: u32,
    /// The most receive buffers.
    pub receive_limit: u32,
    /// Reads and atomics that a queue pair serves at once, and that it issues.
    pub reads_served: u8,
    pub reads_issued: u8,
    /// The longest RDMA read or write. Short enough that a frame behind it does not wait long.
    pub piece_bytes: usize,
}

/// The most that this process can pin, if there is a most.
pub fn lockable_bytes() -> Option<u64> {
    weftline_probe::locked_memory_limit().soft.filter(|_| !weftline_sys::limits::may_lock_any_memory())
}

impl Sizes {
    pub fn new(device: &sys::DeviceAttr, port: &sys::PortAttr, lockable: Option<u64>) -> Self {
        let lockable = lockable.unwrap_or(u64::MAX).min(AMPLE_LOCKED_BYTES) as u32;
        let buffers = lockable / BUFFER_BYTES as u32;
        // Every request in flight may complete at once, as when a port goes down.
        let completions = (lockable / 1024).clamp(64, 16384).min(device.max_cqe as u32);
        let mut receive_limit = completions / 4 * 3;
        if device.max_srq > 0 {
            receive_limit = receive_limit.min(device.max_srq_wr as u32);
        }
        let receive_share = (buffers / 4).min(receive_limit / 2).max(MIN_WINDOW);
        Self {
            send_buffers: (buffers / 8).clamp(2, 128),
            pair_requests: (completions / 4).min(128).min(device.max_qp_wr as u32),
            port_requests: completions / 4,
            receive_step: (receive_share / 2).clamp(MIN_WINDOW, 32),
            receive_share,
            receive_limit,
            reads_served: device.max_qp_rd_atom.clamp(0, 16) as u8,
            reads_issued: device.max_qp_init_rd_atom.clamp(0, 16) as u8,
            piece_bytes: port.max_msg_sz.clamp(BUFFER_BYTES as u32, 1 << 20) as usize,
        }
    }

    pub fn completions(&self) -> u32 {
        self.port_requests + self.receive_limit
    }
}
