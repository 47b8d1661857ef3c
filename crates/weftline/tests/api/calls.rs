//! Remote procedure calls.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use weftline::rpc::{BACKLOG, Client, MAX_HEADER, ONE_WAY_WINDOW, Request, Server};
use weftline::{Buffer, Error, Wait};
use weftline_testkit::PATIENCE;

use crate::job::{Job, Plan};
use crate::shared::{block_on, bytes_of};
use crate::support::{BRIEF, LONG, assert_gone, assert_same, assert_says, assert_timed_out, pattern, sizes};

const PORT: u16 = 7;
const MOST: usize = 4 << 20;

/// Runs a job whose lead calls its follower. The server outlives the client's part.
fn calling(plan: Plan, lead: impl FnOnce(&Client, &mut Job), follower: impl FnOnce(&Server, &mut Job)) {
    plan.share(
        |endpoint, job| {
            job.meet();
            lead(&Client::new(&endpoint, job.peer, PORT), job);
            job.meet();
        },
        |endpoint, job| {
            let server = Server::new(&endpoint, PORT).unwrap();
            job.meet();
            follower(&server, job);
            job.meet();
        },
    );
}

fn echo(mut request: Request) {
    let (header, body) = (request.header().to_vec(), request.body_to_vec(MOST).unwrap());
    request.reply_with(&header, body).detach();
}

fn echoing(count: usize) -> impl Fn(&Server, &mut Job) {
    move |server, _| (0..count).for_each(|_| echo(server.recv().unwrap()))
}

#[test]
fn headers_and_bodies_of_every_size_come_back() {
    let header_lens = [0, 1, 32, 40, 41, MAX_HEADER];
    let cases = Vec::from_iter(sizes().into_iter().zip(header_lens.into_iter().cycle()));
    calling(
        Plan::of(2).each_copy(),
        |client, _| {
            for &(len, header_len) in &cases {
                let (header, body) = (pattern(header_len, len), pattern(len, 1));
                let mut reply = client.call(&header, &body).unwrap();
                assert_eq!((reply.header(), reply.body_len()), (&header[..], len));
                assert_same(&reply.body_to_vec(len).unwrap(), &body);
            }
        },
        echoing(cases.len()),
    );
}

#[test]
fn calls_work_with_no_thread_of_ours_and_the_least_eager_budget() {
    calling(
        Plan::of(2).manual_lead().set("WEFTLINE_EAGER_BUDGET", "64k"),
        |client, _| {
            let calls = Vec::from_iter(
                (0..60).map(|seed| client.start_call(&pattern(3000, seed), pattern(seed * 100, seed))),
            );
            for (seed, call) in calls.into_iter().enumerate() {
                let mut reply = call.wait().unwrap();
                assert_same(reply.header(), &pattern(3000, seed));
                assert_same(&reply.body_to_vec(MOST).unwrap(), &pattern(seed * 100, seed));
            }
        },
        echoing(60),
    );
}

#[test]
fn calls_in_flight_arrive_in_order_and_are_answered_in_any() {
    const CALLS: usize = 2000;
    let body = |number: usize| pattern(if number.is_multiple_of(100) { 100_000 } else { number }, number);
    calling(
        Plan::of(2),
        |client, _| {
            let calls = Vec::from_iter(
                (0..CALLS).map(|number| client.start_call(&number.to_le_bytes(), body(number))),
            );
            for (number, mut call) in calls.into_iter().enumerate() {
                let mut reply = block_on(&mut call).unwrap();
                assert_eq!(reply.header(), number.to_le_bytes());
                let room = vec![0; reply.body_len()];
                assert_same(&bytes_of(reply.recv_body(room)), &body(number));
                assert_same(&call.into_body().into_vec(), &body(number));
            }
        },
        |server, _| {
            let requests = Vec::from_iter((0..CALLS).map(|_| block_on(server.start_recv()).unwrap()));
            assert!(
                requests
                    .iter()
                    .zip(0usize..)
                    .all(|(request, number)| request.header() == number.to_le_bytes())
            );
            requests.into_iter().rev().for_each(echo);
        },
    );
}

