//! Making calls.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use weftline_link::{Answer, Span};
use weftline_proto::{Envelope, Peer};

use super::message::Message;
use crate::buffer::{Buffer, aside};
use crate::error::{Error, Result, inherited};
use crate::finished::spent;
use crate::lend;
use crate::services::contents::{Carried, Contents, MAX_HEADER, Outgoing, Shape, check_header};
use crate::services::messages::Kind;
use crate::services::{Tables, topics};
use crate::shared::{SharedEndpoint, Wait, limit};
use crate::worker::Guard;

/// Calls the [`Server`](super::Server) at one port of a peer. It holds no state of its own, so make
/// as many as suit; any number of calls may be in flight, from any threads and tasks.
///
/// The server takes one endpoint's calls in the order that they were sent.
#[derive(Clone, Debug)]
pub struct Client {
    endpoint: SharedEndpoint,
    peer: Peer,
    shape: Shape,
    timeout: Option<Duration>,
}

impl Client {
    /// A client with no time limit. Nothing is sent until it is used.
    pub fn new(endpoint: &SharedEndpoint, peer: Peer, port: u16) -> Self {
        Self { endpoint: endpoint.clone(), peer, shape: Shape { port, ..Shape::default() }, timeout: None }
    }

    /// A client each of whose calls is cancelled after this long, and fails as [`Error::TimedOut`]. The
    /// server is told the [deadline](super::Request::deadline), if it is less than an hour away.
    #[must_use]
    pub fn with_timeout(&self, timeout: Option<Duration>) -> Self {
        let micros = timeout.and_then(|timeout| u32::try_from(timeout.as_nanos().div_ceil(1000).max(1)).ok());
        Self { shape: Shape { micros: micros.unwrap_or(0), ..self.shape }, timeout, ..self.clone() }
    }

    /// Whom it calls.
    pub fn peer(&self) -> Peer {
        self.peer
    }

    #[inline(always)]
    fn deadline(&self) -> Option<Instant> {
        self.timeout.and_then(|timeout| Instant::now().checked_add(timeout))
    }

    /// Makes a call, and waits for its reply. It has let go of `body` when it returns.
    ///
    /// # Errors
    /// After [`Error::NotListening`] and [`Error::Overloaded`] the server has not seen the request. After
    /// [`Error::TimedOut`] and [`Error::PeerFailed`] it may have. It never sees one twice.
    #[inline(always)]
    pub fn call(&self, header: &[u8], body: &[u8]) -> Result<Message> {
        if header.len() + body.len() > MAX_HEADER || weftline_trace::is_on() {
            return aside(self.lending(Kind::Call, header, body));
        }
        let (mut guard, peer) = (self.endpoint.lock()?, self.peer);
        let mut services = guard.services();
        let id = services.next_call_id()?;
        let posted = services.post_together((peer, Kind::Call, id), self.shape, header, body.into());
        posted.map_err(|fault| services.core.explain(peer, fault))?;
        // Most replies come before the call would even be worth noting.
        let reply = guard.intercept(
            Some(Answer::REPLY),
            #[inline(always)]
            |tables: &mut Tables, envelope: Envelope, bytes: Span<'_>| {
                let shape = Shape::decode(envelope.data.unwrap_or(0));
                let is_ours = (envelope.peer, envelope.tag) == (peer, Kind::Reply.tag(id)) && !shape.apart;
                (is_ours && tables.lines.is_empty()).then(|| Carried::new(shape, bytes))
            },
        );
        match reply {
            Some(reply) => Ok(Message::whole(reply)),
            None => aside(self.await_reply(guard, id)),
        }
    }

    #[inline(never)]
    fn await_reply(&self, mut guard: Guard<'_>, id: u64) -> Result<Message> {
        guard.services().add_call((self.peer, Kind::Call, id), self.shape, self.deadline());
        let over = guard.wait(topics::call(id), None, |state| state.take_call(id));
        drop(guard);
        Ok(Message::new(over.ok_or_else(Error::timed_out)?.0?, &self.endpoint, self.timeout))
    }

    #[inline(never)]
    fn lending(&self, kind: Kind, header: &[u8], body: &[u8]) -> Result<Message> {
        // SAFETY: the call is over or abandoned when it is dropped, which is before this returns.
        self.start(kind, header, Outgoing::Lent(unsafe { lend::span(body) })).wait()
    }

    /// Starts a call.
    pub fn start_call(&self, header: &[u8], body: impl Into<Buffer>) -> Call {
        self.start(Kind::Call, header, Outgoing::Owned(body.into()))
    }

    /// Makes a one-way call, which has no reply. It waits only for room in the
    /// [window](super::ONE_WAY_WINDOW), and for the server to take a long body. If the port has no server,
    /// the call is dropped there.
    pub fn notify(&self, header: &[u8], body: &[u8]) -> Result<()> {
        self.lending(Kind::OneWay, header, body).map(|_| ())
    }

    /// Starts a one-way call. It ends, with an empty message, when [`Client::notify`] would return.
    pub fn start_notify(&self, header: &[u8], body: impl Into<Buffer>) -> Call {
        self.start(Kind::OneWay, header, Outgoing::Owned(body.into()))
    }

    fn start(&self, kind: Kind, header: &[u8], body: Outgoing) -> Call {
        // Made first, so that it is dropped last, however this ends.
        let mut call =
            Call { stage: None, body: None, timeout: self.timeout, endpoint: self.endpoint.clone() };
        let begun = check_header(header).and_then(|()| self.endpoint.lock());
        match begun.and_then(|mut guard| Ok((guard.services().next_call_id()?, guard))) {
            Ok((id, mut guard)) => {
                call.stage = Some(Ok(id));
                guard.services().add_call((self.peer, kind, id), self.shape, self.deadline());
                guard.services().send_call(id, header, body);
            }
            Err(error) => {
                call.stage = Some(Err(error));
                call.body = if let Outgoing::Owned(body) = body { Some(body.handed_back()) } else { None };
            }
        }
        call
    }
}

