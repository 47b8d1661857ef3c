//! Endpoints' lives: making them from addresses and through listeners, their failures, and closing them.

use std::cell::Cell;
use std::collections::VecDeque;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;

use hashbrown::HashMap;
use weftline::limits::PAST_PEERS;
use weftline::raw::{Bytes, Post};
use weftline::{Address, Connecting, Peer};

use super::Worker;
use super::endpoint::{AtClose, Endpoint, Settings, State};
use super::note::{Connection, Note, Topic};
use super::request::{Ending, Kind};
use crate::abi::*;
use crate::status::{Outcome, Result, complain, explain};

/// `ucp_listener_h`.
pub struct Listener {
    pub worker: *const Worker,
    pub inner: weftline::Listener,
    pub on_request: Option<ucp_listener_conn_handler_t>,
    pub on_endpoint: Option<ucp_listener_accept_handler_t>,
}

/// `ucp_conn_request_h`. Any worker may accept it.
pub struct ConnectionRequest {
    client: Address,
    connection: Connection,
    pub client_id: u64,
    /// The listener's and the client's.
    pub sockets: [SocketAddr; 2],
}

#[derive(Default)]
struct Neighbour {
    endpoints: HashMap<Connection, Rc<Endpoint>>,
    /// How many the caller has made from its address.
    paired: u64,
}

struct Dial {
    endpoint: Rc<Endpoint>,
    connecting: Connecting,
    client_id: Option<u64>,
}

#[derive(Default)]
pub struct Connections {
    neighbours: HashMap<Peer, Neighbour>,
    /// Clients that no listener has accepted. Those that have yet to reach one are `dials` too.
    clients: HashMap<Connection, Rc<Endpoint>>,
    dials: Vec<Dial>,
    listeners: Vec<Rc<Listener>>,
    /// Endpoints that were made to be replied on, and whose peers have gone. A handler may have kept one.
    retired: VecDeque<Rc<Endpoint>>,
    pub made: Cell<u64>,
}

impl Connections {
    pub fn find(&self, peer: Peer, connection: Connection) -> Option<Rc<Endpoint>> {
        self.neighbours.get(&peer)?.endpoints.get(&connection).cloned()
    }

    fn remove(&mut self, endpoint: &Endpoint) {
        self.clients.remove(&endpoint.connection);
        self.dials.retain(|dial| dial.endpoint.serial != endpoint.serial);
        let Some(peer) = endpoint.peer.get() else { return };
        if let Some(neighbour) = self.neighbours.get_mut(&peer) {
            neighbour.endpoints.remove(&endpoint.connection);
            if neighbour.endpoints.is_empty()
                && (neighbour.paired == 0 || endpoint.state.get() != State::Open)
            {
                self.neighbours.remove(&peer);
            }
        }
    }
}

/// An endpoint's best address in the family of `like`, with no port.
fn socket_of(address: &Address, like: SocketAddr) -> SocketAddr {
    let loopback = if like.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    (address.ips().find(|ip| ip.is_ipv4() == like.is_ipv4()).unwrap_or(loopback), 0).into()
}

/// The end of a peer's channel.
pub struct Loss {
    /// How many endpoints the worker had made by then.
    pub made: u64,
    pub status: Status,
}

impl Worker {
    fn new_endpoint(&self, connection: Connection) -> Rc<Endpoint> {
        let made = &self.connections.borrow().made;
        Endpoint::new(self, connection, made.replace(made.get() + 1))
    }

    fn attach(&self, endpoint: &Rc<Endpoint>, peer: Peer) {
        endpoint.peer.set(Some(peer));
        endpoint.set_state(State::Open);
        let mut connections = self.connections.borrow_mut();
        connections
            .neighbours
            .entry(peer)
            .or_default()
            .endpoints
            .insert(endpoint.connection, endpoint.clone());
    }

    /// Our end of a peer's connection. One that is paired is made now, if the caller has yet to.
    pub fn endpoint_for(&self, peer: Peer, connection: Connection) -> Option<Rc<Endpoint>> {
        let known = self.connections.borrow().find(peer, connection);
        known.or_else(|| {
            let endpoint =
                matches!(connection, Connection::Paired(_)).then(|| self.new_endpoint(connection))?;
            self.attach(&endpoint, peer);
            Some(endpoint)
        })
    }

