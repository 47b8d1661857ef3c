//! Empty datagrams within one host, by which a process wakes any number of others with one descriptor.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

/// Its names are known within one network namespace.
#[derive(Debug)]
pub struct Pager(OwnedFd);

impl Pager {
    /// One that only pages others.
    pub fn new() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Ok(Self(net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?))
    }

    /// One that is readable once `name` has been paged.
    pub fn bind(name: &str) -> io::Result<Self> {
        let pager = Self::new()?;
        net::bind(&pager, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Ok(pager)
    }

    /// It would block if many pages wait there, or if many of this one's wait anywhere.
    pub fn page(&self, name: &str) -> io::Result<()> {
        net::sendto(self, &[], SendFlags::NOSIGNAL, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Ok(())
    }

    /// Whether nobody is at `name`. It wakes no one. Afterwards this one cannot be paged.
    pub fn is_vacant(&self, name: &str) -> bool {
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes());
        address.and_then(|address| net::connect(self, &address)) == Err(rustix::io::Errno::CONNREFUSED)
    }

    /// Takes a page that waits. Returns whether there was one.
    pub fn take(&self) -> bool {
        net::recv(self, &mut [0u8; 0], RecvFlags::empty()).is_ok()
    }
}

impl AsFd for Pager {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