/// A call in flight, and the future of its reply.
///
/// Dropping it cancels the call, and frees its body at once. A server that has not yet taken the
/// request never sees it; one that has finds it [cancelled](super::Request::is_cancelled).
#[must_use = "dropping it cancels the call"]
pub struct Call {
    /// Its id, or why it never started. `None` once the outcome has been taken.
    stage: Option<Result<u64>>,
    body: Option<Buffer>,
    timeout: Option<Duration>,
    endpoint: SharedEndpoint,
}

type Over = (Result<Contents>, Buffer);

impl Call {
    /// Ends it now, as [`Error::Cancelled`] unless its outcome is known already.
    pub fn cancel(&self) {
        if let (&Some(Ok(id)), Some(mut guard)) = (&self.stage, self.endpoint.try_lock()) {
            guard.services().fail_call(id, Error::Cancelled);
        }
    }

    /// Hands back the request's body, cancelling the call if it is still going on.
    pub fn into_body(mut self) -> Buffer {
        self.give_up();
        self.body.take().unwrap_or(Buffer::NONE)
    }

    fn give_up(&mut self) {
        let Some(Ok(id)) = self.stage.take() else { return };
        let Some(mut guard) = self.endpoint.try_lock() else { return };
        guard.services().fail_call(id, Error::Cancelled);
        if let Some((outcome, body)) = guard.state().take_call(id) {
            if let Ok(reply) = outcome {
                reply.discard(&mut guard.state().core);
            }
            self.body = Some(body);
        }
    }

    #[inline]
    fn finish(&mut self, wait: impl FnOnce(&mut Guard<'_>, u64) -> Option<Over>) -> Option<Result<Message>> {
        let Some(Ok(id)) = self.stage else {
            return Some(Err(self.stage.take().and_then(Result::err).unwrap_or_else(spent)));
        };
        let Some(mut guard) = self.endpoint.try_lock() else { return Some(Err(inherited())) };
        let (outcome, body) = wait(&mut guard, id)?;
        (self.stage, self.body) = (None, Some(body));
        drop(guard);
        Some(outcome.map(|reply| Message::new(reply, &self.endpoint, self.timeout)))
    }
}

impl Future for Call {
    type Output = Result<Message>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<Message>> {
        let polled =
            self.finish(|guard, id| guard.poll(topics::call(id), context, |state| state.take_call(id)));
        polled.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Wait for Call {
    fn wait_for(&mut self, timeout: Duration) -> Option<Result<Message>> {
        self.finish(|guard, id| guard.wait(topics::call(id), limit(timeout), |state| state.take_call(id)))
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.give_up();
    }
}

impl std::fmt::Debug for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Call").finish_non_exhaustive()
    }
}
