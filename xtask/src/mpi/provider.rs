//! The provider with no MPI above it: libfabric's own tools, and the C tests in `crates/weftline-fi/tests/c`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use weftline_testkit::Network;

use super::job::{Job, Via};
use super::{Case, Workshop, build_once};
use crate::compare::Flavour;
use crate::shell;

/// Starts the client once the server listens. The arguments are those of both.
const PINGPONG: &str = r#"fi_pingpong "$@" & until ss -Hltn sport = :47592 | grep -q .; do
kill -0 $!; sleep 0.02; done; fi_pingpong "$@" 127.0.0.1; wait $!"#;

/// One run of the C tests.
#[derive(Clone, Copy)]
struct Tests {
    /// 1 is Debian's 1.17, and 2 is conda-forge's.
    libfabric: u8,
    group: &'static str,
    link: &'static str,
    hook: Option<&'static str>,
}

pub fn cases() -> Vec<Case> {
    let mut cases = vec![Case::new("provider fi_info".into(), true, fi_info)];
    for (kind, link) in
        [("rdm", "shm"), ("rdm", "tcp"), ("msg", "shm"), ("msg", "tcp"), ("dgram", "datagram")]
    {
        let name = format!("provider fi_pingpong {kind} {link}");
        cases.push(Case::new(name, true, move |workshop| fi_pingpong(workshop, kind, link)));
    }
    for (libfabric, group, link, hook) in [
        (1, "host", "shm", None),
        (1, "host", "tcp", None),
        (2, "host", "shm", None),
        (2, "host", "tcp", None),
        (1, "host", "shm", Some("noop")),
        (2, "host", "tcp", Some("noop")),
        (1, "gpu", "tcp", None),
        (2, "gpu", "shm", None),
    ] {
        let hooked = hook.map(|hook| format!(" hook-{hook}")).unwrap_or_default();
        let name = format!("provider {group}-tests libfabric{libfabric} {link}{hooked}");
        cases.push(Case::new(name, true, move |workshop| {
            Tests { libfabric, group, link, hook }.run(workshop)
        }));
    }
    cases
}

fn fi_info(workshop: &Workshop) -> Result<String> {
    let host = Network::new().host();
    let mut command = host.command("fi_info");
    let output = command.env("FI_PROVIDER_PATH", &workshop.programs).args(["-p", "weftline"]).output()?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let values = |key| text.lines().filter_map(|line| line.trim().strip_prefix(key)).collect::<Vec<_>>();
    ensure!(values("provider: ") == ["weftline"; 3], "{text}");
    ensure!(values("type: ") == ["FI_EP_RDM", "FI_EP_MSG", "FI_EP_DGRAM"], "{text}");
    Ok("three types, no layers".into())
}

fn fi_pingpong(workshop: &Workshop, kind: &str, link: &str) -> Result<String> {
    let (host, scratch) = (Network::new().host(), tempfile::tempdir()?);
    let mut job = Job::new(&host, &workshop.programs, scratch.path(), Via::Libfabric);
    if kind != "dgram" {
        job.command.env("WEFTLINE_LINKS", link);
    }
    job.command.args(["sh", "-ec", PINGPONG, "sh", "-p", "weftline", "-c", "-I", "10", "-e", kind]);
    // Its sizes go up to 4 KiB at least.
    job.run()?.expect_traffic(&[link], 2 * 10 * 4096)
}

impl Tests {
    fn run(self, workshop: &Workshop) -> Result<String> {
        let (host, scratch) = (Network::new().host(), tempfile::tempdir()?);
        let mut job = Job::new(&host, &workshop.programs, scratch.path(), Via::Libfabric);
        job.command.env("WEFTLINE_LINKS", self.link).envs(self.hook.map(|hook| ("FI_HOOK", hook)));
        job.use_gpu_doubles(self.group == "gpu");
        job.command.arg("env");
        if self.libfabric == 2 {
            let library = Flavour::Mpich.install()?.join("lib/libfabric.so.1");
            job.command.arg(format!("LD_PRELOAD={}", library.display()));
        }
        job.command
            .arg(build_provider_tests(workshop.compiled.path())?)
            .args([&self.libfabric.to_string(), self.group]);
        let outcome = job.run()?;
        let links: &[&str] = if self.group == "gpu" { &[self.link] } else { &["datagram", self.link] };
        let traffic = outcome.expect_traffic(links, 1_000_000)?;
        Ok(format!("{} passed; {traffic}", outcome.passed()?))
    }
}

/// Builds the C tests into `folder`, unless they are there.
pub fn build_provider_tests(folder: &Path) -> Result<PathBuf> {
    build_once(folder, "provider_test", compiler)
}

fn compiler() -> Result<Command> {
    let folder = fs::read_dir(shell::root().join("crates/weftline-fi/tests/c")).context("the C tests")?;
    let mut sources: Vec<PathBuf> = folder.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    sources.retain(|path| path.extension().is_some_and(|extension| extension == "c"));
    sources.sort();
    let mut compile = Command::new("cc");
    compile.args(["-g", "-Wall", "-D_GNU_SOURCE", "-pthread"]).args(sources).args(["-lfabric", "-ldl"]);
    Ok(compile)
}
