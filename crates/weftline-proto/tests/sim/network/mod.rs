//! A made-up network and clock: rails, the paths on them, their faults, and a connector.
//!
//! Nothing here knows the protocol. [`Port`] is one node's view of it, and is what its engine runs on.

mod card;
mod connector;
mod port;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};

use weftline_link::stream::Decoder;
use weftline_link::udp::FramedPipe;
use weftline_link::udp::pipe::Pool;
use weftline_link::{Address, Limits, LinkId, PathEvent, PathId, PathInfo};

use self::card::{Cards, Work};
use self::connector::Contact;
pub use self::port::Port;
use crate::random::Random;

pub const US: u64 = 1000;
pub const MS: u64 = 1000 * US;
pub const SECOND: u64 = 1000 * MS;
/// As in the tcp link.
const STALL_NS: u64 = 300 * MS;

const NARROW_BYTES: usize = 500;

/// One way between every two nodes.
#[derive(Clone, Copy, Debug)]
pub struct Rail {
    /// `UDP` runs the real link's code over lossy datagrams. The others are streams of bytes, and
    /// `VERBS` and `SHM` also reach memory directly. `SHM` never fails.
    pub link: LinkId,
    pub delay_ns: u64,
    pub bytes_per_us: u64,
    /// How much a stream takes before it is full.
    pub queue_bytes: usize,
    pub limits: Limits,
    /// The chance that a datagram is lost, and that it comes twice.
    pub loss_percent: usize,
    pub jitter_ns: u64,
}

/// A failure that lasts for a while.
#[derive(Clone, Copy, Debug)]
pub struct Outage {
    /// `None` is every rail.
    pub rail: Option<usize>,
    pub from: usize,
    pub to: usize,
    pub both_ways: bool,
    pub until: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    /// The first bytes that this end has in flight reach the other.
    Carry(usize, usize),
    Datagram(usize, Vec<u8>),
    PipeTimer(usize),
    CardWork(usize),
    /// A put that was on the wire when its path died reaches this end: the key, the offset and the bytes.
    LateWrite(usize, u64, usize, Vec<u8>),
    /// This end, if it is still held up, calls that a stall.
    Stall(usize),
    Born(usize),
    Died(usize),
    Dial(usize, usize),
    OutageOver,
    /// The first node learns for certain that the second is gone.
    Obituary(usize, usize),
    /// The first node has been told that the second has ended the channel with this number.
    GivenUp(usize, usize, u64),
    Wake(usize),
    /// The caller's own.
    Alarm,
}

/// What [`Network::advance`] stopped for.
pub enum Turn {
    Node(usize),
    Alarm,
}

