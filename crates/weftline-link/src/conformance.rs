//! One suite that every link must pass, run on two endpoints' links in one thread.
//!
//! Each case panics on failure. [`CASES`] lists them, for tests and for a site's own hardware.

use std::time::{Duration, Instant};

use crate::{
    Address, Chunk, Direct, Fetch, Flow, Head, Link, LinkId, Links, MAX_HEAD_WORDS, MAX_PARTS, MAX_PAYLOAD,
    PathEvent, PathId, PeerSink, Sink, Span, SpanMut, Transport,
};

const DEADLINE: Duration = Duration::from_secs(60);

/// Something that a link delivered.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Arrival {
    Frame {
        code: u16,
        words: Vec<u64>,
        payload: Vec<u8>,
    },
    /// Neighbouring pieces are joined, since a link may cut bulk anywhere.
    Bulk {
        chunk: Chunk,
        bytes: Vec<u8>,
    },
}

/// A sink that keeps all that it is given.
#[derive(Debug, Default)]
pub struct Recorder {
    /// Frames and bulk, in order.
    pub arrivals: Vec<Arrival>,
    /// News of paths, in order.
    pub events: Vec<(PathId, PathEvent)>,
    /// Whether to ask for a pause after everything.
    pub pauses: bool,
    /// Whether the peer has been reported busy.
    pub alive: bool,
}

impl Recorder {
    fn flow(&self) -> Flow {
        if self.pauses { Flow::Pause } else { Flow::Continue }
    }

    fn path_up(&self, link: LinkId) -> Option<PathId> {
        self.events
            .iter()
            .find(|(path, event)| path.link() == link && matches!(event, PathEvent::Up(_)))
            .map(|up| up.0)
    }
}

impl Sink for Recorder {
    fn frame(&mut self, _: PathId, head: Head<'_>, payload: Span<'_>) -> Flow {
        self.arrivals.push(Arrival::Frame {
            code: head.code,
            words: head.words.into(),
            payload: payload.to_vec(),
        });
        self.flow()
    }

    fn bulk(&mut self, _: PathId, new: Chunk, more: Span<'_>) -> Flow {
        match self.arrivals.last_mut() {
            Some(Arrival::Bulk { chunk, bytes })
                if new == (Chunk { offset: chunk.offset.wrapping_add(bytes.len() as u64), ..*chunk }) =>
            {
                more.append_to(bytes);
            }
            _ => self.arrivals.push(Arrival::Bulk { chunk: new, bytes: more.to_vec() }),
        }
        self.flow()
    }

