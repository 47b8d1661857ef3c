//! Makes one library serve as both the provider and the C API's `libweftline`.

use std::io::ErrorKind;
use std::path::Path;

/// Its number changes when the C API breaks its ABI.
const SONAME: &str = "libweftline.so.0";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var_os("CARGO_CFG_UNIX").is_some() {
        name_for_linux();
    }
}

fn name_for_linux() {
    // libfabric unloads its providers at exit, whatever is still open. Our threads and thread-local
    // destructors need their code to stay.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,{SONAME}");

    // Cargo gives a library one name, and runs nothing after it links. So the C names are links made
    // now, in the folder that it will be put in.
    let out = std::env::var_os("OUT_DIR").expect("Cargo sets it");
    let folder = Path::new(&out).ancestors().nth(3).expect("OUT_DIR is PROFILE/build/PACKAGE/out");
    let links =
        [(SONAME, "libweftline_fi.so"), ("libweftline.so", SONAME), ("libweftline.a", "libweftline_fi.a")];
    for (name, file) in links {
        #[expect(deprecated, reason = "it alone compiles on every host")]
        match std::fs::soft_link(file, folder.join(name)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                println!("cargo::warning=cannot link {name} to {file} in {}: {error}", folder.display());
            }
            _ => {}
        }
    }
}
