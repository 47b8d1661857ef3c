//! What every system's search for devices and ports has in common.

use std::io;
use std::net::{IpAddr, Ipv6Addr};

use weftline_probe::{Interface, Unavailable};

use super::settings::Settings;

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
pub struct Search<'a, Device> {
    settings: &'a Settings,
    open: &'a [String],
    present: Vec<String>,
    found: Vec<(String, Device)>,
    refusals: Vec<String>,
}

impl<'a, Device> Search<'a, Device> {
    pub fn new(settings: &'a Settings, open: &'a [String]) -> Self {
        Self { settings, open, present: Vec::new(), found: Vec::new(), refusals: Vec::new() }
    }

    /// Whether to open this one of the devices that are present.
    pub fn wants(&mut self, name: &str) -> bool {
        self.present.push(name.into());
        let named = &self.settings.ports;
        (named.is_empty() || named.iter().any(|(it, _)| it == name)) && self.open.iter().all(|it| it != name)
    }

    pub fn add(&mut self, name: &str, opened: io::Result<Device>) {
        match opened {
            Ok(device) => self.found.push((name.into(), device)),
            Err(error) => self.refusals.push(format!("{name}: {error}")),
        }
    }

    /// The remedies are for a host with no device, and for one whose devices did not open.
    pub fn end(mut self, if_absent: &str, if_refused: &str) -> Result<Vec<Device>, Unavailable> {
        if !self.found.is_empty() {
            self.found.sort_by(|left, right| left.0.cmp(&right.0));
            Ok(self.found.into_iter().map(|(_, device)| device).collect())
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
