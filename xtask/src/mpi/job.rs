//! One job under `weftline run --stats`, on a host of its own.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use weftline_testkit::Host;

const PATIENCE_S: &str = "300";

#[derive(Clone, Copy, PartialEq)]
pub enum Via {
    Ucx,
    Libfabric,
}

impl Via {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ucx => "ucx",
            Self::Libfabric => "libfabric",
        }
    }
}

pub struct Job {
    /// Lacks only the launcher and what follows it.
    pub command: Command,
}

pub struct Outcome {
    /// Both streams.
    pub output: String,
    /// Bytes, by link.
    carried: Vec<(String, u64)>,
}

impl Job {
    pub fn new(host: &Host, programs: &Path, scratch: &Path, via: Via) -> Self {
        // Each rank is a node, so that under MPICH too the links carry every message.
        Self::with_options(host, programs, scratch, &["--via", via.name(), "--rank-per-node"])
    }

    pub fn with_options(host: &Host, programs: &Path, scratch: &Path, options: &[&str]) -> Self {
        let mut job = Self::plain(host, scratch);
        job.command.arg(programs.join("weftline")).arg("run").args(options);
        job.command.args(["--stats", "--report-dir"]).arg(scratch).arg("--");
        job
    }

    /// Without `weftline run`.
    pub fn plain(host: &Host, scratch: &Path) -> Self {
        let mut command = host.command("timeout");
        command.args(["--kill-after=10", PATIENCE_S]);
        command.current_dir(scratch).env("TMPDIR", scratch).env("HOME", scratch).stdin(Stdio::null());
        Self { command }
    }

    /// Gives the job the CUDA double, or else no GPU at all.
    pub fn use_gpu_doubles(&mut self, wanted: bool) {
        let cuda = if wanted { weftline_gpu_doubles::DIRECTORY } else { "no" };
        self.command.envs([("WEFTLINE_CUDA", cuda), ("WEFTLINE_HIP", "no"), ("WEFTLINE_GDRCOPY", "no")]);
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

impl Outcome {
    /// The number with which one of our programs says that it has passed.
    pub fn passed(&self) -> Result<u64> {
        let number = self.output.lines().find_map(|line| line.strip_prefix("passed "));
        Ok(number.context("the program did not say that it passed")?.parse()?)
    }

    /// Checks that exactly these links carried the job, and says how much each did.
    pub fn expect_traffic(&self, links: &[&str], least_bytes: u64) -> Result<String> {
        let carried = self.carried.iter().filter(|(link, _)| link != "self");
        let used: Vec<_> = carried.clone().map(|(link, _)| link).collect();
        ensure!(used == links, "the job used the links {used:?}, not {links:?}:\n{}", self.output);
        let bytes: u64 = carried.clone().map(|(_, bytes)| bytes).sum();
        ensure!(
            bytes >= least_bytes,
            "the links carried {bytes} bytes, but the job sent {least_bytes} or more"
        );
        let each: Vec<_> =
            carried.map(|(link, bytes)| format!("{link} {:.1} MB", *bytes as f64 / 1e6)).collect();
        Ok(each.join(", "))
    }
}
