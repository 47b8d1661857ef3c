//! Asymmetric memory fences.
//!
//! The frequent side of an exchange runs only a compiler fence. The rare side calls one of these, which
//! has the kernel run a full fence on every core that the other side may be using.

#[cfg(unix)]
mod linux;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use self::linux::*;
#[cfg(windows)]
pub use self::windows::*;
