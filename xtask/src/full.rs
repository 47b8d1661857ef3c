//! Runs every slow suite to its full length.

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;

use crate::shell;

const FULL_LENGTH: [(&str, &str); 2] = [("WEFTLINE_TEST_FULL", "1"), ("WEFTLINE_TEST_SEEDS", "0..100000")];
const ALONE: &str = "--test-threads=1";
const LOUD: &str = "--nocapture";

/// Each suite's name and its arguments to Cargo.
const SUITES: &[(&str, &[&str])] = &[
    (
        "tests",
        &[
            "test",
            "--workspace",
            "--profile",
            "quick",
            "--",
            "--skip",
            "figures::",
            "--skip",
            "bandwidth::",
            "--skip",
            "every_seed",
        ],
    ),
    (
        "failover",
        &["test", "--workspace", "--profile=quick", "--test=faults", "--", "figures::", ALONE, LOUD],
    ),
    ("nccl", &["test", "--workspace", "--profile=quick", "--test=proxy", "--", "bandwidth::", LOUD]),
    ("simulator", &["test", "--workspace", "--profile=quick", "--test=sim", "--", LOUD]),
    ("mpi", &["xtask", "mpi"]),
    ("roce", &["xtask", "vm-test"]),
    ("iwarp", &["xtask", "vm-test", "--driver=siw"]),
    ("packages", &["xtask", "package", "--check"]),
    ("wine", &["xtask", "wine"]),
    ("fuzz", &["xtask", "fuzz"]),
    ("soak", &["xtask", "soak"]),
];

#[derive(clap::Args)]
pub struct Args {
    /// The suites to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(SUITES.iter().map(|(name, _)| name)))]
    suites: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut failed = Vec::new();
    for &(name, arguments) in SUITES {
        if args.suites.is_empty() || args.suites.iter().any(|chosen| chosen == name) {
            eprintln!("== {name}");
            if let Err(error) = shell::run(shell::cargo().args(arguments).envs(FULL_LENGTH)) {
                eprintln!("{error:#}");
                failed.push(name);
            }
        }
    }
    ensure!(failed.is_empty(), "these suites failed: {}", failed.join(", "));
    Ok(())
}
