//! One seed's run. First come random operations and faults; then the faults end, and all must finish.

use weftline_proto::{Completion, Fault, Lane, OpId, PeerEvent, Posted, Report};

use crate::accesses::{Access, Regions};
use crate::cluster::{Cluster, peer};
use crate::memory::{Buffer, held_by};
use crate::messages::{Receive, Send};
use crate::network::{MS, Network, Outage, SECOND, Turn};
use crate::peers::Life;
use crate::plan::{Action, PEER_TIMEOUT_NS, Plan};
use crate::random::Random;

/// How long after the last fault every operation must have ended.
const GRACE_NS: u64 = 4 * PEER_TIMEOUT_NS;

#[derive(Debug)]
pub enum Purpose {
    Send(Send),
    Receive(Receive),
    Access(Access),
}

/// An operation. Its place in the list is its id and its context.
pub struct Op {
    pub node: usize,
    pub purpose: Purpose,
    pub buffer: Buffer,
    pub handle: Option<OpId>,
    pub outcome: Option<Result<(), Fault>>,
    /// When it was posted, or else ended.
    pub changed_at: u64,
    pub cancelled: bool,
    /// It may take effect even though it reported failure.
    pub abandoned: bool,
}

/// What a run did, to show that it did something and to compare two runs of one seed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub operations: usize,
    pub upsets: usize,
    pub failovers: u64,
    pub fingerprint: u64,
}

pub struct Run {
    // First, so that it is dropped before the memory that it was lent.
    pub cluster: Cluster,
    pub plan: Plan,
    pub random: Random,
    pub ops: Vec<Op>,
    /// The buffers that sends have given up for copies.
    pub replaced: Vec<Buffer>,
    pub regions: Regions,
    pub lives: Vec<Life>,
    /// Whether two nodes have an excuse for losing each other; whether that is a fault, which may lose messages; and
    /// whether the first has closed its channel on purpose, and so may have turned the other's away.
    pub parted: Vec<Vec<bool>>,
    pub severed: Vec<Vec<bool>>,
    pub refuses: Vec<Vec<bool>>,
    /// Until when some node is away or some outage lasts, and roughly how long outages have lasted in all.
    away_until: u64,
    faults_until: u64,
    outage_ns: u64,
    /// How many messages have been sent and how many bytes the engines have been asked to hold.
    pub messages: usize,
    pub copied_bytes: usize,
    pub unfinished: usize,
    /// Past the faults, every message that waits is received.
    pub draining: bool,
    fingerprint: u64,
    verbose: bool,
}

impl Run {
    pub fn new(seed: u64, verbose: bool) -> Self {
        let mut random = Random(seed);
        let plan = Plan::new(&mut random);
        let network = Network::new(plan.nodes, plan.rails.clone(), Random(random.next()));
        let mut cluster = Cluster::new(plan.nodes, network, plan.settings);
        (0..plan.nodes).for_each(|node| cluster.acquaint(node, plan.nodes));
        let pairs = vec![vec![false; plan.nodes]; plan.nodes];
        Self {
            regions: Regions::new(&plan, &mut cluster),
            cluster,
            random,
            ops: Vec::new(),
            replaced: Vec::new(),
            lives: vec![Life::Open; plan.nodes],
            parted: pairs.clone(),
            severed: pairs.clone(),
            refuses: pairs,
            faults_until: 0,
            away_until: 0,
            outage_ns: 0,
            messages: 0,
            copied_bytes: 0,
            unfinished: 0,
            draining: false,
            fingerprint: 0,
            verbose,
            plan,
        }
    }

    pub fn note(&self, what: std::fmt::Arguments<'_>) {
        if self.verbose {
            println!("{:>12.3} µs  {what}", self.cluster.network.now as f64 / 1000.0);
        }
    }

