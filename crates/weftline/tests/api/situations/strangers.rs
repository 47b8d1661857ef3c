//! Callers that are no peers, and peers that break the protocol. All of it stays in a namespace.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use weftline::{Address, Endpoint, limits};
use weftline_link::conformance::{Arrival, Recorder};
use weftline_link::{Head, Link, Links, Options, PathEvent, Span, Transport, WIRE_VERSION};
use weftline_testkit::{Actor, PATIENCE, hear, isolated, role, tell, this_test};

use crate::heap;
use crate::job::open;
use crate::listen::KEY;
use crate::support::*;

const OPENING_BYTES: usize = 40;

/// The first message of a handshake, which asks to be introduced.
fn hello(version: u16) -> Vec<u8> {
    let mut hello = [&b"WEFTLINE"[..], &version.to_le_bytes(), &[1]].concat();
    hello.resize(OPENING_BYTES, 0);
    hello
}

/// Waits until the other end hangs up, and returns what it said.
fn until_dropped(mut stream: TcpStream) -> Vec<u8> {
    let mut said = Vec::new();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    if let Err(error) = stream.read_to_end(&mut said) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    said
}

fn say(to: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(to).unwrap();
    // It may hang up before it has had everything.
    let _ = stream.write_all(bytes);
    stream
}

/// Runs `stranger` against a server's listener and its own port, while a real peer trades with it.
/// The server must hear of `peers` others, and hold no more than it did.
fn disturb(peers: usize, stranger: impl FnOnce([SocketAddr; 2], Address)) {
    if role().as_deref() == Some("server") {
        return serve(peers);
    }
    isolated(|| {
        let mut server = Actor::start("server", &mut this_test());
        let (listener, address) = (server.hear().parse().unwrap(), server.hear().parse::<Address>().unwrap());
        let port = u16::from_be_bytes(address.to_bytes()[2..4].try_into().unwrap());
        let trade = |endpoint: &mut Endpoint| {
            let peer = endpoint.connect(listener, KEY).unwrap();
            endpoint.send(peer, 1, &pattern(LONG, 0)).unwrap();
            assert_same(&endpoint.recv_vec(1, LONG).unwrap().1, &pattern(LONG, 0));
            peer
        };
        let mut friend = open();
        trade(&mut friend);
        stranger([listener, ([127, 0, 0, 1], port).into()], address);
        trade(&mut open());
        let peer = trade(&mut friend);
        friend.send(peer, 1, b"").unwrap();
        server.tell("check");
        server.finish();
    });
}

fn serve(other_peers: usize) {
    let mut server = open();
    let listener = server.listen("127.0.0.1:0", KEY).unwrap();
    tell(listener.local_addr());
    tell(server.address());
    let mut descriptors = None;
    while let Some((envelope, bytes)) = Some(server.recv_vec(1, LONG).unwrap()).filter(|got| got.0.len > 0) {
        descriptors.get_or_insert_with(open_descriptors);
        server.send(envelope.peer, 1, &bytes).unwrap();
    }
    hear();
    assert_eq!(server.peers().count(), 2 + other_peers);
    assert!(heap::bytes() < 2 << 20, "it holds {} bytes", heap::bytes());
    eventually(|| (Some(open_descriptors()) <= descriptors).then_some(()));
}

#[test]
fn garbage_on_the_port_is_dropped_unanswered() {
    disturb(0, |ports, _| {
        let huge_length = [0xff; 8].to_vec();
        for junk in [b"GET / HTTP/1.1\r\n\r\n".to_vec(), b"\n".to_vec(), huge_length, pattern(4 << 20, 0)] {
            ports.iter().for_each(|&port| assert_eq!(until_dropped(say(port, &junk)), b""));
        }
        // A scanner that only connects.
        (0..200).for_each(|n| drop(say(ports[n % 2], b"")));
    });
}

#[test]
fn wrong_version_is_told_the_right_one_and_dropped() {
    disturb(0, |ports, _| {
        for port in ports {
            // Version 1 ended its hello with a nonce, where a length now stands.
            let answer = until_dropped(say(port, &[&hello(1)[..24], &[0xee; 16]].concat()));
            assert_eq!((answer.len(), &answer[..10]), (OPENING_BYTES, &hello(WIRE_VERSION)[..10]));
        }
    });
}

