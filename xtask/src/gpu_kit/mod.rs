//! `cargo xtask gpu-kit`: one folder that tests and measures Weftline on a machine with a GPU and no Rust.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::{shell, vm};

const MOST_BYTES: u64 = 50 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Cargo's profile for the benchmarks
    #[arg(long, default_value = "release")]
    profile: String,
    /// The folder to fill [default: gpu-kit in Cargo's target folder]
    #[arg(long)]
    out: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let kit =
        args.out.clone().map_or_else(|| shell::target_folder().map(|target| target.join("gpu-kit")), Ok)?;
    let programs = tempfile::tempdir()?;
    vm::build("test --no-run --workspace --test device --test gpu", "test", programs.path())?;
    vm::build("build --workspace --bin weftline", &args.profile, programs.path())?;

    fs::create_dir_all(&kit)?;
    let mut bytes = 0;
    for program in fs::read_dir(&programs)? {
        let program = program?;
        let copy = kit.join(program.file_name());
        shell::run(Command::new("strip").arg(program.path()).arg("-o").arg(&copy))?;
        bytes += copy.metadata()?.len();
    }
    ensure!(bytes < MOST_BYTES, "the kit has {bytes} bytes, and must stay under {MOST_BYTES}");
    fs::write(kit.join("gloo.py"), include_str!("gloo.py"))?;
    fs::write(kit.join("run"), include_str!("run.sh"))?;
    fs::set_permissions(kit.join("run"), fs::Permissions::from_mode(0o755))?;
    println!("Copy {} ({} MiB) to a machine with a GPU, and start ./run in it.", kit.display(), bytes >> 20);
    Ok(())
}
