//! The library does not take UCX's own name, since programs such as UCXX get `libucs` only as a dependency of that.

fn main() {
    // Our threads and thread-local destructors need their code to stay.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
