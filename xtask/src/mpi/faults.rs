//! Breaks the links between two hosts in the middle of a job, which must carry on and lose nothing.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use weftline_testkit::{Fault, Rig};

use super::job::{Job, Via};
use super::{Case, Mpi, Workshop, two_hosts};

const RANKS: usize = 2;
/// A round under way when a fault strikes may be all but over, so the one after it must end too.
const ROUNDS: u64 = 2;
const CUTS: usize = 1000;
/// How long every rail stays broken.
const BLACKOUT: Duration = Duration::from_millis(300);

pub fn cases() -> Vec<Case> {
    let case = |(mpi, via): (Mpi, Via), what, is_short, strike: Strike| {
        let name = format!("{} {} {what} {RANKS}-ranks two-hosts", mpi.name(), via.name());
        Case::new(name, is_short, move |workshop| run(mpi, via, workshop, strike))
    };
    let faults = Mpi::all().map(|way| case(way, "faults", way.0 == Mpi::OpenMpi4, every_fault));
    faults.chain([case((Mpi::OpenMpi5, Via::Ucx), "cuts", false, many_cuts)]).collect()
}

/// Is given what waits for the job to go on.
type Strike = fn(&Rig, &dyn Fn() -> Result<()>) -> Result<()>;

fn run(mpi: Mpi, via: Via, workshop: &Workshop, strike: Strike) -> Result<String> {
    let (rig, scratch) = (Rig::new(), tempfile::tempdir()?);
    let mut job = Job::new(&rig.left, &workshop.programs, scratch.path(), via);
    // The launcher has a cable of its own, since it survives no fault.
    job.command
        .env("WEFTLINE_INTERFACES", "rail0,rail1")
        .env("WEFTLINE_STATS", "1")
        .args(mpi.launcher(RANKS)?);
    job.command.args(two_hosts::join(mpi, &rig.left, &rig.right, RANKS, scratch.path())?);
    job.command.arg(mpi.build("mpi_test", workshop.compiled.path())?).arg("endure");

    let (struck, outcome) = std::thread::scope(|scope| {
        let running = scope.spawn(|| job.run());
        let struck = strike(&rig, &|| more_rounds(scratch.path(), || running.is_finished()));
        let stopped = fs::write(scratch.path().join("stop"), "");
        (struck.and(stopped.map_err(Into::into)), running.join().expect("the job's thread"))
    });
    let outcome = outcome?;
    struck.with_context(|| outcome.output.clone())?;
    let counts = outcome.output.split_whitespace().filter_map(|word| word.strip_prefix("failovers="));
    let failovers: u64 = counts.map(str::parse::<u64>).sum::<Result<_, _>>()?;
    ensure!(failovers > 0, "the faults never hit the job:\n{}", outcome.output);
    Ok(format!("{failovers} failovers; {}", outcome.expect_traffic(&["tcp"], outcome.passed()?)?))
}

fn many_cuts(rig: &Rig, more_rounds: &dyn Fn() -> Result<()>) -> Result<()> {
    more_rounds()?;
    let mut cuts = 0;
    for turn in 0..CUTS {
        cuts += (0..Rig::RAILS).map(|rail| rig.cut(rail)).sum::<usize>();
        if cuts >= CUTS {
            break;
        } else if turn % 10 == 0 {
            more_rounds()?;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    ensure!(cuts >= CUTS, "only {cuts} connections were there to be cut");
    more_rounds()
}

fn every_fault(rig: &Rig, more_rounds: &dyn Fn() -> Result<()>) -> Result<()> {
    more_rounds()?;
    for fault in [Fault::Down, Fault::Reset, Fault::Drop] {
        for rail in 0..Rig::RAILS {
            rig.strike(rail, fault);
            more_rounds().with_context(|| format!("with {fault:?} on rail {rail}"))?;
            rig.heal(rail);
        }
    }
    for fault in [Fault::Reset, Fault::Down, Fault::Loss(1), Fault::Loss(10)] {
        (0..Rig::RAILS).for_each(|rail| rig.strike(rail, fault));
        match fault {
            Fault::Loss(_) => more_rounds().with_context(|| format!("with {fault:?} on every rail"))?,
            _ => std::thread::sleep(BLACKOUT),
        }
        (0..Rig::RAILS).for_each(|rail| rig.heal(rail));
        more_rounds().with_context(|| format!("after {fault:?} on every rail"))?;
    }
    Ok(())
}

/// The program adds a byte to a file for each round. A job that is stuck ends by its own timeout.
fn more_rounds(scratch: &Path, has_ended: impl Fn() -> bool) -> Result<()> {
    let rounds = || fs::metadata(scratch.join("rounds")).map_or(0, |file| file.len());
    let goal = rounds() + ROUNDS;
    while rounds() < goal {
        ensure!(!has_ended(), "the job ended early");
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}
