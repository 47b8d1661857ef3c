//! The ZIP and the wheel for Windows.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use ar_archive_writer::{COFFShortExport, MachineTypes, write_import_library};

use super::tree::{Tree, fill};
use super::{VERSION, formats, notices};
use crate::shell;
use crate::windows::{self, TARGET};

pub fn zip(profile: &str, scratch: &Path, out: &Path) -> Result<()> {
    let packages = ["weftline-cli", "weftline-fi"];
    let mut cargo = windows::command("cargo")?;
    cargo.args(["build", "--locked", "--profile", profile]);
    shell::run(cargo.args(packages.map(|package| format!("-p{package}"))))?;

    let (name, built) = (format!("weftline-{VERSION}-windows-x86_64"), windows::folder(profile)?);
    let root = Tree(scratch.join(&name));
    // One library is the C API, the provider, and a libfabric that has only that provider.
    for (file, from) in [
        ("bin/weftline.exe", "weftline.exe"),
        ("bin/weftline.dll", "weftline_fi.dll"),
        ("lib/libfabric/libfabric.dll", "weftline_fi.dll"),
    ] {
        let mut strip = Command::new("x86_64-w64-mingw32-objcopy");
        shell::run(strip.arg("--strip-debug").arg(built.join(from)).arg(root.place(file)?))?;
    }
    import_library(&root.0.join("bin/weftline.dll"), &root.place("lib/weftline.lib")?)?;
    root.write("lib/cmake/weftline/weftline-config.cmake", fill("weftline-config-windows.cmake", &[])?)?;
    root.write(
        "lib/cmake/weftline/weftline-config-version.cmake",
        fill("weftline-config-version.cmake", &[])?,
    )?;
    root.add_headers()?;
    root.add_manual(&notices::crates_of(&packages, TARGET)?)?;

    let mut zip = Command::new("python3");
    shell::run(zip.args(["-m", "zipfile", "--create"]).arg(out.join(format!("{name}.zip"))).arg(&root.0))
}

/// For the C API alone, in Microsoft's format, which MinGW reads too.
fn import_library(library: &Path, file: &Path) -> Result<()> {
    let headers =
        shell::output(Command::new("x86_64-w64-mingw32-objdump").arg("--private-headers").arg(library))?;
    let export = |name: &str| COFFShortExport {
        name: name.into(),
        ext_name: None,
        symbol_name: None,
        import_name: None,
        export_as: None,
        ordinal: 0,
        noname: false,
        data: false,
        private: false,
        constant: false,
    };
    let names = headers.lines().filter_map(|line| Some(line.rsplit_once("] ")?.1));
    let exports: Vec<_> = names.filter(|name| name.starts_with("weftline_")).map(export).collect();
    ensure!(!exports.is_empty(), "{} exports no C API", library.display());
    Ok(write_import_library(
        &mut File::create(file)?,
        "weftline.dll",
        &exports,
        MachineTypes::AMD64,
        false,
        false,
        &[],
    )?)
}

pub fn wheel(profile: &str, scratch: &Path, out: &Path) -> Result<()> {
    let (mut pip, crates) =
        (windows::command("python3")?, notices::crates_of(&["weftline-py", "weftline-cli"], TARGET)?);
    formats::pip_wheel(&mut pip, &crates, profile, scratch, out)?;
    shell::run(&mut pip)
}
