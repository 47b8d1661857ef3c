//! Remote memory access, from the side that asks. [`serve`] is the side that owns the memory.
//!
//! An access goes by the quickest way that is open: a load or store in a mapped region, a network
//! card's own operation, or frames.

mod direct;
mod flush;
mod order;
mod series;
mod serve;

use hashbrown::HashMap;
use weftline_link::{Link, MAX_PAYLOAD, PathId, Span};

use self::flush::Flushes;
use self::order::{Order, is_ordered};
use self::series::SeriesTable;
use self::serve::Served;
use super::Channel;
use super::ops::Op;
use crate::access::{AccessOptions, Place, QueuedAccess, Request};
use crate::atomic::AtomicRequest;
use crate::common::Common;
use crate::completion::{Fault, Kind, Level, Posted};
use crate::frame::Frame;
use crate::limits::{MAX_ACCESSES, MAX_NOTIFICATIONS, access_weight};
use crate::queue::IdQueue;
use crate::request::{RequestId, Requests};

/// A channel's accesses, in both directions.
#[derive(Debug, Default)]
pub(super) struct Accesses {
    /// Ours that have not started, or that a device has given back.
    queue: IdQueue<QueuedAccess>,
    /// How many of ours await an answer or a device. Each has an op.
    open: usize,
    /// Their weight, which never exceeds [`MAX_ACCESSES`].
    open_weight: usize,
    /// A put has gone that asked for no answer, and nothing since that did.
    unanswered: bool,
    /// It counts the open accesses, and those that a device has given back.
    flushes: Flushes,
    order: Order,
    series: SeriesTable,
    /// The peer's regions that a link can reach directly: by which path, and whether the frames sent
    /// before that was so have all been served.
    shared: HashMap<u64, (PathId, bool)>,
    /// How many notifications we have sent, or kept a place for. It never exceeds `notification_limit`.
    notifications_sent: u64,
    /// How many the peer allows in all. It only grows.
    notification_limit: u64,
    /// The peer's accesses to our regions.
    served: Served,
}

impl Accesses {
    pub fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    /// The kind and length of each that has not started.
    pub fn queued(&self) -> impl Iterator<Item = &QueuedAccess> {
        self.queue.iter()
    }

    pub fn on_shared(&mut self, key: u64, path: PathId) {
        self.shared.insert(key, (path, false));
    }

    pub fn forget_path(&mut self, path: PathId) {
        self.shared.retain(|_, shared| shared.0 != path);
        self.served.forget_path(path);
    }

    /// The accesses that have not completed, and may have no op to show it.
    pub fn unfinished(&self) -> impl Iterator<Item = (u64, Option<RequestId>)> {
        let queued = self.queue.iter().map(|access| (access.id, access.record));
        queued.chain(self.flushes.iter())
    }

    /// The peer's user has taken this many of our notifications in all.
    pub fn on_notifications_taken(&mut self, total: u64) {
        self.notification_limit = self.notification_limit.max(total.saturating_add(MAX_NOTIFICATIONS));
    }

    /// The peer reports on a put that asked for no answer.
    pub fn on_unanswered_end(&mut self, outcome: Result<(), Fault>) {
        self.flushes.keep_unheard(outcome);
    }

    /// Counts an access that has started, perhaps `again` after a device gave it back.
    fn opened(&mut self, op: &mut Op, pieces: usize, again: bool) {
        op.weight = access_weight(pieces) as u16;
        self.open += 1;
        self.open_weight += usize::from(op.weight);
        if !again {
            self.flushes.on_start();
        }
    }

    /// Completes an open access, and the flushes that waited only for it.
    pub fn ended(&mut self, requests: &mut Requests, id: u64, op: &Op, outcome: Result<(), Fault>) {
        self.open -= 1;
        self.open_weight -= usize::from(op.weight);
        self.order.last_framed.take_if(|last| *last == id);
        requests.end(op.request, outcome.map(|()| op.len));
        // No one else will hear how an injected access failed.
        if op.request.is_none() && !op.is_abandoned() {
            self.flushes.keep_unheard(outcome);
        }
        self.flushes.on_end(requests, id, outcome);
    }

    pub fn has_unanswered(&self) -> bool {
        self.unanswered
    }

    fn is_quiet(&self) -> bool {
        self.open == 0 && !self.unanswered
    }

