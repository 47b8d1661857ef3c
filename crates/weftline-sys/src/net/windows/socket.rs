//! A connection, and moving bytes over it.

use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::windows::io::AsSocket;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use socket2::{Domain, Type};
use windows_sys::Win32::Networking::WinSock::{
    IPPROTO_TCP, POLLWRNORM, SIO_TCP_INFO, TCP_INFO_v0, TCP_MAXRT, WSABUF, WSARecv, WSASend, setsockopt,
};

use super::pipe::Pipe;
use super::{check_socket, control, interfaces, raw};
use crate::descriptor::{AsFd, BorrowedFd};
use crate::net::{LocalName, Received, TcpInfo};
use crate::poll::poll_socket;
use crate::process::User;
use crate::windows::linux_only;
use crate::{IoVec, IoVecMut};

/// Winsock takes all of a send however long, if it has room for any. That would put a short message far behind.
const MOST_BYTES_AT_ONCE: usize = 2 << 20;

/// One end of a connection: a TCP stream, or packets between two processes of one host.
#[derive(Debug)]
pub struct Socket(Kind);

#[derive(Debug)]
enum Kind {
    Tcp(Stream),
    Local(Box<Pipe>),
}

/// With what Winsock does not count.
#[derive(Debug)]
struct Stream {
    socket: socket2::Socket,
    sent_bytes: AtomicU64,
    seen: Mutex<Seen>,
}

/// What the last question to the kernel found.
#[derive(Debug)]
struct Seen {
    at: Instant,
    delivered_bytes: u64,
    answered_at: Instant,
    busy: Duration,
}

/// A TCP socket for the family of `address`, which sends small writes at once.
pub(super) fn new_socket(address: SocketAddr) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}

impl Socket {
    pub(super) fn tcp(socket: socket2::Socket) -> Self {
        let now = Instant::now();
        let seen = Mutex::new(Seen { at: now, delivered_bytes: 0, answered_at: now, busy: Duration::ZERO });
        Self(Kind::Tcp(Stream { socket, sent_bytes: AtomicU64::new(0), seen }))
    }

    pub(super) fn local(pipe: Pipe) -> Self {
        Self(Kind::Local(Box::new(pipe)))
    }

    fn stream(&self) -> io::Result<&Stream> {
        match &self.0 {
            Kind::Tcp(stream) => Ok(stream),
            Kind::Local(_) => Err(io::Error::new(io::ErrorKind::InvalidInput, "the socket is a local one")),
        }
    }

    pub(in crate::net) fn inner(&self) -> io::Result<&socket2::Socket> {
        Ok(&self.stream()?.socket)
    }

