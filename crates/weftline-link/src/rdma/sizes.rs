//! How large a port's queues and pools are, given the device's limits and the locked-memory limit.

use super::credits::MIN_WINDOW;
use super::wire::PacketHead;
use crate::cipher::TAG_BYTES;
use crate::stream::MAX_FRAME_BYTES;

/// A buffer holds one packet, which holds at least the longest frame and a tag.
pub const BUFFER_BYTES: usize = (size_of::<PacketHead>() + MAX_FRAME_BYTES + TAG_BYTES).next_multiple_of(64);
/// The most that a queue pair is asked to send inline. More only makes its queue larger.
pub const MOST_INLINE_BYTES: u32 = 220;
/// From here on, the locked-memory limit changes no size.
pub const AMPLE_LOCKED_BYTES: u64 = 64 << 20;

/// The most that a port's device can do.
pub struct Limits {
    /// Entries of a completion queue.
    pub completions: u32,
    /// Entries of a shared receive queue, if it has those.
    pub shared_receives: Option<u32>,
    /// Entries of either queue of a pair.
    pub pair_requests: u32,
    pub reads_served: u32,
    pub reads_issued: u32,
    pub request_bytes: u32,
    pub registrations: usize,
}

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
    pub fn new(device: &Limits, lockable: Option<u64>) -> Self {
        let lockable = lockable.unwrap_or(u64::MAX).min(AMPLE_LOCKED_BYTES) as u32;
        let buffers = lockable / BUFFER_BYTES as u32;
        // Every request in flight may complete at once, as when a port goes down.
        let completions = (lockable / 1024).clamp(64, 16384).min(device.completions);
        let receive_limit = (completions / 4 * 3).min(device.shared_receives.unwrap_or(u32::MAX));
        let receive_share = (buffers / 4).min(receive_limit / 2).max(MIN_WINDOW);
        Self {
            send_buffers: (buffers / 8).clamp(2, 128),
            pair_requests: (completions / 4).min(128).min(device.pair_requests),
            port_requests: completions / 4,
            receive_step: (receive_share / 2).clamp(MIN_WINDOW, 32),
            receive_share,
            receive_limit,
            reads_served: device.reads_served.min(16) as u8,
            reads_issued: device.reads_issued.min(16) as u8,
            piece_bytes: device.request_bytes.clamp(BUFFER_BYTES as u32, 1 << 20) as usize,
        }
    }

    pub fn completions(&self) -> u32 {
        self.port_requests + self.receive_limit
    }
}
