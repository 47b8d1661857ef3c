//! Turns failed completions and a device's asynchronous events into the end of paths, with a likely cause.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ib::{Device, sys};
use super::path::Path;
use super::survey::{self, Port};
use super::wire::PortAddress;
use super::{Source, Verbs};
use crate::Interest;

/// Devices announce their changes, but nothing announces a new IP address, which rdmacm could use.
const SURVEY_LIFE: Duration = Duration::from_secs(10);

pub fn explain_completion(port: &Port, completion: &sys::Completion) -> String {
    let guess = match completion.status {
        sys::WC_RETRY_EXC_ERR => {
            "the peer has ended, a cable or switch is down, or the two sides differ in GID, MTU or partition"
        }
        sys::WC_RNR_RETRY_EXC_ERR => "the peer has stopped receiving",
        sys::WC_REM_ACCESS_ERR => "the peer revoked the memory while it was being accessed",
        sys::WC_REM_INV_REQ_ERR | sys::WC_REM_OP_ERR => {
            "the peer has closed, or its adapter refuses this operation"
        }
        sys::WC_LOC_PROT_ERR => "a buffer was unmapped while it was in use",
        sys::WC_LOC_LEN_ERR => "the peer sent more than a packet holds, or the two sides differ in MTU",
        // Its errors come as the end of the connection.
        sys::WC_WR_FLUSH_ERR if port.is_iwarp() => {
            "the peer has ended, a port is down, or the peer revoked the memory while it was being accessed"
        }
        sys::WC_WR_FLUSH_ERR => "the queue pair had failed before, as when its port goes down",
        _ => "the adapter or its driver is at fault; see the kernel's log",
    };
    let status = port.device.status_text(completion.status);
    format!("{status} (vendor code {:#x}); likely {guess}", completion.vendor_err)
}

impl Verbs {
    /// The ports. Asking them takes slow commands to the firmware, so one answer serves many new paths.
    pub(super) fn survey(&mut self) -> Vec<Port> {
        let now = Instant::now();
        self.surveyed.take_if(|(at, _)| now - *at > SURVEY_LIFE);
        let (_, ports) = self.surveyed.get_or_insert_with(|| {
            let devices = self.devices.iter().map(|(place, device)| (place, &**device));
            (now, survey::ports(&self.libraries, &self.settings, self.gpu.as_deref(), devices))
        });
        ports.clone()
    }

    pub(super) fn watch_devices(&mut self, devices: Vec<Arc<Device>>) {
        for device in devices {
            self.surveyed = None;
            let token = Source::Device.token(self.devices.vacant_key());
            match self.poller.watch(device, token, Interest::Read) {
                Ok(device) => drop(self.devices.insert(device)),
                Err(error) => weftline_trace::log_later!(WARN, "cannot watch an RDMA device: {error}"),
            }
        }
    }

    /// Takes back devices that were lost and have returned.
    pub(super) fn reopen_devices(&mut self) {
        self.check_presence();
        if self.devices.len() < self.devices_at_start {
            let open: Vec<_> = self.devices.iter().map(|(_, device)| device.entry.name.clone()).collect();
            self.watch_devices(self.libraries.open_devices(&self.settings, &open).unwrap_or_default());
        }
    }

    /// Some drivers send no event as they are removed, and wait until we have closed the device.
    pub(super) fn check_presence(&mut self) {
        let gone = self.devices.iter().filter(|(_, device)| !device.entry.node_folder.exists());
        for device in gone.map(|(_, device)| Arc::clone(device)).collect::<Vec<_>>() {
            self.lose_device(&device, "the device was removed");
        }
    }

    fn rails_of(&self, device: &Arc<Device>) -> Vec<usize> {
        self.rails
            .iter()
            .filter(|(_, rail)| Arc::ptr_eq(&rail.port.device, device))
            .map(|(index, _)| index)
            .collect()
    }

    fn fail_paths(&mut self, rail: usize, reason: &str, is_affected: impl Fn(&Path) -> bool) {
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
        weftline_trace::log_later!(WARN, "RDMA device {}: {reason}", device.entry.name);
        for rail in self.rails_of(device) {
            self.lose_rail(rail, reason);
        }
        self.surveyed = None;
        self.devices.retain(|_, held| !Arc::ptr_eq(held, device));
        self.cm_channel.iter().for_each(|channel| channel.forget_removed_devices());
    }

    pub(super) fn take_device_events(&mut self, place: usize) {
        let Some(device) = self.devices.get(place).map(|device| Arc::clone(device)) else { return };
        loop {
            let event = match device.next_event() {
                Ok(Some(event)) => event,
                Ok(None) => return,
                Err(_) => return self.lose_device(&device, "the device was removed"),
            };
            if event.kind == sys::EVENT_DEVICE_FATAL {
                return self.lose_device(&device, "the device failed or was removed; see the kernel's log");
            }
            if matches!(event.kind, sys::EVENT_PORT_ACTIVE..=sys::EVENT_PKEY_CHANGE | sys::EVENT_GID_CHANGE) {
                self.surveyed = None;
            }
            for rail in self.rails_of(&device) {
                let is_our_port = event.subject == self.rails[rail].port.number.into();
                match event.kind {
                    sys::EVENT_CQ_ERR | sys::EVENT_SRQ_ERR => {
                        self.lose_rail(rail, "the adapter gave up one of our queues; see the kernel's log");
                    }
                    sys::EVENT_PORT_ERR if is_our_port => {
                        self.fail_paths(rail, "the port went down; likely its cable or the switch", |_| true);
                    }
                    sys::EVENT_LID_CHANGE | sys::EVENT_GID_CHANGE | sys::EVENT_PKEY_CHANGE if is_our_port => {
                        self.recheck_addresses(rail);
                    }
                    sys::EVENT_QP_FATAL..=sys::EVENT_QP_ACCESS_ERR => {
                        let reason = match event.kind {
                            sys::EVENT_QP_FATAL => "the adapter gave up the queue pair; see the kernel's log",
                            _ => "the adapter refused a request of the peer's; likely for a revoked region",
                        };
                        self.fail_paths(rail, reason, |path| path.inbound == event.subject);
                        if let Some(sender) = self.rails[rail].sender_with_pair(event.subject) {
                            self.fail_sender(rail, sender, reason);
                        }
                    }
                    _ => {}
                }
            }
        }
    }

    fn recheck_addresses(&mut self, rail: usize) {
        let now = self.survey().into_iter().find(|port| port.is(&self.rails[rail].port));
        let port_addresses = now.as_ref().map_or(&[][..], Port::addresses);
        let identity =
            |own: &PortAddress| (own.address, own.gid_index, own.lid, own.partition, own.partition_index);
        let is_gone = |path: &Path| {
            port_addresses.iter().all(|port_address| identity(port_address) != identity(&path.route.own))
        };
        self.fail_paths(rail, "the port lost this address or partition; likely it was reconfigured", is_gone);
        self.rails[rail].service_levels.clear();
    }
}
