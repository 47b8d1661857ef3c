//! Installs the peers from conda-forge, and builds the yardstick against each library.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::bare::Bare;
use super::peers::Flavour;
use super::yardstick::{ON_BOARD, ON_TLS, ON_UCX, ON_WEFTLINE, yardstick};
use crate::shell;

/// Installs what is missing, and builds the yardsticks into `programs`.
pub fn install_peers(programs: &Path) -> Result<()> {
    let compiler = |build: &str, library: &str| {
        let mut cc = Command::new("cc");
        cc.args(["-O2", "-Wall", "-pthread", &format!("-DLIBRARY=\"on_{library}.h\""), "-o"]);
        cc.arg(yardstick(programs, build)).arg(shell::root().join("xtask/src/compare/yardstick/yardstick.c"));
        cc
    };
    for flavour in Flavour::ALL {
        flavour.install()?;
        shell::run(compiler(flavour.folder(), "mpi").args(flavour.compiler_flags()))?;
    }
    shell::run(compiler(ON_UCX, ON_UCX).args(Flavour::OpenMpi.flags_with(&["-lucp", "-lucs"])))?;
    shell::run(compiler(ON_TLS, ON_TLS).args(Flavour::OpenMpi.flags_with(&["-lssl", "-lcrypto"])))?;
    shell::run(compiler(ON_BOARD, ON_BOARD).arg("-O3"))?;
    shell::run(shell::link_weftline(&mut compiler(ON_WEFTLINE, ON_WEFTLINE), programs))?;
    Bare::ALL.iter().try_for_each(|bare| bare.build(programs))?;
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
