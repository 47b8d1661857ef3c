//! Installs the peers from conda-forge, and builds the MPI yardstick against each MPI.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::shell;

/// Where the peers are kept: `$PEERS`, or else `~/.cache/weftline-peers`.
pub fn peers() -> PathBuf {
    let cache = || env::home_dir().unwrap_or_default().join(".cache/weftline-peers");
    env::var_os("PEERS").map_or_else(cache, PathBuf::from)
}

/// An MPI, in an environment of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flavour {
    OpenMpi,
    Mpich,
}

impl Flavour {
    pub const ALL: [Self; 2] = [Self::OpenMpi, Self::Mpich];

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

    /// Where it is installed.
    pub fn root(self) -> PathBuf {
        peers().join(self.folder())
    }

    /// Installs it if it is missing, and returns where it is.
    pub fn install(self) -> Result<PathBuf> {
        let root = self.root();
        if !root.join("bin/mpiexec").exists() {
            shell::install_from_conda(&root, self.packages())
                .context("the peers are installed with micromamba")?;
        }
        Ok(root)
    }

    /// What `cc` needs, after the sources, to build a program against it.
    pub fn compiler_flags(self) -> Vec<OsString> {
        let (include, lib) = (self.root().join("include"), self.root().join("lib"));
        let mut flags = vec!["-I".into(), include.into(), "-L".into(), lib.clone().into()];
        flags.extend(["-Xlinker", "-rpath", "-Xlinker"].map(OsString::from));
        flags.extend([lib.into(), "-lmpi".into()]);
        flags
    }

    /// Its build of `mpi_bench.c`.
    pub fn yardstick(self, programs: &Path) -> PathBuf {
        programs.join(format!("mpi_bench-{}", self.folder()))
    }
}

/// Installs what is missing, and builds the yardsticks into `programs`.
pub fn install_peers(programs: &Path) -> Result<()> {
    for flavour in Flavour::ALL {
        flavour.install()?;
        let mut compile = Command::new("cc");
        compile.args(["-O2", "-Wall"]).arg(shell::root().join("xtask/src/compare/mpi_bench.c"));
        shell::run(compile.arg("-o").arg(flavour.yardstick(programs)).args(flavour.compiler_flags()))?;
    }
    super::tonic::build()
}

/// Each installed peer, as `name version`.
pub fn peer_versions() -> Result<Vec<String>> {
    let mut versions = Vec::from_iter(super::tonic::version());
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
    versions.extend(super::python::versions());
    versions.sort();
    versions.dedup();
    Ok(versions)
}
