//! Memory that the APIs in other languages lend to an operation, and keep owning.

use std::sync::Arc;

use weftline_link::SpanMut;
use weftline_mem::device::{Drivers, Memory};

use crate::device::{Place, Stream};
use crate::error::{Error, Result};
use crate::lend;
use crate::parts::{Bytes, Location, on_gpu, total_len};
use crate::remote::Piece;

/// A [`Buffer`](crate::Buffer) that someone else owns, on the host or on a GPU.
///
/// It is good for one operation. A clone, and the one that comes back, name the memory but do not lend it:
/// an operation refuses them.
#[derive(Debug, PartialEq, Eq)]
pub struct Foreign {
    start: usize,
    len: usize,
    more: Option<Arc<More>>,
    state: State,
}

/// A whole word, so that a buffer has no padding to copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
enum State {
    Fresh,
    Spent,
}

impl Clone for Foreign {
    fn clone(&self) -> Self {
        Self { more: self.more.clone(), state: State::Spent, ..*self }
    }
}

/// What whole host memory has no need of.
struct More {
    /// Whom to ask, unless it is all on the host.
    drivers: Option<&'static Drivers>,
    location: Location,
    after: Option<Stream>,
    /// The address and the length of each part.
    parts: Vec<(usize, usize)>,
    _keeper: Option<Keeper>,
}

/// Whatever keeps foreign memory. It is dropped with the buffer, on any thread.
#[doc(hidden)]
pub type Keeper = Box<dyn Send + Sync>;

impl std::panic::RefUnwindSafe for More {}

impl PartialEq for More {
    fn eq(&self, other: &Self) -> bool {
        (self.after, &self.parts) == (other.after, &other.parts)
    }
}

impl Eq for More {}

impl std::fmt::Debug for More {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} parts after {:?}", self.parts.len(), self.after)
    }
}

impl Foreign {
    /// # Safety
    /// As for [`Foreign::new`].
    #[inline(always)]
    pub(crate) unsafe fn with_drivers(
        drivers: &'static Drivers,
        bytes: Bytes,
        location: Location,
        after: Option<Stream>,
    ) -> Self {
        if location == Location::Host {
            return Self {
                start: bytes.start.expose_provenance(),
                len: bytes.len,
                more: None,
                state: State::Fresh,
            };
        }
        // SAFETY: as the caller says.
        unsafe { Self::of_parts(drivers, &[bytes], (location, after), None) }
    }

    /// # Safety
    /// As for [`Foreign::new`].
    pub(crate) unsafe fn of_parts(
        drivers: &'static Drivers,
        parts: &[Bytes],
        (location, after): (Location, Option<Stream>),
        keeper: Option<Keeper>,
    ) -> Self {
        let (len, parts) =
            (total_len(parts), parts.iter().map(|part| (part.start.expose_provenance(), part.len)));
        let parts = Vec::from_iter(parts);
        // A driver's failure is reported when the operation starts.
        let is_on_gpu = |&(start, len): &(usize, usize)| {
            len > 0
                && (location == Location::Device
                    || matches!(drivers.locate(start), Ok(Place::Device(_)) | Err(_)))
        };
        let drivers = (location != Location::Host && parts.iter().any(is_on_gpu)).then_some(drivers);
        let start = parts.first().map_or(0, |part| part.0);
        let more = More { drivers, location, after, parts, _keeper: keeper };
        Self { start, len, more: Some(more.into()), state: State::Fresh }
    }

    #[inline(always)]
    pub(crate) fn check_unspent(&self) -> Result<()> {
        let spent =
            || Error::Invalid("this foreign buffer has been used, or is a clone: make a new one".into());
        if self.state == State::Spent { Err(spent()) } else { Ok(()) }
    }

    /// Begins its one loan.
    #[inline(always)]
    pub(crate) fn spend(&mut self) -> Result<()> {
        self.check_unspent().map(|()| self.state = State::Spent)
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        self.more.as_ref().is_some_and(|more| more.drivers.is_some())
    }

    /// Its bytes on the host, unless they are in several parts.
    #[inline(always)]
    pub(crate) fn span(&self) -> Option<SpanMut<'static>> {
        let is_whole = self.more.as_ref().is_none_or(|more| more.parts.len() <= 1);
        is_whole.then(|| span_at((self.start, self.len)))
    }

    /// Those parts.
    pub(crate) fn spans(&self) -> impl Iterator<Item = SpanMut<'static>> {
        self.more.iter().flat_map(|more| &more.parts).map(|&part| span_at(part))
    }

    /// Its bytes on a GPU, or the local side of `pieces` that have been checked against its length.
    pub(crate) fn on_gpu(&self, pieces: Option<&[Piece]>) -> Result<Option<Memory>> {
        let Some(&More { drivers: Some(drivers), location, after, .. }) = self.more.as_deref() else {
            return Ok(None);
        };
        let parts = match (pieces, self.span()) {
            (None, _) => Vec::from_iter(self.spans().map(|part| Bytes::new(part.as_ptr(), part.len()))),
            (Some(pieces), Some(whole)) => {
                pieces.iter().map(|it| Bytes::new(whole.as_ptr().wrapping_add(it.local), it.len)).collect()
            }
            (Some(_), None) => return Err(not_in_one_part()),
        };
        // SAFETY: `new`'s caller vouches for them.
        Ok(unsafe { on_gpu(drivers, &parts, location, after) }?)
    }
}

#[inline(always)]
fn span_at((start, len): (usize, usize)) -> SpanMut<'static> {
    // SAFETY: `new`'s caller vouches for the bytes, and only a receive or a get writes through this.
    unsafe { SpanMut::from_raw(std::ptr::with_exposed_provenance_mut(start), len) }
}

pub(crate) fn not_in_one_part() -> Error {
    Error::Invalid("a list of pieces needs a buffer in one part".into())
}

/// A list of pieces, as the raw layer's puts and gets take it.
#[doc(hidden)]
pub struct List {
    pub parts: Vec<Bytes>,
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
