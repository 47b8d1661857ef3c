//! Tests the verbs link on the kernel's real RDMA stack, in a guest with two Soft-RoCE or Soft-iWARP devices.

mod guest;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;

use crate::compare::Flavour;
use crate::mpi::{self, Mpi};
use crate::shell;

#[derive(Clone, Copy, PartialEq)]
enum Need {
    UnitTests,
    RemovalTest,
    NcclHarness,
    /// The command and the provider.
    Programs,
    ProviderTests,
    MpiTest,
    UcxLoop,
}

/// Each has a function in `suites.sh`. They run in this order.
const SUITES: &[(&str, &[Need])] = &[
    ("link", &[Need::UnitTests]),
    ("cache", &[Need::UnitTests]),
    ("selftest", &[Need::Programs]),
    ("cluster", &[Need::Programs]),
    ("host", &[Need::Programs]),
    ("ofi", &[Need::UnitTests, Need::Programs]),
    ("memlock", &[Need::Programs]),
    ("bench", &[Need::Programs]),
    ("calls", &[Need::UnitTests]),
    ("provider", &[Need::Programs, Need::ProviderTests]),
    ("mpi", &[Need::Programs, Need::MpiTest]),
    ("nccl", &[Need::NcclHarness]),
    ("figures", &[Need::Programs]),
    ("ucx", &[Need::UcxLoop]),
    ("removal", &[Need::RemovalTest, Need::Programs, Need::MpiTest]),
];
/// These check nothing of ours, so they run only when named.
const MEASURES: [&str; 2] = ["figures", "ucx"];

#[derive(clap::Args)]
pub struct Args {
    /// The suites to run [default: all but figures and ucx]
    #[arg(value_parser = PossibleValuesParser::new(SUITES.iter().map(|(name, _)| name)))]
    suites: Vec<String>,
    /// The kernel's driver: Soft-RoCE, or Soft-iWARP, which takes some minutes to build the first time
    #[arg(long, default_value = "rxe", value_parser = ["rxe", "siw"])]
    driver: String,
    /// Build for those suites, but run this bash command in their place
    #[arg(long, value_name = "COMMAND")]
    run: Option<String>,
    /// The Cargo profile of the command and the provider. Tests are built as by `cargo test`
    #[arg(long, default_value = "quick")]
    profile: String,
    /// Test this `weftline` and its provider, and do not build them
    #[arg(long, value_name = "FILE", conflicts_with_all = ["profile", "no_build"])]
    weftline: Option<PathBuf>,
    /// Build and fetch the guest's kernel, and boot nothing
    #[arg(long, conflicts_with = "no_build")]
    build_only: bool,
    /// Boot with what was last built
    #[arg(long)]
    no_build: bool,
    /// Give up on the guest after this long
    #[arg(long, default_value_t = 900)]
    seconds: u32,
}

/// Runs Cargo, and links each program that it made into `programs`. A test's name gains `-tests`.
pub fn build(arguments: &str, profile: &str, programs: &Path) -> Result<()> {
    let mut cargo = shell::cargo();
    cargo.args(arguments.split(' ')).args(["--profile", profile, "--message-format=json-render-diagnostics"]);
    let messages = shell::output(&mut cargo)?;
    for message in serde_json::Deserializer::from_str(&messages).into_iter::<serde_json::Value>() {
        let message = message?;
        let is_test = message["profile"]["test"] == true;
        if let (Some(file), Some(name)) = (message["executable"].as_str(), message["target"]["name"].as_str())
            && is_test == arguments.starts_with("test")
        {
            let link = programs.join(if is_test { format!("{name}-tests") } else { name.into() });
            let _ = fs::remove_file(&link);
            std::os::unix::fs::symlink(file, link)?;
        }
    }
    Ok(())
}

impl Need {
    fn meet(self, Args { profile, weftline, .. }: &Args, programs: &Path) -> Result<()> {
        // With the whole workspace's features, so that CI's other steps have built most of it.
        match self {
            Self::UnitTests => build("test --no-run --workspace --lib", "test", programs),
            Self::RemovalTest => build("test --no-run --workspace --test rdma_removal", "test", programs),
            Self::NcclHarness => build("test --no-run --workspace --test proxy", "test", programs),
            Self::Programs => match weftline {
                Some(file) => {
                    let file = fs::canonicalize(file).with_context(|| format!("no {}", file.display()))?;
                    Ok(std::os::unix::fs::symlink(file, programs.join("weftline"))?)
                }
                None if profile == "dev" => build("build --workspace", profile, programs),
                None => build("build", profile, programs),
            },
            Self::ProviderTests => mpi::build_provider_tests(programs).map(drop),
            Self::MpiTest => Mpi::OpenMpi4.build("mpi_test", programs).map(drop),
            // Debian's UCX cannot connect on Soft-RoCE.
            Self::UcxLoop => {
                Flavour::OpenMpi.install()?;
                let mut cc = std::process::Command::new("cc");
                cc.args(["-O2", "-Wall", "-Werror", "-o"]).arg(programs.join("ucx_loop"));
                cc.arg(shell::root().join("xtask/src/vm/ucx_loop.c")).args(Flavour::OpenMpi.compiler_flags());
                shell::run(cc.arg("-lucp"))
            }
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let target = shell::target_folder()?;
    let programs = target.join("rdma-programs");
    if !args.no_build && programs.exists() {
        fs::remove_dir_all(&programs)?;
    }
    fs::create_dir_all(&programs)?;
    let is_chosen = |name: &str| match &args.suites[..] {
        [] => !MEASURES.contains(&name),
        named => named.iter().any(|chosen| chosen == name),
    };
    let suites: Vec<_> = SUITES.iter().filter(|(name, _)| is_chosen(name)).collect();
    for need in [
        Need::UnitTests,
        Need::RemovalTest,
        Need::NcclHarness,
        Need::Programs,
        Need::ProviderTests,
        Need::MpiTest,
        Need::UcxLoop,
    ] {
        if !args.no_build && suites.iter().any(|(_, needs)| needs.contains(&need)) {
            need.meet(args, &programs)?;
        }
    }
    let kernel = guest::kernel(&target)?;
    if args.driver == "siw" {
        guest::add_soft_iwarp(&kernel, &target)?;
    }
    if args.build_only {
        return Ok(());
    }
    let every_suite = || {
        suites.iter().map(|(name, _)| format!("echo \"== {name} (at $SECONDS s)\"\nsuite_{name}\n")).collect()
    };
    let path = programs.to_str().context("the target folder's name is not UTF-8")?.replace('\'', r"'\''");
    let script = format!(
        "PATH='{path}':$PATH\n{}{}",
        fs::read_to_string(shell::root().join("xtask/src/vm/suites.sh"))?,
        args.run.clone().unwrap_or_else(every_suite)
    );
    guest::run(&kernel, &args.driver, &script, &target, args.seconds)
}
