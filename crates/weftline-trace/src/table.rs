//! The one table of operations, from which their numbers, names and argument printers come.

use std::fmt;
use std::ops::{BitOr, Sub};
use std::str::FromStr;

/// A family of operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Domain {
    /// Calls on an endpoint.
    Api,
    /// The work that those calls set off.
    Activity,
    /// The program's own marks and ranges.
    Marker,
}

impl Domain {
    const ALL: [Self; 3] = [Self::Api, Self::Activity, Self::Marker];

    /// As in `WEFTLINE_TRACE_OPS`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Api => "api",
            Self::Activity => "activity",
            Self::Marker => "marker",
        }
    }
}

macro_rules! arguments {
    ($($arg:ident $name:literal $about:literal,)*) => {
        /// What one of an operation's values means.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Arg {
            $(#[doc = $about] $arg,)*
        }

        impl Arg {
            /// Its name in every output.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$arg => $name,)*
                }
            }
        }
    };
}

arguments! {
    Endpoint "endpoint" "The public name of the endpoint.",
    Remote "remote" "The public name of the peer's endpoint.",
    Peer "peer" "The endpoint's number for the peer, or [`Arg::ANY`].",
    Link "link" "An index into [`Arg::LINKS`].",
    Space "space" "A message's set of tags.",
    Tag "tag" "A tag. A receive's is its filter's on entry, and its message's on exit.",
    Mask "mask" "The bits of a tag that a receive compares.",
    Bytes "bytes" "A length. A receive's is its buffer's on entry, and its message's on exit.",
    Offset "offset" "A place in a region or a transfer.",
    Number "number" "How many messages went this way between the two endpoints before this one.",
    Error "error" "An index into [`Arg::ERRORS`]. It is 0 for success, and on entry.",
    Id "id" "A tool's own id, or a range's.",
    Stack "stack" "Which of a thread's stacks of ranges. The usual one is 0.",
    Posted "posted" "How many receives wait for a message.",
    Unexpected "unexpected" "How many messages wait for a receive.",
    Sending "sending" "How many sends have not completed.",
    TrackLen "track_len" "How many bytes at the start of the text name the track.",
    Thread "thread" "The kernel's number for the thread whose track has it, or 0.",
    Chain "chain" "The same, and not 0, for spans that arrows join.",
    Port "port" "The port of a stream's listener or of a server.",
    Sequence "sequence" "Which of its group's collectives it is, from 1.",
}

impl Arg {
    /// The peer of a receive from anyone.
    pub const ANY: u64 = u64::MAX;
    /// The links, by number.
    pub const LINKS: &[&str] =
        &["self", "shm", "verbs", "tcp", "udp", "plugin1", "plugin2", "plugin3", "ofi", "nd"];
    /// How an operation ends, by number. The numbers of the engine's faults are theirs here.
    pub const ERRORS: &[&str] = &[
        "none",
        "cancelled",
        "truncated",
        "too_long",
        "peer_failed",
        "peer_closing",
        "withdrawn",
        "bad_key",
        "out_of_bounds",
        "forbidden",
        "misaligned",
        "outcome_unknown",
        "invalid",
        "device",
        "timed_out",
        "busy",
        "other",
    ];

    /// One of its values, as people read it.
    pub fn value(self, value: u64) -> Value {
        let word = |words: &[&'static str]| words.get(value as usize).copied().map(Value::Word);
        match self {
            Self::Peer if value == Self::ANY => Some(Value::Word("any")),
            Self::Link => word(Self::LINKS),
            Self::Error => word(Self::ERRORS),
            Self::Endpoint | Self::Remote | Self::Mask => Some(Value::Bits(value)),
            Self::Tag if value > u64::from(u32::MAX) => Some(Value::Bits(value)),
            _ => None,
        }
        .unwrap_or(Value::Number(value))
    }
}

/// An argument's value, ready to print.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    /// In decimal.
    Number(u64),
    /// In hexadecimal.
    Bits(u64),
    /// By name.
    Word(&'static str),
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Bits(bits) => write!(f, "{bits:#x}"),
            Self::Word(word) => f.write_str(word),
        }
    }
}

macro_rules! operations {
    ($($domain:ident { $($number:literal $op:ident $name:literal ($($arg:ident),*) $about:literal,)* })*) => {
        /// Something that can be traced. Its number is part of the file format, and never changes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum Op {
            $($(#[doc = $about] $op = $number,)*)*
        }

        impl Op {
            /// Every operation.
            pub const ALL: &[Self] = &[$($(Self::$op,)*)*];

            /// The operation with this number.
            pub const fn from_number(number: u8) -> Option<Self> {
                match number {
                    $($($number => Some(Self::$op),)*)*
                    _ => None,
                }
            }

            /// Its name in every output.
            pub const fn name(self) -> &'static str {
                match self {
                    $($(Self::$op => $name,)*)*
                }
            }

            /// What it stands for, in a sentence.
            pub const fn about(self) -> &'static str {
                match self {
                    $($(Self::$op => $about,)*)*
                }
            }

            /// Its family.
            pub const fn domain(self) -> Domain {
                match self {
                    $($(Self::$op => Domain::$domain,)*)*
                }
            }

            /// What its values mean, in order.
            pub const fn args(self) -> &'static [Arg] {
                match self {
                    $($(Self::$op => &[$(Arg::$arg),*],)*)*
                }
            }
        }
    };
}

