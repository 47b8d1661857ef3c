//! What paths carry, and how much work that takes.

use super::super::path::Stage;
use super::super::verbs::double::{Adapter, Fabric, Kind};
use super::super::{Settings, VerbsConnect};
use super::bench::{Bench, any_fabric, pattern, usual};
use crate::{Access, Link, Rights};

#[test]
fn small_message_is_one_request_and_one_in_sixteen_is_signalled() {
    let _fabric = any_fabric(Kind::Roce);
    let (mut bench, left, right) = Bench::pair(&usual());
    bench.stop_health_checks();
    let before = bench.link(left).work;
    for round in 0..320_u64 {
        for (from, to) in [(left, right), (right, left)] {
            bench.send(from, &round.to_le_bytes());
            assert_eq!(bench.receive(to, 1), [round.to_le_bytes()]);
        }
    }
    let after = bench.link(left).work;
    assert_eq!((after.requests - before.requests, after.signalled - before.signalled), (320, 20));
}

#[test]
fn burst_shares_packets_and_doorbells() {
    let _fabric = any_fabric(Kind::Roce);
    let (mut bench, left, right) = Bench::pair(&usual());
    bench.stop_health_checks();
    for (len, count, most_requests) in [(8, 3200, 32), (8000, 320, 320)] {
        let before = bench.link(left).work;
        (0..count).for_each(|_| bench.send(left, &vec![7; len]));
        assert!(bench.receive(right, count) == vec![vec![7; len]; count]);
        let after = bench.link(left).work;
        let requests = after.requests - before.requests;
        assert!(requests <= most_requests, "{after:?}");
        assert!(after.signalled - before.signalled <= requests.div_ceil(16), "{after:?}");
        assert!(after.doorbells - before.doorbells < requests, "{after:?}");
    }
}

#[test]
fn repeated_long_message_needs_no_registration_but_on_iwarp() {
    let _fabric = any_fabric(Kind::Roce);
    let (mut bench, left, right) = Bench::pair(&usual());
    bench.stop_health_checks();
    let again = u64::from(bench.is_iwarp(left));
    let (from, mut into) = (pattern(300_000), vec![0; 300_000]);
    // A change to the address space by another test's thread makes a look-up pass the cache by.
    let mut rounds = (0..20).map(|_| {
        into.fill(0);
        let before = [left, right].map(|end| bench.link(end).work);
        assert_eq!(bench.transfer([left, right], &[&from], 0, &[into[..].as_mut().into()]), Some(true));
        assert!(into == from);
        bench.link(left).flush();
        let after = [left, right].map(|end| bench.link(end).work);
        [0, 1].map(|side| {
            (
                after[side].registrations - before[side].registrations,
                after[side].requests - before[side].requests,
            )
        })
    });
    assert_eq!(rounds.next(), Some([(1, 1), (1, 2)]));
    assert!(rounds.any(|work| work == [(again, 1), (again, 2)]));
}

#[test]
fn fetch_joins_parts_that_are_cut_differently() {
    for (kind, connect) in [(Kind::Roce, VerbsConnect::Auto), (Kind::Iwarp, VerbsConnect::Rdmacm)] {
        let _fabric = any_fabric(kind);
        let (mut bench, left, right) = Bench::pair(&Settings { connect, ..usual() });
        let (from, mut into) = (pattern(1_500_000), vec![0; 1_400_000]);
        let (first, second) = into.split_at_mut(70_001);
        let parts = [&from[..9], &from[9..200_000], &[], &from[200_000..]];
        assert_eq!(bench.transfer([left, right], &parts, 13, &[first.into(), second.into()]), Some(true));
        assert!(into == from[13..1_400_013]);
        assert_eq!(bench.transfer([left, right], &parts, 100_001, &[into[..].as_mut().into()]), None);
    }
}

#[test]
fn second_rail_takes_the_other_port_and_fetches_what_the_first_exposed() {
    let _fabric = any_fabric(Kind::Roce).map(drop).map(|()| Fabric::new(vec![Adapter::of(Kind::Roce); 2]));
    let (mut bench, left, _) = Bench::pair(&usual());
    bench.rail = 1;
    let [second_left, second_right] = bench.join(0, 1);
    assert_ne!(bench.route(left).split(' ').next(), bench.route(second_left).split(' ').next());
    let (from, mut into) = (pattern(300_000), vec![0; 300_000]);
    assert_eq!(bench.transfer([left, second_right], &[&from], 0, &[into[..].as_mut().into()]), Some(true));
    assert!(into == from);
}

