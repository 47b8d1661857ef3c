//! Mappings of memory: private, shared with other processes, or of a file.

#[cfg(unix)]
mod linux;
mod pages;
#[cfg(windows)]
mod windows;
mod words;

#[cfg(unix)]
pub use self::linux::*;
#[cfg(windows)]
pub use self::windows::*;

pub use self::pages::Pages;
pub use self::words::{leak_file_words, leak_words};

/// Asks for the cache line `AHEAD` bytes past an address, so that a later store to it does not wait. It need not
/// be valid.
#[inline(always)]
pub fn prefetch_for_writing<const AHEAD: usize>(_at: *const u8) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: it is a hint, which touches no memory and never faults.
    unsafe {
        std::arch::asm!("prefetchw [{} + {}]", in(reg) _at, const AHEAD, options(nostack, preserves_flags, readonly));
    }
}

/// Which of several calls the kernel refused.
#[derive(Debug)]
pub struct StepFailed {
    /// The call or the file, for people.
    pub step: &'static str,
    /// The kernel's answer.
    pub source: std::io::Error,
}
