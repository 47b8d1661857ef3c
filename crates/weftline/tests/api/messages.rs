//! Tagged messages: sizes, matching, probing and the shapes of buffers.

use std::io::{IoSlice, IoSliceMut};
use std::sync::Arc;

use weftline::{Address, Buffer, Error, Filter, Header, Peer, Rights, limits};

use crate::job::{Plan, alone, pair};
use crate::support::*;

/// A message in one frame, one in several, and one that waits for its receive.
const KINDS: [usize; 3] = [8, 20_000, LONG];

#[test]
fn every_size_makes_the_round_trip() {
    Plan::of(2).each_copy().run(
        |mut a, job| {
            for len in sizes() {
                a.send(job.peer, 1, &pattern(len, len)).unwrap();
                let mut buffer = vec![0; len + 9];
                assert_eq!(a.recv(2, &mut buffer).unwrap().len, len);
                assert_same(&buffer, &[pattern(len, len), vec![0; 9]].concat());
            }
            let links: Vec<_> = a.traffic(job.peer).into_iter().map(|(link, _)| link).collect();
            assert_eq!(links, [&job.link]);
        },
        |mut b, job| {
            for len in sizes() {
                let (_, bytes) = b.recv_vec(1, len).unwrap();
                b.send(job.peer, 2, &bytes).unwrap();
            }
        },
    );
}

#[test]
fn every_size_arrives_unexpected_and_is_taken_in_any_order() {
    Plan::of(2).each_copy().run(
        |mut a, job| {
            let sends: Vec<_> = sizes()
                .into_iter()
                .map(|len| a.start_send(job.peer, len as u64, pattern(len, len)))
                .collect();
            exchange(&mut a, job.peer);
            sends.into_iter().for_each(|send| _ = succeed(&mut a, send));
        },
        |mut b, job| {
            exchange(&mut b, job.peer);
            for len in sizes().into_iter().rev() {
                assert_same(&b.recv_vec(len as u64, len).unwrap().1, &pattern(len, len));
            }
        },
    );
}

#[test]
fn windows_of_mixed_short_messages_fill_their_receives_in_order() {
    // Enough to use up the first credit several times. Some carry data, and some pass over a receive.
    const WINDOWS: usize = 400;
    let len_of = |number: usize| [8, 8, 0, 8, 104, 105, 112, 113, 8, 3000][number % 10];
    let data_of = |number: usize| number.is_multiple_of(7).then_some(number as u64);
    let tag_of = |number: usize| u64::from(number % 61 == 5);
    let window = |index: usize| 64 * index..64 * (index + 1);
    pair(
        |mut a, job| {
            for index in 0..WINDOWS {
                a.recv(9, &mut []).unwrap();
                for number in window(index) {
                    let header = Header::tag(tag_of(number));
                    let header = data_of(number).map_or(header, |data| header.data(data));
                    a.send(job.peer, header, &pattern(len_of(number), number)).unwrap();
                }
            }
        },
        |mut b, job| {
            for index in 0..WINDOWS {
                let mut numbers = Vec::from_iter(window(index));
                numbers.sort_by_key(|&number| tag_of(number) * (index as u64 % 2));
                let filter = |number| Filter::tag(tag_of(number)).peer(job.peer);
                let receives =
                    Vec::from_iter(numbers.iter().map(|&it| b.start_recv(filter(it), vec![0; 3000])));
                b.send(job.peer, 9, b"").unwrap();
                for (number, receive) in numbers.into_iter().zip(receives) {
                    let finished = b.wait(receive).unwrap();
                    let envelope = finished.result.unwrap().unwrap();
                    assert_eq!((envelope.len, envelope.data), (len_of(number), data_of(number)));
                    assert_same(&finished.buffer.into_vec()[..envelope.len], &pattern(envelope.len, number));
                }
            }
            let bytes: usize = (0..64 * WINDOWS).map(len_of).sum();
            let traffic = traffic(&mut b, job.peer);
            assert_eq!(
                (traffic.messages_received, traffic.bytes_received),
                (64 * WINDOWS as u64, bytes as u64)
            );
        },
    );
}

