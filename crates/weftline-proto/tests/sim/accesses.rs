//! Puts, gets, lists and atomics, checked against a plain copy of what each region should hold.
//!
//! Each node's region has a few slots and one counter for each other node. An access to a slot that
//! is still in use carries a fence, unless it and those before it are short enough to need none. So
//! the order of posting is the order of effect.

use std::ops::Range;

use weftline_link::{MAX_PAYLOAD, Rights};
use weftline_proto::{
    AccessOptions, AtomicOp, AtomicRequest, Datatype, Fault, Level, Notification, Place, RegionSpec, Request,
    Row, Series, Source, Target, limits,
};

use crate::cluster::{Cluster, peer};
use crate::memory::{Buffer, POISON, content};
use crate::peers::Life;
use crate::plan::{Action, Plan};
use crate::run::{Purpose, Run};

const KEY: u64 = 7;
const SLOTS_PER_PAIR: usize = 3;

pub struct Access {
    to: usize,
    action: Action,
    slot: usize,
    level: Level,
    /// For a get, what it should read.
    expected: Vec<u8>,
    /// For a put, whether it notifies and how often it has.
    notifications: Option<usize>,
    /// For an atomic, what the counter was.
    old: Option<u64>,
}

impl std::fmt::Debug for Access {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} at node {}, slot {}, {:?}", self.action, self.to, self.slot, self.level)
    }
}

struct Slot {
    from: usize,
    to: usize,
    range: Range<usize>,
    /// What it holds once all that has been posted has happened.
    model: Vec<u8>,
    /// The accesses that are not known to have happened.
    busy: Vec<usize>,
    /// One of those keeps no order by itself.
    needs_fence: bool,
    last_put: usize,
    /// An access was stopped or failed, so the model no longer holds.
    in_doubt: bool,
}

pub struct Regions {
    memory: Vec<Buffer>,
    revoked: Vec<bool>,
    slots: Vec<Slot>,
    /// The puts whose notification is due, with their slots.
    awaited: Vec<(usize, usize)>,
}

impl Regions {
    pub fn new(plan: &Plan, cluster: &mut Cluster) -> Self {
        let (nodes, size) = (plan.nodes, plan.longest);
        let mut memory: Vec<_> =
            (0..nodes).map(|_| Buffer::poisoned(8 * nodes + (nodes - 1) * SLOTS_PER_PAIR * size)).collect();
        let mut slots = Vec::new();
        for (to, buffer) in memory.iter_mut().enumerate() {
            let bytes = buffer.lend(0..buffer.len());
            bytes.copy_from([0; 64][..8 * nodes].into());
            cluster
                .call(to, |engine, _| engine.register(KEY, RegionSpec::writable(bytes, Rights::ALL)))
                .unwrap();
            let users = (0..nodes).filter(|&from| from != to).flat_map(|from| [from; SLOTS_PER_PAIR]);
            for (from, start) in users.zip((8 * nodes..).step_by(size)) {
                let range = start..start + size;
                slots.push(Slot {
                    from,
                    to,
                    range,
                    model: Vec::new(),
                    busy: Vec::new(),
                    needs_fence: false,
                    last_put: 0,
                    in_doubt: false,
                });
            }
        }
        Self { memory, revoked: vec![false; nodes], slots, awaited: Vec::new() }
    }

    pub fn doubt(&mut self, purpose: &Purpose) {
        if let Purpose::Access(Access { action: Action::Put, slot, .. }) = purpose {
            self.slots[*slot].in_doubt = true;
        }
    }

    pub fn part(&mut self, a: usize, b: usize) {
        let between = |slot: &&mut Slot| (slot.from, slot.to) == (a, b) || (slot.from, slot.to) == (b, a);
        self.slots.iter_mut().filter(between).for_each(|slot| slot.in_doubt = true);
    }

    pub fn all_notified(&self) -> bool {
        self.awaited.iter().all(|&(_, slot)| self.slots[slot].in_doubt)
    }

    fn check(&self, slot: usize, when: &str) {
        let Slot { to, range, model, in_doubt, last_put, .. } = &self.slots[slot];
        let right = *in_doubt || self.memory[*to].bytes()[range.clone()].starts_with(model);
        assert!(right, "slot {slot} has the wrong bytes {when}; its last put was operation {last_put}");
    }
}

impl Run {
    /// Ranges within a slot that add up to `len`: one, or a list with gaps, in any order.
    fn pieces(&mut self, len: usize) -> Vec<Range<usize>> {
        let count = self.random.pick(&[1, 1, 1, 2, 7, 600]).min(len.max(1));
        let gap = (self.plan.longest - len) / count;
        let start = |index: usize| index * len / count;
        let shift = self.random.below(gap + 1);
        let mut pieces: Vec<_> =
            (0..count).map(|i| start(i) + i * gap + shift..start(i + 1) + i * gap + shift).collect();
        pieces.rotate_left(self.random.below(count));
        pieces
    }