    /// Whether the peer's limits, and a fence, let an access start.
    #[inline]
    fn admits(&self, request: &Request, place: &Place, options: &AccessOptions) -> bool {
        self.open_weight + access_weight(place.pieces()) <= MAX_ACCESSES
            && (self.open == 0 || !options.fence)
            && !self.order.awaits_device
            && (self.notifications_sent < self.notification_limit || !request.notifies())
    }
}

impl Channel {
    /// Does a valid access at once, or issues it, or queues it.
    #[inline]
    pub fn post_access(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        mut request: Request,
        place: Place,
        options: AccessOptions,
    ) -> Result<Posted, Fault> {
        let len = request.len();
        let may_start = self.accesses.queue.is_empty() && self.accesses.admits(&request, &place, &options);
        if may_start && self.access_in_place(common, links, &mut request, &place, options.key) {
            if weftline_trace::is_on() {
                self.trace_access(common, None, request.kind(), len);
            }
            return Ok(Posted::Done);
        }
        // Behind a fence, an earlier get may still be filling the buffer.
        if let Request::Put(source, _) = &mut request
            && source.is_device()
            && (options.inject || !options.fence)
        {
            source.copy_if_short(&mut common.devices, options.inject)?;
        }
        let starts = may_start && self.takes_frames();
        let mut access =
            QueuedAccess { id: 0, request, place, options, record: None, held: false, framed: false };
        let short = starts && self.is_short_put(&access);
        let done = access.request.kind() == Kind::Put
            && options.level == Level::Buffered
            && (options.inject || (short && self.leaves_unanswered(&access)));
        if let Request::Put(source, _) = &mut access.request
            && options.inject
            && !short
        {
            if !self.hold(len, self.accesses.queue.len()) {
                return Ok(Posted::Busy);
            }
            (*source, access.held) = (source.to_owned(), true);
        }
        let posted;
        (access.id, access.record, posted) =
            common.begin(options.report, access.request.kind(), self.peer, done);
        if weftline_trace::is_on() {
            self.trace_access(common, Some(access.id), access.request.kind(), len);
        }
        if starts {
            self.issue_access(common, links, access);
        } else {
            self.accesses.queue.insert(access.id, access);
            self.mark(common);
        }
        Ok(posted)
    }

    /// Fails a queued access or a flush. Returns whether `id` was one.
    pub(super) fn dequeue_access(&mut self, common: &mut Common, id: u64, fault: Fault) -> bool {
        let Some(access) = self.accesses.queue.remove(id) else {
            return self.accesses.flushes.fail(&mut common.requests, id, fault);
        };
        self.end_unissued(common, &access, Err(fault));
        true
    }

    /// Completes an access that has left the queue, and has no op.
    fn end_unissued(&mut self, common: &mut Common, access: &QueuedAccess, outcome: Result<(), Fault>) {
        let len = access.request.len();
        self.outbound.unhold(access.held, len);
        common.requests.end(access.record, outcome.map(|()| len));
        if access.framed {
            self.accesses.flushes.on_end(&mut common.requests, access.id, outcome);
        }
    }

    /// Issues the queued accesses that can go now. Returns whether any could.
    pub(super) fn issue_accesses(&mut self, common: &mut Common, links: &mut impl Link) -> bool {
        let before = self.accesses.queue.len();
        let admitted = |accesses: &Accesses| {
            accesses
                .queue
                .front()
                .is_some_and(|next| accesses.admits(&next.request, &next.place, &next.options))
        };
        while admitted(&self.accesses) && self.takes_frames() {
            let mut access = self.accesses.queue.pop_front().expect("it was just seen");
            if self.access_in_place(common, links, &mut access.request, &access.place, access.options.key) {
                self.trace_end(common, access.id, Ok(()));
                self.end_unissued(common, &access, Ok(()));
            } else {
                self.issue_access(common, links, access);
            }
        }
        self.accesses.queue.len() != before
    }

    /// Whether it is a put that one frame will carry.
    fn is_short_put(&self, access: &QueuedAccess) -> bool {
        let (Request::Put(source, _), Place::At(_)) = (&access.request, &access.place) else { return false };
        source.len() <= MAX_PAYLOAD
            && !source.is_device()
            && !self.accesses.shared.get(&access.options.key).is_some_and(|&(_, ready)| ready)
            && self.accesses.order.allows_frames()
    }

