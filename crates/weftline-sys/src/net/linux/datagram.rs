//! A UDP socket that moves one datagram a call.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recvmsg, sendmsg_addr, sockopt};

/// Readable when a datagram is waiting.
#[derive(Debug)]
pub struct DatagramSocket(UdpSocket);

impl DatagramSocket {
    /// Binds `address`, and asks for `buffer_bytes` in each direction. The kernel may grant less.
    pub fn bind(address: impl ToSocketAddrs, buffer_bytes: usize) -> io::Result<Self> {
        let socket = UdpSocket::bind(address)?;
        socket.set_nonblocking(true)?;
        sockopt::set_socket_recv_buffer_size(&socket, buffer_bytes)?;
        sockopt::set_socket_send_buffer_size(&socket, buffer_bytes)?;
        Ok(Self(socket))
    }

    /// The address that it is bound to.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    /// Sends `parts` as one datagram.
    #[inline]
    pub fn send_to(&self, parts: &[IoSlice<'_>], to: SocketAddr) -> io::Result<()> {
        sendmsg_addr(&self.0, &to, parts, &mut Default::default(), SendFlags::empty())?;
        Ok(())
    }

    /// Spreads one datagram over `parts`, if one is waiting. Returns its sender and its full length, which
    /// may be more than fitted.
    #[inline]
    pub fn receive(&self, parts: &mut [IoSliceMut<'_>]) -> io::Result<Option<(SocketAddr, usize)>> {
        match recvmsg(&self.0, parts, &mut Default::default(), RecvFlags::TRUNC) {
            Ok(message) => Ok(Some((message.address.ok_or(Errno::AFNOSUPPORT)?.try_into()?, message.bytes))),
            Err(Errno::AGAIN) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

impl AsFd for DatagramSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
