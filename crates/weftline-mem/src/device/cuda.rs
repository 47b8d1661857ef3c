//! NVIDIA's driver API, from CUDA 12.0 on.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::Mutex;
use weftline_sys::descriptor::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use weftline_probe::{Library, LibrarySpec, Unavailable, Wanted};

use super::calls::{Codes, calls};
use super::driver::{
    Allocation, Descriptors, Driver, EVENT_DISABLE_TIMING, Found, Home, IpcHandle, ListEntry, MEMORY_DEVICE,
    MEMORY_HOST, Origin, POINTER_BUFFER_ID, POINTER_DEVICE_ORDINAL, POINTER_IS_MANAGED, POINTER_MEMORY_TYPE,
    Shared, SharedEvents, Specific,
};
use super::{DeviceError, Result, Vendor, lock};

pub(super) const FILE: &str = if weftline_sys::IS_LINUX { "libcuda.so.1" } else { "nvcuda.dll" };
const SPEC: LibrarySpec = LibrarySpec {
    variable: "WEFTLINE_CUDA",
    names: &[FILE],
    remedy: "install NVIDIA's driver, version 525 or later",
};

const ERROR_NOT_INITIALIZED: c_int = 3;
const CONTEXT_SYNC_MEMOPS: c_uint = 0x80;
const EVENT_INTERPROCESS: c_uint = 4;
const POINTER_CONTEXT: c_int = 1;
const POINTER_IS_IPC_CAPABLE: c_int = 10;
const POINTER_RANGE_START: c_int = 11;
const POINTER_RANGE_SIZE: c_int = 12;
const POINTER_HANDLE_TYPES: c_int = 14;
const POINTER_MEMORY_POOL: c_int = 17;
const POINTER_MAPPING_SIZE: c_int = 18;
const POINTER_MAPPING_START: c_int = 19;
const POINTER_BLOCK_ID: c_int = 20;
const HANDLE_DESCRIPTOR: c_int = 1;
const RANGE_HANDLE_DMA_BUF: c_int = 1;
const LOCATION_DEVICE: c_int = 1;
const ACCESS_READ_WRITE: c_int = 3;
const SOURCE_IN_STREAM_ORDER: c_int = 1;
const COPY_OVERLAPS_COMPUTE: c_uint = 1;
/// From CUDA 13.1 on, that flag picks a copy engine.
const OVERLAP_VERSION: c_int = 13_010;

const LIST_KERNEL: &str = concat!(include_str!("copy_list.ptx"), "\0");
const LIST_THREADS: c_uint = 256;

/// `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct AccessDescription {
    location_type: c_int,
    location_id: c_int,
    flags: c_int,
}

/// `CUmemcpyAttributes`.
#[repr(C)]
pub(super) struct CopyAttributes {
    source_order: c_int,
    location_hints: [[c_int; 2]; 2],
    flags: c_uint,
}

calls! {
    struct Calls {
        fn primary_retain(context: *mut usize, device: c_int) = "cuDevicePrimaryCtxRetain";
        fn context_current(context: *mut usize) = "cuCtxGetCurrent";
        fn context_device(device: *mut c_int) = "cuCtxGetDevice";
        fn context_id(context: usize, id: *mut u64) = "cuCtxGetId";
        fn context_push(context: usize) = "cuCtxPushCurrent_v2";
        fn context_pop(context: *mut usize) = "cuCtxPopCurrent_v2";
        fn copy(to: usize, from: usize, len: usize, stream: usize) = "cuMemcpyAsync";
        fn event_export(handle: *mut IpcHandle, event: usize) = "cuIpcGetEventHandle";
        fn event_open(event: *mut usize, handle: IpcHandle) = "cuIpcOpenEventHandle";
        fn event_destroy(event: usize) = "cuEventDestroy_v2";
        fn module_load(module: *mut usize, image: *const u8) = "cuModuleLoadData";
        fn module_function(function: *mut usize, module: usize, name: *const c_char) = "cuModuleGetFunction";
        fn launch(
            function: usize, blocks_x: c_uint, blocks_y: c_uint, blocks_z: c_uint,
            threads_x: c_uint, threads_y: c_uint, threads_z: c_uint, shared_bytes: c_uint,
            stream: usize, parameters: *const *const c_void, extra: *const *const c_void
        ) = "cuLaunchKernel";
        fn handle_retain(handle: *mut u64, address: usize) = "cuMemRetainAllocationHandle";
        fn handle_release(handle: u64) = "cuMemRelease";
        fn handle_export(descriptor: *mut c_int, handle: u64, kind: c_int, flags: u64)
            = "cuMemExportToShareableHandle";
        fn handle_import(handle: *mut u64, descriptor: usize, kind: c_int) = "cuMemImportFromShareableHandle";
        fn reserve(address: *mut usize, len: usize, alignment: usize, hint: usize, flags: u64)
            = "cuMemAddressReserve";
        fn unreserve(address: usize, len: usize) = "cuMemAddressFree";
        fn map(address: usize, len: usize, offset: usize, handle: u64, flags: u64) = "cuMemMap";
        fn unmap(address: usize, len: usize) = "cuMemUnmap";
        fn set_access(address: usize, len: usize, access: *const AccessDescription, count: usize)
            = "cuMemSetAccess";
        fn range_handle(descriptor: *mut c_int, address: usize, len: usize, kind: c_int, flags: u64)
            = "cuMemGetHandleForAddressRange";
    }
}

