//! The system's clocks as plain nanoseconds, which can be stored and compared between processes.

#[cfg(unix)]
mod linux;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use self::linux::*;
#[cfg(windows)]
pub use self::windows::*;
