//! Installs the peers from conda-forge, and builds the MPI yardstick against each MPI.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::shell;

/// An MPI, in an environment of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flavour {
    OpenMpi,
    Mpich,
}

impl Flavour {
    const ALL: [Self; 2] = [Self::OpenMpi, Self::Mpich];

    fn folder(self) -> &'static str {
        match self {
            Self::OpenMpi => "ompi",
            Self::Mpich => "mpich",
        }
    }

    fn packages(self) -> &'static [&'static str] {
        match self {
            Self::OpenMpi => &["openmpi", "ucx", "libfabric"],
            Self::Mpich => &["mpich", "libfabric"],
        }
    }

    /// Where it is installed: under `$PEERS`, or else `~/.cache/weftline-peers`.
    pub fn root(self) -> PathBuf {
        let cache = || env::home_dir().unwrap_or_default().join(".cache/weftline-peers");
        env::var_os("PEERS").map_or_else(cache, PathBuf::from).join(self.folder())
    }

    /// Its build of `mpi_bench.c`.
    pub fn yardstick(self, programs: &Path) -> PathBuf {
        programs.join(format!("mpi_bench-{}", self.folder()))
    }
}

/// Installs what is missing, and builds the yardsticks into `programs`.
pub fn install_peers(programs: &Path) -> Result<()> {
    for flavour in Flavour::ALL {
        let root = flavour.root();
        if !root.join("bin/mpiexec").exists() {
            let mut create = Command::new("micromamba");
            create.args(["create", "-qy", "-c", "conda-forge", "-p"]).arg(&root).args(flavour.packages());
            shell::run(&mut create).context("the peers are installed with micromamba")?;
        }
        let mut compile = Command::new("cc");
        compile.args(["-O2", "-Wall"]).arg(shell::root().join("xtask/src/compare/mpi_bench.c"));
        compile.arg("-o").arg(flavour.yardstick(programs)).arg("-I").arg(root.join("include"));
        compile
            .arg("-L")
            .arg(root.join("lib"))
            .args(["-Xlinker", "-rpath", "-Xlinker"])
            .arg(root.join("lib"));
        shell::run(compile.arg("-lmpi"))?;
    }
    Ok(())
}

/// Each installed peer, as `name version`.
pub fn peer_versions() -> Result<Vec<String>> {
    let mut versions = Vec::new();
    for flavour in Flavour::ALL {
        for entry in fs::read_dir(flavour.root().join("conda-meta"))? {
            let file = entry?.file_name();
            if let [name, version, _build] = file.to_string_lossy().split('-').collect::<Vec<_>>()[..]
                && flavour.packages().contains(&name)
            {
                versions.push(format!("{name} {version}"));
            }
        }
    }
    versions.sort();
    versions.dedup();
    Ok(versions)
}