    fn land(
        &mut self,
        path: PathId,
        chunk: Chunk,
        len: usize,
        fill: &mut dyn FnMut(&[SpanMut<'_>]) -> usize,
    ) -> Option<Flow> {
        if chunk.transfer % 2 == 1 {
            return None;
        }
        // Odd sizes, and less than was asked for.
        let mut bytes = vec![0; len.min(100_003)];
        let (first, second) = bytes.split_at_mut(len.min(777));
        let filled = fill(&[first.into(), second.into()]);
        Some(if filled == 0 { Flow::Continue } else { self.bulk(path, chunk, bytes[..filled].into()) })
    }

    fn event(&mut self, path: PathId, event: PathEvent) {
        self.events.push((path, event));
    }
}

impl PeerSink for Recorder {
    fn introduce(&mut self, _: PathId, _: crate::Destination) {}

    fn alive(&mut self, _: &Address) {
        self.alive = true;
    }

    fn knows(&self, path: PathId) -> bool {
        self.events.iter().any(|(known, _)| *known == path)
    }

    fn lost(&mut self, _: &Address, reason: String) {
        panic!("the peer was lost: {reason}");
    }
}

/// Two endpoints' links, joined by a path. Index 0 dialled.
pub struct Joined {
    pub(crate) links: [Links; 2],
    pub(crate) sinks: [Recorder; 2],
    pub(crate) paths: [PathId; 2],
}

impl Joined {
    /// Joins `links` by a path of `link`.
    pub fn new(mut links: [Links; 2], link: LinkId) -> Self {
        let address = *links[1].address();
        links[0].reach(&address);
        let mut joined = Self { links, sinks: Default::default(), paths: [PathId::new(link, 0); 2] };
        joined.run_until("a path", |joined| joined.sinks.iter().all(|sink| sink.path_up(link).is_some()));
        joined.paths = [0, 1].map(|side| joined.sinks[side].path_up(link).expect("it is up"));
        joined
    }

    pub(crate) fn step(&mut self, side: usize) -> bool {
        let (links, sink) = (&mut self.links[side], &mut self.sinks[side]);
        let moved = links.poll(sink) | links.look(sink);
        links.tick(Instant::now(), sink);
        links.flush();
        moved
    }

    pub(crate) fn run_until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !done(self) {
            assert!(start.elapsed() < DEADLINE, "{what} did not come");
            if !(self.step(0) | self.step(1)) {
                std::thread::yield_now();
            }
        }
    }

    fn try_send(&mut self, side: usize, arrival: &Arrival) -> bool {
        let Arrival::Frame { code, words, payload } = arrival else { unreachable!() };
        self.links[side].send(self.paths[side], Head { code: *code, words }, payload[..].into(), false)
    }

    fn send(&mut self, side: usize, arrival: &Arrival) {
        let Arrival::Bulk { chunk, bytes } = arrival else {
            return self.run_until("room for a frame", |joined| joined.try_send(side, arrival));
        };
        let mut sent = 0;
        self.run_until("room for bulk", |joined| {
            let room = joined.links[side].bulk_room(joined.paths[side]).min(bytes.len() - sent);
            let parts: Vec<Span<'_>> =
                bytes[sent..][..room].chunks(room.div_ceil(MAX_PARTS).max(1000)).map(Span::from).collect();
            if room > 0 {
                let chunk = Chunk { offset: chunk.offset + sent as u64, ..*chunk };
                joined.links[side].send_bulk(joined.paths[side], chunk, &parts, sent + room < bytes.len());
            }
            sent += room;
            sent == bytes.len()
        });
    }

    fn expect(&mut self, side: usize, sent: &[Arrival]) {
        let weight = |arrivals: &[Arrival]| {
            let bulk = arrivals
                .last()
                .map_or(0, |last| if let Arrival::Bulk { bytes, .. } = last { bytes.len() } else { 0 });
            (arrivals.len(), bulk)
        };
        self.run_until("what was sent", |joined| weight(&joined.sinks[side].arrivals) >= weight(sent));
        assert!(std::mem::take(&mut self.sinks[side].arrivals) == sent, "what came is not what was sent");
    }

    /// Arms `side`, finding nothing to do. The other does not run, or it would read from a path that is being filled.
    fn fall_asleep(&mut self, side: usize) {
        let start = Instant::now();
        self.links[side].arm();
        while self.step(side) {
            assert!(start.elapsed() < DEADLINE, "quiet did not come");
            self.links[side].arm();
        }
    }

    /// Runs only the other side, until the descriptor of `side` is readable.
    fn await_wake_up(&mut self, side: usize) {
        let start = Instant::now();
        while !weftline_sys::poll::is_readable(self.links[side].poller()) {
            assert!(start.elapsed() < DEADLINE, "a sleeper was not woken");
            self.step(1 - side);
        }
        self.links[side].disarm();
    }
}

pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| ((seed + index).wrapping_mul(2_654_435_761) >> 13) as u8).collect()
}

fn frame(number: usize, len: usize) -> Arrival {
    let words = vec![!(number as u64); number % (MAX_HEAD_WORDS + 1)];
    Arrival::Frame { code: (number * 257 % 0xffff) as u16, words, payload: pattern(number, len) }
}

/// A case of the suite.
pub type Case = fn(&mut Joined);

macro_rules! cases {
    ($($name:ident),* $(,)?) => {
        /// Every case, by name. Each needs a fresh [`Joined`].
        pub const CASES: &[(&str, Case)] = &[$((stringify!($name), $name)),*];
    };
}

cases![
    frames_of_every_shape_arrive_in_order_both_ways,
    bulk_keeps_its_place_among_frames,
    full_path_refuses_and_then_recovers,
    pause_loses_nothing,
    frame_wakes_a_sleeper,
    room_wakes_a_sleeper,
    close_is_reported_at_the_other_end,
    fetch_gives_the_exposed_bytes_or_declines,
];

