//! Names, and the life of a connected endpoint. [`crate::passive`] is the listening side.

use std::net::SocketAddr;

use weftline::raw::Completion;
use weftline::{Connecting, Fault, Filter, Peer};

use super::{Active, Endpoint, Ep};
use crate::abi::*;
use crate::boundary::*;
use crate::eq::Event;
use crate::failure::Failure;
use crate::info::any_address;
use crate::name::{Name, is_socket_format};
use crate::port::{MAX_CONNECTION_DATA, Note, Topic, explain};

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    /// Knocking at a socket address, with the data for the request.
    Calling(Connecting, Vec<u8>),
    /// Waiting for this peer to answer: the passive endpoint, and then its successor.
    Asking(Peer),
    /// Made for this client, and yet to accept it.
    Asked(Peer),
    Open(Peer),
    Closing(Peer),
    Over,
}

#[derive(Default)]
pub struct Connection {
    phase: Phase,
    peer_name: Option<Name>,
    /// Where to open a door when it connects, which makes its name unique.
    pub source: Option<SocketAddr>,
}

impl Connection {
    pub fn asked_by(client: Peer, name: Name) -> Self {
        Self { phase: Phase::Asked(client), peer_name: Some(name), source: None }
    }

    pub fn peer(&self) -> Result<Peer> {
        if let Phase::Open(peer) = self.phase { Ok(peer) } else { Err(Errno(FI_ENOTCONN)) }
    }
}

impl Endpoint {
    fn announce(&self, event: Event) {
        self.own
            .events
            .as_ref()
            .expect("a connected endpoint is enabled only with one")
            .push(self.own.subject, event);
    }

    fn open_to(&mut self, peer: Peer, data: Vec<u8>) {
        self.connection.phase = Phase::Open(peer);
        self.announce(Event::Connection { kind: FI_CONNECTED, info: None, data });
    }

    fn refused(&mut self, reason: impl std::fmt::Display, data: Option<Vec<u8>>) {
        self.connection.phase = Phase::Over;
        self.announce(Event::Failed { failure: Failure::new(FI_ECONNREFUSED, reason), data });
    }

    fn connect(&mut self, to: Name, data: &[u8]) -> Result<()> {
        require(matches!(self.connection.phase, Phase::Idle), FI_EISCONN)?;
        self.enable()?;
        self.connection.source.take().map_or(Ok(()), |at| self.port.open_door(at))?;
        self.connection.peer_name = Some(to);
        match to {
            Name::Socket(at) => {
                let call = self.port.inner.start_connect(at, None).map_err(explain)?;
                self.connection.phase = Phase::Calling(call, data.to_vec());
            }
            Name::Native(address) => {
                let server = self.port.inner.peer(&address);
                self.ask(server, data);
            }
        }
        Ok(())
    }

    fn ask(&mut self, server: Peer, data: &[u8]) {
        self.connection.phase = Phase::Asking(server);
        if self.port.send_note(server, Topic::Request, self.port.name, data).is_err() {
            self.connection_lost(server);
        }
    }

    pub(super) fn advance_connection(&mut self) {
        let Phase::Calling(call, data) = &mut self.connection.phase else { return };
        match self.port.inner.try_connect(call) {
            Ok(None) => {}
            Ok(Some(server)) => {
                let data = std::mem::take(data);
                self.ask(server, &data);
            }
            Err(error) => self.refused(error, None),
        }
    }

    pub(super) fn read_note(&mut self, completion: &Completion) {
        let Some((sender, Note { topic, name, data })) = self.port.take_note(completion) else { return };
        match (topic, name, &self.connection.phase) {
            (Topic::Hello, Name::Socket(at), _) => self.directory.learn(at, sender),
            (Topic::Moved, Name::Native(address), &Phase::Asking(server)) => {
                let successor = self.port.inner.peer(&address);
                self.port.inner.disconnect(server);
                self.connection.phase = Phase::Asking(successor);
                // Looking for its messages opens the channel, by which we would hear of its death.
                // If it has already ended, its answer came first and is the next note.
                let _ = self.port.inner.raw().probe(Filter::ANY.peer(successor));
            }
            // The successor's answer may overtake the note that names it.
            (Topic::Accept | Topic::Reject, _, &Phase::Asking(server)) => {
                if server != sender || topic == Topic::Reject {
                    self.port.inner.disconnect(server);
                }
                match topic {
                    Topic::Accept => self.open_to(sender, data),
                    _ => self.refused("the server rejected the connection", Some(data)),
                }
            }
            _ => {}
        }
    }

    fn accept(&mut self, data: &[u8]) -> Result<()> {
        let Phase::Asked(client) = self.connection.phase else { return Err(Errno(FI_EOPBADSTATE)) };
        self.enable()?;
        self.port.send_note(client, Topic::Accept, self.port.name, data)?;
        self.open_to(client, Vec::new());
        Ok(())
    }

    /// What has been sent is still delivered. Then both sides get `FI_SHUTDOWN`.
    fn shutdown(&mut self) -> Result<()> {
        match self.connection.phase {
            Phase::Open(peer) => {
                self.connection.phase = Phase::Closing(peer);
                self.port.inner.disconnect(peer);
            }
            Phase::Closing(_) | Phase::Over => {}
            _ => return Err(Errno(FI_ENOTCONN)),
        }
        Ok(())
    }

