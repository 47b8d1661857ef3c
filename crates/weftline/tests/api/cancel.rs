//! Cancellation and timeouts: before the peer has heard, mid-transfer, and with the peer stopped.

use std::time::Duration;

use weftline::{Atomic, Endpoint, Error, Fault, Filter, Header, Level, Rights};

use crate::job::{Plan, be_patient, pair};
use crate::support::*;

/// No pattern has this byte.
const SCRIBBLE: u8 = 0xff;
const MIDDLING: usize = 4 << 20;

/// Repeats a call with ever longer timeouts until it succeeds, so that some run out mid-transfer.
fn with_growing_timeouts(endpoint: &mut Endpoint, mut call: impl FnMut(&mut Endpoint, u64) -> bool) {
    let succeeds = |&attempt: &u64| {
        endpoint.set_timeout(Some(Duration::from_micros((20 << attempt) - 20)));
        call(endpoint, attempt)
    };
    (0..24).find(succeeds).expect("no timeout was long enough");
    be_patient(endpoint);
}

#[track_caller]
fn in_time<T>(result: weftline::Result<T>) -> bool {
    match result {
        Ok(_) => true,
        Err(Error::TimedOut) => false,
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn cancelled_or_timed_out_receive_takes_no_later_message() {
    pair(
        |mut a, job| {
            let receive = a.start_recv(1, vec![7; 4]);
            a.set_timeout(BRIEF);
            assert_timed_out(a.wait(receive));
            a.cancel(receive);
            assert!(matches!(fail(&mut a, receive), (Error::Cancelled, bytes) if bytes == [7; 4]));
            let mut buffer = [7; 4];
            assert_timed_out(a.recv(Filter::tag(1).peer(job.peer), &mut buffer));
            assert_timed_out(a.probe(1));
            assert_timed_out(a.claim(1));
            assert_timed_out(a.notification());
            be_patient(&mut a);
            job.meet();
            exchange(&mut a, job.peer);
            assert_eq!((a.recv_vec(1, 4).unwrap().1, buffer), (b"late".into(), [7; 4]));
        },
        |mut b, job| {
            job.meet();
            b.send(job.peer, 1, b"late").unwrap();
            exchange(&mut b, job.peer);
        },
    );
}

#[test]
fn cancelled_or_timed_out_send_is_never_received() {
    let matched = Header::tag(1).level(Level::Matched);
    Plan::of(2).each_copy().manual_lead().run(
        |mut a, job| {
            // The first is cancelled before there is a connection.
            for (header, len) in [(1.into(), 8), (matched, 8), (matched, 12_000), (1.into(), LONG)] {
                let send = a.start_send(job.peer, header, pattern(len, 0));
                a.cancel(send);
                assert!(matches!(fail(&mut a, send), (Error::Cancelled, bytes) if bytes == pattern(len, 0)));
                exchange(&mut a, job.peer);
            }
            a.set_timeout(BRIEF);
            assert_timed_out(a.send(job.peer, matched, b"short"));
            assert_timed_out(a.send(job.peer, 1, &pattern(LONG, 0)));
            be_patient(&mut a);
            a.send(job.peer, 1, b"kept").unwrap();
            exchange(&mut a, job.peer);
        },
        |mut b, job| {
            (0..5).for_each(|_| exchange(&mut b, job.peer));
            assert_eq!(b.recv_vec(Filter::ANY, LONG).unwrap().1, b"kept");
        },
    );
}

#[test]
fn send_that_is_cancelled_as_it_is_matched_has_one_outcome_on_both_sides() {
    const ROUNDS: u64 = 60;
    Plan::of(2).each_copy().run(
        |mut a, job| {
            let mut sent = Vec::new();
            for round in 0..ROUNDS {
                let header = Header::tag(1).data(round).level(Level::Matched);
                let send = a.start_send(job.peer, header, pattern([8, 20_000, LONG][round as usize % 3], 0));
                (0..round % 7).for_each(|_| a.progress());
                a.cancel(send);
                match a.wait(send).unwrap().result {
                    Ok(_) => sent.push(round),
                    Err(error) => assert!(matches!(error, Error::Cancelled), "{error}"),
                }
            }
            a.send(job.peer, 1, b"").unwrap();
            assert_eq!(job.hear::<String>(), format!("{sent:?}"));
        },
        |mut b, job| {
            let received = std::iter::from_fn(|| {
                let (envelope, bytes) = b.recv_vec(1, LONG).unwrap();
                assert_same(&bytes, &pattern(envelope.len, 0));
                envelope.data
            });
            job.tell(format!("{:?}", Vec::from_iter(received)));
        },
    );
}

#[test]
fn receive_that_times_out_mid_transfer_loses_nothing_and_lets_go_of_its_buffer() {
    Plan::of(2).each_copy().run(
        |mut a, job| {
            exchange(&mut a, job.peer);
            let mut abandoned = Vec::new();
            with_growing_timeouts(&mut a, |a, _| {
                let mut buffer = vec![0; HUGE];
                let done = in_time(a.recv(1, &mut buffer));
                if done {
                    assert_same(&buffer, &pattern(HUGE, 1));
                } else if buffer[0] != 0 {
                    buffer.fill(SCRIBBLE);
                    abandoned.push(buffer);
                }
                done
            });
            assert_eq!(a.recv_vec(1, 4).unwrap().1, b"next");
            abandoned.iter().for_each(|buffer| assert_same(buffer, &vec![SCRIBBLE; HUGE]));
        },
        |mut b, job| {
            let send = b.start_send(job.peer, 1, pattern(HUGE, 1));
            b.send(job.peer, 1, b"next").unwrap();
            exchange(&mut b, job.peer);
            succeed(&mut b, send);
        },
    );
}

#[test]
fn receive_from_a_stopped_sender_times_out_and_succeeds_later() {
    Plan::of(2).set("WEFTLINE_CROSS_COPY", "never").run(
        |mut a, job| {
            let claim = a.claim(1).unwrap();
            job.stop();
            a.set_timeout(BRIEF);
            let mut first = vec![0; LONG];
            // A network card needs nothing of the sender's process.
            let done = in_time(a.recv_claimed(claim, &mut first));
            assert!(!done || job.link == "verbs");
            be_patient(&mut a);
            job.resume();
            if !done {
                first.fill(SCRIBBLE);
                assert_same(&a.recv_vec(1, LONG).unwrap().1, &pattern(LONG, 1));
                assert_same(&first, &vec![SCRIBBLE; LONG]);
            }
        },
        |mut b, job| b.send(job.peer, 1, &pattern(LONG, 1)).unwrap(),
    );
}

#[test]
fn send_that_times_out_mid_transfer_never_shows_what_its_buffer_holds_later() {
    Plan::of(2).each_copy().run(
        |mut a, job| {
            exchange(&mut a, job.peer);
            let mut scribbled = Vec::new();
            with_growing_timeouts(&mut a, |a, attempt| {
                let mut buffer = pattern(MIDDLING, attempt as usize);
                let done = in_time(a.send(job.peer, Header::tag(1).data(attempt), &buffer));
                buffer.fill(SCRIBBLE);
                scribbled.push(buffer);
                done
            });
            a.send(job.peer, 1, b"").unwrap();
            assert_eq!(job.hear::<usize>(), scribbled.len() - 1);
        },
        |mut b, job| {
            exchange(&mut b, job.peer);
            let (mut buffer, mut last) = (vec![0; MIDDLING], None);
            loop {
                match b.recv(1, &mut buffer).map(|envelope| envelope.data) {
                    Ok(None) => break job.tell(last.unwrap()),
                    Ok(Some(attempt)) => {
                        assert_same(&buffer, &pattern(MIDDLING, *last.insert(attempt) as usize))
                    }
                    withdrawn => assert_refused(withdrawn, Fault::Withdrawn),
                }
            }
        },
    );
}

#[test]
fn send_to_a_stopped_receiver_times_out_and_its_receive_is_told() {
    Plan::of(2).each_copy().run(
        |mut a, job| {
            exchange(&mut a, job.peer);
            job.meet();
            job.stop();
            a.set_timeout(BRIEF);
            let mut buffer = pattern(HUGE, 0);
            assert_timed_out(a.send(job.peer, 1, &buffer));
            buffer.fill(SCRIBBLE);
            be_patient(&mut a);
            job.resume();
            a.send(job.peer, 1, b"next").unwrap();
            job.meet();
        },
        |mut b, job| {
            let receive = b.start_recv(1, vec![0; HUGE]);
            exchange(&mut b, job.peer);
            job.meet();
            assert_refused(b.wait(receive).unwrap().result, Fault::Withdrawn);
            assert_eq!(b.recv_vec(1, 4).unwrap().1, b"next");
            job.meet();
        },
    );
}

#[test]
fn claimed_message_that_its_sender_gave_up_fails_its_receive() {
    Plan::of(2).each_copy().run(
        |mut a, job| {
            exchange(&mut a, job.peer);
            let mut bytes = pattern(LONG, 0);
            let post = weftline::raw::Post::new(0);
            let parts = [weftline::raw::Bytes::new(bytes.as_ptr(), LONG)];
            // SAFETY: the bytes are left alone until the send has been abandoned.
            let posted = unsafe { a.raw().send(job.peer, 1.into(), &parts, post) };
            let Ok(weftline::raw::Posted::Pending(send)) = posted else { panic!("{posted:?}") };
            job.meet();
            a.raw().abandon(send);
            bytes.fill(SCRIBBLE);
            exchange(&mut a, job.peer);
            job.meet();
        },
        |mut b, job| {
            exchange(&mut b, job.peer);
            let claim = b.claim(1).unwrap();
            job.meet();
            exchange(&mut b, job.peer);
            assert_refused(b.recv_claimed(claim, &mut vec![0; LONG]), Fault::Withdrawn);
            job.meet();
        },
    );
}

#[test]
fn accesses_to_a_stopped_peer_time_out_and_let_go_of_their_buffers() {
    Plan::of(2).each_copy().run(
        |mut a, job| {
            let remote = offered(job);
            // Made first: once a udp path has stalled no access starts, and a flush has none to wait for.
            let mut buffers = [vec![0; 8], vec![0; LONG], pattern(HUGE, 0)];
            exchange(&mut a, job.peer);
            job.stop();
            a.set_timeout(BRIEF);
            assert_timed_out(a.get(remote, &mut buffers[0]));
            assert_timed_out(a.get(remote, &mut buffers[1]));
            assert_timed_out(a.put(remote.at(8), &buffers[2]));
            assert_timed_out(a.fetch_add(remote, 1u64));
            assert_timed_out(a.flush(job.peer));
            buffers.iter_mut().for_each(|buffer| buffer.fill(SCRIBBLE));
            be_patient(&mut a);
            job.resume();
            a.flush(job.peer).unwrap();
            assert!(a.fetch_add(remote, 0u64).unwrap() <= 1);
            buffers.iter().for_each(|buffer| assert_same(buffer, &vec![SCRIBBLE; buffer.len()]));
            job.meet();
        },
        |mut b, job| {
            let region = Origin::Registered.offer(&mut b, job, HUGE + 8, Rights::ALL);
            exchange(&mut b, job.peer);
            job.meet();
            assert!(!contents(&region).contains(&SCRIBBLE), "a put read its buffer after it had timed out");
        },
    );
}

#[test]
fn puts_and_gets_that_time_out_mid_transfer_leave_the_channel_sound() {
    Plan::of(2).each_copy().run(
        |mut a, job| {
            let (remote, mut scribbled) = (offered(job), Vec::new());
            exchange(&mut a, job.peer);
            for putting in [true, false] {
                with_growing_timeouts(&mut a, |a, _| {
                    let mut buffer = if putting { pattern(MIDDLING, 1) } else { vec![0; MIDDLING] };
                    let done =
                        in_time(if putting { a.put(remote, &buffer) } else { a.get(remote, &mut buffer) });
                    if done {
                        assert_same(&buffer, &pattern(MIDDLING, 1));
                    }
                    buffer.fill(SCRIBBLE);
                    scribbled.push(buffer);
                    done
                });
                a.flush(job.peer).unwrap();
            }
            scribbled.iter().for_each(|buffer| assert_same(buffer, &vec![SCRIBBLE; MIDDLING]));
            a.close().unwrap();
            job.meet();
        },
        |mut b, job| {
            let _region = Origin::Registered.offer(&mut b, job, MIDDLING, Rights::ALL);
            exchange(&mut b, job.peer);
            job.meet();
        },
    );
}

#[test]
fn cancelled_accesses_hand_their_buffers_back() {
    Plan::of(2).each_copy().manual_lead().run(
        |mut a, job| {
            let remote = offered(job);
            let early = a.start_atomic(remote, Atomic::FetchAdd(1u64));
            a.cancel(early);
            assert!(matches!(fail(&mut a, early).0, Error::Cancelled));
            exchange(&mut a, job.peer);
            job.stop();
            let accesses =
                [a.start_put(remote.at(8), pattern(HUGE, 0), Some(1)), a.start_get(remote, vec![0; HUGE])];
            accesses.into_iter().for_each(|access| a.cancel(access));
            job.resume();
            for access in accesses {
                assert!(matches!(fail(&mut a, access), (Error::Cancelled, bytes) if bytes.len() == HUGE));
            }
            assert_eq!(a.fetch_add(remote, 0u64).unwrap(), 0);
            job.meet();
        },
        |mut b, job| {
            let _region = Origin::Registered.offer(&mut b, job, HUGE + 8, Rights::ALL);
            exchange(&mut b, job.peer);
            job.meet();
            assert_eq!(b.try_notification(), None);
        },
    );
}

#[test]
fn send_to_a_peer_stopped_before_the_handshake_times_out_and_can_be_repeated() {
    pair(
        |mut a, job| {
            job.stop();
            a.set_timeout(BRIEF);
            assert_timed_out(a.send(job.peer, 1, b"first"));
            be_patient(&mut a);
            job.resume();
            a.send(job.peer, 1, b"second").unwrap();
        },
        |mut b, _| assert_eq!(b.recv_vec(1, 9).unwrap().1, b"second"),
    );
}
