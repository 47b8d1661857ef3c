//! What the adapter does by itself: fetches of exposed memory, and puts, gets and atomics on regions.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use weftline_mem::device::Block;
use zerocopy::{FromBytes, IntoBytes};

use super::exposures::{Exposed, Opening, TABLE_WORDS};
use super::packets::Lane;
use super::path::{Path, Stage};
use super::pending::{PendingRdma, Purpose};
use super::pinning::WORTH_A_REGISTRATION;
use super::rail::Rail;
use super::sizes::BUFFER_BYTES;
use super::system::{Binder, Registration, register_gpu_memory, sys};
use super::transmit::{Ends, RESULT_WORDS, Request};
use super::wire::{Extent, Notice, RETRACTED, TicketHead};
use super::{Rdma, Work};
use crate::{Access, Direct, Exposure, Fetch, LinkId, MAX_TICKET, Rights, Share, Span, SpanMut};

/// Memory in more parts than this, or in parts that are shorter on average, is copied.
const MAX_EXTENTS: usize = 64;
const MIN_EXTENT_BYTES: usize = 4096;

fn addresses(bytes: Span<'_>) -> Range<usize> {
    let start = bytes.as_ptr().expose_provenance();
    start..start + bytes.len()
}

/// The section of a ticket that the peer's rail with this identity wrote.
fn section(mut ticket: &[u8], rail: u64) -> Option<(TicketHead, &[Extent])> {
    let mut found = None;
    while !ticket.is_empty() {
        let (head, rest) = TicketHead::read_from_prefix(ticket).ok()?;
        let (extents, rest) = <[Extent]>::ref_from_prefix_with_elems(rest, head.extents.into()).ok()?;
        if usize::from(head.link) == LinkId::RDMA.index() && head.rail == rail {
            found = (head.word < TABLE_WORDS).then_some((head, extents));
        }
        ticket = rest;
    }
    found
}

fn suits_rdma(parts: usize, total: usize) -> bool {
    parts <= MAX_EXTENTS && total >= parts * MIN_EXTENT_BYTES
}

impl Rail {
    /// Ends an operation whose last request has succeeded.
    pub fn finish(&mut self, key: u32) {
        let operation = &self.operations[key as usize];
        let result = match (operation.buffer, operation.word) {
            (Some(buffer), _) => self.transmitter.buffer(buffer).span(),
            (_, Some(word)) => self.transmitter.result_word(word.into()).span(),
            _ => Span::EMPTY,
        };
        if let Range { start, end } = operation.copy_to
            && start < end
        {
            // SAFETY: the engine keeps the memory writable until it hears of the end, or closes the path.
            unsafe { SpanMut::from_raw(ptr::with_exposed_provenance_mut(start), end - start) }
                .copy_from(result);
        }
        let is_met = operation.stamp.is_none_or(|stamp| {
            let mut seen = [0; 8];
            SpanMut::from(&mut seen[..]).copy_from(result);
            u64::from_le_bytes(seen) == stamp
        });
        self.finished.push((operation.path, operation.purpose, is_met));
        self.discard(key as usize);
    }

    /// Frees what an operation holds, once the device is done with it.
    pub fn discard(&mut self, key: usize) {
        let operation = self.operations.remove(key);
        self.free_result_words.extend(operation.word);
        if let Some(buffer) = operation.buffer {
            self.transmitter.return_buffer(buffer);
        }
    }

    /// A registration of `range`, which lies in `gpu` if that is given, for the device's own use.
    fn pin(
        &mut self,
        range: Range<usize>,
        gpu: Option<&Block>,
        access: u32,
        work: &mut Work,
    ) -> Option<Arc<Registration>> {
        match gpu {
            Some(block) => self.gpu_pins.cached(&self.port.device, block, access, work),
            None => self.pinner.cached(range, access, work),
        }
    }

