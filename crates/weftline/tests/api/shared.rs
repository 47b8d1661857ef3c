//! The shared handle: its futures on a bare executor, dropping them, and many threads at once.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use weftline::limits::BODY_SPACE;
use weftline::{Atomic, Buffer, Error, Event, Filter, Header, Pending, Rights, SharedEndpoint, Wait};
use weftline_testkit::PATIENCE;

use crate::job::{Plan, sharing};
use crate::support::{LONG, assert_gone, assert_same, assert_says, cpu_time, offered, pattern};

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// An executor that knows nothing of Weftline, and fails if a wake-up is missed.
pub fn block_on<F: Future>(future: F) -> F::Output {
    let (waker, mut future) = (Waker::from(Arc::new(Unpark(thread::current()))), pin!(future));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        let start = Instant::now();
        thread::park_timeout(PATIENCE);
        assert!(start.elapsed() < PATIENCE, "the task was never woken");
    }
}

#[track_caller]
pub fn bytes_of(pending: Pending) -> Vec<u8> {
    let finished = block_on(pending);
    finished.result.unwrap();
    finished.buffer.into_vec()
}

fn echo(endpoint: &SharedEndpoint, tag: u64, count: usize) {
    for _ in 0..count {
        let finished = endpoint.recv_vec(tag, LONG).wait();
        let peer = finished.result.unwrap().unwrap().peer;
        endpoint.send(peer, tag, finished.buffer).wait().result.unwrap();
    }
}

#[test]
fn futures_carry_messages() {
    const LENS: [usize; 5] = [0, 8, 4097, 70_000, LONG];
    sharing(
        |endpoint, job| {
            for len in LENS {
                let receiving = endpoint.recv(1, vec![0; len]);
                assert_same(&bytes_of(endpoint.send(job.peer, 1, pattern(len, 1))), &pattern(len, 1));
                assert_same(&bytes_of(receiving), &pattern(len, 1));
            }
        },
        |endpoint, _| echo(&endpoint, 1, LENS.len()),
    );
}

#[test]
fn futures_make_their_own_progress_when_there_is_no_thread() {
    Plan::of(2).manual_lead().share(
        |endpoint, job| {
            bytes_of(endpoint.send(job.peer, 1, pattern(LONG, 1)));
            assert_same(&bytes_of(endpoint.recv_vec(1, LONG)), &pattern(LONG, 1));
        },
        |endpoint, _| echo(&endpoint, 1, 1),
    );
}

#[test]
fn futures_reach_remote_memory() {
    sharing(
        |endpoint, job| {
            let remote = offered(job);
            bytes_of(endpoint.put(remote.at(8), pattern(LONG, 2), Some(5)));
            bytes_of(endpoint.flush(job.peer));
            assert_same(&bytes_of(endpoint.get(remote.at(8), vec![0; LONG])), &pattern(LONG, 2));
            for before in [0u64, 3] {
                assert_eq!(bytes_of(endpoint.atomic(remote, Atomic::FetchAdd(3u64))), before.to_ne_bytes());
            }
            job.meet();
        },
        |endpoint, job| {
            let region = endpoint.register(vec![0; 8 + LONG], Rights::ALL).unwrap();
            job.tell(region.key().to_bits());
            assert_eq!(block_on(endpoint.notification()).unwrap().data, 5);
            job.meet();
        },
    );
}

#[test]
fn dropped_receives_lose_nothing_and_keep_the_order() {
    const COUNT: usize = 120;
    let len_of = |number: usize| [8, 5000, 300_000][number % 3];
    sharing(
        |endpoint, _| {
            for number in 0..COUNT {
                // It is dropped before its message, in the middle of it, or after it.
                let dropped = endpoint.recv(1, vec![0; 300_000]);
                thread::sleep(Duration::from_micros([0, 30, 200, 2000][number % 4]));
                drop(dropped);
                assert_same(&bytes_of(endpoint.recv_vec(1, LONG)), &pattern(len_of(number), number));
            }
        },
        |endpoint, job| {
            let send = |number| endpoint.send(job.peer, 1, pattern(len_of(number), number));
            Vec::from_iter((0..COUNT).map(send)).into_iter().for_each(|sending| _ = bytes_of(sending));
        },
    );
}

#[test]
fn receives_dropped_with_their_messages_give_them_back_in_order() {
    sharing(
        |endpoint, job| {
            bytes_of(endpoint.recv(2, Buffer::default()));
            for order in [[0, 1, 2], [2, 1, 0], [1, 2, 0]] {
                let mut receives = [(); 3].map(|()| Some(endpoint.recv(1, vec![0; 100])));
                order.into_iter().for_each(|index| receives[index] = None);
            }
            for len in 1..=4 {
                assert_same(&bytes_of(endpoint.recv_vec(1, 100)), &pattern(len, len));
            }
            job.meet();
        },
        |endpoint, job| {
            (1..=4).for_each(|len| _ = bytes_of(endpoint.send(job.peer, 1, pattern(len, len))));
            bytes_of(endpoint.send(job.peer, 2, Buffer::default()));
            job.meet();
        },
    );
}

#[test]
fn dropped_send_is_received_whole_or_not_at_all() {
    sharing(
        |endpoint, job| {
            for round in 0..20 {
                let sending = endpoint.send(job.peer, 1, pattern(LONG, 3));
                thread::sleep(Duration::from_micros(50 * round));
                drop(sending);
            }
            bytes_of(endpoint.send(job.peer, 1, Buffer::default()));
            job.meet();
        },
        |endpoint, job| {
            while let bytes @ [_, ..] = &bytes_of(endpoint.recv_vec(1, LONG))[..] {
                assert_same(bytes, &pattern(LONG, 3));
            }
            job.meet();
        },
    );
}

