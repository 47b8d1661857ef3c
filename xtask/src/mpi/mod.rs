//! Runs libfabric, UCX and MPI programs through `weftline run`, and checks from its counters which links
//! carried them.

mod faults;
mod job;
mod launch;
mod libraries;
mod programs;
mod provider;
mod stuck;
mod tracing;
mod two_hosts;
mod ucp;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
pub use libraries::Mpi;
pub use provider::build_provider_tests;

use crate::shell;

#[derive(clap::Args)]
pub struct Args {
    /// Run only the cases that CI runs
    #[arg(long)]
    short: bool,
    /// Run only the cases whose names contain each of these words, as in `mpich,tcp`
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// The Cargo profile that Weftline is built with
    #[arg(long, default_value = "quick", value_parser = ["dev", "quick", "release"])]
    profile: String,
    /// Use the programs that an earlier run built
    #[arg(long)]
    no_build: bool,
}

/// Returns what it saw, in a few words.
type Run = dyn Fn(&Workshop) -> Result<String>;

struct Case {
    name: String,
    is_short: bool,
    run: Box<Run>,
}

impl Case {
    fn new(name: String, is_short: bool, run: impl Fn(&Workshop) -> Result<String> + 'static) -> Self {
        Self { name, is_short, run: Box::new(run) }
    }
}

/// Where the programs are.
struct Workshop {
    /// Holds `weftline` and its libraries.
    programs: PathBuf,
    /// Holds the C programs.
    compiled: tempfile::TempDir,
}

/// Compiles a C program into `folder`, unless it is there.
fn build_once(folder: &Path, name: &str, compiler: impl FnOnce() -> Result<Command>) -> Result<PathBuf> {
    let program = folder.join(name);
    if !program.exists() {
        shell::run(compiler()?.arg("-o").arg(&program))
            .context("this needs a C compiler, and Debian's libfabric-dev, libucx-dev, libopenmpi-dev and libmpich-dev")?;
    }
    Ok(program)
}

pub fn run(args: &Args) -> Result<()> {
    let mut cases: Vec<_> = [
        provider::cases(),
        ucp::cases(),
        launch::cases(),
        programs::cases(),
        faults::cases(),
        tracing::cases(),
        stuck::cases(),
    ]
    .into_iter()
    .flatten()
    .collect();
    cases.retain(|case| case.is_short || !args.short);
    cases.retain(|case| args.only.iter().all(|word| case.name.contains(&word.trim().to_lowercase())));
    ensure!(!cases.is_empty(), "no case has all of {:?} in its name", args.only);
    if !args.no_build {
        let everything = (args.profile == "dev").then_some("--workspace");
        shell::run(shell::cargo().args(["build", "--profile", &args.profile]).args(everything))?;
    }
    let target = shell::target_folder()?;
    let programs = target.join(if args.profile == "dev" { "debug" } else { &args.profile });
    let workshop = Workshop { programs, compiled: tempfile::tempdir_in(target)? };

    let mut failed = Vec::new();
    for Case { name, run, .. } in cases {
        let started = Instant::now();
        match run(&workshop) {
            Ok(seen) => println!("ok     {name} ({seen}; {:.1?})", started.elapsed()),
            Err(error) => {
                println!("FAILED {name}: {error:#}");
                failed.push(name);
            }
        }
    }
    ensure!(failed.is_empty(), "these cases failed:\n{}", failed.join("\n"));
    Ok(())
}
