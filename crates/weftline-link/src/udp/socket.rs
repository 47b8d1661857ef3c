//! A socket that serves every peer of an address family, or of one address of ours, and the routes through it.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use weftline_sys::descriptor::{AsFd, BorrowedFd};

use weftline_sys::net::{Arrival, BatchSocket, SendError};

use super::pipe::Wire;
use super::pipe::header::{HEADER_BYTES, Header};

/// What we ask for. The kernel may grant less.
const BUFFER_BYTES: usize = 4 << 20;
/// One call takes in this many datagrams, or offloaded runs of them. More would outgrow the cache.
pub const BATCH: usize = if BatchSocket::MOST_SLOTS < 4 { BatchSocket::MOST_SLOTS } else { 4 };
pub const SLOT_BYTES: usize = 1 << 16;

pub struct SharedSocket(BatchSocket);

impl SharedSocket {
    /// Binds the first free port of `ports`; port 0 is any.
    pub fn open(ip: IpAddr, ports: RangeInclusive<u16>) -> io::Result<Self> {
        BatchSocket::bind(ip, ports, BUFFER_BYTES).map(Self)
    }

    pub fn port(&self) -> u16 {
        self.0.port()
    }

    /// How many bytes of datagrams it can queue on arrival.
    pub fn queue_bytes(&self) -> usize {
        self.0.queue_bytes()
    }

    /// Fills the first slots of `buffer`, and says how many.
    pub fn receive(&self, buffer: &mut [u8], arrivals: &mut [Arrival; BATCH]) -> io::Result<usize> {
        let mut slots = buffer.chunks_mut(SLOT_BYTES);
        let mut slots: [_; BATCH] =
            std::array::from_fn(|_| IoSliceMut::new(slots.next().unwrap_or_default()));
        self.0.receive(&mut slots, arrivals)
    }

    /// Empties the queue of ICMP errors, and calls `each` with the header that each one quotes.
    pub fn take_bounces(&self, mut each: impl FnMut(&Header)) {
        let mut quoted = [0; HEADER_BYTES];
        while let Some(datagram) = self.0.take_bounce(&mut quoted) {
            if let Some((header, _)) = Header::split(datagram) {
                each(header);
            }
        }
    }

    pub fn toward(&self, route: Route) -> RouteWire<'_> {
        RouteWire { socket: &self.0, route, error: None, bounced: false }
    }
}

impl AsFd for SharedSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The two ends of a path. The source is pinned, so that a path stays on its rail.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub from: Option<IpAddr>,
    pub to: SocketAddr,
}

impl Route {
    /// The address to bind for it: its own if the endpoint `is_confined` to some interfaces, or else all of its family.
    pub fn binding(&self, is_confined: bool) -> IpAddr {
        let any = if self.to.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        self.from.filter(|_| is_confined).unwrap_or(any)
    }
}

impl std::fmt::Display for Route {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.from.map_or(Ok(()), |from| write!(f, "{from} "))?;
        write!(f, "to {}", self.to)
    }
}

pub struct RouteWire<'a> {
    socket: &'a BatchSocket,
    route: Route,
    /// Why this route cannot be used.
    pub error: Option<io::Error>,
    /// The queue of ICMP errors may hold something.
    pub bounced: bool,
}

impl RouteWire<'_> {
    fn try_send(&self, run: &[u8], stride: usize) -> Result<(), SendError> {
        self.socket.send(self.route.from, self.route.to, run, stride)
    }
}

impl Wire for RouteWire<'_> {
    fn max_run(&self) -> usize {
        self.socket.max_run()
    }

    fn send(&mut self, run: &[u8], stride: usize) -> bool {
        // A first failure may only be the socket's report of an ICMP error for some other peer.
        for last_try in [false, true] {
            match self.try_send(run, stride) {
                Ok(()) => break,
                Err(SendError::Full) => return false,
                Err(SendError::Unroutable(error)) if last_try => self.error = Some(error),
                Err(_) => {}
            }
            self.bounced = true;
        }
        true
    }

    fn probe(&mut self, datagram: &[u8]) {
        self.bounced |= self.try_send(datagram, datagram.len()).is_err();
    }
}
