//! Sending messages: at once while the peer's credit lasts, and past that as a header whose data
//! waits here.

use weftline_link::{Limits, Link, MAX_PAYLOAD, Transport};
use weftline_trace::is_on;

use crate::channel::{Channel, Op};
use crate::engine::Common;
use crate::frame::{Frame, Label};
use crate::limits::{
    ALWAYS_EAGER, BODY_SPACE, MAX_EAGER, MAX_HELD_BYTES, MAX_INJECT, MAX_WAITING_HEADERS, SERVICE_SPACE,
    SPACES, eager_cost,
};
use crate::{Engine, Fault, Kind, Level, OpId, Peer, Posted, Report, Source};

/// With this many operations waiting for a working channel, injecting another is refused.
const MAX_QUEUED_BEFORE_BUSY: usize = 256;
/// A longer parcel is pushed, which spares it three copies (`weftline bench stream-bandwidth`).
const MAX_EAGER_PARCEL: usize = 16 << 10;

/// All of a send but its bytes.
#[derive(Clone, Copy, Debug)]
pub struct SendOptions {
    /// Below [`SPACES`].
    pub space: u8,
    /// What receives match.
    pub tag: u64,
    /// Reported to the receiver.
    pub data: Option<u64>,
    /// When it completes.
    pub level: Level,
    /// The buffer is free on return, so at [`Level::Buffered`] it is never pending.
    pub inject: bool,
    /// To whom it completes.
    pub report: Report,
}

impl SendOptions {
    #[inline(always)]
    pub(crate) fn label(&self) -> Label {
        Label { space: self.space, tag: self.tag, data: self.data }
    }
}

#[derive(Debug)]
pub(crate) struct QueuedSend {
    pub id: u64,
    pub options: SendOptions,
    pub source: Source,
    /// `source` is our own copy.
    pub held: bool,
}

/// How a message goes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Manner {
    Eager,
    Header { push_bytes: usize },
}

impl Engine {
    /// Posts a send. [`Engine::send_short`] is quicker, where it serves.
    #[inline(never)]
    pub fn send(
        &mut self,
        links: &mut impl Transport,
        peer: Peer,
        mut source: Source,
        mut options: SendOptions,
    ) -> Result<Posted, Fault> {
        if usize::from(options.space) >= SPACES || (options.inject && source.len() > MAX_INJECT) {
            return Err(Fault::Invalid);
        }
        let (channel, common) = self.open(links, peer)?;
        if let Some(bytes) = source.whole().filter(|bytes| bytes.len() <= ALWAYS_EAGER)
            && options.level == Level::Buffered
            && channel.send_short_and_keep(common, links, options.label(), bytes)
        {
            return Ok(Posted::Done);
        }
        if source.is_device() {
            source.copy_if_short(common, options.inject)?;
        }
        if channel.clear_lead().is_none() {
            channel.send_log(common, links);
        }
        let manner =
            channel.sends.is_empty().then(|| channel.manner(common, links, &source, &options)).flatten();
        let id = common.next_serial();
        let done = options.level == Level::Buffered && (options.inject || manner == Some(Manner::Eager));
        if done {
            options.report = Report::NOBODY;
        }
        let held = options.inject && manner != Some(Manner::Eager);
        if held && !channel.hold(source.len(), channel.sends.len()) {
            return Ok(Posted::Busy);
        }
        let send = QueuedSend { id, options, source: if held { source.to_owned() } else { source }, held };
        match manner {
            Some(manner) => channel.issue_send(common, links, send, manner),
            None => {
                channel.sends.push_back(send);
                if is_on() {
                    channel.trace_queued(common, id);
                }
                channel.express = None;
                channel.mark(common);
            }
        }
        Ok(if done { Posted::Done } else { Posted::Pending(OpId { serial: id, peer: Some(peer) }) })
    }
}

impl Channel {
    /// Makes room for a copy of an injected operation that has `ahead` others queued before it.
    pub fn hold(&mut self, len: usize, ahead: usize) -> bool {
        let fits = self.held_bytes < MAX_HELD_BYTES && (ahead < MAX_QUEUED_BEFORE_BUSY || !self.greeted);
        self.held_bytes += if fits { eager_cost(len) as usize } else { 0 };
        fits
    }

