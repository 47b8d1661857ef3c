//! The posted receives and the waiting messages of all peers, and how a receive ends.

mod budget;
mod traced;

use std::time::Instant;

use hashbrown::HashMap;
use weftline_link::{Span, SpanMut};
use weftline_mem::Spares;
use weftline_trace::is_on;

pub(crate) use self::budget::Reservation;
use self::budget::{Budget, MESSAGE_BYTES};
use crate::completion::{Fault, Kind, Lane, OpId};
use crate::matching::{Pattern, PostedReceives, ReceiveQueue, WaitingMessages};
use crate::memory::Target;
use crate::message::{Body, Envelope, INLINE_BYTES, Incoming, Message, Mode, Receive};
use crate::peer::Peer;
use crate::request::{OtherRoom, RequestId, Requests, Stage};
use crate::tracer::Tracer;

/// How many buffers of waiting messages are kept for reuse, in each size class.
const SPARE_BUFFERS: usize = 256;
/// Class `n` holds `32 << n` bytes. A longer message has a buffer of about its own length.
const SIZE_CLASSES: usize = 9;
/// Of those, this much is kept.
const SPARE_LONG_BYTES: usize = 4 << 20;

const _: () = assert!(WaitingMessages::<Message>::BYTES <= MESSAGE_BYTES);

/// Where a message is that has no receive yet.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Position {
    /// Its context and its slot.
    Waiting(u16, u32),
    Claimed(u64),
}

/// The newest receive, if that is from anyone and has been given a message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Watch {
    pub op: OpId,
    pub context: u16,
    pub pattern: Pattern,
    /// The most that it may allocate, if it does.
    pub allocates: Option<usize>,
    /// The message's sender and transfer.
    pub peer: Peer,
    pub id: u64,
    /// The message was interrupted before, and goes on arriving whether or not the receive stays.
    pub is_stored: bool,
    /// How many bytes have come from the sender, and since when that has been so.
    pub heard: Option<(u64, Instant)>,
    pub may_leave: bool,
}

pub(crate) struct Inbox {
    pub posted: PostedReceives,
    /// The serial of the last receive, unless that needed no request.
    pub newest_receive: u64,
    pub watch: Option<Watch>,
    pub budget: Budget,
    /// By context, the messages that wait for a receive, and how many there are in all.
    waiting: Vec<WaitingMessages<Message>>,
    waiting_count: usize,
    pub claimed: HashMap<u64, Message>,
    /// By address, the vectors of completed receives.
    pub allocated: HashMap<usize, Vec<u8>>,
    spare: [Vec<Vec<u8>>; SIZE_CLASSES],
    spare_long: Spares<SPARE_LONG_BYTES>,
    pub tracer: Tracer,
}

fn size_class(len: usize) -> usize {
    len.div_ceil(32).next_power_of_two().ilog2() as usize
}

impl Inbox {
    pub fn new(requests: &mut Requests, budget: usize) -> Self {
        Self {
            posted: PostedReceives::new(requests),
            newest_receive: 0,
            watch: None,
            budget: Budget::new(budget),
            waiting: Vec::new(),
            waiting_count: 0,
            claimed: HashMap::new(),
            allocated: HashMap::new(),
            spare: Default::default(),
            spare_long: Spares::new(),
            tracer: Tracer::default(),
        }
    }

    /// How many receives are posted, and how many messages wait for one.
    pub fn depths(&self) -> [usize; 2] {
        [self.posted.len(), self.waiting_count]
    }

    #[inline(always)]
    pub fn has_waiting(&self, context: u16) -> bool {
        self.waiting_count > 0 && {
            std::hint::cold_path();
            self.waiting.get(usize::from(context)).is_some_and(|it| !it.is_empty())
        }
    }

    pub fn all_waiting(&self) -> impl Iterator<Item = &Message> {
        self.waiting.iter().flat_map(WaitingMessages::iter)
    }

