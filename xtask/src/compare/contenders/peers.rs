//! Where the peers are kept, and the MPIs among them.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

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

    pub fn folder(self) -> &'static str {
        match self {
            Self::OpenMpi => "ompi",
            Self::Mpich => "mpich",
        }
    }

    pub(super) fn packages(self) -> &'static [&'static str] {
        match self {
            Self::OpenMpi => &["openmpi", "ucx", "libfabric", "openssl"],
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
        self.flags_with(&["-lmpi"])
    }

    pub(super) fn flags_with(self, libraries: &[&str]) -> Vec<OsString> {
        let (include, lib) = (self.root().join("include"), self.root().join("lib"));
        let mut flags = vec!["-I".into(), include.into(), "-L".into(), lib.clone().into()];
        flags.extend(["-Xlinker", "-rpath", "-Xlinker"].map(OsString::from));
        flags.push(lib.into());
        flags.extend(libraries.iter().map(OsString::from));
        flags
    }
}
