//! Posting receives, probing and claiming.

use weftline_link::{Head, InPlace, InPlaceLink, Link, LinkId, Reach, Span, SpanMut, Transport};
use weftline_trace::is_on;

use super::{Engine, Standing};
use crate::channel::Channel;
use crate::common::Common;
use crate::completion::{Completion, Fault, Kind, Lane, OpId, Report};
use crate::frame::Label;
use crate::inbox::{Position, carve};
use crate::limits::CONTEXTS;
use crate::matching::Pattern;
use crate::memory::Target;
use crate::message::{ClaimId, Envelope, Incoming, Message, Mode, Receive, Room, describe};
use crate::peer::Peer;
use crate::request::{List, Record, RequestId, Stage};

/// Where a caller looks for a frame that would complete a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ahead {
    /// It does not look.
    Nowhere,
    /// In shared memory, which takes no call.
    InRing,
    /// At an adapter too.
    Anywhere,
}

/// A message that is still in its link, and the receive that it has ended.
#[derive(Debug)]
pub struct Borrowed {
    /// As the receive's completion would have them.
    pub context: u64,
    /// Likewise.
    pub label: u32,
    /// The message.
    pub envelope: Envelope,
    /// Where its bytes are until the loan ends.
    pub bytes: *const u8,
    /// Where they are wanted.
    pub room: SpanMut<'static>,
}

/// Completes the `only` receive of a channel with a frame, shows `take` its end, and releases it.
#[inline(always)]
fn finish<T>(
    (channel, common): (&mut Channel, &mut Common),
    only @ (request, _): (RequestId, List),
    (link, head, payload): (LinkId, Head<'_>, Span<'_>),
    take: impl FnOnce(OpId, &Completion, &mut Option<Vec<u8>>) -> T,
) -> Option<T> {
    let label = Label::of_short(head)?;
    channel.match_only(common, only, (link, label), payload)?;
    let record = &mut common.requests[request];
    // A copy, of which only what `take` reads is made. Kind and fault are as they were.
    let mut completion = Completion { kind: Kind::Receive, fault: None, ..record.completion };
    describe(&mut completion, channel.peer(), label, payload.len());
    let taken = take(record.id(), &completion, &mut record.vector);
    common.requests.recycle(request);
    Some(taken)
}

