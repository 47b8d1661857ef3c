//! The one interface to a GPU driver: the calls that CUDA and HIP share, and a trait for the rest.
//!
//! Addresses and the drivers' opaque handles are all `usize`, as the host never follows them.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::PathBuf;
use weftline_sys::descriptor::{BorrowedFd, OwnedFd};

use super::calls::calls;
use super::{Result, Vendor};

/// `CUipcMemHandle`, `CUipcEventHandle` and `hipIpcMemHandle_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct IpcHandle(pub [u8; 64]);

calls! {
    /// The functions that differ only in name.
    struct Shared {
        fn init(flags: c_uint) = "cuInit" | "hipInit";
        fn version(version: *mut c_int) = "cuDriverGetVersion" | "hipDriverGetVersion";
        fn device_count(count: *mut c_int) = "cuDeviceGetCount" | "hipGetDeviceCount";
        fn device_name(name: *mut c_char, len: c_int, device: c_int) = "cuDeviceGetName" | "hipDeviceGetName";
        fn device_bus(id: *mut c_char, len: c_int, device: c_int)
            = "cuDeviceGetPCIBusId" | "hipDeviceGetPCIBusId";
        fn allocate(address: *mut usize, len: usize) = "cuMemAlloc_v2" | "hipMalloc";
        fn free(address: usize) = "cuMemFree_v2" | "hipFree";
        fn allocate_pinned(address: *mut *mut u8, len: usize, flags: c_uint)
            = "cuMemHostAlloc" | "hipHostMalloc";
        fn free_pinned(address: *mut u8) = "cuMemFreeHost" | "hipHostFree";
        fn zero(address: usize, value: u8, len: usize, stream: usize) = "cuMemsetD8Async" | "hipMemsetD8Async";
        fn attributes(count: c_uint, which: *const c_int, values: *const *mut c_void, address: usize)
            = "cuPointerGetAttributes" | "hipDrvPointerGetAttributes";
        fn set_attribute(value: *const c_uint, which: c_int, address: usize)
            = "cuPointerSetAttribute" | "hipPointerSetAttribute";
        fn stream_create(stream: *mut usize, flags: c_uint, priority: c_int)
            = "cuStreamCreateWithPriority" | "hipStreamCreateWithPriority";
        fn stream_query(stream: usize) = "cuStreamQuery" | "hipStreamQuery";
        fn stream_wait(stream: usize) = "cuStreamSynchronize" | "hipStreamSynchronize";
        fn stream_capture(stream: usize, status: *mut c_int) = "cuStreamIsCapturing" | "hipStreamIsCapturing";
        fn exchange_capture_mode(mode: *mut c_int)
            = "cuThreadExchangeStreamCaptureMode" | "hipThreadExchangeStreamCaptureMode";
        fn event_create(event: *mut usize, flags: c_uint) = "cuEventCreate" | "hipEventCreateWithFlags";
        fn event_record(event: usize, stream: usize) = "cuEventRecord" | "hipEventRecord";
        fn event_query(event: usize) = "cuEventQuery" | "hipEventQuery";
        fn event_wait(event: usize) = "cuEventSynchronize" | "hipEventSynchronize";
        fn ipc_export(handle: *mut IpcHandle, address: usize) = "cuIpcGetMemHandle" | "hipIpcGetMemHandle";
        fn ipc_open(address: *mut usize, handle: IpcHandle, flags: c_uint)
            = "cuIpcOpenMemHandle_v2" | "hipIpcOpenMemHandle";
        fn ipc_close(address: usize) = "cuIpcCloseMemHandle" | "hipIpcCloseMemHandle";
    }
}

