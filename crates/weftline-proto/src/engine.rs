//! The engine: its peers, their channels, and the entry points by which links and time drive it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use weftline_link::{
    Address, Chunk, Exposure, Flow, Head, Link, LinkId, PathEvent, PathId, PathInfo, PeerSink, Sink, Span,
    SpanMut, Transport,
};

use crate::access::Region;
use crate::channel::{Channel, LogPool, Phase, Violation};
use crate::completion::Completions;
use crate::device::Devices;
use crate::frame::Frame;
use crate::peers::{Past, Peers};
use crate::receive::Inbox;
use crate::{
    Completion, Ending, Fault, Lane, Notification, PathChange, PathCounters, Peer, PeerEvent, Traffic,
};

/// An acknowledgement waits this long for a frame to travel with.
const ACK_DELAY: Duration = Duration::from_millis(20);
/// Events that no one takes are dropped, oldest first, past this many.
const MAX_EVENTS: usize = 1 << 16;
const MAX_PATH_CHANGES: usize = 1 << 12;

/// What the user may choose.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The most that one peer's unexpected messages may hold here.
    pub eager_budget: usize,
    /// How long a peer may have no path before it has failed.
    pub peer_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct PathState {
    /// `None` once nothing more from it is to be heard.
    pub peer: Option<Peer>,
    /// It has been introduced, and not closed.
    known: bool,
    pub durable: bool,
    /// Its rail, as the connector numbers them.
    pub rank: u8,
    /// The number of its next frame.
    pub next: u64,
}

/// What all channels share.
pub(crate) struct Common {
    pub settings: Settings,
    pub completions: Completions,
    pub inbox: Inbox,
    pub regions: HashMap<u64, Region>,
    pub notifications: VecDeque<Notification>,
    pub events: VecDeque<PeerEvent>,
    path_changes: VecDeque<PathChange>,
    /// Counts what a user may be waiting for, other than completions.
    pub news: u64,
    /// How many channels have ended.
    pub endings: u64,
    /// The last number given to an operation, an arrival or a claim.
    serial: u64,
    pub marked: Vec<Peer>,
    pub timed: Vec<Peer>,
    /// To be retracted before any completion is seen.
    pub retractions: Vec<Exposure>,
    pub paths: Vec<PathState>,
    pub logs: LogPool,
    pub scratch: Vec<u8>,
    pub devices: Devices,
}

impl Common {
    #[inline(always)]
    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn close_path(&mut self, links: &mut impl Link, path: PathId) {
        self.paths[path.index()] = PathState::default();
        links.close(path);
    }

    pub fn announce_path(&mut self, change: PathChange) {
        tracing::info!("{change}");
        if self.path_changes.len() == MAX_PATH_CHANGES {
            self.path_changes.pop_front();
        }
        self.path_changes.push_back(change);
        self.news += 1;
    }

    pub fn announce(&mut self, event: PeerEvent) {
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
        self.endings += 1;
        self.news += 1;
    }
}

/// The protocol state of one endpoint.
pub struct Engine {
    pub(crate) channels: Vec<Option<Box<Channel>>>,
    pub(crate) common: Common,
    pub(crate) peers: Peers,
    /// The endpoint is closing, and takes no new peers.
    pub(crate) closing: bool,
    /// Paths from peers that have ended, to be told so and closed.
    unwelcome: Vec<(PathId, Address)>,
    pumping: Vec<Peer>,
    /// By link, that of the channels that have ended.
    pub(crate) past_traffic: [Traffic; LinkId::COUNT],
    trusts_paths: bool,
}

#[inline(always)]
pub(crate) fn channel_of(channels: &mut [Option<Box<Channel>>], peer: Peer) -> Option<&mut Channel> {
    channels.get_mut(peer.slot(channels.len()))?.as_deref_mut().filter(|channel| channel.peer == peer)
}

impl Engine {
    /// An engine that knows no peer.
    pub fn new(settings: Settings) -> Self {
        let common = Common {
            settings,
            completions: Completions::default(),
            inbox: Inbox::default(),
            regions: HashMap::new(),
            notifications: VecDeque::new(),
            events: VecDeque::new(),
            path_changes: VecDeque::new(),
            news: 0,
            endings: 0,
            serial: 0,
            marked: Vec::new(),
            timed: Vec::new(),
            retractions: Vec::new(),
            paths: Vec::new(),
            logs: LogPool::default(),
            scratch: Vec::new(),
            devices: Devices::default(),
        };
        Self {
            channels: Vec::new(),
            common,
            peers: Peers::default(),
            closing: false,
            unwelcome: Vec::new(),
            pumping: Vec::new(),
            past_traffic: Default::default(),
            trusts_paths: false,
        }
    }

