//! The `nd` link, on the double of a NetworkDirect provider that `ND_DOUBLE` names.

use std::ffi::{CStr, c_char};

use weftline::{Endpoint, Header, Level, Peer, Rights};
use weftline_sys::library::SharedLibrary;

use crate::job::{Job, Plan};
use crate::support::*;

fn double<T: Copy>(function: &str) -> T {
    // SAFETY: it is our own, and the two callers give its signatures.
    unsafe {
        SharedLibrary::open(std::env::var("ND_DOUBLE").unwrap().as_ref()).unwrap().symbol(function).unwrap()
    }
}

fn strike(adapter: i32, fault: &CStr) {
    double::<extern "C" fn(i32, *const c_char)>("nd_double_strike")(adapter, fault.as_ptr());
}

fn count(what: &CStr) -> usize {
    double::<extern "C" fn(*const c_char) -> usize>("nd_double_count")(what.as_ptr())
}

/// Whether the path that small messages take has `words` in its link and route.
fn leads(endpoint: &mut Endpoint, peer: Peer, words: &str) -> bool {
    let paths = endpoint.paths(peer);
    paths.first().is_some_and(|path| format!("{} {}", path.link, path.route).contains(words))
}

#[test]
fn long_messages_puts_and_gets_are_moved_by_the_adapter_and_nothing_is_left() {
    for adapter in ["lo", "nd-2"] {
        Plan::of(2).links("nd").set("WEFTLINE_VERBS_DEVICES", adapter).run(
            |mut a, job| {
                let remote = offered(job);
                warm(&mut a, remote);
                let (mut before, mut bytes) = (count(c"moved"), vec![0; LONG]);
                let mut assert_moved = |what: &str| {
                    let moved = count(c"moved") - std::mem::replace(&mut before, count(c"moved"));
                    assert!(moved >= LONG, "the adapter moved {moved} bytes of {what}");
                };
                a.recv(1, &mut bytes).unwrap();
                assert_same(&bytes, &pattern(LONG, 1));
                assert_moved("the message");
                a.put(remote, &pattern(LONG, 2)).unwrap();
                assert_moved("the put");
                a.get(remote, &mut bytes).unwrap();
                assert_same(&bytes, &pattern(LONG, 2));
                assert_moved("the get");
                job.meet();
                assert_ne!(count(c"objects"), 0);
                drop(a);
                assert_eq!(count(c"objects"), 0);
            },
            |mut b, job| {
                let _region = Origin::Registered.offer(&mut b, job, LONG, Rights::ALL);
                b.send(job.peer, 1, &pattern(LONG, 1)).unwrap();
                job.meet();
            },
        );
        if weftline_testkit::role().is_some() {
            break;
        }
    }
}

/// Checked traffic that is under way as each fault strikes, and goes on until the lead is on the path that it should be.
fn outlives(fault: &'static CStr) {
    let lead = |mut a: Endpoint, job: &mut Job| {
        let mut round = 0;
        let mut work_until = |words: &str, blow: &dyn Fn()| {
            let mut blow = Some(blow);
            eventually(|| {
                let lens = [8, 5000, LONG];
                let sends = lens.map(|len| a.start_send(job.peer, 1, pattern(len, round)));
                blow.take().inspect(|blow| blow());
                lens.iter()
                    .for_each(|&len| assert_same(&a.recv_vec(2, LONG).unwrap().1, &pattern(len, round)));
                sends.into_iter().for_each(|send| drop(succeed(&mut a, send)));
                round += 1;
                leads(&mut a, job.peer, words).then_some(())
            });
        };
        work_until("nd ", &|| ());
        work_until("nd nd-2:1", &|| strike(0, fault));
        work_until("tcp ", &|| strike(1, fault));
        work_until("nd lo:1", &|| strike(0, c"heal"));
        a.send(job.peer, Header::tag(1).level(Level::Delivered), b"").unwrap();
    };
    Plan::of(2).links("nd,tcp").run(lead, |mut b, job| {
        while let (_, bytes) = b.recv_vec(1, LONG).unwrap()
            && !bytes.is_empty()
        {
            b.start_send(job.peer, 2, bytes);
            while b.test_any().is_some() {}
        }
    });
}

#[test]
fn traffic_outlives_removed_adapters_and_returns_to_one() {
    outlives(c"remove");
}

#[test]
fn traffic_outlives_silent_adapters_and_returns_to_one() {
    outlives(c"silence");
}