    /// The same list as a plan, in which the buffer is several regions, so that it goes as several segments.
    fn as_series(
        &mut self,
        node: usize,
        (request, buffer): (&Request, &mut Buffer),
        remote: usize,
        pieces: &[Range<usize>],
    ) -> Request {
        let (own, bytes) = (KEY + 1 + self.ops.len() as u64, buffer.lend(0..buffer.len()));
        let regions = vec![(own, bytes.len()); 1 + self.random.below(5)];
        let rows = pieces.iter().enumerate().scan(0, |end, (index, piece)| {
            let (region, remote) = ((index % regions.len()) as u32, (remote + piece.start) as u64);
            let local = std::mem::replace(end, *end + piece.len());
            Some(Row { region, key: 0, local, remote, len: piece.len() })
        });
        let plan = weftline_proto::Plan::new(&regions, rows.collect(), 0).unwrap();
        let notify = if let Request::Put(_, notify) = request { *notify } else { None };
        let series = Series::of_plan(plan.into(), vec![KEY], None, (request.kind(), notify)).unwrap();
        self.cluster.call(node, |engine, _| {
            engine.register(own, RegionSpec::writable(bytes, Rights::NONE)).unwrap();
            engine.prepare(series).unwrap()
        })
    }

    pub fn access(&mut self, node: usize, to: usize, action: Action) {
        let id = self.ops.len();
        let first = self.regions.slots.iter().position(|slot| (slot.from, slot.to) == (node, to)).unwrap();
        let index = first + self.random.below(SLOTS_PER_PAIR);
        let len = self.plan.length(&mut self.random);
        let pieces = self.pieces(len);
        let (slot, random) = (&mut self.regions.slots[index], &mut self.random);
        let listed = pieces.iter().map(|piece| [(slot.range.start + piece.start) as u64, piece.len() as u64]);
        let mut place = match &pieces[..] {
            [only] => Place::At((slot.range.start + only.start) as u64),
            _ => Place::List(listed.collect()),
        };
        let level = random.pick(&[Level::Buffered, Level::Delivered]);
        let mut access =
            Access { to, action, slot: index, level, expected: Vec::new(), notifications: None, old: None };
        let (mut buffer, mut inject, mut fence) = (Buffer::default(), false, false);
        if matches!(action, Action::Put | Action::Get) {
            slot.model.resize(self.plan.longest, POISON);
            let keeps_order = len <= MAX_PAYLOAD && pieces.len() == 1;
            slot.needs_fence = !keeps_order || (slot.needs_fence && !slot.busy.is_empty());
            fence = slot.needs_fence && !slot.busy.is_empty();
            slot.busy.push(id);
        }
        let mut request = match action {
            Action::Put => {
                buffer = Buffer::holding(content(id, len));
                pieces.iter().fold(buffer.bytes(), |rest, piece| {
                    slot.model[piece.clone()].copy_from_slice(&rest[..piece.len()]);
                    &rest[piece.len()..]
                });
                (slot.last_put, inject) = (id, len <= limits::MAX_INJECT && random.percent(25));
                access.notifications = random.percent(40).then_some(0);
                self.regions.awaited.extend(access.notifications.map(|_| (id, index)));
                let source = Source::gather(buffer.lend_parts(random).into_iter().map(|part| part.span()));
                Request::Put(source, access.notifications.map(|_| id as u64))
            }
            Action::Get => {
                buffer = Buffer::poisoned(len);
                pieces.iter().for_each(|piece| access.expected.extend_from_slice(&slot.model[piece.clone()]));
                Request::Get(Target::scatter(buffer.lend_parts(random).into_iter()))
            }
            Action::Atomic => {
                (buffer, place) = (Buffer::poisoned(8), Place::At(8 * node as u64));
                let (operands, old) = (1u64.to_ne_bytes()[..].into(), Some(buffer.lend(0..8).into()));
                Request::Atomic(AtomicRequest {
                    op: AtomicOp::Add,
                    datatype: Datatype::U64,
                    count: 1,
                    operands,
                    old,
                })
            }
            _ => {
                place = Place::At(0);
                Request::Flush
            }
        };
        if matches!(place, Place::List(_)) && !inject && self.random.percent(40) {
            let remote = self.regions.slots[index].range.start;
            (request, place) = (self.as_series(node, (&request, &mut buffer), remote, &pieces), Place::At(0));
        }
        let (_, report) = self.enlist(node, Purpose::Access(access), buffer);
        let options = AccessOptions { key: KEY, level, inject, fence, report };
        let posted =
            self.cluster.call(node, |engine, port| engine.access(port, peer(to), request, place, options));
        self.posted(id, posted, inject);
    }

