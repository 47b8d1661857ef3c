//! What we keep in one of the program's contexts: streams, events and pinned chunks.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use super::closer::Closer;
use super::driver::{
    Allocation, CAPTURE_MODE_RELAXED, Driver, Home, IpcHandle, PINNED_MAPPED, PINNED_PORTABLE,
    POINTER_SYNC_MEMOPS, STREAM_NON_BLOCKING,
};
use super::gdrcopy::GdrCopy;
use super::{Result, lock};

/// A context's spare events. None is ever destroyed, as a peer may still have it open.
#[derive(Default)]
pub(super) struct Events {
    pub private: Vec<usize>,
    pub shared: Vec<(usize, IpcHandle)>,
    pub shared_made: usize,
}

/// The size of a pinned chunk.
pub(super) const CHUNK_BYTES: usize = 1 << 20;
/// Past this many in one context, transfers go through ordinary memory.
const MOST_CHUNKS: usize = 64;
/// Drivers clamp it to their highest, so that our copies go ahead of the program's queued kernels.
const STREAM_PRIORITY: c_int = -100;

/// Bytes of GPU memory moved in each way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Fetched from GPU memory on this host.
    pub direct_bytes: u64,
    /// Copied to or from the host by the driver.
    pub staged_bytes: u64,
    /// Copied to or from the host by GDRCopy.
    pub gdrcopy_bytes: u64,
    /// How often an allocation of another process was mapped.
    pub mappings: u64,
}

/// Indexes [`Context::count`].
#[derive(Clone, Copy)]
pub(super) enum Count {
    Direct,
    Staged,
    GdrCopy,
    Mappings,
}

/// Our streams. Each kind of copy has its own, so that none waits behind another kind.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    Small,
    ToHost,
    ToDevice,
    Direct,
}

#[derive(Default)]
struct Spares {
    chunks: Vec<usize>,
    chunks_made: usize,
}

pub(super) struct Context {
    pub driver: &'static Driver,
    pub gdrcopy: Option<&'static GdrCopy>,
    pub home: Home,
    pub closer: Closer,
    pub events: Mutex<Events>,
    streams: [usize; 4],
    list_kernel: OnceLock<Option<usize>>,
    spares: Mutex<Spares>,
    counts: [AtomicU64; 4],
}

/// The thread's capture mode is relaxed until this is dropped. In the default mode, asking about even
/// our own events would spoil a graph that any of the program's threads is capturing.
pub(super) struct RelaxedCapture {
    driver: &'static Driver,
    mode_before: c_int,
    this_thread: PhantomData<*const ()>,
}

impl RelaxedCapture {
    pub(super) fn new(driver: &'static Driver) -> Result<Self> {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` is ours to write.
        unsafe { driver.shared.exchange_capture_mode(&mut mode)? };
        Ok(Self { driver, mode_before: mode, this_thread: PhantomData })
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: the mode is ours to write, and came from the driver.
        _ = unsafe { self.driver.shared.exchange_capture_mode(&mut self.mode_before) };
    }
}

/// The thread is in a context until this is dropped; then it is back in its own.
struct Entered {
    driver: &'static Driver,
    before: c_int,
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.driver.specific.leave(self.before);
    }
}

/// What a thread holds while it calls the driver for us.
pub(super) struct Inside {
    _capture: RelaxedCapture,
    _entered: Entered,
}

impl Inside {
    fn new(driver: &'static Driver, home: Home) -> Result<Self> {
        let _entered = Entered { driver, before: driver.specific.enter(home)? };
        Ok(Self { _capture: RelaxedCapture::new(driver)?, _entered })
    }
}

impl Context {
    pub(super) fn new(
        driver: &'static Driver,
        gdrcopy: Option<&'static GdrCopy>,
        home: Home,
    ) -> Result<Self> {
        let _inside = Inside::new(driver, home)?;
        let mut streams = [0; 4];
        for stream in &mut streams {
            // SAFETY: `stream` is ours to write.
            unsafe { driver.shared.stream_create(stream, STREAM_NON_BLOCKING, STREAM_PRIORITY)? };
        }
        Ok(Self {
            driver,
            gdrcopy,
            home,
            closer: Closer::default(),
            events: Mutex::default(),
            streams,
            list_kernel: OnceLock::new(),
            spares: Mutex::default(),
            counts: Default::default(),
        })
    }

    pub(super) fn enter(&self) -> Result<Inside> {
        Inside::new(self.driver, self.home)
    }

    pub(super) fn stream(&self, lane: Lane) -> usize {
        self.streams[lane as usize]
    }

    /// Waits for all that a lane has queued.
    pub(super) fn drain(&self, lane: Lane, _: &Inside) -> Result<()> {
        // SAFETY: the stream is ours, in this context.
        Ok(unsafe { self.driver.shared.stream_wait(self.stream(lane)) }?)
    }

    pub(super) fn list_kernel(&self, _: &Inside) -> Option<usize> {
        *self.list_kernel.get_or_init(|| self.driver.specific.load_list_kernel())
    }

    /// A pinned chunk, unless too many are out or the driver has none.
    pub(super) fn chunk(&'static self) -> Option<Chunk> {
        let mut spares = lock(&self.spares);
        if let Some(address) = spares.chunks.pop() {
            return Some(Chunk { context: self, address });
        }
        if spares.chunks_made == MOST_CHUNKS {
            return None;
        }
        let address = self.allocate_pinned(CHUNK_BYTES).ok()? as usize;
        spares.chunks_made += 1;
        Some(Chunk { context: self, address })
    }

    /// Zeroed pinned memory, which the GPU knows by the same address.
    pub(super) fn allocate_pinned(&self, len: usize) -> Result<*mut u8> {
        let _inside = self.enter()?;
        let mut start = std::ptr::null_mut();
        // SAFETY: `start` is ours to write, and then has `len` bytes.
        unsafe {
            self.driver.shared.allocate_pinned(&mut start, len.max(1), PINNED_PORTABLE | PINNED_MAPPED)?;
            start.write_bytes(0, len);
        }
        Ok(start)
    }

    /// Makes the program's blocking copies into an allocation end before they return, as they must
    /// when it is read from outside the GPU.
    pub(super) fn make_synchronous(&self, allocation: &Allocation) {
        let Ok(_inside) = self.enter() else { return };
        // SAFETY: the attribute is a flag, and the driver checks the address.
        let set = unsafe { self.driver.shared.set_attribute(&1, POINTER_SYNC_MEMOPS, allocation.start) };
        // Memory from `cuMemCreate` refuses the attribute, and only its whole context can have it.
        if set.is_err() && !self.driver.specific.make_context_synchronous() {
            weftline_trace::log_later!(
                INFO,
                "the driver may return from a blocking copy into this memory before it ends"
            );
        }
    }

    pub(super) fn count(&self, what: Count, amount: usize) {
        self.counts[what as usize].fetch_add(amount as u64, Relaxed);
    }

    pub(super) fn add_counters_to(&self, sum: &mut Counters) {
        let read = |what: Count| self.counts[what as usize].load(Relaxed);
        sum.direct_bytes += read(Count::Direct);
        sum.staged_bytes += read(Count::Staged);
        sum.gdrcopy_bytes += read(Count::GdrCopy);
        sum.mappings += read(Count::Mappings);
    }
}

/// [`CHUNK_BYTES`] of pinned memory, on loan.
pub(super) struct Chunk {
    context: &'static Context,
    pub address: usize,
}

impl Drop for Chunk {
    fn drop(&mut self) {
        lock(&self.context.spares).chunks.push(self.address);
    }
}
