//! Remote procedure calls: a request and its reply, each a small header and a body of any size.
//!
//! ```
//! # fn main() -> weftline::Result<()> {
//! use weftline::SharedEndpoint;
//! use weftline::rpc::{Client, Server};
//!
//! let (here, there) = (SharedEndpoint::open()?, SharedEndpoint::open()?);
//! let server = Server::new(&there, 1)?;
//! let serving = std::thread::spawn(move || {
//!     let mut request = server.recv()?;
//!     let mut text = request.body_to_vec(1 << 20)?;
//!     text.reverse();
//!     request.reply_with(b"done", text).detach();
//!     weftline::Result::Ok(())
//! });
//!
//! let client = Client::new(&here, here.peer(&there.address()), 1);
//! let mut reply = client.call(b"reverse", b"stressed")?;
//! assert_eq!(reply.header(), b"done");
//! assert_eq!(reply.body_to_vec(1 << 20)?, b"desserts");
//! # serving.join().unwrap()
//! # }
//! ```
//!
//! A header and a body that together have at most [`MAX_HEADER`] bytes travel as one message. A longer
//! body is sent from the caller's buffer, and moves once its receiver has said where to.

mod calls;
mod client;
mod message;
mod requests;
mod server;

use std::collections::VecDeque;

pub use client::{Call, Client};
use hashbrown::HashMap;
pub use message::Message;
pub use server::{Request, Server};

use crate::Peer;
use crate::shared::parcel::Slots;

/// The most bytes in a header.
pub const MAX_HEADER: usize = 4096;
/// How many requests may wait at one server. Further calls fail as
/// [`Overloaded`](crate::Error::Overloaded).
pub const BACKLOG: usize = 1 << 16;
/// How many of one endpoint's one-way calls may wait at one server. Further ones wait at the caller.
pub const ONE_WAY_WINDOW: usize = 1024;

/// An endpoint's calls, as a client and as a server.
#[derive(Default)]
pub(crate) struct Calls {
    outgoing: Slots<calls::Entry>,
    windows: HashMap<(Peer, u16), calls::Window>,
    /// By port, the requests that have yet to be taken.
    servers: HashMap<u16, VecDeque<requests::Arrived>>,
    /// For each client, the id of the call that it awaits in each of its slots.
    awaited: HashMap<Peer, Vec<u64>>,
}
