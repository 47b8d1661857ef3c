//! The endpoint: opening and closing it, its peers, and waiting on it.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use weftline_link::{Link, Links, Options};
use weftline_proto::{Completion, Engine, Lane, OpId, PeerEvent, Posted, Report, Settings};
use weftline_trace::Op;

use crate::owned::Table;
use crate::runtime::{Core, Runtime};
use crate::{Address, Config, CrossCopy, Error, Fault, PathChange, PathCounters, Peer, Result, Traffic};

/// How long a call that has timed out waits to hear whether the peer could still cancel it.
pub(crate) const CANCEL_GRACE: Duration = Duration::from_millis(20);
/// The report of a blocking call, of which there is one at a time.
pub(crate) const BLOCKING: Report = Report::new(Lane::Blocking, 0);

/// One process's, or one thread's, way to every peer.
///
/// Dropping it closes it as [`Endpoint::close`] does. A forked child must open its own.
pub struct Endpoint {
    // Dropped first, so that nothing touches the table's buffers when they are freed.
    pub(crate) runtime: Runtime,
    pub(crate) timeout: Option<Duration>,
    pub(crate) table: Table,
    pub(crate) config: Config,
    pub(crate) drivers: &'static weftline_mem::device::Drivers,
    /// The last number given to a listener or an introduction.
    pub(crate) last_number: u64,
    /// Its public name, as traces give it.
    pub(crate) name: u64,
    address: Address,
    closed: bool,
}

/// One way to a peer that is in use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The link's name, as in `WEFTLINE_LINKS`, or `self`.
    pub link: &'static str,
    /// Where it runs, for people.
    pub route: String,
}

/// Something that happened to a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Its channel has ended, and its pending operations have failed.
    #[non_exhaustive]
    Gone {
        /// Which peer.
        peer: Peer,
        /// One side closed it on purpose.
        orderly: bool,
        /// What happened.
        reason: String,
    },
}

/// For `weftline selftest` too, which tests a link below the API.
#[doc(hidden)]
pub fn link_options(config: &Config) -> Options {
    Options {
        shm: config.allows_link("shm"),
        verbs: config.allows_link("verbs").then(|| config.verbs_settings()),
        tcp: config.allows_link("tcp"),
        udp: config.allows_link("udp"),
        plugins: config.plugins().into_iter().filter(|plugin| config.allows_link(&plugin.name)).collect(),
        interfaces: config.interfaces.clone(),
        ports: config.ports.clone(),
        advertise: config.advertise.clone(),
        socket_dir: config.socket_dir.clone(),
        peer_timeout: config.peer_timeout,
        cross_copy: (config.cross_copy != CrossCopy::Auto).then_some(config.cross_copy == CrossCopy::Always),
    }
}

/// Abandons a blocking call's operation, however the call ends.
struct Borrowed<'a>(&'a mut Runtime, Option<OpId>);

impl Drop for Borrowed<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(op) = self.1 {
            abandon(self.0, op);
        }
    }
}

#[cold]
fn abandon(runtime: &mut Runtime, op: OpId) -> Option<Completion> {
    let Core { engine, links, .. } = &mut *runtime.enter();
    engine.abandon(links, op);
    engine.next_completion(Lane::Blocking)
}

impl Endpoint {
    /// Opens an endpoint with the settings in the environment's `WEFTLINE_*` variables.
    pub fn open() -> Result<Self> {
        Self::with_config(Config::from_env()?)
    }

    /// Opens an endpoint with these settings.
    pub fn with_config(config: Config) -> Result<Self> {
        crate::traced::call(Op::Open, [0; 2], || Self::start_up(config))
    }

