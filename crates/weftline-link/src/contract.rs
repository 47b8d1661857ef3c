//! What the engine may ask of a link, and what a link tells the engine.
//!
//! A *path* is one reliable, ordered pipe to one peer, until it dies. It carries *frames* (a code, a
//! few words and a small payload, delivered whole) and *bulk* (numbered bytes of a transfer, which
//! the link may cut anywhere), in the order given. A link whose wire loses or reorders repairs that
//! itself; the engine repairs the loss of a whole path. A link keeps no pointer past the call that
//! gave it, except where a method says so.

use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use weftline_mem::device::Block;

use crate::{Address, Greeted, LinkId, PathId, Protection, SharedMemory, Span, SpanMut};

/// The most words in a frame's head.
pub const MAX_HEAD_WORDS: usize = 7;
/// Every link carries a frame with this many bytes of payload. Only one that is built in place may have more.
pub const MAX_PAYLOAD: usize = 8192;
/// The most that such a frame [may have](crate::InPlaceLink::fill_in_place).
pub const MAX_FILLED: usize = 768 << 10;
/// The most that [`Link::expose`] may add to a ticket. It bounds what a waiting message costs its receiver.
pub const MAX_TICKET: usize = 256;
/// The most parts in one call that gathers or scatters.
pub const MAX_PARTS: usize = 256;
/// How often a device's idle paths are tried, so that a receiver finds out about a dead host.
pub const IDLE_PULSE: Duration = Duration::from_secs(3);
/// After so many of those, a path is [idle](PathEvent::Idle).
pub const IDLE_PULSES: u32 = 4;
/// Why a path that [rests](Driver::rest) is down.
pub(crate) const RESTING: &str = "it is idle, and comes back when there is traffic (WEFTLINE_IDLE_PATHS)";

/// The engine's part of a frame, opaque to links.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head<'a> {
    /// Any value but `u16::MAX`, which links use to mark bulk.
    pub code: u16,
    /// At most [`MAX_HEAD_WORDS`].
    pub words: &'a [u64],
}

impl Head<'_> {
    /// Lends a copy to a call that is not inlined, so that the other branches need not store the head.
    #[inline(always)]
    pub fn copied<R>(self, with: impl FnOnce(Head<'_>) -> R) -> R {
        match *self.words {
            [word] => with(Head { code: self.code, words: &[word] }),
            _ => with(self),
        }
    }
}

/// Where some bulk bytes belong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    /// The transfer's number, opaque to links.
    pub transfer: u64,
    /// The first byte's place in the transfer.
    pub offset: u64,
}

/// What a path is like, fixed for its life.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathInfo {
    /// It ends only when the peer does, so the engine keeps no copies to replay.
    pub durable: bool,
    /// Frames take the usable path with the least. An estimate is enough.
    pub latency_ns: u32,
    /// For people: "10.0.0.1 to 10.0.0.2:4000".
    pub route: String,
    /// What keeps others from its bytes.
    pub protection: Protection,
}

/// How a path would like messages cut, at this moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Longer messages wait at the sender for their receive. At least 4 KiB is always assumed.
    pub eager_bytes: usize,
    /// How much of a longer message to send behind its header, in the hope that it is expected.
    pub push_bytes: usize,
    /// A message that could be pushed whole waits for room to be, since a round trip costs more.
    pub push_waits: bool,
    /// How much bulk to send between two polls.
    pub slice_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { eager_bytes: 64 << 10, push_bytes: 0, push_waits: false, slice_bytes: 1 << 20 }
    }
}

/// How a path is getting on with what it has been given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pace {
    /// Its measured speed while busy, or 0 if that is not known yet.
    pub bytes_per_second: u64,
    /// How much it has taken and not yet delivered.
    pub backlog_bytes: usize,
}

/// News of one path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PathEvent {
    /// It carries frames from now on. Comes once, before any frame.
    Up(PathInfo),
    /// Nothing gets through, but it may recover.
    Stalled,
    /// It recovered.
    Healed,
    /// Whether the peer has long left our records without a receipt. It may only be busy, so the path stays in use,
    /// and is given up only if the peer answers calls meanwhile.
    Doubted(bool),
    /// It has had nothing to carry for [`IDLE_PULSES`], and holds a device's resources.
    Idle,
    /// One end is about to close it for that, which is no failure.
    Resting,
    /// This many more of its records have failed their integrity check, at either end.
    Rejected(u64),
    /// It is dead, for this reason, and says nothing more. May come in place of `Up`.
    Down(String),
    /// A direct operation that had [`Direct::Started`] ended. `Down` ends all of them, as failures.
    Finished {
        /// As given when it started.
        token: u64,
        /// If not, the engine does the work with frames, where that is safe.
        ok: bool,
    },
    /// The peer opened the region with this key to [`Link::window`] or [`Link::access`].
    Shared(u64),
    /// It has closed that region again.
    Unshared(u64),
}

