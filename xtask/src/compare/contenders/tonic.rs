//! gRPC through tonic: over a Unix socket beside shared memory, and over TCP beside tcp.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::peers::peers;
use super::{Case, Contender, Process, Role, Sample, Setup, sample};
use crate::shell;

const NAME: &str = "tonic";

pub struct Tonic(pub Setup);

fn target() -> PathBuf {
    peers().join("tonic")
}

pub fn build() -> Result<()> {
    let manifest = shell::root().join("xtask/src/compare/tonic_peer/Cargo.toml");
    let mut cargo = shell::cargo();
    cargo.args(["build", "--release", "--locked", "--manifest-path"]).arg(manifest);
    shell::run(cargo.arg("--target-dir").arg(target()))
}

/// As `name version`.
pub fn version() -> Option<String> {
    let (_, rest) = include_str!("../tonic_peer/Cargo.lock").split_once("name = \"tonic\"\nversion = \"")?;
    Some(format!("{NAME} {}", rest.split('"').next()?))
}

fn on_side(setup: &Setup, side: usize) -> Command {
    let mut command = setup.hosts.command(side, "taskset");
    command.args(["-c", &setup.cores[side].to_string()]).arg(target().join("release/tonic-peer"));
    command
}

impl Contender for Tonic {
    fn name(&self) -> &str {
        NAME
    }

    fn measure(&mut self, case: &Case) -> Result<Vec<Sample>> {
        let folder = tempfile::tempdir()?;
        let at = match (case.test.as_str(), self.0.link.as_str()) {
            ("rpc", "shm") => folder.path().join("socket"),
            ("rpc", "tcp") => format!("{}:0", self.0.hosts.address(1)).into(),
            _ => return Ok(Vec::new()),
        };
        let mut server = Process::start(on_side(&self.0, 1).arg("serve").arg(at).stdout(Stdio::piped()))?;
        let at = server.0.stdout.take().and_then(|pipe| BufReader::new(pipe).lines().next());
        let at = at.context("its server ended while starting")??;
        let (size, seconds) = (case.size.to_string(), self.0.time_per_row.as_secs_f64().to_string());
        let output = on_side(&self.0, 0).args(["call", &at, &size, &seconds]).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim_end());
        Ok(vec![sample(NAME, Role::Peer, case, String::from_utf8(output.stdout)?.trim().parse()?)])
    }
}
