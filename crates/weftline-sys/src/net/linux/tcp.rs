//! Dialling by TCP, a connection's options, and what the kernel knows of it.

use std::io;
use std::mem::offset_of;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::net::sockopt;
use socket2::{Domain, Type};
use zerocopy::FromZeros;

use super::socket::Socket;
use crate::net::TcpInfo;

/// The kernel's `tcp_info`, as far as we read it. `libc`'s ends sooner.
#[derive(FromZeros)]
#[repr(C)]
struct RawInfo {
    _state: [u8; 2],
    retransmits: u8,
    probes: u8,
    backoff: u8,
    _options: [u8; 19],
    unacked: u32,
    _counts: [u32; 7],
    last_ack_recv_ms: u32,
    _sizes: [u32; 2],
    rtt_us: u32,
    _windows: [u32; 12],
    bytes_acked: u64,
    _segments: [u32; 5],
    min_rtt_us: u32,
    _rates: [u64; 2],
    busy_us: u64,
}

const _: () = assert!(
    offset_of!(RawInfo, rtt_us) == offset_of!(libc::tcp_info, tcpi_rtt) && size_of::<RawInfo>() == 176
);

/// A TCP socket for the family of `address`, which sends small writes at once.
pub(super) fn new_socket(address: SocketAddr) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}

impl Socket {
    /// As [`Socket::connect_tcp`], with at most this many bytes in each segment, in both directions.
    pub fn connect_tcp_narrowly(to: SocketAddr, segment_bytes: Option<u32>) -> io::Result<Self> {
        let socket = new_socket(to)?;
        segment_bytes.map_or(Ok(()), |bytes| socket.set_tcp_mss(bytes))?;
        match socket.connect(&to.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(Self(socket)),
        }
    }

    /// Has the kernel refuse writes while it holds this many bytes that it has not yet sent.
    pub fn set_unsent_limit(&self, bytes: u32) -> io::Result<()> {
        self.0.set_tcp_notsent_lowat(bytes)
    }

    /// The name of the congestion control, which zeros may follow.
    pub fn congestion_control(&self) -> io::Result<Vec<u8>> {
        self.0.tcp_congestion()
    }

    /// Chooses the congestion control by name, such as `reno`. A site may forbid the choice.
    pub fn set_congestion_control(&self, name: &str) -> io::Result<()> {
        self.0.set_tcp_congestion(name.as_bytes())
    }

    /// Chooses Reno if the congestion control is BBR, unless the site forbids that.
    pub fn replace_bbr(&self) {
        if self.congestion_control().is_ok_and(|name| name.starts_with(b"bbr")) {
            let _ = self.set_congestion_control("reno");
        }
    }

    /// Has the connection fail once bytes or probes have gone unanswered for this long, or by default.
    pub fn set_answer_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.0.set_tcp_user_timeout(timeout)
    }

    /// The MTU of the connection's route.
    pub fn path_mtu(&self) -> io::Result<u32> {
        Ok(if self.0.local_addr()?.is_ipv6() {
            sockopt::ipv6_mtu(&self.0)?
        } else {
            sockopt::ip_mtu(&self.0)?
        })
    }

    /// The bytes that the kernel has taken and the other end has not yet acknowledged.
    pub fn queued_bytes(&self) -> usize {
        let mut queued: libc::c_int = 0;
        // SAFETY: this request writes one `int`.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) };
        queued as usize
    }

    /// If the kernel will not say, it is all zeros, which mean that all is well.
    pub fn tcp_info(&self) -> TcpInfo {
        let (mut raw, mut len) = (RawInfo::new_zeroed(), size_of::<RawInfo>() as libc::socklen_t);
        let socket = self.0.as_raw_fd();
        // SAFETY: the kernel writes at most `len` bytes, and any bytes are a `RawInfo`.
        unsafe {
            libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut raw).cast(), &mut len)
        };
        TcpInfo {
            // One probe is normal for a full window, whose reader is merely busy.
            expects_answer: raw.unacked > 0
                || raw.retransmits > 0
                || raw.probes > 1
                || (raw.probes > 0 && raw.backoff == 0),
            since_answer: Duration::from_millis(raw.last_ack_recv_ms.into()),
            round_trip: Duration::from_micros(raw.rtt_us.into()),
            shortest_round_trip_us: raw.min_rtt_us,
            delivered_bytes: raw.bytes_acked,
            busy_ns: raw.busy_us * 1000,
        }
    }
}
