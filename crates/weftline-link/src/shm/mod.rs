//! The `shm` link: rings in sealed segments, passed over a Unix socket.
//!
//! This file keeps the set of paths, [`polling`] decides which of them are read, and [`pair`] moves the bytes.

mod bulk;
mod chooser;
mod cross_copy;
mod direct;
mod doorbell;
mod fences;
mod grant;
mod line;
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
use std::time::{Duration, Instant};

use slab::Slab;

pub use self::polling::{Answer, Glance, InPlace, InPlaceLink};
use self::region::{MappedRegion, MappedRegions};
use self::{direct::DirectAccess, fences::Fences, notice::Notice, pair::Found, pair::Pair};
use self::{polling::Loan, segment::MappedDoorbell, setup::Own, setup::Setup, setup::Step};
use crate::{
    Chunk, Direct, Driver, Exposure, Fetch, Greeted, Head, Interest, Limits, Link, LinkId, PathEvent, PathId,
    PathInfo, Poller, Share, Sink, Span, Window, explain, sync,
};

/// This many pairs get their outgoing bulk areas at the first use, and keep them while idle.
const FREE_BULK_AREAS: usize = 6;
/// Any other earns its own by sending this much without it.
const BYTES_FOR_BULK_AREA: u64 = 64 << 10;
/// How many pairs may use the whole of theirs: more, until the rings of many peers need the memory.
const MAX_WHOLE_AREAS: [usize; 2] = [3, 1];
const FEW_PEERS: usize = 32;
/// A pair earns long laps by writing this much between two sweeps.
const BYTES_FOR_LONG_LAPS: u64 = 1 << 20;
/// A polled ring or a bulk area unused for this long goes to whoever needs it.
const IDLE: Duration = Duration::from_millis(5);
/// How soon a set-up that the kernel had no room for is tried again.
const SETUP_RETRY: Duration = Duration::from_millis(20);
/// How often the pairs that have no socket are checked for a peer that has gone.
const ROLL_CALL: Duration = Duration::from_secs(2);
const GONE: &str = "its process ended, or closed the connection";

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
    is_own_user: bool,
    grants: grant::Grants,
    regions: MappedRegions,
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
    loan: Option<Loan>,
    /// The busy paths, whose writers need not ring, and the place at which the last poll left them.
    polled: Vec<PathId>,
    rotation: usize,
    /// The other paths that may have frames. Each is read until it is found empty.
    rung: VecDeque<PathId>,
    /// The slots in use, each with its set-up while that lasts.
    slots: Slab<Option<Box<Setup>>>,
    /// `None` if the link is not to have paths.
    own: Option<Own>,
    /// The set-ups to try again, and when.
    blocked: VecDeque<usize>,
    retry_at: Option<Instant>,
    /// The paths that have no socket, and when they are next checked.
    socketless: BTreeSet<PathId>,
    roll_call_at: Option<Instant>,
    /// The paths that hold bulk areas, and whether another was refused the whole of its own.
    bulk_holders: BTreeSet<PathId>,
    bulk_wanted: bool,
    /// How many of them use the whole.
    whole_areas: usize,
    sleeps: u64,
    armed: bool,
    fences: Fences,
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
            loan: None,
            polled: Vec::new(),
            rotation: 0,
            rung: VecDeque::new(),
            slots: Slab::new(),
            own: None,
            blocked: VecDeque::new(),
            retry_at: None,
            socketless: BTreeSet::new(),
            roll_call_at: None,
            bulk_holders: BTreeSet::new(),
            bulk_wanted: false,
            whole_areas: 0,
            sleeps: 0,
            armed: false,
            fences: Fences::default(),
            last_sweep: Instant::now(),
            direct: DirectAccess::new(cross_copy)?,
            poller,
        })
    }

    /// Lets it have paths. Until then a poll of it finds nothing.
    pub fn enable(&mut self) -> io::Result<()> {
        let (doorbell, file) = MappedDoorbell::create()?;
        let (heavy_fences, name) = (sync::accept_heavy_fences(), getrandom::u64().map_err(io::Error::other)?);
        (self.doorbell, self.own) =
            (doorbell, Some(Own { doorbell: file, heavy_fences, name, exchange: None }));
        Ok(())
    }

    /// Drops the pairs that were still being set up.
    pub fn shut_down(&mut self) {
        self.slots.retain(|_, setup| setup.is_none());
        self.own = None;
    }

    /// The pair of `id`, given a bulk area if it has earned one.
    #[inline(always)]
    fn pair_for_bulk(&mut self, id: PathId) -> Option<&mut Pair> {
        let pair = &self.paths.get(id)?.pair;
        if !pair.has_whole_area {
            self.review_bulk_area(id);
        }
        Some(&mut self.paths.get(id)?.pair)
    }

    #[inline(never)]
    fn review_bulk_area(&mut self, id: PathId) {
        let Some(Path { pair, swept_bulk_use, .. }) = self.paths.get(id) else { return };
        if !pair.has_bulk {
            pair.has_bulk =
                self.bulk_holders.len() < FREE_BULK_AREAS || pair.bulk_missed >= BYTES_FOR_BULK_AREA;
            if pair.has_bulk {
                self.bulk_holders.insert(id);
            }
        } else if pair.bulk_use() - *swept_bulk_use >= BYTES_FOR_LONG_LAPS {
            self.widen_bulk_area(id);
        }
    }

    /// Lets a pair that has a bulk area use the whole of it, if few others do.
    #[cold]
    fn widen_bulk_area(&mut self, id: PathId) {
        let most = MAX_WHOLE_AREAS[usize::from(self.slots.len() > FEW_PEERS)];
        let Some(path) = self.paths.get(id).filter(|path| path.pair.has_bulk) else { return };
        if self.whole_areas < most {
            self.whole_areas += 1;
            path.pair.take_whole_area();
        } else {
            self.bulk_wanted = true;
        }
    }

    /// Takes bulk areas from the pairs that have stopped using them, if the memory is needed.
    fn sweep_bulk_areas(&mut self) {
        let wanted = std::mem::take(&mut self.bulk_wanted) || self.bulk_holders.len() > FREE_BULK_AREAS;
        self.whole_areas = 0;
        self.bulk_holders.retain(|&id| {
            let Some(path) = self.paths.get(id) else { return false };
            let idle =
                std::mem::replace(&mut path.swept_bulk_use, path.pair.bulk_use()) == path.pair.bulk_use();
            let keeps = !(wanted && idle && path.pair.give_up_bulk());
            self.whole_areas += usize::from(path.pair.has_whole_area);
            keeps
        });
    }

    /// Takes a set-up as far as it goes.
    fn advance_setup(&mut self, slot: usize, sink: &mut dyn Sink) -> io::Result<()> {
        let (Some(setup), Some(own)) = (self.slots.get_mut(slot).and_then(Option::take), &mut self.own)
        else {
            return Ok(());
        };
        let (mut pair, process) = match setup.advance(own, &self.poller)? {
            Step::Waiting(setup) => {
                self.blocked.extend(setup.is_blocked().then_some(slot));
                self.slots[slot] = Some(Box::new(setup));
                return Ok(());
            }
            Step::Done(pair, process) => (pair, process),
        };
        self.socketless.extend(pair.line.socket().is_none().then_some(path_in(slot)));
        let (route, protection) = ("shared memory".into(), crate::Protection::Local);
        let info = PathInfo { durable: true, latency_ns: 100, route, protection };
        sink.event(path_in(slot), PathEvent::Up(info));
        let (pid, is_own_user) = self.direct.meet(process);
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
            // Another user could become a program with more rights, and have us write to that.
            may_write: is_own_user && pid.is_some(),
            is_own_user,
            grants: Default::default(),
            regions: MappedRegions::default(),
            pair,
        };
        self.paths.insert(path_in(slot), path);
        Ok(())
    }

    fn read_notices(&mut self, slot: usize, sink: &mut dyn Sink) -> io::Result<()> {
        let Some(path) = self.paths.get(path_in(slot)) else { return Ok(()) };
        for _ in 0..16 {
            match path.pair.line.socket().map_or(Ok(None), Notice::receive)? {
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
                    for key in path.regions.drop_revoked() {
                        sink.event(path_in(slot), PathEvent::Unshared(key));
                    }
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// Ends a path if its socket, or its set-up, has failed.
    fn check(&mut self, slot: usize, outcome: io::Result<()>, sink: &mut dyn Sink) {
        if let Err(error) = outcome {
            self.drain(path_in(slot), sink);
            let is_gone = error.kind() == io::ErrorKind::ConnectionReset;
            self.fail(path_in(slot), if is_gone { GONE.into() } else { explain(&error) }, sink);
        }
    }

    /// Goes on with the set-ups that have yet to send something, until the kernel refuses one.
    fn retry_setups(&mut self, now: Instant, sink: &mut dyn Sink) {
        if self.retry_at.is_some_and(|at| now < at) {
            return;
        }
        while let Some(slot) = self.blocked.pop_front() {
            let (others, outcome) = (self.blocked.len(), self.advance_setup(slot, sink));
            self.check(slot, outcome, sink);
            if self.blocked.len() > others {
                break;
            }
        }
        self.retry_at = (!self.blocked.is_empty()).then(|| now + SETUP_RETRY);
    }

    /// Ends the paths with no socket whose peers have gone.
    fn call_roll(&mut self, now: Instant, sink: &mut dyn Sink) {
        if self.roll_call_at.take_if(|at| *at <= now).is_some() {
            self.own.iter().flat_map(|own| &own.exchange).for_each(|exchange| exchange.page_owed());
            let has_gone = |id: &PathId| self.paths.get(*id).is_some_and(|path| path.pair.peer_has_gone());
            for id in Vec::from_iter(self.socketless.iter().copied().filter(has_gone)) {
                self.check(id.slot(), Err(io::ErrorKind::ConnectionReset.into()), sink);
            }
        }
        if !self.socketless.is_empty() {
            self.roll_call_at.get_or_insert(now + ROLL_CALL);
        }
    }

    #[cold]
    fn fail<S: Sink + ?Sized>(&mut self, id: PathId, reason: String, sink: &mut S) {
        self.shut(id);
        sink.event(id, PathEvent::Down(reason));
    }

    fn shut(&mut self, id: PathId) {
        self.unlist(id);
        if let Some(mut path) = self.paths.remove(id) {
            path.pair.leave();
            self.socketless.remove(&id);
            if path.has_rung {
                self.rung.retain(|&rung| rung != id);
            }
            self.bulk_holders.remove(&id);
            if matches!(self.loan, Some(Loan::Of(lender)) if lender == id) {
                self.loan = Some(Loan::Closed(path));
            }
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
        Limits { push_bytes: if fetches { 0 } else { 4 * bulk::CHUNK_BYTES }, ..Limits::default() }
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

    fn may_map(&mut self, id: PathId) -> bool {
        self.paths.get(id).is_some_and(|path| path.is_own_user)
    }

    unsafe fn share(&mut self, id: PathId, share: Share<'_>) {
        if self.may_map(id)
            && let Some(socket) = self.paths.get(id).and_then(|path| path.pair.line.socket())
        {
            self.direct.share(id.slot(), socket, share);
        }
    }

    fn unshare(&mut self, key: u64) {
        for slot in self.direct.unshare(key) {
            // The region's own word stops the peer. This only lets it unmap sooner.
            let socket = self.paths.get(path_in(slot)).and_then(|path| path.pair.line.socket());
            let _ = socket.map(|socket| Notice::Revoked.send(socket, &[]));
        }
    }

    #[inline(always)]
    fn window(&mut self, path: PathId, key: u64) -> Option<Window<'_>> {
        self.paths.get(path)?.regions.window(key)
    }
}

impl Driver for Shm {
    fn adopt(&mut self, greeted: Greeted) -> io::Result<PathId> {
        let (slot, own) = (self.slots.vacant_key(), self.own.as_mut().ok_or(io::ErrorKind::Unsupported)?);
        let socket = self.poller.watch(greeted.socket, slot as u32, Interest::Read)?;
        let setup = Setup::new(socket, greeted.dialed, slot);
        let setup = if greeted.dialed { setup.offer(own)? } else { setup };
        self.blocked.extend(setup.is_blocked().then_some(slot));
        Ok(path_in(self.slots.insert(Some(Box::new(setup)))))
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        self.poll_into(sink)
    }

    fn ready(&mut self, token: u32, sink: &mut dyn Sink) -> bool {
        let slot = token as usize;
        if token == line::PAGED {
            self.own.iter().flat_map(|own| &own.exchange).for_each(|exchange| exchange.clear());
        } else if self.slots.get(slot).is_some_and(Option::is_some) {
            let outcome = self.advance_setup(slot, sink);
            self.check(slot, outcome, sink);
        } else {
            let outcome = self.read_notices(slot, sink);
            self.check(slot, outcome, sink);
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
        let has_missed = self.fences.tick(now) && self.find_missed_frames();
        self.retry_setups(now, sink);
        self.call_roll(now, sink);
        [self.retry_at, self.roll_call_at, self.fences.look_at, has_missed.then_some(now)]
            .into_iter()
            .flatten()
            .min()
    }

    fn arm(&mut self) {
        let mut needs_fence = self.stop_polling(|_| true);
        for (slot, _) in &self.slots {
            if let Some(Path { pair, .. }) = self.paths.get(path_in(slot))
                && std::mem::take(&mut pair.starved)
            {
                needs_fence |= pair.ask_for_room();
            }
        }
        if needs_fence {
            self.fences.run();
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
