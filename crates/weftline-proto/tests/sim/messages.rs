//! Sends and receives, and the checks on them: exactly once, in order, and with the right bytes.

use weftline_proto::{
    Completion, Expectation, Fault, Label, Level, Pattern, Posted, RequestId, Room, SendOptions, Source,
    Target, limits,
};

use crate::cluster::peer;
use crate::memory::{Buffer, POISON, content};
use crate::run::{Op, Purpose, Run};

/// A tag is the send's id above its class. Receives match on the class alone.
const CLASSES: usize = 2;

#[derive(Debug)]
pub struct Send {
    to: usize,
    class: usize,
    len: usize,
    data: Option<u64>,
    level: Level,
    received_by: Option<usize>,
}

#[derive(Debug)]
pub struct Receive {
    from: Option<usize>,
    class: Option<usize>,
    allocates: bool,
    is_claimed: bool,
    message: Option<usize>,
}

fn pattern(from: Option<usize>, class: Option<usize>) -> Pattern {
    Pattern::new(
        from.map(peer),
        class.unwrap_or(0) as u64,
        if class.is_some() { !(CLASSES as u64 - 1) } else { !0 },
    )
}

impl Run {
    pub fn send(&mut self, node: usize, to: usize, len: usize) {
        let level = self.random.pick(&[Level::Buffered, Level::Buffered, Level::Delivered, Level::Matched]);
        self.send_at(node, to, len, level);
    }

    /// Returns its id.
    pub fn send_at(&mut self, node: usize, to: usize, len: usize, level: Level) -> usize {
        let random = &mut self.random;
        let (class, data) = (random.below(CLASSES), random.percent(50).then(|| random.next()));
        let inject = len <= limits::MAX_INJECT && random.percent(if self.ops.len() < 200 { 25 } else { 0 });
        let mut buffer = Buffer::holding(content(self.ops.len(), len));
        let source = Source::gather(buffer.lend_parts(random).into_iter().map(|part| part.span()));
        let (id, report) =
            self.enlist(node, Purpose::Send(Send { to, class, len, data, level, received_by: None }), buffer);
        let options = SendOptions {
            label: Label { context: 0, tag: (id * CLASSES + class) as u64, data },
            level,
            inject,
            expectation: Expectation::Unknown,
            report,
        };
        self.messages += 1;
        let posted = self.cluster.call(node, |engine, port| engine.send(port, peer(to), source, options));
        self.posted(id, posted, inject);
        id
    }

    /// Gives a send a copy of its bytes, and takes the first buffer back.
    pub fn replace_source(&mut self, id: usize) {
        let op = &mut self.ops[id];
        let Purpose::Send(Send { len, .. }) = op.purpose else { return };
        let mut first = std::mem::replace(&mut op.buffer, Buffer::holding(content(id, len)));
        let (handle, copy) = (op.handle.unwrap(), op.buffer.lend(0..len).span().into());
        self.cluster.call(op.node, |engine, port| engine.replace_source(port, handle, copy));
        first.poison();
        self.replaced.push(first);
    }

    /// Far more than the receiver's budget, all at once.
    pub fn flood(&mut self, node: usize, to: usize) {
        (0..1500).for_each(|_| self.send(node, to, 2000));
    }

    pub fn receive(&mut self, node: usize, other: usize) {
        let random = &mut self.random;
        let (from, class) =
            (random.percent(50).then_some(other), random.percent(50).then(|| random.below(CLASSES)));
        self.receive_matching(node, from, class);
    }

    pub fn receive_matching(&mut self, node: usize, from: Option<usize>, class: Option<usize>) {
        let random = &mut self.random;
        let allocates = random.percent(10);
        let len = if random.percent(85) { self.plan.longest.max(2000) } else { self.plan.length(random) };
        let mut buffer = Buffer::poisoned(if allocates { 0 } else { len });
        self.copied_bytes += if allocates { self.plan.longest } else { 0 };
        let target = Target::scatter(buffer.lend_parts(random).into_iter());
        let room = if allocates { Room::Allocated(usize::MAX) } else { Room::Given(target) };
        let (id, report) = self.enlist(
            node,
            Purpose::Receive(Receive { from, class, allocates, is_claimed: false, message: None }),
            buffer,
        );
        let posted = self
            .cluster
            .call(node, |engine, port| engine.receive(port, 0, pattern(from, class), room, report));
        self.posted_receive(id, node, posted);
    }

