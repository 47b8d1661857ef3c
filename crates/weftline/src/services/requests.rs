//! The server's side: requests that have come, until they are taken.

use std::collections::VecDeque;
use std::time::Instant;

use weftline_link::{Link, Span};
use weftline_proto::Peer;

use super::contents::{Contents, Shape};
use super::messages::Kind;
use super::slots::slot_of;
use super::{Calls, Services, topics};
use crate::error::{Error, Result};
use crate::status::What;
use crate::worker::{Detail, Sighting};

/// How many requests may wait at one server. Further calls fail as
/// [`Overloaded`](crate::Error::Overloaded).
pub const BACKLOG: usize = 1 << 16;

/// In a `Fail`: the handler's own reason is in the bytes; no server has the port; its backlog is full.
pub(crate) const HANDLER: u64 = 0;
pub(super) const NOT_LISTENING: u64 = 1;
pub(super) const OVERLOADED: u64 = 2;

/// One-way calls cannot be refused, and their windows keep them below this unless clients are many.
const ONE_WAY_BACKLOG: usize = 16 * BACKLOG;

pub(crate) struct Arrived {
    pub peer: Peer,
    pub id: u64,
    pub one_way: bool,
    pub shape: Shape,
    pub deadline: Option<Instant>,
    pub contents: Contents,
    /// The engine's, when it came.
    pub serial: u64,
}

impl Calls {
    /// Notes that a client awaits this call. Only the next to come files it, so that a reply need not wait for that.
    #[inline(always)]
    pub fn note_awaited(&mut self, peer: Peer, id: u64) {
        self.file_awaited();
        self.last_awaited = Some((peer, id));
    }

    #[inline(always)]
    pub fn file_awaited(&mut self) {
        let Some((peer, id)) = self.last_awaited.take() else { return };
        match self.awaited.get_mut(&peer).and_then(|slots| slots.get_mut(slot_of(id))) {
            Some(slot) => *slot = id,
            None => self.add_slot(peer, id),
        }
    }

    #[cold]
    fn add_slot(&mut self, peer: Peer, id: u64) {
        let slots = self.awaited.entry(peer).or_default();
        slots.resize(slot_of(id), 0);
        slots.push(id);
    }

    pub(super) fn untaken(&self) -> impl Iterator<Item = Sighting> {
        let wanted = |it: &Arrived| (What::Request, Some(it.peer), Detail::Port(it.shape.port));
        self.servers
            .values()
            .flatten()
            .map(move |request| Sighting::new(wanted(request), request.serial, None))
    }

    /// Whether a port has a server, for which no request waits.
    #[inline(always)]
    pub fn is_idle(&self, port: u16) -> bool {
        self.servers.get(&port).is_some_and(VecDeque::is_empty)
    }
}

impl Services<'_> {
    pub fn start_serving(&mut self, port: u16) -> Result<()> {
        self.core.check_open()?;
        let taken = |_| Error::Invalid(format!("port {port} of this endpoint has a server already"));
        self.calls.servers.try_insert(port, VecDeque::new()).map(|_| ()).map_err(taken)
    }

    pub fn stop_serving(&mut self, port: u16) {
        self.calls
            .servers
            .remove(&port)
            .into_iter()
            .flatten()
            .for_each(|request| self.refuse(request, NOT_LISTENING));
        self.core.wake(topics::requests(port));
    }

    pub fn is_awaited(&mut self, peer: Peer, id: u64) -> bool {
        self.calls.file_awaited();
        self.calls.awaited.get(&peer).and_then(|slots| slots.get(slot_of(id))) == Some(&id)
    }

    pub fn on_cancel(&mut self, peer: Peer, id: u64) {
        if self.is_awaited(peer, id) {
            self.calls.awaited.entry(peer).or_default()[slot_of(id)] = 0;
            self.core.wake(topics::CANCELLATIONS);
        }
    }

    #[inline]
    pub fn on_request(&mut self, peer: Peer, kind: Kind, id: u64, data: u64, bytes: Span<'_>) {
        let (shape, one_way) = (Shape::decode(data), kind == Kind::OneWay);
        let Some(contents) = self.unpack(peer, kind.tag(id), shape, bytes) else {
            return self.give_receipt(peer, shape);
        };
        let deadline = shape.timeout().map(|timeout| Instant::now() + timeout);
        let serial = self.core.engine.requests().next_serial();
        let request = Arrived { peer, id, one_way, shape, deadline, contents, serial };
        let most = if one_way { ONE_WAY_BACKLOG } else { BACKLOG };
        match self.calls.servers.get_mut(&shape.port) {
            None => self.refuse(request, NOT_LISTENING),
            Some(queue) if queue.len() >= most => self.refuse(request, OVERLOADED),
            Some(queue) => {
                queue.push_back(request);
                self.core.wake_for_one(topics::requests(shape.port), queue.len());
                if !one_way {
                    self.calls.note_awaited(peer, id);
                }
            }
        }
    }

    #[cold]
    fn refuse(&mut self, request: Arrived, why: u64) {
        let Arrived { peer, id, one_way, shape, contents, .. } = request;
        contents.discard(self.core);
        self.give_receipt(peer, shape);
        if one_way {
            let why = if why == OVERLOADED { "its server is overloaded" } else { "it has no server" };
            weftline_trace::log_later!(
                WARN,
                "{}: a one-way call to port {} was dropped: {why}",
                self.core.title(peer),
                shape.port
            );
        } else {
            self.tell(peer, Kind::Fail, id, why);
        }
    }

    #[inline]
    fn give_receipt(&mut self, peer: Peer, shape: Shape) {
        if shape.receipt {
            self.tell(peer, Kind::Receipt, 0, shape.port.into());
        }
    }

    /// Sends the replies that a link holds back, unless requests wait whose replies could join them.
    #[inline(always)]
    pub fn end_burst_of_replies(&mut self) {
        if self.core.links.holds_frames() && self.calls.servers.values().all(VecDeque::is_empty) {
            self.core.links.flush();
        }
    }

    /// The oldest request at a port that its client has not given up.
    #[inline]
    pub fn next_request(&mut self, port: u16) -> Option<Result<Arrived>> {
        loop {
            let Some(queue) = self.calls.servers.get_mut(&port) else { return Some(Err(Error::Closed)) };
            let request = queue.pop_front()?;
            self.give_receipt(request.peer, request.shape);
            let is_late = || request.deadline.is_some_and(|deadline| deadline <= Instant::now());
            if request.one_way || (self.is_awaited(request.peer, request.id) && !is_late()) {
                return Some(Ok(request));
            }
            request.contents.discard(self.core);
        }
    }
}
