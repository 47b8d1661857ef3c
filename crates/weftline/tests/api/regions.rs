//! Remote memory: puts, gets, lists, notifications, atomics, and what guards a region.

use weftline::{Atomic, Error, Fault, Key, Piece, Remote, Rights, limits};

use crate::job::{Plan, alone, be_patient, pair};
use crate::support::*;

#[test]
fn puts_and_gets_of_every_size_touch_only_their_bytes() {
    let len = sizes().into_iter().max().unwrap() + 100;
    Plan::of(2).each_copy().run(
        |mut a, job| {
            for _ in ORIGINS {
                let (remote, mut model) = (offered(job), vec![0; len]);
                for size in sizes() {
                    let (bytes, offset) = (pattern(size, size), size % 61);
                    a.put(remote.at(offset as u64), &bytes).unwrap();
                    model[offset..][..size].copy_from_slice(&bytes);
                    let mut back = vec![0; size + 99];
                    a.get(remote, &mut back).unwrap();
                    assert_same(&back, &model[..size + 99]);
                }
                a.put(remote, &pattern(len, 1)).unwrap();
                job.meet();
            }
        },
        |mut b, job| {
            for origin in ORIGINS {
                let region = origin.offer(&mut b, job, len, Rights::ALL);
                job.meet();
                assert_same(&contents(&region), &pattern(len, 1));
            }
        },
    );
}

#[test]
fn allocated_region_on_this_host_needs_nothing_of_its_owner() {
    Plan::of(2).links("shm").run(
        |mut a, job| {
            let remote = offered(job);
            warm(&mut a, remote);
            job.stop();
            a.put(remote.at(8), &pattern(LONG, 0)).unwrap();
            let mut back = vec![0; LONG];
            a.get(remote.at(8), &mut back).unwrap();
            assert_same(&back, &pattern(LONG, 0));
            assert_eq!((a.fetch_add(remote, 2u64).unwrap(), a.swap(remote, 0u64).unwrap()), (0, 2));
            a.flush(job.peer).unwrap();
            job.resume();
            job.meet();
        },
        |mut b, job| {
            let _region = Origin::Allocated.offer(&mut b, job, LONG + 8, Rights::ALL);
            job.meet();
        },
    );
}

#[test]
fn each_right_allows_only_its_own_access() {
    let (read, write, atomic) = (Rights::READ, Rights::WRITE, Rights::ATOMIC);
    let all_rights = [Rights::NONE, read, write, atomic, read | write, read | atomic, write | atomic];
    let cases = || ORIGINS.into_iter().flat_map(|origin| all_rights.map(|rights| (origin, rights)));
    pair(
        |mut a, job| {
            for (_, rights) in cases() {
                let remote = offered(job);
                warm(&mut a, remote);
                let check = |right, result: weftline::Result<()>| match rights.contains(right) {
                    true => result.unwrap(),
                    false => assert_refused(result, Fault::Forbidden),
                };
                for len in [8, 20_000] {
                    check(read, a.get(remote, &mut vec![0; len]));
                    check(write, a.put_notify(remote.at(8), &pattern(len, 0), 1));
                }
                check(atomic, a.fetch_add(remote, 1u32).map(|_| ()));
                exchange(&mut a, job.peer);
            }
        },
        |mut b, job| {
            for (origin, rights) in cases() {
                let region = origin.offer(&mut b, job, 20_008, rights);
                exchange(&mut b, job.peer);
                let (bytes, notified) =
                    (contents(&region), std::iter::from_fn(|| b.try_notification()).count());
                assert_eq!(bytes[..8] != [0; 8], rights.contains(atomic));
                assert_eq!(bytes[8..] != [0; 20_000], rights.contains(write));
                assert_eq!(notified, if rights.contains(write) { 2 } else { 0 });
            }
        },
    );
}