// Both vendors give these the same values.
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const CAPTURE_MODE_RELAXED: c_int = 2;
pub(super) const ERROR_CAPTURE_IMPLICIT: c_int = 906;
pub(super) const EVENT_DISABLE_TIMING: c_uint = 2;
pub(super) const PINNED_PORTABLE: c_uint = 1;
pub(super) const PINNED_MAPPED: c_uint = 2;
pub(super) const IPC_LAZY_PEER_ACCESS: c_uint = 1;
pub(super) const MEMORY_HOST: usize = 1;
pub(super) const MEMORY_DEVICE: usize = 2;
pub(super) const POINTER_MEMORY_TYPE: c_int = 2;
pub(super) const POINTER_SYNC_MEMOPS: c_int = 6;
pub(super) const POINTER_BUFFER_ID: c_int = 7;
pub(super) const POINTER_IS_MANAGED: c_int = 8;
pub(super) const POINTER_DEVICE_ORDINAL: c_int = 9;

/// One of the program's own streams: a `CUstream`, `cudaStream_t` or `hipStream_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(pub(super) usize);

impl Stream {
    /// The default stream of the memory's context.
    pub const DEFAULT: Self = Self(0);

    /// # Safety
    /// `stream` belongs to the context of the memory that it is used with, and outlives this value.
    pub unsafe fn from_raw(stream: *mut c_void) -> Self {
        Self(stream as usize)
    }
}

/// How an allocation reaches another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// From `cuMemAlloc` or `hipMalloc`: by IPC handle.
    Plain,
    /// From `cuMemCreate`, for sharing: by descriptor.
    Shareable,
    /// From a pool, or not created for sharing: it does not.
    Private,
    /// Managed. It does not, and cannot be pinned either.
    Managed,
}

/// One allocation of GPU memory, or one mapping of a reserved range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// Whose it is.
    pub vendor: Vendor,
    /// The GPU's number in this process.
    pub ordinal: usize,
    /// Its first address.
    pub start: usize,
    /// Its length.
    pub len: usize,
    /// Never the same for two allocations, even at one address.
    pub id: [u64; 2],
    pub(super) origin: Origin,
    /// The CUDA context that made it, or 0.
    pub(super) context: usize,
}

impl Allocation {
    pub(super) fn holds(&self, address: usize) -> bool {
        address.wrapping_sub(self.start) < self.len
    }
}

/// What a driver knows of an address.
pub(super) enum Found {
    Nothing,
    Pinned,
    Device(Allocation),
}

/// Where calls run: a CUDA context or a HIP device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Home {
    pub handle: usize,
    /// A new context may have the handle of a destroyed one, but not its id.
    pub id: u64,
    pub ordinal: usize,
}

/// One piece for [`Specific::copy_list`], as `copy_list.ptx` reads it.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(32))]
pub(super) struct ListEntry {
    pub to: usize,
    pub from: usize,
    pub len: usize,
}

impl ListEntry {
    pub(super) fn skip(self, bytes: usize) -> Self {
        Self { to: self.to + bytes, from: self.from + bytes, len: self.len - bytes }
    }
}

/// What each vendor does in its own way. Calls after `leave` in this list need a home entered.
pub(super) trait Specific: Send + Sync {
    /// Asks about any address, without creating a context.
    fn find(&self, shared: &Shared, address: usize) -> Result<Found>;

    /// Where to work on memory with this [`Allocation::context`]; with `None`, the primary context.
    fn home(&self, ordinal: usize, context: Option<usize>) -> Result<Home>;

    /// Makes `home` the thread's, and returns what `leave` needs to undo that.
    fn enter(&self, home: Home) -> Result<c_int>;

    fn leave(&self, entered: c_int);

    /// Queues a copy between any two kinds of memory.
    ///
    /// # Safety
    /// Both ranges stay valid, and out of others' way, until the stream has done it.
    unsafe fn copy(&self, entry: ListEntry, stream: usize) -> Result<()>;

    /// As `copy`, and asks for a copy engine rather than the GPU's cores.
    ///
    /// # Safety
    /// As for `copy`. The stream is one of ours.
    unsafe fn copy_by_engine(&self, entry: ListEntry, stream: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        unsafe { self.copy(entry, stream) }
    }

    /// Makes all the blocking copies of the entered context end before they return, if it can.
    fn make_context_synchronous(&self) -> bool {
        false
    }

    /// Loads the kernel for `copy_list`, if this vendor has one.
    fn load_list_kernel(&self) -> Option<usize> {
        None
    }