    pub fn play(mut self) -> Summary {
        self.note(format_args!("{:#?}", self.plan));
        for _ in 0..self.plan.steps {
            self.step();
            let pause_ns = self.random.time_below(self.plan.pause_ns);
            self.pass(pause_ns);
        }
        self.pass(self.faults_until.max(self.away_until).saturating_sub(self.cluster.network.now));

        self.draining = true;
        self.note(format_args!("the faults are over"));
        self.flush_everything();
        self.await_all(|run| {
            let is_done = run.unfinished == 0 && run.undelivered().is_none() && run.regions.all_notified();
            is_done && !run.lives.contains(&Life::Closing)
        });
        self.check_returns();
        self.cancel_receives();
        self.stop_in_mid_send();
        self.cancel_receives();
        // Whatever is still on its way must do no harm.
        self.pass(SECOND);
        // A message that came only now has been claimed, and its sender may be gone.
        self.cancel_receives();
        self.check_messages();
        self.check_regions();
        for (id, op) in self.ops.iter().enumerate().filter(|(_, op)| !self.has_crashed(op.node)) {
            assert!(op.outcome.is_some(), "operation {id} never ended: {:?}", op.purpose);
            assert!(op.buffer.is_poisoned(), "operation {id}'s buffer was written after it had ended");
        }
        let crashes = self.lives.contains(&Life::Crashed);
        assert!(crashes || self.cluster.network.live_exposures() == 0, "memory was left exposed");

        let peers = |node: usize| (0..self.plan.nodes).map(move |other| (node, peer(other)));
        let counters = (0..self.plan.nodes)
            .flat_map(peers)
            .map(|(node, peer)| self.cluster.engines[node].path_counters(peer));
        Summary {
            operations: self.ops.len(),
            upsets: self.cluster.network.upsets,
            failovers: counters.map(|counters| counters.failovers).sum(),
            fingerprint: self.fingerprint,
        }
    }

    pub fn has_crashed(&self, node: usize) -> bool {
        self.lives[node] == Life::Crashed
    }

    pub fn pass(&mut self, ns: u64) {
        // In steps, since a node that is held up has no turn.
        for _ in 0..ns / SECOND {
            self.pass_briefly(SECOND);
            self.check_nobody_is_held_up();
        }
        self.pass_briefly(ns % SECOND);
    }

    fn pass_briefly(&mut self, ns: u64) {
        self.cluster.network.set_alarm(ns);
        while let Some(Turn::Node(node)) = self.cluster.network.advance() {
            self.cluster.run(node);
            self.collect(node);
        }
    }

    pub fn await_all(&mut self, done: impl Fn(&Self) -> bool) {
        let (start, mut pause_ns) = (self.cluster.network.now, MS);
        (0..self.plan.nodes).for_each(|node| self.collect(node));
        while !done(self) {
            if self.cluster.network.now > start + GRACE_NS {
                let stuck = self
                    .ops
                    .iter()
                    .enumerate()
                    .filter(|(_, op)| op.outcome.is_none() && !self.has_crashed(op.node));
                let stuck: Vec<_> = stuck
                    .map(|(id, op)| format!("{id} on node {}: {:?}", op.node, op.purpose))
                    .take(12)
                    .collect();
                panic!("it never ends. Undelivered: {:?}. Pending: {stuck:#?}", self.undelivered());
            }
            self.pass(pause_ns);
            pause_ns *= 2;
        }
    }

