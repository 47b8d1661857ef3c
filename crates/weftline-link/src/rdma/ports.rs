//! What the ports of every system have in common.

use weftline_probe::Unavailable;

use super::description::RdmaReport;
use super::route::{fabric_name, method_name};
use super::settings::Settings;
use super::system::{self, CHECK_THE_PORTS, Port, System};
use super::wire::PortAddress;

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

/// Looks at this host's ports as a link with these settings would.
pub fn report(settings: &Settings) -> RdmaReport {
    let found = System::load(settings).and_then(|system| {
        Ok(system.ports(settings, system.open_devices(settings, &[])?.iter().enumerate()))
    });
    let ports = found.iter().flatten().map(system::describe).collect();
    let warnings = found.iter().flatten().take(1).flat_map(|port| system::warnings(port, settings)).collect();
    RdmaReport { usable: found.and_then(|found| check_usable(&found)), ports, warnings }
}
