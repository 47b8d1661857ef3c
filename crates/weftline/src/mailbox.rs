//! The raw layer for many threads: each waits for its own operation, or takes the next from a queue.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::endpoint::CANCEL_GRACE;
use crate::raw::{Bytes, Completion, Kind, OpId, Post, Posted, Raw, Registration};
use crate::runtime::{Core, Shared};
use crate::{Endpoint, Envelope, Error, Fault, Key, Peer, Piece, Result, lend};

/// The labels of completions that a ticket is waiting for, and of those for the queue.
const TICKETED: u32 = 1;
const QUEUED: u32 = 2;

/// Shares an endpoint's [raw](crate::raw) layer between threads, and takes all its completions.
pub struct Mailbox {
    endpoint: Mutex<Option<Endpoint>>,
    /// These three change only while the endpoint is held.
    last_serial: AtomicU64,
    sorted: Mutex<Sorted>,
    /// How many ends are in `sorted`, so that a lone caller never locks it.
    held: AtomicUsize,
}

#[derive(Default)]
struct Sorted {
    ticketed: HashMap<u64, Ended>,
    queued: VecDeque<Ended>,
}

/// An operation that is under way. Its memory is in use until [`Mailbox::wait`] has returned anything
/// but [`Error::TimedOut`], or [`Mailbox::give_up`] has returned.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Ticket {
    serial: u64,
    op: OpId,
}

impl Ticket {
    /// Its number in [`Mailbox::ready`].
    pub fn serial(self) -> u64 {
        self.serial
    }
}

/// How an operation ended. [`Mailbox::check`] tells whether it succeeded.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Ended {
    /// As it was queued.
    pub context: u64,
    /// The other side.
    pub peer: Option<Peer>,
    /// A receive's message, if it matched one.
    pub envelope: Option<Envelope>,
    stored: usize,
    fault: Option<Fault>,
}

impl From<Completion> for Ended {
    #[inline(always)]
    fn from(completion: Completion) -> Self {
        let Completion { context, peer, len, fault, kind, .. } = completion;
        let matched = kind == Kind::Receive && fault.is_none_or(|fault| fault == Fault::Truncated);
        Self { context, peer, envelope: Envelope::of(&completion).filter(|_| matched), stored: len, fault }
    }
}

fn closed() -> Error {
    Error::Invalid("the endpoint is closed".into())
}

