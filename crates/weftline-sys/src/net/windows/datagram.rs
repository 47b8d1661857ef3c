//! A UDP socket that moves one datagram a call.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::windows::io::AsSocket;

use socket2::SockRef;

use super::ignore_bounces;
use crate::descriptor::{AsFd, BorrowedFd};

/// Readable when a datagram is waiting.
#[derive(Debug)]
pub struct DatagramSocket(UdpSocket);

impl DatagramSocket {
    /// Binds `address`, and asks for `buffer_bytes` in each direction.
    pub fn bind(address: impl ToSocketAddrs, buffer_bytes: usize) -> io::Result<Self> {
        let this = Self(UdpSocket::bind(address)?);
        let socket = SockRef::from(&this.0);
        socket.set_nonblocking(true)?;
        socket.set_recv_buffer_size(buffer_bytes)?;
        socket.set_send_buffer_size(buffer_bytes)?;
        ignore_bounces(&socket)?;
        Ok(this)
    }

    /// The address that it is bound to.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    /// Sends `parts` as one datagram.
    pub fn send_to(&self, parts: &[IoSlice<'_>], to: SocketAddr) -> io::Result<()> {
        SockRef::from(&self.0).send_to_vectored(parts, &to.into()).map(drop)
    }

    /// Spreads one datagram over `parts`, if one is waiting. Returns its sender and its full length, which may be more
    /// than fitted.
    pub fn receive(&self, parts: &mut [IoSliceMut<'_>]) -> io::Result<Option<(SocketAddr, usize)>> {
        // Winsock does not say how long a datagram was that it has cut short.
        let mut whole = [0; 1 << 16];
        match self.0.recv_from(&mut whole) {
            Ok((len, from)) => (&whole[..len]).read_vectored(parts).map(|_| Some((from, len))),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl AsFd for DatagramSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        BorrowedFd::Socket(self.0.as_socket())
    }
}
