//! How operations are named, and how their ends are reported.

use crate::Peer;

/// Why an operation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
#[repr(u8)]
pub enum Fault {
    /// It was cancelled in time.
    #[error("the operation was cancelled")]
    Cancelled = 1,
    /// The message was longer than the buffer, which holds its start.
    #[error("the message is longer than the buffer")]
    Truncated,
    /// The message is longer than the receive may allocate, or than could be allocated. It still waits.
    #[error("the message is longer than may be allocated for it")]
    TooLong,
    /// The peer died, closed, or could not be reached.
    #[error("the peer has failed")]
    PeerFailed,
    /// The peer is closing, and will receive no more.
    #[error("the peer is closing, and did not receive the message")]
    PeerClosing,
    /// The sender gave the message up after it had been matched.
    #[error("the sender withdrew the message before it had all arrived")]
    Withdrawn,
    /// The key is wrong, or has been revoked.
    #[error("the peer has no region with this key; it may have been revoked")]
    BadKey,
    /// Some of the range is outside the region.
    #[error("the range is outside the region")]
    OutOfBounds,
    /// The region lacks the right.
    #[error("the region's rights do not allow this access")]
    Forbidden,
    /// An atomic's target is not aligned to its size.
    #[error("the atomic's address is not a multiple of its size")]
    Misaligned,
    /// A link broke under a network card's atomic, which may or may not have happened.
    #[error("the link broke during a network card's atomic, so its outcome is unknown")]
    OutcomeUnknown,
    /// The arguments do not fit together, or pass a limit.
    #[error("the operation's arguments do not fit together, or pass a limit")]
    Invalid,
    /// A GPU's driver refused the memory or a copy, here or at the peer.
    #[error("GPU memory could not be used; the log of the process that has it gives the driver's reason")]
    Device,
}

impl Fault {
    pub(crate) fn to_wire(outcome: Result<(), Self>) -> u64 {
        outcome.map_or_else(|fault| fault as u64, |()| 0)
    }

    /// `None` if it is nothing that a peer may say.
    pub(crate) fn from_wire(status: u64) -> Option<Result<(), Self>> {
        use Fault::*;
        let mut faults =
            [Cancelled, PeerClosing, BadKey, OutOfBounds, Forbidden, Misaligned, Device].into_iter();
        if status == 0 { Some(Ok(())) } else { faults.find(|&fault| fault as u64 == status).map(Err) }
    }
}

/// What must have happened before an operation completes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Level {
    /// Its buffer may be reused.
    #[default]
    Buffered,
    /// The peer's endpoint has the message, or the put is visible there.
    Delivered,
    /// A receive has taken the message. For a put this is `Delivered`.
    Matched,
}

/// What completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Kind {
    Send,
    Receive,
    /// A buffer for many messages is no longer in use.
    Release,
    Put,
    Get,
    Atomic,
    Flush,
}

impl Kind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Receive => "receive",
            Self::Release => "release",
            Self::Put => "put",
            Self::Get => "get",
            Self::Atomic => "atomic",
            Self::Flush => "flush",
        }
    }
}

/// Which queue gets a completion, so that the layers of the API never see each other's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Lane {
    Raw,
    Owned,
    Blocking,
    /// No one is waiting.
    Nobody,
}

/// To whom an operation's end is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    /// Comes back in the completion.
    pub context: u64,
    /// So does this.
    pub label: u32,
    /// See [`Lane`].
    pub lane: Lane,
    /// Report only failure.
    pub quiet: bool,
}

impl Report {
    pub(crate) const NOBODY: Self = Self::new(Lane::Nobody, 0);

    /// With no label, and not quiet.
    pub const fn new(lane: Lane, context: u64) -> Self {
        Self { context, label: 0, lane, quiet: false }
    }
}

/// Names an operation that is pending. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OpId {
    pub(crate) serial: u64,
    /// `None` for a receive.
    pub(crate) peer: Option<Peer>,
}

/// What came of posting an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Posted {
    /// It is complete, and no completion follows.
    Done,
    /// A completion follows.
    Pending(OpId),
    /// Nothing was posted: poll, and try again. Only an injected operation meets this.
    Busy,
}