    /// The same for a peer's use, of exactly these bytes and rights.
    ///
    /// # Safety
    /// As for [`Registration::new`].
    unsafe fn open_exactly(
        &mut self,
        range: Range<usize>,
        gpu: Option<&Block>,
        access: u32,
        work: &mut Work,
    ) -> Option<Registration> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            match gpu {
                Some(block) => {
                    let block = Block { start: range.start, len: range.len(), ..*block };
                    register_gpu_memory(&self.port.device, &block, access, work)
                }
                None => self.pinner.exact(range, access, work),
            }
        }
    }

    fn has_windows(&self) -> bool {
        self.binder.as_ref().is_some_and(Binder::works)
    }

    /// Lets `peer` read one part of an exposure of `total` bytes.
    ///
    /// # Safety
    /// The bytes stay readable while the result lasts.
    unsafe fn open_part(
        &mut self,
        peer: u64,
        (range, total): (Range<usize>, usize),
        gpu: Option<&Block>,
        work: &mut Work,
    ) -> Option<Opening> {
        // This fails for memory that cannot be written, and for a GPU's that has to come as a dma-buf.
        if self.has_windows()
            && (gpu.is_some() || self.pinner.pins())
            && let Some(over) = self.pin(range.clone(), gpu, sys::ACCESS_MW_BIND, work)
            // SAFETY: the caller's promise is the same.
            && let Some(window) = unsafe { self.binder.as_mut()?.open(peer, over, range.clone()) }
        {
            return Some(Opening::Window(window));
        }
        let access = sys::ACCESS_REMOTE_READ | sys::ACCESS_RELAXED_ORDERING;
        // SAFETY: as above.
        (total >= WORTH_A_REGISTRATION)
            .then(|| unsafe { self.open_exactly(range, gpu, access, work) })?
            .map(Opening::Whole)
    }
}

