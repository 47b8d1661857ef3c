//! CUDA's calls, kernels and copies, from CUPTI's activity records (CUDA 12 and 13).

use std::ffi::{c_char, c_int};
use std::path::PathBuf;
use std::ptr;
use std::sync::OnceLock;

use weftline_probe::{Library, LibrarySpec, Unavailable, Wanted};

use super::batch::{Batch, Work, text};

const SPEC: LibrarySpec = LibrarySpec {
    variable: "LD_LIBRARY_PATH",
    names: &["libcupti.so.13", "libcupti.so.12"],
    remedy: "install CUPTI, which comes with the CUDA toolkit and with PyTorch",
};

const KIND_COPY: u32 = 1;
const KIND_FILL: u32 = 2;
const KIND_DRIVER_CALL: u32 = 4;
const KIND_RUNTIME_CALL: u32 = 5;
const KIND_KERNEL: u32 = 10;
const KIND_PEER_COPY: u32 = 22;
const DOMAIN_DRIVER: u32 = 1;
const DOMAIN_RUNTIME: u32 = 2;
const THREAD_ID_SYSTEM: u32 = 1;
const FLUSH_FORCED: u32 = 1;

/// Records must be aligned to 8 bytes.
type Buffer = [u64; 1 << 17];

// Each release lengthens the records. These are the starts that all releases share.

/// `CUpti_ActivityAPI`.
#[repr(C)]
struct Call {
    kind: u32,
    function: u32,
    begin: u64,
    end: u64,
    process: u32,
    thread: u32,
    correlation: u32,
}

/// `CUpti_ActivityMemcpy5`, `CUpti_ActivityMemset4` and `CUpti_ActivityMemcpyPtoP4`.
#[repr(C)]
struct Transfer {
    kind: u32,
    direction: u8,
    bytes: u64,
    begin: u64,
    end: u64,
    device: u32,
    context: u32,
    stream: u32,
    correlation: u32,
}

/// `CUpti_ActivityMemcpyPtoP4` has both ends where the others have their correlation.
#[repr(C)]
struct PeerTransfer {
    start: Transfer,
    ends: [u32; 3],
    correlation: u32,
}

/// `CUpti_ActivityKernel9`.
#[repr(C)]
struct Kernel {
    kind: u32,
    resources: [u32; 3],
    begin: u64,
    end: u64,
    completed: u64,
    device: u32,
    context: u32,
    stream: u32,
    shape: [u32; 10],
    correlation: u32,
    grid: i64,
    name: *const c_char,
}

type Request = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
type Complete = unsafe extern "C" fn(usize, u32, *mut u8, usize, usize);

struct Cupti {
    next: unsafe extern "C" fn(*mut u8, usize, *mut *mut u8) -> c_int,
    dropped: unsafe extern "C" fn(usize, u32, *mut usize) -> c_int,
    name: unsafe extern "C" fn(u32, u32, *mut *const c_char) -> c_int,
    now: unsafe extern "C" fn(*mut u64) -> c_int,
    flush: unsafe extern "C" fn(u32) -> c_int,
}

static CUPTI: OnceLock<Cupti> = OnceLock::new();

/// The program's own copy comes first, as two in one process would fight over the driver.
fn open() -> Result<Library, Unavailable> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let loaded = SPEC.names.iter().find(|name| maps.contains(**name));
    let spec = LibrarySpec { names: loaded.map_or(SPEC.names, std::slice::from_ref), ..SPEC };
    Library::open(&spec, &Wanted::Guess).or_else(|why| {
        // The loader seldom searches a toolkit.
        let toolkit = PathBuf::from(std::env::var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into()));
        let folders = [toolkit.join("extras/CUPTI"), toolkit];
        folders.into_iter().find_map(|folder| Library::open(&SPEC, &Wanted::Dir(folder)).ok()).ok_or(why)
    })
}

pub(super) fn start() -> Result<(), Unavailable> {
    let library = open()?;
    let check = |call: &str, code: c_int| match code {
        0 => Ok(()),
        _ => Err(Unavailable::absent(
            format!("{call} of {} failed with {code}", library.path().display()),
            "run no other profiler, and use the CUPTI that suits the driver",
        )),
    };
    // SAFETY: the types follow CUPTI's headers, and the callbacks last as long as the process.
    unsafe {
        let cupti = Cupti {
            next: library.symbol("cuptiActivityGetNextRecord")?,
            dropped: library.symbol("cuptiActivityGetNumDroppedRecords")?,
            name: library.symbol("cuptiGetCallbackName")?,
            now: library.symbol("cuptiGetTimestamp")?,
            flush: library.symbol("cuptiActivityFlushAll")?,
        };
        CUPTI.get_or_init(|| cupti);
        let call =
            |name, value| check(name, library.symbol::<unsafe extern "C" fn(u32) -> c_int>(name)?(value));
        call("cuptiSetThreadIdType", THREAD_ID_SYSTEM)?;
        let name = "cuptiActivityRegisterCallbacks";
        check(name, library.symbol::<unsafe extern "C" fn(Request, Complete) -> c_int>(name)?(lend, take))?;
        [KIND_DRIVER_CALL, KIND_RUNTIME_CALL, KIND_KERNEL, KIND_COPY, KIND_PEER_COPY, KIND_FILL]
            .into_iter()
            .try_for_each(|kind| call("cuptiActivityEnable", kind))
    }
}

