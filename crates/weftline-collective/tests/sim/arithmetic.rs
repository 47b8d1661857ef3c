//! Each type and reduction, in each way that an all-reduce can take.

use half::{bf16, f16};
use weftline_collective::{Call, Datatype, Job, Kind, Reduction, Sizes};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{block, network, placements};

/// Every rank's result, which must be the same bits. The vectors lie at odd addresses.
fn all_reduce<T: FromBytes + IntoBytes + Immutable>(
    (hosts, sizes): (&[usize], Sizes),
    (datatype, reduction): (Datatype, Reduction),
    vectors: impl Iterator<Item = Vec<T>>,
) -> Vec<T> {
    let mut vectors = Vec::from_iter(vectors.map(|values| [&[0], values.as_bytes()].concat()));
    let call = Call::new(Kind::AllReduce, datatype, reduction, 0);
    let blocks = vectors.iter_mut().map(|bytes| block(&mut bytes[1..]));
    network::run(
        hosts,
        sizes,
        &mut Vec::from_iter(blocks.map(|it| Job { call, inputs: vec![it], outputs: vec![it] })),
    );
    assert!(vectors.iter().all(|bytes| *bytes == vectors[0]), "{call} differs between ranks");
    vectors[0][1..].chunks(size_of::<T>()).map(|bytes| T::read_from_bytes(bytes).unwrap()).collect()
}

fn ways(size: usize) -> impl Iterator<Item = (Vec<usize>, Sizes)> {
    let sizes = [Sizes { short: 1 << 20, piece: 64 }, Sizes { short: 0, piece: 2048 }];
    placements(size).into_iter().flat_map(move |hosts| sizes.map(|sizes| (hosts.clone(), sizes)))
}

/// Small whole numbers, whose results every type holds exactly.
fn check<T: FromBytes + IntoBytes + Immutable + PartialEq>(
    datatype: Datatype,
    is_signed: bool,
    of: fn(f64) -> T,
) {
    const COUNT: usize = 403;
    let value = |rank: usize, at: usize| ((rank * 7 + at * (rank + 3) / 5) % 4) as i64 - i64::from(is_signed);
    for (hosts, sizes) in ways(4) {
        for &reduction in Reduction::ALL.iter().filter(|&&it| datatype.allows(it)) {
            let apply = |a: i64, b: i64| match reduction {
                Reduction::Sum | Reduction::Average => a + b,
                Reduction::Product => a * b,
                Reduction::Min => a.min(b),
                Reduction::Max => a.max(b),
                Reduction::And => a & b,
                Reduction::Or => a | b,
                Reduction::Xor => a ^ b,
            };
            let divisor = if reduction == Reduction::Average { 4.0 } else { 1.0 };
            let expected = (0..COUNT).map(|at| (0..4).map(|rank| value(rank, at)).reduce(apply).unwrap());
            let vectors = (0..4).map(|rank| (0..COUNT).map(|at| of(value(rank, at) as f64)).collect());
            let got = all_reduce((&hosts, sizes), (datatype, reduction), vectors);
            assert!(
                expected.map(|it| of(it as f64 / divisor)).eq(got),
                "{datatype:?} {reduction:?} {hosts:?}"
            );
        }
    }
}

#[test]
fn every_type_has_every_reduction() {
    check(Datatype::U8, false, |it| it as u8);
    check(Datatype::U16, false, |it| it as u16);
    check(Datatype::U32, false, |it| it as u32);
    check(Datatype::U64, false, |it| it as u64);
    check(Datatype::I8, true, |it| it as i8);
    check(Datatype::I16, true, |it| it as i16);
    check(Datatype::I32, true, |it| it as i32);
    check(Datatype::I64, true, |it| it as i64);
    check(Datatype::F16, true, f16::from_f64);
    check(Datatype::Bf16, true, bf16::from_f64);
    check(Datatype::F32, true, |it| it as f32);
    check(Datatype::F64, true, |it| it);
    check(Datatype::Complex64, true, |it| [it as f32, 0.0]);
    check(Datatype::Complex128, true, |it| [it, 0.0]);
}

#[test]
fn truths_complex_numbers_and_nans_combine_as_such() {
    for (hosts, sizes) in ways(2) {
        let truths = |reduction| {
            all_reduce(
                (&hosts, sizes),
                (Datatype::Bool, reduction),
                [vec![0u8, 0, 2, 255], vec![0, 1, 0, 1]].into_iter(),
            )
        };
        assert_eq!(
            [Reduction::Sum, Reduction::Min, Reduction::Xor].map(truths),
            [[0, 1, 1, 1], [0, 0, 0, 1], [0, 1, 1, 0]]
        );
        let factors = [vec![[1.0f32, 2.0]], vec![[3.0, 4.0]]].into_iter();
        assert_eq!(
            all_reduce((&hosts, sizes), (Datatype::Complex64, Reduction::Product), factors),
            [[-5.0, 10.0]]
        );
        for reduction in [Reduction::Min, Reduction::Max] {
            let vectors = [vec![f32::NAN, 1.0], vec![1.0, f32::NAN]].into_iter();
            assert!(
                all_reduce((&hosts, sizes), (Datatype::F32, reduction), vectors).iter().all(|it| it.is_nan())
            );
        }
    }
}

#[test]
fn half_precision_is_rounded_once() {
    for (size, (hosts, sizes)) in
        [3, 4, 12].into_iter().flat_map(|size| ways(size).map(move |way| (size, way)))
    {
        // In its own precision, each one would be lost beside the 256, and the sum below would overflow.
        let vectors = (0..size).map(|rank| {
            (0..200).map(|at| bf16::from_f32(if at % size == rank { 256.0 } else { 1.0 })).collect()
        });
        let sums = all_reduce((&hosts, sizes), (Datatype::Bf16, Reduction::Sum), vectors);
        assert_eq!(sums, [bf16::from_f32(255.0 + size as f32); 200]);
        let vectors = (0..size).map(|_| vec![f16::MAX; 200]);
        assert_eq!(
            all_reduce((&hosts, sizes), (Datatype::F16, Reduction::Average), vectors),
            [f16::MAX; 200]
        );
    }
}

#[test]
fn sums_that_depend_on_their_order_are_the_same_on_every_rank() {
    for (hosts, sizes) in [3, 4, 6, 11].into_iter().flat_map(ways) {
        let value =
            |rank: usize, at: usize| ((rank * 31 + at) as f32).sin() * 10f32.powi((rank + at) as i32 % 7);
        let vectors = (0..hosts.len()).map(|rank| (0..300).map(|at| value(rank, at)).collect());
        let sums = all_reduce((&hosts, sizes), (Datatype::F32, Reduction::Sum), vectors);
        let exact = |at| (0..hosts.len()).map(|rank| f64::from(value(rank, at))).sum::<f64>();
        assert!(sums.iter().enumerate().all(|(at, &sum)| (f64::from(sum) - exact(at)).abs() < 2.0));
    }
}