#[test]
fn server_runs_handlers_on_several_threads_and_outlives_a_panic() {
    const THREADS: usize = 4;
    calling(
        Plan::of(2),
        |client, _| {
            assert_says(client.call(b"panic", &[]), "without an answer");
            let talk =
                || (0..50).for_each(|_| assert_eq!(client.call(b"meet", &[]).unwrap().header(), b"met"));
            std::thread::scope(|scope| (0..THREADS).for_each(|_| _ = scope.spawn(talk)));
            client.notify(b"stop", &[]).unwrap();
        },
        |server, _| {
            // No call is answered until every thread has one.
            let all = Barrier::new(THREADS);
            server.serve(THREADS, |request| match request.header() {
                b"meet" => _ = (all.wait(), request.reply(b"met")),
                b"stop" => server.close(),
                _ => std::panic::resume_unwind(Box::new(())),
            });
        },
    );
}

#[test]
fn deadline_ends_the_call_on_both_sides() {
    calling(
        Plan::of(2),
        |client, job| {
            client.with_timeout(Some(Duration::from_secs(1000))).call(b"far", &[]).unwrap();
            let start = Instant::now();
            assert_timed_out(client.with_timeout(BRIEF).call(b"never taken", &pattern(LONG, 1)));
            assert!(Some(start.elapsed()) >= BRIEF);
            assert_timed_out(block_on(client.with_timeout(BRIEF).start_call(b"nor this", Buffer::default())));
            let next = client.start_call(b"next", Buffer::default());
            job.meet();
            assert_eq!(next.wait().unwrap().header(), b"next");
        },
        |server, job| {
            let request = server.recv().unwrap();
            let left = request.deadline().unwrap() - Instant::now();
            assert!(left <= Duration::from_secs(1000) && left > Duration::from_secs(1000) - PATIENCE);
            echo(request);
            job.meet();
            // One that is taken before its deadline has passed here is cancelled.
            let request = std::iter::repeat_with(|| server.recv().unwrap())
                .find(|request| request.header() == b"next" || block_on(request.cancelled()).is_err());
            assert_eq!(request.as_ref().unwrap().deadline(), None);
            echo(request.unwrap());
        },
    );
}

#[test]
fn dropped_call_is_cancelled_at_the_server() {
    calling(
        Plan::of(2),
        |client, job| {
            let call = client.start_call(b"long", pattern(LONG, 1));
            job.meet();
            assert_same(&call.into_body().into_vec(), &pattern(LONG, 1));
            assert_eq!(client.call(b"next", &[]).unwrap().header(), b"next");
        },
        |server, job| {
            let mut request = server.recv().unwrap();
            assert!(!request.is_cancelled());
            job.meet();
            block_on(request.cancelled()).unwrap();
            assert!(matches!(request.body_to_vec(MOST), Err(Error::Cancelled)));
            request.reply_with(b"late", pattern(LONG, 2)).wait().result.unwrap();
            echo(server.recv().unwrap());
        },
    );
}

#[test]
fn one_way_calls_keep_their_order_and_wait_for_a_slow_server() {
    const CALLS: usize = 3 * ONE_WAY_WINDOW;
    calling(
        Plan::of(2),
        |client, job| {
            (0..ONE_WAY_WINDOW).for_each(|number| client.notify(&number.to_le_bytes(), b"body").unwrap());
            assert_timed_out(client.with_timeout(BRIEF).notify(b"one too many", &[]));
            job.meet();
            (ONE_WAY_WINDOW..CALLS).for_each(|number| client.notify(&number.to_le_bytes(), b"body").unwrap());
            client.notify(b"long", &pattern(LONG, 1)).unwrap();
        },
        |server, job| {
            job.meet();
            for number in 0..CALLS {
                let mut request = server.recv().unwrap();
                assert!(request.is_one_way() && request.header() == number.to_le_bytes());
                assert_eq!(request.body_to_vec(4).unwrap(), b"body");
            }
            assert_same(&server.recv().unwrap().body_to_vec(MOST).unwrap(), &pattern(LONG, 1));
        },
    );
}