    /// Who sent the messages that wait: each peer's bytes and count of them.
    pub fn senders(&self) -> HashMap<Peer, (usize, usize)> {
        let mut senders = HashMap::<_, (usize, usize)>::new();
        for Message { incoming, body } in self.all_waiting() {
            let (bytes, count) = senders.entry(incoming.peer).or_default();
            (*bytes, *count) = (*bytes + MESSAGE_BYTES + body.capacity(), *count + 1);
        }
        senders
    }

    /// The slot of the oldest waiting message that `pattern` accepts. One that was interrupted comes after those of
    /// other senders.
    #[inline(always)]
    pub fn find_waiting(&mut self, context: u16, pattern: Pattern) -> Option<usize> {
        let waiting = self.waiting.get_mut(usize::from(context)).filter(|waiting| !waiting.is_empty())?;
        let slot = waiting.find(pattern)?;
        if pattern.source().is_none() && waiting.get(slot).incoming.is_interrupted {
            return self.find_passing(context, pattern, None).or(Some(slot));
        }
        Some(slot)
    }

    /// The same, passing over such senders and `stalled`.
    #[cold]
    pub fn find_passing(&self, context: u16, pattern: Pattern, stalled: Option<Peer>) -> Option<usize> {
        let is_ready =
            |Message { incoming, .. }: &Message| !incoming.is_interrupted && Some(incoming.peer) != stalled;
        self.waiting.get(usize::from(context))?.find_ready(pattern, is_ready)
    }

    /// Whether the watched receive would take another message.
    #[inline(always)]
    pub fn may_rematch(&self) -> bool {
        self.watch.as_ref().is_some_and(|watch| watch.may_leave)
    }

    pub fn message_at(&mut self, position: Position) -> Option<&mut Message> {
        match position {
            Position::Waiting(context, slot) => Some(self.waiting[usize::from(context)].get(slot as usize)),
            Position::Claimed(claim) => self.claimed.get_mut(&claim),
        }
    }

    /// Returns the old one.
    pub fn replace_body(&mut self, position: Position, body: Body) -> Option<Body> {
        let (capacity, message) = (body.capacity(), self.message_at(position)?);
        message.incoming.is_interrupted &= !body.is_here();
        let old = std::mem::replace(&mut message.body, body);
        if let Position::Waiting(..) = position {
            self.budget.charge(capacity);
            self.budget.refund(old.capacity());
        }
        Some(old)
    }

    #[inline(always)]
    pub fn waiting(&mut self, context: u16, slot: usize) -> &Message {
        self.waiting[usize::from(context)].get(slot)
    }

    /// Has a message wait, in its place in the order of arrival. Returns its slot.
    pub fn insert_waiting(&mut self, Message { incoming, body }: Message) -> usize {
        self.budget.charge(body.capacity());
        self.insert_with(incoming, || body)
    }

    /// The same for one that has come in one frame.
    #[inline(always)]
    pub fn insert_whole(&mut self, incoming: Incoming, bytes: Span<'_>) -> usize {
        if bytes.len() > INLINE_BYTES {
            let mut buffer = self.buffer(bytes.len());
            bytes.append_to(&mut buffer);
            return self.insert_waiting(Message { incoming, body: Body::Stored(buffer) });
        }
        let slot = self.insert_with(incoming, || Body::Inline([0; INLINE_BYTES]));
        if let Body::Inline(inline) = &mut self.waiting[usize::from(incoming.label.context)].get(slot).body {
            SpanMut::from(&mut inline[..]).copy_from(bytes);
        }
        slot
    }

    #[inline(always)]
    fn insert_with(&mut self, incoming: Incoming, body: impl FnOnce() -> Body) -> usize {
        let Incoming { peer, label, arrival, .. } = incoming;
        let context = usize::from(label.context);
        if self.waiting.len() <= context {
            self.waiting.resize_with(context + 1, Default::default);
        }
        self.waiting_count += 1;
        self.budget.charge(MESSAGE_BYTES);
        self.waiting[context].insert(peer, label.tag, arrival, || Message { incoming, body: body() })
    }

    #[inline(always)]
    pub fn remove_waiting(&mut self, context: u16, slot: usize) -> Message {
        self.waiting_count -= 1;
        let message = self.waiting[usize::from(context)].remove(slot);
        self.budget.refund(MESSAGE_BYTES + message.body.capacity());
        message
    }

