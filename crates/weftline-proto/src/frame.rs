//! The engine's frames. `docs/protocol.md` describes how they are used.
//!
//! A frame's code has two flags in bits 2 and 3. Bits 0..2 tell the three frames that begin a message, whose
//! context is in bits 4..16, from all others, which have their kind there.

use arrayvec::ArrayVec;
use weftline_link::{Head, MAX_HEAD_WORDS};

use crate::{Fault, Level};

/// Set in the id of a get's transfer, which its initiator numbered but its target sends.
pub(crate) const SERVED: u64 = 1 << 63;

const SHORT: u16 = 0;
const EAGER: u16 = 1;
const HEADER: u16 = 2;
const CONTROL: u16 = 3;
/// The frame carries immediate data, or a put notifies.
const DATA: u16 = 1 << 2;
/// By kind: confirm only once matched, give the operation up, use the pieces sent before, pull into
/// a GPU, more of the ticket follows, or the whole endpoint closes.
const OTHER: u16 = 1 << 3;

/// What a message is matched by and reported with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// Below [`CONTEXTS`](crate::limits::CONTEXTS).
    pub context: u16,
    /// What receives match.
    pub tag: u64,
    /// Reported to the receiver.
    pub data: Option<u64>,
}

impl Label {
    #[inline(always)]
    fn code(self, frame: u16) -> u16 {
        frame | self.context << 4 | if self.data.is_some() { DATA } else { 0 }
    }

    /// The code of a [`Frame::Short`] in this context that has no data.
    #[inline(always)]
    pub(crate) fn short_code(context: u16) -> u16 {
        Self { context, tag: 0, data: None }.code(SHORT)
    }

    /// Lends the head of a [`Frame::Short`]. There are two calls, so that each has a known length.
    #[inline(always)]
    pub(crate) fn with_short_head<R>(self, with: impl FnOnce(Head<'_>) -> R) -> R {
        match self.data {
            None => with(Head { code: self.code(SHORT), words: &[self.tag] }),
            Some(data) => with(Head { code: self.code(SHORT), words: &[self.tag, data] }),
        }
    }

    /// The label of a [`Frame::Short`], if that is what has this head.
    #[inline(always)]
    pub(crate) fn of_short(head: Head<'_>) -> Option<Self> {
        let context = head.code >> 4;
        match (head.code & 15, head.words) {
            (SHORT, &[tag]) => Some(Self { context, tag, data: None }),
            (DATA, &[tag, data]) => Some(Self { context, tag, data: Some(data) }),
            _ => None,
        }
    }
}

/// The bytes of a region that an access concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub key: u64,
    pub offset: u64,
    pub len: u64,
    /// They are the pieces sent just before, and `offset` means nothing.
    pub listed: bool,
}

/// The state of a path, numbered as on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Health {
    Good,
    Stalled,
    Down,
}

/// An `id` is the number that the operation's initiator gave it. Zero asks for no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    /// A whole message in the payload.
    Short(Label),
    /// The start of a message whose bytes follow at once.
    Eager {
        label: Label,
        len: u64,
        id: u64,
        level: Level,
    },
    /// Its next bytes.
    More,
    /// A message whose bytes wait at the sender, but for the first `pushed`. The payload is a ticket.
    Header {
        label: Label,
        len: u64,
        id: u64,
        pushed: u64,
    },
    /// Send these bytes of a transfer as bulk.
    Pull {
        id: u64,
        from: u64,
        to: u64,
        to_gpu: bool,
    },
    /// Answers the first pull of GPU memory: fetch it instead. The payload is all or part of a ticket.
    Ticket {
        id: u64,
        more: bool,
    },
    /// The bytes have been fetched from the GPU. Were they still the transfer's?
    Fetched {
        id: u64,
    },
    /// They were.
    Intact {
        id: u64,
    },
    /// An operation has ended. The payload is what a short get or an atomic read.
    Done {
        id: u64,
        outcome: Result<(), Fault>,
    },
    /// Cancel an operation. With `abandoned`, even a message that has been matched.
    Withdraw {
        id: u64,
        abandoned: bool,
    },
    /// Write the payload.
    Put {
        key: u64,
        offset: u64,
        id: u64,
        notify: Option<u64>,
    },
    /// A put that was done directly.
    Notify {
        extent: Extent,
        data: u64,
    },
    /// A put whose bytes come as a `Header`'s do.
    PutHeader {
        extent: Extent,
        id: u64,
        notify: Option<u64>,
        pushed: u64,
        /// The length of the series that it is a segment of, or else its own.
        total: u64,
    },
    Get {
        extent: Extent,
        id: u64,
    },
    /// A long get's bytes can be fetched. The payload is a ticket.
    Offer {
        id: u64,
    },
    /// Pairs of offset and length, for the next listed access.
    Pieces,
    /// The payload is the operands, and then any values to compare with.
    Atomic {
        extent: Extent,
        id: u64,
        operation: u64,
    },
    Flush {
        id: u64,
    },
    /// A message of this cost waits for credit: say how much there is now.
    AskCredit {
        cost: u64,
    },
    /// The answer, as a total.
    Credit {
        limit: u64,
    },
    /// Bulk may have been lost with a path: pull again what is missing.
    Rewind,
    /// What the sender's link says of the path that it calls `name`.
    Verdict {
        name: u64,
        health: Health,
    },
    /// Fetch this message now, end its send, and keep it until it is received.
    Keep {
        id: u64,
    },
    /// The sender has closed the channel, and with `is_final` its endpoint.
    Bye {
        is_final: bool,
    },
    /// The sender's name for this path. The payload says who the sender is. It and the frames below have no numbers.
    Name {
        name: u64,
    },
    /// A question or an answer about the job, for the engine's owner. It may be lost.
    Aside,
    /// The number of the next frame on this path.
    Resume {
        next: u64,
    },
    /// Totals: frames received, eager credit granted, and notifications taken.
    Ack {
        received: u64,
        eager_limit: u64,
        notifications: u64,
    },
}

