//! `weftline run` with no options, which must leave a correct job correct, and groups under each launcher.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use weftline_testkit::Network;

use super::job::Job;
use super::{Case, Mpi, Workshop};
use crate::shell;

/// Suspends and resumes a launcher that notes both. The argument is `weftline`.
const SUSPEND: &str = r#"await() { until "$@"; do sleep 0.02; done; }
"$1" run --no-check -- sh -c 'trap "touch stopped" TSTP; trap "test -e stopped; exit" CONT; touch ready
    for _ in $(seq 1500); do sleep 0.02; done; exit 1' &
await test -e ready
kill -TSTP $!; await test -e stopped; await grep -q '^State.*stopped' /proc/$!/status
kill -CONT $!; wait $!"#;

pub fn cases() -> Vec<Case> {
    let case =
        |mpi: Mpi| Case::new(format!("launch {}", mpi.name()), true, move |workshop| defaults(mpi, workshop));
    let group = |mpi: Mpi| {
        Case::new(format!("launch a group {}", mpi.name()), true, move |workshop| group(mpi, workshop))
    };
    Mpi::EACH
        .map(case)
        .into_iter()
        .chain(Mpi::EACH.map(group))
        .chain([Case::new("launch suspend".into(), true, suspend)])
        .collect()
}

fn defaults(mpi: Mpi, workshop: &Workshop) -> Result<String> {
    let (host, scratch) = (Network::new().host(), tempfile::tempdir()?);
    let mut job = Job::with_options(&host, &workshop.programs, scratch.path(), &[]);
    if mpi.is_mpich() {
        job.command.env("OWN_VARIABLE", "kept");
    } else {
        fs::create_dir(scratch.path().join(".openmpi"))?;
        fs::write(scratch.path().join(".openmpi/mca-params.conf"), "mca_base_env_list=OWN_VARIABLE=kept\n")?;
    }
    job.command.args(mpi.launcher(2)?).args(mpi.on_this_host());
    job.command.arg(mpi.build("launch", workshop.compiled.path())?);
    let outcome = job.run()?;
    ensure!(outcome.output.contains("endpoints via ucx"), "{}", outcome.output);
    Ok(format!("{} passed", outcome.passed()?))
}

fn group(mpi: Mpi, workshop: &Workshop) -> Result<String> {
    let (host, scratch) = (Network::new().host(), tempfile::tempdir()?);
    let mut job = Job::plain(&host, scratch.path());
    job.command.args(mpi.launcher(3)?).args(mpi.on_this_host()).arg(workshop.programs.join("weftline"));
    job.command.args(["bench", "all-reduce", "all-to-all", "--size", "96,3M", "--time", "10ms", "--json"]);
    let output = job.run()?.output;
    ensure!(output.matches(r#""ranks": 3"#).count() == 4, "{output}");
    Ok("3 ranks met".into())
}

fn suspend(workshop: &Workshop) -> Result<String> {
    let scratch = tempfile::tempdir()?;
    let mut command = Command::new("timeout");
    command.args(["30", "sh", "-ec", SUSPEND, "sh"]).arg(workshop.programs.join("weftline"));
    shell::run(command.current_dir(&scratch))?;
    Ok("stopped and continued".into())
}
