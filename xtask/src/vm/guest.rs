//! Boots Debian's kernel under QEMU's emulation, with this machine's files read-only and no network adapter.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::shell;

const MODULES: [&str; 9] = [
    "virtio_pci",
    "9pnet_virtio",
    "9p",
    "crc32_generic",
    "crc32c_generic",
    "libcrc32c",
    "dummy",
    "rdma_rxe",
    "rdma_ucm",
];
const NEEDS: &str = "the guest needs Debian 12 with qemu-system-x86, busybox-static, cpio, kmod, iproute2 and ibverbs-providers";

fn only_entry(folder: &Path, prefix: &str) -> Result<PathBuf> {
    let mut entries = fs::read_dir(folder)?.flatten();
    let found = entries.find(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
    Ok(found.with_context(|| format!("no {prefix}* in {}", folder.display()))?.path())
}

/// A folder with `vmlinuz` and `modules`, from Debian's kernel package. It is fetched once.
pub fn kernel(target: &Path) -> Result<PathBuf> {
    let kept = target.join("rdma-guest");
    if !kept.join("version").exists() {
        let _ = fs::remove_dir_all(&kept);
        fetch_kernel(target, &kept).context(NEEDS)?;
    }
    Ok(kept)
}

fn fetch_kernel(target: &Path, kept: &Path) -> Result<()> {
    let work = tempfile::tempdir_in(target)?;
    let (unpacked, fresh) = (work.path().join("unpacked"), work.path().join("fresh"));
    let depends = shell::output(Command::new("apt-cache").args(["depends", "linux-image-amd64"]))?;
    let package = depends.split_whitespace().skip(1).find(|word| word.starts_with("linux-image-"));
    let package = package.context("apt knows no kernel package; run `apt-get update`")?;
    shell::run(Command::new("apt-get").args(["download", "-q", package]).current_dir(&work))?;
    shell::run(Command::new("dpkg-deb").arg("-x").arg(only_entry(work.path(), package)?).arg(&unpacked))?;
    let version = package.trim_start_matches("linux-image-");
    shell::run(Command::new("/sbin/depmod").arg("-b").arg(&unpacked).arg(version))?;
    let mut modprobe = Command::new("/sbin/modprobe");
    let plan = shell::output(
        modprobe.args(["-a", "--show-depends", "-S", version, "-d"]).arg(&unpacked).args(MODULES),
    )?;
    let mut order = String::new();
    fs::create_dir_all(fresh.join("modules"))?;
    for file in plan.lines().filter_map(|line| line.strip_prefix("insmod ")?.split_inclusive(".ko").next()) {
        let name = file.rsplit('/').next().unwrap_or(file);
        if order.lines().all(|known| known != name) {
            fs::copy(file, fresh.join("modules").join(name))?;
            order += &format!("{name}\n");
        }
    }
    fs::write(fresh.join("modules/order"), order)?;
    fs::write(fresh.join("version"), version)?;
    fs::rename(only_entry(&unpacked.join("boot"), "vmlinuz")?, fresh.join("vmlinuz"))?;
    Ok(fs::rename(fresh, kept)?)
}

/// Adds Soft-iWARP to a `kernel`, once. Debian leaves it out, so it is built from the kernel's source package.
pub fn add_soft_iwarp(kernel: &Path, target: &Path) -> Result<()> {
    if kernel.join("modules/siw.ko").exists() {
        return Ok(());
    }
    let (work, version) = (tempfile::tempdir_in(target)?, fs::read_to_string(kernel.join("version"))?);
    let mut build = Command::new("bash");
    build.args(["-c", include_str!("build_siw.sh"), "build_siw", &version]).arg(kernel.join("modules"));
    shell::run(build.current_dir(&work)).context("cannot build Soft-iWARP")
}

/// The guest shares this counter. Measuring it for itself on a busy host, it can be out severalfold.
fn time_stamp_khz() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
    // Zero leaves the measuring to the guest.
    #[cfg(not(target_arch = "x86_64"))]
    let ticks = || 0_u64;
    let (started, first) = (Instant::now(), ticks());
    std::thread::sleep(Duration::from_millis(200));
    ((ticks() - first) as f64 / started.elapsed().as_secs_f64() / 1e3) as u64
}

/// Runs a bash script in the guest, at the root of the workspace, and fails if it does.
pub fn run(kernel: &Path, driver: &str, script: &str, target: &Path, limit_seconds: u32) -> Result<()> {
    let work = tempfile::tempdir()?;
    let root = work.path().join("root");
    fs::create_dir_all(root.join("bin"))?;
    fs::copy("/bin/busybox", root.join("bin/busybox")).context(NEEDS)?;
    shell::run(Command::new("cp").arg("-r").arg(kernel.join("modules")).arg(&root))?;
    fs::write(root.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;
    fs::write(root.join("folders"), format!("{}\n{}\n", shell::root().display(), target.display()))?;
    fs::write(
        root.join("job"),
        format!("export DRIVER={driver}\n{}{script}\n", include_str!("prologue.sh")),
    )?;
    let mut archive = Command::new("sh");
    archive.args(["-c", "find . | cpio -o -H newc --quiet"]).current_dir(&root);
    shell::run(archive.stdout(File::create(work.path().join("initrd"))?)).context(NEEDS)?;

    let mut qemu = Command::new("timeout");
    qemu.args(["--foreground", &limit_seconds.to_string(), "qemu-system-x86_64"])
        .current_dir(&work)
        .stdin(Stdio::null());
    qemu.args(
        "-accel tcg,thread=multi -cpu max -smp 2 -m 2G -nodefaults -display none -no-reboot".split(' '),
    );
    qemu.args("-serial stdio -serial file:status -initrd initrd -kernel".split(' '))
        .arg(kernel.join("vmlinuz"));
    qemu.arg("-append").arg(format!(
        "console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off tsc=reliable tsc_early_khz={}",
        time_stamp_khz()
    ));
    for tag in ["host", "view"] {
        qemu.args([
            "-virtfs",
            &format!("local,path=/,mount_tag={tag},security_model=none,readonly=on,multidevs=remap"),
        ]);
    }
    match qemu.status().context("cannot start timeout")?.code() {
        Some(0) => {}
        Some(124) => bail!("the guest did not finish in {limit_seconds} s"),
        _ => bail!("QEMU failed; {NEEDS}"),
    }
    match fs::read_to_string(work.path().join("status"))?.trim() {
        "0" => Ok(()),
        "" => bail!("the guest crashed"),
        status => bail!("the guest's job failed with status {status}"),
    }
}
