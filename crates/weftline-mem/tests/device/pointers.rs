//! Telling pointers apart, and being a guest among the program's contexts.

use std::os::unix::process::ExitStatusExt;

use weftline_gpu_doubles::{Platform, Program, is_real, on, pattern};
use weftline_mem::device::{DeviceError, Drivers, Gpu, Memory, Place, Vendor, Wishes};
use weftline_probe::Wanted;
use weftline_testkit::{role, this_test};

use crate::{MIB, drivers, memory, read_all, settle, vendor};

#[test]
fn device_pinned_and_host_pointers_are_told_apart() {
    on(&Platform::VENDORS, || {
        let program = Program::start();
        let place = |address| drivers().locate(address).unwrap();
        let start = program.allocate(3 * MIB);
        let Place::Device(found) = place(start + MIB) else { panic!("not on the device") };
        assert_eq!((found.vendor, found.ordinal, found.start, found.len), (vendor(), 0, start, 3 * MIB));
        assert!(matches!(place(program.allocate_managed(64)), Place::Device(_)));
        assert!(matches!(place(program.allocate_pooled(64)), Place::Device(_)));
        assert_eq!(place(program.allocate_pinned(64) + 1), Place::Pinned);
        assert_eq!(place([0_u8; 8].as_ptr() as usize), Place::Host);
        assert_eq!(place(0), Place::Host);
        program.check_last_error();
    });
}

#[test]
fn asking_about_host_memory_loads_nothing_and_creates_no_context() {
    on(&[Platform::Cuda], || {
        let heap = Box::new([0_u8; 64]);
        assert_eq!(drivers().locate(heap.as_ptr() as usize), Ok(Place::Host));
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda"));
        drivers().require().unwrap();
        assert_eq!(drivers().locate(heap.as_ptr() as usize), Ok(Place::Host));
        let program = Program::without_context();
        assert_eq!(drivers().locate(heap.as_ptr() as usize), Ok(Place::Host));
        assert!(drivers().describe(Vendor::Cuda).unwrap().starts_with("0: "));
        assert!(!program.has_primary_context());
    });
}

#[test]
fn driver_that_the_program_loaded_is_found_under_guess() {
    on(&Platform::VENDORS, || {
        let guessing = Drivers::get(Wishes::default());
        assert_eq!(guessing.locate(1), Ok(Place::Host));
        let start = Program::start().allocate(64);
        assert!(matches!(guessing.locate(start), Ok(Place::Device(found)) if found.vendor == vendor()));
    });
}

#[test]
fn switched_off_or_missing_driver_is_explained() {
    let off = Drivers::get(Wishes { cuda: Wanted::No, ..Wishes::default() });
    assert!(Gpu::open(off, Vendor::Cuda, 0).unwrap_err().to_string().starts_with("WEFTLINE_CUDA=no"));
    let missing = Drivers::get(Wishes { gdrcopy: Wanted::Dir("/no/such".into()), ..Wishes::default() });
    assert!(missing.require().unwrap_err().reason.contains("no libgdrapi.so.2 in /no/such"));
}

#[test]
fn own_context_works_from_any_thread_and_may_be_replaced() {
    on(&[Platform::Cuda, Platform::GdrCopy], || {
        let program = Program::without_context();
        for (seed, len) in [(1, 3 * MIB), (2, 3 * MIB), (3, 8)] {
            program.in_own_context(|| {
                let start = program.allocate(len);
                std::thread::scope(|scope| {
                    scope.spawn(|| {
                        let mut memory = memory(&[(start, len)]);
                        memory.write(0, &pattern(seed, len)).unwrap();
                        settle(&mut memory);
                        assert_eq!(program.current(), 0);
                    });
                });
                assert!(program.read(start, len) == pattern(seed, len));
            });
        }
        assert!(!program.has_primary_context());
    });
}

#[test]
fn threads_own_device_is_left_current() {
    on(&Platform::VENDORS, || {
        let program = Program::start();
        let start = program.upload(&pattern(1, MIB));
        program.use_gpu(usize::from(!is_real()));
        let before = program.current();
        assert!(read_all(&mut memory(&[(start, MIB)])) == pattern(1, MIB));
        assert_eq!(program.current(), before);
        program.check_last_error();
    });
}

#[test]
fn bad_ranges_and_ordinals_are_refused_by_name() {
    on(&Platform::VENDORS, || {
        let start = Program::start().allocate(1000);
        // SAFETY: nothing is copied.
        let outcome = |len| unsafe { Memory::new(drivers(), [(start, len)], None) }.unwrap_err();
        assert_eq!(outcome(1001), DeviceError::OutOfRange { start, len: 1001, end: start + 1000 });
        assert!(matches!(outcome(usize::MAX), DeviceError::OutOfRange { .. }));
        assert!(matches!(
            Gpu::open(drivers(), vendor(), 99),
            Err(DeviceError::NoSuchDevice { ordinal: 99, .. })
        ));

        let gpu = Gpu::open(drivers(), vendor(), 0).unwrap();
        assert!(matches!(gpu.allocate(1 << 50), Err(DeviceError::Driver { code: 2, .. })));
        let mut buffer = gpu.allocate(8).unwrap();
        assert!(matches!(buffer.write(1, &[0; 8]), Err(DeviceError::OutOfRange { .. })));
        assert!(matches!(buffer.read(usize::MAX, &mut [0; 2]), Err(DeviceError::OutOfRange { .. })));
    });
}

/// Without this, the other tests would pass if we copied device memory with the CPU.
#[test]
fn doubles_memory_faults_when_the_host_touches_it() {
    if role().is_some() {
        // SAFETY: none; this process exists to fault.
        unsafe { (Program::start().allocate(8) as *const u8).read_volatile() };
        return;
    }
    if is_real() {
        return;
    }
    let mut command = this_test();
    let ended = Platform::Cuda
        .apply(&mut command)
        .env("TESTKIT_ROLE", "toucher")
        .current_dir(std::env::temp_dir())
        .output();
    assert_eq!(ended.unwrap().status.signal(), Some(libc::SIGSEGV));
}
