//! Connections between two processes of one host, whose packets can carry descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use socket2::{Domain, SockAddr, Type};

use super::socket::Socket;
use crate::net::{LocalName, Received};

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(2));

impl LocalName<'_> {
    pub(super) fn address(self) -> io::Result<SockAddr> {
        match self {
            Self::Abstract(name) => SockAddr::unix(format!("\0{name}")),
            Self::File(path) => SockAddr::unix(path),
        }
    }
}

pub(super) fn new_socket() -> io::Result<socket2::Socket> {
    socket2::Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)
}

impl Socket {
    /// Connects at once, or not at all.
    pub fn connect_local(to: LocalName<'_>) -> io::Result<Self> {
        let socket = new_socket()?;
        socket.connect(&to.address()?)?;
        Ok(Self(socket))
    }

    /// Both ends of a local connection that is a stream of bytes, as TCP is.
    pub fn stream_pair() -> io::Result<(Self, Self)> {
        let (one, other) = socket2::Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        Ok((Self(one), Self(other)))
    }

    /// Sends all of `bytes`, and on a local connection up to two descriptors with them.
    pub fn send_with_descriptors(&self, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "too many descriptors for one packet"));
        }
        let sent = rustix::net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?;
        if sent == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
    }

    /// Receives what has come, with any descriptors.
    pub fn receive_with_descriptors(&self, bytes: &mut [u8]) -> io::Result<Received> {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut parts = [IoSliceMut::new(bytes)];
        let message = rustix::net::recvmsg(&self.0, &mut parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let mut descriptors = Vec::new();
        for part in control.drain() {
            if let RecvAncillaryMessage::ScmRights(passed) = part {
                descriptors.extend(passed);
            }
        }
        let descriptors_lost = message.flags.contains(ReturnFlags::CTRUNC);
        Ok(Received { len: message.bytes, descriptors, descriptors_lost })
    }

    /// Whether it was made by way of an abstract name, and so within one network namespace.
    pub fn has_abstract_name(&self) -> bool {
        [self.0.local_addr(), self.0.peer_addr()]
            .iter()
            .flatten()
            .any(|end| end.as_abstract_namespace().is_some())
    }

    /// The process at the other end, and its user, on the kernel's word, if it can be named in our PID namespace.
    pub fn peer_process(&self) -> Option<(i32, crate::process::User)> {
        // `rustix` has no way to return the 0 that stands for a process in another namespace.
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let (socket, mut len) = (self.0.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes, which is the size of `peer`.
        unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
        };
        (peer.pid > 0).then_some((peer.pid, crate::process::User(peer.uid)))
    }
}

/// Removes the sockets in `directory` whose names start with `prefix` and at which nobody listens.
pub fn remove_dead_sockets(directory: &Path, prefix: &str) -> io::Result<()> {
    let is_refused = |path: &Path| {
        Socket::connect_local(LocalName::File(path))
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    };
    for entry in std::fs::read_dir(directory)?.flatten() {
        if entry.file_name().to_str().is_some_and(|name| name.starts_with(prefix))
            && entry.file_type().is_ok_and(|kind| kind.is_socket())
            && is_refused(&entry.path())
        {
            // Another process may have removed it first.
            let _ = std::fs::remove_file(entry.path());
        }
    }
    Ok(())
}