#[test]
fn window_whose_receives_ignore_bits_and_cross_spaces_reports_each_messages_own_tag() {
    // In every other window the messages of the two spaces come in another order than their receives.
    let (space_of, numbers) = (|number: u64| u8::from(number % 8 >= 5), || 0..64u64);
    pair(
        |mut a, job| {
            for window in 0..50 {
                let mut order = Vec::from_iter(numbers());
                order.sort_by_key(|&number| space_of(number) * (window % 2));
                a.recv(9, &mut []).unwrap();
                for number in order {
                    let header = Header::tag(0x100 | number).space(space_of(number));
                    a.send(job.peer, header, &number.to_ne_bytes()).unwrap();
                }
            }
        },
        |mut b, job| {
            for _ in 0..50 {
                let filter = |number| Filter::tag(0x100).mask(!0xff).space(space_of(number)).peer(job.peer);
                let receives = Vec::from_iter(numbers().map(|it| b.start_recv(filter(it), vec![0; 8])));
                b.send(job.peer, 9, b"").unwrap();
                for (number, receive) in numbers().zip(receives) {
                    let finished = b.wait(receive).unwrap();
                    assert_eq!(finished.result.as_ref().unwrap().unwrap().tag, 0x100 | number);
                    assert_eq!(finished.into_vec().unwrap(), number.to_ne_bytes());
                }
            }
        },
    );
}

#[test]
fn end_of_an_operation_gives_its_bytes_as_one_vector_or_else_its_error() {
    alone(|mut a, _| {
        let me = a.peer(&a.address());
        let parts = a.start_send(me, 1, vec![b"to".to_vec(), b"ken".to_vec()]);
        let short = a.start_recv(1, vec![0; 2]);
        assert!(matches!(a.wait(short).unwrap().into_vec(), Err(Error::Truncated { .. })));
        assert_eq!(a.wait(parts).unwrap().into_vec().unwrap(), b"token");
    });
}

#[test]
fn every_size_streams_both_ways_at_once_in_order() {
    let both = |mut endpoint: weftline::Endpoint, job: &mut crate::job::Job| {
        let receives: Vec<_> = sizes().into_iter().map(|len| endpoint.start_recv(5, vec![0; len])).collect();
        job.meet();
        let sends: Vec<_> =
            sizes().into_iter().map(|len| endpoint.start_send(job.peer, 5, pattern(len, job.rank))).collect();
        for (len, receive) in sizes().into_iter().zip(receives) {
            assert_same(&succeed(&mut endpoint, receive), &pattern(len, 1 - job.rank));
        }
        sends.into_iter().for_each(|send| _ = succeed(&mut endpoint, send));
    };
    Plan::of(2).each_copy().run(both, both);
}

/// At full length it is past 4 GiB, and needs 9 GiB of memory.
#[test]
fn longest_message_arrives() {
    let len = weftline_testkit::sized(HUGE, 4 << 30) + 12_345;
    Plan::of(2).each_copy().run(
        |mut a, job| a.send(job.peer, 1, &pattern(len, 0)).unwrap(),
        |mut b, _| {
            let (envelope, bytes) = b.recv_vec(1, len).unwrap();
            assert_eq!((envelope.len, bytes.len()), (len, len));
            let period = pattern(65_521, 0);
            bytes.chunks(period.len()).for_each(|chunk| assert_same(chunk, &period[..chunk.len()]));
        },
    );
}

#[test]
fn tags_and_immediate_data_keep_all_64_bits() {
    let cases =
        || KINDS.into_iter().flat_map(|len| [None, Some(0), Some(u64::MAX - 1)].map(|data| (len, data)));
    pair(
        |mut a, job| {
            for (len, data) in cases() {
                let header = data.into_iter().fold(Header::tag(!(len as u64)), Header::data);
                a.send(job.peer, header, &pattern(len, 0)).unwrap();
            }
        },
        |mut b, job| {
            for (len, data) in cases() {
                let got = b.recv(Filter::ANY, &mut vec![0; len]).unwrap();
                assert_eq!((got.peer, got.tag, got.data, got.len), (job.peer, !(len as u64), data, len));
            }
        },
    );
}

#[test]
fn receive_takes_the_oldest_message_that_its_mask_accepts() {
    pair(
        |mut a, job| {
            for (index, tag) in [0x10, 0x21, 0x11, 1 << 63 | 0x21, 0x10, 0x32].into_iter().enumerate() {
                a.start_send(job.peer, Header::tag(tag).data(index as u64), pattern(KINDS[index % 3], 0));
            }
            exchange(&mut a, job.peer);
            a.close().unwrap();
        },
        |mut b, job| {
            exchange(&mut b, job.peer);
            let high = Filter::tag(u64::MAX).mask(1 << 63);
            let odd = Filter::tag(0xf1).mask(0x0f);
            let filters = [high, odd, 0x10.into(), Filter::tag(0x10).mask(!0xf), 0x32.into(), Filter::ANY];
            let taken = filters.map(|filter| b.recv_vec(filter, LONG).unwrap().0.data.unwrap());
            assert_eq!(taken, [3, 1, 0, 2, 5, 4]);
        },
    );
}