impl Lane<'_> {
    fn operation(&self, path: usize, purpose: Purpose) -> PendingRdma {
        let registrations = Vec::new();
        PendingRdma {
            path,
            sender: self.sender,
            purpose,
            buffer: None,
            word: None,
            copy_to: 0..0,
            stamp: None,
            registrations,
        }
    }

    /// A read of one word of the peer's table, into the result word `into`.
    fn table_read(&self, word: u16, into: Option<u16>) -> Request {
        let (transmitter, peer) = (&self.rail.transmitter, &self.path.peer);
        let into = into.map_or(RESULT_WORDS - 1, usize::from);
        let remote = peer.table.get().wrapping_add(8 * u64::from(word));
        Request {
            remote,
            remote_key: peer.table_key.get(),
            ..transmitter.result_request(sys::WR_RDMA_READ, into)
        }
    }

    /// Queues requests behind the frames sent so far. The last one ends `operation`.
    fn launch(&mut self, operation: PendingRdma, requests: impl IntoIterator<Item = Request>) -> Direct {
        self.seal();
        let ends = Ends::Operation(self.rail.operations.insert(operation) as u32);
        let (transfers, queue) =
            (&mut self.rail.transmitter.senders[self.sender].transfers, self.path.peer.queue.get());
        transfers.extend(requests.into_iter().map(|request| Request { queue, ..request }));
        transfers.back_mut().expect("an operation has a request").ends = ends;
        Direct::Started
    }

    /// A request on the user's own memory, whose registration `operation` then holds.
    fn pinned(
        &mut self,
        opcode: u32,
        bytes: Span<'_>,
        gpu: Option<&Block>,
        operation: &mut PendingRdma,
    ) -> Option<Request> {
        let (range, is_read) = (addresses(bytes), opcode == sys::WR_RDMA_READ);
        let registration = if is_read && self.rail.port.may_be_iwarp() {
            // SAFETY: the peer gets the key with this request alone, which writes where the engine asked for it.
            Arc::new(unsafe { self.rail.open_exactly(range.clone(), gpu, self.rail.read_sink, self.work) }?)
        } else {
            self.rail.pin(range.clone(), gpu, if is_read { sys::ACCESS_LOCAL_WRITE } else { 0 }, self.work)?
        };
        let local_key = registration.local_key;
        operation.registrations.push(registration);
        Some(Request { opcode, local: range.start as u64, local_key, len: range.len(), ..Request::default() })
    }

    fn fetch(&mut self, slot: usize, fetch: &Fetch<'_>, gpu: Option<&Block>) -> Option<Direct> {
        let (head, extents) = section(fetch.ticket, self.path.peer.rail.get())?;
        let wanted: usize = fetch.into.iter().map(|part| part.len()).sum();
        let pays = (fetch.into.len() == 1 || suits_rdma(fetch.into.len(), wanted))
            && (gpu.is_some()
                || self.rail.pinner.is_worthwhile(fetch.total as usize, !self.rail.port.may_be_iwarp()));
        if !pays || self.path.retracted.get(&head.word.get()).is_some_and(|&stamp| stamp >= head.stamp.get())
        {
            return None;
        }
        let Some(&word) = self.rail.free_result_words.last() else { return Some(Direct::Later) };
        let mut operation = self.operation(slot, Purpose::Engine(fetch.token));
        let (mut requests, mut extents, mut offset) = (Vec::new(), extents, fetch.offset);
        for part in fetch.into.iter().filter(|part| !part.is_empty()) {
            let mut rest = self.pinned(sys::WR_RDMA_READ, part.span(), gpu, &mut operation)?;
            while rest.len > 0 {
                let extent = extents.first()?;
                if offset >= extent.len.get() {
                    (offset, extents) = (offset - extent.len.get(), &extents[1..]);
                    continue;
                }
                let len = (extent.len.get() - offset).min(rest.len as u64);
                let (remote, remote_key) =
                    (extent.address.get().checked_add(offset)?, extent.remote_key.get());
                requests.push(Request { len: len as usize, remote, remote_key, ..rest });
                (rest.local, rest.len, offset) = (rest.local + len, rest.len - len as usize, offset + len);
            }
        }
        requests.push(self.table_read(head.word.get(), Some(word)));
        (operation.word, operation.stamp) = (self.rail.free_result_words.pop(), Some(head.stamp.get()));
        Some(self.launch(operation, requests))
    }

    fn access(
        &mut self,
        mut operation: PendingRdma,
        key: u64,
        offset: u64,
        what: Access<'_>,
    ) -> Option<Direct> {
        let (opcode, right, bytes, operands) = match what {
            Access::Put(from) => (sys::WR_RDMA_WRITE, sys::ACCESS_REMOTE_WRITE, from, [0; 2]),
            Access::Get(into) => (sys::WR_RDMA_READ, sys::ACCESS_REMOTE_READ, into.span(), [0; 2]),
            Access::FetchAdd { add, old } => {
                (sys::WR_ATOMIC_FETCH_AND_ADD, sys::ACCESS_REMOTE_ATOMIC, old.span(), [add, 0])
            }
            Access::CompareSwap { expected, new, old } => {
                (sys::WR_ATOMIC_CMP_AND_SWP, sys::ACCESS_REMOTE_ATOMIC, old.span(), [expected, new])
            }
        };
        let (is_put, is_atomic) = (opcode == sys::WR_RDMA_WRITE, right == sys::ACCESS_REMOTE_ATOMIC);
        let len = if is_atomic { 8 } else { bytes.len() };
        // On iWARP the peer writes what we read, so it gets the key, and our buffers and cache are not for it.
        let is_private = is_put || !self.rail.port.may_be_iwarp();
        let region = self.path.regions.get(&key).filter(|region| region.access.get() & right != 0)?;
        let start = offset.checked_sub(region.base.get())?;
        let (remote, remote_key) = (region.address.get().checked_add(start)?, region.remote_key.get());
        if len == 0
            || start.checked_add(len as u64)? > region.len.get()
            || (is_atomic && (remote % 8 != 0 || !self.rail.port.device.has_atomics()))
            || ((len > BUFFER_BYTES || !(is_private || is_atomic))
                && !self.rail.pinner.is_worthwhile(len, is_private))
        {
            return None;
        }
        // Every access takes a word, which bounds how many there can be.
        let Some(&word) = self.rail.free_result_words.last() else { return Some(Direct::Later) };
        let transmitter = &mut self.rail.transmitter;
        let local = if is_atomic {
            transmitter.result_request(opcode, word.into())
        } else if len > BUFFER_BYTES {
            self.pinned(opcode, bytes, None, &mut operation)?
        } else {
            // A copy costs less than finding a registration.
            let Some(buffer) = transmitter.take_buffer() else { return Some(Direct::Later) };
            let staged = transmitter.buffer(buffer).take(len);
            staged.copy_from(if is_put { bytes } else { Span::EMPTY });
            operation.buffer = Some(buffer);
            transmitter.request(opcode, staged)
        };
        operation.word = self.rail.free_result_words.pop();
        if !is_put && len <= BUFFER_BYTES {
            operation.copy_to = addresses(bytes.take(len));
        }
        // The target may run a read or an atomic after the write that follows it, and a read after an atomic.
        let unfenced = &mut self.rail.transmitter.senders[self.sender].unfenced;
        let needs_fence =
            unfenced.is_some_and(|earlier| is_put || (is_atomic && earlier == sys::WR_RDMA_READ));
        *unfenced = (!is_put).then_some(opcode);
        let flags = if needs_fence { sys::SEND_FENCE } else { 0 };
        let request = Request { remote, remote_key, operands, flags, ..local };
        // On iWARP a write completes as it leaves, and only a read behind it shows that it has landed.
        let confirmation = (is_put && self.rail.port.may_be_iwarp()).then(|| self.table_read(0, None));
        Some(self.launch(operation, [request].into_iter().chain(confirmation)))
    }
}