/// Whether a link should go on delivering.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// Deliver what else has come.
    Continue,
    /// Leave the rest for the next poll, if that is cheap: the user will post a receive for it.
    Pause,
}

/// Where a link delivers.
pub trait Sink {
    /// One whole frame.
    fn frame(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>) -> Flow;

    /// Bulk bytes, for the sink to copy.
    fn bulk(&mut self, path: PathId, chunk: Chunk, bytes: Span<'_>) -> Flow;

    /// Lets `fill` write up to `len` bulk bytes straight to where they belong. It is given at most
    /// [`MAX_PARTS`] parts, and returns how many bytes it wrote. Returns `None`, without calling it,
    /// if the bytes have no such place: pass those to [`Sink::bulk`].
    fn land(
        &mut self,
        _path: PathId,
        _chunk: Chunk,
        _len: usize,
        _fill: &mut dyn FnMut(&[SpanMut<'_>]) -> usize,
    ) -> Option<Flow> {
        None
    }

    /// News of a path.
    fn event(&mut self, path: PathId, event: PathEvent);
}

/// For paths that are closed, and so have nothing to report.
pub(crate) struct Nobody;

impl Sink for Nobody {
    fn frame(&mut self, _: PathId, _: Head<'_>, _: Span<'_>) -> Flow {
        Flow::Continue
    }

    fn bulk(&mut self, _: PathId, _: Chunk, _: Span<'_>) -> Flow {
        Flow::Continue
    }

    fn event(&mut self, _: PathId, _: PathEvent) {}
}

/// How many paths to one peer a link can use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rails {
    /// The link is off.
    #[default]
    None,
    /// One for each of the peer's network interfaces.
    PerInterface,
    /// This many, below 255, whichever interface carries the handshake.
    Fixed(u8),
}

/// Where a path leads.
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    /// The peer.
    pub address: Address,
    /// Of paths that are equally quick, the one with the lowest is preferred.
    pub rail: u8,
    /// The peer's number for the channel, which is higher for each that it begins.
    pub epoch: u64,
    /// That channel has been [forgotten](Transport::forget) here.
    pub is_stale: bool,
}

impl Destination {
    /// On the first rail, in a first channel.
    pub fn first(address: Address) -> Self {
        Self { address, rail: 0, epoch: 1, is_stale: false }
    }
}

/// A sink that also follows whole peers: what a [`Transport`] delivers to.
pub trait PeerSink: Sink {
    /// Says where `path` leads. Comes just before its [`PathEvent::Up`].
    fn introduce(&mut self, path: PathId, to: Destination);

    /// `peer` has no path that works, but its host still takes calls for it: it is busy, not dead.
    fn alive(&mut self, _peer: &Address) {}

    /// Whether `path` has been introduced, and not closed since.
    fn knows(&self, path: PathId) -> bool;

    /// `peer` is known to be gone, not to be there at all, or to have begun another channel. No path to it comes up
    /// until it has been [forgotten](Transport::forget).
    fn lost(&mut self, peer: &Address, reason: String);
}

/// The fate of a direct operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direct {
    /// It is complete.
    Done,
    /// [`PathEvent::Finished`] will follow. The link uses the memory until then, or until `close`.
    Started,
    /// Not now. A link that is only short of room says so, and wakes a sleeper when it has some.
    Later,
    /// Use frames.
    Declined,
}

/// Memory that a peer may fetch, until retracted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exposure {
    /// The link that holds it.
    pub link: LinkId,
    /// That link's name for it.
    pub id: u64,
}

/// A request to copy part of what a peer exposed.
#[derive(Debug)]
pub struct Fetch<'a> {
    /// From the peer's [`Link::expose`], unchecked. After a failover it may be another path's.
    pub ticket: &'a [u8],
    /// The first byte wanted.
    pub offset: u64,
    /// The length of the whole transfer, for links that choose by size.
    pub total: u64,
    /// Where the bytes go.
    pub into: &'a [SpanMut<'a>],
    /// Comes back in [`PathEvent::Finished`].
    pub token: u64,
}

/// What peers may do to a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rights(u8);

impl Rights {
    /// Get from it.
    pub const READ: Self = Self(1);
    /// Put into it.
    pub const WRITE: Self = Self(2);
    /// Run atomic operations on it.
    pub const ATOMIC: Self = Self(4);
    /// Nothing.
    pub const NONE: Self = Self(0);
    /// All three.
    pub const ALL: Self = Self(7);

