//! Rendezvous: the bytes of a long message, put or get, moved between users' buffers.
//!
//! The side that has the bytes keeps an [`Op`](super::ops::Op), and the side that wants them a
//! [`RendezvousReceive`], under one id. The wanting side drives: it fetches with the ticket if its link can,
//! pulls what is left as bulk, and pulls again what a dead path may have lost. So bulk needs no numbers
//! and no copies.

mod caution;
mod gpu_receive;
mod gpu_send;
mod receive;
mod send;
mod store;

use std::collections::VecDeque;

use hashbrown::HashMap;
use weftline_link::{Flow, PathId, Span};
use weftline_trace::hook::Origin;

use self::store::Store;
use super::{Channel, Violation};
use crate::common::Common;
use crate::completion::{Fault, Kind};
use crate::frame::{Extent, SERVED};
use crate::memory::Target;
use crate::message::{Incoming, Receive};
use crate::ranges::Ranges;
use crate::request::RequestId;
use crate::tracer;

/// The most that one pump fetches or stages for a channel, so that short messages get their turn.
const SLICE_BYTES: usize = 1 << 20;
/// A transfer of this length would not stay in the cache, and so lands past it.
const UNCACHED_BYTES: usize = 8 << 20;

/// Starts a ticket of GPU memory on this host, where a link's has the link's index.
const GPU_TICKET: u8 = u8::MAX;
/// Enough for the longest list, in a few thousand allocations.
const MAX_TICKET_BYTES: usize = 2 << 20;

/// What a rendezvous receive is for.
#[derive(Debug)]
pub(super) enum Purpose {
    /// Its target is the rendezvous receive's for now.
    Receive(Receive, Incoming),
    /// Its target is the engine's own.
    Store(Store),
    Put {
        extent: Extent,
        notify: Option<u64>,
        weight: usize,
    },
    Get,
}

/// What a rendezvous receive on a GPU waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum GpuStage {
    /// Bytes, as any rendezvous receive does.
    Open,
    /// The program's stream, before it asks for any.
    Unasked,
    /// A copy from the sender's GPU memory.
    Fetching,
    /// The sender's word that it still had that memory.
    Confirming,
    /// The last staged bytes to become visible.
    Settling,
}

#[derive(Debug)]
pub(super) struct RendezvousReceive {
    purpose: Purpose,
    /// Kept for as long as `pending_rdma` is above zero.
    target: Target,
    /// How many bytes are wanted. The target has room for them.
    len: usize,
    /// It lands past the cache.
    is_vast: bool,
    landed: Ranges,
    /// Empty if the rest must be pulled.
    ticket: Vec<u8>,
    /// The bytes before this have been fetched, pulled or promised.
    asked: usize,
    /// How many fetches into it a device has in hand.
    pending_rdma: u32,
    stage: GpuStage,
    /// It has failed, and ends once its pending RDMA has.
    fault: Option<Fault>,
    /// The sender of its message has asked that it be kept.
    is_kept: bool,
    /// When it began, if tracing was on.
    began: Option<Origin>,
}

impl RendezvousReceive {
    pub fn new(purpose: Purpose, target: Target, len: usize) -> Self {
        Self {
            purpose,
            target,
            len,
            is_vast: len >= UNCACHED_BYTES,
            landed: Ranges::default(),
            ticket: Vec::new(),
            asked: len,
            pending_rdma: 0,
            stage: GpuStage::Open,
            fault: None,
            is_kept: false,
            began: tracer::begin(),
        }
    }

    /// As one segment of `total` bytes.
    pub fn part_of(self, total: usize) -> Self {
        Self { is_vast: total >= UNCACHED_BYTES, ..self }
    }
}

/// An id in one of these queues may have ended since, and is dropped when its turn comes.
#[derive(Debug, Default)]
pub(super) struct Rendezvous {
    /// The ops in host memory whose `streaming` is set, in the order that they send.
    streams: VecDeque<u64>,
    /// The same for ops on a GPU.
    gpu_streams: VecDeque<u64>,
    /// By the sender's id, or for a get by ours with [`SERVED`] set.
    receives: HashMap<u64, RendezvousReceive>,
    /// The receives that have a ticket to use.
    fetches: VecDeque<u64>,
    /// The receives whose stage waits for a GPU.
    gpu_receives: Vec<u64>,
    /// The parts so far of a ticket that is arriving, within [`MAX_TICKET_BYTES`].
    gpu_ticket: Vec<u8>,
    /// A waiting message's id and how many of its bytes are pushed, until any of those has been dropped.
    pushing: Option<(u64, usize)>,
    pub caution: caution::Caution,
    /// The bytes that have landed with no gap before them. Those past a gap are sent again after each failover.
    headway: u64,
}

