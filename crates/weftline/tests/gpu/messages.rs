//! Messages from and into GPU memory.

use std::sync::Arc;

use weftline::device::{DeviceError, DeviceSliceMut, Place};
use weftline::raw::{Bytes, Kind, Location, Post};
use weftline::{Config, Endpoint, Error, Fault, Filter, Header, Wanted};
use weftline_gpu_doubles::{Platform, Program, on, pattern};
use weftline_testkit::PATIENCE;

use crate::{MIB, SIZES, between, raw, raw_mut, vendor};

#[test]
fn every_size_goes_between_every_pair_of_places() {
    between(&Platform::ALL, &["shm", "tcp"], |side| {
        let places = [(true, true), (true, false), (false, true)];
        for (tag, (len, (from_gpu, to_gpu))) in
            (0..).zip(SIZES.into_iter().flat_map(|len| places.map(|place| (len, place))))
        {
            let bytes = pattern(tag, len);
            // Every other message is there before its receive.
            if !side.is_first && tag % 2 == 0 {
                side.endpoint.probe(tag).unwrap();
            }
            if side.is_first && from_gpu {
                let buffer = side.upload(&bytes);
                side.endpoint.send_device(side.peer, tag, &buffer).unwrap();
            } else if side.is_first {
                side.endpoint.send(side.peer, tag, &bytes).unwrap();
            } else if to_gpu {
                let mut buffer = side.gpu.allocate(len).unwrap();
                let direct = side.direct_bytes(|side| {
                    assert_eq!(side.endpoint.recv_device(tag, &mut buffer).unwrap().len, len)
                });
                assert!(side.holds(&buffer, tag), "{len} bytes");
                assert_eq!(direct, if from_gpu && side.link == "shm" && len > 16384 { len } else { 0 });
            } else {
                assert!(side.endpoint.recv_vec(tag, len).unwrap().1 == bytes, "{len} bytes");
            }
        }
        assert_eq!(
            side.endpoint.device_counters().gdrcopy_bytes > 0,
            Platform::current() == Platform::GdrCopy
        );
    });
}

#[test]
fn many_at_once_keep_their_order_and_come_back() {
    between(&Platform::VENDORS, &["shm", "tcp", "udp"], |side| {
        let lens = (0..40).map(|n| [8, 70_000, 20_000, MIB + 1][n % 4]);
        let operations: Vec<_> = (0..)
            .zip(lens)
            .map(|(seed, len)| match side.is_first {
                true => {
                    let buffer = side.upload(&pattern(seed, len));
                    side.endpoint.start_send(side.peer, 1, buffer)
                }
                false => side.endpoint.start_recv(1, side.gpu.allocate(len).unwrap()),
            })
            .collect();
        for (seed, operation) in (0..).zip(operations) {
            let finished = side.endpoint.wait(operation).unwrap();
            finished.result.unwrap();
            assert!(side.holds(&finished.buffer.into_device().unwrap(), seed));
        }
    });
}

#[test]
fn truncation_writes_only_the_buffer_and_tells_the_length() {
    between(&[Platform::Cuda], &["shm", "tcp"], |side| {
        for (len, room) in [(100, 10), (12_000, 9000), (3 * MIB, MIB + 1)] {
            let mut buffer = side.upload(&if side.is_first { pattern(1, len) } else { vec![7; len] });
            if side.is_first {
                side.endpoint.send_device(side.peer, 1, &buffer).unwrap();
                continue;
            }
            let part = DeviceSliceMut::from(&mut buffer).slice(1..1 + room).unwrap();
            let Err(Error::Truncated { envelope, stored, .. }) = side.endpoint.recv_device(1, part) else {
                panic!()
            };
            assert_eq!((envelope.len, stored), (len, room));
            assert!(
                side.download(&buffer) == [&[7], &pattern(1, room)[..], &vec![7; len - room - 1]].concat()
            );
        }
    });
}

