//! The udp link: reliable paths to every peer through one socket.
//!
//! [`pipe`] makes a stream of datagrams and [`FramedPipe`] cuts it into frames, and `guard` seals them,
//! all without I/O. This file gives them the socket and the clock.

mod closing;
mod framed;
mod guard;
mod offer;
pub mod pipe;
mod socket;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use slab::Slab;
use weftline_sys::net::Arrival;
use zerocopy::IntoBytes;

pub use self::framed::FramedPipe;
use self::guard::{Guard, Guarded};
use self::offer::{Exchange, Offer, route_of};
use self::pipe::header::{HEADER_BYTES, Header, kind};
use self::pipe::{ACK_DELAY_NS, Pool, Terms, Wire};
use self::socket::{BATCH, Route, SLOT_BYTES, SharedSocket};
use crate::burst::Burst;
use crate::records::Control;
use crate::{
    Chunk, Driver, Greeted, Head, Interest, Limits, Link, LinkId, Pace, PathEvent, PathId, PathInfo, Poller,
    Sink, Span, Watched,
};

/// The poller's token for the shared sockets. Any other is the slot of a path being set up.
const SOCKET_TOKEN: u32 = u32::MAX;
/// Idle paths ping at this interval, or more slowly if all together would exceed the rate below.
const KEEPALIVE_NS: u64 = 500_000_000;
const KEEPALIVES_PER_SECOND: u64 = 50;
/// Behind tcp, which needs no thread of ours to acknowledge and repeat.
const LATENCY_NS: u32 = 30_000;
/// Frames held for a burst leave anyway once they fill an offloaded run.
const HOLD_BYTES: usize = 60 << 10;
/// About as many short datagrams as the socket holds.
const BATCHES_BEFORE_TIMERS: usize = 8192 / BATCH;

enum Stage {
    Exchanging(Box<Exchange>),
    Open(Box<Open>),
    Failed,
}

struct Open {
    framed: FramedPipe,
    guard: Option<Box<Guard>>,
    route: Route,
    peer_token: u64,
    /// Found while sending, when there is no sink to tell.
    error: Option<io::Error>,
    /// The time of this path's live entry among the timers.
    timer_at: u64,
    /// It is listed in `Udp::touched`.
    touched: bool,
    burst: Burst,
}

impl Open {
    fn report_rejected(&mut self, sink: &mut dyn Sink) {
        if let Some(guard) = self.guard.as_mut().filter(|guard| guard.rejected > 0)
            && self.framed.report_rejected(guard.rejected, sink)
        {
            guard.rejected = 0;
        }
    }
}

struct Path {
    token: u64,
    /// Its place in `Udp::sockets`.
    socket: usize,
    stage: Stage,
}

/// Every udp path of one endpoint.
pub(crate) struct Udp {
    poller: Poller,
    ports: RangeInclusive<u16>,
    /// The user has named the interfaces, so no socket is bound to all.
    is_confined: bool,
    /// With the address that each is bound to. Each is opened when first needed.
    sockets: Vec<(IpAddr, Watched<SharedSocket>)>,
    paths: Slab<Path>,
    by_token: HashMap<u64, usize>,
    by_peer_token: HashMap<u64, usize>,
    timers: BinaryHeap<Reverse<(u64, usize)>>,
    /// Paths that have taken frames or datagrams since they last transmitted.
    touched: Vec<usize>,
    /// Paths that have been closed, and still send.
    lingering: Vec<usize>,
    pool: Pool,
    arrivals: Vec<u8>,
    /// A run that has just been sealed or opened.
    scratch: Vec<u8>,
    /// An ICMP error may be queued.
    bounced: bool,
    /// The paths with a burst under way.
    bursting: Vec<usize>,
    epoch: Instant,
}

fn open_path(paths: &mut Slab<Path>, slot: usize) -> Option<&mut Open> {
    match &mut paths.get_mut(slot)?.stage {
        Stage::Open(open) => Some(open),
        _ => None,
    }
}

impl Udp {
    /// A link whose sockets will bind one of `ports`; `0..=0` is any.
    pub fn new(poller: Poller, ports: RangeInclusive<u16>, is_confined: bool) -> Self {
        Self {
            poller,
            ports,
            is_confined,
            sockets: Vec::new(),
            paths: Slab::new(),
            by_token: HashMap::new(),
            by_peer_token: HashMap::new(),
            timers: BinaryHeap::new(),
            touched: Vec::new(),
            lingering: Vec::new(),
            pool: Pool::default(),
            arrivals: Vec::new(),
            scratch: Vec::new(),
            bounced: false,
            bursting: Vec::new(),
            epoch: Instant::now(),
        }
    }

