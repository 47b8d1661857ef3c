//! The calls on a connection that are alike on every system.

use std::io;
use std::net::SocketAddr;

use socket2::TcpKeepalive;

use super::types::ip_address;
use super::{Keepalive, Socket};

impl Socket {
    /// The most parts that one vectored call takes. Any more wait for the next call.
    pub const MAX_PARTS: usize = 264;

    /// Sends a few bytes that the kernel must have room for.
    pub fn send_whole(&self, bytes: &[u8]) -> io::Result<()> {
        if self.send(bytes)? == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
    }

    /// Has closing reset the connection, and drop the bytes that have not been acknowledged.
    pub fn reset_on_close(&self) -> io::Result<()> {
        self.inner()?.set_linger(Some(std::time::Duration::ZERO))
    }

    /// Our end and theirs, as the socket names them: an IPv4 address may be mapped into IPv6.
    ///
    /// # Errors
    /// It is not connected, or is local.
    pub fn ends(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        Ok((ip_address(self.inner()?.local_addr()?)?, ip_address(self.inner()?.peer_addr()?)?))
    }

    /// Begins to connect. The socket is writable once [`has_connected`](Self::has_connected) can tell.
    pub fn connect_tcp(to: SocketAddr) -> io::Result<Self> {
        Self::connect_tcp_narrowly(to, None)
    }

    /// Has small writes sent at once.
    pub fn set_no_delay(&self) -> io::Result<()> {
        self.inner()?.set_tcp_nodelay(true)
    }

    /// Starts or stops the testing of a silent connection.
    pub fn set_keepalive(&self, keepalive: Option<Keepalive>) -> io::Result<()> {
        let Some(Keepalive { idle, interval, probes }) = keepalive else {
            return self.inner()?.set_keepalive(false);
        };
        let times = TcpKeepalive::new().with_time(idle).with_interval(interval);
        let socket = self.inner()?;
        match probes.map(|probes| socket.set_tcp_keepalive(&times.clone().with_retries(probes))) {
            Some(Ok(())) => Ok(()),
            // Before version 1703, Windows has its own count of ten.
            Some(Err(_)) | None => socket.set_tcp_keepalive(&times),
        }
    }
}
