//! Compiles what is packaged, and links it against an old C library so that it runs on old systems.

use std::collections::BTreeSet;
use std::env::consts::ARCH;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::shell;

/// RHEL 8's.
pub const GLIBC: &str = "2.28";

pub struct Toolchain {
    pub profile: String,
    rust_flags: Vec<String>,
    /// For the crates that hold C, whose calls depend on the headers that they see.
    c_flags: String,
    target: PathBuf,
}

pub struct Built {
    pub command: PathBuf,
    /// The C API and the provider.
    pub shared: PathBuf,
    pub soname: String,
    pub archive: PathBuf,
    pub ucp: PathBuf,
    pub roctx: PathBuf,
    pub nccl: PathBuf,
    /// The folders of other people's crates that went into them.
    pub crates: BTreeSet<PathBuf>,
}

/// A line of Cargo's messages.
#[derive(Deserialize)]
struct Artifact {
    manifest_path: PathBuf,
    package_id: String,
    filenames: Vec<PathBuf>,
}

impl Toolchain {
    /// Fetches conda-forge's copy of the old C library, unless it is there.
    pub fn install(profile: &str) -> Result<Self> {
        let root = std::env::home_dir().context("there is no home directory")?;
        let root = root.join(format!(".cache/weftline-ci/glibc-{GLIBC}"));
        let sysroot = root.join(format!("{ARCH}-conda-linux-gnu/sysroot"));
        if !root.join("lib/libgcc_s.so").exists() || !sysroot.exists() {
            let platform = if ARCH == "x86_64" { "64" } else { ARCH };
            shell::install_from_conda(&root, &[&format!("sysroot_linux-{platform}={GLIBC}"), "libgcc"])?;
        }
        let rust_flags = vec![
            format!("-Clink-arg=--sysroot={}", sysroot.display()),
            // The C compiler searches its own system's folders before the sysroot's.
            format!("-Clink-arg=-B{}/usr/lib64", sysroot.display()),
            format!("-Clink-arg=-L{}/lib", root.display()),
        ];
        let c_flags = format!("--sysroot={}", sysroot.display());
        // A folder of its own, since other flags rebuild everything.
        Ok(Self {
            profile: profile.into(),
            rust_flags,
            c_flags,
            target: shell::target_folder()?.join("portable"),
        })
    }

    /// Sets up `cargo build`, or a program that runs it.
    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("CARGO_TARGET_DIR", &self.target).env("CFLAGS", &self.c_flags);
        command.env("CARGO_ENCODED_RUSTFLAGS", self.rust_flags.join("\x1f"))
    }

    /// Where Cargo puts what it builds.
    pub fn folder(&self) -> PathBuf {
        self.target.join(&self.profile)
    }

    /// `cargo build` for the crates that are packaged. Their choice decides the features of all the others.
    pub fn cargo_build(&self) -> Command {
        let mut cargo = shell::cargo();
        self.apply(&mut cargo).args(["build", "--locked", "--profile", &self.profile]);
        cargo.args([
            "-p",
            "weftline-cli",
            "-p",
            "weftline-fi",
            "-p",
            "weftline-ucp",
            "-p",
            "weftline-roctx",
            "-p",
            "weftline-nccl",
        ]);
        cargo
    }

    pub fn build(&self) -> Result<Built> {
        let messages = shell::output(self.cargo_build().arg("--message-format=json-render-diagnostics"))?;
        let artifacts: Vec<Artifact> =
            messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        let file = |name: &str| {
            let found = artifacts.iter().flat_map(|one| &one.filenames).find(|file| file.ends_with(name));
            found.cloned().with_context(|| format!("Cargo did not build {name}"))
        };
        let foreign = artifacts.iter().filter(|artifact| !artifact.package_id.starts_with("path+"));
        let shared = file("libweftline_fi.so")?;
        let built = Built {
            command: file("weftline")?,
            soname: soname(&shared)?,
            shared,
            archive: file("libweftline_fi.a")?,
            ucp: file("libweftline_ucp.so")?,
            roctx: file("libweftline_roctx.so")?,
            nccl: file("libweftline_nccl.so")?,
            crates: foreign.filter_map(|artifact| Some(artifact.manifest_path.parent()?.into())).collect(),
        };
        for file in [&built.command, &built.shared, &built.ucp, &built.roctx, &built.nccl] {
            let headers = headers(file)?;
            let late = too_new(&headers);
            ensure!(late.is_empty(), "{} needs {late:?}, which glibc {GLIBC} lacks", file.display());
        }
        Ok(built)
    }
}

fn headers(file: &Path) -> Result<String> {
    shell::output(Command::new("objdump").arg("--private-headers").arg(file))
}

fn soname(library: &Path) -> Result<String> {
    let headers = headers(library)?;
    let name = headers.split_whitespace().skip_while(|word| *word != "SONAME").nth(1);
    Ok(name.with_context(|| format!("{} has no SONAME", library.display()))?.into())
}

/// The versions of glibc's symbols that came after [`GLIBC`].
fn too_new(headers: &str) -> Vec<&str> {
    let numbers = |version: &str| -> Vec<u32> {
        version.split('.').map(|number| number.parse().unwrap_or(u32::MAX)).collect()
    };
    let is_late = |word: &&str| word.strip_prefix("GLIBC_").is_some_and(|at| numbers(at) > numbers(GLIBC));
    headers.split_whitespace().filter(is_late).collect()
}

#[test]
fn versions_are_compared_as_numbers() {
    let headers = "00 03 GLIBC_2.3.4\n GLIBC_2.28 GCC_4.2.0 GLIBC_2.29 GLIBC_ABI_DT_RELR";
    assert_eq!(too_new(headers), ["GLIBC_2.29", "GLIBC_ABI_DT_RELR"]);
}