    /// Whether the caller has made this endpoint and closed it.
    pub fn has_closed(&self, peer: Peer, endpoint: &Endpoint) -> bool {
        let made = self.connections.borrow().neighbours.get(&peer).map_or(0, |neighbour| neighbour.paired);
        !endpoint.settings.get().is_callers
            && !matches!(endpoint.connection, Connection::Paired(n) if n >= made)
    }

    fn peer_at(&self, address: &Address) -> Peer {
        // The end of an earlier channel to it must not be taken for that of the next.
        self.take_events();
        self.shared().peer(address)
    }

    pub fn endpoint_to(&self, address: &Address, settings: Settings) -> Rc<Endpoint> {
        let peer = self.peer_at(address);
        let number = {
            let mut connections = self.connections.borrow_mut();
            let paired = &mut connections.neighbours.entry(peer).or_default().paired;
            std::mem::replace(paired, *paired + 1)
        };
        let endpoint = self.endpoint_for(peer, Connection::Paired(number)).expect("it is paired");
        endpoint.settings.set(settings);
        self.list_if_readable(&endpoint);
        if settings.handler.is_some() {
            // Only a channel can tell that its peer has gone. A failure comes as an event.
            let _ = self.raw().connect(peer);
        }
        endpoint
    }

    pub fn dial(&self, to: SocketAddr, sends_id: bool, settings: Settings) -> Result<Rc<Endpoint>> {
        let connecting = self.with(|endpoint| endpoint.start_connect(to, None)).map_err(explain)?;
        let number = getrandom::u64().map_err(|error| complain(UCS_ERR_IO_ERROR, error))?;
        let endpoint = self.new_endpoint(Connection::Client(number % (1 << Connection::NUMBER_BITS)));
        endpoint
            .settings
            .set(Settings { sockets: Some([socket_of(&self.shared().address(), to), to]), ..settings });
        let mut connections = self.connections.borrow_mut();
        connections.clients.insert(endpoint.connection, endpoint.clone());
        connections.dials.push(Dial {
            endpoint: endpoint.clone(),
            connecting,
            client_id: sends_id.then_some(self.client_id),
        });
        self.is_dialling.set(true);
        Ok(endpoint)
    }

    /// Returns how many have reached their listeners, or failed to.
    pub(super) fn advance_dials(&self) -> u32 {
        let (dials, mut ended) = (std::mem::take(&mut self.connections.borrow_mut().dials), Vec::new());
        for mut dial in dials {
            match self.with(|endpoint| endpoint.try_connect(&mut dial.connecting)).transpose() {
                None => self.connections.borrow_mut().dials.push(dial),
                Some(outcome) => ended.push((dial.endpoint, dial.client_id, outcome)),
            }
        }
        self.is_dialling.set(!self.connections.borrow().dials.is_empty());
        let count = ended.len() as u32;
        for (endpoint, client_id, outcome) in ended {
            match (outcome, endpoint.settings.get().sockets) {
                (Ok(peer), Some([_, to])) if endpoint.state.get() == State::Connecting => {
                    endpoint.peer.set(Some(peer));
                    let note = Note { id: to.port(), ..Note::new(Topic::Connect, Some(endpoint.connection)) };
                    self.send_note(peer, note, client_id.map(u64::to_le_bytes).as_slice().as_flattened());
                }
                (Ok(_), _) => {}
                (Err(error), _) => self.fail(&endpoint, explain(error)),
            }
        }
        count
    }

    /// A failure comes as an event.
    pub fn send_note(&self, peer: Peer, note: Note, bytes: &[u8]) {
        let (mut post, parts) = (Post::new(0), [Bytes::new(bytes.as_ptr(), bytes.len())]);
        post.inject = true;
        // SAFETY: an injected send is done with its bytes on return.
        if unsafe { self.raw().send(peer, note.header(), &parts, post) } == Ok(weftline::raw::Posted::Busy) {
            let bytes = bytes.to_vec();
            self.defer(move |worker| worker.send_note(peer, note, &bytes));
        }
    }