    /// The endpoint is closing. A client that still waits for its answer gets one.
    pub(super) fn turn_client_away(&mut self) {
        if let Phase::Asked(client) = self.connection.phase {
            // If the client has gone, no one waits.
            let _ = self.port.send_note(client, Topic::Reject, self.port.name, &[]);
        }
    }

    pub(super) fn connection_lost(&mut self, peer: Peer) {
        match self.connection.phase {
            Phase::Asking(server) if server == peer => {
                let reason = self.reason(Some(peer), Fault::PeerFailed);
                self.refused(reason, None);
            }
            Phase::Open(other) | Phase::Closing(other) if other == peer => {
                self.connection.phase = Phase::Over;
                self.announce(Event::Connection { kind: FI_SHUTDOWN, info: None, data: Vec::new() });
            }
            _ => {}
        }
    }

    /// Takes a socket address for a name. A connected endpoint opens its door only when it connects.
    pub(super) fn set_socket_name(&mut self, at: Option<SocketAddr>) -> Result<()> {
        let at = at.unwrap_or(SocketAddr::new(any_address(self.info.format), 0));
        if self.info.endpoint.r#type != FI_EP_MSG {
            return self.port.open_door(at);
        }
        (self.port.name, self.connection.source) = (Name::Socket(at), Some(at));
        Ok(())
    }
}

pub const CM: &fi_ops_cm = &fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname,
    getname,
    getpeer,
    connect,
    listen: absent1,
    accept,
    reject: absent4,
    shutdown,
    join: absent5,
};

/// # Safety
/// As for [`slice`], unless `len` is past the limit.
pub unsafe fn connection_data<'a>(data: *const c_void, len: usize) -> Result<&'a [u8]> {
    require(len <= MAX_CONNECTION_DATA, FI_EINVAL)?;
    // SAFETY: promised by the caller.
    Ok(if data.is_null() { &[] } else { unsafe { slice(data.cast(), len) } })
}

/// `fi_getopt`, for the one option that passive endpoints have too.
pub unsafe extern "C" fn connection_option(
    _: *mut fid,
    level: c_int,
    option: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    status(|| {
        require(level == FI_OPT_ENDPOINT && option == FI_OPT_CM_DATA_SIZE, FI_ENOPROTOOPT)?;
        // SAFETY: the caller's contract.
        unsafe { copy_out(&MAX_CONNECTION_DATA.to_ne_bytes(), value, len) }
    })
}

impl Ep {
    /// Runs a call that only a connected endpoint has.
    fn connected(&self, call: impl FnOnce(&mut Endpoint) -> Result<()>) -> c_int {
        status(|| {
            self.with_any(|endpoint, _| {
                let connected =
                    endpoint.reliable().filter(|endpoint| endpoint.info.endpoint.r#type == FI_EP_MSG);
                call(connected.ok_or(Errno(FI_ENOSYS))?)
            })
        })
    }
}

unsafe extern "C" fn setname(handle: *mut fid, name: *mut c_void, len: usize) -> c_int {
    // SAFETY: the caller's contract.
    let (handle, name) = unsafe { (Ep::of(handle), slice(name.cast(), len)) };
    status(|| {
        let at = Name::parse(name)?.socket();
        handle.with_any(|endpoint, _| {
            require(!endpoint.own().enabled, FI_EOPBADSTATE)?;
            match (endpoint, at) {
                (Active::Datagram(endpoint), Some(at)) => endpoint.set_name(at),
                (Active::Reliable(endpoint), Some(_)) if is_socket_format(endpoint.info.format) => {
                    endpoint.set_socket_name(at)
                }
                _ => Err(Errno(FI_EINVAL)),
            }
        })
    })
}

unsafe extern "C" fn getname(handle: *mut fid, buffer: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the caller's contract.
    status(|| unsafe {
        copy_out(&Ep::of(handle).with_any(|endpoint, _| endpoint.name()).to_bytes(), buffer, len)
    })
}

unsafe extern "C" fn getpeer(handle: *mut fid_ep, buffer: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { Ep::of(handle) }.connected(|endpoint| {
        let name = endpoint.connection.peer_name.ok_or(Errno(FI_ENOTCONN))?;
        // SAFETY: the caller's contract.
        unsafe { copy_out(&name.to_bytes(), buffer, len) }
    })
}

unsafe extern "C" fn connect(
    handle: *mut fid_ep,
    name: *const c_void,
    data: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the caller's contract.
    let (handle, data) = unsafe { (Ep::of(handle), connection_data(data, len)) };
    handle.connected(|endpoint| {
        // SAFETY: the caller's contract.
        let given =
            (!name.is_null()).then(|| unsafe { Name::read(name, endpoint.info.format) }.0).transpose()?;
        endpoint.connect(given.or(endpoint.info.destination).ok_or(Errno(FI_EINVAL))?, data?)
    })
}

unsafe extern "C" fn accept(handle: *mut fid_ep, data: *const c_void, len: usize) -> c_int {
    // SAFETY: the caller's contract.
    let (handle, data) = unsafe { (Ep::of(handle), connection_data(data, len)) };
    handle.connected(|endpoint| endpoint.accept(data?))
}

unsafe extern "C" fn shutdown(handle: *mut fid_ep, _flags: u64) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { Ep::of(handle) }.connected(|endpoint| endpoint.shutdown())
}
