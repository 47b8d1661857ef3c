//! The operating system's calls, behind small safe types. This crate is internal to Weftline.
//!
//! Each module does one job, and its interface says what is wanted and not how a system does it. No type
//! of `libc`, `rustix`, `socket2` or `windows-sys` leaves the crate. Errors are the standard library's.
//! Policy, such as which timeout to set or what to log, belongs to the caller.

pub mod c_library;
pub mod clock;
pub mod descriptor;
pub mod event;
pub mod fence;
pub mod file;
pub mod foreign;
pub mod fork;
pub mod host;
mod io_vec;
pub mod library;
pub mod limits;
pub mod memory;
pub mod net;
#[cfg(windows)]
pub mod network_direct;
pub mod poll;
pub mod process;
pub mod thread;
#[cfg(windows)]
mod windows;

pub use io_vec::{IoVec, IoVecMut};

/// Whether the parts that only Linux has can be tried.
pub const IS_LINUX: bool = cfg!(target_os = "linux");
