//! The common case by itself: a short message on a durable path, which is expected and fits.
//!
//! Each function either does all that the general code would, or changes nothing. None builds a value
//! that must be dropped or moved through memory, which is most of what the general code costs.

use weftline_link::{Glance, Head, Link, PathId, Reader, Span, SpanMut};
use weftline_trace::hook::Origin;
use weftline_trace::is_on;

use crate::channel::Channel;
use crate::engine::{Common, PathState, channel_of};
use crate::frame::Label;
use crate::limits::{ALWAYS_EAGER, MESSAGE_OVERHEAD, SPACES, eager_cost};
use crate::receive::{Mode, Receive};
use crate::{Completion, Engine, Envelope, Kind, Level, OpId, Pattern, Peer, Report, SendOptions};

/// So that a run of messages leaves the writer room, and the caller a turn.
const MOST_IN_A_RUN: usize = 64;

impl Channel {
    /// Accounts for short messages that receives have taken straight from `path`.
    #[inline(always)]
    pub(crate) fn took(&mut self, common: &mut Common, path: PathId, count: usize, bytes: usize) {
        self.received += count as u64;
        common.paths[path.index()].next = self.received;
        let traffic = &mut self.traffic[path.link().index()];
        traffic.messages_received += count as u64;
        traffic.bytes_received += bytes as u64;
        self.free_credit(common, (bytes + count * MESSAGE_OVERHEAD) as u64);
    }
}

impl Engine {
    /// Sends a message if that completes it at once. Returns whether it did.
    #[inline(always)]
    pub fn send_short(
        &mut self,
        links: &mut impl Link,
        peer: Peer,
        bytes: Span<'_>,
        options: &SendOptions,
    ) -> bool {
        self.send_short_if(is_on(), links, peer, bytes, options)
    }

    /// The same, for a caller that knows whether it is being traced.
    #[inline(always)]
    pub fn send_short_if(
        &mut self,
        traced: bool,
        links: &mut impl Link,
        peer: Peer,
        bytes: Span<'_>,
        options: &SendOptions,
    ) -> bool {
        let Some(channel) = channel_of(&mut self.channels, peer) else { return false };
        let Some(lead) = channel.express else { return false };
        let spent = channel.eager_spent + eager_cost(bytes.len().min(ALWAYS_EAGER));
        let plain = options.level == Level::Buffered && usize::from(options.space) < SPACES;
        if !plain || bytes.len() > ALWAYS_EAGER || spent > channel.eager_limit {
            return false;
        }
        let origin = traced.then(Origin::of_call);
        // Two calls, so that each has a head of known length.
        let sent = match options.label().short_head() {
            (code, [tag, _], 1) => links.send(lead, Head { code, words: &[tag] }, bytes, false),
            (code, words, _) => links.send(lead, Head { code, words: &words }, bytes, false),
        };
        if sent {
            channel.eager_spent = spent;
            let traffic = &mut channel.traffic[lead.link().index()];
            traffic.messages_sent += 1;
            traffic.bytes_sent += bytes.len() as u64;
            if let Some(origin) = origin {
                channel.trace_sent(&self.common, (origin, origin.at), options.label(), bytes.len());
            }
        }
        sent
    }

    /// Whether nothing waits to be pumped.
    #[inline(always)]
    pub fn is_calm(&self) -> bool {
        self.common.marked.is_empty()
    }

    /// Whether a receive in `space` would be its only one, and would find no message waiting.
    #[inline(always)]
    pub fn is_vacant(&self, space: u8) -> bool {
        let (inbox, space) = (&self.common.inbox, usize::from(space));
        space < SPACES && inbox.posted[space].is_empty() && inbox.waiting[space].is_empty()
    }

    /// Posts a receive, if no message waits in its space and its source needs no connecting.
    #[inline(always)]
    pub fn receive_plain(
        &mut self,
        space: u8,
        pattern: Pattern,
        room: SpanMut<'static>,
        report: Report,
        traced: bool,
    ) -> Option<OpId> {
        let (common, space) = (&mut self.common, usize::from(space));
        let connected = |peer| channel_of(&mut self.channels, peer).is_some();
        if !common.inbox.waiting.get(space)?.is_empty() || !pattern.source().is_none_or(connected) {
            return None;
        }
        let serial = common.next_serial();
        let mode = if traced { common.inbox.trace_posting(serial, Mode::Given) } else { Mode::Given };
        let pushed = common.inbox.posted[space].push_if_room(
            pattern,
            serial,
            #[inline(always)]
            move || Receive { serial, report, target: room.into(), mode },
        );
        match (traced, pushed) {
            (true, true) => common.inbox.trace_growth(),
            (true, false) => common.inbox.tracer.forget(serial),
            (false, _) => {}
        }
        pushed.then_some(OpId { serial, peer: None })
    }

