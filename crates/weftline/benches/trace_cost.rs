//! The work that `cargo xtask trace-cost` measures. Its argument says which.

use std::hint::black_box;
use std::time::Instant;

use weftline::raw::{Bytes, Post};
use weftline::trace::hook::{self, Origin};
use weftline::trace::{self, Op};
use weftline::{Config, Endpoint, Peer};

/// Callgrind counts each batch apart.
const BATCHES: usize = 40;
const EXCHANGES_PER_BATCH: u64 = 200;
const RECORDS_PER_BATCH: u64 = 10_000;

type Message = fn(&mut Endpoint, Peer, &mut Endpoint, u64) -> u64;

fn blocking(from: &mut Endpoint, peer: Peer, to: &mut Endpoint, value: u64) -> u64 {
    let mut room = [0; 8];
    from.send(peer, 1, &value.to_ne_bytes()).unwrap();
    to.recv(1, &mut room).unwrap();
    u64::from_ne_bytes(room)
}

/// As MPI's go.
fn posted(from: &mut Endpoint, peer: Peer, to: &mut Endpoint, value: u64) -> u64 {
    let (bytes, mut room) = (value.to_ne_bytes(), [0; 8]);
    // SAFETY: the send is injected, and the receive completes below.
    unsafe {
        let mut post = Post::new(0);
        to.raw().recv(1.into(), &[Bytes::new(room.as_mut_ptr(), 8)], post).unwrap();
        post.inject = true;
        let _ = from.raw().send(peer, 1.into(), &[Bytes::new(bytes.as_ptr(), 8)], post).unwrap();
    }
    while to.raw().poll().is_none() {}
    u64::from_ne_bytes(room)
}

#[inline(never)]
fn counted_batch([(left, to_right), (right, to_left)]: &mut [(Endpoint, Peer); 2], message: Message) {
    for value in 0..EXCHANGES_PER_BATCH {
        let there = message(left, *to_right, right, value);
        assert_eq!(message(right, *to_left, left, there), value);
    }
}

fn exchange(message: Message, batches: usize) {
    let mut config = Config::default();
    config.links = Some(vec!["shm".into()]);
    let [mut left, mut right] = [0; 2].map(|_| Endpoint::with_config(config.clone()).unwrap());
    let (to_right, to_left) = (left.peer(&right.address()), right.peer(&left.address()));
    let mut pair = [(left, to_right), (right, to_left)];
    for _ in 0..batches {
        counted_batch(&mut pair, black_box(message));
        trace::flush();
    }
    println!("{}", 2 * EXCHANGES_PER_BATCH);
}

/// The median time of a step. The buffer is emptied between batches, as the collecting thread would do.
fn time_ns(step: impl Fn(u64)) -> f64 {
    let mut times = [0; 301].map(|_| {
        trace::flush();
        let start = Instant::now();
        (0..RECORDS_PER_BATCH).for_each(&step);
        start.elapsed()
    });
    times.sort();
    times[times.len() / 2].as_nanos() as f64 / RECORDS_PER_BATCH as f64
}

fn main() {
    match std::env::args().nth(1).as_deref() {
        Some("blocking") => exchange(blocking, BATCHES),
        Some("posted") => exchange(posted, BATCHES),
        // Each message has four records.
        Some("ten-million") => exchange(blocking, (10_000_000 / 8 / EXCHANGES_PER_BATCH) as usize),
        Some("record") => {
            let clock = time_ns(|_| _ = black_box(hook::now()));
            // The longest record that has no text.
            let record = time_ns(|number| {
                let origin = Origin::now();
                hook::record(Op::Sent, origin, origin.at, [1, 2, 3, 1, 0, 7, 8, number]);
            });
            assert!(trace::is_recorded(Op::Sent) && trace::dropped() == 0);
            println!("{clock} {record}");
        }
        _ => println!("run `cargo xtask trace-cost`"),
    }
}
