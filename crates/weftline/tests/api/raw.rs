//! The post-and-poll layer.

use weftline::raw::{AtomicOp, Bytes, Completion, Datatype, Kind, Post, Posted, Registration};
use weftline::{Endpoint, Fault, Filter, Header, Key, Level, Peer, Remote, Rights, limits};
use weftline_testkit::PATIENCE;
use zerocopy::IntoBytes;

use crate::job::{Plan, pair};
use crate::support::*;

/// Memory that is never freed, so that any operation may have it.
#[derive(Clone, Copy)]
struct Leaked(Bytes);

impl Leaked {
    fn new(bytes: Vec<u8>) -> Self {
        let bytes = bytes.leak();
        Self(Bytes::new(bytes.as_mut_ptr(), bytes.len()))
    }

    fn to_vec(self) -> Vec<u8> {
        // SAFETY: the tests look only once the operations that write it have completed.
        unsafe { std::slice::from_raw_parts(self.0.start, self.0.len) }.to_vec()
    }
}

fn send(endpoint: &mut Endpoint, to: Peer, header: Header, bytes: Vec<u8>, post: Post) -> Posted {
    // SAFETY: the memory is leaked.
    unsafe { endpoint.raw().send(to, header, &[Leaked::new(bytes).0], post) }.unwrap()
}

fn recv(endpoint: &mut Endpoint, tag: u64, len: usize, post: Post) -> (weftline::raw::OpId, Leaked) {
    let buffer = Leaked::new(vec![0; len]);
    // SAFETY: the memory is leaked.
    (unsafe { endpoint.raw().recv(tag.into(), &[buffer.0], post) }.unwrap(), buffer)
}

/// Sends from a buffer that is gone on return.
pub fn inject(endpoint: &mut Endpoint, to: Peer, tag: u64, bytes: &[u8]) -> Result<Posted, Fault> {
    let mut post = Post::new(0);
    post.inject = true;
    // SAFETY: an injected send is done with its memory on return.
    unsafe { endpoint.raw().send(to, tag.into(), &[Bytes::new(bytes.as_ptr(), bytes.len())], post) }
}

#[track_caller]
fn next(endpoint: &mut Endpoint) -> Completion {
    endpoint.raw().wait(Some(PATIENCE / 2)).expect("nothing completed")
}

/// Waits for the only operation under way, which must succeed.
#[track_caller]
fn finish(endpoint: &mut Endpoint, posted: Result<Posted, Fault>) {
    if posted.unwrap() != Posted::Done {
        assert_eq!(next(endpoint).fault, None);
    }
}

#[test]
fn with_no_thread_a_burst_to_a_connected_peer_needs_no_later_call() {
    Plan::of(2).manual_lead().run(
        |mut a, job| {
            while !a.raw().connect(job.peer).unwrap() {
                a.raw().progress();
            }
            (0..20).for_each(|tag| assert_eq!(inject(&mut a, job.peer, tag, b"x"), Ok(Posted::Done)));
            job.meet();
        },
        |mut b, job| {
            (0..20).for_each(|tag| assert_eq!(b.recv(Filter::ANY, &mut [0]).unwrap().tag, tag));
            job.meet();
        },
    );
}

#[test]
fn take_while_leaves_the_completion_that_is_declined() {
    let mut endpoint = crate::job::open();
    for context in 0..3 {
        let (op, _) = recv(&mut endpoint, 1, 0, Post::new(context));
        endpoint.raw().abandon(op);
    }
    let mut seen = Vec::new();
    endpoint.raw().take_while(|completion| {
        seen.push(completion.context);
        completion.context < 1
    });
    assert_eq!((seen, next(&mut endpoint).context), (vec![0, 1], 1));
    endpoint.raw().take_while(|completion| completion.context == 2);
    assert_eq!(endpoint.raw().take(), None);
}

#[test]
fn completion_describes_its_operation() {
    pair(
        |mut a, job| {
            let mut post = Post::new(u64::MAX);
            post.label = 77;
            let (_, buffer) = recv(&mut a, 3, LONG - 1, post);
            let got = eventually(|| a.raw().poll());
            assert_eq!(
                (got.context, got.label, got.kind, got.peer),
                (u64::MAX, 77, Kind::Receive, Some(job.peer))
            );
            assert_eq!((got.tag, got.has_data, got.data, got.address), (3, true, 4, buffer.0.start.addr()));
            assert_eq!((got.len, got.full_len, got.fault), (LONG - 1, LONG, Some(Fault::Truncated)));
            assert_same(&buffer.to_vec(), &pattern(LONG - 1, 0));

            let (op, _) = recv(&mut a, 9, 0, Post::new(5));
            a.raw().cancel(op);
            a.raw().cancel(op);
            assert_eq!(a.raw().take().map(|got| (got.context, got.fault)), Some((5, Some(Fault::Cancelled))));
            assert_eq!(a.raw().poll(), None);
        },
        |mut b, job| {
            assert_ne!(
                send(&mut b, job.peer, Header::tag(3).data(4), pattern(LONG, 0), Post::new(8)),
                Posted::Done
            );
            let got = next(&mut b);
            assert_eq!((got.context, got.kind, got.fault), (8, Kind::Send, None));
        },
    );
}

