//! Who is measured on each link, and the settings that force them onto it.

mod bare;
mod hosts;
mod install;
mod mpi;
mod native;
mod peers;
mod python;
mod tonic;
mod ucx;
mod yardstick;

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bare::Bare;
pub use hosts::Hosts;
pub use install::{install_peers, peer_versions};
use mpi::Stack;
pub use peers::Flavour;
pub use python::{build as build_python, install_torch};
use rustix::process::{Pid, Signal, kill_process};
use ucx::Under;
use yardstick::{Library, Yardstick};

use super::cases::{COLLECTIVES, Case, KV, KV_TCP, PATTERNS, PERFTEST, TORCH, TORCH_TCP};
use super::results::{Role, Sample};

/// Weftline through its safe Rust API.
pub const WEFTLINE: &str = "Weftline";
pub const WEFTLINE_FROM_C: &str = "Weftline from C";
/// UCX in its own benchmark, and in ours.
pub const UCX: &str = "UCX";
const UCX_SAME_LOOPS: &str = "UCX (our loops)";
/// OpenSSL over a plain socket.
pub const TLS: &str = "TLS 1.3";
/// Weftline under `ucx_perftest`.
pub const UCX_ON_WEFTLINE: &str = "UCX + Weftline";
/// Weftline under each MPI, as `weftline run` puts it there. Outside the patterns, each MPICH rank is a node.
pub const OPEN_MPI_ON_WEFTLINE: &str = "Open MPI + Weftline";
pub const MPICH_ON_WEFTLINE: &str = "MPICH + Weftline";
/// Far longer than a start or a row should take.
const PATIENCE: Duration = Duration::from_secs(60);

/// What all contenders on a link share.
#[derive(Clone)]
pub struct Setup {
    pub link: String,
    pub hosts: Rc<Hosts>,
    /// Holds the built programs.
    pub programs: PathBuf,
    pub cores: [usize; 2],
    pub time_per_row: Duration,
}

pub trait Contender {
    fn name(&self) -> &str;

    /// Measures once. A case that it does not run gives nothing. It uses no CPU between calls.
    fn measure(&mut self, case: &Case) -> Result<Vec<Sample>>;
}

/// How the names of the peers that one of ours is judged against start: an MPI competes only with itself.
pub fn family_of(ours: &str) -> &str {
    ours.split_once(" + ").map_or("", |(family, _)| family)
}

/// With more ranks than cores, MPICH on its own transports takes many minutes over one round.
pub fn runs_pattern(contender: &str, case: &Case) -> bool {
    !contender.starts_with(family_of(MPICH_ON_WEFTLINE)) || case.ranks() <= Some(2)
}

