//! The endpoint: opening and closing it, its peers, and waiting on it.

mod device;
mod listen;
mod messages;
mod owned;
mod regions;
mod remote;

use std::mem::ManuallyDrop;
use std::time::Duration;
use weftline_sys::descriptor::Waitable;

use weftline_link::{Address, LinkId, PathInfo, Protection};
use weftline_proto::{Engine, PathChange, PathCounters, Peer, Traffic};
use weftline_trace::Op;
use weftline_trace::hook::Call;

use crate::config::Config;
use crate::error::Result;
use crate::event::Event;
use crate::raw::Raw;
use crate::traced::{Outcome, end};
use crate::worker::{Caller, Core, Exclusive, Owner, Token, Topic, Worker};

/// One process's, or one thread's, way to every peer.
///
/// Dropping it closes it as [`Endpoint::close`] does. A forked child must open its own: there, the calls
/// of its parent's fail or find nothing.
pub struct Endpoint {
    owner: Owner,
    token: Token,
    timeout: Option<Duration>,
}

/// One way to a peer that is in use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The link's name, as in `WEFTLINE_LINKS`, or `self`.
    pub link: &'static str,
    /// Where it runs, for people.
    pub route: String,
    /// What keeps others from reading or altering its bytes.
    pub protection: Protection,
}

fn by_name(traffic: Vec<(LinkId, Traffic)>) -> Vec<(&'static str, Traffic)> {
    traffic.into_iter().map(|(link, traffic)| (link.name(), traffic)).collect()
}

impl Outcome for Endpoint {
    fn amend(&self, values: &mut [u64]) -> Option<u64> {
        values[0] = self.worker().name;
        Some(0)
    }
}

impl Endpoint {
    /// Opens an endpoint with the settings in the environment's `WEFTLINE_*` variables.
    pub fn open() -> Result<Self> {
        Self::with_config(Config::from_env()?)
    }

    /// Opens an endpoint with these settings.
    pub fn with_config(config: Config) -> Result<Self> {
        let call = Call::enter(Op::Open, [0; 2]);
        end(
            Some(call),
            Owner::open(config).map(|owner| Self { owner, token: Token::EXCLUSIVE, timeout: None }),
        )
    }

    /// An endpoint for a while, as the caller with `token`.
    ///
    /// # Safety
    /// It is not dropped, replaced or kept past `owner`, and [`Worker::caller`] allows the token meanwhile.
    #[inline(always)]
    pub(crate) unsafe fn view(owner: &Owner, token: Token) -> ManuallyDrop<Self> {
        // SAFETY: the copy is never dropped.
        ManuallyDrop::new(Self { owner: unsafe { std::ptr::read(owner) }, token, timeout: None })
    }

    pub(crate) fn into_owner(self) -> Owner {
        // Takes the bias from `Token::EXCLUSIVE`, which nobody has from now on.
        drop(self.worker().visit());
        self.owner
    }

    #[inline(always)]
    fn worker(&self) -> &Worker {
        self.owner.worker()
    }