#[test]
fn each_level_completes_only_once_it_is_reached() {
    pair(
        |mut a, job| {
            exchange(&mut a, job.peer);
            job.stop();
            let posted = [Level::Buffered, Level::Delivered, Level::Matched].map(|level| {
                send(&mut a, job.peer, Header::tag(1).level(level), vec![1], Post::new(level as u64))
            });
            assert!(matches!(posted, [Posted::Done, Posted::Pending(_), Posted::Pending(_)]));
            assert_eq!(a.raw().wait(BRIEF), None);
            job.resume();
            assert_eq!(next(&mut a).context, Level::Delivered as u64);
            assert_eq!(a.raw().wait(BRIEF), None);
            job.meet();
            assert_eq!(next(&mut a).context, Level::Matched as u64);
        },
        |mut b, job| {
            exchange(&mut b, job.peer);
            job.meet();
            (0..3).for_each(|_| assert_eq!(b.recv(1, &mut [0]).unwrap().len, 1));
        },
    );
}

#[test]
fn injected_buffer_is_free_at_once_even_before_the_connection_and_past_the_budget() {
    const COUNT: usize = 600;
    Plan::of(2).each_copy().run(
        |mut a, job| {
            assert_eq!(inject(&mut a, job.peer, 1, &[0; limits::MAX_INJECT + 1]), Err(Fault::Invalid));
            for n in 0..COUNT {
                while inject(&mut a, job.peer, 1, &pattern(limits::MAX_INJECT - n, n)).unwrap()
                    == Posted::Busy
                {
                    a.progress();
                }
            }
            job.meet();
            assert_eq!(a.raw().poll(), None);
            a.close().unwrap();
        },
        |mut b, job| {
            job.meet();
            (0..COUNT).for_each(|n| {
                assert_same(&b.recv_vec(1, LONG).unwrap().1, &pattern(limits::MAX_INJECT - n, n))
            });
        },
    );
}

#[test]
fn quiet_operation_reports_only_failure() {
    pair(
        |mut a, job| {
            let mut post = Post::new(1);
            post.quiet = true;
            let (_, whole) = recv(&mut a, 1, LONG, post);
            post.context = 2;
            recv(&mut a, 1, 0, post);
            let got = next(&mut a);
            assert_eq!((got.context, got.fault), (2, Some(Fault::Truncated)));
            exchange(&mut a, job.peer);
            assert_eq!(a.raw().poll(), None);
            assert_same(&whole.to_vec(), &pattern(LONG, 0));
        },
        |mut b, job| {
            [LONG, 1].into_iter().for_each(|len| b.send(job.peer, 1, &pattern(len, 0)).unwrap());
            exchange(&mut b, job.peer);
        },
    );
}

#[test]
fn one_buffer_takes_many_messages_and_is_then_released() {
    const SIZES: [usize; 5] = [10, LONG, 0, 12_000, 3];
    let total: usize = SIZES.iter().sum();
    Plan::of(2).each_copy().run(
        |mut a, job| {
            for expected in [true, false] {
                let buffer = Leaked::new(vec![0; total + 1]);
                if !expected {
                    job.meet();
                    exchange(&mut a, job.peer);
                }
                // SAFETY: the memory is leaked.
                unsafe { a.raw().recv_many(Filter::ANY, buffer.0, 2, Post::new(6)) }.unwrap();
                if expected {
                    job.meet();
                    exchange(&mut a, job.peer);
                }
                for got in SIZES.map(|_| next(&mut a)) {
                    let (index, offset) = (got.tag as usize, got.address - buffer.0.start.addr());
                    assert_eq!((got.kind, offset), (Kind::Receive, SIZES[..index].iter().sum()));
                    assert_same(&buffer.to_vec()[offset..][..got.len], &pattern(SIZES[index], index));
                }
                let got = next(&mut a);
                assert_eq!((got.kind, got.context, got.fault), (Kind::Release, 6, None));
                assert_eq!(a.recv_vec(Filter::ANY, 1).unwrap().0.tag, 99);
            }
        },
        |mut b, job| {
            for _ in 0..2 {
                job.meet();
                for (index, len) in SIZES.into_iter().enumerate() {
                    b.start_send(job.peer, index as u64, pattern(len, index));
                }
                b.start_send(job.peer, 99, vec![1]);
                exchange(&mut b, job.peer);
            }
        },
    );
}

