//! Messages that have begun to arrive, and the receives that take them.

use crate::completion::{Completion, Fault, Kind};
use crate::frame::Label;
use crate::memory::Target;
use crate::peer::Peer;
use crate::request::{RequestId, Requests};

pub(crate) const INLINE_BYTES: usize = 22;

/// Where a receive puts its message.
#[derive(Debug)]
pub enum Room {
    /// In this memory.
    Given(Target),
    /// In a vector, up to this long, that [`Engine::take_allocated`](crate::Engine::take_allocated) hands
    /// over.
    Allocated(usize),
    /// One after another in this memory, until less than this many bytes remain.
    Many(Target, usize),
}

impl Room {
    /// The most that it takes.
    #[inline]
    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        match self {
            Self::Given(target) => target.len(),
            Self::Allocated(most) => *most,
            Self::Many(bytes, _) => bytes.len(),
        }
    }
}

/// What is known of a message before it is received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// Its sender.
    pub peer: Peer,
    /// Its tag.
    pub tag: u64,
    /// Its immediate data, if the sender gave any.
    pub data: Option<u64>,
    /// Its length in bytes.
    pub len: usize,
}

impl Completion {
    /// The message that a receive took, whole or in part.
    #[doc(hidden)]
    #[inline(always)]
    pub fn message(&self) -> Option<Envelope> {
        let took = self.kind == Kind::Receive && self.fault.is_none_or(|fault| fault == Fault::Truncated);
        Envelope::of(self).filter(|_| took)
    }
}

impl Envelope {
    /// The message of a receive's completion, if one was matched.
    #[doc(hidden)]
    #[inline(always)]
    pub fn of(completion: &Completion) -> Option<Self> {
        let &Completion { peer, tag, data, has_data, full_len, .. } = completion;
        Some(Self { peer: peer?, tag, data: has_data.then_some(data), len: full_len })
    }
}

/// A message that has been set aside, so that no receive matches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClaimId(pub(crate) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// The message is the request's.
    Whole,
    /// The request is a buffer for many, and this is one message's part of it.
    Part,
    /// The request allocates, and takes the vector that the engine has the message in.
    Adopt,
    /// The message is not wanted.
    Discard,
}

/// A receive that has been matched, while its message's bytes are on their way.
#[derive(Debug)]
pub(crate) struct Receive {
    pub request: RequestId,
    pub serial: u64,
    pub target: Target,
    pub mode: Mode,
}

#[derive(Debug)]
pub(crate) enum Body {
    Inline([u8; INLINE_BYTES]),
    Stored(Vec<u8>),
    /// The bytes are at the sender. This is its ticket, if it gave one.
    Remote(Vec<u8>),
    /// They are on their way into the engine's own memory.
    Fetching,
    /// It has been claimed, and they will never come.
    Lost(Fault),
}

impl Body {
    pub fn is_here(&self) -> bool {
        matches!(self, Self::Inline(_) | Self::Stored(_))
    }

    /// The memory that it has allocated.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        if let Self::Stored(bytes) | Self::Remote(bytes) = self { bytes.capacity() } else { 0 }
    }
}

/// A message, but for its bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Incoming {
    pub peer: Peer,
    pub label: Label,
    pub len: usize,
    /// The sender's operation, if it waits to hear that the message was matched.
    pub id: u64,
    pub arrival: u64,
    /// A receive has given it up halfway, and the rest has yet to come. Other senders' messages may pass it.
    pub is_interrupted: bool,
}

#[derive(Debug)]
pub(crate) struct Message {
    pub incoming: Incoming,
    pub body: Body,
}

/// Writes the completion of a receive that has taken a message whole.
#[inline(always)]
pub(crate) fn describe(completion: &mut Completion, peer: Peer, label: Label, len: usize) {
    completion.peer = Some(peer);
    // Matching has just made this test, and stores are what a short message costs.
    if completion.tag != label.tag {
        std::hint::cold_path();
        completion.tag = label.tag;
    }
    completion.data = label.data.unwrap_or(0);
    debug_assert!(!completion.has_data);
    if label.data.is_some() {
        completion.has_data = true;
    }
    (completion.len, completion.full_len) = (len, len);
}

impl Receive {
    /// Notes that its message's bytes will take a while, so that abandoning a buffer for many finds them.
    pub fn start_filling(&self, requests: &mut Requests, incoming: &Incoming) {
        if let Some(many) = requests[self.request].many_room() {
            many.filling.insert((incoming.arrival, incoming.peer, incoming.id));
        }
    }

    /// Undoes that, if it was done.
    pub fn end_filling(&self, requests: &mut Requests, incoming: &Incoming) {
        if let Some(many) = requests[self.request].many_room() {
            many.filling.remove(&(incoming.arrival, incoming.peer, incoming.id));
        }
    }
}

impl Incoming {
    /// Writes all that a completion says of this message.
    pub fn describe(&self, completion: &mut Completion, address: usize, stored: usize, fault: Option<Fault>) {
        describe(completion, self.peer, self.label, self.len);
        (completion.address, completion.len, completion.fault) = (address, stored, fault);
    }

    pub fn envelope(&self) -> Envelope {
        Envelope { peer: self.peer, tag: self.label.tag, data: self.label.data, len: self.len }
    }
}
