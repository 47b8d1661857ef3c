//! One job under `weftline run --stats`, on a host of its own.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use weftline_testkit::Host;

const PATIENCE_S: &str = "300";

pub struct Job {
    /// Lacks only the launcher and what follows it.
    pub command: Command,
}

pub struct Outcome {
    /// Both streams.
    pub output: String,
    /// Bytes, by link.
    pub carried: Vec<(String, u64)>,
}

impl Job {
    pub fn new(host: &Host, programs: &Path, scratch: &Path) -> Self {
        let mut command = host.command("timeout");
        command.args(["--kill-after=10", PATIENCE_S]).arg(programs.join("weftline"));
        command.args(["run", "--stats", "--report-dir"]).arg(scratch).arg("--");
        command.current_dir(scratch).env("TMPDIR", scratch).stdin(Stdio::null());
        Self { command }
    }

    pub fn run(mut self) -> Result<Outcome> {
        let ended = self.command.output()?;
        let output = String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into_owned();
        ensure!(ended.status.success(), "{:?} failed ({}):\n{output}", self.command, ended.status);
        let carried = output.lines().filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            ["weftline:", link, "carried", bytes, ..] => Some((link.to_owned(), bytes.parse().ok()?)),
            _ => None,
        });
        Ok(Outcome { carried: carried.collect(), output })
    }
}
