//! What each end tells the other over the socket that was greeted, which is then closed.

use std::io;
use std::net::SocketAddr;

use weftline_sys::net::Socket;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::socket::{Route, SharedSocket};
use crate::Protection;
use crate::cipher::Keys;
use crate::records::Control;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Offer {
    port: U16,
    pub max_datagram_bytes: U32,
    pub queue_bytes: U32,
    /// Datagrams to this end must bear it.
    pub token: U64,
}

/// An exchange of offers in progress.
pub struct Exchange {
    pub control: Control,
    /// Its port is not known until the peer's offer has come.
    pub route: Route,
    pub distance_ns: u32,
    pub protection: Protection,
    pub keys: Option<Keys>,
    pub ours: Offer,
}

/// The ends of a connected socket, with IPv4 addresses as themselves.
pub fn route_of(stream: &Socket) -> io::Result<Route> {
    let (local, mut to) = stream.ends()?;
    if to.ip().to_canonical().is_ipv4() {
        to = SocketAddr::new(to.ip().to_canonical(), 0);
    }
    Ok(Route { from: Some(local.ip().to_canonical()), to })
}

impl Offer {
    /// Ours, for the route that `stream` takes.
    pub fn new(stream: &Socket, route: Route, socket: &SharedSocket) -> io::Result<Self> {
        let headers = if route.to.is_ipv6() { 48 } else { 28 };
        Ok(Self {
            port: socket.port().into(),
            max_datagram_bytes: stream.path_mtu()?.saturating_sub(headers).into(),
            queue_bytes: (socket.queue_bytes() as u32).into(),
            token: getrandom::u64().map_err(io::Error::other)?.into(),
        })
    }
}

impl Exchange {
    /// The peer's offer, if it has come.
    pub fn advance(&mut self) -> io::Result<Option<Offer>> {
        let Some(message) = self.control.receive()? else { return Ok(None) };
        let (theirs, _) = Offer::read_from_prefix(&message)
            .map_err(|_| io::Error::other("the peer's offer is too short"))?;
        self.route.to.set_port(theirs.port.get());
        Ok(Some(theirs))
    }
}
