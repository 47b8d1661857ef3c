//! An endpoint that threads and tasks share, and on which streams and calls run.
//!
//! It is the same [worker](crate::worker) as an [`Endpoint`], called by each thread under a token of its own.

mod event_loop;
mod foreign;
mod pending;
#[cfg(feature = "tokio")]
mod reactor;
mod returnable;
mod watch;

use std::mem::ManuallyDrop;
use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::Duration;

use weftline_link::{Address, Rights};
use weftline_proto::{PathCounters, Peer, Row, Traffic};
use weftline_trace::Op;

pub use self::foreign::RawEndpoint;
pub(crate) use self::pending::OnDrop;
pub use self::pending::Pending;
pub(crate) use self::returnable::Returnable;
pub(crate) use self::watch::limit;
pub use self::watch::{Wait, Watch};
use crate::config::Config;
use crate::device::{Counters, DeviceBuffer, Gpu, Vendor};
use crate::endpoint::{Endpoint, Path};
use crate::error::{Error, Result};
use crate::grant::Grant;
use crate::limits::BODY_SPACE;
use crate::listen::Listener;
use crate::region::Region;
use crate::remote::Key;
use crate::services::Tables;
use crate::traced::end;
use crate::transfer::Plan;
use crate::worker::{Caller, Guard, Owner, Token, Topic, Worker};

/// An endpoint for many threads and tasks at once. A clone is another handle to the same one.
///
/// Each operation starts when it is called, and returns a future that works on any executor. A
/// thread may [`wait`](Wait::wait) for it instead. [Streams](crate::stream) and [calls](crate::rpc)
/// run on it too, in the tag spaces from [`BODY_SPACE`](crate::limits::BODY_SPACE) up.
///
/// ```
/// # fn main() -> weftline::Result<()> {
/// use weftline::{SharedEndpoint, Wait};
///
/// let (alice, bob) = (SharedEndpoint::open()?, SharedEndpoint::open()?);
/// let receiving = bob.recv_vec(7, 1024);
/// alice.send(alice.peer(&bob.address()), 7, b"hello".to_vec()).wait().result?;
/// assert_eq!(receiving.wait().buffer.into_vec(), b"hello"); // or `receiving.await`
/// # Ok(())
/// # }
/// ```
///
/// It closes when its last handle, stream, client, server and future have been dropped.
#[derive(Clone)]
pub struct SharedEndpoint(Arc<Owner>);

#[inline(always)]
fn check_context(context: u16) -> Result<()> {
    #[cold]
    fn reserved(space: u8) -> Error {
        Error::Invalid(format!(
            "tag space {space} is not a shared endpoint's to use: 0 to {} are",
            BODY_SPACE - 1
        ))
    }
    if context < BODY_SPACE.into() { Ok(()) } else { Err(reserved(context as u8)) }
}

/// The traced call of a wait with this time limit.
#[inline(always)]
fn waiting(timeout: Option<Duration>) -> Op {
    if timeout == Some(Duration::ZERO) { Op::Poll } else { Op::Wait }
}

impl SharedEndpoint {
    /// Opens an endpoint with the settings in the environment's `WEFTLINE_*` variables.
    pub fn open() -> Result<Self> {
        Self::new(Endpoint::open()?)
    }

    /// Opens an endpoint with these settings.
    pub fn with_config(config: Config) -> Result<Self> {
        Self::new(Endpoint::with_config(config)?)
    }

    /// Shares an endpoint. Its peers, regions and listeners stay good.
    pub fn new(endpoint: Endpoint) -> Result<Self> {
        let shared = Self(Arc::new(endpoint.into_owner()));
        Tables::install(shared.lock()?.state());
        Ok(shared)
    }

    #[inline(always)]
    pub(crate) fn worker(&self) -> &Worker {
        self.0.worker()
    }