    /// Takes every later path for durable: a yardstick for what failover costs. Peers must do the same.
    pub fn trust_paths(&mut self) {
        self.trusts_paths = true;
    }

    /// A known peer's address.
    pub fn address(&self, peer: Peer) -> Option<&Address> {
        Some(&self.peers.get(peer)?.address)
    }

    /// How the peer's last channel ended, if one has.
    pub fn ending(&self, peer: Peer) -> Option<&Ending> {
        Some(&self.peers.past(peer)?.ending)
    }

    #[inline(always)]
    pub(crate) fn channel(&self, peer: Peer) -> Option<&Channel> {
        self.channels.get(peer.slot(self.channels.len()))?.as_deref().filter(|channel| channel.peer == peer)
    }

    /// `None` if the peer has no channel, and else whether it has begun to carry messages.
    pub fn is_connected(&self, peer: Peer) -> Option<bool> {
        self.channel(peer).map(|channel| channel.greeted)
    }

    /// The usable paths to a peer, the lead first.
    pub fn paths(&self, peer: Peer) -> Vec<(LinkId, &PathInfo)> {
        let Some(channel) = self.channel(peer) else { return Vec::new() };
        let mut rails: Vec<_> = channel.rails.iter().filter(|rail| rail.is_usable()).collect();
        rails.sort_by_key(|rail| Some(rail.path) != channel.lead);
        rails.iter().map(|rail| (rail.path.link(), &rail.info)).collect()
    }

    /// The traffic with a peer, for each link that has carried some.
    pub fn traffic(&self, peer: Peer) -> Vec<(LinkId, Traffic)> {
        match self.channel(peer) {
            Some(channel) => channel.traffic_by_link().collect(),
            None => self.peers.past(peer).map_or(Vec::new(), |past| past.traffic.to_vec()),
        }
    }

    /// The traffic with every peer that there has been, for each link that has carried some.
    pub fn total_traffic(&self) -> Vec<(LinkId, Traffic)> {
        let all =
            || self.channels.iter().flatten().map(|channel| &channel.traffic).chain([&self.past_traffic]);
        let links = (0..LinkId::COUNT).filter_map(LinkId::from_index);
        let totals = links.map(|link| (link, all().map(|by_link| by_link[link.index()]).sum::<Traffic>()));
        totals.filter(|(_, total)| *total != Traffic::default()).collect()
    }

    /// Starts connecting to a peer, unless that has been done.
    pub fn connect(&mut self, links: &mut impl Transport, peer: Peer) -> Result<(), Fault> {
        self.open(links, peer).map(|_| ())
    }

    /// The channel to a peer, for a new operation.
    #[inline]
    pub(crate) fn open(
        &mut self,
        links: &mut impl Transport,
        peer: Peer,
    ) -> Result<(&mut Channel, &mut Common), Fault> {
        if self.channel(peer).is_none() {
            let address = self.peers.get(peer).ok_or(self.peers.absence(peer))?.address;
            self.begin_channel(peer).ok_or(Fault::PeerFailed)?;
            channel_of(&mut self.channels, peer)
                .into_iter()
                .for_each(|new| new.start_timers(&mut self.common));
            links.reach(&address);
        }
        let channel = channel_of(&mut self.channels, peer).filter(|channel| channel.phase == Phase::Open);
        Ok((channel.ok_or(Fault::PeerFailed)?, &mut self.common))
    }

    /// A known peer's channel, which is made if it may be.
    fn begin_channel(&mut self, peer: Peer) -> Option<&mut Channel> {
        let slot = peer.slot(self.channels.len());
        if self.channels[slot].is_none() && !self.peers.has_ended(peer) && !self.closing {
            self.channels[slot] = Some(Channel::new(peer));
        }
        self.channels[slot].as_deref_mut()
    }

    /// The next completion of a lane. Call [`Engine::pump`] between a link's delivery and this.
    #[inline(always)]
    pub fn next_completion(&mut self, lane: Lane) -> Option<Completion> {
        self.common.completions.pop(lane)
    }

    /// Shows a lane's completions to `take`, and removes each until it declines one.
    #[inline(always)]
    pub fn take_completions(&mut self, lane: Lane, take: impl FnMut(&Completion) -> bool) {
        self.common.completions.pop_while(lane, take);
    }

