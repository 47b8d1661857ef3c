//! Which host this is. What the system will not tell is left empty.

#[cfg(unix)]
mod linux;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use self::linux::*;
#[cfg(windows)]
pub use self::windows::*;
