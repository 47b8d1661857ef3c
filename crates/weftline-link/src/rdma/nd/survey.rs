//! Finds this host's providers and adapters, says how each can be reached, and explains those that cannot.

use std::net::IpAddr;
use std::sync::Arc;

use weftline_probe::{Interface, Unavailable};

use super::device::Provider;
use super::{Device, sys};
use crate::rdma::route::fabric_name;
use crate::rdma::search::{LOCAL_DISTANCE, Search, as_gid, prefix_bits};
use crate::rdma::sizes::{BUFFER_BYTES, Limits};
use crate::rdma::wire::{PortAddress, fabric, method};
use crate::rdma::{RdmaPort, Settings};

const NO_ADAPTER: &str =
    "install the adapter's driver with its NetworkDirect provider, and give it an IP address";

/// The providers that a link has loaded.
pub struct System(Vec<Provider>);

fn interface_with<'a>(interfaces: &'a [Interface], ips: &[IpAddr]) -> Option<&'a Interface> {
    interfaces.iter().find(|interface| interface.addresses.iter().any(|(ip, _)| ips.contains(ip)))
}

impl System {
    pub fn load(_: &Settings) -> Result<Self, Unavailable> {
        let installed = weftline_sys::network_direct::providers().map_err(|error| {
            Unavailable::absent(format!("cannot read Winsock's catalog: {error}"), NO_ADAPTER)
        })?;
        let (mut providers, mut failures) = (Vec::new(), Vec::new());
        for (id, file) in installed {
            match file.and_then(|file| Provider::load(id, &file)) {
                Ok(provider) => providers.push(provider),
                Err(error) => failures.push(error.to_string()),
            }
        }
        match (providers.is_empty(), failures.is_empty()) {
            (false, _) => Ok(Self(providers)),
            (true, true) => {
                Err(Unavailable::absent("no NetworkDirect provider of version 2 is installed", NO_ADAPTER))
            }
            (true, false) => {
                Err(Unavailable::absent(failures.join("; "), "install the adapter's driver again"))
            }
        }
    }

    /// Opens the adapters that the settings allow, except those that are `open` already. Each has the name of its
    /// network interface.
    pub fn open_devices(
        &self,
        settings: &Settings,
        open: &[String],
    ) -> Result<Vec<Arc<Device>>, Unavailable> {
        let interfaces = weftline_probe::interfaces().unwrap_or_default();
        let mut search = Search::new(settings, open);
        for provider in &self.0 {
            for (id, ips) in provider.adapters() {
                let name = interface_with(&interfaces, &ips)
                    .map_or_else(|| format!("nd-{id:x}"), |found| found.name.clone());
                if search.wants(&name) {
                    search.add(&name, provider.open(id, name.clone()));
                }
            }
        }
        search.end(NO_ADAPTER, "check that RDMA is on, with `Get-NetAdapterRdma`")
    }

    /// An adapter is one port.
    pub fn ports<'a>(
        &self,
        settings: &Settings,
        devices: impl Iterator<Item = (usize, &'a Arc<Device>)>,
    ) -> Vec<Port> {
        let interfaces = weftline_probe::interfaces().unwrap_or_default();
        let allowed = devices.filter(|(_, device)| settings.allows_port(device.name(), 1));
        allowed.map(|(place, device)| Port::look_at(device, place as u8, &interfaces)).collect()
    }

    pub fn forget_removed_devices(&self) {}
}

/// An adapter, as it is now.
#[derive(Clone)]
pub struct Port {
    pub device: Arc<Device>,
    pub node: Option<u32>,
    /// Its addresses, or why it cannot be used.
    pub access: Result<Vec<PortAddress>, String>,
    interface: Option<Interface>,
}

impl Port {
    fn look_at(device: &Arc<Device>, place: u8, interfaces: &[Interface]) -> Self {
        let ips = device.addresses().map_err(|error| format!("has failed ({error})"));
        let interface = ips.as_ref().ok().and_then(|ips| interface_with(interfaces, ips)).cloned();
        let common = PortAddress {
            fabric: fabric::NETWORK_DIRECT,
            method: method::CONNECTOR,
            port: place,
            distance: LOCAL_DISTANCE,
            partition: u16::MAX.into(),
            gigabits: (interface.as_ref().and_then(|it| it.speed_mbps).unwrap_or(0) / 1000)
                .try_into()
                .unwrap_or(u16::MAX)
                .into(),
            ..PortAddress::default()
        };
        let access = ips.and_then(|ips| {
            let info = &device.info;
            // A link-local address needs a scope, which only its own host knows.
            let ips =
                ips.into_iter().filter(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
            let addresses = Vec::from_iter(ips.map(as_gid).map(|address| PortAddress {
                address,
                prefix_bits: prefix_bits(interfaces, address),
                ..common
            }));
            if interface.as_ref().is_some_and(|interface| !interface.up) {
                Err("is down".into())
            } else if addresses.is_empty() {
                Err("has no IP address".into())
            } else if info.max_inbound_reads.min(info.max_outbound_reads) == 0 {
                Err("has no RDMA read".into())
            } else if (info.max_transfer_bytes as usize) < BUFFER_BYTES || info.max_caller_bytes < 8 {
                Err("has too little room in a message, or in a request to connect".into())
            } else {
                Ok(addresses)
            }
        });
        Self { device: Arc::clone(device), node: None, access, interface }
    }

    /// As people and `WEFTLINE_VERBS_DEVICES` name it.
    pub fn name(&self) -> String {
        format!("{}:1", self.device.name())
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.device, &other.device)
    }

    pub fn may_be_iwarp(&self) -> bool {
        true
    }

    pub fn limits(&self) -> Limits {
        let info = &self.device.info;
        Limits {
            // A queue must be shorter than this one.
            completions: info.max_completion_depth.saturating_sub(1),
            shared_receives: Some(info.max_shared_receive_depth).filter(|&depth| depth > 0),
            pair_requests: info.max_initiator_depth.min(info.max_receive_depth),
            reads_served: info.max_inbound_reads,
            reads_issued: info.max_outbound_reads,
            request_bytes: info.max_transfer_bytes,
            // It does not say.
            registrations: usize::MAX,
        }
    }

    /// The access that memory needs to be the target of our reads.
    pub fn read_sink(&self) -> u32 {
        sys::ACCESS_LOCAL_WRITE | sys::ACCESS_READ_SINK
    }
}

pub fn describe(port: &Port) -> RdmaPort {
    let (interface, fabric) = (port.interface.as_ref(), fabric_name(fabric::NETWORK_DIRECT));
    RdmaPort {
        name: port.name(),
        fabric,
        state: if interface.is_none_or(|interface| interface.up) { "active" } else { "down" },
        rate: interface
            .and_then(|it| it.speed_mbps)
            .map(|speed| format!("{} Gb/sec", f64::from(speed) / 1e3)),
        mtu: interface.map_or(0, |interface| interface.mtu),
        numa_node: None,
        gids: (0..).zip(port.addresses()).map(|(index, it)| (index, it.address.into(), fabric)).collect(),
        features: Vec::from_iter(port.limits().shared_receives.map(|_| "shared receive queue")),
        problem: port.access.clone().err(),
    }
}

pub fn warnings(_: &Port, _: &Settings) -> Vec<String> {
    Vec::new()
}