fn frames_of_every_shape_arrive_in_order_both_ways(joined: &mut Joined) {
    let lengths = (0..300).chain([1000, 4095, 4096, MAX_PAYLOAD - 1, MAX_PAYLOAD].repeat(8));
    let frames: Vec<_> = lengths.enumerate().map(|(number, len)| frame(number, len)).collect();
    frames.iter().for_each(|frame| (0..2).for_each(|side| joined.send(side, frame)));
    (0..2).for_each(|side| joined.expect(side, &frames));
}

fn bulk_keeps_its_place_among_frames(joined: &mut Joined) {
    let sent = [1, 4096, 70_001, 70_002, 2_000_003].into_iter().enumerate().flat_map(|(number, len)| {
        let chunk = Chunk { transfer: number as u64, offset: 5 << 30 };
        [frame(number, 9), Arrival::Bulk { chunk, bytes: pattern(number, len) }]
    });
    let sent: Vec<_> = sent.collect();
    sent.iter().for_each(|arrival| joined.send(0, arrival));
    joined.expect(1, &sent);
}

/// Sends from side 0 until the path stays full.
fn fill(joined: &mut Joined) -> Vec<Arrival> {
    let mut sent = Vec::new();
    loop {
        let next = frame(sent.len(), MAX_PAYLOAD);
        if joined.try_send(0, &next) {
            assert!(sent.len() < 16_000, "the path took 128 MiB that no one read");
            sent.push(next);
        } else {
            joined.fall_asleep(0);
            if !joined.try_send(0, &next) {
                return sent;
            }
            sent.push(next);
        }
    }
}

fn full_path_refuses_and_then_recovers(joined: &mut Joined) {
    let mut sent = fill(joined);
    joined.links[0].disarm();
    sent.push(frame(1, 1));
    joined.send(0, &frame(1, 1));
    joined.expect(1, &sent);
}

fn pause_loses_nothing(joined: &mut Joined) {
    joined.sinks[1].pauses = true;
    bulk_keeps_its_place_among_frames(joined);
    frames_of_every_shape_arrive_in_order_both_ways(joined);
}

fn frame_wakes_a_sleeper(joined: &mut Joined) {
    // After a lone frame, and after enough of them for the path to be polled directly.
    for burst in [1, 100, 1] {
        for number in 0..burst {
            joined.send(0, &frame(number, 8));
            joined.expect(1, &[frame(number, 8)]);
        }
        joined.fall_asleep(1);
        assert!(joined.try_send(0, &frame(0, 8)));
        joined.await_wake_up(1);
        joined.expect(1, &[frame(0, 8)]);
    }
}

fn room_wakes_a_sleeper(joined: &mut Joined) {
    let sent = fill(joined);
    joined.await_wake_up(0);
    joined.expect(1, &sent);
}

fn close_is_reported_at_the_other_end(joined: &mut Joined) {
    joined.send(0, &frame(3, 100));
    joined.expect(1, &[frame(3, 100)]);
    let (address, path) = (*joined.links[1].address(), joined.paths[1]);
    joined.links[0].forget(&address);
    joined.links[0].close(joined.paths[0]);
    let is_down =
        |(about, event): &(PathId, PathEvent)| *about == path && matches!(event, PathEvent::Down(_));
    joined.run_until("the news", |joined| joined.sinks[1].events.iter().any(is_down));
    assert!(!joined.try_send(1, &frame(0, 0)), "a dead path took a frame");
}

