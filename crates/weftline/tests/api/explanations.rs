//! What timeouts and metrics say.

use std::time::Duration;

use weftline::rpc::{Client, Server};
use weftline::{Filter, Rights};

use crate::job::Plan;
use crate::support::{BRIEF, assert_says, assert_timed_out, eventually, exchange};

fn series(metrics: &str, name: &str, label: &str) -> Option<f64> {
    let line = metrics
        .lines()
        .find(|line| line.starts_with(&format!("weftline_{name}{{")) && line.contains(label))?;
    line.rsplit_once(' ')?.1.parse().ok()
}

#[test]
fn a_timeout_says_whom_it_waited_for_and_what_came_instead() {
    Plan::of(2).run(
        |mut endpoint, job| {
            endpoint.probe(41).unwrap();
            endpoint.set_timeout(BRIEF);
            let text = endpoint.recv(Filter::tag(42).peer(job.peer), &mut []).unwrap_err().to_string();
            let (waited, held) = text.split_once("; ").unwrap();
            let who = waited.split_once(" for process ").unwrap().1.strip_suffix(" on tag 42").unwrap();
            assert!(
                waited.starts_with("the operation timed out: it waited ") && who.contains(" on host "),
                "{text}"
            );
            assert_eq!(held, format!("this endpoint holds a message with tag 41 from process {who}"));

            assert_says(endpoint.probe(43), "for any sender on tag 43");
            assert_says(endpoint.notification_from(Some(job.peer), Some(5)), "to put with notification 5");
            // A poll explains nothing, least of all with the words of an earlier wait.
            endpoint.set_timeout(Some(Duration::ZERO));
            assert_eq!(endpoint.probe(44).unwrap_err().to_string(), "the operation timed out");
            assert_eq!(series(&endpoint.metrics(), "timeouts_total", ""), Some(3.0));
            job.meet();
        },
        |mut endpoint, job| {
            endpoint.send(job.peer, 41, b"").unwrap();
            job.meet();
        },
    );
}

#[test]
fn a_calls_deadline_names_its_server() {
    Plan::of(2).share(
        |endpoint, job| {
            job.meet();
            let called = Client::new(&endpoint, job.peer, 7).with_timeout(BRIEF).call(b"", b"");
            assert_says(called, "to answer a call to port 7");
            assert_timed_out(Client::new(&endpoint, job.peer, 7).with_timeout(BRIEF).call(b"", b""));
            assert_says(Client::new(&endpoint, job.peer, 8).call(b"", b""), "port 8 of process ");
            job.meet();
        },
        |endpoint, job| {
            let _server = Server::new(&endpoint, 7).unwrap();
            job.meet();
            job.meet();
        },
    );
}

#[test]
fn metrics_count_every_access_mapped_or_not_and_errors_by_cause() {
    Plan::of(2).run(
        |mut endpoint, job| {
            let remote = crate::support::offered(job);
            exchange(&mut endpoint, job.peer);
            (0..200).for_each(|_| endpoint.put(remote, b"8 bytes.").unwrap());
            (0..100).for_each(|_| endpoint.get(remote, &mut [0; 8]).unwrap());
            endpoint.get(remote, &mut [0; 65]).unwrap_err();
            eventually(|| (series(&endpoint.metrics(), "pool_used_bytes", "") > Some(0.0)).then_some(()));
            endpoint.recv(1, &mut [0; 2]).unwrap_err();
            let metrics = endpoint.metrics();
            let told = [
                ("accesses_total", "put"),
                ("errors_total", "truncated"),
                ("errors_total", "out_of_bounds"),
                ("pool_used_bytes", ""),
            ]
            .map(|(name, label)| series(&metrics, name, label));
            assert_eq!(told, [200.0, 1.0, 1.0, 0.0].map(Some), "{metrics}");
            assert!(series(&metrics, "accesses_total", "\"get\"") >= Some(100.0), "{metrics}");
            job.meet();
        },
        |mut endpoint, job| {
            let _region = crate::support::Origin::Allocated.offer(&mut endpoint, job, 64, Rights::ALL);
            exchange(&mut endpoint, job.peer);
            endpoint.send(job.peer, 1, b"too long").unwrap();
            job.meet();
        },
    );
}
