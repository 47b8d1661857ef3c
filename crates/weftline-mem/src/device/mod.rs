//! GPU memory, for CUDA and HIP alike.
//!
//! [`Drivers`] opens the vendors' libraries when first needed, and tells pointers apart. It turns a
//! caller's buffer into a [`Memory`], which moves bytes in one of three ways: a short copy for small
//! messages, a pipeline of pinned chunks, or straight from another process that sent a ticket.
//!
//! All work runs on streams of our own, in the context that owns the memory.

mod activity;
mod block;
mod buffer;
mod calls;
mod closer;
mod context;
mod copies;
mod cuda;
mod driver;
mod drivers;
mod exports;
mod gdrcopy;
mod hip;
mod layout;
mod mark;
mod memory;
mod pieces;
mod sharing;
mod staging;
mod ticket;

use std::fmt;

pub use block::Block;
pub use buffer::{DeviceBuffer, Gpu, PinnedBuffer};
pub use context::Counters;
pub use driver::{Allocation, Stream};
pub use drivers::{Drivers, Place, Wishes};
pub use mark::Mark;
pub use memory::Memory;
pub use pieces::SMALL_BYTES;
use weftline_probe::Unavailable;

/// Whose driver runs a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Vendor {
    /// NVIDIA's driver.
    Cuda = 0,
    /// AMD's runtime.
    Hip = 1,
}

impl Vendor {
    /// Every vendor.
    pub const ALL: [Self; 2] = [Self::Cuda, Self::Hip];

    /// The name in settings and reports.
    pub fn name(self) -> &'static str {
        ["cuda", "hip"][self as usize]
    }
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Why GPU memory could not be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// The driver is absent or switched off.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    /// The driver refused a call.
    #[error("{call} failed with {name} ({code})")]
    #[allow(missing_docs)]
    Driver { call: &'static str, code: i32, name: String },
    /// There is no GPU with this number.
    #[error("there is no {vendor} device {ordinal}: this process sees {count}")]
    #[allow(missing_docs)]
    NoSuchDevice { vendor: Vendor, ordinal: usize, count: usize },
    /// An address that was said to be on a GPU is not.
    #[error("no driver knows {address:#x} as GPU memory; it may be host memory, or freed")]
    #[allow(missing_docs)]
    NotOnDevice { address: usize },
    /// A range runs past the end of its memory.
    #[error("{len} bytes at {start:#x} run past the end of the GPU memory, at {end:#x}")]
    #[allow(missing_docs)]
    OutOfRange { start: usize, len: usize, end: usize },
    /// An operation was to wait for a stream whose work is being recorded, and not run.
    #[error("the GPU stream is being captured into a graph; start the transfer outside the capture")]
    Captured,
    /// One operation named memory of both vendors.
    #[error("one buffer has pieces in both CUDA and HIP memory")]
    MixedVendors,
}

type Result<T, E = DeviceError> = std::result::Result<T, E>;

/// Nothing that these locks guard is left half changed by a panic.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
