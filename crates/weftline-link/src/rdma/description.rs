//! What can be told about this host's RDMA ports.

use std::net::Ipv6Addr;

use weftline_probe::Unavailable;

/// This host's RDMA ports, and what limits their use.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RdmaReport {
    /// Whether the link can be used.
    pub usable: Result<(), Unavailable>,
    /// Each port that the settings allow.
    pub ports: Vec<RdmaPort>,
    /// What will make transfers slower than they could be, each with its remedy.
    pub warnings: Vec<String>,
}

/// One port of an RDMA device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RdmaPort {
    /// The device and the port's number: `mlx5_0:1`.
    pub name: String,
    /// `InfiniBand`, `RoCE`, `iWARP` or, where that cannot be told, `NetworkDirect`.
    pub fabric: &'static str,
    /// `active`, `down`, `initialising` or `armed`.
    pub state: &'static str,
    /// In the kernel's words: `100 Gb/sec (4X EDR)`.
    pub rate: Option<String>,
    /// Its largest packet, in bytes.
    pub mtu: u32,
    /// The NUMA node of its device.
    pub numa_node: Option<u32>,
    /// Each GID's index, value and kind.
    pub gids: Vec<(u32, Ipv6Addr, &'static str)>,
    /// What its device has, out of `shared receive queue`, `atomics`, `XRC` and `on-demand paging`.
    pub features: Vec<&'static str>,
    /// Why it cannot be used, if it cannot.
    pub problem: Option<String>,
}

impl RdmaPort {
    /// Its [rate](Self::rate), as a number of gigabits a second.
    pub fn gigabits(&self) -> Option<f64> {
        self.rate.as_ref()?.split_once(" Gb/sec")?.0.parse().ok()
    }
}
