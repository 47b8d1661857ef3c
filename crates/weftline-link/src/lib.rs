//! Weftline's links: the ways to carry frames between endpoints, behind one contract.
//!
//! Two things matter here. [`Link`] and [`Sink`] are the contract between a link and the engine,
//! and [`Links`] is every link of an endpoint as one. This crate is internal to Weftline.

mod address;
mod burst;
mod cipher;
pub mod conformance;
mod connect;
mod contract;
mod copy;
mod descriptors;
#[cfg(test)]
mod fuzz;
mod gather;
mod greeted;
mod ids;
mod io_vec;
mod links;
mod loopback;
mod memmove;
mod meter;
mod news;
pub mod ofi;
mod options;
pub mod packet;
mod plugin;
mod plugin_names;
mod poller;
mod protection;
#[cfg_attr(not(feature = "verbs"), path = "rdma/absent.rs")]
pub mod rdma;
mod records;
mod shared_memory;
mod shm;
mod span;
pub mod stream;
mod sync;
mod tcp;
pub mod udp;

pub use address::{Address, AddressError, EndpointId};
pub use memmove::{overwrites_blindly, prefetch};

pub use burst::Burst;
pub use connect::{Notice, Secret, WIRE_VERSION, expected_protection};
pub use contract::*;
pub use copy::scatter as scatter_past_cache;
pub use greeted::Greeted;
pub use ids::{LinkId, PathId};
pub use links::Links;
pub use options::Options;
pub use plugin::Plugin;
pub use poller::{Poller, Watched};
pub use protection::{Encryption, Protection};
pub use shared_memory::SharedMemory;
pub use shm::{Answer, Glance, InPlace, InPlaceLink};
pub use span::{Span, SpanMut};
pub use tcp::BULK_BYTES as TCP_BULK_BYTES;
pub use weftline_sys::poll::Interest;

/// A system error for people, with the limit and the remedy where it is a limit that was met.
pub fn explain(error: &std::io::Error) -> String {
    match weftline_probe::descriptor_limit().soft {
        Some(limit) if weftline_sys::descriptor::is_exhausted(error) => {
            format!("this process is at its limit of {limit} open descriptors; raise it with `ulimit -n`")
        }
        _ => error.to_string(),
    }
}