/// The end of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// As posted.
    pub context: u64,
    /// A received message's tag.
    pub tag: u64,
    /// Its immediate data, if `has_data`.
    pub data: u64,
    /// The bytes moved.
    pub len: usize,
    /// A received message's true length.
    pub full_len: usize,
    /// Where a received message starts.
    pub address: usize,
    /// The other side. A receive from anyone that matched nothing has none.
    pub peer: Option<Peer>,
    /// As posted.
    pub label: u32,
    /// What completed.
    pub kind: Kind,
    /// Whether the sender gave immediate data.
    pub has_data: bool,
    /// Why it failed, if it did.
    pub fault: Option<Fault>,
}

impl Completion {
    #[inline(always)]
    pub(crate) fn new(
        report: Report,
        kind: Kind,
        peer: Option<Peer>,
        len: usize,
        fault: Option<Fault>,
    ) -> Self {
        let Report { context, label, .. } = report;
        Self {
            context,
            tag: 0,
            data: 0,
            len,
            full_len: len,
            address: 0,
            peer,
            label,
            kind,
            has_data: false,
            fault,
        }
    }
}

/// Unlike a `VecDeque`, this is always written in place, which spares the reader a stalled load.
#[derive(Default)]
struct Queue {
    items: Vec<Completion>,
    /// How many of them have been taken. Once all have, it starts again.
    taken: usize,
}

impl Queue {
    #[inline(always)]
    fn push(&mut self, completion: impl FnOnce() -> Completion) {
        if self.items.len() == self.items.capacity() {
            self.make_room();
        }
        let len = self.items.len();
        self.items.spare_capacity_mut()[0].write(completion());
        // SAFETY: the item after the last was just written.
        unsafe { self.items.set_len(len + 1) };
    }

    #[cold]
    fn make_room(&mut self) {
        self.items.drain(..std::mem::take(&mut self.taken));
        self.items.reserve(self.items.len() + 1);
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<Completion> {
        let completion = *self.items.get(self.taken)?;
        self.pass(1);
        Some(completion)
    }

    #[inline(always)]
    fn pop_while(&mut self, mut take: impl FnMut(&Completion) -> bool) {
        self.pass(self.items[self.taken..].iter().take_while(|completion| take(completion)).count());
    }

    #[inline(always)]
    fn pass(&mut self, count: usize) {
        self.taken += count;
        if self.taken == self.items.len() {
            self.items.clear();
            self.taken = 0;
        }
    }
}

#[derive(Default)]
pub(crate) struct Completions([Queue; 3]);

impl Completions {
    #[inline(always)]
    pub fn push(&mut self, report: Report, completion: Completion) {
        if let Some(queue) = self.0.get_mut(report.lane as usize)
            && (!report.quiet || completion.fault.is_some())
        {
            queue.push(|| completion);
        }
    }

    /// Pushes a success, making it only once there is room, so that it is written straight into place.
    #[inline(always)]
    pub fn push_with(&mut self, report: Report, success: impl FnOnce() -> Completion) {
        if let Some(queue) = self.0.get_mut(report.lane as usize).filter(|_| !report.quiet) {
            queue.push(success);
        }
    }

    /// Reports an end that has nothing to say but this.
    pub fn end(&mut self, report: Report, kind: Kind, peer: Option<Peer>, outcome: Result<usize, Fault>) {
        self.push(report, Completion::new(report, kind, peer, outcome.unwrap_or(0), outcome.err()));
    }

    #[inline(always)]
    pub fn pop(&mut self, lane: Lane) -> Option<Completion> {
        self.0.get_mut(lane as usize)?.pop()
    }

    #[inline(always)]
    pub fn pop_while(&mut self, lane: Lane, take: impl FnMut(&Completion) -> bool) {
        if let Some(queue) = self.0.get_mut(lane as usize) {
            queue.pop_while(take);
        }
    }

    #[inline(always)]
    pub fn has(&self, lane: Lane) -> bool {
        self.0.get(lane as usize).is_some_and(|queue| !queue.items.is_empty())
    }
}

#[test]
fn queue_that_never_empties_keeps_its_order_and_stays_small() {
    let (mut completions, mut next) = (Completions::default(), 0);
    for context in 0..10_000 {
        completions.end(Report::new(Lane::Raw, context), Kind::Send, None, Ok(0));
        if context >= 5 {
            assert_eq!(completions.pop(Lane::Raw).unwrap().context, next);
            next += 1;
        }
    }
    assert!(completions.0[Lane::Raw as usize].items.capacity() <= 32);
}