    pub fn access_ended(&mut self, id: usize, outcome: Result<(), Fault>) {
        let op = &mut self.ops[id];
        if outcome.is_err() {
            self.regions.doubt(&op.purpose);
        }
        let Purpose::Access(access) = &mut op.purpose else { unreachable!() };
        match outcome {
            Ok(()) => {}
            Err(Fault::Cancelled) if op.cancelled => return,
            Err(Fault::PeerFailed) if self.parted[op.node][access.to] => return,
            Err(Fault::BadKey) if self.regions.revoked[access.to] => return,
            Err(fault) => panic!("access {id} ended with {fault:?}"),
        }
        let regions = &mut self.regions;
        let mut happened = |slot: usize, has: &dyn Fn(usize) -> bool| {
            regions.slots[slot].busy.retain(|&busy| !has(busy));
            if regions.slots[slot].busy.is_empty() {
                regions.check(slot, &format!("as operation {id} ends"));
            }
        };
        match access.action {
            Action::Put if access.level == Level::Buffered => {}
            Action::Put => happened(access.slot, &|busy| busy == id),
            Action::Get => {
                happened(access.slot, &|busy| busy == id);
                let right = regions.slots[access.slot].in_doubt || op.buffer.bytes() == access.expected;
                assert!(right, "get {id} read the wrong bytes");
            }
            Action::Atomic => access.old = Some(u64::from_ne_bytes(op.buffer.bytes().try_into().unwrap())),
            _ => {
                let first = access.slot - access.slot % SLOTS_PER_PAIR;
                (first..first + SLOTS_PER_PAIR).for_each(|slot| happened(slot, &|busy| busy < id));
            }
        }
    }

    pub fn notified(&mut self, node: usize, notification: Notification) {
        let id = notification.data as usize;
        let (from, len) = (peer(self.ops[id].node), self.ops[id].buffer.len());
        let Purpose::Access(Access { to, slot, notifications: Some(count), .. }) = &mut self.ops[id].purpose
        else {
            panic!("operation {id} was not to notify");
        };
        *count += 1;
        assert_eq!(
            (*count, *to, notification.peer, notification.len),
            (1, node, from, len),
            "put {id} notified wrongly"
        );
        self.regions.awaited.retain(|&(put, _)| put != id);
        if self.regions.slots[*slot].last_put == id {
            self.regions.check(*slot, &format!("as put {id} notifies"));
        }
    }

    pub fn revoke(&mut self, node: usize) {
        if !std::mem::replace(&mut self.regions.revoked[node], true) {
            self.cluster.call(node, |engine, port| engine.revoke(port, [KEY]));
            self.regions
                .slots
                .iter_mut()
                .filter(|slot| slot.to == node)
                .for_each(|slot| slot.in_doubt = true);
            self.regions.memory[node].poison();
        }
    }

    pub fn flush_everything(&mut self) {
        for first in (0..self.regions.slots.len()).step_by(SLOTS_PER_PAIR) {
            let Slot { from, to, .. } = self.regions.slots[first];
            if self.lives[from] == Life::Open {
                self.access(from, to, Action::Flush);
            }
        }
    }

    pub fn check_regions(&self) {
        (0..self.regions.slots.len()).for_each(|slot| self.regions.check(slot, "in the end"));
        for &Slot { from, to, .. } in self.regions.slots.iter().step_by(SLOTS_PER_PAIR) {
            // Each addition that succeeded happened once and in its turn, and each other at most once.
            let mut possible = 0..=0;
            for (id, op) in self.ops.iter().enumerate().filter(|(_, op)| op.node == from) {
                let Purpose::Access(access @ Access { action: Action::Atomic, .. }) = &op.purpose else {
                    continue;
                };
                possible = match access.old {
                    _ if access.to != to => continue,
                    Some(old) if possible.contains(&old) => old + 1..=old + 1,
                    Some(old) => panic!("atomic {id} found {old}, outside {possible:?}"),
                    None if op.outcome == Some(Err(Fault::Cancelled)) && !op.abandoned => continue,
                    None => *possible.start()..=possible.end() + 1,
                };
            }
            let memory = &self.regions.memory[to];
            if self.regions.revoked[to] {
                assert!(memory.is_poisoned(), "node {to}'s region was written after it had been revoked");
            } else {
                let counter = u64::from_ne_bytes(*memory.bytes()[8 * from..].first_chunk().unwrap());
                assert!(
                    possible.contains(&counter),
                    "node {from}'s counter at node {to} is {counter}, outside {possible:?}"
                );
            }
        }
    }
}
