//! Links joined by hand, without the connector, so that a test can look inside them.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use super::super::verbs::double::{Adapter, Fabric, Kind};
use super::super::{Rdma, RdmaDriver, Settings};
use crate::conformance::{Arrival, Recorder};
use crate::{
    Access, Direct, Driver, Fetch, Greeted, Head, Link, PathEvent, PathId, Poller, Rights, Share, SpanMut,
};

/// The double with one adapter, unless `WEFTLINE_TEST_RDMA` asks for this host's real devices.
pub fn any_fabric(kind: Kind) -> Option<Fabric> {
    std::env::var_os("WEFTLINE_TEST_RDMA").is_none().then(|| Fabric::new(vec![Adapter::of(kind)]))
}

pub fn usual() -> Settings {
    Settings::default()
}

pub fn on(device: &str) -> Settings {
    Settings { ports: vec![(device.into(), None)], ..usual() }
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|place| (place % 251) as u8).collect()
}

pub struct Node {
    pub link: RdmaDriver,
    pub sink: Recorder,
    poller: Poller,
}

/// One end of a path: its node, and that node's name for it.
pub type End = (usize, PathId);

pub struct Bench {
    pub nodes: Vec<Node>,
    /// The place that new paths are given.
    pub rail: u8,
    pub protection: crate::Protection,
    tokens_used: u64,
}

fn sockets() -> [TcpStream; 2] {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0]
}

impl Bench {
    pub fn new(settings: impl IntoIterator<Item = Settings>) -> Self {
        let open = |settings| {
            let poller = Poller::new(0).unwrap();
            Node {
                link: RdmaDriver::new(Rdma::open(poller.clone(), settings).unwrap()),
                sink: Recorder::default(),
                poller,
            }
        };
        Self {
            nodes: settings.into_iter().map(open).collect(),
            rail: 0,
            protection: crate::Protection::Checksum,
            tokens_used: 0,
        }
    }

    /// Two nodes, and a path that is up between them.
    pub fn pair(settings: &Settings) -> (Self, End, End) {
        let mut bench = Self::new([settings.clone(), settings.clone()]);
        let [left, right] = bench.join(0, 1);
        (bench, left, right)
    }

