//! What the APIs in other languages need of a shared endpoint.

use weftline_proto::{Peer, Traffic};

use super::SharedEndpoint;
use crate::device::Stream;
use crate::error::Result;
use crate::foreign::{Foreign, Keeper};
use crate::parts::{Bytes, Location};
use crate::raw::{Raw, Registration};
use crate::remote::Key;

impl Foreign {
    /// GPU memory is not touched until the work queued on `after`, when its operation starts, has ended.
    ///
    /// # Safety
    /// The bytes stay valid, as the [raw](crate::raw) layer demands, until the operation that takes this
    /// has handed it back. A call, a receive and the reading of a body also let go when they are dropped.
    #[inline(always)]
    pub unsafe fn new(
        endpoint: &SharedEndpoint,
        bytes: Bytes,
        location: Location,
        after: Option<Stream>,
    ) -> Self {
        // SAFETY: as the caller says.
        unsafe { Self::with_drivers(endpoint.worker().drivers, bytes, location, after) }
    }

    /// The same for the parts, end to end.
    ///
    /// # Safety
    /// As for [`Foreign::new`], for which a `keeper` is enough.
    #[doc(hidden)]
    pub unsafe fn gathered(
        endpoint: &SharedEndpoint,
        parts: &[Bytes],
        place: (Location, Option<Stream>),
        keeper: Option<Keeper>,
    ) -> Self {
        // SAFETY: as the caller says.
        unsafe { Self::of_parts(endpoint.worker().drivers, parts, place, keeper) }
    }
}

/// A shared endpoint that reaches its raw layer with one load less.
#[doc(hidden)]
pub struct RawEndpoint {
    worker: std::sync::Arc<crate::worker::Worker>,
    shared: SharedEndpoint,
}

impl RawEndpoint {
    pub fn new(shared: SharedEndpoint) -> Self {
        Self { worker: shared.0.worker().clone(), shared }
    }

    #[inline(always)]
    pub fn shared(&self) -> &SharedEndpoint {
        &self.shared
    }

    /// The raw layer, for calls on this thread.
    ///
    /// # Safety
    /// It stays on this thread.
    #[inline(always)]
    pub unsafe fn raw(&self) -> Raw<'_> {
        // SAFETY: the token is this thread's, and `shared` keeps the worker open.
        Raw::new(unsafe { self.worker.caller(crate::worker::Token::thread()) })
    }
}

#[doc(hidden)]
impl SharedEndpoint {
    /// # Safety
    /// As for [`Raw::register`](crate::raw::Raw::register), until [`SharedEndpoint::revoke`].
    pub unsafe fn register_raw(&self, bytes: Bytes, registration: Registration) -> Result<Key> {
        // SAFETY: as the caller says.
        unsafe { self.view().raw().register(bytes, registration) }
    }

    /// Closes a region. In a forked child it does nothing.
    pub fn revoke(&self, key: Key) {
        self.view().raw().revoke(key);
    }

    /// The traffic with one peer or all, on one link or all; and those peers' failovers.
    pub fn totals(&self, only: Option<Peer>, link: Option<&str>) -> (Traffic, u64) {
        let peers = || self.peers().filter(|&peer| only.is_none_or(|only| only == peer));
        let chosen = |name: &str| link.is_none_or(|link| link.trim().eq_ignore_ascii_case(name));
        let links = peers().flat_map(|peer| self.traffic(peer)).filter(|(name, _)| chosen(name));
        (
            links.map(|(_, traffic)| traffic).sum(),
            peers().map(|peer| self.path_counters(peer).failovers).sum(),
        )
    }
}
