//! Settings: one typed [`Config`], filled from `WEFTLINE_*` variables or by the program.

mod bad_value;
mod ofi;
mod plugins;
mod rendezvous;
mod site;
mod table;
#[cfg(test)]
mod tests;
mod units;
mod values;
mod verbs;

use std::ffi::OsStr;
use std::io::Write;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Once;
use std::time::Duration;

pub use bad_value::BadValue;
pub use rendezvous::Rendezvous;
use table::{Entry, TABLE};
pub use units::{Bytes, Time};
pub use weftline_link::ofi::FabricReport;
pub use weftline_link::rdma::{GpuDirect, OnDemand, RdmaPort, RdmaReport, ServiceLevel, VerbsConnect};
pub use weftline_link::{Encryption, Plugin};
pub use weftline_probe::Wanted;

/// The name of every built-in link, as [`Config::links`] takes them.
pub const LINKS: &[&str] = &["shm", "verbs", "nd", "ofi", "tcp", "udp"];

const PREFIX: &str = "WEFTLINE_";
/// Test programs pass these to their child processes.
const TEST_PREFIX: &str = "WEFTLINE_TEST_";

/// An endpoint's settings. Each field has a variable of the same name: `links` is `WEFTLINE_LINKS`.
///
/// ```
/// let mut config = weftline::Config::from_env()?;
/// config.links = Some(vec!["tcp".into()]);
/// # Ok::<(), weftline::ConfigError>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The links that may be used, out of [`LINKS`] and the [plug-ins](Self::plugins). `None` allows all.
    pub links: Option<Vec<String>>,
    /// The only directories from which links are loaded.
    pub plugin_path: Vec<PathBuf>,
    /// The network interfaces that may be used, as the items of `WEFTLINE_INTERFACES`. Empty allows all.
    pub interfaces: Vec<String>,
    /// The ports to listen on. `None` lets the kernel choose.
    pub ports: Option<RangeInclusive<u16>>,
    /// The addresses, and perhaps ports, that peers are told in place of the interfaces' own.
    pub advertise: Vec<(IpAddr, Option<u16>)>,
    /// Which paths are encrypted.
    pub encryption: Encryption,
    /// The file with the key for `host:port` connections. `None` means the user's private one.
    pub key_file: Option<PathBuf>,
    /// Where the ranks of a [group](crate::group) meet. `None` means a folder under the user's home.
    pub rendezvous: Option<Rendezvous>,
    /// A directory that containers share, for the Unix socket. `None` uses an abstract socket.
    pub socket_dir: Option<PathBuf>,
    /// Who moves transfers along while the caller is away.
    pub progress: Progress,
    /// How long every path to a peer may stay dead before the peer has failed. `None` waits for ever.
    pub peer_timeout: Option<Duration>,
    /// How long closing waits at most. With [`Duration::MAX`], the default, it waits for as long as a peer lives
    /// that lacks a send which has completed, and gives up the rest once nothing has moved for 10 s.
    pub close_timeout: Duration,
    /// How long a waiter spins before it sleeps.
    pub spin: Duration,
    /// The memory for the messages of all peers that have no receive yet, from 64 KiB to 1 TiB.
    pub eager_budget: usize,
    /// When large messages on one host are copied straight between the processes.
    pub cross_copy: CrossCopy,
    /// Whether a TCP connection with a round trip under 1 ms keeps BBR, where the system has chosen that. If not, it
    /// gets Reno.
    pub keep_bbr: bool,
    /// What is printed to stderr. `None` leaves events to the program's own `tracing` subscriber. A
    /// process has one subscriber, so the first endpoint that prints anything decides for all.
    pub log: Option<crate::Log>,
    /// Whether an endpoint prints its counters as it closes.
    pub stats: bool,
    /// The RDMA devices that may be used, each with one port or all. Empty allows every device.
    pub verbs_devices: Vec<(String, Option<u8>)>,
    /// How queue pairs are connected.
    pub verbs_connect: VerbsConnect,
    /// The one GID that may be used.
    pub verbs_gid_index: Option<u8>,
    /// The largest RDMA packet, in bytes.
    pub verbs_mtu: Option<u32>,
    /// The InfiniBand partition. `None` takes one that both ports are in.
    pub verbs_pkey: Option<u16>,
    /// The traffic class of RDMA packets.
    pub verbs_traffic_class: u8,
    /// Where the service level comes from.
    pub verbs_service_level: ServiceLevel,
    /// When a device pages memory in on demand.
    pub verbs_on_demand: OnDemand,
    /// Bytes that stay registered between transfers, for each RDMA port.
    pub verbs_cache: usize,
    /// How long an RDMA adapter waits before it sends a packet again.
    pub verbs_ack_timeout: Duration,
    /// When an RDMA adapter reads and writes GPU memory itself.
    pub verbs_gpu_direct: GpuDirect,
    /// With more paths than this on RDMA adapters, idle ones are closed until they are needed.
    pub idle_paths: usize,
    /// The provider of the `ofi` link. `None` takes the one for an EFA or Slingshot device.
    pub libfabric_provider: Option<String>,
    /// Its domains that may be used. Empty allows all.
    pub libfabric_domains: Vec<String>,
    /// Whether, and from where, to load `libfabric`.
    pub libfabric: Wanted,
    /// Whether, and from where, to load `libibverbs`.
    pub verbs: Wanted,
    /// Whether, and from where, to load `librdmacm`.
    pub rdmacm: Wanted,
    /// Whether, and from where, to load the CUDA driver.
    pub cuda: Wanted,
    /// Whether, and from where, to load the HIP runtime.
    pub hip: Wanted,
    /// Whether, and from where, to load GDRCopy.
    pub gdrcopy: Wanted,
    pub(crate) site_file: Option<PathBuf>,
    pub(crate) warnings: Vec<String>,
}

