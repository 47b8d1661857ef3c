//! Weftline's engine: tagged messages and remote memory over whatever paths the links provide.
//!
//! [`Engine`] does no I/O and reads no clock. Its owner posts operations, lets the links deliver to
//! it (it is their [`Sink`](weftline_link::Sink)), calls [`Engine::pump`] so that it can answer,
//! tells it the time in [`Engine::tick`], and takes [`Completion`]s. This crate is internal to Weftline.

mod access;
mod changes;
mod channel;
mod completion;
mod device;
mod dispatch;
mod engine;
mod express;
mod frame;
#[cfg(test)]
mod fuzz;
mod inbound;
pub mod limits;
mod matching;
mod memory;
mod peers;
mod pending;
mod ranges;
mod receive;
mod send;
mod stop;
mod traced;
mod transfer;

pub use access::{
    AccessOptions, AtomicOp, AtomicRequest, Datatype, Notification, Place, RegionSpec, Request,
};
pub use changes::{Change, PathChange, PathCounters};
pub use completion::{Completion, Fault, Kind, Lane, Level, OpId, Posted, Report};
pub use dispatch::Standing;
pub use engine::{Engine, Settings};
pub use matching::Pattern;
pub use memory::{Source, Target};
pub use peers::{Ending, Peer, PeerEvent, Traffic};
pub use pending::Pending;
pub use receive::{ClaimId, Envelope, Room};
pub use send::SendOptions;
