//! The `shm` link: rings in sealed segments, passed over a Unix socket.
//!
//! This file keeps the set of paths, [`polling`] decides which of them are read, and [`pair`] moves the bytes.

mod bulk;
mod chooser;
mod cross_copy;
mod direct;
mod doorbell;
mod grant;
mod notice;
mod pair;
mod polling;
mod region;
mod ring;
mod segment;
mod setup;
mod stores;

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use slab::Slab;

pub use self::polling::{Answer, InPlace, InPlaceLink};
use self::{direct::DirectAccess, notice::Notice, pair::Found, pair::Pair, region::MappedRegion};
use self::{segment::MappedDoorbell, setup::Own, setup::Setup, setup::Step};
use crate::{
    Chunk, Direct, Driver, Exposure, Fetch, Greeted, Head, Interest, Limits, Link, LinkId, PathEvent, PathId,
    PathInfo, Poller, Share, Sink, Span, Window, explain, sync,
};

/// This many pairs get their outgoing bulk areas at the first use, and keep them while idle.
const FREE_BULK_AREAS: usize = 6;
/// Any other earns its own by sending this much without it.
const BYTES_FOR_BULK_AREA: u64 = 64 << 10;
/// How many pairs may take long laps: more, until the rings of many peers need the memory.
const MAX_LONG_LAPS: [usize; 2] = [3, 1];
const FEW_PEERS: usize = 32;
/// A pair earns long laps by writing this much between two sweeps.
const BYTES_FOR_LONG_LAPS: u64 = 1 << 20;
/// A polled ring or a bulk area unused for this long goes to whoever needs it.
const IDLE: Duration = Duration::from_millis(5);

struct Path {
    pair: Pair,
    /// The polled path whose turn follows this one's.
    next: PathId,
    /// Its place in `polled`.
    place: Option<usize>,
    /// It is in `rung`.
    has_rung: bool,
    /// The sleep that its latest frames followed, and the ring's position before them.
    recent_sleep: u64,
    recent_position: u32,
    swept_position: u32,
    swept_bulk_use: u64,
    /// The peer's process as the kernel names it here, while fetching from it works.
    pid: Option<i32>,
    /// Whether we take up its grants, and our own to it.
    may_write: bool,
    grants: grant::Grants,
    regions: HashMap<u64, MappedRegion>,
}

/// The paths that are up, by [`PathId::index`]. Those of other links have none.
#[derive(Default)]
struct Paths(Vec<Option<Box<Path>>>);

impl Paths {
    #[inline(always)]
    fn get(&mut self, id: PathId) -> Option<&mut Path> {
        self.0.get_mut(id.index())?.as_deref_mut()
    }

    fn insert(&mut self, id: PathId, path: Path) {
        self.0.resize_with(self.0.len().max(id.index() + 1), || None);
        self.0[id.index()] = Some(Box::new(path));
    }

    fn remove(&mut self, id: PathId) -> Option<Box<Path>> {
        self.0.get_mut(id.index())?.take()
    }
}

/// Stands where a path of this link is expected and there is none.
const NO_PATH: PathId = PathId::new(LinkId::SELF, 0);

fn path_in(slot: usize) -> PathId {
    PathId::new(LinkId::SHM, slot)
}

/// The `shm` link of one endpoint.
pub(crate) struct Shm {
    paths: Paths,
    /// The path that the next poll reads first.
    first: PathId,
    doorbell: MappedDoorbell,
    /// The busy paths, whose writers need not ring, and the place at which the last poll left them.
    polled: Vec<PathId>,
    rotation: usize,
    /// The other paths that may have frames. Each is read until it is found empty.
    rung: VecDeque<PathId>,
    /// The slots in use, each with its set-up while that lasts.
    slots: Slab<Option<Box<Setup>>>,
    /// `None` if the link is not to have paths.
    doorbell_file: Option<OwnedFd>,
    /// The paths that hold bulk areas, and whether another was refused long laps.
    bulk_holders: BTreeSet<PathId>,
    bulk_wanted: bool,
    /// How many of them take long laps.
    long_laps: usize,
    heavy_fences: bool,
    sleeps: u64,
    armed: bool,
    last_sweep: Instant,
    direct: DirectAccess,
    poller: Poller,
}

