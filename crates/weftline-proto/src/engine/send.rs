//! Posting sends.

use weftline_link::{Head, InPlaceLink, Link, LinkId, Reach, Span, SpanMut, Transport};
use weftline_trace::hook::Origin;
use weftline_trace::is_on;

use super::Engine;
use crate::channel::Channel;
use crate::common::Common;
use crate::completion::{Completion, Fault, Kind, Lane, Level, OpId, Posted, Report};
use crate::frame::Label;
use crate::limits::{ALWAYS_EAGER, CONTEXTS, MAX_EAGER, MAX_INJECT};
use crate::memory::Source;
use crate::peer::Peer;
use crate::request::{Record, Requests, Stage};
use crate::send::SendOptions;

/// How a send that no ring takes is offered to an adapter.
#[derive(Clone, Copy, Debug)]
pub enum Packet {
    /// It is not.
    Never,
    /// With no call.
    Inline,
    /// By a call, which costs some 20 instructions and spares the way to a ring a few.
    Apart,
}

impl Engine {
    /// Completes a send at [`Level::Buffered`] as [`Engine::send`] would, if a ring or an adapter can take it at
    /// once. Returns whether it did. Calls must not be traced.
    #[inline(always)]
    pub fn send_in_place(
        &mut self,
        reach: Reach,
        links: &mut impl InPlaceLink,
        peer: Peer,
        label: Label,
        bytes: Span<'_>,
    ) -> bool {
        self.send_in_place_then((reach, Packet::Inline), links, (peer, label), bytes, |_| ()).is_some()
    }

    /// The same for a ring alone. The caller sees to tracing.
    #[inline(always)]
    pub fn send_in_ring(
        &mut self,
        reach: Reach,
        links: &mut impl InPlaceLink,
        to: (Peer, Label),
        bytes: Span<'_>,
    ) -> bool {
        self.send_in_place_then((reach, Packet::Never), links, to, bytes, |_| ()).is_some()
    }

