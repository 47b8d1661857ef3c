//! Arriving messages: each goes to the oldest receive for it, or waits for one.

use weftline_link::{Flow, LinkId, PathId, Span};
use weftline_trace::is_on;

use super::{Channel, Phase, Violation, checked_ticket};
use crate::common::Common;
use crate::completion::{Fault, Level};
use crate::frame::{Frame, Label, SERVED};
use crate::inbox::Position;
use crate::limits::{MAX_EAGER, MAX_WAITING_HEADERS, eager_cost};
use crate::memory::{Target, device_fault};
use crate::message::{Body, Incoming, Message, Mode, Receive, describe};

#[derive(Debug, Default)]
pub(super) struct Inbound {
    /// While this is set, the next numbered frame must be more of it.
    arriving: Option<Arriving>,
}

/// An eager message whose frames are still coming.
#[derive(Debug)]
struct Arriving {
    incoming: Incoming,
    /// The sender's operation, if it waits to hear that the message has arrived.
    confirm: u64,
    filled: usize,
    into: Arrival,
}

#[derive(Debug)]
enum Arrival {
    /// A receive that takes it whole.
    Posted(Receive),
    /// A buffer, and perhaps a receive that takes only its start.
    Staged(Vec<u8>, Option<Receive>),
}

impl Arrival {
    fn into_receive(self) -> Option<Receive> {
        match self {
            Self::Posted(receive) => Some(receive),
            Self::Staged(_, receive) => receive,
        }
    }
}

impl Channel {
    /// Whether some of a message's frames have come, and not all.
    #[inline(always)]
    pub fn is_mid_message(&self) -> bool {
        self.inbound.arriving.is_some()
    }

    /// Whether the link should stop, now that something has completed. With no receive left, the next
    /// message would only have to wait, and be copied twice. So it would if its thread has yet to get a core.
    pub(super) fn flow(&self, common: &Common) -> Flow {
        if common.inbox.posted.is_drained(&common.requests, self.receives) || common.callers_take_turns {
            Flow::Pause
        } else {
            Flow::Continue
        }
    }

    /// A whole message has come in one frame.
    #[inline(always)]
    pub fn on_short(
        &mut self,
        common: &mut Common,
        path: PathId,
        label: Label,
        payload: Span<'_>,
    ) -> Result<Flow, Violation> {
        let Common { inbox, requests, .. } = common;
        let Some(request) =
            inbox.posted.find(requests, (self.peer, Some(self.receives)), label.context, label.tag)
        else {
            let incoming = self.admit(common, path, (label, payload.len() as u64, 0))?;
            return Ok(self.keep_whole(common, incoming, payload));
        };
        if let Some(room) = requests[request].room_for(payload.len()) {
            let was_last = inbox.posted.remove(requests, request);
            if weftline_trace::is_on() {
                let record = &requests[request];
                self.trace_taken(
                    &mut inbox.tracer,
                    Some((record.serial, record.lane())),
                    path.link(),
                    label,
                    payload.len(),
                );
            }
            room.copy_from(payload);
            describe(&mut requests[request].completion, self.peer, label, payload.len());
            requests.complete(request);
            self.count_taken(common, path, payload.len());
            return Ok(if was_last || common.callers_take_turns {
                self.flow(common)
            } else {
                Flow::Continue
            });
        }
        self.on_eager(common, path, (label, payload.len() as u64, 0, Level::Buffered), payload)
    }

    /// Accounts for a message that has gone straight from `path` to its user.
    #[inline(always)]
    pub fn count_taken(&mut self, common: &mut Common, path: PathId, len: usize) {
        self.count_received(path.link(), len);
        self.count_cost(common, len);
    }

    #[inline(always)]
    pub(super) fn count_received(&mut self, link: LinkId, len: usize) {
        let traffic = &mut self.traffic[link.index()];
        traffic.messages_received += 1;
        traffic.bytes_received += len as u64;
    }

    /// Counts the credit that an eager message has used.
    #[inline(always)]
    fn count_cost(&mut self, common: &mut Common, len: usize) {
        self.credit.count_arrived(eager_cost(len));
        if self.credit.is_due_after(0) {
            self.ack_soon(common);
        }
    }