impl Shm {
    /// `cross_copy` forces or forbids fetching from a peer's memory; `None` measures.
    pub fn new(poller: Poller, cross_copy: Option<bool>) -> io::Result<Self> {
        Ok(Self {
            paths: Paths::default(),
            first: NO_PATH,
            doorbell: MappedDoorbell::private()?,
            polled: Vec::new(),
            rotation: 0,
            rung: VecDeque::new(),
            slots: Slab::new(),
            doorbell_file: None,
            bulk_holders: BTreeSet::new(),
            bulk_wanted: false,
            long_laps: 0,
            heavy_fences: sync::accept_heavy_fences(),
            sleeps: 0,
            armed: false,
            last_sweep: Instant::now(),
            direct: DirectAccess::new(cross_copy)?,
            poller,
        })
    }

    /// Lets it have paths. Until then a poll of it finds nothing.
    pub fn enable(&mut self) -> io::Result<()> {
        let (doorbell, file) = MappedDoorbell::create()?;
        (self.doorbell, self.doorbell_file) = (doorbell, Some(file));
        Ok(())
    }

    /// Drops the pairs that were still being set up.
    pub fn shut_down(&mut self) {
        self.slots.retain(|_, setup| setup.is_none());
    }

    /// The pair of `id`, given a bulk area if it has earned one.
    #[inline(always)]
    fn pair_for_bulk(&mut self, id: PathId) -> Option<&mut Pair> {
        if !self.paths.get(id)?.pair.long_laps {
            self.review_bulk_area(id);
        }
        Some(&mut self.paths.get(id)?.pair)
    }

    #[inline(never)]
    fn review_bulk_area(&mut self, id: PathId) {
        let most_long = MAX_LONG_LAPS[usize::from(self.slots.len() > FEW_PEERS)];
        let Some(Path { pair, swept_bulk_use, .. }) = self.paths.get(id) else { return };
        if !pair.has_bulk {
            pair.has_bulk =
                self.bulk_holders.len() < FREE_BULK_AREAS || pair.bulk_missed >= BYTES_FOR_BULK_AREA;
            if pair.has_bulk {
                self.bulk_holders.insert(id);
            }
        } else if pair.bulk_use() - *swept_bulk_use >= BYTES_FOR_LONG_LAPS {
            if self.long_laps < most_long {
                self.long_laps += 1;
                pair.take_long_laps();
            } else {
                self.bulk_wanted = true;
            }
        }
    }

    /// Takes bulk areas from the pairs that have stopped using them, if the memory is needed.
    fn sweep_bulk_areas(&mut self) {
        let wanted = std::mem::take(&mut self.bulk_wanted) || self.bulk_holders.len() > FREE_BULK_AREAS;
        self.long_laps = 0;
        self.bulk_holders.retain(|&id| {
            let Some(path) = self.paths.get(id) else { return false };
            let idle =
                std::mem::replace(&mut path.swept_bulk_use, path.pair.bulk_use()) == path.pair.bulk_use();
            let keeps = !(wanted && idle && path.pair.give_up_bulk());
            self.long_laps += usize::from(path.pair.long_laps);
            keeps
        });
    }

