//! The side of a rendezvous that wants the bytes, and drives the transfer.

use std::ops::Range;

use weftline_link::{Chunk, Direct, Fetch, Flow, Link, LinkId, PathId, Span, SpanMut};
use weftline_trace::hook::Origin;

use super::{GpuStage, Purpose, RendezvousReceive, SLICE_BYTES};
use crate::channel::rdma::{PendingRdma, Work};
use crate::channel::{Channel, Violation};
use crate::common::Common;
use crate::completion::Fault;
use crate::frame::{Frame, SERVED};
use crate::memory::{Target, with_parts};
use crate::message::{Body, Incoming, Message, Receive};
use crate::tracer;

/// The most fetches that a device may have in hand for one transfer.
const MAX_FETCHES_PER_RECEIVE: u32 = 4;
/// What handing one over counts against a pump's budget. The device does the copying, so many may start at once.
const START_COST: usize = 4 << 10;

impl Channel {
    /// Starts to land a message whose first `pushed` bytes are on their way.
    pub(in crate::channel) fn start_receiving(
        &mut self,
        common: &mut Common,
        incoming: Incoming,
        mut receive: Receive,
        ticket: Vec<u8>,
        pushed: usize,
    ) {
        receive.start_filling(&mut common.requests, &incoming);
        let target = std::mem::replace(&mut receive.target, Target::EMPTY);
        let len = incoming.len.min(target.len());
        self.start_rendezvous_receive(
            common,
            incoming.id,
            RendezvousReceive::new(Purpose::Receive(receive, incoming), target, len),
            ticket,
            pushed,
        );
    }

    pub(in crate::channel) fn start_rendezvous_receive(
        &mut self,
        common: &mut Common,
        id: u64,
        mut receive: RendezvousReceive,
        ticket: Vec<u8>,
        pushed: usize,
    ) {
        (receive.asked, receive.ticket) = (pushed.min(receive.len), ticket);
        let twin = self.rendezvous.receives.insert(id, receive);
        debug_assert!(twin.is_none());
        self.ask(common, id);
        self.settle(common, id);
    }

    /// Sees that the rest of a rendezvous receive's bytes will come.
    pub(super) fn ask(&mut self, common: &mut Common, id: u64) {
        let Some(receive) =
            self.rendezvous.receives.get_mut(&id).filter(|receive| receive.asked < receive.len)
        else {
            return;
        };
        if receive.target.device().is_some_and(|device| device.is_busy()) {
            return self.watch(common, id, GpuStage::Unasked);
        }
        if receive.ticket.is_empty() {
            let from = std::mem::replace(&mut receive.asked, receive.len);
            let pull = Frame::Pull {
                id,
                from: from as u64,
                to: receive.len as u64,
                to_gpu: receive.target.is_device(),
            };
            self.queue(common, pull, Span::EMPTY);
        } else {
            self.rendezvous.fetches.push_back(id);
            self.mark(common);
        }
    }

    /// Gives up fetching, and pulls all from the first byte that has not landed.
    pub(super) fn pull_again(&mut self, common: &mut Common, id: u64) {
        // A copy between GPUs needs no path.
        let needs_bytes = |receive: &&mut RendezvousReceive| {
            receive.fault.is_none() && !matches!(receive.stage, GpuStage::Fetching | GpuStage::Confirming)
        };
        if let Some(receive) = self.rendezvous.receives.get_mut(&id).filter(needs_bytes) {
            (receive.asked, receive.ticket) = (receive.landed.prefix(), Vec::new());
            self.ask(common, id);
        }
    }

    pub(in crate::channel) fn on_offer(&mut self, common: &mut Common, id: u64, ticket: Vec<u8>) {
        if let Some(receive) =
            self.rendezvous.receives.get_mut(&(id | SERVED)).filter(|receive| receive.pending_rdma == 0)
        {
            (receive.asked, receive.ticket) = (receive.landed.prefix(), ticket);
            self.ask(common, id | SERVED);
        }
    }

    pub(in crate::channel) fn on_rewind(&mut self, common: &mut Common) {
        self.rendezvous.pushing = None;
        for id in self.rendezvous.receive_ids() {
            self.pull_again(common, id);
        }
    }

