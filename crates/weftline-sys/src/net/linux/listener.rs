//! Sockets that accept connections.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use socket2::SockAddr;

use super::socket::Socket;
use super::{local, tcp};
use crate::net::LocalName;
use crate::net::types::ip_address;

const BACKLOG: i32 = 4096;

/// Readable when a connection waits to be accepted.
#[derive(Debug)]
pub struct Listener {
    socket: socket2::Socket,
    is_local: bool,
}

/// A listener's file, which is removed when this is dropped.
#[derive(Debug)]
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

impl Listener {
    /// Listens for TCP. The unspecified IPv6 address takes IPv4 as well.
    pub fn tcp(at: SocketAddr) -> io::Result<Self> {
        let socket = tcp::new_socket(at)?;
        socket.set_reuse_address(true)?;
        if at.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        Self::listen(socket, &at.into())
    }

    /// Listens at a [`LocalName::Abstract`].
    pub fn local(name: &str) -> io::Result<Self> {
        Self::listen(local::new_socket()?, &LocalName::Abstract(name).address()?)
    }

    /// Listens at a [`LocalName::File`], to which any user may connect.
    ///
    /// The file is called `staging` until it listens, so that nobody takes it for a dead socket.
    pub fn local_file(path: PathBuf, staging: PathBuf) -> io::Result<(Self, SocketFile)> {
        let staging = SocketFile(staging);
        let listener = Self::listen(local::new_socket()?, &LocalName::File(&staging.0).address()?)?;
        std::fs::set_permissions(&staging.0, PermissionsExt::from_mode(0o666))?;
        std::fs::rename(&staging.0, &path)?;
        Ok((listener, SocketFile(path)))
    }

    fn listen(socket: socket2::Socket, at: &SockAddr) -> io::Result<Self> {
        socket.bind(at)?;
        socket.listen(BACKLOG)?;
        Ok(Self { socket, is_local: at.is_unix() })
    }

    /// Whether its connections are local ones, and not TCP.
    pub fn is_local(&self) -> bool {
        self.is_local
    }

    /// Where it listens for TCP.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        ip_address(self.socket.local_addr()?)
    }

    /// The next connection, if one waits.
    pub fn accept(&self) -> io::Result<Option<Socket>> {
        use io::ErrorKind::{ConnectionAborted, Interrupted, WouldBlock};
        match self.socket.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
            Ok((socket, _)) => Ok(Some(Socket(socket))),
            Err(error) if matches!(error.kind(), WouldBlock | ConnectionAborted | Interrupted) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Refuses connections from now on. Unlike closing, this works while a forked child holds it too.
    pub fn stop(&self) {
        // It fails only if it has stopped already.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::Event;
    use crate::net::remove_dead_sockets;
    use crate::poll::is_readable;

    #[test]
    fn a_local_connection_carries_a_descriptor_and_names_its_process() {
        let name = format!("weftline-sys-test-{}", std::process::id());
        let listener = Listener::local(&name).unwrap();
        assert!(listener.is_local() && listener.accept().unwrap().is_none());
        let caller = Socket::connect_local(LocalName::Abstract(&name)).unwrap();
        let accepted = listener.accept().unwrap().unwrap();
        assert_eq!(
            accepted.peer_process(),
            Some((std::process::id() as i32, crate::process::User::current()))
        );

        let (event, mut bytes) = (Event::new().unwrap(), [0; 8]);
        caller.send_with_descriptors(b"abc", &[event.as_fd()]).unwrap();
        let received = accepted.receive_with_descriptors(&mut bytes).unwrap();
        assert_eq!(&bytes[..received.len], b"abc");
        event.raise();
        assert!(is_readable(&received.descriptors[0]));
    }

    #[test]
    fn only_dead_sockets_with_the_prefix_are_removed() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        let _live = Listener::local_file(path("our-live"), path(".new")).unwrap();
        let dead = ["our-dead", "other"].map(|name| Listener::local_file(path(name), path(".new")).unwrap());
        dead.iter().for_each(|(listener, _)| listener.stop());
        std::fs::write(path("our-file"), "").unwrap();

        remove_dead_sockets(directory.path(), "our-").unwrap();
        let left = ["our-live", "our-dead", "other", "our-file"].map(|name| path(name).exists());
        assert_eq!(left, [true, false, true, true]);
    }
}