    /// Whether a lane has a completion.
    #[inline(always)]
    pub fn has_completion(&self, lane: Lane) -> bool {
        self.common.completions.has(lane)
    }

    /// The next news of a peer.
    pub fn next_event(&mut self) -> Option<PeerEvent> {
        let mut events = std::iter::from_fn(|| self.common.events.pop_front());
        events.find(|&PeerEvent::Ended(peer)| !self.peers.is_forgotten(peer))
    }

    /// The oldest news of a path that has not been taken.
    pub fn next_path_change(&mut self) -> Option<PathChange> {
        self.common.path_changes.pop_front()
    }

    /// How often a peer's paths have changed.
    pub fn path_counters(&self, peer: Peer) -> PathCounters {
        let past = || self.peers.past(peer).map(|past| past.counters);
        self.channel(peer).map(|channel| channel.counters).or_else(past).unwrap_or_default()
    }

    /// Changes whenever a message starts waiting, or a notification or an event comes.
    pub fn news(&self) -> u64 {
        self.common.news
    }

    /// Sends what is waiting, as far as the links allow. Returns whether anything moved.
    #[inline(always)]
    pub fn pump(&mut self, links: &mut impl Transport) -> bool {
        !self.common.marked.is_empty() && self.pump_marked(links)
    }

    #[inline(never)]
    fn pump_marked(&mut self, links: &mut impl Transport) -> bool {
        let mut moved = false;
        std::mem::swap(&mut self.pumping, &mut self.common.marked);
        for index in 0..self.pumping.len() {
            let peer = self.pumping[index];
            let Some(channel) = channel_of(&mut self.channels, peer) else { continue };
            if channel.doom.is_none() {
                moved |= channel.pump(&mut self.common, links);
            }
            if channel.doom.is_some() {
                self.end_channel(links, peer);
                moved = true;
            } else if channel.waits_for_links() {
                self.common.marked.push(peer);
            } else {
                channel.marked = false;
            }
        }
        self.pumping.clear();
        if !self.common.devices.parked.is_empty() {
            moved |= self.pump_parked();
        }
        for (path, address) in self.unwelcome.drain(..) {
            // The last acknowledgement may have died with its path, and the peer's close waits for it.
            let past = self.peers.find(&address).and_then(|peer| self.peers.past(peer));
            if let Some(past) = past.filter(|past| past.ending.orderly && past.received > 0) {
                let ack = Frame::Ack { received: past.received, eager_limit: 0, notifications: 0 };
                links.send(path, ack.encode().head(), Span::EMPTY, true);
            }
            // A number that no frame can have makes the peer end the channel too.
            links.send(path, Frame::Resume { next: u64::MAX }.encode().head(), Span::EMPTY, false);
            links.forget(&address);
            self.common.close_path(links, path);
        }
        self.common.retractions.drain(..).for_each(|exposure| links.retract(exposure));
        links.flush();
        moved
    }

    /// Runs timers, and returns when they next need to run. Pump afterwards.
    pub fn tick(&mut self, now: Instant) -> Option<Instant> {
        if weftline_trace::is_on() {
            self.trace_queues();
        }
        let (mut timed, mut next) = (std::mem::take(&mut self.common.timed), None);
        timed.retain(|&peer| {
            let Some(channel) = channel_of(&mut self.channels, peer) else { return false };
            let common = &mut self.common;
            let ack = (channel.ack_owed > 0 && !channel.ack_due)
                .then(|| *channel.ack_owed_since.get_or_insert(now) + ACK_DELAY);
            let death = channel.check_timeout(common, now);
            if ack.is_some_and(|due| due <= now) {
                channel.ack_soon(common);
            }
            let due = ack.into_iter().chain(death).filter(|&due| due > now).min();
            next = next.into_iter().chain(due).min();
            channel.timed = due.is_some();
            channel.timed
        });
        self.common.timed = timed;
        next.into_iter().chain(self.common.devices.tick(now, !self.common.marked.is_empty())).min()
    }

    /// Runs a step of the channel that `path` belongs to.
    #[inline(always)]
    fn on_path<R>(
        &mut self,
        path: PathId,
        step: impl FnOnce(&mut Channel, &mut Common) -> Result<R, Violation>,
    ) -> Option<R> {
        let channel = channel_of(&mut self.channels, self.common.paths.get(path.index())?.peer?)?;
        let result = step(channel, &mut self.common);
        if let Err(Violation(what)) = result {
            channel.condemn(&mut self.common, format!("it broke the protocol: it {what}"), false);
        }
        if channel.doom.is_some() {
            channel.rails.iter().for_each(|rail| self.common.paths[rail.path.index()].peer = None);
        }
        result.ok()
    }
}