pub(super) fn flush(is_last: bool) {
    if let Some(cupti) = CUPTI.get() {
        // SAFETY: it takes only a flag.
        unsafe { (cupti.flush)(if is_last { FLUSH_FORCED } else { 0 }) };
    }
}

unsafe extern "C" fn lend(buffer: *mut *mut u8, size: *mut usize, most_records: *mut usize) {
    let room = Box::into_raw(Box::<Buffer>::new_uninit());
    // SAFETY: CUPTI gives three places to write.
    unsafe { (*buffer, *size, *most_records) = (room.cast(), size_of::<Buffer>(), 0) };
}

unsafe extern "C" fn take(context: usize, stream: u32, buffer: *mut u8, _size: usize, filled: usize) {
    let Some(cupti) = CUPTI.get().filter(|_| !buffer.is_null()) else { return };
    // SAFETY: the buffer came from `lend`, and CUPTI walks its own records in it.
    unsafe {
        let _room = Box::from_raw(buffer.cast::<std::mem::MaybeUninit<Buffer>>());
        let (mut dropped, mut record) = (0, ptr::null_mut());
        if (cupti.dropped)(context, stream, &mut dropped) == 0 && dropped > 0 {
            super::warn(format_args!("CUPTI has dropped {dropped} records"));
        }
        let now = || {
            let mut now = 0;
            (cupti.now)(&mut now);
            now
        };
        Batch::record("cuda", now, |batch| {
            while (cupti.next)(buffer, filled, &mut record) == 0 {
                cupti.read(record, batch);
            }
        });
    }
}

impl Cupti {
    /// # Safety
    /// `record` is one of CUPTI's.
    unsafe fn read(&self, record: *const u8, batch: &mut Batch) {
        // SAFETY: a record starts with its kind, which says what follows.
        unsafe {
            match *record.cast::<u32>() {
                kind @ (KIND_DRIVER_CALL | KIND_RUNTIME_CALL) => {
                    let (call, mut name) = (&*record.cast::<Call>(), ptr::null());
                    let domain = if kind == KIND_DRIVER_CALL { DOMAIN_DRIVER } else { DOMAIN_RUNTIME };
                    (self.name)(domain, call.function, &mut name);
                    let name = text(name);
                    batch.call(
                        unversioned(&name),
                        call.thread,
                        call.begin..call.end,
                        call.correlation.into(),
                    );
                }
                KIND_KERNEL => {
                    let Kernel { begin, end, device, stream, correlation, name, .. } =
                        *record.cast::<Kernel>();
                    let (queue, correlation) = (stream.into(), correlation.into());
                    batch.work(&text(name), Work { time: begin..end, device, queue, correlation, bytes: 0 });
                }
                kind @ (KIND_COPY | KIND_PEER_COPY | KIND_FILL) => {
                    let Transfer { direction, bytes, begin, end, device, stream, correlation, .. } =
                        *record.cast::<Transfer>();
                    let (name, correlation) = match (kind, direction) {
                        (KIND_PEER_COPY, _) => {
                            ("copy between GPUs", (*record.cast::<PeerTransfer>()).correlation)
                        }
                        (KIND_FILL, _) => ("fill", correlation),
                        (_, 1 | 3) => ("copy to GPU", correlation),
                        (_, 2 | 4) => ("copy from GPU", correlation),
                        (_, 5..=8) => ("copy within GPU", correlation),
                        _ => ("copy", correlation),
                    };
                    let (queue, correlation) = (stream.into(), correlation.into());
                    batch.work(name, Work { time: begin..end, device, queue, correlation, bytes });
                }
                _ => {}
            }
        }
    }
}

/// CUPTI calls `cudaMalloc` `cudaMalloc_v3020`.
fn unversioned(name: &str) -> &str {
    name.split('_').next().filter(|stem| !stem.is_empty()).unwrap_or(name)
}
