//! The RDMA link: `verbs` on Linux, and `nd` on Windows.
//!
//! A path is a reliable connection on a *rail*, which is a port with one completion queue, one shared
//! receive queue and pools of buffers. A rail is made for its first path, so an endpoint that has no
//! RDMA peer pins nothing and polls nothing.
//!
//! Set-up runs `route` and `setup`. Frames go through `brief` or `packets`, and RDMA through `direct`, all down to
//! `transmit` and `receive`. The rest of this module knows `verbs` or `nd` only as `system`, which finds the ports
//! and calls C. Both give the same names, which are those of verbs. `manager` connects the queue pairs of each.

mod brief;
mod closing;
mod credits;
mod description;
mod devices;
mod direct;
mod driver;
mod exposures;
mod health;
mod manager;
mod memory;
#[cfg(windows)]
mod nd;
mod packets;
mod path;
mod pending;
mod pinning;
mod ports;
mod rail;
mod receive;
mod route;
mod search;
mod settings;
mod setup;
mod sizes;
#[cfg(test)]
mod tests;
mod trace;
mod transmit;
#[cfg(unix)]
mod verbs;
mod wire;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};
use slab::Slab;
use weftline_probe::Unavailable;
use weftline_sys::fork::Origin;

pub(crate) use self::brief::RdmaDriver;
use self::closing::LINGER;
pub use self::description::{RdmaPort, RdmaReport};
#[cfg(windows)]
use self::nd as system;
use self::path::{Path, Stage};
use self::pending::Purpose;
pub use self::ports::report;
use self::rail::Rail;
pub use self::settings::{GpuDirect, OnDemand, ServiceLevel, Settings, VerbsConnect};
use self::system::{Port, System, WatchedDevice};
#[cfg(unix)]
use self::verbs as system;
use crate::news::News;
use crate::{LinkId, PathEvent, PathId, Poller, Sink};

const MAX_RAILS: usize = 4;

/// What the link has asked of its devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Work {
    /// Work requests on send queues.
    requests: u64,
    /// Calls that posted them.
    doorbells: u64,
    /// Those that asked for a completion.
    signalled: u64,
    /// Registrations of the user's memory.
    registrations: u64,
}

/// The kinds of descriptor that the link watches.
#[derive(Clone, Copy)]
enum Source {
    Socket,
    Completions,
    Device,
    Manager,
}

impl Source {
    const ALL: [Self; 4] = [Self::Socket, Self::Completions, Self::Device, Self::Manager];

    fn token(self, index: usize) -> u32 {
        (index * Self::ALL.len() + self as usize) as u32
    }
}

fn path_id(slot: usize) -> PathId {
    PathId::new(LinkId::RDMA, slot)
}

/// Opens the link, and says how many paths it would like to each peer.
pub(crate) fn open(poller: Poller, settings: &Settings) -> Result<(Box<RdmaDriver>, u8), Unavailable> {
    let mut link = Rdma::open(poller, settings.clone())?;
    let rails = link.rails();
    Ok((Box::new(RdmaDriver::new(link)), rails))
}

/// The RDMA link of one endpoint.
pub(crate) struct Rdma {
    paths: Slab<Path>,
    rails: Slab<Rail>,
    /// Paths that have something to send.
    unsettled: Vec<usize>,
    /// Counts the polls and flushes. A path's frames between two of them are a burst.
    turn: u32,
    /// The rail that last delivered.
    busy_rail: usize,
    /// Those of the paths, and some that they had before.
    deadlines: BTreeSet<(Instant, usize)>,
    /// The paths at [`Stage::Lingering`].
    lingering: HashSet<usize>,
    /// By a region's key, the paths that it has been shared along. Some have closed since.
    shared: HashMap<u64, BTreeSet<usize>>,
    news: News,
    work: Work,
    devices: Slab<WatchedDevice>,
    devices_at_start: usize,
    /// The ports, and when they were looked at.
    surveyed: Option<(Instant, Vec<Port>)>,
    failures: setup::Failures,
    /// Lets a dialler tell which of its paths lead here.
    identity: u64,
    paths_made: u32,
    exposures_made: u64,
    schedule: health::Schedule,
    origin: Origin,
    settings: Settings,
    system: System,
    poller: Poller,
}

