//! Sockets and network interfaces. Every socket is non-blocking, closes on exec and raises no signal.

mod batch;
#[cfg(unix)]
mod linux;
mod raw_address;
mod socket;
mod types;
#[cfg(windows)]
mod windows;

pub use self::batch::{Arrival, BatchSocket, SendError};
#[cfg(unix)]
pub use self::linux::*;
pub use self::raw_address::RawAddress;
pub use self::types::{Interface, Keepalive, LocalName, Received, TcpInfo};
#[cfg(windows)]
pub use self::windows::*;
