//! Two pipes joined by a modelled link, with a clock that jumps to the next event.

use std::collections::{BTreeMap, VecDeque};

use super::*;

const MS: u64 = 1_000_000;

/// One direction of a link: a bottleneck with a queue, then a delay.
#[derive(Clone, Default)]
struct Lane {
    bytes_per_us: u64,
    queue_bytes: u64,
    delay_ns: u64,
    jitter_ns: u64,
    mtu: usize,
    loss_per_mille: u64,
    duplicates_per_mille: u64,
    random: u64,
    now: u64,
    busy_until: u64,
    sent: u64,
    runs: u64,
    /// It is on the sender's host, which is told when the queue is full.
    refuses: bool,
    /// When each packet of a rival flow leaves the queue. The next joins at once, as with BBR.
    rival: VecDeque<u64>,
    in_transit: BTreeMap<(u64, u64), Vec<u8>>,
}

impl Lane {
    /// 10 Gbit/s, 20 µs and a megabyte of queue.
    fn fast() -> Self {
        Self { bytes_per_us: 1250, queue_bytes: 1 << 20, delay_ns: 20_000, mtu: 1472, ..Self::default() }
    }

    fn queued_bytes(&self) -> u64 {
        self.busy_until.saturating_sub(self.now) * self.bytes_per_us / 1000
    }

    fn enqueue(&mut self, at: u64, len: usize) -> u64 {
        self.busy_until = self.busy_until.max(at) + len as u64 * 1000 / self.bytes_per_us;
        self.busy_until
    }

    fn below(&mut self, bound: u64) -> u64 {
        self.random =
            self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.random >> 33) % bound
    }
}

impl Wire for Lane {
    fn max_run(&self) -> usize {
        64
    }

    fn send(&mut self, run: &[u8], stride: usize) -> bool {
        assert!(run.len() <= MAX_DATAGRAM_BYTES && run.len().div_ceil(stride) <= 64);
        while let Some(left_at) = self.rival.pop_front_if(|at| *at <= self.now) {
            let next = self.enqueue(left_at, self.mtu);
            self.rival.push_back(next);
        }
        if self.refuses && self.queued_bytes() > self.queue_bytes {
            return false;
        }
        self.runs += 1;
        for datagram in run.chunks(stride) {
            self.sent += 1;
            if datagram.len() > self.mtu
                || (!self.refuses && self.queued_bytes() > self.queue_bytes)
                || self.below(1000) < self.loss_per_mille
            {
                continue;
            }
            self.enqueue(self.now, datagram.len());
            for copy in 0..1 + u64::from(self.below(1000) < self.duplicates_per_mille) {
                let at = self.busy_until + self.delay_ns + self.below(self.jitter_ns + 1);
                self.in_transit.insert((at, 2 * self.sent + copy), datagram.to_vec());
            }
        }
        true
    }

    fn probe(&mut self, datagram: &[u8]) {
        self.send(datagram, datagram.len());
    }
}

struct End {
    pipe: Pipe,
    lane: Lane,
    to_write: usize,
    written: usize,
    read: usize,
}

struct Pair {
    ends: [End; 2],
    pool: Pool,
    /// The stream repeats with a prime period, so that a misplaced datagram shows.
    pattern: Vec<u8>,
    now: u64,
}

const PERIOD: usize = 65_521;

impl Pair {
    fn new(lane: Lane) -> Self {
        let terms = Terms {
            token: 7,
            max_datagram_bytes: 8972,
            overhead_bytes: 0,
            max_in_flight_bytes: 4 << 20,
            keepalive_ns: 500 * MS,
        };
        let end = |side: u64| {
            let lane = Lane { random: lane.random ^ (side << 40), ..lane.clone() };
            End { pipe: Pipe::new(terms, 0), lane, to_write: 0, written: 0, read: 0 }
        };
        let pattern = (0..2 * PERIOD).map(|i| ((i % PERIOD).pow(2) / 7) as u8).collect();
        Self { ends: [end(0), end(1)], pool: Pool::default(), pattern, now: 0 }
    }

