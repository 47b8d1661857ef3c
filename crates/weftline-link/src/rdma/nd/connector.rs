//! Connectors, which join two queue pairs, and the listeners that their requests come to.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::{io, ptr};

use weftline_sys::event::Event;
use weftline_sys::net::RawAddress;
use zerocopy::IntoBytes;

use super::Device;
use super::device::with_address;
use super::request::Request;
use super::spi::{self, Object, Status};
use crate::{Interest, Poller, Watched};

/// The most reads that a connection serves at once, and that it issues.
#[derive(Clone, Copy)]
pub struct Reads {
    pub served: u32,
    pub issued: u32,
}

/// A request whose end is reported under a token.
struct WatchedRequest {
    _event: Watched<Arc<Event>>,
    request: Request,
}

impl WatchedRequest {
    fn new(poller: &Poller, token: u32) -> io::Result<Self> {
        let request = Request::new()?;
        Ok(Self { _event: poller.watch(Arc::clone(request.event()), token, Interest::Read)?, request })
    }
}

fn create_connector(device: &Device) -> io::Result<Object<spi::Connector>> {
    // SAFETY: it is that method.
    unsafe {
        device.create("CreateConnector", |adapter, interface, file, object| {
            (adapter.create_connector)(adapter.raw(), interface, file, object)
        })
    }
}

/// The request that a connector waits for.
#[derive(Clone, Copy, Debug)]
enum Step {
    Connect,
    CompleteConnect,
    Accept,
    NotifyDisconnect,
}

pub struct Connector {
    step: Step,
    watched: WatchedRequest,
    connector: Object<spi::Connector>,
    device: Arc<Device>,
}

impl Connector {
    /// Starts to connect `pair`, with a password for the listener.
    pub fn dial(
        device: &Arc<Device>,
        (poller, token): (&Poller, u32),
        (pair, reads): (&Object<spi::QueuePair>, Reads),
        (from, to): (IpAddr, SocketAddr),
        password: [u8; 8],
    ) -> io::Result<Self> {
        let (connector, mut watched) = (create_connector(device)?, WatchedRequest::new(poller, token)?);
        // SAFETY: both are the connector's methods, which copy the addresses and the password.
        unsafe {
            let bound = with_address((from, 0).into(), |address, len| {
                (connector.bind)(connector.raw(), address, len)
            });
            device.check("Bind", bound)?;
            watched.request.start(&connector, |overlapped| {
                with_address(to, |address, len| {
                    (connector.connect)(
                        connector.raw(),
                        pair.raw(),
                        address,
                        len,
                        reads.served,
                        reads.issued,
                        password.as_ptr(),
                        8,
                        overlapped,
                    )
                })
            });
        }
        Ok(Self { step: Step::Connect, watched, connector, device: Arc::clone(device) })
    }

    /// Takes the next step if the last has ended. Returns whether the pair has just become connected.
    pub fn advance(&mut self) -> io::Result<bool> {
        let (request, connector) = (&mut self.watched.request, &self.connector);
        let Some(status) = request.outcome() else { return Ok(false) };
        self.device.check(&format!("{:?}", self.step), status)?;
        let (step, method) = match self.step {
            Step::Connect => (Step::CompleteConnect, connector.complete_connect),
            Step::CompleteConnect | Step::Accept => (Step::NotifyDisconnect, connector.notify_disconnect),
            Step::NotifyDisconnect => return Err(io::Error::other("the peer closed the path")),
        };
        // SAFETY: it is the connector's method.
        unsafe { request.start(connector, |overlapped| method(connector.raw(), overlapped)) };
        self.step = step;
        Ok(matches!(step, Step::NotifyDisconnect))
    }
}

/// A request to connect that has come to a listener.
pub struct Caller {
    connector: Object<spi::Connector>,
    device: Arc<Device>,
}

impl Caller {
    /// The start of its private data, which some fabrics pad.
    pub fn password(&self) -> Option<[u8; 8]> {
        let (mut password, mut len) = ([0; 8], 8);
        // SAFETY: it fills no more than that many bytes.
        let status = unsafe {
            (self.connector.get_private_data)(self.connector.raw(), password.as_mut_ptr(), &mut len)
        };
        ([Status::SUCCESS, Status::BUFFER_OVERFLOW].contains(&status) && len >= 8).then_some(password)
    }

    pub fn accept(
        self,
        (poller, token): (&Poller, u32),
        (pair, reads): (&Object<spi::QueuePair>, Reads),
    ) -> io::Result<Connector> {
        let (Self { connector, device }, mut watched) = (self, WatchedRequest::new(poller, token)?);
        // SAFETY: it is the connector's method, and the pair is of the same adapter.
        unsafe {
            watched.request.start(&connector, |overlapped| {
                (connector.accept)(
                    connector.raw(),
                    pair.raw(),
                    reads.served,
                    reads.issued,
                    ptr::null(),
                    0,
                    overlapped,
                )
            });
        }
        Ok(Connector { step: Step::Accept, watched, connector, device })
    }

    pub fn reject(self) {
        // SAFETY: it is given no memory.
        unsafe { (self.connector.reject)(self.connector.raw(), ptr::null(), 0) };
    }
}

pub struct Listener {
    pub port: u16,
    watched: WatchedRequest,
    /// The next request comes in this.
    connector: Object<spi::Connector>,
    listener: Object<spi::Listener>,
    device: Arc<Device>,
}

impl Listener {
    /// Listens at any port of `ip`.
    pub fn new(device: &Arc<Device>, (poller, token): (&Poller, u32), ip: IpAddr) -> io::Result<Self> {
        const NO_LIMIT: u32 = 0;
        let mut bound = [0_u64; 16];
        // SAFETY: these are the listener's methods. The last fills no more than that many bytes.
        let listener = unsafe {
            let listener: Object<spi::Listener> =
                device.create("CreateListener", |adapter, interface, file, object| {
                    (adapter.create_listener)(adapter.raw(), interface, file, object)
                })?;
            device.check(
                "Bind",
                with_address((ip, 0).into(), |address, len| (listener.bind)(listener.raw(), address, len)),
            )?;
            device.check("Listen", (listener.listen)(listener.raw(), NO_LIMIT))?;
            let mut len = size_of_val(&bound) as u32;
            device.check(
                "GetLocalAddress",
                (listener.get_local_address)(listener.raw(), bound.as_mut_ptr(), &mut len),
            )?;
            listener
        };
        let port = RawAddress::parse(bound.as_bytes()).ok_or(io::ErrorKind::InvalidData)?.port();
        let (watched, connector) = (WatchedRequest::new(poller, token)?, create_connector(device)?);
        let mut listener = Self { port, watched, connector, listener, device: Arc::clone(device) };
        listener.ask();
        Ok(listener)
    }

    fn ask(&mut self) {
        let Self { watched, connector, listener, .. } = self;
        // SAFETY: it is the listener's method. The request is dropped before the connector.
        unsafe {
            watched.request.start(listener, |overlapped| {
                (listener.get_connection_request)(listener.raw(), connector.raw(), overlapped)
            });
        }
    }

    /// The next request to connect. After an error it takes no more.
    pub fn next_caller(&mut self) -> io::Result<Option<Caller>> {
        let Some(status) = self.watched.request.outcome() else { return Ok(None) };
        self.device.check("GetConnectionRequest", status)?;
        let connector = std::mem::replace(&mut self.connector, create_connector(&self.device)?);
        self.ask();
        Ok(Some(Caller { connector, device: Arc::clone(&self.device) }))
    }
}
