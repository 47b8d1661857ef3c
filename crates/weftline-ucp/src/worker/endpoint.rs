//! An endpoint, which in UCX is one worker's way to another, and starting operations on it.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::{Rc, Weak};

use slab::Slab;
use weftline::raw::{OpId, Post, Posted, Raw};
use weftline::{Fault, Header, Peer};

use super::Worker;
use super::fence::Order;
use super::note::Connection;
use super::request::{Ending, Kind, Request};
use super::stream::Stream;
use crate::abi::*;
use crate::datatype::Parts;
use crate::status::{Outcome, Result};

/// Posts an operation. It owns what the operation reads of ours, and is kept until that has ended.
pub trait Start: Fn(&mut Raw<'_>, Peer, Post) -> Result<Posted, Fault> + 'static {}
impl<F: Fn(&mut Raw<'_>, Peer, Post) -> Result<Posted, Fault> + 'static> Start for F {}

/// What an orderly close does about an operation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AtClose {
    /// It copies the bytes, since their receive may never come.
    Copy,
    Cancel,
    Wait,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// The listener has yet to accept it.
    Connecting,
    Open,
    Failed(Status),
}

type Unstarted = (Request, AtClose, Box<dyn Start>);

/// `ucp_ep_h`.
pub struct Endpoint {
    worker: *const Worker,
    /// Its peer, while it is open and its worker takes no lock and asks no GPU driver.
    pub plain_peer: Cell<Option<Peer>>,
    /// Where its traffic goes, once that is known.
    pub peer: Cell<Option<Peer>>,
    pub state: Cell<State>,
    pub connection: Connection,
    pub this: Weak<Self>,
    /// Counts the endpoints of its worker.
    pub serial: u64,
    pub order: Cell<Order>,
    /// Its worker's next flush will look at it.
    pub is_listed: Cell<bool>,
    /// The failure of an access whose caller holds no request, for the next flush.
    pub unreported: Cell<Status>,
    pub pending: RefCell<Slab<(OpId, AtClose)>>,
    /// What waits for it to be accepted.
    pub backlog: RefCell<Vec<Unstarted>>,
    /// Its caller has closed it, and this ends once nothing is pending.
    pub closing: Cell<Option<Request>>,
    pub stream: RefCell<Stream>,
    pub settings: Cell<Settings>,
}

#[derive(Clone, Copy, Default)]
pub struct Settings {
    /// The caller made it, and has not closed it. The rest are made to be replied on.
    pub is_callers: bool,
    pub handler: Option<ucp_err_handler_t>,
    pub user_data: *mut c_void,
    pub name: Name,
    /// Ours and the peer's, if a listener made it.
    pub sockets: Option<[SocketAddr; 2]>,
}

pub fn send(header: Header, parts: Parts) -> impl Start {
    // SAFETY: the parts are kept until the send has ended.
    move |raw: &mut Raw<'_>, peer, post| unsafe { raw.send(peer, header, &parts.list, parts.post(post)) }
}

impl Endpoint {
    pub fn new(worker: &Worker, connection: Connection, serial: u64) -> Rc<Self> {
        Rc::new_cyclic(|this| Self {
            worker,
            plain_peer: None.into(),
            peer: None.into(),
            state: State::Connecting.into(),
            connection,
            this: this.clone(),
            serial,
            order: Default::default(),
            is_listed: false.into(),
            unreported: UCS_OK.into(),
            pending: Default::default(),
            backlog: Default::default(),
            closing: None.into(),
            stream: Default::default(),
            settings: Default::default(),
        })
    }

    #[inline(always)]
    pub fn worker<'a>(&self) -> &'a Worker {
        // SAFETY: a worker outlives its endpoints.
        unsafe { &*self.worker }
    }

    pub fn shared(&self) -> Rc<Self> {
        self.this.upgrade().expect("it is in use")
    }

    pub fn handle(&self) -> *const c_void {
        self.this.as_ptr().cast()
    }

    #[inline(always)]
    pub fn open_peer(&self) -> Option<Peer> {
        self.peer.get().filter(|_| self.state.get() == State::Open)
    }

    pub fn set_state(&self, state: State) {
        self.state.set(state);
        self.plain_peer.set(self.open_peer().filter(|_| self.worker().is_plain()));
    }

    /// Starts a call's operation, and gives the call's result.
    #[inline]
    pub fn call(&self, param: Param<'_>, at_close: AtClose, start: impl Start) -> Outcome {
        let worker = self.worker();
        let request = worker.request(Kind::Send, param);
        match self.start(request, at_close, start) {
            Ok(true) => request.outcome(),
            Ok(false) => worker.finish_now(request, param, Ending::of(UCS_OK)),
            Err(status) => {
                worker.drop_request(request, param);
                Outcome::of(status)
            }
        }
    }

    /// Does a send or a put within the call, by copying it if need be, or else fails.
    pub fn call_at_once(&self, len: usize, start: impl Start) -> Outcome {
        let (worker, mut post) = (self.worker(), Post::new(0));
        post.inject = true;
        let posted = match (self.state.get(), self.open_peer()) {
            (State::Failed(status), _) => return Outcome::of(status),
            (_, Some(peer)) if len <= weftline::limits::MAX_INJECT => start(&mut worker.raw(), peer, post),
            _ => Ok(Posted::Busy),
        };
        match posted {
            Ok(Posted::Done) => Outcome::DONE,
            Ok(_) => Outcome::of(UCS_ERR_NO_RESOURCE),
            Err(fault) => Outcome::of(worker.explain(self.peer.get(), fault)),
        }
    }

    /// Starts an operation of our own. `then` is told how it ends, which may be at once.
    #[inline]
    pub fn start_own(
        &self,
        at_close: AtClose,
        start: impl Start,
        then: impl FnOnce(&Self, Status) + 'static,
    ) -> Result {
        let request = self.worker().own_request();
        let started = self.start(request, at_close, start);
        if started == Ok(true) {
            let this = self.shared();
            request.add_epilogue(move |_, ending| then(&this, ending.status));
        } else {
            self.worker().finish(request, Ending::of(UCS_OK));
            then(self, started.err().unwrap_or(UCS_OK));
        }
        started.map(drop)
    }

    /// Returns whether it is pending, and so will end the request.
    #[inline]
    pub fn start(&self, request: Request, at_close: AtClose, start: impl Start) -> Result<bool> {
        let Some(peer) = self.open_peer() else {
            if let State::Failed(status) = self.state.get() {
                return Err(status);
            }
            self.backlog.borrow_mut().push((request, at_close, Box::new(start)));
            return Ok(true);
        };
        let worker = self.worker();
        let posted = start(&mut worker.raw(), peer, request.post())
            .map_err(|fault| worker.explain(Some(peer), fault))?;
        let Posted::Pending(op) = posted else { return Ok(false) };
        let (slot, this) = (self.pending.borrow_mut().insert((op, at_close)), self.shared());
        request.add_epilogue(move |worker, _| {
            drop(start);
            this.pending.borrow_mut().remove(slot);
            if this.closing.get().is_some() {
                worker.settle_soon(this);
            }
        });
        Ok(true)
    }
}
