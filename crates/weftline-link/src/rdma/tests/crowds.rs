//! What many peers cost, when few of them talk at a time.

use std::time::{Duration, Instant};

use super::super::verbs::double::{Adapter, Fabric, Kind, world};
use super::super::verbs::ib::sys;
use super::bench::{Bench, usual};
use crate::conformance::Recorder;
use crate::{
    Driver, Head, IDLE_PULSE, IDLE_PULSES, Link, LinkId, Links, Options, PathEvent, PathId, Span, Transport,
};

const TALKING: usize = 50;

/// One node stands for every peer, so half of the double's pairs and pinned bytes are the hub's.
#[test]
fn pairs_sockets_and_pinned_memory_follow_the_peers_that_talk() {
    let _fabric = Fabric::new(vec![Adapter::of(Kind::Roce)]);
    let (mut bench, mut most, mut figures) = (Bench::new([usual(), usual()]), [0; 3], Vec::new());
    for peers in (TALKING..=10_000).step_by(TALKING) {
        let paths = Vec::from_iter((0..TALKING).map(|_| bench.dial(1, 0)));
        for &[far, near] in &paths {
            bench.route(near);
            bench.send(far, b"hello");
        }
        assert_eq!(bench.receive(paths[0][1], TALKING).len(), TALKING);
        let sockets = bench.nodes[0].link.paths.iter().filter(|(_, path)| path.control.is_some()).count();
        let [pairs, pinned] =
            world(|world| [world.pairs.len(), world.regions.values().map(|it| it.range.len()).sum()]);
        most = [most[0].max(pairs / 2), most[1].max(sockets), most[2].max(pinned / 2)];
        for _ in 0..=IDLE_PULSES + 1 {
            bench.nodes.iter_mut().for_each(|node| node.link.schedule.pulse_now());
            bench.step();
        }
        for &[far, near] in &paths {
            bench.event(near, |event| (*event == PathEvent::Idle).then_some(()));
            bench.link(near).rest(near.1);
            bench.event(far, |event| (*event == PathEvent::Resting).then_some(()));
            for end in [near, far] {
                bench.death(end);
                bench.link(end).close(end.1);
            }
        }
        bench.until(|bench| bench.nodes.iter().all(|node| node.link.paths.is_empty()).then_some(()));
        bench.nodes.iter_mut().for_each(|node| node.sink.events.clear());
        if [1000, 10_000].contains(&peers) {
            println!(
                "{peers} peers, {TALKING} at a time: {} pairs, {} sockets, {} bytes pinned",
                most[0], most[1], most[2]
            );
            figures.push(most);
        }
    }
    assert_eq!((figures[0], &figures[1][..2]), (figures[1], &[TALKING + 1, TALKING][..]));
}

struct Ends {
    links: [Links; 2],
    sinks: [Recorder; 2],
    /// How far their clocks are ahead.
    lead: Duration,
}

impl Ends {
    /// Runs both, and closes the paths that die as the engine would.
    fn step(&mut self) {
        for (links, sink) in self.links.iter_mut().zip(&mut self.sinks) {
            let seen = sink.events.len();
            links.poll(sink);
            links.look(sink);
            links.tick(Instant::now() + self.lead, sink);
            let dead = sink.events[seen..].iter().filter(|(_, event)| matches!(event, PathEvent::Down(_)));
            dead.for_each(|(path, _)| links.close(*path));
        }
    }

    fn until(&mut self, mut is_over: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !is_over(self) {
            assert!(start.elapsed() < Duration::from_secs(60), "{:?}", self.sinks[0].events);
            self.step();
        }
    }

    fn risen(&self, side: usize, link: LinkId) -> Vec<PathId> {
        let ups = self.sinks[side].events.iter().filter(|(_, event)| matches!(event, PathEvent::Up(_)));
        ups.map(|(path, _)| *path).filter(|path| path.link() == link).collect()
    }
}

fn carrying_pairs() -> usize {
    world(|world| {
        world.pairs.values().filter(|pair| pair.kind == sys::QPT_RC && pair.carries_traffic()).count()
    })
}

#[test]
fn crowded_end_rests_an_idle_path_and_traffic_brings_it_back() {
    let _fabric = Fabric::new(vec![Adapter::of(Kind::Roce)]);
    let open = |idle_paths| {
        let (verbs, interfaces) = (Some(usual()), vec!["lo".into()]);
        Links::open(&Options { verbs, tcp: true, interfaces, idle_paths, ..Options::default() }).unwrap()
    };
    let mut ends = Ends { links: [open(9), open(0)], sinks: Default::default(), lead: Duration::ZERO };
    let hub = *ends.links[1].address();
    ends.links[0].reach(&hub);
    ends.until(|ends| (0..2).all(|side| !ends.risen(side, LinkId::RDMA).is_empty()));
    ends.until(|ends| {
        ends.lead += IDLE_PULSE;
        ends.sinks[0].events.iter().any(|(_, event)| *event == PathEvent::Resting)
    });
    ends.lead = Duration::ZERO;
    let start = Instant::now();
    ends.until(|_| start.elapsed() > Duration::from_millis(700));
    assert_eq!((carrying_pairs(), ends.risen(0, LinkId::RDMA).len()), (0, 1));
    let socket = ends.risen(0, LinkId::TCP)[0];
    assert!(ends.links[0].send(socket, Head { code: 1, words: &[] }, Span::EMPTY, false));
    ends.until(|ends| ends.risen(0, LinkId::RDMA).len() == 2);
}