#[test]
fn access_out_of_bounds_or_with_a_wrong_key_changes_nothing() {
    const LEN: u64 = 20_000;
    pair(
        |mut a, job| {
            for _ in ORIGINS {
                let key: u64 = job.hear();
                let remote = Remote::new(job.peer, Key::from_bits(key));
                warm(&mut a, remote);
                for (offset, len) in
                    [(LEN, 1), (LEN - 7, 8), (1, LEN), (0, LEN + 1), (LEN + 1, 0), (u64::MAX - 3, 8)]
                {
                    let mut bytes = pattern(len as usize, 0);
                    assert_refused(a.put(remote.at(offset), &bytes), Fault::OutOfBounds);
                    assert_refused(a.get(remote.at(offset), &mut bytes), Fault::OutOfBounds);
                    assert_same(&bytes, &pattern(len as usize, 0));
                }
                let pieces = [0, LEN - 3].map(|remote| Piece { local: 0, remote, len: 4 });
                assert_refused(a.put_list(remote, b"four", &pieces, None), Fault::OutOfBounds);
                assert_refused(a.put_list(remote.at(u64::MAX), b"four", &pieces, None), Fault::OutOfBounds);
                assert_says(a.put_list(remote, b"two", &pieces, None), "piece 0");
                assert_refused(a.swap(remote.at(LEN), 1u32), Fault::OutOfBounds);
                assert_refused(a.put(Remote::new(job.peer, Key::from_bits(key ^ 1)), b"x"), Fault::BadKey);
                a.put(remote.at(LEN), b"").unwrap();
                a.put_list(remote, b"", &[], None).unwrap();
                a.get_list(remote, &mut [], &[]).unwrap();
                job.meet();
            }
        },
        |mut b, job| {
            for origin in ORIGINS {
                let region = origin.offer(&mut b, job, LEN as usize, Rights::ALL);
                job.meet();
                assert_same(&contents(&region), &[0; LEN as usize]);
            }
        },
    );
}

#[test]
fn revoked_key_is_refused() {
    pair(
        |mut a, job| {
            for _ in ORIGINS {
                let remote = offered(job);
                warm(&mut a, remote);
                a.put(remote, b"before").unwrap();
                job.meet();
                job.meet();
                for len in [8, LONG] {
                    assert_refused(a.put(remote, &pattern(len, 0)), Fault::BadKey);
                    assert_refused(a.get(remote, &mut vec![0; len]), Fault::BadKey);
                }
                assert_refused(a.fetch_add(remote, 1u64), Fault::BadKey);
                job.meet();
            }
        },
        |mut b, job| {
            for origin in ORIGINS {
                let region = origin.offer(&mut b, job, LONG, Rights::ALL);
                job.meet();
                let returned = region.revoke();
                job.meet();
                job.meet();
                assert_eq!(returned.is_some(), matches!(origin, Origin::Registered));
                returned.inspect(|bytes| assert_same(bytes, &[&b"before"[..], &vec![0; LONG - 6]].concat()));
            }
        },
    );
}

#[test]
fn revoking_mid_put_fails_it_and_stops_its_writes() {
    Plan::of(2).each_copy().manual_lead().run(
        |mut a, job| {
            let region = Origin::Registered.offer(&mut a, job, HUGE, Rights::ALL);
            until_under_way(&mut a, job.peer);
            let mut bytes = region.revoke().unwrap();
            bytes.fill(0);
            exchange(&mut a, job.peer);
            assert_same(&bytes, &vec![0; HUGE]);
            assert_eq!(a.try_notification(), None);
        },
        |mut b, job| {
            let remote = offered(job);
            assert_refused(b.put_notify(remote, &pattern(HUGE, 0), 1), Fault::BadKey);
            exchange(&mut b, job.peer);
        },
    );
}

#[test]
fn revoking_mid_get_fails_it_and_shows_nothing_written_later() {
    Plan::of(2).each_copy().manual_lead().run(
        |mut a, job| {
            let get = a.start_get(offered(job), vec![0; HUGE]);
            until_under_way(&mut a, job.peer);
            job.meet();
            job.meet();
            let finished = a.wait(get).unwrap();
            assert_refused(finished.result, Fault::BadKey);
            assert!(!finished.buffer.into_vec().contains(&0xff));
            job.meet();
        },
        |mut b, job| {
            let region = b.register(pattern(HUGE, 0), Rights::READ).unwrap();
            job.tell(region.key().to_bits());
            job.meet();
            let mut bytes = region.revoke().unwrap();
            bytes.fill(0xff);
            job.meet();
            job.meet();
        },
    );
}

#[test]
fn list_that_goes_in_many_segments_is_one_operation_with_one_notification() {
    const COUNT: usize = 130_000;
    // Three bytes of every five, in reverse order.
    let pieces = |count| {
        Vec::from_iter((0..count).map(|n| Piece { local: 3 * n, remote: 5 * (count - 1 - n) as u64, len: 3 }))
    };
    Plan::of(2).each_copy().run(
        |mut a, job| {
            let (list, bytes) = (pieces(COUNT), pattern(3 * COUNT + 3, 0));
            for _ in ORIGINS {
                let remote = offered(job);
                warm(&mut a, remote);
                // Its first piece is the only one outside the region.
                assert_refused(a.put_list(remote.at(3), &bytes, &list, Some(0)), Fault::OutOfBounds);
                a.put_list(remote, &bytes, &list, Some(9)).unwrap();
                let get = a.start_get_list(remote, vec![0; 3 * COUNT], &list);
                assert_same(&succeed(&mut a, get), &bytes[..3 * COUNT]);
                exchange(&mut a, job.peer);
            }
        },
        |mut b, job| {
            let mut expected = vec![0; 5 * COUNT];
            for (place, piece) in expected.chunks_mut(5).rev().zip(pattern(3 * COUNT, 0).chunks(3)) {
                place[..3].copy_from_slice(piece);
            }
            for origin in ORIGINS {
                let region = origin.offer(&mut b, job, 5 * COUNT, Rights::ALL);
                let notification = b.notification().unwrap();
                assert_eq!((notification.data, notification.len), (9, 3 * COUNT));
                assert_same(&contents(&region), &expected);
                exchange(&mut b, job.peer);
                assert_eq!(b.try_notification(), None);
            }
        },
    );
}