/// A frame's head, encoded.
pub(crate) struct Encoded(u16, ArrayVec<u64, MAX_HEAD_WORDS>);

impl Encoded {
    pub fn head(&self) -> Head<'_> {
        Head { code: self.0, words: &self.1 }
    }
}

impl Frame {
    /// The acknowledgement of a channel that has ended.
    pub fn last_ack(received: u64) -> Self {
        Self::Ack { received, eager_limit: 0, notifications: 0 }
    }

    pub fn is_numbered(&self) -> bool {
        !matches!(self, Self::Name { .. } | Self::Aside | Self::Resume { .. } | Self::Ack { .. })
    }

    pub fn encode(self) -> Encoded {
        let frame = |code: u16, words: &[u64]| Encoded(code, words.iter().copied().collect());
        let flag = |set: bool, flag: u16| if set { flag } else { 0 };
        let control = |kind: u16| CONTROL | kind << 4;
        match self {
            Self::Short(label) => label.with_short_head(|head| frame(head.code, head.words)),
            Self::Eager { label, len, id, level } => frame(
                label.code(EAGER) | flag(level == Level::Matched, OTHER),
                &[label.tag, label.data.unwrap_or(0), len, id],
            ),
            Self::More => frame(control(2), &[]),
            Self::Header { label, len, id, pushed } => {
                frame(label.code(HEADER), &[label.tag, label.data.unwrap_or(0), len, id, pushed])
            }
            Self::Pull { id, from, to, to_gpu } => frame(control(4) | flag(to_gpu, OTHER), &[id, from, to]),
            Self::Ticket { id, more } => frame(control(24) | flag(more, OTHER), &[id]),
            Self::Fetched { id } => frame(control(25), &[id]),
            Self::Intact { id } => frame(control(26), &[id]),
            Self::Done { id, outcome } => frame(control(5), &[id, Fault::to_wire(outcome)]),
            Self::Withdraw { id, abandoned } => frame(control(6) | flag(abandoned, OTHER), &[id]),
            Self::Put { key, offset, id, notify } => {
                frame(control(7) | flag(notify.is_some(), DATA), &[key, offset, id, notify.unwrap_or(0)])
            }
            Self::Notify { extent: Extent { key, offset, len, .. }, data } => {
                frame(control(8), &[key, offset, len, data])
            }
            Self::PutHeader { extent: Extent { key, offset, len, listed }, id, notify, pushed, total } => {
                let code = control(9) | flag(notify.is_some(), DATA) | flag(listed, OTHER);
                frame(code, &[key, offset, len, id, notify.unwrap_or(0), pushed, total])
            }
            Self::Get { extent: Extent { key, offset, len, listed }, id } => {
                frame(control(10) | flag(listed, OTHER), &[key, offset, len, id])
            }
            Self::Offer { id } => frame(control(11), &[id]),
            Self::Pieces => frame(control(12), &[]),
            Self::Atomic { extent: Extent { key, offset, len, .. }, id, operation } => {
                frame(control(13), &[key, offset, len, id, operation])
            }
            Self::Flush { id } => frame(control(14), &[id]),
            Self::Rewind => frame(control(15), &[]),
            Self::AskCredit { cost } => frame(control(17), &[cost]),
            Self::Keep { id } => frame(control(19), &[id]),
            Self::Credit { limit } => frame(control(18), &[limit]),
            Self::Bye { is_final } => frame(control(16) | flag(is_final, OTHER), &[]),
            Self::Verdict { name, health } => frame(control(28), &[name, health as u64]),
            Self::Name { name } => frame(control(29), &[name]),
            Self::Aside => frame(control(27), &[]),
            Self::Resume { next } => frame(control(30), &[next]),
            Self::Ack { received, eager_limit, notifications } => {
                frame(control(31), &[received, eager_limit, notifications])
            }
        }
    }