    pub fn listen(&self, listener: Listener) -> *const Listener {
        let listener = Rc::new(listener);
        self.connections.borrow_mut().listeners.push(listener.clone());
        Rc::as_ptr(&listener)
    }

    pub fn unlisten(&self, listener: *const Listener) {
        self.connections.borrow_mut().listeners.retain(|known| Rc::as_ptr(known) != listener);
    }

    pub(super) fn on_connect(&self, peer: Peer, connection: Connection, port: u16, bytes: &[u8]) {
        let listeners = self.connections.borrow().listeners.clone();
        // Notes name their senders, so the listeners' own lists of them are only emptied.
        for listener in &listeners {
            while matches!(self.with(|endpoint| endpoint.try_accept(&listener.inner)), Ok(Some(_))) {}
        }
        // A port that was forwarded has another number here.
        let called = listeners.iter().find(|it| it.inner.local_addr().port() == port || listeners.len() == 1);
        let (Some(listener), Some(client), Connection::Server(_)) =
            (called, self.shared().address_of(peer), connection)
        else {
            return self.send_note(peer, Note::new(Topic::Reject, Some(connection)), &[]);
        };
        let at = listener.inner.local_addr();
        let client_id = bytes.try_into().map_or(0, u64::from_le_bytes);
        let request =
            ConnectionRequest { client, connection, client_id, sockets: [at, socket_of(&client, at)] };
        // SAFETY: the functions are the caller's own.
        unsafe {
            if let Some(ucp_listener_conn_handler_t { cb: Some(cb), arg }) = listener.on_request {
                cb(Box::into_raw(Box::new(request)).cast(), arg);
            } else if let Some(ucp_listener_accept_handler_t { cb: Some(cb), arg }) = listener.on_endpoint {
                cb(self.accept(&request, Settings { is_callers: true, ..Settings::default() }).handle(), arg);
            }
        }
    }

    pub fn accept(&self, request: &ConnectionRequest, settings: Settings) -> Rc<Endpoint> {
        let (peer, endpoint) = (self.peer_at(&request.client), self.new_endpoint(request.connection));
        endpoint.settings.set(Settings { sockets: Some(request.sockets), ..settings });
        self.attach(&endpoint, peer);
        self.send_note(peer, Note::new(Topic::Accept, Some(request.connection)), &[]);
        endpoint
    }

    pub fn reject(&self, request: &ConnectionRequest) {
        self.send_note(
            self.peer_at(&request.client),
            Note::new(Topic::Reject, Some(request.connection)),
            &[],
        );
    }

    pub(super) fn on_answer(&self, peer: Peer, connection: Connection, is_accepted: bool) {
        let client = self.connections.borrow().clients.get(&connection).cloned();
        match client.filter(|client| client.state.get() == State::Connecting) {
            Some(endpoint) if is_accepted => {
                self.connections.borrow_mut().clients.remove(&connection);
                self.attach(&endpoint, peer);
                // A callback's own operations must come after all of these.
                let start = |(request, at_close, start)| (request, endpoint.start(request, at_close, start));
                for (request, started) in Vec::from_iter(endpoint.backlog.take().into_iter().map(start)) {
                    if started != Ok(true) {
                        self.finish(request, Ending::of(started.err().unwrap_or(UCS_OK)));
                    }
                }
                if endpoint.closing.get().is_some() {
                    self.wind_down(&endpoint, false);
                }
            }
            Some(endpoint) => self.fail(&endpoint, UCS_ERR_REJECTED),
            None if is_accepted => self.send_note(peer, Note::new(Topic::Close, Some(connection)), &[]),
            None => {}
        }
    }

    /// Fails the peer's endpoints that are older than `serial`.
    pub(super) fn on_loss(&self, peer: Peer, Loss { made, status }: Loss) {
        let connections = self.connections.borrow();
        let own =
            connections.neighbours.get(&peer).into_iter().flat_map(|neighbour| neighbour.endpoints.values());
        let is_lost = |endpoint: &&Rc<Endpoint>| endpoint.peer.get() == Some(peer) && endpoint.serial < made;
        let lost = Vec::from_iter(own.chain(connections.clients.values()).filter(is_lost).cloned());
        drop(connections);
        for endpoint in lost {
            let is_callers = endpoint.settings.get().is_callers;
            self.fail(&endpoint, status);
            // Unread bytes may still be wanted by an endpoint that has yet to be made.
            if !is_callers && endpoint.closing.get().is_none() && !endpoint.stream.borrow().has_unread() {
                let mut connections = self.connections.borrow_mut();
                connections.remove(&endpoint);
                connections.retired.push_front(endpoint);
                connections.retired.truncate(PAST_PEERS);
            }
        }
    }

