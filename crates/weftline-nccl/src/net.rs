//! The process's listeners, connections and requests. NCCL holds each by its key in a table here.

use std::collections::BTreeMap;
use std::ffi::c_int;

use slab::Slab;
use weftline::Fault;
use weftline::raw::{Bytes, OpId, Posted};

use crate::abi::{Handle, MAX_REQUESTS};
use crate::closing::close_in_background;
use crate::error::{Error, Result};
use crate::handle;
use crate::port::{Flow, Port};
use crate::staging::Staging;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Send,
    Recv,
}

/// The memory of one transfer.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub bytes: Bytes,
    /// The registration that it lies in.
    pub mr: usize,
}

struct Listener {
    port: usize,
    tag: u64,
}

/// A connection, which carries messages one way and in order.
struct Comm {
    port: usize,
    flow: Flow,
    direction: Direction,
    requests: usize,
}

struct Request {
    comm: usize,
    mr: usize,
    state: State,
    staging: Option<Staging>,
}

#[derive(Clone, Copy)]
enum State {
    Pending(OpId),
    Done { len: usize },
    Truncated { sent: usize, room: usize },
    Failed(Fault),
}

impl State {
    fn of_send(posted: Posted, len: usize) -> Option<Self> {
        match posted {
            Posted::Done => Some(Self::Done { len }),
            Posted::Pending(op) => Some(Self::Pending(op)),
            Posted::Busy => None,
        }
    }
}

pub struct Net {
    /// One, but for those that have lost a peer and still have connections.
    ports: Slab<Port>,
    /// The port for new listeners and connections.
    current: Option<usize>,
    listeners: Slab<Listener>,
    comms: Slab<Comm>,
    /// For each handle that NCCL is still connecting to, the request that greets its listener.
    greetings: BTreeMap<Handle, usize>,
    requests: Slab<Request>,
    last_mr: usize,
}

impl Net {
    pub const fn new() -> Self {
        Self {
            ports: Slab::new(),
            current: None,
            listeners: Slab::new(),
            comms: Slab::new(),
            greetings: BTreeMap::new(),
            requests: Slab::new(),
            last_mr: 0,
        }
    }

    /// Opens an endpoint, unless one is open.
    pub fn current_port(&mut self) -> Result<usize> {
        match self.current {
            Some(port) => Ok(port),
            None => Ok(*self.current.insert(self.ports.insert(Port::open()?))),
        }
    }

    pub fn speed_mbps(&mut self) -> Result<c_int> {
        let port = self.current_port()?;
        Ok(self.ports[port].speed_mbps)
    }

    /// After a peer has failed, new connections get a new endpoint. On the old one they would bring the peer back, and
    /// its old connections would go on as if they had lost nothing.
    fn port_for_new_connection(&mut self) -> Result<usize> {
        if let Some(port) = self.current.take_if(|port| self.ports[*port].has_lost_a_peer()) {
            self.close_port_if_unused(port);
        }
        self.current_port()
    }

    /// Before version 11, closing the last connection is the only sign that NCCL has finished.
    fn close_port_if_unused(&mut self, key: usize) {
        if self.ports[key].users == 0 {
            self.current.take_if(|current| *current == key);
            let mut port = self.ports.remove(key);
            port.update_report();
            close_in_background(port.endpoint);
        }
    }

    pub fn listen(&mut self) -> Result<(usize, Handle)> {
        let port = self.port_for_new_connection()?;
        let tag = self.ports[port].new_tag();
        self.ports[port].users += 1;
        let handle = handle::encode(&self.ports[port].endpoint.address(), tag);
        Ok((self.listeners.insert(Listener { port, tag }), handle))
    }