#[test]
fn threads_and_tasks_share_one_handle() {
    const ROUNDS: usize = 100;
    sharing(
        |endpoint, job| {
            let talk = |tag: u64| {
                for round in 0..ROUNDS {
                    let sent = pattern(round * 997 % 20_000, round + tag as usize);
                    endpoint.send(job.peer, tag, sent.clone()).detach();
                    let receiving = endpoint.recv_vec(tag, LONG);
                    let back = if tag < 2 { receiving.wait().buffer.into_vec() } else { bytes_of(receiving) };
                    assert_same(&back, &sent);
                }
            };
            thread::scope(|scope| (0..4).for_each(|tag| _ = scope.spawn(move || talk(tag))));
        },
        |endpoint, _| {
            let endpoint = &endpoint;
            thread::scope(|scope| {
                (0..4).for_each(|tag| _ = scope.spawn(move || echo(endpoint, tag, ROUNDS)))
            });
        },
    );
}

#[test]
fn waiting_threads_and_tasks_use_no_processor() {
    sharing(
        |endpoint, job| {
            bytes_of(endpoint.recv_vec(0, 0));
            thread::scope(|scope| {
                scope.spawn(|| bytes_of(endpoint.recv_vec(1, 0)));
                scope.spawn(|| endpoint.recv_vec(2, 0).wait().result.unwrap());
                assert_goes_idle();
                job.meet();
            });
        },
        |endpoint, job| {
            bytes_of(endpoint.send(job.peer, 0, Buffer::default()));
            job.meet();
            (1..=2).for_each(|tag| _ = bytes_of(endpoint.send(job.peer, tag, Buffer::default())));
        },
    );
}

/// Waits for a spell in which this process hardly runs. A thread that spins or polls allows none.
pub fn assert_goes_idle() {
    let is_idle = |_| {
        let before = cpu_time();
        thread::sleep(Duration::from_millis(100));
        cpu_time() - before < Duration::from_millis(1)
    };
    assert!((0..100).any(is_idle), "some thread keeps running");
}

#[test]
fn death_of_a_peer_wakes_its_futures() {
    sharing(
        |endpoint, job| {
            bytes_of(endpoint.recv_vec(0, 0));
            let (receiving, event) = (endpoint.recv_vec(Filter::tag(1).peer(job.peer), 8), endpoint.event());
            let sending = endpoint.send(job.peer, 1, pattern(LONG, 1));
            job.kill();
            assert_gone(block_on(receiving).result, job.peer);
            let finished = block_on(sending);
            assert_gone(finished.result, job.peer);
            assert_same(&finished.buffer.into_vec(), &pattern(LONG, 1));
            assert!(
                matches!(block_on(event), Ok(Event::Gone { peer, orderly: false, .. }) if peer == job.peer)
            );
        },
        |endpoint, job| {
            bytes_of(endpoint.send(job.peer, 0, Buffer::default()));
            job.meet();
        },
    );
}

#[test]
fn closing_wakes_everyone_and_refuses_what_follows() {
    sharing(
        |endpoint, job| {
            let (first, second, third) =
                (endpoint.recv_vec(1, 8), endpoint.recv_vec(2, 8), endpoint.notification());
            thread::scope(|scope| {
                scope.spawn(|| assert!(matches!(first.wait().result, Err(Error::Closed))));
                scope.spawn(|| assert!(matches!(block_on(second).result, Err(Error::Closed))));
                scope.spawn(|| assert!(matches!(third.wait(), Err(Error::Closed))));
                thread::sleep(Duration::from_millis(10));
                endpoint.close().unwrap();
            });
            let refused = endpoint.send(job.peer, 1, vec![7]).wait();
            assert!(matches!(refused.result, Err(Error::Closed)));
            assert_eq!(refused.buffer.into_vec(), [7]);
        },
        |_, _| {},
    );
}

#[test]
fn reserved_tag_spaces_are_refused() {
    sharing(
        |endpoint, job| {
            assert_says(
                endpoint.send(job.peer, Header::tag(0).space(BODY_SPACE), Buffer::default()).wait().result,
                "space 6",
            );
            assert_says(endpoint.recv_vec(Filter::ANY.space(7), 8).wait().result, "space 7");
            assert_says(endpoint.probe(Filter::ANY.space(7)).wait(), "space 7");
        },
        |_, _| {},
    );
}

#[test]
fn dropped_watch_lets_go_of_its_task() {
    sharing(
        |endpoint, _| {
            let task = Arc::new(Unpark(thread::current()));
            let mut watch = endpoint.notification();
            assert!(Pin::new(&mut watch).poll(&mut Context::from_waker(&task.clone().into())).is_pending());
            drop(watch);
            crate::support::eventually(|| (Arc::strong_count(&task) == 1).then_some(()));
        },
        |_, _| {},
    );
}

#[test]
fn futures_connect_and_accept_at_a_port() {
    sharing(
        |endpoint, job| {
            let listener = endpoint.listen("127.0.0.1:0", Some(b"key")).unwrap();
            job.tell(listener.local_addr());
            assert_eq!(block_on(endpoint.accept(&listener)).unwrap(), job.peer);
            job.meet();
        },
        |endpoint, job| {
            let at: String = job.hear();
            assert!(matches!(block_on(endpoint.connect(&at, Some(b"wrong"))), Err(Error::Connect { .. })));
            assert_eq!(block_on(endpoint.connect(&at, Some(b"key"))).unwrap(), job.peer);
            job.meet();
        },
    );
}
