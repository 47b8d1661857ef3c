//! What the connector hands to a link.

use std::net::SocketAddr;

use weftline_sys::net::{Keepalive, Socket};

use crate::Protection;
use crate::cipher::{Cipher, Keys, Shared};

/// A socket whose other end has proved itself.
pub struct Greeted {
    /// Connected and non-blocking: a Unix packet socket for `shm`, else TCP.
    pub socket: Socket,
    /// This side called.
    pub dialed: bool,
    /// For a link with [`Rails::Fixed`](crate::Rails::Fixed), which of them the dialler asked for.
    pub rail: u8,
    /// What the two ends have agreed on for the path.
    pub protection: Protection,
    /// For the messages that set the path up, which are always sealed.
    pub(crate) setup_keys: Keys,
    /// For all that the path carries, if it is encrypted.
    pub(crate) keys: Option<Keys>,
}

impl Greeted {
    pub(crate) fn new(
        socket: Socket,
        dialed: bool,
        rail: u8,
        protection: Protection,
        shared: Shared,
    ) -> Self {
        let setup_keys = shared.keys("set-up", Cipher::ChaCha20Poly1305);
        let keys = protection.cipher().map(|cipher| shared.keys("path", cipher));
        Self { socket, dialed, rail, protection, setup_keys, keys }
    }

    /// For a socket that only sets a path up and watches it: has the kernel notice a peer whose host has gone.
    pub(crate) fn keep_watch(&self) -> std::io::Result<()> {
        let second = std::time::Duration::from_secs(1);
        self.socket.set_no_delay()?;
        self.socket.set_keepalive(Some(Keepalive { idle: 3 * second, interval: second, probes: Some(3) }))
    }

    /// Our end and theirs, unless the socket is local.
    pub fn ends(&self) -> Option<(SocketAddr, SocketAddr)> {
        ends(&self.socket)
    }

    /// What the handshake showed of the wire's delay, in steps so coarse that noise seldom decides
    /// between two rails.
    pub fn distance_ns(&self) -> u32 {
        const STEP_US: u32 = 64;
        let steps = self.socket.tcp_info().shortest_round_trip_us / STEP_US;
        steps.checked_ilog2().map_or(0, |doublings| (STEP_US * 1000 / 2) << doublings.min(14))
    }

    /// Those ends, for people.
    pub fn route(&self) -> String {
        self.ends().map_or_else(String::new, |(ours, theirs)| format!("{} to {theirs}", ours.ip()))
    }
}

/// Our end and theirs, with IPv4 addresses as themselves, if the socket is a connected one of the network's.
pub(crate) fn ends(socket: &Socket) -> Option<(SocketAddr, SocketAddr)> {
    let plain = |end: SocketAddr| SocketAddr::new(end.ip().to_canonical(), end.port());
    let (ours, theirs) = socket.ends().ok()?;
    Some((plain(ours), plain(theirs)))
}
