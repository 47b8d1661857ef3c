//! Set scenes, with a clock that never jitters: how soon traffic moves, where to, and at what cost.

use std::time::Duration;

use weftline_link::{Limits, LinkId};
use weftline_proto::{
    Change, Expectation, Kind, Label, Lane, Level, Pattern, Posted, Report, Room, SendOptions, Settings,
};

use crate::cluster::{Cluster, peer};
use crate::memory::{Buffer, content, held_by};
use crate::network::{MS, Network, Outage, Rail, SECOND, Turn, US, address_of};
use crate::random::Random;

fn rail(delay_ns: u64, bytes_per_us: u64) -> Rail {
    let limits = Limits { push_bytes: 128 << 10, ..Limits::default() };
    Rail {
        link: LinkId::TCP,
        delay_ns,
        bytes_per_us,
        queue_bytes: 1 << 20,
        limits,
        loss_percent: 0,
        jitter_ns: 0,
    }
}

fn cluster(nodes: usize, rails: &[Rail], peer_timeout: Option<Duration>) -> Cluster {
    let network = Network::new(nodes, rails.to_vec(), Random(1));
    Cluster::new(nodes, network, Settings { eager_budget: 1 << 20, peer_timeout, close_timeout: None })
}

/// Two nodes that have all their paths.
fn pair(rails: &[Rail], peer_timeout: Option<Duration>) -> Cluster {
    let mut cluster = cluster(2, rails, peer_timeout);
    (0..2).for_each(|node| cluster.acquaint(node, 2));
    deliver(&mut cluster, 0, 1, 8);
    pass(&mut cluster, SECOND);
    cluster
}

fn pass(cluster: &mut Cluster, ns: u64) {
    cluster.network.set_alarm(ns);
    while let Some(Turn::Node(node)) = cluster.network.advance() {
        cluster.run(node);
    }
}

const LABEL: Label = Label { context: 0, tag: 0, data: None };

/// Posts a send and its receive, and returns the receive's buffer.
fn post(cluster: &mut Cluster, from: usize, to: usize, len: usize) -> Buffer {
    let (report, mut buffer) = (Report::new(Lane::Owned, 0), Buffer::poisoned(len));
    let room = Room::Given(buffer.lend(0..len).into());
    cluster.call(to, |engine, port| engine.receive(port, 0, Pattern::new(None, 0, 0), room, report)).unwrap();
    let options = SendOptions {
        label: LABEL,
        level: Level::Delivered,
        inject: false,
        expectation: Expectation::Unknown,
        report,
    };
    let source = weftline_link::Span::from(content(0, len)).into();
    let _pending = cluster.call(from, |engine, port| {
        let peer = engine.peer(&address_of(to));
        engine.send(port, peer, source, options).unwrap()
    });
    buffer
}

/// Sends a message and waits until its sender knows that it has arrived. Returns how long that took.
fn deliver(cluster: &mut Cluster, from: usize, to: usize, len: usize) -> u64 {
    let (start, buffer) = (cluster.network.now, post(cluster, from, to, len));
    while !cluster.engines[from].has_completion(Lane::Owned) {
        let Some(Turn::Node(node)) = cluster.network.advance() else { panic!("the message is stuck") };
        cluster.run(node);
    }
    for node in [from, to] {
        assert_eq!(cluster.engines[node].next_completion(Lane::Owned).map(|done| done.fault), Some(None));
    }
    assert!(buffer.bytes() == content(0, len));
    cluster.network.now - start
}

fn active_route(cluster: &Cluster, node: usize) -> &str {
    &cluster.engines[node].paths(peer(1 - node))[0].1.route
}

fn silence(cluster: &mut Cluster, rail: Option<usize>, ns: u64) {
    let until = cluster.network.now + ns;
    cluster.network.begin_outage(Outage { rail, from: 0, to: 1, both_ways: true, until });
}

#[test]
fn short_messages_take_the_quickest_rail() {
    let cluster = pair(&[rail(200 * US, 1000), rail(10 * US, 100)], None);
    assert_eq!([active_route(&cluster, 0), active_route(&cluster, 1)], ["rail 1"; 2]);
}

