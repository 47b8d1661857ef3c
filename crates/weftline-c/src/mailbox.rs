//! The raw layer for many threads: each waits for its own operation, or takes the next from a queue.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use weftline::raw::{CANCEL_GRACE, Completion, Kind, OpId, Post, Posted, Raw};
use weftline::{Endpoint, Envelope, Error, Fault, Peer, Result, SharedEndpoint};

/// The labels of completions that a ticket is waiting for, and of those for the queue.
const TICKETED: u32 = 1;
const QUEUED: u32 = 2;

/// Tickets are numbered from here, where `cancel` cannot take one for a small context or a pointer.
const FIRST_SERIAL: u64 = 0xa5 << 56;

/// Shares an endpoint's raw layer between threads, and takes all its completions.
pub struct Mailbox {
    pub endpoint: SharedEndpoint,
    /// It changes only while the endpoint is held.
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

/// An operation that is under way. Its memory is in use until [`Mailbox::finish`] has returned.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Ticket {
    serial: u64,
    op: OpId,
}

/// How an operation ended. [`Mailbox::check`] tells whether it succeeded.
#[derive(Clone, Copy, Debug)]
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

impl Mailbox {
    pub fn new(endpoint: SharedEndpoint) -> Self {
        Self { endpoint, last_serial: FIRST_SERIAL.into(), sorted: Mutex::default(), held: 0.into() }
    }

    #[inline(always)]
    fn with<R>(&self, work: impl FnOnce(&mut Endpoint) -> R) -> R {
        // SAFETY: this module uses only the raw layer, and never waits there.
        unsafe { self.endpoint.with(work) }
    }

    #[inline(always)]
    fn wait_until<T>(
        &self,
        timeout: Option<Duration>,
        look: impl FnMut(&mut Endpoint) -> Option<T>,
    ) -> Option<T> {
        // SAFETY: as in `with`.
        unsafe { self.endpoint.wait_until(timeout, look) }
    }

    /// Whether an event loop may sleep.
    pub fn arm(&self) -> bool {
        self.endpoint.arm() && self.held_for_queue() == 0
    }

    fn held_for_queue(&self) -> usize {
        let count = |endpoint: &mut Endpoint| {
            self.collect(endpoint, None);
            Some(self.sorted().queued.len())
        };
        // Unlike `with`, a wait that is over at once leaves the descriptor armed.
        self.wait_until(None, count).unwrap_or(0)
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
        let posted = start(&mut endpoint.raw(), post);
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
        mut post: Post,
        start: impl FnOnce(&mut Raw<'_>, Post) -> Result<Posted, Fault>,
    ) -> Result<Option<Ticket>> {
        self.with(|endpoint| {
            let serial = self.last_serial.load(Relaxed) + 1;
            self.last_serial.store(serial, Relaxed);
            (post.context, post.label) = (serial, TICKETED);
            Ok(Self::post(endpoint, peer, post, start)?.map(|op| Ticket { serial, op }))
        })
    }

    /// Waits for an operation to end, and gives it up when the time runs out.
    #[inline(always)]
    pub fn finish(&self, ticket: Ticket, timeout: Option<Duration>) -> Result<Ended> {
        self.wait(ticket, timeout).or_else(|| self.give_up(ticket)).ok_or(Error::TimedOut)
    }

    #[inline(always)]
    fn wait(&self, ticket: Ticket, timeout: Option<Duration>) -> Option<Ended> {
        self.wait_until(timeout, |endpoint| self.collect(endpoint, Some(ticket.serial)))
    }

    /// Ends an operation. Returns how it ended, if it was too far along to cancel.
    #[cold]
    fn give_up(&self, ticket: Ticket) -> Option<Ended> {
        self.with(|endpoint| endpoint.raw().cancel(ticket.op));
        let ended = self.wait(ticket, Some(CANCEL_GRACE)).or_else(|| {
            self.with(|endpoint| endpoint.raw().abandon(ticket.op));
            self.wait(ticket, Some(Duration::ZERO))
        });
        ended.filter(|ended| ended.fault != Some(Fault::Cancelled))
    }

    /// The error that an end stands for, if any.
    #[inline(always)]
    pub fn check(&self, ended: &Ended) -> Result<()> {
        match (ended.fault, ended.envelope) {
            (None, _) => Ok(()),
            (Some(Fault::Truncated), Some(envelope)) => Err(Error::truncated(envelope, ended.stored)),
            (Some(fault), _) => Err(self.with(|endpoint| endpoint.raw().explain(ended.peer, fault))),
        }
    }

    /// As [`Mailbox::begin`], for an operation whose end [`Mailbox::next`] gives, even if it was done at once.
    #[inline]
    pub fn queue(
        &self,
        peer: Option<Peer>,
        mut post: Post,
        start: impl FnOnce(&mut Raw<'_>, Post) -> Result<Posted, Fault>,
    ) -> Result<()> {
        post.label = QUEUED;
        if self.with(|endpoint| Self::post(endpoint, peer, post, start))?.is_none() {
            let ended = Ended { context: post.context, peer, envelope: None, stored: 0, fault: None };
            self.sort(|sorted| sorted.queued.push_back(ended));
            self.endpoint.announce();
        }
        Ok(())
    }

    /// Waits for the next end of a queued operation.
    pub fn next(&self, timeout: Option<Duration>) -> Result<Ended> {
        let found = self.wait_until(timeout, |endpoint| {
            self.collect(endpoint, None);
            (self.held.load(Relaxed) > 0).then(|| self.sort(|sorted| sorted.queued.pop_front()))?
        });
        found.ok_or(Error::TimedOut)
    }

    /// Asks a queued operation with this context to end early.
    pub fn cancel(&self, context: u64) {
        self.with(|endpoint| endpoint.raw().find(context).map(|op| endpoint.raw().cancel(op)));
    }
}
