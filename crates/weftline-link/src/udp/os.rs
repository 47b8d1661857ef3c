//! The operating system's part in the `udp` link: mainly the one socket that serves every peer of an
//! address family.

use std::io::{self, ErrorKind, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};

use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use rustix::net::{RecvFlags, recv, sockopt};
use socket2::{Domain, Socket, Type};

use super::pipe::Wire;
use super::pipe::header::{HEADER_BYTES, Header};

/// What we ask for. The kernel grants at most `net.core.rmem_max` and `wmem_max`.
const BUFFER_BYTES: usize = 4 << 20;
/// One call takes in this many datagrams, or offloaded runs of them. More would outgrow the cache.
pub const BATCH: usize = 4;
pub const SLOT_BYTES: usize = 1 << 16;

/// The MTU of a connected socket's route.
pub fn path_mtu(stream: &Socket) -> io::Result<u32> {
    Ok(if stream.local_addr()?.is_ipv6() { sockopt::ipv6_mtu(stream)? } else { sockopt::ip_mtu(stream)? })
}

pub fn send(stream: &Socket, bytes: &[u8]) -> io::Result<usize> {
    stream.send_with_flags(bytes, libc::MSG_NOSIGNAL)
}

pub struct SharedSocket {
    socket: Socket,
    state: UdpSocketState,
    pub port: u16,
    /// How many bytes of datagrams it can queue on arrival.
    pub queue_bytes: usize,
}

impl SharedSocket {
    /// Binds the first free port of `ports`; port 0 is any.
    pub fn open(ipv6: bool, ports: RangeInclusive<u16>) -> io::Result<Self> {
        let socket = Socket::new(if ipv6 { Domain::IPV6 } else { Domain::IPV4 }, Type::DGRAM, None)?;
        if ipv6 {
            socket.set_only_v6(true)?;
        }
        let any = if ipv6 { IpAddr::from(Ipv6Addr::UNSPECIFIED) } else { Ipv4Addr::UNSPECIFIED.into() };
        let outcome = (ports.clone().map(|port| socket.bind(&SocketAddr::new(any, port).into())))
            .find(|outcome| !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse));
        outcome.unwrap_or_else(|| {
            Err(io::Error::new(ErrorKind::AddrInUse, format!("no UDP port is free in {ports:?}")))
        })?;
        socket.set_recv_buffer_size(BUFFER_BYTES)?;
        socket.set_send_buffer_size(BUFFER_BYTES)?;
        let state = UdpSocketState::new((&socket).into())?;
        state.enable_transport_errors((&socket).into())?;
        let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
        // The kernel reports twice what it granted, the other half being for its own records.
        let queue_bytes = socket.recv_buffer_size()? / 2;
        Ok(Self { socket, state, port, queue_bytes })
    }

    /// Fills the first slots of `buffer`, and says how many.
    pub fn receive(&self, buffer: &mut [u8], metas: &mut [RecvMeta; BATCH]) -> io::Result<usize> {
        let mut slots = buffer.chunks_mut(SLOT_BYTES);
        let mut slots: [_; BATCH] =
            std::array::from_fn(|_| IoSliceMut::new(slots.next().unwrap_or_default()));
        self.state.recv((&self.socket).into(), &mut slots, metas)
    }

    /// Empties the queue of ICMP errors, and calls `each` with the header that each one quotes.
    pub fn take_bounces(&self, mut each: impl FnMut(&Header)) {
        let mut quoted = [0; HEADER_BYTES];
        while let Ok((len, _)) = recv(&self.socket, &mut quoted, RecvFlags::ERRQUEUE | RecvFlags::DONTWAIT) {
            if let Some((header, _)) = Header::split(&quoted[..len]) {
                each(header);
            }
        }
    }

    pub fn toward(&self, route: Route) -> RouteWire<'_> {
        RouteWire { socket: self, route, error: None, bounced: false }
    }
}

impl AsFd for SharedSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The two ends of a path. The source is pinned, so that a path stays on its rail.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub from: Option<IpAddr>,
    pub to: SocketAddr,
}

impl Route {
    /// 0 for IPv4 and 1 for IPv6.
    pub fn family(&self) -> usize {
        usize::from(self.to.is_ipv6())
    }
}

impl std::fmt::Display for Route {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.from.map_or(Ok(()), |from| write!(f, "{from} "))?;
        write!(f, "to {}", self.to)
    }
}

pub struct RouteWire<'a> {
    socket: &'a SharedSocket,
    route: Route,
    /// Why this route cannot be used.
    pub error: Option<io::Error>,
    /// The queue of ICMP errors may hold something.
    pub bounced: bool,
}

impl RouteWire<'_> {
    fn try_send(&self, contents: &[u8], stride: usize) -> io::Result<()> {
        let Route { from, to } = self.route;
        let transmit =
            Transmit { destination: to, ecn: None, contents, segment_size: Some(stride), src_ip: from };
        self.socket.state.try_send((&self.socket.socket).into(), &transmit)
    }
}

impl Wire for RouteWire<'_> {
    fn max_run(&self) -> usize {
        self.socket.state.max_gso_segments()
    }

    fn send(&mut self, run: &[u8], stride: usize) -> bool {
        // A first failure may only be the socket's report of an ICMP error for some other peer.
        for last_try in [false, true] {
            let Err(error) = self.try_send(run, stride) else { break };
            if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ENOBUFS)) {
                return false;
            }
            self.bounced = true;
            let fatal = [libc::ENETUNREACH, libc::ENETDOWN, libc::EADDRNOTAVAIL, libc::EMSGSIZE];
            if last_try && error.raw_os_error().is_some_and(|code| fatal.contains(&code)) {
                self.error = Some(error);
            }
        }
        true
    }

    fn probe(&mut self, datagram: &[u8]) {
        self.bounced |= self.try_send(datagram, datagram.len()).is_err();
    }
}