    fn own(&self, slot: usize) -> io::Result<Own<'_>> {
        let doorbell = self.doorbell_file.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        Ok(Own { doorbell, slot, heavy_fences: self.heavy_fences })
    }

    fn advance_setup(&mut self, slot: usize, setup: Setup, sink: &mut dyn Sink) -> io::Result<()> {
        let mut pair = match setup.advance(self.own(slot)?)? {
            Step::Waiting(setup) => {
                self.slots[slot] = Some(Box::new(setup));
                return Ok(());
            }
            Step::Done(pair) => pair,
        };
        let info = PathInfo { durable: true, latency_ns: 100, route: "shared memory".into() };
        sink.event(path_in(slot), PathEvent::Up(info));
        let (pid, may_write) = self.direct.process_of(&pair.socket);
        pair.review(Instant::now(), self.direct.overruled(pid));
        // The peer may have rung already.
        self.rung.push_back(path_in(slot));
        let path = Path {
            next: NO_PATH,
            place: None,
            has_rung: true,
            recent_sleep: self.sleeps,
            recent_position: pair.read_position(),
            swept_position: 0,
            swept_bulk_use: 0,
            pid,
            may_write,
            grants: Default::default(),
            regions: HashMap::new(),
            pair,
        };
        self.paths.insert(path_in(slot), path);
        Ok(())
    }

    fn read_notices(&mut self, slot: usize, sink: &mut dyn Sink) -> io::Result<()> {
        let Some(path) = self.paths.get(path_in(slot)) else { return Ok(()) };
        for _ in 0..16 {
            match Notice::receive(&path.pair.socket)? {
                None => break,
                Some((Notice::Region { key, len, base, rights }, files)) => {
                    // Without the mapping, frames serve.
                    match files.first().map(|file| MappedRegion::open(file, len as usize, base, rights)) {
                        Some(Ok(region)) => {
                            path.regions.insert(key, region);
                            sink.event(path_in(slot), PathEvent::Shared(key));
                        }
                        failed => {
                            weftline_trace::log_later!(
                                INFO,
                                "cannot map a peer's region: {:?}",
                                failed.and_then(Result::err)
                            )
                        }
                    }
                }
                Some((Notice::Revoked, _)) => {
                    for (key, _) in path.regions.extract_if(|_, region| !region.is_open()) {
                        sink.event(path_in(slot), PathEvent::Unshared(key));
                    }
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    #[cold]
    fn fail<S: Sink + ?Sized>(&mut self, id: PathId, reason: String, sink: &mut S) {
        self.shut(id);
        sink.event(id, PathEvent::Down(reason));
    }

    fn shut(&mut self, id: PathId) {
        self.unlist(id);
        if let Some(path) = self.paths.remove(id) {
            // A forked child may hold the socket too.
            let _ = path.pair.socket.shutdown(std::net::Shutdown::Both);
            if path.has_rung {
                self.rung.retain(|&rung| rung != id);
            }
            self.bulk_holders.remove(&id);
        }
    }
}

impl Link for Shm {
    #[inline(always)]
    fn send(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>, _more: bool) -> bool {
        self.send_in_place(path, (head, payload), || ()).is_some()
    }

    #[inline(always)]
    fn expect(&mut self, path: PathId) {
        self.first = path;
    }

    fn bulk_room(&mut self, path: PathId) -> usize {
        self.pair_for_bulk(path).map_or(0, Pair::bulk_room)
    }

    fn send_bulk(&mut self, path: PathId, chunk: Chunk, parts: &[Span<'_>], _more: bool) {
        if let Some(path) = self.paths.get(path) {
            path.pair.send_bulk(chunk, parts);
        }
    }

    fn limits(&mut self, path: PathId) -> Limits {
        let fetches = self.paths.get(path).is_some_and(|path| path.pair.peer_advises_fetch());
        Limits { eager_bytes: 64 << 10, push_bytes: if fetches { 0 } else { 4 * bulk::CHUNK_BYTES } }
    }

    fn close(&mut self, path: PathId) {
        self.shut(path);
        self.slots.try_remove(path.slot());
    }

    unsafe fn expose(&mut self, path: PathId, parts: &[Span<'_>], ticket: &mut Vec<u8>) -> Option<Exposure> {
        self.direct.expose(path, parts, ticket)
    }

    fn retract(&mut self, exposure: Exposure) {
        self.direct.retract(exposure);
    }

    unsafe fn fetch(&mut self, path: PathId, fetch: Fetch<'_>) -> Direct {
        self.paths.get(path).map_or(Direct::Declined, |path| self.direct.fetch(path, &fetch))
    }

    unsafe fn share(&mut self, id: PathId, share: Share<'_>) {
        if let Some(path) = self.paths.get(id) {
            self.direct.share(id.slot(), &path.pair.socket, share);
        }
    }

    fn unshare(&mut self, key: u64) {
        for slot in self.direct.unshare(key) {
            // The region's own word stops the peer. This only lets it unmap sooner.
            let _ = self.paths.get(path_in(slot)).map(|path| Notice::Revoked.send(&path.pair.socket, &[]));
        }
    }

    #[inline]
    fn window(&mut self, path: PathId, key: u64) -> Option<Window<'_>> {
        Some(self.paths.get(path)?.regions.get(&key)?.window())
    }
}

impl Driver for Shm {
    fn adopt(&mut self, greeted: Greeted) -> io::Result<PathId> {
        let slot = self.slots.vacant_key();
        let socket = self.poller.watch(greeted.socket, slot as u32, Interest::Read)?;
        let setup = Setup::start(socket, greeted.dialed, self.own(slot)?)?;
        Ok(path_in(self.slots.insert(Some(Box::new(setup)))))
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        self.poll_into(sink)
    }

    fn ready(&mut self, token: u32, sink: &mut dyn Sink) -> bool {
        let slot = token as usize;
        let result = match self.slots.get_mut(slot).and_then(Option::take) {
            Some(setup) => self.advance_setup(slot, *setup, sink),
            None => self.read_notices(slot, sink),
        };
        if let Err(error) = result {
            self.drain(path_in(slot), sink);
            let reason = match error.kind() {
                io::ErrorKind::ConnectionReset => "its process ended, or closed the connection".into(),
                _ => explain(&error),
            };
            self.fail(path_in(slot), reason, sink);
        }
        true
    }

    fn tick(&mut self, now: Instant, sink: &mut dyn Sink) -> Option<Instant> {
        // A program that keeps finding what it wants on one path would never read the others.
        if self.polled.len() + self.rung.len() > 1 || self.doorbell.has_rung() {
            self.read_all(sink);
        }
        for &id in self.polled.iter().chain(&self.rung).chain(&self.bulk_holders) {
            if let Some(path) = self.paths.get(id) {
                path.pair.review(now, self.direct.overruled(path.pid));
                path.pair.publish();
            }
        }
        if now >= self.last_sweep + IDLE {
            self.last_sweep = now;
            self.stop_polling_idle_paths();
            self.sweep_bulk_areas();
        }
        None
    }

    fn arm(&mut self) {
        let mut needs_fence = self.stop_polling(|_| true);
        for (slot, _) in &self.slots {
            if let Some(Path { pair, .. }) = self.paths.get(path_in(slot))
                && std::mem::take(&mut pair.starved)
            {
                pair.ask_for_room();
                needs_fence = true;
            }
        }
        if needs_fence {
            sync::heavy_fence();
        }
        (self.armed, self.sleeps) = (true, self.sleeps + 1);
        self.doorbell.fall_asleep(self.sleeps);
    }

    fn disarm(&mut self) {
        self.armed = false;
        self.doorbell.wake_up();
    }

    fn drain(&mut self, id: PathId, sink: &mut dyn Sink) {
        let Some(path) = self.paths.get(id) else { return };
        // One ring's worth, in case the writer lives after all and keeps going.
        for _ in 0..ring::CELLS {
            if matches!(path.pair.deliver(id, sink), Ok(Found::Nothing) | Err(_)) {
                break;
            }
        }
    }
}
