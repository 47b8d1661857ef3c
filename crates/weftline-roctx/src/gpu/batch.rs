//! Turns a tracer's records into spans on our timeline.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_int};
use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::ptr::null_mut;
use std::sync::LazyLock;

use weftline_probe::{Library, LibrarySpec, Wanted};
use weftline_trace::Span;

/// How the names of calls start that only ask something. Programs, and Weftline, poll with them by the
/// million, which would bury the rest.
const QUESTIONS: &[&str] = &[
    "cuCtxGet",
    "cuCtxPopCurrent",
    "cuCtxPushCurrent",
    "cuDeviceGet",
    "cuEventQuery",
    "cuGetProcAddress",
    "cuPointerGetAttribute",
    "cuStreamQuery",
    "cudaEventQuery",
    "cudaGetDevice",
    "cudaGetLastError",
    "cudaPeekAtLastError",
    "cudaStreamQuery",
    "hipDrvPointerGetAttributes",
    "hipEventQuery",
    "hipGetDevice",
    "hipGetLastError",
    "hipMemGetAddressRange",
    "hipSetDevice",
    "hipStreamQuery",
    "hsa_agent_get_info",
    "hsa_queue_load",
    "hsa_signal_load",
    "hsa_system_get_info",
];

/// Something that a GPU did.
pub(super) struct Work {
    pub time: Range<u64>,
    pub device: u32,
    pub queue: u64,
    /// That of the call that caused it.
    pub correlation: u64,
    pub bytes: u64,
}

/// The records that a tracer hands over at once.
pub(super) struct Batch {
    vendor: &'static str,
    /// Our clock less the tracer's.
    shift_ns: u64,
    readable: HashMap<String, String>,
}

impl Batch {
    /// Has `fill` record a batch. `now_ns` is the time by the tracer's clock.
    pub fn record(vendor: &'static str, now_ns: impl Fn() -> u64, fill: impl FnOnce(&mut Self)) {
        // A thread can be put off its core between two readings.
        let readings = [(); 3].map(|()| (weftline_trace::now_ns(), now_ns(), weftline_trace::now_ns()));
        let (before, theirs, after) = readings.into_iter().min_by_key(|it| it.2 - it.0).unwrap_or_default();
        let shift_ns = before.midpoint(after).wrapping_sub(theirs);
        _ = std::panic::catch_unwind(AssertUnwindSafe(|| {
            fill(&mut Self { vendor, shift_ns, readable: HashMap::new() });
            // Batches come in bursts that would overrun this thread's ring.
            weftline_trace::flush();
        }));
    }

    pub fn call(&self, name: &str, thread: u32, time: Range<u64>, correlation: u64) {
        if !QUESTIONS.iter().any(|start| name.starts_with(start)) {
            self.span(time, Span { name, thread, chain: correlation, ..Span::default() });
        }
    }

    pub fn work(&mut self, name: &str, work: Work) {
        let track = format!("{}:{} stream {}", self.vendor, work.device, work.queue);
        self.work_on(&track, name, work);
    }

    pub fn work_on(&mut self, track: &str, name: &str, Work { time, correlation, bytes, .. }: Work) {
        if !self.readable.contains_key(name) {
            self.readable.insert(name.into(), demangled(name).unwrap_or_else(|| name.into()));
        }
        let name = &self.readable[name];
        self.span(time, Span { track, name, bytes, chain: correlation, ..Span::default() });
    }

    fn span(&self, time: Range<u64>, span: Span<'_>) {
        // Work that had not ended by the last flush has no times.
        if time.start != 0 && time.start <= time.end {
            let [begin_ns, end_ns] = [time.start, time.end].map(|ns| ns.wrapping_add(self.shift_ns));
            weftline_trace::span(Span { begin_ns, end_ns, ..span });
        }
    }
}

/// # Safety
/// `name` is null, or a C string that outlives the result.
pub(super) unsafe fn text<'a>(name: *const c_char) -> Cow<'a, str> {
    // SAFETY: as the caller says.
    if name.is_null() { "unnamed".into() } else { unsafe { CStr::from_ptr(name) }.to_string_lossy() }
}

/// A kernel's C++ name, by the C++ library that any program with such kernels has.
fn demangled(name: &str) -> Option<String> {
    type Demangle = unsafe extern "C" fn(*const c_char, *mut c_char, *mut usize, *mut c_int) -> *mut c_char;
    static DEMANGLE: LazyLock<Option<Demangle>> = LazyLock::new(|| {
        let spec = LibrarySpec { variable: "", names: &["libstdc++.so.6"], remedy: "" };
        // SAFETY: the C++ ABI gives it this type.
        unsafe { Library::open(&spec, &Wanted::Guess).ok()?.symbol("__cxa_demangle").ok() }
    });
    let mangled = CString::new(name).ok().filter(|_| name.starts_with("_Z"))?;
    // SAFETY: it returns null, or a C string from `malloc` that is then ours.
    unsafe {
        let readable = (*DEMANGLE)?(mangled.as_ptr(), null_mut(), null_mut(), &mut 0);
        let name = (!readable.is_null()).then(|| text(readable).into_owned());
        libc::free(readable.cast());
        name
    }
}
