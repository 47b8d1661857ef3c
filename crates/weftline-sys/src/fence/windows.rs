//! On Windows, which has one only within a process.

use std::io;

use windows_sys::Win32::System::Threading::FlushProcessWriteBuffers;

/// Lets this process use [`across_threads`], and returns whether it can.
pub fn enable_across_threads() -> bool {
    true
}

/// Acts as a full fence in every thread of this process.
pub fn across_threads() -> io::Result<()> {
    // SAFETY: it touches no memory.
    unsafe { FlushProcessWriteBuffers() };
    Ok(())
}

/// Says that [`across_processes`] does not work.
pub fn enable_across_processes() -> bool {
    false
}

/// It fails.
pub fn across_processes() -> io::Result<()> {
    Err(crate::windows::linux_only())
}
