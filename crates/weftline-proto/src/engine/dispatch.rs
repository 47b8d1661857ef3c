//! For a layer above that takes every message of a context itself, and for receives that are given up
//! after they have completed.

use weftline_link::{
    Address, Answer, Chunk, Destination, Flow, Head, InPlaceLink, LinkId, PathEvent, PathId, PeerSink, Reach,
    Sink, Span, SpanMut, Transport,
};
use weftline_trace::{hook, is_on};

use super::Engine;
use crate::frame::Label;
use crate::matching::Pattern;
use crate::message::{Body, ClaimId, Envelope, Incoming, Message};
use crate::peer::Peer;
use crate::request::RequestId;

/// Where a receive stands in the order of arrival, for [`Engine::put_back`].
#[derive(Clone, Copy, Debug)]
pub struct Standing {
    pub(super) context: u16,
    pub(super) arrival: u64,
}

/// The engine as a sink that lets a caller read short messages of the
/// [drained](Engine::drain_context) context where they have landed.
pub struct Intercept<'a> {
    engine: &'a mut Engine,
    take: &'a mut dyn FnMut(Envelope, Span<'_>) -> bool,
}

impl Sink for Intercept<'_> {
    #[inline(always)]
    fn frame(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>) -> Flow {
        let common = &self.engine.common;
        let is_next = |label: &Label| {
            common.drained_context == Some(label.context)
                && !common.inbox.has_waiting(label.context)
                && payload.len() <= Reach::Frame as usize
        };
        let Some(label @ Label { tag, data, .. }) = Label::of_short(head).filter(is_next) else {
            return (self.engine as &mut dyn Sink).frame(path, head, payload);
        };
        self.engine.on_numbered(
            path,
            payload.len(),
            #[inline(always)]
            |channel, common| {
                channel.check_frame_order(false)?;
                if !(self.take)(Envelope { peer: channel.peer(), tag, data, len: payload.len() }, payload) {
                    return channel.on_short(common, path, label, payload);
                }
                if is_on() {
                    channel.trace_taken(&mut common.inbox.tracer, None, path.link(), label, payload.len());
                }
                channel.count_taken(common, path, payload.len());
                Ok(Flow::Pause)
            },
        )
    }

    fn bulk(&mut self, path: PathId, chunk: Chunk, bytes: Span<'_>) -> Flow {
        self.engine.bulk(path, chunk, bytes)
    }

    fn land(
        &mut self,
        path: PathId,
        chunk: Chunk,
        len: usize,
        fill: &mut dyn FnMut(&[SpanMut<'_>]) -> usize,
    ) -> Option<Flow> {
        self.engine.land(path, chunk, len, fill)
    }

    fn event(&mut self, path: PathId, event: PathEvent) {
        self.engine.event(path, event);
    }
}

impl PeerSink for Intercept<'_> {
    fn introduce(&mut self, path: PathId, to: Destination) {
        self.engine.introduce(path, to);
    }

    fn alive(&mut self, peer: &Address) {
        self.engine.alive(peer);
    }

    fn knows(&self, path: PathId) -> bool {
        self.engine.knows(path)
    }

    fn lost(&mut self, peer: &Address, reason: String) {
        self.engine.lost(peer, reason);
    }
}

impl Engine {
    /// Promises that no receive is posted in `context`, and that each of its messages is taken with
    /// [`Engine::take_oldest`] as soon as it has come.
    pub fn drain_context(&mut self, context: u16) {
        self.common.drained_context = Some(context);
    }

