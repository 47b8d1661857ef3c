//! The operating system's part in the `tcp` link.

use std::io;
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};
use zerocopy::FromZeros;

use crate::{MAX_PARTS, Span, SpanMut};

/// Unsent bytes beyond this wait with us, where a small message can still overtake them.
const UNSENT_BYTES: u32 = 512 << 10;
/// Within one host they drain at once, and a writer that is never refused is a fifth faster.
const UNSENT_BYTES_ON_HOST: u32 = 8 << 20;

/// `probe_idle` is how long the connection may be silent before the kernel tests it.
pub(super) fn configure(socket: &Socket, probe_idle: Duration) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_notsent_lowat(UNSENT_BYTES)?;
    let probes =
        TcpKeepalive::new().with_time(probe_idle).with_interval(Duration::from_secs(1)).with_retries(3);
    socket.set_tcp_keepalive(&probes)
}

/// For a connection within one host, where nothing is congested and BBR's timers only cost time.
pub(super) fn configure_on_host(socket: &Socket) -> io::Result<()> {
    // A site may forbid the choice.
    let _ = socket.set_tcp_congestion(b"reno");
    socket.set_tcp_notsent_lowat(UNSENT_BYTES_ON_HOST)
}

/// Where a would-block means no bytes. An interruption is treated alike: the next poll tries again.
fn moved(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// `first`, `middle` and `last` as one list for the kernel. The closure gets the list.
fn with_message(
    first: Span<'_>,
    middle: &[Span<'_>],
    last: Span<'_>,
    call: impl FnOnce(&mut libc::msghdr) -> isize,
) -> io::Result<usize> {
    let mut list = [const { std::mem::MaybeUninit::<Span<'_>>::uninit() }; MAX_PARTS + 2];
    let parts = std::iter::once(&first).chain(middle).chain([&last]).filter(|part| !part.is_empty());
    let count = list.iter_mut().zip(parts).map(|(slot, part)| slot.write(*part)).count();
    // SAFETY: a `msghdr` of zeros is an empty one.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (list.as_mut_ptr().cast(), count as _);
    usize::try_from(call(&mut message)).map_err(|_| io::Error::last_os_error())
}

/// Writes `bytes` and then `parts`, and returns how much the kernel took.
pub(super) fn write(socket: &Socket, bytes: &[u8], parts: &[Span<'_>], more: bool) -> io::Result<usize> {
    let result = if parts.is_empty() {
        rustix::net::send(socket, bytes, rustix::net::SendFlags::NOSIGNAL).map_err(Into::into)
    } else {
        let flags = libc::MSG_NOSIGNAL | if more { libc::MSG_MORE } else { 0 };
        // SAFETY: the list is of readable spans, which are laid out as `iovec`s.
        with_message(bytes.into(), parts, Span::EMPTY, |list| unsafe {
            libc::sendmsg(socket.as_raw_fd(), list, flags)
        })
    };
    Ok(moved(result)?.unwrap_or(0))
}

/// Reads into `parts` and then `bytes`, and returns how much came. The stream's end is an error.
pub(super) fn read(socket: &Socket, parts: &[SpanMut<'_>], bytes: &mut [u8]) -> io::Result<usize> {
    let result = if parts.is_empty() {
        rustix::net::recv(socket, bytes, rustix::net::RecvFlags::empty())
            .map(|(len, _)| len)
            .map_err(Into::into)
    } else {
        // SAFETY: a `SpanMut` is a transparent `Span`.
        let parts = unsafe { std::slice::from_raw_parts(parts.as_ptr().cast::<Span<'_>>(), parts.len()) };
        let tail = SpanMut::from(bytes).span();
        // SAFETY: the list is of writable spans, which are laid out as `iovec`s.
        with_message(Span::EMPTY, parts, tail, |list| unsafe { libc::recvmsg(socket.as_raw_fd(), list, 0) })
    };
    match moved(result)? {
        Some(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other end closed the connection")),
        read => Ok(read.unwrap_or(0)),
    }
}

/// What the kernel knows of the bytes that we gave it.
pub(super) struct Health {
    /// Some are not yet acknowledged.
    pub outstanding: bool,
    /// Some are on the wire, and not merely waiting for a reader.
    pub expects_answer: bool,
    pub since_answer: Duration,
    pub round_trip: Duration,
}

/// The kernel's `tcp_info`, as far as we read it. `libc`'s ends sooner.
#[derive(FromZeros)]
#[repr(C)]
struct Info {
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

const _: () =
    assert!(offset_of!(Info, rtt_us) == offset_of!(libc::tcp_info, tcpi_rtt) && size_of::<Info>() == 176);

/// On failure it is all zeros, which mean that all is well.
fn info(socket: &Socket) -> Info {
    let (mut info, mut len) = (Info::new_zeroed(), size_of::<Info>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes, and any bytes are an `Info`.
    unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut len,
        )
    };
    info
}

fn queued_bytes(socket: &Socket) -> usize {
    let mut queued: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) };
    queued as usize
}

pub(super) fn health(socket: &Socket) -> Health {
    let info = info(socket);
    Health {
        outstanding: queued_bytes(socket) > 0,
        // One probe is normal for a full window, whose reader is merely busy.
        expects_answer: info.unacked > 0
            || info.retransmits > 0
            || info.probes > 1
            || (info.probes > 0 && info.backoff == 0),
        since_answer: Duration::from_millis(info.last_ack_recv_ms.into()),
        round_trip: Duration::from_micros(info.rtt_us.into()),
    }
}

/// Totals for measuring a connection's speed, and what the kernel still holds.
pub(super) struct Progress {
    pub delivered_bytes: u64,
    pub busy_ns: u64,
    pub queued_bytes: usize,
}

pub(super) fn progress(socket: &Socket) -> Progress {
    let info = info(socket);
    Progress {
        delivered_bytes: info.bytes_acked,
        busy_ns: info.busy_us * 1000,
        queued_bytes: queued_bytes(socket),
    }
}

pub(crate) fn shortest_round_trip_us(socket: &Socket) -> u32 {
    info(socket).min_rtt_us
}
