//! The UCP library with no MPI above it: the C test in `crates/weftline-ucp/tests/c`, which is linked to the real UCX.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use weftline_testkit::Network;

use super::job::{Job, Via};
use super::{Case, Workshop, build_once};
use crate::compare::Flavour;
use crate::shell;

pub fn cases() -> Vec<Case> {
    let test = |link, has_gpu| {
        let name = format!("ucp tests {link}{}", if has_gpu { " cuda-double" } else { "" });
        Case::new(name, true, move |workshop| test(workshop, link, has_gpu))
    };
    let tests = ["shm", "tcp"].into_iter().flat_map(|link| [test(link, false), test(link, true)]);
    [Case::new("ucp exports".into(), true, exports)].into_iter().chain(tests).collect()
}

/// A function that we lacked would be found in the real UCX, and be given a handle of ours.
fn exports(workshop: &Workshop) -> Result<String> {
    let symbols = Command::new("nm")
        .args(["-D", "--defined-only"])
        .arg(workshop.programs.join("libweftline_ucp.so"))
        .output()?;
    let symbols = String::from_utf8(symbols.stdout)?;
    let ours = BTreeSet::from_iter(symbols.split_whitespace());
    let (newest, scratch) = (Flavour::OpenMpi.install()?.join("include"), tempfile::tempdir()?);
    let mut declared = BTreeSet::new();
    for include in [newest, "/usr/include".into()] {
        let list = scratch.path().join("prototypes");
        let mut compile = Command::new("cc");
        compile.args(["-fsyntax-only", "-aux-info"]).arg(&list).arg("-I").arg(&include);
        shell::run(compile.args(["-include", "ucp/api/ucp.h", "-xc", "/dev/null"]))?;
        for prototype in fs::read_to_string(list)?.lines().filter(|line| line.contains(" extern ")) {
            let name = prototype.split(" (").next().and_then(|head| head.rsplit([' ', '*']).next());
            declared.extend(name.filter(|name| name.starts_with("ucp_")).map(String::from));
        }
    }
    ensure!(declared.contains("ucp_tag_send_nbx"), "the headers were misread: {declared:?}");
    let missing = Vec::from_iter(declared.iter().filter(|name| !ours.contains(name.as_str())));
    ensure!(missing.is_empty(), "the library lacks {missing:?}");
    Ok(format!("{} functions", declared.len()))
}

fn test(workshop: &Workshop, link: &str, has_gpu: bool) -> Result<String> {
    let program = build_once(workshop.compiled.path(), "ucp_test", || {
        let mut compile = Command::new("cc");
        compile.args(["-g", "-Wall"]).arg(shell::root().join("crates/weftline-ucp/tests/c/main.c"));
        compile.arg("-lucp");
        Ok(compile)
    })?;
    let (host, scratch) = (Network::new().host(), tempfile::tempdir()?);
    let mut job = Job::new(&host, &workshop.programs, scratch.path(), Via::Ucx);
    job.command.env("WEFTLINE_LINKS", link).arg(program).arg(workshop.programs.join("weftline"));
    job.use_gpu_doubles(has_gpu);
    job.command.envs(has_gpu.then_some(("EXPECT_CUDA", "1")));
    let outcome = job.run()?;
    let traffic = outcome.expect_traffic(&[link], 1_000_000).context("the C test")?;
    Ok(format!("{} passed; {traffic}", outcome.passed()?))
}
