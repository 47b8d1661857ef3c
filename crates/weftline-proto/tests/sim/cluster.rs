//! Real engines on the made-up network, each run only when a sleeping process would be woken.

use std::time::{Duration, Instant};

use weftline_proto::{Engine, Peer, Settings};

use crate::memory::Charge;
use crate::network::{Network, Port, address_of};

pub struct Cluster {
    pub engines: Vec<Engine>,
    pub network: Network,
    epoch: Instant,
}

impl Cluster {
    pub fn new(nodes: usize, network: Network, settings: Settings) -> Self {
        Self { engines: (0..nodes).map(|_| Engine::new(settings)).collect(), network, epoch: Instant::now() }
    }

    /// Makes nodes `0..count` known to `node`, so that each is the peer of the same number.
    pub fn acquaint(&mut self, node: usize, count: usize) {
        let _charge = Charge::engine(node);
        (0..count).for_each(|other| assert_eq!(self.engines[node].peer(&address_of(other)), peer(other)));
    }

    /// Makes a call as the node's user. As the real endpoint does, it then soon has a turn.
    pub fn call<R>(&mut self, node: usize, call: impl FnOnce(&mut Engine, &mut Port<'_>) -> R) -> R {
        self.network.wake(node, self.network.now + 1000);
        let _charge = Charge::engine(node);
        call(&mut self.engines[node], &mut Port { network: &mut self.network, node })
    }

    /// Does all that a node can do now, and sets its timer.
    pub fn run(&mut self, node: usize) {
        let (engine, now) = (&mut self.engines[node], self.epoch + Duration::from_nanos(self.network.now));
        for _ in 0..100_000 {
            let heard = self.network.deliver(node, engine);
            let charge = Charge::engine(node);
            let mut port = Port { network: &mut self.network, node };
            let moved = engine.pump(&mut port);
            let timer = engine.tick(now);
            let moved = moved | engine.pump(&mut port);
            drop(charge);
            if !heard && !moved {
                return timer
                    .into_iter()
                    .for_each(|at| self.network.wake(node, (at - self.epoch).as_nanos() as u64));
            }
        }
        panic!("node {node} spins");
    }
}

pub fn peer(node: usize) -> Peer {
    Peer::from_index(node as u32)
}
