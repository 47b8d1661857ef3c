//! What waiting costs: when nothing comes, when a sender computes, and when processes outnumber cores.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use weftline_sys::clock::{monotonic_ns, process_cpu_ns};

use super::messages::ping_pong;
use super::{Baseline, Test, Variant, pair};
use crate::bench::crew::Crew;
use crate::bench::side::Side;
use crate::bench::timing::Figure;
use crate::bench::wire::tag;

/// Long enough to hold the endpoint's slower timers.
const LEAST_IDLE: Duration = Duration::from_secs(1);
/// Dependent multiplications in each step of the crowd: about 50 µs on a current core.
const WORK: u64 = 50_000;

pub const IDLE: Test = Test {
    name: "idle",
    about: "CPU time of a process that waits a second for a message",
    by_default: false,
    sizes: &[0],
    takes: |size| size == 0,
    main: pair(idle),
    baseline: Baseline::None,
};

pub const BURST: Test = Test {
    name: "burst",
    about: "Latency of the last message of a burst, whose sender then computes",
    by_default: false,
    sizes: &[8],
    takes: |size| size == 8,
    main: Variant { run: burst, crew: Crew::LocalPair },
    baseline: Baseline::None,
};

pub const ONE_CORE: Test = Test {
    name: "one-core",
    about: "Latency with both processes on one core",
    by_default: false,
    sizes: &[8],
    takes: |_| true,
    main: Variant { run: ping_pong, crew: Crew::OneCore },
    baseline: Baseline::None,
};

pub const CROWD: Test = Test {
    name: "crowd",
    about: "A step of computing and a global sum, with eight processes on two cores",
    by_default: false,
    sizes: &[8],
    takes: |size| size == 8,
    main: Variant { run: compute_and_sum, crew: Crew::Sharing(8) },
    baseline: Baseline::Easier("two processes", pair(compute_and_sum)),
};

fn idle(side: &mut Side) -> Result<Figure> {
    let peer = side.peer();
    let cpu_time = || Duration::from_nanos(process_cpu_ns());
    side.wire.blocking = true;
    if side.leads() {
        side.wire.await_signal(peer, tag::WINDOW)?;
    } else {
        side.wire.signal(peer, tag::WINDOW)?;
    }
    let (start, cpu_start) = (Instant::now(), cpu_time());
    if side.leads() {
        side.wire.await_signal(peer, tag::DATA)?;
    } else {
        std::thread::sleep(side.job.pace.time.max(LEAST_IDLE));
        side.wire.signal(peer, tag::DATA)?;
    }
    let share = (cpu_time() - cpu_start).div_duration_f64(start.elapsed());
    Ok(Figure { value: 100.0 * share, p99: None, unit: "% CPU" })
}

/// The slowest of a few turns, as in `yardstick.c`.
fn burst(side: &mut Side) -> Result<Figure> {
    const TURNS: usize = 3;
    const MESSAGES: u64 = 16;
    const COMPUTE: Duration = Duration::from_millis(6);
    let (peer, leads, buffer) = (side.peer(), side.leads(), side.buffer(8)?);
    let now = || Duration::from_nanos(monotonic_ns());
    let (wire, mut slowest) = (&mut *side.wire, Duration::ZERO);
    for _ in 0..TURNS {
        if leads {
            wire.signal(peer, tag::WINDOW)?;
            wire.await_signal(peer, tag::WINDOW)?;
            let mut sent = Duration::ZERO;
            for number in 1..=MESSAGES {
                buffer.stamp(number)?;
                sent = now();
                wire.send(peer, tag::DATA, &buffer)?;
            }
            while now() < sent + COMPUTE {}
            let (_, arrived): (_, Duration) = wire.hear(Some(peer))?;
            slowest = slowest.max(arrived.saturating_sub(sent));
        } else {
            wire.await_signal(peer, tag::WINDOW)?;
            wire.signal(peer, tag::WINDOW)?;
            for number in 1..=MESSAGES {
                wire.receive(peer, tag::DATA, &buffer)?;
                buffer.check_stamp(number)?;
            }
            wire.tell(peer, &now())?;
        }
    }
    Ok(Figure { value: slowest.as_nanos() as f64, p99: None, unit: "ns" })
}

/// The sum is by recursive doubling, so the processes number a power of two.
fn compute_and_sum(side: &mut Side) -> Result<Figure> {
    let (rank, roster) = (side.rank, &side.job.roster);
    let levels = roster.len().checked_ilog2().context("this test runs on one host only")?;
    let partner = |level: u32| side.wire.peer(roster.get(rank ^ (1_usize << level)).context("no such rank")?);
    let partners = (0..levels).map(partner).collect::<Result<Vec<_>>>()?;
    let (out, arrived) = (side.buffer(8)?, side.buffer(8)?);
    let mut turn = 0;
    let timing = side.time(|wire| {
        turn += 1;
        black_box((0..WORK).fold(black_box(turn), |x: u64, i| x.wrapping_mul(x) ^ i));
        let mut sum = turn;
        for &partner in &partners {
            out.stamp(sum)?;
            wire.send(partner, tag::DATA, &out)?;
            wire.receive(partner, tag::DATA, &arrived)?;
            sum += arrived.read_stamp()?;
        }
        ensure!(sum == turn << levels, "wrong sum");
        Ok(())
    })?;
    Ok(timing.time_each(1))
}
