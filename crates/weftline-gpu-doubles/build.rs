//! Compiles the doubles under the real libraries' names.

use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=c");
    let out = std::env::var("OUT_DIR").unwrap();
    let cuda = format!("{out}/libcuda.so.1");
    let hip = format!("{out}/libamdhip64.so.6");
    let libraries: [(&str, &[&str]); 5] = [
        ("libcuda.so.1", &["c/cuda.c", "c/device.c"]),
        ("libamdhip64.so.6", &["c/hip.c", "c/device.c"]),
        ("libgdrapi.so.2", &["c/gdrcopy.c", &cuda, "-Wl,-rpath,$ORIGIN"]),
        ("libcupti.so.13", &["c/cupti.c", &cuda, "-Wl,-rpath,$ORIGIN"]),
        ("libroctracer64.so.4", &["c/roctracer.c", &hip, "-Wl,-rpath,$ORIGIN"]),
    ];
    for (name, inputs) in libraries {
        let status = Command::new("cc")
            .args(["-shared", "-fPIC", "-O1", "-g", "-Wall", "-pthread", "-D_GNU_SOURCE", "-Wl,-Bsymbolic"])
            .args([&format!("-Wl,-soname,{name}"), "-o", &format!("{out}/{name}")])
            .args(inputs)
            .status();
        assert!(status.expect("cc should run").success(), "{name} did not compile");
    }
}
