//! Receives: posting them, probing, claiming, and giving a matched message to its receive.

use hashbrown::HashMap;
use weftline_link::{Span, Transport};
use weftline_trace::is_on;

use crate::channel::{Channel, Phase};
use crate::completion::Completions;
use crate::engine::{Common, channel_of};
use crate::frame::{Frame, Label};
use crate::limits::SPACES;
use crate::matching::{PostedReceives, WaitingMessages};
use crate::traced::Tracer;
use crate::{Completion, Engine, Fault, Kind, OpId, Pattern, Peer, Report, Target};

/// How many buffers of waiting messages are kept for reuse, in each size class.
const SPARE_BUFFERS: usize = 256;
/// Class `n` holds `32 << n` bytes; longer messages are rare enough to allocate for.
const SIZE_CLASSES: usize = 9;
const INLINE_BYTES: usize = 22;

/// Where a receive puts its message.
#[derive(Debug)]
pub enum Room {
    /// In this memory.
    Given(Target),
    /// In a vector, up to this long, that [`Engine::take_allocated`] hands over.
    Allocated(usize),
    /// One after another in this memory, until less than this many bytes remain.
    Many(Target, usize),
}

impl Room {
    /// The most that it takes.
    #[inline]
    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        match self {
            Self::Given(target) => target.len(),
            Self::Allocated(most) => *most,
            Self::Many(bytes, _) => bytes.len(),
        }
    }
}

/// What is known of a message before it is received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// Its sender.
    pub peer: Peer,
    /// Its tag.
    pub tag: u64,
    /// Its immediate data, if the sender gave any.
    pub data: Option<u64>,
    /// Its length in bytes.
    pub len: usize,
}

impl Envelope {
    /// The message of a receive's completion, if one was matched.
    #[doc(hidden)]
    #[inline(always)]
    pub fn of(completion: &Completion) -> Option<Self> {
        let &Completion { peer, tag, data, has_data, full_len, .. } = completion;
        Some(Self { peer: peer?, tag, data: has_data.then_some(data), len: full_len })
    }
}

/// A message that has been set aside, so that no receive matches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClaimId(pub(crate) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Given,
    /// The same, and the tracer has a note of it.
    Traced,
    /// Up to this many bytes.
    Allocated(usize),
    /// Until less than this many bytes remain.
    Many(usize),
    /// One message's part of such a buffer.
    Part,
    /// The message is not wanted.
    Discard,
}

#[derive(Debug)]
pub(crate) struct Receive {
    pub serial: u64,
    pub report: Report,
    pub target: Target,
    pub mode: Mode,
}

#[derive(Debug)]
pub(crate) enum Body {
    Inline([u8; INLINE_BYTES]),
    Stored(Vec<u8>),
    /// A receive has taken it before, and freed its credit then.
    Returned(Vec<u8>),
    /// The bytes are at the sender. This is its ticket, if it gave one.
    Remote(Vec<u8>),
}

/// A message, but for its bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Incoming {
    pub peer: Peer,
    pub label: Label,
    pub len: usize,
    /// The sender's operation, if it waits to hear that the message was matched.
    pub id: u64,
    pub arrival: u64,
}

#[derive(Debug)]
pub(crate) struct Message {
    pub incoming: Incoming,
    pub body: Body,
}

/// A buffer for many messages: how many parts of it are in use, plus one while it is posted.
struct Shared {
    users: usize,
    fault: Option<Fault>,
}

#[derive(Default)]
pub(crate) struct Inbox {
    pub posted: [PostedReceives<Receive>; SPACES],
    pub waiting: [WaitingMessages<Message>; SPACES],
    pub claimed: HashMap<u64, Message>,
    shared: HashMap<u64, Shared>,
    /// By address, the vectors of completed receives.
    allocated: HashMap<usize, Vec<u8>>,
    spare: [Vec<Vec<u8>>; SIZE_CLASSES],
    pub tracer: Tracer,
}

fn size_class(len: usize) -> usize {
    len.div_ceil(32).next_power_of_two().ilog2() as usize
}

impl Incoming {
    #[inline(always)]
    pub fn completion(
        &self,
        report: Report,
        address: usize,
        stored: usize,
        fault: Option<Fault>,
    ) -> Completion {
        let Label { tag, data, .. } = self.label;
        let plain = Completion::new(report, Kind::Receive, Some(self.peer), stored, fault);
        Completion {
            tag,
            data: data.unwrap_or(0),
            has_data: data.is_some(),
            full_len: self.len,
            address,
            ..plain
        }
    }

    pub fn envelope(&self) -> Envelope {
        Envelope { peer: self.peer, tag: self.label.tag, data: self.label.data, len: self.len }
    }
}

