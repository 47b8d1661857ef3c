//! The `ofi` link: EFA, Slingshot and other fabrics, through libfabric's reliable datagrams.
//!
//! It assumes no order, no word of a dead peer and no way to cancel. All paths on a device share one *rail*, which is
//! an endpoint with its buffers. `choice` finds the provider, and `life` sets paths up and ends them. Frames go through
//! `brief`, or `send` and `receive`, and long messages through `leases`. Only `fi` calls C.

mod brief;
mod choice;
mod fi;
mod leases;
mod life;
mod path;
mod rail;
mod receive;
mod send;
#[cfg(all(test, not(loom)))]
mod tests;
mod wire;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use slab::Slab;
use weftline_probe::Unavailable;
use weftline_sys::event::Timer;
use weftline_sys::fork::Origin;

pub(crate) use self::choice::report_absence;
pub use self::choice::{FabricReport, Settings, report};
use self::fi::{Completion, Offer};
use self::life::{CHECK, LINGER};
use self::path::{Path, Stage};
use self::rail::Rail;
use crate::news::News;
use crate::{
    Chunk, Direct, Driver, Exposure, Fetch, GpuLink, Greeted, Head, IDLE_PULSE, Interest, Limits, Link,
    LinkId, Nobody, PathId, Poller, Rails, Sink, Span, Watched,
};

const EAGER_BYTES: usize = 32 << 10;
/// A provider works only inside our calls, and its descriptor does not always say when it has work. So no sleep is
/// longer than the first while it has some in hand or no descriptor, or than the second at any time.
const SHORT_SLEEP: Duration = Duration::from_millis(1);
const LONG_SLEEP: Duration = Duration::from_millis(100);
/// A software provider moves a read's bytes only inside our calls, and drops what comes between them. So polls count as
/// work until nothing has completed for this long.
const READ_VIGIL: Duration = Duration::from_millis(20);
/// After this long they offer the core, which the other end may need.
const READ_PATIENCE: Duration = Duration::from_micros(500);

/// The kinds of descriptor that the link watches.
#[derive(Clone, Copy)]
enum Source {
    Socket,
    Queue,
    Timer,
}

impl Source {
    const ALL: [Self; 3] = [Self::Socket, Self::Queue, Self::Timer];

    fn token(self, index: usize) -> u32 {
        (index * Self::ALL.len() + self as usize) as u32
    }
}

fn path_id(slot: usize) -> PathId {
    PathId::new(LinkId::OFI, slot)
}

/// Opens the link, and says how many paths it would like to each peer.
pub(crate) fn open(poller: Poller, settings: &Settings) -> Result<(Box<Ofi>, Rails), Unavailable> {
    let link = Ofi::open(poller, settings)?;
    let rails = match link.offers[0].ip() {
        Some(_) => Rails::PerInterface,
        None => Rails::Fixed(choice::rails(&link.offers) as u8),
    };
    Ok((Box::new(link), rails))
}

/// The `ofi` link of one endpoint.
pub(crate) struct Ofi {
    paths: Slab<Path>,
    /// One place for each offer.
    rails: Vec<Option<Rail>>,
    offers: Vec<Offer>,
    /// Whether long messages are read. If not, packets carry them.
    reads: bool,
    /// Paths that have sent since the last flush, or have something to send.
    unsettled: Vec<usize>,
    /// The rail that last delivered.
    busy_rail: usize,
    taken_since_poll: u32,
    /// Where a brief packet is built.
    scratch: Vec<u64>,
    /// By their stamps.
    exposures: HashMap<u64, leases::Exposed>,
    leases_asked: u64,
    ahead: Option<leases::Ahead>,
    completions: Vec<Completion>,
    news: News,
    /// Something has happened that the next check must look at.
    is_stirred: bool,
    /// Since when a software provider has been reading with nothing else to show.
    quiet_since: Option<Instant>,
    /// A read has ended in this poll.
    has_ended_read: bool,
    next_check: Instant,
    next_pulse: Instant,
    /// While it is armed, what the timer was set to.
    sleep: Option<Duration>,
    timer: Watched<Timer>,
    origin: Origin,
    settings: Settings,
    poller: Poller,
}

