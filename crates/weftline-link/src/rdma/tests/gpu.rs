//! GPU memory, on the doubles of both the adapter and the GPU's driver.

use weftline_gpu_doubles::{Platform, Program, on, pattern, wanted};
use weftline_mem::device::{Block, Drivers, Memory, Wishes};

use super::super::verbs::double::{Adapter, Fabric, Kind, world};
use super::super::{GpuDirect, Settings};
use super::bench::{Bench, End, usual};
use crate::{Access, Fetch, GpuLink, Link, PathEvent, Rights, Share, Span, SpanMut};

const LEN: usize = 2 << 20;

fn block(start: usize, len: usize) -> Block {
    let drivers = Drivers::get(Wishes { cuda: wanted("WEFTLINE_CUDA"), ..Wishes::default() });
    // SAFETY: nothing is copied through it.
    unsafe { Memory::new(drivers, [(start, len)], None) }.unwrap().unwrap().as_block().unwrap()
}

fn transfer(bench: &mut Bench, [sender, receiver]: [End; 2], from: Block, into: Block) -> Option<bool> {
    let mut ticket = Vec::new();
    // SAFETY: the exposure and the fetch end below, and the link does not follow the span.
    unsafe {
        let exposure = GpuLink::expose(&mut **bench.link(sender), sender.1, &from, &mut ticket)?;
        let parts = [SpanMut::from_raw(into.start as *mut u8, into.len)];
        let outcome = bench.direct(receiver, |link, token| {
            let fetch = Fetch { ticket: &ticket, offset: 0, total: from.len as u64, into: &parts, token };
            GpuLink::fetch(&mut **link, receiver.1, &into, fetch)
        });
        bench.link(sender).retract(exposure);
        outcome
    }
}

#[test]
fn gpu_memory_is_registered_once_and_again_when_its_address_is_reused() {
    on(&[Platform::Cuda], || {
        let adapter = Adapter { has_windows: false, ..Adapter::of(Kind::Roce) };
        let (program, _fabric) = (Program::start(), Fabric::new(vec![adapter]));
        let (mut bench, left, right) = Bench::pair(&usual());
        let [from, into] = [program.reserve(LEN), program.reserve(LEN)];
        program.map(from, LEN, false);
        let before = bench.link(right).work.registrations;
        for allocation in 1..=2 {
            program.map(into, LEN, false);
            for seed in [allocation, allocation + 9] {
                program.write(from, &pattern(seed, LEN));
                assert_eq!(
                    transfer(&mut bench, [left, right], block(from, LEN), block(into, LEN)),
                    Some(true)
                );
                assert!(program.read(into, LEN) == pattern(seed, LEN));
            }
            assert_eq!(bench.link(right).work.registrations - before, allocation);
            program.unmap(into, LEN);
        }
    });
}

#[test]
fn without_dma_buf_peer_memory_is_tried_and_a_refusal_is_remembered() {
    on(&[Platform::Cuda], || {
        let (program, _fabric) = (Program::start(), Fabric::new(vec![Adapter::of(Kind::Roce)]));
        let (mut bench, left, _) = Bench::pair(&usual());
        // The driver's double makes no dma-buf of pooled memory.
        let [taken, refused] = [0; 2].map(|_| block(program.allocate_pooled(LEN), 100_000));
        let mut expose = |block| {
            // SAFETY: nothing fetches it.
            let exposure =
                unsafe { GpuLink::expose(&mut **bench.link(left), left.1, &block, &mut Vec::new()) };
            (exposure.is_some(), bench.link(left).work.registrations)
        };
        let (exposed, registrations) = expose(taken);
        assert_eq!((exposed, expose(taken)), (true, (true, registrations)));
        world(|world| world.longest_pin = Some(0));
        assert_eq!([expose(refused), expose(refused)], [(false, registrations + 1); 2]);
    });
}

#[test]
fn gpu_region_is_written_by_the_peers_adapter() {
    on(&[Platform::Cuda], || {
        let (program, _fabric) = (Program::start(), Fabric::new(vec![Adapter::of(Kind::Roce)]));
        let (mut bench, left, right) = Bench::pair(&usual());
        let start = program.reserve(LEN);
        program.map(start, LEN, false);
        let region = block(start + 100, 5000);
        // SAFETY: the memory is never freed, and the link does not follow the span.
        unsafe {
            let bytes = Span::from_raw(region.start as *const u8, region.len);
            let share =
                Share { key: 7, bytes, base: 0, rights: Rights::ALL, native_atomics: false, backing: None };
            GpuLink::share(&mut **bench.link(right), right.1, &region, share);
        }
        bench.event(left, |event| (*event == PathEvent::Shared(7)).then_some(()));
        assert_eq!(bench.access(left, 7, 3, Access::Put(b"weft"[..].into())), Some(true));
        assert_eq!(program.read(start + 103, 4), b"weft");
    });
}

#[test]
fn paths_move_next_to_the_gpu_and_a_far_adapter_leaves_it_alone() {
    on(&[Platform::Cuda], || {
        let (program, fabric) = (Program::start(), Fabric::new(vec![Adapter::of(Kind::Roce); 2]));
        let memory = block(program.allocate_pooled(LEN), LEN);
        fabric.place(Ok(0), "pci0/port/card");
        fabric.place(Ok(1), "pci1/port/switch/a/card");
        fabric.place(Err(&memory.bus().unwrap()), "pci1/port/switch/b/gpu");
        let is_exposed = |bench: &mut Bench, end: End| {
            // SAFETY: nothing fetches it.
            unsafe { GpuLink::expose(&mut **bench.link(end), end.1, &memory, &mut Vec::new()) }.is_some()
        };
        let (mut bench, left, _) = Bench::pair(&usual());
        assert!(bench.route(left).starts_with("dev0") && !is_exposed(&mut bench, left));
        assert!(bench.death(left).contains("nearer to the GPU"));
        let [left, _] = bench.join(0, 1);
        assert!(bench.route(left).starts_with("dev1") && is_exposed(&mut bench, left));
        for (gpu_direct, expected) in [(GpuDirect::Near, false), (GpuDirect::Always, true)] {
            let (mut bench, left, right) = Bench::pair(&Settings { gpu_direct, ..super::bench::on("dev0") });
            assert_eq!(is_exposed(&mut bench, left), expected);
            bench.assert_carries([left, right]);
        }
    });
}
