//! The pool of request records, the lists that run through them, and the lanes on which they complete.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::ptr::NonNull;
use std::task::Waker;

use weftline_link::prefetch;

use super::{Record, RequestId, Stage};
use crate::completion::{Completion, FAULTS, Fault, Kind, Lane, OpId, Report};
use crate::limits::CONTEXTS;
use crate::peer::Peer;

/// The pool starts with this many records, and doubles up to the second number at a time.
pub(super) const BLOCK_RECORDS: [usize; 2] = [16, 1024];
/// Slots that lie together, whichever block they are in.
const ROW: usize = BLOCK_RECORDS[0];

/// A list of requests: a record of the pool that stands for its two ends, so that no step has a branch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct List(pub(super) RequestId);

/// What few requests need, and so their records do without.
#[derive(Default)]
struct Extra {
    /// Only one on [`Lane::Woken`] has this.
    waker: Option<Waker>,
    /// A receive's serial, and the place in the order of arrival of a message that came before it.
    earlier: (u64, u64),
}

/// Every request of an engine, and the lanes on which the complete ones wait.
pub struct Requests {
    free: Option<RequestId>,
    /// The last number given to a request, an arrival or a claim.
    serial: u64,
    /// By [`Lane`], for those that keep a list.
    lanes: [List; 4],
    /// There is more to do than to take completions: see [`Engine::take_alert`](crate::Engine::take_alert).
    pub(crate) alert: bool,
    wakers: usize,
    /// How many operations have ended in each fault, by its number.
    pub(crate) faults: [u64; FAULTS],
    /// The first record of each [`ROW`]. One for each slot would not stay in the cache.
    rows: Vec<RequestId>,
    /// By slot.
    extras: Vec<Extra>,
    blocks: Vec<NonNull<[Record]>>,
    /// How many more requests join `by_context` before it is dropped. Few programs cancel, so it exists
    /// only while they do, and building it again costs no more than these have.
    index_lifetime: usize,
    /// Context, serial and slot of the raw lanes' requests. Some have ended since.
    by_context: BTreeSet<(u64, u64, u32)>,
}

// SAFETY: it owns its blocks, and all that a record holds may be sent.
unsafe impl Send for Requests {}

impl Index<RequestId> for Requests {
    type Output = Record;

    #[inline(always)]
    fn index(&self, request: RequestId) -> &Record {
        // SAFETY: the record lies in one of our blocks, and the borrow of the pool stands for its own.
        let record = unsafe { request.0.as_ref() };
        debug_assert_eq!(self.get(record.slot()), Some(request));
        record
    }
}

impl IndexMut<RequestId> for Requests {
    #[inline(always)]
    fn index_mut(&mut self, mut request: RequestId) -> &mut Record {
        debug_assert_eq!(self.get(self[request].slot()), Some(request));
        // SAFETY: as above.
        unsafe { request.0.as_mut() }
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        for block in self.blocks.drain(..) {
            // SAFETY: `grow` leaked it, and no record is reached but through this pool.
            drop(unsafe { Box::from_raw(block.as_ptr()) });
        }
    }
}

impl Requests {
    pub(crate) fn new() -> Self {
        let mut pool = Self {
            free: None,
            serial: 0,
            lanes: [List(RequestId(NonNull::dangling())); 4],
            alert: false,
            wakers: 0,
            faults: [0; FAULTS],
            rows: Vec::new(),
            extras: Vec::new(),
            blocks: Vec::new(),
            index_lifetime: 0,
            by_context: BTreeSet::new(),
        };
        pool.lanes = std::array::from_fn(|_| pool.new_list());
        pool
    }

    /// Numbers requests from here on, so that one engine knows another's [`OpId`] for a stranger.
    pub fn start_serials_at(&mut self, serial: u64) {
        self.serial = self.serial.max(serial);
    }

    /// A number later than all before it.
    #[inline(always)]
    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Whether a request can be opened without growing the pool.
    #[inline(always)]
    pub fn has_spare(&self) -> bool {
        self.free.is_some()
    }

    /// One more than the highest slot.
    #[inline(always)]
    pub fn slots(&self) -> usize {
        self.rows.len() * ROW
    }

    #[inline(always)]
    fn get(&self, slot: usize) -> Option<RequestId> {
        // SAFETY: a row lies within one block.
        Some(RequestId(unsafe { self.rows.get(slot / ROW)?.0.add(slot % ROW) }))
    }

    #[inline(always)]
    pub(crate) fn in_slot(&self, slot: usize) -> RequestId {
        self.get(slot).expect("the slot is one of the pool's")
    }

