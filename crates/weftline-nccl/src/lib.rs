//! Weftline as a network plug-in for NCCL and RCCL. `docs/nccl.md` is its manual.
//!
//! NCCL finds one of the `tables`, whose entries are the `calls`. Those check their arguments and pass
//! them to the process's one `Net`, which turns each NCCL connection into a tag on a Weftline endpoint.
//!
//! "NCCL's contract" is what its plug-in guide demands of a caller: a pointer that is not null is valid
//! for the call, and a transfer's buffer stays valid until its request is done, its memory is
//! deregistered or its connection is closed.

pub mod abi;
mod calls;
mod closing;
mod device;
mod error;
mod handle;
mod log;
mod net;
mod port;
mod staging;
mod tables;
