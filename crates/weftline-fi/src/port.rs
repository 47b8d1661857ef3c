//! A Weftline endpoint as the provider uses it: with a name, perhaps a listener at a socket address, and a
//! mailbox for the few notes that providers pass to each other.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use weftline::raw::{Bytes, Completion, Post};
use weftline::status::Dialect;
use weftline::{Config, Error, Filter, Header, Listener, Log, Peer};
use weftline_sys::descriptor::{AsFd, OwnedFd};

use crate::abi::*;
use crate::boundary::{Errno, Result};
use crate::failure::complain;
use crate::name::Name;

/// The sets of tags in use.
pub const TAGGED_SPACE: u8 = 0;
pub const UNTAGGED_SPACE: u8 = 1;
const NOTE_SPACE: u8 = 2;
pub const STAGING_SPACE: u8 = 3;

/// The label of the mailbox's receive. No transfer's flags have this bit.
pub const NOTE_LABEL: u32 = 1;
/// The most connection data that a program may pass.
pub const MAX_CONNECTION_DATA: usize = 256;
const MAX_NOTE_BYTES: usize = 1 + Name::ANY.len() + MAX_CONNECTION_DATA;
const NOTE_VERSION: u64 = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Topic {
    /// From an unconnected endpoint, ahead of its first message: the socket address that it goes by.
    Hello,
    Request,
    /// From a passive endpoint: the address of the endpoint that will answer the request.
    Moved,
    Accept,
    Reject,
}

/// Travels as one message. Its tag is the version times 256 plus the topic; its bytes are the length of
/// the name, the name, and the data.
pub struct Note {
    pub topic: Topic,
    pub name: Name,
    pub data: Vec<u8>,
}

impl Note {
    fn parse(tag: u64, bytes: &[u8]) -> Option<Self> {
        let topics = [Topic::Hello, Topic::Request, Topic::Moved, Topic::Accept, Topic::Reject];
        let topic = topics.into_iter().find(|&topic| Self::tag(topic) == tag)?;
        let (&len, rest) = bytes.split_first()?;
        let (name, data) = rest.split_at_checked(len.into())?;
        Some(Self { topic, name: Name::parse(name).ok()?, data: data.to_vec() })
    }

    fn tag(topic: Topic) -> u64 {
        NOTE_VERSION << 8 | topic as u64
    }
}

pub struct Port {
    /// Dropped first, so that nothing writes to `mailbox` once that is freed.
    pub inner: weftline::Endpoint,
    pub name: Name,
    /// No progress thread makes progress for it.
    pub is_manual: bool,
    listener: Option<Listener>,
    mailbox: Vec<u8>,
}

/// Says why, since the program will show only the number.
pub fn explain(error: Error) -> Errno {
    let errno = match &error {
        Error::System { source, .. } => weftline_sys::c_library::errno_of(source).unwrap_or(FI_EIO),
        Error::Connect { .. } | Error::PeerFailed { .. } => FI_EHOSTUNREACH,
        _ => FI_EINVAL,
    };
    complain(errno, error)
}

/// This host's best address in the family of `at`. A name goes to peers, to whom "every address" says nothing.
pub fn reachable_ip(endpoint: &weftline::Endpoint, at: SocketAddr) -> IpAddr {
    let loopback: IpAddr = if at.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    endpoint.address().ips().find(|ip| ip.is_ipv4() == at.is_ipv4()).unwrap_or(loopback)
}

impl Port {
    pub fn open() -> Result<Self> {
        let mut config = Config::from_env().map_err(|error| explain(error.into()))?;
        // An injected send has no entry to fail in, so a job that loses a peer could hang in silence.
        config.log.get_or_insert(Log::Warn);
        let is_manual = config.progress == weftline::Progress::Manual;
        let mut inner = weftline::Endpoint::with_config(config).map_err(explain)?;
        inner.raw().serve_interface("libfabric", Dialect::of_libfabric());
        Ok(Self {
            name: Name::Native(inner.address()),
            inner,
            is_manual,
            listener: None,
            mailbox: Vec::new(),
        })
    }

    /// Lets in peers that hold the user's key at `at`, and takes that for its name.
    pub fn listen(&mut self, at: SocketAddr) -> Result<()> {
        self.listener = None;
        let mut bound = self.listener.insert(self.inner.listen(at, None).map_err(explain)?).local_addr();
        if bound.ip().is_unspecified() {
            bound.set_ip(reachable_ip(&self.inner, at));
        }
        self.name = Name::Socket(bound);
        Ok(())
    }

    pub fn descriptor(&mut self) -> Result<OwnedFd> {
        Ok(self.inner.descriptor().map_err(explain)?.as_fd().try_clone_to_owned()?)
    }

    /// Has the next note end in a completion with [`NOTE_LABEL`].
    pub fn expect_note(&mut self) -> Result<()> {
        self.mailbox.resize(MAX_NOTE_BYTES, 0);
        let mut post = Post::new(0);
        post.label = NOTE_LABEL;
        let room = [Bytes::new(self.mailbox.as_mut_ptr(), MAX_NOTE_BYTES)];
        // SAFETY: the mailbox outlives the endpoint, and is next touched by `take_note`.
        unsafe { self.inner.raw().recv(Filter::ANY.space(NOTE_SPACE), &room, post) }?;
        Ok(())
    }

    /// Reads the note that has come, and expects the next.
    pub fn take_note(&mut self, completion: &Completion) -> Option<(Peer, Note)> {
        let note = Note::parse(completion.tag, &self.mailbox[..completion.len])
            .filter(|_| completion.fault.is_none());
        self.expect_note().ok()?;
        // Notes name their senders, so the listener's own list of them is only emptied.
        while self
            .listener
            .as_ref()
            .is_some_and(|listener| matches!(self.inner.try_accept(listener), Ok(Some(_))))
        {}
        if note.is_none() {
            complain(FI_EINVAL, "ignored a peer's note that this version of the provider cannot read");
        }
        completion.peer.zip(note)
    }

    pub fn send_note(&mut self, to: Peer, topic: Topic, name: Name, data: &[u8]) -> Result<()> {
        let name = name.to_bytes();
        let bytes = [&[name.len() as u8], &name[..], data].concat();
        let (header, mut post) = (Header::tag(Note::tag(topic)).space(NOTE_SPACE), Post::new(0));
        post.inject = true;
        // SAFETY: an injected send is done with its bytes on return.
        let posted =
            unsafe { self.inner.raw().send(to, header, &[Bytes::new(bytes.as_ptr(), bytes.len())], post) }?;
        crate::boundary::require(posted != weftline::raw::Posted::Busy, FI_EAGAIN)
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.listener = None;
    }
}

#[test]
fn only_whole_notes_of_this_version_are_read() {
    let name = Name::Socket(([10, 0, 0, 1], 7).into());
    let bytes = [&[16][..], &name.to_bytes(), b"hi"].concat();
    let note = Note::parse(0x101, &bytes).unwrap();
    assert!(note.topic == Topic::Request && note.name == name && note.data == b"hi");
    assert!(Note::parse(0x201, &bytes).is_none() && Note::parse(0x105, &bytes).is_none());
    assert!((0..17).all(|len| Note::parse(0x101, &bytes[..len]).is_none()));
}