impl Mailbox {
    /// Takes the endpoint over.
    pub fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint: Some(endpoint).into(),
            last_serial: 0.into(),
            sorted: Mutex::default(),
            held: 0.into(),
        }
    }

    /// Closes the endpoint, which ends every operation.
    pub fn close(&self) -> Result<()> {
        let mut endpoint = self.endpoint.lock().unwrap_or_else(PoisonError::into_inner);
        endpoint.take().map_or(Ok(()), Endpoint::close)
    }

    /// Runs `work`, which must not block, with the endpoint.
    #[inline(always)]
    pub fn with<R>(&self, work: impl FnOnce(&mut Endpoint) -> R) -> Result<R> {
        self.endpoint.lock().unwrap_or_else(PoisonError::into_inner).as_mut().map(work).ok_or_else(closed)
    }

    /// Makes progress until `look` finds something.
    #[inline(always)]
    pub fn wait_until<T>(
        &self,
        timeout: Option<Duration>,
        mut look: impl FnMut(&mut Endpoint) -> Option<T>,
    ) -> Result<T> {
        let mut start = None;
        loop {
            let poll = |endpoint: &mut Endpoint| {
                look(endpoint).or_else(|| {
                    endpoint.progress();
                    look(endpoint)
                })
            };
            if let Some(found) = self.with(poll)? {
                return Ok(found);
            }
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            if timeout.is_some_and(|timeout| waited >= timeout) {
                return Err(Error::TimedOut);
            }
            if waited > Duration::from_micros(100) && self.with(Endpoint::arm)? {
                let mut watched = libc::pollfd { fd: self.descriptor()?, events: libc::POLLIN, revents: 0 };
                // SAFETY: it is one valid entry.
                unsafe { libc::poll(&mut watched, 1, 1) };
            }
        }
    }

    /// See [`Endpoint::descriptor`].
    pub fn descriptor(&self) -> Result<RawFd> {
        self.with(|endpoint| endpoint.descriptor().map(|descriptor| descriptor.as_raw_fd()))?
    }

    /// See [`Endpoint::arm`].
    pub fn arm(&self) -> Result<bool> {
        self.with(|endpoint| {
            self.collect(endpoint, None);
            endpoint.arm() && self.sorted().queued.is_empty()
        })
    }

    fn sorted(&self) -> MutexGuard<'_, Sorted> {
        self.sorted.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn sort<R>(&self, change: impl FnOnce(&mut Sorted) -> R) -> R {
        let mut sorted = self.sorted();
        let result = change(&mut sorted);
        self.held.store(sorted.ticketed.len() + sorted.queued.len(), Relaxed);
        result
    }

    /// Sorts the completions that are ready, up to that of the ticket with this serial.
    #[inline(always)]
    fn collect(&self, endpoint: &mut Endpoint, serial: Option<u64>) -> Option<Ended> {
        while let Some(completion) = endpoint.raw().take() {
            match completion.label {
                TICKETED if Some(completion.context) == serial => return Some(completion.into()),
                TICKETED => {
                    _ = self.sort(|sorted| sorted.ticketed.insert(completion.context, completion.into()))
                }
                _ => self.sort(|sorted| sorted.queued.push_back(completion.into())),
            }
        }
        let serial = serial.filter(|_| self.held.load(Relaxed) > 0)?;
        self.sort(|sorted| sorted.ticketed.remove(&serial))
    }

    #[inline(always)]
    fn post(
        endpoint: &mut Endpoint,
        peer: Option<Peer>,
        post: Post,
        start: impl FnOnce(&mut Raw<'_>, Post) -> Result<Posted, Fault>,
    ) -> Result<Option<OpId>> {
        let posted = start(&mut endpoint.raw(), Post { quiet: false, inject: false, ..post });
        if !endpoint.runtime.has_helper() {
            weftline_link::Link::flush(&mut endpoint.runtime.enter().links);
        }
        match posted {
            Ok(Posted::Pending(op)) => Ok(Some(op)),
            Ok(_) => Ok(None),
            Err(fault) => Err(endpoint.raw().explain(peer, fault)),
        }
    }

    /// Has `start` post one operation with the [`Post`] that it is given. There is no ticket if that
    /// was done at once.
    #[inline(always)]
    pub fn begin(
        &self,
        peer: Option<Peer>,
        post: Post,
        start: impl FnOnce(&mut Raw<'_>, Post) -> Result<Posted, Fault>,
    ) -> Result<Option<Ticket>> {
        self.with(|endpoint| {
            let serial = self.last_serial.load(Relaxed) + 1;
            self.last_serial.store(serial, Relaxed);
            let op = Self::post(endpoint, peer, Post { context: serial, label: TICKETED, ..post }, start)?;
            Ok(op.map(|op| Ticket { serial, op }))
        })?
    }

    /// Waits for an operation to end. After [`Error::TimedOut`] it is still going on.
    #[inline(always)]
    pub fn wait(&self, ticket: Ticket, timeout: Option<Duration>) -> Result<Ended> {
        self.wait_until(timeout, |endpoint| self.collect(endpoint, Some(ticket.serial)))
    }

    /// Ends an operation, with [`Error::TimedOut`] unless it was too far along. If `patient`, the peer
    /// gets a moment to say which it was.
    #[cold]
    pub fn give_up(&self, ticket: Ticket, patient: bool) -> Result<Ended> {
        self.with(|endpoint| endpoint.raw().cancel(ticket.op))?;
        let ended = match self.wait(ticket, Some(if patient { CANCEL_GRACE } else { Duration::ZERO })) {
            Err(Error::TimedOut) => self.with(|endpoint| {
                endpoint.raw().abandon(ticket.op);
                self.collect(endpoint, Some(ticket.serial))
            })?,
            ended => Some(ended?),
        };
        ended.filter(|ended| ended.fault != Some(Fault::Cancelled)).ok_or(Error::TimedOut)
    }

    /// Waits for an operation to end, and gives it up when the time runs out.
    #[inline(always)]
    pub fn finish(&self, ticket: Ticket, timeout: Option<Duration>) -> Result<Ended> {
        match self.wait(ticket, timeout) {
            Err(Error::TimedOut) => self.give_up(ticket, true),
            ended => ended,
        }
    }

    /// The serials of the tickets that need no waiting for.
    pub fn ready(&self) -> Result<Vec<u64>> {
        self.with(|endpoint| {
            self.collect(endpoint, None);
            self.sorted().ticketed.keys().copied().collect()
        })
    }

    /// The error that an end stands for, if any.
    #[inline(always)]
    pub fn check(&self, ended: &Ended) -> Result<()> {
        match (ended.fault, ended.envelope) {
            (None, _) => Ok(()),
            (Some(Fault::Truncated), Some(envelope)) => {
                Err(Error::Truncated { envelope, stored: ended.stored })
            }
            (Some(fault), _) => Err(self.with(|endpoint| endpoint.raw().explain(ended.peer, fault))?),
        }
    }

    /// As [`Mailbox::begin`], for an operation whose end [`Mailbox::next`] gives, even if it was done at once.
    #[inline]
    pub fn queue(
        &self,
        peer: Option<Peer>,
        post: Post,
        start: impl FnOnce(&mut Raw<'_>, Post) -> Result<Posted, Fault>,
    ) -> Result<()> {
        self.with(|endpoint| {
            if Self::post(endpoint, peer, Post { label: QUEUED, ..post }, start)?.is_none() {
                let ended = Ended { context: post.context, peer, envelope: None, stored: 0, fault: None };
                self.sort(|sorted| sorted.queued.push_back(ended));
            }
            Ok(())
        })?
    }

    /// Waits for the next end of a queued operation.
    pub fn next(&self, timeout: Option<Duration>) -> Result<Ended> {
        self.wait_until(timeout, |endpoint| {
            self.collect(endpoint, None);
            (self.held.load(Relaxed) > 0).then(|| self.sort(|sorted| sorted.queued.pop_front()))?
        })
    }

    /// Asks a queued operation with this context to end early.
    pub fn cancel(&self, context: u64) -> Result<()> {
        self.with(|endpoint| _ = endpoint.raw().find(context).map(|op| endpoint.raw().cancel(op)))
    }

    /// Opens memory to peers until the result is dropped.
    ///
    /// # Safety
    /// As for [`Raw::register`].
    pub unsafe fn expose(&self, bytes: Bytes, registration: Registration) -> Result<Exposed> {
        self.with(|endpoint| {
            // SAFETY: as the caller says.
            let key = unsafe { endpoint.raw().register(bytes, registration) }?;
            Ok(Exposed { key, endpoint: endpoint.runtime.shared.clone() })
        })?
    }
}

/// Memory of the caller's that is open to peers until this is dropped.
pub struct Exposed {
    key: Key,
    endpoint: Arc<Shared>,
}

impl Exposed {
    /// What a peer needs to use it.
    pub fn key(&self) -> Key {
        self.key
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        self.endpoint.visit(|Core { engine, links, .. }| engine.revoke(links, self.key.to_bits()));
    }
}

/// A list of pieces, as [`Raw::put`] and [`Raw::get`] take it.
#[derive(Debug)]
#[non_exhaustive]
pub struct List {
    /// The local side.
    pub parts: Vec<Bytes>,
    /// The remote side.
    pub pieces: Vec<[u64; 2]>,
}

impl List {
    /// Checks the pieces against the buffer that they are of.
    pub fn new(buffer: Bytes, pieces: impl ExactSizeIterator<Item = Piece> + Clone) -> Result<Self> {
        lend::check_pieces(pieces.clone(), buffer.len)?;
        let sides = |Piece { local, remote, len }| {
            (Bytes::new(buffer.start.wrapping_add(local), len), [remote, len as u64])
        };
        let (parts, pieces) = pieces.map(sides).unzip();
        Ok(Self { parts, pieces })
    }
}
