//! `weftline._native`: the blocking API, and the operations that `weftline.aio` awaits.
//!
//! Each call is written once, as an `async` block, and [`pace`] either runs it to its end or hands it
//! to asyncio. What Python programmers read is in `python/weftline/_native.pyi`.
#![cfg(feature = "python")]
#![allow(clippy::too_many_arguments, reason = "most are keywords in Python")]

mod closable;
mod dlpack;
mod endpoint;
mod errors;
mod event_loop;
mod grant;
mod group;
mod handle;
mod indices;
mod log;
mod markers;
mod meeting;
mod memory;
mod messages;
mod ndarray;
mod opened;
mod operation;
mod pace;
mod page_numbers;
mod parts;
mod plan;
mod raised;
mod region;
mod remote;
mod rpc;
mod shape;
mod site;
mod starter;
mod stream;
mod tensors;
mod values;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        endpoint::{Endpoint, Listener},
        event_loop::{Bell, Watch},
        grant::{Grant, Keys},
        group::Ranks,
        handle::{Handle, wait_all, wait_any},
        log::finish_log,
        markers::{mark, pop_range, push_range, start_range, stop_range},
        meeting::Meeting,
        opened::{close_all, note_fork},
        operation::Operation,
        plan::Plan,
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
