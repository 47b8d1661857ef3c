//! Passes signals on to the launcher, so that a scheduler or `timeout` can still end or suspend the job.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal, kill, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

/// Lets signals end this process again.
pub fn stop_forwarding() -> Result<()> {
    Ok(SigSet::all().thread_unblock()?)
}

/// As a shell gives it.
pub fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

/// Runs the command. The signals are caught before it starts, so that none can end us and leave it running.
pub fn forward_until_exit(command: &mut Command) -> Result<ExitStatus> {
    use Signal::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
    let watched =
        SigSet::from_iter([SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2]);
    weftline_sys::process::keep_signal_mask(command);
    watched.thread_block()?;
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC)?;
    let mut job =
        command.spawn().with_context(|| format!("cannot start {}", command.get_program().display()))?;
    loop {
        if let Some(status) = job.try_wait()? {
            return Ok(status);
        }
        let Some(info) = signals.read_signal()? else { continue };
        // What the kernel sends (Ctrl-C) has reached the launcher too, which takes a second as "abort".
        if info.ssi_code <= 0 {
            kill(Pid::from_raw(job.id() as i32), Signal::try_from(info.ssi_signo as i32)?)?;
        }
        // A shell takes the terminal back only once this process has stopped.
        if info.ssi_signo == SIGTSTP as u32 {
            raise(Signal::SIGSTOP)?;
        }
    }
}
