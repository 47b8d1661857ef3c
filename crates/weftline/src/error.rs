//! What can go wrong, in words that name the cause.

use std::io;

use weftline_link::AddressError;
use weftline_mem::device::DeviceError;
use weftline_proto::{Completion, Engine, Envelope, Fault, Peer};

use crate::config::ConfigError;
use crate::expiry;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or an operation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The peer died, closed its endpoint, or cannot be reached. Other peers are unharmed.
    #[error("{name} is gone: {reason}")]
    #[non_exhaustive]
    PeerFailed {
        /// Which peer.
        peer: Peer,
        /// Its rank and host, its number, and its endpoint's public name.
        name: String,
        /// What happened, and what was tried.
        reason: String,
    },
    /// The peer would not, or could no longer, do its part.
    #[error("{name}: {fault}")]
    #[non_exhaustive]
    Refused {
        /// Which peer.
        peer: Peer,
        /// Its rank and host, its number, and its endpoint's public name.
        name: String,
        /// Why.
        fault: Fault,
    },
    /// The message was longer than the buffer, which holds its start. The rest is dropped.
    #[error("a message of {} bytes from {name} does not fit a buffer of {stored}", envelope.len)]
    #[non_exhaustive]
    Truncated {
        /// The message, with its true length.
        envelope: Envelope,
        /// Its sender's rank and host. One pointer, since every completion has room for an error.
        #[doc(hidden)]
        name: Box<String>,
        /// How many bytes were stored.
        stored: usize,
    },
    /// The message is longer than the receive may allocate, or than could be allocated. It still waits.
    #[error("a message of {} bytes from {:?} is longer than may be allocated for it", envelope.len, envelope.peer)]
    #[non_exhaustive]
    TooLong {
        /// The message.
        envelope: Envelope,
    },
    /// The time set by [`Endpoint::set_timeout`](crate::Endpoint::set_timeout) ran out.
    ///
    /// Its text goes on to say what was awaited, from whom, and which messages have come instead. Those words belong to
    /// the thread that got the error, and last until that thread's next timeout.
    #[error("the operation timed out{}", expiry::explanation())]
    TimedOut,
    /// The operation was cancelled in time.
    #[error("the operation was cancelled")]
    Cancelled,
    /// The shared endpoint, the listener or the server has been closed.
    #[error("the endpoint, listener or server has been closed")]
    Closed,
    /// The peer has no stream listener, or no server, at this port.
    #[error("nothing listens at port {port} of {name}")]
    #[non_exhaustive]
    NotListening {
        /// Which peer.
        peer: Peer,
        /// Its rank and host, and its number.
        name: Box<str>,
        /// Which port.
        port: u16,
    },
    /// The peer's listener or server has as many streams or requests waiting as it may.
    #[error("port {port} of {name} has a full backlog")]
    #[non_exhaustive]
    Overloaded {
        /// Which peer.
        peer: Peer,
        /// Its rank and host, and its number.
        name: Box<str>,
        /// Which port.
        port: u16,
    },
    /// The server failed the call, or dropped it unanswered.
    #[error("the call to {name} failed: {reason}")]
    #[non_exhaustive]
    CallFailed {
        /// Which peer.
        peer: Peer,
        /// Its rank and host, and its number.
        name: Box<str>,
        /// In the server's words.
        reason: String,
    },
    /// The stream can carry no more in this direction.
    #[error("the stream is closed: {reason}")]
    #[non_exhaustive]
    StreamClosed {
        /// Why.
        reason: &'static str,
    },
    /// No listener let us in.
    #[error("cannot connect: {tried}")]
    #[non_exhaustive]
    Connect {
        /// Each socket address that was tried, and how it failed.
        tried: String,
    },
    /// A group could not be joined, or one of its collectives has failed.
    #[error("{reason}")]
    #[non_exhaustive]
    Group {
        /// How.
        fault: GroupFault,
        /// The ranks that it is due to.
        ranks: Vec<usize>,
        /// What happened, with those ranks and their hosts.
        reason: String,
    },
    /// The arguments are wrong, or pass a limit.
    #[error("{0}")]
    Invalid(String),
    /// The operating system refused something.
    #[error("{doing}: {}", weftline_link::explain(source))]
    #[non_exhaustive]
    System {
        /// What we were doing.
        doing: String,
        /// What it said.
        source: io::Error,
    },
    /// GPU memory cannot be used.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// A setting is wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// Some bytes or text are not an address.
    #[error(transparent)]
    Address(#[from] AddressError),
}

