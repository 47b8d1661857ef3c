//! The MPIs that are tested: Debian's two, with libfabric 1.17, and conda-forge's two, with 2.x.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::job::Via;
use crate::compare::Flavour;
use crate::shell;

#[derive(Clone, Copy, PartialEq)]
pub enum Mpi {
    OpenMpi4,
    OpenMpi5,
    Mpich4,
    Mpich5,
}

impl Mpi {
    pub const EACH: [Self; 4] = [Self::OpenMpi4, Self::OpenMpi5, Self::Mpich4, Self::Mpich5];

    /// Each with each interface that it has.
    pub(super) fn all() -> impl Iterator<Item = (Self, Via)> {
        let both = [Self::OpenMpi4, Self::OpenMpi5, Self::Mpich5]
            .map(|mpi| [(mpi, Via::Ucx), (mpi, Via::Libfabric)]);
        both.into_iter().flatten().chain([(Self::Mpich4, Via::Ucx)])
    }

    pub fn is_mpich(self) -> bool {
        matches!(self, Self::Mpich4 | Self::Mpich5)
    }

    /// One of Debian's programs, which it names after their MPI.
    fn in_debian(self, program: &str) -> String {
        format!("{program}.{}", if self.is_mpich() { "mpich" } else { "openmpi" })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::OpenMpi4 => "openmpi4",
            Self::OpenMpi5 => "openmpi5",
            Self::Mpich4 => "mpich4",
            Self::Mpich5 => "mpich5",
        }
    }

    fn flavour(self) -> Option<Flavour> {
        match self {
            Self::OpenMpi4 | Self::Mpich4 => None,
            Self::OpenMpi5 => Some(Flavour::OpenMpi),
            Self::Mpich5 => Some(Flavour::Mpich),
        }
    }

    /// Installs the MPI if it is missing.
    pub fn launcher(self, ranks: usize) -> Result<Vec<OsString>> {
        let program = match self.flavour() {
            Some(flavour) => flavour.install()?.join("bin/mpiexec"),
            None => self.in_debian("mpiexec").into(),
        };
        let mut words = vec![program.into(), "-n".into(), ranks.to_string().into()];
        if !self.is_mpich() {
            words.extend(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"].map(Into::into));
        }
        Ok(words)
    }

    /// Options for a host that has only loopback, where its own name may not resolve.
    pub fn on_this_host(self) -> &'static [&'static str] {
        if self.is_mpich() { &["-hosts", "127.0.0.1", "-localhost", "127.0.0.1"] } else { &[] }
    }

    /// Builds `NAME.c` into `folder`, unless it is there.
    pub fn build(self, name: &str, folder: &Path) -> Result<PathBuf> {
        super::build_once(folder, &format!("{name}-{}", self.name()), || {
            let mut compile =
                Command::new(if self.flavour().is_some() { "cc".into() } else { self.in_debian("mpicc") });
            // GCC takes MPICH 4's MPI_STATUSES_IGNORE for an empty array.
            compile
                .args(["-O1", "-Wall", "-Wno-stringop-overflow", "-pthread"])
                .arg(shell::root().join(format!("xtask/src/mpi/{name}.c")));
            compile.args(self.flavour().into_iter().flat_map(Flavour::compiler_flags));
            Ok(compile)
        })
    }
}