impl Inbox {
    /// An empty vector with room for `len` bytes.
    pub fn buffer(&mut self, len: usize) -> Vec<u8> {
        match self.spare.get_mut(size_class(len)) {
            Some(spare) => spare.pop().unwrap_or_else(|| Vec::with_capacity(32 << size_class(len))),
            None => Vec::with_capacity(len),
        }
    }

    pub fn store(&mut self, bytes: Span<'_>) -> Body {
        if bytes.len() <= INLINE_BYTES {
            let mut inline = [0; INLINE_BYTES];
            weftline_link::SpanMut::from(&mut inline[..]).copy_from(bytes);
            return Body::Inline(inline);
        }
        let mut buffer = self.buffer(bytes.len());
        bytes.append_to(&mut buffer);
        Body::Stored(buffer)
    }

    pub fn recycle(&mut self, mut buffer: Vec<u8>) {
        let class = size_class(buffer.capacity());
        if let Some(spare) = self
            .spare
            .get_mut(class)
            .filter(|spare| spare.len() < SPARE_BUFFERS && buffer.capacity() == 32 << class)
        {
            buffer.clear();
            spare.push(buffer);
        }
    }

    /// Takes the oldest receive for a message, with its room ready.
    pub fn find_receive(&mut self, completions: &mut Completions, incoming: &Incoming) -> Option<Receive> {
        loop {
            let posted = &mut self.posted[usize::from(incoming.label.space)];
            let place = posted.find(incoming.peer, incoming.label.tag)?;
            let (part, stays) = posted.get_mut(place).carve(&mut self.shared, incoming.len);
            if stays {
                return part;
            }
            let receive = posted.remove(place);
            if let Some(receive) = self.retire(completions, receive, incoming).or(part) {
                return Some(receive);
            }
        }
    }

    /// Readies a receive that has met its last message, or ends it if it cannot take that one.
    fn retire(
        &mut self,
        completions: &mut Completions,
        mut receive: Receive,
        incoming: &Incoming,
    ) -> Option<Receive> {
        match receive.mode {
            Mode::Many(_) => self.release(completions, &receive, None),
            Mode::Allocated(most) => match (incoming.len <= most)
                .then(|| Target::allocate(incoming.len))
                .flatten()
            {
                Some(target) => {
                    receive.target = target;
                    return Some(receive);
                }
                None => completions
                    .push(receive.report, incoming.completion(receive.report, 0, 0, Some(Fault::TooLong))),
            },
            _ => return Some(receive),
        }
        None
    }

    fn release(&mut self, completions: &mut Completions, receive: &Receive, fault: Option<Fault>) {
        let Some(shared) = self.shared.get_mut(&receive.serial) else { return };
        (shared.users, shared.fault) = (shared.users - 1, shared.fault.or(fault));
        if shared.users == 0 {
            let report = Report { quiet: false, ..receive.report };
            completions.end(report, Kind::Release, None, shared.fault.map_or(Ok(0), Err));
            self.shared.remove(&receive.serial);
            self.tracer.forget(receive.serial);
        }
    }

    /// Ends a receive that has no message.
    pub fn fail(
        &mut self,
        completions: &mut Completions,
        receive: &Receive,
        peer: Option<Peer>,
        fault: Fault,
    ) {
        match receive.mode {
            Mode::Many(_) | Mode::Part => self.release(completions, receive, Some(fault)),
            _ => {
                self.tracer.forget(receive.serial);
                completions.end(receive.report, Kind::Receive, peer, Err(fault))
            }
        }
    }

    /// Ends a receive whose message has arrived, or never will.
    pub fn finish(
        &mut self,
        completions: &mut Completions,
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
        completions.push(
            receive.report,
            incoming.completion(receive.report, address, stored, outcome.err().or(truncated)),
        );
        if receive.mode == Mode::Part {
            self.release(completions, &receive, None);
        } else if let Some(bytes) = receive.target.into_allocated().filter(|_| stored > 0) {
            self.allocated.insert(address, bytes);
        }
    }
}

impl Receive {
    /// From a buffer for many, the part for a message, and whether the buffer stays posted. A
    /// message that does not fit goes to the next buffer, unless this one is still whole.
    fn carve(&mut self, shared: &mut HashMap<u64, Shared>, len: usize) -> (Option<Self>, bool) {
        let Mode::Many(least) = self.mode else { return (None, false) };
        let untouched = !shared.contains_key(&self.serial);
        let state = shared.entry(self.serial).or_insert(Shared { users: 1, fault: None });
        if len > self.target.len() && !untouched {
            return (None, false);
        }
        state.users += 1;
        let part = Self { target: self.target.split_off_front(len), mode: Mode::Part, ..*self };
        (Some(part), self.target.len() >= least.max(1))
    }