    /// Keeps the links from adding requests of their own, which a slow machine would call for.
    pub fn stop_health_checks(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.link.schedule.next_check += Duration::from_secs(3600));
    }

    fn adopt(&mut self, node: usize, socket: TcpStream, dialed: bool) -> End {
        socket.set_nonblocking(true).unwrap();
        let Node { link, sink, .. } = &mut self.nodes[node];
        let shared = crate::cipher::Shared::new(([1; 32], [2; 32]), dialed);
        let path =
            link.adopt(Greeted::new(socket.into(), dialed, self.rail, self.protection, shared)).unwrap();
        sink.events.retain(|(about, _)| *about != path);
        (node, path)
    }

    pub fn dial(&mut self, from: usize, to: usize) -> [End; 2] {
        let [near, far] = sockets();
        [self.adopt(from, near, true), self.adopt(to, far, false)]
    }

    pub fn join(&mut self, from: usize, to: usize) -> [End; 2] {
        let ends = self.dial(from, to);
        ends.iter().for_each(|&end| drop(self.route(end)));
        ends
    }

    pub fn link(&mut self, (node, _): End) -> &mut RdmaDriver {
        &mut self.nodes[node].link
    }

    pub fn step(&mut self) {
        for Node { link, sink, poller } in &mut self.nodes {
            link.poll(sink);
            poller.for_each_ready(|_, token| assert!(link.ready(token, sink)));
            link.tick(Instant::now(), sink);
        }
    }

    #[track_caller]
    pub fn until<T>(&mut self, mut outcome: impl FnMut(&mut Self) -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(outcome) = outcome(self) {
                return outcome;
            }
            let events: Vec<_> = self.nodes.iter().map(|node| node.sink.events.last()).collect();
            assert!(
                start.elapsed() < Duration::from_secs(60),
                "it never came about; last events: {events:?}"
            );
            self.step();
        }
    }

    /// Waits for an event that `pick` likes.
    #[track_caller]
    pub fn event<T>(&mut self, (node, path): End, pick: impl Fn(&PathEvent) -> Option<T>) -> T {
        self.until(|bench| {
            bench.nodes[node]
                .sink
                .events
                .iter()
                .rev()
                .find_map(|(about, event)| pick(event).filter(|_| *about == path))
        })
    }

    #[track_caller]
    pub fn route(&mut self, end: End) -> String {
        self.event(end, |event| if let PathEvent::Up(info) = event { Some(info.route.clone()) } else { None })
    }

    /// There a device has no memory windows and no atomics, and the target of each read is registered for it.
    pub fn is_iwarp(&mut self, end: End) -> bool {
        self.route(end).contains("iWARP")
    }

    #[track_caller]
    pub fn death(&mut self, end: End) -> String {
        self.event(end, |event| if let PathEvent::Down(reason) = event { Some(reason.clone()) } else { None })
    }

    pub fn send(&mut self, end: End, payload: &[u8]) {
        self.until(|bench| {
            bench.link(end).send(end.1, Head { code: 1, words: &[] }, payload.into(), false).then_some(())
        });
    }

    /// The payloads of the next `count` frames that come to a node.
    pub fn receive(&mut self, (node, _): End, count: usize) -> Vec<Vec<u8>> {
        self.until(|bench| (bench.nodes[node].sink.arrivals.len() >= count).then_some(()));
        let payload =
            |arrival| if let Arrival::Frame { payload, .. } = arrival { payload } else { panic!("bulk") };
        self.nodes[node].sink.arrivals.drain(..count).map(payload).collect()
    }

    pub fn assert_carries(&mut self, [left, right]: [End; 2]) {
        for (from, to) in [(left, right), (right, left)] {
            self.send(from, &pattern(5000));
            assert!(self.receive(to, 1) == [pattern(5000)]);
        }
    }

    /// Runs a direct operation to its end. `None` if the link declined it.
    pub fn direct(&mut self, end: End, start: impl FnOnce(&mut RdmaDriver, u64) -> Direct) -> Option<bool> {
        self.tokens_used += 1;
        let ours = self.tokens_used;
        (start(self.link(end), ours) == Direct::Started).then(|| {
            self.event(end, |event| match *event {
                PathEvent::Finished { token, ok } if token == ours => Some(ok),
                PathEvent::Down(_) => Some(false),
                _ => None,
            })
        })
    }

    /// Moves `from` at one end, less `offset` bytes, to `into` at the other, as a long message does.
    pub fn transfer(
        &mut self,
        [sender, receiver]: [End; 2],
        from: &[&[u8]],
        offset: u64,
        into: &[SpanMut<'_>],
    ) -> Option<bool> {
        let (parts, mut ticket): (Vec<_>, _) = (from.iter().map(|&part| part.into()).collect(), Vec::new());
        let total = from.iter().map(|part| part.len() as u64).sum();
        // SAFETY: the exposure ends below.
        let exposure = unsafe { self.link(sender).expose(sender.1, &parts, &mut ticket) }?;
        assert!(ticket.len() <= crate::MAX_TICKET, "a ticket of {} bytes", ticket.len());
        // SAFETY: so does the fetch.
        let outcome = self.direct(receiver, |link, token| unsafe {
            link.fetch(receiver.1, Fetch { ticket: &ticket, offset, total, into, token })
        });
        self.link(sender).retract(exposure);
        outcome
    }

    /// Opens a region of zeros, whose first byte is called 1000, to the other end.
    pub fn share(
        &mut self,
        [owner, user]: [End; 2],
        key: u64,
        len: usize,
        rights: Rights,
        native_atomics: bool,
    ) -> SpanMut<'static> {
        // SAFETY: the words are leaked, and never referred to.
        let bytes = unsafe { SpanMut::from_raw(vec![0_u64; len / 8].leak().as_mut_ptr().cast(), len) };
        let share = Share { key, bytes: bytes.span(), base: 1000, rights, native_atomics, backing: None };
        // SAFETY: as above.
        unsafe { self.link(owner).share(owner.1, share) };
        self.event(user, |event| (*event == PathEvent::Shared(key)).then_some(bytes))
    }

    pub fn access(&mut self, end: End, key: u64, offset: u64, what: Access<'_>) -> Option<bool> {
        // SAFETY: the access ends before this returns.
        self.direct(end, |link, token| unsafe { link.access(end.1, key, offset, what, token) })
    }
}
