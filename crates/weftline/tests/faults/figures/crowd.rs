//! Many processes on one host, each with a channel to every other.

use std::time::Instant;

use weftline::{Address, Endpoint, Filter, Peer};
use weftline_testkit::{Actor, Network, hear, role, sized, tell};

const PINGS: u32 = 200_000;

/// This process's `Rss` or `Pss` in the segments that it shares. The second splits each page among
/// those that use it.
fn shared_bytes(measure: &str) -> usize {
    let (mut shared, mut kibibytes) = (false, 0);
    for line in std::fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        match words[0].strip_suffix(':') {
            None => shared = line.contains("/memfd:"),
            Some(name) if shared && name == measure => kibibytes += words[1].parse::<usize>().unwrap(),
            Some(_) => {}
        }
    }
    kibibytes << 10
}

/// Returns the one-way time in nanoseconds.
fn ping_pong(endpoint: &mut Endpoint, partner: Peer, serves_first: bool) -> f64 {
    let (start, mut ball) = (Instant::now(), [0; 4]);
    for count in 0..PINGS {
        if serves_first {
            endpoint.send(partner, 1, &count.to_ne_bytes()).unwrap();
        }
        endpoint.recv(Filter::tag(1).peer(partner), &mut ball).unwrap();
        assert_eq!(ball, count.to_ne_bytes());
        if !serves_first {
            endpoint.send(partner, 1, &ball).unwrap();
        }
    }
    start.elapsed().as_nanos() as f64 / f64::from(2 * PINGS)
}

fn member(rank: usize) {
    // The first two also have an endpoint that knows only the other, to compare with.
    let mut endpoints: Vec<_> = (0..1 + usize::from(rank < 2)).map(|_| Endpoint::open().unwrap()).collect();
    endpoints.iter().for_each(|endpoint| tell(endpoint.address()));
    let meet = |endpoint: &mut Endpoint| -> Vec<_> {
        hear().split(' ').map(|text| endpoint.peer(&text.parse::<Address>().unwrap())).collect()
    };
    let peers: Vec<_> = endpoints.iter_mut().map(meet).collect();
    let (endpoint, others) =
        (&mut endpoints[0], peers[0].iter().enumerate().filter(|(other, _)| *other != rank));
    // Enough to go round every ring.
    for len in [8, 100_000].into_iter().chain([4000; 8]) {
        let sends: Vec<_> =
            others.clone().map(|(_, &peer)| endpoint.start_send(peer, 0, vec![rank as u8; len])).collect();
        for (other, &peer) in others.clone() {
            assert!(endpoint.recv_vec(Filter::tag(0).peer(peer), len).unwrap().1 == vec![other as u8; len]);
            assert_eq!(endpoint.paths(peer)[0].link, "shm");
        }
        sends.into_iter().for_each(|send| _ = endpoint.wait(send).unwrap().result.unwrap());
    }
    tell(shared_bytes("Rss"));
    tell(shared_bytes("Pss"));
    while let Ok(which) = hear().parse::<usize>() {
        tell(ping_pong(&mut endpoints[which], peers[which][1 - rank], rank == 0));
    }
}

#[test]
fn idle_peers_cost_little_memory_and_no_time() {
    let (size, rounds) = sized((12, 0), (128, 15));
    if let Some(rank) = role() {
        return member(rank.parse().unwrap());
    }
    let host = Network::new().host();
    let mut members: Vec<_> =
        (0..size).map(|rank| Actor::start(&rank.to_string(), &mut host.this_test())).collect();
    for count in [size, 2] {
        let addresses: Vec<_> = members[..count].iter_mut().map(Actor::hear).collect();
        members[..count].iter_mut().for_each(|member| member.tell(addresses.join(" ")));
    }
    let mut most =
        || members.iter_mut().map(|member| member.hear().parse::<f64>().unwrap()).fold(0.0, f64::max);
    let [touched, share] = [most(), most()].map(|bytes| bytes / f64::from(1 << 20));
    println!(
        "{size} processes: one touches at most {touched:.2} MiB of shared memory, and its share is {share:.2}"
    );
    let mut time = |which: usize| {
        members[..2].iter_mut().for_each(|member| member.tell(which));
        members[..2].iter_mut().map(|member| member.hear().parse::<f64>().unwrap()).fold(f64::MAX, f64::min)
    };
    let mut times: Vec<_> = (0..rounds).map(|_| (time(0), time(1))).collect();
    times.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
    if let Some((crowded, alone)) = times.get(rounds / 2) {
        println!(
            "latency {crowded:.0} ns with {} idle peers, {alone:.0} ns with none: {:.2}x",
            size - 2,
            crowded / alone
        );
    }
    members.iter_mut().for_each(|member| member.tell("leave"));
    members.into_iter().for_each(Actor::finish);
    assert!(share > 0.0 && share < 8.0);
}