    /// Queues all of `list` as one launch.
    ///
    /// # Safety
    /// As for `copy`. The list and its ranges are all in pinned memory or on this GPU.
    unsafe fn copy_list(&self, _kernel: usize, list: &[ListEntry], stream: usize) -> Result<()> {
        // SAFETY: the caller vouches for each entry.
        list.iter().try_for_each(|entry| unsafe { self.copy(*entry, stream) })
    }

    /// Whether closing a mapping by IPC handle first waits for the program's streams.
    fn close_waits_for_streams(&self) -> bool {
        false
    }

    /// Sharing by descriptor, if this vendor's allocations can be [`Origin::Shareable`].
    fn descriptors(&self) -> Option<&dyn Descriptors> {
        None
    }

    /// Events that other processes can ask about, if this vendor has them.
    fn shared_events(&self) -> Option<&dyn SharedEvents> {
        None
    }

    /// The allocation's pages as a dma-buf, if the driver can make one.
    fn dma_buf(&self, start: usize, len: usize) -> Option<OwnedFd>;
}

/// Sharing of [`Origin::Shareable`] memory.
pub(super) trait Descriptors {
    fn export(&self, start: usize) -> Result<OwnedFd>;

    /// Maps another process's memory, and returns its address.
    fn map(&self, memory: BorrowedFd<'_>, len: usize, ordinal: usize) -> Result<usize>;

    /// # Safety
    /// The range came from `map`, and nothing uses it.
    unsafe fn unmap(&self, address: usize, len: usize);
}

/// Events between processes.
pub(super) trait SharedEvents {
    fn create(&self, shared: &Shared) -> Result<(usize, IpcHandle)>;

    /// Opens another process's.
    fn open(&self, handle: IpcHandle) -> Result<usize>;

    /// # Safety
    /// The event is open, and is never used again.
    unsafe fn destroy(&self, event: usize);
}

/// One vendor's library.
pub(super) struct Driver {
    pub vendor: Vendor,
    pub path: PathBuf,
    pub shared: Shared,
    pub specific: Box<dyn Specific>,
}

impl Driver {
    pub(super) fn find(&self, address: usize) -> Result<Found> {
        self.specific.find(&self.shared, address)
    }

    /// Starts the driver, which creates no context, and counts its GPUs.
    pub(super) fn count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the flags must be 0, and `count` is ours to write.
        unsafe {
            self.shared.init(0)?;
            self.shared.device_count(&mut count)?;
        }
        Ok(count as usize)
    }

    pub(super) fn version(&self) -> Result<c_int> {
        let mut version = 0;
        // SAFETY: `version` is ours to write.
        unsafe { self.shared.version(&mut version)? };
        Ok(version)
    }

    pub(super) fn name(&self, ordinal: usize) -> Result<String> {
        // SAFETY: `text` gives a buffer and its length.
        text(|buffer, len| Ok(unsafe { self.shared.device_name(buffer, len, ordinal as c_int) }?))
    }

    /// The GPU's PCI address, as sysfs spells it.
    pub(super) fn bus(&self, ordinal: usize) -> Result<String> {
        // SAFETY: `text` gives a buffer and its length.
        let id = text(|buffer, len| Ok(unsafe { self.shared.device_bus(buffer, len, ordinal as c_int) }?))?;
        Ok(id.to_lowercase())
    }
}

impl Shared {
    /// Reads attributes of an address. Each is at most a word wide, and 0 where there is none.
    pub(super) fn read<const N: usize>(&self, address: usize, which: [c_int; N]) -> Result<[usize; N]> {
        const { assert!(cfg!(target_endian = "little"), "narrow attributes must land in a word's low bytes") };
        let mut values = [0_usize; N];
        let places = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        // SAFETY: there is a word of room for each attribute.
        unsafe { self.attributes(N as c_uint, which.as_ptr(), places.as_ptr(), address)? };
        Ok(values)
    }
}

fn text(fill: impl FnOnce(*mut c_char, c_int) -> Result<()>) -> Result<String> {
    let mut buffer = [0_u8; 256];
    fill(buffer.as_mut_ptr().cast(), buffer.len() as c_int - 1)?;
    Ok(CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned())
}
