//! Runs the fuzz targets under libFuzzer. A target is a test in a module named `fuzz`.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::shell;

const PACKAGES: [&str; 4] = ["--package", "weftline-link", "--package", "weftline-proto"];
/// What `cargo bolero` would pass, less the sanitizers, which need a nightly compiler.
const RUSTFLAGS: &str = "--cfg fuzzing --cfg fuzzing_libfuzzer -Cdebug-assertions -Coverflow-checks \
    -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";

#[derive(clap::Args)]
pub struct Args {
    /// The targets to run [default: all]
    targets: Vec<String>,
    /// How long to run each
    #[arg(long, default_value = "5min", value_parser = humantime::parse_duration)]
    time: Duration,
}

/// Builds the targets, and returns each one's name, its program, and its test's name there.
fn build() -> Result<Vec<(String, PathBuf, String)>> {
    let mut cargo = shell::cargo();
    cargo
        .args(["test", "--lib", "--no-run", "--profile", "quick", "--target-dir", "target/fuzz"])
        .args(PACKAGES);
    // Naming the target keeps the flags from build scripts, which have no fuzzer to link to.
    cargo.args(["--target", "host-tuple", "--message-format", "json-render-diagnostics"]);
    let messages = shell::output(cargo.env("RUSTFLAGS", RUSTFLAGS))?;
    let mut targets = Vec::new();
    for message in messages.lines().flat_map(serde_json::from_str::<serde_json::Value>) {
        let Some(program) = message["executable"].as_str() else { continue };
        for line in shell::output(Command::new(program).args(["--list", "fuzz::"]))?.lines() {
            if let Some((test, (_, name))) =
                line.strip_suffix(": test").and_then(|test| Some(test).zip(test.split_once("fuzz::")))
            {
                targets.push((name.into(), program.into(), test.into()));
            }
        }
    }
    Ok(targets)
}

pub fn run(args: &Args) -> Result<()> {
    let mut targets = build()?;
    let names: Vec<_> = targets.iter().map(|(name, ..)| name.clone()).collect();
    ensure!(!names.is_empty(), "no fuzz target was found");
    for chosen in &args.targets {
        ensure!(names.contains(chosen), "no target is named {chosen:?}; there are {}", names.join(", "));
    }
    targets.retain(|(name, ..)| args.targets.is_empty() || args.targets.contains(name));

    let mut failed = Vec::new();
    for (name, program, test) in targets {
        eprintln!("== {name}");
        // The corpus lasts from run to run, and an input that fails is saved beside it.
        let directory = shell::root().join("target/fuzz/work").join(&name);
        std::fs::create_dir_all(directory.join("corpus"))?;
        let seconds = args.time.as_secs().max(1);
        let options =
            format!("corpus -max_total_time={seconds} -timeout=30 -verbosity=0 -print_final_stats=1");
        let mut fuzzer = Command::new(program);
        fuzzer.args([&test, "--exact", "--nocapture", "--quiet"]).env("BOLERO_LIBFUZZER_ARGS", options);
        if shell::run(fuzzer.current_dir(&directory)).is_err() {
            failed.push(format!("{name} (its input is in {})", directory.display()));
        }
    }
    ensure!(failed.is_empty(), "these targets failed: {}", failed.join(", "));
    Ok(())
}
