//! One node's links: what its engine sends into the network, and what the network delivers to it.

use weftline_link::udp::pipe::{MAX_DATAGRAM_BYTES, Wire};
use weftline_link::{
    Access, Address, Chunk, Destination, Direct, Exposure, Fetch, Flow, Head, Limits, Link, LinkId, Pace,
    PathEvent, PathId, PeerSink, Share, Sink, Span, Transport, stream,
};
use weftline_proto::Engine;

use super::{Contact, End, Event, MS, Network, News, Rail, Stage, address_of, down, node_at};
use crate::memory::Charge;

pub struct Port<'a> {
    pub network: &'a mut Network,
    pub node: usize,
}

/// Datagrams on their way out of one end.
#[derive(Default)]
struct Outgoing(Vec<Vec<u8>>);

impl Wire for Outgoing {
    fn max_run(&self) -> usize {
        64
    }

    fn send(&mut self, run: &[u8], stride: usize) -> bool {
        self.0.extend(run.chunks(stride).map(<[u8]>::to_vec));
        true
    }

    fn probe(&mut self, datagram: &[u8]) {
        self.0.push(datagram.to_vec());
    }
}

/// Passes frames to an engine, at its cost, and keeps a udp path's news for the connector.
struct Tap<'a> {
    engine: &'a mut Engine,
    node: usize,
    /// Whom a udp path leads to, and on which rail.
    far: (usize, usize),
    /// What its connector knows of that peer, if the path may come up.
    contact: Option<Contact>,
    news: Vec<PathEvent>,
    /// Whether bulk is written in place, as the tcp link does when it can.
    lands: bool,
}

impl Sink for Tap<'_> {
    fn frame(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>) -> Flow {
        let _charge = Charge::engine(self.node);
        self.engine.frame(path, head, payload)
    }

    fn bulk(&mut self, path: PathId, mut chunk: Chunk, mut bytes: Span<'_>) -> Flow {
        let _charge = Charge::engine(self.node);
        if self.lands {
            let mut landed = 0;
            let flow = self.engine.land(path, chunk, bytes.len(), &mut |parts| {
                landed = parts.iter().fold(0, |done, part| done + part.copy_from(bytes.skip(done)));
                landed
            });
            (chunk.offset, bytes) = (chunk.offset + landed as u64, bytes.skip(landed));
            if let Some(flow) = flow.filter(|_| bytes.is_empty()) {
                return flow;
            }
        }
        self.engine.bulk(path, chunk, bytes)
    }

    fn event(&mut self, path: PathId, event: PathEvent) {
        let is_stillborn = matches!(event, PathEvent::Up(_)) && self.contact.is_none();
        self.news.push(if is_stillborn { down("its channel has ended") } else { event.clone() });
        let _charge = Charge::engine(self.node);
        if let (PathEvent::Up(_), Some(contact)) = (&event, self.contact) {
            let (address, rail) = (address_of(self.far.0), self.far.1 as u8);
            self.engine.introduce(
                path,
                Destination { address, rail, epoch: contact.epochs[1], is_stale: contact.is_stale },
            );
        }
        if self.engine.knows(path) {
            self.engine.event(path, event);
        }
    }
}

impl Network {
    /// Hands an engine some of its news. Returns whether there was any.
    pub fn deliver(&mut self, node: usize, engine: &mut Engine) -> bool {
        let batch = self.random.pick(&[1, 3, usize::MAX]).min(self.nodes[node].news.len());
        for _ in 0..batch {
            match self.nodes[node].news.pop_front().unwrap() {
                News::Input(end) if self.ends[end].lingers() => {
                    let mut tap = self.tap(end, engine);
                    self.read(end, &mut tap);
                    assert!(tap.news.is_empty(), "a closed path reported {:?}", tap.news);
                }
                News::Input(end) => self.on_end(end, engine, |network, tap| network.read(end, tap)),
                News::Path(end, event) => {
                    self.on_end(end, engine, |network, tap| network.pass_on(end, event, tap))
                }
                News::Alive(peer) => engine.alive(&address_of(peer)),
                News::Lost(peer)
                    if self.contacts.get(&(node, peer)).is_some_and(|contact| contact.is_lost) =>
                {
                    for end in self.open_ends.get(&(node, peer)).cloned().unwrap_or_default() {
                        if self.rails[self.ends[end].rail].link == LinkId::SHM {
                            // What has been written to memory is there, however late it is noticed.
                            self.ends[end ^ 1].arrived = self.ends[end ^ 1].sent.len();
                        }
                        self.on_end(end, engine, |network, tap| while network.read_stream(end, tap) {});
                    }
                    engine.lost(&address_of(peer), "it has ended, or begun again".into());
                }
                News::Lost(_) => {}
            }
        }
        batch > 0
    }

