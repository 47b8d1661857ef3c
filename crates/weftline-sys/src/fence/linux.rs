//! On Linux.

use std::io;

use rustix::thread::{MembarrierCommand, membarrier};

/// Lets this process use [`across_threads`], and returns whether it can.
pub fn enable_across_threads() -> bool {
    membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
}

/// Acts as a full fence in every thread of this process.
///
/// # Errors
/// It was never enabled, or a system call filter has been installed since.
pub fn across_threads() -> io::Result<()> {
    Ok(membarrier(MembarrierCommand::PrivateExpedited)?)
}

/// Has other processes' [`across_processes`] reach this one. Returns whether both that and our own work.
pub fn enable_across_processes() -> bool {
    membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok() && across_processes().is_ok()
}

/// Acts as a full fence in every process that has called [`enable_across_processes`].
///
/// # Errors
/// The kernel lacks the call, or a filter forbids it.
pub fn across_processes() -> io::Result<()> {
    Ok(membarrier(MembarrierCommand::GlobalExpedited)?)
}
