//! `cargo header` writes the C API's headers from its source. With `--check` it fails if that would change one.

use std::fs;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use weftline_trace::{Domain, Op, Ops};

/// Writes the headers in crates/weftline-c/include.
#[derive(Parser)]
#[command(bin_name = "cargo header")]
struct Args {
    /// Write nothing, and fail if one is out of date
    #[arg(long)]
    check: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/weftline-c");
    for (name, config, source, more) in [
        ("weftline.h", "cbindgen.toml", "src/lib.rs", String::new()),
        ("weftline_trace.h", "cbindgen_trace.toml", "src/trace.rs", operations()),
    ] {
        let mut config = cbindgen::Config::from_file(folder.join(config)).map_err(|error| anyhow!(error))?;
        config.after_includes.get_or_insert_default().push_str(&more);
        let mut text = Vec::new();
        cbindgen::Builder::new()
            .with_config(config)
            .with_src(folder.join(source))
            .generate()?
            .write(&mut text);
        let header = folder.join("include").join(name);
        if args.check {
            ensure!(fs::read(&header)? == text, "{name} is out of date: run `cargo header`");
        } else {
            fs::write(header, text)?;
        }
    }
    Ok(())
}

/// A macro for each domain and each operation that can be traced.
fn operations() -> String {
    let domains = [Domain::Api, Domain::Activity, Domain::Marker].map(|it| (it.name(), Ops::from(it)));
    let sets = [("all", Ops::ALL)].into_iter().chain(domains).map(|(name, ops)| {
        let (upper, bits) = (name.to_uppercase(), ops.to_bits());
        format!("/** The set `{name}`. */\n#define WEFTLINE_TRACE_{upper} UINT64_C({bits:#018x})\n")
    });
    let ops = Op::ALL.iter().map(|&op| {
        let (upper, args) =
            (op.name().to_uppercase(), Vec::from_iter(op.args().iter().map(|arg| arg.name())));
        let values =
            if args.is_empty() { String::new() } else { format!("\n * Values: {}.", args.join(", ")) };
        format!("\n/** {}{values} */\n#define WEFTLINE_TRACE_OP_{upper} {}", op.about(), op as u8)
    });
    sets.chain(ops).collect()
}
