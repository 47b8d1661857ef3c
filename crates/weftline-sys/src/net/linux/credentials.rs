//! Datagrams within one host, for each of which the kernel names the sender.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, SocketAddrAny,
    SocketAddrUnix, SocketFlags, SocketType,
};

use crate::process::User;

/// A socket for questions and answers. Its names are known within one network namespace.
#[derive(Debug)]
pub struct CredentialSocket(OwnedFd);

/// Who sent a datagram, on the kernel's word.
#[derive(Debug)]
pub struct Sender {
    /// The process, as our PID namespace numbers it.
    pub pid: u32,
    /// Its user.
    pub user: User,
    address: SocketAddrAny,
}

impl CredentialSocket {
    /// A socket that takes questions at `name`.
    pub fn bind(name: &str) -> io::Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Ok(socket)
    }

    /// A socket that asks the one at `name`.
    pub fn connect(name: &str) -> io::Result<Self> {
        let socket = Self::new()?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Ok(socket)
    }

    /// The names that can be asked, among others.
    pub fn names() -> io::Result<Vec<String>> {
        let table = std::fs::read("/proc/net/unix")?;
        Ok(String::from_utf8_lossy(&table)
            .lines()
            .filter_map(|line| Some(line.rsplit_once(" @")?.1.into()))
            .collect())
    }

    fn new() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?;
        net::sockopt::set_socket_passcred(&socket, true)?;
        Ok(Self(socket))
    }

    /// Sends to the socket that this is connected to.
    pub fn send(&self, bytes: &[u8]) -> io::Result<()> {
        net::send(self, bytes, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Answers a sender.
    pub fn reply(&self, to: &Sender, bytes: &[u8]) -> io::Result<()> {
        net::sendto(self, bytes, SendFlags::NOSIGNAL, &to.address)?;
        Ok(())
    }

    /// The next datagram, if one has come from a sender who can be answered.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<(&'a [u8], Sender)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let message =
            net::recvmsg(self, &mut [IoSliceMut::new(buffer)], &mut control, RecvFlags::CMSG_CLOEXEC).ok()?;
        let Some(RecvAncillaryMessage::ScmCredentials(from)) = control.drain().next() else { return None };
        let (pid, user) = (from.pid.as_raw_pid() as u32, User(from.uid.as_raw()));
        Some((&buffer[..message.bytes], Sender { pid, user, address: message.address? }))
    }
}

impl AsFd for CredentialSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