enum News {
    /// This end has something to deliver.
    Input(usize),
    Path(usize, PathEvent),
    Alive(usize),
    Lost(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Unborn,
    Up,
    Down,
    Closed,
}

/// One end of a path. The other end of number `n` is number `n ^ 1`.
struct End {
    node: usize,
    /// Those of its node's contact when it was made.
    epochs: [u64; 2],
    rail: usize,
    path: PathId,
    stage: Stage,
    stalled: bool,
    /// Nothing more that it sends will arrive.
    severed: bool,
    /// A stream's bytes that the other end has not read, and how many of them have arrived there.
    sent: Vec<u8>,
    arrived: usize,
    carrying: bool,
    /// Since when an outage has held it up.
    held_since: Option<u64>,
    decoder: Decoder,
    pipe: Option<Box<FramedPipe>>,
    datagrams: Vec<Vec<u8>>,
    pipe_timer_at: u64,
    work: VecDeque<Work>,
}

impl End {
    fn lingers(&self) -> bool {
        self.stage == Stage::Closed && self.pipe.is_some()
    }
}

#[derive(Default)]
struct Node {
    news: VecDeque<News>,
    /// The end behind each path, by [`PathId::index`].
    paths: Vec<Option<usize>>,
    wake_at: Option<u64>,
    away_until: u64,
    crashed: bool,
}

pub struct Network {
    pub now: u64,
    pub random: Random,
    pub rails: Vec<Rail>,
    /// How many paths have been cut, stalled or healed, and how many bytes each rail has taken.
    pub upsets: usize,
    pub carried: Vec<usize>,
    /// Between these two, every packet of more than [`NARROW_BYTES`] is dropped.
    pub narrow: Option<[usize; 2]>,
    events: BinaryHeap<Reverse<(u64, u64, Event)>>,
    event_count: u64,
    nodes: Vec<Node>,
    ends: Vec<End>,
    /// The ends that each node has not closed, by their peer.
    open_ends: BTreeMap<(usize, usize), Vec<usize>>,
    contacts: BTreeMap<(usize, usize), Contact>,
    dialling: BTreeSet<(usize, usize)>,
    outages: Vec<Outage>,
    cards: Cards,
    pool: Pool,
}

pub fn address_of(node: usize) -> Address {
    Address::new((node as u128).to_le_bytes(), [0; 6], 1, &[])
}

fn node_at(address: &Address) -> usize {
    u32::from_le_bytes(*address.to_bytes()[4..].first_chunk().unwrap()) as usize
}

impl Network {
    pub fn new(nodes: usize, rails: Vec<Rail>, random: Random) -> Self {
        Self {
            now: 0,
            random,
            upsets: 0,
            carried: vec![0; rails.len()],
            rails,
            narrow: None,
            events: BinaryHeap::new(),
            event_count: 0,
            nodes: std::iter::repeat_with(Node::default).take(nodes).collect(),
            ends: Vec::new(),
            open_ends: BTreeMap::new(),
            contacts: BTreeMap::new(),
            dialling: BTreeSet::new(),
            outages: Vec::new(),
            cards: Cards::default(),
            pool: Pool::default(),
        }
    }

    fn after(&mut self, delay_ns: u64, event: Event) {
        self.event_count += 1;
        self.events.push(Reverse((self.now + delay_ns, self.event_count, event)));
    }

    pub fn set_alarm(&mut self, delay_ns: u64) {
        self.after(delay_ns, Event::Alarm);
    }

    /// Gives a node a turn at this time, or when it is next there.
    pub fn wake(&mut self, node: usize, at: u64) {
        let at = at.max(self.nodes[node].away_until).max(self.now);
        if self.nodes[node].wake_at.is_none_or(|wake_at| at < wake_at) {
            self.nodes[node].wake_at = Some(at);
            self.after(at - self.now, Event::Wake(node));
        }
    }

    fn tell(&mut self, node: usize, news: News) {
        self.nodes[node].news.push_back(news);
        // A little late, so that news sometimes comes in batches.
        let at = self.now + self.random.pick(&[0, 0, 2 * US, 40 * US]);
        self.wake(node, at);
    }

    fn report(&mut self, end: usize, event: PathEvent) {
        self.tell(self.ends[end].node, News::Path(end, event));
    }

    pub fn is_present(&self, node: usize) -> bool {
        self.has_been_present(node, 0)
    }

    pub fn has_been_present(&self, node: usize, ns: u64) -> bool {
        !self.nodes[node].crashed && self.nodes[node].away_until + ns <= self.now
    }