#[test]
fn list_past_the_limit_is_refused() {
    alone(|mut a, _| {
        let (region, this) = (a.allocate(1, Rights::ALL).unwrap(), a.address());
        let pieces = vec![Piece { local: 0, remote: 0, len: 0 }; limits::MAX_PIECES + 1];
        let remote = Remote::new(a.peer(&this), region.key());
        assert_says(a.put_list(remote, &[], &pieces, None), "4194305 pieces");
    });
}

#[test]
fn notification_comes_once_its_bytes_are_visible() {
    const SIZES: [usize; 5] = [0, 8, 8192, 8193, LONG];
    Plan::of(2).each_copy().run(
        |mut a, job| {
            for _ in ORIGINS {
                let remote = offered(job);
                for len in SIZES.repeat(2) {
                    a.put_notify(remote.at(5), &pattern(len, len), !(len as u64)).unwrap();
                    exchange(&mut a, job.peer);
                }
            }
        },
        |mut b, job| {
            for origin in ORIGINS {
                let region = origin.offer(&mut b, job, LONG + 5, Rights::ALL);
                for len in SIZES.repeat(2) {
                    let got = b.notification().unwrap();
                    assert_same(&contents(&region)[5..][..len], &pattern(len, len));
                    let expected = (job.peer, region.key().to_bits(), 5, len, !(len as u64));
                    assert_eq!((got.peer, got.key, got.offset, got.len, got.data), expected);
                    exchange(&mut b, job.peer);
                }
            }
        },
    );
}

#[test]
fn notifications_that_no_one_takes_hold_the_sender_back() {
    const COUNT: u64 = limits::MAX_NOTIFICATIONS;
    pair(
        |mut a, job| {
            let remote = offered(job);
            for data in 0..COUNT {
                let put = a.start_put(remote, vec![0; 0], Some(data));
                succeed(&mut a, put);
            }
            let last = a.start_put(remote, vec![0; 0], Some(COUNT));
            exchange(&mut a, job.peer);
            a.set_timeout(BRIEF);
            assert_timed_out(a.wait(last));
            be_patient(&mut a);
            job.meet();
            succeed(&mut a, last);
        },
        |mut b, job| {
            let _region = Origin::Registered.offer(&mut b, job, 0, Rights::WRITE);
            exchange(&mut b, job.peer);
            job.meet();
            (0..=COUNT).for_each(|data| assert_eq!(b.notification().unwrap().data, data));
        },
    );
}

#[test]
fn flush_makes_puts_visible_and_no_failure_goes_unreported() {
    const COUNT: usize = 5000;
    Plan::of(2).each_copy().run(
        |mut a, job| {
            for _ in ORIGINS {
                let (remote, bytes) = (offered(job), pattern(8 * COUNT + LONG, 0));
                a.start_put(remote.at(8 * COUNT as u64), bytes[8 * COUNT..].to_vec(), None);
                (0..COUNT).for_each(|n| {
                    _ = a.start_put(remote.at(8 * n as u64), bytes[8 * n..][..8].to_vec(), None)
                });
                a.flush(job.peer).unwrap();
                job.meet();
                (0..=COUNT).for_each(|_| _ = a.test_any().unwrap().result.unwrap());

                let stray = a.start_put(remote.at(u64::MAX), vec![1], None);
                let (put, flush) = (a.wait(stray).unwrap().result, a.flush(job.peer));
                assert_refused(put.map(|_| ()).and(flush), Fault::OutOfBounds);
                a.flush(job.peer).unwrap();
                job.meet();
            }
        },
        |mut b, job| {
            for origin in ORIGINS {
                let region = origin.offer(&mut b, job, 8 * COUNT + LONG, Rights::ALL);
                job.meet();
                assert_same(&contents(&region), &pattern(region.len(), 0));
                job.meet();
            }
        },
    );
}