    /// Claims and receives the oldest waiting message. Returns whether there was one.
    pub fn claim(&mut self, node: usize) -> bool {
        let mut port = crate::network::Port { network: &mut self.cluster.network, node };
        let Some((claim, envelope)) =
            self.cluster.engines[node].claim(&mut port, 0, pattern(None, None)).unwrap()
        else {
            return false;
        };
        let mut buffer = Buffer::poisoned(envelope.len);
        let room = Some(Room::Given(buffer.lend(0..envelope.len).into()));
        let receive = Receive { from: None, class: None, allocates: false, is_claimed: true, message: None };
        let (id, report) = self.enlist(node, Purpose::Receive(receive), buffer);
        let posted =
            self.cluster.call(node, |engine, port| engine.receive_claimed(port, claim, room, report));
        self.posted_receive(id, node, posted);
        true
    }

    fn posted_receive(&mut self, id: usize, node: usize, posted: Result<RequestId, Fault>) {
        let requests = self.cluster.engines[node].requests();
        let posted = posted.map(|request| Posted::Pending(requests[request].id()));
        self.posted(id, posted, false);
    }

    fn sent(&self, id: usize) -> &Send {
        match self.ops.get(id).map(|op| &op.purpose) {
            Some(Purpose::Send(send)) => send,
            _ => panic!("message {id} was never sent"),
        }
    }

    pub fn send_ended(&mut self, id: usize, outcome: Result<(), Fault>) {
        let (op, send) = (&self.ops[id], self.sent(id));
        let excused = match outcome {
            Ok(()) => true,
            // Asking for a peer again hands over the sends that still wait to be matched.
            Err(Fault::Cancelled) => {
                op.cancelled || (send.level == Level::Matched && self.refuses[op.node][send.to])
            }
            Err(Fault::PeerFailed | Fault::PeerClosing) => self.parted[op.node][send.to],
            Err(_) => false,
        };
        assert!(excused, "send {id} ended with {outcome:?}");
        let posted = |op: &Op| op.node == send.to && matches!(op.purpose, Purpose::Receive(_));
        let too_soon = outcome.is_ok() && send.level == Level::Matched && !self.ops.iter().any(posted);
        assert!(!too_soon, "send {id} was matched before any receive had been posted");
    }

    pub fn receive_ended(&mut self, id: usize, outcome: Result<(), Fault>, completion: Option<&Completion>) {
        let op = &self.ops[id];
        let (Purpose::Receive(receive), Some(completion)) = (&op.purpose, completion) else {
            panic!("receive {id} was refused")
        };
        let (message, from) =
            (completion.tag as usize / CLASSES, completion.peer.map(|peer| peer.index() as usize));
        match outcome {
            Ok(()) | Err(Fault::Truncated) => {}
            Err(Fault::Cancelled) if op.cancelled => return,
            Err(Fault::PeerFailed) if from.is_some_and(|from| self.parted[op.node][from]) => return,
            Err(Fault::Withdrawn) if self.ops[message].abandoned => return,
            Err(fault) => panic!("receive {id} ended with {fault:?}"),
        }
        let send = self.sent(message);
        assert_eq!(send.received_by, None, "message {message} came again, to receive {id}");
        assert_eq!((from, op.node), (Some(self.ops[message].node), send.to), "message {message} went astray");
        let matches = receive.from.is_none_or(|wanted| from == Some(wanted))
            && receive.class.is_none_or(|class| class == send.class);
        assert!(matches, "receive {id} took message {message}, which it does not match");
        assert_eq!(
            (completion.full_len, completion.has_data.then_some(completion.data)),
            (send.len, send.data)
        );

        let allocated = receive.allocates.then(|| self.cluster.engines[op.node].take_allocated(completion));
        let (send, bytes) = (self.sent(message), allocated.as_deref().unwrap_or(op.buffer.bytes()));
        let len = send.len.min(bytes.len());
        assert_eq!(
            (completion.len, outcome.is_ok()),
            (len, len == send.len),
            "receive {id} has the wrong length"
        );
        assert!(
            bytes[..len] == *content(message, len),
            "receive {id} has the wrong bytes of message {message}"
        );
        // A receive from anyone may have begun on another sender's message.
        assert!(
            (receive.from.is_none() && self.plan.nodes > 2)
                || bytes[len..].iter().take(64).all(|&byte| byte == POISON),
            "receive {id} was written past its message"
        );

        let [Purpose::Send(send), Purpose::Receive(receive)] =
            self.ops.get_disjoint_mut([message, id]).unwrap().map(|op| &mut op.purpose)
        else {
            unreachable!()
        };
        (send.received_by, receive.message) = (Some(id), Some(message));
    }