#[test]
fn message_takes_the_oldest_receive_that_accepts_it() {
    pair(
        |mut a, job| {
            let filters =
                [2.into(), Filter::ANY, Filter::tag(1).peer(job.peer), 1.into(), Filter::tag(0).mask(1)];
            let receives = filters.map(|filter| a.start_recv_vec(filter, LONG));
            job.meet();
            let taken =
                receives.map(|receive| a.wait(receive).unwrap().result.unwrap().unwrap().data.unwrap());
            assert_eq!(taken, [2, 0, 1, 4, 3]);
        },
        |mut b, job| {
            job.meet();
            for (index, tag) in [1, 1, 2, 2, 1].into_iter().enumerate() {
                b.send(job.peer, Header::tag(tag).data(index as u64), &pattern(KINDS[2 - index % 3], 0))
                    .unwrap();
            }
        },
    );
}

#[test]
fn receive_from_one_source_passes_over_the_others() {
    Plan::of(4).run(
        |mut a, job| {
            job.meet();
            for rank in [3, 1, 2] {
                let (envelope, bytes) = a.recv_vec(Filter::tag(7).peer(job.peers[rank]), 2).unwrap();
                assert_eq!((envelope.peer, bytes), (job.peers[rank], vec![rank as u8, 0]));
            }
            let mut rest =
                [(); 3].map(|()| a.recv_vec(7, 2).map(|(from, bytes)| (from.peer, bytes)).unwrap());
            rest.sort();
            assert_eq!(rest, [1, 2, 3].map(|rank| (job.peers[rank], vec![rank as u8, 1])));
        },
        |mut b, job| {
            (0..2).for_each(|turn| b.send(job.peer, 7, &[job.rank as u8, turn]).unwrap());
            job.meet();
        },
    );
}

#[test]
fn stranger_can_be_answered_and_spaces_are_apart() {
    pair(
        |_, job| {
            let mut stranger = crate::job::open();
            let to = stranger.peer(&job.addresses[1]);
            stranger.send(to, Header::tag(1).space(3), b"three").unwrap();
            stranger.send(to, 1, &stranger.address().to_bytes()).unwrap();
            assert_eq!(stranger.recv_vec(Filter::ANY, 9).unwrap().1, b"three");
        },
        |mut b, _| {
            let (envelope, address) = b.recv_vec(Filter::ANY, 64).unwrap();
            assert_eq!(b.address_of(envelope.peer), Some(Address::from_bytes(&address).unwrap()));
            let (_, word) = b.recv_vec(Filter::ANY.space(3), 9).unwrap();
            b.send(envelope.peer, 0, &word).unwrap();
        },
    );
}

#[test]
fn probe_leaves_a_message_and_claim_sets_it_aside() {
    Plan::of(2).each_copy().run(
        |mut a, job| {
            job.meet();
            for len in KINDS {
                let sends = [0, 1, 2]
                    .map(|n| a.start_send(job.peer, Header::tag(1).data(n), pattern(len, n as usize)));
                sends.into_iter().for_each(|send| _ = succeed(&mut a, send));
            }
        },
        |mut b, job| {
            assert!(b.try_probe(Filter::ANY).unwrap().is_none() && b.try_claim(1).unwrap().is_none());
            job.meet();
            for len in KINDS {
                let seen = b.probe(1).unwrap();
                assert_eq!((seen.peer, seen.len, seen.data), (job.peer, len, Some(0)));
                assert_eq!((b.try_probe(1).unwrap(), b.try_probe(2).unwrap()), (Some(seen), None));
                let (first, second) = (b.claim(1).unwrap(), b.claim(Filter::ANY).unwrap());
                assert_eq!((first.envelope(), second.envelope().data), (seen, Some(1)));
                assert_same(&b.recv_vec(1, len).unwrap().1, &pattern(len, 2));
                b.discard(second).unwrap();
                let mut buffer = vec![0; len];
                assert_eq!(b.recv_claimed(first, &mut buffer).unwrap(), seen);
                assert_same(&buffer, &pattern(len, 0));
            }
        },
    );
}