/// Why a group has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupFault {
    /// Two ranks made calls that do not fit together.
    Mismatch = 0,
    /// A rank has died, or left.
    Lost = 1,
    /// Some ranks did not arrive in time.
    TimedOut = 2,
    /// A rank has given the group up.
    Aborted = 3,
}

/// What a call gets in a forked child.
#[cold]
pub(crate) fn inherited() -> Error {
    Error::Invalid("this endpoint was opened before a fork; a child process must open its own".into())
}

/// With the kind that a socket would give. The error itself is inside.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::TimedOut | Error::Group { fault: GroupFault::TimedOut, .. } => io::ErrorKind::TimedOut,
            Error::PeerFailed { .. } => io::ErrorKind::ConnectionReset,
            Error::Closed | Error::Cancelled => io::ErrorKind::ConnectionAborted,
            Error::StreamClosed { .. } => io::ErrorKind::BrokenPipe,
            Error::NotListening { .. } | Error::Overloaded { .. } | Error::Connect { .. } => {
                io::ErrorKind::ConnectionRefused
            }
            Error::Invalid(_) | Error::Config(_) | Error::Address(_) => io::ErrorKind::InvalidInput,
            Error::System { source, .. } => source.kind(),
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

impl Error {
    /// [`Error::TimedOut`], with the words for the wait that has just run out on this thread.
    #[doc(hidden)]
    #[cold]
    pub fn timed_out() -> Self {
        expiry::report();
        Self::TimedOut
    }

    /// Refuses a message that is longer than may be allocated.
    #[doc(hidden)]
    pub fn check_len(envelope: Envelope, max_len: usize) -> Result<()> {
        if envelope.len > max_len { Err(Self::TooLong { envelope }) } else { Ok(()) }
    }

    pub(crate) fn system<E: Into<io::Error>>(doing: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |source| Self::System { doing: doing.into(), source: source.into() }
    }

    #[cold]
    pub(crate) fn of_fault(engine: &Engine, peer: Option<Peer>, fault: Fault) -> Self {
        let Some(peer) = peer.filter(|_| fault != Fault::Cancelled) else {
            return if fault == Fault::Cancelled {
                Self::Cancelled
            } else {
                Self::Invalid(fault.to_string())
            };
        };
        let (name, unexplained) = match engine.address(peer) {
            Some(address) => (
                format!("{} ({address:?})", engine.title(peer)).replace(") (", ", "),
                "this endpoint is closing the channel",
            ),
            None if engine.has_forgotten(peer) => (format!("{peer:?}"), "it ended long ago"),
            None => return Self::Invalid(format!("{peer:?} is not one that this endpoint gave out")),
        };
        match fault {
            Fault::Invalid => Self::Invalid(fault.to_string()),
            Fault::PeerFailed => {
                let reason = engine.ending(peer).map_or(unexplained, |ending| &ending.reason);
                Self::PeerFailed { peer, name, reason: reason.into() }
            }
            fault => Self::Refused { peer, name, fault },
        }
    }

    /// A completion, or the error that it stands for.
    #[inline(always)]
    pub(crate) fn check(engine: &Engine, completion: Completion) -> Result<Completion> {
        match completion.fault {
            None => Ok(completion),
            Some(fault) => Err(Self::of_completion(engine, &completion, fault)),
        }
    }

    #[cold]
    fn of_completion(engine: &Engine, completion: &Completion, fault: Fault) -> Self {
        match (fault, Envelope::of(completion)) {
            (Fault::Truncated, Some(envelope)) => {
                Self::Truncated { envelope, name: engine.title(envelope.peer).into(), stored: completion.len }
            }
            (Fault::TooLong, Some(envelope)) => Self::TooLong { envelope },
            _ => Self::of_fault(engine, completion.peer, fault),
        }
    }
}