    /// What a message that is arriving for no receive will take of the budget, which counts it only once it is whole.
    pub(super) fn staged_bytes(&self) -> usize {
        match &self.inbound.arriving {
            Some(Arriving { into: Arrival::Staged(bytes, None), .. }) => bytes.capacity(),
            _ => 0,
        }
    }

    /// Answers a peer that has too little credit for a message of this cost.
    pub(super) fn on_ask_credit(&mut self, common: &mut Common, cost: u64) {
        let (budget, cost) = (&mut common.inbox.budget, cost.min(eager_cost(MAX_EAGER)) as usize);
        budget.widen(&mut self.credit.share);
        let window = budget.window(self.credit.share).max(if budget.admits(cost) { cost } else { 0 });
        let limit = self.credit.limit_for(window);
        self.credit.note_grant(limit);
        self.queue(common, Frame::Credit { limit }, Span::EMPTY);
    }

    #[inline(always)]
    fn count_message(&mut self, common: &mut Common, path: PathId, incoming: &Incoming, len: usize) {
        if weftline_trace::is_on() {
            self.trace_arrival(common, incoming.arrival, path.link());
        }
        self.count_received(path.link(), len);
    }

    /// Nothing comes between the frames of one message.
    #[inline(always)]
    pub fn check_frame_order(&self, is_more: bool) -> Result<(), Violation> {
        if self.inbound.arriving.is_some() == is_more {
            Ok(())
        } else {
            Err(Violation("sent a message's frames out of turn"))
        }
    }

    /// An id that the peer has just given an operation.
    pub(super) fn check_new(&self, id: u64) -> Result<u64, Violation> {
        let used = id == 0
            || id & SERVED != 0
            || self.unreceived.contains_key(&id)
            || self.rendezvous.is_receiving(id);
        if used { Err(Violation("gave an operation an impossible number")) } else { Ok(id) }
    }

    #[inline(always)]
    fn incoming(&self, common: &mut Common, label: Label, len: u64, id: u64) -> Result<Incoming, Violation> {
        if id != 0 && self.unreceived.len() >= MAX_WAITING_HEADERS {
            return Err(Violation("sent more headers than may wait"));
        }
        let len = isize::try_from(len).map_err(|_| Violation("announced a message longer than memory"))?;
        let arrival = common.next_serial();
        Ok(Incoming { peer: self.peer, label, len: len as usize, id, arrival, is_interrupted: false })
    }

    pub(super) fn on_header(
        &mut self,
        common: &mut Common,
        path: PathId,
        (label, len, id, pushed): (Label, u64, u64, u64),
        payload: Span<'_>,
    ) -> Result<Flow, Violation> {
        let (incoming, ticket) =
            (self.incoming(common, label, len, self.check_new(id)?)?, checked_ticket(payload)?);
        self.count_message(common, path, &incoming, 0);
        match common.inbox.find_receive(&mut common.requests, Some(self.receives), &incoming) {
            Some(receive) => self.start_receiving(common, incoming, receive, ticket, pushed as usize),
            None => {
                self.keep(common, Message { incoming, body: Body::Remote(ticket) });
                if pushed > 0 && common.drained_context == Some(label.context) {
                    // The layer above takes it at once, in time for the bytes behind it.
                    self.rendezvous.expect_push(id, pushed as usize);
                    return Ok(Flow::Pause);
                }
            }
        }
        Ok(Flow::Continue)
    }

    /// Charges an eager message, which may have to wait, to the peer's credit.
    #[inline(always)]
    fn admit(
        &mut self,
        common: &mut Common,
        path: PathId,
        (label, len, id): (Label, u64, u64),
    ) -> Result<Incoming, Violation> {
        let incoming = self.incoming(common, label, len, id)?;
        self.count_cost(common, incoming.len.min(MAX_EAGER));
        if incoming.len > MAX_EAGER || self.credit.is_overdrawn() {
            return Err(Violation("sent more than its credit allows"));
        }
        self.count_message(common, path, &incoming, incoming.len);
        Ok(incoming)
    }

    /// Has a message wait that has come in one frame.
    #[inline(always)]
    fn keep_whole(&mut self, common: &mut Common, incoming: Incoming, payload: Span<'_>) -> Flow {
        let slot = common.inbox.insert_whole(incoming, payload);
        self.note_waiting(common, incoming, slot);
        // The layer above may be about to read the next where it lies.
        if common.drained_context == Some(incoming.label.context) { Flow::Pause } else { Flow::Continue }
    }

