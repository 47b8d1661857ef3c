//! The schedule on which the links are polled, and carrying out what the connector decides.

use std::io;
use std::time::{Duration, Instant};

use super::tap::Tap;
use super::{CONNECTOR, Links};
use crate::connect::Order;
use crate::loopback::Loopback;
use crate::{Destination, Driver, Glance, Link, LinkId, PathEvent, PathInfo, PeerSink, Sink};

/// While shared memory is busy and the other links are not, they wait up to this many polls.
const MOST_SKIPS: u32 = 127;
/// While a link that polls memory has paths, quiet sockets wait up to this many polls.
const MOST_SOCKET_SKIPS: u32 = 16383;
/// One look spends about this long on handshakes. The rest stay ready, and peers are served in between.
const GREETING_TIME: Duration = Duration::from_micros(200);

macro_rules! tap {
    ($links:ident, $sink:ident) => {
        &mut Tap { sink: &mut *$sink, connector: &mut $links.connector, stillborn: &mut $links.stillborn }
    };
}

impl Links {
    /// Whether a caller may [wait](crate::InPlace::wait) for the frames in place, since no other path is busy.
    #[inline(always)]
    pub fn may_wait_in_place(&mut self) -> bool {
        !self.slow_work && self.shm.turn_to_lone_ring()
    }

    /// Whether some path is not in shared memory.
    pub fn has_slow_paths(&self) -> bool {
        self.slow_paths > 0
    }

    /// Whether all that this endpoint has sent to itself has been delivered.
    #[inline(always)]
    pub fn is_loopback_empty(&self) -> bool {
        self.loopback.is_empty()
    }

    /// What [`Links::poll`] would find. It counts as one, so that the slower links get their turns.
    #[inline(always)]
    pub fn glance(&mut self) -> Glance {
        let Some(skips_left) = self.skips_left.checked_sub(1) else {
            return if self.memory_paths > 0 { Glance::MaybePacket } else { Glance::Unsure };
        };
        self.skips_left = skips_left;
        self.shm.glance()
    }

    /// The same for shared memory alone. It counts as no poll.
    #[inline(always)]
    pub fn glance_at_shm(&mut self) -> Glance {
        self.shm.glance()
    }

    /// Ends the loan of a payload that was [borrowed](crate::InPlace::borrow), if there is one.
    #[inline(always)]
    pub fn end_loan(&mut self) {
        self.shm.end_loan();
    }

    /// Delivers what has come on busy paths. Returns whether anything happened.
    #[inline(always)]
    pub fn poll<S: PeerSink>(&mut self, sink: &mut S) -> bool {
        // A path of `shm` comes up in `look`, so a poll has only its death to tell, which needs no tap.
        let moved = self.shm.poll_into(sink);
        let is_due;
        (self.skips_left, is_due) = self.skips_left.overflowing_sub(1);
        if is_due {
            std::hint::cold_path();
            return self.poll_slow(sink) | moved;
        }
        moved
    }

    #[inline(never)]
    fn poll_slow<S: PeerSink>(&mut self, sink: &mut S) -> bool {
        if !self.slow_work {
            return false;
        }
        // A link that polls memory flushes as it does so.
        if self.sent_since_flush || self.socket_skips_left == 0 {
            self.flush();
        }
        let mut moved = self.loopback.poll_into(sink);
        if self.memory_paths > 0 {
            moved |= self.poll_drivers(true, sink);
        }
        if self.socket_skips_left > 0 && !self.loopback_due {
            self.socket_skips_left -= 1;
        } else {
            moved |= self.poll_sockets(moved, sink);
        }
        self.skips = if moved || !self.shm.is_busy() { 0 } else { (2 * self.skips + 1).min(MOST_SKIPS) };
        self.skips_left = self.skips;
        moved
    }

    fn poll_drivers<S: PeerSink>(&mut self, of_memory: bool, sink: &mut S) -> bool {
        let mut moved = false;
        self.drivers.iter_mut().for_each(|(link, driver)| {
            moved |= self.polls_memory[link.index()] == of_memory && driver.poll(tap!(self, sink));
        });
        moved
    }

    fn poll_sockets<S: PeerSink>(&mut self, others_moved: bool, sink: &mut S) -> bool {
        let mut moved = self.slow_paths > self.memory_paths && self.poll_drivers(false, sink);
        // A link reads its one busy path itself, and only `epoll` finds the others.
        if self.loopback_due
            || (!(moved || others_moved) && (self.slow_paths > 1 || self.connector.is_greeting()))
        {
            moved |= self.look(sink);
        }
        // By an eighth, so that an answer is late by no more than that part of its wait.
        let longer = (self.socket_skips + self.socket_skips / 8 + 1).min(MOST_SOCKET_SKIPS);
        self.socket_skips = if moved || self.memory_paths == 0 { 0 } else { longer };
        self.socket_skips_left = self.socket_skips;
        moved
    }