    fn start_up(config: Config) -> Result<Self> {
        config.check()?;
        config.log.into_iter().for_each(crate::Log::install);
        let drivers = config.gpu_drivers();
        drivers.require().map_err(crate::device::DeviceError::from)?;
        let mut engine =
            Engine::new(Settings { eager_budget: config.eager_budget, peer_timeout: config.peer_timeout });
        let started = Links::open(&link_options(&config)).and_then(|links| {
            let address = *links.address();
            engine.set_name(address.id());
            Ok((Runtime::start(Core::new(engine, links)?, &config)?, address))
        });
        let (runtime, address) = started.map_err(Error::system("opening an endpoint"))?;
        Ok(Self {
            runtime,
            timeout: None,
            table: Table::default(),
            drivers,
            config,
            last_number: 0,
            name: address.id().to_bits(),
            address,
            closed: false,
        })
    }

    /// What a peer needs to reach this endpoint. Pass it on by any private means.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The peer at `address`, which may be this endpoint's own. Nothing is sent until it is used.
    pub fn peer(&mut self, address: &Address) -> Peer {
        self.runtime.enter().engine.peer(address)
    }

    /// Every peer that this endpoint has been given or has heard from, but for those that ended
    /// [long ago](crate::limits::PAST_PEERS).
    pub fn peers(&mut self) -> impl Iterator<Item = Peer> + use<> {
        self.runtime.enter().engine.known_peers().into_iter()
    }

    /// A peer's address, unless this endpoint never gave the peer out, or has forgotten it.
    pub fn address_of(&mut self, peer: Peer) -> Option<Address> {
        self.runtime.enter().engine.address(peer).copied()
    }

    /// The paths to a peer that work now. Short messages take the first.
    pub fn paths(&mut self, peer: Peer) -> Vec<Path> {
        let core = self.runtime.enter();
        core.engine
            .paths(peer)
            .into_iter()
            .map(|(link, info)| Path { link: link.name(), route: info.route.clone() })
            .collect()
    }

    /// The traffic with a peer, by the name of each link that has carried some. It sums.
    pub fn traffic(&mut self, peer: Peer) -> Vec<(&'static str, Traffic)> {
        self.runtime
            .enter()
            .engine
            .traffic(peer)
            .into_iter()
            .map(|(link, traffic)| (link.name(), traffic))
            .collect()
    }

    /// The same for every peer together, those that have been forgotten too.
    pub fn total_traffic(&mut self) -> Vec<(&'static str, Traffic)> {
        let totals = self.runtime.enter().engine.total_traffic();
        totals.into_iter().map(|(link, traffic)| (link.name(), traffic)).collect()
    }

    /// The oldest event that has not been taken. The latest 65,536 are kept, for as long as their
    /// peers [are](crate::limits::PAST_PEERS).
    pub fn next_event(&mut self) -> Option<Event> {
        let engine = &mut self.runtime.enter().engine;
        match engine.next_event()? {
            PeerEvent::Ended(peer) => {
                let ending = engine.ending(peer)?;
                Some(Event::Gone { peer, orderly: ending.orderly, reason: ending.reason.to_string() })
            }
        }
    }

    /// The oldest news of any peer's paths that has not been taken. The latest 4,096 are kept.
    pub fn next_path_change(&mut self) -> Option<PathChange> {
        self.runtime.enter().engine.next_path_change()
    }

    /// How often the paths to a peer have changed.
    pub fn path_counters(&mut self, peer: Peer) -> PathCounters {
        self.runtime.enter().engine.path_counters(peer)
    }

    /// Switches failover off, to measure what it costs. Both sides must call it before they connect.
    /// It is no setting, since closing may then lose messages.
    #[doc(hidden)]
    pub fn trust_paths_for_benchmark(&mut self) {
        self.runtime.enter().engine.trust_paths();
    }

    /// Limits each later blocking call. `None`, the default, waits for as long as the peer lives.
    ///
    /// A call that times out is cancelled, and leaves its buffer alone from then on. A receive loses
    /// nothing by it. A send or a remote access that the peer had begun may still take effect.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Makes what progress can be made without waiting. Needed only with `WEFTLINE_PROGRESS=manual`.
    pub fn progress(&mut self) {
        self.runtime.wait(Some(Duration::ZERO), |_| None::<()>);
    }