    fn now(&self) -> u64 {
        self.epoch.elapsed().as_nanos() as u64
    }

    fn advance_exchange(&mut self, slot: usize, sink: &mut dyn Sink) {
        let (now, count) = (self.now(), self.paths.len() as u64);
        let Some(Path { stage, .. }) = self.paths.get_mut(slot) else { return };
        let Stage::Exchanging(exchange) = stage else { return };
        let id = PathId::new(LinkId::UDP, slot);
        let theirs = match exchange.advance() {
            Ok(Some(theirs)) => theirs,
            Ok(None) => return,
            Err(error) => {
                *stage = Stage::Failed;
                return sink.event(id, PathEvent::Down(error.to_string()));
            }
        };
        let guard = exchange.keys.take().map(|keys| Box::new(Guard::new(keys)));
        let terms = Terms {
            token: theirs.token.get(),
            overhead_bytes: if guard.is_some() { guard::OVERHEAD_BYTES } else { 0 },
            max_datagram_bytes: theirs.max_datagram_bytes.min(exchange.ours.max_datagram_bytes).get()
                as usize,
            max_in_flight_bytes: theirs.queue_bytes.get() as usize,
            keepalive_ns: KEEPALIVE_NS.max(count * 1_000_000_000 / KEEPALIVES_PER_SECOND),
        };
        let route = exchange.route;
        let info = PathInfo {
            durable: false,
            latency_ns: LATENCY_NS + exchange.distance_ns,
            route: route.to_string(),
            protection: exchange.protection,
        };
        let framed = FramedPipe::new(id, info, terms, now);
        let peer_token = terms.token;
        let open = Open {
            framed,
            guard,
            route,
            peer_token,
            error: None,
            timer_at: u64::MAX,
            touched: false,
            burst: Burst::default(),
        };
        *stage = Stage::Open(Box::new(open));
        self.by_peer_token.insert(peer_token, slot);
        self.transmit(slot, now, Some(sink));
    }

    /// Sends what is due on a path and sets its timer. News that finds no sink waits for that timer.
    fn transmit(&mut self, slot: usize, now: u64, sink: Option<&mut dyn Sink>) {
        let Some(Path { stage: Stage::Open(open), socket, .. }) = self.paths.get_mut(slot) else { return };
        if open.framed.is_down() {
            return;
        }
        let wire = self.sockets[*socket].1.toward(open.route);
        let mut guarded = Guarded { wire, guard: open.guard.as_deref_mut(), scratch: &mut self.scratch };
        match sink {
            Some(sink) => {
                open.framed.service(now, &mut guarded, sink);
                if let Some(error) = open.error.take().or(guarded.wire.error) {
                    open.framed.fail(error.to_string(), sink);
                }
            }
            None => {
                open.framed.pipe.transmit(now, &mut guarded);
                open.error = open.error.take().or(guarded.wire.error);
            }
        }
        self.bounced |= guarded.wire.bounced;
        let at = if open.error.is_some() { 0 } else { open.framed.pipe.deadline() };
        if at < open.timer_at {
            open.timer_at = at;
            self.timers.push(Reverse((at, slot)));
        }
    }

    fn touch(&mut self, slot: usize) {
        if open_path(&mut self.paths, slot).is_some_and(|open| !std::mem::replace(&mut open.touched, true)) {
            self.touched.push(slot);
        }
    }

    fn transmit_touched(&mut self, mut sink: Option<&mut dyn Sink>) {
        while let Some(slot) = self.touched.pop() {
            if let Some(open) = open_path(&mut self.paths, slot) {
                open.touched = false;
                self.transmit(slot, self.now(), sink.as_mut().map(|sink| &mut **sink as _));
            }
        }
    }

    /// Touches every path whose timer is due by `until`, and returns whether there was one.
    fn expire_timers(&mut self, until: u64) -> bool {
        let mut any = false;
        while let Some(&Reverse((at, slot))) = self.timers.peek().filter(|timer| timer.0.0 <= until) {
            self.timers.pop();
            if let Some(open) = open_path(&mut self.paths, slot).filter(|open| open.timer_at == at) {
                open.timer_at = u64::MAX;
                self.touch(slot);
                any = true;
            }
        }
        any
    }

    /// Takes in one batch from each socket, and returns the most slots that any filled.
    fn receive(&mut self, sink: &mut dyn Sink) -> usize {
        (0..self.sockets.len()).map(|index| self.receive_from(index, sink)).max().unwrap_or(0)
    }