    /// Whether a short put asks for no answer. One does while a shared region waits for a quiet moment.
    fn leaves_unanswered(&self, access: &QueuedAccess) -> bool {
        access.options.level == Level::Buffered && !self.accesses.shared.contains_key(&access.options.key)
    }

    fn issue_access(&mut self, common: &mut Common, links: &mut impl Link, access: QueuedAccess) {
        if let Request::Series(series) = access.request {
            return self.start_series(common, access.id, access.record, series);
        }
        let Some(access) = self.access_by_device(common, links, access) else { return };
        if is_ordered(&access.request, &access.place) {
            if !self.accesses.order.allows_frames() {
                self.accesses.order.awaits_device = true;
                self.accesses.queue.insert(access.id, access);
                return self.mark(common);
            }
            self.accesses.order.last_framed = Some(access.id);
        }
        let total = access.request.len();
        self.access_by_frames(common, links, access, total);
    }

    fn access_by_frames(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        access: QueuedAccess,
        total: usize,
    ) {
        let unanswered = self.leaves_unanswered(&access);
        let QueuedAccess { id, request, place, options, record, held, framed } = access;
        let (len, extent) = (request.len(), place.extent(options.key, request.len()));
        let mut op = Op::new(request.kind(), record, len);
        self.accesses.notifications_sent += u64::from(request.notifies());
        if let Place::List(pieces) = &place {
            let mut words = Vec::new();
            for some in pieces.chunks(MAX_PAYLOAD / 16) {
                words.clear();
                words.extend(some.as_flattened().iter().map(|word| word.to_le_bytes()));
                self.emit(common, links, Frame::Pieces, words.as_flattened().into(), true);
            }
        }
        let frame =
            match request {
                Request::Put(source, notify)
                    if len <= MAX_PAYLOAD && !extent.listed && !source.is_device() =>
                {
                    let frame = Frame::Put {
                        key: extent.key,
                        offset: extent.offset,
                        id: if unanswered { 0 } else { id },
                        notify,
                    };
                    let mut scratch = std::mem::take(&mut common.scratch);
                    self.emit(common, links, frame, source.piece(0, len, &mut scratch), false);
                    common.scratch = scratch;
                    self.active_traffic().bytes_sent += len as u64;
                    self.outbound.unhold(held, len);
                    if unanswered || record.is_none() {
                        self.replay.owe();
                    }
                    if unanswered {
                        self.accesses.unanswered = true;
                        self.trace_end(common, id, Ok(()));
                        return common.requests.end(record, Ok(len));
                    }
                    op.streamed = len;
                    None
                }
                Request::Put(source, notify) => {
                    (op.source, op.held) = (source, held);
                    self.accesses.opened(&mut op, place.pieces(), framed);
                    self.accesses.unanswered = false;
                    let push_bytes = self.paths.active().map_or(0, |active| links.limits(active).push_bytes);
                    return self.start_transfer(common, links, id, op, push_bytes, |pushed| {
                        Frame::PutHeader { extent, id, notify, pushed, total: total as u64 }
                    });
                }
                Request::Get(target) => {
                    self.rendezvous.expect_get(id, target, len, total);
                    Some(Frame::Get { extent, id })
                }
                Request::Atomic(atomic) => {
                    let AtomicRequest { operands, old, .. } = &atomic;
                    let frame =
                        Frame::Atomic { extent, id, operation: atomic.operation().to_wire(old.is_some()) };
                    self.emit(common, links, frame, operands[..].into(), false);
                    self.active_traffic().bytes_sent += operands.len() as u64;
                    if let Some(old) = atomic.old {
                        self.rendezvous.expect_get(id, old, len, total);
                    }
                    None
                }
                Request::Flush => Some(Frame::Flush { id }),
                Request::Series(_) => unreachable!("a series goes as its segments"),
            };
        if let Some(frame) = frame {
            self.emit(common, links, frame, Span::EMPTY, false);
        }
        self.accesses.opened(&mut op, place.pieces(), framed);
        if op.kind == Kind::Flush {
            self.accesses.flushes.push(id, op.request.take());
        }
        self.accesses.unanswered = false;
        self.ops.insert(id, op);
    }
}
