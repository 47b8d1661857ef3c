//! The devices that the link has open: their ports, and their loss and return.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::path::Path;
use super::system::{Device, Port};
use super::{Rdma, Source};

/// Devices announce their changes, but nothing announces a new IP address, which a connection could use.
const SURVEY_LIFE: Duration = Duration::from_secs(10);

impl Rdma {
    /// The ports. Asking them takes slow commands to the firmware, so one answer serves many new paths.
    pub(super) fn survey(&mut self) -> Vec<Port> {
        let now = Instant::now();
        self.surveyed.take_if(|(at, _)| now - *at > SURVEY_LIFE);
        let (_, ports) = self.surveyed.get_or_insert_with(|| {
            let devices = self.devices.iter().map(|(place, device)| (place, device as &Arc<Device>));
            (now, self.system.ports(&self.settings, devices))
        });
        ports.clone()
    }

    pub(super) fn watch_devices(&mut self, devices: Vec<Arc<Device>>) {
        for device in devices {
            self.surveyed = None;
            let token = Source::Device.token(self.devices.vacant_key());
            match device.watch(&self.poller, token) {
                Ok(device) => drop(self.devices.insert(device)),
                Err(error) => weftline_trace::log_later!(WARN, "cannot watch an RDMA device: {error}"),
            }
        }
    }

    /// Takes back devices that were lost and have returned.
    pub(super) fn reopen_devices(&mut self) {
        self.check_presence();
        if self.devices.len() < self.devices_at_start {
            let open: Vec<_> = self.devices.iter().map(|(_, device)| device.name().to_owned()).collect();
            self.watch_devices(self.system.open_devices(&self.settings, &open).unwrap_or_default());
        }
    }

    /// Some drivers send no event as they are removed, and wait until we have closed the device.
    pub(super) fn check_presence(&mut self) {
        let gone = self.devices.iter().filter(|(_, device)| !device.is_present());
        for device in gone.map(|(_, device)| Arc::clone(device)).collect::<Vec<_>>() {
            self.lose_device(&device, "the device was removed");
        }
    }

    pub(super) fn rails_of(&self, device: &Arc<Device>) -> Vec<usize> {
        self.rails
            .iter()
            .filter(|(_, rail)| Arc::ptr_eq(&rail.port.device, device))
            .map(|(index, _)| index)
            .collect()
    }

    pub(super) fn fail_paths(&mut self, rail: usize, reason: &str, is_affected: impl Fn(&Path) -> bool) {
        let affected = self.paths.iter().filter(|(_, path)| path.rail == Some(rail) && is_affected(path));
        for slot in affected.map(|(slot, _)| slot).collect::<Vec<_>>() {
            self.fail(slot, reason);
        }
    }

    /// Ends a rail and its paths. The next path on its port starts a new one.
    pub(super) fn lose_rail(&mut self, rail: usize, reason: &str) {
        self.fail_paths(rail, reason, |_| true);
        self.paths
            .iter_mut()
            .filter(|(_, path)| path.rail == Some(rail))
            .for_each(|(_, path)| path.rail = None);
        self.rails.remove(rail);
    }

    pub(super) fn lose_device(&mut self, device: &Arc<Device>, reason: &str) {
        weftline_trace::log_later!(WARN, "RDMA device {}: {reason}", device.name());
        for rail in self.rails_of(device) {
            self.lose_rail(rail, reason);
        }
        self.surveyed = None;
        self.devices.retain(|_, held| !Arc::ptr_eq(held, device));
        self.system.forget_removed_devices();
    }
}
