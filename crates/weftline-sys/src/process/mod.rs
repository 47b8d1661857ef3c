//! This process's identity and exit, and what it can learn of another.

#[cfg(windows)]
mod exit;
#[cfg(unix)]
mod linux;
#[cfg(windows)]
mod windows;

use std::io;

#[cfg(windows)]
pub use self::exit::*;
#[cfg(unix)]
pub use self::linux::*;
#[cfg(windows)]
pub use self::windows::*;

/// A user of this host, by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct User(pub u32);

impl User {
    /// The administrator. On Windows nobody is.
    pub const ROOT: Self = Self(0);
}

/// An address and a length in another process.
pub type RemoteBytes = [usize; 2];

/// The most parts that each list of [`read_memory`] may have.
pub const MAX_READ_PARTS: usize = 1024;

/// Why a copy between processes copied nothing.
#[derive(Debug)]
pub enum CopyError {
    /// These bytes cannot be reached, though others may be.
    BadRange(io::Error),
    /// The kernel forbids the call, or the process has gone.
    Refused(io::Error),
}
