//! On Linux.

mod device;
mod latch;
mod mapping;
mod maps;
mod shared;
mod unmap_events;

pub use self::device::DevicePages;
pub use self::latch::Latch;
pub(super) use self::mapping::Mapping;
pub use self::shared::{SharedMapping, populate, populate_words, release_shared};
pub use self::unmap_events::UnmapEvents;

/// The bytes in a page.
#[inline]
pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// Whether a system call failed because it could not touch the memory that it was given.
pub fn is_bad_address(error: &std::io::Error) -> bool {
    error.raw_os_error() == Some(libc::EFAULT)
}
