//! `cargo xtask instructions`: counts what one 8-byte message costs in each API, and checks the gates.
//!
//! Both ends are in one thread, and the count includes the loop that drives them and checks the bytes.

mod callgrind;
mod gates;
mod mpi;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use weftline_testkit::Network;

use self::callgrind::Counts;
use self::gates::{Api, Case, Gate, Situation};
use crate::package::Toolchain;
use crate::shell;

#[derive(clap::Args)]
pub struct Args {
    /// The APIs to count [default: all]. A case that their gates refer to is counted too
    #[arg(long, value_enum, value_delimiter = ',')]
    api: Vec<Api>,
    /// The situations to count them in [default: all]
    #[arg(long, value_enum, value_delimiter = ',')]
    situation: Vec<Situation>,
    /// The Cargo profile that Weftline is built with. The gates are for release
    #[arg(long, default_value = "release", value_parser = ["quick", "release"])]
    profile: String,
    /// Keep each case's profile in this folder, as API.SITUATION, for callgrind_annotate
    #[arg(long, value_name = "FOLDER")]
    keep: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let programs = build(&args.profile)?;
    if let Some(folder) = &args.keep {
        fs::create_dir_all(folder)?;
    }
    println!(
        "{:<14} {:<12} {:>12} {:>7} {:>13} {:>12} {:>8}",
        "API", "situation", "instructions", "gate", "system calls", "allocations", "locked"
    );
    let (mut counted, mut missed) = (BTreeMap::new(), 0);
    for case in cases(args) {
        let (api, situation) = (name(case.api), name(case.situation));
        let counts = count(case, &programs, args.keep.as_deref())
            .with_context(|| format!("cannot count {api} {situation}"))?;
        counted.insert(case, counts.each());
        let most = match case.gate() {
            Gate::Fixed(most) => most,
            Gate::Times(factor, other) => factor * counted[&other],
        };
        let misses = gates::misses(&counts, most);
        let mut verdict =
            if misses.is_empty() { "met".into() } else { format!("missed: {}", misses.join(", ")) };
        missed += usize::from(!misses.is_empty());
        for (name, count) in &counts.system_calls {
            verdict += &format!("; {count} {name}");
        }
        let Counts { allocations, locked, .. } = counts;
        let system_calls: u64 = counts.system_calls.values().sum();
        println!(
            "{api:<14} {situation:<12} {:>12.1} {most:>7.1} {system_calls:>13} {allocations:>12} {locked:>8}  {verdict}",
            counts.each()
        );
    }
    println!("Instructions are for one message. The other counts are for a whole round, and must be 0.");
    ensure!(missed == 0, "{missed} of {} cases missed a gate", counted.len());
    if args.api.is_empty() && args.situation.is_empty() {
        mpi::check(&programs)?;
    }
    Ok(())
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().into()
}

/// Those that were asked for and those that their gates refer to, which come before them.
fn cases(args: &Args) -> BTreeSet<Case> {
    let apis = if args.api.is_empty() { Api::value_variants() } else { &args.api };
    let situations = if args.situation.is_empty() { Situation::value_variants() } else { &args.situation };
    let mut cases = BTreeSet::new();
    for &api in apis {
        for &situation in situations {
            let mut case = Case { api, situation };
            cases.insert(case);
            while let Gate::Times(_, other) = case.gate() {
                case = other;
                cases.insert(case);
            }
        }
    }
    cases
}

/// Builds the library as it is packaged, and the loops beside it. Returns their folder.
fn build(profile: &str) -> Result<PathBuf> {
    let toolchain = Toolchain::install(profile)?;
    shell::run(toolchain.cargo_build().args(["-p", "weftline-rust-loops", "--lib", "--bins"]))?;
    let folder = toolchain.folder();
    let compiler = |program: &str| {
        let mut cc = Command::new("cc");
        cc.args(["-O2", "-g", "-Wall", "-Werror", "-o"]).arg(folder.join(program));
        cc.arg(shell::root().join(format!("xtask/src/instructions/{program}.c")));
        cc
    };
    shell::run(shell::link_weftline(&mut compiler("c_loops"), &folder))?;
    shell::run(compiler("provider_loop").arg("-lfabric"))?;
    fs::create_dir_all(folder.join("idle_device"))?;
    let mut device = Command::new("cc");
    device
        .args(["-O2", "-std=gnu2x", "-shared", "-fPIC", "-o"])
        .arg(folder.join("idle_device/libibverbs.so.1"));
    shell::run(device.arg(shell::root().join("xtask/src/instructions/idle_device.c")))?;
    Ok(folder)
}

fn count(case: Case, programs: &Path, keep: Option<&Path>) -> Result<Counts> {
    let (program, calls) = match case.api {
        Api::CBlocking => ("c_loops", Some("blocking")),
        Api::CPosted => ("c_loops", Some("posted")),
        Api::RustBlocking => ("rust_loops", Some("blocking")),
        Api::RustPosted => ("rust_loops", Some("posted")),
        Api::Raw => ("rust_loops", Some("raw")),
        Api::Futures => ("rust_loops", Some("futures")),
        Api::Provider => ("provider_loop", None),
    };
    let host = Network::new().host();
    let mut command = host.command("env");
    command.args(callgrind::LAUNCHER.split_whitespace());
    let is_verbs = case.situation == Situation::Verbs;
    command.arg(programs.join(program)).args(calls).arg(name(if is_verbs {
        Situation::Plain
    } else {
        case.situation
    }));
    for (variable, _) in std::env::vars_os() {
        if variable.to_string_lossy().starts_with("WEFTLINE_") {
            command.env_remove(variable);
        }
    }
    // Cargo puts its own folder here, which may hold a library that is not optimised.
    command.env_remove("LD_LIBRARY_PATH");
    command
        .env("WEFTLINE_SITE_FILE", "none")
        .env("WEFTLINE_TEST_SLOWDOWN", callgrind::SLOWDOWN)
        .env("FI_PROVIDER", "weftline")
        .env("FI_PROVIDER_PATH", programs);
    if is_verbs {
        command.env("WEFTLINE_LINKS", "verbs").env("WEFTLINE_VERBS", programs.join("idle_device"));
    }
    let file = keep.map(|folder| folder.join(format!("{}.{}", name(case.api), name(case.situation))));
    callgrind::count(&mut command, file.as_deref())
}
