//! Brief packets, and their budgets.

use super::super::verbs::double::{Adapter, Fabric, Kind};
use super::super::{Settings, VerbsConnect};
use super::bench::{Bench, End, any_fabric, pattern, usual};
use crate::conformance::Arrival;
use crate::{Driver, Head, Link, Sink, packet};

/// Sends a number, and takes it as a blocking receive would. Returns whether both steps were brief.
fn pass(bench: &mut Bench, [from, to]: [End; 2], number: u64, kept: &mut Vec<u64>) -> bool {
    let (head, payload) = (Head { code: 7, words: &[number] }, number.to_le_bytes());
    let was_brief = bench.link(from).send_brief(from.1, (head, payload[..].into()), Some(kept));
    if !was_brief {
        bench.until(|bench| bench.link(from).send(from.1, head, payload[..].into(), false).then_some(()));
        bench.link(from).flush();
    }
    bench.link(to).await_brief(100_000);
    let taken = bench.link(to).take_brief(|path, head, got| Some((path, head.words.to_vec(), got.to_vec())));
    match &taken {
        Some(frame) => assert_eq!(*frame, (to.1, vec![number], payload.to_vec())),
        None => assert_eq!(bench.receive(to, 1), [payload]),
    }
    was_brief && taken.is_some()
}

#[test]
fn answers_are_brief_and_need_no_packets_of_credits() {
    for (kind, connect) in [(Kind::Roce, VerbsConnect::Auto), (Kind::Iwarp, VerbsConnect::Rdmacm)] {
        let adapter = Adapter { max_inline: 96, ..Adapter::of(kind) };
        let _fabric = any_fabric(kind).map(drop).map(|()| Fabric::new(vec![adapter]));
        let (mut bench, left, right) = Bench::pair(&Settings { connect, ..usual() });
        bench.stop_health_checks();
        let (before, mut kept, mut briefs) = (bench.link(left).work, Vec::with_capacity(8000), 0);
        for number in 0..2000 {
            let ends = if number % 2 == 0 { [left, right] } else { [right, left] };
            briefs += usize::from(pass(&mut bench, ends, number, &mut kept));
        }
        bench.step();
        let after = bench.link(left).work;
        assert!((1000..1005).contains(&(after.requests - before.requests)), "{after:?}");
        assert!((20..=63).contains(&(after.signalled - before.signalled)), "{after:?}");
        // Polls must have their turns.
        assert!((1950..2000).contains(&briefs), "{briefs}");
        let (head, payload, words) = packet::first(&kept[kept.len() - 4..]).unwrap();
        assert_eq!((head.code, payload.to_vec(), words), (7, head.words[0].to_le_bytes().to_vec(), 4));
    }
}

#[test]
fn budgets_pass_from_path_to_path_and_one_way_traffic_gets_its_credits() {
    let _fabric = any_fabric(Kind::Roce);
    let mut bench = Bench::new([usual(), usual(), usual()]);
    let paths = [bench.join(0, 1), bench.join(0, 2)];
    let (mut kept, mut briefs) = (Vec::with_capacity(12_000), 0);
    for number in 0..3000 {
        // Runs of 1, 7 and 200 on each path, and in each direction.
        let run = number / [1, 7, 200][number / 1000];
        let [hub, leaf] = paths[run % 2];
        let ends = if run % 4 < 2 { [hub, leaf] } else { [leaf, hub] };
        // Or else it would be a burst.
        assert!(bench.link(ends[0]).take_brief(|_, _, _| Some(())).is_none());
        briefs += usize::from(pass(&mut bench, ends, number as u64, &mut kept));
    }
    assert!(briefs > 2000, "{briefs}");
}

#[test]
fn path_that_closes_within_a_budget_gives_all_back() {
    let _fabric = any_fabric(Kind::Roce);
    let (mut bench, left, right) = Bench::pair(&usual());
    let mut kept = Vec::with_capacity(1000);
    for number in 0..50 {
        pass(&mut bench, [left, right], number, &mut kept);
        pass(&mut bench, [right, left], number, &mut kept);
    }
    for end in [left, right] {
        bench.link(end).close(end.1);
        assert!(!bench.link(end).send_brief(end.1, (Head { code: 7, words: &[1] }, [][..].into()), None));
    }
    bench.until(|bench| bench.nodes.iter().all(|node| node.link.paths.is_empty()).then_some(()));
    let mut rails = bench.nodes.iter().flat_map(|node| &node.link.rails);
    assert!(rails.all(|(_, rail)| !rail.transmitter.has_requests_in_flight()));
}

#[test]
fn frames_keep_their_order_however_they_are_taken() {
    let _fabric = any_fabric(Kind::Roce);
    let (mut bench, left, right) = Bench::pair(&usual());
    let (mut sent, mut taken_at_once) = ([vec![], vec![]], 0);
    let mut state = 1_u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (state >> 40) as usize % bound
    };
    for number in 0..3000 {
        let side = below(2);
        let (end, node) = ([left, right][side], &mut bench.nodes[side]);
        match below(8) {
            0..3 => {
                let (words, payload) = (vec![number; below(4)], pattern(below(230)));
                if node.link.send(end.1, Head { code: 7, words: &words }, payload[..].into(), false) {
                    sent[side].push((words, payload));
                }
            }
            3 => _ = node.link.poll(&mut node.sink),
            // One in four is declined.
            choice => {
                let taken = node.link.take_brief(|path, head, payload| {
                    (choice > 4).then(|| node.sink.frame(path, head, payload))
                });
                taken_at_once += usize::from(taken.is_some());
            }
        }
    }
    for side in 0..2 {
        let sent = &sent[1 - side];
        bench.until(|bench| (bench.nodes[side].sink.arrivals.len() >= sent.len()).then_some(()));
        let frames = bench.nodes[side].sink.arrivals.drain(..).map(|arrival| match arrival {
            Arrival::Frame { words, payload, .. } => (words, payload),
            _ => panic!("bulk"),
        });
        assert!(frames.eq(sent.iter().cloned()));
    }
    assert!(taken_at_once > 20, "{taken_at_once}");
}
