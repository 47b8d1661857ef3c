//! Peers that close, exit, are killed, or were never there.

use std::time::{Duration, Instant};

use weftline::{Atomic, Config, Endpoint, Error, Event, Fault, Filter, Header, Level, Rights};

use crate::job::{Plan, alone, open, pair};
use crate::support::*;

#[test]
fn killed_peer_fails_what_was_pending_by_name_and_others_go_on() {
    // With no timeout to fall back on, only noticing the death can end these.
    Plan::of(3).each_copy().set("WEFTLINE_PEER_TIMEOUT", "never").run(
        |mut a, job| {
            let remote = offered(job);
            exchange(&mut a, job.peer);
            job.stop();
            let from_anyone = a.start_recv_vec(1, 9);
            let pending = [
                (a.start_recv(Filter::tag(1).peer(job.peer), vec![0; 5]), 5),
                (a.start_send(job.peer, 1, vec![0; LONG]), LONG),
                (a.start_send(job.peer, Header::tag(1).level(Level::Delivered), vec![0; 6]), 6),
                (a.start_put(remote, vec![0; LONG], Some(1)), LONG),
                (a.start_get(remote, vec![0; 7]), 7),
                (a.start_atomic(remote, Atomic::Swap(1u32)), 4),
                (a.start_flush(job.peer), 0),
            ];
            job.kill();
            let killed = Instant::now();
            for (operation, len) in pending {
                let finished = a.wait(operation).unwrap();
                assert_gone(finished.result, job.peer);
                assert_eq!(finished.buffer.into_vec().len(), len);
            }
            assert!(killed.elapsed() < Duration::from_secs(10));
            assert!(
                matches!(a.next_event(), Some(Event::Gone { peer, orderly: false, .. }) if peer == job.peer)
            );
            assert_says(a.send(job.peer, 1, b""), &format!("{:?}", job.addresses[1]));
            assert_gone(a.probe(Filter::ANY.peer(job.peer)), job.peer);
            job.meet();
            assert_eq!(succeed(&mut a, from_anyone), b"alive");
        },
        |mut b, job| {
            let _region = (job.rank == 1).then(|| {
                let region = Origin::Registered.offer(&mut b, job, LONG, Rights::ALL);
                exchange(&mut b, job.peer);
                region
            });
            job.meet();
            b.send(job.peer, 1, b"alive").unwrap();
        },
    );
}

#[test]
fn what_a_killed_peer_had_delivered_is_still_received() {
    pair(
        |mut a, job| {
            job.meet();
            let claim = a.claim(2).unwrap();
            job.kill();
            assert_gone(a.recv(Filter::tag(3).peer(job.peer), &mut []), job.peer);
            assert_eq!(a.recv_vec(Filter::ANY.peer(job.peer), 9).unwrap().1, b"whole");
            assert_gone(a.recv_claimed(claim, &mut vec![0; LONG]), job.peer);
        },
        |mut b, job| {
            b.send(job.peer, Header::tag(1).level(Level::Delivered), b"whole").unwrap();
            b.start_send(job.peer, 2, vec![0; LONG]);
            job.meet();
            job.meet();
        },
    );
}

#[test]
fn mapped_region_of_a_killed_peer_soon_fails() {
    pair(
        |mut a, job| {
            let remote = offered(job);
            warm(&mut a, remote);
            job.kill();
            // A program that spins on a remote lock makes no other call.
            let error = eventually(|| (0..100).find_map(|_| a.compare_swap(remote, 1u64, 2).err()));
            assert_gone::<()>(Err(error), job.peer);
        },
        |mut b, job| {
            let _region = Origin::Allocated.offer(&mut b, job, 8, Rights::ALL);
            job.meet();
        },
    );
}

#[test]
fn peer_that_closes_is_gone_in_good_order() {
    pair(
        |mut a, job| {
            let receive = a.start_recv(Filter::tag(1).peer(job.peer), vec![0; 0]);
            let send = a.start_send(job.peer, 2, vec![0; LONG]);
            exchange(&mut a, job.peer);
            assert_says(a.wait(receive).unwrap().result, "closed");
            assert_refused(a.wait(send).unwrap().result, Fault::PeerClosing);
            assert!(matches!(a.next_event(), Some(Event::Gone { orderly: true, .. })));
            a.close().unwrap();
        },
        |mut b, job| {
            exchange(&mut b, job.peer);
            b.close().unwrap();
        },
    );
}

