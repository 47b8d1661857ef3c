//! Sending messages: at once while the peer's credit lasts, and past that as a header whose data
//! waits here.

use weftline_link::{Limits, Link, LinkId, MAX_PAYLOAD, PathId, Span};
use weftline_trace::is_on;

use super::Channel;
use super::credit::Allowance;
use super::ops::Op;
use crate::common::Common;
use crate::completion::{Fault, Kind, Level, Posted};
use crate::frame::Frame;
use crate::limits::{ALWAYS_EAGER, MAX_EAGER, MAX_HELD_BYTES, MAX_WAITING_HEADERS, eager_cost};
use crate::memory::Source;
use crate::queue::IdQueue;
use crate::request::RequestId;
use crate::send::{Expectation, SendOptions};

/// With this many operations waiting for a working channel, injecting another is refused.
const MAX_QUEUED_BEFORE_BUSY: usize = 256;
/// A longer message that is expected is pushed, which spares it three copies (`weftline bench
/// stream-bandwidth`).
const MAX_EAGER_IF_EXPECTED: usize = 16 << 10;

#[derive(Debug)]
pub(super) struct QueuedSend {
    pub id: u64,
    pub options: SendOptions,
    /// `None` if its caller was told that it is done.
    pub request: Option<RequestId>,
    pub source: Source,
    /// `source` is our own copy.
    pub held: bool,
}

/// How a message goes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Protocol {
    Eager,
    Rendezvous { push_bytes: usize },
}

/// Why it cannot go yet.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Blocked {
    /// The link, the peer or an earlier send holds it up.
    Backlog,
    /// It would go eagerly, and the peer may have more credit than we have heard of.
    Credit,
}

/// What has been posted and cannot go yet.
#[derive(Debug, Default)]
pub(super) struct Outbound {
    /// The sends that the peer has not heard of. While there are any, the channel's inline limit is zero.
    queue: IdQueue<QueuedSend>,
    /// The id of the last send that joined `queue`.
    last_queued: u64,
    /// The cost of our copies of injected sends and puts, which is zero once all have been dropped.
    held_bytes: usize,
}

impl Outbound {
    pub fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn queued_count(&self) -> usize {
        self.queue.len()
    }

    pub fn queued(&self) -> impl Iterator<Item = &QueuedSend> {
        self.queue.iter()
    }

    pub fn dequeue(&mut self, id: u64) -> Option<QueuedSend> {
        self.queue.remove(id)
    }

    /// Takes the request of a send from host memory, which has a copy from now on.
    fn keep_copy(
        &mut self,
        source: &mut Source,
        held: &mut bool,
        request: &mut Option<RequestId>,
    ) -> Option<RequestId> {
        let request = request.take_if(|_| !source.is_device())?;
        // An eager message that waits only for its answer has let go of its bytes.
        if !source.is_empty() && !std::mem::replace(held, true) {
            *source = source.to_owned();
            self.held_bytes += eager_cost(source.len()) as usize;
        }
        Some(request)
    }

    pub fn unhold(&mut self, held: bool, len: usize) {
        self.held_bytes -= if held { eager_cost(len) as usize } else { 0 };
    }
}

impl Channel {
    /// The path that a message of one frame may take at once, if it has credit and nothing waits ahead of it.
    #[inline(always)]
    pub fn path_for_short(&self, len: usize) -> Option<PathId> {
        (self.credit.total_with(len) <= self.inline_limit).then_some(self.inline_path)
    }

    /// Such a message has gone.
    #[inline(always)]
    pub fn count_short(&mut self, link: LinkId, len: usize) {
        self.credit.spend(len);
        self.count_sent(link, len);
    }

    #[inline(always)]
    pub(super) fn count_sent(&mut self, link: LinkId, len: usize) {
        let traffic = &mut self.traffic[link.index()];
        traffic.messages_sent += 1;
        traffic.bytes_sent += len as u64;
    }

    /// Whether a short send goes into a ring, and so can fail only until the peer has read some more.
    pub fn sends_in_place(&self) -> bool {
        self.replay.needs_no_replay() && self.inline_limit > 0 && self.inline_path.link() == LinkId::IN_PLACE
    }

