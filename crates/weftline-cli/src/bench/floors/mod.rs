//! What the machine itself does on the same two cores with no library in between.
//!
//! Each floor runs on two pinned threads, while the second process sleeps.

mod pipes;

use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;

use anyhow::{Result, ensure};
use pipes::{Pipe, Slots, Socket};
use weftline_sys::thread::confine_thread_to;

use super::cores::{self, Cores};
use super::pages::Pages;
use super::timing::{self, Pace, Timing};

/// The most payload that shares a cache line with its flag.
const LINE_PAYLOAD_BYTES: usize = 56;
/// A window of shorter messages is written in blocks of this size, as a library that coalesces would.
const BLOCK_BYTES: usize = 64 << 10;

/// What a floor's step does.
#[derive(Clone, Copy)]
pub enum Traffic {
    PingPong,
    /// This many messages one way, then one byte back.
    Window(usize),
}

/// The floor's name and timing, if the link has one.
pub fn measure(
    link: &str,
    traffic: Traffic,
    size: usize,
    cores: Cores,
    netns: Option<&Path>,
    pace: Pace,
) -> Result<Option<(&'static str, Timing)>> {
    let duet = Duet { cores, pace };
    Ok(Some(match (link, traffic) {
        ("shm", Traffic::PingPong) if size <= LINE_PAYLOAD_BYTES => ("cache-line floor", duet.cache_line()?),
        ("shm", _) => ("pipelined copy", duet.through(Slots::pair(), traffic, size)?),
        ("tcp", _) => ("bare-socket floor", duet.through(Socket::tcp_pair(netns)?, traffic, size)?),
        #[cfg(unix)]
        ("unix", _) => ("Unix socket", duet.through(Socket::unix_pair()?, traffic, size)?),
        _ => return Ok(None),
    }))
}

/// A rising count with one writer. The alignment also keeps the adjacent-line prefetcher away.
#[derive(Default)]
#[repr(align(128))]
struct Count(AtomicU64);

impl Count {
    #[inline]
    fn publish(&self, count: u64) {
        self.0.store(count, Release);
    }

    /// Spins until the count is at least `least`, and returns it.
    #[inline]
    fn reach(&self, least: u64) -> u64 {
        // No pause instruction: it would add its own length to the floor.
        loop {
            // Pairs with the Release in `publish`.
            let count = self.0.load(Acquire);
            if count >= least {
                return count;
            }
        }
    }
}

struct Duet {
    cores: Cores,
    pace: Pace,
}

impl Duet {
    fn cache_line(&self) -> Result<Timing> {
        let (ping, pong) = (&Count::default(), &Count::default());
        let serve = |turn: &mut u64| {
            *turn += 1;
            ping.publish(*turn);
            pong.reach(*turn);
            Ok(())
        };
        let reply = |turn: &mut u64| {
            *turn += 1;
            ping.reach(*turn);
            pong.publish(*turn);
            Ok(())
        };
        Ok(self.time(0, serve, 0, reply)?.0)
    }

    fn through<P: Pipe>(&self, [near, far]: [P; 2], traffic: Traffic, size: usize) -> Result<Timing> {
        let (total, reply) = match traffic {
            Traffic::PingPong => (size, size),
            Traffic::Window(messages) => (size * messages, 1),
        };
        let block = size.max(total.min(BLOCK_BYTES));
        let blocks = || (0..total).step_by(block).map(|done| block.min(total - done));
        let near = (near, Pages::patterned(block)?, Pages::zeroed(reply)?);
        let far = (far, Pages::patterned(reply)?, Pages::zeroed(block)?);
        let serve = |(pipe, out, back): &mut (P, Pages, Pages)| {
            blocks().try_for_each(|len| pipe.send(&out[..len]))?;
            Ok(pipe.receive(back)?)
        };
        let answer = |(pipe, back, arrived): &mut (P, Pages, Pages)| {
            blocks().try_for_each(|len| pipe.receive(&mut arrived[..len]))?;
            Ok(pipe.send(back)?)
        };
        let (timing, (_, _, arrived)) = self.time(near, serve, far, answer)?;
        ensure!(arrived.holds_pattern(), "the floor moved wrong data");
        Ok(timing)
    }

    /// Times `serve` here while `answer` runs as often on the other core, and returns that side's state.
    fn time<S: Send>(
        &self,
        mut near: S,
        serve: impl FnMut(&mut S) -> Result<()>,
        far: S,
        mut answer: impl FnMut(&mut S) -> Result<()> + Send,
    ) -> Result<(Timing, S)> {
        const STOP: u64 = u64::MAX;
        // Both are totals of steps.
        let (ordered, accepted) = (&Count::default(), &Count::default());
        thread::scope(|scope| {
            let Cores { first, second } = self.cores;
            cores::pin(&[first, second])?;
            let other = scope.spawn(move || -> Result<S> {
                confine_thread_to(second)?;
                let (mut far, mut done) = (far, 0);
                loop {
                    let total = ordered.reach(done + 1);
                    if total == STOP {
                        return Ok(far);
                    }
                    accepted.publish(total);
                    timing::repeat(&mut far, total - done, &mut answer)?;
                    done = total;
                }
            });
            let mut total = 0;
            let announce = |_: &mut S, steps| {
                total += steps;
                ordered.publish(total);
                accepted.reach(total);
                Ok(())
            };
            let timing = confine_thread_to(first)
                .map_err(Into::into)
                .and_then(|()| timing::lead(&mut near, self.pace, announce, serve));
            // After a failure, this frees the other side from waiting on its socket.
            drop(near);
            ordered.publish(STOP);
            let far = other.join().expect("a floor does not panic");
            Ok((timing?, far?))
        })
    }
}
