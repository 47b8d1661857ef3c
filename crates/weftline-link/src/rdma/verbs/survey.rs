//! Finds this host's RDMA ports, says how each can be reached, and explains those that cannot.

use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use weftline_probe::{Interface, Library, LibrarySpec, Unavailable};

use super::ib::{self, CmChannel, CmId, Device, cm_sys, sys};
use crate::rdma::search::{LOCAL_DISTANCE, Search, as_gid, prefix_bits};
use crate::rdma::settings::{Settings, VerbsConnect};
use crate::rdma::sizes::Limits;
use crate::rdma::wire::{FULL_MEMBER, PortAddress, fabric, method};

const VERBS: LibrarySpec = LibrarySpec {
    variable: "WEFTLINE_VERBS",
    names: &["libibverbs.so.1"],
    remedy: "install rdma-core 35 or later (Debian: libibverbs1 and ibverbs-providers)",
};
const RDMACM: LibrarySpec = LibrarySpec {
    variable: "WEFTLINE_RDMACM",
    names: &["librdmacm.so.1"],
    remedy: "install rdma-core 35 or later (Debian: librdmacm1)",
};
const MAX_PARTITIONS: usize = 4;

/// The two libraries' functions.
#[derive(Clone)]
pub struct Libraries {
    pub verbs: Arc<sys::Functions>,
    pub cm: Result<Arc<cm_sys::Functions>, Unavailable>,
}

impl Libraries {
    pub fn load(settings: &Settings) -> Result<Self, Unavailable> {
        #[cfg(test)]
        if let Some(double) = super::double::libraries() {
            return Ok(double);
        }
        // In this order, librdmacm binds to the same copy of libibverbs.
        let verbs = Arc::new(sys::Functions::load(&Library::open(&VERBS, &settings.library)?)?);
        let cm =
            Library::open(&RDMACM, &settings.rdmacm).and_then(|library| cm_sys::Functions::load(&library));
        match cm {
            Err(why) if settings.rdmacm.is_required() => Err(why),
            cm => Ok(Self { verbs, cm: cm.map(Arc::new) }),
        }
    }

    pub fn cm_channel(&self) -> io::Result<Arc<CmChannel>> {
        let functions =
            self.cm.as_ref().map_err(|why| io::Error::other(format!("it needs librdmacm: {why}")))?;
        CmChannel::open(functions).map_err(|error| io::Error::other(format!("{error}; is rdma_ucm loaded?")))
    }

    /// Opens the devices that the settings allow, except those that are `open` already.
    pub fn open_devices(
        &self,
        settings: &Settings,
        open: &[String],
    ) -> Result<Vec<Arc<Device>>, Unavailable> {
        const NO_DEVICE: &str = "load the adapter's driver and ib_uverbs, and install its user-space driver \
                                 (Debian: ibverbs-providers); a container needs /dev/infiniband";
        let mut search = Search::new(settings, open);
        let listed = ib::devices(&self.verbs, |entry| search.wants(&entry.name));
        for (entry, device) in
            listed.map_err(|error| Unavailable::absent(format!("no RDMA device ({error})"), NO_DEVICE))?
        {
            search.add(&entry.name, device);
        }
        search.end(NO_DEVICE, "check the rights on /dev/infiniband and `ulimit -l`")
    }
}

/// A port, as it is now.
#[derive(Clone)]
pub struct Port {
    pub device: Arc<Device>,
    pub number: u8,
    pub attributes: sys::PortAttr,
    pub node: Option<u32>,
    pub gids: Vec<sys::GidEntry>,
    /// Its addresses, or why it cannot be used.
    pub access: Result<Vec<PortAddress>, String>,
}

impl Port {
    /// As people and `WEFTLINE_VERBS_DEVICES` name it.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device.entry.name, self.number)
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.device, &other.device) && self.number == other.number
    }

    /// Under verbs, it then is.
    pub fn may_be_iwarp(&self) -> bool {
        self.device.entry.transport == sys::TRANSPORT_IWARP
    }

    pub fn limits(&self) -> Limits {
        let device = &self.device.limits.orig_attr;
        Limits {
            completions: device.max_cqe as u32,
            shared_receives: (device.max_srq > 0).then_some(device.max_srq_wr as u32),
            pair_requests: device.max_qp_wr as u32,
            reads_served: device.max_qp_rd_atom.max(0) as u32,
            reads_issued: device.max_qp_init_rd_atom.max(0) as u32,
            request_bytes: self.attributes.max_msg_sz,
            registrations: device.max_mr as usize,
        }
    }

    /// The access that memory needs to be the target of our reads. iWARP answers a read with a write.
    pub fn read_sink(&self) -> u32 {
        sys::ACCESS_LOCAL_WRITE | if self.may_be_iwarp() { sys::ACCESS_REMOTE_WRITE } else { 0 }
    }

    pub fn state(&self) -> &'static str {
        match self.attributes.state {
            sys::PORT_ACTIVE => "active",
            sys::PORT_DOWN => "down",
            sys::PORT_INIT => "initialising",
            sys::PORT_ARMED => "armed",
            _ => "unknown",
        }
    }

    pub fn fabric_of(&self, gid: &sys::GidEntry) -> u8 {
        match gid.gid_type {
            _ if self.may_be_iwarp() => fabric::IWARP,
            sys::GID_TYPE_ROCE_V1 => fabric::ROCE_V1,
            sys::GID_TYPE_ROCE_V2 => fabric::ROCE_V2,
            _ => fabric::INFINIBAND,
        }
    }
}

