//! `weftline trace` around programs that know nothing of it, judged by Perfetto's own schema.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use weftline_testkit::Network;

use super::{Case, Mpi, Workshop, two_hosts};
use crate::shell;

/// Stands for AMD's library while linking. It records nothing, and gives wrong answers.
const ROCTX_STUB: &str = "int roctxRangePushA() { return 9; } int roctxRangePop() { return 9; }
    void roctxMarkA() {} long roctxRangeStartA() { return 0; } void roctxRangeStop() {}";
const NVTX_PROGRAM: &str = "import nvtx
with nvtx.annotate('outer'), nvtx.annotate('inner', domain='solver'): nvtx.mark('moment')
nvtx.end_range(nvtx.start_range('free'))";

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("trace openmpi4 4-ranks shm".into(), true, |workshop| job(workshop, false)),
        Case::new("trace openmpi4 4-ranks two-hosts".into(), false, |workshop| job(workshop, true)),
        Case::new("trace nvtx".into(), true, nvtx),
    ]
}

/// A Python that has Perfetto's schema and NVIDIA's NVTX.
fn python(workshop: &Workshop) -> Result<PathBuf> {
    let folder = workshop.programs.with_file_name("trace-python");
    if !folder.join("ready").exists() {
        shell::run(Command::new("python3").args(["-m", "venv"]).arg(&folder))?;
        shell::run(
            Command::new(folder.join("bin/pip")).args(["install", "-q", "perfetto", "protobuf", "nvtx"]),
        )?;
        fs::write(folder.join("ready"), "")?;
    }
    Ok(folder.join("bin/python"))
}

fn output(command: &mut Command) -> Result<String> {
    let ended = command.stdin(Stdio::null()).output()?;
    let output = String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into_owned();
    ensure!(ended.status.success(), "{command:?} failed ({}):\n{output}", ended.status);
    Ok(output)
}

fn build(scratch: &Path) -> Result<PathBuf> {
    fs::write(scratch.join("stub.c"), ROCTX_STUB)?;
    fs::write(scratch.join("versions"), "ROCTX_4.1 { global: roctx*; };")?;
    let link = "-Wl,-soname,libroctx64.so.4,--version-script=versions";
    output(
        Command::new("cc")
            .args(["-shared", "-fPIC", link, "stub.c", "-o", "libroctx64.so.4"])
            .current_dir(scratch),
    )?;
    super::build_once(scratch, "traced", || {
        let mut compile = Command::new("mpicc.openmpi");
        compile
            .args(["-O1", "-Wall", "-Wl,-rpath,$ORIGIN"])
            .arg(shell::root().join("xtask/src/mpi/traced.c"));
        compile.arg(scratch.join("libroctx64.so.4"));
        Ok(compile)
    })
}

fn job(workshop: &Workshop, on_two_hosts: bool) -> Result<String> {
    let (folder, network, weftline) =
        (tempfile::tempdir()?, Network::new(), workshop.programs.join("weftline"));
    let (scratch, here, there) = (folder.path(), network.host(), network.host());
    // It stays, to be looked at.
    let trace = workshop.programs.join("mpi.pftrace");
    let mut command = here.command("timeout");
    command.args(["--kill-after=10", "300"]).arg(&weftline).args(["trace", "-o"]).arg(&trace).arg("--");
    command.arg(&weftline).args(["run", "--"]).args(Mpi::OpenMpi4.launcher(4)?);
    if on_two_hosts {
        command.args(two_hosts::join(Mpi::OpenMpi4, &here, &there, 4, scratch)?);
    }
    command.arg(build(scratch)?).current_dir(scratch).env("TMPDIR", scratch).env("HOME", scratch);
    fs::write(scratch.join("output"), output(&mut command)?)?;

    let check = shell::root().join("xtask/src/mpi/check_trace.py");
    Ok(output(Command::new(python(workshop)?).args([check, trace, scratch.join("output")]))?.trim().into())
}

fn nvtx(workshop: &Workshop) -> Result<String> {
    let (scratch, weftline) = (tempfile::tempdir()?, workshop.programs.join("weftline"));
    let trace = scratch.path().join("trace");
    output(
        Command::new(&weftline)
            .args(["trace", "-o"])
            .arg(&trace)
            .arg(python(workshop)?)
            .args(["-c", NVTX_PROGRAM]),
    )?;
    let report = output(Command::new(&weftline).arg("report").arg(&trace))?;
    for name in ["outer ", "solver: inner ", "moment ", "free "] {
        ensure!(report.lines().any(|line| line.starts_with(name)), "the report lacks {name:?}:\n{report}");
    }
    Ok("4 ranges and marks".into())
}