#[test]
fn one_stall_moves_both_sides_and_both_go_back_when_it_heals() {
    let mut cluster = pair(&[rail(10 * US, 1000); 2], None);
    while cluster.engines[0].next_path_change().is_some() {}
    let before = cluster.engines[0].path_counters(peer(1));
    silence(&mut cluster, Some(0), 2 * SECOND);
    // The answer does not wait for a second stall.
    assert!(deliver(&mut cluster, 0, 1, 8) < 310 * MS);
    assert_eq!([active_route(&cluster, 0), active_route(&cluster, 1)], ["rail 1"; 2]);
    pass(&mut cluster, 3 * SECOND);
    assert_eq!([active_route(&cluster, 0), active_route(&cluster, 1)], ["rail 0"; 2]);

    let changes = std::iter::from_fn(|| cluster.engines[0].next_path_change());
    let story: Vec<_> = changes.map(|change| (change.change, change.route)).collect();
    let expected = [(Change::Stalled, 0), (Change::Leads, 1), (Change::Healed, 0), (Change::Leads, 0)];
    assert_eq!(story, expected.map(|(change, rail)| (change, format!("rail {rail}"))));
    let after = cluster.engines[0].path_counters(peer(1));
    assert_eq!((after.stalled, after.healed, after.failovers - before.failovers), (1, 1, 1));
}

#[test]
fn rails_share_a_transfer_by_their_speed() {
    for (speeds, least_gain) in [([100, 100], 1.8), ([100, 300], 1.25), ([300, 10], 0.98)] {
        let rails = speeds.map(|speed| rail(10 * US, speed));
        let alone = deliver(&mut pair(&[rail(10 * US, speeds[0].max(speeds[1]))], None), 0, 1, 2 << 20);
        let together = deliver(&mut pair(&rails, None), 0, 1, 2 << 20);
        assert!(
            alone as f64 / together as f64 > least_gain,
            "{speeds:?}: {alone} ns alone, {together} ns together"
        );
    }
}

#[test]
fn a_peer_fails_only_when_every_path_stays_dead_past_the_timeout() {
    for (timeout, outage, fails) in [(Some(30), 25, false), (Some(30), 45, true), (None, 600, false)] {
        let mut cluster = pair(&[rail(10 * US, 1000); 2], timeout.map(Duration::from_secs));
        silence(&mut cluster, None, outage * SECOND);
        pass(&mut cluster, (outage + 1) * SECOND);
        assert_eq!(cluster.engines[0].ending(peer(1)).is_some(), fails, "{outage} s");
    }
}

#[test]
fn a_peer_that_is_busy_is_never_declared_dead() {
    let mut cluster =
        pair(&[Rail { link: LinkId::UDP, ..rail(10 * US, 1000) }], Some(Duration::from_secs(2)));
    cluster.network.send_away(1, cluster.network.now + 60 * SECOND);
    assert!(deliver(&mut cluster, 0, 1, 8) >= 60 * SECOND);
}

#[test]
fn silent_peers_cost_little_and_a_thousand_busy_ones_not_much() {
    const KNOWN: usize = 100_000;
    const BUSY: usize = 1000;
    let mut cluster = cluster(1 + BUSY, &[rail(10 * US, 1000); 2], None);
    cluster.acquaint(0, KNOWN);
    let per_silent_peer = held_by(0) / KNOWN;
    let mut most = 0;
    // With all of them at once, both ways, so that nothing has been acknowledged when the last is sent.
    for len in [8, 4000, 60_000, 100_000] {
        let both_ways = (1..=BUSY).flat_map(|other| [(0, other), (other, 0)]);
        let buffers: Vec<_> = both_ways.map(|(from, to)| post(&mut cluster, from, to, len)).collect();
        cluster.network.set_alarm(SECOND);
        while let Some(Turn::Node(node)) = cluster.network.advance() {
            most = most.max(held_by(0));
            cluster.run(node);
        }
        for (node, engine) in cluster.engines.iter_mut().enumerate() {
            let completions = std::iter::from_fn(|| engine.next_completion(Lane::Owned));
            assert_eq!(
                completions.filter(|done| done.fault.is_none()).count(),
                if node == 0 { 2 * BUSY } else { 2 }
            );
        }
        assert!(buffers.iter().all(|buffer| buffer.bytes() == content(0, len)));
    }
    let [most_mib, idle_mib] = [most, held_by(0)].map(|bytes| bytes as f64 / f64::from(1 << 20));
    println!(
        "{per_silent_peer} bytes a silent peer; at most {most_mib:.1} MiB in all, and {idle_mib:.1} afterwards"
    );
    assert!(per_silent_peer < 256 && most < 64 << 20);
}

#[test]
fn a_close_whose_last_acknowledgement_is_lost_still_ends_well() {
    let mut cluster = pair(&[Rail { link: LinkId::UDP, ..rail(10 * US, 1000) }], None);
    let until = cluster.network.now + SECOND;
    cluster.network.begin_outage(Outage { rail: None, from: 1, to: 0, both_ways: false, until });
    let options = SendOptions {
        label: LABEL,
        expectation: Expectation::Unknown,
        level: Level::Buffered,
        inject: true,
        report: Report::new(Lane::Owned, 0),
    };
    cluster.call(0, |engine, port| {
        let _done =
            engine.send(port, peer(1), weftline_link::Span::from(content(0, 8)).into(), options).unwrap();
        engine.disconnect(port, peer(1));
    });
    pass(&mut cluster, 5 * SECOND);
    for node in 0..2 {
        let ending = cluster.engines[node].ending(peer(1 - node)).unwrap();
        assert!(ending.orderly, "node {node}: {}", ending.reason);
    }
}

