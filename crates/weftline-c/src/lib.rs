//! The C API. `cargo header` makes `include/weftline.h` from these items and their comments, which
//! are therefore written for C programmers.
//!
//! Throughout, "the contract" is what that header demands of a call's arguments: handles are open,
//! and pointers are null or valid for their stated lengths until the operation has completed.
#![allow(non_camel_case_types)]
#![allow(clippy::missing_safety_doc, reason = "the contract is stated once, above")]

pub mod address;
pub mod body;
mod boundary;
pub mod client;
pub mod collective;
pub mod completion;
pub mod counters;
pub mod endpoint;
pub mod group;
pub mod listen;
pub mod message;
pub mod options;
pub mod paths;
pub mod plan;
pub mod region;
pub mod remote;
pub mod server;
pub mod status;
pub mod stream;
pub mod tensor;
/// cbindgen:ignore
pub mod trace;
