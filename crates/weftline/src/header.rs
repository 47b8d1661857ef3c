//! What describes a tagged message, and which messages a receive takes.

use weftline_link::Reach;
use weftline_proto::{ClaimId, Envelope, Expectation, Label, Level, Pattern, Peer, Report, SendOptions};
use weftline_trace::Arg;

use crate::limits::SPACES;

/// A space's context id. One that is no space gets an id that the engine refuses.
#[inline(always)]
const fn context_of(space: u8) -> u16 {
    if (space as usize) < SPACES { space as u16 } else { 0xff00 | space as u16 }
}

/// All of a message but its bytes. A bare `u64` converts to one with that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Header {
    tag: u64,
    data: Option<u64>,
    level: Level,
    pub(crate) context: u16,
    expectation: Expectation,
}

impl Header {
    /// A message with this tag.
    #[inline]
    pub const fn tag(tag: u64) -> Self {
        Self { tag, data: None, level: Level::Buffered, context: 0, expectation: Expectation::Unknown }
    }

    /// With 64 bits of immediate data, which its receiver finds in the [`Envelope`].
    #[inline]
    pub const fn data(self, data: u64) -> Self {
        Self { data: Some(data), ..self }
    }

    /// Whose send completes at this level, rather than once its buffer is free.
    #[inline]
    pub const fn level(self, level: Level) -> Self {
        Self { level, ..self }
    }

    /// In another of the [`SPACES`](crate::limits::SPACES) sets of tags than the first. Only receives
    /// in the same space match it.
    #[inline]
    pub const fn space(self, space: u8) -> Self {
        Self { context: context_of(space), ..self }
    }

    #[inline(always)]
    pub(crate) const fn in_context(self, context: u16) -> Self {
        Self { context, ..self }
    }

    #[inline(always)]
    pub(crate) const fn expectation(self, expectation: Expectation) -> Self {
        Self { expectation, ..self }
    }

    /// Whether a send of this length could be done at once, by a call that has this reach.
    #[inline(always)]
    pub(crate) fn suits(self, reach: Reach, len: usize) -> bool {
        self.level == Level::Buffered && len <= reach as usize
    }

    #[inline(always)]
    pub(crate) fn label(self) -> Label {
        Label { context: self.context, tag: self.tag, data: self.data }
    }

    #[inline(always)]
    pub(crate) fn options(self, inject: bool, report: Report) -> SendOptions {
        SendOptions { label: self.label(), level: self.level, inject, expectation: self.expectation, report }
    }

    /// Those of a traced send.
    #[inline(always)]
    pub(crate) fn values(self, to: Peer, len: usize) -> [u64; 5] {
        [0, to.index().into(), self.tag, len as u64, 0]
    }
}

impl From<u64> for Header {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

/// Which messages a receive takes. A bare `u64` converts to one for that tag, from anyone.
///
/// A receive takes the oldest message that it accepts, and a message the oldest receive that accepts
/// it. One peer's messages arrive in the order sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Filter {
    pub(crate) source: Option<Peer>,
    tag: u64,
    pub(crate) mask: u64,
    pub(crate) context: u16,
}

impl Filter {
    /// Any tag, from anyone.
    pub const ANY: Self = Self::tag(0).mask(0);

    /// This tag, from anyone.
    #[inline]
    pub const fn tag(tag: u64) -> Self {
        Self { source: None, tag, mask: u64::MAX, context: 0 }
    }

    /// Comparing only the bits of the tag that are set in `mask`.
    #[inline]
    pub const fn mask(self, mask: u64) -> Self {
        Self { mask, ..self }
    }

    /// From this peer alone. The receive fails if the peer does.
    #[inline]
    pub const fn peer(self, peer: Peer) -> Self {
        Self { source: Some(peer), ..self }
    }

    /// See [`Header::space`].
    #[inline]
    pub const fn space(self, space: u8) -> Self {
        Self { context: context_of(space), ..self }
    }

    #[inline(always)]
    pub(crate) const fn in_context(self, context: u16) -> Self {
        Self { context, ..self }
    }

    #[inline(always)]
    pub(crate) fn pattern(self) -> Pattern {
        Pattern::new(self.source, self.tag, !self.mask)
    }

    /// The one sender and the one tag that it accepts, unless there are more.
    #[inline(always)]
    pub(crate) fn exact(self) -> Option<(Peer, u64)> {
        self.source.filter(|_| self.mask == u64::MAX).map(|peer| (peer, self.tag))
    }

    /// Those of a traced receive or probe.
    #[inline(always)]
    pub(crate) fn values(self, len: usize) -> [u64; 6] {
        [0, self.source.map_or(Arg::ANY, |peer| peer.index().into()), self.tag, self.mask, len as u64, 0]
    }
}

impl From<u64> for Filter {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

/// A message that has been set aside for [`recv_claimed`](crate::Endpoint::recv_claimed) or [`discard`](crate::Endpoint::discard).
#[derive(Debug)]
#[must_use = "the message, and its sender, wait until it is received or discarded"]
pub struct Claim {
    pub(crate) id: ClaimId,
    pub(crate) envelope: Envelope,
}

impl Claim {
    /// What is known of the message.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }
}
