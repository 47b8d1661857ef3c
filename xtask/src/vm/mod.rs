//! Tests the verbs link on the kernel's real RDMA stack, in a guest with two Soft-RoCE devices.

mod guest;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;

use crate::shell;

/// Each has a function in `suites.sh`, and needs what Cargo builds from these arguments.
const SUITES: &[(&str, &[&str])] = &[
    ("link", &["test --no-run -p weftline-link --lib"]),
    ("cache", &["test --no-run -p weftline-mem --lib"]),
    ("selftest", &[COMMAND]),
    ("memlock", &[COMMAND]),
    ("bench", &[COMMAND]),
    ("removal", &["test --no-run -p weftline-cli -p weftline --test rdma_removal"]),
];
const COMMAND: &str = "build -p weftline-cli";

#[derive(clap::Args)]
pub struct Args {
    /// The suites to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(SUITES.iter().map(|(name, _)| name)))]
    suites: Vec<String>,
    /// Build for those suites, but run this bash command in their place
    #[arg(long, value_name = "COMMAND")]
    run: Option<String>,
    /// The Cargo profile to build with
    #[arg(long, default_value = "quick")]
    profile: String,
    /// Build, and boot nothing
    #[arg(long)]
    build_only: bool,
    /// Give up on the guest after this long
    #[arg(long, default_value_t = 900)]
    seconds: u32,
}

/// Runs Cargo, and links each program that it made into `programs`. A test's name gains `-tests`.
pub fn build(arguments: &str, profile: &str, programs: &Path) -> Result<()> {
    let mut cargo = shell::cargo();
    cargo.args(arguments.split(' ')).args(["--profile", profile, "--message-format=json-render-diagnostics"]);
    let output = cargo.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "cargo {arguments} failed");
    for message in serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>() {
        let message = message?;
        if let (Some(file), Some(name)) = (message["executable"].as_str(), message["target"]["name"].as_str())
        {
            let link = programs.join(if message["profile"]["test"] == true {
                format!("{name}-tests")
            } else {
                name.into()
            });
            let _ = fs::remove_file(&link);
            std::os::unix::fs::symlink(file, link)?;
        }
    }
    Ok(())
}

pub fn target_folder() -> Result<PathBuf> {
    // This program is TARGET/PROFILE/xtask.
    Ok(std::env::current_exe()?.ancestors().nth(2).context("xtask is not in a target folder")?.into())
}

pub fn run(args: &Args) -> Result<()> {
    let target = target_folder()?;
    let programs = target.join("rdma-programs");
    fs::create_dir_all(&programs)?;
    let is_chosen = |name: &str| args.suites.is_empty() || args.suites.iter().any(|chosen| chosen == name);
    let suites: Vec<_> = SUITES.iter().filter(|(name, _)| is_chosen(name)).collect();
    for arguments in suites.iter().flat_map(|(_, builds)| *builds) {
        build(arguments, &args.profile, &programs)?;
    }
    if args.build_only {
        return Ok(());
    }
    if is_chosen("link") && args.run.is_none() {
        let mut layouts = Command::new(programs.join("weftline_link-tests"));
        shell::run(layouts.args(["--quiet", "--ignored", "verbs::ib::layout"]))?;
    }
    let every_suite = || {
        suites.iter().map(|(name, _)| format!("echo \"== {name} (at $SECONDS s)\"\nsuite_{name}\n")).collect()
    };
    let path = programs.to_str().context("the target folder's name is not UTF-8")?.replace('\'', r"'\''");
    let script = format!(
        "PATH='{path}':$PATH\n{}{}",
        include_str!("suites.sh"),
        args.run.clone().unwrap_or_else(every_suite)
    );
    guest::run(&script, &target, args.seconds)
}
