//! Runs MPI programs through `weftline run`, and checks from its counters which links carried them.

mod job;
mod libraries;
mod two_hosts;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use job::Job;
pub use libraries::Mpi;
use weftline_testkit::Network;

use crate::shell;

#[derive(clap::Args)]
pub struct Args {
    /// Run only the few cases that CI runs
    #[arg(long)]
    short: bool,
    /// Run only the cases whose names contain each of these words, as in `mpich,tcp`
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// The Cargo profile that Weftline is built with
    #[arg(long, default_value = "quick", value_parser = ["release", "quick"])]
    profile: String,
}

#[derive(Clone, Copy)]
enum Program {
    /// `mpi_test.c`, with its argument.
    Ours(&'static str),
    Hpcc,
    NetPipe,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// One host, with only this link allowed.
    Link(&'static str),
    TwoHosts,
}

struct Case {
    mpi: Mpi,
    program: Program,
    ranks: usize,
    place: Place,
}

fn cases(short: bool) -> Vec<Case> {
    use {Mpi::*, Place::*, Program::*};
    let case = |mpi, program, ranks, place| Case { mpi, program, ranks, place };
    if short {
        return vec![
            case(OpenMpi4, Ours("single"), 4, Link("shm")),
            case(OpenMpi4, Ours("threads"), 2, Link("tcp")),
            case(OpenMpi4, Ours("single"), 4, TwoHosts),
            case(Mpich, Ours("threads"), 2, Link("shm")),
            case(Mpich, Ours("single"), 4, Link("tcp")),
        ];
    }
    let mut cases = Vec::new();
    for mpi in [OpenMpi4, OpenMpi5, Mpich] {
        for place in [Link("shm"), Link("tcp")] {
            for mode in ["single", "threads"] {
                cases.extend([2, 4, 8].map(|ranks| case(mpi, Ours(mode), ranks, place)));
            }
        }
        cases.push(case(mpi, Ours("single"), 4, TwoHosts));
    }
    for place in [Link("shm"), Link("tcp")] {
        cases.extend([case(OpenMpi4, Hpcc, 4, place), case(OpenMpi4, NetPipe, 2, place)]);
    }
    cases
}

pub fn run(args: &Args) -> Result<()> {
    let mut cases = cases(args.short);
    cases.retain(|case| args.only.iter().all(|word| case.name().contains(&word.trim().to_lowercase())));
    ensure!(!cases.is_empty(), "no case has all of {:?} in its name", args.only);
    shell::run(shell::cargo().args(["build", "--profile", &args.profile]))?;
    let xtask = std::env::current_exe()?;
    let programs =
        xtask.ancestors().nth(2).context("xtask runs from Cargo's target directory")?.join(&args.profile);

    let mut failed = Vec::new();
    for case in &cases {
        let started = Instant::now();
        match case.run(&programs) {
            Ok(carried) => println!("ok     {} ({carried}; {:.1?})", case.name(), started.elapsed()),
            Err(error) => {
                println!("FAILED {}: {error:#}", case.name());
                failed.push(case.name());
            }
        }
    }
    ensure!(failed.is_empty(), "these cases failed:\n{}", failed.join("\n"));
    Ok(())
}

impl Case {
    fn name(&self) -> String {
        let program = match self.program {
            Program::Ours(mode) => mode,
            Program::Hpcc => "hpcc",
            Program::NetPipe => "netpipe",
        };
        let place = match self.place {
            Place::Link(link) => link,
            Place::TwoHosts => "two-hosts",
        };
        format!("{} {program} {}-ranks {place}", self.mpi.name(), self.ranks)
    }

    /// Returns what each link carried, in words.
    fn run(&self, programs: &Path) -> Result<String> {
        let scratch = tempfile::tempdir()?;
        let network = Network::new();
        let (here, there) = (network.host(), network.host());
        let mut job = Job::new(&here, programs, scratch.path());
        job.command.args(self.mpi.launcher(self.ranks)?);
        let links = match self.place {
            Place::Link(link) => {
                job.command.env("WEFTLINE_LINKS", link).args(self.mpi.on_this_host());
                vec![link]
            }
            Place::TwoHosts => {
                job.command.args(two_hosts::join(self.mpi, &here, &there, self.ranks, scratch.path())?);
                vec!["shm", "tcp"]
            }
        };
        job.command.args(self.prepare(programs, scratch.path())?);

        let outcome = job.run()?;
        let least_bytes =
            self.judge(&outcome.output, scratch.path()).with_context(|| outcome.output.clone())?;
        let used: Vec<_> =
            outcome.carried.iter().map(|(link, _)| link).filter(|link| *link != "self").collect();
        ensure!(used == links, "the job used the links {used:?}, not {links:?}");
        let carried = outcome.carried.iter().filter(|(link, _)| link != "self");
        let bytes: u64 = carried.clone().map(|(_, bytes)| bytes).sum();
        ensure!(
            bytes >= least_bytes,
            "the links carried {bytes} bytes, but the job sent {least_bytes} or more"
        );
        Ok(carried
            .map(|(link, bytes)| format!("{link} {} MB", bytes / 1_000_000))
            .collect::<Vec<_>>()
            .join(", "))
    }

    /// Returns the program and its arguments.
    fn prepare(&self, programs: &Path, scratch: &Path) -> Result<Vec<PathBuf>> {
        Ok(match self.program {
            Program::Ours(mode) => vec![self.mpi.build_test(programs)?, mode.into()],
            Program::Hpcc => {
                let input = "/usr/share/doc/hpcc/examples/_hpccinf.txt";
                fs::copy(input, scratch.join("hpccinf.txt")).context("this needs Debian's hpcc")?;
                vec!["hpcc".into()]
            }
            Program::NetPipe => ["NPopenmpi", "-i", "-n", "10", "-u", "8388608"].map(Into::into).into(),
        })
    }

    /// Checks the program's own verdict, and returns a number of bytes that it must have sent.
    fn judge(&self, output: &str, scratch: &Path) -> Result<u64> {
        match self.program {
            Program::Ours(_) => {
                let sent = output.lines().find_map(|line| line.strip_prefix("passed "));
                Ok(sent.context("the program did not say that it passed")?.parse()?)
            }
            Program::Hpcc => {
                let report = fs::read_to_string(scratch.join("hpccoutf.txt"))?;
                ensure!(report.contains("\nSuccess=1\n") && !report.contains("FAILED"), "{report}");
                // Its ping-pong alone moves messages of this size.
                Ok(2_000_000)
            }
            Program::NetPipe => {
                ensure!(
                    output.contains("Integrity check passed") && !output.contains("failed"),
                    "NetPIPE failed"
                );
                Ok(8 << 20)
            }
        }
    }
}
