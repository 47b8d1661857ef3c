//! The protocol's limits. A peer that passes one has broken the protocol.

use std::time::Duration;

/// Every message is in a context, and matches only receives in the same one. Their ids are below this.
#[doc(hidden)]
pub const CONTEXTS: u16 = 1 << 12;
/// The most messages to one peer that may wait for a receive with their data held back.
pub const MAX_WAITING_HEADERS: usize = 1 << 20;
/// The most pieces in one list or plan, and the most pages in one transfer.
pub const MAX_PIECES: usize = 1 << 22;
/// The most bytes in an operation that frees its buffer before it returns.
pub const MAX_INJECT: usize = weftline_link::MAX_PAYLOAD;
/// The most operand bytes in one atomic operation.
pub const MAX_ATOMIC_BYTES: usize = weftline_link::MAX_PAYLOAD / 2;
/// The most notifications from one peer that may wait to be taken. Further puts wait at the sender.
pub const MAX_NOTIFICATIONS: u64 = 1 << 16;
/// At least this many of the peers that have ended are remembered. An older one is forgotten as a new
/// peer comes: its address, counters and event go, and using it still fails.
pub const PAST_PEERS: usize = 1024;
/// With no timeout set, closing gives up what has not completed once its channel has been still for this long.
#[doc(hidden)]
pub const CLOSE_PATIENCE: Duration = Duration::from_secs(10);

/// The most pieces that a peer takes in one list. A longer one goes as a [series](crate::series).
pub(crate) const MAX_SENT_PIECES: usize = 100_000;
/// The most accesses to one peer that may await an answer. A list counts once more for each 256 pieces.
pub(crate) const MAX_ACCESSES: usize = 4096;
/// The longest message that is ever sent without waiting for its receive.
pub(crate) const MAX_EAGER: usize = weftline_link::MAX_FILLED;
/// Up to this length, every link would send a message eagerly.
pub(crate) const ALWAYS_EAGER: usize = 4096;
/// The credit that an eager message costs, beyond its bytes.
pub(crate) const MESSAGE_OVERHEAD: usize = 128;
/// With this much that the link has yet to take, new operations wait in their own buffers.
pub(crate) const BACKLOG_BYTES: usize = 64 << 10;
/// The most that copies of injected operations may hold, for one peer.
pub(crate) const MAX_HELD_BYTES: usize = 256 << 20;
/// A peer that lets this many bytes of answers pile up is not reading them.
pub(crate) const MAX_ANSWER_BYTES: usize = 256 << 20;

#[inline(always)]
pub(crate) fn eager_cost(len: usize) -> u64 {
    (len + MESSAGE_OVERHEAD) as u64
}

pub(crate) fn access_weight(pieces: usize) -> usize {
    1 + pieces / 256
}
