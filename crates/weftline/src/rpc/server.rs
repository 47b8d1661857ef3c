//! Serving calls.

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use weftline_link::Span;

use super::message::{Outgoing, Shape, check_header};
use super::requests::{Arrived, HANDLER};
use super::{MAX_HEADER, Message};
use crate::shared::parcel::Kind;
use crate::shared::{Guard, OnDrop, State, Topic};
use crate::{Buffer, Envelope, Error, Peer, Pending, Result, SharedEndpoint, Watch};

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
fn next(
    state: &mut State,
    endpoint: &SharedEndpoint,
    port: u16,
    closed: &AtomicBool,
) -> Option<Result<Request>> {
    if closed.load(Relaxed) {
        return Some(Err(Error::Closed));
    }
    Some(state.next_request(port)?.map(|Arrived { peer, id, one_way, shape, deadline, contents }| Request {
        message: contents.hand_out(endpoint, shape.timeout()),
        peer,
        id,
        one_way,
        answered: one_way,
        deadline,
        endpoint: endpoint.clone(),
    }))
}

impl Server {
    /// Starts taking calls at a port. Ports are the endpoint's own, and apart from those of streams.
    pub fn new(endpoint: &SharedEndpoint, port: u16) -> Result<Self> {
        endpoint.lock().start_serving(port)?;
        Ok(Self { port, closed: Arc::default(), endpoint: endpoint.clone() })
    }

    /// Waits for the next request.
    ///
    /// # Errors
    /// [`Error::Closed`] once this or its endpoint has been closed.
    #[inline]
    pub fn recv(&self) -> Result<Request> {
        self.recv_for(None)
    }

    /// Waits for the next request for at most `timeout`, which may be zero.
    #[inline]
    pub fn recv_for(&self, timeout: Option<Duration>) -> Result<Request> {
        let (endpoint, port) = (self.endpoint.clone(), self.port);
        let mut state = self.endpoint.lock();
        if !self.closed.load(Relaxed) && state.calls.servers.get(&port).is_some_and(|queue| queue.is_empty())
        {
            let taken = state.glance(
                timeout != Some(Duration::ZERO),
                #[inline(always)]
                |envelope: Envelope, bytes: Span<'_>| {
                    let (shape, id) = (Shape::decode(envelope.data?), Kind::Call.id_in(envelope.tag)?);
                    (shape.port == port && !shape.apart)
                        .then(|| (envelope.peer, id, shape, Message::new(shape, bytes)))
                },
            );
            if let Some((peer, id, shape, message)) = taken {
                state.note_awaited(peer, id);
                let deadline = shape.timeout().map(|timeout| Instant::now() + timeout);
                return Ok(Request {
                    message,
                    peer,
                    id,
                    one_way: false,
                    answered: false,
                    deadline,
                    endpoint,
                });
            }
        }
        self.await_request(state, timeout)
    }

    #[inline(never)]
    fn await_request(&self, state: Guard<'_>, timeout: Option<Duration>) -> Result<Request> {
        let look = |state: &mut State| next(state, &self.endpoint, self.port, &self.closed);
        state.wait(Topic::Requests(self.port), timeout, look).ok_or(Error::TimedOut)?
    }

    /// The next request, as a future.
    pub fn start_recv(&self) -> Watch<Request> {
        let (endpoint, port, closed) = (self.endpoint.clone(), self.port, self.closed.clone());
        Watch::new(&self.endpoint, Topic::Requests(port), move |state| next(state, &endpoint, port, &closed))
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
        if let Some(mut state) = self.endpoint.hub().lock_unless_inherited()
            && !self.closed.swap(true, Relaxed)
        {
            state.stop_serving(self.port);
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
    endpoint: SharedEndpoint,
}

impl Request {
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
        !self.one_way && !self.endpoint.lock().is_awaited(self.peer, self.id)
    }

    /// Ends when [`Request::is_cancelled`] becomes true.
    pub fn cancelled(&self) -> Watch<()> {
        let (peer, id, one_way) = (self.peer, self.id, self.one_way);
        let look = move |state: &mut State| (!one_way && !state.is_awaited(peer, id)).then_some(Ok(()));
        Watch::new(&self.endpoint, Topic::Cancellations, look)
    }

    /// Answers with a header alone. It never waits.
    #[inline]
    pub fn reply(mut self, header: &[u8]) -> Result<()> {
        check_header(header)?;
        self.answer(Kind::Reply.header(self.id), header)
    }

    /// Answers with a header and a body, and never waits. The future ends when the caller has read the
    /// body or dropped it, and hands the buffer back; dropping the future does not cancel anything.
    pub fn reply_with(mut self, header: &[u8], body: impl Into<Buffer>) -> Pending {
        let body = body.into();
        if let outcome @ (Err(_) | Ok(true)) = check_header(header).map(|()| self.answered) {
            return Pending::over(body, outcome.map(|_| None));
        }
        let mut state = self.endpoint.lock();
        match state.post_message(
            (self.peer, Kind::Reply, self.id),
            Shape::default(),
            header,
            Outgoing::Owned(body),
        ) {
            Ok(operation) => {
                self.answered = true;
                state.end_burst_of_replies();
                Pending::new(&self.endpoint, state, operation, OnDrop::GoOn)
            }
            Err((body, sent)) => {
                self.answered = sent.is_ok();
                state.end_burst_of_replies();
                Pending::over(body, sent.map(|()| None))
            }
        }
    }

    /// Fails the call: the caller gets [`Error::CallFailed`], with as much of `reason` as a header holds.
    pub fn fail(mut self, reason: &str) -> Result<()> {
        self.answer_with_failure(reason)
    }

    #[cold]
    fn answer_with_failure(&mut self, reason: &str) -> Result<()> {
        let reason = &reason[..reason.floor_char_boundary(MAX_HEADER)];
        self.answer(Kind::Fail.header(self.id).data(HANDLER), reason.as_bytes())
    }

    #[inline(always)]
    fn answer(&mut self, label: crate::Header, bytes: &[u8]) -> Result<()> {
        if std::mem::replace(&mut self.answered, true) {
            return Ok(());
        }
        let mut state = self.endpoint.lock();
        state.post(self.peer, label, bytes).map_err(|fault| state.explain(self.peer, fault))?;
        state.end_burst_of_replies();
        Ok(())
    }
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
        if !self.answered && !self.endpoint.hub().is_inherited() {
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