    fn step(&mut self) {
        let (action, node) = (self.plan.next_action(&mut self.random), self.random.below(self.plan.nodes));
        let other = (node + 1 + self.random.below(self.plan.nodes - 1)) % self.plan.nodes;
        let now = self.cluster.network.now;
        let can_act = self.cluster.network.is_present(node) && self.lives[node] == Life::Open;
        if !can_act && !matches!(action, Action::Cut | Action::Outage) {
            return;
        }
        self.note(format_args!("{action:?} by node {node} with {other}"));
        match action {
            Action::Send => {
                let len = self.plan.length(&mut self.random);
                self.send(node, other, len);
            }
            Action::Flood if self.ops.len() < 1000 => self.flood(node, other),
            Action::Receive | Action::Flood => self.receive(node, other),
            Action::Claim => _ = self.claim(node),
            Action::Put | Action::Get | Action::Atomic | Action::Flush => self.access(node, other, action),
            Action::Cancel | Action::Abandon | Action::Replace => match self.pick_pending(node) {
                Some(id) if action == Action::Replace => self.replace_source(id),
                Some(id) => self.stop(id, action == Action::Abandon),
                None => {}
            },
            Action::Revoke => self.revoke(node),
            Action::Disconnect => self.disconnect(node, other),
            Action::Return => self.call_back(node, other),
            Action::Close => self.close(node),
            Action::Cut => self.cluster.network.cut_a_path(),
            Action::Outage | Action::Partition => {
                let partition = action == Action::Partition;
                let ns = if partition {
                    self.random.pick(&[4, 30]) * SECOND
                } else {
                    self.random.time_below(2 * SECOND)
                };
                let ns = ns.max(self.random.pick(&[0, 400 * MS]));
                let rail =
                    (!partition && self.random.percent(80)).then(|| self.random.below(self.plan.rails.len()));
                let both_ways = partition || self.random.percent(70);
                self.cluster.network.begin_outage(Outage {
                    rail,
                    from: node,
                    to: other,
                    both_ways,
                    until: now + ns,
                });
                self.outage_ns += (now + ns).saturating_sub(self.faults_until.max(now)).max(ns / 8);
                self.faults_until = self.faults_until.max(now + ns);
                if self.outage_ns > PEER_TIMEOUT_NS / 2 {
                    (0..self.plan.nodes).for_each(|a| (0..a).for_each(|b| self.sever(a, b)));
                }
            }
            // It lasts until every operation has ended.
            Action::Narrow if self.cluster.network.narrow.is_none() => {
                self.cluster.network.narrow = Some([node, other]);
                self.sever(node, other);
            }
            Action::Narrow => {}
            Action::Away => {
                let ns = self.random.pick(&[MS, 500 * MS, 2 * PEER_TIMEOUT_NS]);
                self.cluster.network.send_away(node, now + ns);
                self.away_until = self.away_until.max(now + ns);
            }
            Action::Crash => {
                (0..self.plan.nodes).for_each(|other| self.sever(node, other));
                self.lives[node] = Life::Crashed;
                let lost = self.ops.iter().filter(|op| op.node == node && op.outcome.is_none());
                self.unfinished -= lost.filter(|op| op.must_end()).count();
                self.cluster.network.exit(node);
            }
        }
        self.collect(node);
    }

    fn sever(&mut self, a: usize, b: usize) {
        (self.severed[a][b], self.severed[b][a]) = (true, true);
        self.part(a, b);
    }

    pub fn part(&mut self, a: usize, b: usize) {
        (self.parted[a][b], self.parted[b][a]) = (true, true);
        self.regions.part(a, b);
    }

    fn pick_pending(&mut self, node: usize) -> Option<usize> {
        let pending = self.ops.iter().enumerate().filter(|(_, op)| op.node == node && op.outcome.is_none());
        let pending: Vec<_> = pending.map(|(id, _)| id).collect();
        let newest = pending.len().checked_sub(1)?;
        // The newest are the likeliest to be on their way.
        let among = pending.len().min(self.random.pick(&[1, 3, usize::MAX]));
        Some(pending[newest - self.random.below(among)])
    }

    pub fn stop(&mut self, id: usize, abandon: bool) {
        self.note(format_args!("  operation {id}"));
        let op = &mut self.ops[id];
        (op.cancelled, op.abandoned) = (true, op.abandoned || abandon);
        let (node, handle) = (op.node, op.handle.unwrap());
        self.regions.doubt(&op.purpose);
        self.cluster.call(node, |engine, port| {
            if abandon { engine.abandon(port, handle) } else { engine.cancel(port, handle) }
        });
        self.collect(node);
        assert!(!abandon || self.ops[id].outcome.is_some(), "operation {id} outlived being abandoned");
    }

    /// Lists an operation that is about to be posted, and returns its id and its report.
    pub fn enlist(&mut self, node: usize, purpose: Purpose, buffer: Buffer) -> (usize, Report) {
        let id = self.ops.len();
        self.note(format_args!("  operation {id} on node {node}, {} bytes: {purpose:?}", buffer.len()));
        self.ops.push(Op {
            node,
            purpose,
            buffer,
            handle: None,
            outcome: None,
            changed_at: self.cluster.network.now,
            cancelled: false,
            abandoned: false,
        });
        self.unfinished += usize::from(self.ops[id].must_end());
        (id, Report::new(Lane::Owned, id as u64))
    }

