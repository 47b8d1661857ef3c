//! What was reported complete is delivered, however late its reader; and a reader that never comes holds up no close.

use std::time::Duration;

use weftline::raw::{Bytes, Post, Posted};
use weftline::{Endpoint, Filter, Header, Level, Peer};

use crate::job::{Plan, pair};
use crate::support::*;

/// Injects this many numbers, far past a small budget.
const INJECTED: u64 = 3000;

fn inject(endpoint: &mut Endpoint, to: Peer, tag: u64, bytes: &[u8]) {
    let (parts, mut post) = ([Bytes::new(bytes.as_ptr(), bytes.len())], Post::new(0));
    post.inject = true;
    // SAFETY: an injected send is done with its bytes when it returns.
    while unsafe { endpoint.raw().send(to, Header::tag(tag), &parts, post) }.unwrap() == Posted::Busy {
        endpoint.progress();
    }
}

fn inject_numbers(endpoint: &mut Endpoint, to: Peer) {
    (0..INJECTED).for_each(|number| inject(endpoint, to, 1, &number.to_le_bytes()));
}

fn receive_numbers(endpoint: &mut Endpoint, from: Peer) {
    for number in 0..INJECTED {
        let mut bytes = [0; 8];
        endpoint.recv(Filter::tag(1).peer(from), &mut bytes).unwrap();
        assert_eq!(u64::from_le_bytes(bytes), number);
    }
}

#[test]
fn reader_that_comes_after_the_close_gets_every_kind_of_send() {
    Plan::of(2).each_copy().set("WEFTLINE_CLOSE_TIMEOUT", "60min").run(
        |mut a, job| {
            let claim = a.claim(5).unwrap();
            job.meet();
            job.outlive();
            let mut room = vec![0; LONG];
            a.recv_claimed(claim, &mut room).unwrap();
            assert_same(&room, &pattern(LONG, 5));
            for (tag, len) in [(4, LONG), (3, 8), (2, LONG), (1, HUGE)] {
                assert_same(&a.recv_vec(tag, len).unwrap().1, &pattern(len, tag as usize));
            }
        },
        |mut b, job| {
            b.start_send(job.peer, 5, pattern(LONG, 5));
            job.meet();
            b.start_send(job.peer, 1, pattern(HUGE, 1));
            b.start_send(job.peer, Header::tag(2).level(Level::Matched), pattern(LONG, 2));
            b.start_send(job.peer, Header::tag(3).level(Level::Matched), pattern(8, 3));
            let freed = pattern(LONG, 4);
            // SAFETY: the bytes outlive the close.
            let posted = unsafe {
                b.raw().send(job.peer, Header::tag(4), &[Bytes::new(freed.as_ptr(), LONG)], Post::new(0))
            };
            assert!(matches!(posted, Ok(Posted::Pending(_))));
            b.close().unwrap();
        },
    );
}

/// The budget holds about half of them.
fn leave_injected_sends(leave: fn(Endpoint)) {
    Plan::of(2).set("WEFTLINE_EAGER_BUDGET", "384k").set("WEFTLINE_LOG", "off").run(
        |mut a, job| {
            job.outlive();
            receive_numbers(&mut a, job.peer);
        },
        |mut b, job| {
            inject_numbers(&mut b, job.peer);
            leave(b);
        },
    );
}

#[test]
fn injected_sends_past_a_full_budget_outlast_a_close() {
    leave_injected_sends(|endpoint| endpoint.close().unwrap());
}

#[test]
fn injected_sends_past_a_full_budget_outlast_an_exit() {
    leave_injected_sends(|_endpoint| std::process::exit(0));
}

#[test]
fn close_waits_for_a_stopped_peer_only_if_that_would_lose_a_send_that_has_completed() {
    // More than a ring holds, and less than a socket. On udp the path soon stalls, and a plain send then waits.
    let sends = |link: &str| if link == "udp" { 1 } else { 900 };
    Plan::of(2).set("WEFTLINE_LOG", "off").run(
        |mut a, job| {
            exchange(&mut a, job.peer);
            job.stop();
            inject(&mut a, job.peer, 0, b"8 bytes!");
            (1..sends(&job.link)).for_each(|tag| a.send(job.peer, tag, b"8 bytes!").unwrap());
            let closing = std::thread::spawn(|| a.close());
            if job.link == "tcp" {
                eventually(|| closing.is_finished().then_some(()));
            } else {
                std::thread::sleep(weftline::limits::CLOSE_PATIENCE + Duration::from_secs(2));
                assert!(!closing.is_finished(), "the close gave {:?}", closing.join());
            }
            job.resume();
            closing.join().unwrap().unwrap();
            job.meet();
        },
        |mut b, job| {
            exchange(&mut b, job.peer);
            job.meet();
            (0..sends(&job.link)).for_each(|tag| {
                assert_eq!(b.recv(Filter::ANY.peer(job.peer), &mut [0; 8]).unwrap().tag, tag)
            });
        },
    );
}

#[test]
fn close_gives_up_at_its_deadline_and_names_the_peer() {
    Plan::of(2).set("WEFTLINE_CLOSE_TIMEOUT", "50ms").set("WEFTLINE_EAGER_BUDGET", "64k").run(
        |mut a, job| {
            exchange(&mut a, job.peer);
            a.start_send(job.peer, 1, vec![0; LONG]);
            assert_says(a.close(), "WEFTLINE_CLOSE_TIMEOUT");
            job.meet();
        },
        |mut b, job| {
            exchange(&mut b, job.peer);
            job.meet();
            assert_gone(b.recv(Filter::tag(2).peer(job.peer), &mut []), job.peer);
        },
    );
}

#[test]
fn peer_that_is_asked_for_again_after_a_disconnect_works_and_old_operations_fail() {
    pair(
        |mut a, job| {
            for round in 0..20 {
                let old = a.start_recv(Filter::tag(9).peer(job.peer), vec![0; 8]);
                a.start_send(job.peer, 1, pattern(LONG, round));
                a.disconnect(job.peer);
                assert_gone(a.send(job.peer, 1, b""), job.peer);
                if round % 2 == 0 {
                    eventually(|| a.paths(job.peer).is_empty().then_some(()));
                }
                assert_eq!(a.peer(&job.addresses[1]), job.peer);
                a.send(job.peer, 2, &pattern(LONG, round)).unwrap();
                assert_gone(Err::<(), _>(fail(&mut a, old).0), job.peer);
                a.recv(Filter::tag(3).peer(job.peer), &mut []).unwrap();
            }
        },
        |mut b, job| {
            for round in 0..20 {
                for tag in [2, 1] {
                    assert_same(&b.recv_vec(tag, LONG).unwrap().1, &pattern(LONG, round));
                }
                b.send(job.peer, 3, b"").unwrap();
            }
        },
    );
}
