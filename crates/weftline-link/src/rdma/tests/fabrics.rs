//! What only the double can show: InfiniBand's settings, XRC, on-demand paging, and hardware that fails.

use std::fs;

use super::super::verbs::double::{Adapter, Fabric, Kind, RECORDED_SERVICE_LEVEL, world};
use super::super::verbs::ib::sys;
use super::super::{OnDemand, ServiceLevel, Settings, VerbsConnect, report};
use super::bench::{Bench, on, pattern, usual};
use crate::{Access, Direct, Link, PathEvent, Rights};

fn two(kind: Kind) -> Fabric {
    Fabric::new(vec![Adapter::of(kind); 2])
}

fn attributes() -> Vec<sys::QpAttr> {
    world(|world| {
        world.pairs.values().filter(|pair| pair.carries_traffic()).map(|pair| pair.attributes).collect()
    })
}

fn pairs_of(kind: u32) -> usize {
    world(|world| world.pairs.values().filter(|pair| pair.kind == kind && pair.carries_traffic()).count())
}

#[test]
fn settings_reach_the_queue_pairs() {
    let _fabric = two(Kind::Roce);
    let service_level = ServiceLevel::Fixed(3);
    let both =
        |device| Settings { partition_key: Some(0x123), traffic_class: 106, service_level, ..on(device) };
    let mut bench = Bench::new([Settings { mtu: Some(512), ..both("dev0") }, both("dev1")]);
    let [left, _] = bench.join(0, 1);
    assert_eq!(bench.route(left), "dev0:1 192.0.2.1 to 192.0.2.2 (RoCE v2, oob)");
    let seen = attributes()
        .into_iter()
        .map(|set| (set.path_mtu, set.pkey_index, set.ah_attr.traffic_class, set.ah_attr.sl));
    assert!(seen.eq([(2, 2, 106, 3); 2]));
    let (mut bench, left, _) = Bench::pair(&Settings { gid_index: Some(0), ..usual() });
    assert!(bench.route(left).contains("RoCE v1"));
}

#[test]
fn adapter_waits_at_least_as_long_as_it_is_told() {
    for (millis, code) in [(None, 18), (Some(0), 1), (Some(268), 16), (Some(4000), 20), (Some(u64::MAX), 31)]
    {
        let _fabric = two(Kind::Roce);
        let ack_timeout = millis.map_or(usual().ack_timeout, std::time::Duration::from_millis);
        let _bench = Bench::pair(&Settings { ack_timeout, ..usual() });
        assert!(attributes().iter().map(|set| set.timeout).eq([code; 2]), "{millis:?}");
    }
}

#[test]
fn fastest_ports_are_the_rails() {
    let port = |speed| Adapter { speed, ..Adapter::of(Kind::Roce) };
    let _fabric = Fabric::new(vec![port(4), port(128), port(128)]);
    let (mut bench, left, _) = Bench::pair(&usual());
    assert!(bench.route(left).starts_with("dev1:1"), "{}", bench.route(left));
    assert_eq!(bench.link(left).rails(), 2);
}

#[test]
fn partition_is_one_that_both_ports_can_use() {
    let member = |partitions| Adapter { partitions, ..Adapter::of(Kind::InfiniBand) };
    let _fabric = Fabric::new(vec![
        member([0x7fff, 0x8001, 0x8002]),
        member([0x7fff, 0x0002, 0]),
        member([0x7fff, 0, 0]),
    ]);
    let mut bench = Bench::new(["dev0", "dev1", "dev2"].map(on));
    let ends = bench.join(0, 1);
    bench.assert_carries(ends);
    let [limited, _] = bench.dial(0, 2);
    assert!(bench.death(limited).contains("partition, in which one is a full member"));
}

#[test]
fn new_paths_ask_the_ports_again_only_after_an_event() {
    let fabric = two(Kind::Roce);
    let (mut bench, ..) = Bench::pair(&usual());
    // A slow machine must not let the answer grow old.
    let later = std::time::Instant::now() + std::time::Duration::from_secs(3600);
    bench.nodes.iter_mut().for_each(|node| node.link.surveyed.as_mut().unwrap().0 = later);
    let before = world(|world| world.port_queries);
    (0..5).for_each(|_| _ = bench.join(0, 1));
    assert_eq!(world(|world| world.port_queries), before);
    fabric.announce(0, sys::EVENT_PORT_ACTIVE);
    bench.step();
    bench.join(0, 1);
    assert!(world(|world| world.port_queries) > before);
}

#[test]
fn service_level_comes_from_the_path_record_only_when_asked() {
    for (service_level, expected) in
        [(ServiceLevel::Auto, 0), (ServiceLevel::PathRecord, RECORDED_SERVICE_LEVEL)]
    {
        for connect in [VerbsConnect::Auto, VerbsConnect::Xrc] {
            let _fabric = two(Kind::InfiniBand);
            let mut bench =
                Bench::new(["dev0", "dev1"].map(|device| Settings { service_level, connect, ..on(device) }));
            let ends = bench.join(0, 1);
            bench.assert_carries(ends);
            assert_eq!(pairs_of(sys::QPT_RC) == 2, connect == VerbsConnect::Auto);
            assert!(attributes().iter().all(|set| (set.ah_attr.sl, set.ah_attr.is_global) == (expected, 0)));
        }
    }
}

