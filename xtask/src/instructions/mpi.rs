//! What a message to oneself costs under Open MPI 5, the MPI's own layers included: on Weftline and on UCX.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use weftline_testkit::Network;

use super::callgrind::SLOWDOWN;
use crate::compare::Flavour;
use crate::mpi::Mpi;
use crate::shell;

const ON_UCX: [(&str, &str); 4] = [
    ("OMPI_MCA_pml", "ucx"),
    ("OMPI_MCA_btl", "self"),
    ("OMPI_MCA_opal_common_ucx_tls", "any"),
    ("OMPI_MCA_opal_common_ucx_devices", "any"),
];
/// Without fair turns, a rank that spins for its launcher's answer can keep out the thread that would bring it.
const CALLGRIND: &str = "valgrind -q --tool=callgrind --fair-sched=yes --instr-atstart=no --separate-threads=yes --callgrind-out-file=counts";

pub fn check(programs: &Path) -> Result<()> {
    let launcher = Mpi::OpenMpi5.launcher(1)?;
    let mut compile = Command::new("cc");
    compile.args(["-O2", "-Wall", "-Werror", "-o"]).arg(programs.join("mpi_loop"));
    shell::run(
        compile
            .arg(shell::root().join("xtask/src/instructions/mpi_loop.c"))
            .args(Flavour::OpenMpi.compiler_flags()),
    )?;

    let count = |on_weftline: bool| {
        let (host, scratch) = (Network::new().host(), tempfile::tempdir()?);
        let mut command = host.command("timeout");
        command
            .arg("300")
            .current_dir(&scratch)
            .env_remove("LD_LIBRARY_PATH")
            .env("WEFTLINE_TEST_SLOWDOWN", SLOWDOWN);
        if on_weftline {
            command.arg(programs.join("weftline")).args(["run", "--via", "ucx", "--report-dir", ".", "--"]);
        } else {
            command.envs(ON_UCX);
        }
        command.args(&launcher).args(CALLGRIND.split(' ')).arg(programs.join("mpi_loop"));
        let rounds: f64 =
            shell::output(&mut command)?.trim().parse().context("the loop did not say how long it was")?;
        let profile =
            fs::read_to_string(scratch.path().join("counts.1-01")).context("there is no profile")?;
        let total = profile.lines().find_map(|line| line.strip_prefix("totals: "));
        anyhow::Ok(total.context("the profile has no total")?.trim().parse::<f64>()? / rounds)
    };
    let (ours, theirs) = (count(true)?, count(false)?);
    println!("Under Open MPI 5 a message to oneself takes {ours:.1} instructions, and on UCX {theirs:.1}.");
    ensure!(ours <= theirs, "that is more than on UCX");
    Ok(())
}
