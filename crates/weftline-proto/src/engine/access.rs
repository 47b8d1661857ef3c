//! Posting remote memory accesses, and opening and closing regions.

use std::collections::BTreeSet;

use weftline_link::{Link, Transport, Window};
use weftline_mem::device::Drivers;

use super::Engine;
use crate::access::{AccessOptions, Place, Plain, Request};
use crate::completion::{Fault, Posted};
use crate::limits::{MAX_INJECT, MAX_PIECES};
use crate::peer::Peer;
use crate::region::{Notification, Region, RegionSpec};

impl Engine {
    /// Posts an access. If it is done at once, a get's or an atomic's result is in place on return.
    pub fn access(
        &mut self,
        links: &mut impl Transport,
        peer: Peer,
        request: Request,
        place: Place,
        options: AccessOptions,
    ) -> Result<Posted, Fault> {
        let len = request.len();
        let valid = match (&place, &request) {
            (Place::At(_), Request::Atomic(atomic)) => atomic.is_valid(),
            (Place::At(_), _) => true,
            (Place::List(pieces), Request::Put(..) | Request::Get(_)) => {
                pieces.len() <= MAX_PIECES
                    && pieces.iter().try_fold(0u64, |sum, piece| sum.checked_add(piece[1]))
                        == Some(len as u64)
            }
            _ => false,
        };
        if !valid || (options.inject && len > MAX_INJECT) {
            return Err(Fault::Invalid);
        }
        let (channel, common) = self.open(links, peer)?;
        channel.post_access(common, links, request, place, options)
    }

    /// Does a put or a get at a key and an offset as [`Engine::access`] would, if that takes no call. It is then
    /// visible, and so is every earlier access. The caller sees to tracing.
    #[inline(always)]
    pub fn copy_in_place(
        &mut self,
        links: &mut impl Link,
        peer: Peer,
        at: (u64, u64),
        copy: Plain<'_>,
    ) -> bool {
        self.channels.get_mut(peer).is_some_and(|channel| channel.copy_in_place(links, at, copy))
    }

    /// Opens a region under `key`, unless that is in use.
    pub fn register(&mut self, key: u64, spec: RegionSpec) -> Result<(), Fault> {
        let RegionSpec { bytes, base, rights, native_atomics, backing } = spec;
        let region =
            Region { bytes: bytes.span(), base, rights, native_atomics, backing, peers: BTreeSet::new() };
        let region = self.common.regions.try_insert(key, region).map_err(|_| Fault::Invalid)?;
        region.backing.iter().for_each(|backing| backing.open());
        Ok(())
    }

    /// Shares a region with a peer, as its first access would.
    pub fn share(&mut self, links: &mut impl Transport, peer: Peer, key: u64) {
        if let Some(channel) = self.channels.get_mut(peer) {
            channel.share(&mut self.common, key);
            self.pump(links);
        }
    }

    /// Whether a peer has used a region since the last call.
    pub fn take_served(&mut self) -> bool {
        std::mem::take(&mut self.common.has_served)
    }

    /// A peer's region, if it is mapped here. That happens some time after the first access to it.
    pub fn window<'a>(&self, links: &'a mut impl Link, peer: Peer, key: u64) -> Option<Window<'a>> {
        links.window(self.channel(peer)?.shared_path(key)?, key)
    }

    /// As [`Engine::register`], for bytes on a GPU.
    pub fn register_on_device(
        &mut self,
        key: u64,
        spec: RegionSpec,
        drivers: &'static Drivers,
    ) -> Result<(), Fault> {
        self.register(key, spec)?;
        self.common.devices.regions.insert(key, drivers);
        Ok(())
    }

    /// Closes a region. Accesses under way fail. Afterwards only a peer that has mapped it can touch it.
    pub fn revoke(&mut self, links: &mut impl Transport, key: u64) {
        let Some(region) = self.common.regions.remove(&key) else { return };
        if let Some(backing) = &region.backing {
            backing.revoke();
        }
        links.unshare(key);
        self.common.devices.regions.remove(&key);
        for peer in region.peers {
            if let Some(channel) = self.channels.get_mut(peer) {
                channel.revoke(&mut self.common, links, key);
            }
        }
        self.pump(links);
    }

    /// The keys of the open regions.
    pub fn region_keys(&self) -> Vec<u64> {
        self.common.regions.keys().copied().collect()
    }

    /// The oldest notification that has not been taken.
    #[inline]
    pub fn next_notification(&mut self) -> Option<Notification> {
        let notification = self.common.notifications.pop_front()?;
        if let Some(channel) = self.channels.get_mut(notification.peer) {
            channel.notification_taken(&mut self.common);
        }
        Some(notification)
    }

    /// Whether there is one.
    #[inline(always)]
    pub fn has_notification(&self) -> bool {
        !self.common.notifications.is_empty()
    }
}
