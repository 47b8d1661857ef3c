//! Where the connector listens and dials, and the identity of this host.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use weftline_sys::net::{Keepalive, Listener, LocalName, Socket, SocketFile, remove_dead_sockets};

use crate::EndpointId;

const LOCAL_PREFIX: &str = "weftline-";

/// The same for two processes exactly when loopback joins them.
pub(super) fn host_identity() -> [u8; 6] {
    let hash = blake3::hash(weftline_sys::host::loopback_id().as_bytes());
    std::array::from_fn(|i| hash.as_bytes()[i])
}

fn local_name(id: EndpointId) -> String {
    format!("{LOCAL_PREFIX}{id}")
}

pub(super) fn listen_local(id: EndpointId) -> io::Result<Listener> {
    Listener::local(&local_name(id))
}

/// Listens in a directory that containers share, first clearing what killed endpoints left there.
///
/// Peers may be other users, and the handshake guards it.
pub(super) fn listen_in(directory: &Path, id: EndpointId) -> io::Result<(Listener, SocketFile)> {
    remove_dead_sockets(directory, LOCAL_PREFIX)?;
    Listener::local_file(directory.join(local_name(id)), directory.join(format!(".new-{id}")))
}

pub(super) fn connect_local(id: EndpointId, directory: Option<&Path>) -> io::Result<Socket> {
    let name = local_name(id);
    match (Socket::connect_local(LocalName::Abstract(&name)), directory) {
        (Err(error), Some(directory)) if error.kind() == io::ErrorKind::ConnectionRefused => {
            Socket::connect_local(LocalName::File(&directory.join(name)))
        }
        (outcome, _) => outcome,
    }
}

/// Listens at the `allowed` addresses, or else everywhere, on the first port that is free at all of them.
pub(super) fn listen_on(allowed: Option<&[IpAddr]>, ports: RangeInclusive<u16>) -> io::Result<Vec<Listener>> {
    // The port that the kernel picks at the first address may be taken at the next.
    let tries = if ports == (0..=0) { 64 } else { 1 };
    let mut result = Err(io::ErrorKind::AddrInUse.into());
    for port in ports.flat_map(|port| std::iter::repeat_n(port, tries)) {
        result = match allowed {
            Some(ips) => listen_at_each(ips, port),
            None => listen_everywhere(port).map(|listener| vec![listener]),
        };
        if !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse) {
            break;
        }
    }
    result
}

fn listen_at_each(ips: &[IpAddr], mut port: u16) -> io::Result<Vec<Listener>> {
    // Peers dial no link-local address, and only the lowest of loopback's. Two interfaces may have the same one.
    let loopback = ips.iter().filter(|ip| ip.is_loopback()).min();
    let is_dialled = |ip: &&IpAddr| match ip {
        IpAddr::V6(v6) if v6.is_unicast_link_local() => false,
        _ => !ip.is_loopback() || Some(*ip) == loopback,
    };
    let listen = |&ip: &IpAddr| {
        let listener = Listener::tcp((ip, port).into())?;
        port = listener.local_addr()?.port();
        Ok(listener)
    };
    BTreeSet::from_iter(ips.iter().filter(is_dialled)).into_iter().map(listen).collect()
}

/// In both families, where the kernel has both.
fn listen_everywhere(port: u16) -> io::Result<Listener> {
    Listener::tcp((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|error| match error.kind() {
        io::ErrorKind::AddrInUse => Err(error),
        _ => Listener::tcp((Ipv4Addr::UNSPECIFIED, port).into()),
    })
}

/// Has the kernel end a TCP connection once the other host has been silent for a few seconds.
pub(super) fn watch_far_host(socket: &Socket) -> io::Result<()> {
    const PROBE_GAP: Duration = Duration::from_secs(1);
    socket.set_keepalive(Some(Keepalive { idle: PROBE_GAP, interval: PROBE_GAP, probes: None }))?;
    socket.set_answer_timeout(Some(4 * PROBE_GAP))
}

pub(super) fn unwatch_far_host(socket: &Socket) -> io::Result<()> {
    socket.set_keepalive(None)?;
    socket.set_answer_timeout(None)
}
