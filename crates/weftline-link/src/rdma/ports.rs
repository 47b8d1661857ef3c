//! What the ports of every system have in common.

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use weftline_probe::{Interface, Unavailable};

use super::route::{fabric_name, method_name};
use super::settings::Settings;
use super::system::{CHECK_THE_PORTS, Device, Port};
use super::wire::PortAddress;

/// Linux's distance from a NUMA node to itself.
pub const LOCAL_DISTANCE: u8 = 10;

impl Settings {
    pub(super) fn allows_port(&self, device: &str, number: u8) -> bool {
        let allows =
            |(name, port): &(String, Option<u8>)| name == device && port.is_none_or(|port| port == number);
        self.ports.is_empty() || self.ports.iter().any(allows)
    }
}

/// A search for the devices that the settings allow and that are not open, which can say why it found none.
pub struct Search<'a> {
    settings: &'a Settings,
    open: &'a [String],
    present: Vec<String>,
    found: Vec<Arc<Device>>,
    refusals: Vec<String>,
}

impl<'a> Search<'a> {
    pub fn new(settings: &'a Settings, open: &'a [String]) -> Self {
        Self { settings, open, present: Vec::new(), found: Vec::new(), refusals: Vec::new() }
    }

    /// Whether to open this one of the devices that are present.
    pub fn wants(&mut self, name: &str) -> bool {
        self.present.push(name.into());
        let named = &self.settings.ports;
        (named.is_empty() || named.iter().any(|(it, _)| it == name)) && self.open.iter().all(|it| it != name)
    }

    pub fn add(&mut self, name: &str, opened: io::Result<Arc<Device>>) {
        match opened {
            Ok(device) => self.found.push(device),
            Err(error) => self.refusals.push(format!("{name}: {error}")),
        }
    }

    /// The remedies are for a host with no device, and for one whose devices did not open.
    pub fn end(mut self, if_absent: &str, if_refused: &str) -> Result<Vec<Arc<Device>>, Unavailable> {
        if !self.found.is_empty() {
            self.found.sort_by(|left, right| left.name().cmp(right.name()));
            Ok(self.found)
        } else if !self.refusals.is_empty() {
            Err(Unavailable::absent(self.refusals.join("; "), if_refused))
        } else if self.present.is_empty() {
            Err(Unavailable::absent("no RDMA device", if_absent))
        } else {
            let reason = format!("WEFTLINE_VERBS_DEVICES names none of {}", self.present.join(", "));
            Err(Unavailable::absent(reason, "correct it, or unset it"))
        }
    }
}

impl Port {
    pub fn addresses(&self) -> &[PortAddress] {
        self.access.as_deref().unwrap_or_default()
    }

    /// For people: "mlx5_0:1 10.0.0.1 to 10.0.0.2 (RoCE v2, oob)".
    pub fn describe(&self, own: &PortAddress, theirs: &PortAddress) -> String {
        let (fabric, method) = (fabric_name(own.fabric), method_name(own.method));
        format!("{} {} to {} ({fabric}, {method})", self.name(), own.ip(), theirs.ip())
    }
}

/// Why none of `ports` can be used, if that is so.
pub fn check_usable(ports: &[Port]) -> Result<(), Unavailable> {
    let mut reasons = Vec::new();
    for port in ports {
        match &port.access {
            Ok(_) => return Ok(()),
            Err(why) => reasons.push(format!("{} {why}", port.name())),
        }
    }
    let reason = if ports.is_empty() { "no such RDMA port".into() } else { reasons.join("; ") };
    Err(Unavailable::absent(reason, CHECK_THE_PORTS))
}

/// How many leading bits of an address name its subnet. Without its interface, that is a guess.
pub fn prefix_bits(interfaces: &[Interface], address: [u8; 16]) -> u8 {
    let ip = Ipv6Addr::from(address).to_canonical();
    let known = interfaces.iter().flat_map(|interface| &interface.addresses).find(|(own, _)| *own == ip);
    let bits = known.map(|(_, bits)| *bits);
    if ip.is_ipv4() { 96 + bits.unwrap_or(24) } else { bits.unwrap_or(64) }
}

pub fn as_gid(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}
