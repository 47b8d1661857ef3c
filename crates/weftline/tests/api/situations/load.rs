//! Floods, crowds of clients, and messages that race a waiter's sleep.

use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, setrlimit};
use weftline::{Endpoint, Error, Event, Filter, Header, Level, Rights, limits};
use weftline_testkit::sized;

use crate::heap;
use crate::job::{Job, Plan, be_patient, open, pair};
use crate::listen::KEY;
use crate::support::*;

/// With no progress thread and no timeout, a missed wake-up is a hang.
fn race_sleep(spin: &'static str) {
    let both = |mut endpoint: Endpoint, job: &mut Job| {
        for round in 0..1500u64 {
            // Some bursts are long enough for their ring to be polled, which falling asleep must undo.
            let burst = if round % 8 < 2 { 12 } else { 1 };
            for index in 0..burst {
                if round as usize % 2 != job.rank {
                    assert_eq!(endpoint.recv(Filter::ANY, &mut []).unwrap().tag, round);
                    continue;
                }
                let due = Instant::now() + Duration::from_nanos(round * 7919 % 150_000);
                while index == burst - 1 && Instant::now() < due {}
                endpoint.send(job.peer, round, b"").unwrap();
            }
        }
    };
    let plan = Plan::of(2).set("WEFTLINE_PROGRESS", "manual").set("WEFTLINE_PEER_TIMEOUT", "never");
    plan.set("WEFTLINE_SPIN", spin).run(both, both);
}

#[test]
fn no_wake_up_is_missed_by_a_waiter_that_sleeps_at_once() {
    race_sleep("0");
}

#[test]
fn no_wake_up_is_missed_by_a_waiter_that_spins_first() {
    race_sleep("50us");
}

#[test]
fn flood_of_small_messages_waits_for_a_peer_that_posts_no_receive() {
    let count: u64 = sized(50_000, 10_000_000);
    Plan::of(2).set("WEFTLINE_EAGER_BUDGET", "2m").set("WEFTLINE_LOG", "off").run(
        |mut a, job| {
            exchange(&mut a, job.peer);
            a.set_timeout(Some(Duration::from_millis(200)));
            let stuck = (0..count).find(|n| a.send(job.peer, 1, &n.to_le_bytes()).is_err());
            be_patient(&mut a);
            job.meet();
            (stuck.expect("it never waited")..count)
                .for_each(|n| a.send(job.peer, 1, &n.to_le_bytes()).unwrap());
        },
        |mut b, job| {
            exchange(&mut b, job.peer);
            job.meet();
            // The send that timed out may have been withdrawn, but not yet here.
            let (mut next, mut bytes) = (0, [0; 8]);
            while next < count {
                match b.recv(1, &mut bytes) {
                    Err(Error::Refused { fault: weftline::Fault::Withdrawn, .. }) => continue,
                    result => _ = result.unwrap(),
                }
                assert_eq!(u64::from_le_bytes(bytes), next);
                assert!(heap::bytes() < 6 << 20, "it holds {} bytes", heap::bytes());
                next += 1;
            }
        },
    );
}

fn limit_descriptors() {
    setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
}

/// Sends a number to a server, and expects it back.
fn visit(client: &mut Endpoint, at: &str, number: u64) {
    let server = client.connect(at, KEY).unwrap();
    client.send(server, number, b"").unwrap();
    client.recv(Filter::tag(number).peer(server), &mut []).unwrap();
}

