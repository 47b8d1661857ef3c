//! Jobs on two hosts that hang or lag: what `weftline why` says while they live, and the report once they are killed.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use weftline_testkit::{Host, Network, PATIENCE};

use super::job::{Job, Via};
use super::{Case, Mpi, Workshop, two_hosts};
use crate::shell;

/// A mode of `stuck.c`, and what `why` and the report must say of it.
type Trouble = (&'static str, &'static [&'static str], &'static [&'static str]);

const CYCLE: &[&str] = &[
    "Rank 3 holds a message with tag 41 from rank 2, and waits for tag 42.",
    "Ranks 0, 1, 2 and 3 wait for each other in a cycle, on tag 42, for ",
];
const ABSENT: &[&str] = &["MPI_Allreduce waits for rank 2 on host there, which last called Weftline "];
const TROUBLES: [Trouble; 3] = [
    ("ring", CYCLE, CYCLE),
    ("coll", ABSENT, ABSENT),
    (
        "slow",
        &["at the pace of rank 2 on host there"],
        &["Rank 2 is the straggler", "received: MPI_Allreduce"],
    ),
];

pub fn cases() -> Vec<Case> {
    use {Mpi::*, Via::*};
    let short = [(OpenMpi4, Ucx, "ring"), (Mpich5, Libfabric, "coll")];
    let case = |(mpi, via): (Mpi, Via), trouble: Trouble| {
        let name = format!("stuck {} {} {}", mpi.name(), via.name(), trouble.0);
        Case::new(name, short.contains(&(mpi, via, trouble.0)), move |workshop| {
            run(workshop, mpi, via, trouble)
        })
    };
    Mpi::all().flat_map(|way| TROUBLES.map(|trouble| case(way, trouble))).collect()
}

/// Unpacked, since installing Debian's package would start a server.
fn promtool(workshop: &Workshop) -> Result<PathBuf> {
    let folder = workshop.programs.with_file_name("prometheus");
    let program = folder.join("usr/bin/promtool");
    if !program.exists() {
        std::fs::create_dir_all(&folder)?;
        let script = "apt-get -qq download promtool 2>/dev/null || apt-get -qq download prometheus; dpkg -x ./*.deb . && rm ./*.deb";
        shell::run(Command::new("sh").args(["-c", script]).current_dir(folder))?;
    }
    Ok(program)
}

fn ask(workshop: &Workshop, host: &Host, scratch: &Path, sentences: &[&str]) -> Result<()> {
    let weftline = |subcommand: &str| {
        shell::output(host.command(workshop.programs.join("weftline")).arg(subcommand).env("HOME", scratch))
    };
    let start = Instant::now();
    loop {
        let answer = weftline("why")?;
        if sentences.iter().all(|sentence| answer.contains(sentence)) && answer.contains("4 ranks on 2 hosts")
        {
            break;
        }
        ensure!(start.elapsed() < PATIENCE, "`why` says:\n{answer}");
    }
    let (metrics, file) = (weftline("metrics")?, scratch.join("metrics"));
    ensure!(
        metrics.contains(r#"rank="1""#) && metrics.contains(r#"link="tcp""#),
        "the metrics are:\n{metrics}"
    );
    std::fs::write(&file, metrics + "\n")?;
    shell::run(Command::new(promtool(workshop)?).args(["check", "metrics"]).stdin(File::open(file)?))
}

fn run(workshop: &Workshop, mpi: Mpi, via: Via, (mode, live, afterwards): Trouble) -> Result<String> {
    let (folder, network, weftline) =
        (tempfile::tempdir()?, Network::new(), workshop.programs.join("weftline"));
    let (scratch, here, there) = (folder.path(), network.host(), network.host());
    let mut command = Job::plain(&here, scratch).command;
    command.arg(&weftline).args(["trace", "--no-inject", "-o", "trace", "--"]).arg(&weftline);
    command.args(["run", "--via", via.name(), "--rank-per-node", "--stats", "--"]).args(mpi.launcher(4)?);
    command.args(two_hosts::join(mpi, &here, &there, 4, scratch)?);
    command.arg(mpi.build("stuck", workshop.compiled.path())?).arg(mode);
    let mut job = command.stdout(Stdio::piped()).stderr(File::create(scratch.join("errors"))?).spawn()?;

    let mut output = BufReader::new(job.stdout.take().context("it has a pipe")?);
    let has_started = output.by_ref().lines().map_while(Result::ok).any(|line| line == "started");
    let asked = if has_started {
        ask(workshop, &here, scratch, live)
    } else {
        Err(anyhow::anyhow!("it did not start"))
    };
    shell::run(Command::new("sh").args(["-c", &format!("kill {}", job.id())]))?;
    job.wait()?;
    let errors = std::fs::read_to_string(scratch.join("errors"))?;
    asked.with_context(|| errors.clone())?;

    ensure!(errors.contains("weftline: tcp carried "), "the killed job gave no --stats:\n{errors}");
    let report = shell::output(Command::new(&weftline).arg("report").arg(scratch.join("trace")))?;
    ensure!(afterwards.iter().all(|sentence| report.contains(sentence)), "the report is:\n{report}");
    Ok("why, metrics, --stats and the report".into())
}
