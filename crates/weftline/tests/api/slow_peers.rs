//! A peer that is slow or has stopped delays no other.

use std::time::Duration;

use weftline::{Error, Filter, SharedEndpoint, Wait};

use crate::job::{Job, Plan, be_patient, pair};
use crate::support::*;

/// Follower 1 stops with a long message announced, and follower 2 then asks for many answers.
fn serve_beside_a_stopped_sender(serve: fn(weftline::Endpoint, &mut Job)) {
    Plan::of(3).set("WEFTLINE_CROSS_COPY", "never").run(
        |mut a, job| {
            a.probe(1).unwrap();
            job.stop();
            job.tell("go");
            serve(a, job);
        },
        |mut b, job| {
            if job.rank == 1 {
                return b.send(job.peer, 1, &pattern(HUGE, 0)).unwrap();
            }
            job.hear::<String>();
            for _ in 0..QUESTIONS {
                b.send(job.peer, 1, b"8 bytes!").unwrap();
                b.recv(2, &mut []).unwrap();
            }
        },
    );
}

const QUESTIONS: usize = 200;

#[test]
fn timed_receives_from_anyone_pass_a_stopped_sender() {
    serve_beside_a_stopped_sender(|mut a, job| {
        let (mut room, mut answered) = (vec![0; HUGE], 0);
        a.set_timeout(BRIEF);
        while answered < QUESTIONS {
            match a.recv(1, &mut room) {
                Err(Error::TimedOut) => continue,
                asked => _ = a.start_send(asked.unwrap().peer, 2, vec![0; 0]),
            }
            answered += 1;
        }
        job.resume();
        be_patient(&mut a);
        a.recv(1, &mut room).unwrap();
        assert_same(&room, &pattern(HUGE, 0));
    });
}

#[test]
fn untimed_receives_from_anyone_pass_a_stopped_sender() {
    serve_beside_a_stopped_sender(|a, job| {
        let a = SharedEndpoint::new(a).unwrap();
        for _ in 0..QUESTIONS {
            let asked = a.recv_vec(1, HUGE).wait().result.unwrap().unwrap();
            assert_eq!(asked.len, 8);
            a.send(asked.peer, 2, vec![0; 0]).wait().result.unwrap();
        }
        job.resume();
        assert_same(&a.recv_vec(1, HUGE).wait().into_vec().unwrap(), &pattern(HUGE, 0));
    });
}

#[test]
fn loop_of_short_receives_gets_a_message_longer_than_the_budget() {
    Plan::of(2).each_copy().set("WEFTLINE_EAGER_BUDGET", "1m").run(
        |mut a, job| {
            for seed in 0..2 {
                a.send(job.peer, 1, &pattern(4 * HUGE, seed)).unwrap();
            }
        },
        |mut b, _| {
            let mut room = vec![0; 4 * HUGE];
            b.set_timeout(Some(Duration::from_micros(500)));
            eventually(|| b.recv(1, &mut room).ok());
            assert_same(&room, &pattern(4 * HUGE, 0));
            assert_same(&eventually(|| b.recv_vec(1, 4 * HUGE).ok()).1, &pattern(4 * HUGE, 1));
        },
    );
}

#[test]
fn message_that_a_receive_gave_up_still_comes_before_its_senders_next() {
    pair(
        |mut a, job| {
            a.probe(2).unwrap();
            job.stop();
            a.set_timeout(Some(Duration::ZERO));
            let first = a.recv_vec(Filter::ANY, HUGE);
            be_patient(&mut a);
            job.resume();
            let tags =
                first.into_iter().chain(std::iter::repeat_with(|| a.recv_vec(Filter::ANY, HUGE).unwrap()));
            assert_eq!(Vec::from_iter(tags.take(2).map(|(envelope, _)| envelope.tag)), [1, 2]);
        },
        |mut b, job| {
            let long = b.start_send(job.peer, 1, pattern(HUGE, 0));
            b.send(job.peer, 2, b"").unwrap();
            succeed(&mut b, long);
        },
    );
}