    pub fn decode(head: Head<'_>) -> Option<Self> {
        let (data, other) = (|value: u64| (head.code & DATA != 0).then_some(value), head.code & OTHER != 0);
        let label = |tag: u64, value: u64| Label { context: head.code >> 4, tag, data: data(value) };
        match (head.code & 3, head.words) {
            (SHORT, _) => return Label::of_short(head).map(Self::Short),
            (EAGER, &[tag, value, len, id]) => {
                let confirmed = if other { Level::Matched } else { Level::Delivered };
                let level = if id == 0 { Level::Buffered } else { confirmed };
                return Some(Self::Eager { label: label(tag, value), len, id, level });
            }
            (HEADER, &[tag, value, len, id, pushed]) => {
                return Some(Self::Header { label: label(tag, value), len, id, pushed });
            }
            (CONTROL, _) => {}
            _ => return None,
        }
        let extent = |key, offset, len| Extent { key, offset, len, listed: other };
        Some(match (head.code >> 4, head.words) {
            (2, []) => Self::More,
            (4, &[id, from, to]) => Self::Pull { id, from, to, to_gpu: other },
            (24, &[id]) => Self::Ticket { id, more: other },
            (25, &[id]) => Self::Fetched { id },
            (26, &[id]) => Self::Intact { id },
            (5, &[id, status]) => Self::Done { id, outcome: Fault::from_wire(status)? },
            (6, &[id]) => Self::Withdraw { id, abandoned: other },
            (7, &[key, offset, id, value]) => Self::Put { key, offset, id, notify: data(value) },
            (8, &[key, offset, len, data]) if !other => {
                Self::Notify { extent: extent(key, offset, len), data }
            }
            (9, &[key, offset, len, id, value, pushed, total]) => {
                Self::PutHeader { extent: extent(key, offset, len), id, notify: data(value), pushed, total }
            }
            (10, &[key, offset, len, id]) => Self::Get { extent: extent(key, offset, len), id },
            (11, &[id]) => Self::Offer { id },
            (12, []) => Self::Pieces,
            (13, &[key, offset, len, id, operation]) if !other => {
                Self::Atomic { extent: extent(key, offset, len), id, operation }
            }
            (14, &[id]) => Self::Flush { id },
            (15, []) => Self::Rewind,
            (16, []) => Self::Bye { is_final: other },
            (17, &[cost]) => Self::AskCredit { cost },
            (19, &[id]) => Self::Keep { id },
            (18, &[limit]) => Self::Credit { limit },
            (28, &[name, health]) => Self::Verdict {
                name,
                health: *[Health::Good, Health::Stalled, Health::Down].get(usize::try_from(health).ok()?)?,
            },
            (27, []) => Self::Aside,
            (29, &[name]) => Self::Name { name },
            (30, &[next]) => Self::Resume { next },
            (31, &[received, eager_limit, notifications]) => {
                Self::Ack { received, eager_limit, notifications }
            }
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heads_are_pinned() {
        let label = Label { context: 0x321, tag: 7, data: Some(9) };
        let extent = Extent { key: 1, offset: 2, len: 3, listed: true };
        let pinned: [(Frame, u16, &[u64]); 7] = [
            (Frame::Short(Label { data: None, ..label }), 0x3210, &[7]),
            (Frame::Short(label), 0x3214, &[7, 9]),
            (Frame::Eager { label, len: 5, id: 6, level: Level::Matched }, 0x321d, &[7, 9, 5, 6]),
            (Frame::Header { label, len: 5, id: 6, pushed: 4 }, 0x3216, &[7, 9, 5, 6, 4]),
            (Frame::Done { id: 6, outcome: Err(Fault::BadKey) }, 0x0053, &[6, 7]),
            (
                Frame::PutHeader { extent, id: 6, notify: Some(8), pushed: 0, total: 4 },
                0x009f,
                &[1, 2, 3, 6, 8, 0, 4],
            ),
            (Frame::Ack { received: 1, eager_limit: 2, notifications: 3 }, 0x01f3, &[1, 2, 3]),
        ];
        for (frame, code, words) in pinned {
            assert_eq!(frame.encode().head(), Head { code, words });
            assert_eq!(Frame::decode(Head { code, words }), Some(frame));
        }
    }
}
