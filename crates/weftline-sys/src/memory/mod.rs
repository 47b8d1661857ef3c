//! Mappings of memory: private, shared with other processes, or of a file.

mod latch;
mod mapping;
mod maps;
mod pages;
mod shared;
mod unmap_events;
mod words;

pub use latch::Latch;
pub use pages::{DevicePages, Pages};
pub use shared::{SharedMapping, populate, populate_words, release_shared};
pub use unmap_events::{StepFailed, UnmapEvents};
pub use words::{leak_file_words, leak_words};

/// The bytes in a page.
#[inline]
pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// Asks for the cache line `AHEAD` bytes past an address, so that a later store to it does not wait. It need not
/// be valid.
#[inline(always)]
pub fn prefetch_for_writing<const AHEAD: usize>(_at: *const u8) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: it is a hint, which touches no memory and never faults.
    unsafe {
        std::arch::asm!("prefetchw [{} + {}]", in(reg) _at, const AHEAD, options(nostack, preserves_flags, readonly));
    }
}

/// Whether a system call failed because it could not touch the memory that it was given.
pub fn is_bad_address(error: &std::io::Error) -> bool {
    error.raw_os_error() == Some(libc::EFAULT)
}