    /// Only methods that take `&mut self` use this.
    #[inline(always)]
    fn caller(&self) -> Caller<'_> {
        // SAFETY: the token is exclusive, and so is the borrow; or else `view`'s caller vouches for it.
        unsafe { self.worker().caller(self.token) }
    }

    /// So is this, with which a [view](Self::view) does nothing.
    #[inline(always)]
    fn exclusive(&self) -> Exclusive<'_> {
        // SAFETY: the borrow is exclusive, or else this is a view, and `into_owner` has ended the bias.
        unsafe { self.worker().exclusive() }
    }

    /// Asks the engine something that disturbs nobody. In a forked child the answer is empty.
    #[inline(always)]
    fn ask<T: Default>(&mut self, ask: impl FnOnce(&mut Engine) -> T) -> T {
        self.caller().try_lock().map_or_else(T::default, |mut guard| ask(&mut guard.state().core.engine))
    }

    /// Makes progress until `look` finds something, or the time runs out.
    #[inline(always)]
    fn wait_for_news<T>(
        &mut self,
        timeout: Option<Duration>,
        mut look: impl FnMut(&mut Core) -> Option<Result<T>>,
    ) -> Result<Option<T>> {
        self.caller().lock()?.wait(Topic::News, timeout, |state| look(&mut state.core)).transpose()
    }

    /// The [raw](crate::raw) layer.
    #[inline(always)]
    pub fn raw(&mut self) -> Raw<'_> {
        Raw::new(self.caller())
    }

    /// What a peer needs to reach this endpoint. Pass it on by any private means.
    pub fn address(&self) -> Address {
        self.worker().address
    }

    /// The peer at `address`, which may be this endpoint's own. Nothing is sent until it is used.
    ///
    /// An address always gives the same peer. One that has failed or been disconnected is tried afresh from now on.
    pub fn peer(&mut self, address: &Address) -> Peer {
        self.caller()
            .try_lock()
            .map_or(Peer::from_index(u32::MAX), |mut guard| guard.state().core.peer(address))
    }

    /// Every peer that this endpoint has been given or has heard from, but for those that ended
    /// [long ago](crate::limits::PAST_PEERS).
    pub fn peers(&mut self) -> impl Iterator<Item = Peer> + use<> {
        self.ask(|engine| engine.known_peers()).into_iter()
    }

    /// A peer's address, unless this endpoint never gave the peer out, or has forgotten it.
    pub fn address_of(&mut self, peer: Peer) -> Option<Address> {
        self.ask(|engine| engine.address(peer).copied())
    }

    /// The paths to a peer that work now. Short messages take the first.
    pub fn paths(&mut self, peer: Peer) -> Vec<Path> {
        let path = |(link, info): (LinkId, &PathInfo)| Path {
            link: link.name(),
            route: info.route.clone(),
            protection: info.protection,
        };
        self.ask(|engine| engine.paths(peer).into_iter().map(path).collect())
    }

    /// The traffic with a peer, by the name of each link that has carried some. It sums.
    pub fn traffic(&mut self, peer: Peer) -> Vec<(&'static str, Traffic)> {
        by_name(self.ask(|engine| engine.traffic(peer)))
    }

    /// The same for every peer together, those that have been forgotten too.
    pub fn total_traffic(&mut self) -> Vec<(&'static str, Traffic)> {
        by_name(self.ask(|engine| engine.total_traffic()))
    }

    /// Its counters and the depths of its queues, in the text format that Prometheus scrapes. In a forked child there
    /// are none.
    pub fn metrics(&mut self) -> String {
        let snapshot = self.caller().try_lock().map(|mut guard| guard.state().totals());
        crate::status::metrics::encode(snapshot.as_slice())
    }

    /// The oldest event that has not been taken. The latest 65,536 are kept, for as long as their
    /// peers [are](crate::limits::PAST_PEERS).
    pub fn next_event(&mut self) -> Option<Event> {
        self.ask(Event::next)
    }

    /// The oldest news of any peer's paths that has not been taken. The latest 4,096 are kept.
    pub fn next_path_change(&mut self) -> Option<PathChange> {
        self.ask(Engine::next_path_change)
    }

    /// How often the paths to a peer have changed.
    pub fn path_counters(&mut self, peer: Peer) -> PathCounters {
        self.ask(|engine| engine.path_counters(peer))
    }

    /// Switches failover off, to measure what it costs. Both sides must call it before they connect.
    /// It is no setting, since closing may then lose messages.
    #[doc(hidden)]
    pub fn trust_paths_for_benchmark(&mut self) {
        self.ask(Engine::trust_paths);
    }

    /// Closes the path that leads to a peer, as if its cable had been pulled. It is for `weftline selftest`.
    #[doc(hidden)]
    pub fn pull_path(&mut self, peer: Peer) {
        if let Some(mut guard) = self.caller().try_lock() {
            let core = &mut guard.state().core;
            core.engine.cut_active_path(&mut core.links, peer);
            core.disturb();
        }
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
        let _ = self.wait_for_news::<()>(Some(Duration::ZERO), |_| None);
    }

    /// A descriptor for an event loop to poll for reading. Call [`Endpoint::arm`] before each sleep.
    pub fn descriptor(&mut self) -> Result<Waitable<'_>> {
        self.worker().descriptor()
    }

    /// Has whatever happens next make the descriptor readable, until the next call on this endpoint.
    /// Returns `false` if something has happened since it was last called: look for that first.
    #[must_use]
    pub fn arm(&mut self) -> bool {
        self.caller().try_lock().is_some_and(|mut guard| guard.arm(true))
    }

    /// Closes the channel to one peer, once what is pending has been delivered. Operations on the peer then fail, until
    /// either side asks for the other again with [`Endpoint::peer`] or [`Endpoint::connect`].
    pub fn disconnect(&mut self, peer: Peer) {
        let _call = self.worker().enter_call(Op::Disconnect, [0, peer.index().into(), 0]);
        if let Some(mut guard) = self.caller().try_lock() {
            let Core { engine, links, .. } = &mut *guard;
            engine.disconnect(links, peer);
        }
    }

    /// Delivers what has been sent, and closes. Peers keep the messages that they have not received yet. Receives and
    /// the raw layer's accesses are abandoned, and regions revoked. [`Config::close_timeout`] says how long it may wait.
    ///
    /// # Errors
    /// It names a peer that may not have got everything.
    pub fn close(self) -> Result<()> {
        self.caller().close()
    }
}

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.address().fmt(f)
    }
}
