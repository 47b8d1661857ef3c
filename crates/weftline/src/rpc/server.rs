//! Serving calls.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use weftline_link::{Answer, Span};
use weftline_proto::{Envelope, Peer};
use weftline_trace::hook::{self, Origin};
use weftline_trace::{Op, is_on};

use super::message::Message;
use crate::buffer::{Buffer, aside};
use crate::error::{Error, Result};
use crate::header::Header;
use crate::services::contents::{Carried, MAX_HEADER, Outgoing, Shape, check_header};
use crate::services::messages::{Kind, post};
use crate::services::{Arrived, HANDLER, Tables, topics};
use crate::shared::{OnDrop, Pending, SharedEndpoint, Watch};
use crate::worker::{Guard, State};

/// Takes the calls to one port of an endpoint. Any number of threads and tasks may take them at once,
/// and each request goes to one.
#[derive(Debug)]
pub struct Server {
    port: u16,
    /// Written under the lock. Once it is set, the port may be another server's.
    closed: Arc<AtomicBool>,
    endpoint: SharedEndpoint,
}

#[inline]
fn next(state: &mut State, port: u16, closed: &AtomicBool) -> Option<Result<Arrived>> {
    if closed.load(Relaxed) { Some(Err(Error::Closed)) } else { state.services().next_request(port) }
}

impl Server {
    /// Starts taking calls at a port. Ports are the endpoint's own, and apart from those of streams.
    pub fn new(endpoint: &SharedEndpoint, port: u16) -> Result<Self> {
        endpoint.lock()?.services().start_serving(port)?;
        Ok(Self { port, closed: Arc::default(), endpoint: endpoint.clone() })
    }

    /// Waits for the next request.
    ///
    /// # Errors
    /// [`Error::Closed`] once this or its endpoint has been closed.
    #[inline(always)]
    pub fn recv(&self) -> Result<Request> {
        self.recv_for(None)
    }

    /// Waits for the next request for at most `timeout`, which may be zero.
    #[inline(always)]
    pub fn recv_for(&self, timeout: Option<Duration>) -> Result<Request> {
        // Counted first, since a locked instruction would stall once the request has come.
        let (endpoint, port) = (self.endpoint.clone(), self.port);
        let mut guard = self.endpoint.lock()?;
        let (_, tables) = guard.state().with_service::<Tables>();
        tables.calls.file_awaited();
        if !(self.closed.load(Relaxed) || is_on()) && tables.calls.is_idle(port) && tables.lines.is_empty() {
            let taken = guard.intercept(
                (timeout != Some(Duration::ZERO)).then_some(Answer::PLAIN),
                #[inline(always)]
                |tables: &mut Tables, envelope: Envelope, bytes: Span<'_>| {
                    let (shape, id) = (Shape::decode(envelope.data?), Kind::Call.id_in(envelope.tag)?);
                    (shape.port == port && !shape.apart).then(|| {
                        tables.calls.note_awaited(envelope.peer, id);
                        (envelope.peer, id, shape, Carried::new(shape, bytes))
                    })
                },
            );
            if let Some((peer, id, shape, carried)) = taken {
                drop(guard);
                let deadline = shape.timeout().map(|timeout| Instant::now() + timeout);
                let message = Message::whole(carried);
                return Ok(Request {
                    message,
                    peer,
                    id,
                    one_way: false,
                    answered: false,
                    deadline,
                    serving: None,
                    endpoint,
                });
            }
        }
        aside(self.await_request(guard, timeout))
    }

    #[inline(never)]
    fn await_request(&self, mut guard: Guard<'_>, timeout: Option<Duration>) -> Result<Request> {
        let arrived =
            guard.wait(topics::requests(self.port), timeout, |state| next(state, self.port, &self.closed));
        drop(guard);
        Ok(Request::new(arrived.ok_or_else(Error::timed_out)??, &self.endpoint))
    }

    /// The next request, as a future.
    pub fn start_recv(&self) -> Watch<Request> {
        let (endpoint, port, closed) = (self.endpoint.clone(), self.port, self.closed.clone());
        Watch::new(&self.endpoint, topics::requests(port), move |state| {
            Some(next(state, port, &closed)?.map(|arrived| Request::new(arrived, &endpoint)))
        })
    }

    /// Runs `handler` for each request, on this many threads, until the server is closed. The calling
    /// thread is one of them. A handler that panics fails only its own call.
    pub fn serve(&self, threads: usize, handler: impl Fn(Request) + Sync) {
        let work = || {
            while let Ok(request) = self.recv() {
                // The panic has been reported, and the request answered as it was dropped.
                let _ = catch_unwind(AssertUnwindSafe(|| handler(request)));
            }
        };
        std::thread::scope(|scope| {
            (1..threads).for_each(|_| _ = scope.spawn(work));
            work();
        });
    }

    /// Stops taking calls, as dropping it does. Those that wait fail as [`Error::NotListening`]; requests
    /// that have been taken can still be answered.
    pub fn close(&self) {
        if let Some(mut guard) = self.endpoint.try_lock()
            && !self.closed.swap(true, Relaxed)
        {
            guard.services().stop_serving(self.port);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.close();
    }
}

/// A call to be answered, at any time and from any thread. It is also the [`Message`] that came.
///
/// Dropping it unanswered fails the call. An answer to a one-way or a cancelled call goes nowhere.
pub struct Request {
    message: Message,
    peer: Peer,
    id: u64,
    one_way: bool,
    answered: bool,
    deadline: Option<Instant>,
    serving: Option<Box<Serving>>,
    endpoint: SharedEndpoint,
}