    /// As [`Socket::connect_tcp`]. Windows has no way to narrow its segments.
    pub fn connect_tcp_narrowly(to: SocketAddr, _segment_bytes: Option<u32>) -> io::Result<Self> {
        let socket = new_socket(to)?;
        match socket.connect(&to.into()) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => Ok(Self::tcp(socket)),
        }
    }

    /// Connects at once, or not at all.
    pub fn connect_local(to: LocalName<'_>) -> io::Result<Self> {
        let LocalName::Abstract(name) = to else { return Err(linux_only()) };
        Pipe::connect(name).map(Self::local)
    }

    /// Sends what the kernel has room for, and returns how much that was.
    #[inline]
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        match &self.0 {
            Kind::Tcp(_) => self.send_vectored([bytes.into()].into_iter()),
            Kind::Local(pipe) => pipe.send(bytes, &[]).map(|()| bytes.len()),
        }
    }

    /// Sends `parts` end to end.
    #[inline]
    pub fn send_vectored<'a>(&self, parts: impl Iterator<Item = IoVec<'a>>) -> io::Result<usize> {
        let Stream { socket, sent_bytes, .. } = self.stream()?;
        // SAFETY: the list has only bytes that may be read.
        let send = |list, count, sent: &mut _| unsafe {
            WSASend(raw(socket), list, count, sent, 0, null_mut(), None)
        };
        with_list(parts, send).inspect(|&sent| _ = sent_bytes.fetch_add(sent as u64, Relaxed))
    }

    /// Receives what has come, and returns how much that was. Zero is the connection's end.
    #[inline]
    pub fn receive(&self, bytes: &mut [u8]) -> io::Result<usize> {
        match &self.0 {
            Kind::Tcp(stream) => (&stream.socket).read(bytes),
            Kind::Local(pipe) => Ok(pipe.receive(bytes)?.len),
        }
    }

    /// The same, filling `parts` in order.
    #[inline]
    pub fn receive_vectored<'a>(&self, parts: impl Iterator<Item = IoVecMut<'a>>) -> io::Result<usize> {
        let socket = raw(self.inner()?);
        // SAFETY: the list has only bytes that may be written.
        let receive =
            |list, count, got: &mut _| unsafe { WSARecv(socket, list, count, got, &mut 0, null_mut(), None) };
        with_list(parts.map(|part| part.0), receive)
    }

    /// Sends all of `bytes`, and on a local connection up to two handles with them.
    pub fn send_with_descriptors(&self, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        match &self.0 {
            Kind::Local(pipe) => pipe.send(bytes, descriptors),
            Kind::Tcp(_) => self.send_whole(bytes),
        }
    }

    /// Receives what has come, with any handles.
    pub fn receive_with_descriptors(&self, bytes: &mut [u8]) -> io::Result<Received> {
        match &self.0 {
            Kind::Local(pipe) => pipe.receive(bytes),
            Kind::Tcp(_) => {
                Ok(Received { len: self.receive(bytes)?, descriptors: Vec::new(), descriptors_lost: false })
            }
        }
    }

    /// Ends one direction or both. A pipe ends only when it is dropped.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.inner().map_or(Ok(()), |socket| socket.shutdown(how))
    }

    /// Whether the other end has closed.
    pub fn has_hung_up(&self) -> bool {
        match &self.0 {
            Kind::Tcp(stream) => poll_socket(stream.socket.as_socket(), 0, 0).is_ok_and(|found| found != 0),
            Kind::Local(pipe) => pipe.has_hung_up(),
        }
    }

    /// Whether a connection that was begun has been made, or why it never will be.
    pub fn has_connected(&self) -> io::Result<bool> {
        let Ok(socket) = self.inner() else { return Ok(true) };
        let found = poll_socket(socket.as_socket(), POLLWRNORM, 0)?;
        socket.take_error()?.map_or(Ok(found & POLLWRNORM != 0), Err)
    }

    /// No local peer can be woken by a name alone.
    pub fn has_abstract_name(&self) -> bool {
        false
    }

    /// The process at the other end of a local connection, and its user.
    pub fn peer_process(&self) -> Option<(i32, User)> {
        let Kind::Local(pipe) = &self.0 else { return None };
        Some((pipe.peer_id as i32, User::current()))
    }

    /// Winsock sizes its backlog by itself.
    pub fn set_unsent_limit(&self, _bytes: u32) -> io::Result<()> {
        Ok(())
    }

    /// It does nothing, since only the administrator chooses the congestion control.
    pub fn replace_bbr(&self) {}

    /// Has the connection fail once bytes have gone unanswered for this long, or by default. A stack that lacks the
    /// option keeps its own limit.
    pub fn set_answer_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        let (socket, seconds) =
            (raw(self.inner()?), timeout.map_or(0, |timeout| timeout.as_secs().max(1) as u32));
        // SAFETY: it reads one `DWORD`.
        unsafe { setsockopt(socket, IPPROTO_TCP, TCP_MAXRT, (&raw const seconds).cast(), 4) };
        Ok(())
    }

    /// The MTU of the connection's interface.
    pub fn path_mtu(&self) -> io::Result<u32> {
        let ours = self.ends()?.0.ip().to_canonical();
        let has_it = |interface: &crate::net::Interface| {
            interface.addresses.iter().any(|(ip, _)| *ip == ours)
                || (interface.loopback && ours.is_loopback())
        };
        let interface = interfaces()?.into_iter().find(has_it);
        Ok(interface.ok_or_else(|| io::Error::other(format!("no interface has {ours}")))?.mtu)
    }

    /// The bytes that the kernel has taken and the other end has not yet acknowledged.
    pub fn queued_bytes(&self) -> usize {
        let queued = |stream: &Stream| {
            Some(stream.sent_bytes.load(Relaxed).saturating_sub(delivered(&stream.info()?)))
        };
        self.stream().ok().and_then(queued).unwrap_or(0) as usize
    }

    /// If the kernel will not say, it is all zeros, which mean that all is well. Its times are as fine as its calls are
    /// frequent.
    pub fn tcp_info(&self) -> TcpInfo {
        let Some((stream, info)) = self.stream().ok().and_then(|it| Some((it, it.info()?))) else {
            return TcpInfo::default();
        };
        let (seen, now) = (&mut *stream.seen.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        let has_moved =
            std::mem::replace(&mut seen.delivered_bytes, delivered(&info)) != seen.delivered_bytes;
        if info.BytesInFlight > 0 {
            seen.busy += now - seen.at;
        }
        if has_moved || info.BytesInFlight == 0 {
            seen.answered_at = now;
        }
        seen.at = now;
        TcpInfo {
            // A closed window is probed with a byte that its reader, who is merely busy, does not take.
            expects_answer: info.BytesInFlight > 0 && info.SndWnd > 0,
            since_answer: now - seen.answered_at,
            round_trip: Duration::from_micros(info.RttUs.into()),
            shortest_round_trip_us: info.MinRttUs,
            delivered_bytes: seen.delivered_bytes,
            busy_ns: seen.busy.as_nanos() as u64,
        }
    }
}