impl Engine {
    /// Gives a caller who would post a receive and wait the very message that this would get, if it is the
    /// next frame and the link has it in place. With [`Reach::Frame`] it may also be one that waits here,
    /// which can make the engine [alert](Engine::is_alert). The caller sees to tracing.
    ///
    /// It runs `wait` once nothing is left to check but the frame, so that a reply can follow that the sooner.
    #[inline(always)]
    pub fn take_next(
        &mut self,
        reach: Reach,
        links: &mut impl InPlaceLink,
        wanted @ (context, pattern, room): (u16, Pattern, SpanMut<'_>),
        wait: impl FnOnce(&mut InPlace<'_>),
    ) -> Option<Envelope> {
        match self.waiting_slot(reach, context, pattern)? {
            Some(slot) => self.take_here(context, slot, room),
            None => self.take_in_place((reach, Ahead::InRing), links, wanted, wait),
        }
    }

    /// The same within a line and with no wait, from a ring or, if the pattern has a source, from an adapter. Calls
    /// must not be traced.
    #[inline(always)]
    pub fn take_at_once(
        &mut self,
        links: &mut impl InPlaceLink,
        wanted @ (context, ..): (u16, Pattern, SpanMut<'_>),
    ) -> Option<Envelope> {
        if self.has_waiting(context) {
            return None;
        }
        self.take_in_place((Reach::Line, Ahead::Anywhere), links, wanted, |_| ())
    }

    /// As [`Engine::take_next`], for a caller who may [put it back](Engine::put_back).
    #[inline(always)]
    pub fn take_next_for_now(
        &mut self,
        reach: Reach,
        links: &mut impl InPlaceLink,
        wanted @ (context, pattern, room): (u16, Pattern, SpanMut<'_>),
    ) -> Option<(Envelope, Standing)> {
        if let Some(slot) = self.waiting_slot(reach, context, pattern)? {
            let arrival = self.common.inbox.waiting(context, slot).incoming.arrival;
            return Some((self.take_here(context, slot, room)?, Standing { context, arrival }));
        }
        let envelope = self.take_in_place((reach, Ahead::InRing), links, wanted, |_| ())?;
        Some((envelope, Standing { context, arrival: self.common.next_serial() }))
    }

    /// As [`Engine::take_next`], for a message of just this length that the link can [lend](InPlace::borrow).
    #[inline(always)]
    pub fn borrow_wanted(
        &mut self,
        links: &mut impl InPlaceLink,
        (context, pattern, len): (u16, Pattern, usize),
        wait: impl FnOnce(&mut InPlace<'_>),
    ) -> Option<(Envelope, *const u8)> {
        self.channels.get_mut(pattern.source()?)?.expect_message(links);
        let mut frames = links.in_place().filter(|_| !self.has_waiting(context))?;
        let (channel, common) = self.unnumbered_channel(frames.path())?;
        wait(&mut frames);
        let borrowed = frames.borrow(
            #[inline(always)]
            |head, payload| {
                let envelope = channel.unwanted(common, (context, pattern), head, payload.len())?;
                (envelope.len == len).then(|| channel.count_whole(LinkId::IN_PLACE, len))?;
                Some((envelope, payload.as_ptr()))
            },
        )?;
        channel.grant_if_due(common, links);
        Some(borrowed)
    }

    /// What [`Engine::take_next`] would give, if that is the next frame and no message waits. It takes nothing.
    #[inline(always)]
    pub fn peek_next(
        &mut self,
        links: &mut impl InPlaceLink,
        context: u16,
        pattern: Pattern,
    ) -> Option<Envelope> {
        let mut frames = links.in_place().filter(|_| !self.has_waiting(context))?;
        let (channel, common) = self.unnumbered_channel(frames.path())?;
        let mut found = None;
        frames.take(
            Reach::Frame,
            #[inline(always)]
            |head, payload| {
                found = channel.unwanted(common, (context, pattern), head, payload.len());
                None::<()>
            },
        );
        found
    }

    /// The slot of the waiting message that comes first, if there is one; unless a search is out of `reach`.
    #[inline(always)]
    fn waiting_slot(&mut self, reach: Reach, context: u16, pattern: Pattern) -> Option<Option<usize>> {
        if !self.has_waiting(context) {
            return Some(None);
        }
        (reach != Reach::Line).then(|| self.common.inbox.find_waiting(context, pattern))
    }

    #[inline(always)]
    fn take_here(&mut self, context: u16, slot: usize, room: SpanMut<'_>) -> Option<Envelope> {
        // Field by field, or the other way's envelope would go through memory too.
        let Envelope { peer, tag, data, len } = self.copy_waiting(context, slot, room)?;
        Some(Envelope { peer, tag, data, len })
    }

    #[inline(always)]
    fn take_in_place(
        &mut self,
        (reach, ahead): (Reach, Ahead),
        links: &mut impl InPlaceLink,
        (context, pattern, room): (u16, Pattern, SpanMut<'_>),
        wait: impl FnOnce(&mut InPlace<'_>),
    ) -> Option<Envelope> {
        let (channel, common, mut frames);
        if let Some(peer) = pattern.source() {
            (channel, common) = (self.channels.get_mut(peer)?, &mut self.common);
            channel.expect_message(links);
            let Some(in_place) = links.in_place() else {
                std::hint::cold_path();
                return (ahead == Ahead::Anywhere)
                    .then(|| channel.take_unwanted_packet(common, links, (context, pattern, room)))?;
            };
            frames = in_place;
            common.paths.get(frames.path().index()).filter(|state| state.unnumbered_peer == Some(peer))?;
        } else {
            frames = links.in_place()?;
            (channel, common) = self.unnumbered_channel(frames.path())?;
        }
        wait(&mut frames);
        frames.take(
            reach,
            #[inline(always)]
            |head, payload| {
                channel.take_unwanted(common, (context, pattern, room), (LinkId::IN_PLACE, head), payload)
            },
        )
    }

    /// Receives a waiting message, if its bytes are here and fit. Out of line, since that is the rarer case.
    #[inline(never)]
    fn copy_waiting(&mut self, context: u16, slot: usize, room: SpanMut<'_>) -> Option<Envelope> {
        self.common.inbox.copy_waiting(context, slot, room)
    }

    /// Does what a poll would, if the link has the next frame in place and that completes a receive which is
    /// `wanted`, and alone in its queue. `take` is shown its name, its end and its vector, and it is
    /// released. The caller sees to tracing.
    #[inline(always)]
    pub fn finish_next<T>(
        &mut self,
        ahead: Ahead,
        links: &mut impl InPlaceLink,
        wanted: impl FnOnce(RequestId, &Record) -> bool,
        take: impl FnOnce(OpId, &Completion, &mut Option<Vec<u8>>) -> T,
    ) -> Option<T> {
        let Some(mut frames) = links.in_place() else {
            std::hint::cold_path();
            return (ahead == Ahead::Anywhere && links.has_packets())
                .then(|| self.finish_packet(links, wanted, take))?;
        };
        let (channel, common) = self.unnumbered_channel(frames.path())?;
        // A look at the ring can take a line from its writer, so it comes last.
        let only = channel.only_receive(common).filter(|only| wanted(only.0, &common.requests[only.0]))?;
        frames.take(
            Reach::Line,
            #[inline(always)]
            |head, payload| finish((channel, common), only, (LinkId::IN_PLACE, head, payload), take),
        )
    }

    /// As [`Engine::finish_next`], for a frame that is [alone in a packet](InPlaceLink::take_packet).
    #[inline(never)]
    fn finish_packet<T>(
        &mut self,
        links: &mut impl InPlaceLink,
        wanted: impl FnOnce(RequestId, &Record) -> bool,
        take: impl FnOnce(OpId, &Completion, &mut Option<Vec<u8>>) -> T,
    ) -> Option<T> {
        self.on_packet(
            links,
            #[inline(always)]
            |channel, common, (link, head), payload| {
                let only =
                    channel.only_receive(common).filter(|only| wanted(only.0, &common.requests[only.0]))?;
                finish((channel, common), only, (link, head, payload), take)
            },
        )
    }

    /// As [`Engine::take_next`], for such a frame.
    #[inline(always)]
    pub fn take_packet(
        &mut self,
        links: &mut impl InPlaceLink,
        wanted @ (context, pattern, _): (u16, Pattern, SpanMut<'_>),
    ) -> Option<Envelope> {
        if !links.has_packets() || self.has_waiting(context) {
            return None;
        }
        self.on_packet(
            links,
            #[inline(always)]
            |channel, common, (link, head), payload| {
                let accepts = pattern.accepts_source(channel.peer());
                accepts.then(|| channel.take_unwanted(common, wanted, (link, head), payload))?
            },
        )
    }

    /// It declines while calls are traced.
    #[inline(always)]
    fn on_packet<T>(
        &mut self,
        links: &mut impl InPlaceLink,
        take: impl FnOnce(&mut Channel, &mut Common, (LinkId, Head<'_>), Span<'_>) -> Option<T>,
    ) -> Option<T> {
        if is_on() {
            return None;
        }
        links.take_any_packet(
            #[inline(always)]
            |link, path, head, payload| {
                let peer = self.common.paths.get(path.index())?.peer?;
                self.channels.get_mut(peer)?.take_packet(
                    &mut self.common,
                    (path, payload.len()),
                    #[inline(always)]
                    |channel, common| take(channel, common, (link, head), payload),
                )
            },
        )
    }

    /// Gives the next frame to its receive on the raw lane, if the link can [lend](InPlace::borrow) it and it fits.
    /// The receive is released, and its room has yet to be filled. The caller sees to tracing.
    #[inline(always)]
    pub fn match_borrowed(&mut self, links: &mut impl InPlaceLink) -> Option<Borrowed> {
        let mut frames = links.in_place()?;
        let (channel, common) = self.unnumbered_channel(frames.path())?;
        let borrowed = frames.borrow(
            #[inline(always)]
            |head, payload| {
                let Label { context, tag, .. } = Label::of_short(head)?;
                let Common { inbox, requests, .. } = &mut *common;
                let request =
                    inbox.posted.find(requests, (channel.peer(), Some(channel.receives())), context, tag)?;
                let record = Some(&requests[request]).filter(|record| record.lane() == Lane::Raw)?;
                let (room, Completion { context: name, label, .. }) =
                    (record.room_for(payload.len())?, record.completion);
                let envelope = channel.whole(context, head, payload.len())?;
                channel.count_whole(LinkId::IN_PLACE, payload.len());
                inbox.posted.remove(requests, request);
                requests.recycle(request);
                Some(Borrowed { context: name, label, envelope, bytes: payload.as_ptr(), room })
            },
        )?;
        channel.grant_if_due(common, links);
        Some(borrowed)
    }

    /// Does what a poll would, as far as the frames that the link has in place complete the receives at the
    /// front of a queue. Returns whether any did. The caller sees to tracing.
    #[inline(never)]
    pub fn match_in_place(&mut self, links: &mut impl InPlaceLink) -> bool {
        let Some(mut frames) = links.in_place() else { return false };
        let Some((channel, common)) = self.unnumbered_channel(frames.path()) else { return false };
        let matched = channel.match_run(common, &mut frames);
        if matched {
            channel.grant_if_due(common, links);
        }
        matched
    }

    /// Posts a receive as [`Engine::receive`] would, if that takes no call: no message waits in its
    /// context, its source has a channel and the pool has a record. The caller sees to tracing.
    #[inline(always)]
    pub fn post_in_place(
        &mut self,
        links: &mut impl Link,
        context: u16,
        pattern: Pattern,
        room: SpanMut<'static>,
        report: Report,
    ) -> Option<RequestId> {
        let Common { inbox, requests, .. } = &mut self.common;
        if context >= CONTEXTS || inbox.has_waiting(context) {
            return None;
        }
        let channel = match pattern.source() {
            Some(peer) => Some(self.channels.get_mut(peer)?),
            None => {
                std::hint::cold_path();
                None
            }
        };
        if !requests.has_spare() {
            std::hint::cold_path();
            return None;
        }
        let queue = channel.map_or(inbox.posted.wildcards(), |channel| channel.expect_message(links));
        let request = requests.open_receive(report, context, pattern, room);
        inbox.newest_receive = requests[request].serial;
        inbox.posted.push(requests, queue, request);
        Some(request)
    }

    /// Posts a receive. It always ends in a completion, and a buffer for many in one for each
    /// message and then a [`Kind::Release`].
    pub fn receive(
        &mut self,
        links: &mut impl Transport,
        context: u16,
        pattern: Pattern,
        room: Room,
        report: Report,
    ) -> Result<RequestId, Fault> {
        let is_stranger = |peer| self.peers.get(peer).is_none() && !self.peers.is_forgotten(peer);
        if context >= CONTEXTS || pattern.source().is_some_and(is_stranger) {
            return Err(Fault::Invalid);
        }
        let request = self.common.open_receive(report, context, pattern, room);
        self.common.inbox.newest_receive = self.common.requests[request].serial;
        if self.match_or_post(links, request, context, pattern) {
            self.pump(links);
        }
        Ok(request)
    }

    /// Gives a receive the messages that wait for it, or else posts it. Returns whether it has had its last.
    #[inline(always)]
    pub(super) fn match_or_post(
        &mut self,
        links: &mut impl Transport,
        request: RequestId,
        context: u16,
        pattern: Pattern,
    ) -> bool {
        while let Some(slot) = self.common.inbox.find_waiting(context, pattern) {
            let Common { inbox, requests, .. } = &mut self.common;
            let incoming = inbox.waiting(context, slot).incoming;
            let (part, stays) = carve(requests, request, incoming.len);
            let position = Some(Position::Waiting(context, slot as u32));
            let receive =
                if stays { part } else { inbox.retire(requests, request, &incoming, position).or(part) };
            if let Some(receive) = receive {
                let message = self.take_waiting(context, slot);
                self.common.give(self.channels.get_mut(incoming.peer), message, receive);
            }
            if !stays {
                return true;
            }
        }
        // Connecting now is what lets the receive fail if the peer dies.
        let queue = match pattern.source() {
            Some(peer) => (self.reach(links, peer).map(|channel| channel.expect_message(links)))
                .or_else(|fault| self.queue_of_silent(peer).ok_or(fault)),
            None => Ok(self.common.inbox.posted.wildcards()),
        };
        let Common { inbox, requests, .. } = &mut self.common;
        match queue {
            Ok(queue) => inbox.posted.push(requests, queue, request),
            Err(fault) => {
                requests[request].stage = Stage::Active;
                inbox.fail(requests, request, fault);
            }
        }
        if is_on() {
            inbox.trace_growth();
        }
        false
    }

    #[inline(always)]
    pub(super) fn take_waiting(&mut self, context: u16, slot: usize) -> Message {
        let message = self.common.inbox.remove_waiting(context, slot);
        if is_on() {
            let Incoming { peer, label, len, arrival, .. } = message.incoming;
            self.common.inbox.trace_match(peer, label.tag, len, arrival);
        }
        if message.incoming.id != 0
            && let Some(channel) = self.channels.get_mut(message.incoming.peer)
        {
            channel.locate(message.incoming.id, None);
        }
        message
    }

    fn find_waiting(
        &mut self,
        links: &mut impl Transport,
        context: u16,
        pattern: Pattern,
    ) -> Result<Option<usize>, Fault> {
        if context >= CONTEXTS {
            return Err(Fault::Invalid);
        }
        let found = self.common.inbox.find_waiting(context, pattern);
        if let Some(peer) =
            pattern.source().filter(|&peer| found.is_none() && self.queue_of_silent(peer).is_none())
        {
            self.await_word_from(links, peer)?;
        }
        Ok(found)
    }

    /// Connects to a peer for one who has looked for something of its, in vain. A look has no completion to fail, so
    /// the next one reports a call that came to nothing.
    pub(super) fn await_word_from(&mut self, links: &mut impl Transport, peer: Peer) -> Result<(), Fault> {
        let has_no_channel = self.channel(peer).is_none();
        if let Some(record) = self.peers.get_mut(peer)
            && std::mem::replace(&mut record.probed, true)
            && has_no_channel
        {
            record.probed = false;
            return Err(Fault::PeerFailed);
        }
        self.connect(links, peer)
    }

    /// The oldest waiting message that `pattern` accepts. It fails if none can ever come.
    pub fn probe(
        &mut self,
        links: &mut impl Transport,
        context: u16,
        pattern: Pattern,
    ) -> Result<Option<Envelope>, Fault> {
        let slot = self.find_waiting(links, context, pattern)?;
        Ok(slot.map(|slot| self.common.inbox.waiting(context, slot).incoming.envelope()))
    }

    /// As [`Engine::probe`], and sets the message aside.
    pub fn claim(
        &mut self,
        links: &mut impl Transport,
        context: u16,
        pattern: Pattern,
    ) -> Result<Option<(ClaimId, Envelope)>, Fault> {
        let Some(slot) = self.find_waiting(links, context, pattern)? else { return Ok(None) };
        let message = self.take_waiting(context, slot);
        let (claim, envelope) = (message.incoming.arrival, message.incoming.envelope());
        if let Some(channel) = self.channels.get_mut(envelope.peer) {
            channel.locate(message.incoming.id, Some(Position::Claimed(claim)));
        }
        self.common.inbox.claimed.insert(claim, message);
        self.common.inbox.newest_receive = 0;
        Ok(Some((ClaimId(claim), envelope)))
    }

    /// Receives a claimed message, or with no room discards it. If it is too long to allocate for,
    /// it stays claimed.
    pub fn receive_claimed(
        &mut self,
        links: &mut impl Transport,
        claim: ClaimId,
        room: Option<Room>,
        report: Report,
    ) -> Result<RequestId, Fault> {
        let incoming = self.common.inbox.claimed.get(&claim.0).ok_or(Fault::Invalid)?.incoming;
        let discards = room.is_none();
        let room = match room {
            Some(Room::Many(..)) => return Err(Fault::Invalid),
            room => room.unwrap_or(Room::Given(Target::EMPTY)),
        };
        let request =
            self.common.open_receive(report, incoming.label.context, Pattern::new(None, 0, 0), room);
        let Common { inbox, requests, .. } = &mut self.common;
        if let Some(receive) = inbox.retire(requests, request, &incoming, Some(Position::Claimed(claim.0)))
            && let Some(message) = inbox.claimed.remove(&claim.0)
        {
            let mut channel = self.channels.get_mut(incoming.peer);
            if let Some(channel) = &mut channel {
                channel.locate(incoming.id, None);
            }
            let mode = if discards { Mode::Discard } else { receive.mode };
            self.common.give(channel, message, Receive { mode, ..receive });
            self.pump(links);
        }
        Ok(request)
    }

    /// The vector that the engine allocated for a completed receive.
    pub fn take_allocated(&mut self, completion: &Completion) -> Vec<u8> {
        self.common.inbox.allocated.remove(&completion.address).unwrap_or_default()
    }

    /// Finishes the parked receives whose streams have. Returns whether there were any.
    #[cold]
    pub(super) fn pump_parked(&mut self) -> bool {
        let parked = self.common.devices.unpark(None);
        let before = parked.len();
        for (message, receive) in parked {
            self.common.give_to_device(self.channels.get_mut(message.incoming.peer), message, receive);
        }
        self.common.devices.parked_count() != before
    }

    /// Cancels the parked receive with this serial, or with `None` all. Their messages wait for others.
    pub(super) fn abandon_parked(&mut self, serial: Option<u64>) {
        let common = &mut self.common;
        for (message, receive) in common.devices.unpark(serial) {
            common.inbox.fail(&mut common.requests, receive.request, Fault::Cancelled);
            let incoming = message.incoming;
            if let Some(channel) = self.channels.get_mut(incoming.peer) {
                channel.place(common, message);
            } else if let Some(next) = common.inbox.find_receive(&mut common.requests, None, &incoming) {
                common.give(None, message, next);
            } else {
                common.inbox.insert_waiting(message);
            }
        }
    }
}
