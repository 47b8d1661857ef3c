//! UCX's UCP interface on Weftline: `libweftline_ucp.so`, which is preloaded ahead of `libucp.so.0`.
//!
//! `api` holds the exported functions. Start with `worker`, which turns them into posts on Weftline's raw layer,
//! and its completions into callbacks. Loading the library does nothing: it reaches launchers and shells too.

mod abi;
mod api;
mod context;
mod datatype;
mod staging;
mod status;
mod worker;

// The C API is part of this library, so that a C tool sees the traffic that passes through it.
use weftline_c as _;
