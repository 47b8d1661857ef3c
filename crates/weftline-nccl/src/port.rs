//! A Weftline endpoint, and how NCCL's connections map onto its tags.
//!
//! A listener and a connection are each a tag. To connect is to send an empty message with the
//! listener's tag, whose immediate data is the new connection's tag. Weftline does all the rest.

use std::ffi::c_int;

use weftline::raw::{Bytes, OpId, Post, Posted};
use weftline::status::Dialect;
use weftline::{Address, Config, Endpoint, Envelope, Event, Fault, Filter, Header, Level, Log, Peer};

use crate::error::{Error, Result};
use crate::{device, log};

/// Keeps listeners' tags, which the receiver chooses, apart from connections', which the sender does.
const LISTENER_SPACE: u8 = 1;
/// The context of an operation that nothing waits for.
const NO_REQUEST: u64 = u64::MAX;

/// One end of a connection.
#[derive(Clone, Copy)]
pub struct Flow {
    pub peer: Peer,
    tag: u64,
}

pub struct Port {
    pub endpoint: Endpoint,
    pub speed_mbps: c_int,
    /// The listeners and connections that are open on it.
    pub users: usize,
    pub has_sent_since_progress: bool,
    last_tag: u64,
    has_lost_a_peer: bool,
}

impl Port {
    pub fn open() -> Result<Self> {
        let mut config = Config::from_env().map_err(weftline::Error::from)?;
        config.log.get_or_insert(Log::Warn);
        let speed_mbps = device::speed_mbps(&config);
        let mut endpoint = Endpoint::with_config(config)?;
        log::info(format_args!("version {}, {endpoint:?}, {speed_mbps} Mbit/s", env!("CARGO_PKG_VERSION")));
        endpoint.raw().serve_interface("nccl", Dialect::Nccl);
        Ok(Self {
            endpoint,
            speed_mbps,
            users: 0,
            has_sent_since_progress: false,
            last_tag: 0,
            has_lost_a_peer: false,
        })
    }

    pub fn progress(&mut self) {
        self.has_sent_since_progress = false;
        self.endpoint.raw().progress();
    }

    pub fn new_tag(&mut self) -> u64 {
        self.last_tag += 1;
        self.last_tag
    }

    pub fn has_lost_a_peer(&mut self) -> bool {
        while let Some(event) = self.endpoint.next_event() {
            self.has_lost_a_peer |= matches!(event, Event::Gone { orderly: false, .. });
        }
        self.has_lost_a_peer
    }

    /// Makes a connection to a listener. The operation completes once the listener's endpoint has heard.
    pub fn connect(&mut self, address: &Address, listener_tag: u64, context: u64) -> Result<(Flow, Posted)> {
        let flow = Flow { peer: self.endpoint.peer(address), tag: self.new_tag() };
        let header = Header::tag(listener_tag).space(LISTENER_SPACE).data(flow.tag).level(Level::Delivered);
        // SAFETY: the message has no memory.
        let posted = unsafe { self.endpoint.raw().send(flow.peer, header, &[], Post::new(context)) };
        Ok((flow, posted.map_err(|fault| self.explain(Some(flow.peer), fault))?))
    }

    /// `None` until a peer has connected.
    pub fn accept(&mut self, listener_tag: u64) -> Result<Option<Flow>> {
        self.progress();
        let greeting = self.discard_one(Filter::tag(listener_tag).space(LISTENER_SPACE));
        let greeting = greeting.map_err(|fault| self.explain(None, fault))?;
        Ok(greeting.and_then(|Envelope { peer, data, .. }| Some(Flow { peer, tag: data? })))
    }

    /// # Safety
    /// `data` stays valid until the operation has completed or been abandoned.
    pub unsafe fn send(&mut self, flow: Flow, data: Bytes, context: u64) -> Result<Posted> {
        self.has_sent_since_progress = true;
        let header = Header::tag(flow.tag);
        // SAFETY: as the caller says.
        let posted = unsafe { self.endpoint.raw().send(flow.peer, header, &[data], Post::new(context)) };
        posted.map_err(|fault| self.explain(Some(flow.peer), fault))
    }

    /// # Safety
    /// `room` stays valid until the operation has completed or been abandoned.
    pub unsafe fn recv(&mut self, flow: Flow, room: Bytes, context: u64) -> Result<OpId> {
        let filter = Filter::tag(flow.tag).peer(flow.peer);
        // SAFETY: as the caller says.
        let posted = unsafe { self.endpoint.raw().recv(filter, &[room], Post::new(context)) };
        posted.map_err(|fault| self.explain(Some(flow.peer), fault))
    }

    /// Drops the messages that wait for a closed connection, which hold credit that others share.
    pub fn discard_all(&mut self, flow: Flow) {
        while let Ok(Some(_)) = self.discard_one(Filter::tag(flow.tag).peer(flow.peer)) {}
    }

    fn discard_one(&mut self, filter: Filter) -> std::result::Result<Option<Envelope>, Fault> {
        let Some((claim, envelope)) = self.endpoint.raw().claim(filter)? else { return Ok(None) };
        // SAFETY: a discard has no memory.
        unsafe { self.endpoint.raw().recv_claimed(claim, None, Post::new(NO_REQUEST)) }?;
        Ok(Some(envelope))
    }

    pub fn explain(&mut self, peer: Option<Peer>, fault: Fault) -> Error {
        self.endpoint.raw().explain(peer, fault).into()
    }

    pub fn update_report(&mut self) {
        self.endpoint.raw().finish_report();
    }
}