    /// As [`Engine::send_in_place`], with a request that is complete, if the pool has one to spare. `then` is shown its record.
    #[inline(always)]
    pub fn send_and_report<T>(
        &mut self,
        ways: (Reach, Packet),
        links: &mut impl InPlaceLink,
        (peer, label, bytes): (Peer, Label, Span<'_>),
        report: Report,
        mut then: impl FnMut(&mut Record) -> T,
    ) -> Option<T> {
        if !self.common.requests.has_spare() {
            return None;
        }
        self.send_in_place_then(
            ways,
            links,
            (peer, label),
            bytes,
            #[inline(always)]
            |requests| {
                // SAFETY: the send has not touched the pool.
                unsafe { std::hint::assert_unchecked(requests.has_spare()) };
                let request = requests.report(report, Kind::Send, Some(peer), Ok(0));
                then(&mut requests[request])
            },
        )
    }

    #[inline(always)]
    fn send_in_place_then<T>(
        &mut self,
        (reach, packet): (Reach, Packet),
        links: &mut impl InPlaceLink,
        (peer, label): (Peer, Label),
        bytes: Span<'_>,
        mut then: impl FnMut(&mut Requests) -> T,
    ) -> Option<T> {
        if bytes.len() > reach as usize || label.context >= CONTEXTS {
            return None;
        }
        let (channel, requests) = (self.channels.get_mut(peer)?, &mut self.common.requests);
        let path = channel.path_for_short(bytes.len())?;
        let sent = label.with_short_head(
            #[inline(always)]
            |head| {
                links.send_in_place(
                    path,
                    (head, bytes),
                    #[inline(always)]
                    || {
                        channel.count_short(LinkId::IN_PLACE, bytes.len());
                        then(requests)
                    },
                )
            },
        );
        if sent.is_some() {
            return sent;
        }
        std::hint::cold_path();
        let code = label.with_short_head(|head| head.code);
        let sent = match (packet, label.data) {
            (Packet::Never, _) => false,
            (Packet::Inline, None) => {
                channel.write_packet(links, (Head { code, words: &[label.tag] }, bytes))
            }
            (Packet::Apart, None) => channel.write_packet_apart(links, (code, [label.tag]), bytes),
            (_, Some(data)) => channel.write_packet_apart(links, (code, [label.tag, data]), bytes),
        };
        sent.then(|| then(&mut self.common.requests))
    }

    /// Completes such a send of `len` bytes, which `fill` writes into the link, if that has room and `fill` succeeds.
    /// The caller sees to tracing.
    #[inline(always)]
    pub fn fill_in_place(
        &mut self,
        links: &mut impl InPlaceLink,
        (peer, label, len): (Peer, Label, usize),
        fill: impl FnOnce(SpanMut<'_>) -> bool,
    ) -> bool {
        let is_valid = len <= MAX_EAGER && label.context < CONTEXTS;
        let Some(channel) = self.channels.get_mut(peer).filter(|_| is_valid) else { return false };
        let Some(path) = channel.path_for_short(len) else { return false };
        let sent = label.with_short_head(|head| links.fill_in_place(path, (head, len), fill));
        if sent {
            channel.count_short(LinkId::IN_PLACE, len);
        }
        sent
    }

    /// Completes such a send if it fits one frame, and the link has room now. Returns whether it did.
    #[inline(never)]
    pub fn send_now(&mut self, links: &mut impl Link, peer: Peer, label: Label, bytes: Span<'_>) -> bool {
        let (Some(channel), common) = (self.channels.get_mut(peer), &mut self.common) else {
            return false;
        };
        if bytes.len() > ALWAYS_EAGER || label.context >= CONTEXTS || !channel.may_log_more() {
            return false;
        }
        let Some(path) = channel.path_for_short(bytes.len()) else { return false };
        let sent = label.with_short_head(
            #[inline(always)]
            |head| channel.write(common, links, path, (head, bytes), false),
        );
        if sent {
            channel.count_short(path.link(), bytes.len());
            channel.owe_last_frame();
        }
        if sent && is_on() {
            let origin = Origin::of_call();
            channel.trace_sent(common, (origin, origin.at), label, bytes.len());
        }
        sent
    }

    /// Whether [`Engine::send_now`] can fail for this peer only until the peer has read some more.
    pub fn sends_in_place(&self, peer: Peer) -> bool {
        self.channel(peer).is_some_and(|channel| channel.sends_in_place())
    }

    /// If so, how many bytes of longer payloads the peer has yet to read.
    pub fn unread_in_place(&self, links: &mut impl InPlaceLink, peer: Peer) -> Option<u64> {
        links.unread_in_place(self.channel(peer)?.path_in_place()?)
    }

    /// Whether the same holds, but the credit that we have heard of is too little for a message of this length.
    #[inline(always)]
    pub fn lacks_credit(&self, peer: Peer, len: usize) -> bool {
        self.channel(peer)
            .is_some_and(|channel| channel.path_for_short(len).is_none() && channel.sends_in_place())
    }

    /// Whether an expected message of this length would now be handed to the link whole, within its post.
    pub fn pushes_at_once(&self, links: &mut impl Link, peer: Peer, len: usize) -> bool {
        self.channel(peer).is_some_and(|channel| channel.pushes_at_once(links, len))
    }

    /// Gives a send from host memory a copy of its bytes, unless it has ended. On return nothing touches the original.
    pub fn replace_source(&mut self, links: &mut impl Transport, op: OpId, copy: Source) {
        if let Some((channel, common)) = self.sender_of(op) {
            channel.replace_source(common, op.serial, copy);
            self.pump(links);
        }
    }

    /// Completes a pending send from host memory now, as if it had been injected. Its message still goes.
    pub fn inject_late(&mut self, links: &mut impl Transport, op: OpId) {
        if let Some((channel, common)) = self.sender_of(op) {
            let request = channel.inject_late(common, op.serial);
            common.requests.end(request, Ok(0));
            self.pump(links);
        }
    }

    /// The channel of a send that is pending.
    fn sender_of(&mut self, op: OpId) -> Option<(&mut Channel, &mut Common)> {
        let record = &self.common.requests[self.common.requests.resolve(op)?];
        let peer = record
            .completion
            .peer
            .filter(|_| (record.stage, record.kind()) == (Stage::Active, Kind::Send))?;
        Some((self.channels.get_mut(peer)?.owner_of(op.serial), &mut self.common))
    }

    /// Copies a message for this very endpoint straight to the only receive that is posted, if that is on the raw
    /// lane and takes it whole. Returns the receive's context and label, and releases it. It uses no credit.
    ///
    /// The caller sees to tracing, and that the `self` link holds no earlier message.
    #[inline(always)]
    pub fn send_to_own_receive(&mut self, peer: Peer, label: Label, bytes: Span<'_>) -> Option<(u64, u32)> {
        let (channel, common) = (self.channels.get_mut(peer)?, &mut self.common);
        channel.path_for_short(0).filter(|path| path.link() == LinkId::SELF)?;
        let only @ (request, _) = channel.only_receive(common)?;
        if common.requests[request].lane() != Lane::Raw {
            return None;
        }
        channel.match_own(common, only, label, bytes)?;
        let Completion { context, label, .. } = common.requests[request].completion;
        common.requests.recycle(request);
        Some((context, label))
    }

    /// Posts a send.
    #[inline(never)]
    pub fn send(
        &mut self,
        links: &mut impl Transport,
        peer: Peer,
        source: Source,
        options: SendOptions,
    ) -> Result<Posted, Fault> {
        if options.label.context >= CONTEXTS || (options.inject && source.len() > MAX_INJECT) {
            return Err(Fault::Invalid);
        }
        if let Some(bytes) = source.whole()
            && options.level == Level::Buffered
            && self.send_now(links, peer, options.label, bytes)
        {
            return Ok(Posted::Done);
        }
        let (channel, common) = self.open(links, peer)?;
        channel.post_send(common, links, source, options)
    }
}
