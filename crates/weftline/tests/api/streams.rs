//! Byte streams.

use std::io::{ErrorKind, IoSlice, Read, Write};
use std::net::Shutdown;
use std::thread;
use std::time::Duration;

use weftline::stream::{BACKLOG, Listener, Stream, WINDOW_BYTES};
use weftline::{Error, SharedEndpoint, Wait};

use crate::job::{Job, Plan, sharing};
use crate::shared::block_on;
use crate::support::{BRIEF, LONG, assert_same, assert_says, assert_timed_out, eventually, pattern, sizes};

pub const PORT: u16 = 80;

pub fn listen(endpoint: &SharedEndpoint, job: &mut Job) -> Listener {
    let listener = Listener::new(endpoint, PORT).unwrap();
    job.meet();
    listener
}

pub fn open(endpoint: &SharedEndpoint, job: &mut Job) -> Stream {
    job.meet();
    Stream::open(endpoint, job.peer, PORT).unwrap()
}

/// Runs a job whose lead has opened a stream to its follower.
fn joined(plan: Plan, lead: impl FnOnce(Stream, &mut Job), follower: impl FnOnce(Stream, &mut Job)) {
    plan.share(
        |endpoint, job| lead(open(&endpoint, job), job),
        |endpoint, job| follower(listen(&endpoint, job).accept().unwrap(), job),
    );
}

fn read_all(mut stream: &Stream) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

pub fn echo(stream: &Stream) {
    let mut room = vec![0; 300_000];
    for len in [1, 300_000, 7, 4096, 70_000].into_iter().cycle() {
        match (&*stream).read(&mut room[..len]).unwrap() {
            0 => return stream.shutdown(Shutdown::Write).unwrap(),
            len => (&*stream).write_all(&room[..len]).unwrap(),
        }
    }
}

fn check_echo(stream: &Stream, lens: &[usize], seed: usize) {
    let sent = pattern(lens.iter().sum(), seed);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut rest = &sent[..];
            lens.iter().for_each(|&len| (&*stream).write_all(rest.split_off(..len).unwrap()).unwrap());
            stream.shutdown(Shutdown::Write).unwrap();
        });
        assert_same(&read_all(stream), &sent);
    });
}

#[test]
fn bytes_keep_their_order_however_they_are_cut() {
    joined(Plan::of(2).each_copy(), |stream, _| check_echo(&stream, &sizes(), 1), |stream, _| echo(&stream));
}

#[test]
fn streams_work_with_no_thread_of_ours() {
    joined(
        Plan::of(2).manual_lead(),
        |stream, _| check_echo(&stream, &[1, LONG, 9], 1),
        |stream, _| echo(&stream),
    );
}

#[test]
fn streams_work_on_the_least_eager_budget() {
    let plan = Plan::of(2).set("WEFTLINE_EAGER_BUDGET", "64k");
    joined(plan, |stream, _| check_echo(&stream, &[1, LONG, 9, 5000, 3], 1), |stream, _| echo(&stream));
}

#[test]
fn what_one_reader_leaves_of_a_write_wakes_another() {
    const ROUNDS: usize = 100;
    joined(
        Plan::of(2),
        |stream, _| {
            let read_one = || {
                let mut byte = [0];
                (&stream).read_exact(&mut byte).unwrap();
                byte[0]
            };
            for _ in 0..ROUNDS {
                thread::scope(|scope| {
                    let other = scope.spawn(read_one);
                    // Long enough for it to fall asleep.
                    thread::sleep(Duration::from_millis(2));
                    (&stream).write_all(&[0]).unwrap();
                    assert_eq!(read_one() + other.join().unwrap(), 3);
                });
            }
        },
        |stream, _| {
            for _ in 0..ROUNDS {
                (&stream).read_exact(&mut [0]).unwrap();
                (&stream).write_all(&[1, 2]).unwrap();
            }
        },
    );
}

#[test]
fn many_streams_share_a_channel() {
    const STREAMS: usize = 8;
    sharing(
        |endpoint, job| {
            job.meet();
            let talk =
                |seed| check_echo(&Stream::open(&endpoint, job.peer, PORT).unwrap(), &[9, 200_000, 1], seed);
            thread::scope(|scope| (0..STREAMS).for_each(|seed| _ = scope.spawn(move || talk(seed))));
        },
        |endpoint, job| {
            let listener = listen(&endpoint, job);
            thread::scope(|scope| {
                for stream in listener.incoming().take(STREAMS) {
                    scope.spawn(|| echo(&stream.unwrap()));
                }
            });
        },
    );
}