    /// Fetches about a slice. Returns whether anything moved.
    pub(in crate::channel) fn fetch_next(&mut self, common: &mut Common, links: &mut impl Link) -> bool {
        let (mut moved, mut budget) = (false, SLICE_BYTES / 8);
        while let Some(&id) = self.rendezvous.fetches.front().filter(|_| budget > 0) {
            let issuer =
                self.rendezvous.receives.get(&id).and_then(|receive| self.fetcher(*receive.ticket.first()?));
            let wanted = |receive: &&mut RendezvousReceive| {
                receive.asked < receive.len && !receive.ticket.is_empty() && receive.fault.is_none()
            };
            let Some(receive) = self.rendezvous.receives.get_mut(&id).filter(wanted) else {
                self.rendezvous.fetches.pop_front();
                continue;
            };
            let (from, token, began) = (receive.asked, common.next_serial(), tracer::begin());
            let mut range = from..receive.len.min(from + SLICE_BYTES);
            let outcome = (receive.pending_rdma < MAX_FETCHES_PER_RECEIVE).then(|| {
                let (ticket, total) = (&receive.ticket[..], receive.len as u64);
                let fetch = || Fetch { ticket, offset: from as u64, total, into: &[], token };
                // A ticket may be good on only one of its link's paths, and the others decline it.
                let usable = self.paths.usable();
                let others = usable
                    .filter(|&path| issuer.is_some_and(|first| first != path && first.link() == path.link()));
                let mut outcomes = issuer.into_iter().chain(others).map(|path| {
                    if let Some(device) = receive.target.device() {
                        // SAFETY: as below.
                        return (path, unsafe { device.fetch_by_link(links, path, fetch(), range.end) });
                    }
                    with_parts(receive.target.range(from, range.len()), |into| {
                        range.end = from + into.iter().map(|part| part.len()).sum::<usize>();
                        // SAFETY: the receive keeps its target until the fetch ends, or its path is closed.
                        (path, unsafe { links.fetch(path, Fetch { into, ..fetch() }) })
                    })
                });
                outcomes
                    .find(|outcome| outcome.1 != Direct::Declined)
                    .unwrap_or((PathId::new(LinkId::SELF, 0), Direct::Declined))
            });
            match outcome {
                None | Some((_, Direct::Later)) => break,
                Some((_, Direct::Declined)) => {
                    receive.ticket.clear();
                    self.ask(common, id);
                }
                Some((path, started)) => {
                    (receive.asked, receive.pending_rdma) = (range.end, receive.pending_rdma + 1);
                    budget =
                        budget.saturating_sub(if started == Direct::Done { range.len() } else { START_COST });
                    if started == Direct::Done {
                        self.end_fetch(common, path, id, (range, began), true);
                    } else {
                        self.rdma.insert(token, PendingRdma { path, id, work: Work::Fetch(range, began) });
                    }
                }
            }
            moved = true;
        }
        moved
    }

    /// A device has fetched `range` of a transfer, or has failed to.
    pub(in crate::channel) fn end_fetch(
        &mut self,
        common: &mut Common,
        path: PathId,
        id: u64,
        (range, began): (Range<usize>, Option<Origin>),
        ok: bool,
    ) {
        common.inbox.tracer.copied(self.peer, began, path.link(), range.start as u64, range.len());
        if let Some(receive) = self.rendezvous.receives.get_mut(&id) {
            receive.pending_rdma -= 1;
        }
        if !ok {
            self.pull_again(common, id);
            self.settle(common, id);
        } else if self.on_landed(common, path, id, range).is_err() {
            self.pull_again(common, id);
        }
    }

    /// The part of a rendezvous receive that `len` bytes at `chunk` fall in, and whether the whole outruns the cache.
    fn place_of(&mut self, chunk: Chunk, len: usize) -> Option<(&mut Target, Range<usize>, bool)> {
        let receive =
            self.rendezvous.receives.get_mut(&chunk.transfer).filter(|receive| receive.fault.is_none())?;
        let start = usize::try_from(chunk.offset).ok().filter(|&start| start < receive.len)?;
        Some((&mut receive.target, start..start + len.min(receive.len - start), receive.is_vast))
    }

    /// Bulk for a transfer that has ended, or was never matched, is dropped.
    pub fn on_bulk(
        &mut self,
        common: &mut Common,
        path: PathId,
        chunk: Chunk,
        bytes: Span<'_>,
    ) -> Result<Flow, Violation> {
        let Some((target, range, is_vast)) = self.place_of(chunk, bytes.len()) else {
            self.rendezvous.pushing = None;
            return Ok(Flow::Continue);
        };
        let began = tracer::begin();
        if is_vast && !target.is_device() {
            weftline_link::scatter_past_cache(target.range(range.start, range.len()), bytes);
        } else {
            target.write(range.start, bytes.take(range.len()));
        }
        common.inbox.tracer.copied(self.peer, began, path.link(), chunk.offset, range.len());
        self.on_landed(common, path, chunk.transfer, range)
    }

