//! The public API between real processes, on each link. [`job`] says how the tests are run.
//!
//! Those that need a network namespace or `/proc` are for Linux alone.
#![cfg_attr(windows, allow(dead_code, unused_imports))]

mod boards;
mod calls;
mod cancel;
mod closing;
mod explanations;
mod failures;
mod flow;
mod groups;
mod heap;
mod job;
mod joining;
mod listen;
mod messages;
#[cfg(windows)]
mod nd;
#[cfg(feature = "tokio")]
mod on_tokio;
mod progress;
mod raw;
mod regions;
mod shared;
#[cfg(unix)]
mod situations;
mod slow_peers;
#[cfg(unix)]
mod soak;
mod soundness;
mod streams;
mod support;
#[cfg_attr(unix, path = "system/linux.rs")]
#[cfg_attr(windows, path = "system/windows.rs")]
mod system;
mod tensors;
mod transfers;