#[test]
fn xrc_pairs_grow_with_hosts_and_outlive_the_process_that_made_them() {
    let _fabric = two(Kind::InfiniBand);
    let hosts = ["dev0", "dev1", "dev1", "dev1", "dev1", "dev1"];
    let mut bench = Bench::new(hosts.map(|device| Settings { connect: VerbsConnect::Xrc, ..on(device) }));
    let paths: Vec<_> = (1..6).map(|peer| bench.dial(0, peer)).collect();
    paths.iter().for_each(|&ends| bench.assert_carries(ends));
    // One from node 0 to the other host, and one back from each process there.
    assert_eq!([sys::QPT_XRC_SEND, sys::QPT_XRC_RECV, sys::QPT_RC].map(pairs_of), [1 + 5, 1 + 5, 0]);
    for [_, far] in &paths[..4] {
        bench.link(*far).close(far.1);
    }
    paths[..4].iter().for_each(|[near, _]| drop(bench.death(*near)));
    bench.assert_carries(paths[4]);
    let (from, mut into) = (pattern(100_000), vec![0; 100_000]);
    assert_eq!(
        bench.transfer([paths[4][1], paths[4][0]], &[&from], 0, &[into[..].as_mut().into()]),
        Some(true)
    );
    assert!(into == from);
    assert_eq!([sys::QPT_XRC_SEND, sys::QPT_XRC_RECV].map(pairs_of), [2, 2]);
}

#[test]
fn long_message_is_paged_on_demand_pinned_or_left_to_frames() {
    // The device has it; the setting; the longest pin; fork loses pages; then how the message goes.
    let cases = [
        (true, OnDemand::Auto, None, false, Some(false)),
        (true, OnDemand::Always, None, false, Some(true)),
        (false, OnDemand::Always, None, false, Some(false)),
        (true, OnDemand::Auto, Some(4096), false, None),
        (true, OnDemand::Always, Some(4096), false, Some(true)),
        (true, OnDemand::Auto, None, true, None),
        (true, OnDemand::Always, None, true, Some(true)),
    ];
    for case @ (has_on_demand_paging, on_demand, longest_pin, loses_pages_at_fork, expected) in cases {
        let _fabric = Fabric::new(vec![Adapter { has_on_demand_paging, ..Adapter::of(Kind::InfiniBand) }]);
        world(|world| world.loses_pages_at_fork = loses_pages_at_fork);
        let (mut bench, left, right) = Bench::pair(&Settings { on_demand, ..usual() });
        world(|world| world.longest_pin = longest_pin);
        let (from, mut ticket) = (pattern(300_000), Vec::new());
        // SAFETY: nothing fetches it.
        let exposure = unsafe { bench.link(left).expose(left.1, &[from[..].into()], &mut ticket) };
        let is_paged =
            world(|world| world.regions.values().any(|region| region.access & sys::ACCESS_ON_DEMAND != 0));
        assert_eq!(exposure.map(|_| is_paged), expected, "{case:?}");
        bench.assert_carries([left, right]);
    }
}

#[test]
fn transfer_is_cut_to_the_ports_longest_message() {
    let _fabric =
        Fabric::new(vec![Adapter { max_message: 10_000, max_requests: 8, ..Adapter::of(Kind::Roce) }]);
    let (mut bench, left, right) = Bench::pair(&usual());
    let (from, mut into) = (pattern(999_999), vec![0; 999_999]);
    assert_eq!(bench.transfer([left, right], &[&from], 0, &[into[..].as_mut().into()]), Some(true));
    assert!(into == from);
}

#[test]
fn put_is_fenced_behind_a_get_and_close_ends_both() {
    let fabric = two(Kind::Roce);
    let (mut bench, left, right) = Bench::pair(&usual());
    let region = bench.share([right, left], 1, 1 << 16, Rights::ALL, false);
    world(|world| world.holds_traffic = true);
    let (from, mut into) = (vec![1; 1 << 16], vec![2; 1 << 16]);
    for what in
        [Access::Put(from[..].into()), Access::Get(into[..].as_mut().into()), Access::Put(from[..].into())]
    {
        // SAFETY: the path is closed below.
        assert_eq!(unsafe { bench.link(left).access(left.1, 1, 1000, what, 0) }, Direct::Started);
    }
    bench.link(left).close(left.1);
    fabric.release();
    bench.death(right);
    assert_eq!(world(|world| world.fences), 1);
    assert!(into == [2; 1 << 16] && region.span().to_vec() == [0; 1 << 16]);
}