    /// Has `fill` write bulk in place, and returns what it wrote.
    pub fn land(
        &mut self,
        chunk: Chunk,
        len: usize,
        fill: &mut dyn FnMut(&[SpanMut<'_>]) -> usize,
    ) -> Option<Range<usize>> {
        let (target, range, _) = self.place_of(chunk, len)?;
        if let Some(device) = target.device() {
            return device.fill(range.start, range.len(), fill).map(|len| range.start..range.start + len);
        }
        let filled = with_parts(target.range(range.start, range.len()), fill);
        Some(range.start..range.start + filled.min(range.len()))
    }

    pub fn on_landed(
        &mut self,
        common: &mut Common,
        path: PathId,
        id: u64,
        range: Range<usize>,
    ) -> Result<Flow, Violation> {
        self.traffic[path.link().index()].bytes_received += range.len() as u64;
        if let Some(RendezvousReceive { landed, .. }) = self.rendezvous.receives.get_mut(&id) {
            let before = landed.prefix();
            if !landed.insert(range) {
                return Err(Violation("cut a transfer into too many pieces"));
            }
            self.rendezvous.headway += (landed.prefix() - before) as u64;
        }
        Ok(self.settle(common, id))
    }

    pub(in crate::channel) fn on_withdraw(&mut self, common: &mut Common, id: u64, abandoned: bool) {
        match self.rendezvous.receives.get(&id).map(|receive| &receive.purpose) {
            Some(Purpose::Receive(..) | Purpose::Store(_)) if abandoned => {
                self.fail_rendezvous_receive(common, id, Fault::Withdrawn)
            }
            Some(Purpose::Put { .. }) => self.fail_rendezvous_receive(common, id, Fault::Cancelled),
            Some(_) => {}
            None => {
                if self.stop_serving(common, id | SERVED) {
                    self.queue(common, Frame::Done { id, outcome: Err(Fault::Cancelled) }, Span::EMPTY);
                }
            }
        }
    }

    pub(in crate::channel) fn fail_rendezvous_receive(&mut self, common: &mut Common, id: u64, fault: Fault) {
        if let Some(receive) = self.rendezvous.receives.get_mut(&id) {
            receive.fault.get_or_insert(fault);
        }
        self.settle(common, id);
    }

    /// Ends a rendezvous receive if it is whole or has failed, and no device is writing to it.
    pub(super) fn settle(&mut self, common: &mut Common, id: u64) -> Flow {
        let over = |receive: &RendezvousReceive| {
            receive.pending_rdma == 0 && (receive.fault.is_some() || receive.landed.prefix() >= receive.len)
        };
        let hashbrown::hash_map::Entry::Occupied(mut entry) = self.rendezvous.receives.entry(id) else {
            return Flow::Continue;
        };
        if !over(entry.get()) {
            return Flow::Continue;
        }
        if entry.get().target.is_device() && !entry.get_mut().is_visible(common) {
            self.watch(common, id, GpuStage::Settling);
            return Flow::Continue;
        }
        let RendezvousReceive { purpose, target, fault, len, began, is_kept, .. } = entry.remove();
        if let Some(began) = began {
            let serial = match &purpose {
                Purpose::Receive(receive, _) => Some(receive.serial),
                Purpose::Get => Some(id & !SERVED),
                Purpose::Store(_) | Purpose::Put { .. } => None,
            };
            self.trace_transfer(common, began, serial, len, fault);
        }
        let outcome = fault.map_or(Ok(()), Err);
        if !matches!(purpose, Purpose::Store(_)) {
            self.queue(common, Frame::Done { id, outcome: outcome.map_err(Fault::for_sender) }, Span::EMPTY);
        }
        match purpose {
            Purpose::Store(store) => return self.end_store(common, store, (target, is_kept), outcome),
            Purpose::Receive(receive, incoming) => {
                common.inbox.finish(&mut common.requests, Receive { target, ..receive }, &incoming, outcome);
                return self.flow(common);
            }
            Purpose::Put { extent, notify, weight } => {
                self.accesses.end_transfer(extent.key, id, weight);
                self.end_put(common, extent, notify, outcome.is_ok())
            }
            Purpose::Get => self.end_op(common, id & !SERVED, outcome),
        }
        Flow::Continue
    }

    /// Cancels every receive that is taking one of this peer's messages.
    pub fn abandon_receives(&mut self, common: &mut Common, links: &mut impl Link) {
        let mut receives = Vec::from_iter(self.leave_arrival(common, |_| true));
        for id in self.rendezvous.receive_ids() {
            receives.extend(self.leave_transfer(common, links, id, |_| true));
        }
        for receive in receives {
            common.inbox.fail(&mut common.requests, receive.request, Fault::Cancelled);
        }
    }

    /// Takes the receive with this serial away from transfer `id`, or else from the eager message that is arriving.
    /// Nothing touches its room from then on, and the message waits for another.
    pub fn take_back(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        id: u64,
        serial: u64,
    ) -> Option<Receive> {
        let chosen = |receive: &Receive| receive.serial == serial;
        self.leave_transfer(common, links, id, chosen).or_else(|| self.leave_arrival(common, chosen))
    }

    fn leave_transfer(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        id: u64,
        chosen: impl Fn(&Receive) -> bool,
    ) -> Option<Receive> {
        if !matches!(&self.rendezvous.receives.get(&id)?.purpose, Purpose::Receive(receive, _) if chosen(receive))
        {
            return self.leave_store(common, id, chosen);
        }
        self.stop_rdma(common, links, id, true);
        let RendezvousReceive {
            purpose: Purpose::Receive(receive, incoming),
            mut target,
            ticket,
            is_kept,
            ..
        } = self.rendezvous.receives.remove(&id)?
        else {
            return None;
        };
        if let Some(device) = target.device() {
            device.memory.end_fetches();
        }
        let incoming = Incoming { is_interrupted: true, ..incoming };
        self.place(common, Message { incoming, body: Body::Remote(ticket) });
        if is_kept {
            self.on_keep(common, id);
        }
        self.start_storing(common, id, is_kept, incoming.len <= target.len());
        Some(Receive { target, ..receive })
    }
}
