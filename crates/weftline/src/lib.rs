//! Messages and remote memory between processes, over the fastest link at hand.

pub mod config;

pub use config::{Config, ConfigError, CrossCopy, Progress, Wanted};
