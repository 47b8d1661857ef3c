//! Every setting: its variable, its help, and how its value is read and shown.

use super::values::{self, Choices};
use super::{BadValue, Bytes, Config, CrossCopy, Progress, Time};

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
const CROSS_COPY: Choices<CrossCopy> =
    Choices(&[("auto", CrossCopy::Auto), ("always", CrossCopy::Always), ("never", CrossCopy::Never)]);

pub const TABLE: &[Entry] = &[
    entry!(
        "WEFTLINE_LINKS",
        links,
        values::links,
        |links| values::show_or("all", links.as_ref().map(|links| links.join(","))),
        "The links that may be used, such as `shm,tcp`."
    ),
    entry!(
        "WEFTLINE_INTERFACES",
        interfaces,
        values::interfaces,
        |names| values::show_list_or("all", names.iter().cloned()),
        "The network interfaces that may be used, such as `eth0,ib0`."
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
        "WEFTLINE_KEY_FILE",
        key_file,
        |text| values::unless("auto", text, values::path),
        |file| values::show_or("auto", file.as_ref().map(|file| file.display())),
        "The file with the shared key for `host:port` connections. `auto` is a private file of the user's, made on first use."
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
        "`thread` lets a helper thread move transfers while the caller computes; `manual` starts no thread."
    ),
    entry!(
        "WEFTLINE_PEER_TIMEOUT",
        peer_timeout,
        |text| values::unless("never", text, values::positive_time),
        |timeout| values::show_or("never", timeout.map(Time)),
        "How long a peer may stay silent before it counts as dead, or `never`."
    ),
    entry!(
        "WEFTLINE_CLOSE_TIMEOUT",
        close_timeout,
        values::time,
        |timeout| Time(*timeout),
        "How long closing an endpoint waits for its pending sends."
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
        |text| values::bytes_within(text, 64 << 10..=1 << 30),
        |budget| Bytes(*budget),
        "How much each peer may send ahead of the matching receives, from 64 KiB to 1 GiB."
    ),
    entry!(
        "WEFTLINE_CROSS_COPY",
        cross_copy,
        |text| CROSS_COPY.parse(text),
        |mode| CROSS_COPY.show(mode),
        "When the kernel copies large messages straight between processes: `auto`, `always` (if allowed) or `never`."
    ),
    entry!(
        "WEFTLINE_STATS",
        stats,
        |text| values::SWITCH.parse(text),
        |on| values::SWITCH.show(on),
        "`yes` prints an endpoint's counters to stderr as it closes."
    ),
    entry!("WEFTLINE_VERBS", verbs, values::wanted, Clone::clone, "Optional part: `libibverbs`."),
    entry!("WEFTLINE_RDMACM", rdmacm, values::wanted, Clone::clone, "Optional part: `librdmacm`."),
    entry!("WEFTLINE_CUDA", cuda, values::wanted, Clone::clone, "Optional part: the CUDA driver."),
    entry!("WEFTLINE_HIP", hip, values::wanted, Clone::clone, "Optional part: the HIP runtime."),
    entry!("WEFTLINE_GDRCOPY", gdrcopy, values::wanted, Clone::clone, "Optional part: GDRCopy."),
];