#[test]
fn memory_that_is_freed_and_reused_never_sends_old_bytes() {
    between(&Platform::VENDORS, &["shm"], |side| {
        let mut starts = Vec::new();
        for seed in 0..5 {
            let start = side.program.upload(&pattern(if side.is_first { seed } else { 99 }, 4 * MIB));
            // A piece from the middle, as a caching allocator would hand out.
            if side.is_first {
                side.endpoint.send_device(side.peer, 1, raw(start + 512, MIB)).unwrap();
            } else {
                assert_eq!(
                    side.direct_bytes(|side| _ = side.endpoint.recv_device(1, raw_mut(start, MIB)).unwrap()),
                    MIB
                );
                assert!(side.program.read(start, MIB) == pattern(seed, 4 * MIB)[512..][..MIB]);
            }
            side.program.free(start);
            starts.push(start);
        }
        assert!(!side.is_first || starts.windows(2).any(|pair| pair[0] == pair[1]), "no address was reused");
    });
}

#[test]
fn memory_that_cannot_be_exported_is_staged() {
    between(&Platform::VENDORS, &["shm"], |side| {
        for (seed, start) in
            (0..).zip([side.program.allocate_pooled(3 * MIB), side.program.allocate_managed(3 * MIB)])
        {
            if side.is_first {
                side.program.write(start, &pattern(seed, 3 * MIB));
                side.endpoint.send_device(side.peer, 1, raw(start, 3 * MIB)).unwrap();
            } else {
                assert_eq!(
                    side.direct_bytes(
                        |side| _ = side.endpoint.recv_device(1, raw_mut(start, 3 * MIB)).unwrap()
                    ),
                    0
                );
                assert!(side.program.read(start, 3 * MIB) == pattern(seed, 3 * MIB));
            }
        }
    });
}

#[test]
fn raw_layer_tells_parts_apart_or_takes_the_callers_word() {
    on(&Platform::VENDORS, || {
        let (program, mut endpoint) = (Program::start(), Endpoint::open().unwrap());
        let me = endpoint.peer(&endpoint.address());
        let (head, body, into) =
            (pattern(1, 50), program.upload(&pattern(2, MIB)), program.allocate(MIB + 50));
        assert!(matches!(endpoint.locate(body as _), Ok(Place::Device(_))));
        let parts = [Bytes::new(head.as_ptr(), 50), Bytes::new(body as _, MIB)];
        let mut post = Post::new(0);
        // SAFETY: the memory outlives the completions.
        unsafe {
            post.location = Location::Device;
            assert_eq!(endpoint.raw().send(me, Header::tag(1), &parts, post), Err(Fault::Device));
            endpoint.raw().recv(Filter::ANY, &[Bytes::new(into as _, MIB + 50)], post).unwrap();
            post.location = Location::Unknown;
            _ = endpoint.raw().send(me, Header::tag(1), &parts, post).unwrap();
        }
        for _ in 0..2 {
            assert_eq!(
                endpoint.raw().wait(Some(PATIENCE)).map(|done| (done.fault, done.len)),
                Some((None, MIB + 50))
            );
        }
        assert!(program.read(into, MIB + 50) == [head, pattern(2, MIB)].concat());
    });
}

