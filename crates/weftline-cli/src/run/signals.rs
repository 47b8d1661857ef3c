//! Passes signals on to the launcher, so that a scheduler or `timeout` can still stop the job.

use std::process::{Child, ExitStatus};

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

pub fn forward_until_exit(job: &mut Child) -> Result<ExitStatus> {
    use Signal::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    let watched = SigSet::from_iter([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]);
    watched.thread_block()?;
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC)?;
    loop {
        if let Some(status) = job.try_wait()? {
            return Ok(status);
        }
        let Some(info) = signals.read_signal()? else { continue };
        // What the kernel sends (Ctrl-C) has reached the launcher too, which takes a second as "abort".
        if info.ssi_code <= 0 {
            kill(Pid::from_raw(job.id() as i32), Signal::try_from(info.ssi_signo as i32)?)?;
        }
    }
}
