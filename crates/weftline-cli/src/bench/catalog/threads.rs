//! Many threads on one shared endpoint.

use std::thread;

use anyhow::Result;
use weftline::{Filter, Peer, SharedEndpoint, Wait};

use super::services::join;
use super::{Baseline, KIB, Test, Variant, window};
use crate::bench::crew::Crew;
use crate::bench::pattern::{check_pattern, check_stamp, patterned, stamp};
use crate::bench::side::Side;
use crate::bench::timing::Figure;

const THREAD_COUNT: usize = 4;
/// Enough that starting the threads is a small part of a step.
const WINDOWS_PER_STEP: usize = 128;

pub const THREADS: Test = Test {
    name: "threads",
    about: "Messages a second in all, between four threads on each of two shared endpoints",
    by_default: false,
    sizes: &[8],
    takes: |size| (1..=KIB).contains(&size),
    main: Variant { run: rate, crew: Crew::Sharing(2) },
    baseline: Baseline::None,
};

fn rate(side: &mut Side) -> Result<Figure> {
    let (size, leads) = (side.job.size, side.leads());
    let (endpoint, peer, ()) = join(side, |_, _| Ok(()))?;
    let (endpoint, work) = (&endpoint, if leads { send } else { receive });
    let timing = side.time(|_| {
        thread::scope(|scope| {
            let start = |tag| scope.spawn(move || work(endpoint, peer, tag as u64, size));
            let threads: [_; THREAD_COUNT] = std::array::from_fn(start);
            threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
        })
    })?;
    Ok(timing.rate(THREAD_COUNT * WINDOWS_PER_STEP * window(size)))
}

fn send(endpoint: &SharedEndpoint, peer: Peer, tag: u64, size: usize) -> Result<()> {
    let (mut bytes, mut turn) = (patterned(size), 0);
    for _ in 0..WINDOWS_PER_STEP {
        for _ in 0..window(size) {
            turn += 1;
            stamp(&mut bytes, turn);
            bytes = endpoint.send(peer, tag, bytes).wait().into_vec()?;
        }
        endpoint.recv(Filter::tag(tag).peer(peer), Vec::<u8>::new()).wait().result?;
    }
    Ok(())
}

fn receive(endpoint: &SharedEndpoint, peer: Peer, tag: u64, size: usize) -> Result<()> {
    let (mut bytes, mut turn) = (vec![0; size], 0);
    for _ in 0..WINDOWS_PER_STEP {
        for _ in 0..window(size) {
            turn += 1;
            bytes = endpoint.recv(Filter::tag(tag).peer(peer), bytes).wait().into_vec()?;
            check_stamp(&bytes, turn)?;
        }
        endpoint.send(peer, tag, Vec::<u8>::new()).wait().result?;
    }
    check_pattern(&bytes)
}