// A call's first value is its endpoint, and its last its error.
operations! {
    Api {
        1 Open "open" (Endpoint, Error) "Opening an endpoint.",
        2 Close "close" (Endpoint, Error) "Closing one.",
        3 Listen "listen" (Endpoint, Error) "Listening on a port.",
        4 Accept "accept" (Endpoint, Peer, Error) "Waiting for a caller.",
        5 Connect "connect" (Endpoint, Peer, Error) "Calling a listener.",
        6 Disconnect "disconnect" (Endpoint, Peer, Error) "Closing the channel to a peer.",
        7 Send "send" (Endpoint, Peer, Tag, Bytes, Error) "A blocking send.",
        8 Recv "recv" (Endpoint, Peer, Tag, Mask, Bytes, Error) "A blocking receive.",
        9 Probe "probe" (Endpoint, Peer, Tag, Mask, Bytes, Error) "Looking for a message, or claiming one.",
        10 Put "put" (Endpoint, Peer, Offset, Bytes, Error) "A blocking put.",
        11 Get "get" (Endpoint, Peer, Offset, Bytes, Error) "A blocking get.",
        12 Atomic "atomic" (Endpoint, Peer, Offset, Bytes, Error) "A blocking atomic.",
        13 Flush "flush" (Endpoint, Peer, Offset, Bytes, Error) "A blocking flush.",
        14 StartSend "start_send" (Endpoint, Peer, Tag, Bytes, Error) "Starting or posting a send.",
        15 StartRecv "start_recv" (Endpoint, Peer, Tag, Mask, Bytes, Error) "Starting or posting a receive.",
        16 StartPut "start_put" (Endpoint, Peer, Offset, Bytes, Error) "Starting or posting a put.",
        17 StartGet "start_get" (Endpoint, Peer, Offset, Bytes, Error) "Starting or posting a get.",
        18 StartAtomic "start_atomic" (Endpoint, Peer, Offset, Bytes, Error) "Starting or posting an atomic.",
        19 StartFlush "start_flush" (Endpoint, Peer, Offset, Bytes, Error) "Starting or posting a flush.",
        20 Wait "wait" (Endpoint, Error) "Waiting for a completion or a notification.",
        21 Poll "poll" (Endpoint, Error) "Looking for one. Only a poll that finds something is recorded.",
        22 Cancel "cancel" (Endpoint, Error) "Cancelling or abandoning an operation.",
        23 Register "register" (Endpoint, Bytes, Error) "Opening memory to peers.",
        24 Revoke "revoke" (Endpoint, Error) "Closing it.",
        25 Read "read" (Endpoint, Peer, Bytes, Error) "Reading from a stream.",
        26 Write "write" (Endpoint, Peer, Bytes, Error) "Writing to one.",
    }
    Activity {
        32 Sent "sent" (Endpoint, Remote, Peer, Link, Space, Tag, Bytes, Number)
            "A message, from its posting until a link has it or its header.",
        33 Received "received" (Endpoint, Remote, Peer, Link, Space, Tag, Bytes, Number)
            "A receive, from its posting, through the wait for a match, until its message is in place.",
        34 Unexpected "unexpected" (Endpoint, Peer, Tag, Bytes) "A message's wait for a matching receive.",
        35 Rendezvous "rendezvous" (Endpoint, Peer, Bytes, Error) "A send's wait for the receiver's last word.",
        36 Access "access" (Endpoint, Remote, Peer, Link, Bytes, Error)
            "A put, get, atomic or flush, which its text names, until it has been done or answered.",
        37 Transfer "transfer" (Endpoint, Peer, Bytes, Error) "Long data coming in, from its match to its last byte.",
        38 Copy "copy" (Endpoint, Peer, Link, Offset, Bytes) "One piece of a transfer being copied or fetched.",
        39 Pin "pin" (Bytes, Error) "Registering memory with a network card.",
        40 Retransmit "retransmit" (Link, Bytes) "Bytes being sent again.",
        41 Failover "failover" (Endpoint, Peer, Link) "From the loss of a peer's leading path until another leads.",
        42 Path "path" (Endpoint, Peer, Link) "News of a path, which its text gives.",
        43 Queues "queues" (Endpoint, Posted, Unexpected, Sending) "A sample of an endpoint's queue depths.",
        44 Span "span" (Bytes, TrackLen, Thread, Chain) "Work that something else timed, such as a GPU's.",
        45 External "external" (Id) "Ties a tool's own id to the call with the same correlation id.",
        46 DeviceCopy "device_copy" (Bytes) "A copy to, from or between GPUs, until it is seen to end. Its text says how.",
        47 Collective "collective" (Endpoint, Sequence, Error) "A group's collective, which its text names, from its start to its end.",
        48 Rpc "rpc" (Endpoint, Peer, Port, Error) "A call to a server, from its start to its answer.",
        49 Serve "serve" (Endpoint, Peer, Port) "A server's work on a request, from taking it to answering it.",
        50 Away "away" (Endpoint) "A time in which the program made no call, and the progress thread stood in.",
        51 Status "status" (Endpoint) "What an endpoint waits for, twice a second and as it closes. Its text is JSON.",
    }
    Marker {
        56 Mark "mark" () "A moment.",
        57 Push "push" (Stack) "The start of a nested range.",
        58 Pop "pop" (Stack) "The end of the innermost one.",
        59 Start "start" (Id) "The start of a range that any thread may stop.",
        60 Stop "stop" (Id) "Its end.",
    }
}

