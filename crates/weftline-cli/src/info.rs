//! `weftline info`: what this machine offers, why anything is absent, and every setting.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use weftline::config::Bytes;
use weftline::{Config, Protection};
use weftline_link::LinkId;
use weftline_probe::Limit;

use crate::output::{self, table};
use crate::parts::{self, Part};
use crate::rdma::Rdma;

/// Changes when a field goes or changes its meaning.
const VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    version: u32,
    release: &'static str,
    links: Vec<Part>,
    protection: Vec<Protected>,
    memory: Vec<Part>,
    optional_parts: Vec<Part>,
    interfaces: Vec<Interface>,
    rdma: Rdma,
    numa_nodes: Vec<NumaNode>,
    limits: Limits,
    settings: Vec<Setting>,
    warnings: Vec<String>,
}

/// What protects one kind of path to a peer with the same settings and processor.
#[derive(Serialize)]
struct Protected {
    path: &'static str,
    protection: &'static str,
    detail: &'static str,
}

impl Protected {
    fn all(config: &Config) -> Vec<Self> {
        let kinds = [
            ("shm", LinkId::SHM, true),
            ("tcp, udp and plug-ins on this host", LinkId::TCP, true),
            ("tcp, udp and plug-ins between hosts", LinkId::TCP, false),
            (LinkId::RDMA.name(), LinkId::RDMA, false),
            ("ofi", LinkId::OFI, false),
        ];
        let row = |(path, link, on_host)| {
            let protection = weftline_link::expected_protection(config.encryption, link, on_host);
            let detail = match protection {
                Protection::Local => "it never leaves the host",
                Protection::Checksum => "clear; WEFTLINE_ENCRYPTION=required encrypts it",
                Protection::None => "clear, if the peer has WEFTLINE_ENCRYPTION=off too",
                _ => "encrypted and authenticated",
            };
            Self { path, protection: protection.name(), detail }
        };
        kinds.map(row).into()
    }

    fn cells(&self) -> Vec<String> {
        [self.path, self.protection, self.detail].map(String::from).into()
    }
}

#[derive(Serialize)]
struct Interface {
    name: String,
    up: bool,
    loopback: bool,
    default_route: bool,
    mtu: u32,
    speed_mbps: Option<u32>,
    addresses: Vec<String>,
}

#[derive(Serialize)]
struct NumaNode {
    id: u32,
    cpus: Vec<u32>,
    memory_bytes: u64,
}

#[derive(Serialize)]
struct Limits {
    #[serde(with = "LimitFields")]
    locked_memory_bytes: Limit,
    #[serde(with = "LimitFields")]
    descriptors: Limit,
    cross_process_copy: Part,
}

#[derive(Serialize)]
#[serde(remote = "Limit")]
struct LimitFields {
    soft: Option<u64>,
    hard: Option<u64>,
}

#[derive(Serialize)]
struct Setting {
    variable: &'static str,
    value: String,
    default: String,
    help: &'static str,
}

pub fn run(args: &Args) -> Result<()> {
    let report = Report::gather(&Config::from_env()?)?;
    if args.json { output::print_json(&report) } else { output::print(report.text()) }?;
    match report.optional_parts.iter().find(|part| part.is_required_but_absent()) {
        Some(part) => bail!("{} is required by its setting, but {}", part.name, part.explanation()),
        None => Ok(()),
    }
}