    /// Asks at once for all that completing a posted receive touches, which in a deep queue is all out of the cache.
    #[inline(always)]
    pub fn prefetch(&self, request: RequestId) {
        let record = &self[request];
        prefetch(std::ptr::without_provenance(record.completion.address));
        for RequestId(neighbour) in [record.next.unwrap_or(request), record.previous] {
            prefetch(neighbour.as_ptr().wrapping_byte_add(std::mem::offset_of!(Record, next)).cast());
        }
    }

    #[inline(always)]
    fn allocate(&mut self) -> RequestId {
        let request = self.free.unwrap_or_else(|| self.grow());
        self.free = self[request].next;
        request
    }

    /// Adds a block of free records, and returns its first.
    #[cold]
    fn grow(&mut self) -> RequestId {
        let first = self.slots();
        let count = first.clamp(BLOCK_RECORDS[0], BLOCK_RECORDS[1]);
        let blank = |slot: usize| Record {
            completion: Completion::new(Report::new(Lane::Nobody, 0), Kind::Send, None, 0),
            next: None,
            previous: RequestId(NonNull::dangling()),
            serial: 0,
            other_room: None,
            vector: None,
            slot: slot as u32,
            context_id: 0,
            lane: Lane::Nobody,
            stage: Stage::Free,
        };
        let block = NonNull::from(Box::leak((first..first + count).map(blank).collect::<Box<[_]>>()));
        self.blocks.push(block);
        self.extras.resize_with(first + count, Extra::default);
        // SAFETY: each index is inside the block.
        let record = |index| RequestId(unsafe { block.cast::<Record>().add(index) });
        self.rows.extend((0..count).step_by(ROW).map(record));
        for slot in first..first + count - 1 {
            let (request, next) = (self.in_slot(slot), self.in_slot(slot + 1));
            self[request].next = Some(next);
        }
        self.in_slot(first)
    }

    #[inline(always)]
    pub(crate) fn recycle(&mut self, request: RequestId) {
        let next = self.free.replace(request);
        let record = &mut self[request];
        debug_assert!(record.other_room.is_none() && record.vector.is_none());
        (record.next, record.stage) = (next, Stage::Free);
    }

    pub(crate) fn new_list(&mut self) -> List {
        let ends = self.allocate();
        self.join(ends, ends);
        self[ends].context_id = CONTEXTS;
        List(ends)
    }

    /// The list is empty, and is not used again.
    pub(crate) fn drop_list(&mut self, list: List) {
        debug_assert!(self.front(list).is_none());
        self.recycle(list.0);
    }

    #[inline(always)]
    pub(super) fn after(&self, request: RequestId) -> RequestId {
        debug_assert!(self[request].next.is_some());
        // SAFETY: only a free record has no next, and those are on no list.
        unsafe { self[request].next.unwrap_unchecked() }
    }

    #[inline(always)]
    pub(crate) fn front(&self, list: List) -> Option<RequestId> {
        Some(self.after(list.0)).filter(|&first| first != list.0)
    }

    /// A list's request, unless it has several. An empty list gives a record that accepts no message.
    #[inline(always)]
    pub(crate) fn only(&self, list: List) -> Option<RequestId> {
        Some(self.after(list.0)).filter(|&first| first == self[list.0].previous)
    }

    /// Has a list forget its requests.
    #[inline(always)]
    pub(crate) fn clear(&mut self, list: List) {
        self.join(list.0, list.0);
    }

    #[inline(always)]
    pub(super) fn join(&mut self, previous: RequestId, next: RequestId) {
        self[previous].next = Some(next);
        self[next].previous = previous;
    }

    /// A list's requests, oldest first.
    pub(crate) fn iter(&self, list: List) -> impl Iterator<Item = RequestId> {
        std::iter::successors(Some(self.after(list.0)), |&request| Some(self.after(request)))
            .take_while(move |&request| request != list.0)
    }

    #[inline(always)]
    pub(crate) fn push_back(&mut self, list: List, request: RequestId) {
        let last = std::mem::replace(&mut self[list.0].previous, request);
        (self[request].next, self[request].previous) = (Some(list.0), last);
        self[last].next = Some(request);
    }

    /// Takes a request off its list. Returns whether that is now empty.
    #[inline(always)]
    pub(crate) fn unlink(&mut self, request: RequestId) -> bool {
        let (previous, next) = (self[request].previous, self.after(request));
        self.join(previous, next);
        previous == next
    }

    /// Begins a request, whose completion so far says only this much.
    #[inline(always)]
    pub(crate) fn open(&mut self, report: Report, kind: Kind, peer: Option<Peer>) -> RequestId {
        self.open_with(Completion::new(report, kind, peer, 0), report.lane)
    }