    /// Serves the descriptors that are ready. Returns whether there was one.
    pub fn look<S: PeerSink>(&mut self, sink: &mut S) -> bool {
        let mut moved = std::mem::take(&mut self.loopback_due);
        if moved {
            sink.introduce(Loopback::path(), Destination::first(*self.connector.address()));
            let (route, protection) = ("this endpoint".into(), crate::Protection::Local);
            let info = PathInfo { durable: true, latency_ns: 0, route, protection };
            sink.event(Loopback::path(), PathEvent::Up(info));
        }
        let mut greeting_since = None;
        self.poller.for_each_ready(|owner, token| {
            moved |= match LinkId::from_index(owner as usize) {
                Some(LinkId::SHM) => self.shm.ready(token, tap!(self, sink)),
                Some(link) => {
                    if !self.polls_memory[link.index()] {
                        (self.socket_skips, self.socket_skips_left) = (0, 0);
                    }
                    self.drivers.find(link).is_some_and(|driver| driver.ready(token, tap!(self, sink)))
                }
                None if owner == CONNECTOR => {
                    let now = Instant::now();
                    if now - *greeting_since.get_or_insert(now) < GREETING_TIME {
                        self.connector.ready(token, now);
                    }
                    true
                }
                None => {
                    self.knocked |= token == Self::KNOCK;
                    false
                }
            };
        });
        if moved {
            // What has just ended may let the next thing be dialled.
            self.obey(sink);
            self.connector.attend_all(Instant::now());
            self.obey(sink);
        }
        moved
    }

    /// Runs timers, and returns when they next need to run.
    pub fn tick<S: PeerSink>(&mut self, now: Instant, sink: &mut S) -> Option<Instant> {
        let shm = self.shm.tick(now, tap!(self, sink));
        let next = self
            .drivers
            .iter_mut()
            .filter_map(|(_, driver)| driver.tick(now, tap!(self, sink)))
            .chain(shm)
            .min();
        self.obey(sink);
        let next = self.connector.tick(now).into_iter().chain(next).min();
        // What these orders set off is found by the next tick, which is therefore due at once.
        if self.obey(sink) { Some(now) } else { next }
    }

    /// Carries out the connector's orders. Returns whether there were any.
    fn obey<S: PeerSink>(&mut self, sink: &mut S) -> bool {
        let any = !self.connector.orders.is_empty();
        while let Some(order) = self.connector.orders.pop_front() {
            match order {
                Order::Adopt(candidate, greeted) => {
                    let link = candidate.link();
                    let adopted = self
                        .driver(link)
                        .ok_or(io::ErrorKind::Unsupported.into())
                        .and_then(|driver| driver.adopt(*greeted));
                    self.slow_paths += usize::from(adopted.is_ok() && link != LinkId::SHM);
                    self.memory_paths += usize::from(adopted.is_ok() && self.polls_memory[link.index()]);
                    self.connector.adopted(candidate, adopted);
                }
                Order::Retire(path) => {
                    tap!(self, sink).event(path, PathEvent::Down("another path took its place".into()))
                }
                Order::Cut(path, reason) => tap!(self, sink).event(path, PathEvent::Down(reason)),
                Order::Rest(path) if self.memory_paths > self.idle_paths => {
                    self.driver(path.link()).into_iter().for_each(|driver| driver.rest(path));
                }
                Order::Rest(_) => {}
                Order::Alive(peer) => sink.alive(&peer),
                Order::Lose(peer, paths, reason) => {
                    for path in paths {
                        let driver = if path.link() == LinkId::SHM {
                            Some(&mut self.shm as _)
                        } else {
                            self.drivers.find(path.link())
                        };
                        driver.into_iter().for_each(|driver| driver.drain(path, tap!(self, sink)));
                    }
                    sink.lost(&peer, reason);
                }
            }
        }
        self.stillborn.sort_unstable();
        self.stillborn.dedup();
        while let Some(path) = self.stillborn.pop() {
            self.close(path);
        }
        self.slow_work = self.slow_paths > 0 || self.connector.is_greeting() || self.loopback.in_use;
        self.skips_left = self.skips_left.min(self.skips);
        any
    }

    /// Prepares to sleep on [`Links::poller`]. Poll and look once more first.
    pub fn arm(&mut self) {
        (self.skips, self.skips_left, self.socket_skips_left) = (0, 0, 0);
        self.shm.arm();
        self.drivers.iter_mut().for_each(|(_, driver)| driver.arm());
    }

    /// The sleep is over, or never began.
    pub fn disarm(&mut self) {
        self.shm.disarm();
        self.drivers.iter_mut().for_each(|(_, driver)| driver.disarm());
    }

    fn driver(&mut self, link: LinkId) -> Option<&mut dyn Driver> {
        if link == LinkId::SHM { Some(&mut self.shm) } else { self.drivers.find(link) }
    }
}
