//! Remote memory access, from the side that asks. [`serve`] is the side that owns the memory.
//!
//! An access goes by the quickest way that is open: a load or store in a mapped region, a network
//! card's own operation, or frames.

mod atomic;
mod direct;
mod order;
mod serve;

use std::collections::VecDeque;

use hashbrown::HashMap;
use weftline_link::{Link, MAX_PAYLOAD, PathId, Span, Transport};

pub use self::atomic::{AtomicOp, AtomicRequest, Datatype};
use self::order::{Order, is_ordered};
pub(crate) use self::serve::Region;
pub use self::serve::{Notification, RegionSpec};
use crate::channel::{Channel, Op};
use crate::completion::Completions;
use crate::engine::Common;
use crate::frame::{Extent, Frame};
use crate::limits::{MAX_ACCESSES, MAX_INJECT, MAX_PIECES, access_weight};
use crate::transfer::{Landing, Purpose, SERVED};
use crate::{Engine, Fault, Kind, Level, OpId, Peer, Posted, Report, Source, Target};

/// Where in a region an access goes.
#[derive(Debug)]
pub enum Place {
    /// From this offset on.
    At(u64),
    /// These pairs of offset and length, end to end.
    List(Vec<[u64; 2]>),
}

/// What an access does.
#[derive(Debug)]
pub enum Request {
    /// Writes, and then perhaps notifies the region's owner with this value.
    Put(Source, Option<u64>),
    /// Reads.
    Get(Target),
    /// Changes elements atomically, one by one.
    Atomic(AtomicRequest),
    /// Completes once every earlier access to the peer has, and is visible. It reports the failure of
    /// any put that had already completed.
    Flush,
}

/// All of an access but its memory.
#[derive(Clone, Copy, Debug)]
pub struct AccessOptions {
    /// The region's key.
    pub key: u64,
    /// When a put completes.
    pub level: Level,
    /// A put's buffer is free on return.
    pub inject: bool,
    /// It starts only once every earlier access to the peer has completed.
    pub fence: bool,
    /// To whom it completes.
    pub report: Report,
}

#[derive(Debug)]
pub(crate) struct QueuedAccess {
    id: u64,
    request: Request,
    place: Place,
    options: AccessOptions,
    /// A put's source is our own copy.
    held: bool,
    /// A device has failed it once, so frames carry it.
    framed: bool,
}

impl Request {
    fn kind(&self) -> Kind {
        match self {
            Self::Put(..) => Kind::Put,
            Self::Get(_) => Kind::Get,
            Self::Atomic(_) => Kind::Atomic,
            Self::Flush => Kind::Flush,
        }
    }

    /// The bytes that it moves.
    #[inline]
    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        match self {
            Self::Put(source, _) => source.len(),
            Self::Get(target) => target.len(),
            Self::Atomic(atomic) => atomic.len(),
            Self::Flush => 0,
        }
    }

    fn notifies(&self) -> bool {
        matches!(self, Self::Put(_, Some(_)))
    }
}

impl Place {
    fn pieces(&self) -> usize {
        if let Self::List(pieces) = self { pieces.len() } else { 0 }
    }

    fn extent(&self, key: u64, len: usize) -> Extent {
        let offset = match self {
            Self::At(offset) => *offset,
            Self::List(pieces) => pieces.first().map_or(0, |piece| piece[0]),
        };
        Extent { key, offset, len: len as u64, listed: matches!(self, Self::List(_)) }
    }
}

/// A flush that the peer has been asked to answer.
#[derive(Debug)]
struct Flushing {
    id: u64,
    report: Report,
    /// How many accesses up to and including it are still open.
    awaited: usize,
    fault: Option<Fault>,
}

