//! An endpoint that threads and tasks share, and on which streams and calls run.
//!
//! One lock guards the endpoint and all that is built on it ([`state`]). A thread that waits drives
//! progress itself, for everyone ([`waiting`]); a thread of ours stands in when none does.

mod event_loop;
pub(crate) mod parcel;
mod pending;
mod seat;
mod short;
mod stand_in;
pub(crate) mod state;
mod waiting;
mod watch;

use std::net::ToSocketAddrs;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

pub(crate) use pending::OnDrop;
pub use pending::Pending;
pub(crate) use seat::{Errand, Topic};
pub(crate) use state::{Guard, Hub, State};
pub use watch::{Wait, Watch};
pub(crate) use watch::{limit, spent};

use crate::{
    Address, Config, Endpoint, Error, Listener, Path, Peer, Progress, Region, Result, Rights, Traffic,
};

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
pub struct SharedEndpoint(Arc<Handle>);

struct Handle {
    hub: Arc<Hub>,
    address: Address,
    stand_in: Mutex<Option<JoinHandle<()>>>,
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
    pub fn new(mut endpoint: Endpoint) -> Result<Self> {
        endpoint.runtime.stop_helper();
        let (address, manual) = (endpoint.address(), endpoint.config.progress == Progress::Manual);
        let hub = Arc::new(Hub::new(endpoint, manual).map_err(Error::system("sharing an endpoint"))?);
        let thread = (!manual).then(|| stand_in::spawn(&hub)).transpose();
        let stand_in = Mutex::new(thread.map_err(Error::system("starting the progress thread"))?);
        Ok(Self(Arc::new(Handle { hub, address, stand_in })))
    }

    #[inline(always)]
    pub(crate) fn hub(&self) -> &Hub {
        &self.0.hub
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_> {
        self.0.hub.lock()
    }

    /// See [`Endpoint::address`].
    pub fn address(&self) -> Address {
        self.0.address
    }

    /// See [`Endpoint::peer`].
    pub fn peer(&self, address: &Address) -> Peer {
        self.lock().endpoint.peer(address)
    }

    /// See [`Endpoint::peers`].
    pub fn peers(&self) -> impl Iterator<Item = Peer> + use<> {
        self.lock().endpoint.peers()
    }

    /// See [`Endpoint::address_of`].
    pub fn address_of(&self, peer: Peer) -> Option<Address> {
        self.lock().endpoint.address_of(peer)
    }

    /// See [`Endpoint::paths`].
    pub fn paths(&self, peer: Peer) -> Vec<Path> {
        self.lock().endpoint.paths(peer)
    }

    /// See [`Endpoint::path_counters`].
    pub fn path_counters(&self, peer: Peer) -> crate::PathCounters {
        self.lock().endpoint.path_counters(peer)
    }

    /// See [`Endpoint::traffic`].
    pub fn traffic(&self, peer: Peer) -> Vec<(&'static str, Traffic)> {
        self.lock().endpoint.traffic(peer)
    }

    /// As [`Endpoint::total_traffic`].
    pub fn total_traffic(&self) -> Vec<(&'static str, Traffic)> {
        self.lock().endpoint.total_traffic()
    }

    /// See [`Endpoint::disconnect`].
    pub fn disconnect(&self, peer: Peer) {
        self.lock().with(|endpoint| endpoint.disconnect(peer));
    }

    /// See [`Endpoint::register`].
    pub fn register(&self, bytes: Vec<u8>, rights: Rights) -> Result<Region> {
        self.lock().open()?.register(bytes, rights)
    }

    /// See [`Endpoint::register_device`].
    pub fn register_device(&self, buffer: crate::device::DeviceBuffer, rights: Rights) -> Result<Region> {
        self.lock().open()?.register_device(buffer, rights)
    }

    /// See [`Endpoint::allocate`].
    pub fn allocate(&self, len: usize, rights: Rights) -> Result<Region> {
        self.lock().open()?.allocate(len, rights)
    }

    /// See [`Endpoint::gpu`].
    pub fn gpu(&self, vendor: crate::device::Vendor, index: usize) -> Result<crate::device::Gpu> {
        self.lock().endpoint.gpu(vendor, index)
    }

    /// See [`Endpoint::listen`].
    pub fn listen(&self, at: impl ToSocketAddrs, key: Option<&[u8]>) -> Result<Listener> {
        let at = crate::listen::resolve(at)?;
        self.lock().open()?.listen(&at[..], key)
    }

    /// Lends the endpoint itself, for calls that do not wait. Every other thread is kept out meanwhile.
    ///
    /// # Safety
    /// `visit` does not replace the endpoint, nor take an [`Operation`](crate::Operation) that it did
    /// not start. It deadlocks if it uses this handle.
    #[inline]
    pub unsafe fn with<R>(&self, visit: impl FnOnce(&mut Endpoint) -> R) -> R {
        self.lock().with(visit)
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
        let look = |state: &mut State| look(&mut state.endpoint).map(Some).or(state.closed.then_some(None));
        self.lock().wait(Topic::News, timeout, look).flatten()
    }

    /// Closes it for every handle, as [`Endpoint::close`] does. Streams end as if they were dropped,
    /// and whoever waits gets [`Error::Closed`].
    pub fn close(&self) -> Result<()> {
        self.0.close()
    }
}

impl Handle {
    fn close(&self) -> Result<()> {
        let Some(mut state) = self.hub.lock_unless_inherited() else { return Ok(()) };
        let closed = state.close();
        drop(state);
        let thread = self.stand_in.lock().unwrap_or_else(PoisonError::into_inner).take();
        // A waker that it called may have dropped the last handle.
        if let Some(thread) = thread.filter(|thread| thread.thread().id() != std::thread::current().id()) {
            thread.thread().unpark();
            // If it panicked, that has been reported already.
            let _ = thread.join();
        }
        closed
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.hub.is_inherited() {
            // The thread is the parent's.
            return std::mem::forget(self.stand_in.get_mut().map(Option::take));
        }
        // The engine has logged which peer failed, and why.
        let _ = self.close();
    }
}

impl std::fmt::Debug for SharedEndpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.address.fmt(f)
    }
}