#[test]
fn disconnect_delivers_what_is_pending_first() {
    pair(
        |mut a, job| {
            let send = a.start_send(job.peer, 1, pattern(LONG, 0));
            a.disconnect(job.peer);
            assert_gone(a.send(job.peer, 1, b"late"), job.peer);
            succeed(&mut a, send);
            job.meet();
        },
        |mut b, job| {
            assert_same(&b.recv_vec(1, LONG).unwrap().1, &pattern(LONG, 0));
            assert_gone(b.recv(Filter::ANY.peer(job.peer), &mut []), job.peer);
            job.meet();
        },
    );
}

#[test]
fn two_sides_that_close_with_unreceived_messages_do_not_wait_for_each_other() {
    let both = |mut endpoint: weftline::Endpoint, job: &mut crate::job::Job| {
        endpoint.start_send(job.peer, 1, vec![0; LONG]);
        exchange(&mut endpoint, job.peer);
        drop(endpoint);
        job.meet();
    };
    Plan::of(2).set("WEFTLINE_CLOSE_TIMEOUT", "60min").run(both, both);
}

#[test]
fn every_call_on_an_address_whose_endpoint_has_gone_fails_with_what_was_tried() {
    alone(|mut a, _| {
        let gone = open().address();
        let peer = a.peer(&gone);
        let filter = Filter::ANY.peer(peer);
        assert_says(a.send(peer, 1, b""), "tried the local socket");
        assert_gone(a.recv(filter, &mut []), peer);
        assert_gone(a.probe(filter), peer);
        assert_gone(a.claim(filter), peer);
        assert_gone(eventually(|| a.try_probe(filter).transpose()), peer);
        assert_gone(a.flush(peer), peer);
        a.close().unwrap();
    });
}

#[test]
fn peers_with_no_link_in_common_say_so() {
    Plan::of(1).links("shm").run(
        |mut a, _| {
            let mut config = weftline::Config::from_env().unwrap();
            config.links = Some(vec!["tcp".into()]);
            let mut other = weftline::Endpoint::with_config(config).unwrap();
            let (there, back) = (a.peer(&other.address()), other.peer(&a.address()));
            assert_says(a.send(there, 1, b""), "no usable link is common");
            assert!(matches!(other.send(back, 1, b""), Err(Error::PeerFailed { .. })));
        },
        |_, _| {},
    );
}

#[test]
fn burst_survives_an_exit_that_drops_nothing() {
    pair(
        |mut a, job| {
            job.outlive();
            (0..3000).for_each(|tag| {
                assert_eq!(a.recv(Filter::ANY.peer(job.peer), &mut [0; 8]).unwrap().tag, tag)
            });
        },
        |mut b, job| {
            (0..3000).for_each(|tag| b.send(job.peer, tag, &[0; 8]).unwrap());
            std::process::exit(0);
        },
    );
}

#[test]
fn exit_without_closing_fails_the_peers_receives() {
    pair(
        |mut a, job| {
            exchange(&mut a, job.peer);
            assert_gone(a.recv(Filter::ANY.peer(job.peer), &mut []), job.peer);
        },
        |mut b, job| {
            exchange(&mut b, job.peer);
            std::process::exit(0);
        },
    );
}

#[cfg(unix)]
#[test]
fn close_succeeds_though_its_last_answer_is_behind_the_peers_own_messages() {
    weftline_testkit::isolated(|| {
        for buffers in ["rmem", "wmem"] {
            std::fs::write(format!("/proc/sys/net/ipv4/tcp_{buffers}"), "4096 16384 16384").unwrap();
        }
        for link in ["tcp", "udp"].repeat(10) {
            let config = Config::from_vars([("WEFTLINE_LINKS", link)]).unwrap();
            let [mut a, mut b] = [(); 2].map(|()| Endpoint::with_config(config.clone()).unwrap());
            let (to_b, to_a) = (a.peer(&b.address()), b.peer(&a.address()));
            a.send(to_b, Header::tag(0).level(Level::Delivered), b"").unwrap();
            std::thread::scope(|scope| {
                scope.spawn(move || {
                    // The other may close at any moment.
                    let _ = (0..200).try_for_each(|_| b.send(to_a, 1, &[0; 4000]));
                    (0..10)
                        .for_each(|seed| assert_same(&b.recv_vec(1, 4000).unwrap().1, &pattern(4000, seed)));
                });
                a.probe(1).unwrap();
                (0..10).for_each(|seed| a.send(to_b, 1, &pattern(4000, seed)).unwrap());
                a.close().unwrap_or_else(|error| panic!("on {link}: {error}"));
            });
        }
    });
}
