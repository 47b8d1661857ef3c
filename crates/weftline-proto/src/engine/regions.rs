//! Opening and closing regions, and taking their notifications.

use weftline_link::{Rights, Transport};
use weftline_mem::device::Drivers;

use super::Engine;
use crate::common::Common;
use crate::completion::Fault;
use crate::peer::Peer;
use crate::plan::PlanError;
use crate::region::{AccessCounts, Notification, Region, RegionSpec};

impl Engine {
    /// The region that is at `index` in a user's list. It is no grant.
    pub(super) fn own_region(&self, index: usize, key: u64) -> Result<&Region, PlanError> {
        self.common.regions.get(&key).filter(|region| region.parent.is_none()).ok_or(PlanError::Closed(index))
    }

    /// The key and the length of each of these regions, for a [plan](crate::Plan).
    pub fn measure_regions(&self, keys: impl Iterator<Item = u64>) -> Result<Vec<(u64, usize)>, PlanError> {
        keys.enumerate().map(|(index, key)| Ok((key, self.own_region(index, key)?.bytes.len()))).collect()
    }

    /// The drivers and the address of a region, if it is on a GPU and not empty.
    pub fn region_on_device(&self, key: u64) -> Option<(&'static Drivers, usize)> {
        let bytes = self.common.regions.get(&key)?.bytes;
        Some((*self.common.devices.regions.get(&key).filter(|_| !bytes.is_empty())?, bytes.as_ptr().addr()))
    }

    /// Opens a region under `key`, unless that is in use.
    pub fn register(&mut self, key: u64, spec: RegionSpec) -> Result<(), Fault> {
        let region = self.common.regions.try_insert(key, spec.into()).map_err(|_| Fault::Invalid)?;
        region.backing.iter().for_each(|backing| backing.open());
        self.common.counts_accesses |= region.is_counted;
        Ok(())
    }

    /// Opens the bytes of each region under a second, unused key, with some of its rights. No peer maps such a grant,
    /// and no network card gets it, so once it has been revoked no byte moves through it.
    pub fn grant(&mut self, pairs: &[[u64; 2]], rights: Rights) -> Result<(), PlanError> {
        for (index, &[parent, _]) in pairs.iter().enumerate() {
            if !self.own_region(index, parent)?.rights.contains(rights) {
                return Err(PlanError::Rights(index));
            }
        }
        let Common { regions, devices, .. } = &mut self.common;
        for &[parent, key] in pairs {
            let grant = regions[&parent].granted(parent, rights);
            if regions.try_insert(key, grant).is_ok() {
                regions.get_mut(&parent).map(|region| region.grants.insert(key));
                devices.regions.get(&parent).copied().map(|drivers| devices.regions.insert(key, drivers));
            }
        }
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

    /// The key of a counted region that has had accesses since it was last given here, and those.
    pub fn take_access_counts(&mut self) -> Option<(u64, AccessCounts)> {
        self.common.access_counts.pop_first()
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

    /// Closes regions and their grants. Accesses under way fail, and our own series in them are cancelled. Afterwards
    /// only a peer that has mapped one can touch it. A grant's notifications that have not been taken are dropped.
    pub fn revoke(&mut self, links: &mut impl Transport, keys: impl IntoIterator<Item = u64>) {
        keys.into_iter().for_each(|key| self.close_region(links, key));
        self.pump(links);
    }

    fn close_region(&mut self, links: &mut impl Transport, key: u64) {
        let Some(region) = self.common.regions.remove(&key) else { return };
        if let Some(backing) = &region.backing {
            backing.revoke();
        }
        if let Some(parent) = region.parent {
            self.common.regions.get_mut(&parent).map(|parent| parent.grants.remove(&key));
            while let Some(dropped) = self.common.notifications.take_of_key(key) {
                self.note_taken(dropped);
            }
        } else {
            links.unshare(key);
        }
        self.common.devices.regions.remove(&key);
        for peer in region.peers {
            if let Some(channel) = self.channels.get_mut(peer) {
                channel.revoke(&mut self.common, links, key);
            }
        }
        if region.is_planned {
            self.channels.for_each(|channel| channel.abandon_series_in(&mut self.common, links, key));
        }
        for grant in region.grants {
            self.close_region(links, grant);
        }
    }

    /// The keys of the open regions.
    pub fn region_keys(&self) -> Vec<u64> {
        self.common.regions.keys().copied().collect()
    }

    /// The oldest notification that has not been taken.
    #[inline]
    pub fn next_notification(&mut self) -> Option<Notification> {
        let notification = self.common.notifications.take(None, None)?;
        Some(self.note_taken(notification))
    }

    /// The oldest from this peer and with this data, as far as those are given. It fails if none can ever come.
    pub fn find_notification(
        &mut self,
        links: &mut impl Transport,
        source: Option<Peer>,
        data: Option<u64>,
    ) -> Result<Option<Notification>, Fault> {
        match (self.common.notifications.take(source, data), source) {
            (None, Some(peer)) => self.await_word_from(links, peer).map(|()| None),
            (found, _) => Ok(found.map(|notification| self.note_taken(notification))),
        }
    }

    #[inline]
    fn note_taken(&mut self, notification: Notification) -> Notification {
        if let Some(channel) = self.channels.get_mut(notification.peer) {
            channel.notification_taken(&mut self.common);
        }
        notification
    }

    /// Whether there is one.
    #[inline(always)]
    pub fn has_notification(&self) -> bool {
        !self.common.notifications.is_empty()
    }
}
