//! Gives the library UCX's name, so that once it is preloaded no program looks for another.

fn main() {
    // Our threads and thread-local destructors need their code to stay.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libucp.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}