#[test]
fn truncation_tells_the_true_length_and_spoils_nothing_else() {
    let cases = || {
        let rooms = |len| [0, 1, len / 2, len - 1].map(|room| (len, room));
        KINDS.into_iter().flat_map(rooms).flat_map(|case| [(case, true), (case, false)])
    };
    Plan::of(2).each_copy().run(
        |mut a, job| {
            for ((len, room), _) in cases() {
                job.meet();
                a.send(job.peer, 1, &pattern(len, room)).unwrap();
            }
        },
        |mut b, job| {
            for ((len, room), expected) in cases() {
                let mut buffer = vec![0; room + 8];
                let error = if expected {
                    let receive = b.start_recv(1, vec![0; room]);
                    job.meet();
                    let (error, bytes) = fail(&mut b, receive);
                    buffer[..room].copy_from_slice(&bytes);
                    error
                } else {
                    job.meet();
                    b.probe(1).unwrap();
                    b.recv(1, &mut buffer[..room]).unwrap_err()
                };
                let Error::Truncated { envelope, stored, .. } = error else { panic!("{error}") };
                assert_eq!((envelope.len, stored), (len, room));
                assert_same(&buffer, &[pattern(room, room), vec![0; 8]].concat());
            }
        },
    );
}

#[test]
fn message_too_long_to_allocate_still_waits() {
    pair(
        |mut a, job| KINDS.into_iter().for_each(|len| a.send(job.peer, 1, &pattern(len, 1)).unwrap()),
        |mut b, _| {
            for len in KINDS {
                let refused = b.recv_vec(1, len - 1);
                assert!(matches!(refused, Err(Error::TooLong { envelope, .. }) if envelope.len == len));
                let receive = b.start_recv_vec(1, usize::MAX);
                assert_same(&succeed(&mut b, receive), &pattern(len, 1));
            }
        },
    );
}

#[test]
fn gathered_parts_scatter_into_other_parts() {
    // The message's length, and that of its parts at each side. Links take at most 256 parts at once.
    const CASES: [[usize; 3]; 6] = [
        [0, 1, 1],
        [30, 7, 11],
        [12_000, 5, 4097],
        [LONG, 301, 70_000],
        [LONG, 70_000, 301],
        [100_000, 13, 17],
    ];
    Plan::of(2).each_copy().run(
        |mut a, job| {
            for [len, part, _] in CASES {
                let bytes = pattern(len, part);
                let parts: Vec<_> =
                    bytes.chunks(part).flat_map(|part| [&[], part]).map(IoSlice::new).collect();
                a.send_vectored(job.peer, 1, &parts).unwrap();
                let send = a.start_send(job.peer, 2, Vec::from_iter(bytes.chunks(part).map(Vec::from)));
                assert_same(&succeed(&mut a, send), &bytes);
            }
        },
        |mut b, _| {
            for [len, seed, part] in CASES {
                let mut bytes = vec![0; len];
                let mut parts: Vec<_> = bytes.chunks_mut(part).map(IoSliceMut::new).collect();
                assert_eq!(b.recv_vectored(1, &mut parts).unwrap().len, len);
                assert_same(&bytes, &pattern(len, seed));
                let receive =
                    b.start_recv(2, Vec::from_iter(bytes.chunks(part).map(|part| vec![0; part.len()])));
                assert_same(&succeed(&mut b, receive), &bytes);
            }
        },
    );
}

#[test]
fn one_shared_buffer_goes_to_many_peers() {
    Plan::of(10).each_copy().run(
        |mut a, job| {
            let bytes = Arc::<[u8]>::from(pattern(LONG, 4));
            let mut sends: Vec<_> =
                job.peers[1..].iter().map(|&to| a.start_send(to, 1, bytes.clone())).collect();
            while !sends.is_empty() {
                let finished = a.wait_any().unwrap();
                finished.result.unwrap();
                sends.remove(sends.iter().position(|&send| send == finished.operation).unwrap());
            }
            assert_eq!(Arc::strong_count(&bytes), 1);
        },
        |mut b, _| assert_same(&b.recv_vec(1, LONG).unwrap().1, &pattern(LONG, 4)),
    );
}

#[test]
fn endpoint_reaches_itself() {
    alone(|mut a, job| {
        a.send(job.peer, 1, b"blocking").unwrap();
        assert_eq!(a.recv_vec(Filter::tag(1).peer(job.peer), 8).unwrap().1, b"blocking");
        for len in sizes() {
            let send = a.start_send(job.peer, 1, pattern(len, 2));
            assert_same(&a.recv_vec(1, len).unwrap().1, &pattern(len, 2));
            succeed(&mut a, send);
        }
        let region = a.allocate(LONG, Rights::ALL).unwrap();
        let remote = weftline::Remote::new(job.peer, region.key());
        assert_eq!((a.fetch_add(remote, 5u64).unwrap(), a.swap(remote, 0u64).unwrap()), (0, 5));
        a.put(remote, &pattern(LONG, 3)).unwrap();
        assert_same(&contents(&region), &pattern(LONG, 3));
        assert_eq!(a.paths(job.peer)[0].link, "self");
        a.close().unwrap();
    });
}

