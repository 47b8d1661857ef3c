//! Every setting: its variable, its help, and how its value is read and shown.

use std::time::Duration;

use super::values::{self, Choices};
use super::{BadValue, Bytes, Config, CrossCopy, Encryption, Progress, Time, plugins, verbs};
use crate::Log;

pub struct Entry {
    pub variable: &'static str,
    pub help: &'static str,
    /// Stores a trimmed value.
    pub set: fn(&mut Config, &str) -> Result<(), BadValue>,
    /// Gives text that `set` accepts.
    pub show: fn(&Config) -> String,
}

/// `entry!(variable, field, parse, show, help)`
macro_rules! entry {
    ($variable:literal, $field:ident, $parse:expr, $show:expr, $help:literal) => {
        Entry {
            variable: $variable,
            help: $help,
            set: |config, text| apply(text, $parse).map(|value| config.$field = value),
            show: |config| apply(&config.$field, $show).to_string(),
        }
    };
}

/// Lets the table's closures infer the type of their argument.
fn apply<A, R>(argument: A, function: impl FnOnce(A) -> R) -> R {
    function(argument)
}

const PROGRESS: Choices<Progress> = Choices(&[("thread", Progress::Thread), ("manual", Progress::Manual)]);
const ENCRYPTION: Choices<Encryption> = Choices(&[
    ("on", Encryption::On),
    ("required", Encryption::Required),
    ("off", Encryption::Off),
    ("yes", Encryption::On),
    ("no", Encryption::Off),
    ("true", Encryption::On),
    ("false", Encryption::Off),
    ("1", Encryption::On),
    ("0", Encryption::Off),
]);
const CROSS_COPY: Choices<CrossCopy> = Choices(&[
    ("auto", CrossCopy::Auto),
    ("always", CrossCopy::Always),
    ("never", CrossCopy::Never),
    ("yes", CrossCopy::Always),
    ("no", CrossCopy::Never),
]);
const LOG: Choices<Option<Log>> = Choices(&[
    ("auto", None),
    ("off", Some(Log::Off)),
    ("warn", Some(Log::Warn)),
    ("info", Some(Log::Info)),
    ("debug", Some(Log::Debug)),
]);

