//! The MPIs that are tested: Debian's Open MPI 4 on libfabric 1.17, and conda-forge's two on 2.x.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::compare::Flavour;
use crate::shell;

#[derive(Clone, Copy, PartialEq)]
pub enum Mpi {
    OpenMpi4,
    OpenMpi5,
    Mpich,
}

impl Mpi {
    pub const ALL: [Self; 3] = [Self::OpenMpi4, Self::OpenMpi5, Self::Mpich];

    pub fn name(self) -> &'static str {
        match self {
            Self::OpenMpi4 => "openmpi4",
            Self::OpenMpi5 => "openmpi5",
            Self::Mpich => "mpich",
        }
    }

    fn flavour(self) -> Option<Flavour> {
        match self {
            Self::OpenMpi4 => None,
            Self::OpenMpi5 => Some(Flavour::OpenMpi),
            Self::Mpich => Some(Flavour::Mpich),
        }
    }

    /// Installs the MPI if it is missing.
    pub fn launcher(self, ranks: usize) -> Result<Vec<OsString>> {
        let program = match self.flavour() {
            Some(flavour) => flavour.install()?.join("bin/mpiexec"),
            None => "mpiexec.openmpi".into(),
        };
        let mut words = vec![program.into(), "-n".into(), ranks.to_string().into()];
        if self != Self::Mpich {
            words.extend(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"].map(Into::into));
        }
        Ok(words)
    }

    /// Options for a host that has only loopback, where its own name may not resolve.
    pub fn on_this_host(self) -> &'static [&'static str] {
        if self == Self::Mpich { &["-hosts", "127.0.0.1", "-localhost", "127.0.0.1"] } else { &[] }
    }

    /// Builds `mpi_test.c` into `folder`, unless it is there.
    pub fn build_test(self, folder: &Path) -> Result<PathBuf> {
        super::build_once(folder, &format!("mpi_test-{}", self.name()), || {
            let mut compile = Command::new(if self == Self::OpenMpi4 { "mpicc.openmpi" } else { "cc" });
            compile.args(["-O1", "-Wall", "-pthread"]).arg(shell::root().join("xtask/src/mpi/mpi_test.c"));
            compile.args(self.flavour().into_iter().flat_map(Flavour::compiler_flags));
            Ok(compile)
        })
    }
}
