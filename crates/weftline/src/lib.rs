//! Messages and remote memory between processes, over the fastest link at hand.

pub mod config;
mod datagram;

pub use config::{Config, ConfigError, CrossCopy, Progress, Wanted};
pub use datagram::{Datagram, DatagramSocket};