    /// `None` until the listener's endpoint has heard of the connection.
    pub fn connect(&mut self, handle: &Handle) -> Result<Option<usize>> {
        let Some(&greeting) = self.greetings.get(handle) else {
            return self.greet(handle).map(|()| None);
        };
        let comm = self.requests[greeting].comm;
        let Some(outcome) = self.test(greeting).transpose() else { return Ok(None) };
        self.greetings.remove(handle);
        if outcome.is_err() {
            self.close_comm(comm, Direction::Send)?;
        }
        outcome.map(|_| Some(comm))
    }

    fn greet(&mut self, handle: &Handle) -> Result<()> {
        let (address, listener_tag) = handle::decode(handle)?;
        let port = self.port_for_new_connection()?;
        let context = self.requests.vacant_key() as u64;
        let (flow, posted) = self.ports[port].connect(&address, listener_tag, context)?;
        if let Some(state) = State::of_send(posted, 0) {
            let comm = self.add_comm(port, flow, Direction::Send);
            let greeting = self.add_request(Request { comm, mr: 0, state, staging: None });
            self.greetings.insert(*handle, greeting);
        }
        Ok(())
    }

    pub fn accept(&mut self, listener: usize) -> Result<Option<usize>> {
        let &Listener { port, tag } = self.listeners.get(listener).ok_or_else(|| not_open("listener"))?;
        let flow = self.ports[port].accept(tag)?;
        self.collect(port);
        Ok(flow.map(|flow| self.add_comm(port, flow, Direction::Recv)))
    }

    fn add_comm(&mut self, port: usize, flow: Flow, direction: Direction) -> usize {
        self.ports[port].users += 1;
        self.comms.insert(Comm { port, flow, direction, requests: 0 })
    }

    fn comm(&self, key: usize) -> Result<&Comm> {
        self.comms.get(key).ok_or_else(|| not_open("connection"))
    }

    fn comm_for(&self, key: usize, direction: Direction) -> Result<&Comm> {
        let comm = self.comm(key)?;
        match comm.direction {
            actual if actual == direction => Ok(comm),
            Direction::Send => Err(Error::argument("the connection is for sending")),
            Direction::Recv => Err(Error::argument("the connection is for receiving")),
        }
    }

    /// Weftline registers memory as it needs to, so this only names the memory for `deregister`.
    pub fn register(&mut self, comm: usize) -> Result<usize> {
        self.comm(comm)?;
        self.last_mr += 1;
        Ok(self.last_mr)
    }

    /// When NCCL aborts, it frees the memory next, with its requests in flight and the connection open.
    pub fn deregister(&mut self, comm: usize, mr: usize) -> Result<()> {
        let port = self.comm(comm)?.port;
        self.drop_requests(port, |request| request.comm == comm && request.mr == mr);
        Ok(())
    }

    /// `None` asks for another try.
    ///
    /// # Safety
    /// `buffer` is as NCCL's contract says.
    pub unsafe fn send(&mut self, comm: usize, buffer: Buffer) -> Result<Option<usize>> {
        let &Comm { port, flow, requests, .. } = self.comm_for(comm, Direction::Send)?;
        if requests == MAX_REQUESTS {
            return Ok(None);
        }
        let context = self.requests.vacant_key() as u64;
        // SAFETY: the buffer lasts until `test` sees the completion, or `drop_requests` abandons it.
        let posted = unsafe { self.ports[port].send(flow, buffer.bytes, context) }?;
        let Some(state) = State::of_send(posted, buffer.bytes.len) else { return Ok(None) };
        Ok(Some(self.add_request(Request { comm, mr: buffer.mr, state, staging: None })))
    }

    /// `None` asks for another try. `is_watched` says that the GPU may read the buffer as it fills.
    ///
    /// # Safety
    /// `buffer` is as NCCL's contract says.
    pub unsafe fn recv(&mut self, comm: usize, buffer: Buffer, is_watched: bool) -> Result<Option<usize>> {
        let &Comm { port, flow, requests, .. } = self.comm_for(comm, Direction::Recv)?;
        if requests == MAX_REQUESTS {
            return Ok(None);
        }
        let context = self.requests.vacant_key() as u64;
        let mut staging = is_watched.then(|| Staging::new(buffer.bytes));
        let room = staging.as_mut().map_or(buffer.bytes, Staging::room);
        // SAFETY: as in `send`. The request owns the staging room for as long.
        let op = unsafe { self.ports[port].recv(flow, room, context) }?;
        Ok(Some(self.add_request(Request { comm, mr: buffer.mr, state: State::Pending(op), staging })))
    }

