//! Collectives between processes, and what becomes of them when ranks disagree, are late or die.

use std::thread::sleep;
use std::time::Duration;

use weftline::group::{Collective, Group, Kind, Meeting, Reduction};
use weftline::{Error, GroupFault, Rendezvous, SharedEndpoint, Wait};
use weftline_testkit::PATIENCE;

use crate::heap;
use crate::job::{Job, Plan};
use crate::support::{LONG, assert_says};

/// Runs `body` on each rank of a group, on each link. The first follower is rank 1.
fn on_ranks(size: usize, body: impl Fn(Group, &mut Job)) {
    as_planned(Plan::of(size), body);
}

pub fn as_planned(plan: Plan, body: impl Fn(Group, &mut Job)) {
    let run = |endpoint: SharedEndpoint, job: &mut Job| {
        let folder = (job.rank == 0).then(|| tempfile::tempdir().unwrap());
        let path = match &folder {
            Some(folder) => (job.tell(folder.path().display()), folder.path().into()).1,
            None => job.hear(),
        };
        let meeting = Meeting::new(job.rank, job.addresses.len()).unwrap().at(Rendezvous::Folder(path));
        body({ meeting }.key(b"key").join(&endpoint).unwrap(), job);
    };
    plan.share(run, run);
}

/// How a test's short collectives go.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Messages,
    Board,
}

impl Way {
    pub fn on_ranks(self, size: usize, body: impl Fn(Group, &mut Job)) {
        let plan = if self == Self::Board { Plan::of(size).links("shm") } else { Plan::of(size) };
        as_planned(plan, |group, job| body(self.prepare(group), job));
    }

    /// A group has its board once its data no longer counts as traffic.
    pub fn prepare(self, group: Group) -> Group {
        let sent = || group.endpoint().total_traffic().iter().map(|link| link.1.bytes_sent).sum::<u64>();
        let mut has_board = [u8::from(self == Self::Messages)];
        while has_board == [0] {
            let before = sent();
            group.all_reduce(&mut [0u8; 2000], Reduction::Sum).unwrap();
            has_board = [u8::from(sent() - before < 2000)];
            group.all_reduce(&mut has_board, Reduction::Min).unwrap();
        }
        group
    }
}

/// Makes a test for each way, of a function that takes one.
macro_rules! both_ways {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn by_messages() {
                super::$test(super::Way::Messages)
            }

            #[test]
            fn on_a_board() {
                super::$test(super::Way::Board)
            }
        }
    )*};
}

both_ways!(
    every_collective_is_right_at_lengths_that_take_each_way,
    threads_wait_for_one_groups_handles_beside_other_groups,
    ranks_that_disagree_all_get_an_error_that_names_both_calls,
    a_call_that_is_wrong_in_itself_is_refused_and_spoils_nothing,
    a_timeout_names_the_ranks_that_did_not_arrive,
    a_killed_rank_is_named_on_every_survivor_and_they_go_on,
    a_rank_that_leaves_or_aborts_fails_only_what_it_has_not_done,
    closing_the_endpoint_ends_a_wait_and_tells_the_others,
);

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(
    result: weftline::Result<T>,
    expected: GroupFault,
    named: &[usize],
    words: &[&str],
) {
    let Err(Error::Group { fault, ranks, reason, .. }) = result else { panic!("{result:?}") };
    assert_eq!((fault, &ranks[..]), (expected, named), "{reason}");
    assert!(words.iter().all(|words| reason.contains(words)), "{reason}");
}

fn values(from: usize, to: usize, count: usize) -> Vec<u32> {
    (0..count).map(|at| (at * 31 + from * 1000 + to) as u32).collect()
}

fn sums(size: usize, to: usize, count: usize) -> Vec<u32> {
    (0..count).map(|at| (size * (at * 31 + to) + 500 * size * (size - 1)) as u32).collect()
}