    #[inline(never)]
    pub(super) fn on_eager(
        &mut self,
        common: &mut Common,
        path: PathId,
        head: (Label, u64, u64, Level),
        payload: Span<'_>,
    ) -> Result<Flow, Violation> {
        let (label, len, id, level) = head;
        let (matched, confirm) = if level == Level::Matched { (self.check_new(id)?, 0) } else { (0, id) };
        let incoming = self.admit(common, path, (label, len, matched))?;
        let into = match common.inbox.find_receive(&mut common.requests, Some(self.receives), &incoming) {
            Some(receive)
                if (payload.len() == incoming.len || receive.target.len() >= incoming.len)
                    && !receive.target.is_device() =>
            {
                Arrival::Posted(receive)
            }
            None if payload.len() == incoming.len => {
                let flow = self.keep_whole(common, incoming, payload);
                self.confirm(common, confirm);
                return Ok(flow);
            }
            // Staged whole, in case the receive is given up and another wants all of it.
            receive => Arrival::Staged(common.inbox.buffer(incoming.len), receive),
        };
        if payload.len() < incoming.len
            && let Arrival::Posted(receive) | Arrival::Staged(_, Some(receive)) = &into
        {
            receive.start_filling(&mut common.requests, &incoming);
        }
        self.fill(common, Arriving { incoming, confirm, filled: 0, into }, payload)
    }

    pub(super) fn on_more(&mut self, common: &mut Common, payload: Span<'_>) -> Result<Flow, Violation> {
        self.inbound
            .arriving
            .take()
            .map_or(Ok(Flow::Continue), |arriving| self.fill(common, arriving, payload))
    }

    #[inline]
    fn fill(
        &mut self,
        common: &mut Common,
        mut arriving: Arriving,
        payload: Span<'_>,
    ) -> Result<Flow, Violation> {
        let incoming = arriving.incoming;
        let fits = payload.len() <= incoming.len - arriving.filled;
        if fits {
            match &mut arriving.into {
                Arrival::Posted(receive) => _ = receive.target.write(arriving.filled, payload),
                Arrival::Staged(bytes, _) => payload.append_to(bytes),
            }
            arriving.filled += payload.len();
        }
        if !fits || arriving.filled < incoming.len {
            self.inbound.arriving = Some(arriving);
            return if fits {
                Ok(Flow::Continue)
            } else {
                Err(Violation("sent more of a message than it announced"))
            };
        }
        self.confirm(common, arriving.confirm);
        match arriving.into {
            Arrival::Posted(receive) => {
                self.confirm(common, incoming.id);
                common.inbox.finish(&mut common.requests, receive, &incoming, Ok(()));
            }
            Arrival::Staged(bytes, Some(receive)) => {
                common.give(Some(self), Message { incoming, body: Body::Stored(bytes) }, receive)
            }
            Arrival::Staged(bytes, None) => {
                self.place(common, Message { incoming, body: Body::Stored(bytes) })
            }
        }
        Ok(self.flow(common))
    }

    /// Completes the peer's send with this id, if it has one.
    #[inline(always)]
    pub fn confirm(&mut self, common: &mut Common, id: u64) {
        if id != 0 {
            self.queue(common, Frame::Done { id, outcome: Ok(()) }, Span::EMPTY);
        }
    }

    /// Gives a whole message, or a header, to the oldest receive for it, or else has it wait.
    pub fn place(&mut self, common: &mut Common, message: Message) {
        match common.inbox.find_receive(&mut common.requests, Some(self.receives), &message.incoming) {
            Some(receive) => common.give(Some(self), message, receive),
            None => self.keep(common, message),
        }
    }

    /// Has a message wait.
    fn keep(&mut self, common: &mut Common, message: Message) {
        let incoming = message.incoming;
        let slot = common.inbox.insert_waiting(message);
        self.note_waiting(common, incoming, slot);
    }

