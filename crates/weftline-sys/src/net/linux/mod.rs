//! On Linux.

mod credentials;
mod datagram;
mod interfaces;
mod listener;
mod local;
mod netlink;
mod pager;
mod socket;
mod tcp;

use std::io;

use rustix::net::{RecvFlags, recv};

pub use self::credentials::{CredentialSocket, Sender};
pub use self::datagram::DatagramSocket;
pub use self::interfaces::{InterfaceChanges, interfaces};
pub use self::listener::{Listener, SocketFile};
pub use self::local::remove_dead_sockets;
pub use self::pager::Pager;
pub use self::socket::Socket;

/// The errors of a datagram for which there is no room, and no route.
pub(super) const FULL: [i32; 2] = [libc::EAGAIN, libc::ENOBUFS];
pub(super) const UNROUTABLE: [i32; 4] =
    [libc::ENETUNREACH, libc::ENETDOWN, libc::EADDRNOTAVAIL, libc::EMSGSIZE];
/// The kernel reports twice the buffer that it has granted, the other half being for its own records.
pub(super) const BUFFER_OVERHEAD: usize = 2;

pub(super) fn prepare_for_bounces(
    socket: &socket2::Socket,
    state: &quinn_udp::UdpSocketState,
) -> io::Result<()> {
    state.enable_transport_errors(socket.into())
}

pub(super) fn take_bounce(socket: &socket2::Socket, quoted: &mut [u8]) -> Option<usize> {
    Some(recv(socket, quoted, RecvFlags::ERRQUEUE | RecvFlags::DONTWAIT).ok()?.0)
}

pub(super) fn is_taken(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::AddrInUse
}

/// What the first field of a C socket address holds, for IPv4.
pub const FAMILY_V4: i32 = libc::AF_INET;
/// And for IPv6.
pub const FAMILY_V6: i32 = libc::AF_INET6;

/// Moves this thread, and the threads that it starts, into the network namespace of that file.
pub fn enter_namespace(namespace: &std::path::Path) -> std::io::Result<()> {
    use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
    let file = std::fs::File::open(namespace)?;
    Ok(move_into_link_name_space(std::os::fd::AsFd::as_fd(&file), Some(LinkNameSpaceType::Network))?)
}
