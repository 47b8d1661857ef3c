//! `cargo header` writes the C API's header from its source. With `--check` it fails if that would change it.

use std::fs;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use clap::Parser;

/// Writes crates/weftline-c/include/weftline.h.
#[derive(Parser)]
#[command(bin_name = "cargo header")]
struct Args {
    /// Write nothing, and fail if it is out of date
    #[arg(long)]
    check: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/weftline-c");
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).map_err(|error| anyhow!(error))?;
    let mut text = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(folder.join("src/lib.rs"))
        .generate()?
        .write(&mut text);
    let header = folder.join("include/weftline.h");
    if args.check {
        ensure!(fs::read(&header)? == text, "weftline.h is out of date: run `cargo header`");
        return Ok(());
    }
    Ok(fs::write(header, text)?)
}