#[test]
fn buffer_for_many_takes_each_message_after_the_last() {
    between(&Platform::ALL, &["shm", "tcp"], |side| {
        let lens = [8, 0, MIB + 1, 3000, 20_000];
        let bytes = pattern(1, lens.iter().sum());
        let buffer = side.upload(&if side.is_first { bytes.clone() } else { vec![0; bytes.len()] });
        let (start, mut offset, mut post) = (buffer.as_ptr(), 0, Post::new(0));
        let places = lens.map(|len| {
            offset += len;
            (start.addr() + offset - len, len)
        });
        if side.is_first {
            return places
                .into_iter()
                .for_each(|(at, len)| side.endpoint.send_device(side.peer, 1, raw(at, len)).unwrap());
        }
        post.location = Location::Unknown;
        // SAFETY: the buffer outlives its release.
        unsafe { side.endpoint.raw().recv_many(Filter::tag(1), Bytes::new(start, offset), 1, post) }.unwrap();
        let completions = std::iter::from_fn(|| side.endpoint.raw().wait(Some(PATIENCE)));
        let mut seen: Vec<_> = completions
            .inspect(|done| assert_eq!(done.fault, None))
            .take_while(|done| done.kind != Kind::Release)
            .map(|done| (done.address, done.len))
            .collect();
        seen.sort_unstable();
        assert_eq!(seen, places);
        assert!(side.download(&buffer) == bytes);
    });
}

#[test]
fn send_to_oneself_is_one_copy_on_the_gpu() {
    on(&Platform::VENDORS, || {
        let mut endpoint = Endpoint::open().unwrap();
        let (me, gpu) = (endpoint.peer(&endpoint.address()), endpoint.gpu(vendor(), 0).unwrap());
        let mut sent = gpu.allocate(MIB).unwrap();
        sent.write(0, &pattern(1, MIB)).unwrap();
        let receive = endpoint.start_recv(1, gpu.allocate(MIB).unwrap());
        endpoint.send_device(me, 1, &sent).unwrap();
        assert!(endpoint.wait(receive).unwrap().buffer.into_vec() == pattern(1, MIB));
        assert_eq!(endpoint.device_counters().direct_bytes, MIB as u64);
    });
}

#[test]
fn mistakes_are_refused_in_words() {
    on(&Platform::VENDORS, || {
        let mut endpoint = Endpoint::open().unwrap();
        let (me, gpu) = (endpoint.peer(&endpoint.address()), endpoint.gpu(vendor(), 0).unwrap());
        let (heap, buffer) = ([0_u8; 8], Arc::new(gpu.allocate(1000).unwrap()));
        let refusal = endpoint.send_device(me, 1, raw(heap.as_ptr().addr(), 8));
        assert!(matches!(refusal, Err(Error::Device(DeviceError::NotOnDevice { .. }))), "{refusal:?}");
        let refusal = endpoint.send_device(me, 1, raw(buffer.as_ptr().addr(), 1001));
        assert!(refusal.unwrap_err().to_string().contains("run past the end"));
        let shared = endpoint.start_recv(1, buffer.clone());
        assert!(endpoint.wait(shared).unwrap().result.unwrap_err().to_string().contains("shared"));

        let mut config = Config::default();
        (config.cuda, config.hip) = (Wanted::No, Wanted::No);
        let mut without = Endpoint::with_config(config.clone()).unwrap();
        let me = without.peer(&without.address());
        assert!(
            without.send_device(me, 1, &*buffer).unwrap_err().to_string().contains("=no; unset WEFTLINE_")
        );
        config.hip = Wanted::Dir("/no/such".into());
        assert!(Endpoint::with_config(config).unwrap_err().to_string().contains("libamdhip64.so"));
    });
}

#[test]
fn program_that_uses_no_gpu_gets_no_context() {
    on(&[Platform::Cuda], || {
        let exchange = |config| {
            let mut endpoint = Endpoint::with_config(config).unwrap();
            let me = endpoint.peer(&endpoint.address());
            let send = endpoint.start_send(me, 1, pattern(1, MIB));
            assert!(endpoint.recv_vec(1, MIB).unwrap().1 == pattern(1, MIB));
            assert_eq!(endpoint.locate(endpoint.address().to_string().as_ptr()).unwrap(), Place::Host);
            endpoint.wait(send).unwrap().result.unwrap();
        };
        exchange(Config::default());
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!["libcuda", "libamdhip", "libgdrapi"].iter().any(|name| maps.contains(name)));
        exchange(Config::from_env().unwrap());
        assert!(!Program::without_context().has_primary_context());
    });
}