    fn step(&mut self) {
        for side in 0..2 {
            while let Some(next) =
                self.ends[1 - side].lane.in_transit.first_entry().filter(|e| e.key().0 <= self.now)
            {
                let mut run = next.remove();
                let stride = run.len();
                // As the kernel does, join those of one size that have come together.
                while let Some(next) = self.ends[1 - side].lane.in_transit.first_entry()
                    && next.key().0 <= self.now
                    && next.get().len() <= stride
                    && run.len() % stride == 0
                {
                    run.extend(next.remove());
                }
                let End { pipe, read, .. } = &mut self.ends[side];
                pipe.receive((&mut run, stride), self.now, &mut self.pool, |bytes| {
                    assert!(bytes == &self.pattern[*read % PERIOD..][..bytes.len()], "wrong bytes at {read}");
                    *read += bytes.len();
                });
            }
            let end = &mut self.ends[side];
            while end.written < end.to_write && end.pipe.unsent_bytes() < 128 << 10 {
                let longest = if end.lane.below(2) == 0 { 100 } else { PERIOD as u64 };
                let len = (end.lane.below(longest) as usize).min(end.to_write - end.written);
                end.pipe.write(self.pattern[end.written % PERIOD..][..len].into(), &mut self.pool);
                end.written += len;
            }
            end.lane.now = self.now;
            end.pipe.transmit(self.now, &mut end.lane);
            assert!(end.pipe.deadline() > self.now, "a deadline that has passed would make its owner spin");
        }
        let arrivals = self.ends.iter().filter_map(|end| Some(end.lane.in_transit.first_key_value()?.0.0));
        self.now = arrivals.chain(self.ends.iter().map(|end| end.pipe.deadline())).min().unwrap();
    }

    /// Runs until `done`, and returns how long that took.
    fn run_until(&mut self, done: impl Fn(&Self) -> bool) -> u64 {
        let start = self.now;
        while !done(self) {
            assert!(self.now < start + 60_000 * MS, "no end in sight");
            self.step();
        }
        self.now - start
    }

    /// Moves this many bytes from each end, and returns the first end's share of its lane's rate.
    fn transfer(&mut self, bytes: [usize; 2]) -> f64 {
        self.ends[0].to_write += bytes[0];
        self.ends[1].to_write += bytes[1];
        let ns =
            self.run_until(|pair| (0..2).all(|side| pair.ends[side].read == pair.ends[1 - side].to_write));
        bytes[0] as f64 * 1000.0 / ns as f64 / self.ends[0].lane.bytes_per_us as f64
    }
}

#[test]
fn the_stream_survives_loss_duplication_and_reordering() {
    for seed in 0..60 {
        let mut lane = Lane { random: seed, ..Lane::fast() };
        lane.loss_per_mille = [0, 10, 100, 300][lane.below(4) as usize];
        lane.duplicates_per_mille = [0, 200][lane.below(2) as usize];
        lane.jitter_ns = [0, 30_000, 3 * MS][lane.below(3) as usize];
        lane.mtu = [1200, 1472, 9000][lane.below(3) as usize];
        let mut pair = Pair::new(lane);
        pair.transfer([400_000, 300_000]);
        pair.run_until(|pair| pair.ends.iter().all(|end| end.pipe.backlog_bytes() == 0));
        assert!(pair.ends.iter().all(|end| end.pipe.ended().is_none()), "seed {seed}");
    }
}

#[test]
fn only_what_was_lost_is_repeated_and_stray_loss_leaves_the_link_full() {
    let mut pair = Pair::new(Lane { loss_per_mille: 10, ..Lane::fast() });
    let share = pair.transfer([20 << 20, 0]);
    let End { pipe, lane, .. } = &pair.ends[0];
    assert!(share > 0.85, "{share}");
    assert!(
        (lane.sent / 200..lane.sent / 25).contains(&pipe.repeats()),
        "{} of {}",
        pipe.repeats(),
        lane.sent
    );
}

