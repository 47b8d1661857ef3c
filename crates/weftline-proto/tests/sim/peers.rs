//! Peers that close, stop and return, and the promises that concern them.

use weftline_proto::{Fault, Level};

use crate::cluster::peer;
use crate::network::{MS, SECOND, address_of};
use crate::plan::PEER_TIMEOUT_NS;
use crate::run::{Op, Purpose, Run};

/// Where a node's endpoint is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    Open,
    Closing,
    /// Its close has returned, and its process has ended.
    Closed,
    Crashed,
}

impl Run {
    pub fn disconnect(&mut self, node: usize, other: usize) {
        self.part(node, other);
        self.refuses[node][other] = true;
        self.cluster.call(node, |engine, port| engine.disconnect(port, peer(other)));
    }

    /// Asks for a peer again.
    pub fn call_back(&mut self, node: usize, other: usize) {
        assert_eq!(self.cluster.call(node, |engine, _| engine.peer(&address_of(other))), peer(other));
    }

    pub fn close(&mut self, node: usize) {
        self.lives[node] = Life::Closing;
        for other in 0..self.plan.nodes {
            self.part(node, other);
            self.refuses[node][other] = true;
        }
        for op in self.ops.iter_mut().filter(|op| op.node == node && op.outcome.is_none()) {
            (op.cancelled, op.abandoned) = (true, true);
        }
        self.cluster.call(node, |engine, port| engine.begin_closing(port));
    }

    /// Ends the process of a node whose close would return now.
    pub fn exit_if_closed(&mut self, node: usize) {
        if self.lives[node] == Life::Closing
            && self.cluster.engines[node].open_peers().next().is_none()
            && !self.cluster.network.lingers(node)
        {
            self.note(format_args!("node {node} has closed"));
            self.lives[node] = Life::Closed;
            self.cluster.network.exit(node);
        }
    }

    /// However two nodes have parted, both live on, so either can reach the other again.
    pub fn check_returns(&mut self) {
        let open = Vec::from_iter((0..self.plan.nodes).filter(|&node| self.lives[node] == Life::Open));
        let pairs = open.iter().flat_map(|&a| open.iter().map(move |&b| (a, b)));
        let pairs = Vec::from_iter(pairs.filter(|&(a, b)| a != b && self.parted[a][b]));
        if pairs.is_empty() {
            return;
        }
        self.cluster.network.narrow = None;
        // So that each side has found out how things stand.
        self.pass(2 * PEER_TIMEOUT_NS);
        let (node, other) = self.random.pick(&pairs);
        self.call_back(node, other);
        for (from, to) in [(node, other), (other, node)] {
            let id = self.send_at(from, to, 100, Level::Matched);
            self.await_all(|run| run.ops[id].outcome.is_some());
            assert_eq!(
                self.ops[id].outcome,
                Some(Ok::<(), Fault>(())),
                "node {from} cannot reach node {to} again"
            );
        }
    }

    /// One node stops in a long send, and another's message comes second. Chance alone hardly ever brings that about.
    pub fn stop_in_mid_send(&mut self) {
        if self.lives != [Life::Open; 3] || self.parted.iter().flatten().any(|&parted| parted) {
            return;
        }
        let first = self.random.below(3);
        let [stopper, receiver, other] = [0, 1, 2].map(|step| (first + step) % 3);
        self.draining = false;
        self.send_at(stopper, receiver, self.plan.longest, Level::Buffered);
        let pause_ns = self.random.time_below(2 * MS);
        self.pass(pause_ns);
        self.cluster.network.send_away(stopper, self.cluster.network.now + 5 * SECOND);
        self.receive_matching(receiver, None, None);
        self.send_at(other, receiver, 8, Level::Delivered);
        self.pass(5 * SECOND);
        self.draining = true;
        self.await_all(|run| run.unfinished == 0 && run.undelivered().is_none());
    }

    /// While a node is stopped, the newest receive from anyone gets what the other has delivered.
    pub fn check_nobody_is_held_up(&self) {
        let (network, is_receive) =
            (&self.cluster.network, |op: &&Op| matches!(op.purpose, Purpose::Receive(_)));
        let is_old = |at: u64| at + 2 * SECOND < network.now;
        for node in (0..self.plan.nodes).filter(|&node| network.has_been_present(node, 2 * SECOND)) {
            let Some(receive) = self.ops.iter().rfind(|op| op.node == node && is_receive(op)) else {
                continue;
            };
            let others = (0..self.plan.nodes).filter(|&other| other != node && network.is_present(other));
            if let [sender] = Vec::from_iter(others)[..]
                && receive.outcome.is_none()
                && is_old(receive.changed_at)
                && let Some(message) =
                    self.delivered_for(receive, sender).filter(|&id| is_old(self.ops[id].changed_at))
            {
                panic!(
                    "message {message} waits on node {node}, whose receive is held up by a peer that has stopped"
                );
            }
        }
    }
}