/// Every contender on a link. None starts before its first measurement.
pub fn on_link(group: &str, setup: &Setup) -> Vec<Box<dyn Contender>> {
    let open_mpi_sm = || Stack::open_mpi("sm", &[("pml", "ob1"), ("btl", "self,sm")]);
    let own_transports =
        || [open_mpi_sm(), Stack::open_mpi_ucx("self,sm"), Stack::mpich_own_shm(), Stack::mpich_default()];
    if group == PERFTEST {
        let libraries = [Under::Weftline, Under::Ucx("self,sm"), Under::Bare];
        return libraries.into_iter().map(|under| Box::new(ucx::Ucx::new(under, setup)) as _).collect();
    } else if let TORCH | TORCH_TCP = group {
        let back_ends = [Library::Torch("weftline"), Library::Torch("gloo")];
        return back_ends.into_iter().map(|library| Box::new(Yardstick::new(library, setup)) as _).collect();
    } else if let KV | KV_TCP = group {
        return [WEFTLINE, "bare", "NIXL", "Mooncake"]
            .into_iter()
            .map(|name| Box::new(Yardstick::new(Library::Kv(name), setup)) as _)
            .collect();
    } else if group == COLLECTIVES {
        let libraries =
            [Library::Weftline, Library::Board].into_iter().chain(own_transports().map(Library::Mpi));
        return libraries.map(|library| Box::new(Yardstick::new(library, setup)) as _).collect();
    } else if group == PATTERNS {
        let ours = Flavour::ALL.map(|flavour| Stack::weftline(flavour, "shm", &[]));
        return ours
            .into_iter()
            .chain(own_transports())
            .chain(Bare::ALL.map(|bare| Stack::open_mpi_bare(bare, &setup.programs)))
            .map(|stack| Box::new(Yardstick::new(Library::Mpi(stack), setup)) as _)
            .collect();
    }
    let (link, interface) = (setup.link.as_str(), setup.hosts.interface());
    let (stacks, ucx_transports) = match link {
        "shm" => (
            vec![
                Stack::provider(link),
                open_mpi_sm(),
                Stack::open_mpi_ucx("self,sm"),
                Stack::mpich_ucx("self,sm"),
                // Open MPI cannot use this provider, which lacks `FI_REMOTE_COMM`.
                Stack::mpich_ofi("shm"),
                Stack::mpich_own_shm(),
            ],
            Some("self,sm"),
        ),
        "tcp" => (
            vec![
                Stack::open_mpi(
                    "tcp",
                    &[("pml", "ob1"), ("btl", "self,tcp"), ("btl_tcp_if_include", interface)],
                ),
                Stack::open_mpi_ucx("self,tcp"),
                Stack::open_mpi_ofi("tcp;ofi_rxm"),
                Stack::mpich_ucx("self,tcp"),
                Stack::mpich_ofi("tcp"),
            ],
            Some("tcp"),
        ),
        "udp" => (vec![Stack::open_mpi_ofi("udp;ofi_rxd")], None),
        _ => (Vec::new(), None),
    };
    let mut contenders: Vec<Box<dyn Contender>> = vec![Box::new(native::Native(setup.clone()))];
    let stacks = Flavour::ALL
        .map(|flavour| Stack::weftline(flavour, link, &["--rank-per-node"]))
        .into_iter()
        .chain(stacks);
    let libraries = [Library::Weftline].into_iter().chain(ucx_transports.map(Library::Ucx));
    let libraries =
        libraries.chain(stacks.map(Library::Mpi)).chain(setup.hosts.encrypt().then_some(Library::Tls));
    contenders.extend(libraries.map(|library| Box::new(Yardstick::new(library, setup)) as _));
    contenders
        .extend(ucx_transports.map(|transports| Box::new(ucx::Ucx::new(Under::Ucx(transports), setup)) as _));
    contenders.push(Box::new(tonic::Tonic(setup.clone())));
    contenders.push(Box::new(python::Python(setup.clone())));
    contenders
}

/// A figure in the unit that every contender uses for the test.
fn sample(name: &str, role: Role, case: &Case, value: f64) -> Sample {
    let unit = match case.test.as_str() {
        "latency" | "allreduce" | "burst" | "rpc" | "start" | "poll" => "ns",
        _ if case.is_torch() => "calls/s",
        test if case.ranks().is_some() || test.ends_with("_lat") => "ns",
        "rate" | "threads" => "msg/s",
        _ => "MB/s",
    };
    Sample { name: name.into(), role, unit: unit.into(), value }
}

/// A child process that does not outlive its owner.
struct Process(Child);

impl Process {
    fn start(command: &mut Command) -> Result<Self> {
        command.stdin(Stdio::null()).spawn().map(Self).with_context(|| format!("cannot start {command:?}"))
    }

    /// Waits until `check` gives a value, while the process lives.
    fn wait_for<T>(&mut self, mut check: impl FnMut() -> Option<T>) -> Result<T> {
        let start = Instant::now();
        loop {
            if let Some(value) = check() {
                return Ok(value);
            }
            ensure!(self.0.try_wait()?.is_none(), "it ended while starting");
            ensure!(start.elapsed() < PATIENCE, "it did not start within {PATIENCE:?}");
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Gives it time to end by itself.
    fn finish(&mut self) {
        let _ = self.wait_for(|| None::<()>);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            // Unlike SIGKILL, this lets a launcher end its ranks.
            let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
            let _ = self.0.wait();
        }
    }
}
