//! One path's state.

use std::collections::VecDeque;
use std::time::Instant;

use hashbrown::{HashMap, HashSet};

use super::credits::Credits;
use super::search::LOCAL_DISTANCE;
use super::system::{Connection, Port};
use super::wire::{Choice, Notice, Terms};
use crate::cipher::Sequence;
pub use crate::news::Stage;
use crate::records::Control;
use crate::{PathEvent, PathInfo, Protection};

/// The bits of a path's token that hold its slot. The rest tell it from earlier paths.
pub const SLOT_BITS: u32 = 20;
const LATENCY_NS: u32 = 1500;

#[derive(Default)]
pub struct Path {
    pub stage: Stage,
    pub token: u32,
    pub rail: Option<usize>,
    /// Missing before it is connected and after.
    pub sender: Option<usize>,
    pub credits: Credits,
    pub open: Option<OpenPacket>,
    /// It is in `Rdma::unsettled`.
    pub listed: bool,
    /// The link's turn in which it last sent a frame.
    pub sent_in: u32,
    /// The number of the queue pair that its packets come in on.
    pub inbound: u32,
    pub peer: Terms,
    pub notices: VecDeque<Notice>,
    /// The peer's regions, by key.
    pub regions: HashMap<u64, Notice>,
    /// The latest stamp that the peer has retracted, by the word of its table.
    pub retracted: HashMap<u16, u64>,
    /// The keys of our regions that the peer has been told of.
    pub shared: HashSet<u64>,
    pub health: Health,
    pub route: Choice,
    /// For people: the port and both addresses, once they are known.
    pub description: String,
    pub dialled: bool,
    /// The identity of the peer's link.
    pub peer_link: u64,
    /// Its place among the paths to that peer, which the connector gave it.
    pub place: u8,
    /// It stays open, to tell each end when the other has gone.
    pub control: Option<Box<Control>>,
    /// If it is encrypted. It then carries only packets, and the adapter reaches no memory of the user's.
    pub sealing: Option<Box<Sealing>>,
    pub setup: Option<Box<Setup>>,
    pub connection: Connection,
    /// When its stage runs out.
    pub deadline: Option<Instant>,
}

pub struct Sealing {
    pub protection: Protection,
    pub sending: Sequence,
    pub receiving: Sequence,
}

/// How far the set-up has got.
#[derive(Default)]
pub struct Setup {
    /// The ports as they were when the path began.
    pub ports: Vec<Port>,
    pub own: Terms,
    pub has_terms: bool,
    /// The method's first step has been taken.
    pub begun: bool,
    /// Our side can send and receive.
    pub connected: bool,
    pub said_ready: bool,
    pub peer_is_ready: bool,
    pub probed: bool,
}

/// A packet that is being filled. Its credit is already spent.
#[derive(Clone, Copy)]
pub struct OpenPacket {
    pub buffer: u32,
    pub len: usize,
    pub flags: u8,
}

/// What the last checks have seen.
#[derive(Default)]
pub struct Health {
    /// Its sender's count of completed requests at the last check.
    pub completed: u32,
    /// Checks without progress since it was asked, if it has been.
    pub unanswered: Option<u32>,
    pub stalled: bool,
    /// Pulses since it last had anything to send.
    pub idle_pulses: u32,
}

pub fn slot_of(token: u32) -> usize {
    (token % (1 << SLOT_BITS)) as usize
}

impl Path {
    pub fn is_live(&self) -> bool {
        matches!(self.stage, Stage::SettingUp | Stage::Up)
    }

    pub fn come_up(&mut self) -> PathEvent {
        (self.stage, self.setup, self.deadline) = (Stage::Up, None, None);
        let distance = u32::from(self.route.own.distance) + u32::from(self.route.yours.distance);
        let latency_ns = LATENCY_NS + 10 * distance.saturating_sub(2 * u32::from(LOCAL_DISTANCE));
        let protection = self.sealing.as_ref().map_or(Protection::Checksum, |sealing| sealing.protection);
        PathEvent::Up(PathInfo { durable: false, latency_ns, route: self.description.clone(), protection })
    }
}
