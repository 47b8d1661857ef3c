//! What Windows has of `weftline run`: starting a program for `weftline trace`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::{Context, Result, bail};
use weftline_sys::process::outlive_interrupts;

#[derive(clap::Args)]
pub struct Args {
    /// The launcher and its arguments
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

pub fn run(_: &Args) -> Result<ExitCode> {
    bail!("`weftline run` is for Linux alone")
}

pub fn library_dir(file: &str, _: &str) -> Result<PathBuf> {
    bail!("{file} is for Linux alone")
}

pub fn forward_until_exit(command: &mut Command) -> Result<ExitStatus> {
    outlive_interrupts(true)?;
    command.status().with_context(|| format!("cannot run {}", command.get_program().display()))
}

pub fn stop_forwarding() -> Result<()> {
    Ok(outlive_interrupts(false)?)
}

pub fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().and_then(|code| code.try_into().ok()).unwrap_or(1))
}