#[test]
fn wrong_arguments_are_errors_and_buffers_come_back() {
    alone(|mut a, job| {
        let (nobody, space) = (Peer::from_index(99), limits::SPACES as u8);
        assert_says(a.send(nobody, 1, b""), "peer 99");
        assert_says(a.recv(Filter::ANY.peer(nobody), &mut []), "peer 99");
        assert_says(a.probe(Filter::ANY.peer(nobody)), "peer 99");
        assert_says(a.flush(nobody), "peer 99");
        assert!(matches!(a.send(job.peer, Header::tag(1).space(space), b""), Err(Error::Invalid(_))));
        assert!(matches!(a.recv(Filter::ANY.space(space), &mut []), Err(Error::Invalid(_))));
        assert_says(a.wait_any(), "no operation");

        let send = a.start_send(nobody, 1, vec![1, 2]);
        assert_says(crate::job::open().wait(send), "another endpoint's");
        assert_eq!(fail(&mut a, send).1, [1, 2]);
        assert_says(a.wait(send), "taken already");
        let receive = a.start_recv(1, Buffer::Shared([3].into()));
        assert_says(a.wait(receive).unwrap().result, "cannot be written");
    });
}

#[test]
fn counters_follow_messages_and_bytes_on_each_side() {
    let expected = (3, KINDS.iter().sum::<usize>() as u64);
    Plan::of(2).each_copy().run(
        |mut a, job| {
            assert!(a.traffic(job.peer).is_empty());
            KINDS.into_iter().for_each(|len| a.send(job.peer, 1, &pattern(len, 0)).unwrap());
            let counted = traffic(&mut a, job.peer);
            assert_eq!(
                ((counted.messages_sent, counted.bytes_sent), counted.messages_received),
                (expected, 0)
            );
        },
        |mut b, job| {
            let receives = KINDS.map(|len| b.start_recv(1, vec![0; len]));
            receives.into_iter().for_each(|receive| _ = succeed(&mut b, receive));
            let counted = traffic(&mut b, job.peer);
            assert_eq!(
                ((counted.messages_received, counted.bytes_received), counted.bytes_sent),
                (expected, 0)
            );
        },
    );
}

#[test]
fn many_processes_that_connect_at_once_exchange_all_to_all() {
    let ranks = weftline_testkit::sized(16, 64);
    let each = |mut endpoint: weftline::Endpoint, job: &mut crate::job::Job| {
        job.meet();
        for len in [8, 100_000] {
            let sends: Vec<_> = (job.peers.iter().enumerate())
                .map(|(rank, &to)| endpoint.start_send(to, 1, pattern(len, ranks * job.rank + rank)))
                .collect();
            for (rank, &from) in job.peers.iter().enumerate() {
                let (_, bytes) = endpoint.recv_vec(Filter::tag(1).peer(from), len).unwrap();
                assert_same(&bytes, &pattern(len, ranks * rank + job.rank));
            }
            sends.into_iter().for_each(|send| _ = succeed(&mut endpoint, send));
        }
        assert_eq!(endpoint.peers().count(), ranks);
        endpoint.close().unwrap();
    };
    Plan::of(ranks).run(each, each);
}

#[test]
fn calls_that_cross_end_in_one_channel() {
    let both = |_, job: &mut crate::job::Job| {
        for round in 0..40u8 {
            let mut endpoint = crate::job::open();
            job.tell(endpoint.address());
            let peer = endpoint.peer(&job.hear());
            let sends = [0, 1, 2].map(|turn| endpoint.start_send(peer, 1, vec![round, turn]));
            (0..3).for_each(|turn| assert_eq!(endpoint.recv_vec(1, 2).unwrap().1, [round, turn]));
            sends.into_iter().for_each(|send| _ = succeed(&mut endpoint, send));
            exchange(&mut endpoint, peer);
            assert_eq!((endpoint.try_probe(Filter::ANY).unwrap(), endpoint.peers().count()), (None, 1));
            endpoint.close().unwrap();
        }
    };
    pair(both, both);
}
