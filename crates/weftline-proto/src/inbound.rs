//! What a channel does with each numbered frame, and with arriving messages in particular.

use weftline_link::{Flow, MAX_TICKET, PathId, Span};

use crate::channel::{Channel, Violation};
use crate::engine::Common;
use crate::frame::{Frame, Label};
use crate::limits::{MAX_EAGER, MAX_WAITING_HEADERS, SERVICE_SPACE, SPACES, eager_cost};
use crate::receive::{Body, Incoming, Message, Receive};
use crate::transfer::SERVED;
use crate::{Fault, Level};

/// An eager message whose frames are still coming.
#[derive(Debug)]
pub(crate) struct Arriving {
    pub incoming: Incoming,
    /// The sender's operation, if it waits to hear that the message has arrived.
    confirm: u64,
    pub filled: usize,
    pub into: Arrival,
}

#[derive(Debug)]
pub(crate) enum Arrival {
    /// A receive that takes it whole.
    Posted(Receive),
    /// A buffer, and perhaps a receive that takes only its start.
    Staged(Vec<u8>, Option<Receive>),
}

impl Common {
    /// Whether the link should stop, now that something of `space` has completed. With no receive
    /// left, the next message would only have to wait, and be copied twice.
    #[inline(always)]
    pub fn flow_after(&self, space: u8) -> Flow {
        if self.inbox.posted[usize::from(space) % SPACES].is_empty() { Flow::Pause } else { Flow::Continue }
    }
}

impl Channel {
    #[inline(always)]
    fn count_message(&mut self, common: &mut Common, path: PathId, incoming: &Incoming, len: usize) {
        if weftline_trace::is_on() {
            self.trace_arrival(common, incoming, path.link());
        }
        let traffic = &mut self.traffic[path.link().index()];
        traffic.messages_received += 1;
        traffic.bytes_received += len as u64;
    }

    pub fn on_frame(
        &mut self,
        common: &mut Common,
        path: PathId,
        frame: Frame,
        payload: Span<'_>,
    ) -> Result<Flow, Violation> {
        if self.arriving.is_some() != (frame == Frame::More) {
            return Err(Violation("sent a message's frames out of turn"));
        }
        match frame {
            Frame::Short(label) => {
                return self.on_eager(
                    common,
                    path,
                    (label, payload.len() as u64, 0, Level::Buffered),
                    payload,
                );
            }
            Frame::Eager { label, len, id, level } => {
                return self.on_eager(common, path, (label, len, id, level), payload);
            }
            Frame::More => return self.on_more(common, payload),
            Frame::Header { label, len, id, pushed } => {
                let (incoming, ticket) =
                    (self.incoming(common, label, len, self.check_new(id)?)?, ticket(payload)?);
                self.count_message(common, path, &incoming, 0);
                match common.inbox.find_receive(&mut common.completions, &incoming) {
                    Some(receive) => self.start_receiving(common, incoming, receive, ticket, pushed as usize),
                    None => {
                        self.keep(common, Message { incoming, body: Body::Remote(ticket) });
                        if pushed > 0 && label.space == SERVICE_SPACE {
                            // The layer above takes it at once, in time for the bytes behind it.
                            self.pushing = Some((id, pushed as usize));
                            return Ok(Flow::Pause);
                        }
                    }
                }
            }
            Frame::Pull { id, from, to, to_gpu } => {
                self.on_pull(common, id, from as usize..to as usize, to_gpu)?
            }
            Frame::Ticket { id, more } => self.on_ticket(common, id, more, payload)?,
            Frame::Fetched { id } => self.on_fetched(common, id),
            Frame::Intact { id } => return self.on_intact(common, path, id),
            Frame::Done { id, outcome } => return self.on_done(common, path, id, outcome, payload),
            Frame::Withdraw { id, abandoned } => {
                if !self.turn_away(common, id, Fault::Cancelled) {
                    self.on_withdraw(common, id, abandoned);
                }
            }
            Frame::Offer { id } => self.on_offer(common, id, ticket(payload)?),
            Frame::Verdict { name, health } => self.on_verdict(common, name, health),
            Frame::Rewind => self.on_rewind(common),
            Frame::Bye => {
                self.ack_due = true;
                self.condemn(common, "it closed the channel".into(), true);
            }
            access => self.serve(common, path, access, payload)?,
        }
        Ok(Flow::Continue)
    }

