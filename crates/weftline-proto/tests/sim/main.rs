//! The simulator: real engines on a made-up network and clock, all driven by one seed.
//!
//! `WEFTLINE_TEST_SEEDS=0..100000` chooses the seeds. A single number replays that seed and tells
//! its story.

mod accesses;
mod cluster;
mod memory;
mod messages;
mod network;
mod peers;
mod plan;
mod policy;
mod random;
mod run;

use std::ops::Range;
use std::panic::catch_unwind;

use self::run::{Run, Summary};

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("WEFTLINE_TEST_SEEDS") else { return 0..200 };
    let number = |text: &str| text.trim().parse().expect("WEFTLINE_TEST_SEEDS is a number, or FIRST..END");
    text.split_once("..")
        .map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end))
}

#[test]
fn every_seed_keeps_every_promise() {
    let (seeds, mut total, mut failed) = (seeds(), Summary::default(), Vec::new());
    let verbose = seeds.end == seeds.start + 1;
    for seed in seeds.clone() {
        match catch_unwind(|| Run::new(seed, verbose).play()) {
            Ok(summary) => {
                total.operations += summary.operations;
                total.upsets += summary.upsets;
                total.failovers += summary.failovers;
            }
            Err(_) => {
                eprintln!(
                    "Replay: WEFTLINE_TEST_SEEDS={seed} cargo test -p weftline-proto --test sim every_seed\n"
                );
                failed.push(seed);
                assert!(failed.len() < 10, "stopped after these seeds failed: {failed:?}");
            }
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    let Summary { operations, upsets, failovers, .. } = total;
    println!(
        "seeds {seeds:?}: {operations} operations, {upsets} paths cut, stalled or healed, {failovers} failovers"
    );
    assert!(seeds.count() < 100 || failovers > 100, "the faults have stopped biting");
}

/// Stories too rare for the seeds of CI.
#[test]
fn seeds_that_once_failed_pass() {
    // A peer goes away just after several takeovers, and its host still answers.
    Run::new(1425, false).play();
    // A node disconnects, returns, completes a send and closes, all before its peer hears of the first.
    Run::new(48560, false).play();
    // Narrow paths bring the short tail of a transfer again and again, and never its head.
    Run::new(83335, false).play();
    // A card is given a put behind a get that a silent cut has spoiled.
    Run::new(34587, false).play();
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..20 {
        assert_eq!(Run::new(seed, false).play(), Run::new(seed, false).play(), "seed {seed}");
    }
}