    pub(super) fn fail(&self, endpoint: &Rc<Endpoint>, status: Status) {
        if let State::Failed(_) = endpoint.state.get() {
            return;
        }
        endpoint.set_state(State::Failed(status));
        self.end_unposted(endpoint, status);
        if endpoint.closing.get().is_some() {
            self.wind_down(endpoint, false);
        } else if let Some(ucp_err_handler_t { cb: Some(cb), arg }) = endpoint.settings.get().handler {
            // SAFETY: the function is the caller's own.
            unsafe { cb(arg, endpoint.handle(), status) };
        }
    }

    /// Ends what the raw layer does not know of.
    fn end_unposted(&self, endpoint: &Endpoint, status: Status) {
        if endpoint.state.get() != State::Connecting {
            endpoint
                .backlog
                .take()
                .into_iter()
                .for_each(|(request, ..)| self.finish(request, Ending::of(status)));
        }
        let receives = std::mem::take(&mut endpoint.stream.borrow_mut().receives);
        for receive in receives {
            let (request, ending) = receive.finish(Err(status));
            self.finish(request, ending);
        }
    }

    /// The channel stays, since the peer's own endpoints use it too.
    pub fn close(&self, endpoint: &Rc<Endpoint>, is_forced: bool, param: Param<'_>) -> Outcome {
        endpoint.settings.set(Settings { is_callers: false, handler: None, ..endpoint.settings.get() });
        if !is_forced && !matches!(endpoint.state.get(), State::Failed(_)) {
            endpoint.flush(|endpoint, status| endpoint.unreported.set(status));
        } else if endpoint.state.get() == State::Connecting {
            endpoint.set_state(State::Failed(UCS_ERR_CANCELED));
        }
        self.end_unposted(endpoint, UCS_ERR_CANCELED);
        let request = self.request(Kind::Send, param);
        if endpoint.is_idle() {
            return self.finish_now(request, param, self.forget(endpoint, is_forced));
        }
        endpoint.closing.set(Some(request));
        self.wind_down(endpoint, is_forced);
        request.outcome()
    }

    fn wind_down(&self, endpoint: &Rc<Endpoint>, is_forced: bool) {
        for (_, &(op, at_close)) in endpoint.pending.borrow().iter() {
            match at_close {
                AtClose::Copy if !is_forced => self.raw().inject_late(op),
                AtClose::Wait if !is_forced => {}
                _ => self.raw().abandon(op),
            }
        }
        self.settle_soon(endpoint.clone());
    }

    /// Ends an endpoint's close if nothing is pending, once the callbacks that are due have run.
    pub fn settle_soon(&self, endpoint: Rc<Endpoint>) {
        self.defer(move |worker| {
            if let Some(request) = endpoint.closing.get().filter(|_| endpoint.is_idle()) {
                endpoint.closing.set(None);
                worker.finish(request, worker.forget(&endpoint, false));
            }
        });
    }

    fn forget(&self, endpoint: &Endpoint, is_forced: bool) -> Ending {
        if let (Some(peer), Connection::Client(_) | Connection::Server(_)) =
            (endpoint.open_peer(), endpoint.connection)
        {
            self.send_note(peer, Note::new(Topic::Close, Some(endpoint.connection)), &[]);
        }
        self.connections.borrow_mut().remove(endpoint);
        let status = endpoint.unreported.get();
        endpoint.set_state(State::Failed(UCS_ERR_CANCELED));
        Ending::of(if is_forced || status == UCS_ERR_CANCELED { UCS_OK } else { status })
    }
}

impl Endpoint {
    fn is_idle(&self) -> bool {
        self.pending.borrow().is_empty() && self.backlog.borrow().is_empty()
    }
}