#[test]
fn atomics_return_the_old_word_and_leave_its_neighbours() {
    pair(
        |mut a, job| {
            for _ in ORIGINS {
                let remote = offered(job);
                warm(&mut a, remote);
                let (narrow, wide) = (remote.at(4), remote.at(16));
                assert_eq!(a.swap(narrow, u32::MAX).unwrap(), 0);
                assert_eq!(a.fetch_add(narrow, 3u32).unwrap(), u32::MAX);
                assert_eq!(a.compare_swap(narrow, 1u32, 9).unwrap(), 2);
                assert_eq!(a.compare_swap(narrow, 2i32, -7).unwrap(), 2);
                assert_eq!(a.fetch_add(wide, -1i64).unwrap(), 0);
                assert_eq!(a.compare_swap(wide, u64::from(u32::MAX), 9).unwrap(), u64::MAX);
                assert_eq!(a.compare_swap(wide, u64::MAX, 1 << 40).unwrap(), u64::MAX);
                let swap = a.start_atomic(wide, Atomic::Swap(5u64 << 50));
                assert_eq!(succeed(&mut a, swap), (1u64 << 40).to_ne_bytes());
                job.meet();
            }
        },
        |mut b, job| {
            for origin in ORIGINS {
                let region = origin.offer(&mut b, job, 32, Rights::ALL);
                job.meet();
                let expected =
                    [&[0; 4][..], &(-7i32).to_ne_bytes(), &[0; 8], &(5u64 << 50).to_ne_bytes(), &[0; 8]];
                assert_eq!(contents(&region), expected.concat());
            }
        },
    );
}

#[test]
fn atomics_from_several_processes_lose_no_update() {
    const TURNS: u64 = 100;
    let contend = |endpoint: &mut weftline::Endpoint, remote: Remote| {
        let mut guess = 0u32;
        for _ in 0..TURNS {
            let ticket = endpoint.fetch_add(remote, 1u64).unwrap();
            // It is not aligned, and spans two cache lines of an allocated region.
            endpoint.fetch_add(remote.at(61), ticket).unwrap();
            endpoint.fetch_add(remote.at(8), ticket).unwrap();
            loop {
                let found = endpoint.compare_swap(remote.at(16), guess, guess + 1).unwrap();
                if std::mem::replace(&mut guess, found) == found {
                    break;
                }
            }
        }
    };
    Plan::of(4).run(
        |mut a, job| {
            for origin in ORIGINS {
                let region = origin.offer(&mut a, job, 69, Rights::ALL);
                contend(&mut a, Remote::new(job.peers[0], region.key()));
                job.meet();
                let total = 4 * TURNS;
                let sum_of_tickets = total * (total - 1) / 2;
                let expected = [
                    &total.to_ne_bytes()[..],
                    &sum_of_tickets.to_ne_bytes(),
                    &(total as u32).to_ne_bytes(),
                    &[0; 41],
                    &sum_of_tickets.to_ne_bytes(),
                ];
                assert_eq!(contents(&region), expected.concat());
            }
        },
        |mut b, job| {
            for _ in ORIGINS {
                contend(&mut b, offered(job));
                job.meet();
            }
        },
    );
}

#[test]
fn regions_that_come_and_go_leave_nothing_with_the_peer_that_used_them() {
    const REGIONS: usize = 400;
    Plan::of(2).links("shm").run(
        |mut a, job| {
            let held = [(); REGIONS].map(|()| {
                warm(&mut a, offered(job));
                job.meet();
                crate::heap::bytes()
            });
            let least = |some: &[usize]| *some.iter().min().unwrap();
            let (early, late) = (least(&held[50..100]), least(&held[REGIONS - 50..]));
            assert!(late < early + 4000, "the heap grew from {early} to {late}");
        },
        |mut b, job| {
            for _ in 0..REGIONS {
                let _region = Origin::Allocated.offer(&mut b, job, 8, Rights::ALL);
                job.meet();
            }
        },
    );
}

#[test]
fn keys_are_random_and_hidden() {
    alone(|mut a, _| {
        let keys = [(); 64].map(|()| a.register(vec![], Rights::ALL).unwrap().key());
        let varying = keys.iter().fold(0, |bits, key| bits | key.to_bits() ^ keys[0].to_bits());
        assert_eq!((varying, format!("{:?}", keys[0])), (u64::MAX, "Key(..)".into()));
    });
}

#[test]
fn region_checks_its_owner_too_and_outlives_its_endpoint() {
    alone(|mut a, _| {
        for len in [usize::MAX, usize::MAX / 2, 1 << 50] {
            assert!(matches!(a.allocate(len, Rights::ALL), Err(Error::System { .. })));
        }
        assert!(a.allocate(0, Rights::ALL).unwrap().is_empty());
        let region = a.allocate(4, Rights::READ).unwrap();
        assert_says(region.write(3, b"xy"), "outside a region of 4");
        assert_says(region.read(usize::MAX, &mut [0; 2]), "outside a region of 4");
        drop(a);
        region.write(2, b"xy").unwrap();
        assert_eq!(contents(&region), b"\0\0xy");
    });
}