impl Op {
    /// The operation with this name.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|op| op.name().eq_ignore_ascii_case(name))
    }
}

/// A set of operations. An [`Op`] or a [`Domain`] converts to one, and `|` and `-` combine them.
///
/// As text it is a list such as `api,marker,-poll`, read from the left. One that begins by taking
/// away starts from `all`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ops(pub(crate) u64);

impl Ops {
    /// No operation.
    pub const NONE: Self = Self(0);
    /// Every operation.
    pub const ALL: Self = Self(u64::MAX);

    /// The set that has each operation whose number is that of a bit.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The same, the other way.
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// Whether it has this one.
    #[inline(always)]
    pub const fn contains(self, op: Op) -> bool {
        self.0 >> op as u8 & 1 != 0
    }
}

impl From<Op> for Ops {
    fn from(op: Op) -> Self {
        Self(1 << op as u8)
    }
}

impl From<Domain> for Ops {
    fn from(domain: Domain) -> Self {
        // Whole runs of numbers, so that a compiled C program's sets take in later releases' operations.
        Self(match domain {
            Domain::Api => 0xffff_ffff,
            Domain::Activity => 0xff_ffff << 32,
            Domain::Marker => 0xff << 56,
        })
    }
}

impl<T: Into<Ops>> BitOr<T> for Ops {
    type Output = Self;

    fn bitor(self, more: T) -> Self {
        Self(self.0 | more.into().0)
    }
}

impl<T: Into<Ops>> Sub<T> for Ops {
    type Output = Self;

    fn sub(self, fewer: T) -> Self {
        Self(self.0 & !fewer.into().0)
    }
}

/// A word in a list of operations names none.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not all, none, a domain (api, activity, marker) or an operation ({names})",
    names = Op::ALL.iter().map(|op| op.name()).collect::<Vec<_>>().join(", ")
)]
pub struct UnknownOp(String);

impl FromStr for Ops {
    type Err = UnknownOp;

    fn from_str(list: &str) -> Result<Self, UnknownOp> {
        let first = if list.trim_start().starts_with('-') { Self::ALL } else { Self::NONE };
        list.split([',', ' ']).filter(|word| !word.is_empty()).try_fold(first, |ops, word| {
            let name = word.trim_start_matches('-').to_ascii_lowercase();
            let domain = Domain::ALL.into_iter().find(|domain| domain.name() == name);
            let named = match &*name {
                "all" => Some(Self::ALL),
                "none" => Some(Self::NONE),
                _ => domain.map(Self::from).or(Op::from_name(&name).map(Self::from)),
            };
            let named = named.ok_or_else(|| UnknownOp(word.into()))?;
            Ok(if word.starts_with('-') { ops - named } else { ops | named })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operation_fits_a_set_and_a_record() {
        for &op in Op::ALL {
            assert!((op as u8) < 64 && op.args().len() <= crate::MAX_ARGS, "{op:?}");
            assert_eq!((Op::from_name(op.name()), Op::from_number(op as u8)), (Some(op), Some(op)));
            assert!(Ops::from(op.domain()).contains(op), "{op:?}");
            if op.domain() == Domain::Api {
                assert!(matches!(op.args(), [Arg::Endpoint, .., Arg::Error]), "{op:?}");
            }
        }
    }

    #[test]
    fn lists_are_read_from_the_left() {
        assert_eq!("API, mark,-poll".parse(), Ok((Ops::from(Domain::Api) | Op::Mark) - Op::Poll));
        assert_eq!("-activity,sent".parse(), Ok((Ops::ALL - Domain::Activity) | Op::Sent));
        assert!("api,sned".parse::<Ops>().unwrap_err().to_string().starts_with("\"sned\" is not"));
    }
}
