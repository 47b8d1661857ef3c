//! The schedules against a naive model, and against the least that any schedule needs. `--nocapture` prints their costs.

mod arithmetic;
mod network;

use network::Cost;
use weftline_collective::{Block, Call, Datatype, Job, Kind, Reduction, Side, Sizes};

/// Small, so that a few hundred bytes take every way.
const SIZES: Sizes = Sizes { short: 128, piece: 64 };

fn block<T>(values: &mut [T]) -> Block {
    Block { start: values.as_mut_ptr().expose_provenance(), len: size_of_val(values) }
}

#[derive(Clone, Copy, Debug)]
struct Case {
    kind: Kind,
    root: usize,
    /// The elements of a block, or the most if they are uneven.
    count: usize,
    is_uneven: bool,
    is_in_place: bool,
}

impl Case {
    /// The elements that one rank gives for another.
    fn given(self, from: usize, to: usize) -> Vec<u32> {
        let (owner, to) = match self.kind {
            Kind::Gather | Kind::AllGather => (from, 0),
            Kind::Scatter | Kind::ReduceScatter => (to, to),
            Kind::AllToAll => (from + if self.is_in_place { to } else { 2 * to }, to),
            _ => (1, 0),
        };
        let count = if self.is_uneven { self.count * (owner % 3) / 2 } else { self.count };
        (0..count).map(|at| (((from << 11 ^ to) << 10 ^ at) as u32).wrapping_mul(0x9e37_79b9)).collect()
    }

    fn inputs(self, rank: usize, size: usize) -> Vec<Vec<u32>> {
        match self.kind.sides(rank == self.root)[0] {
            Side::None => Vec::new(),
            Side::One => vec![self.given(rank, rank)],
            Side::Each => (0..size).map(|to| self.given(rank, to)).collect(),
        }
    }

    fn outputs(self, rank: usize, size: usize) -> Vec<Vec<u32>> {
        let each = (0..size).map(|from| self.given(from, rank));
        let add = |sum: Vec<u32>, more| sum.into_iter().zip(more).map(|(a, b)| a.wrapping_add(b)).collect();
        match self.kind.sides(rank == self.root)[1] {
            Side::None => Vec::new(),
            Side::One if self.kind.reduces() => Vec::from_iter(each.reduce(add)),
            Side::One => vec![self.given(self.root, rank)],
            Side::Each => each.collect(),
        }
    }

    fn check(self, hosts: &[usize], sizes: Sizes) -> Cost {
        let size = hosts.len();
        let call = Call::new(self.kind, Datatype::U32, Reduction::Sum, self.root as u32);
        let mut inputs = Vec::from_iter((0..size).map(|rank| self.inputs(rank, size)));
        let expected = Vec::from_iter((0..size).map(|rank| self.outputs(rank, size)));
        let mut outputs = expected.clone();
        outputs.iter_mut().flatten().for_each(|values| values.fill(0xdead));
        let mut jobs = Vec::from_iter((0..size).map(|rank| {
            let blocks =
                |lists: &mut [Vec<u32>]| Vec::from_iter(lists.iter_mut().map(|values| block(values)));
            let mut job =
                Job { call, inputs: blocks(&mut inputs[rank]), outputs: blocks(&mut outputs[rank]) };
            let pairs = match (job.inputs.len(), job.outputs.len()) {
                (0, _) | (_, 0) => Vec::new(),
                _ if !self.is_in_place => Vec::new(),
                (given, taken) if given == taken => Vec::from_iter((0..given).map(|at| (at, at))),
                (given, taken) => vec![(rank.min(given - 1), rank.min(taken - 1))],
            };
            for (input, output) in pairs {
                let (from, to) = (job.inputs[input], job.outputs[output]);
                // SAFETY: both are of the vectors above, and as long as each other.
                unsafe { to.as_ptr().copy_from(from.as_ptr(), from.len) };
                job.inputs[input] = to;
            }
            job
        }));
        let cost = network::run(hosts, sizes, &mut jobs);
        assert!(outputs == expected, "{self:?} is wrong on {hosts:?}");
        assert!((0..size).all(|rank| inputs[rank] == self.inputs(rank, size)), "{self:?} changed its input");
        cost
    }
}

/// One host, a host each, hosts of equal size in two orders, and hosts of unequal size.
fn placements(size: usize) -> [Vec<usize>; 5] {
    let each = (2..=size).find(|&it| size.is_multiple_of(it)).unwrap_or(1);
    let hosts: [&dyn Fn(usize) -> usize; 5] =
        [&|_| 0, &|rank| rank, &|rank| rank / each, &|rank| rank % each, &|rank| rank.isqrt()];
    hosts.map(|host| (0..size).map(host).collect())
}

