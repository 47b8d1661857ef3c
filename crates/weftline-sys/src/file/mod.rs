//! What the standard library offers for files on only some systems: privacy, access by offset, and the places
//! of settings.

#[cfg(unix)]
mod linux;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use self::linux::*;
#[cfg(windows)]
pub use self::windows::*;