/// Posts a buffered send from node 0 to node 1. Returns whether it completed at once.
fn send_buffered(cluster: &mut Cluster, tag: usize, len: usize) -> bool {
    let options = SendOptions {
        label: Label { tag: tag as u64, ..LABEL },
        level: Level::Buffered,
        inject: false,
        expectation: Expectation::Unknown,
        report: Report::new(Lane::Owned, 0),
    };
    let source = weftline_link::Span::from(content(tag, len)).into();
    cluster.call(0, |engine, port| engine.send(port, peer(1), source, options)).unwrap() == Posted::Done
}

/// Has node 1 receive such a message, and checks its bytes.
fn receive_tagged(cluster: &mut Cluster, tag: usize, len: usize) {
    let mut buffer = Buffer::poisoned(len);
    let (pattern, room) = (Pattern::new(None, tag as u64, 0), Room::Given(buffer.lend(0..len).into()));
    cluster
        .call(1, |engine, port| engine.receive(port, 0, pattern, room, Report::new(Lane::Owned, 0)))
        .unwrap();
    if !cluster.engines[1].has_completion(Lane::Owned) {
        pass(cluster, 10 * SECOND);
    }
    assert_eq!(take_successes(cluster, 1, Kind::Receive), 1, "message {tag}");
    assert!(buffer.bytes() == content(tag, len));
}

fn take_successes(cluster: &mut Cluster, node: usize, kind: Kind) -> usize {
    let completions = std::iter::from_fn(|| cluster.engines[node].next_completion(Lane::Owned));
    completions.inspect(|done| assert_eq!((done.kind, done.fault), (kind, None))).count()
}

/// This many such messages fit the budget, and not many more.
const BUDGET_MESSAGES: usize = 245;
const CREDIT_LEN: usize = 4096;

#[test]
fn a_buffered_send_whose_receiver_has_room_needs_no_receive_however_late_the_acknowledgements() {
    for received in [10, BUDGET_MESSAGES] {
        for (link, delay_ns) in [(LinkId::SHM, US), (LinkId::TCP, 10 * US), (LinkId::TCP, 100 * MS)] {
            let mut cluster = pair(&[Rail { link, ..rail(delay_ns, 1000) }], None);
            let mut completed = 0;
            for tag in 0..BUDGET_MESSAGES {
                completed += usize::from(send_buffered(&mut cluster, tag, CREDIT_LEN));
            }
            pass(&mut cluster, 10 * SECOND);
            assert_eq!(completed + take_successes(&mut cluster, 0, Kind::Send), BUDGET_MESSAGES);

            (0..received).for_each(|tag| receive_tagged(&mut cluster, tag, CREDIT_LEN));
            cluster.network.send_away(1, cluster.network.now + 5 * SECOND);
            let tags = BUDGET_MESSAGES..BUDGET_MESSAGES + received;
            let waiting = tags.filter(|&tag| !send_buffered(&mut cluster, tag, CREDIT_LEN)).count();
            assert!(waiting > received / 2, "the sender had heard of the room");
            pass(&mut cluster, 20 * SECOND);
            assert_eq!(take_successes(&mut cluster, 0, Kind::Send), waiting, "{link:?}, {delay_ns} ns");
        }
    }
}

#[test]
fn a_receive_for_the_last_of_many_sends_completes() {
    const SENDS: usize = 3 * BUDGET_MESSAGES;
    for link in [LinkId::SHM, LinkId::TCP] {
        let mut cluster = pair(&[Rail { link, ..rail(10 * US, 1000) }], None);
        let mut completed = (0..SENDS).filter(|&tag| send_buffered(&mut cluster, tag, CREDIT_LEN)).count();
        receive_tagged(&mut cluster, SENDS - 1, CREDIT_LEN);
        completed += take_successes(&mut cluster, 0, Kind::Send);
        // The rest wait in their own buffers.
        assert!((BUDGET_MESSAGES + 1..BUDGET_MESSAGES + 5).contains(&completed), "{link:?}: {completed}");

        (0..SENDS - 1).for_each(|tag| receive_tagged(&mut cluster, tag, CREDIT_LEN));
        assert_eq!(completed + take_successes(&mut cluster, 0, Kind::Send), SENDS);
    }
}
