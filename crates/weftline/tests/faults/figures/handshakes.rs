//! What a handshake costs, and what a flood of them costs peers that are connected.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use weftline::{Address, Encryption, Endpoint};
use weftline_link::conformance::Recorder;
use weftline_link::{Links, Options, PathEvent, Transport};
use weftline_testkit::{Actor, PATIENCE, Rig, hear, isolated, sized, tell};

use super::median;
use crate::TCP;
use crate::traffic::{Job, unless_child};

/// One thread plays both ends and never sleeps, so its time bounds the processor's.
#[test]
fn time_of_a_handshake() {
    isolated(|| {
        let options = Options { tcp: true, encryption: Encryption::Required, ..Options::default() };
        let once = |_| {
            let mut ends = [(); 2].map(|()| (Links::open(&options).unwrap(), Recorder::default()));
            let (server, start) = (*ends[1].0.address(), Instant::now());
            ends[0].0.reach(&server);
            while !ends.iter().all(|(_, heard)| matches!(heard.events[..], [(_, PathEvent::Up(_))])) {
                assert!(start.elapsed() < PATIENCE);
                for (links, heard) in &mut ends {
                    links.tick(Instant::now(), heard);
                    links.look(heard);
                }
            }
            start.elapsed().as_secs_f64() * 1e6
        };
        let micros = median((0..sized(3, 301)).map(once).collect());
        eprintln!("a handshake, both ends and the kernel's share: {micros:.0} µs");
    });
}

/// The hello that a holder of `address` sends, as someone on the way would record it.
fn recorded_hello(address: &Address) -> [u8; 88] {
    let (tap, mut hello) = (TcpListener::bind("10.77.0.1:0").unwrap(), [0; 88]);
    let (secret, at) = (address.to_bytes()[4..20].try_into().unwrap(), tap.local_addr().unwrap());
    let mut holder = Endpoint::open().unwrap();
    holder.set_timeout(Some(Duration::from_millis(50)));
    let peer = holder.peer(&Address::new(secret, [0; 6], at.port(), &[at.ip()]));
    holder.recv(weftline::Filter::ANY.peer(peer), &mut []).unwrap_err();
    tap.accept().unwrap().0.read_exact(&mut hello).unwrap();
    hello
}

/// Calls a server over and over with a genuine hello, and tells how often when asked.
pub fn flood() {
    static CALLS: AtomicU64 = AtomicU64::new(0);
    let address: Address = hear().parse().unwrap();
    let (hello, server) = (recorded_hello(&address), SocketAddr::from(([10, 77, 0, 2], 7000)));
    let answers = [(); 2].map(|()| {
        let mut call = TcpStream::connect(server).unwrap();
        call.write_all(&hello).and_then(|()| call.read(&mut [0; 200])).unwrap()
    });
    assert_eq!(answers, [136, 40], "only the first gets an exchange of keys");
    std::thread::spawn(move || {
        let mut open = VecDeque::new();
        loop {
            if let Ok(mut call) = TcpStream::connect(server) {
                let _ = call.write_all(&hello);
                open.push_back(call);
                open.drain(..open.len().saturating_sub(600));
                CALLS.fetch_add(1, Relaxed);
            }
        }
    });
    std::io::stdin().lines().for_each(|_| tell(CALLS.load(Relaxed)));
}

#[test]
fn flood_of_strangers_leaves_time_for_peers() {
    unless_child(|| {
        let (rig, settings) = (Rig::new(), [TCP, ("PORTS", "7000"), ("INTERFACES", "rail0")]);
        let server = Job::start_server(&rig, &settings);
        let address = server.1.split_once(' ').unwrap().0.to_owned();
        let mut job = Job::join(&mut Job::command(&rig.left, &settings), server);
        job.client.tell("ping");
        let time = sized(Duration::from_millis(200), Duration::from_secs(5));
        let mut measure = || {
            let before = job.until_paths(1);
            std::thread::sleep(time);
            let after = job.status();
            assert_eq!(after.paths_lost, 0);
            ((after.rounds - before.rounds) as f64 / time.as_secs_f64(), after.longest)
        };
        let (quiet, _) = measure();
        let mut flood = Actor::start("flood", &mut rig.left.this_test());
        flood.tell(address);
        let mut calls = || {
            flood.tell("calls");
            flood.hear().parse::<f64>().unwrap()
        };
        while calls() < 1000.0 {
            std::thread::sleep(Duration::from_millis(10));
        }
        let (before, (flooded, longest)) = (calls(), measure());
        let calls = (calls() - before) / time.as_secs_f64();
        println!(
            "round trips a second: {quiet:.0}, and {flooded:.0} beside {calls:.0} calls; the longest {longest:.1?}"
        );
        job.finish();
    });
}
