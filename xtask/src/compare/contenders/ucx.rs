//! UCX's own `ucx_perftest`, on UCX, on Weftline or on the floor.

use std::fs;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::bare::Bare;
use super::peers::Flavour;
use super::{Case, Contender, PATIENCE, Process, Role, Sample, Setup, UCX, UCX_ON_WEFTLINE, sample};
use crate::compare::cases::PERFTEST;

/// Its default, and free because the comparison has a network namespace to itself.
const PORT: u16 = 13337;
const WINDOW: &str = "64";

/// What forces UCX onto these transports, and onto the hosts' interface.
pub fn variables(transports: &'static str, setup: &Setup) -> [(&'static str, &'static str); 2] {
    [
        ("UCX_TLS", transports),
        ("UCX_NET_DEVICES", if setup.hosts.are_two() { setup.hosts.interface() } else { "all" }),
    ]
}

/// The library under it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Under {
    /// With these transports.
    Ucx(&'static str),
    Weftline,
    Bare,
}

pub struct Ucx {
    under: Under,
    setup: Setup,
}

impl Ucx {
    pub fn new(under: Under, setup: &Setup) -> Self {
        Self { under, setup: setup.clone() }
    }

    fn name_and_role(&self) -> (&'static str, Role) {
        match self.under {
            Under::Ucx(_) => (UCX, Role::Peer),
            Under::Weftline => (UCX_ON_WEFTLINE, Role::Ours),
            Under::Bare => ("UCX + bare", Role::Baseline),
        }
    }

    fn perftest(&self, side: usize) -> Command {
        let (mut command, core) = (self.setup.hosts.command(side, "timeout"), self.setup.cores[side]);
        command.arg(PATIENCE.as_secs().to_string()).arg(Flavour::OpenMpi.root().join("bin/ucx_perftest"));
        command.args(["-c", &core.to_string(), "-p", &PORT.to_string()]);
        match self.under {
            Under::Bare => command.env("LD_PRELOAD", Bare::Spinning.library(&self.setup.programs)),
            Under::Ucx(transports) => command.envs(variables(transports, &self.setup)),
            Under::Weftline => command.env("LD_PRELOAD", self.setup.programs.join("libweftline_ucp.so")),
        };
        command
    }

    /// It takes a count and not a time, so this guesses one that lasts about a row's time.
    fn iterations(&self, case: &Case) -> u64 {
        let overhead_s = if self.setup.link == "shm" { 1e-7 } else { 5e-6 };
        let each_s = overhead_s + case.size as f64 / 5e9;
        (self.setup.time_per_row.as_secs_f64() / each_s).max(16.0) as u64
    }
}

impl Contender for Ucx {
    fn name(&self) -> &str {
        self.name_and_role().0
    }

    fn measure(&mut self, case: &Case) -> Result<Vec<Sample>> {
        // Each figure costs a start of half a second, too dear for every size.
        if (!case.is_headline() && case.link != PERFTEST)
            || (self.under == Under::Bare && case.size > Bare::MOST_ACTIVE_BYTES)
        {
            return Ok(Vec::new());
        }
        let megabytes = case.size as f64 / 1e6;
        let (test, column, scale) = match case.test.as_str() {
            "latency" => (vec!["tag_lat"], "50.0_percentile_lat", 1e3),
            "rate" => (vec!["tag_bw", "-O", WINDOW], "overall_mr", 1.0),
            "bandwidth" => (vec!["tag_bw", "-O", WINDOW], "overall_mr", megabytes),
            test if test.ends_with("_lat") => (vec![test], "50.0_percentile_lat", 1e3),
            test => (vec![test], "overall_mr", megabytes),
        };
        let mut server = Process::start(self.perftest(1).stdout(Stdio::null()))?;
        let listening = format!(":{PORT:04X} 00000000:0000 0A");
        let sockets = self.setup.hosts.proc_file(1, "net/tcp");
        server.wait_for(|| fs::read_to_string(&sockets).ok()?.find(&listening))?;

        let iterations = self.iterations(case);
        let mut client = self.perftest(0);
        client
            .args([self.setup.hosts.address(1), "-f", "-v", "-t"])
            .args(test)
            .args(["-s", &case.size.to_string()]);
        let output =
            client.args(["-n", &iterations.to_string(), "-w", &(iterations / 4).to_string()]).output()?;
        let table = String::from_utf8_lossy(&output.stdout);
        ensure!(output.status.success(), "ucx_perftest failed ({}): {table}", output.status);
        server.finish();
        let value = cell(&table, column).with_context(|| format!("no {column} in {table:?}"))?;
        let (name, role) = self.name_and_role();
        Ok(vec![sample(name, role, case, value * scale)])
    }
}

/// The last row's value under a heading.
fn cell(csv: &str, heading: &str) -> Option<f64> {
    let column = csv.lines().find_map(|line| line.split(',').position(|cell| cell == heading))?;
    csv.lines().last()?.split(',').nth(column)?.trim().parse().ok()
}