#[test]
fn a_bottleneck_is_filled_but_not_flooded() {
    for (bytes_per_us, queue_bytes, delay_ns) in
        [(125, 256 << 10, 50_000), (1250, 64 << 10, 20_000), (12, 128 << 10, 5 * MS)]
    {
        let mut pair = Pair::new(Lane { bytes_per_us, queue_bytes, delay_ns, ..Lane::fast() });
        let share = pair.transfer([20 << 20, 0]);
        let End { pipe, lane, .. } = &pair.ends[0];
        assert!(share > 0.8, "{share} at {bytes_per_us} MB/s");
        assert!(
            pipe.repeats() < lane.sent / 15,
            "{} of {} at {bytes_per_us} MB/s",
            pipe.repeats(),
            lane.sent
        );
    }
}

#[test]
fn a_rival_that_keeps_a_fixed_queue_keeps_its_share() {
    for (bytes_per_us, rival_bytes) in [(6, 40_000), (25, 130_000), (125, 200_000), (25, 400_000)] {
        let rival = VecDeque::from(vec![0; rival_bytes / 1472]);
        let mut pair = Pair::new(Lane { bytes_per_us, queue_bytes: 8 << 20, rival, ..Lane::fast() });
        let share = pair.transfer([bytes_per_us as usize * 2_000_000, 0]);
        assert!((0.33..0.67).contains(&share), "{share} at {bytes_per_us} MB/s against {rival_bytes} bytes");
    }
}

#[test]
fn a_full_queue_on_this_host_is_congestion() {
    let mut pair = Pair::new(Lane { queue_bytes: 200_000, refuses: true, ..Lane::fast() });
    let share = pair.transfer([20 << 20, 0]);
    let window_bytes = pair.ends[0].pipe.congestion.room(0);
    assert!(share > 0.9 && window_bytes < 500_000, "{share} with a window of {window_bytes}");
}

#[test]
fn writes_that_fill_their_runs_cost_one_call_each_and_few_answers() {
    let mut pair = Pair::new(Lane { bytes_per_us: 1_000_000, queue_bytes: 8 << 20, ..Lane::fast() });
    pair.run_until(|pair| pair.now > 100 * MS);
    pair.transfer([20 << 20, 0]);
    let before = pair.ends.each_ref().map(|end| end.lane.runs);
    for _ in 0..100 {
        let End { pipe, written, .. } = &mut pair.ends[0];
        for len in [24, pipe.room_in_run(24)] {
            pipe.write(pair.pattern[*written % PERIOD..][..len].into(), &mut pair.pool);
            *written += len;
        }
        pair.run_until(|pair| pair.ends[0].pipe.unsent_bytes() == 0);
    }
    let [runs, answers] = [0, 1].map(|side| pair.ends[side].lane.runs - before[side]);
    assert!((100..105).contains(&runs) && answers < 40, "{runs} runs and {answers} answers");
}

#[test]
fn a_silent_peer_is_asked_ever_more_rarely() {
    for (unsent, most) in [(0, 9), (10, 16)] {
        let mut pair = Pair::new(Lane { mtu: 9000, ..Lane::fast() });
        pair.run_until(|pair| pair.now > 1000 * MS);
        pair.ends[1].lane.loss_per_mille = 1000;
        pair.ends[0].to_write = unsent;
        let (first, start) = (pair.ends[0].pipe.serial, pair.now);
        pair.run_until(|pair| pair.now > start + 2000 * MS);
        let asked = pair.ends[0].pipe.serial - first;
        assert!(pair.ends[0].pipe.is_stalled(pair.now) && asked <= most, "{asked} datagrams");
    }
}

#[test]
fn a_window_is_paced_over_a_long_round_trip() {
    let mut pair = Pair::new(Lane { delay_ns: 20 * MS, ..Lane::fast() });
    pair.run_until(|pair| pair.now > 2000 * MS);
    pair.ends[0].to_write = 60_000;
    pair.step();
    assert!((30_000..60_000).contains(&pair.ends[0].pipe.unsent_bytes()));
}