impl Report {
    fn gather(config: &Config) -> Result<Self> {
        // If they cannot be listed, the rows of the links that need them say why.
        let interfaces = weftline_probe::interfaces().unwrap_or_default();
        let interfaces = interfaces.into_iter().map(|found| Interface {
            addresses: found.addresses.iter().map(|(ip, prefix)| format!("{ip}/{prefix}")).collect(),
            name: found.name,
            up: found.up,
            loopback: found.loopback,
            default_route: found.default_route,
            mtu: found.mtu,
            speed_mbps: found.speed_mbps,
        });
        let nodes = weftline_probe::numa_nodes(Path::new("/sys")).context("cannot list the NUMA nodes")?;
        let nodes =
            nodes.into_iter().map(|n| NumaNode { id: n.id, cpus: n.cpus, memory_bytes: n.memory_bytes });
        let settings = config.settings().into_iter();
        let settings = settings.map(|s| Setting {
            variable: s.variable,
            value: s.value,
            default: s.default,
            help: s.help,
        });
        Ok(Self {
            version: VERSION,
            release: env!("CARGO_PKG_VERSION"),
            links: parts::links(config),
            protection: Protected::all(config),
            memory: parts::memory(config),
            optional_parts: parts::optional(config),
            interfaces: interfaces.collect(),
            rdma: Rdma::gather(config),
            numa_nodes: nodes.collect(),
            limits: Limits {
                locked_memory_bytes: weftline_probe::locked_memory_limit(),
                descriptors: weftline_probe::descriptor_limit(),
                cross_process_copy: parts::cross_copy(config),
            },
            settings: settings.collect(),
            warnings: config.warnings().to_vec(),
        })
    }

    fn text(&self) -> String {
        let parts =
            |heading, parts: &[Part]| table(&[heading, "state", ""], &[], parts.iter().map(part_cells));
        let interface_headings = ["interface", "state", "MTU", "Mb/s", "addresses"];
        let limits = [
            limit_cells("locked memory", self.limits.locked_memory_bytes, |bytes| {
                Bytes(bytes as usize).to_string()
            }),
            limit_cells("descriptors", self.limits.descriptors, |count| count.to_string()),
            part_cells(&self.limits.cross_process_copy),
        ];
        let sections = [
            format!("Weftline {}", self.release),
            parts("link", &self.links),
            table(&["path", "protection", ""], &[], self.protection.iter().map(Protected::cells)),
            parts("memory", &self.memory),
            parts("optional part", &self.optional_parts),
            table(&interface_headings, &[2, 3], self.interfaces.iter().map(Interface::cells)),
            self.rdma.text().unwrap_or_default(),
            table(&["NUMA node", "CPUs", "memory"], &[2], self.numa_nodes.iter().map(NumaNode::cells)),
            table(&["limit", "value", ""], &[], limits),
            table(&["setting", "value", ""], &[], self.settings.iter().map(Setting::cells)),
        ];
        sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n\n")
    }
}

fn part_cells(part: &Part) -> Vec<String> {
    vec![part.name.clone(), part.state.into(), part.explanation()]
}

fn limit_cells(name: &str, limit: Limit, show: fn(u64) -> String) -> Vec<String> {
    let [soft, hard] = [limit.soft, limit.hard].map(|value| value.map_or("unlimited".into(), show));
    let note = if soft == hard { String::new() } else { format!("ulimit can raise it to {hard}") };
    vec![name.into(), soft, note]
}

impl Interface {
    fn cells(&self) -> Vec<String> {
        let state = match (self.up, self.default_route) {
            (true, true) => "up, default route",
            (true, false) => "up",
            (false, _) => "down",
        };
        let speed = self.speed_mbps.map(|speed| speed.to_string()).unwrap_or_default();
        vec![
            self.name.escape_debug().to_string(),
            state.into(),
            self.mtu.to_string(),
            speed,
            self.addresses.join(" "),
        ]
    }
}

impl NumaNode {
    fn cells(&self) -> Vec<String> {
        let runs = self.cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        let memory = format!("{:.1} GiB", self.memory_bytes as f64 / f64::from(1 << 30));
        vec![self.id.to_string(), runs.collect::<Vec<_>>().join(","), memory]
    }
}

impl Setting {
    fn cells(&self) -> Vec<String> {
        let note =
            if self.value == self.default { String::new() } else { format!("default: {}", self.default) };
        vec![self.variable.into(), self.value.clone(), note]
    }
}
