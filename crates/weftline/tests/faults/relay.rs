//! A host between a client and its server that passes their TCP and UDP on, and does to it what it is told.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Mutex;
use std::thread::spawn;

use weftline_testkit::{Actor, Host, Network, Rig, tell};

use crate::traffic::{Job, LONGEST, Setting, content};

/// What can be done to the bytes at some offset. `swallow` takes all that came with them.
pub const TAMPERINGS: [&str; 6] = ["flip", "drop", "repeat", "swap", "reflect", "swallow"];
/// No handshake reaches this far in either direction, nor any set-up after one.
const PAST_HANDSHAKE: usize = 1000;
const CAPTURE_BYTES: usize = 1 << 20;

/// What the relay has been told, and has seen.
struct State {
    tampering: String,
    /// The strikes still to come, and the most bytes between two.
    strikes: u64,
    gap: usize,
    until_strike: usize,
    /// Only handshakes are struck, or else only what follows them.
    in_handshakes: bool,
    random: u64,
    connections: Vec<TcpStream>,
    capture: Vec<u8>,
}

static STATE: Mutex<State> = Mutex::new(State {
    tampering: String::new(),
    strikes: 0,
    gap: 1,
    until_strike: 0,
    in_handshakes: false,
    random: 1,
    connections: Vec::new(),
    capture: Vec::new(),
});

impl State {
    fn below(&mut self, bound: usize) -> usize {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.random >> 33) as usize % bound
    }

    /// Returns the pieces to pass on, and what to send back. Each piece of a `datagram` is one too.
    fn treat(&mut self, bytes: &[u8], is_handshake: bool, is_datagram: bool) -> (Vec<Vec<u8>>, Vec<u8>) {
        self.capture.extend(bytes.iter().take(CAPTURE_BYTES - self.capture.len()));
        let (at, mut passed) = (self.until_strike, bytes.to_vec());
        if self.strikes == 0 || is_handshake != self.in_handshakes {
            return (vec![passed], Vec::new());
        } else if at >= bytes.len() {
            self.until_strike -= bytes.len();
            return (vec![passed], Vec::new());
        }
        (self.strikes, self.until_strike) = (self.strikes - 1, self.below(self.gap));
        let some = at..at + 1 + self.below(bytes.len() - at);
        match (self.tampering.as_str(), is_datagram) {
            ("flip", _) => passed[at] ^= 1 << (some.len() % 8),
            ("garble", _) => passed[bytes.len() - 1] ^= 1,
            ("drop", _) => drop(passed.drain(some)),
            ("repeat", true) => return (vec![passed; 2], Vec::new()),
            ("repeat", false) => drop(passed.splice(at..at, bytes[some].iter().copied())),
            ("swap", _) => passed[at.saturating_sub(some.len())..some.end].rotate_right(some.len()),
            ("reflect", _) => return (vec![passed.clone()], passed),
            _ => return Default::default(),
        }
        (vec![passed], Vec::new())
    }

    /// How many pieces of the job's messages are in the capture, and how often each of `words`.
    fn search(&self, words: impl Iterator<Item = u64>) -> [usize; 2] {
        let word = |bytes: &[u8]| u64::from_le_bytes(bytes[..8].try_into().unwrap());
        let needles: [HashSet<u64>; 2] =
            [content(0, LONGEST).chunks(256).skip(1).map(word).collect(), words.collect()];
        needles.map(|needles| self.capture.windows(8).filter(|it| needles.contains(&word(it))).count())
    }
}

fn copy_stream(mut from: TcpStream, mut to: TcpStream) {
    let (mut bytes, mut offset) = (vec![0; 1 << 16], 0);
    while let Ok(len @ 1..) = from.read(&mut bytes) {
        offset += len;
        let (pieces, back) = STATE.lock().unwrap().treat(&bytes[..len], offset < PAST_HANDSHAKE, false);
        if from.write_all(&back).and_then(|()| to.write_all(&pieces.concat())).is_err() {
            // What `to` said before it hung up is still on its way back.
            return;
        }
    }
    let _ = to.shutdown(Shutdown::Both);
}

