//! Weftline's engine: tagged messages and remote memory over whatever paths the links provide.
//!
//! [`Engine`] does no I/O and reads no clock. Its owner posts operations, lets the links deliver to
//! it (it is their [`Sink`](weftline_link::Sink)), calls [`Engine::pump`] so that it can answer,
//! tells it the time in [`Engine::tick`], and takes [`Completion`]s. This crate is internal to Weftline.

mod access;
mod atomic;
mod changes;
mod channel;
mod common;
mod completion;
mod device;
mod engine;
mod frame;
#[cfg(test)]
mod fuzz;
mod identity;
mod inbox;
pub mod limits;
mod log;
mod matching;
mod memory;
mod message;
mod notifications;
mod peer;
mod peers;
mod plan;
mod queue;
mod ranges;
mod region;
mod request;
mod send;
#[cfg(test)]
mod steps;
mod tracer;

pub use access::{AccessOptions, Place, Plain, Request, Series};
pub use atomic::{AtomicOp, AtomicRequest, Datatype};
pub use changes::{Change, PathChange, PathCounters};
pub use common::Settings;
pub use completion::{Completion, Fault, Kind, Lane, Level, OpId, Posted, Report, Step};
pub use engine::{Ahead, Borrowed, Engine, Intercept, Packet, Pending, Standing, Totals};
pub use frame::Label;
pub use identity::Identity;
pub use matching::Pattern;
pub use memory::{Source, Target};
pub use message::{ClaimId, Envelope, Room};
pub use peer::Peer;
pub use peers::{Ending, PeerEvent, Traffic};
pub use plan::{Pages, Plan, PlanError, Row};
pub use region::{AccessCounts, Notification, RegionSpec};
pub use request::{Record, RequestId, Requests};
pub use send::{Expectation, SendOptions};
