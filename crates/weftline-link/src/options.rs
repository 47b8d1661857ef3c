//! What an endpoint's links are opened with.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

/// The settings that links need. `docs/settings.md` describes each.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Options {
    pub shm: bool,
    pub tcp: bool,
    pub verbs: Option<crate::rdma::Settings>,
    pub nd: Option<crate::rdma::Settings>,
    pub ofi: Option<crate::ofi::Settings>,
    pub udp: bool,
    pub plugins: Vec<crate::Plugin>,
    pub encryption: crate::Encryption,
    pub interfaces: Vec<String>,
    pub ports: Option<RangeInclusive<u16>>,
    pub advertise: Vec<(IpAddr, Option<u16>)>,
    pub socket_dir: Option<PathBuf>,
    pub peer_timeout: Option<Duration>,
    pub idle_paths: usize,
    pub keep_bbr: bool,
    /// `None` measures.
    pub cross_copy: Option<bool>,
}