#[test]
fn long_list_is_exposed_on_fewer_rails_or_left_to_frames() {
    let _fabric = any_fabric(Kind::Roce).map(drop).map(|()| Fabric::new(vec![Adapter::of(Kind::Roce); 2]));
    let (mut bench, left, right) = Bench::pair(&usual());
    bench.rail = 1;
    let [_, second_right] = bench.join(0, 1);
    let from = pattern(12 * 60_000);
    for (parts, fetcher, is_fetched) in
        [(5, second_right, true), (6, second_right, false), (11, right, true), (12, right, false)]
    {
        let (list, mut into) = (Vec::from_iter(from.chunks(60_000).take(parts)), vec![0; parts * 60_000]);
        let outcome = bench.transfer([left, fetcher], &list, 0, &[into[..].as_mut().into()]);
        assert_eq!((outcome, from.starts_with(&into)), (is_fetched.then_some(true), is_fetched), "{parts}");
    }
}

#[test]
fn read_only_memory_can_be_fetched() {
    static CONSTANT: [u8; 300_000] = [9; 300_000];
    let _fabric = any_fabric(Kind::Roce);
    let (mut bench, left, right) = Bench::pair(&usual());
    let mut into = vec![0; CONSTANT.len()];
    assert_eq!(bench.transfer([left, right], &[&CONSTANT], 0, &[into[..].as_mut().into()]), Some(true));
    assert!(into == CONSTANT);
}

#[test]
fn puts_and_gets_of_each_size_are_native() {
    for (kind, connect) in [(Kind::Roce, VerbsConnect::Auto), (Kind::Iwarp, VerbsConnect::Rdmacm)] {
        let _fabric = any_fabric(kind);
        let (mut bench, left, right) = Bench::pair(&Settings { connect, ..usual() });
        let region = bench.share([right, left], 7, 1 << 19, Rights::ALL, false);
        for len in [1, 200, 8320, 8321, 300_000] {
            let (from, mut into) = (pattern(len + len % 7).split_off(len % 7), vec![0; len]);
            assert_eq!(bench.access(left, 7, 1003, Access::Put(from[..].into())), Some(true));
            assert!(region.span().get(3, len).unwrap().to_vec() == from, "{len}");
            // On iWARP a get needs a registration of its own, and frames are quicker for a short one.
            let is_native = len > 1 << 18 || !bench.is_iwarp(left);
            assert_eq!(
                bench.access(left, 7, 1003, Access::Get(into[..].as_mut().into())),
                is_native.then_some(true)
            );
            assert_eq!(into == from, is_native, "{len}");
        }
    }
}

#[test]
fn atomics_are_native_only_where_the_region_opts_in() {
    let _fabric = any_fabric(Kind::Roce);
    let (mut bench, left, right) = Bench::pair(&usual());
    bench.share([right, left], 1, 64, Rights::ALL, false);
    let is_iwarp = bench.is_iwarp(left);
    let rights = if is_iwarp { Rights::ALL } else { Rights::ATOMIC };
    let region = bench.share([right, left], 2, 64, rights, true);
    let mut atomic = |key, offset, operands: &[u64]| {
        let mut seen = [0xff; 8];
        let what = match (operands, seen[..].as_mut().into()) {
            (&[expected, new], old) => Access::CompareSwap { expected, new, old },
            (_, old) => Access::FetchAdd { add: operands[0], old },
        };
        bench.access(left, key, offset, what).map(|ok| (ok, u64::from_ne_bytes(seen)))
    };
    assert_eq!([atomic(1, 1008, &[5]), atomic(2, 1004, &[5])], [None; 2]);
    let outcomes = [&[5][..], &[4, 77], &[5, 99], &[1]].map(|operands| atomic(2, 1008, operands));
    assert_eq!(outcomes, [0, 5, 5, 99].map(|old| (!is_iwarp).then_some((true, old))));
    assert_eq!(region.span().get(8, 8).unwrap().to_vec(), if is_iwarp { 0 } else { 100_u64 }.to_ne_bytes());
}

#[test]
fn access_that_the_region_forbids_is_declined_and_harms_nothing() {
    let _fabric = any_fabric(Kind::Roce);
    let (mut bench, left, right) = Bench::pair(&usual());
    bench.share([right, left], 1, 64, Rights::WRITE, false);
    let put =
        |bench: &mut Bench, key, offset| bench.access(left, key, offset, Access::Put(b"12345678"[..].into()));
    for (key, offset) in [(2, 1000), (1, 999), (1, 1057), (1, u64::MAX)] {
        assert_eq!(put(&mut bench, key, offset), None);
    }
    assert_eq!(bench.access(left, 1, 1000, Access::Get([0; 8][..].as_mut().into())), None);
    assert_eq!(put(&mut bench, 1, 1056), Some(true));
    bench.link(right).unshare(1);
    bench.assert_carries([left, right]);
    assert_eq!(put(&mut bench, 1, 1056), None);
}