    /// Records what came of posting. An operation that was refused counts as cancelled.
    pub fn posted(&mut self, id: usize, posted: Result<Posted, Fault>, inject: bool) {
        match posted {
            Ok(Posted::Pending(handle)) => self.ops[id].handle = Some(handle),
            Ok(Posted::Done) => self.end(id, Ok(()), None),
            Ok(Posted::Busy) => {
                self.ops[id].cancelled = true;
                self.end(id, Err(Fault::Cancelled), None);
            }
            Err(fault) => self.end(id, Err(fault), None),
        }
        if inject {
            self.copied_bytes += self.ops[id].buffer.len();
            self.ops[id].buffer.poison();
        }
    }

    fn end(&mut self, id: usize, outcome: Result<(), Fault>, completion: Option<&Completion>) {
        self.note(format_args!("  operation {id} ends with {outcome:?}"));
        self.fingerprint = Random(self.fingerprint ^ id as u64 ^ self.cluster.network.now << 16).next();
        self.ops[id].changed_at = self.cluster.network.now;
        let earlier = self.ops[id].outcome.replace(outcome);
        assert!(earlier.is_none(), "operation {id} ended twice: {earlier:?}, then {outcome:?}");
        self.unfinished -= usize::from(self.ops[id].must_end());
        match self.ops[id].purpose {
            Purpose::Send(_) => self.send_ended(id, outcome),
            Purpose::Receive(_) => self.receive_ended(id, outcome, completion),
            Purpose::Access(_) => self.access_ended(id, outcome),
        }
        self.ops[id].buffer.poison();
    }

    /// Takes what a node's engine has for its user.
    pub fn collect(&mut self, node: usize) {
        while self.cluster.network.is_present(node) {
            while let Some(completion) = self.cluster.engines[node].next_completion(Lane::Owned) {
                self.end(
                    completion.context as usize,
                    completion.fault.map_or(Ok(()), Err),
                    Some(&completion),
                );
            }
            while let Some(notification) = self.cluster.engines[node].next_notification() {
                self.notified(node, notification);
            }
            while let Some(event) = self.cluster.engines[node].next_path_change() {
                self.note(format_args!("node {node}: {event}"));
            }
            while let Some(PeerEvent::Ended(ended)) = self.cluster.engines[node].next_event() {
                let reason = &self.cluster.engines[node].ending(ended).unwrap().reason;
                self.note(format_args!("node {node} lost {ended:?}: {reason}"));
                assert!(!reason.contains("protocol"), "node {node} says of {ended:?} that {reason}");
                assert!(
                    self.parted[node][ended.index() as usize],
                    "node {node} lost {ended:?} with no excuse: {reason}"
                );
            }
            self.check_memory(node);
            self.exit_if_closed(node);
            if !(self.draining && self.lives[node] == Life::Open && self.claim(node)) {
                return;
            }
        }
    }

    /// An engine holds twice its eager budget, one message that a receive gave up, and a window for each peer in each
    /// direction, with slack for growth by doubling. Beyond that it has only a record of each open operation.
    fn check_memory(&self, node: usize) {
        let (budget, peers) = (self.plan.settings.eager_budget, self.plan.nodes - 1);
        let messages = 2 * budget + self.plan.longest + peers * (4 * budget + (256 << 10));
        let others = self.ops.len().min(self.plan.steps)
            * 2
            * weftline_link::MAX_PAYLOAD.min(self.plan.longest + 1024);
        let bound = messages + others + self.copied_bytes + self.messages * 900;
        assert!(held_by(node) <= bound, "node {node} holds {} bytes, more than {bound}", held_by(node));
    }
}

impl Op {
    /// A receive that nothing matches may wait for ever.
    fn must_end(&self) -> bool {
        !matches!(self.purpose, Purpose::Receive(_))
    }
}
