//! The checks between two endpoints. Both sides run the same function, and each verifies what it gets.

use std::io::{IoSlice, IoSliceMut};
use std::time::Duration;

use anyhow::{Result, ensure};
use weftline::device::Vendor;
use weftline::raw::{Bytes, Registration};
use weftline::{Error, Piece, Rights};

use super::memory::{fork_and_system_in_mid_transfer_corrupt_nothing, reused_addresses_are_never_stale};
use super::side::{DATA, Side, pattern};

/// On both sides of each change of method: inline, one packet, eager, one RDMA read.
const LENGTHS: [usize; 11] = [0, 1, 8, 180, 240, 8192, 8193, 32768, 32769, 300_001, 1_100_000];

macro_rules! checks {
    ($($name:ident),* $(,)?) => {
        pub const CHECKS: &[(&str, fn(&mut Side) -> Result<()>)] = &[$((stringify!($name), $name)),*];
    };
}

checks![
    messages_of_every_size_cross,
    bursts_cross_in_order,
    parts_are_gathered_and_scattered,
    message_wakes_a_sleeper,
    cancelled_message_is_never_received,
    puts_and_gets_reach_a_region_until_it_is_revoked,
    accesses_keep_their_order,
    atomics_count_exactly_on_the_processor_and_the_adapter,
    gpu_memory_crosses_where_both_have_some,
    pulled_path_loses_nothing,
    reused_addresses_are_never_stale,
    fork_and_system_in_mid_transfer_corrupt_nothing,
];

fn messages_of_every_size_cross(side: &mut Side) -> Result<()> {
    LENGTHS.into_iter().enumerate().try_for_each(|(round, len)| side.cross(round, len))
}

fn bursts_cross_in_order(side: &mut Side) -> Result<()> {
    let message =
        |number: usize| number.to_le_bytes().repeat(if number.is_multiple_of(16) { 700 } else { 1 });
    let sends: Vec<_> =
        (0..1500).map(|number| side.endpoint.start_send(side.peer, DATA, message(number))).collect();
    for number in 0..sends.len() {
        ensure!(side.endpoint.recv_vec(DATA, 1 << 16)?.1 == message(number), "message {number} is another");
    }
    sends.into_iter().try_for_each(|send| Ok(side.endpoint.wait(send)?.result.map(drop)?))
}

fn parts_are_gathered_and_scattered(side: &mut Side) -> Result<()> {
    let (bytes, mut got) = (pattern(1, 400_000), vec![0; 400_000]);
    for part_len in [70_001, 500] {
        if side.leads {
            side.endpoint.send_vectored(
                side.peer,
                DATA,
                &bytes.chunks(part_len).map(IoSlice::new).collect::<Vec<_>>(),
            )?;
        } else {
            got.fill(0);
            side.endpoint
                .recv_vectored(DATA, &mut got.chunks_mut(90_007).map(IoSliceMut::new).collect::<Vec<_>>())?;
            ensure!(got == bytes, "parts of {part_len} bytes came with other bytes");
        }
    }
    Ok(())
}

fn message_wakes_a_sleeper(side: &mut Side) -> Result<()> {
    for leader_waits in [true, false] {
        if side.leads != leader_waits {
            std::thread::sleep(Duration::from_millis(100));
        }
        side.meet()?;
    }
    Ok(())
}

fn cancelled_message_is_never_received(side: &mut Side) -> Result<()> {
    // Too long for any frame, so it waits for its receive.
    let len = weftline_link::MAX_FILLED + 1;
    let send = side.endpoint.start_send(side.peer, DATA, pattern(0, len));
    side.endpoint.cancel(send);
    let outcome = side.endpoint.wait(send)?.result;
    ensure!(matches!(outcome, Err(Error::Cancelled)), "a cancelled send ended with {outcome:?}");
    side.meet()?;
    side.cross(1, len)
}

fn puts_and_gets_reach_a_region_until_it_is_revoked(side: &mut Side) -> Result<()> {
    let region = side.endpoint.register(vec![0; 1_200_000], Rights::READ | Rights::WRITE)?;
    let remote = side.trade(region.key())?;
    for (round, len) in LENGTHS.into_iter().enumerate() {
        let ([ours, theirs], mut got) = (side.patterns(round, len), vec![0; len]);
        side.endpoint.put_notify(remote.at(5), &ours, round as u64)?;
        ensure!(side.endpoint.notification()?.data == round as u64, "a notification is another's");
        region.read(5, &mut got)?;
        ensure!(got == theirs, "a put of {len} bytes was not there at its notification");
        side.endpoint.get(remote.at(5), &mut got)?;
        ensure!(got == ours, "a get of {len} bytes brought other bytes");
        side.meet()?;
    }
    let pieces: Vec<_> =
        (0..100).map(|piece| Piece { local: 1000 * piece, remote: 3000 * piece as u64, len: 1000 }).collect();
    let (bytes, mut got) = (pattern(99, 100_000), vec![0; 100_000]);
    side.endpoint.put_list(remote, &bytes, &pieces, None)?;
    side.endpoint.get_list(remote, &mut got, &pieces)?;
    ensure!(got == bytes, "a list of pieces came back with other bytes");
    let is_refused = |outcome| matches!(outcome, Err(Error::Refused { .. }));
    ensure!(is_refused(side.endpoint.put(remote.at(1_199_999), b"ab")), "a put past the end was not refused");
    side.meet()?;
    drop(region);
    side.meet()?;
    ensure!(is_refused(side.endpoint.put(remote, b"ab")), "a put with a revoked key was not refused");
    Ok(())
}

