//! Sockets that accept connections.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::ptr::null_mut;

use super::pipe::PipeListener;
use super::socket::{Socket, new_socket};
use super::{is_taken, raw};
use crate::descriptor::{AsFd, BorrowedFd};
use crate::net::types::ip_address;
use crate::poll::{Interest, select};
use crate::windows::linux_only;

/// A further local caller is told to try again.
const LOCAL_BACKLOG: usize = 16;

/// Readable when a connection waits to be accepted.
#[derive(Debug)]
pub struct Listener(Kind);

#[derive(Debug)]
enum Kind {
    Tcp(socket2::Socket),
    Local(PipeListener),
}

/// There is none.
#[derive(Debug)]
pub enum SocketFile {}

impl Listener {
    /// Listens for TCP. The unspecified IPv6 address takes IPv4 as well.
    pub fn tcp(at: SocketAddr) -> io::Result<Self> {
        // Reusing an address would here mean taking it from a live listener.
        let socket = new_socket(at)?;
        if at.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        let in_use =
            |error| if is_taken(&error) { io::Error::new(io::ErrorKind::AddrInUse, error) } else { error };
        socket.bind(&at.into()).map_err(in_use)?;
        // The longest backlog that the system allows.
        socket.listen(i32::MAX).map_err(in_use)?;
        Ok(Self(Kind::Tcp(socket)))
    }

    /// Listens at a [`LocalName::Abstract`](crate::net::LocalName::Abstract), for this user alone.
    pub fn local(name: &str) -> io::Result<Self> {
        Ok(Self(Kind::Local(PipeListener::bind(name, LOCAL_BACKLOG)?)))
    }

    /// It fails.
    pub fn local_file(_path: PathBuf, _staging: PathBuf) -> io::Result<(Self, SocketFile)> {
        Err(linux_only())
    }

    /// Whether its connections are local ones, and not TCP.
    pub fn is_local(&self) -> bool {
        matches!(self.0, Kind::Local(_))
    }

    /// Where it listens for TCP.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        let Kind::Tcp(socket) = &self.0 else { return Err(io::ErrorKind::InvalidInput.into()) };
        ip_address(socket.local_addr()?)
    }

    /// The next connection, if one waits.
    pub fn accept(&self) -> io::Result<Option<Socket>> {
        use io::ErrorKind::{ConnectionReset, WouldBlock};
        let listener = match &self.0 {
            Kind::Local(listener) => return Ok(listener.accept()?.map(Socket::local)),
            Kind::Tcp(listener) => listener,
        };
        let socket = match listener.accept() {
            Err(error) if matches!(error.kind(), WouldBlock | ConnectionReset) => return Ok(None),
            accepted => accepted?.0,
        };
        // It has inherited the listener's event.
        select(raw(&socket), null_mut(), Interest::None)?;
        socket.set_nonblocking(true)?;
        Ok(Some(Socket::tcp(socket)))
    }

    /// Refuses local connections from now on, and others once it is dropped.
    pub fn stop(&self) {
        if let Kind::Local(listener) = &self.0 {
            listener.stop();
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.0 {
            Kind::Tcp(socket) => socket.as_fd(),
            Kind::Local(listener) => listener.as_fd(),
        }
    }
}