    /// Moves the clock on to the next turn. Returns `None` if nothing will ever happen again.
    pub fn advance(&mut self) -> Option<Turn> {
        loop {
            let Reverse((at, _, event)) = self.events.pop()?;
            self.now = at;
            match event {
                Event::Alarm => return Some(Turn::Alarm),
                Event::Wake(node) if self.nodes[node].wake_at == Some(at) && !self.nodes[node].crashed => {
                    self.nodes[node].wake_at = None;
                    if self.is_present(node) {
                        return Some(Turn::Node(node));
                    }
                    self.wake(node, at);
                }
                Event::Wake(_) => {}
                Event::Carry(end, len) => self.finish_carrying(end, len),
                Event::Datagram(end, bytes) if self.ends[end].pipe.is_some() => {
                    self.ends[end].datagrams.push(bytes);
                    self.tell(self.ends[end].node, News::Input(end));
                }
                Event::Datagram(end, _) if !self.is_blocked(end) => {
                    self.report(end ^ 1, down("unknown token"))
                }
                Event::Datagram(..) => {}
                Event::PipeTimer(end) if self.ends[end].pipe_timer_at == at => {
                    self.ends[end].pipe_timer_at = u64::MAX;
                    self.tell(self.ends[end].node, News::Input(end));
                }
                Event::PipeTimer(_) => {}
                Event::CardWork(end) => self.do_card_work(end),
                Event::LateWrite(end, key, offset, bytes) => self.write_late(end, key, offset, &bytes),
                Event::Stall(end)
                    if self.ends[end].held_since.is_some_and(|since| since + STALL_NS <= at) =>
                {
                    self.report(end, PathEvent::Stalled);
                }
                Event::Stall(_) => {}
                Event::Born(end) => self.report(end, PathEvent::Up(self.info(self.ends[end].rail))),
                Event::Died(end) => self.report(end, down("it was cut")),
                Event::Dial(from, to) => self.dial(from, to),
                Event::OutageOver => self.resume(),
                Event::Obituary(node, dead) => self.lose(node, dead),
                Event::GivenUp(node, peer, epoch) => {
                    if self.contacts.get(&(node, peer)).is_some_and(|contact| contact.epochs[0] == epoch) {
                        self.lose(node, peer);
                    }
                }
            }
        }
    }

    fn info(&self, rail: usize) -> PathInfo {
        let Rail { link, delay_ns, .. } = self.rails[rail];
        PathInfo {
            durable: link == LinkId::SHM,
            latency_ns: delay_ns as u32,
            route: format!("rail {rail}"),
            protection: weftline_link::Protection::None,
        }
    }

    fn is_out(&self, rail: usize, from: usize, to: usize) -> bool {
        self.outages.iter().any(|outage| {
            let along = (outage.from, outage.to) == (from, to);
            outage.until > self.now
                && outage.rail.is_none_or(|out| out == rail)
                && (along || (outage.both_ways && (outage.to, outage.from) == (from, to)))
        })
    }

    fn is_blocked(&self, end: usize) -> bool {
        let End { rail, node, severed, .. } = self.ends[end];
        severed || self.is_out(rail, node, self.ends[end ^ 1].node)
    }

    fn is_too_large(&self, end: usize, len: usize) -> bool {
        let nodes = [self.ends[end].node, self.ends[end ^ 1].node];
        len > NARROW_BYTES && self.narrow.is_some_and(|narrow| narrow.iter().all(|node| nodes.contains(node)))
    }

    /// Whether an outage holds this end up. If that goes on, it becomes a stall.
    fn is_held(&mut self, end: usize) -> bool {
        let End { ref sent, arrived, .. } = self.ends[end];
        let held = self.is_blocked(end) || self.is_too_large(end, sent.len() - arrived);
        if held && self.ends[end].held_since.is_none() {
            self.ends[end].held_since = Some(self.now);
            self.after(STALL_NS, Event::Stall(end));
        }
        held
    }

    fn resume(&mut self) {
        for end in 0..self.ends.len() {
            if !self.is_blocked(end) && self.ends[end].held_since.take().is_some() {
                self.report(end, PathEvent::Healed);
                self.start_carrying(end);
                self.after(0, Event::CardWork(end));
            }
        }
    }

