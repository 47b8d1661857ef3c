//! `weftline info` and `weftline bench` with GPU memory, on the doubles.

use std::process::Command;

use serde_json::Value;
use weftline_gpu_doubles::Platform;

fn json(platform: Platform, arguments: &str) -> Value {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weftline"));
    let output = platform.apply(&mut command).args(arguments.split(' ')).arg("--json").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn info_says_how_small_messages_go_and_why() {
    for (platform, name, words) in [
        (Platform::Cuda, "cuda", "the driver's copy, as there is no GDRCopy (WEFTLINE_GDRCOPY=no)"),
        (Platform::GdrCopy, "cuda", "go by GDRCopy"),
        (Platform::Hip, "hip", "1: Test double at 0000:e1:00.0"),
    ] {
        let info = json(platform, "info");
        let kind = info["memory"].as_array().unwrap().iter().find(|kind| kind["name"] == name).unwrap();
        assert!(kind["detail"].as_str().unwrap().contains(words), "{kind}");
    }
}

#[test]
fn bench_sets_gpu_memory_beside_the_drivers_copy() {
    for (platform, choice, floor) in [
        (Platform::Cuda, "--memory cuda --link shm", "driver's copy"),
        (Platform::Hip, "--memory hip --link tcp", "slower of pinned copy and link"),
    ] {
        let tests = "latency bandwidth put get list --size 17k --time 1ms --no-p99 --blocking";
        let rows = json(platform, &format!("bench {tests} {choice}"));
        let names: Vec<_> =
            rows.as_array().unwrap().iter().map(|row| row["baseline_name"].as_str()).collect();
        assert_eq!(names, [Some("driver's copies"), Some(floor), None, None, Some("one block")]);
    }
}