    fn receive_from(&mut self, index: usize, sink: &mut dyn Sink) -> usize {
        let socket = &self.sockets[index].1;
        let mut metas = [Arrival::default(); BATCH];
        let count = match socket.receive(&mut self.arrivals, &mut metas) {
            Ok(count) => count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return 0,
            Err(_) => {
                // That was an ICMP error. What the peer sent before it still counts, so look again.
                self.bounced = true;
                socket.receive(&mut self.arrivals, &mut metas).unwrap_or(0)
            }
        };
        let (mut arrivals, now) = (std::mem::take(&mut self.arrivals), self.now());
        for (meta, slot) in metas[..count].iter().zip(arrivals.chunks_mut(SLOT_BYTES)) {
            let (mut rest, stride) = (&mut slot[..meta.bytes()], meta.stride());
            // The kernel joins datagrams by their addresses, which a path shares with the one that it replaces.
            while !rest.is_empty() {
                let mut tokens =
                    rest.chunks(stride).map(|it| Header::split(it).map(|(header, _)| header.token));
                let first = tokens.next();
                let count = 1 + tokens.take_while(|&token| Some(token) == first).count();
                let run = rest.split_off_mut(..rest.len().min(count * stride)).unwrap_or_default();
                self.dispatch(run, (index, meta), now, sink);
            }
        }
        self.arrivals = arrivals;
        count
    }

    /// Takes in datagrams that all bear one token.
    fn dispatch(&mut self, run: &mut [u8], (socket, meta): (usize, &Arrival), now: u64, sink: &mut dyn Sink) {
        let Some((header, _)) = Header::split(run) else { return };
        if header.kind == kind::UNKNOWN_TOKEN {
            return self.fail_by_peer_token(header, "the peer has closed the path", sink);
        }
        let Some(&slot) = self.by_token.get(&header.token.get()) else {
            if let Some(open) = self.by_peer_token(header) {
                // It is one of our own, sent back.
                open.guard.iter_mut().for_each(|guard| guard.rejected += 1);
                open.report_rejected(sink);
            } else if header.kind & kind::MASK == kind::PING {
                // Our CLOSE was lost, or this port has a new owner. Pings come until we say so.
                let mut wire =
                    self.sockets[socket].1.toward(Route { from: meta.destination(), to: meta.source() });
                wire.send(Header { kind: kind::UNKNOWN_TOKEN, ..*header }.as_bytes(), HEADER_BYTES);
            }
            return;
        };
        // A first datagram may overtake the offer that was sent before it.
        if matches!(self.paths[slot].stage, Stage::Exchanging(_)) {
            self.advance_exchange(slot, sink);
        }
        let Some(open) = open_path(&mut self.paths, slot) else { return };
        let (run, stride) = match &mut open.guard {
            Some(guard) => {
                let stride = guard.open(run, meta.stride(), &mut self.scratch);
                (&mut self.scratch[..], stride)
            }
            None => (run, meta.stride()),
        };
        if !run.is_empty() {
            open.framed.receive((run, stride), now, &mut self.pool, sink);
        }
        open.report_rejected(sink);
        self.touch(slot);
    }

    fn by_peer_token(&mut self, header: &Header) -> Option<&mut Open> {
        open_path(&mut self.paths, *self.by_peer_token.get(&header.token.get())?)
    }

    fn fail_by_peer_token(&mut self, header: &Header, reason: &str, sink: &mut dyn Sink) {
        if let Some(open) = self.by_peer_token(header) {
            open.framed.fail(reason.into(), sink);
        }
    }

    fn take_bounces(&mut self, sink: &mut dyn Sink) {
        self.bounced = false;
        let mut bounces = Vec::new();
        for (_, socket) in &self.sockets {
            socket.take_bounces(|header| bounces.push(*header));
        }
        for header in bounces.iter().filter(|header| header.kind & kind::MASK != kind::SIZE_PROBE) {
            self.fail_by_peer_token(
                header,
                "the network reports that the peer's UDP port is unreachable",
                sink,
            );
        }
    }
}

impl Link for Udp {
    fn send(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>, more: bool) -> bool {
        let Some(open) = open_path(&mut self.paths, path.slot()) else { return false };
        if !open.framed.send(head, payload, &mut self.pool) {
            return false;
        }
        if !more && !open.burst.is_open() {
            self.bursting.push(path.slot());
        }
        let may_wait = more || open.burst.may_hold(Instant::now);
        if may_wait && open.framed.pipe.unsent_bytes() < HOLD_BYTES {
            self.touch(path.slot());
        } else {
            self.transmit(path.slot(), self.now(), None);
            if let Some(open) = open_path(&mut self.paths, path.slot()) {
                open.burst.note_write(Instant::now());
            }
        }
        true
    }

    fn send_last(&mut self, path: PathId, head: Head<'_>) {
        if let Some(open) = open_path(&mut self.paths, path.slot()).filter(|open| !open.framed.is_down()) {
            open.framed.queue(head, Span::EMPTY, &mut self.pool);
        }
    }

