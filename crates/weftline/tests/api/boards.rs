//! Short collectives of one host's few ranks, which trade on a board in shared memory.

use std::thread::sleep;
use std::time::Duration;

use half::bf16;
use weftline::Wait;
use weftline::group::{Collective, Element, Group, Reduction};

use crate::groups::{Way, as_planned};
use crate::job::Plan;

/// The bytes of a reduction whose result hangs on the order of its additions.
fn reduced<T: Element>(group: &Group, reduction: Reduction, count: usize, make: fn(f32) -> T) -> Vec<u8> {
    let value = |at: usize| make(1.1f32.powi((at * 7 + group.rank() * 29) as i32 % 97));
    let mut values = Vec::from_iter((0..count).map(value));
    group.all_reduce(&mut values, reduction).unwrap();
    zerocopy::IntoBytes::as_bytes(&values[..]).to_vec()
}

fn gives_the_bits_that_messages_do(size: usize) {
    Way::Board.on_ranks(size, |board, _| {
        for (reduction, count) in
            [Reduction::Sum, Reduction::Average].into_iter().flat_map(|it| [1, 8, 9, 512].map(|n| (it, n)))
        {
            let fresh = board.split(Some(0), 0).unwrap().unwrap();
            let [ours, theirs] = [&board, &fresh].map(|group| {
                [
                    reduced(group, reduction, count, |it| it),
                    reduced(group, reduction, 2 * count, bf16::from_f32),
                ]
            });
            assert!(ours == theirs, "{reduction:?} of {count}");
        }
    });
}

#[test]
fn two_ranks_get_the_bits_that_messages_give() {
    gives_the_bits_that_messages_do(2);
}

#[test]
fn four_ranks_get_the_bits_that_messages_give() {
    gives_the_bits_that_messages_do(4);
}

/// If wake-ups were lost, each of these would wait for a tick, and the test would run out of patience.
#[test]
fn the_last_to_come_wakes_those_that_wait_or_have_left_a_handle() {
    Way::Board.on_ranks(3, |group, _| {
        for turn in 0..600usize {
            if turn % 3 == group.rank() {
                sleep(Duration::from_micros(turn as u64));
            }
            let (root, len) = (turn / 3 % 3, turn % 50);
            let mut values = vec![(turn + group.rank()) as u32; len];
            if turn / 9 % 3 == group.rank() {
                let handles =
                    [(); 2].map(|()| group.start_in_place(Collective::broadcast(root), values.clone()));
                values = handles.map(|handle| handle.unwrap().wait().unwrap())[1].clone();
            } else {
                (0..2).for_each(|_| group.broadcast(&mut values, root).unwrap());
            }
            assert_eq!(values, vec![(turn + root) as u32; len]);
        }
    });
}

#[test]
fn a_rank_that_was_disconnected_still_takes_part() {
    Way::Board.on_ranks(2, |group, job| {
        if job.rank == 0 {
            group.endpoint().disconnect(group.peer(1).unwrap());
        }
        job.meet();
        for late in [0, 1] {
            if late == job.rank {
                sleep(Duration::from_millis(20));
            }
            let mut sum = [job.rank as u8 + 1];
            group.all_reduce(&mut sum, Reduction::Sum).unwrap();
            assert_eq!(sum, [3]);
        }
    });
}

#[cfg(unix)]
#[test]
fn a_board_goes_with_its_group() {
    as_planned(Plan::of(2).links("shm"), |whole, _| {
        let whole = Way::Board.prepare(whole);
        let held = || {
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            crate::support::open_descriptors() + maps.matches("weftline-region").count()
        };
        let before = held();
        (0..20).for_each(|_| drop(Way::Board.prepare(whole.split(Some(0), 0).unwrap().unwrap())));
        // The last may be waiting for word that it has been revoked.
        assert!(held() <= before + 3, "{} and then {}", before, held());
    });
}
