//! Catches, before the job starts, an MPICH that has no libfabric: it would ignore every setting.

use std::ffi::{OsStr, OsString};
use std::process::{Command, Stdio};

use anyhow::{Result, bail};

use super::launch::is_launcher;

pub fn check(command: &[OsString]) -> Result<()> {
    let Some(launcher) = command.iter().find(|word| word.to_str().is_some_and(is_launcher)) else {
        return Ok(());
    };
    let version = version_of(launcher);
    if lacks_libfabric(&version) {
        bail!(
            "{} belongs to an MPICH built without libfabric, which cannot use Weftline. Use Open MPI, or an \
             MPICH configured with --with-device=ch4:ofi",
            launcher.display()
        );
    }
    Ok(())
}

pub fn is_open_mpi(launcher: &OsStr) -> bool {
    let version = version_of(launcher);
    ["Open MPI", "OpenRTE", "PRRTE"].iter().any(|name| version.contains(name))
}

/// Empty if the launcher does not run, which starting the job will report.
fn version_of(launcher: &OsStr) -> String {
    let output = Command::new(launcher).arg("--version").stdin(Stdio::null()).output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default()
}

/// Hydra prints the options with which its MPICH was configured. The default device has libfabric.
fn lacks_libfabric(version: &str) -> bool {
    let device = version.split("--with-device=").nth(1).and_then(|rest| rest.split(['\'', ' ', '\n']).next());
    device.is_some_and(|device| device != "ch4" && !(device.starts_with("ch4:") && device.contains("ofi")))
}

#[test]
fn only_a_device_without_ofi_is_refused() {
    for (device, lacks) in [("ch4:ucx", true), ("ch3:nemesis", true), ("ch4:ucx,ofi", false), ("ch4", false)]
    {
        let version =
            format!("HYDRA build details:\n Configure options: '--with-device={device}' '--with-ofi'");
        assert_eq!(lacks_libfabric(&version), lacks, "{device}");
    }
    assert!(!lacks_libfabric("mpirun (Open MPI) 4.1.4"));
}