    fn tap<'a>(&mut self, end: usize, engine: &'a mut Engine) -> Tap<'a> {
        let (&End { node, rail, .. }, peer) = (&self.ends[end], self.ends[end ^ 1].node);
        let (contact, lands) = (self.contact_of(end), self.random.percent(50));
        Tap { engine, node, far: (peer, rail), contact, news: Vec::new(), lands }
    }

    /// Runs a step of an end that is still heard, and does the connector's part in its news.
    fn on_end(&mut self, end: usize, engine: &mut Engine, step: impl FnOnce(&mut Self, &mut Tap<'_>)) {
        let (End { node, rail, stage, .. }, peer) = (&self.ends[end], self.ends[end ^ 1].node);
        let (node, rail) = (*node, *rail);
        if matches!(stage, Stage::Down | Stage::Closed) {
            return;
        }
        let mut tap = self.tap(end, engine);
        step(self, &mut tap);
        for event in tap.news {
            match event {
                PathEvent::Up(_) => {
                    self.ends[end].stage = Stage::Up;
                    self.contacts
                        .entry((node, peer))
                        .and_modify(|it| (it.wanted, it.has_had_path) = (true, true));
                    for twin in self.open_ends[&(node, peer)].clone() {
                        if twin < end && self.ends[twin].rail == rail {
                            self.report(twin, down("another path took its place"));
                        }
                    }
                    self.tell(node, News::Input(end));
                }
                PathEvent::Stalled | PathEvent::Healed => {
                    self.ends[end].stalled = event == PathEvent::Stalled
                }
                PathEvent::Down(_) if self.ends[end].stage == Stage::Unborn => return self.close(end),
                PathEvent::Down(_) => self.ends[end].stage = Stage::Down,
                _ => continue,
            }
            self.upsets += usize::from(!matches!(event, PathEvent::Up(_)));
            self.want(node, peer, 0);
        }
    }

    fn pass_on(&mut self, end: usize, event: PathEvent, tap: &mut Tap<'_>) {
        let End { stage, stalled, path, ref pipe, .. } = self.ends[end];
        let is_news = match event {
            PathEvent::Up(_) | PathEvent::Down(_) => true,
            PathEvent::Stalled | PathEvent::Healed => {
                stage == Stage::Up && pipe.is_none() && stalled != (event == PathEvent::Stalled)
            }
            _ => stage == Stage::Up,
        };
        // A stream gives up all that has arrived before it says that it is dead.
        while matches!(event, PathEvent::Down(_)) && self.read_stream(end, tap) {}
        if is_news {
            tap.event(path, event);
        }
    }

    fn read(&mut self, end: usize, tap: &mut Tap<'_>) {
        let End { pipe: Some(pipe), datagrams, stage, .. } = &mut self.ends[end] else {
            if self.read_stream(end, tap) {
                self.nodes[tap.node].news.push_back(News::Input(end));
            }
            return;
        };
        for mut datagram in datagrams.drain(..) {
            pipe.receive((&mut datagram, MAX_DATAGRAM_BYTES), self.now, &mut self.pool, tap);
        }
        let mut outgoing = Outgoing::default();
        pipe.service(self.now, &mut outgoing, tap);
        if *stage == Stage::Closed && pipe.is_down() {
            pipe.pipe.close(self.now, &mut outgoing);
            self.ends[end].pipe = None;
        }
        self.launch(end, outgoing);
    }

    /// Returns whether the engine asked for a pause.
    fn read_stream(&mut self, end: usize, tap: &mut Tap<'_>) -> bool {
        let [here, there] = self.ends.get_disjoint_mut([end, end ^ 1]).unwrap();
        if here.stage != Stage::Up {
            return false;
        }
        let (used, flow) = here.decoder.feed(here.path, &there.sent[..there.arrived], tap).unwrap();
        let was_full = there.sent.len() >= self.rails[there.rail].queue_bytes / 2;
        there.sent.drain(..used);
        there.arrived -= used;
        if used > 0 && was_full {
            let sender = there.node;
            self.wake(sender, self.now);
        }
        flow == Flow::Pause
    }

    /// Sends datagrams over a wire that loses, repeats and reorders them.
    fn launch(&mut self, end: usize, outgoing: Outgoing) {
        let Rail { delay_ns, jitter_ns, loss_percent, .. } = self.rails[self.ends[end].rail];
        for datagram in outgoing.0 {
            if !self.is_blocked(end)
                && !self.is_too_large(end, datagram.len())
                && !self.random.percent(loss_percent)
            {
                let repeat = self.random.percent(loss_percent).then(|| datagram.clone());
                for copy in repeat.into_iter().chain([datagram]) {
                    let delay_ns = delay_ns + self.random.below(jitter_ns as usize) as u64;
                    self.after(delay_ns, Event::Datagram(end ^ 1, copy));
                }
            }
        }
        self.set_pipe_timer(end);
    }

    fn set_pipe_timer(&mut self, end: usize) {
        let End { pipe: Some(pipe), pipe_timer_at, .. } = &mut self.ends[end] else { return };
        let at = pipe.pipe.deadline().max(self.now);
        if at < *pipe_timer_at {
            *pipe_timer_at = at;
            self.after(at - self.now, Event::PipeTimer(end));
        }
    }

    fn close(&mut self, end: usize) {
        let (End { node, path, stage, .. }, peer) = (&self.ends[end], self.ends[end ^ 1].node);
        let (node, path) = (*node, *path);
        assert!(*stage != Stage::Closed);
        self.spoil_card_work(end);
        self.ends[end].stage = Stage::Closed;
        self.nodes[node].paths[path.index()] = None;
        self.open_ends.get_mut(&(node, peer)).unwrap().retain(|&open| open != end);
        if let Some(pipe) = &mut self.ends[end].pipe {
            let mut outgoing = Outgoing::default();
            pipe.pipe.transmit(self.now, &mut outgoing);
            if !pipe.linger(self.now) {
                pipe.pipe.close(self.now, &mut outgoing);
                self.ends[end].pipe = None;
            }
            self.launch(end, outgoing);
        } else {
            self.start_carrying(end);
        }
        self.want(node, peer, 10 * MS);
    }

    /// Whether a node has closed a udp path that still has bytes to deliver.
    pub fn lingers(&self, node: usize) -> bool {
        self.ends.iter().any(|end| end.node == node && end.lingers())
    }
}

