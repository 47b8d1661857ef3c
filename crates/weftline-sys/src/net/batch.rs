//! A UDP socket that moves many datagrams a call, never fragments, and hears of ICMP errors.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use socket2::{Domain, Type};

use super::types::ip_address;
use super::{BUFFER_OVERHEAD, FULL, UNROUTABLE, is_taken, prepare_for_bounces, take_bounce};
use crate::descriptor::{AsFd, BorrowedFd};

/// Bound to one address, or every one of its family. Readable when datagrams or errors are waiting.
#[derive(Debug)]
pub struct BatchSocket {
    socket: socket2::Socket,
    state: UdpSocketState,
    port: u16,
    queue_bytes: usize,
}

/// A run of datagrams from one sender, end to end in one slot.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Arrival(RecvMeta);

impl Arrival {
    /// The sender.
    #[inline]
    pub fn source(&self) -> SocketAddr {
        self.0.addr
    }

    /// Which of our addresses it was sent to.
    #[inline]
    pub fn destination(&self) -> Option<IpAddr> {
        self.0.dst_ip
    }

    /// How much of its slot it fills.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.0.len
    }

    /// The length of each datagram. The last may be shorter.
    #[inline]
    pub fn stride(&self) -> usize {
        self.0.stride.max(1)
    }
}

/// Why nothing was sent.
#[derive(Debug)]
pub enum SendError {
    /// The kernel's queue is full.
    Full,
    /// The route is gone or too narrow, unless this only reports an ICMP error for an earlier datagram.
    Unroutable(io::Error),
    /// Anything else, which is usually such a report.
    Other,
}

impl BatchSocket {
    /// The most that one [`receive`](Self::receive) fills, however many are waiting.
    pub const MOST_SLOTS: usize = quinn_udp::BATCH_SIZE;

    /// Binds the first free port of `ports`, where port 0 is any. It asks for `buffer_bytes` in each
    /// direction, and the kernel grants at most `net.core.rmem_max` and `wmem_max`.
    pub fn bind(ip: IpAddr, ports: RangeInclusive<u16>, buffer_bytes: usize) -> io::Result<Self> {
        let ipv6 = ip.is_ipv6();
        let socket = socket2::Socket::new(if ipv6 { Domain::IPV6 } else { Domain::IPV4 }, Type::DGRAM, None)?;
        if ipv6 {
            socket.set_only_v6(true)?;
        }
        bind_first_free(&socket, ip, ports)?;
        socket.set_recv_buffer_size(buffer_bytes)?;
        socket.set_send_buffer_size(buffer_bytes)?;
        let state = UdpSocketState::new((&socket).into())?;
        prepare_for_bounces(&socket, &state)?;
        let port = ip_address(socket.local_addr()?)?.port();
        let queue_bytes = socket.recv_buffer_size()? / BUFFER_OVERHEAD;
        Ok(Self { socket, state, port, queue_bytes })
    }

    /// The port that it is bound to.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// How many bytes of datagrams it can queue on arrival.
    pub fn queue_bytes(&self) -> usize {
        self.queue_bytes
    }

    /// The most datagrams that one [`send`](Self::send) takes.
    #[inline]
    pub fn max_run(&self) -> usize {
        self.state.max_gso_segments()
    }

    /// Sends `run` as datagrams of `stride` bytes, of which the last may be shorter.
    #[inline]
    pub fn send(
        &self,
        from: Option<IpAddr>,
        to: SocketAddr,
        run: &[u8],
        stride: usize,
    ) -> Result<(), SendError> {
        let transmit =
            Transmit { destination: to, ecn: None, contents: run, segment_size: Some(stride), src_ip: from };
        self.state.try_send((&self.socket).into(), &transmit).map_err(|error| match error.raw_os_error() {
            Some(code) if FULL.contains(&code) => SendError::Full,
            Some(code) if UNROUTABLE.contains(&code) => SendError::Unroutable(error),
            _ => SendError::Other,
        })
    }

    /// Fills the first of `slots` and describes them in `arrivals`. Returns how many it filled.
    #[inline]
    pub fn receive(&self, slots: &mut [IoSliceMut<'_>], arrivals: &mut [Arrival]) -> io::Result<usize> {
        // SAFETY: an `Arrival` is a transparent `RecvMeta`.
        let metas = unsafe { std::slice::from_raw_parts_mut(arrivals.as_mut_ptr().cast(), arrivals.len()) };
        self.state.recv((&self.socket).into(), slots, metas)
    }

    /// Takes one ICMP error, if any is waiting, and returns the start of the datagram that caused it.
    pub fn take_bounce<'a>(&self, quoted: &'a mut [u8]) -> Option<&'a [u8]> {
        let len = take_bounce(&self.socket, quoted)?;
        Some(&quoted[..len])
    }
}

impl AsFd for BatchSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn bind_first_free(socket: &socket2::Socket, ip: IpAddr, ports: RangeInclusive<u16>) -> io::Result<()> {
    for port in ports.clone() {
        match socket.bind(&SocketAddr::new(ip, port).into()) {
            Err(error) if is_taken(&error) => {}
            outcome => return outcome,
        }
    }
    Err(io::Error::new(io::ErrorKind::AddrInUse, format!("no UDP port is free in {ports:?}")))
}
