//! On Windows, where a local connection is a named pipe.

mod credentials;
mod datagram;
mod interfaces;
mod listener;
mod pipe;
mod socket;

use std::io;
use std::os::windows::io::AsRawSocket;
use std::path::Path;
use std::ptr::null_mut;

use windows_sys::Win32::Networking::WinSock::{
    SIO_UDP_CONNRESET, SOCKET, WSAEACCES, WSAEADDRINUSE, WSAEADDRNOTAVAIL, WSAEHOSTUNREACH, WSAEMSGSIZE,
    WSAENETDOWN, WSAENETUNREACH, WSAENOBUFS, WSAEWOULDBLOCK, WSAIoctl,
};

pub use self::credentials::{CredentialSocket, Sender};
pub use self::datagram::DatagramSocket;
pub use self::interfaces::{InterfaceChanges, interfaces};
pub use self::listener::{Listener, SocketFile};
pub use self::socket::Socket;
use crate::descriptor::{AsFd, BorrowedFd};
use crate::windows::linux_only;

/// The errors of a datagram for which there is no room, and no route.
pub(super) const FULL: [i32; 2] = [WSAEWOULDBLOCK, WSAENOBUFS];
pub(super) const UNROUTABLE: [i32; 5] =
    [WSAENETUNREACH, WSAEHOSTUNREACH, WSAENETDOWN, WSAEADDRNOTAVAIL, WSAEMSGSIZE];
pub(super) const BUFFER_OVERHEAD: usize = 1;

fn raw(socket: &socket2::Socket) -> SOCKET {
    socket.as_raw_socket() as SOCKET
}

/// For a call of Winsock's that returns zero if it succeeds.
fn check_socket(status: i32) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// # Safety
/// The request takes an `I`, and gives an `O`, for which any bytes are valid.
unsafe fn control<I, O>(socket: &socket2::Socket, request: u32, input: &I, output: &mut O) -> io::Result<()> {
    let (input, output) = (std::ptr::from_ref(input).cast(), std::ptr::from_mut(output).cast());
    let (given, room) = (size_of::<I>() as u32, size_of::<O>() as u32);
    // SAFETY: as the caller says.
    check_socket(unsafe {
        WSAIoctl(raw(socket), request, input, given, output, room, &mut 0, null_mut(), None)
    })
}

/// An ICMP error would fail some later receive, and not say which datagram it was for.
fn ignore_bounces(socket: &socket2::Socket) -> io::Result<()> {
    // SAFETY: it takes a `BOOL`.
    unsafe { control(socket, SIO_UDP_CONNRESET, &0_i32, &mut ()) }
}

pub(super) fn prepare_for_bounces(socket: &socket2::Socket, _: &quinn_udp::UdpSocketState) -> io::Result<()> {
    ignore_bounces(socket)
}

pub(super) fn take_bounce(_: &socket2::Socket, _quoted: &mut [u8]) -> Option<usize> {
    None
}

/// A port that is reserved, or another's alone, is refused as forbidden.
pub(super) fn is_taken(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(WSAEADDRINUSE | WSAEACCES))
}

/// It fails, since no local connection has a file.
pub fn remove_dead_sockets(_directory: &Path, _prefix: &str) -> io::Result<()> {
    Err(linux_only())
}

/// There is none. Handles are not scarce, so every local peer keeps its pipe.
#[derive(Debug)]
pub enum Pager {}

#[expect(missing_docs, reason = "no value has this type")]
impl Pager {
    pub fn new() -> io::Result<Self> {
        Err(linux_only())
    }

    pub fn bind(_name: &str) -> io::Result<Self> {
        Self::new()
    }

    pub fn page(&self, _name: &str) -> io::Result<()> {
        match *self {}
    }

    pub fn is_vacant(&self, _name: &str) -> bool {
        match *self {}
    }

    pub fn take(&self) -> bool {
        match *self {}
    }
}

impl AsFd for Pager {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match *self {}
    }
}

/// What the first field of a C socket address holds, for IPv4.
pub const FAMILY_V4: i32 = windows_sys::Win32::Networking::WinSock::AF_INET as i32;
/// And for IPv6.
pub const FAMILY_V6: i32 = windows_sys::Win32::Networking::WinSock::AF_INET6 as i32;

/// Windows has no network namespaces.
pub fn enter_namespace(_: &std::path::Path) -> std::io::Result<()> {
    Err(crate::windows::linux_only())
}
