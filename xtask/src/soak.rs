//! Runs the soak test, of which `cargo test` runs a few rounds, for as long as is asked.

use std::time::Duration;

use anyhow::Result;

use crate::shell;

#[derive(clap::Args)]
pub struct Args {
    /// How long to run
    #[arg(long, default_value = "20min", value_parser = humantime::parse_duration)]
    time: Duration,
}

pub fn run(args: &Args) -> Result<()> {
    let mut cargo = shell::cargo();
    cargo.args(["test", "--workspace", "--profile", "quick", "--test", "api", "--", "--nocapture", "soak::"]);
    shell::run(cargo.env("WEFTLINE_TEST_SOAK_SECONDS", args.time.as_secs().to_string()))
}