/// The adapter does the puts and gets, and the processor the atomics. Neither may overtake the other.
fn accesses_keep_their_order(side: &mut Side) -> Result<()> {
    let region = side.endpoint.allocate(8, Rights::ALL)?;
    let remote = side.trade(region.key())?;
    (0..3).try_for_each(|_| side.endpoint.put(remote, &[0; 8]))?;
    let mut gets = Vec::new();
    for round in 0..300_u64 {
        let adds = round > 200 && round % 8 == 0;
        let put = side.endpoint.start_put(remote, (round << 8).to_ne_bytes().to_vec(), None);
        let add = adds.then(|| side.endpoint.start_atomic(remote, weftline::Atomic::FetchAdd(1_u64)));
        gets.push((put, add, side.endpoint.start_get(remote, vec![0; 8]), round << 8 | u64::from(adds)));
    }
    for (put, add, get, expected) in gets {
        [put].into_iter().chain(add).try_for_each(|write| side.endpoint.wait(write)?.result.map(drop))?;
        let get = side.endpoint.wait(get)?;
        get.result?;
        ensure!(get.buffer.into_vec() == expected.to_ne_bytes(), "get {} saw another moment", expected >> 8);
    }
    side.meet()
}

fn atomics_count_exactly_on_the_processor_and_the_adapter(side: &mut Side) -> Result<()> {
    for native_atomics in [false, true] {
        let mut registration = Registration::new(Rights::ALL);
        registration.native_atomics = native_atomics;
        let word = Box::into_raw(Box::new(0_u64));
        // SAFETY: the word is never freed or referred to.
        let key = unsafe { side.endpoint.raw().register(Bytes::new(word.cast(), 8), registration) }?;
        let remote = side.trade(key)?;
        for round in 0..50_u64 {
            let seen = [
                side.endpoint.fetch_add(remote, 0x101_u64)?,
                side.endpoint.compare_swap(remote, u64::MAX, 0)?,
                side.endpoint.compare_swap(remote, round + 0x101, round + 1)?,
            ];
            ensure!(seen == [round, round + 0x101, round + 0x101], "round {round} of atomics saw {seen:?}");
        }
        side.meet()?;
        side.endpoint.raw().revoke(key);
    }
    Ok(())
}

fn gpu_memory_crosses_where_both_have_some(side: &mut Side) -> Result<()> {
    for vendor in Vendor::ALL {
        let gpu = side.endpoint.gpu(vendor, 0).ok();
        let theirs = side.swap(gpu.is_some().into())?;
        let Some(gpu) = gpu.filter(|_| theirs == 1) else { continue };
        side.memories.push(vendor.name());
        for (round, len) in LENGTHS.into_iter().enumerate().skip(1) {
            let ([ours, theirs], mut buffer, mut got) =
                (side.patterns(round, len), gpu.allocate(len)?, vec![0; len]);
            for leader_sends in [true, false] {
                if side.leads == leader_sends {
                    buffer.write(0, &ours)?;
                    side.endpoint.send_device(side.peer, DATA, &buffer)?;
                } else {
                    side.endpoint.recv_device(DATA, &mut buffer)?;
                    buffer.read(0, &mut got)?;
                    ensure!(got == theirs, "{len} bytes of {} memory came with other bytes", vendor.name());
                }
            }
        }
    }
    Ok(())
}

fn pulled_path_loses_nothing(side: &mut Side) -> Result<()> {
    // Shared memory has one path, which ends only with its peer.
    if side.endpoint.paths(side.peer).first().is_some_and(|path| path.link == "shm") {
        return Ok(());
    }
    let before = side.endpoint.path_counters(side.peer).down;
    let sends = LENGTHS.map(|len| side.endpoint.start_send(side.peer, DATA, pattern(len, len)));
    for len in LENGTHS {
        if side.leads && len == 32769 {
            side.endpoint.pull_path(side.peer);
            ensure!(side.endpoint.path_counters(side.peer).down > before, "there was no path to pull");
        }
        ensure!(
            side.endpoint.recv_vec(DATA, 1 << 21)?.1 == pattern(len, len),
            "a message of {len} bytes is another"
        );
    }
    sends.into_iter().try_for_each(|send| Ok(side.endpoint.wait(send)?.result.map(drop)?))
}
