//! On Linux.

use std::io;
pub use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

/// Has reads and writes fail with [`io::ErrorKind::WouldBlock`] where they would have waited.
pub fn set_non_blocking(descriptor: impl AsFd) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(descriptor, true)?)
}

/// The error of a process that may open no more descriptors.
pub fn exhausted() -> io::Error {
    io::Error::from_raw_os_error(libc::EMFILE)
}

/// Whether `error` is [`exhausted`].
pub fn is_exhausted(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EMFILE)
}

/// Whether `error` says that this user's processes have sent more descriptors than have been received, by as many as
/// this process may have open.
pub fn is_too_many_in_transit(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ETOOMANYREFS)
}

/// What a program's own event loop waits on.
pub type Waitable<'a> = BorrowedFd<'a>;

/// A [set](crate::poll::PollSet)'s descriptor as that.
pub fn waitable(descriptor: BorrowedFd<'_>) -> io::Result<Waitable<'_>> {
    Ok(descriptor)
}