#[test]
fn vectored_writes_keep_their_order() {
    let sent = pattern(20_000, 1);
    joined(
        Plan::of(2),
        |mut stream, _| {
            let cuts = [0, 0, 10, 30, 6000, 6001, 20_000];
            let mut parts = Vec::from_iter(cuts.windows(2).map(|cut| IoSlice::new(&sent[cut[0]..cut[1]])));
            let mut parts = &mut parts[..];
            while !parts.is_empty() {
                let len = stream.write_vectored(parts).unwrap();
                IoSlice::advance_slices(&mut parts, len);
            }
        },
        |stream, _| assert_same(&read_all(&stream), &sent),
    );
}

#[test]
fn unread_stream_stops_its_writer_and_no_other() {
    let sent = pattern(2 * WINDOW_BYTES, 1);
    sharing(
        |endpoint, job| {
            let mut stalled = open(&endpoint, job);
            stalled.write_all(&sent[..WINDOW_BYTES]).unwrap();
            stalled.set_write_timeout(BRIEF).unwrap();
            assert_eq!(stalled.write(&sent[WINDOW_BYTES..]).unwrap_err().kind(), ErrorKind::TimedOut);
            check_echo(&Stream::open(&endpoint, job.peer, PORT).unwrap(), &[3 * WINDOW_BYTES], 2);
            job.meet();
            stalled.set_write_timeout(None).unwrap();
            stalled.write_all(&sent[WINDOW_BYTES..]).unwrap();
        },
        |endpoint, job| {
            let listener = listen(&endpoint, job);
            let stalled = listener.accept().unwrap();
            echo(&listener.accept().unwrap());
            job.meet();
            assert_same(&read_all(&stalled), &sent);
        },
    );
}

#[test]
fn read_that_times_out_loses_nothing() {
    joined(
        Plan::of(2),
        |mut stream, job| {
            assert_eq!(
                stream.set_read_timeout(Some(Duration::ZERO)).unwrap_err().kind(),
                ErrorKind::InvalidInput
            );
            assert_timed_out(stream.read_for(&mut [0], Some(Duration::ZERO)));
            stream.set_read_timeout(BRIEF).unwrap();
            assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), ErrorKind::TimedOut);
            assert_eq!(stream.read(&mut []).unwrap(), 0);
            job.meet();
            stream.set_read_timeout(None).unwrap();
            assert_eq!(read_all(&stream), b"late");
        },
        |mut stream, job| {
            job.meet();
            stream.write_all(b"late").unwrap();
        },
    );
}

#[test]
fn end_of_a_burst_arrives_though_its_writer_makes_no_further_call() {
    // The answers earn the writer the trust that lets its last burst be held.
    const ROUNDS: usize = 50;
    let bytes = pattern(9 * 20_000, 0);
    joined(
        Plan::of(2),
        |mut stream, job| {
            for round in 1..=ROUNDS {
                bytes.chunks(20_000).for_each(|write| stream.write_all(write).unwrap());
                if round < ROUNDS {
                    stream.read_exact(&mut [0]).unwrap();
                }
            }
            job.meet();
        },
        |mut stream, job| {
            let mut room = vec![0; bytes.len()];
            for _ in 0..ROUNDS {
                stream.read_exact(&mut room).unwrap();
                assert_same(&room, &bytes);
                stream.write_all(&[0]).unwrap();
            }
            job.meet();
        },
    );
}

#[test]
fn long_write_has_let_go_of_its_bytes_though_its_reader_has_none_yet() {
    let sent = pattern(WINDOW_BYTES / 2, 3);
    joined(
        Plan::of(2).set("WEFTLINE_PROGRESS", "manual"),
        |mut stream, job| {
            job.meet();
            let mut buffer = sent.clone();
            stream.write_all(&buffer).unwrap();
            buffer.fill(0);
            job.meet();
            stream.shutdown(Shutdown::Write).unwrap();
            assert_eq!(read_all(&stream), b"");
        },
        |stream, job| {
            job.meet();
            job.meet();
            assert_same(&read_all(&stream), &sent);
        },
    );
}