calls! {
    /// Setting them is new in CUDA 12.1.
    struct FlagCalls {
        fn get(flags: *mut c_uint) = "cuCtxGetFlags";
        fn set(flags: c_uint) = "cuCtxSetFlags";
    }
}

calls! {
    /// The only copy that takes flags.
    struct BatchCalls {
        fn copy(
            to: *const usize, from: *const usize, len: *const usize, count: usize,
            attributes: *const CopyAttributes, first_copies: *const usize, attribute_count: usize, stream: usize
        ) = "cuMemcpyBatchAsync_v2";
    }
}

struct Cuda {
    calls: Calls,
    batch: Option<BatchCalls>,
    context_flags: Option<FlagCalls>,
    /// The primary contexts that we hold, by ordinal.
    primaries: Mutex<Vec<(usize, usize)>>,
}

pub(super) fn open(wanted: &Wanted) -> Result<Driver, Unavailable> {
    let library = Library::open(&SPEC, wanted)?;
    // SAFETY: the field has this function's type.
    let codes = Codes::Cuda { name: unsafe { library.symbol("cuGetErrorName")? } };
    let (shared, mut version) = (Shared::load(&library, Vendor::Cuda as usize, codes)?, 0);
    // SAFETY: `version` is ours to write, and the driver need not have started.
    _ = unsafe { shared.version(&mut version) };
    let cuda = Cuda {
        calls: Calls::load(&library, 0, codes)?,
        batch: BatchCalls::load(&library, 0, codes).ok().filter(|_| version >= OVERLAP_VERSION),
        context_flags: FlagCalls::load(&library, 0, codes).ok(),
        primaries: Mutex::default(),
    };
    Ok(Driver { vendor: Vendor::Cuda, path: library.path().into(), shared, specific: Box::new(cuda) })
}

impl Cuda {
    /// For memory that belongs to no context: the thread's own if it is on that GPU, else the primary.
    fn any_context(&self, ordinal: usize) -> Result<usize> {
        let (mut context, mut device) = (0, -1);
        // SAFETY: both are ours to write.
        unsafe {
            self.calls.context_current(&mut context)?;
            if context != 0 && self.calls.context_device(&mut device).is_ok() && device as usize == ordinal {
                return Ok(context);
            }
        }
        self.primary(ordinal)
    }

    fn primary(&self, ordinal: usize) -> Result<usize> {
        let mut primaries = lock(&self.primaries);
        if let Some(&(_, context)) = primaries.iter().find(|held| held.0 == ordinal) {
            return Ok(context);
        }
        let mut context = 0;
        // SAFETY: `context` is ours to write.
        unsafe { self.calls.primary_retain(&mut context, ordinal as c_int)? };
        primaries.push((ordinal, context));
        Ok(context)
    }
}