    /// An id that the peer has just given an operation.
    pub fn check_new(&self, id: u64) -> Result<u64, Violation> {
        let used =
            id == 0 || id & SERVED != 0 || self.waiting.contains_key(&id) || self.landings.contains_key(&id);
        if used { Err(Violation("gave an operation an impossible number")) } else { Ok(id) }
    }

    fn incoming(&self, common: &mut Common, label: Label, len: u64, id: u64) -> Result<Incoming, Violation> {
        if id != 0 && self.waiting.len() >= MAX_WAITING_HEADERS {
            return Err(Violation("sent more headers than may wait"));
        }
        let len = isize::try_from(len).map_err(|_| Violation("announced a message longer than memory"))?;
        Ok(Incoming { peer: self.peer, label, len: len as usize, id, arrival: common.next_serial() })
    }

    fn on_eager(
        &mut self,
        common: &mut Common,
        path: PathId,
        head: (Label, u64, u64, Level),
        payload: Span<'_>,
    ) -> Result<Flow, Violation> {
        let (label, len, id, level) = head;
        let (matched, confirm) = if level == Level::Matched { (self.check_new(id)?, 0) } else { (0, id) };
        let incoming = self.incoming(common, label, len, matched)?;
        self.eager_held += eager_cost(incoming.len.min(MAX_EAGER));
        if incoming.len > MAX_EAGER || self.eager_held > common.settings.eager_budget as u64 {
            return Err(Violation("sent more than its credit allows"));
        }
        self.count_message(common, path, &incoming, incoming.len);
        let into = match common.inbox.find_receive(&mut common.completions, &incoming) {
            Some(receive)
                if (payload.len() == incoming.len || receive.target.len() >= incoming.len)
                    && !receive.target.is_device() =>
            {
                Arrival::Posted(receive)
            }
            None if payload.len() == incoming.len => {
                let body = common.inbox.store(payload);
                self.keep(common, Message { incoming, body });
                self.confirm(common, confirm);
                return Ok(Flow::Continue);
            }
            // Staged whole, in case the receive is given up and another wants all of it.
            receive => Arrival::Staged(common.inbox.buffer(incoming.len), receive),
        };
        self.fill(common, Arriving { incoming, confirm, filled: 0, into }, payload)
    }

    fn on_more(&mut self, common: &mut Common, payload: Span<'_>) -> Result<Flow, Violation> {
        self.arriving.take().map_or(Ok(Flow::Continue), |arriving| self.fill(common, arriving, payload))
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
            self.arriving = Some(arriving);
            return if fits {
                Ok(Flow::Continue)
            } else {
                Err(Violation("sent more of a message than it announced"))
            };
        }
        self.confirm(common, arriving.confirm);
        match arriving.into {
            Arrival::Posted(receive) => {
                self.consumed(common, &incoming);
                common.inbox.finish(&mut common.completions, receive, &incoming, Ok(()));
            }
            Arrival::Staged(bytes, Some(receive)) => {
                common.give(Some(self), Message { incoming, body: Body::Stored(bytes) }, receive)
            }
            Arrival::Staged(bytes, None) => {
                self.place(common, Message { incoming, body: Body::Stored(bytes) })
            }
        }
        Ok(common.flow_after(incoming.label.space))
    }

    fn confirm(&mut self, common: &mut Common, id: u64) {
        if id != 0 {
            self.queue(common, Frame::Done { id, outcome: Ok(()) }, Span::EMPTY);
        }
    }
}

pub(crate) fn ticket(payload: Span<'_>) -> Result<Vec<u8>, Violation> {
    if payload.len() > MAX_TICKET { Err(Violation("sent too long a ticket")) } else { Ok(payload.to_vec()) }
}
