//! Runs `yardstick.c` on one library: an MPI, UCX, OpenSSL or Weftline's C API. The Python benchmarks answer in the same way.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::mpi::Stack;
use super::{
    Case, Contender, PATIENCE, Process, Role, Sample, Setup, TLS, UCX_SAME_LOOPS, WEFTLINE, WEFTLINE_FROM_C,
    runs_pattern, sample, ucx,
};
use crate::compare::cases::{COLLECTIVES, KIB, KV};
use crate::shell;

/// The builds of it that have no MPI, by the names of their headers.
pub const ON_WEFTLINE: &str = "weftline";
pub const ON_UCX: &str = "ucx";
pub const ON_TLS: &str = "tls";
pub const ON_BOARD: &str = "board";

/// One build of `yardstick.c`.
pub fn yardstick(programs: &Path, build: &str) -> PathBuf {
    programs.join(format!("yardstick-{build}"))
}

pub enum Library {
    Mpi(Stack),
    /// With these transports.
    Ucx(&'static str),
    Tls,
    /// The floor of short collectives.
    Board,
    /// With this back end.
    Torch(&'static str),
    /// This library, moving a paged cache.
    Kv(&'static str),
    Weftline,
}

/// How many ranks a job has, and how many threads each.
#[derive(Clone, Copy, PartialEq)]
struct Shape {
    ranks: usize,
    threads: usize,
    /// A window changes what its MPI polls from then on, so other tests keep to another job.
    has_windows: bool,
}

impl Library {
    fn shape(&self, case: &Case) -> Option<Shape> {
        let test = case.test.as_str();
        let shape = |ranks, threads| Some(Shape { ranks, threads, has_windows: test.starts_with("window") });
        if matches!(self, Self::Board) && case.size > KIB {
            return None;
        } else if let Self::Kv(name) = *self {
            return shape(2, 1).filter(|_| match name {
                WEFTLINE => true,
                // The kernel's copy is no floor for short pages.
                "bare" => test == "start" || (test == "pages" && case.link == KV && case.size > KIB),
                _ => test == "pages",
            });
        } else if let Some(ranks) = case.ranks() {
            let Self::Mpi(stack) = self else { return shape(ranks, 1) };
            return shape(ranks, 1).filter(|_| runs_pattern(&stack.name, case));
        }
        match (test, matches!(self, Self::Mpi(_))) {
            // It has no tags, and is here for what encryption costs a long message.
            _ if matches!(self, Self::Tls) && !matches!(test, "latency" | "bandwidth" | "rewrite") => None,
            ("latency" | "rate" | "bandwidth" | "rewrite" | "burst", _) => shape(2, 1),
            ("allreduce", true) => shape(8, 1),
            ("threads", false) => shape(2, 4),
            _ => None,
        }
    }

    /// What starts the ranks, but for the yardstick's arguments.
    fn commands(&self, setup: &Setup, ranks: usize, folder: &Path) -> Result<Vec<Command>> {
        let rank = |build: &str, rank: usize| {
            let side = 2 * rank / ranks;
            let mut command = match self {
                Self::Torch(_) => setup.hosts.command(side, super::python::torch_python()),
                Self::Kv(_) => setup.hosts.command(side, super::python::tool("python")),
                _ => setup.hosts.command(side, yardstick(&setup.programs, build)),
            };
            command.envs([("YARDSTICK_RANK", rank.to_string()), ("YARDSTICK_RANKS", ranks.to_string())]);
            command
        };
        let mut commands = Vec::new();
        match self {
            Self::Mpi(stack) => {
                let mut launcher = stack.launcher(setup, ranks, folder)?;
                launcher.arg(yardstick(&setup.programs, stack.flavour.folder()));
                commands.push(launcher);
            }
            Self::Ucx(transports) => {
                for index in 0..ranks {
                    commands.push(rank(ON_UCX, index));
                    commands[index].envs(ucx::variables(transports, setup));
                }
            }
            Self::Tls => {
                for index in 0..ranks {
                    commands.push(rank(ON_TLS, index));
                    commands[index].env("YARDSTICK_IP", setup.hosts.address(index));
                }
            }
            Self::Board => commands.extend((0..ranks).map(|index| rank(ON_BOARD, index))),
            Self::Torch(back_end) => {
                for index in 0..ranks {
                    commands.push(rank(back_end, index));
                    commands[index].arg(shell::root().join("xtask/src/compare/torch_bench.py")).arg(back_end);
                    commands[index].env("PYTHONPATH", setup.programs.join("python"));
                    commands[index].env("GLOO_SOCKET_IFNAME", setup.hosts.interface());
                }
            }
            Self::Kv(name) => {
                for index in 0..ranks {
                    let mut command = rank(name, index);
                    command.arg(shell::root().join("xtask/src/compare/kv_bench.py")).arg(name.to_lowercase());
                    command.env("PYTHONPATH", setup.programs.join("python")).env("OPENBLAS_NUM_THREADS", "1");
                    command
                        .env("YARDSTICK_IP", setup.hosts.address(index))
                        .env("WEFTLINE_LINKS", &setup.link);
                    command.envs([
                        ("NIXL_LOG_LEVEL", "ERROR"),
                        ("MC_LOG_LEVEL", "ERROR"),
                        ("GLOG_minloglevel", "2"),
                    ]);
                    command.envs(setup.hosts.are_two().then_some(("UCX_TLS", "self,tcp")));
                    commands.push(command);
                }
            }
            Self::Weftline => {
                for index in 0..ranks {
                    commands.push(rank(ON_WEFTLINE, index));
                    commands[index].env("WEFTLINE_LINKS", &setup.link);
                }
            }
        }
        Ok(commands)
    }
}

pub struct Yardstick {
    library: Library,
    jobs: Vec<Job>,
    setup: Setup,
}

impl Yardstick {
    pub fn new(library: Library, setup: &Setup) -> Self {
        Self { library, setup: setup.clone(), jobs: Vec::new() }
    }

    fn name_and_role(&self) -> (&str, Role) {
        match &self.library {
            Library::Mpi(stack) => (&stack.name, stack.role),
            Library::Ucx(_) => (UCX_SAME_LOOPS, Role::Peer),
            Library::Tls => (TLS, Role::Peer),
            Library::Board | Library::Kv("bare") => ("bare", Role::Baseline),
            Library::Torch("gloo") => ("Gloo", Role::Peer),
            Library::Torch(_) | Library::Kv(WEFTLINE) => (WEFTLINE, Role::Ours),
            Library::Kv(name) => (name, Role::Peer),
            Library::Weftline => (WEFTLINE_FROM_C, Role::Ours),
        }
    }
}

impl Contender for Yardstick {
    fn name(&self) -> &str {
        self.name_and_role().0
    }

    fn measure(&mut self, case: &Case) -> Result<Vec<Sample>> {
        let Some(shape) = self.library.shape(case) else { return Ok(Vec::new()) };
        let mut job = match self.jobs.iter().position(|job| job.shape == shape) {
            Some(index) => self.jobs.swap_remove(index),
            None => Job::start(&self.library, &self.setup, shape)?,
        };
        let prefix = if case.link == COLLECTIVES { "group-" } else { "" };
        let value = job.ask(&format!(
            "{prefix}{} {} {}\n",
            case.test,
            case.size,
            self.setup.time_per_row.as_secs_f64()
        ))?;
        self.jobs.push(job);
        let (name, role) = self.name_and_role();
        Ok(vec![sample(name, role, case, value)])
    }
}

/// Running ranks, asleep until they are asked for a figure.
struct Job {
    shape: Shape,
    ranks: Vec<BufReader<UnixStream>>,
    processes: Vec<Process>,
    _folder: TempDir,
}

impl Job {
    fn start(library: &Library, setup: &Setup, shape: Shape) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let listener = UnixListener::bind(folder.path().join("control"))?;
        listener.set_nonblocking(true)?;
        let mut processes = Vec::new();
        for mut command in library.commands(setup, shape.ranks, folder.path())? {
            command.arg(folder.path()).args(setup.cores.map(|core| core.to_string()));
            processes.push(Process::start(command.arg(shape.threads.to_string()))?);
        }
        let accept = |_| {
            let (rank, _) = processes[0].wait_for(|| listener.accept().ok())?;
            // Mooncake takes about a minute over a million pages.
            rank.set_read_timeout(Some(4 * PATIENCE))?;
            Ok(BufReader::new(rank))
        };
        let ranks = (0..shape.ranks).map(accept).collect::<Result<_>>()?;
        Ok(Self { shape, ranks, processes, _folder: folder })
    }

    /// Every rank gives the same answer.
    fn ask(&mut self, request: &str) -> Result<f64> {
        for rank in &mut self.ranks {
            rank.get_mut().write_all(request.as_bytes())?;
        }
        self.ranks.iter_mut().try_fold(0.0, |_, rank| {
            let answer = rank.lines().next().context("a rank ended")?.context("a rank gave no answer")?;
            Ok(answer.parse()?)
        })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // The end of their input makes the ranks finalize, which removes their files.
        self.ranks.clear();
        self.processes.iter_mut().for_each(Process::finish);
    }
}
