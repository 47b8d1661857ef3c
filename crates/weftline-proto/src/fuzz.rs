//! Fuzz targets for what a peer sends. `cargo test` tries a few inputs, and `cargo xtask fuzz` many.

use std::time::{Duration, Instant};

use weftline_link::{
    Address, Chunk, Head, Limits, Link, LinkId, MAX_HEAD_WORDS, MAX_PAYLOAD, PathEvent, PathId, PathInfo,
    PeerSink, Reach, Rights, Sink, Span, SpanMut, Transport,
};

use crate::frame::Frame;
use crate::frame::SERVED;
use crate::*;

#[test]
fn frame() {
    let heads = bolero::check!().with_type::<(u16, [(bool, u64); MAX_HEAD_WORDS])>();
    heads.with_iterations(2000).for_each(|&(code, words)| {
        let words = words.map(|(small, word)| if small { word % 16 } else { word });
        for count in 0..=MAX_HEAD_WORDS {
            if let Some(frame) = Frame::decode(Head { code, words: &words[..count] }) {
                assert_eq!(Frame::decode(frame.encode().head()), Some(frame));
            }
        }
    });
}

/// Links that lead nowhere.
struct Void {
    has_room: bool,
}

impl Link for Void {
    fn send(&mut self, _: PathId, head: Head<'_>, payload: Span<'_>, _: bool) -> bool {
        assert!(Frame::decode(head).is_some() && payload.len() <= MAX_PAYLOAD);
        self.has_room
    }

    fn bulk_room(&mut self, _: PathId) -> usize {
        usize::from(self.has_room) * 5000
    }