    fn bulk_room(&mut self, path: PathId) -> usize {
        open_path(&mut self.paths, path.slot()).map_or(0, |open| open.framed.bulk_room())
    }

    fn send_bulk(&mut self, path: PathId, chunk: Chunk, parts: &[Span<'_>], more: bool) {
        let Some(open) = open_path(&mut self.paths, path.slot()) else { return };
        open.framed.send_bulk(chunk, parts, &mut self.pool);
        if more && open.framed.pipe.unsent_bytes() < HOLD_BYTES {
            self.touch(path.slot());
        } else {
            self.transmit(path.slot(), self.now(), None);
        }
    }

    fn flush(&mut self) {
        while let Some(slot) = self.bursting.pop() {
            if let Some(open) = open_path(&mut self.paths, slot) {
                open.burst.end(Instant::now, || ());
            }
        }
        self.transmit_touched(None);
    }

    fn holds_frames(&self) -> bool {
        !self.touched.is_empty()
    }

    fn limits(&mut self, _path: PathId) -> Limits {
        // Four runs. Then acknowledgements are read, and free our copies for reuse while those are in the cache.
        Limits { push_bytes: 512 << 10, slice_bytes: 240 << 10, ..Limits::default() }
    }

    fn pace(&mut self, path: PathId) -> Option<Pace> {
        let now = self.now();
        Some(open_path(&mut self.paths, path.slot())?.framed.pace(now))
    }

    fn close(&mut self, path: PathId) {
        self.close_slot(path.slot());
    }
}

impl Driver for Udp {
    fn adopt(&mut self, greeted: Greeted) -> io::Result<PathId> {
        let route = route_of(&greeted.socket)?;
        let ip = route.binding(self.is_confined);
        let socket = self.sockets.iter().position(|(bound, _)| *bound == ip).unwrap_or(self.sockets.len());
        if socket == self.sockets.len() {
            let opened = SharedSocket::open(ip, self.ports.clone())?;
            self.arrivals.resize(BATCH * SLOT_BYTES, 0);
            self.sockets.push((ip, self.poller.watch(opened, SOCKET_TOKEN, Interest::Read)?));
        }
        let (slot, distance_ns) = (self.paths.vacant_key(), greeted.distance_ns());
        let Greeted { socket: stream, protection, setup_keys, keys, .. } = greeted;
        let ours = Offer::new(&stream, route, &self.sockets[socket].1)?;
        let mut control = Control::new(self.poller.watch(stream, slot as u32, Interest::Read)?, setup_keys);
        control.send(ours.as_bytes())?;
        let exchange = Box::new(Exchange { control, route, distance_ns, protection, keys, ours });
        self.by_token.insert(ours.token.get(), slot);
        self.paths.insert(Path { token: ours.token.get(), socket, stage: Stage::Exchanging(exchange) });
        Ok(PathId::new(LinkId::UDP, slot))
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let filled = self.receive(sink);
        // Timers and errors wait until the socket is empty: the answer that they miss may lie in it.
        let mut due = false;
        if filled < BATCH {
            due = self.expire_timers(self.now()) | self.bounced;
        }
        self.transmit_touched(Some(sink));
        if due && self.bounced {
            self.take_bounces(sink);
        }
        self.reap();
        filled > 0 || due
    }

    fn ready(&mut self, token: u32, sink: &mut dyn Sink) -> bool {
        if token != SOCKET_TOKEN {
            self.advance_exchange(token as usize, sink);
        } else if !self.poll(sink) {
            self.take_bounces(sink);
            self.reap();
        }
        true
    }

    fn tick(&mut self, _now: Instant, sink: &mut dyn Sink) -> Option<Instant> {
        let now = self.now();
        if self.timers.peek()?.0.0 <= now {
            // An answer that lies unread would be taken for silence, and the pings and new paths that
            // follow would fill the socket further. But one that is never empty must not stop the timers.
            for _ in 0..BATCHES_BEFORE_TIMERS {
                if self.receive(sink) < BATCH {
                    break;
                }
            }
            self.poll(sink);
            self.expire_timers(now);
            self.transmit_touched(Some(sink));
            self.reap();
        }
        self.timers.peek().map(|timer| self.epoch + Duration::from_nanos(timer.0.0))
    }

    fn arm(&mut self) {
        // No reply is coming for a delayed acknowledgement to ride on.
        self.expire_timers(self.now() + ACK_DELAY_NS);
        for &slot in &self.touched {
            if let Some(open) = open_path(&mut self.paths, slot) {
                open.framed.pipe.hurry();
            }
        }
    }
}
