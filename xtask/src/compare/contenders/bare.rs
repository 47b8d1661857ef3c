//! The floor for programs on UCX's interface: `bare_ucp.c`, preloaded in place of UCX.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::peers::Flavour;
use crate::shell;

/// Neither way to wait is the better in every row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Bare {
    Spinning,
    Yielding,
}

impl Bare {
    pub const ALL: [Self; 2] = [Self::Spinning, Self::Yielding];
    /// An active message must fit one cell.
    pub const MOST_ACTIVE_BYTES: usize = 32 << 10;

    pub fn name(self) -> &'static str {
        if self == Self::Spinning { "bare" } else { "bare yielding" }
    }

    pub fn library(self, programs: &Path) -> PathBuf {
        programs.join(format!("{}.so", self.name().replace(' ', "-")))
    }

    pub fn build(self, programs: &Path) -> Result<()> {
        let mut cc = Command::new("cc");
        cc.args([
            "-O2",
            "-Wall",
            "-shared",
            "-fPIC",
            &format!("-DYIELDS={}", u8::from(self == Self::Yielding)),
        ]);
        cc.arg("-I").arg(Flavour::OpenMpi.root().join("include")).arg("-o").arg(self.library(programs));
        shell::run(cc.arg(shell::root().join("xtask/src/compare/yardstick/bare_ucp.c")))
    }
}