    #[inline(always)]
    fn new(serial: u64, room: Room, report: Report) -> Self {
        let (target, mode) = match room {
            Room::Given(target) => (target, Mode::Given),
            Room::Allocated(most) => (Target::EMPTY, Mode::Allocated(most)),
            Room::Many(target, least) => (target, Mode::Many(least)),
        };
        Self { serial, report, target, mode }
    }
}

impl Engine {
    /// Posts a receive. It always ends in a completion, and a buffer for many in one for each
    /// message and then a [`Kind::Release`].
    pub fn receive(
        &mut self,
        links: &mut impl Transport,
        space: u8,
        pattern: Pattern,
        room: Room,
        report: Report,
    ) -> Result<OpId, Fault> {
        if usize::from(space) >= SPACES {
            return Err(Fault::Invalid);
        }
        let serial = self.common.next_serial();
        self.post(links, space.into(), pattern, Receive::new(serial, room, report))?;
        Ok(OpId { serial, peer: None })
    }

    fn post(
        &mut self,
        links: &mut impl Transport,
        space: usize,
        pattern: Pattern,
        mut receive: Receive,
    ) -> Result<(), Fault> {
        let traced = is_on();
        if traced {
            receive.mode = self.common.inbox.trace_posting(receive.serial, receive.mode);
        }
        while let Some(slot) = self.common.inbox.waiting[space].find(pattern) {
            let Common { inbox, completions, .. } = &mut self.common;
            let incoming = inbox.waiting[space].get(slot).incoming;
            let (part, stays) = receive.carve(&mut inbox.shared, incoming.len);
            if !stays {
                if let Some(last) = inbox.retire(completions, receive, &incoming).or(part) {
                    self.give_waiting(space, slot, last);
                }
                self.pump(links);
                return Ok(());
            }
            part.into_iter().for_each(|part| self.give_waiting(space, slot, part));
        }
        // Connecting now is what lets the receive fail if the peer dies.
        match pattern.source().map_or(Ok(()), |peer| self.connect(links, peer)) {
            Ok(()) => self.common.inbox.posted[space].push(pattern, receive.serial, receive),
            Err(Fault::Invalid) => return Err(Fault::Invalid),
            Err(fault) => self.common.fail_posted(receive, pattern.source(), fault),
        }
        if traced {
            self.common.inbox.trace_growth();
        }
        Ok(())
    }

    pub(crate) fn take_waiting(&mut self, space: usize, slot: usize) -> Message {
        let message = self.common.inbox.waiting[space].remove(slot);
        if is_on() {
            self.common.inbox.trace_match(&message.incoming);
        }
        if message.incoming.id != 0 {
            channel_of(&mut self.channels, message.incoming.peer)
                .map(|channel| channel.waiting.remove(&message.incoming.id));
        }
        message
    }

    fn give_waiting(&mut self, space: usize, slot: usize, receive: Receive) {
        let message = self.take_waiting(space, slot);
        self.common.give(channel_of(&mut self.channels, message.incoming.peer), message, receive);
    }

    fn find_waiting(
        &mut self,
        links: &mut impl Transport,
        space: u8,
        pattern: Pattern,
    ) -> Result<Option<usize>, Fault> {
        let found =
            self.common.inbox.waiting.get_mut(usize::from(space)).ok_or(Fault::Invalid)?.find(pattern);
        if let Some(peer) = pattern.source().filter(|_| found.is_none()) {
            // A probe has no completion to fail, so the next one reports a call that came to nothing.
            let has_no_channel = self.channel(peer).is_none();
            if let Some(record) = self.peers.get_mut(peer)
                && std::mem::replace(&mut record.probed, true)
                && has_no_channel
            {
                record.probed = false;
                return Err(Fault::PeerFailed);
            }
            self.connect(links, peer)?;
        }
        Ok(found)
    }

    /// The oldest waiting message that `pattern` accepts. It fails if none can ever come.
    pub fn probe(
        &mut self,
        links: &mut impl Transport,
        space: u8,
        pattern: Pattern,
    ) -> Result<Option<Envelope>, Fault> {
        let slot = self.find_waiting(links, space, pattern)?;
        Ok(slot.map(|slot| self.common.inbox.waiting[usize::from(space)].get(slot).incoming.envelope()))
    }

