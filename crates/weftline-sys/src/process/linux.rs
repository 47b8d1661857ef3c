//! On Linux.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{
    PTracer, Pid, Signal, getuid, kill_process, set_parent_process_death_signal, set_ptracer,
};

use crate::{IoVec, IoVecMut};

use super::{CopyError, RemoteBytes, User};

/// Has a command start with the signal mask that this thread has now, whatever it blocks meanwhile.
pub fn keep_signal_mask(command: &mut Command) {
    // SAFETY: zeros are a valid set, which the call fills. The child's one call is safe after a fork.
    unsafe {
        let mut mask = std::mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, std::ptr::null(), &mut mask);
        command.pre_exec(move || {
            libc::pthread_sigmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut());
            Ok(())
        });
    }
}

/// Has this process end when the one that started it does, unless that has ended already.
pub fn end_with_parent() -> io::Result<()> {
    Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// Asks a child to end, in a way that it can pass on.
pub fn terminate(child: &mut Child) -> io::Result<()> {
    Ok(kill_process(Pid::from_child(child), Signal::TERM)?)
}

/// The short name of this process's program, or nothing.
pub fn program_name() -> String {
    crate::host::read_line("/proc/self/comm")
}

/// The same for any process.
pub fn program_name_of(pid: u32) -> String {
    crate::host::read_line(&format!("/proc/{pid}/comm"))
}

/// Whether a signal or a debugger has stopped a process.
pub fn is_stopped(pid: u32) -> bool {
    let stat = crate::host::read_line(&format!("/proc/{pid}/stat"));
    stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with(['T', 't']))
}

/// A process, then its parent, and so on.
fn lineage(pid: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(pid), |pid| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    })
}

/// Where Yama lets only a process's ancestors copy from it, lets `peer` do so too, if one launcher started both.
/// That opens this process to all that the launcher has started, and to no other.
pub fn allow_copies_by(peer: i32) {
    /// This process, two wrappers and the launcher.
    const GENERATIONS: usize = 4;
    /// The kernel remembers one process, so a nearer one must not replace it.
    static FARTHEST: AtomicUsize = AtomicUsize::new(0);
    if crate::limits::ptrace_scope() != 1 || crate::limits::may_trace_any_process() {
        return;
    }
    let theirs: Vec<_> = lineage(peer as u32).take(GENERATIONS).collect();
    let mut ours = lineage(std::process::id()).take(GENERATIONS).enumerate();
    if let Some((generation, launcher)) = ours.find(|(_, pid)| *pid > 1 && theirs.contains(pid))
        && launcher != peer as u32
        && FARTHEST.fetch_max(generation, Ordering::Relaxed) <= generation
        && let Some(launcher) = Pid::from_raw(launcher as i32)
    {
        // Without it, long messages are copied through shared buffers.
        let _ = set_ptracer(PTracer::ProcessID(launcher));
    }
}

/// The command line of this process's parent, then of that one's, and so on.
pub fn ancestors_arguments() -> impl Iterator<Item = Vec<String>> {
    lineage(std::os::unix::process::parent_id()).filter_map(|pid| {
        let line = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        Some(String::from_utf8_lossy(&line).split('\0').map(String::from).collect())
    })
}

/// A number that is the same for two processes of one boot when their process ids mean the same, or zero.
pub fn pid_namespace() -> u64 {
    std::fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino())
}

impl User {
    /// The user who started this process.
    pub fn current() -> Self {
        Self(getuid().as_raw())
    }
}

/// Copies `from`, in process `pid`, to `into`, in order. Returns how many bytes came.
pub fn read_memory(pid: i32, into: &mut [IoVecMut<'_>], from: &[RemoteBytes]) -> Result<usize, CopyError> {
    let (local, remote) = (into.as_ptr().cast(), from.as_ptr().cast());
    // SAFETY: both lists are laid out as `iovec`s, and the kernel writes only to what `into` lends.
    copied(unsafe { libc::process_vm_readv(pid, local, into.len() as _, remote, from.len() as _, 0) })
}

/// The same the other way.
pub(crate) fn write_memory(pid: i32, from: &[IoVec<'_>], into: &[RemoteBytes]) -> Result<usize, CopyError> {
    let (local, remote) = (from.as_ptr().cast(), into.as_ptr().cast());
    // SAFETY: both lists are laid out as `iovec`s. The kernel only reads here, and writes in the other process.
    copied(unsafe { libc::process_vm_writev(pid, local, from.len() as _, remote, into.len() as _, 0) })
}

fn copied(result: isize) -> Result<usize, CopyError> {
    usize::try_from(result).map_err(|_| {
        let error = io::Error::last_os_error();
        match error.raw_os_error() {
            Some(libc::EFAULT | libc::ENOMEM | libc::EINVAL) => CopyError::BadRange(error),
            _ => CopyError::Refused(error),
        }
    })
}

/// Has `handler` run when the process exits, or before this code is unloaded. Handlers run last to first.
pub fn run_at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function, and is never called after its code is unloaded.
    unsafe { libc::atexit(handler) };
}
