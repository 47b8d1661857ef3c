//! The one device that NCCL is shown. It stands for all the rails, so that Weftline can move among them.

use std::ffi::c_int;
use std::path::Path;

use weftline::Config;

use crate::abi::{PTR_HOST, PropertiesV8, PropertiesV9, PropertiesV11, PropertiesV12};

/// `test` gives a length as an `int`, so NCCL must split anything longer.
const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// What NCCL assumes of an interface that does not know its speed.
const DEFAULT_SPEED_MBPS: c_int = 10_000;
const NO_ID: i16 = -1;

/// The speed of all the rails of the best link, from which NCCL chooses its algorithms and channels.
pub fn speed_mbps(config: &Config) -> c_int {
    let mut speed = if config.allows_link("verbs") { rdma_speed_mbps(config) } else { 0 };
    if speed == 0 {
        let all = weftline_probe::interfaces().unwrap_or_default();
        let chosen = weftline_probe::choose_interfaces(&config.interfaces, &all);
        let names = Vec::from_iter(chosen.into_iter().map(|(_, interface)| interface.name));
        let is_named = config.interfaces.first().is_some_and(|first| !first.starts_with('^'));
        speed = interface_speed_mbps(Path::new("/sys/class/net"), &names, is_named);
    }
    if speed == 0 { DEFAULT_SPEED_MBPS } else { speed }
}

fn rdma_speed_mbps(config: &Config) -> c_int {
    let ports = config.rdma_report().ports;
    let usable = ports.iter().filter(|port| port.problem.is_none());
    usable.filter_map(|port| Some((port.gigabits()? * 1000.0) as c_int)).sum()
}

/// Adds up the allowed interfaces. Unless the user named them only physical ones count: a bridge or a bond adds no
/// speed.
fn interface_speed_mbps(folder: &Path, allowed: &[String], is_named: bool) -> c_int {
    let counted =
        allowed.iter().map(|name| folder.join(name)).filter(|it| is_named || it.join("device").exists());
    let speeds = counted.filter_map(|interface| std::fs::read_to_string(interface.join("speed")).ok());
    // An unknown speed reads as -1.
    speeds.fold(0, |total, speed| total.saturating_add(speed.trim().parse().unwrap_or(0).max(0)))
}

/// A version of the device's properties.
pub trait Properties {
    fn new(speed_mbps: c_int) -> Self;
}

impl<const MAX_FUSED: usize> Properties for PropertiesV9<MAX_FUSED> {
    fn new(speed_mbps: c_int) -> Self {
        Self {
            name: c"weftline".as_ptr(),
            pci_path: std::ptr::null(),
            guid: 0,
            ptr_support: PTR_HOST,
            reg_is_global: 0,
            force_flush: 0,
            speed_mbps,
            port: 0,
            latency_us: 0.0,
            max_comms: 1 << 16,
            max_recvs: 1,
            net_device_type: 0,
            net_device_version: 0,
            fused_count: 1,
            fused_devices: [0; MAX_FUSED],
            max_p2p_bytes: MAX_MESSAGE_BYTES,
            max_coll_bytes: MAX_MESSAGE_BYTES,
        }
    }
}

impl Properties for PropertiesV8 {
    fn new(speed_mbps: c_int) -> Self {
        let newer: PropertiesV9 = Properties::new(speed_mbps);
        Self {
            name: newer.name,
            pci_path: newer.pci_path,
            guid: newer.guid,
            ptr_support: newer.ptr_support,
            reg_is_global: newer.reg_is_global,
            speed_mbps,
            port: newer.port,
            latency_us: newer.latency_us,
            max_comms: newer.max_comms,
            max_recvs: newer.max_recvs,
            net_device_type: newer.net_device_type,
            net_device_version: newer.net_device_version,
        }
    }
}

impl Properties for PropertiesV11 {
    fn new(speed_mbps: c_int) -> Self {
        Self { base: Properties::new(speed_mbps), max_multi_request_size: 1 }
    }
}

impl Properties for PropertiesV12 {
    fn new(speed_mbps: c_int) -> Self {
        Self { base: Properties::new(speed_mbps), max_multi_request_size: 1, rail_id: NO_ID, plane_id: NO_ID }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_physical_or_chosen_interfaces_add_speed() {
        let folder = tempfile::tempdir().unwrap();
        for (name, speed, is_physical) in
            [("eth0", 25_000, true), ("eth1", 25_000, true), ("eth2", -1, true), ("bond0", 40_000, false)]
        {
            let interface = folder.path().join(name);
            fs::create_dir_all(interface.join(if is_physical { "device" } else { "" })).unwrap();
            fs::write(interface.join("speed"), format!("{speed}\n")).unwrap();
        }
        let all = ["eth0", "eth1", "eth2", "bond0"].map(String::from);
        assert_eq!(interface_speed_mbps(folder.path(), &all, false), 50_000);
        assert_eq!(interface_speed_mbps(folder.path(), &all[3..], true), 40_000);
    }
}