    #[inline(always)]
    fn note_waiting(&mut self, common: &mut Common, Incoming { label, id, .. }: Incoming, slot: usize) {
        common.note_news();
        if is_on() {
            common.inbox.trace_growth();
        }
        if common.inbox.may_rematch() {
            common.mark_engine();
        }
        if id != 0 {
            self.unreceived.insert(id, Position::Waiting(label.context, slot as u32));
            if self.phase != Phase::Open {
                self.turn_away(common, id, Fault::PeerClosing);
            }
        }
    }

    /// Takes its receive away from the eager message that is arriving, if `chosen` picks it.
    pub(super) fn leave_arrival(
        &mut self,
        common: &mut Common,
        chosen: impl Fn(&Receive) -> bool,
    ) -> Option<Receive> {
        let arriving = self.inbound.arriving.as_mut()?;
        match &mut arriving.into {
            Arrival::Posted(receive) if chosen(receive) => {
                let mut bytes = common.inbox.buffer(arriving.incoming.len);
                receive.target.range(0, arriving.filled).for_each(|part| part.span().append_to(&mut bytes));
                std::mem::replace(&mut arriving.into, Arrival::Staged(bytes, None)).into_receive()
            }
            Arrival::Staged(_, receive) => receive.take_if(|receive| chosen(receive)),
            Arrival::Posted(_) => None,
        }
    }

    /// Fails the receive of an eager message whose other frames will never come.
    pub(super) fn fail_arrival(&mut self, common: &mut Common, fault: Fault) {
        if let Some(arriving) = self.inbound.arriving.take()
            && let Some(receive) = arriving.into.into_receive()
        {
            common.inbox.finish(&mut common.requests, receive, &arriving.incoming, Err(fault));
        }
    }
}

impl Common {
    /// Gives a message that had to wait to its receive. Its sender's channel may have ended.
    pub fn give(
        &mut self,
        channel: Option<&mut Channel>,
        Message { incoming, body }: Message,
        mut receive: Receive,
    ) {
        match (body, channel) {
            (Body::Remote(ticket), Some(channel)) => {
                let pushed = channel.rendezvous.take_push(incoming.id);
                channel.start_receiving(self, incoming, receive, ticket, pushed)
            }
            (Body::Fetching, Some(channel)) => channel.await_store(self, incoming.id, receive),
            (Body::Lost(fault), _) => self.inbox.finish(&mut self.requests, receive, &incoming, Err(fault)),
            (Body::Remote(_) | Body::Fetching, None) => {
                self.inbox.finish(&mut self.requests, receive, &incoming, Err(Fault::PeerFailed))
            }
            (body, channel) if receive.target.is_device() => {
                self.give_to_device(channel, Message { incoming, body }, receive)
            }
            (body, channel) => {
                match body {
                    Body::Stored(bytes) if receive.mode == Mode::Adopt => {
                        receive.target = Target::owning(bytes)
                    }
                    Body::Stored(bytes) => {
                        receive.target.write(0, bytes[..].into());
                        self.inbox.recycle(bytes);
                    }
                    Body::Inline(bytes) => _ = receive.target.write(0, bytes[..incoming.len].into()),
                    _ => {}
                }
                if let Some(channel) = channel {
                    channel.confirm(self, incoming.id);
                }
                self.inbox.finish(&mut self.requests, receive, &incoming, Ok(()));
            }
        }
    }

    /// Gives an eager message to a receive on a GPU, now or once the program's stream has finished.
    #[cold]
    pub fn give_to_device(&mut self, channel: Option<&mut Channel>, message: Message, mut receive: Receive) {
        let Some(device) = receive.target.device() else { return };
        let outcome = device.is_ready();
        if outcome == Ok(false) {
            self.mark_engine();
            return self.devices.park(message, receive);
        }
        let Message { incoming, body } = message;
        let bytes = match &body {
            Body::Inline(bytes) => &bytes[..incoming.len],
            Body::Stored(bytes) => bytes,
            _ => &[][..],
        };
        self.devices.note_use(&device.memory);
        let outcome = outcome.and_then(|_| {
            device.memory.write_now(0, &bytes[..bytes.len().min(device.len())]).map_err(device_fault)
        });
        if let Body::Stored(bytes) = body {
            self.inbox.recycle(bytes);
        }
        if let Some(channel) = channel {
            channel.confirm(self, incoming.id);
        }
        self.inbox.finish(&mut self.requests, receive, &incoming, outcome);
    }
}