    /// Whether every right of `other` is among these.
    #[inline]
    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub(crate) fn bits(self) -> u8 {
        self.0
    }

    pub(crate) fn from_bits(bits: u8) -> Self {
        Self(bits & Self::ALL.0)
    }
}

impl std::ops::BitOr for Rights {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A region that a peer has shown it holds the key to.
#[derive(Clone, Copy, Debug)]
pub struct Share<'a> {
    /// Its key.
    pub key: u64,
    /// Its bytes.
    pub bytes: Span<'a>,
    /// The offset by which peers name its first byte.
    pub base: u64,
    /// What peers may do.
    pub rights: Rights,
    /// Its owner accepts a network card's atomics.
    pub native_atomics: bool,
    /// What backs it, if it can be mapped.
    pub backing: Option<&'a SharedMemory>,
}

/// A peer's region, mapped into this process.
#[derive(Clone, Copy, Debug)]
pub struct Window<'a> {
    /// Its bytes. They can be written only if `rights` has more than `READ`.
    pub bytes: Span<'a>,
    /// See [`Share::base`].
    pub base: u64,
    /// What the owner allows.
    pub rights: Rights,
    /// Zero once the owner has revoked it.
    pub open: &'a AtomicU64,
    /// A clone keeps the bytes mapped.
    pub mapping: &'a std::sync::Arc<weftline_sys::memory::SharedMapping>,
}

