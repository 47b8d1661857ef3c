//! Makes the library, once preloaded, stand in for AMD's `libroctx64.so.4`.

use std::path::PathBuf;
use std::process::{Command, Stdio};

fn main() -> std::io::Result<()> {
    let variable = |name| std::env::var_os(name).expect("Cargo sets it");
    // The collecting thread needs its code to stay, and NVTX closes what it opens.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libroctx64.so.4");
    println!("cargo::rerun-if-changed=build.rs");

    // Programs linked against AMD's library ask for this version, and the loader prints a warning if
    // it is missing. LLD can add it to rustc's own script, and GNU ld cannot, so try it first.
    let out = PathBuf::from(variable("OUT_DIR"));
    std::fs::write(out.join("versions"), "ROCTX_4.1 {};\n")?;
    let argument = format!("-Wl,--version-script={}", out.join("versions").display());
    let mut trial = Command::new(variable("RUSTC"));
    trial.args(["-", "--crate-type=cdylib", &format!("-Clink-arg={argument}"), "--out-dir"]).arg(&out);
    let flags = variable("CARGO_ENCODED_RUSTFLAGS").to_string_lossy().into_owned();
    trial.arg("--target").arg(variable("TARGET")).args(flags.split_terminator('\x1f'));
    if trial.stdin(Stdio::null()).status()?.success() {
        println!("cargo::rustc-cdylib-link-arg={argument}");
    }
    Ok(())
}