    fn add_request(&mut self, request: Request) -> usize {
        self.comms[request.comm].requests += 1;
        self.requests.insert(request)
    }

    /// The message's length, once the request is done and freed. A failed request stays, and fails again.
    pub fn test(&mut self, key: usize) -> Result<Option<usize>> {
        let comm = self.requests.get(key).ok_or_else(|| not_open("request"))?.comm;
        let Comm { port, flow, requests, .. } = self.comms[comm];
        // A link may hold back a send that is done, and the test of the last may be NCCL's last call for a while.
        let must_flush = requests == 1 && self.ports[port].has_sent_since_progress;
        if must_flush || matches!(self.requests[key].state, State::Pending(_)) {
            self.ports[port].progress();
            self.collect(port);
        }
        match self.requests[key].state {
            State::Pending(_) => Ok(None),
            State::Truncated { sent, room } => Err(Error::Truncated { sent, room }),
            State::Failed(fault) => Err(self.ports[port].explain(Some(flow.peer), fault)),
            State::Done { len } => {
                self.comms[comm].requests -= 1;
                if let Some(staging) = self.requests.remove(key).staging {
                    // SAFETY: the receive stored `len` bytes, and NCCL keeps the buffer until we return.
                    unsafe { staging.publish(len) };
                }
                Ok(Some(len))
            }
        }
    }

    /// Gives each completion to its request.
    fn collect(&mut self, port: usize) {
        while let Some(completion) = self.ports[port].endpoint.raw().take() {
            let Some(request) = self.requests.get_mut(completion.context as usize) else { continue };
            request.state = match completion.fault {
                None => State::Done { len: completion.len },
                Some(Fault::Truncated) => {
                    State::Truncated { sent: completion.full_len, room: completion.len }
                }
                Some(fault) => State::Failed(fault),
            };
        }
    }

    /// On return nothing touches the chosen requests' memory.
    fn drop_requests(&mut self, port: usize, is_chosen: impl Fn(&Request) -> bool) {
        self.collect(port);
        for (_, request) in &self.requests {
            if is_chosen(request)
                && let State::Pending(op) = request.state
            {
                self.ports[port].endpoint.raw().abandon(op);
            }
        }
        // Their completions must be gone before their keys are used again.
        self.collect(port);
        self.requests.retain(|_, request| {
            let is_dropped = is_chosen(request);
            self.comms[request.comm].requests -= usize::from(is_dropped);
            !is_dropped
        });
    }

    pub fn close_comm(&mut self, comm: usize, direction: Direction) -> Result<()> {
        let &Comm { port, flow, .. } = self.comm_for(comm, direction)?;
        self.drop_requests(port, |request| request.comm == comm);
        if direction == Direction::Recv {
            self.ports[port].discard_all(flow);
        }
        self.comms.remove(comm);
        self.ports[port].users -= 1;
        self.close_port_if_unused(port);
        Ok(())
    }

    pub fn close_listener(&mut self, listener: usize) -> Result<()> {
        let Listener { port, .. } =
            self.listeners.try_remove(listener).ok_or_else(|| not_open("listener"))?;
        self.ports[port].users -= 1;
        self.close_port_if_unused(port);
        Ok(())
    }

    /// For an endpoint that NCCL never connected, and so does not close.
    pub fn update_reports(&mut self) {
        for (_, port) in &mut self.ports {
            port.update_report();
        }
    }
}

fn not_open(what: &str) -> Error {
    Error::argument(format!("the {what} is not one that the plug-in has open"))
}