#[test]
fn server_of_another_version_or_protocol_is_named_to_its_client() {
    isolated(|| {
        for (answer, words) in [
            (hello(1), "version 1, and this release speaks version 2; upgrade"),
            (b"SSH-2.0-x\r\n".to_vec(), "not Weftline"),
        ] {
            let (mut client, listener) = (open(), TcpListener::bind("127.0.0.1:0").unwrap());
            let mut connecting = client.start_connect(listener.local_addr().unwrap(), KEY).unwrap();
            let mut stream = listener.accept().unwrap().0;
            stream.write_all(&answer).unwrap();
            assert_says(eventually(|| client.try_connect(&mut connecting).transpose()), words);
        }
    });
}

#[test]
fn wrong_secret_is_refused_and_learns_nothing() {
    disturb(0, |[listener, own_port], address| {
        assert_says(open().connect(listener, Some(b"a guess")), "different keys");
        assert_says(open().connect(own_port, KEY), "takes no connection by key");
        let mut guess = address.to_bytes();
        guess[4] ^= 1;
        let mut caller = open();
        let peer = caller.peer(&Address::from_bytes(&guess).unwrap());
        assert_says(caller.send(peer, 1, b""), "another endpoint answers there");

        let answer = until_dropped(say(listener, &[hello(WIRE_VERSION), pattern(2000, 0)].concat()));
        assert!(answer.iter().skip(OPENING_BYTES).all(|&byte| byte == 0), "{answer:?}");
    });
}

#[test]
fn silent_clients_keep_no_one_out_and_are_dropped() {
    disturb(1, |ports, address| {
        let stalls = [&b""[..], b"WEFT", &hello(WIRE_VERSION)];
        // More than may wait at once.
        let idlers: Vec<_> = (0..600).map(|n| say(ports[n % 2], stalls[n % 3])).collect();
        let mut caller = open();
        let server = caller.connect(ports[0], KEY).unwrap();
        assert_eq!(caller.address_of(server), Some(address));
        idlers.into_iter().for_each(|idler| assert!(until_dropped(idler).len() <= OPENING_BYTES));
    });
}

/// A peer that is only links, and so can send any frame.
struct Rogue {
    links: Links,
    heard: Recorder,
}

impl Rogue {
    /// Calls `address`, sends it one frame, and waits to be cut off for that.
    fn offend(address: &Address, shm: bool, (code, words): (u16, &[u64])) -> Self {
        let links = Links::open(&Options { shm, tcp: !shm, ..Options::default() }).unwrap();
        let mut rogue = Self { links, heard: Recorder::default() };
        rogue.links.reach(address);
        let path = rogue.until(|heard| heard.events.first().map(|up| up.0));
        assert!(rogue.links.send(path, Head { code, words }, Span::EMPTY, false));
        rogue.links.flush();
        rogue.until(|heard| {
            heard.events.iter().any(|news| matches!(news.1, PathEvent::Down(_))).then_some(())
        });
        rogue
    }

    fn until<T>(&mut self, look: impl Fn(&Recorder) -> Option<T>) -> T {
        eventually(|| {
            self.links.tick(std::time::Instant::now(), &mut self.heard);
            self.links.poll(&mut self.heard);
            self.links.look(&mut self.heard);
            look(&self.heard)
        })
    }
}

/// An eager message and a header, with their kinds and words as on the wire.
const HUGE_LENGTHS: [(u16, &[u64]); 2] = [(1, &[1, 0, 1 << 40, 0]), (3, &[1, 0, u64::MAX, 1, 0])];

#[test]
fn peer_that_announces_a_huge_length_is_cut_off_and_costs_no_memory() {
    disturb(4, |_, address| {
        for shm in [true, false] {
            HUGE_LENGTHS.into_iter().for_each(|frame| drop(Rogue::offend(&address, shm, frame)));
        }
    });
}

/// On a new channel, what it had sent before would be received again.
#[test]
fn peer_that_was_given_up_stays_out_even_once_it_is_forgotten() {
    isolated(|| {
        let mut server = open();
        let mut rogue = Rogue::offend(&server.address(), false, HUGE_LENGTHS[0]);
        let old = server.peers().next().unwrap();
        for n in 0..=limits::PAST_PEERS + 1 {
            let other = server.peer(&Address::new((n as u128).to_le_bytes(), [0; 6], 0, &[]));
            server.disconnect(other);
        }
        assert_eq!(server.address_of(old), None);
        assert_says(server.send(old, 1, b""), "it ended long ago");

        rogue.heard.arrivals.clear();
        let refusal = Arrival::Frame { code: 30 << 4 | 3, words: vec![u64::MAX], payload: Vec::new() };
        assert_eq!(rogue.until(|heard| heard.arrivals.first().cloned()), refusal);
    });
}