pub const TABLE: &[Entry] = &[
    Entry {
        variable: "WEFTLINE_LINKS",
        help: "The links that may be used, such as `shm,tcp`.",
        set: |config, text| values::links(text, &config.link_names()).map(|links| config.links = links),
        show: |config| values::show_or("all", config.links.as_ref().map(|links| links.join(","))),
    },
    entry!(
        "WEFTLINE_PLUGIN_PATH",
        plugin_path,
        plugins::directories,
        |directories| plugins::show_directories(directories),
        "The directories from which links are loaded, written as `PATH` is."
    ),
    entry!(
        "WEFTLINE_INTERFACES",
        interfaces,
        values::interfaces,
        |names| values::show_list_or("all", names.iter().cloned()),
        "The network interfaces that may be used: names, patterns or subnets, such as `eth0,ib*` or `10.1.0.0/16`. Those from a `^` on are left out, as in `^docker0`."
    ),
    entry!(
        "WEFTLINE_PORTS",
        ports,
        |text| values::unless("any", text, values::ports),
        |ports| values::show_or("any", ports.as_ref().map(values::show_ports)),
        "The port or range of ports to listen on, such as `7000-7100`."
    ),
    entry!(
        "WEFTLINE_ADVERTISE",
        advertise,
        values::advertised,
        |ways| values::show_list_or("auto", ways.iter().map(values::show_advertised)),
        "The IP addresses that peers are told, each with its port if that is mapped: `192.0.2.1,[2001:db8::1]:7000`."
    ),
    entry!(
        "WEFTLINE_ENCRYPTION",
        encryption,
        |text| ENCRYPTION.parse(text),
        |wish| ENCRYPTION.show(wish),
        "`on` encrypts sockets and plug-ins between hosts. `required` encrypts RDMA and loopback too. `off` holds only with a peer that says so as well."
    ),
    entry!(
        "WEFTLINE_KEY_FILE",
        key_file,
        |text| values::unless("auto", text, values::path),
        |file| values::show_or("auto", file.as_ref().map(|file| file.display())),
        "The file with the shared key for `host:port` connections. `auto` is a private file of the user's, made on first use."
    ),
    entry!(
        "WEFTLINE_RENDEZVOUS",
        rendezvous,
        |text| values::unless("auto", text, |text| values::path(text)
            .map(|path| (&*path.to_string_lossy()).into())),
        |place| values::show_or("auto", place.as_ref()),
        "Where the ranks of a group meet: a `host:port` of rank 0's, or a folder that all share. `auto` is `~/.cache/weftline/jobs`."
    ),
    entry!(
        "WEFTLINE_SOCKET_DIR",
        socket_dir,
        |text| values::unless("none", text, values::path),
        |dir| values::show_or("none", dir.as_ref().map(|dir| dir.display())),
        "A directory that containers share, through which they can set up shared memory."
    ),
    entry!(
        "WEFTLINE_PROGRESS",
        progress,
        |text| PROGRESS.parse(text),
        |progress| PROGRESS.show(progress),
        "`thread` lets a progress thread move transfers while the caller computes; `manual` starts no thread."
    ),
    entry!(
        "WEFTLINE_PEER_TIMEOUT",
        peer_timeout,
        |text| values::unless("never", text, values::positive_timeout),
        |timeout| values::show_or("never", timeout.map(Time)),
        "How long every path to a peer may stay dead before the peer has failed. `never` lets a peer sit in a debugger."
    ),
    entry!(
        "WEFTLINE_CLOSE_TIMEOUT",
        close_timeout,
        |text| Ok(values::unless("auto", text, values::timeout)?.unwrap_or(Duration::MAX)),
        |timeout| values::show_or("auto", (*timeout != Duration::MAX).then_some(Time(*timeout))),
        "How long closing an endpoint waits at most. `auto` never gives up a send that has completed while its peer lives."
    ),
    entry!(
        "WEFTLINE_SPIN",
        spin,
        values::time,
        |spin| Time(*spin),
        "How long a waiter spins before it sleeps."
    ),
    entry!(
        "WEFTLINE_EAGER_BUDGET",
        eager_budget,
        |text| values::bytes_within(text, 64 << 10..=1 << 40),
        |budget| Bytes(*budget),
        "The memory for the messages of all peers that have no receive yet, from 64 KiB to 1 TiB."
    ),
    entry!(
        "WEFTLINE_CROSS_COPY",
        cross_copy,
        |text| CROSS_COPY.parse(text),
        |mode| CROSS_COPY.show(mode),
        "When the kernel copies large messages straight between processes: `auto`, `always` (if allowed) or `never`."
    ),
    entry!(
        "WEFTLINE_KEEP_BBR",
        keep_bbr,
        |text| values::SWITCH.parse(text),
        |on| values::SWITCH.show(on),
        "`yes` leaves BBR on TCP connections with a round trip under 1 ms, which otherwise get Reno in its place."
    ),
    entry!(
        "WEFTLINE_LOG",
        log,
        |text| LOG.parse(text),
        |log| LOG.show(log),
        "What is printed to stderr: `off`, `warn`, `info` (each change of a path) or `debug`. `auto` is `warn`, except that a Rust program's events go to its own `tracing` subscriber."
    ),
    entry!(
        "WEFTLINE_STATS",
        stats,
        |text| values::SWITCH.parse(text),
        |on| values::SWITCH.show(on),
        "`yes` prints an endpoint's counters to stderr as it closes, or at exit."
    ),
    entry!(
        "WEFTLINE_VERBS_DEVICES",
        verbs_devices,
        verbs::devices,
        |devices| values::show_list_or("all", devices.iter().map(verbs::show_device)),
        "The RDMA devices or ports that may be used, such as `mlx5_0:1,mlx5_1`."
    ),
    entry!(
        "WEFTLINE_VERBS_CONNECT",
        verbs_connect,
        |text| verbs::CONNECT.parse(text),
        |way| verbs::CONNECT.show(way),
        "How queue pairs connect: `oob`, `xrc` or `rdmacm`. `auto` is `oob`, or `rdmacm` on iWARP."
    ),
    entry!(
        "WEFTLINE_VERBS_GID_INDEX",
        verbs_gid_index,
        |text| values::unless("auto", text, verbs::byte),
        |index| values::show_or("auto", *index),
        "The GID to use. `auto` prefers RoCE v2 in the peer's subnet."
    ),
    entry!(
        "WEFTLINE_VERBS_MTU",
        verbs_mtu,
        |text| values::unless("auto", text, verbs::mtu),
        |mtu| values::show_or("auto", *mtu),
        "The largest RDMA packet, from 256 to 4096. `auto` is the lesser of the two ports'."
    ),
    entry!(
        "WEFTLINE_VERBS_PKEY",
        verbs_pkey,
        |text| values::unless("auto", text, verbs::partition_key),
        |key| values::show_or("auto", key.map(|key| format!("{key:#06x}"))),
        "The InfiniBand partition, such as `0x8001`. `auto` is one that both ports are in, as full members if they can."
    ),
    entry!(
        "WEFTLINE_VERBS_TRAFFIC_CLASS",
        verbs_traffic_class,
        verbs::byte,
        Clone::clone,
        "The traffic class of RDMA packets, from 0 to 255. On RoCE it is the DSCP times four, plus the ECN bits."
    ),
    entry!(
        "WEFTLINE_VERBS_SERVICE_LEVEL",
        verbs_service_level,
        verbs::service_level,
        verbs::show_service_level,
        "The service level, from 0 to 15, or `path` to take it from the subnet's path record. `auto` is 0, or the route's under rdmacm."
    ),
    entry!(
        "WEFTLINE_VERBS_ON_DEMAND",
        verbs_on_demand,
        |text| verbs::ON_DEMAND.parse(text),
        |when| verbs::ON_DEMAND.show(when),
        "Whether a device that has on-demand paging uses it: `always` or `never`. `auto` is `never`."
    ),
    entry!(
        "WEFTLINE_VERBS_CACHE",
        verbs_cache,
        |text| values::bytes_within(text, 0..=isize::MAX as usize),
        |bytes| Bytes(*bytes),
        "The most memory that stays registered between transfers, for each RDMA port. `0` keeps none."
    ),
    entry!(
        "WEFTLINE_VERBS_ACK_TIMEOUT",
        verbs_ack_timeout,
        |text| text.parse().map(|Time(time)| time),
        |time| Time(*time),
        "How long an RDMA adapter waits before it sends a packet again. After seven more tries, the path ends."
    ),
    entry!(
        "WEFTLINE_VERBS_GPU_DIRECT",
        verbs_gpu_direct,
        |text| verbs::GPU_DIRECT.parse(text),
        |when| verbs::GPU_DIRECT.show(when),
        "When an RDMA adapter reaches GPU memory itself: `always`, `never`, or `near` unless the way crosses the processor."
    ),
    entry!(
        "WEFTLINE_IDLE_PATHS",
        idle_paths,
        |text| text.parse().map_err(|_| BadValue::new("expected a whole number")),
        Clone::clone,
        "With more `verbs`, `nd` and `ofi` paths than this, those that have been idle for 15 s are closed until there is traffic."
    ),
    entry!(
        "WEFTLINE_LIBFABRIC_PROVIDER",
        libfabric_provider,
        |text| values::unless("auto", text, |name| Ok(name.to_ascii_lowercase())),
        |name| values::show_or("auto", name.as_ref()),
        "The provider of the `ofi` link, such as `efa`, `efa-direct`, `cxi`, `opx` or `psm3`. `auto` is the one for an EFA or Slingshot device."
    ),
    entry!(
        "WEFTLINE_LIBFABRIC_DOMAINS",
        libfabric_domains,
        |text| Ok(values::unless("all", text, |text| values::list(text, |name| Ok(name.to_owned())))?
            .unwrap_or_default()),
        |domains| values::show_list_or("all", domains.iter().cloned()),
        "The devices that the `ofi` link may use, by the names of their domains in `fi_info`."
    ),
    entry!(
        "WEFTLINE_LIBFABRIC",
        libfabric,
        values::wanted,
        Clone::clone,
        "Optional part: `libfabric`, for the `ofi` link."
    ),
    entry!("WEFTLINE_VERBS", verbs, values::wanted, Clone::clone, "Optional part: `libibverbs`."),
    entry!("WEFTLINE_RDMACM", rdmacm, values::wanted, Clone::clone, "Optional part: `librdmacm`."),
    entry!("WEFTLINE_CUDA", cuda, values::wanted, Clone::clone, "Optional part: the CUDA driver."),
    entry!("WEFTLINE_HIP", hip, values::wanted, Clone::clone, "Optional part: the HIP runtime."),
    entry!("WEFTLINE_GDRCOPY", gdrcopy, values::wanted, Clone::clone, "Optional part: GDRCopy."),
    entry!(
        "WEFTLINE_SITE_FILE",
        site_file,
        |text| values::unless("none", text, values::path),
        |file| values::show_or("none", file.as_ref().map(|file| file.display())),
        "The file of the site's defaults, or `none`."
    ),
];
