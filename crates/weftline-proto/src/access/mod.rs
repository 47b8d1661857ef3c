//! What a user says of a remote memory access.

mod series;

use weftline_link::{Span, SpanMut};

pub(crate) use self::series::Segment;
pub use self::series::Series;
use crate::atomic::AtomicRequest;
use crate::completion::{Kind, Level, Report};
use crate::frame::Extent;
use crate::memory::{Source, Target};
use crate::request::RequestId;

/// Where in a region an access goes.
#[derive(Debug)]
pub enum Place {
    /// From this offset on.
    At(u64),
    /// These pairs of offset and length, end to end.
    List(Vec<[u64; 2]>),
}

/// What an access does.
#[derive(Debug)]
pub enum Request {
    /// Writes, and then perhaps notifies the region's owner with this value.
    Put(Source, Option<u64>),
    /// Reads.
    Get(Target),
    /// Changes elements atomically, one by one.
    Atomic(AtomicRequest),
    /// Completes once every earlier access to the peer has, and is visible. It reports the failure of
    /// any put that had already completed.
    Flush,
    /// Writes or reads, in many lists.
    Series(Box<Series>),
}

/// A put or a get of one piece of host memory.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Plain<'a> {
    Put(Span<'a>),
    Get(SpanMut<'a>),
}

/// All of an access but its memory.
#[derive(Clone, Copy, Debug)]
pub struct AccessOptions {
    /// The region's key.
    pub key: u64,
    /// When a put completes.
    pub level: Level,
    /// A put's buffer is free on return.
    pub inject: bool,
    /// It starts only once every earlier access to the peer has completed.
    pub fence: bool,
    /// To whom it completes.
    pub report: Report,
}

/// An access that has been posted, and has neither been sent as frames nor completed.
#[derive(Debug)]
pub(crate) struct QueuedAccess {
    pub id: u64,
    pub request: Request,
    pub place: Place,
    pub options: AccessOptions,
    /// `None` if its caller was told that it is done.
    pub record: Option<RequestId>,
    /// A put's source is our own copy.
    pub held: bool,
    /// Frames carry it, and flushes have counted it: a device has failed it once, or it is a segment.
    pub framed: bool,
}

impl Request {
    /// What its completion calls it.
    #[inline]
    pub fn kind(&self) -> Kind {
        match self {
            Self::Put(..) => Kind::Put,
            Self::Get(_) => Kind::Get,
            Self::Atomic(_) => Kind::Atomic,
            Self::Flush => Kind::Flush,
            Self::Series(series) => series.kind,
        }
    }

    /// The bytes that it moves.
    #[inline]
    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        match self {
            Self::Put(source, _) => source.len(),
            Self::Get(target) => target.len(),
            Self::Atomic(atomic) => atomic.len(),
            Self::Flush => 0,
            Self::Series(series) => series.len,
        }
    }

    pub(crate) fn notifies(&self) -> bool {
        match self {
            Self::Put(_, notify) => notify.is_some(),
            Self::Series(series) => series.notice.is_some(),
            _ => false,
        }
    }
}

impl Place {
    pub(crate) fn pieces(&self) -> usize {
        if let Self::List(pieces) = self { pieces.len() } else { 0 }
    }

    pub(crate) fn extent(&self, key: u64, len: usize) -> Extent {
        let offset = match self {
            Self::At(offset) => *offset,
            Self::List(pieces) => pieces.first().map_or(0, |piece| piece[0]),
        };
        Extent { key, offset, len: len as u64, listed: matches!(self, Self::List(_)) }
    }
}
