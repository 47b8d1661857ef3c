//! Runs every slow suite to its full length.

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;

use crate::shell;

/// Each suite's name and its arguments to Cargo.
const SUITES: &[(&str, &[&str])] = &[
    ("tests", &["test", "--workspace", "--profile", "quick", "--", "--include-ignored"]),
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
            if let Err(error) = shell::run(shell::cargo().args(arguments)) {
                eprintln!("{error:#}");
                failed.push(name);
            }
        }
    }
    ensure!(failed.is_empty(), "these suites failed: {}", failed.join(", "));
    Ok(())
}