#[test]
fn half_closed_stream_still_carries_the_answer() {
    joined(
        Plan::of(2),
        |mut stream, _| {
            stream.write_all(b"question").unwrap();
            stream.shutdown(Shutdown::Write).unwrap();
            assert_eq!(stream.write(b"more").unwrap_err().kind(), ErrorKind::BrokenPipe);
            assert_same(&read_all(&stream), &pattern(LONG, 1));
        },
        |mut stream, _| {
            assert_eq!(read_all(&stream), b"question");
            stream.write_all(&pattern(LONG, 1)).unwrap();
        },
    );
}

#[test]
fn writes_to_a_dropped_stream_fail() {
    joined(
        Plan::of(2),
        |mut stream, job| {
            assert_eq!(
                stream.write_all(&vec![0; 2 * WINDOW_BYTES]).unwrap_err().kind(),
                ErrorKind::BrokenPipe
            );
            assert_eq!(read_all(&stream), b"");
            job.meet();
        },
        |stream, job| {
            let _endpoint = stream.endpoint().clone();
            drop(stream);
            job.meet();
        },
    );
}

#[test]
fn bytes_written_just_before_exit_arrive() {
    joined(
        Plan::of(2),
        |stream, job| {
            job.outlive();
            let mut bytes = vec![0; LONG];
            (&stream).read_exact(&mut bytes).unwrap();
            assert_same(&bytes, &pattern(LONG, 1));
        },
        |mut stream, _| {
            stream.write_all(&pattern(LONG, 1)).unwrap();
            stream.flush().unwrap();
            std::process::exit(0);
        },
    );
}

#[test]
fn death_of_the_peer_is_an_error_and_not_the_end() {
    joined(
        Plan::of(2),
        |mut stream, job| {
            eventually(|| (stream.unread() == 4).then_some(()));
            job.kill();
            let mut bytes = Vec::new();
            assert_eq!(stream.read_to_end(&mut bytes).unwrap_err().kind(), ErrorKind::ConnectionReset);
            assert_eq!(bytes, b"last");
            assert_eq!(stream.write(b"x").unwrap_err().kind(), ErrorKind::ConnectionReset);
        },
        |mut stream, job| {
            stream.write_all(b"last").unwrap();
            job.meet();
        },
    );
}

#[test]
fn opening_fails_without_a_listener_or_room_in_its_backlog() {
    sharing(
        |endpoint, job| {
            job.meet();
            assert!(matches!(
                Stream::open(&endpoint, job.peer, 81),
                Err(Error::NotListening { port: 81, .. })
            ));
            let opening = Vec::from_iter((0..BACKLOG).map(|_| Stream::start_open(&endpoint, job.peer, PORT)));
            let streams = Vec::from_iter(opening.into_iter().map(|stream| stream.wait().unwrap()));
            assert!(matches!(Stream::open(&endpoint, job.peer, PORT), Err(Error::Overloaded { .. })));
            job.meet();
            assert!(streams.iter().all(|stream| read_all(stream).is_empty()));
        },
        |endpoint, job| {
            let listener = listen(&endpoint, job);
            assert_says(Listener::new(&endpoint, PORT), "has a listener already");
            job.meet();
            drop(listener);
            let listener = Listener::new(&endpoint, PORT).unwrap();
            let accepting = listener.start_accept();
            drop(listener);
            assert!(matches!(block_on(accepting), Err(Error::Closed)));
        },
    );
}

#[test]
fn bind_and_connect_stand_in_for_tcp() {
    const KEY_FILE: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/streams.key");
    Plan::of(2).set("WEFTLINE_KEY_FILE", KEY_FILE).share(
        |_, job| {
            let key = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
            std::fs::write(&key, "a key for one test, and no secret").unwrap();
            key.persist(KEY_FILE).unwrap();
            let listener = Listener::bind("127.0.0.1:0").unwrap();
            job.tell(listener.local_addr().unwrap());
            echo(&listener.accept().unwrap());
        },
        |_, job| check_echo(&Stream::connect(job.hear::<String>()).unwrap(), &[5, LONG], 1),
    );
}
