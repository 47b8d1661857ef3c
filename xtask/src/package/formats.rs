//! Hands the files to each format's own tool.

use std::collections::BTreeSet;
use std::env::consts::ARCH;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::build::{GLIBC, Toolchain};
use super::tree::{Contents, Layout, Tree, fill};
use super::{VERSION, notices};
use crate::shell;

pub fn deb(contents: &Contents, scratch: &Path, out: &Path) -> Result<()> {
    let layout = Layout { is_system: true, lib: &format!("lib/{ARCH}-linux-gnu"), zsh: "vendor-completions" };
    let [run_time, development] = ["run-time", "development"].map(|name| Tree(scratch.join(name)));
    contents.add_run_time(&run_time.under("usr"), &layout)?;
    contents.add_site_file(&run_time)?;
    contents.add_development(&development.under("usr"), &layout)?;

    let library = contents.soname().replace(".so.", " ");
    run_time.write("DEBIAN/shlibs", format!("{library} weftline (>= {VERSION})\n"))?;
    run_time.write("DEBIAN/conffiles", "/etc/weftline.conf\n")?;
    run_time.write("DEBIAN/triggers", "activate-noawait ldconfig\n")?;
    let architecture = shell::output(Command::new("dpkg").arg("--print-architecture"))?;
    for (name, root) in [("weftline", run_time), ("weftline-dev", development)] {
        let usage = shell::output(Command::new("du").args(["-sk", "--apparent-size"]).arg(&root.0))?;
        let kib = usage.split_whitespace().next().context("du printed nothing")?;
        let values = [("ARCHITECTURE", architecture.trim()), ("KIB", kib), ("GLIBC", GLIBC)];
        root.write("DEBIAN/control", fill(&format!("{name}.control"), &values)?)?;
        root.finish()?;
        shell::output(
            Command::new("dpkg-deb")
                .args(["--root-owner-group", "-Zgzip", "-z6", "--build"])
                .arg(&root.0)
                .arg(out),
        )?;
    }
    Ok(())
}

pub fn rpm(contents: &Contents, scratch: &Path, out: &Path) -> Result<()> {
    // The spec file divides the files between the two packages.
    let root = Tree(scratch.join("files"));
    let layout = Layout { is_system: true, lib: "lib64", zsh: "site-functions" };
    add_all(contents, &root, &root.under("usr"), &layout)?;
    let mut rpmbuild = Command::new("rpmbuild");
    for definition in [
        format!("release_version {VERSION}"),
        format!("files_root {}", root.0.display()),
        format!("_topdir {}", scratch.display()),
        format!("_dbpath {}/db", scratch.display()),
        format!("_rpmdir {}", out.display()),
        "_rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm".into(),
    ] {
        rpmbuild.arg("--define").arg(definition);
    }
    shell::run(rpmbuild.args(["--quiet", "-bb"]).arg(shell::root().join("packaging/weftline.spec")))
}

pub fn tar(contents: &Contents, scratch: &Path, out: &Path) -> Result<()> {
    let name = format!("weftline-{VERSION}-linux-{ARCH}");
    let root = Tree(scratch.join(&name));
    add_all(contents, &root, &root, &Layout { is_system: false, lib: "lib", zsh: "site-functions" })?;
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "--sort=name", "-czf"]).arg(out.join(format!("{name}.tar.gz")));
    shell::run(tar.arg("-C").arg(scratch).arg(name))
}

/// maturin refuses the tag if the module needs a later glibc.
pub fn wheel(toolchain: &Toolchain, scratch: &Path, out: &Path) -> Result<()> {
    let packages =
        ["weftline-py", "weftline-cli", "weftline-fi", "weftline-ucp", "weftline-roctx", "weftline-nccl"];
    let mut pip = Command::new("python3");
    pip_wheel(&mut pip, &notices::crates_of(&packages, "host-tuple")?, &toolchain.profile, scratch, out)?;
    pip.arg(format!("--config-settings=build-args=--compatibility manylinux_{}", GLIBC.replace('.', "_")));
    shell::run(toolchain.apply(&mut pip))
}

/// Has `python` build a wheel that holds the licences of `crates`.
pub fn pip_wheel(
    python: &mut Command,
    crates: &BTreeSet<PathBuf>,
    profile: &str,
    scratch: &Path,
    out: &Path,
) -> Result<()> {
    let copyright = scratch.join("copyright");
    std::fs::write(&copyright, notices::copyright(crates)?)?;
    python.args(["-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir"]).arg(out).arg(shell::root());
    python.arg(format!("--config-settings=profile={profile}"));
    python.arg(format!("--config-settings=notices={}", copyright.display()));
    Ok(())
}

fn add_all(contents: &Contents, root: &Tree, prefix: &Tree, layout: &Layout) -> Result<()> {
    contents.add_run_time(prefix, layout)?;
    contents.add_development(prefix, layout)?;
    contents.add_site_file(root)?;
    root.finish()
}
