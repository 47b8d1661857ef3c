//! How operations are named, and how their ends are reported.

use crate::peer::Peer;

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
    /// No operation ends so, since an atomic may have any address. Stored traces may name it.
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

/// Every fault's number is below this.
pub(crate) const FAULTS: usize = Fault::Device as usize + 1;

impl Fault {
    pub(crate) fn to_wire(outcome: Result<(), Self>) -> u64 {
        outcome.map_or_else(|fault| fault as u64, |()| 0)
    }

    /// What the side that has the bytes is told of a transfer that ended so.
    pub(crate) fn for_sender(self) -> Self {
        if matches!(self, Self::BadKey | Self::PeerClosing | Self::Device) { self } else { Self::Cancelled }
    }

    /// `None` if it is nothing that a peer may say.
    pub(crate) fn from_wire(status: u64) -> Option<Result<(), Self>> {
        use Fault::*;
        let mut faults = [Cancelled, PeerClosing, BadKey, OutOfBounds, Forbidden, Device].into_iter();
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

/// What an operation that has not ended waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It is a receive that no message has matched.
    Posted,
    /// It is a message that no receive has matched.
    Unexpected,
    /// It is a send that waits for a connection, for credit or for the link.
    QueuedSend,
    /// It is a receive whose message is on its way.
    Arriving,
    /// It is a send or an access that the peer has not answered.
    Unanswered(Kind),
}

/// Where a request waits once it is complete, so that the layers of the API never see each other's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Lane {
    /// In the list that the raw layer polls.
    Raw,
    /// In the list of operations that own their buffers.
    Owned,
    /// In the list of those whose wakers are due.
    Woken,
    /// In the list of those that no caller waits for, but that need seeing to.
    Detached,
    /// In no list: its caller looks at it.
    Caller,
    /// As `Raw` if it has failed, and otherwise as `Nobody`.
    RawFailure,
    /// It is released at once.
    Nobody,
}

impl Lane {
    #[inline(always)]
    pub(crate) fn is_listed(self) -> bool {
        self as u8 <= Self::Detached as u8
    }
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
}

impl Report {
    /// With no label.
    #[inline(always)]
    pub const fn new(lane: Lane, context: u64) -> Self {
        Self { context, label: 0, lane }
    }
}

/// Names an operation that is pending. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OpId {
    pub(crate) serial: u64,
    pub(crate) slot: u32,
}

impl OpId {
    /// Names no operation.
    #[doc(hidden)]
    pub const NONE: Self = Self { serial: 0, slot: u32::MAX };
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
#[repr(C)]
pub struct Completion {
    /// As posted.
    pub context: u64,
    /// A received message's tag.
    pub tag: u64,
    /// Its immediate data, if `has_data`.
    pub data: u64,
    /// The bytes moved.
    pub len: usize,
    /// A received message's true length, and otherwise zero.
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
    /// With it, the last fields are written by one store.
    pub(crate) filler: u8,
}

impl Completion {
    /// A success.
    #[inline(always)]
    pub(crate) fn new(report: Report, kind: Kind, peer: Option<Peer>, len: usize) -> Self {
        let Report { context, label, .. } = report;
        let (tag, data, address) = (0, 0, 0);
        Self {
            context,
            tag,
            data,
            len,
            full_len: 0,
            address,
            peer,
            label,
            kind,
            has_data: false,
            fault: None,
            filler: 0,
        }
    }
}