/// Looks at each port of `devices` that the settings allow. A device keeps the place that comes with it.
/// Distances are from `gpu`, a folder in sysfs, or else from this thread.
pub fn ports<'a>(
    libraries: &Libraries,
    settings: &Settings,
    gpu: Option<&Path>,
    devices: impl Iterator<Item = (usize, &'a Arc<Device>)>,
) -> Vec<Port> {
    // Without them, subnets are guessed to be of the usual size.
    let interfaces = weftline_probe::interfaces().unwrap_or_default();
    let survey = Survey { libraries, settings, interfaces };
    let mut ports = Vec::new();
    for (place, device) in devices {
        let on_bus = device.entry.folder.join("device");
        let node = weftline_probe::pci::numa_node(&on_bus);
        let from_gpu = gpu.and_then(|gpu| weftline_probe::pci::Way::between(gpu, &on_bus));
        let distance = from_gpu.map(|way| LOCAL_DISTANCE.saturating_add(way.length())).or_else(|| {
            weftline_probe::numa_distance(Path::new("/sys"), weftline_probe::own_numa_node()?, node?)
        });
        let gids = device.gids().unwrap_or_default();
        for number in 1..=device.limits.orig_attr.phys_port_cnt {
            if !settings.allows_port(device.name(), number) {
                continue;
            }
            let Ok(attributes) = device.port(number) else { continue };
            let gids = gids.iter().filter(|gid| gid.port_num == number.into()).copied().collect();
            let mut port = Port {
                device: Arc::clone(device),
                number,
                attributes,
                node,
                gids,
                access: Err(String::new()),
            };
            let common = PortAddress {
                port: (place as u8).wrapping_mul(4).wrapping_add(number),
                distance: distance.unwrap_or(LOCAL_DISTANCE),
                mtu: settings
                    .mtu
                    .map_or(u32::MAX, |bytes| bytes.max(256).ilog2() - 7)
                    .min(attributes.active_mtu) as u8,
                needs_routing: attributes.flags & sys::QPF_GRH_REQUIRED,
                lid: attributes.lid.into(),
                partition: u16::MAX.into(),
                gigabits: gigabits(&attributes).into(),
                ..PortAddress::default()
            };
            port.access = survey.addresses(&port, common);
            ports.push(port);
        }
    }
    ports
}

struct Survey<'a> {
    libraries: &'a Libraries,
    settings: &'a Settings,
    interfaces: Vec<Interface>,
}

