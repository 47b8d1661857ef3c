//! Messages and remote memory between processes, over the fastest link at hand.
//!
//! Open an [`Endpoint`], give its [`Address`] to another process by any means, and send:
//!
//! ```
//! # fn main() -> weftline::Result<()> {
//! let mut alice = weftline::Endpoint::open()?;
//! let mut bob = weftline::Endpoint::open()?;
//!
//! let to_bob = alice.peer(&bob.address());
//! alice.send(to_bob, 7, b"hello")?;
//!
//! let (envelope, bytes) = bob.recv_vec(7, 1024)?;
//! assert_eq!((envelope.tag, &bytes[..]), (7, &b"hello"[..]));
//! # Ok(())
//! # }
//! ```
//!
//! There are three ways to run an operation, which may be mixed:
//!
//! | | calls | memory |
//! |---|---|---|
//! | blocking | [`send`](Endpoint::send), [`recv`](Endpoint::recv), [`put`](Endpoint::put), … | borrowed, and left alone after the call |
//! | non-blocking | [`start_send`](Endpoint::start_send), …, then [`wait`](Endpoint::wait) | owned, and handed back |
//! | [`raw`] | post, then poll | the caller's promise |
//!
//! A [`SharedEndpoint`] serves many threads and tasks, with a future for every operation. Byte
//! [`stream`]s, [`rpc`], [`tensor`]s and the collectives of a [`group`] run on one.

mod buffer;
pub mod config;
mod datagram;
pub mod device;
mod endpoint;
mod error;
mod event;
mod expiry;
mod finished;
mod foreign;
mod grant;
pub mod group;
mod header;
mod key_file;
mod launcher;
mod lend;
pub mod limits;
mod listen;
mod log;
mod overrides;
mod page_buffer;
mod parts;
pub mod raw;
mod region;
mod remote;
#[doc(hidden)]
pub mod report;
pub mod rpc;
mod services;
mod shared;
#[doc(hidden)]
pub mod status;
pub mod stream;
pub mod tensor;
mod traced;
mod transfer;
mod worker;

pub use buffer::Buffer;
pub use config::{Config, ConfigError, CrossCopy, Encryption, Progress, Rendezvous, Wanted};
pub use datagram::{Datagram, DatagramSocket};
pub use endpoint::{Endpoint, Path};
pub use error::{Error, GroupFault, Result};
pub use event::Event;
pub use finished::{Finished, Operation};
pub use grant::Grant;
pub use header::{Claim, Filter, Header};
pub use listen::{Connecting, Listener};
#[doc(hidden)]
pub use log::Line as LogLine;
pub use log::Log;
pub use page_buffer::PageBuffer;
pub use region::Region;
pub use remote::{Atomic, Key, Piece, Remote, Word};
#[doc(hidden)]
pub use shared::RawEndpoint;
pub use shared::{Pending, SharedEndpoint, Wait, Watch};
pub use transfer::{Plan, Transfer};
pub use weftline_link::{Address, AddressError, Protection, Rights};
pub use weftline_proto::{
    Change, Envelope, Fault, Level, Notification, PathChange, PathCounters, Peer, Row, Traffic,
};
pub use weftline_trace as trace;
pub use worker::link_options;
