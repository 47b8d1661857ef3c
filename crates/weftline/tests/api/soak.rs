//! Mixed, verified traffic at one hub, from peers that join, leave and are killed.
//!
//! Between rounds, when only one resident peer is left, the hub says what it holds. That must stay
//! flat. `cargo xtask soak` runs this for twenty minutes.

use std::collections::HashMap;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use weftline::{
    Config, Endpoint, Error, Event, Fault, Filter, Header, Key, Operation, Peer, Piece, Region, Remote,
    Rights,
};
use weftline_testkit::{Actor, hear, role, tell};

use crate::heap;
use crate::job::{on_loopback, open};
use crate::listen::KEY;
use crate::support::*;

const LINKS: [&str; 3] = ["shm", "tcp", "udp"];
const REGION_BYTES: usize = 100_000;
const LEAST_ROUNDS: usize = 4;
/// Between the rounds of a long run, so that it leaves the machine usable and idle timers fire too.
const REST: Duration = Duration::from_millis(400);
/// The hub has this long to notice who has gone.
const SETTLING: Duration = Duration::from_secs(25);
/// Tags from this up are seeds of messages to echo. This one asks for a region, and offers one.
const HELLO: u64 = 0;

/// What is measured, and how much it may grow from the first half of the run to the second. The
/// resident's two regions are sometimes mapped, and sometimes not.
const GAUGES: [(&str, usize); 5] = [
    ("heap KiB", 384),
    ("resident KiB", 16 << 10),
    ("descriptors", 2),
    ("shared mappings", 2),
    ("mappings", 16),
];

fn gauges() -> [usize; 5] {
    let heap = heap::bytes() >> 10;
    let resident = proc_field("self/status", "VmRSS:").trim_end_matches(" kB").parse().unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    [heap, resident, open_descriptors(), maps.matches("/memfd:").count(), maps.lines().count()]
}

struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }

    /// Each order of magnitude is about as likely as the next.
    fn len(&mut self, most: usize) -> usize {
        self.below(most + 1) >> self.below(16)
    }

    fn region(&mut self, endpoint: &mut Endpoint) -> Region {
        let bytes = pattern(REGION_BYTES, 0);
        if self.below(2) == 0 {
            return endpoint.register(bytes, Rights::ALL).unwrap();
        }
        let region = endpoint.allocate(REGION_BYTES, Rights::ALL).unwrap();
        region.write(0, &bytes).unwrap();
        region
    }
}

#[derive(Debug)]
enum Chore {
    Receive,
    Reply,
    /// Reads the peer's region, this many more times, and then gives it the key to ours.
    Read(Remote, Peer, u8),
}

struct Hub {
    endpoint: Endpoint,
    chores: HashMap<Operation, Chore>,
    regions: HashMap<Peer, Region>,
    common: Region,
    dice: Dice,
    peers_gone: usize,
}

impl Hub {
    const RECEIVES: usize = 4;

    fn receive(&mut self) {
        self.chores.insert(self.endpoint.start_recv_vec(Filter::ANY, LONG), Chore::Receive);
    }

    fn read(&mut self, remote: Remote, peer: Peer, left: u8) {
        self.chores
            .insert(self.endpoint.start_get(remote, vec![0; REGION_BYTES]), Chore::Read(remote, peer, left));
    }

    fn reply(&mut self, peer: Peer, header: Header, bytes: Vec<u8>) {
        self.chores.insert(self.endpoint.start_send(peer, header, bytes), Chore::Reply);
    }

    fn step(&mut self) {
        while let Some(Event::Gone { peer, .. }) = self.endpoint.next_event() {
            self.regions.remove(&peer);
            self.peers_gone += 1;
        }
        while self.endpoint.try_notification().is_some() || self.endpoint.next_path_change().is_some() {}
        let Ok(finished) = self.endpoint.wait_any() else { return };
        let (chore, bytes) = (self.chores.remove(&finished.operation).unwrap(), finished.buffer.into_vec());
        if let Chore::Receive = chore {
            self.receive();
        }
        match (finished.result, chore) {
            // A read that had ended well may be taken after its peer's event, and has then made it a region.
            (Err(Error::PeerFailed { peer, .. }), _) => drop(self.regions.remove(&peer)),
            (Err(Error::Refused { fault: Fault::PeerClosing | Fault::Withdrawn, .. }), _) => {}
            (Err(error), _) => panic!("{error}"),
            (Ok(Some(hello)), _) if hello.tag == HELLO => {
                self.read(Remote::new(hello.peer, Key::from_bits(hello.data.unwrap())), hello.peer, 1)
            }
            (Ok(Some(message)), _) => {
                assert_same(&bytes, &pattern(message.len, message.tag as usize));
                self.reply(message.peer, message.tag.into(), bytes);
            }
            (Ok(None), Chore::Read(remote, peer, left)) => {
                assert_same(&bytes, &pattern(REGION_BYTES, 0));
                if left > 0 {
                    return self.read(remote, peer, left - 1);
                }
                let region = self.dice.region(&mut self.endpoint);
                let common = self.common.key().to_bits().to_le_bytes().into();
                self.reply(peer, Header::tag(HELLO).data(region.key().to_bits()), common);
                self.regions.insert(peer, region);
            }
            (Ok(None), _) => {}
        }
    }