#[test]
fn each_failure_names_its_cause() {
    calling(
        Plan::of(2),
        |client, job| {
            assert_says(client.call(&[0; MAX_HEADER + 1], &[]), "the limit is 4096");
            assert_says(client.call(b"fail", &pattern(LONG, 1)), "no such row");
            let mut reply = client.call(b"echo", &pattern(LONG, 1)).unwrap();
            assert_says(reply.body_to_vec(LONG - 1), "longer than");
            assert_same(&reply.body_to_vec(LONG).unwrap(), &pattern(LONG, 1));
            assert_says(reply.body_to_vec(LONG), "read already");
            job.meet();
            assert!(matches!(
                client.call(b"", &pattern(LONG, 1)),
                Err(Error::NotListening { port: PORT, .. })
            ));
        },
        |server, job| {
            server.recv().unwrap().fail("no such row").unwrap();
            echo(server.recv().unwrap());
            assert_timed_out(server.recv_for(BRIEF));
            server.close();
            assert!(matches!(server.recv(), Err(Error::Closed)));
            job.meet();
        },
    );
}

#[test]
fn full_backlog_refuses_further_calls() {
    calling(
        Plan::of(2).links("shm"),
        |client, job| {
            let mut calls = Vec::from_iter((0..BACKLOG).map(|_| client.start_call(b"", Buffer::default())));
            assert!(matches!(client.call(b"", &[]), Err(Error::Overloaded { .. })));
            job.meet();
            calls.remove(0).wait().unwrap();
        },
        |server, job| {
            job.meet();
            echo(server.recv().unwrap());
        },
    );
}

#[test]
fn death_of_the_server_fails_its_calls() {
    calling(
        Plan::of(2),
        |client, job| {
            let calls = [client.start_call(b"", Buffer::default()), client.start_call(b"", pattern(LONG, 1))];
            job.meet();
            job.kill();
            calls.into_iter().for_each(|call| assert_gone(block_on(call), job.peer));
            assert_gone(client.call(b"", &[]), job.peer);
        },
        |server, job| {
            let _taken = server.recv().unwrap();
            job.meet();
            job.meet();
        },
    );
}

#[test]
fn death_of_the_client_cancels_its_requests() {
    Plan::of(2).share(
        |endpoint, job| {
            let server = Server::new(&endpoint, PORT).unwrap();
            job.meet();
            let mut request = server.recv().unwrap();
            job.kill();
            request.cancelled().wait().unwrap();
            assert_gone(request.body_to_vec(MOST), job.peer);
        },
        |endpoint, job| {
            job.meet();
            let _ = Client::new(&endpoint, job.peer, PORT).call(b"", &pattern(LONG, 1));
        },
    );
}

#[test]
fn reply_to_a_stopped_caller_ends_at_its_deadline() {
    Plan::of(2).share(
        |endpoint, job| {
            let server = Server::new(&endpoint, PORT).unwrap();
            job.meet();
            // On a busy machine a request may be late before it is taken, so the caller goes on calling.
            let request = server.recv().unwrap();
            job.stop();
            let deadline = request.deadline().unwrap();
            let finished = request.reply_with(b"", pattern(LONG, 1)).wait();
            assert!(matches!(finished.result, Err(Error::Cancelled)) && Instant::now() >= deadline);
            assert_same(&finished.buffer.into_vec(), &pattern(LONG, 1));
            job.kill();
        },
        |endpoint, job| {
            job.meet();
            let client =
                Client::new(&endpoint, job.peer, PORT).with_timeout(Some(Duration::from_millis(300)));
            while matches!(client.call(b"", &[]), Err(Error::TimedOut)) {}
        },
    );
}