    /// The channel of a durable path whose next frame is a new one.
    #[inline(always)]
    pub(crate) fn caught_up(&mut self, path: PathId) -> Option<(&mut Channel, &mut Common)> {
        let &PathState { peer: Some(peer), durable: true, next, .. } = self.common.paths.get(path.index())?
        else {
            return None;
        };
        Some((
            channel_of(&mut self.channels, peer).filter(|channel| channel.received == next)?,
            &mut self.common,
        ))
    }

    /// Receives the next message for a caller that has posted nothing, in a space that
    /// [is vacant](Self::is_vacant). It may spin for it `spins` times.
    #[inline(always)]
    pub fn take_for_caller(
        &mut self,
        path: PathId,
        reader: &mut Reader<'_>,
        (space, pattern): (u8, Pattern),
        room: SpanMut<'_>,
        spins: u32,
        traced: bool,
    ) -> Glance<Envelope> {
        let Some((channel, common)) = self.caught_up(path) else { return Glance::More };
        let peer = channel.peer;
        reader.await_frame(spins);
        reader.take(
            #[inline(always)]
            |brief| {
                let label @ Label { tag, data, .. } =
                    Label::of_brief(brief).filter(|label| label.space == space)?;
                if !pattern.accepts(peer, tag) || brief.payload.len() > room.len() {
                    return None;
                }
                let len = room.copy_from(brief.payload);
                if traced {
                    common.inbox.tracer.taken(channel, None, label, len, 0);
                }
                channel.took(common, path, 1, len);
                Some(Envelope { peer, tag, data, len })
            },
        )
    }

    /// Gives a run of messages to the oldest receives, for as long as each expects the next.
    #[inline(always)]
    pub fn take_expected(&mut self, path: PathId, reader: &mut Reader<'_>) -> Glance<()> {
        match self.take_run(Mode::Given, path, reader) {
            Glance::More if is_on() => {
                // A copy, so that the reader above can stay in registers.
                let mut copy = reader.clone();
                let found = self.take_traced_run(path, &mut copy);
                *reader = copy;
                found
            }
            found => found,
        }
    }

    #[inline(never)]
    fn take_traced_run(&mut self, path: PathId, reader: &mut Reader<'_>) -> Glance<()> {
        self.take_run(Mode::Traced, path, reader)
    }

    /// The same, for receives of one mode. That test is made anyway, so tracing that is off costs none.
    #[inline(always)]
    fn take_run(&mut self, mode: Mode, path: PathId, reader: &mut Reader<'_>) -> Glance<()> {
        let Some((channel, common)) = self.caught_up(path) else { return Glance::More };
        let Some(space) = reader.next_code().map(Label::space_of) else { return Glance::Nothing };
        let (peer, posted) = (channel.peer, &mut common.inbox.posted[usize::from(space)]);
        let (mut count, mut bytes) = (0, 0);
        for (pattern, receive) in posted.front().take(MOST_IN_A_RUN) {
            let taken = reader.take(
                #[inline(always)]
                |brief| {
                    let label @ Label { tag, data, .. } =
                        Label::of_brief(brief).filter(|label| label.space == space)?;
                    let (report, is_plain) = (receive.report, receive.mode == mode);
                    let room = receive.target.borrowed().filter(|room| room.len() >= brief.payload.len())?;
                    if !is_plain || !pattern.accepts(peer, tag) {
                        return None;
                    }
                    let (len, address) = (room.copy_from(brief.payload), room.as_ptr().expose_provenance());
                    if mode == Mode::Traced {
                        common.inbox.tracer.taken(
                            channel,
                            Some((receive.serial, report.lane)),
                            label,
                            len,
                            count,
                        );
                    }
                    common.completions.push_with(
                        report,
                        #[inline(always)]
                        move || {
                            let plain = Completion::new(report, Kind::Receive, Some(peer), len, None);
                            Completion {
                                tag,
                                data: data.unwrap_or(0),
                                has_data: data.is_some(),
                                address,
                                ..plain
                            }
                        },
                    );
                    Some(len)
                },
            );
            let Glance::Taken(len) = taken else { break };
            (count, bytes) = (count + 1, bytes + len);
            if !reader.may_go_on() {
                break;
            }
        }
        if count == 0 {
            return Glance::More;
        }
        // They only borrowed their room, so they own nothing to drop.
        posted.forget_front(count);
        channel.took(common, path, count, bytes);
        Glance::Taken(())
    }
}
