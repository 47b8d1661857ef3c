//! `weftline._native`: the blocking API, and the operations that `weftline.aio` awaits.
//!
//! Each call is written once, as an `async` block, and [`pace`] either runs it to its end or hands it
//! to asyncio. What Python programmers read is in `python/weftline/_native.pyi`.
#![cfg(feature = "python")]
#![allow(clippy::too_many_arguments, reason = "most are keywords in Python")]

mod dlpack;
mod endpoint;
mod errors;
mod event_loop;
mod markers;
mod memory;
mod messages;
mod pace;
mod region;
mod remote;
mod rpc;
mod stream;
mod values;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        endpoint::{Endpoint, Listener, close_all, note_fork},
        event_loop::{Bell, Operation},
        markers::{mark, pop_range, push_range, start_range, stop_range},
        region::Region,
        rpc::{Request, Server},
        stream::{Stream, StreamListener},
        values::{Address, Departure, Envelope, Key, Notification, PathChange, Peer},
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
