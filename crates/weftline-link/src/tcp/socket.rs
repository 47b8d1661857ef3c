//! How the `tcp` link sets up its sockets, and reads and writes them.

use std::time::Duration;
use std::{io, iter};

use weftline_sys::net::{Keepalive, Socket};
use weftline_sys::{IoVec, IoVecMut};

use crate::gather::prefetch_starts;
use crate::{MAX_PARTS, Span, SpanMut};

// A write or a read is a frame's parts and one buffer of the link's own.
const _: () = assert!(MAX_PARTS < Socket::MAX_PARTS);

/// Unsent bytes beyond this wait with us, where a small message can still overtake them.
const UNSENT_BYTES: u32 = 512 << 10;
/// Within one host they drain at once, and a writer that is never refused is a fifth faster.
const UNSENT_BYTES_ON_HOST: u32 = 8 << 20;
/// A shorter round trip is one within a cluster.
const NEARBY_US: u32 = 1000;

/// `probe_idle` is how long the connection may be silent before the kernel tests it.
pub(super) fn configure(socket: &Socket, probe_idle: Duration) -> io::Result<()> {
    socket.set_no_delay()?;
    socket.set_unsent_limit(UNSENT_BYTES)?;
    socket.set_keepalive(Some(Keepalive {
        idle: probe_idle,
        interval: Duration::from_secs(1),
        probes: Some(3),
    }))
}

pub(super) fn configure_on_host(socket: &Socket) -> io::Result<()> {
    socket.set_unsent_limit(UNSENT_BYTES_ON_HOST)
}

/// BBR paces at the rate that it has seen, and a program that sends in bursts shows it little of a cluster's speed.
/// Messages then wait for its timers (`weftline bench burst`). Reno is the one other that any user may choose.
pub(super) fn avoid_bbr(socket: &Socket, round_trip_us: u32) {
    if round_trip_us < NEARBY_US {
        socket.replace_bbr();
    }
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

/// Writes `bytes` and then `parts`, and returns how much the kernel took.
pub(super) fn write(socket: &Socket, bytes: &[u8], parts: &[Span<'_>]) -> io::Result<usize> {
    let result = if parts.is_empty() {
        socket.send(bytes)
    } else {
        prefetch_starts(parts);
        socket.send_vectored(iter::once(bytes.into()).chain(parts.iter().copied().map(IoVec::from)))
    };
    match result {
        // A new connection would fare no better. Our own copy of the rest faults, as on any other link.
        Err(error) if weftline_sys::memory::is_bad_address(&error) => Ok(0),
        result => Ok(moved(result)?.unwrap_or(0)),
    }
}

/// Reads into `parts` and then `bytes`, and returns how much came. The stream's end is an error.
pub(super) fn read(socket: &Socket, parts: &[SpanMut<'_>], bytes: &mut [u8]) -> io::Result<usize> {
    let result = if parts.is_empty() {
        socket.receive(bytes)
    } else {
        socket.receive_vectored(parts.iter().copied().map(IoVecMut::from).chain([bytes.into()]))
    };
    match moved(result)? {
        Some(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other end closed the connection")),
        read => Ok(read.unwrap_or(0)),
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{Ipv4Addr, TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_bbr_is_replaced_and_only_nearby() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        for wanted in ["bbr", "cubic"] {
            let socket = Socket::from(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
            // A kernel that lacks it, or forbids it, keeps its default.
            let _ = socket.set_congestion_control(wanted);
            let before = socket.congestion_control().unwrap();
            avoid_bbr(&socket, NEARBY_US);
            assert_eq!(socket.congestion_control().unwrap(), before);
            avoid_bbr(&socket, NEARBY_US - 1);
            let expected = if before.starts_with(b"bbr") { b"reno" } else { &before[..4] };
            assert!(socket.congestion_control().unwrap().starts_with(expected));
        }
    }
}
