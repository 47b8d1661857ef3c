//! What a program can do to its address space on Linux.

use anyhow::{Result, ensure};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use rustix::process::{Pid, WaitOptions, waitpid};
use weftline::PageBuffer;

pub const IDLE_SHELL: [&str; 3] = ["/bin/sh", "-c", ":"];

/// Puts fresh pages under a buffer in the way of that number, and returns whether there is such a way.
pub fn replace_pages(buffer: &mut PageBuffer, way: usize) -> Result<bool> {
    let (start, len, rights) = (buffer.as_mut_ptr().cast(), buffer.len(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: each leaves fresh pages under the whole buffer, which nothing else borrows.
    unsafe {
        match way {
            0 => mm::madvise(start, len, Advice::LinuxDontNeed)?,
            1 => _ = mm::mmap_anonymous(start, len, rights, MapFlags::PRIVATE | MapFlags::FIXED)?,
            2 => {
                let other = mm::mmap_anonymous(std::ptr::null_mut(), len, rights, MapFlags::PRIVATE)?;
                mm::mremap_fixed(other, len, len, MremapFlags::MAYMOVE, start)?;
            }
            _ => return Ok(false),
        }
    }
    Ok(true)
}

/// A forked child that looks at some bytes a little later, unless `RDMAV_FORK_SAFE` hides them from it.
pub struct Fork(Option<Pid>);

impl Fork {
    /// # Safety
    /// `start` has as many bytes as `expected`.
    pub unsafe fn expecting(start: *const u8, expected: &[u8]) -> Result<Self> {
        let is_hidden = std::env::var_os("RDMAV_FORK_SAFE").is_some();
        // SAFETY: the child only reads memory, sleeps and exits.
        let child = unsafe {
            match libc::fork() {
                0 => {
                    libc::usleep(30_000);
                    libc::_exit(
                        (!is_hidden && std::slice::from_raw_parts(start, expected.len()) != expected).into(),
                    )
                }
                child => child,
            }
        };
        ensure!(child > 0, "fork: {}", std::io::Error::last_os_error());
        Ok(Self(Pid::from_raw(child)))
    }

    /// Whether it saw what it expected.
    pub fn wait(self) -> Result<bool> {
        Ok(waitpid(self.0, WaitOptions::empty())?.is_some_and(|(_, status)| status.exit_status() == Some(0)))
    }
}