#[test]
fn every_collective_matches_the_model_on_small_groups() {
    for hosts in (1..=13).chain([18, 35]).flat_map(placements) {
        for (&kind, count) in Kind::ALL.iter().flat_map(|kind| [0, 1, 5, 33, 150].map(|count| (kind, count)))
        {
            for way in 0..if hosts.len() > 13 { 1 } else { 4 } {
                let (is_uneven, is_in_place) = (way & 1 == 0, way & 2 == 0);
                Case { kind, root: (count + way) % hosts.len(), count, is_uneven, is_in_place }
                    .check(&hosts, SIZES);
            }
        }
    }
}

#[test]
fn short_collectives_take_few_trips_on_up_to_1024_ranks() {
    println!("{:16}{:>7}{:>7}{:>7}{:>7}", "short", "ranks", "hosts", "trips", "log2");
    for (size, each) in [(64, 64), (100, 1), (257, 8), (1024, 8)] {
        let hosts = Vec::from_iter((0..size).map(|rank| rank / each));
        let least = usize::next_power_of_two(size).ilog2() as usize;
        for &kind in Kind::ALL.iter().filter(|&&kind| kind != Kind::AllToAll || size <= 257) {
            let case = Case { kind, root: size / 3, count: 1, is_uneven: false, is_in_place: false };
            let Cost { trips, .. } = case.check(&hosts, Sizes { short: 8 << 10, piece: 64 << 10 });
            println!("{:16}{size:7}{:7}{trips:7}{least:7}", kind.name(), size.div_ceil(each));
            // One with a root has a barrier beside its data. All-to-all trades with a few peers at a time.
            let most = match kind {
                Kind::AllToAll => size / 8,
                Kind::Broadcast => 2 * least + 4,
                _ => least + 2,
            };
            assert!(trips <= most, "{kind:?} took {trips} trips on {size} ranks");
        }
    }
}

#[test]
fn long_collectives_move_the_fewest_bytes_and_cross_between_hosts_once() {
    println!(
        "{:16}{:>7}{:>7}{:>9}{:>9}{:>9}{:>9}",
        "long", "ranks", "hosts", "bytes", "least", "far", "least"
    );
    for (size, each) in [(2, 1), (7, 7), (24, 4), (128, 8), (1024, 8)] {
        let (hosts, host_count) = (Vec::from_iter((0..size).map(|rank| rank / each)), size / each);
        // The whole vector has a line for each rank.
        let (bytes, count) = (64 * size, 16);
        let share = |among: usize| bytes / among * (among - 1);
        for (kind, count, least, least_far) in [
            (Kind::AllReduce, count * size, 2 * share(size), 2 * share(host_count)),
            (Kind::ReduceScatter, count, share(size), share(host_count)),
            (Kind::AllGather, count, share(size), share(host_count)),
        ] {
            let mut vectors = vec![vec![1u32; bytes / 4]; size];
            let mut jobs = Vec::from_iter(vectors.iter_mut().enumerate().map(|(rank, values)| {
                let (whole, call) = (block(values), Call::new(kind, Datatype::U32, Reduction::Sum, 0));
                let each =
                    Vec::from_iter((0..whole.len).step_by(4 * count).map(|at| whole.part(at, 4 * count)));
                let own = vec![each[rank % each.len()]];
                let (inputs, outputs) = if kind == Kind::AllGather { (own, each) } else { (each, own) };
                Job { call, inputs, outputs }
            }));
            let Cost { sent_bytes, far_bytes, .. } =
                network::run(&hosts, Sizes { short: 64, piece: 64 }, &mut jobs);
            println!(
                "{:16}{size:7}{host_count:7}{sent_bytes:9}{least:9}{far_bytes:9}{least_far:9}",
                kind.name()
            );
            assert_eq!((sent_bytes, far_bytes), (least, least_far), "{kind:?} on {size} ranks");
            let sum = if kind.reduces() { size as u32 } else { 1 };
            let is_right = |(rank, values): (usize, &Vec<u32>)| match kind {
                Kind::ReduceScatter => values[rank * count..][..count] == [sum; 16],
                _ => values.iter().all(|&value| value == sum),
            };
            assert!(vectors.iter().enumerate().all(is_right));
        }
    }
    let case = Case { kind: Kind::Broadcast, root: 5, count: 1000, is_uneven: false, is_in_place: true };
    assert_eq!(case.check(&Vec::from_iter((0..24).map(|rank| rank / 4)), SIZES).far_bytes, 4000);
}