/// A remote access that a network card might do by itself.
#[derive(Clone, Copy, Debug)]
pub enum Access<'a> {
    /// Write these bytes. Finished means that they are visible.
    Put(Span<'a>),
    /// Read into these bytes.
    Get(SpanMut<'a>),
    /// Add to a 64-bit word, and store what it was.
    #[allow(missing_docs)]
    FetchAdd { add: u64, old: SpanMut<'a> },
    /// Replace a 64-bit word if it is as expected, and store what it was.
    #[allow(missing_docs)]
    CompareSwap { expected: u64, new: u64, old: SpanMut<'a> },
}

/// The longest payload that a call handles in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
pub enum Reach {
    /// It is copied with no call. With its head, it fills a pair of cache lines, which travel together.
    Line = 112,
    /// A frame that is built in place may hold this much, if its pair has a bulk area. A longer message gains more
    /// from being copied by both ends at once than it loses by needing a request.
    Frame = 2 * MAX_PAYLOAD,
}

const _: () = assert!(Reach::Frame as usize == crate::memmove::MOST_BACKWARDS);

/// What the engine asks of a link. Calls on a path that is down are harmless.
pub trait Link {
    /// Takes a frame, or returns `false` if there is no room; it then wakes a sleeper when there is.
    /// With `more`, another frame or bulk follows at once, or this one is in no hurry. The link may hold any
    /// frame until `flush`.
    fn send(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>, more: bool) -> bool;

    /// Takes the last frame before the path is closed. A link that queues frames takes it however full that is.
    fn send_last(&mut self, path: PathId, head: Head<'_>) {
        self.send(path, head, Span::EMPTY, true);
    }

    /// A frame is awaited on `path`, so the next poll might look there first.
    fn expect(&mut self, _path: PathId) {}

    /// How many bulk bytes `send_bulk` would take now. With 0, it wakes a sleeper when there is room.
    fn bulk_room(&mut self, path: PathId) -> usize;

    /// Takes bulk bytes: at most [`MAX_PARTS`] parts, within what `bulk_room` just returned.
    fn send_bulk(&mut self, path: PathId, chunk: Chunk, parts: &[Span<'_>], more: bool);

    /// Sends what it has held back.
    fn flush(&mut self) {}

    /// Whether it holds frames back in the hope of more, and not for want of room.
    fn holds_frames(&self) -> bool {
        false
    }

    /// See [`Limits`].
    fn limits(&mut self, path: PathId) -> Limits;

    /// See [`Pace`]. It may cost a system call. Paths of a link that has none share bulk by their room.
    fn pace(&mut self, _path: PathId) -> Option<Pace> {
        None
    }

    /// Ends a path, up or down, and frees its slot. What was sent may still arrive. Afterwards
    /// neither the peer nor a device touches any memory by way of this path.
    fn close(&mut self, path: PathId);

    /// Offers `parts` for the peer to [`Link::fetch`], and appends what it needs to `ticket`,
    /// starting with the link's index as one byte.
    ///
    /// # Safety
    /// The parts stay readable until [`Link::retract`].
    unsafe fn expose(
        &mut self,
        _path: PathId,
        _parts: &[Span<'_>],
        _ticket: &mut Vec<u8>,
    ) -> Option<Exposure> {
        None
    }

    /// The link's way with GPU memory, if it has one.
    fn for_gpus(&mut self, _link: LinkId) -> Option<&mut dyn GpuLink> {
        None
    }

    /// Ends an exposure. A fetch that overlaps this call, or follows it, must fail.
    fn retract(&mut self, _exposure: Exposure) {}

    /// Copies from memory that the peer exposed.
    ///
    /// # Safety
    /// If this returns [`Direct::Started`], the memory stays writable as that says.
    unsafe fn fetch(&mut self, _path: PathId, _fetch: Fetch<'_>) -> Direct {
        Direct::Declined
    }

    /// Whether a peer on this host may map our memory. A mapping cannot be taken back, so another user's may not.
    fn may_map(&mut self, _path: PathId) -> bool {
        true
    }

    /// Opens a region to direct access along `path`, if the link can. Called once a path and key.
    ///
    /// # Safety
    /// The bytes stay valid, and writable if the rights need it, until [`Link::unshare`].
    unsafe fn share(&mut self, _path: PathId, _share: Share<'_>) {}

    /// Closes a region to every path. On return no device touches it.
    fn unshare(&mut self, _key: u64) {}

    /// The peer's region with this key, if it is mapped here.
    fn window(&mut self, _path: PathId, _key: u64) -> Option<Window<'_>> {
        None
    }

    /// Has the device access a region that the peer shared. It declines what the region does not
    /// allow, so that the peer can say what is wrong. A write must not begin until the path's earlier gets have
    /// ended, since those are done again if the path fails.
    ///
    /// # Safety
    /// As for [`Link::fetch`].
    unsafe fn access(
        &mut self,
        _path: PathId,
        _key: u64,
        _offset: u64,
        _what: Access<'_>,
        _token: u64,
    ) -> Direct {
        Direct::Declined
    }
}

/// The direct operations of a link whose device can reach GPU memory. Each is as in [`Link`], with the
/// same promises, but for bytes in `block`: spans only name them, and must not be followed.
#[allow(clippy::missing_safety_doc)]
pub trait GpuLink {
    /// How far the path's device is from the GPU, for choosing among paths.
    fn distance(&mut self, path: PathId, block: &Block) -> usize;

    /// See [`Link::expose`].
    unsafe fn expose(&mut self, path: PathId, block: &Block, ticket: &mut Vec<u8>) -> Option<Exposure>;

    /// See [`Link::fetch`].
    unsafe fn fetch(&mut self, path: PathId, block: &Block, fetch: Fetch<'_>) -> Direct;

    /// See [`Link::share`].
    unsafe fn share(&mut self, path: PathId, block: &Block, share: Share<'_>);
}

/// Every link of an endpoint as one, with the means to find peers: what the engine runs on.
pub trait Transport: Link {
    /// Makes paths to `peer`, and replaces those that fail, until `forget`. Peers that call us are
    /// looked after in the same way.
    fn reach(&mut self, peer: &Address);

    /// Stops looking after `peer`, and returns for people what was tried and how it failed.
    fn forget(&mut self, peer: &Address) -> String;
}

/// How the endpoint keeps one link running.
pub trait Driver: Link + Send {
    /// Starts a path on a socket whose other end has proved itself. The link reports `Up` or `Down`
    /// later, and may use the socket to set the path up, to carry it, or both.
    fn adopt(&mut self, greeted: Greeted) -> std::io::Result<PathId>;

    /// Whether `poll` only reads memory, with no system call. Such a link is polled far more often than quiet
    /// sockets are.
    fn polls_memory(&self) -> bool {
        false
    }

    /// Delivers what has come, without blocking. Returns whether anything happened.
    fn poll(&mut self, sink: &mut dyn Sink) -> bool;

    /// The descriptor that the link watches under `token` may be ready.
    fn ready(&mut self, token: u32, sink: &mut dyn Sink) -> bool;

    /// Runs timers, about every millisecond while awake, and says when they next need to run.
    fn tick(&mut self, now: Instant, sink: &mut dyn Sink) -> Option<Instant>;

    /// Prepares to sleep: what the next `poll` does not find must make a watched descriptor ready.
    fn arm(&mut self);

    /// The sleep is over, or never began.
    fn disarm(&mut self) {}

    /// Ends a path that it has reported idle. Both ends report [`PathEvent::Resting`] first.
    fn rest(&mut self, _path: PathId) {}

    /// The peer's process has ended: delivers all that it left on `path`.
    fn drain(&mut self, _path: PathId, _sink: &mut dyn Sink) {}
}
