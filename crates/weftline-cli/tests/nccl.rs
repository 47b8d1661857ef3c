//! `weftline run --nccl`, with shell commands in place of NCCL jobs.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

fn folder_with_plugin() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("libnccl-net-weftline.so"), "").unwrap();
    folder
}

/// The exit code, and all that was printed.
fn run(folder: &TempDir, script: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weftline"));
    command.args(["run", "--nccl", "--stats", "--provider-dir"]).arg(folder.path());
    command.env("HOME", folder.path()).env("NCCL_NET", "Socket").env_remove("NCCL_NET_PLUGIN");
    let output = command.args(["--", "sh", "-c", script]).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn report(rows: &str) -> String {
    format!("printf 'weftline-report 2 shut\\n{rows}' >\"$_WEFTLINE_REPORT_DIR/nccl.a\"")
}

#[test]
fn the_job_is_given_the_plug_in_and_no_other_network() {
    let folder = folder_with_plugin();
    let (code, text) = run(&folder, &format!("echo $NCCL_NET $NCCL_NET_PLUGIN; {}", report("tcp 2 30\\n")));
    let expected = format!(
        "Weftline {}/libnccl-net-weftline.so\nweftline: 1 endpoint via nccl\nweftline: tcp carried 30 bytes in 2 messages\n",
        folder.path().display()
    );
    assert_eq!((code, text), (0, expected));
}

#[test]
fn a_job_that_went_another_way_fails() {
    let (code, text) = run(&folder_with_plugin(), "true");
    assert!(code == 1 && text.contains("NCCL chose another network"), "{code}: {text}");
}

#[test]
fn a_job_that_needed_no_network_is_told_so() {
    let (code, text) = run(&folder_with_plugin(), &report(""));
    assert!(code == 0 && text.contains("sent nothing through it"), "{code}: {text}");
}

#[test]
fn a_missing_plug_in_is_named_before_the_start() {
    let (code, text) = run(&tempfile::tempdir().unwrap(), "echo started");
    assert!(code == 1 && text.contains("libnccl-net-weftline.so is not in"), "{code}: {text}");
    assert!(!text.contains("started"), "{text}");
}