    /// A descriptor for an event loop to poll for reading. Call [`Endpoint::arm`] before each sleep.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        self.runtime.descriptor().map_err(Error::system("making the endpoint's descriptor"))
    }

    /// Has whatever happens next make the descriptor readable, until the next call on this endpoint.
    /// Returns `false` if something has happened since it was last called: look for that first.
    #[must_use]
    pub fn arm(&mut self) -> bool {
        self.runtime.arm(|core| self.table.collect(&mut core.engine))
    }

    /// Closes the channel to one peer for good, once what is pending has been delivered.
    pub fn disconnect(&mut self, peer: Peer) {
        self.traced(
            || (Op::Disconnect, [0, peer.index().into(), 0]),
            |this, _| {
                let Core { engine, links, .. } = &mut *this.runtime.enter();
                engine.disconnect(links, peer);
            },
        )
    }

    /// Delivers what has been sent, waiting up to `WEFTLINE_CLOSE_TIMEOUT`, and closes. Receives and
    /// the raw layer's operations are abandoned, and regions revoked.
    ///
    /// # Errors
    /// It names a peer that may not have got everything.
    pub fn close(mut self) -> Result<()> {
        self.shut_down()
    }

    pub(crate) fn shut_down(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.closed, true) || self.runtime.shared.is_inherited() {
            return Ok(());
        }
        self.traced_as(Op::Close, Self::close_channels)
    }

    fn close_channels(&mut self) -> Result<()> {
        let open: Vec<_> = self.runtime.enter().engine.open_peers().collect();
        self.runtime.close_channels();
        let engine = &self.runtime.enter().engine;
        let failed = open.into_iter().find(|&peer| engine.ending(peer).is_some_and(|ending| !ending.orderly));
        failed.map_or(Ok(()), |peer| Err(Error::of_fault(engine, Some(peer), Fault::PeerFailed)))
    }

    /// Posts an operation with [`BLOCKING`] and waits for it. On return nothing touches its memory.
    /// There is no completion if it was done at once.
    #[inline(always)]
    pub(crate) fn block(
        &mut self,
        peer: Option<Peer>,
        post: impl FnOnce(&mut Engine, &mut Links) -> Result<Posted, Fault>,
    ) -> Result<Option<Completion>> {
        let manual = !self.runtime.has_helper();
        let op = {
            let Core { engine, links, .. } = &mut *self.runtime.enter();
            match post(engine, links) {
                Ok(Posted::Pending(op)) => match engine.next_completion(Lane::Blocking) {
                    Some(completion) => return Error::check(engine, completion).map(Some),
                    None => op,
                },
                Ok(_) => {
                    if manual {
                        links.flush();
                    }
                    return Ok(None);
                }
                Err(fault) => return Err(Error::of_fault(engine, peer, fault)),
            }
        };
        let mut borrowed = Borrowed(&mut self.runtime, Some(op));
        let completion = borrowed.0.wait(self.timeout, |core| core.engine.next_completion(Lane::Blocking));
        let completion = completion.or_else(|| give_up(borrowed.0, op, peer.is_some()));
        borrowed.1 = None;
        match completion {
            Some(completion) if completion.fault.is_none() => Ok(Some(completion)),
            Some(completion) => Error::check(&borrowed.0.enter().engine, completion).map(Some),
            None => Err(Error::TimedOut),
        }
    }
}

/// Ends an operation that has timed out. Returns its completion if it was too far along to cancel.
#[cold]
fn give_up(runtime: &mut Runtime, op: OpId, peer_decides: bool) -> Option<Completion> {
    {
        let Core { engine, links, .. } = &mut *runtime.enter();
        engine.cancel(links, op);
    }
    let grace = if peer_decides { CANCEL_GRACE } else { Duration::ZERO };
    let completion = runtime.wait(Some(grace), |core| core.engine.next_completion(Lane::Blocking));
    completion
        .or_else(|| abandon(runtime, op))
        .filter(|completion| completion.fault != Some(Fault::Cancelled))
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // The engine has logged which peer failed, and why.
        let _ = self.shut_down();
    }
}

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.address.fmt(f)
    }
}