/// Who moves transfers along while the caller is away.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// A progress thread.
    #[default]
    Thread,
    /// No one: transfers move only inside the caller's own calls.
    Manual,
}

/// When large messages on one host are copied straight between the processes, by the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CrossCopy {
    /// Where that is the quicker way.
    #[default]
    Auto,
    /// Whenever the kernel allows it.
    Always,
    /// Never.
    Never,
}

/// A setting has a value that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{variable}={value:?}: {problem}")]
#[non_exhaustive]
pub struct ConfigError {
    /// The setting's variable.
    pub variable: &'static str,
    /// The value that was refused.
    pub value: String,
    /// What is wrong with it.
    pub problem: BadValue,
}

/// One setting, as [`Config::settings`] lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// Its variable.
    pub variable: &'static str,
    /// Its value, in a form that the variable accepts.
    pub value: String,
    /// Its value when nothing sets it.
    pub default: String,
    /// What it does.
    pub help: &'static str,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            links: None,
            plugin_path: Vec::new(),
            interfaces: Vec::new(),
            ports: None,
            advertise: Vec::new(),
            encryption: Encryption::default(),
            key_file: None,
            rendezvous: None,
            socket_dir: None,
            progress: Progress::default(),
            peer_timeout: Some(Duration::from_secs(30)),
            close_timeout: Duration::MAX,
            spin: Duration::from_micros(100),
            eager_budget: 256 << 20,
            cross_copy: CrossCopy::default(),
            keep_bbr: false,
            log: None,
            stats: false,
            verbs_devices: Vec::new(),
            verbs_connect: VerbsConnect::Auto,
            verbs_gid_index: None,
            verbs_mtu: None,
            verbs_pkey: None,
            verbs_traffic_class: 0,
            verbs_service_level: ServiceLevel::Auto,
            verbs_on_demand: OnDemand::Auto,
            verbs_cache: 2 << 30,
            verbs_ack_timeout: Duration::from_secs(1),
            verbs_gpu_direct: GpuDirect::Near,
            idle_paths: 256,
            libfabric_provider: None,
            libfabric_domains: Vec::new(),
            libfabric: Wanted::Guess,
            verbs: Wanted::Guess,
            rdmacm: Wanted::Guess,
            cuda: Wanted::Guess,
            hip: Wanted::Guess,
            gdrcopy: Wanted::Guess,
            site_file: Some(site::default_file()),
            warnings: Vec::new(),
        }
    }
}