impl Rdma {
    fn open(poller: Poller, settings: Settings) -> Result<Self, Unavailable> {
        let system = System::load(&settings)?;
        let devices = system.open_devices(&settings, &[])?;
        let no_random = |error| Unavailable::absent(format!("getrandom: {error}"), "allow that system call");
        let mut link = Self {
            paths: Slab::new(),
            rails: Slab::new(),
            unsettled: Vec::new(),
            turn: 1,
            busy_rail: usize::MAX,
            deadlines: BTreeSet::new(),
            lingering: HashSet::new(),
            shared: HashMap::new(),
            news: News::default(),
            work: Work::default(),
            devices: Slab::new(),
            devices_at_start: devices.len(),
            surveyed: None,
            failures: setup::Failures::default(),
            identity: getrandom::u64().map_err(no_random)?,
            paths_made: 0,
            exposures_made: 0,
            schedule: health::Schedule::starting(Instant::now()),
            origin: Origin::here(),
            settings,
            system,
            poller,
        };
        link.watch_devices(devices);
        ports::check_usable(&link.survey())?;
        Ok(link)
    }

    pub fn has_paths(&self) -> bool {
        !self.paths.is_empty()
    }

    /// One for each port that is named, or else for each of the nearest among the fastest.
    fn rails(&mut self) -> u8 {
        // Two sides that can each afford one rail might otherwise spend it on different ones.
        if sizes::lockable_bytes().is_some_and(|bytes| bytes < 1 << 20) {
            return 1;
        }
        let rank =
            |address: &wire::PortAddress| (std::cmp::Reverse(address.gigabits.get()), address.distance);
        let ranks: Vec<_> =
            self.survey().iter().filter_map(|port| port.addresses().first().map(rank)).collect();
        let counts = |rank| !self.settings.ports.is_empty() || Some(rank) == ranks.iter().min();
        ranks.iter().filter(|rank| counts(*rank)).count().clamp(1, MAX_RAILS) as u8
    }

    /// Takes in a rail's completions, and says whether there were any.
    #[inline]
    fn gather(&mut self, index: usize) -> bool {
        let Some(rail) = self.rails.get_mut(index) else { return false };
        let any = rail.collect(&mut self.work);
        if rail.finished.is_empty() && rail.broken.is_empty() {
            return any;
        }
        self.apply_outcomes(index);
        true
    }

    fn apply_outcomes(&mut self, index: usize) {
        loop {
            let mut finished = std::mem::take(&mut self.rails[index].finished);
            for (slot, purpose, ok) in finished.drain(..) {
                match (purpose, self.paths[slot].stage) {
                    (Purpose::Engine(token), Stage::Up | Stage::Failed) => {
                        self.news.push(path_id(slot), PathEvent::Finished { token, ok });
                    }
                    (Purpose::Proof, Stage::SettingUp) => self.proven(slot),
                    (Purpose::Pulse, Stage::Up) => self.take_pulse(slot),
                    (Purpose::Farewell, Stage::Lingering) => self.finish_closing(slot),
                    _ => {}
                }
            }
            // Ending a path collects completions too. The emptied list is kept for its room.
            let rail = &mut self.rails[index];
            finished.append(&mut rail.finished);
            rail.finished = finished;
            match rail.broken.pop() {
                Some((Some(sender), reason)) => self.fail_sender(index, sender, &reason),
                Some((None, reason)) => return self.lose_rail(index, &reason),
                None if rail.finished.is_empty() => return,
                None => {}
            }
        }
    }

    /// Delivers what has come. Unless `thorough`, it may leave some when the sink asks for a pause.
    fn run(&mut self, thorough: bool, sink: &mut dyn Sink) -> bool {
        let (dead, mut any) = (self.news.deaths(), false);
        let thorough = thorough || dead > 0;
        for index in 0..self.rails.capacity() {
            let Some(rail) = self.rails.get(index) else { continue };
            if thorough || rail.receiver.arrivals.is_empty() {
                any |= self.gather(index);
            }
            any |= self.news.report_events(sink);
            if self.rails.get(index).is_some_and(|rail| !rail.receiver.arrivals.is_empty()) {
                self.deliver(index, thorough, sink);
                any = true;
            }
        }
        any |= self.news.finish_poll(dead, sink, |slot| self.paths[slot].stage = Stage::Down);
        self.flush_all();
        any || self.news.deaths() > 0
    }
}

impl Drop for Rdma {
    /// Gives the last frames a moment to arrive, as a socket's would.
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return;
        }
        (0..self.paths.capacity()).for_each(|slot| self.close_path(slot));
        let end = Instant::now() + LINGER;
        while !self.lingering.is_empty() && Instant::now() < end {
            if (0..self.rails.capacity()).filter(|&index| self.gather(index)).count() == 0 {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
        weftline_trace::log_later!(DEBUG, "{} link closed after {:?}", LinkId::RDMA.name(), self.work);
    }
}
