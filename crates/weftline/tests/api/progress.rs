//! Who makes progress: the caller, the progress thread, or an event loop on the descriptor.

use std::time::Duration;

use weftline::{Endpoint, Filter, Rights};
use weftline_sys::descriptor::AsFd;
use weftline_sys::poll::wait_readable;
use weftline_testkit::PATIENCE;

use crate::job::{Job, Plan, pair};
use crate::support::*;

fn is_readable_within(endpoint: &mut Endpoint, time: Duration) -> bool {
    wait_readable([endpoint.descriptor().unwrap().as_fd()], Some(time)).unwrap()
}

/// An event loop, which waits only on the descriptor.
#[track_caller]
pub fn in_event_loop<T>(endpoint: &mut Endpoint, mut look: impl FnMut(&mut Endpoint) -> Option<T>) -> T {
    endpoint.descriptor().unwrap();
    loop {
        if let Some(found) = look(endpoint) {
            return found;
        }
        assert!(!endpoint.arm() || is_readable_within(endpoint, PATIENCE / 2), "a wake-up was missed");
    }
}

fn wake_for_everything(plan: Plan) {
    plan.each_copy().run(
        |mut a, job| {
            let listener = a.listen("127.0.0.1:0", crate::listen::KEY).unwrap();
            job.tell(listener.local_addr());
            assert_eq!(in_event_loop(&mut a, |a| a.try_accept(&listener).unwrap()), job.peer);
            let _region = Origin::Allocated.offer(&mut a, job, 8, Rights::ALL);
            for (round, len) in [8, 20_000, LONG].repeat(10).into_iter().enumerate() {
                assert_eq!(in_event_loop(&mut a, |a| a.try_probe(1).unwrap()).len, len);
                a.start_recv(1, vec![0; len]);
                let bytes = in_event_loop(&mut a, Endpoint::test_any).buffer;
                a.start_send(job.peer, 2, bytes);
                in_event_loop(&mut a, Endpoint::test_any).result.unwrap();
                assert_eq!(in_event_loop(&mut a, Endpoint::try_notification).data, round as u64);
            }
            in_event_loop(&mut a, Endpoint::next_event);
        },
        |mut b, job| {
            b.connect(job.hear::<String>(), crate::listen::KEY).unwrap();
            let remote = offered(job);
            for (round, len) in [8, 20_000, LONG].repeat(10).into_iter().enumerate() {
                // Some pauses are long enough for the other side's thread to take over.
                let pause = || std::thread::sleep(Duration::from_micros(round as u64 * 100));
                pause();
                b.send(job.peer, 1, &pattern(len, round)).unwrap();
                pause();
                assert_same(&b.recv_vec(2, len).unwrap().1, &pattern(len, round));
                pause();
                b.put_notify(remote, b"news", round as u64).unwrap();
            }
        },
    );
}

#[test]
fn descriptor_wakes_an_event_loop_for_everything() {
    wake_for_everything(Plan::of(2));
}

#[test]
fn descriptor_wakes_an_event_loop_that_has_no_progress_thread() {
    wake_for_everything(Plan::of(2).manual_lead());
}

#[test]
fn descriptor_of_an_idle_endpoint_goes_quiet() {
    pair(
        |mut a, job| {
            a.descriptor().unwrap();
            exchange(&mut a, job.peer);
            // A message that is left waiting is no reason to wake again.
            a.probe(1).unwrap();
            eventually(|| (a.arm() && !is_readable_within(&mut a, Duration::from_millis(200))).then_some(()));
            job.meet();
        },
        |mut b, job| {
            exchange(&mut b, job.peer);
            b.send(job.peer, 1, b"").unwrap();
            job.meet();
        },
    );
}

