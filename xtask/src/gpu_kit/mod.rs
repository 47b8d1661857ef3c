//! `cargo xtask gpu-kit`: one folder that tests and measures Weftline on a machine with a GPU and no Rust.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::{mpi, shell, vm};

const GLIBC: [&str; 5] = ["libc.so", "libm.so", "libdl.so", "libpthread.so", "librt.so"];
const MOST_BYTES: u64 = 50 << 20;
/// The variable keeps the Python module from linking to this machine's `libpython`.
const BUILD: &str = "build --workspace --lib --bin weftline --features weftline-py/python \
                     --config env.PYO3_BUILD_EXTENSION_MODULE='1'";

#[derive(clap::Args)]
pub struct Args {
    /// Cargo's profile for the command and the Python package
    #[arg(long, default_value = "release")]
    profile: String,
    /// The folder to fill [default: gpu-kit in Cargo's target folder]
    #[arg(long)]
    out: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let kit =
        args.out.clone().map_or_else(|| shell::target_folder().map(|target| target.join("gpu-kit")), Ok)?;
    let programs = tempfile::tempdir()?;
    // Unoptimised, the tests alone would fill half of the kit.
    vm::build("test --no-run --workspace --test device --test gpu", "quick", programs.path())?;
    vm::build(BUILD, &args.profile, programs.path())?;

    let package = kit.join("python/weftline");
    fs::create_dir_all(&package)?;
    fs::create_dir_all(kit.join("libfabric"))?;
    let built = |name| fs::read_link(programs.path().join("weftline")).map(|file| file.with_file_name(name));
    build_c_tests(&built("libweftline.so")?, programs.path())?;
    let switches = shell::root().join("xtask/src/gpu_kit/switches.c");
    shell::run(
        Command::new("cc")
            .args(["-O2", "-Wall"])
            .arg(switches)
            .args(["-ldl", "-o"])
            .arg(programs.path().join("switches")),
    )?;
    let provider_tests = mpi::build_provider_tests(programs.path())?;
    let mut binaries = vec![
        (built("libweftline_fi.so")?, kit.join("libweftline_fi.so")),
        (built("libweftline_nccl.so")?, kit.join("libnccl-net-weftline.so")),
        (built("libweftline_roctx.so")?, kit.join("libweftline_roctx.so")),
        (built("libweftline_py.so")?, package.join("_native.abi3.so")),
    ];
    for program in fs::read_dir(&programs)? {
        let program = program?;
        binaries.push((program.path(), kit.join(program.file_name())));
    }
    for (name, library) in libraries_of(&provider_tests)? {
        binaries.push((library, kit.join("libfabric").join(name)));
    }
    let mut bytes = 0;
    for (binary, copy) in binaries {
        shell::run(Command::new("strip").arg(binary).arg("-o").arg(&copy))?;
        bytes += copy.metadata()?.len();
    }
    for source in fs::read_dir(shell::root().join("crates/weftline-py/python/weftline"))? {
        let source = source?;
        if source.path().extension().is_some_and(|extension| extension == "py") {
            bytes += fs::copy(source.path(), package.join(source.file_name()))?;
        }
    }
    ensure!(bytes < MOST_BYTES, "the kit has {bytes} bytes, and must stay under {MOST_BYTES}");
    // The C tests ask for the provider's file under the library's name.
    let soname = kit.join("libweftline.so.0");
    if !soname.is_symlink() {
        std::os::unix::fs::symlink("libweftline_fi.so", soname)?;
    }
    let version = shell::output(Command::new("pkg-config").args(["--modversion", "libfabric"]))?;
    fs::write(kit.join("libfabric/major"), version.split('.').next().unwrap_or_default())?;
    fs::write(kit.join("exchange.py"), include_str!("exchange.py"))?;
    fs::write(kit.join("nccl.py"), include_str!("nccl.py"))?;
    fs::write(kit.join("run"), include_str!("run.sh"))?;
    fs::set_permissions(kit.join("run"), fs::Permissions::from_mode(0o755))?;
    println!("Copy {} ({} MiB) to a machine with a GPU, and start ./run in it.", kit.display(), bytes >> 20);
    Ok(())
}

/// The double only satisfies the linker. The program loads the machine's own driver.
fn build_c_tests(library: &Path, programs: &Path) -> Result<()> {
    let folder = shell::root().join("crates/weftline-c");
    let driver = Path::new(weftline_gpu_doubles::DIRECTORY).join("libcuda.so.1");
    let mut compile = Command::new("cc");
    compile.arg("-I").arg(folder.join("include")).arg(folder.join("tests/gpu.c")).arg(library).arg(driver);
    shell::run(compile.arg("-o").arg(programs.join("c_test")))
}

/// The names and paths of the libraries that `program` loads, apart from the C library's own.
fn libraries_of(program: &Path) -> Result<Vec<(String, PathBuf)>> {
    let mut libraries = Vec::new();
    for line in shell::output(Command::new("ldd").arg(program))?.lines() {
        if let [name, "=>", path, ..] = line.split_whitespace().collect::<Vec<_>>()[..]
            && !GLIBC.iter().any(|own| name.starts_with(own))
        {
            libraries.push((name.into(), path.into()));
        }
    }
    Ok(libraries)
}
