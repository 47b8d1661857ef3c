//! Turns a device's asynchronous events into the end of paths, with a likely cause.

use std::sync::Arc;

use crate::rdma::Rdma;
use crate::rdma::path::Path;
use crate::rdma::verbs::Port;
use crate::rdma::verbs::ib::sys;
use crate::rdma::wire::PortAddress;

impl Rdma {
    pub fn take_device_events(&mut self, place: usize) {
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
        self.rails[rail].connections.service_levels.clear();
    }
}
