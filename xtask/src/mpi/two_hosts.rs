//! Spreads a job over two network namespaces, with a stand-in for `ssh` between them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use weftline_testkit::Host;

use super::Mpi;

const HERE: &str = "10.9.0.1";
const THERE: &str = "10.9.0.2";

/// Cables the hosts, and returns the launcher's options that put half of the ranks on each.
pub fn join(mpi: Mpi, here: &Host, there: &Host, ranks: usize, scratch: &Path) -> Result<Vec<String>> {
    here.cable("eth0", &format!("{HERE}/24"), there, &format!("{THERE}/24"));
    // As under ssh the environment starts empty, so only what the launcher forwards arrives.
    let script = format!(
        "#!/bin/sh\nshift\nexec env -i PATH=\"$PATH\" HOME=\"$HOME\" TMPDIR=\"$TMPDIR\" \\\n\
         nsenter --net --target {} unshare --uts sh -c \"hostname there; $*\"\n",
        there.process_id()
    );
    let shell = scratch.join("remote-shell");
    fs::write(&shell, script)?;
    fs::set_permissions(&shell, fs::Permissions::from_mode(0o700))?;

    let shell = shell.to_str().context("the temporary folder's name is not UTF-8")?;
    let hosts = format!("{HERE}:{0},{THERE}:{0}", ranks / 2);
    let options: &[&str] = match mpi {
        Mpi::OpenMpi4 => {
            &["--mca", "plm_rsh_agent", shell, "--mca", "oob_tcp_if_include", "eth0", "--host", &hosts]
        }
        Mpi::OpenMpi5 => {
            &["--prtemca", "plm_ssh_agent", shell, "--prtemca", "prte_if_include", "eth0", "--host", &hosts]
        }
        Mpi::Mpich4 | Mpi::Mpich5 => {
            &["-launcher", "rsh", "-launcher-exec", shell, "-hosts", &hosts, "-localhost", HERE]
        }
    };
    Ok(options.iter().map(|&option| option.to_owned()).collect())
}