    #[inline(always)]
    pub(crate) fn this_thread(&self) -> Caller<'_> {
        self.0.this_thread()
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Result<Guard<'_>> {
        self.this_thread().lock()
    }

    /// The lock, unless this is a forked child, which leaves its parent's endpoint alone.
    #[inline(always)]
    pub(crate) fn try_lock(&self) -> Option<Guard<'_>> {
        self.this_thread().try_lock()
    }

    /// This endpoint for one call on this thread.
    fn view(&self) -> ManuallyDrop<Endpoint> {
        // SAFETY: each use is one call, on the thread whose token it has.
        unsafe { Endpoint::view(&self.0, Token::thread()) }
    }

    /// See [`Endpoint::address`].
    pub fn address(&self) -> Address {
        self.worker().address
    }

    /// See [`Endpoint::peer`].
    pub fn peer(&self, address: &Address) -> Peer {
        self.view().peer(address)
    }

    /// See [`Endpoint::peers`].
    pub fn peers(&self) -> impl Iterator<Item = Peer> + use<> {
        self.view().peers()
    }

    /// See [`Endpoint::address_of`].
    pub fn address_of(&self, peer: Peer) -> Option<Address> {
        self.view().address_of(peer)
    }

    /// See [`Endpoint::paths`].
    pub fn paths(&self, peer: Peer) -> Vec<Path> {
        self.view().paths(peer)
    }

    /// See [`Endpoint::path_counters`].
    pub fn path_counters(&self, peer: Peer) -> PathCounters {
        self.view().path_counters(peer)
    }

    /// See [`Endpoint::traffic`].
    pub fn traffic(&self, peer: Peer) -> Vec<(&'static str, Traffic)> {
        self.view().traffic(peer)
    }

    /// As [`Endpoint::total_traffic`].
    pub fn total_traffic(&self) -> Vec<(&'static str, Traffic)> {
        self.view().total_traffic()
    }

    /// See [`Endpoint::metrics`].
    pub fn metrics(&self) -> String {
        self.view().metrics()
    }

    /// See [`Endpoint::disconnect`].
    pub fn disconnect(&self, peer: Peer) {
        self.view().disconnect(peer);
    }

    /// See [`Endpoint::register`].
    pub fn register(&self, bytes: Vec<u8>, rights: Rights) -> Result<Region> {
        self.view().register(bytes, rights)
    }

    /// See [`Endpoint::register_device`].
    pub fn register_device(&self, buffer: DeviceBuffer, rights: Rights) -> Result<Region> {
        self.view().register_device(buffer, rights)
    }

    /// See [`Endpoint::allocate`].
    pub fn allocate(&self, len: usize, rights: Rights) -> Result<Region> {
        self.view().allocate(len, rights)
    }

    /// See [`Endpoint::grant`].
    pub fn grant(&self, regions: &[Key], rights: Rights) -> Result<Grant> {
        self.view().grant(regions, rights)
    }

    /// See [`Endpoint::plan`].
    pub fn plan(&self, regions: &[Key], rows: Vec<Row>, page_bytes: usize) -> Result<Plan> {
        self.view().plan(regions, rows, page_bytes)
    }

    /// See [`Endpoint::paged_plan`].
    pub fn paged_plan(&self, regions: &[Key], page_bytes: usize) -> Result<Plan> {
        self.view().paged_plan(regions, page_bytes)
    }

    /// See [`Endpoint::device_counters`].
    pub fn device_counters(&self) -> Counters {
        self.view().device_counters()
    }

    /// See [`Endpoint::gpu`].
    pub fn gpu(&self, vendor: Vendor, index: usize) -> Result<Gpu> {
        self.view().gpu(vendor, index)
    }

    /// See [`Endpoint::listen`].
    pub fn listen(&self, at: impl ToSocketAddrs, key: Option<&[u8]>) -> Result<Listener> {
        self.view().listen(at, key)
    }

    /// Lends the endpoint itself, for calls that do not wait. Every other thread is kept out meanwhile.
    ///
    /// # Safety
    /// `visit` does not replace the endpoint, nor take an [`Operation`](crate::Operation) that it did
    /// not start. It deadlocks or panics if it uses this handle.
    #[inline]
    pub unsafe fn with<R>(&self, visit: impl FnOnce(&mut Endpoint) -> R) -> R {
        // SAFETY: as the caller says. In a forked child the view's calls find no lock either.
        let mut lent = unsafe { Endpoint::view(&self.0, Token::LENT) };
        match self.try_lock() {
            Some(mut guard) => guard.lend(|| visit(&mut lent)),
            None => visit(&mut lent),
        }
    }

    /// Makes progress until `look` finds something, the time runs out or the endpoint is closed. It
    /// looks again after each raw completion, waiting message, notification and event.
    ///
    /// # Safety
    /// As for [`SharedEndpoint::with`]; and `look` makes no progress itself.
    #[inline]
    pub unsafe fn wait_until<T>(
        &self,
        timeout: Option<Duration>,
        mut look: impl FnMut(&mut Endpoint) -> Option<T>,
    ) -> Option<T> {
        // SAFETY: as in `with`.
        let (mut lent, mut found) = (unsafe { Endpoint::view(&self.0, Token::LENT) }, None);
        let mut look = |guard: &mut Guard<'_>| {
            found = guard.lend(|| look(&mut lent));
            found.is_some() || guard.is_closed()
        };
        let call = self.worker().enter_call(waiting(timeout), [0; 2]);
        let done = self
            .try_lock()
            .is_some_and(|mut guard| look(&mut guard) || guard.wait_until(Topic::News, timeout, &mut look));
        end(call, done);
        found
    }

    /// Closes it for every handle, as [`Endpoint::close`] does. Streams end as if they were dropped,
    /// and whoever waits gets [`Error::Closed`].
    pub fn close(&self) -> Result<()> {
        self.this_thread().close()
    }

    /// The same, but while it waits it asks `is_interrupted` every 50 ms, and gives up what is left if so.
    pub fn close_unless(&self, mut is_interrupted: impl FnMut() -> bool) -> Result<()> {
        self.this_thread().close_unless(&mut is_interrupted)
    }
}

impl std::fmt::Debug for SharedEndpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.worker().address.fmt(f)
    }
}