impl Specific for Cuda {
    fn find(&self, shared: &Shared, address: usize) -> Result<Found> {
        let wanted = [
            POINTER_MEMORY_TYPE,
            POINTER_CONTEXT,
            POINTER_BUFFER_ID,
            POINTER_IS_MANAGED,
            POINTER_DEVICE_ORDINAL,
            POINTER_IS_IPC_CAPABLE,
            POINTER_RANGE_START,
            POINTER_RANGE_SIZE,
        ];
        let [kind, context, id, managed, ordinal, plain, start, len] = match shared.read(address, wanted) {
            // A program that has not started the driver has no GPU memory.
            Err(DeviceError::Driver { code: ERROR_NOT_INITIALIZED, .. }) => return Ok(Found::Nothing),
            values => values?,
        };
        let (vendor, id) = (Vendor::Cuda, [id as u64, 0]);
        let mut found = Allocation { vendor, ordinal, start, len, id, origin: Origin::Plain, context };
        match kind {
            _ if managed != 0 => found.origin = Origin::Managed,
            MEMORY_HOST => return Ok(Found::Pinned),
            MEMORY_DEVICE if plain != 0 => {}
            MEMORY_DEVICE => {
                let wanted = [
                    POINTER_MAPPING_START,
                    POINTER_MAPPING_SIZE,
                    POINTER_BLOCK_ID,
                    POINTER_HANDLE_TYPES,
                    POINTER_MEMORY_POOL,
                ];
                let [mapping, mapped, block, handles, pool] = shared.read(address, wanted)?;
                found.origin = Origin::Private;
                // The range is a whole reservation, in which mappings come and go.
                if pool == 0 && mapped != 0 {
                    (found.start, found.len, found.id[1]) = (mapping, mapped, block as u64);
                    if handles & HANDLE_DESCRIPTOR as usize != 0 {
                        found.origin = Origin::Shareable;
                    }
                }
            }
            _ => return Ok(Found::Nothing),
        }
        Ok(Found::Device(found))
    }

    fn home(&self, ordinal: usize, context: Option<usize>) -> Result<Home> {
        let handle = match context {
            None => self.primary(ordinal)?,
            Some(0) => self.any_context(ordinal)?,
            Some(context) => context,
        };
        let mut id = 0;
        // SAFETY: the context is current, retained, or has live memory.
        unsafe { self.calls.context_id(handle, &mut id)? };
        Ok(Home { handle, id, ordinal })
    }

    fn enter(&self, home: Home) -> Result<c_int> {
        // SAFETY: a home is entered only for memory that lives in it.
        unsafe { self.calls.context_push(home.handle)? };
        Ok(0)
    }

    fn leave(&self, _entered: c_int) {
        // SAFETY: this undoes the push in `enter`.
        _ = unsafe { self.calls.context_pop(&mut 0) };
    }

    unsafe fn copy(&self, ListEntry { to, from, len }: ListEntry, stream: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        Ok(unsafe { self.calls.copy(to, from, len, stream) }?)
    }

    unsafe fn copy_by_engine(&self, entry: ListEntry, stream: usize) -> Result<()> {
        let Some(batch) = &self.batch else {
            // SAFETY: the caller vouches for the ranges.
            return unsafe { self.copy(entry, stream) };
        };
        let attributes = CopyAttributes {
            source_order: SOURCE_IN_STREAM_ORDER,
            location_hints: Default::default(),
            flags: COPY_OVERLAPS_COMPUTE,
        };
        // SAFETY: each list has one item, and the caller vouches for the ranges and the stream.
        Ok(unsafe { batch.copy(&entry.to, &entry.from, &entry.len, 1, &attributes, &0, 1, stream) }?)
    }

    fn make_context_synchronous(&self) -> bool {
        let Some(calls) = &self.context_flags else { return false };
        let mut flags = 0;
        // SAFETY: `flags` is ours to write, and the program's own flags are kept.
        unsafe { calls.get(&mut flags).is_ok() && calls.set(flags | CONTEXT_SYNC_MEMOPS).is_ok() }
    }

    fn load_list_kernel(&self) -> Option<usize> {
        let (mut module, mut function) = (0, 0);
        // SAFETY: the text and the name end in a null. The module lasts as long as the context.
        let loaded = unsafe {
            let module_loaded = self.calls.module_load(&mut module, LIST_KERNEL.as_ptr());
            module_loaded
                .and_then(|()| self.calls.module_function(&mut function, module, c"copy_list".as_ptr()))
        };
        if let Err(error) = loaded.map_err(DeviceError::from) {
            weftline_trace::log_later!(WARN, "scattered GPU memory will be copied piece by piece: {error}");
            return None;
        }
        Some(function)
    }

