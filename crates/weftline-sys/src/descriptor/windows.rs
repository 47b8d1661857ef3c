//! On Windows, where a descriptor is a socket or a handle. The names are those that the standard library has on Linux.

use std::io;
use std::os::windows::io::{
    AsHandle, AsRawHandle, AsSocket, BorrowedHandle, BorrowedSocket, FromRawHandle, OwnedHandle,
};
use std::sync::Arc;

use windows_sys::Win32::Networking::WinSock::WSAEMFILE;

/// A descriptor as a C library takes it. Only the low 32 bits of a handle count.
pub type RawFd = i32;

/// What can be waited on, or passed to another process.
#[derive(Clone, Copy, Debug)]
pub enum BorrowedFd<'a> {
    /// It is readable as `WSAPoll` says.
    Socket(BorrowedSocket<'a>),
    /// It is readable while it is signalled, which a wait does not change.
    Handle(BorrowedHandle<'a>),
}

/// A handle.
#[derive(Debug)]
pub struct OwnedFd(pub(crate) OwnedHandle);

/// What has a descriptor.
pub trait AsFd {
    /// That descriptor.
    fn as_fd(&self) -> BorrowedFd<'_>;
}

/// The same as a number.
pub trait AsRawFd {
    /// That number.
    fn as_raw_fd(&self) -> RawFd;
}

/// The other way.
pub trait FromRawFd {
    /// # Safety
    /// It is an open handle that nothing else owns.
    unsafe fn from_raw_fd(raw: RawFd) -> Self;
}

impl<'a> BorrowedFd<'a> {
    /// # Safety
    /// It is a socket, which stays open while this is used.
    pub unsafe fn borrow_raw(raw: RawFd) -> Self {
        // SAFETY: as the caller says.
        Self::Socket(unsafe { BorrowedSocket::borrow_raw(raw as u32 as _) })
    }

    /// The handle, unless it is a socket.
    pub fn handle(self) -> io::Result<BorrowedHandle<'a>> {
        match self {
            Self::Handle(handle) => Ok(handle),
            Self::Socket(_) => Err(io::Error::new(io::ErrorKind::InvalidInput, "a socket is no handle")),
        }
    }

    /// Another handle for the same object.
    pub fn try_clone_to_owned(&self) -> io::Result<OwnedFd> {
        self.handle()?.try_clone_to_owned().map(OwnedFd)
    }
}

impl AsFd for BorrowedFd<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        *self
    }
}

impl AsFd for BorrowedHandle<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        BorrowedFd::Handle(*self)
    }
}

impl AsFd for OwnedFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        BorrowedFd::Handle(self.0.as_handle())
    }
}

impl AsFd for socket2::Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        BorrowedFd::Socket(self.as_socket())
    }
}

impl<T: AsFd + ?Sized> AsFd for &T {
    fn as_fd(&self) -> BorrowedFd<'_> {
        T::as_fd(self)
    }
}

impl<T: AsFd + ?Sized> AsFd for Arc<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        T::as_fd(self)
    }
}

impl<T: AsFd> AsRawFd for T {
    fn as_raw_fd(&self) -> RawFd {
        match self.as_fd() {
            BorrowedFd::Socket(socket) => std::os::windows::io::AsRawSocket::as_raw_socket(&socket) as RawFd,
            BorrowedFd::Handle(handle) => handle.as_raw_handle().addr() as RawFd,
        }
    }
}

impl FromRawFd for OwnedFd {
    unsafe fn from_raw_fd(raw: RawFd) -> Self {
        // SAFETY: as the caller says.
        Self(unsafe { OwnedHandle::from_raw_handle(std::ptr::without_provenance_mut(raw as usize)) })
    }
}

/// What a program's own event loop waits on.
pub type Waitable<'a> = BorrowedHandle<'a>;

/// A [set](crate::poll::PollSet)'s descriptor as that.
pub fn waitable(descriptor: BorrowedFd<'_>) -> io::Result<Waitable<'_>> {
    descriptor.handle()
}

/// The error of a process that may open no more descriptors.
pub fn exhausted() -> io::Error {
    io::Error::from_raw_os_error(WSAEMFILE)
}

/// Whether `error` is [`exhausted`].
pub fn is_exhausted(error: &io::Error) -> bool {
    error.raw_os_error() == Some(WSAEMFILE)
}

/// A handle is never in transit: it is put straight into its new process.
pub fn is_too_many_in_transit(_error: &io::Error) -> bool {
    false
}