    /// A sink that offers `take` each short message of that context, while no older one waits. One that
    /// it declines waits as usual.
    #[inline(always)]
    pub fn intercept<'a>(&'a mut self, take: &'a mut dyn FnMut(Envelope, Span<'_>) -> bool) -> Intercept<'a> {
        Intercept { engine: self, take }
    }

    /// Offers `take` the next frame, if it is such a message and the link has it in place within `spins` looks. The
    /// caller sees to tracing.
    #[inline(always)]
    pub fn intercept_in_place<T>(
        &mut self,
        links: &mut impl InPlaceLink,
        (spins, answer): (u32, Answer),
        take: impl FnOnce(Envelope, Span<'_>) -> Option<T>,
    ) -> Option<T> {
        let context = self.common.drained_context.filter(|&context| !self.has_waiting(context))?;
        let mut frames = links.in_place()?;
        let (channel, _) = self.unnumbered_channel(frames.path())?;
        frames.wait(spins, answer, || ());
        frames.take(
            Reach::Line,
            #[inline(always)]
            |head, payload| channel.offer(context, (LinkId::IN_PLACE, head), payload, take),
        )
    }

    /// Copies the next message into `room`, if it fits and the link has it in place for `context`, in which no receive is
    /// posted. It also returns whether a frame follows on that path. The caller sees to tracing.
    #[inline(always)]
    pub fn copy_next(
        &mut self,
        reach: Reach,
        links: &mut impl InPlaceLink,
        (context, room): (u16, SpanMut<'_>),
    ) -> Option<(Envelope, bool)> {
        let mut frames = links.in_place().filter(|_| !self.has_waiting(context))?;
        let (channel, common) = self.unnumbered_channel(frames.path())?;
        let envelope = frames.take(
            reach,
            #[inline(always)]
            |head, payload| {
                let envelope = channel.whole(context, head, room.get(0, payload.len())?.len())?;
                channel.count_whole(LinkId::IN_PLACE, room.copy_from(payload));
                Some(envelope)
            },
        )?;
        let has_more = frames.has_frame();
        channel.grant_if_due(common, links);
        Some((envelope, has_more))
    }

    /// The next such message and where its bytes are, if the link can [lend](weftline_link::InPlace::borrow) them.
    #[inline(always)]
    pub fn borrow_next(
        &mut self,
        links: &mut impl InPlaceLink,
        context: u16,
    ) -> Option<(Envelope, *const u8)> {
        let mut frames = links.in_place().filter(|_| !self.has_waiting(context))?;
        let (channel, common) = self.unnumbered_channel(frames.path())?;
        let taken = frames.borrow(
            #[inline(always)]
            |head, payload| {
                let envelope = channel.whole(context, head, payload.len())?;
                channel.count_whole(LinkId::IN_PLACE, payload.len());
                Some((envelope, payload.as_ptr()))
            },
        )?;
        channel.grant_if_due(common, links);
        Some(taken)
    }

    /// Whether a message waits in `context`.
    #[inline(always)]
    pub fn has_waiting(&self, context: u16) -> bool {
        self.common.inbox.has_waiting(context)
    }

    /// Whether one waits in the [drained](Engine::drain_context) context.
    #[inline(always)]
    pub fn has_drained_waiting(&self) -> bool {
        self.common.drained_context.is_some_and(|context| self.has_waiting(context))
    }

    /// Takes the oldest message that waits in `context`. Its bytes replace those of `bytes`, unless they
    /// are still at the sender: then it is claimed.
    pub fn take_oldest(
        &mut self,
        links: &mut impl Transport,
        context: u16,
        bytes: &mut Vec<u8>,
    ) -> Option<(Envelope, Option<ClaimId>)> {
        let any = Pattern::new(None, 0, u64::MAX);
        let slot = self.common.inbox.find_waiting(context, any)?;
        if !self.common.inbox.waiting(context, slot).body.is_here() {
            let (claim, envelope) = self.claim(links, context, any).ok()??;
            return Some((envelope, Some(claim)));
        }
        let Message { incoming, body } = self.take_waiting(context, slot);
        if is_on() {
            self.common.inbox.trace_received(None, hook::now(), &incoming);
        }
        if let Some(channel) = self.channels.get_mut(incoming.peer) {
            channel.confirm(&mut self.common, incoming.id);
        }
        match body {
            Body::Inline(inline) => {
                bytes.clear();
                bytes.extend_from_slice(&inline[..incoming.len]);
            }
            Body::Stored(stored) => self.common.inbox.recycle(std::mem::replace(bytes, stored)),
            _ => {}
        }
        Some((incoming.envelope(), None))
    }

    /// Says whether several threads call and share cores. A poll then stops at each receive that it completes, so
    /// that its thread can take what follows in place.
    pub fn set_callers_take_turns(&mut self, take_turns: bool) {
        self.common.callers_take_turns = take_turns;
    }

    /// The standing of a receive that has completed.
    pub fn standing(&self, request: RequestId) -> Standing {
        let requests = &self.common.requests;
        Standing { context: requests[request].context_id, arrival: requests.arrival(request) }
    }

    /// Undoes a receive: its message goes to another, or waits ahead of all that came after it.
    pub fn put_back(&mut self, Standing { context, arrival }: Standing, envelope: Envelope, bytes: Vec<u8>) {
        let Envelope { peer, tag, data, .. } = envelope;
        let label = Label { context, tag, data };
        let incoming = Incoming { peer, label, len: bytes.len(), id: 0, arrival, is_interrupted: false };
        let source = self.channel(peer).map(|channel| channel.receives());
        let (message, common) = (Message { incoming, body: Body::Stored(bytes) }, &mut self.common);
        match common.inbox.find_receive(&mut common.requests, source, &incoming) {
            Some(receive) => common.give(None, message, receive),
            None => {
                common.inbox.insert_waiting(message);
                common.note_news();
            }
        }
    }

    /// The next peer whose channel has ended. They are kept only while a context is [drained](Engine::drain_context).
    pub fn next_ending(&mut self) -> Option<Peer> {
        self.common.endings.pop_front()
    }
}
