//! Ordered byte streams that stand in for `TcpListener` and `TcpStream`, on any link.
//!
//! ```
//! # fn main() -> std::io::Result<()> {
//! use std::io::{Read, Write};
//! use weftline::SharedEndpoint;
//! use weftline::stream::{Listener, Stream};
//!
//! let (server, client) = (SharedEndpoint::open()?, SharedEndpoint::open()?);
//! let listener = Listener::new(&server, 80)?;
//!
//! let mut stream = Stream::open(&client, client.peer(&server.address()), 80)?;
//! stream.write_all(b"hello")?;
//! stream.shutdown(std::net::Shutdown::Write)?;
//!
//! let mut text = String::new();
//! listener.accept()?.read_to_string(&mut text)?;
//! assert_eq!(text, "hello");
//! # Ok(())
//! # }
//! ```

mod device;
mod listener;
mod traits;

use std::io;
use std::net::{Shutdown, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

pub use listener::Listener;
use weftline_link::{Answer, Span};
use weftline_proto::{Envelope, Peer};
use weftline_trace::Op;
use weftline_trace::hook::Call;

use crate::error::{Error, Result};
use crate::finished::spent;
use crate::services::messages::Kind;
pub use crate::services::streams::{BACKLOG, WINDOW_BYTES};
use crate::services::streams::{BRIEF_BYTES, READING, WRITING, Written};
use crate::services::{Tables, topics};
use crate::shared::{SharedEndpoint, Wait, Watch};
use crate::traced::{Moved, end};
use crate::worker::{Guard, State};

/// A write waits this many times as long for room in a ring as a read does for a message in one. It
/// then leaves a copy with the engine, which costs far more.
const RING_PATIENCE: u32 = 16;

/// One end of a stream. Like a `TcpStream`, it may be read and written at once through references or
/// clones, and closes when the last is dropped. What was written is still delivered then.
#[derive(Clone)]
pub struct Stream(Arc<End>);

struct End {
    id: u64,
    peer: Peer,
    read_timeout: Timeout,
    write_timeout: Timeout,
    endpoint: SharedEndpoint,
}

/// Nanoseconds, or zero for none.
#[derive(Default)]
struct Timeout(AtomicU64);

impl Timeout {
    #[inline(always)]
    fn get(&self) -> Option<Duration> {
        Some(self.0.load(Relaxed)).filter(|&nanos| nanos != 0).map(Duration::from_nanos)
    }

    fn set(&self, timeout: Option<Duration>) -> io::Result<()> {
        if timeout == Some(Duration::ZERO) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a stream's timeout cannot be zero"));
        }
        self.0.store(timeout.map_or(0, |timeout| timeout.as_nanos().try_into().unwrap_or(u64::MAX)), Relaxed);
        Ok(())
    }
}

impl Stream {
    fn new(endpoint: &SharedEndpoint, id: u64, peer: Peer) -> Self {
        let (read_timeout, write_timeout) = Default::default();
        Self(Arc::new(End { id, peer, read_timeout, write_timeout, endpoint: endpoint.clone() }))
    }

    /// Opens a stream to the [`Listener`] at a port of `peer`. Any number share one channel.
    ///
    /// # Errors
    /// [`Error::NotListening`] if there is none, and [`Error::Overloaded`] if its [`BACKLOG`] is full.
    pub fn open(endpoint: &SharedEndpoint, peer: Peer, port: u16) -> Result<Self> {
        Self::start_open(endpoint, peer, port).wait()
    }

    /// As [`Stream::open`], as a future.
    pub fn start_open(endpoint: &SharedEndpoint, peer: Peer, port: u16) -> Watch<Self> {
        let opened = endpoint.lock().and_then(|mut guard| guard.services().open_stream(peer, port));
        match opened.map(|id| Self::new(endpoint, id, peer)) {
            Ok(stream) => {
                let (id, mut stream) = (stream.0.id, Some(stream));
                Watch::new(endpoint, topics::writable(id), move |state| match stream {
                    Some(_) => state.services().opened(id)?.map(|()| stream.take()).transpose(),
                    None => Some(Err(spent())),
                })
            }
            Err(error) => Watch::failed(endpoint, error),
        }
    }

