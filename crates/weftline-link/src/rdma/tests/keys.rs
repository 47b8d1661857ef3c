//! What the keys that peers could hold open, on the double, which knows every key.

use std::ops::Range;

use super::super::verbs::double::{Adapter, Fabric, Kind, world};
use super::super::verbs::ib::sys;
use super::super::{OnDemand, Settings};
use super::bench::{Bench, any_fabric, pattern, usual};
use crate::{Access, Direct, Fetch, Link, Rights};

const LEN: usize = 300_000;

/// All that is open to peers, but for each rail's table of stamps and page of results.
fn open_to_peers() -> Vec<Range<usize>> {
    let remote = sys::ACCESS_REMOTE_READ | sys::ACCESS_REMOTE_WRITE;
    let is_open = |range: &Range<usize>, access| access & remote != 0 && range.len() > 4096;
    world(|world| {
        world.regions.values().filter(|it| is_open(&it.range, it.access)).map(|it| it.range.clone()).collect()
    })
}

fn addresses(bytes: &[u8]) -> Range<usize> {
    bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len()
}

fn adapters() -> [Adapter; 3] {
    [
        Adapter::of(Kind::Roce),
        Adapter { has_windows: false, ..Adapter::of(Kind::Roce) },
        Adapter::of(Kind::Iwarp),
    ]
}

#[test]
fn message_is_open_byte_for_byte_and_only_while_it_is_exposed() {
    for adapter in adapters() {
        let _fabric = Fabric::new(vec![adapter.clone()]);
        let (mut bench, left, right) = Bench::pair(&usual());
        let (around, mut into) = (pattern(LEN + 200), vec![0; LEN]);
        let message = &around[100..][..LEN];
        // SAFETY: nothing fetches it.
        let exposure = unsafe { bench.link(left).expose(left.1, &[message.into()], &mut Vec::new()) };
        assert_eq!(open_to_peers(), [addresses(message)], "{adapter:?}");
        bench.link(left).retract(exposure.unwrap());
        assert_eq!(bench.transfer([left, right], &[message], 0, &[into[..].as_mut().into()]), Some(true));
        assert!(into == message);
        assert!(open_to_peers().is_empty(), "{adapter:?}");
    }
}

#[test]
fn get_leaves_nothing_of_ours_open() {
    for adapter in adapters() {
        let _fabric = Fabric::new(vec![adapter]);
        let (mut bench, left, right) = Bench::pair(&usual());
        let region = bench.share([right, left], 1, LEN, Rights::READ, false);
        let mut into = vec![1; LEN];
        assert_eq!(bench.access(left, 1, 1000, Access::Get(into[..].as_mut().into())), Some(true));
        assert_eq!(Vec::from_iter(open_to_peers().iter().map(|open| open.start)), [region.as_ptr().addr()]);
    }
}

#[test]
fn retracted_ticket_is_declined_and_its_path_goes_on() {
    let _fabric = any_fabric(Kind::Roce);
    let (mut bench, left, right) = Bench::pair(&usual());
    let (from, mut into, mut ticket) = (pattern(LEN), vec![0; LEN], Vec::new());
    // SAFETY: it is retracted at once.
    let exposure = unsafe { bench.link(left).expose(left.1, &[from[..].into()], &mut ticket) };
    bench.link(left).retract(exposure.unwrap());
    bench.assert_carries([left, right]);
    let fetch =
        Fetch { ticket: &ticket, offset: 0, total: LEN as u64, into: &[into[..].as_mut().into()], token: 0 };
    // SAFETY: it does not start.
    assert_eq!(unsafe { bench.link(right).fetch(right.1, fetch) }, Direct::Declined);
    bench.assert_carries([left, right]);
}

#[test]
fn read_only_memory_is_paged_in_for_reading_alone() {
    static CONSTANT: [u8; LEN] = [9; LEN];
    let _fabric = Fabric::new(vec![Adapter { has_on_demand_paging: true, ..Adapter::of(Kind::Roce) }]);
    let (mut bench, left, right) = Bench::pair(&Settings { on_demand: OnDemand::Always, ..usual() });
    let region = bench.share([right, left], 1, LEN, Rights::ALL, false);
    assert_eq!(bench.access(left, 1, 1000, Access::Put(CONSTANT[..].into())), Some(true));
    assert_eq!(bench.transfer([left, right], &[&CONSTANT], 0, &[region]), Some(true));
}

#[test]
fn ordering_is_relaxed_except_where_peers_write() {
    let _fabric = Fabric::new(vec![Adapter::of(Kind::Roce)]);
    let (mut bench, left, right) = Bench::pair(&usual());
    let region = bench.share([right, left], 1, LEN, Rights::ALL, false);
    let (from, mut into) = (pattern(LEN), vec![0; LEN]);
    assert_eq!(bench.transfer([left, right], &[&from], 0, &[into[..].as_mut().into()]), Some(true));
    let strict = world(|world| {
        let long = world.regions.values().filter(|region| region.range.len() >= LEN / 2);
        Vec::from_iter(
            long.filter(|it| it.access & sys::ACCESS_RELAXED_ORDERING == 0).map(|it| it.range.start),
        )
    });
    assert_eq!(strict, [region.as_ptr().addr()]);
}