impl Sink for Engine {
    #[inline(never)]
    fn frame(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>) -> Flow {
        let flow = self.on_path(path, |channel, common| {
            let state = &mut common.paths[path.index()];
            match Frame::decode(head).ok_or(Violation("sent an unknown frame"))? {
                Frame::Ack { received, eager_limit, notifications } => {
                    channel.on_ack(common, received, eager_limit, notifications)?
                }
                Frame::Name { name } => channel.on_name(path, name),
                Frame::Resume { next: u64::MAX } => {
                    channel.condemn(common, "it has given this endpoint up, or is closing".into(), false)
                }
                Frame::Resume { next } if next <= channel.received => state.next = next,
                Frame::Resume { .. } => return Err(Violation("skipped frames")),
                frame => {
                    state.next += 1;
                    let is_new = state.next > channel.received;
                    if !state.durable {
                        channel.owe_ack(common, payload.len());
                    }
                    if is_new {
                        channel.received += 1;
                        return channel.on_frame(common, path, frame, payload);
                    }
                }
            }
            Ok(Flow::Continue)
        });
        flow.unwrap_or(Flow::Continue)
    }

    fn bulk(&mut self, path: PathId, chunk: Chunk, bytes: Span<'_>) -> Flow {
        self.on_path(path, |channel, common| channel.on_bulk(common, path, chunk, bytes))
            .unwrap_or(Flow::Continue)
    }

    fn land(
        &mut self,
        path: PathId,
        chunk: Chunk,
        len: usize,
        fill: &mut dyn FnMut(&[SpanMut<'_>]) -> usize,
    ) -> Option<Flow> {
        let mut flow = None;
        self.on_path(path, |channel, common| {
            let began = crate::traced::begin();
            let Some(landed) = channel.land(chunk, len, fill) else { return Ok(()) };
            common.inbox.tracer.copied(channel.peer, began, path.link(), chunk.offset, landed.len());
            flow = Some(Flow::Continue);
            flow = Some(channel.on_landed(common, path, chunk.transfer, landed)?);
            Ok(())
        });
        flow
    }

    fn event(&mut self, path: PathId, mut event: PathEvent) {
        if let (PathEvent::Up(info), Some(state)) = (&mut event, self.common.paths.get_mut(path.index())) {
            info.durable |= self.trusts_paths;
            state.durable = info.durable;
        }
        let is_down = matches!(event, PathEvent::Down(_));
        let heard = self.on_path(path, |channel, common| {
            channel.on_path_event(common, path, event);
            Ok(())
        });
        if is_down && heard.is_some() {
            self.common.paths[path.index()].peer = None;
        }
    }
}

impl PeerSink for Engine {
    fn introduce(&mut self, path: PathId, address: &Address, rank: u8) {
        let peer = self.caller(address);
        let doomed = self.begin_channel(peer).map(|channel| channel.doom.is_some());
        let welcome = doomed == Some(false);
        if !welcome {
            self.unwelcome.push((path, *address));
            self.common.marked.extend(doomed.is_none().then_some(peer));
        }
        if let Some(channel) = channel_of(&mut self.channels, peer) {
            channel.name = address.id().to_bits();
        }
        let paths = &mut self.common.paths;
        paths.resize(paths.len().max(path.index() + 1), PathState::default());
        paths[path.index()] =
            PathState { peer: welcome.then_some(peer), known: true, durable: false, rank, next: 0 };
    }

    fn returned(&mut self, address: &Address) {
        // A new channel would take the frames that it sends again for new ones.
        if self.peers.find(address).is_none() {
            let peer = self.caller(address);
            self.peers.end(peer, Past::never("it came back after this endpoint had given it up", false));
        }
    }

    fn alive(&mut self, address: &Address) {
        let Some(peer) = self.peers.find(address) else { return };
        channel_of(&mut self.channels, peer).into_iter().for_each(|channel| channel.pathless = None);
    }

    fn knows(&self, path: PathId) -> bool {
        self.common.paths.get(path.index()).is_some_and(|state| state.known)
    }

    fn lost(&mut self, address: &Address, reason: String) {
        let Some(peer) = self.peers.find(address) else { return };
        if let Some(channel) = channel_of(&mut self.channels, peer) {
            channel.condemn(&mut self.common, reason, false);
        }
    }
}
