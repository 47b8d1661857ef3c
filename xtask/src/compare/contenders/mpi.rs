//! An MPI on one transport, running `mpi_bench.c`.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::install::Flavour;
use super::{
    Case, Contender, MPICH_ON_WEFTLINE, OPEN_MPI_ON_WEFTLINE, PATIENCE, Process, Role, Sample, Setup, sample,
};

/// An MPI and the variables that choose its transport.
pub struct Stack {
    name: String,
    role: Role,
    flavour: Flavour,
    variables: Vec<(String, String)>,
}

impl Stack {
    fn new(flavour: Flavour, name: String) -> Self {
        Self { name, role: Role::Peer, flavour, variables: Vec::new() }
    }

    fn with(mut self, variable: &str, value: &str) -> Self {
        self.variables.push((variable.into(), value.into()));
        self
    }

    /// `weftline run` chooses the other variables, as it would for a user.
    pub fn weftline(flavour: Flavour, link: &str) -> Self {
        let name = if flavour == Flavour::Mpich { MPICH_ON_WEFTLINE } else { OPEN_MPI_ON_WEFTLINE };
        Self { role: Role::Ours, ..Self::new(flavour, name.into()) }.with("WEFTLINE_LINKS", link)
    }

    pub fn open_mpi(transport: &str, parameters: &[(&str, &str)]) -> Self {
        let stack = Self::new(Flavour::OpenMpi, format!("Open MPI + {transport}"));
        parameters.iter().fold(stack, |stack, (name, value)| stack.with(&format!("OMPI_MCA_{name}"), value))
    }

    pub fn open_mpi_ucx(transports: &str) -> Self {
        let parameters =
            [("pml", "ucx"), ("pml_ucx_tls", "any"), ("pml_ucx_devices", "any"), ("btl", "self")];
        Self::open_mpi("UCX", &parameters).with("UCX_TLS", transports)
    }

    pub fn open_mpi_ofi(provider: &str) -> Self {
        let parameters =
            [("pml", "cm"), ("mtl", "ofi"), ("btl", "self"), ("opal_common_ofi_provider_include", provider)];
        Self::open_mpi(&format!("libfabric {provider}"), &parameters).with("FI_PROVIDER", provider)
    }

    pub fn mpich_ofi(provider: &str) -> Self {
        Self::new(Flavour::Mpich, format!("MPICH + libfabric {provider}"))
            .with("MPIR_CVAR_CH4_NETMOD", "ofi")
            .with("MPIR_CVAR_NOLOCAL", "1")
            .with("FI_PROVIDER", provider)
    }

    pub fn mpich_ucx(transports: &str) -> Self {
        Self::new(Flavour::Mpich, "MPICH + UCX".into())
            .with("MPIR_CVAR_CH4_NETMOD", "ucx")
            .with("MPIR_CVAR_NOLOCAL", "1")
            .with("UCX_TLS", transports)
    }

    pub fn mpich_own_shm() -> Self {
        Self::new(Flavour::Mpich, "MPICH".into())
            .with("MPIR_CVAR_CH4_NETMOD", "ofi")
            .with("FI_PROVIDER", "tcp")
    }

    pub fn launcher(&self, setup: &Setup, ranks: usize) -> Command {
        let mpiexec = self.flavour.root().join("bin/mpiexec");
        let mut command = Command::new(&mpiexec);
        if self.role == Role::Ours {
            command = Command::new(setup.programs.join("weftline"));
            command.args(["run", "--"]).arg(mpiexec);
        }
        // The ranks pin themselves, to the same cores as every other contender.
        command.args(match self.flavour {
            Flavour::OpenMpi => &["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"][..],
            Flavour::Mpich => &["-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-bind-to", "none"],
        });
        command.args(["-n", &ranks.to_string()]).envs(self.variables.iter().cloned()).stdout(Stdio::null());
        command
    }
}

pub struct Mpi {
    stack: Stack,
    setup: Setup,
    jobs: Vec<Job>,
}

impl Mpi {
    pub fn new(stack: Stack, setup: &Setup) -> Self {
        Self { stack, setup: setup.clone(), jobs: Vec::new() }
    }
}

impl Contender for Mpi {
    fn name(&self) -> &str {
        &self.stack.name
    }

    fn measure(&mut self, case: &Case) -> Result<Vec<Sample>> {
        let ranks = match case.test.as_str() {
            "latency" | "rate" | "bandwidth" | "rewrite" | "absent" => 2,
            "allreduce" => 8,
            _ => return Ok(Vec::new()),
        };
        let mut job = match self.jobs.iter().position(|job| job.ranks.len() == ranks) {
            Some(index) => self.jobs.swap_remove(index),
            None => Job::start(&self.stack, &self.setup, ranks)?,
        };
        let value =
            job.ask(&format!("{} {} {}\n", case.test, case.size, self.setup.time_per_row.as_secs_f64()))?;
        self.jobs.push(job);
        Ok(vec![sample(&self.stack.name, self.stack.role, case, value)])
    }
}

/// Running ranks, asleep until they are asked for a figure.
struct Job {
    ranks: Vec<BufReader<UnixStream>>,
    launcher: Process,
}

impl Job {
    fn start(stack: &Stack, setup: &Setup, ranks: usize) -> Result<Self> {
        let scratch = tempfile::tempdir()?;
        let socket = scratch.path().join("control");
        let listener = UnixListener::bind(&socket)?;
        listener.set_nonblocking(true)?;
        let mut command = stack.launcher(setup, ranks);
        command.arg(stack.flavour.yardstick(&setup.programs)).arg(socket);
        let mut launcher = Process::start(command.args(setup.cores.map(|core| core.to_string())))?;
        let accept = |_| {
            let (rank, _) = launcher.wait_for(|| listener.accept().ok())?;
            rank.set_read_timeout(Some(PATIENCE))?;
            Ok(BufReader::new(rank))
        };
        Ok(Self { ranks: (0..ranks).map(accept).collect::<Result<_>>()?, launcher })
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
        self.launcher.finish();
    }
}