impl Survey<'_> {
    fn addresses(&self, port: &Port, common: PortAddress) -> Result<Vec<PortAddress>, String> {
        match port.attributes.state {
            sys::PORT_ACTIVE => {}
            sys::PORT_INIT => return Err("has a link but no subnet manager".into()),
            _ => return Err(format!("is {}", port.state())),
        }
        let common = PortAddress { method: self.method(port)?, ..common };
        let on_ethernet = port.attributes.link_layer == sys::LINK_LAYER_ETHERNET;
        if common.method == method::RDMACM {
            let fabric = match (port.may_be_iwarp(), on_ethernet) {
                (true, _) => fabric::IWARP,
                (false, true) => fabric::ROCE_V2,
                (false, false) => fabric::INFINIBAND,
            };
            return self.addresses_by_ip(port, PortAddress { fabric, ..common });
        }
        // Further InfiniBand GIDs are aliases of the first.
        let only = self.settings.gid_index.or((!on_ethernet).then_some(0));
        let usable = port.gids.iter().filter_map(|gid| {
            let gid_index =
                u8::try_from(gid.gid_index).ok().filter(|&index| only.is_none_or(|only| only == index))?;
            let (address, fabric) = (gid.gid.0, port.fabric_of(gid));
            Some(PortAddress {
                address,
                prefix_bits: prefix_bits(&self.interfaces, address),
                fabric,
                gid_index,
                ..common
            })
        });
        let partitions = self.partitions(port)?;
        let in_each_partition = |address| {
            partitions.iter().map(move |&(key, index)| PortAddress {
                partition: key.into(),
                partition_index: index.into(),
                ..address
            })
        };
        let port_addresses: Vec<_> = usable.flat_map(in_each_partition).collect();
        match only {
            _ if !port_addresses.is_empty() => Ok(port_addresses),
            Some(index) => Err(format!("has no GID at index {index}")),
            None => Err("has no GID, so its interface may have no address".into()),
        }
    }

    fn method(&self, port: &Port) -> Result<u8, String> {
        let device = &port.device;
        if ![sys::TRANSPORT_IB, sys::TRANSPORT_IWARP].contains(&device.entry.transport)
            || device.limits.orig_attr.max_qp_rd_atom == 0
        {
            return Err(
                "has no reliable connections with RDMA read; if it is an EFA device, the ofi link drives it"
                    .into(),
            );
        }
        match (self.settings.connect, port.may_be_iwarp()) {
            (VerbsConnect::Rdmacm, _) | (VerbsConnect::Auto, true) => Ok(method::RDMACM),
            (_, true) => Err("is iWARP, which connects only by rdmacm".into()),
            (VerbsConnect::Xrc, _) if device.limits.orig_attr.device_cap_flags & sys::DEVICE_XRC == 0 => {
                Err("does not offer XRC".into())
            }
            (VerbsConnect::Xrc, _) => Ok(method::XRC),
            _ => Ok(method::OUT_OF_BAND),
        }
    }

    /// The connection manager knows best which of this host's addresses lead to a port.
    fn addresses_by_ip(&self, port: &Port, common: PortAddress) -> Result<Vec<PortAddress>, String> {
        let channel = self.libraries.cm_channel().map_err(|error| format!("cannot use rdmacm: {error}"))?;
        let addresses = self.interfaces.iter().flat_map(|interface| &interface.addresses).map(|(ip, _)| *ip);
        let chosen_gid = self
            .settings
            .gid_index
            .and_then(|index| port.gids.iter().find(|gid| gid.gid_index == index.into()));
        let leads_here = |ip: &IpAddr| {
            let bound = CmId::bound(&channel, 0, (*ip, 0).into()).ok().and_then(|id| id.port());
            bound.is_some_and(|(name, number)| name == port.device.entry.name && number == port.number)
        };
        let port_addresses: Vec<_> = addresses
            .filter(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))
            .filter(|ip| {
                common.fabric != fabric::ROCE_V2 || chosen_gid.is_none_or(|gid| gid.gid.0 == as_gid(*ip))
            })
            .filter(leads_here)
            .map(|ip| PortAddress {
                address: as_gid(ip),
                prefix_bits: prefix_bits(&self.interfaces, as_gid(ip)),
                ..common
            })
            .collect();
        if port_addresses.is_empty() {
            Err("has no IP address, which rdmacm needs".into())
        } else {
            Ok(port_addresses)
        }
    }

    /// The key and index of each partition that the port may use, those of which it is a full member first.
    fn partitions(&self, port: &Port) -> Result<Vec<(u16, u16)>, String> {
        let wanted = self.settings.partition_key;
        let mut keys: Vec<_> = (0..port.attributes.pkey_tbl_len)
            .filter_map(|index| Some((port.device.partition_key(port.number, index).ok()?, index)))
            .filter(|(key, _)| {
                key & !FULL_MEMBER != 0 && wanted.is_none_or(|wanted| (key ^ wanted) & !FULL_MEMBER == 0)
            })
            .collect();
        keys.sort_by_key(|(key, _)| key & FULL_MEMBER == 0);
        keys.truncate(MAX_PARTITIONS);
        match wanted {
            _ if !keys.is_empty() => Ok(keys),
            Some(wanted) => Err(format!("is not in partition {wanted:#06x}")),
            None => Err("is in no partition".into()),
        }
    }
}

/// From the codes for its lanes and their speed, in `ibv_query_port`.
fn gigabits(port: &sys::PortAttr) -> u16 {
    const LANES: [u16; 5] = [1, 4, 8, 12, 2];
    const HALF_GIGABITS: [u16; 8] = [5, 10, 20, 20, 28, 50, 100, 200];
    let decode = |table: &[u16], code: u8| table.get(code.trailing_zeros() as usize).copied().unwrap_or(0);
    decode(&LANES, port.active_width) * decode(&HALF_GIGABITS, port.active_speed) / 2
}
