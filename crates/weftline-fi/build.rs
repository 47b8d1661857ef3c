//! libfabric unloads its providers at exit, whatever is still open. Our threads and thread-local
//! destructors need their code to stay.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