    /// Receives a waiting message into `room`, if its bytes are here and fit, and its sender needs no answer.
    #[inline(always)]
    pub fn copy_waiting(&mut self, context: u16, slot: usize, room: SpanMut<'_>) -> Option<Envelope> {
        let waiting = &mut self.waiting[usize::from(context)];
        let Message { incoming, body } = waiting.get(slot);
        let (envelope, room) = (incoming.envelope(), room.get(0, incoming.len).filter(|_| incoming.id == 0)?);
        match body {
            Body::Inline(bytes) => _ = room.copy_from(bytes[..].into()),
            Body::Stored(bytes) => {
                room.copy_from(bytes[..].into());
                let bytes = std::mem::take(bytes);
                self.budget.refund(bytes.capacity());
                self.recycle(bytes);
            }
            _ => return None,
        }
        (self.waiting_count, self.newest_receive) = (self.waiting_count - 1, 0);
        self.budget.refund(MESSAGE_BYTES);
        self.waiting[usize::from(context)].discard(slot);
        Some(envelope)
    }

    /// An empty vector with room for `len` bytes.
    pub fn buffer(&mut self, len: usize) -> Vec<u8> {
        match self.spare.get_mut(size_class(len)) {
            Some(spare) => spare.pop().unwrap_or_else(|| Vec::with_capacity(32 << size_class(len))),
            None => self.spare_long.take(len).unwrap_or_else(|| Vec::with_capacity(len)),
        }
    }

    pub fn recycle(&mut self, mut buffer: Vec<u8>) {
        let class = size_class(buffer.capacity());
        let Some(spare) = self.spare.get_mut(class) else { return self.spare_long.keep(buffer) };
        if spare.len() < SPARE_BUFFERS && buffer.capacity() == 32 << class {
            buffer.clear();
            spare.push(buffer);
        }
    }

    /// Takes the oldest receive for a message, with its room ready. `source` is its sender's queue.
    pub fn find_receive(
        &mut self,
        requests: &mut Requests,
        source: Option<ReceiveQueue>,
        incoming: &Incoming,
    ) -> Option<Receive> {
        let Incoming { peer, label, .. } = *incoming;
        loop {
            let request = self.posted.find(requests, (peer, source), label.context, label.tag)?;
            let (part, stays) = carve(requests, request, incoming.len);
            if stays {
                return part;
            }
            self.posted.remove(requests, request);
            if let Some(receive) = self.retire(requests, request, incoming, None).or(part) {
                return Some(receive);
            }
        }
    }

    /// Readies a receive that has met its last message, or ends it if it cannot take that one. `position` is where
    /// the message has waited.
    pub fn retire(
        &mut self,
        requests: &mut Requests,
        request: RequestId,
        incoming: &Incoming,
        position: Option<Position>,
    ) -> Option<Receive> {
        let record = &mut requests[request];
        let room = record.room_for(0);
        record.stage = Stage::Active;
        if record.many_room().is_some() {
            self.release(requests, request, None);
            return None;
        }
        let body = position.and_then(|position| self.message_at(position)).map(|message| &message.body);
        let is_fetching = matches!(body, Some(Body::Fetching));
        // A shorter message's buffer is of a size class, and is used again.
        let has_vector =
            is_fetching || (size_class(incoming.len) >= SIZE_CLASSES && body.is_some_and(Body::is_here));
        let (target, mode, allocates) = match record.other_room.take().map(|room| *room) {
            Some(OtherRoom::Given(target)) => (Some(target), Mode::Whole, None),
            Some(OtherRoom::Allocated(most)) if incoming.len > most => (None, Mode::Whole, None),
            Some(OtherRoom::Allocated(most)) if has_vector => (Some(Target::EMPTY), Mode::Adopt, Some(most)),
            Some(OtherRoom::Allocated(most)) => (Target::allocate(incoming.len), Mode::Whole, Some(most)),
            _ => (room.map(Target::from), Mode::Whole, None),
        };
        let Some(target) = target else {
            incoming.describe(&mut record.completion, 0, 0, Some(Fault::TooLong));
            requests.complete(request);
            return None;
        };
        if record.completion.peer.is_none() && record.serial == self.newest_receive {
            let is_stored = is_fetching && incoming.is_interrupted;
            self.watch = Some(Watch {
                op: record.id(),
                context: record.context_id,
                pattern: record.pattern(),
                allocates,
                peer: incoming.peer,
                id: incoming.id,
                is_stored,
                heard: None,
                may_leave: is_stored,
            });
        }
        (record.completion.peer, record.completion.data) = (Some(incoming.peer), incoming.id);
        requests.note_arrival(request, incoming.arrival);
        Some(Receive { request, serial: requests[request].serial, target, mode })
    }

