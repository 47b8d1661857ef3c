//! One path's state.

use std::collections::VecDeque;
use std::io;
use std::time::Instant;

use hashbrown::HashMap;

use super::fi::Local;
use super::rail::Request;
use super::wire::{Notice, SLOT_BITS, WINDOW};
use crate::cipher::Sequence;
pub use crate::news::Stage;
use crate::records::Control;
use crate::stream::Decoder;
use crate::{PathEvent, PathInfo, Protection};

/// More than verbs, and less than any socket.
const LATENCY_NS: u32 = 2500;

/// The other end, once it has said hello.
pub struct Peer {
    pub name: Vec<u8>,
    /// The provider's number for it.
    pub address: u64,
    pub token: u64,
    /// The most that a packet holds, but for its tag.
    pub packet_bytes: usize,
}

pub struct Sealing {
    pub sending: Sequence,
    pub receiving: Sequence,
}

#[derive(Default)]
pub struct Outgoing {
    /// The packet that is being filled, and its length so far.
    pub open: Option<(u32, usize)>,
    /// Bytes of the stream for which there was no packet yet.
    pub spill: Vec<u8>,
    pub next: u32,
    pub acknowledged: u32,
    pub notices: VecDeque<Notice>,
    /// What the provider has yet to take.
    pub requests: VecDeque<Request>,
    /// How many buffers it has, open, waiting or posted.
    pub buffers: usize,
    /// Its next packet asks for an answer, and one is sent for that alone.
    pub is_urgent: bool,
}

#[derive(Default)]
pub struct Incoming {
    pub next: u32,
    /// The last value of `next` that the peer was sent.
    pub told: u32,
    /// A packet is sent, even if that is for the acknowledgement alone.
    pub must_answer: bool,
    /// Packets that have overtaken others, by their numbers.
    pub early: HashMap<u32, Vec<u8>>,
    pub decoder: Decoder,
    /// The start of a frame whose end is in a later packet.
    pub carried: Vec<u8>,
    /// A bad packet has come, and nothing that follows one may be delivered.
    pub is_spoilt: bool,
}

/// A lease that we have asked for, and the fetch that it serves.
#[derive(Default)]
pub struct Fetching {
    pub grant: Option<Notice>,
    /// The engine's. It is missing while the lease has only been asked for ahead.
    pub token: Option<u64>,
    pub offset: u64,
    /// Empty once its reads have begun.
    pub into: Vec<Local>,
    /// Reads that wait or are posted.
    pub reads: usize,
    pub has_failed: bool,
}

/// What the last checks have seen.
#[derive(Default)]
pub struct Health {
    pub acknowledged: u32,
    /// Checks at which packets were unacknowledged, and none had been since the one before.
    pub silent: u32,
    /// The numbers of the next packets each way at the last pulse, and for how many pulses they have been so.
    pub at_pulse: [u32; 2],
    pub idle_pulses: u32,
}

#[derive(Default)]
pub struct Path {
    pub stage: Stage,
    pub token: u64,
    /// The place of its offer, and so of its rail.
    pub rail: usize,
    /// Missing before the peer's hello, and once the rail has gone.
    pub peer: Option<Peer>,
    pub outgoing: Outgoing,
    pub incoming: Incoming,
    /// It is in `Ofi::unsettled`.
    pub listed: bool,
    /// By their numbers.
    pub fetches: HashMap<u64, Fetching>,
    /// The peer's fetches that have been granted, each with the stamp of its exposure.
    pub leases: HashMap<u64, u64>,
    /// The stamp of its latest exposure.
    pub last_exposed: u64,
    pub health: Health,
    pub dialled: bool,
    pub description: String,
    pub protection: Option<Protection>,
    /// If it is encrypted. It then carries only numbered packets and acknowledgements.
    pub sealing: Option<Box<Sealing>>,
    /// It stays open, to tell each end when the other has gone.
    pub control: Option<Box<Control>>,
    /// When its stage runs out.
    pub deadline: Option<Instant>,
}

pub fn slot_of(token: u64) -> usize {
    (token % (1 << SLOT_BITS)) as usize
}

impl Outgoing {
    #[inline]
    pub fn unacknowledged(&self) -> u32 {
        self.next.wrapping_sub(self.acknowledged)
    }

    /// Acknowledgements may overtake each other.
    #[inline]
    pub fn acknowledge(&mut self, below: u32) {
        if below.wrapping_sub(self.acknowledged) <= self.unacknowledged() {
            self.acknowledged = below;
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.unacknowledged() == 0 && self.open.is_none() && self.spill.is_empty()
    }
}

impl Incoming {
    /// Whether the next packet starts with a frame, and none waits behind it.
    #[inline]
    pub fn is_between_frames(&self) -> bool {
        self.carried.is_empty()
            && self.decoder.bulk_ahead().is_none()
            && self.early.is_empty()
            && !self.is_spoilt
    }

    #[inline]
    pub fn owes_answer(&self) -> bool {
        self.must_answer || self.next.wrapping_sub(self.told) >= WINDOW / 4
    }
}

impl Path {
    pub fn come_up(&mut self) -> PathEvent {
        (self.stage, self.deadline) = (Stage::Up, None);
        let (route, protection) = (self.description.clone(), self.protection.unwrap_or(Protection::Checksum));
        PathEvent::Up(PathInfo { durable: false, latency_ns: LATENCY_NS, route, protection })
    }

    /// Sends a message on the socket.
    pub fn tell(&mut self, kind: u8, body: &[u8]) -> io::Result<()> {
        self.control.as_mut().ok_or(io::ErrorKind::NotConnected)?.send(&[&[kind], body].concat())
    }

    /// Whether the provider may be touching the user's memory for it, at either end's wish.
    pub fn lends_memory(&self) -> bool {
        !self.leases.is_empty() || self.fetches.values().any(|fetch| fetch.reads > 0)
    }
}