#[test]
fn put_that_races_a_revocation_writes_nothing_and_says_why() {
    let _fabric = any_fabric(Kind::Roce);
    let (mut bench, left, right) = Bench::pair(&usual());
    let region = bench.share([right, left], 1, 8, Rights::WRITE, false);
    bench.link(right).unshare(1);
    assert_eq!(bench.access(left, 1, 1000, Access::Put(b"12345678"[..].into())), Some(false));
    assert_eq!(region.span().to_vec(), [0; 8]);
    let reason = bench.death(left);
    let status = if reason.contains("iWARP") { "Flushed" } else { "remote access error" };
    assert!([":1 ", status, "revoked"].iter().all(|words| reason.contains(words)), "{reason}");
    bench.death(right);
}

#[test]
fn many_senders_flood_one_receiver() {
    let _fabric = any_fabric(Kind::Roce);
    let mut bench = Bench::new(vec![usual(); 13]);
    let paths: Vec<_> = (1..13).map(|sender| bench.join(sender, 0)).collect();
    for round in 0..60 {
        paths.iter().for_each(|[from, _]| bench.send(*from, &[[from.0 as u8, round]; 2100].concat()));
    }
    let arrivals = bench.receive(paths[0][1], 12 * 60);
    for sender in 1..13 {
        assert!(
            arrivals.iter().filter(|payload| payload[0] == sender).map(|payload| payload[4199]).eq(0..60)
        );
    }
}

#[test]
fn last_frames_arrive_and_closed_paths_give_everything_back() {
    for (kind, connect) in [(Kind::Roce, VerbsConnect::Auto), (Kind::Iwarp, VerbsConnect::Rdmacm)] {
        let _fabric = any_fabric(kind);
        let mut bench = Bench::new(vec![Settings { connect, ..usual() }; 2]);
        // Far more windows than the double's receive queue holds.
        for _ in 0..if _fabric.is_some() { 200 } else { 20 } {
            let [left, right] = bench.join(0, 1);
            (0..3).for_each(|_| bench.send(left, &[1; 6000]));
            bench.link(left).close(left.1);
            bench.death(right);
            assert_eq!(bench.nodes[1].sink.arrivals.drain(..).count(), 3);
            bench.link(right).close(right.1);
        }
        bench.until(|bench| bench.nodes.iter().all(|node| node.link.paths.is_empty()).then_some(()));
        for (_, rail) in bench.nodes.iter().flat_map(|node| &node.link.rails) {
            assert_eq!(rail.transmitter.free_buffers(), rail.sizes.send_buffers as usize);
            assert!(rail.transmitter.senders.is_empty() && rail.operations.is_empty());
        }
    }
}

#[test]
fn buffers_prefer_the_node_that_is_named_and_do_without_one_that_is_absent() {
    assert_eq!(super::super::memory::map_on_node(1 << 16, Some(63)).unwrap().addresses().len(), 1 << 16);
    // A container may forbid `mbind`. The guest of `cargo xtask vm-test` does not.
    if std::env::var_os("WEFTLINE_TEST_RDMA").is_none() {
        return;
    }
    let mapping = super::super::memory::map_on_node(1 << 16, Some(0)).unwrap();
    let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
    assert!(maps.contains(&format!("{:x} prefer:0", mapping.addresses().start)), "{maps}");
}

#[test]
fn junk_in_the_set_up_ends_that_path_alone() {
    let _fabric = any_fabric(Kind::Roce);
    let (mut bench, left, right) = Bench::pair(&usual());
    let unknown_port_address = [&[2][..], &[0; 60]].concat();
    let junk: [(&[u8], _); 4] = [
        (b"", "malformed"),
        (b"\x07", "out of turn"),
        (&unknown_port_address, "malformed"),
        (b"\x08a\x1b[b", "the peer reports: a [b"),
    ];
    for (bytes, expected) in junk {
        let [caller, end] = bench.dial(0, 1);
        bench.link(caller).paths[caller.1.slot()].control.as_mut().unwrap().send(bytes).unwrap();
        assert!(bench.death(end).contains(expected), "{}", bench.death(end));
    }
    assert_eq!(bench.link(right).paths[right.1.slot()].stage, Stage::Up);
    bench.assert_carries([left, right]);
}