/// A channel's accesses, in both directions.
#[derive(Debug, Default)]
pub(crate) struct Accesses {
    queue: VecDeque<QueuedAccess>,
    /// How many of ours await an answer or a device, and their weight.
    open: usize,
    open_weight: usize,
    /// A put has gone that asked for no answer, and nothing since that did.
    unanswered: bool,
    /// How such a put failed, for the next flush to report.
    pub unanswered_fault: Option<Fault>,
    flushes: Vec<Flushing>,
    order: Order,
    /// The peer's regions that a link can reach directly: by which path, and whether the frames sent
    /// before that was so have all been served.
    shared: HashMap<u64, (PathId, bool)>,
    /// Totals of notifications: sent by us, allowed by the peer, sent by it, and taken by our user.
    notifications_sent: u64,
    pub notification_limit: u64,
    notifications_received: u64,
    pub notifications_taken: u64,
    /// The weight of the peer's that we are serving, and the pieces for its next.
    served_weight: usize,
    pieces: Vec<[u64; 2]>,
    /// The region that each served get reads.
    served_keys: HashMap<u64, u64>,
    /// The served gets that the next pump starts.
    to_serve: Vec<u64>,
}

impl Accesses {
    pub fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    /// The kind and length of each that has not started.
    pub fn queued(&self) -> impl Iterator<Item = (Kind, usize)> {
        self.queue.iter().map(|access| (access.request.kind(), access.request.len()))
    }

    pub fn on_shared(&mut self, key: u64, path: PathId) {
        self.shared.insert(key, (path, false));
    }

    pub fn forget_path(&mut self, path: PathId) {
        self.shared.retain(|_, shared| shared.0 != path);
    }

    /// The accesses that have not completed, and may have no op to show it.
    pub fn unfinished(&self) -> impl Iterator<Item = (u64, Report)> {
        let queued = self.queue.iter().map(|access| (access.id, access.options.report));
        queued.chain(self.flushes.iter().map(|flush| (flush.id, flush.report)))
    }

    /// Removes a queued access or a flush: its kind, report, whether it was held, and its length.
    pub fn dequeue(&mut self, id: u64) -> Option<(Kind, Report, bool, usize)> {
        if let Some(index) = self.flushes.iter().position(|flush| flush.id == id) {
            return Some((Kind::Flush, self.flushes.remove(index).report, false, 0));
        }
        let access = self.queue.remove(self.queue.binary_search_by_key(&id, |access| access.id).ok()?)?;
        Some((access.request.kind(), access.options.report, access.held, access.request.len()))
    }

    fn opened(&mut self, op: &mut Op, pieces: usize) {
        op.weight = access_weight(pieces) as u16;
        self.open += 1;
        self.open_weight += usize::from(op.weight);
    }

    /// Completes an open access, and the flushes that waited only for it.
    pub fn ended(
        &mut self,
        completions: &mut Completions,
        peer: Peer,
        id: u64,
        op: &Op,
        outcome: Result<(), Fault>,
    ) {
        self.open -= 1;
        self.open_weight -= usize::from(op.weight);
        self.order.last_framed.take_if(|last| *last == id);
        completions.end(op.report, op.kind, Some(peer), outcome.map(|()| op.len));
        // No one else will hear how an injected access failed.
        let unheard = outcome.err().filter(|_| op.report == Report::NOBODY && !op.abandoned);
        self.unanswered_fault = self.unanswered_fault.or(unheard);
        self.tell_flushes(completions, peer, id, outcome);
    }