    /// Whether the resident is the only peer, and nothing is under way.
    fn is_quiet(&mut self) -> bool {
        let connected = self.endpoint.peers().filter(|&peer| !self.endpoint.paths(peer).is_empty()).count();
        (connected, self.regions.len(), self.chores.len()) == (1, 1, Self::RECEIVES)
    }

    /// Steps until it is quiet, or says what is left.
    fn settle(&mut self) {
        let began = Instant::now();
        self.step();
        while !self.is_quiet() {
            if began.elapsed() > SETTLING {
                let paths =
                    Vec::from_iter(self.endpoint.peers().map(|peer| (peer, self.endpoint.paths(peer))));
                panic!("left: {:?}, regions for {:?}, {paths:?}", self.chores.values(), self.regions.keys());
            }
            self.step();
        }
    }

    fn run() -> ! {
        let mut endpoint = open();
        endpoint.set_timeout(BRIEF);
        // It never accepts, which a server need not.
        let listener = endpoint.listen("127.0.0.1:0", KEY).unwrap();
        tell(format!("{} {}", endpoint.address(), listener.local_addr()));
        let (sender, requests) = mpsc::channel();
        std::thread::spawn(move || std::io::stdin().lines().try_for_each(|_| sender.send(())));
        let common = endpoint.allocate(8, Rights::ALL).unwrap();
        let mut hub = Self {
            endpoint,
            chores: HashMap::new(),
            regions: HashMap::new(),
            common,
            dice: Dice(1),
            peers_gone: 0,
        };
        (0..Self::RECEIVES).for_each(|_| hub.receive());
        loop {
            hub.step();
            if requests.try_recv().is_ok() {
                // Twice, since a peer that was killed as it called may have yet to be heard of.
                hub.settle();
                hub.settle();
                tell(format!("{} {}", hub.peers_gone, gauges().map(|gauge| gauge.to_string()).join(" ")));
            }
        }
    }
}

/// Trades regions with the hub, and then does `steps` things at random, checking each.
fn trade(endpoint: &mut Endpoint, hub: Peer, dice: &mut Dice, steps: usize) {
    let (ours, mut common) = (dice.region(endpoint), [0; 8]);
    endpoint.send(hub, Header::tag(HELLO).data(ours.key().to_bits()), b"").unwrap();
    let key = endpoint.recv(Filter::tag(HELLO).peer(hub), &mut common).unwrap().data.unwrap();
    let (remote, mut model) = (Remote::new(hub, Key::from_bits(key)), pattern(REGION_BYTES, 0));
    endpoint.fetch_add(Remote::new(hub, Key::from_bits(u64::from_le_bytes(common))), 1u64).unwrap();
    for _ in 0..steps {
        let (seed, len) = (1 + dice.below(1 << 20), dice.len(REGION_BYTES));
        let at = dice.below(REGION_BYTES - len + 1);
        match dice.below(6) {
            0 | 1 => {
                let burst: Vec<_> = (seed..=seed + dice.below(4)).map(|tag| (tag, dice.len(LONG))).collect();
                let send = |&(tag, len)| endpoint.start_send(hub, tag as u64, pattern(len, tag));
                let sends: Vec<_> = burst.iter().map(send).collect();
                for (send, &(tag, len)) in sends.into_iter().zip(&burst).rev() {
                    let echo = endpoint.recv_vec(Filter::tag(tag as u64).peer(hub), len).unwrap().1;
                    assert_same(&echo, &succeed(endpoint, send));
                }
            }
            2 => {
                model[at..at + len].copy_from_slice(&pattern(len, seed));
                endpoint.put_notify(remote.at(at as u64), &model[at..at + len], 0).unwrap();
            }
            3 => {
                let mut bytes = vec![0; len];
                let halves = [(len / 2, len - len / 2), (0, len / 2)];
                let pieces = halves.map(|(local, len)| Piece { local, remote: local as u64, len });
                endpoint.get_list(remote.at(at as u64), &mut bytes, &pieces).unwrap();
                assert_same(&bytes, &model[at..at + len]);
            }
            4 => {
                let word = dice.below(REGION_BYTES / 8);
                let old = std::mem::replace(&mut model.as_chunks_mut().0[word], (seed as u64).to_ne_bytes());
                assert_eq!(
                    endpoint.swap(remote.at(8 * word as u64), seed as u64).unwrap().to_ne_bytes(),
                    old
                );
            }
            _ => {
                let receive = endpoint.start_recv(u64::MAX, vec![0; len]);
                endpoint.cancel(receive);
                assert!(matches!(fail(endpoint, receive).0, Error::Cancelled));
            }
        }
    }
}