    /// As [`Engine::probe`], and sets the message aside.
    pub fn claim(
        &mut self,
        links: &mut impl Transport,
        space: u8,
        pattern: Pattern,
    ) -> Result<Option<(ClaimId, Envelope)>, Fault> {
        let Some(slot) = self.find_waiting(links, space, pattern)? else { return Ok(None) };
        let message = self.take_waiting(space.into(), slot);
        let (claim, envelope) = (message.incoming.arrival, message.incoming.envelope());
        self.common.inbox.claimed.insert(claim, message);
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
    ) -> Result<OpId, Fault> {
        let serial = self.common.next_serial();
        let Common { inbox, completions, .. } = &mut self.common;
        let incoming = inbox.claimed.get(&claim.0).ok_or(Fault::Invalid)?.incoming;
        let receive = match room {
            Some(Room::Many(..)) => return Err(Fault::Invalid),
            Some(room) => Receive::new(serial, room, report),
            None => Receive { serial, report, target: Target::EMPTY, mode: Mode::Discard },
        };
        if is_on() {
            inbox.trace_posting(serial, receive.mode);
        }
        if let Some(receive) = inbox.retire(completions, receive, &incoming)
            && let Some(message) = inbox.claimed.remove(&claim.0)
        {
            self.common.give(channel_of(&mut self.channels, incoming.peer), message, receive);
            self.pump(links);
        }
        Ok(OpId { serial, peer: None })
    }

    /// The vector that the engine allocated for a completed receive.
    pub fn take_allocated(&mut self, completion: &Completion) -> Vec<u8> {
        self.common.inbox.allocated.remove(&completion.address).unwrap_or_default()
    }
}

impl Common {
    /// Ends a receive that was posted, or about to be.
    pub fn fail_posted(&mut self, receive: Receive, source: Option<Peer>, fault: Fault) {
        if let Mode::Many(_) = receive.mode {
            self.inbox.shared.entry(receive.serial).or_insert(Shared { users: 1, fault: None });
        }
        self.inbox.fail(&mut self.completions, &receive, source, fault);
    }

    /// Gives a message that had to wait to its receive. Its sender's channel may have ended.
    pub fn give(
        &mut self,
        channel: Option<&mut Channel>,
        Message { incoming, body }: Message,
        mut receive: Receive,
    ) {
        match (body, channel) {
            (Body::Remote(ticket), Some(channel)) => {
                let pushed = channel.pushing.take_if(|(id, _)| *id == incoming.id).map_or(0, |(_, len)| len);
                channel.start_receiving(self, incoming, receive, ticket, pushed)
            }
            (Body::Remote(_), None) => {
                self.inbox.finish(&mut self.completions, receive, &incoming, Err(Fault::PeerFailed))
            }
            (body, channel) if receive.target.is_device() => {
                self.give_to_device(channel, Message { incoming, body }, receive)
            }
            (Body::Returned(bytes), _) => {
                self.give(None, Message { incoming, body: Body::Stored(bytes) }, receive)
            }
            (body, channel) => {
                if let Body::Inline(bytes) = &body {
                    receive.target.write(0, bytes[..incoming.len].into());
                } else if let Body::Stored(bytes) = body {
                    receive.target.write(0, bytes[..].into());
                    self.inbox.recycle(bytes);
                }
                channel.into_iter().for_each(|channel| channel.consumed(self, &incoming));
                self.inbox.finish(&mut self.completions, receive, &incoming, Ok(()));
            }
        }
    }
}

impl Channel {
    /// A receive has taken an eager message.
    pub fn consumed(&mut self, common: &mut Common, incoming: &Incoming) {
        self.free_held(common, incoming.len);
        if incoming.id != 0 {
            self.queue(common, Frame::Done { id: incoming.id, outcome: Ok(()) }, Span::EMPTY);
        }
    }

    /// Gives a whole message, or a header, to the oldest receive for it, or else has it wait.
    pub fn place(&mut self, common: &mut Common, message: Message) {
        match common.inbox.find_receive(&mut common.completions, &message.incoming) {
            Some(receive) => common.give(Some(self), message, receive),
            None => self.keep(common, message),
        }
    }

    /// Has a message wait.
    pub fn keep(&mut self, common: &mut Common, message: Message) {
        let Incoming { peer, label, id, arrival, .. } = message.incoming;
        let slot = common.inbox.waiting[usize::from(label.space)].insert(peer, label.tag, arrival, message);
        common.news += 1;
        if is_on() {
            common.inbox.trace_growth();
        }
        if id != 0 {
            self.waiting.insert(id, (label.space, slot as u32));
            if self.phase != Phase::Open {
                self.turn_away(common, id, Fault::PeerClosing);
            }
        }
    }

    /// Drops a waiting message and tells its sender. Returns whether it was still waiting.
    pub fn turn_away(&mut self, common: &mut Common, id: u64, fault: Fault) -> bool {
        let Some((space, slot)) = self.waiting.remove(&id) else { return false };
        let message = common.inbox.waiting[usize::from(space)].remove(slot as usize);
        common.inbox.tracer.forget(message.incoming.arrival);
        if !matches!(message.body, Body::Remote(_)) {
            self.free_held(common, message.incoming.len);
        }
        self.queue(common, Frame::Done { id, outcome: Err(fault) }, Span::EMPTY);
        true
    }
}
