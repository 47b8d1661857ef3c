//! Sockets and network interfaces. Every socket is non-blocking, closes on exec and raises no signal.

mod batch;
mod credentials;
mod datagram;
mod interfaces;
mod listener;
mod local;
mod netlink;
mod pager;
mod raw_address;
mod socket;
mod tcp;

pub use batch::{Arrival, BatchSocket, SendError};
pub use credentials::{CredentialSocket, Sender};
pub use datagram::DatagramSocket;
pub use interfaces::{Interface, InterfaceChanges, interfaces};
pub use listener::{Listener, SocketFile};
pub use local::{LocalName, Received, remove_dead_sockets};
pub use pager::Pager;
pub use raw_address::RawAddress;
pub use socket::Socket;
pub use tcp::{Keepalive, TcpInfo};