    /// Ends one use of a buffer for many, and its request with the last.
    fn release(&mut self, requests: &mut Requests, request: RequestId, fault: Option<Fault>) {
        let record = &mut requests[request];
        let Some(many) = record.many_room() else { return };
        (many.users, many.fault) = (many.users - 1, many.fault.or(fault));
        if many.users == 0 {
            let outcome = many.fault.map_or(Ok(0), Err);
            (record.completion.kind, record.completion.peer) = (Kind::Release, None);
            self.tracer.forget(record.serial);
            if record.lane() == Lane::RawFailure {
                drop(requests.redirect(request, Lane::Raw));
            }
            requests.end(Some(request), outcome);
        }
    }

    /// Ends a receive, or a part of one, that has no message and is in no queue.
    pub fn fail(&mut self, requests: &mut Requests, request: RequestId, fault: Fault) {
        if requests[request].many_room().is_some() {
            return self.release(requests, request, Some(fault));
        }
        self.tracer.forget(requests[request].serial);
        requests.end(Some(request), Err(fault));
    }

    /// Ends a receive that is still posted.
    pub fn fail_posted(&mut self, requests: &mut Requests, request: RequestId, fault: Fault) {
        self.posted.remove(requests, request);
        requests[request].stage = Stage::Active;
        self.fail(requests, request, fault);
    }

    /// Ends every receive of a queue.
    pub fn fail_queue(&mut self, requests: &mut Requests, queue: ReceiveQueue, fault: Fault) {
        while let Some(request) = { queue.iter(requests).next() } {
            self.fail_posted(requests, request, fault);
        }
    }

    /// Ends a receive whose message has arrived, or never will.
    pub fn finish(
        &mut self,
        requests: &mut Requests,
        receive: Receive,
        incoming: &Incoming,
        outcome: Result<(), Fault>,
    ) {
        if is_on() {
            self.trace_finish(&receive, incoming, outcome);
        }
        let stored = outcome.map_or(0, |()| incoming.len.min(receive.target.len()));
        let truncated = (stored < incoming.len && receive.mode != Mode::Discard).then_some(Fault::Truncated);
        let address = receive.target.address();
        let request = match receive.mode {
            Mode::Part => requests.open(requests[receive.request].report(), Kind::Receive, None),
            _ => receive.request,
        };
        let fault = outcome.err().or(truncated);
        requests.count_fault(fault);
        incoming.describe(&mut requests[request].completion, address, stored, fault);
        requests.complete(request);
        if receive.mode == Mode::Part {
            receive.end_filling(requests, incoming);
            self.release(requests, receive.request, None);
        } else if let Some(bytes) = receive.target.into_allocated().filter(|_| stored > 0) {
            self.allocated.insert(address, bytes);
        }
    }
}

/// From a buffer for many, the part for a message, and whether the buffer stays posted. A message that
/// does not fit goes to the next buffer, unless this one is still whole.
pub(crate) fn carve(requests: &mut Requests, request: RequestId, len: usize) -> (Option<Receive>, bool) {
    let record = &mut requests[request];
    let serial = record.serial;
    let Some(many) = record.many_room() else { return (None, false) };
    if !std::mem::take(&mut many.is_untouched) && len > many.rest.len() {
        return (None, false);
    }
    many.users += 1;
    let part = Receive { request, serial, target: many.rest.split_off_front(len), mode: Mode::Part };
    (Some(part), many.rest.len() >= many.least.max(1))
}
