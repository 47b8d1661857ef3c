//! A stream and calls at once, while the rails beneath them fail in turn.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Duration;

use weftline::rpc::{Client, Server};
use weftline::stream::{Listener, Stream};
use weftline::{Peer, SharedEndpoint, Wait};
use weftline_testkit::{Actor, Fault, Rig, hear, role, tell};

use crate::traffic::{Job, Setting, content};

const PORT: u16 = 1;

#[test]
fn streams_and_calls_outlive_each_rail_on_tcp() {
    run(crate::TCP);
}

#[test]
fn streams_and_calls_outlive_each_rail_on_udp() {
    run(crate::UDP);
}

fn run(link: Setting) {
    match role().as_deref() {
        Some("server") => serve(),
        Some(_) => call(),
        None => strike(link),
    }
}

fn strike(link: Setting) {
    let rig = Rig::new();
    let (server, address) = Job::start_server(&rig, &[link]);
    let Job { mut client, server } = Job::join(&mut Job::command(&rig.left, &[link]), (server, address));
    let until_only = |client: &mut Actor, rails: &str| {
        client.tell(rails);
        assert_eq!(client.hear(), "flowing");
    };
    for fault in [Fault::Down, Fault::Reset, Fault::Drop] {
        for (struck, other) in [(0, "1"), (1, "0")] {
            until_only(&mut client, "01");
            rig.strike(struck, fault);
            until_only(&mut client, other);
            rig.heal(struck);
        }
    }
    client.tell("stop");
    assert_ne!(client.hear(), "0 failovers");
    client.finish();
    server.finish();
}

fn bytes(number: u64) -> &'static [u8] {
    content(number, number as usize * 7919 % [50, 9000, 300_000][number as usize % 3])
}

fn serve() {
    let endpoint = SharedEndpoint::open().unwrap();
    let (listener, server) = (Listener::new(&endpoint, PORT).unwrap(), Server::new(&endpoint, PORT).unwrap());
    tell(endpoint.address());
    thread::scope(|scope| {
        scope.spawn(|| {
            for (mut request, number) in std::iter::from_fn(|| server.recv().ok()).zip(0u64..) {
                assert_eq!(request.header(), number.to_le_bytes(), "a call was lost, repeated or reordered");
                let body = request.body_to_vec(1 << 20).unwrap();
                request.reply_with(&[], body).detach();
            }
        });
        let stream = listener.accept().unwrap();
        std::io::copy(&mut &stream, &mut &stream).unwrap();
        server.close();
    });
}

/// The rails that have a path, as digits.
pub fn rails(endpoint: &SharedEndpoint, peer: Peer) -> String {
    let paths = endpoint.paths(peer);
    "01".chars()
        .filter(|rail| paths.iter().any(|path| path.route.contains(&format!("10.77.{rail}.2"))))
        .collect()
}

fn call() {
    let endpoint = SharedEndpoint::open().unwrap();
    let peer = endpoint.peer(&hear().parse().unwrap());
    let (stream, client) = (Stream::open(&endpoint, peer, PORT).unwrap(), Client::new(&endpoint, peer, PORT));
    let (counts, stop) = ([AtomicU64::new(0), AtomicU64::new(0)], AtomicBool::new(false));
    let repeat = |count: &AtomicU64, round: &dyn Fn(u64)| {
        while !stop.load(Relaxed) {
            round(count.fetch_add(1, Relaxed));
        }
    };
    let echo = |number| {
        // Every fourth is long enough to be sent from where it lies, and must not be read there again.
        let sent = if number % 4 == 3 { content(number, 1 << 20) } else { bytes(number) };
        let mut buffer = sent.to_vec();
        (&stream).write_all(&buffer).unwrap();
        buffer.fill(0);
        (&stream).read_exact(&mut buffer).unwrap();
        assert!(buffer == sent, "piece {number} of the stream has wrong bytes");
    };
    let three_calls = |round: u64| {
        let start = |number: u64| (number, client.start_call(&number.to_le_bytes(), bytes(number).to_vec()));
        for (number, call) in [0, 1, 2].map(|offset| start(3 * round + offset)) {
            assert!(call.wait().unwrap().body_to_vec(1 << 20).unwrap() == bytes(number), "call {number}");
        }
    };
    // The parent gives up on a wait that never ends.
    let until = |holds: &dyn Fn() -> bool| {
        while !holds() {
            thread::sleep(Duration::from_millis(1));
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| repeat(&counts[0], &echo));
        scope.spawn(|| repeat(&counts[1], &three_calls));
        for wanted in std::iter::repeat_with(hear).take_while(|line| line != "stop") {
            until(&|| rails(&endpoint, peer) == wanted);
            for count in &counts {
                let before = count.load(Relaxed);
                until(&|| count.load(Relaxed) >= before + 4);
            }
            tell("flowing");
        }
        stop.store(true, Relaxed);
    });
    tell(format!("{} failovers", endpoint.path_counters(peer).failovers));
    stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!((&stream).read(&mut [0]).unwrap(), 0);
}