impl Port<'_> {
    fn end(&self, path: PathId) -> usize {
        let end = self.network.nodes[self.node].paths.get(path.index()).copied().flatten();
        end.expect("the engine used a path that it had closed")
    }

    /// Runs a call of the engine's on a path that works, or else gives `refusal`.
    fn on_path<R>(&mut self, path: PathId, refusal: R, call: impl FnOnce(&mut Network, usize) -> R) -> R {
        let (_charge, end) = (Charge::simulator(), self.end(path));
        if self.network.ends[end].stage == Stage::Up { call(self.network, end) } else { refusal }
    }
}

impl Network {
    fn room(&self, end: usize) -> usize {
        self.rails[self.ends[end].rail].queue_bytes.saturating_sub(self.ends[end].sent.len())
    }

    fn wrote(&mut self, end: usize, len: usize) {
        self.carried[self.ends[end].rail] += len;
        if self.ends[end].pipe.is_some() { self.set_pipe_timer(end) } else { self.start_carrying(end) }
    }
}

impl Link for Port<'_> {
    fn send(&mut self, path: PathId, head: Head<'_>, payload: Span<'_>, _more: bool) -> bool {
        self.on_path(path, false, |network, end| {
            let has_room = network.room(end) > 0;
            let End { pipe, sent, .. } = &mut network.ends[end];
            let taken = match pipe {
                Some(pipe) => pipe.send(head, payload, &mut network.pool),
                None => has_room.then(|| stream::encode(head, payload, sent)).is_some(),
            };
            network.wrote(end, if taken { payload.len() } else { 0 });
            taken
        })
    }

    fn bulk_room(&mut self, path: PathId) -> usize {
        self.on_path(path, 0, |network, end| {
            network.ends[end].pipe.as_ref().map_or(network.room(end), |pipe| pipe.bulk_room())
        })
    }

    fn send_bulk(&mut self, path: PathId, chunk: Chunk, parts: &[Span<'_>], _more: bool) {
        let len = parts.iter().map(|part| part.len()).sum();
        assert!(len <= self.bulk_room(path), "the engine sent more bulk than there was room for");
        self.on_path(path, (), |network, end| {
            match &mut network.ends[end] {
                End { pipe: Some(pipe), .. } => pipe.send_bulk(chunk, parts, &mut network.pool),
                End { sent, .. } => {
                    stream::encode_bulk_head(chunk, len, sent);
                    parts.iter().for_each(|part| part.append_to(sent));
                }
            }
            network.wrote(end, len);
        });
    }

    fn limits(&mut self, path: PathId) -> Limits {
        self.network.rails[self.network.ends[self.end(path)].rail].limits
    }

    fn pace(&mut self, path: PathId) -> Option<Pace> {
        self.on_path(path, None, |network, end| {
            let End { sent, arrived, rail, pipe, .. } = &mut network.ends[end];
            let Rail { link, bytes_per_us, .. } = network.rails[*rail];
            let stream =
                Pace { bytes_per_second: bytes_per_us * 1_000_000, backlog_bytes: sent.len() - *arrived };
            (link >= LinkId::TCP).then(|| pipe.as_mut().map_or(stream, |pipe| pipe.pace(network.now)))
        })
    }

    fn close(&mut self, path: PathId) {
        let (_charge, end) = (Charge::simulator(), self.end(path));
        self.network.close(end);
    }

    unsafe fn expose(&mut self, path: PathId, parts: &[Span<'_>], ticket: &mut Vec<u8>) -> Option<Exposure> {
        self.on_path(path, None, |network, end| network.expose(end, parts, ticket))
    }

    fn retract(&mut self, exposure: Exposure) {
        self.network.retract(exposure);
    }

    unsafe fn fetch(&mut self, path: PathId, fetch: Fetch<'_>) -> Direct {
        self.on_path(path, Direct::Declined, |network, end| network.fetch(end, &fetch))
    }

    unsafe fn share(&mut self, path: PathId, share: Share<'_>) {
        self.on_path(path, (), |network, end| network.share(end, &share));
    }

    fn unshare(&mut self, key: u64) {
        self.network.unshare(self.node, key);
    }

    unsafe fn access(&mut self, path: PathId, key: u64, offset: u64, what: Access<'_>, token: u64) -> Direct {
        self.on_path(path, Direct::Declined, |network, end| network.access(end, key, offset, what, token))
    }
}

impl Transport for Port<'_> {
    fn reach(&mut self, peer: &Address) {
        let _charge = Charge::simulator();
        self.network.reach(self.node, node_at(peer));
    }

    fn forget(&mut self, peer: &Address) -> String {
        let _charge = Charge::simulator();
        self.network.contacts.remove(&(self.node, node_at(peer)));
        String::new()
    }
}