impl Rdma {
    /// The lane of a path on which the adapter may reach the user's memory, which it would send in clear.
    fn direct_lane(&mut self, slot: usize) -> Option<(Lane<'_>, bool)> {
        self.paths.get(slot).filter(|path| path.sealing.is_none())?;
        self.sending_lane(slot)
    }

    /// Starts a read that always succeeds if the path works, behind all that the path has sent.
    pub(super) fn probe(&mut self, slot: usize, purpose: Purpose) {
        if let Some(mut lane) = self.lane(slot) {
            let (operation, request) = (lane.operation(slot, purpose), lane.table_read(0, None));
            lane.launch(operation, [request]);
            lane.post();
        }
    }

    /// Exposes on the path's rail, and host memory on as many of the peer's other rails as a ticket can name.
    pub(super) fn expose_parts(
        &mut self,
        slot: usize,
        parts: &[Span<'_>],
        gpu: Option<&Block>,
        ticket: &mut Vec<u8>,
    ) -> Option<Exposure> {
        let path = self.paths.get(slot).filter(|path| path.stage == Stage::Up && path.sealing.is_none())?;
        let (first, peer) = (path.rail?, path.peer_link);
        let bytes_per_rail = size_of::<TicketHead>() + parts.len() * size_of::<Extent>();
        let last_start = ticket.len() + MAX_TICKET.checked_sub(bytes_per_rail)?;
        self.exposures_made += 1;
        self.expose_along(slot, parts, gpu, ticket)?;
        for rail in (0..self.rails.capacity()).filter(|&rail| rail != first && gpu.is_none()) {
            let leads_there =
                |path: &Path| (path.stage, path.rail, path.peer_link) == (Stage::Up, Some(rail), peer);
            if ticket.len() <= last_start
                && self.rails.contains(rail)
                && let Some((other, _)) = self.paths.iter().find(|(_, path)| leads_there(path))
            {
                self.expose_along(other, parts, None, ticket);
            }
        }
        Some(Exposure { link: LinkId::RDMA, id: self.exposures_made })
    }

    fn expose_along(
        &mut self,
        slot: usize,
        parts: &[Span<'_>],
        gpu: Option<&Block>,
        ticket: &mut Vec<u8>,
    ) -> Option<()> {
        let (rail, peer) = (&mut self.rails[self.paths[slot].rail?], self.paths[slot].peer_link);
        let total = parts.iter().map(|part| part.len()).sum();
        let pays = gpu.is_some() || rail.pinner.is_worthwhile(total, rail.has_windows());
        if !suits_rdma(parts.len(), total) || !pays || rail.exposures.free_words.is_empty() {
            return None;
        }
        let parts = parts.iter().map(|part| addresses(*part)).filter(|range| !range.is_empty());
        // SAFETY: the engine keeps the parts readable until the retraction, which ends these.
        let open = |range| unsafe { rail.open_part(peer, (range, total), gpu, &mut self.work) };
        let openings = parts.clone().map(open).collect::<Option<Vec<_>>>()?;
        let (word, stamp) = (rail.exposures.free_words.pop()?, self.exposures_made);
        rail.exposures.stamp(word, stamp);
        let (link, extents) = (LinkId::RDMA.index() as u8, openings.len() as u8);
        ticket.extend(
            TicketHead { link, rail: rail.identity.into(), word: word.into(), stamp: stamp.into(), extents }
                .as_bytes(),
        );
        for (range, opening) in parts.zip(&openings) {
            let (address, len) = ((range.start as u64).into(), (range.len() as u64).into());
            ticket.extend(Extent { address, len, remote_key: opening.remote_key().into() }.as_bytes());
        }
        rail.exposures.live.insert(stamp, Exposed { word, path: slot, peer, parts: openings });
        Some(())
    }

    pub(super) fn retract_exposure(&mut self, stamp: u64) {
        for index in 0..self.rails.capacity() {
            let Some(Rail { exposures, binder, .. }) = self.rails.get_mut(index) else { continue };
            let Some(Exposed { word, path, peer, parts }) = exposures.live.remove(&stamp) else { continue };
            exposures.stamp(word, 0);
            exposures.free_words.push(word);
            for part in parts {
                if let (Opening::Window(window), Some(binder)) = (part, &mut *binder) {
                    binder.shut(peer, window);
                }
            }
            if self.paths.get(path).is_some_and(|path| (path.rail, path.peer_link) == (Some(index), peer))
                && let Some((lane, _)) = self.sending_lane(path)
            {
                let (key, base) = (stamp.into(), u64::from(word).into());
                lane.path.notices.push_back(Notice {
                    key,
                    base,
                    access: RETRACTED.into(),
                    ..Notice::default()
                });
            }
        }
    }

    pub(super) fn start_fetch(&mut self, slot: usize, fetch: &Fetch<'_>, gpu: Option<&Block>) -> Direct {
        let Some((mut lane, _)) = self.direct_lane(slot) else { return Direct::Declined };
        let fate = lane.fetch(slot, fetch, gpu).unwrap_or(Direct::Declined);
        lane.post();
        fate
    }

    pub(super) fn start_access(
        &mut self,
        slot: usize,
        key: u64,
        offset: u64,
        what: Access<'_>,
        token: u64,
    ) -> Direct {
        let Some((mut lane, in_burst)) = self.direct_lane(slot) else { return Direct::Declined };
        let operation = lane.operation(slot, Purpose::Engine(token));
        let fate = lane.access(operation, key, offset, what).unwrap_or(Direct::Declined);
        if fate == Direct::Later {
            self.flush_all();
        } else if !in_burst {
            lane.post();
        }
        fate
    }

    /// # Safety
    /// As for [`crate::Link::share`].
    pub(super) unsafe fn share_region(&mut self, slot: usize, share: &Share<'_>, gpu: Option<&Block>) {
        let Some((lane, _)) = self.direct_lane(slot) else { return };
        let may = |right, access| if share.rights.contains(right) { access } else { 0 };
        let atomics = if share.native_atomics && lane.rail.port.device.has_atomics() {
            sys::ACCESS_REMOTE_ATOMIC
        } else {
            0
        };
        let writes = may(Rights::WRITE, sys::ACCESS_REMOTE_WRITE) | may(Rights::ATOMIC, atomics);
        let (access, range) = (writes | may(Rights::READ, sys::ACCESS_REMOTE_READ), addresses(share.bytes));
        if access == 0 || range.is_empty() {
            return;
        }
        if !lane.rail.regions.contains_key(&share.key) {
            // Relaxed ordering could show one put before an earlier one.
            let local = if writes == 0 { sys::ACCESS_RELAXED_ORDERING } else { sys::ACCESS_LOCAL_WRITE };
            // SAFETY: the caller keeps the bytes open to these rights until `unshare`, which drops this.
            let registration =
                unsafe { lane.rail.open_exactly(range.clone(), gpu, access | local, lane.work) };
            let Some(registration) = registration else { return };
            lane.rail.regions.insert(share.key, registration);
        }
        lane.path.shared.insert(share.key);
        lane.path.notices.push_back(Notice {
            key: share.key.into(),
            base: share.base.into(),
            address: (range.start as u64).into(),
            len: (range.len() as u64).into(),
            remote_key: lane.rail.regions[&share.key].remote_key.into(),
            access: access.into(),
        });
        self.shared.entry(share.key).or_default().insert(slot);
        self.settle(slot);
    }

    pub(super) fn unshare_region(&mut self, key: u64) {
        for (_, rail) in &mut self.rails {
            rail.regions.remove(&key);
        }
        for slot in self.shared.remove(&key).unwrap_or_default() {
            if self.paths.get(slot).is_some_and(|path| path.shared.contains(&key))
                && let Some((lane, _)) = self.sending_lane(slot)
            {
                lane.path.shared.remove(&key);
                // An access with a dead key breaks the queue pair, so the peer hears before any later frame.
                lane.path.notices.push_back(Notice { key: key.into(), ..Notice::default() });
                self.settle(slot);
            }
        }
    }
}
