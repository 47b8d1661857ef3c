//! The network namespaces that contenders run in. The peers listen on every interface, so none has a way out.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use weftline_testkit::{Host, Network};

use crate::compare::cases::{CLEAR_TCP, KV_TCP, real_link};

/// UCX lists interfaces from /sys, which shows those of whoever mounted it. MPIs tell hosts apart by name.
const AS_A_HOST: &str = r#"mount -t sysfs sysfs /sys && hostname "$0" && exec "$@""#;
const UNSHARE: [&str; 5] = ["unshare", "--mount", "--uts", "sh", "-c"];

/// Where the first and the second process run.
pub struct Hosts {
    first: Host,
    second: Option<Host>,
    /// Weftline is told to leave its traffic clear.
    is_clear: bool,
}

impl Hosts {
    /// Over loopback, tcp gets a tuning and a packet size that no network gives. So it has two hosts and
    /// a veth pair between them. The other links have one host with only loopback.
    pub fn for_link(link: &str) -> Self {
        let network = Network::new();
        let second = (real_link(link) == "tcp").then(|| network.host());
        let hosts = Self { first: network.host(), second, is_clear: matches!(link, CLEAR_TCP | KV_TCP) };
        if let Some(second) = &hosts.second {
            let [here, there] = [0, 1].map(|side| format!("{}/24", hosts.address(side)));
            hosts.first.cable(hosts.interface(), &here, second, &there);
        }
        hosts
    }

    pub fn are_two(&self) -> bool {
        self.second.is_some()
    }

    /// Whether Weftline encrypts what passes between them.
    pub fn encrypt(&self) -> bool {
        self.are_two() && !self.is_clear
    }

    pub fn interface(&self) -> &'static str {
        if self.are_two() { "eth0" } else { "lo" }
    }

    pub fn address(&self, side: usize) -> &'static str {
        if self.are_two() { ["10.9.0.1", "10.9.0.2"][side] } else { "127.0.0.1" }
    }

    fn host(&self, side: usize) -> &Host {
        self.second.as_ref().filter(|_| side == 1).unwrap_or(&self.first)
    }

    /// A file of /proc as one side sees it, such as `net/tcp` or `ns/net`.
    pub fn proc_file(&self, side: usize, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.host(side).process_id()).into()
    }

    pub fn command(&self, side: usize, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.host(side).command("env");
        command.args(UNSHARE).args([AS_A_HOST, self.address(side)]).arg(program);
        // Cargo puts its own folder here, which may hold a library that is not optimised.
        command.env_remove("LD_LIBRARY_PATH");
        command.env("WEFTLINE_ENCRYPTION", if self.is_clear { "off" } else { "" });
        command
    }

    /// Writes a stand-in for `ssh` into `folder`, by which a launcher on the first host reaches the second.
    pub fn remote_shell(&self, folder: &Path) -> Result<PathBuf> {
        let script = format!(
            "#!/bin/sh\nshift\nexec nsenter --net={} {} '{AS_A_HOST}' {} sh -c \"$*\"\n",
            self.proc_file(1, "ns/net").display(),
            UNSHARE.join(" "),
            self.address(1)
        );
        let shell = folder.join("remote-shell");
        fs::write(&shell, script)?;
        fs::set_permissions(&shell, fs::Permissions::from_mode(0o700))?;
        Ok(shell)
    }
}
