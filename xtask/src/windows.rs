//! `cargo xtask windows`: Cargo for Windows, on Linux with MinGW.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell;

pub const TARGET: &str = "x86_64-pc-windows-gnu";

#[derive(clap::Args)]
pub struct Args {
    /// What Cargo is given, as in `build -p weftline-cli`. Wine runs what it runs
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<()> {
    shell::run(command("cargo")?.args(&args.arguments))
}

/// Where Cargo puts what it builds with a profile.
pub fn folder(profile: &str) -> Result<PathBuf> {
    Ok(shell::target_folder()?.join("windows").join(TARGET).join(if profile == "dev" {
        "debug"
    } else {
        profile
    }))
}

/// Cargo, or a program that runs it. The Rust is conda-forge's, which comes with the source of its standard library.
pub fn command(program: &str) -> Result<Command> {
    let home = std::env::home_dir().context("there is no home directory")?;
    let (version, arch) = (env!("CARGO_PKG_RUST_VERSION"), std::env::consts::ARCH);
    let rust = home.join(format!(".cache/weftline-ci/rust-{version}"));
    if !rust.join("bin/cargo").exists() {
        let packages = ["rust", "rust-src", &format!("rust-std-{arch}-unknown-linux-gnu")]
            .map(|name| format!("{name}={version}"));
        shell::install_from_conda(&rust, &["--no-deps", &packages[0], &packages[1], &packages[2]])?;
    }
    // Cargo looks for its subcommands in its home first, unless that is on the path.
    let cargo_home = std::env::var_os("CARGO_HOME").map_or(home.join(".cargo"), PathBuf::from);
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path = [rust.join("bin"), cargo_home.join("bin")].into_iter().chain(std::env::split_paths(&path));
    let mut command = Command::new(program);
    command.current_dir(shell::root()).env("PATH", std::env::join_paths(path)?);
    // These name the other compiler.
    command.env_remove("CARGO").env_remove("RUSTUP_TOOLCHAIN").env_remove("LD_LIBRARY_PATH");
    command.env("CARGO_TARGET_DIR", shell::target_folder()?.join("windows")).envs([
        ("CARGO_BUILD_TARGET", TARGET),
        ("CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER", "wine"),
        ("CARGO_UNSTABLE_BUILD_STD", "std,panic_unwind"),
        ("RUSTC_BOOTSTRAP", "1"),
        ("AWS_LC_SYS_PREBUILT_NASM", "1"),
    ]);
    Ok(command)
}
