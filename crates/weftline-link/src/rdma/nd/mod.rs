//! The `nd` link's own part: adapters on Windows, through version 2 of NetworkDirect's provider interface.
//!
//! That interface does not say which fabric lies under it, so every port keeps to the rules of iWARP, the strictest.

mod absent;
mod connection;
pub mod connector;
mod device;
mod queues;
mod request;
mod spi;
mod survey;
pub mod sys;

pub use self::absent::{Binder, Connection, GpuPins, Window, register_gpu_memory};
pub use self::connection::Connections;
pub use self::device::{Device, Registration};
pub use self::queues::{CompletionQueue, QueuePair, RawPair, RawQueue, SharedQueue};
use self::spi::Status;
pub use self::survey::{Port, System, describe, warnings};

pub const RAISE_THE_LIMIT: &str = "the adapter or the host has no room to pin more memory";
pub const CHECK_THE_PORTS: &str = "check the adapters with `Get-NetAdapterRdma`, and WEFTLINE_VERBS_DEVICES";

/// An adapter has no events of its own.
pub type WatchedDevice = std::sync::Arc<Device>;

pub fn explain_completion(_port: &Port, completion: &sys::Completion) -> String {
    let status = Status(completion.status);
    let guess = match status {
        Status::IO_TIMEOUT => "the peer has ended, or a cable or switch is down",
        Status::REMOTE_ERROR => "the peer revoked the memory while it was being accessed",
        Status::ACCESS_VIOLATION => "a buffer was freed while it was in use",
        Status::BUFFER_OVERFLOW => "the peer sent more than a packet holds",
        Status::CANCELED => "the peer has ended, or the connection had failed before",
        _ => "the adapter or its driver is at fault; see the system's event log",
    };
    format!("a request ended with {status}; likely {guess}")
}
