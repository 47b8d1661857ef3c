//! Joining groups, and joining them again. Each rank is a thread with an endpoint of its own.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::thread::{JoinHandle, sleep, spawn};
use std::time::Duration;

use weftline::group::{Group, Meeting, Store};
use weftline::{Error, GroupFault, Rendezvous, Result, SharedEndpoint};

use crate::groups::assert_fails;
use crate::job::alone;
use crate::support::{assert_says, eventually};

const BRIEFLY: Duration = Duration::from_millis(700);

#[derive(Clone, Default)]
struct Table(Arc<Mutex<HashMap<String, Vec<u8>>>>);

impl Store for Table {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.0.lock().unwrap().insert(key.into(), value.into());
        Ok(())
    }

    fn get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().get(key).cloned())
    }
}

type Placing<'a> = &'a dyn Fn(usize, usize) -> Meeting;

/// In a store, in a folder, and at a port.
fn in_each_place(body: impl Fn(Placing<'_>)) {
    alone(|_, _| {
        let (table, folder) = (Table::default(), tempfile::tempdir().unwrap());
        // Nobody listens there for seconds at a time, so it must be one that no other process can be given: a loopback
        // address made of this one's id, and a port below those that the kernel hands out.
        let port = SocketAddr::from((Ipv4Addr::from(127 << 24 | std::process::id()), 20_417));
        let meeting = |rank, size| Meeting::new(rank, size).unwrap().key(b"key");
        body(&|rank, size| meeting(rank, size).in_store(table.clone()));
        body(&|rank, size| meeting(rank, size).at(Rendezvous::Folder(folder.path().join("new"))));
        body(&|rank, size| meeting(rank, size).at(port.to_string()[..].into()));
        assert_eq!(std::fs::read_dir(folder.path().join("new")).unwrap().count(), 0);
    });
}

fn join(mut meeting: Meeting) -> JoinHandle<Result<Group>> {
    spawn(move || meeting.join(&SharedEndpoint::open()?))
}

/// Runs `body` on each at once.
fn on_each<A: Send, T: Send>(ranks: impl IntoIterator<Item = A>, body: impl Fn(A) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(ranks.into_iter().map(|rank| scope.spawn(|| body(rank))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn assert_works(groups: &[Group], origins: &[usize]) {
    on_each(groups, |group| {
        let all = group.all_gather(&[group.job_ranks()[group.rank()] as u64]).unwrap();
        assert!(all.into_iter().map(|rank| rank as usize).eq(origins.iter().copied()));
    });
}

fn joined(joining: impl IntoIterator<Item = JoinHandle<Result<Group>>>) -> Vec<Group> {
    Vec::from_iter(joining).into_iter().map(|it| it.join().unwrap().unwrap()).collect()
}

#[test]
fn ranks_may_come_in_any_order() {
    in_each_place(|meeting| {
        for order in [[0, 1, 2], [2, 1, 0]] {
            let joining = order.map(|rank| (sleep(Duration::from_millis(30)), join(meeting(rank, 3))).1);
            assert_works(&joined(joining), &[0, 1, 2]);
        }
    });
}

/// The first attempt whose time did not run out before the ranks of `slow`, which are on their way, had come.
fn once_they_have_come(slow: &[usize], meeting: impl Fn() -> Meeting) -> Result<Group> {
    eventually(|| match join(meeting().timeout(BRIEFLY)).join().unwrap() {
        Err(Error::Group { ranks, .. }) if ranks.iter().any(|rank| slow.contains(rank)) => None,
        result => Some(result),
    })
}

#[test]
fn the_deadline_names_the_missing_whichever_rank_it_is() {
    in_each_place(|meeting| {
        let alone = join(meeting(1, 2).timeout(BRIEFLY / 7)).join().unwrap();
        assert_fails(alone, GroupFault::TimedOut, &[0], &["rank 0 did not come"]);

        let (stop, stopped) = std::sync::mpsc::channel();
        let first = join(meeting(0, 5).unless(move || stopped.try_recv().is_ok()));
        let patient = join(meeting(2, 5));
        let hasty = once_they_have_come(&[0, 2], || meeting(4, 5));
        assert_fails(hasty, GroupFault::TimedOut, &[1, 3], &["ranks 1 and 3 did not come"]);
        stop.send(()).unwrap();
        assert!(matches!(first.join().unwrap(), Err(Error::Cancelled)));

        let first = once_they_have_come(&[2], || meeting(0, 5));
        for rank in [first, patient.join().unwrap()] {
            assert_fails(rank, GroupFault::TimedOut, &[1, 3, 4], &["group of 5"]);
        }
    });
}

#[test]
fn a_stranger_another_job_and_another_size_do_not_get_in() {
    in_each_place(|meeting| {
        let first = join(meeting(0, 2));
        assert_fails(
            join(meeting(1, 3)).join().unwrap(),
            GroupFault::Mismatch,
            &[1],
            &["a group of 3", "has 2"],
        );
        let [stranger, other] =
            [meeting(1, 2).key(b"guess"), meeting(1, 2).job("other")].map(|it| join(it.timeout(BRIEFLY)));
        assert_says(stranger.join().unwrap(), "key");
        assert_fails(other.join().unwrap(), GroupFault::TimedOut, &[0], &[]);
        assert_works(&joined([first, join(meeting(1, 2))]), &[0, 1]);
    });
}

#[test]
fn what_an_earlier_attempt_has_left_is_not_taken_for_this_one() {
    alone(|_, _| {
        let table = Table::default();
        let meeting = |rank| Meeting::new(rank, 2).unwrap().in_store(table.clone());
        let earlier = join(meeting(0).timeout(BRIEFLY));
        let left = eventually(|| Some(table.0.lock().unwrap().clone()).filter(|left| !left.is_empty()));
        assert!(earlier.join().unwrap().is_err());
        *table.0.lock().unwrap() = left;
        let early = join(meeting(1));
        sleep(BRIEFLY / 4);
        assert_works(&joined([join(meeting(0)), early]), &[0, 1]);
    });
}

#[test]
fn a_lost_rank_comes_back_to_its_place_even_if_it_was_the_first() {
    in_each_place(|meeting| {
        let mut ranks = on_each([0, 1, 2].map(|rank| meeting(rank, 3)), |mut meeting| {
            (meeting.join(&SharedEndpoint::open().unwrap()).unwrap(), meeting)
        });
        for lost in [1, 0] {
            drop(ranks.remove(lost));
            on_each(&mut ranks, |(group, meeting)| {
                *group = group.shrink().unwrap();
                assert!(group.size() == 2 && group.admit(meeting).unwrap().is_none());
            });
            let mut again = meeting(lost, 3);
            let returning = spawn(move || (again.rejoin(&SharedEndpoint::open().unwrap()).unwrap(), again));
            on_each(&mut ranks, |(group, meeting)| *group = eventually(|| group.admit(meeting).unwrap()));
            ranks.insert(lost, returning.join().unwrap());
            assert_works(&Vec::from_iter(ranks.iter().map(|rank| rank.0.clone())), &[0, 1, 2]);
        }
    });
}

#[test]
fn shrinking_leaves_out_a_rank_that_is_too_late_and_tells_it() {
    alone(|_, _| {
        let table = Table::default();
        let groups =
            joined([0, 1, 2].map(|rank| join(Meeting::new(rank, 3).unwrap().in_store(table.clone()))));
        groups[0].set_timeout(Some(2 * BRIEFLY));
        let smaller = on_each([&groups[0], &groups[2]], |group| group.shrink().unwrap());
        assert_fails(groups[1].shrink(), GroupFault::TimedOut, &[1], &["gone on without rank 1"]);
        smaller[0].set_timeout(None);
        assert_works(&smaller, &[0, 2]);
    });
}