    pub fn unhold(&mut self, held: bool, len: usize) {
        self.held_bytes -= if held { eager_cost(len) as usize } else { 0 };
    }

    /// How such a message would go now, or `None` if it must wait.
    fn manner(
        &self,
        common: &Common,
        links: &mut impl Link,
        source: &Source,
        options: &SendOptions,
    ) -> Option<Manner> {
        let len = source.len();
        let lead = self.lead.filter(|_| self.takes_frames(common))?;
        let small = len <= ALWAYS_EAGER || options.inject;
        let mut limits = if small { Limits { eager_bytes: len, push_bytes: 0 } } else { links.limits(lead) };
        let is_parcel = options.space == SERVICE_SPACE;
        if is_parcel && limits.push_bytes >= len {
            limits.eager_bytes = limits.eager_bytes.min(MAX_EAGER_PARCEL);
        }
        let eager = !source.is_device()
            && len <= limits.eager_bytes.min(MAX_EAGER)
            && self.eager_spent + eager_cost(len) <= self.eager_limit
            && (small || self.durable || !common.logs.is_crowded());
        if (!eager || options.level != Level::Buffered) && self.sends_open >= MAX_WAITING_HEADERS {
            return None;
        }
        if eager {
            // Waiting for the link spares a longer message a copy into the log.
            return (small || (self.clear_lead().is_some() && links.bulk_room(lead) > 0))
                .then_some(Manner::Eager);
        }
        // Behind other messages the round trip is hidden, and a receive is less surely posted.
        // A parcel is always expected, and a call's body never.
        let expected = is_parcel || (self.sends_open == 0 && options.space != BODY_SPACE);
        let push = expected && len > limits.eager_bytes;
        Some(Manner::Header { push_bytes: if push { limits.push_bytes } else { 0 } })
    }

    fn issue_send(&mut self, common: &mut Common, links: &mut impl Link, send: QueuedSend, manner: Manner) {
        let QueuedSend { id, options, source, held } = send;
        let (label, len) = (options.label(), source.len());
        let mut op = Op::new(Kind::Send, options.report, len);
        op.tag = Some((label.space, label.tag));
        self.lead_traffic().messages_sent += 1;
        if is_on() {
            self.trace_issue(
                common,
                id,
                label,
                len,
                manner != Manner::Eager || options.level != Level::Buffered,
            );
        }
        if let Manner::Header { push_bytes } = manner {
            (op.source, op.held) = (source, held);
            self.sends_open += 1;
            return self.start_transfer(common, links, id, op, push_bytes, |pushed| Frame::Header {
                label,
                len: len as u64,
                id,
                pushed,
            });
        }

        let confirmed = options.level != Level::Buffered;
        let mut frame = match confirmed || len > MAX_PAYLOAD {
            true => Frame::Eager {
                label,
                len: len as u64,
                id: if confirmed { id } else { 0 },
                level: options.level,
            },
            false => Frame::Short(label),
        };
        let mut scratch = std::mem::take(&mut common.scratch);
        for offset in (0..len.max(1)).step_by(MAX_PAYLOAD) {
            let piece = source.piece(offset, MAX_PAYLOAD, &mut scratch);
            self.emit(
                common,
                links,
                std::mem::replace(&mut frame, Frame::More),
                piece,
                offset + MAX_PAYLOAD < len,
            );
        }
        common.scratch = scratch;
        self.eager_spent += eager_cost(len);
        self.lead_traffic().bytes_sent += len as u64;
        self.unhold(held, len);
        if confirmed {
            op.streamed = len;
            self.sends_open += 1;
            self.ops.insert(id, op);
        } else {
            common.completions.end(options.report, Kind::Send, Some(self.peer), Ok(len));
        }
    }

    /// Issues the queued sends that can go now. Returns whether any could.
    pub fn issue_sends(&mut self, common: &mut Common, links: &mut impl Link) -> bool {
        let before = self.sends.len();
        while let Some(manner) =
            self.sends.front().and_then(|send| self.manner(common, links, &send.source, &send.options))
        {
            let send = self.sends.pop_front().expect("it was just seen");
            self.issue_send(common, links, send, manner);
        }
        self.sends.len() != before
    }
}