#[test]
fn transfers_go_on_while_both_callers_are_away() {
    let both = |mut endpoint: Endpoint, job: &mut Job| {
        let region = Origin::Registered.offer(&mut endpoint, job, LONG, Rights::WRITE);
        endpoint.start_recv(1, vec![0; LONG]);
        endpoint.start_send(job.peer, 1, pattern(LONG, 0));
        endpoint.start_put(offered(job), pattern(LONG, 1), None);
        // Reading a region or a counter makes no progress.
        eventually(|| (contents(&region) == pattern(LONG, 1)).then_some(()));
        eventually(|| (traffic(&mut endpoint, job.peer).bytes_received >= 2 * LONG as u64).then_some(()));
        (0..3).for_each(|_| _ = endpoint.wait_any().unwrap().result.unwrap());
        job.meet();
    };
    Plan::of(2).each_copy().run(both, both);
}

fn burst_leaves_though_its_sender_makes_no_further_call(plan: Plan) {
    plan.run(
        |mut a, job| {
            exchange(&mut a, job.peer);
            (0..200).for_each(|tag| a.send(job.peer, tag, b"burst").unwrap());
            job.meet();
        },
        |mut b, job| {
            exchange(&mut b, job.peer);
            (0..200).for_each(|tag| assert_eq!(b.recv(Filter::ANY, &mut [0; 5]).unwrap().tag, tag));
            job.meet();
        },
    );
}

#[test]
fn end_of_a_burst_is_sent_by_the_progress_thread() {
    burst_leaves_though_its_sender_makes_no_further_call(Plan::of(2));
}

#[test]
fn end_of_a_burst_is_not_held_back_when_there_is_no_progress_thread() {
    burst_leaves_though_its_sender_makes_no_further_call(Plan::of(2).manual_lead());
}

#[cfg(unix)]
#[test]
fn manual_progress_starts_no_thread_and_serves_only_inside_calls() {
    let threads = || {
        let threads = std::fs::read_dir("/proc/self/task").unwrap();
        let names = threads.filter_map(|thread| std::fs::read(thread.unwrap().path().join("comm")).ok());
        names.filter(|name| name == b"weftline\n").count()
    };
    Plan::of(2).manual_lead().run(
        |mut a, job| {
            let region = Origin::Registered.offer(&mut a, job, 4, Rights::WRITE);
            job.meet();
            std::thread::sleep(BRIEF.unwrap());
            assert_eq!((threads(), contents(&region)), (0, vec![0; 4]));
            eventually(|| {
                a.progress();
                (contents(&region) == b"data").then_some(())
            });
        },
        |mut b, job| {
            b.start_put(offered(job), b"data".to_vec(), None);
            job.meet();
            eventually(|| (threads() == 1).then_some(()));
            drop(b);
            eventually(|| (threads() == 0).then_some(()));
        },
    );
}

#[test]
fn waiter_sleeps_and_so_does_the_progress_thread() {
    const IDLE: Duration = Duration::from_millis(400);
    pair(
        |mut a, job| {
            exchange(&mut a, job.peer);
            let before = cpu_time();
            a.recv(1, &mut []).unwrap();
            assert!(cpu_time() - before < IDLE / 10, "it used {:?}", cpu_time() - before);
        },
        |mut b, job| {
            exchange(&mut b, job.peer);
            let before = cpu_time();
            std::thread::sleep(IDLE);
            assert!(cpu_time() - before < IDLE / 10, "it used {:?}", cpu_time() - before);
            b.send(job.peer, 1, b"").unwrap();
        },
    );
}

#[test]
fn endpoint_moves_between_threads_and_regions_are_dropped_from_any() {
    pair(
        |mut a, job| {
            let (peer, region) = (job.peer, Origin::Allocated.offer(&mut a, job, 8, Rights::ALL));
            let waiter = std::thread::spawn(move || exchange(&mut a, peer));
            eventually(|| (contents(&region) != [0; 8]).then_some(()));
            drop(region);
            waiter.join().unwrap();
        },
        |mut b, job| {
            let remote = offered(job);
            assert_refused::<()>(
                Err(eventually(|| b.fetch_add(remote, 1u64).err())),
                weftline::Fault::BadKey,
            );
            exchange(&mut b, job.peer);
        },
    );
}