    fn send_bulk(&mut self, _: PathId, _: Chunk, _: &[Span<'_>], _: bool) {}

    fn limits(&mut self, _: PathId) -> Limits {
        Limits { eager_bytes: 4000, push_bytes: 1000, ..Limits::default() }
    }

    fn close(&mut self, _: PathId) {}
}

impl Transport for Void {
    fn reach(&mut self, _: &Address) {}

    fn forget(&mut self, _: &Address) -> String {
        String::new()
    }
}

const LENGTHS: [usize; 8] = [0, 1, 8, 16, 32, 3000, MAX_PAYLOAD, 12_000];
const GUARD_BYTES: usize = 16;
/// What the peer writes. Our own memory starts as zeros.
static PAYLOAD: [u8; Reach::Frame as usize] = [1; _];

/// Memory that the engine has been lent.
struct Loan {
    bytes: Vec<u8>,
    op: Option<OpId>,
    /// What it held when the engine lost the right to write it.
    settled: Option<Vec<u8>>,
}

/// An engine in ordinary use, whose peer sends anything at all.
struct Victim {
    engine: Engine,
    links: Void,
    peer: Peer,
    path: PathId,
    /// By context. The first are regions, whose keys are the same numbers.
    loans: Vec<Loan>,
    now: Instant,
}

impl Victim {
    const REGIONS: [Rights; 3] = [Rights::READ, Rights::ALL, Rights::WRITE];

    fn new() -> Self {
        let mut victim = Self {
            engine: Engine::new(Settings { eager_budget: 64 << 10, peer_timeout: None, close_timeout: None }),
            links: Void { has_room: true },
            peer: Peer::from_index(0),
            path: PathId::new(LinkId::TCP, 0),
            loans: Vec::new(),
            now: Instant::now(),
        };
        for (key, rights) in (0..).zip(Self::REGIONS) {
            let bytes = victim.lend(12_000).0;
            let region = RegionSpec::writable(bytes, rights);
            victim.engine.register(key, region).unwrap();
        }
        victim.settle(0);
        victim
    }

    fn lend(&mut self, len: usize) -> (SpanMut<'static>, Report) {
        let mut bytes = vec![0; len + 2 * GUARD_BYTES];
        // SAFETY: `loans` keeps the vector for longer than the engine runs, and reads it only between calls.
        let span = unsafe { SpanMut::from_raw(bytes.as_mut_ptr().add(GUARD_BYTES), len) };
        self.loans.push(Loan { bytes, op: None, settled: None });
        (span, Report::new(Lane::Owned, self.loans.len() as u64 - 1))
    }

    fn settle(&mut self, context: usize) {
        let loan = &mut self.loans[context];
        assert!(loan.settled.replace(loan.bytes.clone()).is_none(), "operation {context} ended twice");
    }

    /// A peer that has been cut off is followed by a new one, so that no input is wasted.
    fn meet(&mut self, durable: bool) {
        let mut secret = [0; 16];
        secret[..4].copy_from_slice(&(self.engine.known_peers().len() as u32).to_le_bytes());
        let address = Address::new(secret, [0; 6], 0, &[]);
        self.engine.introduce(self.path, weftline_link::Destination::first(address));
        self.engine.event(
            self.path,
            PathEvent::Up(PathInfo {
                durable,
                latency_ns: 0,
                route: String::new(),
                protection: weftline_link::Protection::Local,
            }),
        );
        self.peer = self.engine.peer(&address);
        self.engine.pump(&mut self.links);
        let greeting = Frame::Ack { received: 0, eager_limit: 20_000, notifications: 0 };
        self.engine.frame(self.path, greeting.encode().head(), Span::EMPTY);
    }

    /// A word that is likely to mean something.
    fn word(&self, pick: u8) -> u64 {
        let recent = self.loans.iter().rev().filter_map(|loan| loan.op).nth(usize::from(pick / 8 % 3));
        let (id, len) = (recent.map_or(1, |op| op.serial), LENGTHS[usize::from(pick / 8 % 8)] as u64);
        let extreme = [u64::MAX, SERVED - 1, 1 << 40, 0x1_0604, 0x1_070c][usize::from(pick / 8 % 5)];
        [0, 1, 2, id, id | SERVED, len, len, extreme][usize::from(pick % 8)]
    }

    fn post(&mut self, kind: u8, len: usize, tag: u64) {
        let (bytes, report) = self.lend(len);
        let (engine, links, peer) = (&mut self.engine, &mut self.links, self.peer);
        let level = [Level::Buffered, Level::Delivered, Level::Matched][usize::from(kind / 8 % 3)];
        let access = AccessOptions { key: 1, level, inject: false, fence: kind > 200, report };
        let send = SendOptions {
            label: Label { context: 0, tag, data: None },
            level,
            inject: false,
            expectation: Expectation::Unknown,
            report,
        };
        let pattern = Pattern::new((kind & 8 == 0).then_some(peer), tag, u64::from(kind >> 6));
        let pending = |engine: &mut Engine, request| Posted::Pending(engine.requests()[request].id());
        let posted = match kind % 8 {
            0 | 1 => engine
                .receive(links, 0, pattern, Room::Given(bytes.into()), report)
                .map(|it| pending(engine, it)),
            2 => {
                engine.receive(links, 0, pattern, Room::Allocated(len), report).map(|it| pending(engine, it))
            }
            3 => engine.send(links, peer, bytes.span().into(), send),
            4 => engine.access(links, peer, Request::Put(bytes.span().into(), None), Place::At(0), access),
            5 => engine.access(links, peer, Request::Get(bytes.into()), Place::At(0), access),
            6 => engine.access(links, peer, Request::Flush, Place::At(0), access),
            _ => match engine.claim(links, 0, pattern) {
                Ok(Some((claim, _))) => engine
                    .receive_claimed(links, claim, Some(Room::Given(bytes.into())), report)
                    .map(|it| pending(engine, it)),
                _ => Ok(Posted::Done),
            },
        };
        match posted {
            Ok(Posted::Pending(op)) => self.loans[report.context as usize].op = Some(op),
            _ => self.settle(report.context as usize),
        }
    }

    fn step(&mut self, [action, kind, flags, len, picks @ ..]: [u8; 4 + MAX_HEAD_WORDS]) {
        if self.engine.is_connected(self.peer).is_none() {
            self.meet(flags % 2 == 0);
        }
        let (words, len) = (picks.map(|pick| self.word(pick)), LENGTHS[usize::from(len % 8)]);
        let (payload, chosen) = (&PAYLOAD[..len], usize::from(kind) % self.loans.len());
        match (action % 16, self.loans[chosen].op) {
            (0..8, _) => {
                // The first kinds stand for the frames that begin a message.
                let frame = match kind % 32 {
                    0 => 0,
                    1 => 1,
                    3 => 2,
                    kind => 3 | u16::from(kind) << 4,
                };
                let code = frame | u16::from(flags % 4) << 2;
                let mut heads = (0..=MAX_HEAD_WORDS).map(|count| Head { code, words: &words[..count] });
                let pieces = words.map(u64::to_le_bytes);
                let payload = if flags > 127 { &pieces.as_flattened()[..len.min(48)] } else { payload };
                heads
                    .find(|&head| Frame::decode(head).is_some())
                    .map(|head| self.engine.frame(self.path, head, payload.into()));
            }
            (8 | 9, _) => {
                _ = self.engine.bulk(
                    self.path,
                    Chunk { transfer: words[0], offset: words[1] },
                    payload.into(),
                )
            }
            (10..13, _) => self.post(kind, len, words[0]),
            (13, Some(op)) if flags % 2 == 0 => self.engine.cancel(&mut self.links, op),
            (13, Some(op)) => self.engine.abandon(&mut self.links, op),
            (13, None) if chosen == 2 && self.loans[2].settled.is_none() => {
                self.engine.revoke(&mut self.links, [2]);
                self.settle(2);
            }
            (14, _) => self.links.has_room = flags % 4 != 0,
            _ => {
                self.now += Duration::from_millis(kind.into());
                self.engine.tick(self.now);
                self.engine.next_notification();
            }
        }
        // Links deliver several frames between pumps, but completions are looked at only after one.
        if action < 192 || action % 16 > 9 {
            self.collect();
        }
    }

    fn collect(&mut self) {
        self.engine.pump(&mut self.links);
        while let Some(completion) = self.engine.next_completion(Lane::Owned) {
            self.settle(completion.context as usize);
        }
    }

    fn close(mut self) {
        self.collect();
        self.engine.begin_closing(&mut self.links);
        self.engine.give_up(&mut self.links, self.peer, "the input has ended");
        self.collect();
        for (context, Loan { bytes, settled, .. }) in self.loans.iter().enumerate() {
            let mut guards = bytes[..GUARD_BYTES].iter().chain(&bytes[bytes.len() - GUARD_BYTES..]);
            assert!(guards.all(|&byte| byte == 0), "bytes beside loan {context} were written");
            match settled {
                Some(settled) => assert!(settled == bytes, "loan {context} was written after its end"),
                None => assert!(context < Self::REGIONS.len(), "operation {context} never ended"),
            }
        }
    }
}

/// Whatever a peer sends, nothing panics, every operation ends once, and only lent bytes are written.
#[test]
fn engine() {
    bolero::check!().with_max_len(1100).with_iterations(1000).for_each(|input| {
        let mut victim = Victim::new();
        input.as_chunks().0.iter().for_each(|&step| victim.step(step));
        victim.close();
    });
}