fn every_collective_is_right_at_lengths_that_take_each_way(way: Way) {
    way.on_ranks(3, |group, _| {
        let (rank, size) = (group.rank(), group.size());
        for (&kind, count) in
            Kind::ALL.iter().flat_map(|kind| [0, 3, 5000, 70_001].map(|count| (kind, count)))
        {
            let (root, counts) = (count % size, [count, 0, count / 2]);
            let each = |block: &dyn Fn(usize) -> Vec<u32>| Vec::from_iter((0..size).flat_map(block));
            let at_root = |values: Vec<u32>| if rank == root { values } else { Vec::new() };
            let (own, gathered) =
                (values(rank, 0, counts[rank]), each(&|from| values(from, 0, counts[from])));
            let shares = each(&|to| values(rank, to, counts[to]));
            let (input, expected) = match kind {
                Kind::Barrier => (vec![], vec![]),
                Kind::Broadcast => (at_root(values(root, 0, count)), values(root, 0, count)),
                Kind::Reduce => (values(rank, 0, count), at_root(sums(size, 0, count))),
                Kind::AllReduce => (values(rank, 0, count), sums(size, 0, count)),
                Kind::Gather => (own, at_root(gathered)),
                Kind::AllGather => (own, gathered),
                Kind::Scatter => (at_root(shares), values(root, rank, counts[rank])),
                Kind::ReduceScatter => (shares, sums(size, rank, counts[rank])),
                Kind::AllToAll => (shares, each(&|from| values(from, rank, counts[rank]))),
            };
            let (received, mut output) = ([counts[rank]; 3], vec![7; expected.len()]);
            let collective = Collective::new(kind, root, Reduction::Sum);
            let collective = collective
                .both_counts(Some(&counts), Some(if kind == Kind::AllToAll { &received } else { &counts }));
            group.run(collective, &input, &mut output).unwrap();
            assert!(output == expected, "{kind:?} of {count}");
            let [_, output] =
                group.start(collective, input, vec![7; expected.len()]).unwrap().wait().unwrap();
            assert!(output == expected, "{kind:?} of {count}, with a handle");
        }
    });
}

#[test]
fn collectives_go_on_while_their_caller_is_away_and_without_their_handles() {
    on_ranks(2, |group, job| {
        let start = || {
            group.start_in_place(Collective::all_reduce(Reduction::Sum), values(job.rank, 0, LONG)).unwrap()
        };
        let [first, dropped, last] = [(); 3].map(|()| start());
        drop(dropped);
        // The lead makes no call until the other has all three.
        if job.rank == 0 {
            job.meet();
        }
        assert!([last, first].into_iter().all(|handle| handle.wait().unwrap() == sums(2, 0, LONG)));
        if job.rank == 1 {
            job.meet();
        }
        group.barrier().unwrap();
    });
}

fn threads_wait_for_one_groups_handles_beside_other_groups(way: Way) {
    way.on_ranks(2, |group, _| {
        let (other, rank) = (way.prepare(group.split(Some(0), 0).unwrap().unwrap()), group.rank());
        std::thread::scope(|scope| {
            scope
                .spawn(|| (0..50).for_each(|_| assert_eq!(other.all_gather(&[rank as u8]).unwrap(), [0, 1])));
            for count in (0..12).map(|power| 3 << power) {
                let handle = group
                    .start_in_place(Collective::all_reduce(Reduction::Sum), values(rank, 0, count))
                    .unwrap();
                scope.spawn(move || assert!(handle.wait().unwrap() == sums(2, 0, count)));
                group.barrier().unwrap();
            }
        });
    });
}

#[test]
fn nothing_is_allocated_once_a_group_is_warm() {
    as_planned(Plan::of(2).links("shm"), |group, _| {
        let mut vectors = [2, 1000, 100_000].map(|count| vec![0f32; count]);
        let mut round = || {
            let before = heap::allocations();
            for _ in 0..5 {
                vectors.iter_mut().for_each(|values| group.all_reduce(values, Reduction::Sum).unwrap());
            }
            heap::allocations() - before
        };
        // Housekeeping allocates now and then.
        assert_eq!((0..40).map(|_| round()).min(), Some(0));
    });
}