impl Ofi {
    fn open(poller: Poller, settings: &Settings) -> Result<Self, Unavailable> {
        let offers = choice::offers(settings)?;
        let timer =
            Timer::new().and_then(|timer| poller.watch(timer, Source::Timer.token(0), Interest::Read));
        Ok(Self {
            paths: Slab::new(),
            rails: offers.iter().map(|_| None).collect(),
            reads: choice::reads(&offers[0], settings),
            offers,
            unsettled: Vec::new(),
            busy_rail: 0,
            taken_since_poll: 0,
            scratch: Vec::with_capacity(brief::SCRATCH_WORDS),
            exposures: HashMap::new(),
            leases_asked: 0,
            ahead: None,
            completions: Vec::new(),
            news: News::default(),
            is_stirred: false,
            has_ended_read: false,
            quiet_since: None,
            next_check: Instant::now(),
            next_pulse: Instant::now() + IDLE_PULSE,
            sleep: None,
            timer: timer.map_err(|error| Unavailable::absent(crate::explain(&error), "check the limits"))?,
            origin: Origin::here(),
            settings: settings.clone(),
            poller,
        })
    }

    /// Delivers what has come. Unless `thorough`, it may leave some when the sink asks for a pause.
    #[inline]
    fn run(&mut self, thorough: bool, sink: &mut dyn Sink) -> bool {
        let (dead, mut any) = (self.news.deaths(), false);
        let thorough = thorough || dead > 0;
        let has_arrivals = |link: &Self, index: usize| {
            link.rails[index].as_ref().is_some_and(|rail| !rail.arrivals.is_empty())
        };
        for index in 0..self.rails.len() {
            let mut is_moving = self.rails[index].is_some();
            while is_moving {
                is_moving = (has_arrivals(self, index) && !thorough)
                    || self.gather(index)
                    || has_arrivals(self, index);
                any |= is_moving | self.news.report_events(sink);
                self.deliver(index, thorough, sink);
                is_moving &= dead > 0;
            }
        }
        any |= self.news.finish_poll(dead, sink, |slot| self.paths[slot].stage = Stage::Down);
        if self.ahead.is_some() {
            self.review_ahead(None);
        }
        // The end of a read goes with the frame that tells of it.
        if thorough || !std::mem::take(&mut self.has_ended_read) {
            self.flush_all();
        }
        any || self.news.deaths() > 0
    }

    /// Whether a poll has worked for a read, given whether it has `moved` anything else.
    fn is_driving_reads(&mut self, moved: bool) -> bool {
        if self.offers[0].pins() || !self.rails.iter().flatten().any(Rail::is_reading) {
            self.quiet_since = None;
            return false;
        } else if moved {
            self.quiet_since = None;
            return true;
        }
        let quiet = self.quiet_since.get_or_insert_with(Instant::now).elapsed();
        if (READ_PATIENCE..READ_VIGIL).contains(&quiet) {
            std::thread::yield_now();
        }
        quiet < READ_VIGIL
    }

    fn longest_sleep(&self) -> Duration {
        let needs_calls = |rail: &Rail| rail.watch.is_none() || rail.has_requests_in_flight();
        if !self.unsettled.is_empty() || self.ahead.is_some() || self.rails.iter().flatten().any(needs_calls)
        {
            return SHORT_SLEEP;
        }
        if self.is_stirred { CHECK } else { LONG_SLEEP }
    }

    /// For work that has come up while another thread sleeps.
    fn shorten_sleep(&mut self) {
        let longest = self.longest_sleep();
        if self.sleep.is_some_and(|sleep| sleep > longest) && !self.paths.is_empty() {
            self.sleep = Some(longest);
            self.timer.set(self.sleep);
        }
    }
}

impl Link for Ofi {
    fn send(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>, more: bool) -> bool {
        (!more && self.send_brief(path.slot(), head, payload).is_some())
            || self.send_frame(path.slot(), head, payload, more)
    }

    fn bulk_room(&mut self, path: PathId) -> usize {
        self.room_for_bulk(path.slot())
    }