    pub fn path_in_place(&self) -> Option<PathId> {
        self.sends_in_place().then_some(self.inline_path)
    }

    /// Whether an expected message of this length would now be handed to the link whole, within its post.
    pub fn pushes_at_once(&self, links: &mut impl Link, len: usize) -> bool {
        let is_idle = self.outbound.queue.is_empty() && !self.rendezvous.has_bulk_to_send();
        self.ready_path().is_some_and(|path| {
            is_idle && len <= self.limit_push(links.limits(path).push_bytes) && links.bulk_room(path) > 0
        })
    }

    /// Has a send that is under way read its bytes from `source` from now on.
    pub fn replace_source(&mut self, common: &mut Common, id: u64, source: Source) {
        if let Some(send) = self.outbound.dequeue(id) {
            self.outbound.queue.insert(id, QueuedSend { source, ..send });
        } else if let Some(op) = self.ops.get_mut(id) {
            // A fetch from the old bytes then fails, and the peer pulls.
            common.retractions.extend(op.exposure.take());
            op.source = source;
            self.mark(common);
        }
    }

    /// Makes a send from host memory an injected one. Returns its request, which has yet to be ended.
    pub fn inject_late(&mut self, common: &mut Common, id: u64) -> Option<RequestId> {
        let Some(mut send) = self.outbound.dequeue(id) else {
            let Op { source, held, request, exposure, .. } = self.ops.get_mut(id)?;
            let request = self.outbound.keep_copy(source, held, request)?;
            // A fetch from the old bytes then fails, and the peer pulls.
            common.retractions.extend(exposure.take());
            self.mark(common);
            return Some(request);
        };
        let request = self.outbound.keep_copy(&mut send.source, &mut send.held, &mut send.request);
        self.outbound.queue.insert(id, send);
        request
    }

    /// Issues a send that could not go in one frame at once, or queues it.
    #[inline]
    pub fn post_send(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        mut source: Source,
        options: SendOptions,
    ) -> Result<Posted, Fault> {
        if source.is_device() {
            source.copy_if_short(&mut common.devices, options.inject)?;
        }
        // A caller that only sends has no pump to bring it back to the short path.
        if self.ready_path().is_none() && self.send_log(common, links) && !self.paths.have_changed() {
            self.review_inline_limit();
        }
        let mut protocol = None;
        if self.outbound.queue.is_empty() {
            protocol = self.protocol(common, links, u64::MAX, &source, &options).ok();
        }
        let is_eager = protocol == Some(Protocol::Eager);
        let held = options.inject && !is_eager;
        if held && !self.hold(source.len(), self.outbound.queue.len()) {
            return Ok(Posted::Busy);
        }
        let done = options.level == Level::Buffered && (options.inject || is_eager);
        let (id, request, posted) = common.begin(options.report, Kind::Send, self.peer, done);
        let send =
            QueuedSend { id, options, request, source: if held { source.to_owned() } else { source }, held };
        match protocol {
            Some(protocol) => self.issue_send(common, links, send, protocol),
            None => {
                self.outbound.queue.insert(id, send);
                self.outbound.last_queued = id;
                if is_on() {
                    self.trace_queued(common, id);
                }
                self.inline_limit = 0;
                self.mark(common);
            }
        }
        Ok(posted)
    }

    /// Makes room for a copy of an injected operation that has `ahead` others queued before it.
    pub(super) fn hold(&mut self, len: usize, ahead: usize) -> bool {
        let fits = self.outbound.held_bytes < MAX_HELD_BYTES
            && (ahead < MAX_QUEUED_BEFORE_BUSY || !self.credit.is_greeted());
        self.outbound.held_bytes += if fits { eager_cost(len) as usize } else { 0 };
        fits
    }

    /// Whether an injected operation, which its user takes for complete, has yet to go.
    pub fn holds_copies(&self) -> bool {
        self.outbound.held_bytes > 0
    }