#[test]
fn clients_by_the_thousand_pass_through_64_descriptors_and_leave_nothing() {
    // The table of peers doubles once as their numbers wrap round it.
    let settled_at = limits::PAST_PEERS + sized(80, 1500);
    let clients = settled_at + sized(150, 6000);
    Plan::of(2).links("shm,tcp").run(
        |mut a, job| {
            limit_descriptors();
            let listener = a.listen("127.0.0.1:0", KEY).unwrap();
            job.tell(listener.local_addr());
            let _region = Origin::Allocated.offer(&mut a, job, 8, Rights::ALL);
            let (mut first, mut settled) = (None, None);
            for number in 0..clients {
                let client = a.accept(&listener).unwrap();
                let tag = a.recv(Filter::ANY.peer(client), &mut []).unwrap().tag;
                a.send(client, tag, b"").unwrap();
                assert_gone(a.recv(Filter::ANY.peer(client), &mut []), client);
                assert!(matches!(a.next_event(), Some(Event::Gone { peer, .. }) if peer == client));
                while a.next_path_change().is_some() {}
                first.get_or_insert(client);
                weftline_testkit::tell(crate::job::BUSY);
                if number == settled_at {
                    job.meet();
                    settled = Some((open_descriptors(), heap::bytes()));
                    job.meet();
                }
            }
            let (descriptors, bytes) = settled.unwrap();
            eventually(|| (open_descriptors() <= descriptors).then_some(()));
            assert!(heap::bytes() < bytes + 2000, "the heap grew from {bytes} to {}", heap::bytes());

            // The first is forgotten, and its number leads to no other. One that was given stays.
            assert_eq!((a.address_of(first.unwrap()), a.peers().count()), (None, limits::PAST_PEERS + 3));
            assert_gone(a.send(first.unwrap(), 1, b""), first.unwrap());
            assert_gone(a.probe(Filter::ANY.peer(first.unwrap())), first.unwrap());
            job.meet();
            exchange(&mut a, job.peer);
        },
        |mut b, job| {
            let (at, key) = (job.hear::<String>(), weftline::Key::from_bits(job.hear()));
            for number in 0..clients {
                let mut config = weftline::Config::from_env().unwrap();
                config.links = Some(vec![["shm", "tcp"][number % 2].into()]);
                config.progress = weftline::Progress::Manual;
                let mut client = Endpoint::with_config(config).unwrap();
                visit(&mut client, &at, number as u64);
                let region = weftline::Remote::new(client.peer(&job.addresses[0]), key);
                assert_eq!(client.fetch_add(region, 1u64).unwrap(), number as u64);
                drop(client);
                if number == settled_at {
                    job.meet();
                    job.meet();
                }
            }
            // Its channel would count among the server's descriptors.
            job.meet();
            exchange(&mut b, job.peer);
        },
    );
}

#[test]
fn at_the_descriptor_limit_an_error_names_it_nothing_spins_and_service_resumes() {
    const WAIT: Duration = Duration::from_millis(300);
    pair(
        |mut a, job| {
            limit_descriptors();
            let listener = a.listen("127.0.0.1:0", KEY).unwrap();
            // A client's handshake may meet the limit at any of its steps.
            for spare in 0..5 {
                let mut hoard: Vec<_> =
                    std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
                hoard.truncate(hoard.len() - spare);
                job.tell(listener.local_addr());
                if spare == 0 {
                    assert_says(Endpoint::open(), "limit of 64 open descriptors");
                    assert_says(a.accept(&listener), "limit of 64 open descriptors");
                }
                let before = cpu_time();
                a.set_timeout(Some(WAIT));
                assert_timed_out(a.recv(u64::MAX, &mut []));
                assert!(cpu_time() - before < WAIT / 3, "it used {:?}", cpu_time() - before);
                be_patient(&mut a);

                drop(hoard);
                let client = a.recv(spare as u64, &mut []).unwrap().peer;
                a.send(client, spare as u64, b"").unwrap();
                assert_gone(a.recv(Filter::ANY.peer(client), &mut []), client);
            }
        },
        |_, job| (0..5).for_each(|spare| visit(&mut open(), &job.hear::<String>(), spare)),
    );
}

#[test]
fn client_of_a_server_that_has_no_descriptor_left_is_told_so() {
    Plan::of(2).set("WEFTLINE_PEER_TIMEOUT", "2").run(
        |mut a, job| {
            let at = job.hear::<String>();
            assert_says(
                a.send(job.peer, Header::tag(1).level(Level::Delivered), b""),
                "limit of open descriptors",
            );
            assert_says(a.connect(&at, KEY), "limit of open descriptors");
            job.meet();
            job.meet();
            a.connect(at, KEY).unwrap();
            job.meet();
        },
        |mut b, job| {
            limit_descriptors();
            let listener = b.listen("127.0.0.1:0", KEY).unwrap();
            let hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
            job.tell(listener.local_addr());
            job.meet();
            drop(hoard);
            job.meet();
            job.meet();
        },
    );
}