    /// Opens a stream to the listener that is [bound](Listener::bind) to `host:port`, from a new endpoint.
    /// On one host it runs through shared memory. For many streams, share an endpoint and use
    /// [`SharedEndpoint::connect`] and [`Stream::open`] with port 0.
    pub fn connect(to: impl ToSocketAddrs) -> Result<Self> {
        let endpoint = SharedEndpoint::open()?;
        Self::open(&endpoint, endpoint.connect(to, None).wait()?, 0)
    }

    /// The endpoint that it runs on.
    pub fn endpoint(&self) -> &SharedEndpoint {
        &self.0.endpoint
    }

    /// Who is at the other end.
    pub fn peer(&self) -> Peer {
        self.0.peer
    }

    /// Limits each later blocking read, which then fails as `TimedOut` and loses nothing.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.0.read_timeout.set(timeout)
    }

    /// Limits each later blocking write and flush. A write that times out has written nothing.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.0.write_timeout.set(timeout)
    }

    /// What [`Stream::set_read_timeout`] set.
    pub fn read_timeout(&self) -> Option<Duration> {
        self.0.read_timeout.get()
    }

    /// What [`Stream::set_write_timeout`] set.
    pub fn write_timeout(&self) -> Option<Duration> {
        self.0.write_timeout.get()
    }

    /// Ends one direction, or both. After `Write` the peer reads what was written, and then the end.
    /// After `Read` our reads give the end, and the peer's writes fail.
    pub fn shutdown(&self, how: Shutdown) -> Result<()> {
        let sides = match how {
            Shutdown::Read => READING,
            Shutdown::Write => WRITING,
            Shutdown::Both => READING | WRITING,
        };
        self.0.endpoint.this_thread().lock_open()?.services().shut_stream(self.0.id, sides);
        Ok(())
    }

    /// How many bytes have come and not been read.
    pub fn unread(&self) -> usize {
        self.0.endpoint.try_lock().map_or(0, |mut guard| guard.services().stream(self.0.id).unread.len())
    }

    /// Reads at least one byte, or none at the end, waiting for at most `timeout`, which may be zero.
    #[inline]
    pub fn read_for(&self, room: &mut [u8], timeout: Option<Duration>) -> Result<usize> {
        let call = self.enter_call(Op::Read, room.len());
        end(call, self.read_untraced(room, timeout).map(Moved)).map(|moved| moved.0)
    }

    #[inline(always)]
    fn enter_call(&self, op: Op, len: usize) -> Option<Call<4>> {
        self.0.endpoint.worker().enter_call(op, [0, self.0.peer.index().into(), len as u64, 0])
    }

    #[inline(always)]
    fn read_untraced(&self, room: &mut [u8], timeout: Option<Duration>) -> Result<usize> {
        let (mut guard, id) = (self.0.endpoint.lock()?, self.0.id);
        match self.read_from_link(&mut guard, room, timeout != Some(Duration::ZERO)) {
            0 => guard
                .wait(topics::readable(id), timeout, |state| state.services().read_stream(id, room))
                .ok_or_else(Error::timed_out)?,
            len => Ok(len),
        }
    }

    /// Copies messages straight from the link, for as long as this stream's come next and there is room.
    #[inline(always)]
    fn read_from_link(&self, guard: &mut Guard<'_>, room: &mut [u8], patient: bool) -> usize {
        let End { id, peer, .. } = *self.0;
        guard.services().end_bursts();
        let mut done = 0;
        while done < room.len() && guard.services().stream(id).reads_direct() {
            let rest = &mut room[done..];
            let taken = guard.intercept(
                (patient && done == 0).then_some(Answer::PLAIN),
                #[inline(always)]
                |tables: &mut Tables, envelope: Envelope, bytes: Span<'_>| {
                    let is_next = (envelope.peer, envelope.tag) == (peer, Kind::Data.tag(id))
                        && tables.lines.is_empty();
                    is_next.then(|| tables.streams.read_direct(id, bytes, rest))?
                },
            );
            let Some(len) = taken else { break };
            done += len;
        }
        let mut services = guard.services();
        services.note_read(id, done);
        if done > 0 && !services.stream(id).unread.is_empty() {
            // Another reader may wait for what did not fit.
            services.core.wake(topics::readable(id));
        }
        done
    }

    /// Writes at least one byte, waiting for at most `timeout`, which may be zero, for the peer to read.
    #[inline]
    pub fn write_for(&self, bytes: &[u8], timeout: Option<Duration>) -> Result<usize> {
        let call = self.enter_call(Op::Write, bytes.len());
        end(call, self.write_untraced(bytes, timeout).map(Moved)).map(|moved| moved.0)
    }

    #[inline(always)]
    fn write_untraced(&self, bytes: &[u8], timeout: Option<Duration>) -> Result<usize> {
        let mut guard = self.0.endpoint.lock()?;
        if let len @ 1.. = guard.lend_to_stream(self.0.id, bytes) {
            return Ok(len);
        }
        match guard.services().write_stream(self.0.id, bytes, true)? {
            Written::Bytes(len) if len <= BRIEF_BYTES => Ok(len),
            written => self.write_slowly(guard, written, bytes, timeout),
        }
    }

    #[inline(never)]
    fn write_slowly(
        &self,
        mut guard: Guard<'_>,
        mut written: Written,
        bytes: &[u8],
        timeout: Option<Duration>,
    ) -> Result<usize> {
        let id = self.0.id;
        let mut tries = if timeout == Some(Duration::ZERO) { 0 } else { guard.spins() * RING_PATIENCE };
        while let (Written::RingFull, 1..) = (&written, tries) {
            tries -= 1;
            std::hint::spin_loop();
            guard.help();
            let picky = !guard.is_wanted();
            written = guard.services().write_stream(id, bytes, picky)?;
        }
        if let Written::Bytes(len) = written {
            guard.poll_between_writes(id);
            return Ok(len);
        }
        guard
            .wait(topics::writable(id), timeout, |state| try_write(state, id, bytes))
            .ok_or_else(Error::timed_out)?
    }

    /// Waits for at most `timeout` until what was written would arrive even if this process called
    /// `exit`. Writes are sent without it.
    pub fn flush_for(&self, timeout: Option<Duration>) -> Result<()> {
        let id = self.0.id;
        let flushed = self
            .0
            .endpoint
            .lock()?
            .wait(topics::writable(id), timeout, |state| state.services().flush_stream(id));
        flushed.ok_or_else(Error::timed_out)?
    }

    /// As [`Stream::read_for`], for any executor.
    pub fn poll_read(&self, context: &mut Context<'_>, room: &mut [u8]) -> Poll<Result<usize>> {
        let call = self.enter_call(Op::Read, room.len());
        let (mut guard, id) = (self.0.endpoint.lock()?, self.0.id);
        let read = match self.read_from_link(&mut guard, room, false) {
            0 => guard.poll(topics::readable(id), context, |state| state.services().read_stream(id, room)),
            len => Some(Ok(len)),
        };
        drop(guard);
        end_poll(call, read)
    }

    /// As [`Stream::write_for`], for any executor.
    pub fn poll_write(&self, context: &mut Context<'_>, bytes: &[u8]) -> Poll<Result<usize>> {
        let call = self.enter_call(Op::Write, bytes.len());
        let (mut guard, id) = (self.0.endpoint.lock()?, self.0.id);
        let written = match guard.lend_to_stream(id, bytes) {
            0 => guard.poll(topics::writable(id), context, |state| try_write(state, id, bytes)),
            len => Some(Ok(len)),
        };
        drop(guard);
        end_poll(call, written)
    }

    /// As [`Stream::flush_for`], for any executor.
    pub fn poll_flush(&self, context: &mut Context<'_>) -> Poll<Result<()>> {
        let id = self.0.id;
        self.0
            .endpoint
            .lock()?
            .poll(topics::writable(id), context, |state| state.services().flush_stream(id))
            .map_or(Poll::Pending, Poll::Ready)
    }
}

#[inline(always)]
fn end_poll(call: Option<Call<4>>, outcome: Option<Result<usize>>) -> Poll<Result<usize>> {
    let outcome = end(call, outcome.map(|len| len.map(Moved)));
    outcome.map_or(Poll::Pending, |moved| Poll::Ready(moved.map(|moved| moved.0)))
}

fn try_write(state: &mut State, id: u64, bytes: &[u8]) -> Option<Result<usize>> {
    match state.services().write_stream(id, bytes, false) {
        Ok(Written::Bytes(len)) => Some(Ok(len)),
        Ok(Written::Blocked | Written::RingFull) => None,
        Err(error) => Some(Err(error)),
    }
}

impl Drop for End {
    fn drop(&mut self) {
        if let Some(mut guard) = self.endpoint.try_lock() {
            guard.services().drop_stream(self.id);
        }
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "stream with {:?}", self.0.peer)
    }
}