fn relay_streams(door: TcpListener, to: SocketAddr) {
    for near in door.incoming().flatten() {
        let Ok(far) = TcpStream::connect(to) else { continue };
        for (from, to) in [(&near, &far), (&far, &near)] {
            from.set_nodelay(true).unwrap();
            let [kept, from, to] = [from, from, to].map(|stream| stream.try_clone().unwrap());
            let connections = &mut STATE.lock().unwrap().connections;
            connections.retain(|stream| stream.peer_addr().is_ok());
            connections.push(kept);
            spawn(move || copy_stream(from, to));
        }
    }
}

fn relay_datagrams(door: UdpSocket, to: SocketAddr) {
    let mut bytes = [0; 2048];
    loop {
        let Ok((len, from)) = door.recv_from(&mut bytes) else { continue };
        let (pieces, back) = STATE.lock().unwrap().treat(&bytes[..len], false, true);
        let datagrams = pieces.iter().map(|piece| (piece, to)).chain([(&back, from)]);
        datagrams.filter(|(bytes, _)| !bytes.is_empty()).for_each(|(bytes, to)| _ = door.send_to(bytes, to));
    }
}

/// The relay's process.
pub fn run() {
    for rail in 0..Rig::RAILS {
        let at = |net, host, port| SocketAddr::from(([10, net, rail as u8, host], port));
        for (door, to) in [(at(77, 2, 7001), at(78, 3, 7001)), (at(78, 2, 7002), at(77, 1, 7002))] {
            let (streams, datagrams) = (TcpListener::bind(door).unwrap(), UdpSocket::bind(door).unwrap());
            spawn(move || relay_streams(streams, to));
            spawn(move || relay_datagrams(datagrams, to));
        }
    }
    tell("ready");
    for order in std::io::stdin().lines().map_while(Result::ok) {
        let mut state = STATE.lock().unwrap();
        match order.split(' ').collect::<Vec<_>>()[..] {
            [place @ ("handshakes" | "records"), tampering, strikes, gap] => {
                (state.in_handshakes, state.tampering) = (place == "handshakes", tampering.into());
                (state.strikes, state.gap) = (strikes.parse().unwrap(), gap.parse().unwrap());
                state.until_strike = state.below(gap.parse().unwrap());
            }
            ["sever"] => state.connections.drain(..).for_each(|stream| _ = stream.shutdown(Shutdown::Both)),
            ["search", key] => {
                tell(format!("{:?}", state.search(key.parse().into_iter()).map(|count| count > 0)));
                continue;
            }
            _ => {}
        }
        tell(state.strikes);
    }
}

/// A job whose two rails lead through the relay, and nowhere else.
pub struct Relayed {
    pub job: Job,
    /// The key of the server's region, which many headers hold.
    pub key: String,
    pub middle: Host,
    relay: Actor,
    _ends: [Host; 2],
}

impl Relayed {
    /// `order` is the relay's first.
    pub fn start(client: &[Setting], server: &[Setting], order: &str) -> Self {
        let network = Network::new();
        let [left, middle, right] = [(); 3].map(|()| network.host());
        for rail in 0..Rig::RAILS {
            let at = |net: u8, host: u8| format!("10.{net}.{rail}.{host}/24");
            left.cable(&format!("rail{rail}"), &at(77, 1), &middle, &at(77, 2));
            right.cable(&format!("far{rail}"), &at(78, 3), &middle, &at(78, 2));
        }
        let mut relay = Actor::start("relay", &mut middle.this_test());
        relay.hear();
        relay.tell(order);
        relay.hear();
        let server = [server, &[("PORTS", "7001"), ("ADVERTISE", "10.77.0.2,10.77.1.2")]].concat();
        let client = [client, &[("PORTS", "7002"), ("ADVERTISE", "10.78.0.2,10.78.1.2")]].concat();
        let server = Job::start_server_on(&right, &server);
        let key = server.1.split_once(' ').unwrap().1.into();
        Self {
            job: Job::join(&mut Job::command(&left, &client), server),
            key,
            middle,
            relay,
            _ends: [left, right],
        }
    }

    /// Returns the answer, which for most orders is the count of strikes still to come.
    pub fn order(&mut self, order: &str) -> String {
        self.relay.tell(order);
        self.relay.hear()
    }

    /// Waits until every strike has come, and traffic has gone on after the last.
    pub fn outlast(&mut self) -> crate::traffic::Status {
        while self.order("count") != "0" {
            self.job.until("traffic between strikes", |_| true);
        }
        self.job.until("traffic after the strikes", |_| true);
        self.job.until("more of it", |_| true)
    }
}