impl Rendezvous {
    pub fn has_bulk_to_send(&self) -> bool {
        !self.streams.is_empty()
    }

    pub fn has_fetches(&self) -> bool {
        !self.fetches.is_empty()
    }

    #[inline]
    pub fn waits_for_gpu(&self) -> bool {
        !self.gpu_streams.is_empty() || !self.gpu_receives.is_empty()
    }

    /// A number that grows as transfers advance, while there are any.
    pub fn headway(&self) -> Option<u64> {
        (!self.receives.is_empty()).then_some(self.headway)
    }

    pub fn is_receiving(&self, id: u64) -> bool {
        self.receives.contains_key(&id)
    }

    /// Readies the room for what our get or atomic `id` reads.
    pub fn expect_get(&mut self, id: u64, target: Target, len: usize, total: usize) {
        self.receives.insert(id | SERVED, RendezvousReceive::new(Purpose::Get, target, len).part_of(total));
    }

    /// Lets go of that room, which no device is writing. Returns whether there was any.
    pub fn drop_get(&mut self, id: u64) -> bool {
        self.receives.remove(&(id | SERVED)).is_some()
    }

    /// The first `len` bytes of a waiting message are right behind its header.
    pub fn expect_push(&mut self, id: u64, len: usize) {
        self.pushing = Some((id, len));
    }

    /// How many bytes of a message that has waited will still come unasked.
    pub fn take_push(&mut self, id: u64) -> usize {
        self.pushing.take_if(|push| push.0 == id).map_or(0, |(_, len)| len)
    }

    /// Each message that is being received, and its receive.
    pub fn arriving_messages(&self) -> impl Iterator<Item = (&Incoming, RequestId)> {
        self.receives.values().filter_map(|receive| match &receive.purpose {
            Purpose::Receive(receive, incoming)
            | Purpose::Store(Store { incoming, receive: Some(receive), .. }) => {
                Some((incoming, receive.request))
            }
            _ => None,
        })
    }

    /// The id of every receive, in an order that does not depend on hashing.
    pub fn receive_ids(&self) -> Vec<u64> {
        let mut ids: Vec<_> = self.receives.keys().copied().collect();
        ids.sort_unstable();
        ids
    }
}

impl Channel {
    /// The peer has ended one of our operations, or a get that we serve.
    pub(super) fn on_done(
        &mut self,
        common: &mut Common,
        path: PathId,
        id: u64,
        outcome: Result<(), Fault>,
        payload: Span<'_>,
    ) -> Result<Flow, Violation> {
        if id == 0 {
            self.accesses.on_unanswered_end(outcome);
            return Ok(Flow::Continue);
        }
        let Some(op) = self.ops.get(id) else { return Ok(Flow::Continue) };
        if id & SERVED != 0 {
            self.stop_serving(common, id);
            return Ok(Flow::Continue);
        }
        let kind = op.kind;
        // Its memory is the device's until that has finished, or its segments'.
        if kind != Kind::Send && (self.rdma.has_access(id) || op.series == id) {
            return Err(Violation("answered an access that it was never sent"));
        }
        if outcome.is_ok() && matches!(kind, Kind::Send | Kind::Put) {
            // The rest was fetched, or left out by a short receive.
            self.traffic[path.link().index()].bytes_sent += op.len.saturating_sub(op.streamed) as u64;
        }
        match (self.rendezvous.receives.get_mut(&(id | SERVED)), outcome) {
            (Some(receive), Ok(())) if payload.len() == receive.len && receive.pending_rdma == 0 => {
                receive.target.write(0, payload);
                if receive.target.is_device() {
                    return self.on_landed(common, path, id | SERVED, 0..payload.len());
                }
                self.traffic[path.link().index()].bytes_received += payload.len() as u64;
                self.rendezvous.headway += payload.len() as u64;
                self.rendezvous.receives.remove(&(id | SERVED));
                self.end_op(common, id, Ok(()));
            }
            (Some(_), Ok(())) => return Err(Violation("answered with the wrong number of bytes")),
            (Some(_), Err(fault)) => self.fail_rendezvous_receive(common, id | SERVED, fault),
            (None, _) => self.end_op(common, id, outcome),
        }
        // The user will now post the receive for the answer, whose bytes may be right behind.
        Ok(if kind == Kind::Send && self.ops.sends() == 0 { self.flow(common) } else { Flow::Continue })
    }
}