fn ranks_that_disagree_all_get_an_error_that_names_both_calls(way: Way) {
    type Call = fn(&Group, bool) -> weftline::Result<()>;
    let cases: [(Call, [&str; 2]); 7] = [
        (
            |group, is_odd| group.all_reduce(&mut vec![0f32; 4 + usize::from(is_odd)], Reduction::Sum),
            ["(4 float32, sum)", "(5 float32, sum)"],
        ),
        (
            |group, is_odd| group.all_reduce(&mut vec![0u8; if is_odd { LONG } else { 1 }], Reduction::Max),
            ["(1 uint8", "(700001 uint8"],
        ),
        (
            |group, is_odd| {
                if is_odd {
                    group.all_reduce(&mut [0i32], Reduction::Sum)
                } else {
                    group.all_reduce(&mut [0f32], Reduction::Sum)
                }
            },
            ["int32", "float32"],
        ),
        (
            |group, is_odd| {
                group.all_reduce(&mut [0u8], if is_odd { Reduction::Min } else { Reduction::Max })
            },
            ["min)", "max)"],
        ),
        (
            |group, is_odd| if is_odd { group.barrier() } else { group.broadcast(&mut [0u8], 0) },
            ["barrier", "broadcast(1 uint8, root 0)"],
        ),
        // Each waits for the other, and sends nothing.
        (
            |group, is_odd| group.run_in_place(Collective::scatter(usize::from(!is_odd)), &mut [0u8; 3]),
            ["root 0", "root 1"],
        ),
        (
            |group, is_odd| {
                group.run(Collective::gather(0), &[0u8; 2][..1 + usize::from(is_odd)], &mut [0; 3])
            },
            ["expected 1 bytes", "sent 2"],
        ),
    ];
    way.on_ranks(3, |whole, _| {
        for (call, words) in cases {
            let group = way.prepare(whole.split(Some(0), 0).unwrap().unwrap());
            for result in [call(&group, group.rank() == 1), group.barrier()] {
                let Err(Error::Group { fault: GroupFault::Mismatch, ranks, reason, .. }) = result else {
                    panic!("{result:?}")
                };
                assert!(
                    ranks.contains(&1)
                        && reason.contains("rank 1 (on ")
                        && words.iter().all(|it| reason.contains(it)),
                    "{reason}"
                );
            }
            whole.barrier().unwrap();
        }
    });
}

fn a_call_that_is_wrong_in_itself_is_refused_and_spoils_nothing(way: Way) {
    way.on_ranks(2, |group, _| {
        assert_says(group.broadcast(&mut [0u8], 2), "no rank 2");
        assert_says(group.all_reduce(&mut [0f32], Reduction::Xor), "float32 has no xor");
        assert_says(group.run(Collective::all_gather(), &[0u8; 2], &mut [0; 5]), "2 ranks cannot share");
        assert_says(
            group.run(Collective::all_gather(), &[0u8; 2], &mut [0; 6]),
            "2 elements in the input, and 3",
        );
        assert_says(
            group.run_in_place(Collective::all_to_all().counts(&[usize::MAX, 3]), &mut [0u8; 2]),
            "its counts are",
        );
        assert_says(group.subgroup(&[0, 2]), "no rank 2");
        group.barrier().unwrap();
    });
}

fn a_timeout_names_the_ranks_that_did_not_arrive(way: Way) {
    way.on_ranks(4, |group, job| {
        group.barrier().unwrap();
        job.meet();
        if job.rank == 0 {
            job.stop();
            group.set_timeout(Some(Duration::from_secs(1)));
        }
        let is_late = job.rank % 2 == 1;
        if is_late {
            job.meet();
        }
        let outcome = group.all_reduce(&mut [0u8], Reduction::Sum);
        assert_fails(
            outcome,
            GroupFault::TimedOut,
            &[1, 3],
            &["rank 1 (on ", "does not answer", "and rank 3 (on ", "timeout of 1s"],
        );
        if job.rank == 0 {
            job.resume();
        }
        if !is_late {
            job.meet();
        }
        // A late rank could else hear of a close before it hears of the timeout.
        job.meet();
    });
}

