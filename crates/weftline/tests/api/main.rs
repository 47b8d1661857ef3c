//! The public API between real processes, on each link. [`job`] says how the tests are run.

mod boards;
mod calls;
mod cancel;
mod closing;
mod failures;
mod flow;
mod groups;
mod heap;
mod job;
mod joining;
mod listen;
mod messages;
#[cfg(feature = "tokio")]
mod on_tokio;
mod progress;
mod raw;
mod regions;
mod shared;
mod situations;
mod slow_peers;
mod soak;
mod soundness;
mod streams;
mod support;
mod tensors;
mod transfers;
