//! The operating system's part in loadable links: the socket on which a path is set up and watched.

use std::io::{self, Read};
use std::net::Shutdown;
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};

use crate::Interest;

/// Has the kernel notice a peer whose host has gone.
pub fn configure(socket: &Socket) -> io::Result<()> {
    let second = Duration::from_secs(1);
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(3 * second).with_interval(second).with_retries(3))
}

/// A new socket has room for the few bytes that are ever sent on it.
pub fn tell(socket: &Socket, bytes: &[u8]) -> io::Result<()> {
    let sent = socket.send_with_flags(bytes, libc::MSG_NOSIGNAL)?;
    if sent == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

/// Returns how much has come. The stream's end is an error.
pub fn hear(mut socket: &Socket, room: &mut [u8]) -> io::Result<usize> {
    match socket.read(room) {
        Ok(0) => Err(io::Error::other("the peer closed the path")),
        Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => Ok(0),
        other => other,
    }
}

/// Closing would not do, since a forked child may hold the socket too.
pub fn hang_up(socket: &Socket) {
    let _ = socket.shutdown(Shutdown::Both);
}

/// Reads the events that `poll` would take.
pub fn interest_in(events: usize) -> Interest {
    if events & libc::POLLOUT as usize == 0 { Interest::Read } else { Interest::ReadWrite }
}