    /// How the message with this id would go now.
    fn protocol(
        &self,
        common: &Common,
        links: &mut impl Link,
        id: u64,
        source: &Source,
        options: &SendOptions,
    ) -> Result<Protocol, Blocked> {
        let len = source.len();
        let active = self.paths.active().filter(|_| self.takes_frames()).ok_or(Blocked::Backlog)?;
        let small = len <= ALWAYS_EAGER || options.inject;
        let mut limits =
            if small { Limits { eager_bytes: len, ..Limits::default() } } else { links.limits(active) };
        if options.expectation == Expectation::Expected && limits.push_bytes >= len {
            limits.eager_bytes = limits.eager_bytes.min(MAX_EAGER_IF_EXPECTED);
        }
        let suits_eager = !source.is_device()
            && len <= limits.eager_bytes.min(MAX_EAGER)
            && (small || self.replay.needs_no_replay() || !common.logs.is_crowded());
        let eager = suits_eager
            && match self.credit.allowance(id, len) {
                Allowance::Granted => true,
                Allowance::Unknown => return Err(Blocked::Credit),
                Allowance::Refused => false,
            };
        if (!eager || options.level != Level::Buffered) && self.ops.sends() >= MAX_WAITING_HEADERS {
            return Err(Blocked::Backlog);
        }
        if eager {
            // Waiting for the link spares a longer message a copy into the log.
            let fits = small || (self.ready_path().is_some() && links.bulk_room(active) > 0);
            return if fits { Ok(Protocol::Eager) } else { Err(Blocked::Backlog) };
        }
        let expected = match options.expectation {
            Expectation::Unknown if self.ops.sends() == 0 => true,
            Expectation::Unknown => {
                let is_worth_it =
                    len <= self.limit_push(limits.push_bytes) && self.rendezvous.caution.allows_push();
                // Its bytes must stay right behind its header.
                let has_room =
                    is_worth_it && !self.rendezvous.has_bulk_to_send() && len <= 2 * links.bulk_room(active);
                let may_wait = limits.push_waits && is_worth_it && !has_room;
                if may_wait && (self.bulk_ahead(1).0 > 0 || links.bulk_room(active) == 0) {
                    return Err(Blocked::Backlog);
                }
                has_room
            }
            known => known == Expectation::Expected,
        };
        let push = expected && len > limits.eager_bytes;
        Ok(Protocol::Rendezvous { push_bytes: if push { limits.push_bytes } else { 0 } })
    }

    fn issue_send(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        send: QueuedSend,
        protocol: Protocol,
    ) {
        let QueuedSend { id, options, request, source, held } = send;
        let (label, len) = (options.label, source.len());
        let mut op = Op::new(Kind::Send, request, len);
        (op.tag, op.needs_match) = (Some((label.context, label.tag)), options.level == Level::Matched);
        self.active_traffic().messages_sent += 1;
        if is_on() {
            self.trace_issue(
                common,
                id,
                label,
                len,
                protocol != Protocol::Eager || options.level != Level::Buffered,
            );
        }
        if let Protocol::Rendezvous { push_bytes } = protocol {
            (op.source, op.held) = (source, held);
            self.note_issue(common, id, &op);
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
        self.credit.spend(len);
        self.active_traffic().bytes_sent += len as u64;
        self.outbound.unhold(held, len);
        if confirmed {
            op.streamed = len;
            self.note_issue(common, id, &op);
            self.ops.insert(id, op);
        } else {
            self.replay.owe();
            common.requests.end(request, Ok(len));
        }
    }

    /// Issues the queued sends that can go now. Returns whether any could.
    pub(super) fn issue_sends(&mut self, common: &mut Common, links: &mut impl Link) -> bool {
        let before = self.outbound.queue.len();
        while let Some(next) = self.outbound.queue.front() {
            match self.protocol(common, links, next.id, &next.source, &next.options) {
                Ok(protocol) => {
                    let send = self.outbound.queue.pop_front().expect("it was just seen");
                    self.issue_send(common, links, send, protocol);
                }
                Err(Blocked::Credit) => {
                    let cost = eager_cost(next.source.len());
                    if self.credit.ask(self.outbound.last_queued) {
                        self.emit(common, links, Frame::AskCredit { cost }, Span::EMPTY, false);
                    }
                    break;
                }
                Err(Blocked::Backlog) => break,
            }
        }
        self.outbound.queue.len() != before
    }
}