impl Config {
    /// Reads the process's environment, and the site's defaults in `/etc/weftline.conf`. The first call
    /// prints any [warnings](Self::warnings) to stderr.
    ///
    /// # Errors
    /// A variable has a value that cannot be used, or the site's file cannot be read.
    pub fn from_env() -> Result<Self, ConfigError> {
        static WARNED: Once = Once::new();
        let config = Self::from_site_and(std::env::vars_os())?;
        WARNED.call_once(|| {
            for warning in &config.warnings {
                // Unlike `eprintln!`, this does not panic in a host that has closed stderr.
                let _ = writeln!(std::io::stderr(), "weftline: {warning}");
            }
        });
        Ok(config)
    }

    /// Reads pairs of name and value, and no site file. Other programs' variables and empty values are skipped.
    ///
    /// # Errors
    /// A variable has a value that cannot be used.
    pub fn from_vars(
        vars: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Result<Self, ConfigError> {
        let mut config = Self::default();
        let mut vars = Vec::from_iter(vars);
        // It decides which names `WEFTLINE_LINKS` takes.
        vars.sort_by_key(|(name, _)| name.as_ref() != "WEFTLINE_PLUGIN_PATH");
        for (name, value) in vars {
            let (name, value) = (name.as_ref().to_string_lossy(), value.as_ref());
            let Some(entry) = TABLE.iter().find(|entry| entry.variable == name) else {
                config.warnings.extend(unknown_variable(&name));
                continue;
            };
            match value.to_str().map(str::trim) {
                Some("") => {}
                Some(text) => config.set(entry, text)?,
                None => return Err(entry.refusal(&value.to_string_lossy(), BadValue::new("not valid UTF-8"))),
            }
        }
        Ok(config)
    }

    /// Holds fields that the program set to the same rules as the variables.
    ///
    /// # Errors
    /// A field has a value that its variable would refuse.
    pub fn check(&self) -> Result<(), ConfigError> {
        let mut scratch = Self { plugin_path: self.plugin_path.clone(), ..Self::default() };
        TABLE.iter().try_for_each(|entry| scratch.set(entry, &(entry.show)(self)))
    }

    pub(crate) fn close_limit(&self) -> Option<Duration> {
        Some(self.close_timeout).filter(|&timeout| timeout != Duration::MAX)
    }

    /// Every setting, with its value.
    pub fn settings(&self) -> Vec<Setting> {
        let defaults = Self::default();
        let describe = |entry: &Entry| Setting {
            variable: entry.variable,
            value: (entry.show)(self),
            default: (entry.show)(&defaults),
            help: entry.help,
        };
        TABLE.iter().map(describe).collect()
    }

    /// A sentence for each `WEFTLINE_*` variable that was read and is not a setting.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Whether [`links`](Self::links) allows the link of this name.
    pub fn allows_link(&self, name: &str) -> bool {
        self.links.as_ref().is_none_or(|links| links.iter().any(|link| link.eq_ignore_ascii_case(name)))
    }

    fn set(&mut self, entry: &Entry, text: &str) -> Result<(), ConfigError> {
        (entry.set)(self, text).map_err(|problem| entry.refusal(text, problem))
    }
}

impl Entry {
    fn refusal(&self, value: &str, problem: BadValue) -> ConfigError {
        ConfigError { variable: self.variable, value: value.into(), problem }
    }
}

/// The warning for a variable that is not in the table, if it was meant for us.
fn unknown_variable(name: &str) -> Option<String> {
    let upper = name.to_ascii_uppercase();
    let word = upper.strip_prefix(PREFIX).filter(|_| !upper.starts_with(TEST_PREFIX))?;
    let known = TABLE.iter().map(|entry| entry.variable).chain(weftline_trace::VARIABLES);
    if known.clone().any(|variable| variable == name) {
        return None;
    }
    let advice = match bad_value::nearest(word, known.map(|variable| &variable[PREFIX.len()..])) {
        Some(nearest) => format!("did you mean {PREFIX}{nearest}?"),
        None => "`weftline info` lists the settings".into(),
    };
    Some(format!("{} is not a setting and is ignored; {advice}", name.escape_debug()))
}
