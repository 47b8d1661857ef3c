//! What a user can choose about the link.

use std::time::Duration;

use weftline_probe::Wanted;

/// How queue pairs are connected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum VerbsConnect {
    /// Out of band, except on iWARP, which needs rdmacm.
    #[default]
    Auto,
    /// Over Weftline's own handshake: one queue pair for each peer.
    OutOfBand,
    /// The same with XRC: one queue pair for each host.
    Xrc,
    /// Through the kernel's connection manager.
    Rdmacm,
}

/// Where the service level comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ServiceLevel {
    /// Level 0, or under rdmacm that of the route.
    #[default]
    Auto,
    /// This level, from 0 to 15.
    Fixed(u8),
    /// On InfiniBand, the subnet's record of the path to each peer.
    PathRecord,
}

/// When user memory is registered for on-demand paging, and not pinned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnDemand {
    /// As [`OnDemand::Never`], since page faults are slow on an adapter, and can break its queue pairs.
    #[default]
    Auto,
    /// Wherever the device has it.
    Always,
    /// Never.
    Never,
}

/// When an adapter reads and writes GPU memory itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuDirect {
    /// Unless the way between the two is known to cross the processor, where it is slower than a copy by the host.
    #[default]
    Near,
    /// Wherever it can.
    Always,
    /// Never.
    Never,
}

/// The link's settings.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Where `libibverbs` comes from, or whether a NetworkDirect provider is required.
    pub library: Wanted,
    /// Where `librdmacm` comes from.
    pub rdmacm: Wanted,
    /// The devices that may be used, each with one port or all. Empty allows every device.
    pub ports: Vec<(String, Option<u8>)>,
    /// How queue pairs are connected.
    pub connect: VerbsConnect,
    /// The one GID that may be used.
    pub gid_index: Option<u8>,
    /// The largest packet, in bytes.
    pub mtu: Option<u32>,
    /// The partition. `None` takes one that both ports are in.
    pub partition_key: Option<u16>,
    /// The traffic class in each packet's IP or global routing header.
    pub traffic_class: u8,
    /// The service level.
    pub service_level: ServiceLevel,
    /// When pages are not pinned.
    pub on_demand: OnDemand,
    /// The most user memory that stays registered between transfers, for each port.
    pub cache_bytes: usize,
    /// Whether the cache may start a thread to watch the address space.
    pub may_watch: bool,
    /// How long an adapter waits before it sends a packet again. It gives up after seven more.
    pub ack_timeout: Duration,
    /// When GPU memory is not staged.
    pub gpu_direct: GpuDirect,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            library: Wanted::Guess,
            rdmacm: Wanted::Guess,
            ports: Vec::new(),
            connect: VerbsConnect::Auto,
            gid_index: None,
            mtu: None,
            partition_key: None,
            traffic_class: 0,
            service_level: ServiceLevel::Auto,
            on_demand: OnDemand::Auto,
            cache_bytes: 2 << 30,
            may_watch: true,
            ack_timeout: Duration::from_secs(1),
            gpu_direct: GpuDirect::Near,
        }
    }
}
