//! What calls on sockets take and give, on every system.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use crate::descriptor::OwnedFd;

/// When the kernel tests a silent connection.
#[derive(Clone, Copy, Debug)]
pub struct Keepalive {
    /// The silence before the first probe.
    pub idle: Duration,
    /// The time between probes.
    pub interval: Duration,
    /// How many may go unanswered before the connection fails, if not the system's default.
    pub probes: Option<u32>,
}

/// What the kernel knows of a connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct TcpInfo {
    /// Some bytes are on the wire, and not merely waiting for a reader.
    pub expects_answer: bool,
    /// The time since the last acknowledgement.
    pub since_answer: Duration,
    /// The smoothed round trip.
    pub round_trip: Duration,
    /// The shortest of the recent round trips.
    pub shortest_round_trip_us: u32,
    /// The bytes acknowledged so far.
    pub delivered_bytes: u64,
    /// For how long in all it has had bytes to send.
    pub busy_ns: u64,
}

/// A network interface.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    /// Its name, such as `eth0`.
    pub name: String,
    /// Its index, which is also the scope of its link-local addresses.
    pub index: u32,
    /// Its usable addresses, each with the length of its prefix.
    pub addresses: Vec<(IpAddr, u8)>,
    /// It is up and has a carrier.
    pub up: bool,
    /// It reaches this host only.
    pub loopback: bool,
    /// A default route of the main table leaves through it.
    pub default_route: bool,
    /// Its largest packet, in bytes.
    pub mtu: u32,
    /// Its speed, if its driver knows it.
    pub speed_mbps: Option<u32>,
}

/// Where a process listens for others of its host.
#[derive(Clone, Copy, Debug)]
pub enum LocalName<'a> {
    /// A name that is known within one network namespace, and goes when its listener does.
    Abstract(&'a str),
    /// A file, which containers can share.
    File(&'a Path),
}

/// What one [`super::Socket::receive_with_descriptors`] brought.
#[derive(Debug)]
pub struct Received {
    /// Zero at the end of the connection.
    pub len: usize,
    /// The descriptors that came with the bytes.
    pub descriptors: Vec<OwnedFd>,
    /// Descriptors were sent that this process had no room for.
    pub descriptors_lost: bool,
}

pub(super) fn ip_address(address: socket2::SockAddr) -> std::io::Result<std::net::SocketAddr> {
    address
        .as_socket()
        .ok_or_else(|| std::io::Error::new(std::io::ErrorKind::InvalidInput, "the socket is a local one"))
}
