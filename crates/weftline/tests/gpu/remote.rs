//! Remote memory with a GPU at either end.

use weftline::raw::{Bytes, Location, Registration};
use weftline::{Error, Fault, Key, Piece, Region, Remote, Rights};
use weftline_gpu_doubles::{Platform, pattern};

use crate::{MIB, SIZES, Side, between};

/// Opens a region on each side, and returns ours and the way to theirs.
fn regions(side: &mut Side, len: usize, on_gpu: bool) -> (Region, Remote) {
    let region = match on_gpu {
        true => side.endpoint.register_device(side.gpu.allocate(len).unwrap(), Rights::ALL),
        false => side.endpoint.allocate(len, Rights::ALL),
    };
    let region = region.unwrap();
    let key = Key::from_bits(side.swap(region.key().to_bits()));
    (region, Remote::new(side.peer, key))
}

#[test]
fn put_is_visible_at_its_notification_and_get_brings_it_back() {
    between(&Platform::ALL, &["shm", "tcp"], |side| {
        for (local_gpu, remote_gpu) in [(true, true), (true, false), (false, true)] {
            let (region, theirs) = regions(side, 6 * MIB, remote_gpu);
            for (seed, len) in (0..).zip(SIZES) {
                let (bytes, at) = (pattern(seed, len), theirs.at(5));
                if !side.is_first {
                    assert_eq!(side.endpoint.notification().unwrap().data, seed);
                    let mut seen = vec![0; len];
                    match remote_gpu && len > 0 {
                        true => seen = side.program.read(region.as_ptr().addr() + 5, len),
                        false => region.read(5, &mut seen).unwrap(),
                    }
                    assert!(seen == bytes, "{len} bytes");
                } else if local_gpu {
                    let (out, mut back) = (side.upload(&bytes), side.gpu.allocate(len).unwrap());
                    side.endpoint.put_device(at, &out, Some(seed)).unwrap();
                    side.endpoint.get_device(at, &mut back).unwrap();
                    assert!(side.holds(&back, seed), "{len} bytes");
                } else {
                    let mut back = vec![0; len];
                    side.endpoint.put_notify(at, &bytes, seed).unwrap();
                    side.endpoint.get(at, &mut back).unwrap();
                    assert!(back == bytes, "{len} bytes");
                }
                side.meet();
            }
        }
    });
}

#[test]
fn list_of_scattered_pieces_is_one_operation() {
    between(&Platform::VENDORS, &["shm", "tcp"], |side| {
        let (count, len) = (1500, 1500 * 2048);
        let (region, theirs) = regions(side, len, true);
        let piece = |n: usize| Piece {
            local: n * 2048,
            remote: (n * 977 % count * 2048 + n % 3) as u64,
            len: 1000 + n % 1000,
        };
        let (pieces, bytes): (Vec<_>, _) = ((0..count).map(piece).collect(), pattern(1, len));
        let (mut put, mut got) = (vec![0; len], vec![0; len]);
        for &Piece { local, remote, len } in &pieces {
            put[remote as usize..][..len].copy_from_slice(&bytes[local..][..len]);
            got[local..][..len].copy_from_slice(&bytes[local..][..len]);
        }
        let (out, mut back) = (side.upload(&bytes), side.gpu.allocate(len).unwrap());
        side.endpoint.put_list_device(theirs, &out, &pieces, Some(1)).unwrap();
        let total = side.endpoint.notification().unwrap().len;
        assert!(side.program.read(region.as_ptr().addr(), len) == put);
        let direct =
            side.direct_bytes(|side| side.endpoint.get_list_device(theirs, &mut back, &pieces).unwrap());
        assert_eq!(direct, if side.link == "shm" { total } else { 0 });
        assert!(side.download(&back) == got);
        side.meet();
    });
}

#[test]
fn atomics_work_on_a_gpu_region() {
    between(&Platform::ALL, &["shm", "tcp"], |side| {
        let (region, theirs) = regions(side, 64, true);
        for turn in 0..10_u64 {
            assert_eq!(side.endpoint.fetch_add(theirs.at(8), 3_u64).unwrap(), 3 * turn);
        }
        assert_eq!(side.endpoint.compare_swap(theirs.at(20), 1_u32, 9).unwrap(), 0);
        assert_eq!(side.endpoint.compare_swap(theirs.at(20), 0_u32, 7).unwrap(), 0);
        assert_eq!(side.endpoint.swap(theirs.at(1), 5_u32).unwrap(), 0);
        assert_eq!(side.endpoint.swap(theirs.at(1), 0_u32).unwrap(), 5);
        side.meet();
        let seen = side.download(&region.revoke_device().unwrap());
        assert_eq!(seen[8..24], [&30_u64.to_ne_bytes()[..], &[0; 4], &7_u32.to_ne_bytes()].concat());
    });
}

