//! What failover costs while nothing fails: the same traffic over tcp with it and without it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_setaffinity};
use weftline::{Address, Buffer, Config, Endpoint, Filter, Peer};
use weftline_testkit::{Actor, Rig, hear, role, sized, tell};

use super::median;
use crate::traffic::content;

/// Each one's name and interfaces, and whether it can fail over. The first is the yardstick, and the
/// second shows the noise.
const VARIANTS: [(&str, &[&str], bool); 4] = [
    ("without", &["rail0"], false),
    ("without, again", &["rail0"], false),
    ("with", &["rail0"], true),
    ("with a spare rail", &["rail0", "rail1"], true),
];
/// Each test's name, its message's length, and how many messages go before each answer.
const TESTS: [(&str, usize, usize); 5] = [
    ("8 B latency", 8, 1),
    ("8 KiB latency", 8 << 10, 1),
    ("8 B stream", 8, 64),
    ("64 KiB stream", 64 << 10, 64),
    ("1 MiB stream", 1 << 20, 8),
];

/// Connections differ by a few percent, so a figure is taken over several.
fn meetings() -> usize {
    sized(1, 6)
}

fn rounds() -> usize {
    sized(1, 10)
}

fn open(interfaces: &[&str], failover: bool) -> Endpoint {
    let mut config = Config::from_env().unwrap();
    config.links = Some(vec!["tcp".into()]);
    config.interfaces = interfaces.iter().map(|&name| name.into()).collect();
    let mut endpoint = Endpoint::with_config(config).unwrap();
    if !failover {
        endpoint.trust_paths_for_benchmark();
    }
    endpoint
}

/// Returns the seconds that a few milliseconds' worth of windows took.
fn time(endpoint: &mut Endpoint, peer: Peer, sends: bool, len: usize, window: usize) -> f64 {
    let (message, mut buffer) = (Arc::<[u8]>::from(content(1, len)), vec![0; len]);
    let answer = &message[..if window == 1 { len } else { 1 }];
    let (windows, mut start) = (sized(1, if len * window > 1 << 20 { 3 } else { 200 }), Instant::now());
    for count in 0..=windows {
        if count == 1 {
            start = Instant::now();
        }
        if !sends {
            (0..window).for_each(|_| assert_eq!(endpoint.recv(Filter::ANY, &mut buffer).unwrap().len, len));
            endpoint.send(peer, 0, answer).unwrap();
            continue;
        }
        if len < 64 << 10 {
            (0..window).for_each(|_| endpoint.send(peer, 0, &message).unwrap());
        } else {
            (0..window).for_each(|_| _ = endpoint.start_send(peer, 0, Buffer::Shared(message.clone())));
            (0..window).for_each(|_| _ = endpoint.wait_any().unwrap().result.unwrap());
        }
        endpoint.recv(Filter::ANY, &mut buffer).unwrap();
    }
    let seconds = start.elapsed().as_secs_f64();
    assert!(if sends { buffer.starts_with(answer) } else { buffer == *message });
    seconds
}

fn play(side: usize) {
    let mut endpoints = VARIANTS.map(|(_, interfaces, failover)| open(interfaces, failover));
    let mut core = CpuSet::new();
    let cores = weftline_probe::cores("/sys".as_ref()).unwrap();
    core.set(cores[side % cores.len()]);
    sched_setaffinity(None, &core).unwrap();
    let peers = endpoints.each_mut().map(|endpoint| {
        tell(endpoint.address());
        endpoint.peer(&hear().parse::<Address>().unwrap())
    });
    for round in 0..=rounds() {
        for (_, len, window) in TESTS {
            let mut seconds = [0.0; VARIANTS.len()];
            for variant in (0..VARIANTS.len()).map(|turn| (turn + round) % VARIANTS.len()) {
                seconds[variant] = time(&mut endpoints[variant], peers[variant], side == 0, len, window);
            }
            // The first round only connects.
            if side == 0 && round > 0 {
                seconds[1..].iter().for_each(|variant| tell(variant / seconds[0]));
            }
        }
    }
    while endpoints[3].paths(peers[3]).len() < 2 {
        std::thread::sleep(Duration::from_millis(1));
    }
    tell("done");
    hear();
}

#[test]
fn cost_of_failover_while_nothing_fails() {
    if let Some(side) = role() {
        return play(side.parse().unwrap());
    }
    let (rig, mut ratios) = (Rig::new(), TESTS.map(|_| [const { Vec::new() }; VARIANTS.len() - 1]));
    for _ in 0..meetings() {
        let mut sides = [("0", &rig.left), ("1", &rig.right)]
            .map(|(side, host)| Actor::start(side, host.this_test().env("WEFTLINE_CLOSE_TIMEOUT", "0")));
        for _ in VARIANTS {
            let addresses = sides.each_mut().map(Actor::hear);
            sides.iter_mut().zip(addresses.iter().rev()).for_each(|(side, address)| side.tell(address));
        }
        for _ in 0..rounds() {
            ratios.iter_mut().flatten().for_each(|ratios| ratios.push(sides[0].hear().parse().unwrap()));
        }
        sides.iter_mut().for_each(|side| assert_eq!(side.hear(), "done"));
        sides.iter_mut().for_each(|side| side.tell("leave"));
        sides.into_iter().for_each(Actor::finish);
    }
    for ((test, ..), ratios) in TESTS.into_iter().zip(ratios) {
        let more_time = VARIANTS[1..].iter().zip(ratios.map(median));
        let figures = more_time.map(|((name, ..), ratio)| format!("{name} {:+.1}%", 100.0 * (ratio - 1.0)));
        println!("{test}: {}", figures.collect::<Vec<_>>().join("; "));
    }
}