#[test]
fn the_datagram_size_is_the_largest_known_to_get_through() {
    for (mtu, expected) in [(1300, 1200), (1472, 1452), (8960, 8952), (20_000, 8972)] {
        let mut pair = Pair::new(Lane { mtu, ..Lane::fast() });
        pair.run_until(|pair| pair.now > 100 * MS);
        assert_eq!(pair.ends[0].pipe.datagram_bytes(), expected);
    }
}

#[test]
fn a_path_that_narrows_ends_the_pipe() {
    let mut pair = Pair::new(Lane { mtu: 9000, ..Lane::fast() });
    pair.transfer([100_000, 0]);
    pair.ends[0].lane.mtu = 1472;
    pair.ends[0].to_write += 100_000;
    pair.run_until(|pair| pair.ends[0].pipe.ended() == Some(Ended::TooNarrow(8972)));
}

#[test]
fn silence_in_either_direction_is_a_stall_until_it_ends() {
    for silent in 0..2 {
        let mut pair = Pair::new(Lane::fast());
        pair.transfer([100_000, 100_000]);
        pair.ends[silent].lane.loss_per_mille = 1000;
        pair.ends[0].to_write += 10;
        let ns = pair.run_until(|pair| pair.ends[0].pipe.is_stalled(pair.now));
        assert!((190 * MS..250 * MS).contains(&ns), "{ns}");
        assert_eq!(pair.ends[0].pipe.repeats(), 0, "silence proves no loss");
        pair.ends[silent].lane.loss_per_mille = 0;
        pair.run_until(|pair| !pair.ends[0].pipe.is_stalled(pair.now));
        pair.transfer([100_000, 100_000]);
    }
}

#[test]
fn nonsense_with_the_right_token_causes_no_panic() {
    let mut lane = Lane::fast();
    for _ in 0..20 {
        let mut pair = Pair::new(Lane::fast());
        let pipe = &mut pair.ends[0].pipe;
        for now in (0..500).map(|step| step * 50_000) {
            pipe.write([0; 700][..].into(), &mut pair.pool);
            let mut near = || ((FIRST - 20 + lane.below(300) + ((lane.below(40) / 39) << 31)) as u32).into();
            let (number, serial, ack, echo) = (near(), near(), near(), near());
            let header = Header { number, serial, ack, echo, ..pipe.header(lane.below(64) as u8) };
            let mut datagram = header.as_bytes().to_vec();
            datagram.resize(lane.below(700) as usize, lane.below(256) as u8);
            pipe.receive((&mut datagram, 700), now, &mut pair.pool, |_| {});
            pipe.transmit(now, &mut lane);
            assert!(pipe.outbox.sent_bytes <= WINDOW_BYTES);
        }
    }
}

#[test]
fn a_data_datagram_has_this_form() {
    let mut pair = Pair::new(Lane::fast());
    let End { pipe, lane, .. } = &mut pair.ends[0];
    pipe.write(b"hi"[..].into(), &mut pair.pool);
    pipe.transmit(3000, lane);
    let expected =
        b"\x01\x01\x07\0\0\0\0\0\0\0\x03\0\x9c\xff\xff\xff\x9c\xff\xff\xff\x9c\xff\xff\xff\x9b\xff\xff\xffhi";
    assert_eq!(lane.in_transit.first_key_value().unwrap().1, expected);
}

#[test]
fn closing_sends_the_last_bytes_though_the_congestion_window_is_full() {
    let Pair { ends: [End { mut pipe, mut lane, .. }, _], mut pool, .. } = Pair::new(Lane::fast());
    while pipe.unsent_bytes() == 0 {
        pipe.write([7; 100][..].into(), &mut pool);
        pipe.transmit(0, &mut lane);
    }
    let sent = lane.sent;
    pipe.close(0, &mut lane);
    assert_eq!((pipe.unsent_bytes(), lane.sent), (0, sent + 2));
}