    fn send_bulk(&mut self, path: PathId, chunk: Chunk, parts: &[Span<'_>], more: bool) {
        self.send_chunk(path.slot(), chunk, parts, more);
    }

    fn flush(&mut self) {
        self.flush_all();
    }

    fn holds_frames(&self) -> bool {
        self.unsettled.iter().any(|&slot| self.paths[slot].outgoing.open.is_some())
    }

    fn limits(&mut self, _path: PathId) -> Limits {
        Limits { eager_bytes: EAGER_BYTES, ..Limits::default() }
    }

    fn close(&mut self, path: PathId) {
        self.close_path(path.slot());
    }

    unsafe fn expose(&mut self, path: PathId, parts: &[Span<'_>], ticket: &mut Vec<u8>) -> Option<Exposure> {
        self.expose_range(path.slot(), leases::whole(parts)?, None, ticket)
    }

    fn for_gpus(&mut self, _link: LinkId) -> Option<&mut dyn GpuLink> {
        Some(self)
    }

    fn retract(&mut self, exposure: Exposure) {
        self.retract_exposure(exposure.id);
    }

    unsafe fn fetch(&mut self, path: PathId, fetch: Fetch<'_>) -> Direct {
        self.start_fetch(path.slot(), &fetch, None).unwrap_or(Direct::Declined)
    }
}

impl Driver for Ofi {
    fn adopt(&mut self, greeted: Greeted) -> io::Result<PathId> {
        self.begin_path(greeted)
    }

    fn polls_memory(&self) -> bool {
        true
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        self.taken_since_poll = 0;
        let moved = !self.paths.is_empty() && self.run(false, sink);
        self.is_driving_reads(moved) || moved
    }

    fn ready(&mut self, token: u32, sink: &mut dyn Sink) -> bool {
        let (index, source) =
            (token as usize / Source::ALL.len(), Source::ALL[token as usize % Source::ALL.len()]);
        if matches!(source, Source::Socket) {
            let outcome = self.read_socket(index);
            self.check(index, outcome);
        }
        let moved = self.run(false, sink);
        match source {
            Source::Socket => return true,
            // Only this call makes the descriptor unready.
            Source::Queue => _ = self.rails[index].as_ref().map(|rail| rail.port.may_sleep()),
            Source::Timer => {
                self.timer.set(None);
                if self.sleep.is_some() {
                    self.arm();
                }
            }
        }
        moved
    }

    fn tick(&mut self, now: Instant, sink: &mut dyn Sink) -> Option<Instant> {
        let is_pulse = now >= self.next_pulse;
        if !self.paths.is_empty() && now >= self.next_check && (self.is_stirred || is_pulse) {
            self.next_check = now + CHECK;
            self.next_pulse = if is_pulse { now + IDLE_PULSE } else { self.next_pulse };
            // No one polls a link whose only paths are closed ones.
            self.run(true, sink);
            self.is_stirred = self.check_paths(now, is_pulse);
            self.rails.iter_mut().flatten().for_each(Rail::sweep);
            self.run(true, sink);
        }
        (!self.paths.is_empty())
            .then(|| if self.is_stirred { self.next_check } else { self.next_pulse.max(self.next_check) })
    }

    fn arm(&mut self) {
        for (index, rail) in self.rails.iter_mut().enumerate() {
            if let Some(Rail { waker: Some(waker), watch: watch @ None, .. }) = rail {
                *watch =
                    self.poller.watch(Arc::clone(waker), Source::Queue.token(index), Interest::Read).ok();
            }
        }
        let is_awake = |rail: &Rail| rail.waker.is_some() && !rail.port.may_sleep();
        let sleep = match self.rails.iter().flatten().filter(|rail| is_awake(rail)).count() {
            0 if self.paths.is_empty() => None,
            0 => Some(self.longest_sleep()),
            _ => Some(Duration::from_nanos(1)),
        };
        if sleep.is_some() {
            self.timer.set(sleep);
        }
        self.sleep = Some(sleep.unwrap_or(Duration::MAX));
    }

    fn disarm(&mut self) {
        self.sleep = None;
        self.rails.iter_mut().flatten().for_each(|rail| rail.watch = None);
    }

    fn rest(&mut self, path: PathId) {
        self.rest_path(path.slot());
    }

    fn drain(&mut self, _path: PathId, sink: &mut dyn Sink) {
        self.run(true, sink);
    }
}

impl Drop for Ofi {
    /// Gives the last frames a moment to arrive, as a socket's would.
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return;
        }
        (0..self.paths.capacity()).for_each(|slot| self.close_path(slot));
        let end = Instant::now() + LINGER;
        while !self.paths.is_empty() && Instant::now() < end {
            for slot in 0..self.paths.capacity() {
                let outcome = self.read_socket(slot);
                self.check(slot, outcome);
            }
            if !self.run(true, &mut Nobody) {
                std::thread::sleep(Duration::from_micros(50));
            }
            self.check_paths(Instant::now(), false);
        }
    }
}