#[test]
fn silent_path_stalls_and_heals() {
    let fabric = two(Kind::Roce);
    let (mut bench, left, right) = Bench::pair(&usual());
    world(|world| world.holds_traffic = true);
    bench.send(left, b"unsignalled");
    bench.event(left, |event| (*event == PathEvent::Stalled).then_some(()));
    fabric.release();
    bench.event(left, |event| (*event == PathEvent::Healed).then_some(()));
    assert_eq!(bench.receive(right, 1), [b"unsignalled"]);
}

#[test]
fn port_that_goes_down_is_named_at_both_ends_and_serves_again_later() {
    let fabric = two(Kind::InfiniBand);
    let mut bench = Bench::new([on("dev0"), on("dev1")]);
    let [left, right] = bench.join(0, 1);
    world(|world| world.adapters[0].port_state = sys::PORT_DOWN);
    fabric.announce(0, sys::EVENT_PORT_ERR);
    let cause = "the port went down; likely its cable or the switch";
    assert_eq!(bench.death(left), format!("dev0:1 fe80::1 to fe80::2 (InfiniBand, oob): {cause}"));
    assert!(bench.death(right).ends_with(&format!("the peer reports: {cause}")));
    let [_, refused] = bench.dial(1, 0);
    assert!(bench.death(refused).contains("dev0:1 is down"));
    world(|world| world.adapters[0].port_state = sys::PORT_ACTIVE);
    fabric.announce(0, sys::EVENT_PORT_ACTIVE);
    let ends = bench.join(0, 1);
    bench.assert_carries(ends);
}

#[test]
fn removed_device_is_let_go_with_or_without_an_event_and_taken_back() {
    for has_event in [true, false] {
        let fabric = two(Kind::Roce);
        let (mut bench, left, _) = Bench::pair(&usual());
        if has_event {
            fabric.announce(0, sys::EVENT_DEVICE_FATAL);
        }
        fs::remove_dir(fabric.folder(0)).unwrap();
        let reason = bench.death(left);
        assert!(reason.starts_with("dev0:1") && reason.contains("was removed"), "{reason}");
        let [left, _] = bench.join(0, 1);
        assert!(bench.route(left).starts_with("dev1:1"));
        fs::create_dir(fabric.folder(0)).unwrap();
        let [left, _] = bench.join(0, 1);
        assert!(bench.route(left).starts_with("dev0:1"));
    }
}

#[test]
fn fabrics_that_look_alike_and_do_not_touch_are_found_out() {
    let island = |island| Adapter { island, ..Adapter::of(Kind::InfiniBand) };
    let _fabric = Fabric::new(vec![island(1), island(2), island(1)]);
    let far = Settings { ports: vec![("dev1".into(), None), ("dev2".into(), Some(1))], ..usual() };
    let mut bench = Bench::new([on("dev0"), far]);
    for _ in 0..2 {
        let [left, _] = bench.dial(0, 1);
        assert!(bench.death(left).contains("to fe80::2 (InfiniBand, oob): transport retry counter exceeded"));
        assert_eq!(bench.nodes[0].sink.events.iter().filter(|(path, _)| *path == left.1).count(), 1);
    }
    let [left, _] = bench.join(0, 1);
    assert!(bench.route(left).contains("to fe80::3"));
}

#[test]
fn report_says_why_a_port_cannot_be_used() {
    let unmanaged = Adapter { port_state: sys::PORT_INIT, ..Adapter::of(Kind::InfiniBand) };
    let _fabric = Fabric::new(vec![Adapter::of(Kind::Iwarp), Adapter::of(Kind::Roce), unmanaged]);
    std::fs::create_dir_all(_fabric.folder(1).join("ports/1")).unwrap();
    std::fs::write(_fabric.folder(1).join("ports/1/rate"), "2.5 Gb/sec (1X SDR)\n").unwrap();
    let all = report(&usual());
    assert!(all.ports.iter().map(|port| port.gigabits()).eq([None, Some(2.5), None]));
    assert_eq!(all.usable, Ok(()));
    assert!(all.ports.iter().map(|port| (port.fabric, port.problem.is_some())).eq([
        ("iWARP", false),
        ("RoCE", false),
        ("InfiniBand", true)
    ]));
    let cases = [
        (on("dev2"), "dev2:1 has a link but no subnet manager"),
        (on("mlx5_0"), "WEFTLINE_VERBS_DEVICES names none of dev0, dev1, dev2"),
        (
            Settings { connect: VerbsConnect::OutOfBand, ..on("dev0") },
            "dev0:1 is iWARP, which connects only by rdmacm",
        ),
        (Settings { connect: VerbsConnect::Xrc, ..on("dev1") }, "dev1:1 does not offer XRC"),
        (
            Settings { connect: VerbsConnect::Rdmacm, ..on("dev1") },
            "dev1:1 has no IP address, which rdmacm needs",
        ),
        (Settings { gid_index: Some(9), ..on("dev1") }, "dev1:1 has no GID at index 9"),
        (Settings { partition_key: Some(0x8042), ..on("dev1") }, "dev1:1 is not in partition 0x8042"),
    ];
    for (settings, reason) in cases {
        assert_eq!(report(&settings).usable.unwrap_err().reason, reason);
    }
}
