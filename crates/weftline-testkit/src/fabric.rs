//! Stand-ins for libfabric on hardware that no test machine has. `c/fabric.c` says what they check.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

/// The providers that have a double, as `WEFTLINE_LIBFABRIC_PROVIDER` names them.
pub const FABRIC_DOUBLES: [&str; 3] = ["efa", "efa-direct", "cxi"];

/// What `WEFTLINE_LIBFABRIC` must be for a provider: the folder of its double if it has one, or else `yes`.
pub fn libfabric_for(provider: &str) -> &'static str {
    static FOLDERS: [OnceLock<String>; 3] = [const { OnceLock::new() }; 3];
    match FABRIC_DOUBLES.iter().position(|double| *double == provider) {
        Some(place) => FOLDERS[place].get_or_init(|| compile(place).to_str().unwrap().into()),
        None => "yes",
    }
}

fn compile(place: usize) -> PathBuf {
    let folder = std::env::current_exe().unwrap().with_file_name(format!("double-{}", FABRIC_DOUBLES[place]));
    fs::create_dir_all(&folder).unwrap();
    // Another test program may have the last one loaded.
    let fresh = folder.join(format!("{}.so", std::process::id()));
    let mut cc = Command::new("cc");
    cc.args([
        "-shared",
        "-fPIC",
        "-O1",
        "-g",
        "-Wl,-Bsymbolic",
        &format!("-DPROFILE={place}"),
        "-xc",
        "-",
        "-o",
    ]);
    let mut cc = cc.arg(&fresh).stdin(Stdio::piped()).spawn().expect("this test needs a C compiler");
    cc.stdin.take().unwrap().write_all(include_bytes!("../c/fabric.c")).unwrap();
    assert!(cc.wait().unwrap().success(), "the double needs libfabric's headers");
    fs::rename(fresh, folder.join("libfabric.so.1")).unwrap();
    folder
}