    #[inline(always)]
    pub(crate) fn open_with(&mut self, completion: Completion, lane: Lane) -> RequestId {
        let (request, serial) = (self.allocate(), self.next_serial());
        let record = &mut self[request];
        (record.completion, record.serial) = (completion, serial);
        (record.lane, record.stage) = (lane, Stage::Active);
        request
    }

    /// Reports an operation that was over, or refused, as soon as it was posted.
    #[inline(always)]
    pub fn report(
        &mut self,
        report: Report,
        kind: Kind,
        peer: Option<Peer>,
        outcome: Result<usize, Fault>,
    ) -> RequestId {
        let plain = Completion::new(report, kind, peer, outcome.unwrap_or(0));
        self.count_fault(outcome.err());
        let request = self.open_with(Completion { fault: outcome.err(), ..plain }, report.lane);
        self.file(request, report.lane);
        request
    }

    /// Ends a request, if there is one, that has nothing to say but this.
    pub(crate) fn end(&mut self, request: Option<RequestId>, outcome: Result<usize, Fault>) {
        self.count_fault(outcome.err());
        let Some(request) = request else { return };
        let record = &mut self[request];
        let Completion { kind, peer, .. } = record.completion;
        let plain = Completion::new(record.report(), kind, peer, outcome.unwrap_or(0));
        (record.completion, record.other_room) = (Completion { fault: outcome.err(), ..plain }, None);
        self.complete(request);
    }

    #[inline(always)]
    pub(crate) fn count_fault(&mut self, fault: Option<Fault>) {
        if let Some(fault) = fault {
            self.faults[fault as usize] += 1;
        }
    }

    pub(crate) fn last_serial(&self) -> u64 {
        self.serial
    }

    /// Passes on a request, which is on no list, and whose completion has been written.
    #[inline(always)]
    pub(crate) fn complete(&mut self, request: RequestId) {
        self.file(request, self[request].lane);
    }

    #[inline(always)]
    fn file(&mut self, request: RequestId, lane: Lane) {
        self[request].stage = Stage::Complete;
        if lane == Lane::Caller {
            return;
        }
        if lane as u8 > Lane::Owned as u8 {
            std::hint::cold_path();
            if lane == Lane::Nobody || (lane == Lane::RawFailure && self[request].completion.fault.is_none())
            {
                return self.recycle(request);
            } else if lane == Lane::RawFailure {
                self[request].lane = Lane::Raw;
                return self.push_back(self.list(Lane::Raw), request);
            }
            self.alert = true;
        }
        self.push_back(self.list(lane), request);
    }

    #[inline(always)]
    pub(super) fn list(&self, lane: Lane) -> List {
        self.lanes[lane as usize % self.lanes.len()]
    }

    /// The oldest complete request of a lane that keeps a list.
    #[inline(always)]
    pub fn first(&self, lane: Lane) -> Option<RequestId> {
        assert!(lane.is_listed());
        self.front(self.list(lane))
    }

    /// Changes when a request joins such a lane.
    #[inline(always)]
    pub fn newest(&self, lane: Lane) -> Option<OpId> {
        self.first(lane).map(|_| self[self[self.list(lane).0].previous].id())
    }

    /// Shows `take` the oldest completion of such a lane, and releases its request if that makes something of it.
    #[inline(always)]
    pub fn pop<T>(&mut self, lane: Lane, take: impl FnOnce(&Completion) -> Option<T>) -> Option<T> {
        self.pop_owning(
            lane,
            #[inline(always)]
            |_, completion, _| take(completion),
        )
    }

    /// The same, with its name and its vector.
    #[inline(always)]
    pub fn pop_owning<T>(
        &mut self,
        lane: Lane,
        take: impl FnOnce(OpId, &Completion, &mut Option<Vec<u8>>) -> Option<T>,
    ) -> Option<T> {
        let (list, request) = (self.list(lane), self.first(lane)?);
        let record = &mut self[request];
        let taken = take(record.id(), &record.completion, &mut record.vector)?;
        self.join(list.0, self.after(request));
        self.recycle(request);
        Some(taken)
    }

    /// Takes the vectors of all requests, for an owner that must free them later than the engine.
    pub fn take_vectors(&mut self) -> impl Iterator<Item = Vec<u8>> {
        (0..self.slots()).filter_map(|slot| {
            let request = self.in_slot(slot);
            self[request].vector.take()
        })
    }

    /// Notes where a receive's message stands in the order of arrival.
    pub(crate) fn note_arrival(&mut self, request: RequestId, arrival: u64) {
        let (record, earliest) = (&self[request], self.arrival(request).min(arrival));
        let (slot, serial) = (record.slot(), record.serial);
        self.extras[slot].earlier = (serial, earliest);
    }