/// The work on a request, for a trace. It lasts until this is dropped.
struct Serving(Origin, [u64; 3]);

impl Drop for Serving {
    fn drop(&mut self) {
        hook::record(Op::Serve, self.0, hook::now(), self.1);
    }
}

impl Request {
    fn new(
        Arrived { peer, id, one_way, shape, deadline, contents, .. }: Arrived,
        endpoint: &SharedEndpoint,
    ) -> Self {
        let message = Message::new(contents, endpoint, shape.timeout());
        let values = [endpoint.worker().name, peer.index().into(), shape.port.into()];
        let serving = is_on().then(|| Serving(Origin::now(), values).into());
        Self { message, peer, id, one_way, answered: one_way, deadline, serving, endpoint: endpoint.clone() }
    }

    /// Who called.
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// Whether the caller wants no reply.
    pub fn is_one_way(&self) -> bool {
        self.one_way
    }

    /// When the caller gives up: its time limit, counted from the request's arrival.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Whether the caller has given up or gone. A one-way call is never cancelled.
    pub fn is_cancelled(&self) -> bool {
        !self.one_way
            && self
                .endpoint
                .try_lock()
                .is_none_or(|mut guard| !guard.services().is_awaited(self.peer, self.id))
    }

    /// Ends when [`Request::is_cancelled`] becomes true.
    pub fn cancelled(&self) -> Watch<()> {
        let (peer, id, one_way) = (self.peer, self.id, self.one_way);
        let look =
            move |state: &mut State| (!one_way && !state.services().is_awaited(peer, id)).then_some(Ok(()));
        Watch::new(&self.endpoint, topics::CANCELLATIONS, look)
    }

    /// Answers with a header alone. It never waits.
    #[inline(always)]
    pub fn reply(self, header: &[u8]) -> Result<()> {
        // Taken apart, since a copy of the whole would hold the reply up.
        let this = ManuallyDrop::new(self);
        if this.answered || header.len() > MAX_HEADER {
            drop(aside(ManuallyDrop::into_inner(this)));
            return check_header(header);
        }
        // SAFETY: the request is not dropped, so these are the only copies.
        let (endpoint, _heap, _serving) = unsafe {
            (ptr::read(&this.endpoint), ptr::read(&this.message).into_heap(), ptr::read(&this.serving))
        };
        answer(&endpoint, this.peer, Kind::Reply.header(this.id), header)
    }

    /// Answers with a header and a body, and never waits. The future ends when the caller has read the
    /// body or dropped it, and hands the buffer back; dropping the future does not cancel anything.
    /// At the call's [deadline](Request::deadline) it ends as [`Error::Cancelled`], whatever the caller does.
    pub fn reply_with(mut self, header: &[u8], body: impl Into<Buffer>) -> Pending {
        let body = body.into();
        if let outcome @ (Err(_) | Ok(true)) = check_header(header).map(|()| self.answered) {
            return Pending::over(body, outcome.map(|_| None));
        }
        let mut guard = match self.endpoint.lock() {
            Ok(guard) => guard,
            Err(error) => return Pending::over(body, Err(error)),
        };
        let (mut services, to) = (guard.services(), (self.peer, Kind::Reply, self.id));
        let posted = services.post_message(to, Shape::default(), header, Outgoing::Owned(body));
        services.end_burst_of_replies();
        self.answered = !matches!(posted, Err((_, Err(_))));
        match posted {
            Ok(request) => {
                self.deadline.into_iter().for_each(|deadline| guard.set_deadline(request, deadline));
                Pending::new(guard, request, OnDrop::GoOn)
            }
            Err((body, sent)) => Pending::over(body, sent.map(|()| None)),
        }
    }

    /// Fails the call: the caller gets [`Error::CallFailed`], with as much of `reason` as a header holds.
    pub fn fail(mut self, reason: &str) -> Result<()> {
        self.answer_with_failure(reason)
    }

    #[cold]
    fn answer_with_failure(&mut self, reason: &str) -> Result<()> {
        let reason = &reason[..reason.floor_char_boundary(MAX_HEADER)];
        if std::mem::replace(&mut self.answered, true) {
            return Ok(());
        }
        answer(&self.endpoint, self.peer, Kind::Fail.header(self.id).data(HANDLER), reason.as_bytes())
    }
}

#[inline(always)]
fn answer(endpoint: &SharedEndpoint, to: Peer, label: Header, bytes: &[u8]) -> Result<()> {
    let mut guard = endpoint.lock()?;
    let mut services = guard.services();
    post(services.core, to, label, bytes).map_err(|fault| services.core.explain(to, fault))?;
    services.end_burst_of_replies();
    Ok(())
}

impl Deref for Request {
    type Target = Message;

    #[inline]
    fn deref(&self) -> &Message {
        &self.message
    }
}

impl DerefMut for Request {
    #[inline]
    fn deref_mut(&mut self) -> &mut Message {
        &mut self.message
    }
}

impl Drop for Request {
    #[inline]
    fn drop(&mut self) {
        if !self.answered {
            // If that fails, the caller has gone.
            let _ = self.answer_with_failure("the server dropped the request without an answer");
        }
    }
}

impl std::fmt::Debug for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "request from {:?} with a {:?}", self.peer, self.message)
    }
}
