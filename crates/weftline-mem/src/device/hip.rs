//! AMD's HIP runtime, from ROCm 6.0 on.

use std::ffi::c_int;
use weftline_sys::descriptor::{FromRawFd, OwnedFd};

use weftline_probe::{Library, LibrarySpec, Unavailable, Wanted};

use super::calls::{Codes, calls};
use super::driver::{
    Allocation, Driver, Found, Home, ListEntry, MEMORY_DEVICE, MEMORY_HOST, Origin, POINTER_BUFFER_ID,
    POINTER_DEVICE_ORDINAL, POINTER_IS_MANAGED, POINTER_MEMORY_TYPE, Shared, Specific,
};
use super::{Result, Vendor};

const SPEC: LibrarySpec = LibrarySpec {
    variable: "WEFTLINE_HIP",
    names: &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"],
    remedy: "install ROCm 6.0 or later",
};

/// ROCm 6 renumbered the kinds of memory.
const OLDEST_VERSION: c_int = 60_000_000;
const COPY_DEFAULT: c_int = 4;
const RANGE_HANDLE_DMA_BUF: c_int = 1;

calls! {
    struct Calls {
        fn device(device: *mut c_int) = "hipGetDevice";
        fn set_device(device: c_int) = "hipSetDevice";
        fn range(start: *mut usize, len: *mut usize, address: usize) = "hipMemGetAddressRange";
        fn copy(to: usize, from: usize, len: usize, kind: c_int, stream: usize) = "hipMemcpyAsync";
    }
}

calls! {
    /// New in ROCm 7.
    struct DmaBufCalls {
        fn range_handle(descriptor: *mut c_int, address: usize, len: usize, kind: c_int, flags: u64)
            = "hipMemGetHandleForAddressRange";
    }
}

struct Hip {
    calls: Calls,
    dma_buf: Option<DmaBufCalls>,
}

/// `loaded` is the program's own copy, which must be preferred: two runtimes share no memory.
pub(super) fn open(wanted: &Wanted, loaded: Option<&'static [&'static str]>) -> Result<Driver, Unavailable> {
    let library = Library::open(&LibrarySpec { names: loaded.unwrap_or(SPEC.names), ..SPEC }, wanted)?;
    // SAFETY: the fields have these functions' types.
    let codes = unsafe {
        Codes::Hip { name: library.symbol("hipGetErrorName")?, clear: library.symbol("hipGetLastError")? }
    };
    let hip =
        Hip { calls: Calls::load(&library, 0, codes)?, dma_buf: DmaBufCalls::load(&library, 0, codes).ok() };
    let driver = Driver {
        vendor: Vendor::Hip,
        path: library.path().into(),
        shared: Shared::load(&library, Vendor::Hip as usize, codes)?,
        specific: Box::new(hip),
    };
    match driver.version() {
        Ok(version) if version < OLDEST_VERSION => {
            Err(Unavailable::absent(format!("{} has version {version}", driver.path.display()), SPEC.remedy))
        }
        _ => Ok(driver),
    }
}

/// The name under which to open the loaded library `file`.
pub(super) fn name_of(file: &str) -> Option<&'static [&'static str]> {
    SPEC.names.iter().find(|name| file.starts_with(**name)).map(std::slice::from_ref)
}

impl Specific for Hip {
    fn find(&self, shared: &Shared, address: usize) -> Result<Found> {
        let wanted = [POINTER_MEMORY_TYPE, POINTER_BUFFER_ID, POINTER_IS_MANAGED, POINTER_DEVICE_ORDINAL];
        // It fails where there is no GPU, and for null.
        let Ok([kind, id, managed, ordinal]) = shared.read(address, wanted) else {
            return Ok(Found::Nothing);
        };
        let origin = match kind {
            _ if managed != 0 => Origin::Managed,
            MEMORY_HOST => return Ok(Found::Pinned),
            // HIP does not say which memory has an IPC handle, so exporting finds that out.
            MEMORY_DEVICE => Origin::Plain,
            _ => return Ok(Found::Nothing),
        };
        // The attribute for the range's size has only 32 bits.
        let (mut start, mut len) = (0, 0);
        // SAFETY: both are ours to write.
        unsafe { self.calls.range(&mut start, &mut len, address)? };
        let (vendor, id) = (Vendor::Hip, [id as u64, 0]);
        Ok(Found::Device(Allocation { vendor, ordinal, start, len, id, origin, context: 0 }))
    }

    fn home(&self, ordinal: usize, _context: Option<usize>) -> Result<Home> {
        Ok(Home { handle: ordinal, id: ordinal as u64, ordinal })
    }

    fn enter(&self, home: Home) -> Result<c_int> {
        let mut before = 0;
        // SAFETY: `before` is ours to write, and the runtime checks the ordinal.
        unsafe {
            self.calls.device(&mut before)?;
            self.calls.set_device(home.ordinal as c_int)?;
        }
        Ok(before)
    }

    fn leave(&self, before: c_int) {
        // SAFETY: the runtime gave this ordinal.
        _ = unsafe { self.calls.set_device(before) };
    }

    unsafe fn copy(&self, ListEntry { to, from, len }: ListEntry, stream: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        Ok(unsafe { self.calls.copy(to, from, len, COPY_DEFAULT, stream) }?)
    }

    fn close_waits_for_streams(&self) -> bool {
        true
    }

    fn dma_buf(&self, start: usize, len: usize) -> Option<OwnedFd> {
        let mut descriptor = -1;
        // SAFETY: the runtime checks the range, and on success the descriptor is new and ours.
        unsafe {
            self.dma_buf.as_ref()?.range_handle(&mut descriptor, start, len, RANGE_HANDLE_DMA_BUF, 0).ok()?;
            Some(OwnedFd::from_raw_fd(descriptor))
        }
    }
}
