//! `cargo xtask package`: builds the DEBs, the RPMs, the tarball, the ZIP and the wheels.

mod build;
mod formats;
mod notices;
mod settings;
mod tree;
mod windows;

use std::fs;
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;

use crate::shell;
pub use build::Toolchain;
use tree::Contents;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub struct Args {
    /// What to build [default: all]
    #[arg(value_enum)]
    formats: Vec<Format>,
    /// The Cargo profile that Weftline is built with
    #[arg(long, default_value = "release")]
    profile: String,
    /// Then use every package as a site would. This installs the DEB on this host for some seconds
    #[arg(long, conflicts_with = "formats")]
    check: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Deb,
    Rpm,
    Tar,
    Wheel,
    /// For Windows
    Zip,
    WindowsWheel,
}

pub fn run(args: &Args) -> Result<()> {
    let formats = if args.formats.is_empty() { Format::value_variants() } else { &args.formats };
    let out = shell::target_folder()?.join("packages");
    fs::create_dir_all(&out)?;
    let toolchain = || Toolchain::install(&args.profile);
    let for_linux = formats.iter().any(|format| [Format::Deb, Format::Rpm, Format::Tar].contains(format));
    let contents = for_linux.then(|| Contents::gather(toolchain()?.build()?)).transpose()?;
    let contents = || contents.as_ref().expect("it is gathered for this format");
    for format in formats {
        let scratch = tempfile::tempdir()?;
        match format {
            Format::Deb => formats::deb(contents(), scratch.path(), &out),
            Format::Rpm => formats::rpm(contents(), scratch.path(), &out),
            Format::Tar => formats::tar(contents(), scratch.path(), &out),
            Format::Wheel => formats::wheel(&toolchain()?, scratch.path(), &out),
            Format::Zip => windows::zip(&args.profile, scratch.path(), &out),
            Format::WindowsWheel => windows::wheel(&args.profile, scratch.path(), &out),
        }?;
    }
    println!("The packages are in {}.", out.display());
    if args.check {
        shell::run(&mut Command::new(shell::root().join("packaging/check/run")))?;
    }
    Ok(())
}