fn a_killed_rank_is_named_on_every_survivor_and_they_go_on(way: Way) {
    way.on_ranks(4, |group, job| {
        // It dies in the middle of a long one, or else the next finds it gone.
        let len = if way == Way::Board { 1 } else { 4 * LONG };
        let mut handle =
            group.start_in_place(Collective::all_reduce(Reduction::Sum), vec![0u8; len]).unwrap();
        if job.rank == 0 {
            job.kill();
        } else if job.rank == 1 {
            sleep(PATIENCE);
        }
        let outcome = handle.wait_for(PATIENCE).unwrap().and_then(|_| group.barrier());
        assert_fails(outcome, GroupFault::Lost, &[1], &["rank 1 (on ", "is gone"]);
        let smaller = group.shrink().unwrap();
        assert_eq!(smaller.job_ranks(), [0, 2, 3]);
        assert_eq!(smaller.all_gather(&[job.rank as u8]).unwrap(), [0, 2, 3]);
    });
}

fn a_rank_that_leaves_or_aborts_fails_only_what_it_has_not_done(way: Way) {
    way.on_ranks(3, |whole, job| {
        let [left, aborted] = [(); 2].map(|()| way.prepare(whole.split(Some(0), 0).unwrap().unwrap()));
        left.barrier().unwrap();
        aborted.barrier().unwrap();
        if job.rank == 2 {
            drop(left);
            aborted.abort();
        } else {
            assert_fails(left.barrier(), GroupFault::Lost, &[2], &["has left the group"]);
        }
        assert_fails(aborted.barrier(), GroupFault::Aborted, &[2], &["aborted the group"]);
        whole.barrier().unwrap();
    });
}

#[test]
fn a_failed_group_keeps_no_message() {
    on_ranks(2, |whole, job| {
        let mut fail = || {
            let group = whole.split(Some(0), 0).unwrap().unwrap();
            assert!(group.all_reduce(&mut vec![0u8; 4000 + job.rank * LONG], Reduction::Sum).is_err());
            job.meet();
        };
        let growth = |_| {
            let before = heap::bytes();
            (0..30).for_each(|_| fail());
            heap::bytes().saturating_sub(before)
        };
        // A link's buffers grow now and then, and a leak would in every round.
        assert!((0..6).map(growth).min().unwrap() < 15 * 4000);
    });
}

#[test]
fn subgroups_have_their_own_ranks_and_messages() {
    on_ranks(3, |group, _| {
        let rank = group.rank();
        let reversed = group.split(Some(5), -(rank as i64)).unwrap().unwrap();
        assert_eq!((reversed.rank(), reversed.job_ranks()), (2 - rank, vec![2, 1, 0]));
        match group.subgroup(&[2, 0]).unwrap() {
            Some(pair) => assert_eq!(pair.all_gather(&[rank as u8]).unwrap(), [2, 0]),
            None => assert_eq!(rank, 1),
        }
        let sends = [reversed.send(2 - (rank + 1) % 3, 9, vec![1]), group.send((rank + 1) % 3, 9, vec![2])];
        for (group, byte) in [(&group, 2), (&reversed, 1)] {
            let finished = group.recv(None, 9, vec![0]).wait();
            let sender = group.rank_of(finished.result.unwrap().unwrap().peer).unwrap();
            assert_eq!((group.job_ranks()[sender], finished.buffer.into_vec()), ((rank + 2) % 3, vec![byte]));
        }
        sends.into_iter().for_each(|send| _ = send.wait().result.unwrap());
    });
}

fn closing_the_endpoint_ends_a_wait_and_tells_the_others(way: Way) {
    way.on_ranks(3, |group, job| {
        if job.rank == 0 {
            let handle = group.start_in_place::<u8>(Collective::barrier(), vec![]).unwrap();
            group.endpoint().close().unwrap();
            assert!(matches!(handle.wait(), Err(Error::Closed)));
        } else if job.rank == 1 {
            assert!(matches!(group.barrier(), Err(Error::Group { ranks, .. }) if ranks == [0]));
        }
        job.meet();
    });
}