impl Stream {
    fn info(&self) -> Option<TCP_INFO_v0> {
        let mut info = TCP_INFO_v0::default();
        // SAFETY: it takes the struct's version, and the struct is plain numbers.
        unsafe { control(&self.socket, SIO_TCP_INFO, &0_u32, &mut info) }.ok().map(|()| info)
    }
}

fn delivered(info: &TCP_INFO_v0) -> u64 {
    info.BytesOut.saturating_sub(u64::from(info.BytesRetrans) + u64::from(info.BytesInFlight))
}

/// Takes over a stream, which the caller has made non-blocking.
impl From<TcpStream> for Socket {
    fn from(stream: TcpStream) -> Self {
        Self::tcp(stream.into())
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.0 {
            Kind::Tcp(stream) => stream.socket.as_fd(),
            Kind::Local(pipe) => pipe.as_fd(),
        }
    }
}

/// Makes a call on a list of the first parts that are not empty, and returns how many bytes it moved.
#[inline]
fn with_list<'a>(
    parts: impl Iterator<Item = IoVec<'a>>,
    call: impl FnOnce(*const WSABUF, u32, &mut u32) -> i32,
) -> io::Result<usize> {
    let mut list = [const { MaybeUninit::<WSABUF>::uninit() }; Socket::MAX_PARTS];
    let (mut count, mut left, mut moved) = (0, MOST_BYTES_AT_ONCE, 0);
    for (slot, part) in list.iter_mut().zip(parts.filter(|part| part.len > 0)) {
        let len = part.len.min(left);
        slot.write(WSABUF { len: len as u32, buf: part.start.cast_mut() });
        (count, left) = (count + 1, left - len);
        if left == 0 {
            break;
        }
    }
    // Winsock refuses an empty list.
    if count > 0 {
        check_socket(call(list.as_ptr().cast(), count, &mut moved))?;
    }
    Ok(moved as usize)
}