    /// A message whose send succeeded, which has not been received and has no excuse.
    pub fn undelivered(&self) -> Option<usize> {
        self.ops.iter().position(|op| {
            let Purpose::Send(send @ Send { received_by: None, .. }) = &op.purpose else { return false };
            // Closing is no excuse for the sender, however late its peer reads.
            op.outcome == Some(Ok(())) && !self.severed[op.node][send.to] && !self.refuses[send.to][op.node]
        })
    }

    /// A message of `sender`'s that has arrived whole, and that nothing of that sender's keeps from this receive.
    pub fn delivered_for(&self, receive: &Op, sender: usize) -> Option<usize> {
        let Purpose::Receive(Receive { from: None, class, is_claimed: false, .. }) = receive.purpose else {
            return None;
        };
        let (id, op) = self.ops.iter().enumerate().find(|(_, op)| {
            matches!(&op.purpose, Purpose::Send(send @ Send { received_by: None, .. })
                if (op.node, send.to) == (sender, receive.node) && class.is_none_or(|class| class == send.class))
        })?;
        (op.outcome == Some(Ok(())) && self.sent(id).level == Level::Delivered).then_some(id)
    }

    pub fn cancel_receives(&mut self) {
        for id in 0..self.ops.len() {
            if self.ops[id].outcome.is_none() && !self.has_crashed(self.ops[id].node) {
                self.stop(id, false);
            }
        }
        self.await_all(|run| run.ops.iter().all(|op| op.outcome.is_some() || run.has_crashed(op.node)));
    }

    pub fn check_messages(&self) {
        // By receiver, sender and class: the latest message taken by a receive that accepts that class.
        let mut latest = vec![vec![[0; CLASSES]; self.plan.nodes]; self.plan.nodes];
        // An abandoned receive gives its message back, and later ones may have been matched meanwhile.
        let mut gave_back = vec![false; self.plan.nodes];
        for op in self.ops.iter().filter(|op| matches!(op.purpose, Purpose::Receive(_))) {
            gave_back[op.node] |= op.abandoned && op.outcome == Some(Err(Fault::Cancelled));
        }
        for (id, op) in self.ops.iter().enumerate() {
            match op.purpose {
                Purpose::Send(Send { received_by: Some(receive), level, to, .. }) => {
                    let cancelled = op.outcome == Some(Err(Fault::Cancelled)) && !op.abandoned;
                    let cancelled = cancelled && !(level == Level::Matched && self.refuses[op.node][to]);
                    assert!(!cancelled, "send {id} was cancelled, yet receive {receive} has its message");
                }
                Purpose::Receive(Receive { message: Some(message), class, .. }) if !gave_back[op.node] => {
                    let latest = &mut latest[op.node][self.ops[message].node];
                    let overtaker = latest[self.sent(message).class];
                    assert!(overtaker <= message, "message {overtaker} overtook message {message}");
                    for accepted in class.map_or(0..CLASSES, |class| class..class + 1) {
                        latest[accepted] = latest[accepted].max(message);
                    }
                }
                _ => {}
            }
        }
    }
}