    /// Puts some of a stream's bytes in flight, cut at any byte.
    fn start_carrying(&mut self, end: usize) {
        let End { ref sent, arrived, carrying, rail, stage, severed, .. } = self.ends[end];
        let waiting = sent.len() - arrived;
        if carrying || (waiting == 0 && (stage != Stage::Closed || severed)) || self.is_held(end) {
            return;
        }
        let Rail { delay_ns, bytes_per_us, .. } = self.rails[rail];
        let most = waiting.min(16 << 10);
        let len = if self.random.percent(60) { most } else { self.random.below(most + 1) };
        self.ends[end].carrying = true;
        self.after(delay_ns + len as u64 * 1000 / bytes_per_us, Event::Carry(end, len));
    }

    fn finish_carrying(&mut self, end: usize, len: usize) {
        self.ends[end].carrying = false;
        if self.is_held(end) {
            return;
        }
        self.ends[end].arrived = (self.ends[end].arrived + len).min(self.ends[end].sent.len());
        self.tell(self.ends[end ^ 1].node, News::Input(end ^ 1));
        let End { ref sent, arrived, stage, rail, .. } = self.ends[end];
        if stage == Stage::Closed && (arrived == sent.len() || self.ends[end ^ 1].stage == Stage::Closed) {
            self.ends[end].severed = true;
            self.report(end ^ 1, down("the other end closed it"));
        } else if self.ends[end ^ 1].stage == Stage::Closed && self.rails[rail].link != LinkId::SHM {
            // Not shared memory, where all that the other end wrote before it closed can still be read.
            self.report(end, down("it was reset"));
        }
        self.start_carrying(end);
    }

    /// Kills a path at some byte in each direction. Each end finds out in its own time.
    fn sever(&mut self, end: usize) {
        for end in [end, end ^ 1] {
            let End { ref sent, arrived, severed, .. } = self.ends[end];
            if !severed {
                self.ends[end].arrived += self.random.below(sent.len() - arrived + 1);
                self.ends[end].severed = true;
                self.tell(self.ends[end ^ 1].node, News::Input(end ^ 1));
                self.spoil_card_work(end);
            }
            let bound = if self.rails[self.ends[end].rail].link == LinkId::SHM { MS } else { 6 * SECOND };
            let delay_ns = 100 * US + self.random.time_below(bound);
            self.after(delay_ns, Event::Died(end));
            self.is_held(end);
        }
    }

    fn working_ends(&self) -> impl Iterator<Item = usize> {
        self.open_ends.values().flatten().copied().filter(|&end| !self.ends[end].severed)
    }

    /// Kills one path, if there is one.
    pub fn cut_a_path(&mut self) {
        let ends: Vec<_> = self.working_ends().collect();
        if !ends.is_empty() {
            let end = self.random.pick(&ends);
            self.sever(end);
        }
    }

    pub fn begin_outage(&mut self, outage: Outage) {
        self.outages.push(outage);
        self.after(outage.until - self.now, Event::OutageOver);
        // Keep-alive probes go unanswered, so even a path with nothing to send ends.
        if outage.until > self.now + 3 * SECOND {
            for end in self.working_ends().filter(|&end| self.is_blocked(end)).collect::<Vec<_>>() {
                self.sever(end);
            }
        }
    }

    /// The node's process stops answering for a while. Its kernel goes on.
    pub fn send_away(&mut self, node: usize, until: u64) {
        self.nodes[node].away_until = until;
    }

    /// The node's process ends, and its kernel goes on with the paths that it has closed. Its peers may be told so, as on one host, or be
    /// left to time out.
    pub fn exit(&mut self, node: usize) {
        self.nodes[node].crashed = true;
        for end in self.working_ends().filter(|&end| self.ends[end].node == node).collect::<Vec<_>>() {
            self.sever(end);
        }
        for end in self.ends.iter_mut().filter(|end| end.node == node) {
            (end.stage, end.pipe) = (Stage::Closed, None);
        }
        for peer in 0..self.nodes.len() {
            if self.random.percent(50) {
                self.after(100 * MS, Event::Obituary(peer, node));
            }
        }
    }
}

fn down(reason: &str) -> PathEvent {
    PathEvent::Down(reason.into())
}