fn fetch_gives_the_exposed_bytes_or_declines(joined: &mut Joined) {
    let (bytes, mut ticket) = (pattern(1, 300_000), Vec::new());
    // SAFETY: `bytes` outlives the exposure, which is retracted below.
    let Some(exposure) =
        (unsafe { joined.links[0].expose(joined.paths[0], &[bytes[..].into()], &mut ticket) })
    else {
        return assert!(ticket.is_empty(), "a ticket came with no exposure");
    };
    let fetch = |joined: &mut Joined, ticket: &[u8], token| {
        // Leaked, in case a failure unwinds while the link still writes to it.
        let out = vec![0; 200_000].leak();
        let request = Fetch { ticket, offset: 7, total: 300_000, into: &[(&mut *out).into()], token };
        // SAFETY: `out` is never freed, and is read only once the fetch has ended.
        let started = unsafe { joined.links[1].fetch(joined.paths[1], request) };
        let mut ok = started == Direct::Done;
        joined.run_until("the end of a fetch", |joined| {
            let mut events = joined.sinks[1].events.iter().map(|(_, event)| event);
            started != Direct::Started
                || events.any(|event| {
                    ok = *event == PathEvent::Finished { token, ok: true };
                    ok || *event == PathEvent::Finished { token, ok: false }
                        || matches!(event, PathEvent::Down(_))
                })
        });
        ok.then_some(out)
    };
    assert!(
        fetch(joined, &ticket, 1).is_none_or(|out| *out == bytes[7..200_007]),
        "wrong bytes were fetched"
    );
    assert!(fetch(joined, &ticket[..ticket.len() - 1], 2).is_none(), "a cut ticket was taken");
    joined.links[0].retract(exposure);
    assert!(fetch(joined, &ticket, 3).is_none(), "a retracted ticket was taken");
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::{InPlaceLink, Options, Reach};

    fn run(link: LinkId, options: &Options) {
        for (name, case) in CASES {
            println!("{name}");
            case(&mut Joined::new([0, 1].map(|_| Links::open(options).unwrap()), link));
        }
    }

    #[test]
    fn shm_conforms() {
        run(LinkId::SHM, &Options { shm: true, cross_copy: Some(true), ..Options::default() });
    }

    fn pair_with_no_bulk_area() -> (Joined, Vec<Links>) {
        let open = || Links::open(&Options { shm: true, ..Options::default() }).unwrap();
        let (mut hub, mut others) = (open(), Vec::new());
        // These take the areas that are free.
        for _ in 0..8 {
            let mut joined = Joined::new([hub, open()], LinkId::SHM);
            joined.links[0].bulk_room(joined.paths[0]);
            let [first, second] = joined.links;
            hub = first;
            others.push(second);
        }
        (Joined::new([hub, open()], LinkId::SHM), others)
    }

    #[test]
    fn frame_too_long_for_the_ring_waits_until_its_pair_has_a_bulk_area() {
        let (mut joined, _others) = pair_with_no_bulk_area();
        let (head, bytes) = (Head { code: 0, words: &[1] }, pattern(1, Reach::Frame as usize));
        let mut send = || joined.links[0].send_in_place(joined.paths[0], (head, bytes[..].into()), || ());
        assert_eq!(send(), None);
        assert!((0..1000).any(|_| send().is_some()), "it never got one");
        joined.expect(1, &[Arrival::Frame { code: 0, words: vec![1], payload: bytes }]);
    }

    #[test]
    fn short_bulk_stays_bulk_on_a_pair_that_has_no_bulk_area() {
        let (mut joined, _others) = pair_with_no_bulk_area();
        for number in 0..100 {
            let chunk = Chunk { transfer: number as u64, offset: 0 };
            let bulk = Arrival::Bulk { chunk, bytes: pattern(number, 8) };
            joined.send(0, &bulk);
            joined.links[1].expect(joined.paths[1]);
            joined.expect(1, &[bulk]);
        }
    }

    #[test]
    fn udp_conforms() {
        run(LinkId::UDP, &Options { udp: true, interfaces: vec!["lo".into()], ..Options::default() });
    }

    #[test]
    fn udp_delivers_what_waits_behind_its_window_at_close() {
        let options = Options { udp: true, interfaces: vec!["lo".into()], ..Options::default() };
        let mut joined = Joined::new([0, 1].map(|_| Links::open(&options).unwrap()), LinkId::UDP);
        let frames = (0..).map(|number| frame(number, MAX_PAYLOAD));
        let sent: Vec<_> = frames.take_while(|frame| joined.try_send(0, frame)).collect();
        let address = *joined.links[1].address();
        joined.links[0].forget(&address);
        joined.links[0].close(joined.paths[0]);
        joined.expect(1, &sent);
    }

    #[test]
    fn tcp_conforms() {
        run(LinkId::TCP, &Options { tcp: true, interfaces: vec!["lo".into()], ..Options::default() });
    }
}