/// Opens one endpoint after another until it is killed.
fn visit(dice: &mut Dice, address: &str, port: &str) -> ! {
    let _dies_with_its_parent = open();
    loop {
        let mut config = Config::from_env().unwrap();
        config.links = Some(vec![LINKS[dice.below(LINKS.len())].into()]);
        let mut endpoint = Endpoint::with_config(config).unwrap();
        let hub = match dice.below(2) {
            0 => endpoint.peer(&address.parse().unwrap()),
            _ => endpoint.connect(port, KEY).unwrap(),
        };
        let steps = dice.below(12);
        trade(&mut endpoint, hub, dice, steps);
        if dice.below(2) == 0 {
            // It leaves with an echo on its way.
            let len = dice.len(LONG);
            endpoint.start_send(hub, 1, pattern(len, 1));
        }
        endpoint.close().unwrap();
        tell("left");
    }
}

fn play(role: &str) -> ! {
    if role == "hub" {
        Hub::run();
    }
    let (line, mut dice) = (hear(), Dice(role.rsplit(' ').next().unwrap().parse().unwrap()));
    let (address, port) = line.split_once(' ').unwrap();
    if role.starts_with("visitor") {
        visit(&mut dice, address, port);
    }
    let mut endpoint = open();
    let hub = endpoint.peer(&address.parse().unwrap());
    loop {
        hear();
        (0..10).for_each(|_| trade(&mut endpoint, hub, &mut dice, 10));
        tell("done");
    }
}

#[test]
fn memory_descriptors_and_mappings_stay_flat_as_peers_join_leave_and_are_killed() {
    role().inspect(|role| play(role));
    let seconds = std::env::var("WEFTLINE_TEST_SOAK_SECONDS").map_or(0, |seconds| seconds.parse().unwrap());
    let (began, mut dice, mut command) = (Instant::now(), Dice(7), on_loopback(&LINKS.join(",")));
    let mut hub = Actor::start("hub", &mut command);
    let way_in = hub.hear();
    let mut start = |role: String| {
        let mut actor = Actor::start(&role, &mut command);
        actor.tell(&way_in);
        actor
    };
    let mut resident = start("resident 0".into());
    let (mut samples, mut reported) = (Vec::<Vec<usize>>::new(), began);
    while samples.len() < LEAST_ROUNDS || began.elapsed().as_secs() < seconds {
        resident.tell("go");
        for mut visitor in [1, 2, 3].map(|n| start(format!("visitor {}", 3 * samples.len() + n))) {
            (0..if seconds == 0 { 3 } else { 30 }).for_each(|_| assert_eq!(visitor.hear(), "left"));
            std::thread::sleep(Duration::from_micros(dice.below(5000) as u64));
            visitor.kill();
        }
        assert_eq!(resident.hear(), "done");
        hub.tell("measure");
        samples.push(hub.hear().split(' ').map(|number| number.parse().unwrap()).collect());
        std::thread::sleep(if seconds == 0 { Duration::ZERO } else { REST });
        if reported.elapsed().as_secs() >= 30 {
            reported = Instant::now();
            eprintln!("{:.0?}: peers gone, and gauges: {:?}", began.elapsed(), samples.last().unwrap());
        }
    }

    // What is only passing through raises some samples, and a leak raises them all.
    let (early, late) = (&samples[..samples.len() / 2], &samples[samples.len() - 2.max(samples.len() / 8)..]);
    eprintln!("{} peers came and went in {} rounds", late[late.len() - 1][0], samples.len());
    let grown = (1..).zip(GAUGES).filter(|&(column, (name, allowance))| {
        let before = early.iter().map(|sample| sample[column]).max().unwrap();
        let after = late.iter().map(|sample| sample[column]).min().unwrap();
        eprintln!("{name}: at most {before} in the first half, and {after} at the end");
        after > before + allowance
    });
    assert_eq!(Vec::from_iter(grown.map(|(_, (name, _))| name)), [""; 0], "these grew");
}
