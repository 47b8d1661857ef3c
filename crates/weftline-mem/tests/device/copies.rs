//! Small copies, the staged path, and ordering after a stream.

use std::time::{Duration, Instant};

use weftline_gpu_doubles::{Platform, Program, eventually, on, pattern};
use weftline_mem::device::{Gpu, SMALL_BYTES};

use crate::{MIB, drivers, memory, memory_after, read_all, settle, vendor};

#[test]
fn every_size_is_written_and_read_within_its_bounds() {
    on(&Platform::ALL, || {
        let program = Program::start();
        for len in [1, 8, 1024, 1025, SMALL_BYTES, SMALL_BYTES + 1, 128 << 10, MIB + 3, 9 * MIB + 1] {
            // It straddles a 64 KiB page, at an odd address.
            let block = program.upload(&vec![7; len + (129 << 10)]);
            let start = (block + 8).next_multiple_of(64 << 10) - 3;
            let mut memory = memory(&[(start, len)]);
            for (n, part) in pattern(len as u64, len).chunks(50_001).enumerate() {
                memory.write(n * 50_001, part).unwrap();
            }
            settle(&mut memory);
            assert!(program.read(start - 1, len + 2) == [&[7], &pattern(len as u64, len)[..], &[7]].concat());
            assert!(read_all(&mut memory) == pattern(len as u64, len), "{len}");
        }
        assert_eq!(drivers().counters().gdrcopy_bytes > 0, Platform::current() == Platform::GdrCopy);
    });
}

#[test]
fn scattered_pieces_of_every_alignment_are_gathered_and_scattered() {
    on(&Platform::VENDORS, || {
        let program = Program::start();
        let mut expected = vec![0; 8 * MIB];
        let block = program.upload(&expected);
        let lens = [1, 4, 15, 16, 17, 4099, 16384, 70_001];
        let pieces: Vec<_> =
            (0..96).rev().map(|n| (block + n * (80 << 10) + [0, 1, 4][n % 3], lens[n % 8])).collect();
        let mut memory = memory(&pieces);
        let bytes = pattern(5, memory.len());
        memory.write(0, &bytes).unwrap();
        settle(&mut memory);
        let mut rest = &bytes[..];
        for (start, len) in pieces {
            expected[start - block..][..len].copy_from_slice(rest.split_off(..len).unwrap());
        }
        assert!(program.read(block, 8 * MIB) == expected);
        assert!(read_all(&mut memory) == bytes);
    });
}

#[test]
fn pieces_may_mix_host_managed_and_device_memory() {
    on(&Platform::ALL, || {
        let program = Program::start();
        let mut heap = vec![0_u8; 100];
        let pieces = [
            (heap.as_mut_ptr() as usize, 100),
            (program.allocate(MIB), MIB),
            (program.allocate_managed(9), 9),
            (program.allocate_pinned(9), 0),
            (program.allocate_pooled(9), 9),
        ];
        let mut memory = memory(&pieces);
        let bytes = pattern(1, MIB + 118);
        memory.write(0, &bytes).unwrap();
        settle(&mut memory);
        assert!(read_all(&mut memory) == bytes);
        assert_eq!(heap, bytes[..100]);
        assert!(!memory.ticket(&mut Vec::new()).unwrap());
    });
}

#[test]
fn writes_may_come_in_any_order_and_reads_may_go_back() {
    on(&[Platform::Cuda], || {
        let program = Program::start();
        let (start, bytes) = (program.allocate(5 * MIB), pattern(2, 5 * MIB));
        let mut memory = memory(&[(start, bytes.len())]);
        for offset in (0..80).map(|n| n * 37 % 80 * (64 << 10)) {
            memory.write(offset, &bytes[offset..][..64 << 10]).unwrap();
        }
        settle(&mut memory);
        assert!(program.read(start, bytes.len()) == bytes);
        for offset in [4 * MIB, 17, 3 * MIB, 2 * MIB + 1, 5 * MIB - 1] {
            let part = eventually(|| memory.read(offset, bytes.len()).unwrap().map(<[u8]>::to_vec));
            assert!(!part.is_empty() && bytes[offset..].starts_with(&part));
        }
    });
}

#[test]
fn more_transfers_than_pinned_chunks_all_finish() {
    on(&[Platform::Cuda], || {
        let program = Program::start();
        let (len, block) = (100 << 10, program.allocate(10 * MIB));
        let mut all: Vec<_> = (0..100).map(|n| memory(&[(block + n * len, len)])).collect();
        for half in [0..len / 2, len / 2..len] {
            for (n, memory) in all.iter_mut().enumerate() {
                memory.write(half.start, &pattern(n as u64, len)[half.clone()]).unwrap();
            }
        }
        all.iter_mut().for_each(settle);
        for (n, memory) in all.iter_mut().enumerate() {
            assert!(read_all(memory) == pattern(n as u64, len));
        }
    });
}

#[test]
fn nothing_is_touched_before_the_programs_stream_is_done() {
    on(&Platform::ALL, || {
        let program = Program::start();
        for len in [8, 3 * MIB] {
            let [old, new] = [1, 2].map(|seed| pattern(seed, len));
            let [source, produced, consumed, target] =
                [&old, &new, &new, &old].map(|bytes| program.upload(bytes));
            let (stream, gate) = program.gated_stream();
            program.copy(source, produced, len, stream);
            program.copy(consumed, target, len, stream);

            let (mut sent, mut received) =
                (memory_after(source, len, stream), memory_after(target, len, stream));
            received.write(0, &new).unwrap();
            assert!(sent.read(0, len).unwrap().is_none() && !received.settle().unwrap());
            gate.open();
            assert!(read_all(&mut sent) == new);
            settle(&mut received);
            assert!(program.read(consumed, len) == old && program.read(target, len) == new);
        }
    });
}

#[test]
fn small_copies_follow_an_address_to_its_new_allocation() {
    on(&Platform::ALL, || {
        let gpu = Gpu::open(drivers(), vendor(), 0).unwrap();
        for round in 1..4 {
            let (mut buffer, mut seen) = (gpu.allocate(16).unwrap(), [9; 16]);
            buffer.write(8, &[round; 8]).unwrap();
            buffer.read(0, &mut seen).unwrap();
            assert_eq!(seen[..], [[0; 8], [round; 8]].concat());
        }
    });
}

#[test]
fn pins_are_bounded_and_go_when_idle() {
    on(&[Platform::GdrCopy], || {
        let pages = 2500;
        let mut buffer = Gpu::open(drivers(), vendor(), 0).unwrap().allocate(pages << 16).unwrap();
        (0..pages).for_each(|page| buffer.write(page << 16, &[1]).unwrap());
        assert_eq!(drivers().counters().gdrcopy_bytes, pages as u64);
        assert_eq!(drivers().sweep(Instant::now() + Duration::from_secs(60)), None);
    });
}