    /// That, or the receive's own serial if it came first.
    #[inline(always)]
    pub(crate) fn arrival(&self, request: RequestId) -> u64 {
        let record = &self[request];
        let (serial, arrival) = self.extras[record.slot()].earlier;
        if serial == record.serial { arrival } else { record.serial }
    }

    /// Whether some request has a waker.
    pub fn has_wakers(&self) -> bool {
        self.wakers > 0
    }

    /// Frees a complete request that has no waker.
    #[inline(always)]
    pub fn release(&mut self, request: RequestId) {
        assert!(self[request].stage == Stage::Complete);
        if self[request].lane.is_listed() {
            self.unlink(request);
        }
        self.recycle(request);
    }

    /// Has a request, complete or not, end on another lane. Returns the waker that it had.
    #[must_use = "dropping a waker runs its owner's code"]
    pub fn redirect(&mut self, request: RequestId, lane: Lane) -> Option<Waker> {
        let record = &mut self[request];
        let (old, slot) = (std::mem::replace(&mut record.lane, lane), record.slot());
        let waker = if old == Lane::Woken { self.extras[slot].waker.take() } else { None };
        if self[request].stage == Stage::Complete {
            if old.is_listed() {
                self.unlink(request);
            }
            self.complete(request);
        }
        self.wakers -= usize::from(waker.is_some());
        waker
    }

    /// Has a request end on [`Lane::Woken`], holding `waker`. Returns the one that it had.
    #[must_use = "dropping a waker runs its owner's code"]
    pub fn set_waker(&mut self, request: RequestId, waker: &Waker) -> Option<Waker> {
        let slot = self[request].slot();
        if self.extras[slot].waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
            return None;
        }
        let old = self.redirect(request, Lane::Woken);
        self.extras[slot].waker = Some(waker.clone());
        self.wakers += 1;
        old
    }

    /// Changes what comes back in a request's completion.
    pub fn relabel(&mut self, request: RequestId, context: u64, label: u32) {
        let completion = &mut self[request].completion;
        (completion.context, completion.label) = (context, label);
    }

    /// The request that `op` names, unless it has been released or is another engine's.
    #[inline(always)]
    pub fn resolve(&self, op: OpId) -> Option<RequestId> {
        let request = self.get(op.slot as usize)?;
        (self[request].serial == op.serial && self[request].stage != Stage::Free).then_some(request)
    }

    /// The same, if it is complete.
    #[inline(always)]
    pub fn resolve_complete(&self, op: OpId) -> Option<RequestId> {
        let request = self.get(op.slot as usize)?;
        (self[request].stage == Stage::Complete && self[request].serial == op.serial).then_some(request)
    }

    /// Lets [`Requests::find`] know of a request on a raw lane.
    #[inline(always)]
    pub fn note_raw(&mut self, op: OpId, context: u64) {
        if self.index_lifetime > 0 {
            self.add_to_index(op, context);
        }
    }

    /// Whether [`Requests::note_raw`] has anything to do.
    #[inline(always)]
    pub fn is_indexing(&self) -> bool {
        self.index_lifetime > 0
    }

    #[cold]
    fn add_to_index(&mut self, op: OpId, context: u64) {
        self.by_context.insert((context, op.serial, op.slot));
        self.index_lifetime -= 1;
        if self.index_lifetime == 0 {
            self.by_context.clear();
        }
    }

    fn may_be_cancelled(&self, request: RequestId) -> bool {
        let record = &self[request];
        let is_open = match record.stage {
            Stage::Posted | Stage::Indexed => true,
            Stage::Active => record.completion.kind != Kind::Receive,
            Stage::Free | Stage::Complete => false,
        };
        is_open && matches!(record.lane, Lane::Raw | Lane::RawFailure)
    }

    /// The oldest request on a raw lane that has this context, and could still be cancelled.
    pub fn find(&mut self, context: u64) -> Option<OpId> {
        if self.index_lifetime == 0 {
            self.index_lifetime = self.slots();
            let open =
                (0..self.slots()).map(|slot| self.in_slot(slot)).filter(|&it| self.may_be_cancelled(it));
            let key = |record: &Record| (record.completion.context, record.serial, record.slot);
            self.by_context = open.map(|request| key(&self[request])).collect();
        }
        loop {
            let &key @ (found, serial, slot) = self.by_context.range((context, 0, 0)..).next()?;
            if found != context {
                return None;
            }
            let op = OpId { serial, slot };
            if self.resolve(op).is_some_and(|request| self.may_be_cancelled(request)) {
                return Some(op);
            }
            self.by_context.remove(&key);
        }
    }
}
