//! Flow control, and what the fast path may allocate.

use std::sync::Arc;
use std::time::Duration;

use weftline::{Error, Rights, limits};
use weftline_testkit::sized;

use crate::heap;
use crate::job::{Plan, be_patient, pair};
use crate::support::*;

#[test]
fn flooded_receiver_holds_its_budget_and_the_sender_waits() {
    const SIZES: [usize; 3] = [0, 1000, 12_000];
    Plan::of(2).set("WEFTLINE_EAGER_BUDGET", "256k").run(
        |mut a, job| {
            for len in SIZES {
                exchange(&mut a, job.peer);
                job.meet();
                a.set_timeout(Some(Duration::from_millis(100)));
                let bytes = pattern(len, 0);
                let stuck = (0..100_000).find(|&tag| {
                    a.send(job.peer, tag, &bytes).is_err_and(|error| matches!(error, Error::TimedOut))
                });
                let sent = stuck.expect("the sender never had to wait");
                assert!(sent as usize * len <= 256 << 10, "{sent} messages of {len} bytes went");
                be_patient(&mut a);
                job.tell(sent);
                exchange(&mut a, job.peer);
            }
        },
        |mut b, job| {
            for len in SIZES {
                exchange(&mut b, job.peer);
                let before = heap::bytes();
                job.meet();
                let sent: u64 = job.hear();
                exchange(&mut b, job.peer);
                let held = heap::bytes().saturating_sub(before);
                assert!(held < 2 << 20, "{held} bytes are held");
                (0..sent).for_each(|tag| assert_same(&b.recv_vec(tag, len).unwrap().1, &pattern(len, 0)));
            }
        },
    );
}

/// Bytes that are pushed to no receive are sent twice, so a sender soon stops pushing behind other messages.
#[test]
fn late_receiver_is_not_sent_everything_twice() {
    const LEN: usize = 100_000;
    const COUNT: u64 = 6;
    // Enough for it to learn even if the link has room to push only the first of each.
    const ROUNDS: u32 = 12;
    pair(
        |mut a, job| {
            let bytes = Arc::<[u8]>::from(pattern(LEN, 0));
            for round in 1..=ROUNDS {
                let before = traffic(&mut a, job.peer).bytes_sent;
                let sends: Vec<_> =
                    (0..COUNT).map(|tag| a.start_send(job.peer, tag, bytes.clone())).collect();
                exchange(&mut a, job.peer);
                sends.into_iter().for_each(|send| _ = succeed(&mut a, send));
                let sent = traffic(&mut a, job.peer).bytes_sent - before;
                assert!(round < ROUNDS || sent <= (COUNT + 1) * LEN as u64, "{sent} bytes went");
            }
        },
        |mut b, job| {
            for _ in 0..ROUNDS {
                exchange(&mut b, job.peer);
                (0..COUNT).for_each(|tag| assert_same(&b.recv_vec(tag, LEN).unwrap().1, &pattern(LEN, 0)));
            }
        },
    );
}

/// Sends messages that no one receives until the last has been, and then all the rest.
#[test]
fn receive_behind_a_flood_of_waiting_headers_completes() {
    let count = sized(20_000, limits::MAX_WAITING_HEADERS as u64);
    Plan::of(2).set("WEFTLINE_EAGER_BUDGET", "1m").set("WEFTLINE_LOG", "off").run(
        |mut a, job| {
            let bytes = Arc::<[u8]>::from(pattern(1000, 0));
            (0..count).for_each(|tag| _ = a.start_send(job.peer, tag, bytes.clone()));
            (0..count).for_each(|_| _ = a.wait_any().unwrap().result.unwrap());
        },
        |mut b, _| {
            let (mut buffer, expected) = ([0; 1000], pattern(1000, 0));
            b.recv(count - 1, &mut buffer).unwrap();
            assert!(heap::bytes() < (4 << 20) + 500 * count as usize, "it holds {} bytes", heap::bytes());
            for first in (0..count - 1).step_by(500) {
                let tags = first..(count - 1).min(first + 500);
                let receives: Vec<_> = tags.map(|tag| b.start_recv_vec(tag, 1000)).collect();
                receives.into_iter().for_each(|receive| assert_same(&succeed(&mut b, receive), &expected));
            }
        },
    );
}

#[test]
fn small_message_overtakes_a_large_put() {
    Plan::of(2).each_copy().manual_lead().run(
        |mut a, job| {
            let region = Origin::Registered.offer(&mut a, job, 2 * HUGE, Rights::WRITE);
            until_under_way(&mut a, job.peer);
            job.meet();
            job.meet();
            assert_eq!(a.recv_vec(1, 5).unwrap().1, b"small");
            assert!(traffic(&mut a, job.peer).bytes_received < 2 * HUGE as u64, "the put came first");
            assert_eq!(a.notification().unwrap().len, region.len());
        },
        |mut b, job| {
            let put = b.start_put(offered(job), pattern(2 * HUGE, 0), Some(0));
            job.meet();
            b.send(job.peer, 1, b"small").unwrap();
            job.meet();
            succeed(&mut b, put);
        },
    );
}

#[test]
fn one_thread_sends_and_receives_in_turn_long_past_the_first_credit() {
    crate::job::alone(|mut a, _| {
        let mut b = crate::job::open();
        let to_b = a.peer(&b.address());
        let mut room = [0; 8];
        for number in 0..40_000u64 {
            a.send(to_b, 7, &number.to_ne_bytes()).unwrap();
            b.recv(7, &mut room).unwrap();
            assert_eq!(u64::from_ne_bytes(room), number);
        }
    });
}

fn allocate_nothing(plan: Plan) {
    // Buffers grow at first, and again after a pause that a busy machine may cause.
    const ROUNDS: usize = 12;
    let both = |mut endpoint: weftline::Endpoint, job: &mut crate::job::Job| {
        let mut buffer = [0; 200];
        let allocations = [(); ROUNDS].map(|()| {
            let before = heap::allocations();
            for len in [8, 200].into_iter().cycle().take(100) {
                // Both send first, so that some messages are expected and some not.
                endpoint.send(job.peer, 1, &buffer[..len]).unwrap();
                endpoint.recv(1, &mut buffer).unwrap();
            }
            heap::allocations() - before
        });
        assert!(allocations.contains(&0), "{allocations:?}");
    };
    plan.run(both, both);
}

#[test]
fn small_sends_and_receives_allocate_nothing() {
    allocate_nothing(Plan::of(2));
}

#[test]
fn small_messages_allocate_nothing_on_udp_whose_log_often_empties() {
    allocate_nothing(Plan::of(2).links("udp"));
}
