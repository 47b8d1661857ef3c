//! Weftline from Python, beside mpi4py, pyzmq and its own Rust API.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::mpi::Stack;
use super::native::Native;
use super::peers::{Flavour, peers};
use super::{Case, Contender, Role, Sample, Setup, WEFTLINE, sample};
use crate::shell;

const PEERS: [&str; 2] = ["mpi4py", "pyzmq"];
/// What these depend on is for GPUs.
const KV_PEERS: [&str; 2] = ["nixl-cu12", "mooncake-transfer-engine-non-cuda"];

pub struct Python(pub Setup);

/// A program of the peers' virtual environment.
pub fn tool(name: &str) -> PathBuf {
    peers().join("python/bin").join(name)
}

/// Installs the peers, and our package into `programs`, which is named after its profile.
pub fn build(programs: &Path) -> Result<()> {
    if !tool("maturin").exists() {
        shell::run(Command::new("python3").args(["-m", "venv"]).arg(peers().join("python")))?;
        shell::run(Command::new(tool("pip")).args(["install", "-q", "maturin", "numpy"]).args(PEERS))?;
    }
    shell::run(Command::new(tool("pip")).args(["install", "-q", "--no-deps"]).args(KV_PEERS))?;
    let (wheels, profile) = (tempfile::tempdir()?, programs.file_name().context("it has a name")?);
    let mut maturin = Command::new(tool("maturin"));
    maturin.current_dir(shell::root()).args(["build", "--compatibility", "linux", "--profile"]).arg(profile);
    shell::run(maturin.arg("--interpreter").arg(tool("python")).arg("--out").arg(wheels.path()))?;
    let wheel = fs::read_dir(&wheels)?.next().context("maturin built no wheel")??.path();
    let mut pip = Command::new(tool("pip"));
    shell::run(pip.args(["install", "-q", "--upgrade", "--target"]).arg(programs.join("python")).arg(wheel))
}

/// The Python that has PyTorch.
pub fn torch_python() -> PathBuf {
    peers().join("torch/bin/python")
}

pub fn install_torch() -> Result<()> {
    if torch_python().exists() {
        return Ok(());
    }
    shell::install_from_conda(&peers().join("torch"), &["pytorch-cpu=2.14", "numpy"])
}

/// Each installed peer, as `name version`.
pub fn versions() -> Vec<String> {
    let listed =
        Command::new(tool("pip")).arg("freeze").output().map(|output| output.stdout).unwrap_or_default();
    let is_peer =
        |line: &&str| PEERS.iter().chain(&KV_PEERS).any(|peer| line.replace('_', "-").starts_with(peer));
    String::from_utf8_lossy(&listed).lines().filter(is_peer).map(|line| line.replace("==", " ")).collect()
}

impl Python {
    /// Each library's figure, from one job.
    fn run<const N: usize>(&self, stack: Stack, case: &Case, libraries: [&str; N]) -> Result<[f64; N]> {
        let Setup { programs, cores: [first, second], time_per_row, .. } = &self.0;
        let folder = tempfile::tempdir()?;
        let mut job = stack.launcher(&self.0, 2, folder.path())?;
        job.arg(tool("python")).arg(shell::root().join("xtask/src/compare/python_bench.py"));
        job.args([&case.test, &case.size.to_string(), &time_per_row.as_secs_f64().to_string()]);
        job.arg(format!("{first},{second}")).args(libraries).env("WEFTLINE_LINKS", &case.link);
        job.env("PYTHONPATH", programs.join("python")).env("OPENBLAS_NUM_THREADS", "1");
        job.env("MPI4PY_LIBMPI", Flavour::OpenMpi.root().join("lib/libmpi.so"));
        let output = job.stdout(Stdio::piped()).output().with_context(|| format!("cannot start {job:?}"))?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim_end());
        let text = String::from_utf8(output.stdout)?;
        let figure = |library| text.lines().find_map(|line| line.strip_prefix(library)?.trim().parse().ok());
        let figures: Option<Vec<f64>> = libraries.into_iter().map(figure).collect();
        figures.and_then(|figures| figures.try_into().ok()).with_context(|| format!("it printed {text:?}"))
    }
}

impl Contender for Python {
    fn name(&self) -> &str {
        "Weftline from Python, mpi4py and pyzmq"
    }

    fn measure(&mut self, case: &Case) -> Result<Vec<Sample>> {
        let Some(test) = case.test.strip_prefix("python-") else { return Ok(Vec::new()) };
        let case = &Case { test: test.into(), ..case.clone() };
        let own_shm = Stack::open_mpi("sm", &[("pml", "ob1"), ("btl", "self,sm")]);
        let [on_shm] = self.run(own_shm, case, ["mpi4py"])?;
        let ucx = Stack::open_mpi_ucx("self,sm");
        let ([ours, on_ucx], baseline) = if test == "latency" {
            let [ours, on_ucx, pyzmq] = self.run(ucx, case, [WEFTLINE, "mpi4py", "pyzmq"])?;
            ([ours, on_ucx], sample("pyzmq", Role::Baseline, case, pyzmq))
        } else {
            let figures = self.run(ucx, case, [WEFTLINE, "mpi4py"])?;
            let rust = Native(self.0.clone()).measure(case)?.swap_remove(0);
            (figures, sample("Rust API", Role::Baseline, case, rust.value))
        };
        Ok(vec![
            sample(WEFTLINE, Role::Ours, case, ours),
            sample("mpi4py + UCX", Role::Peer, case, on_ucx),
            sample("mpi4py + sm", Role::Peer, case, on_shm),
            baseline,
        ])
    }
}