    unsafe fn copy_list(&self, kernel: usize, list: &[ListEntry], stream: usize) -> Result<()> {
        let (entries, blocks) = (list.as_ptr(), list.len() as c_uint);
        let parameters = [ptr::from_ref(&entries).cast()];
        // SAFETY: the kernel takes one pointer, and the caller vouches for what it lists.
        Ok(unsafe {
            self.calls.launch(
                kernel,
                blocks,
                1,
                1,
                LIST_THREADS,
                1,
                1,
                0,
                stream,
                parameters.as_ptr(),
                ptr::null(),
            )
        }?)
    }

    fn descriptors(&self) -> Option<&dyn Descriptors> {
        Some(self)
    }

    fn shared_events(&self) -> Option<&dyn SharedEvents> {
        Some(self)
    }

    fn dma_buf(&self, start: usize, len: usize) -> Option<OwnedFd> {
        let mut descriptor = -1;
        // SAFETY: the driver checks the range, and on success the descriptor is new and ours.
        unsafe {
            self.calls.range_handle(&mut descriptor, start, len, RANGE_HANDLE_DMA_BUF, 0).ok()?;
            Some(OwnedFd::from_raw_fd(descriptor))
        }
    }
}

impl SharedEvents for Cuda {
    fn create(&self, shared: &Shared) -> Result<(usize, IpcHandle)> {
        let (mut event, mut handle) = (0, IpcHandle([0; 64]));
        // SAFETY: both are ours to write, and a failure undoes the first call.
        unsafe {
            shared.event_create(&mut event, EVENT_INTERPROCESS | EVENT_DISABLE_TIMING)?;
            self.calls.event_export(&mut handle, event).inspect_err(|_| self.destroy(event))?;
        }
        Ok((event, handle))
    }

    fn open(&self, handle: IpcHandle) -> Result<usize> {
        let mut event = 0;
        // SAFETY: `event` is ours to write, and the driver checks the handle.
        unsafe { self.calls.event_open(&mut event, handle)? };
        Ok(event)
    }

    unsafe fn destroy(&self, event: usize) {
        // SAFETY: as the caller says.
        _ = unsafe { self.calls.event_destroy(event) };
    }
}

impl Descriptors for Cuda {
    fn export(&self, start: usize) -> Result<OwnedFd> {
        let (mut handle, mut descriptor) = (0, -1);
        // SAFETY: the handle is released once for its one retain; the descriptor is new and ours.
        unsafe {
            self.calls.handle_retain(&mut handle, start)?;
            let exported = self.calls.handle_export(&mut descriptor, handle, HANDLE_DESCRIPTOR, 0);
            _ = self.calls.handle_release(handle);
            exported?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        }
    }

    fn map(&self, memory: BorrowedFd<'_>, len: usize, ordinal: usize) -> Result<usize> {
        let (mut handle, mut address) = (0, 0);
        let access = AccessDescription {
            location_type: LOCATION_DEVICE,
            location_id: ordinal as c_int,
            flags: ACCESS_READ_WRITE,
        };
        // SAFETY: each step acts on what the one before made, and a failure undoes them all.
        unsafe {
            self.calls.handle_import(&mut handle, memory.as_raw_fd() as usize, HANDLE_DESCRIPTOR)?;
            let mapped = (self.calls.reserve(&mut address, len, 0, 0, 0))
                .and_then(|()| self.calls.map(address, len, 0, handle, 0))
                .and_then(|()| self.calls.set_access(address, len, &access, 1));
            // The mapping holds the memory from here on.
            _ = self.calls.handle_release(handle);
            if mapped.is_err() && address != 0 {
                self.unmap(address, len);
            }
            mapped?;
        }
        Ok(address)
    }

    unsafe fn unmap(&self, address: usize, len: usize) {
        // SAFETY: the caller says that the range is ours and idle.
        unsafe {
            _ = self.calls.unmap(address, len);
            _ = self.calls.unreserve(address, len);
        }
    }
}