#[test]
fn bounds_and_revocation_hold_on_a_gpu_region() {
    between(&[Platform::Cuda], &["shm", "tcp"], |side| {
        let (region, theirs) = regions(side, MIB, true);
        let mut buffer = side.upload(&pattern(1, MIB));
        let fault =
            |outcome| if let Err(Error::Refused { fault, .. }) = outcome { Some(fault) } else { None };
        assert_eq!(fault(side.endpoint.put_device(theirs.at(1), &buffer, None)), Some(Fault::OutOfBounds));
        side.meet();
        let kept = region.revoke_device().unwrap();
        side.meet();
        assert_eq!(fault(side.endpoint.put_device(theirs, &buffer, None)), Some(Fault::BadKey));
        assert_eq!(fault(side.endpoint.get_device(theirs, &mut buffer)), Some(Fault::BadKey));
        side.meet();
        assert!(side.download(&kept) == vec![0; MIB] && side.holds(&buffer, 1));
    });
}

#[test]
fn region_that_was_freed_fails_its_accesses_and_nothing_else() {
    between(&Platform::VENDORS, &["shm", "tcp"], |side| {
        let (start, mut registration) = (side.program.allocate(4 * MIB), Registration::new(Rights::ALL));
        registration.location = Location::Device;
        // SAFETY: the test breaks the promise on purpose, and no address of a GPU is ever followed.
        let key = unsafe { side.endpoint.raw().register(Bytes::new(start as _, MIB), registration) }.unwrap();
        side.program.free(start);
        let theirs = Remote::new(side.peer, Key::from_bits(side.swap(key.to_bits())));
        for len in [8, MIB] {
            for outcome in
                [side.endpoint.put(theirs, &vec![1; len]), side.endpoint.get(theirs, &mut vec![0; len])]
            {
                assert!(matches!(outcome, Err(Error::Refused { fault: Fault::Device, .. })), "{outcome:?}");
            }
        }
        side.meet();
    });
}

#[test]
fn plan_waits_for_its_stream_and_a_revoked_grant_stops_it() {
    const PAGE: usize = 64 << 10;
    between(&Platform::VENDORS, &["shm", "tcp"], |side| {
        let layers = [(); 2].map(|()| regions(side, 4 * PAGE, true).0);
        let keys = layers.each_ref().map(Region::key);
        for (seed, is_revoked) in [(1, false), (2, true)] {
            let grant = side.endpoint.grant(&keys, Rights::WRITE).unwrap();
            let theirs =
                Vec::from_iter(grant.keys().iter().map(|key| Key::from_bits(side.swap(key.to_bits()))));
            if side.is_first {
                let (produced, (producer, gate)) =
                    (side.upload(&pattern(seed, 4 * PAGE)), side.program.gated_stream());
                for layer in &layers {
                    side.program.copy(layer.as_ptr().addr(), produced.as_ptr().addr(), 4 * PAGE, producer);
                }
                let put = side.endpoint.paged_plan(&keys, PAGE).unwrap().put(side.peer, &theirs);
                let put =
                    side.endpoint.start_transfer(put.pages([0, 3], [2, 1]).after(crate::stream(producer)));
                (0..4).for_each(|_| side.meet());
                gate.open();
                assert_eq!(side.endpoint.wait(put).unwrap().result.is_err(), is_revoked);
                side.program.finish(producer);
                side.meet();
                continue;
            }
            (0..3).for_each(|_| side.meet());
            if is_revoked {
                grant.revoke();
            }
            (0..2).for_each(|_| side.meet());
            let (first, zeros) = (pattern(1, 4 * PAGE), [0; PAGE]);
            for layer in &layers {
                let expected = [&zeros, &first[3 * PAGE..], &first[..PAGE], &zeros].concat();
                assert!(side.program.read(layer.as_ptr().addr(), 4 * PAGE) == expected);
            }
        }
    });
}