    /// Counts the end of an access for the flushes behind it, and completes those that waited only for it.
    pub fn tell_flushes(
        &mut self,
        completions: &mut Completions,
        peer: Peer,
        id: u64,
        outcome: Result<(), Fault>,
    ) {
        let unanswered_fault = &mut self.unanswered_fault;
        self.flushes.retain_mut(|flush| {
            flush.awaited -= usize::from(id <= flush.id);
            flush.fault =
                flush.fault.or(outcome.err().filter(|&fault| id == flush.id || fault == Fault::PeerFailed));
            if flush.awaited == 0 {
                let fault = flush.fault.or(unanswered_fault.take());
                completions.end(flush.report, Kind::Flush, Some(peer), fault.map_or(Ok(0), Err));
            }
            flush.awaited > 0
        });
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

impl Engine {
    /// Posts an access. If it is done at once, a get's or an atomic's result is in place on return.
    pub fn access(
        &mut self,
        links: &mut impl Transport,
        peer: Peer,
        mut request: Request,
        place: Place,
        mut options: AccessOptions,
    ) -> Result<Posted, Fault> {
        let len = request.len();
        let valid = match (&place, &request) {
            (Place::At(_), Request::Atomic(atomic)) => atomic.is_valid(),
            (Place::At(_), _) => true,
            (Place::List(pieces), Request::Put(..) | Request::Get(_)) => {
                pieces.len() <= MAX_PIECES
                    && pieces.iter().try_fold(0u64, |sum, piece| sum.checked_add(piece[1]))
                        == Some(len as u64)
            }
            _ => false,
        };
        if !valid || (options.inject && len > MAX_INJECT) {
            return Err(Fault::Invalid);
        }
        let (channel, common) = self.open(links, peer)?;
        let may_start =
            channel.accesses.queue.is_empty() && channel.accesses.admits(&request, &place, &options);
        if may_start && channel.access_in_place(common, links, &mut request, &place, options.key) {
            if weftline_trace::is_on() {
                channel.trace_access(common, None, request.kind(), len);
            }
            return Ok(Posted::Done);
        }
        // Behind a fence, an earlier get may still be filling the buffer.
        if let Request::Put(source, _) = &mut request
            && source.is_device()
            && (options.inject || !options.fence)
        {
            source.copy_if_short(common, options.inject)?;
        }
        let starts = may_start && channel.takes_frames(common);
        let mut access =
            QueuedAccess { id: common.next_serial(), request, place, options, held: false, framed: false };
        let short = starts && channel.is_short_put(&access);
        let done = access.request.kind() == Kind::Put
            && options.level == Level::Buffered
            && (options.inject || (short && channel.leaves_unanswered(&access)));
        if done {
            options.report = Report::NOBODY;
            access.options = options;
        }
        if let Request::Put(source, _) = &mut access.request
            && options.inject
            && !short
        {
            if !channel.hold(len, channel.accesses.queue.len()) {
                return Ok(Posted::Busy);
            }
            (*source, access.held) = (source.to_owned(), true);
        }
        let id = OpId { serial: access.id, peer: Some(peer) };
        if weftline_trace::is_on() {
            channel.trace_access(common, Some(access.id), access.request.kind(), len);
        }
        if starts {
            channel.issue_access(common, links, access);
        } else {
            channel.accesses.queue.push_back(access);
            channel.mark(common);
        }
        Ok(if done { Posted::Done } else { Posted::Pending(id) })
    }
}

impl Channel {
    /// Issues the queued accesses that can go now. Returns whether any could.
    pub fn issue_accesses(&mut self, common: &mut Common, links: &mut impl Link) -> bool {
        let before = self.accesses.queue.len();
        let admitted = |accesses: &Accesses| {
            accesses
                .queue
                .front()
                .is_some_and(|next| accesses.admits(&next.request, &next.place, &next.options))
        };
        while admitted(&self.accesses) && self.takes_frames(common) {
            let mut access = self.accesses.queue.pop_front().expect("it was just seen");
            if self.access_in_place(common, links, &mut access.request, &access.place, access.options.key) {
                let len = access.request.len();
                self.unhold(access.held, len);
                self.trace_end(common, access.id, Ok(()));
                common.completions.end(
                    access.options.report,
                    access.request.kind(),
                    Some(self.peer),
                    Ok(len),
                );
            } else {
                self.issue_access(common, links, access);
            }
        }
        self.accesses.queue.len() != before
    }

    /// Whether it is a put that one frame will carry.
    fn is_short_put(&self, access: &QueuedAccess) -> bool {
        matches!((&access.request, &access.place), (Request::Put(source, _), Place::At(_)) if source.len() <= MAX_PAYLOAD && !source.is_device())
            && !self.accesses.shared.get(&access.options.key).is_some_and(|&(_, ready)| ready)
            && self.accesses.order.allows_frames()
    }

    /// Whether a short put asks for no answer. One does while a shared region waits for a quiet moment.
    fn leaves_unanswered(&self, access: &QueuedAccess) -> bool {
        access.options.level == Level::Buffered && !self.accesses.shared.contains_key(&access.options.key)
    }

    fn issue_access(&mut self, common: &mut Common, links: &mut impl Link, access: QueuedAccess) {
        let Some(access) = self.access_by_device(common, links, access) else { return };
        if is_ordered(&access.request, &access.place) {
            if !self.accesses.order.allows_frames() {
                self.accesses.order.awaits_device = true;
                self.accesses.queue.push_front(access);
                return self.mark(common);
            }
            self.accesses.order.last_framed = Some(access.id);
        }
        self.access_by_frames(common, links, access);
    }

    fn access_by_frames(&mut self, common: &mut Common, links: &mut impl Link, access: QueuedAccess) {
        let unanswered = self.leaves_unanswered(&access);
        let QueuedAccess { id, request, place, options, held, .. } = access;
        let (len, extent) = (request.len(), place.extent(options.key, request.len()));
        let mut op = Op::new(request.kind(), options.report, len);
        self.accesses.notifications_sent += u64::from(request.notifies());
        if let Place::List(pieces) = &place {
            let mut words = Vec::new();
            for some in pieces.chunks(MAX_PAYLOAD / 16) {
                words.clear();
                words.extend(some.as_flattened().iter().map(|word| word.to_le_bytes()));
                self.emit(common, links, Frame::Pieces, words.as_flattened().into(), true);
            }
        }
        let frame = match request {
            Request::Put(source, notify) if len <= MAX_PAYLOAD && !extent.listed && !source.is_device() => {
                let frame = Frame::Put {
                    key: extent.key,
                    offset: extent.offset,
                    id: if unanswered { 0 } else { id },
                    notify,
                };
                let mut scratch = std::mem::take(&mut common.scratch);
                self.emit(common, links, frame, source.piece(0, len, &mut scratch), false);
                common.scratch = scratch;
                self.lead_traffic().bytes_sent += len as u64;
                self.unhold(held, len);
                if unanswered {
                    self.accesses.unanswered = true;
                    self.trace_end(common, id, Ok(()));
                    return common.completions.end(options.report, Kind::Put, Some(self.peer), Ok(len));
                }
                op.streamed = len;
                None
            }
            Request::Put(source, notify) => {
                (op.source, op.held) = (source, held);
                self.accesses.opened(&mut op, place.pieces());
                self.accesses.unanswered = false;
                let push_bytes = self.lead.map_or(0, |lead| links.limits(lead).push_bytes);
                return self.start_transfer(common, links, id, op, push_bytes, |pushed| Frame::PutHeader {
                    extent,
                    id,
                    notify,
                    pushed,
                });
            }
            Request::Get(target) => {
                self.landings.insert(id | SERVED, Landing::new(Purpose::Get, target, len));
                Some(Frame::Get { extent, id })
            }
            Request::Atomic(atomic) => {
                let AtomicRequest { operands, old, .. } = &atomic;
                let frame =
                    Frame::Atomic { extent, id, operation: atomic.operation().to_wire(old.is_some()) };
                self.emit(common, links, frame, operands[..].into(), false);
                self.lead_traffic().bytes_sent += operands.len() as u64;
                atomic.old.map(|old| self.landings.insert(id | SERVED, Landing::new(Purpose::Get, old, len)));
                None
            }
            Request::Flush => {
                self.accesses.flushes.push(Flushing {
                    id,
                    report: options.report,
                    awaited: self.accesses.open + 1,
                    fault: None,
                });
                op.report = Report::NOBODY;
                Some(Frame::Flush { id })
            }
        };
        frame.into_iter().for_each(|frame| self.emit(common, links, frame, Span::EMPTY, false));
        self.accesses.opened(&mut op, place.pieces());
        self.accesses.unanswered = false;
        self.ops.insert(id, op);
    }
}
