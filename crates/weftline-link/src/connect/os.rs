//! The connector's sockets, and the identity of this host.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};

use crate::EndpointId;

const BACKLOG: i32 = 4096;

/// The same for two processes exactly when loopback joins them: one boot, one network namespace.
pub(super) fn host_identity() -> [u8; 6] {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
    let namespace = std::fs::read_link("/proc/thread-self/ns/net").ok();
    let hash = blake3::hash(format!("{boot:?}{namespace:?}").as_bytes());
    std::array::from_fn(|i| hash.as_bytes()[i])
}

fn local_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)
}

fn local_name(id: EndpointId, directory: Option<&Path>) -> PathBuf {
    directory.map_or_else(
        || format!("\0weftline-{id}").into(),
        |directory| directory.join(format!("weftline-{id}")),
    )
}

fn listen(socket: Socket, at: &SockAddr) -> io::Result<Socket> {
    socket.bind(at)?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

pub(super) fn listen_abstract(id: EndpointId) -> io::Result<Socket> {
    listen(local_socket()?, &SockAddr::unix(local_name(id, None))?)
}

/// A socket's file, which goes when this does.
pub(super) struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// Listens in a directory that containers share, first clearing what killed endpoints left there.
pub(super) fn listen_in(directory: &Path, id: EndpointId) -> io::Result<(Socket, SocketFile)> {
    for entry in std::fs::read_dir(directory)?.flatten() {
        let ours = entry.file_name().to_str().is_some_and(|name| name.starts_with("weftline-"));
        if ours
            && entry.file_type().is_ok_and(|kind| kind.is_socket())
            && connect_to(&entry.path()).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            drop(SocketFile(entry.path()));
        }
    }
    // It gets its name only once it listens, so that no other endpoint takes it for a dead one.
    let unlisted = SocketFile(directory.join(format!(".new-{id}")));
    let socket = listen(local_socket()?, &SockAddr::unix(&unlisted.0)?)?;
    // The handshake guards it, and peers may be other users.
    std::fs::set_permissions(&unlisted.0, PermissionsExt::from_mode(0o666))?;
    let file = SocketFile(local_name(id, Some(directory)));
    std::fs::rename(&unlisted.0, &file.0)?;
    Ok((socket, file))
}

fn connect_to(name: &Path) -> io::Result<Socket> {
    let socket = local_socket()?;
    socket.connect(&SockAddr::unix(name)?)?;
    Ok(socket)
}

pub(super) fn connect_local(id: EndpointId, directory: Option<&Path>) -> io::Result<Socket> {
    match connect_to(&local_name(id, None)) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused && directory.is_some() => {
            connect_to(&local_name(id, directory))
        }
        other => other,
    }
}

fn tcp_socket(at: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(at), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}

pub(super) fn listen_tcp(at: SocketAddr) -> io::Result<Socket> {
    let socket = tcp_socket(at)?;
    socket.set_reuse_address(true)?;
    if at.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    listen(socket, &at.into())
}

/// Listens on every interface, in both families where the kernel has both, on the first free port.
pub(super) fn listen_everywhere(ports: RangeInclusive<u16>) -> io::Result<Socket> {
    let mut result = Err(io::ErrorKind::AddrInUse.into());
    for port in ports {
        result = listen_tcp((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|error| match error.kind() {
            io::ErrorKind::AddrInUse => Err(error),
            _ => listen_tcp((Ipv4Addr::UNSPECIFIED, port).into()),
        });
        if !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse) {
            break;
        }
    }
    result
}

pub(super) fn connect_tcp(to: SocketAddr) -> io::Result<Socket> {
    let socket = tcp_socket(to)?;
    match socket.connect(&to.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// Has the kernel end a TCP connection once the other host has been silent for a few seconds.
pub(super) fn watch_far_host(socket: &Socket) -> io::Result<()> {
    const PROBE_GAP: Duration = Duration::from_secs(1);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(PROBE_GAP).with_interval(PROBE_GAP))?;
    socket.set_tcp_user_timeout(Some(4 * PROBE_GAP))
}

pub(super) fn unwatch_far_host(socket: &Socket) -> io::Result<()> {
    socket.set_keepalive(false)?;
    socket.set_tcp_user_timeout(None)
}

pub(super) fn accept(listener: &Socket) -> io::Result<Socket> {
    Ok(listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?.0)
}

/// Our end and theirs, if the socket is a connected one of the network's.
pub(super) fn ends(socket: &Socket) -> Option<(SocketAddr, SocketAddr)> {
    let plain = |end: io::Result<SockAddr>| {
        end.ok()?.as_socket().map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()))
    };
    plain(socket.local_addr()).zip(plain(socket.peer_addr()))
}