#[test]
fn fenced_access_waits_for_those_before_it() {
    Plan::of(2).each_copy().run(
        |mut a, job| {
            for _ in ORIGINS {
                let (remote, tail) = (offered(job), Leaked::new(vec![0; 8]));
                let mut fenced = Post::new(2);
                fenced.fence = true;
                // SAFETY: the memory is leaked.
                let posted = unsafe {
                    [
                        a.raw().put(remote, None, &[Leaked::new(pattern(4 * LONG, 0)).0], None, Post::new(1)),
                        a.raw().get(remote.at(4 * LONG as u64 - 8), None, &[tail.0], fenced),
                    ]
                };
                posted.into_iter().for_each(|posted| finish(&mut a, posted));
                assert_eq!(tail.to_vec(), pattern(4 * LONG, 0)[4 * LONG - 8..]);
                job.meet();
            }
        },
        |mut b, job| {
            for origin in ORIGINS {
                let _region = origin.offer(&mut b, job, 4 * LONG, Rights::ALL);
                job.meet();
            }
        },
    );
}

#[test]
fn region_with_a_chosen_key_and_base_takes_atomics_on_vectors() {
    const BASE: u64 = 0x7000_0000_0000;
    let key = Key::from_bits(42);
    pair(
        |mut a, job| {
            job.meet();
            let (remote, old) = (Remote::new(job.peer, key), Leaked::new(vec![0; 12]));
            assert_refused(a.get(remote.at(BASE - 1), &mut [0]), Fault::OutOfBounds);
            let max = (AtomicOp::Max, Datatype::F32, 3);
            let mut atomic = |operands: &[f32]| {
                // SAFETY: the memory is leaked.
                unsafe {
                    a.raw().atomic(remote.at(BASE), max, operands.as_bytes(), Some(&[old.0]), Post::new(0))
                }
            };
            assert_eq!(atomic(&[0.0; 2]), Err(Fault::Invalid));
            let posted = atomic(&[0.5, 2.5, -1.0]);
            finish(&mut a, posted);
            assert_eq!(old.to_vec(), [1f32, 2.0, -3.0].as_bytes());
            job.meet();
        },
        |mut b, job| {
            let memory = Leaked::new([1f32, 2.0, -3.0].as_bytes().into());
            let mut registration = Registration::new(Rights::ALL);
            (registration.key, registration.base) = (Some(key), BASE);
            // SAFETY: the memory is leaked.
            let [first, second] = [(); 2].map(|()| unsafe { b.raw().register(memory.0, registration) });
            assert_eq!(first.unwrap(), key);
            assert_says(second, "another region has this key");
            job.meet();
            job.meet();
            b.raw().revoke(key);
            assert_eq!(memory.to_vec(), [1f32, 2.5, -1.0].as_bytes());
        },
    );
}

#[test]
fn receives_may_outlast_a_peer_that_closes_but_not_one_that_dies() {
    let post = |a: &mut Endpoint, filter: Filter| {
        // SAFETY: it has no memory.
        unsafe { a.raw().recv(filter, &[], Post::new(0)) }.unwrap()
    };
    Plan::of(3).run(
        |mut a, job| {
            a.raw().follow_mpi();
            let [dying, closing] = [job.peers[1], job.peers[2]];
            let earlier = [dying, closing].map(|peer| post(&mut a, Filter::tag(1).peer(peer)));
            // These pass the receives above over, which moves those to the index.
            [dying, closing]
                .into_iter()
                .for_each(|peer| _ = a.recv(Filter::tag(2).peer(peer), &mut []).unwrap());
            job.meet();
            job.kill();
            (0..2).for_each(|_| _ = eventually(|| a.next_event()));
            let failed = a.raw().poll().unwrap();
            assert_eq!((failed.peer, failed.fault), (Some(dying), Some(Fault::PeerFailed)));

            let later = post(&mut a, Filter::tag(1).peer(closing));
            (0..2).for_each(|_| assert_eq!(a.raw().probe(Filter::ANY.peer(closing)), Ok(None)));
            assert!(a.raw().poll().is_none());
            for op in [earlier[1], later] {
                a.raw().cancel(op);
                assert_eq!(a.raw().poll().unwrap().fault, Some(Fault::Cancelled));
            }
        },
        |mut b, job| {
            b.send(job.peer, 2, b"").unwrap();
            job.meet();
            if job.rank == 1 {
                job.hear::<String>();
            }
        },
    );
}
