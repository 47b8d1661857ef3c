//! Collectives on two hosts of two ranks each, while the rails beneath them fail, and when a rank is killed.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Duration;

use weftline::config::Rendezvous;
use weftline::group::{Group, Meeting, Reduction};
use weftline::{Error, GroupFault, SharedEndpoint};
use weftline_testkit::{Actor, Fault, Rig, hear, role, tell};

use crate::services::rails;
use crate::traffic::Job;

const RANKS: usize = 4;

#[test]
fn collectives_outlive_each_rail_and_then_a_rank() {
    if let Some(rank) = role() {
        return take_part(rank.parse().unwrap());
    }
    let (rig, folder) = (Rig::new(), tempfile::tempdir().unwrap());
    let mut ranks = Vec::from_iter((0..RANKS).map(|rank| {
        let host = if rank < 2 { &rig.left } else { &rig.right };
        let mut actor = Actor::start(&rank.to_string(), &mut Job::command(host, &[("LINKS", "shm,tcp")]));
        actor.tell(folder.path().display());
        actor
    }));
    let mut until_only = |rails: &str| {
        ranks[0].tell(rails);
        assert_eq!(ranks[0].hear(), "flowing");
    };
    for fault in [Fault::Down, Fault::Reset, Fault::Drop] {
        for (struck, other) in [(0, "1"), (1, "0")] {
            until_only("01");
            rig.strike(struck, fault);
            until_only(other);
            rig.heal(struck);
        }
    }
    ranks[0].tell("stop");
    ranks.pop().unwrap().kill();
    for mut rank in ranks {
        assert_eq!(rank.hear(), "lost [3], and 3 are left");
        rank.finish();
    }
}

fn check_sums(group: &Group, round: u64) -> weftline::Result<()> {
    let len = [1, 3000, 400_000][round as usize % 3];
    let mut values = Vec::from_iter((0..len).map(|at| at + round + group.rank() as u64));
    group.all_reduce(&mut values, Reduction::Sum)?;
    let size = group.size() as u64;
    assert!(values.into_iter().eq((0..len).map(|at| (at + round) * size + size * (size - 1) / 2)));
    Ok(())
}

fn take_part(rank: usize) {
    let endpoint = SharedEndpoint::open().unwrap();
    let meeting = Meeting::new(rank, RANKS).unwrap().at(Rendezvous::Folder(hear().into()));
    let group = meeting.key(b"a test's").join(&endpoint).unwrap();
    let (rounds, has_failed) = (AtomicU64::new(0), AtomicBool::new(false));
    let error = thread::scope(|scope| {
        scope.spawn(|| {
            for wanted in std::iter::repeat_with(hear).take(if rank == 0 { usize::MAX } else { 0 }) {
                if wanted == "stop" {
                    return;
                }
                let wait = |is_so: &dyn Fn() -> bool| {
                    while !is_so() {
                        assert!(!has_failed.load(Relaxed), "a lost rail has failed a collective");
                        thread::sleep(Duration::from_millis(5));
                    }
                };
                wait(&|| rails(&endpoint, group.peer(2).unwrap()) == wanted);
                let start = rounds.load(Relaxed);
                wait(&|| rounds.load(Relaxed) > start + 6);
                tell("flowing");
            }
        });
        let error = (0..).find_map(|_| check_sums(&group, rounds.fetch_add(1, Relaxed)).err());
        has_failed.store(true, Relaxed);
        error
    });
    let Some(Error::Group { fault: GroupFault::Lost, ranks, .. }) = error else { panic!("{error:?}") };
    let group = group.shrink().unwrap();
    check_sums(&group, 2).unwrap();
    tell(format!("lost {ranks:?}, and {} are left", group.size()));
}
