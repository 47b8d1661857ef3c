//! The socket on which a plug-in's path is set up and watched.

use std::io;
use std::time::Duration;

use weftline_sys::net::{Keepalive, Socket};

/// Has the kernel notice a peer whose host has gone.
pub fn configure(socket: &Socket) -> io::Result<()> {
    let second = Duration::from_secs(1);
    socket.set_no_delay()?;
    socket.set_keepalive(Some(Keepalive { idle: 3 * second, interval: second, probes: Some(3) }))
}
