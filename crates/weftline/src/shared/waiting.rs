//! Waiting on a shared endpoint.
//!
//! The thread that began to wait last takes the *seat*: it polls the links for everyone, and then
//! sleeps on them. The others follow, each until its own topic comes up. A driver that leaves passes
//! the seat on, unless it has a habit of coming straight back, as in a ping-pong. If it then does
//! not, the stand-in notices within two of its periods.

use std::cell::Cell;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Context;
use std::time::{Duration, Instant};

use weftline_link::{Glance, Span};
use weftline_proto::limits::SERVICE_SPACE;
use weftline_trace::{Op, is_on};

use super::seat::{Driver, Errand, Follower, Topic};
use super::state::{Guard, State};
use crate::Envelope;
use crate::runtime::{Armed, Core, PATIENCE, POLLS_PER_CLOCK, Pacer, sleep};

/// After this many absences in a row that were shorter than `PATIENCE`, the seat is kept for a thread.
const QUICK_RETURNS: u8 = 4;
/// How long a driver spins for a thread that wants the lock to take it, before it yields its core.
const COURTESY_SPINS: u32 = 64;

thread_local! {
    /// When this thread last left a seat that others depend on, until it is back.
    static LEFT: Cell<Option<Instant>> = const { Cell::new(None) };
    static RETURNS: Cell<u8> = const { Cell::new(0) };
}

#[inline(always)]
fn note_return() {
    #[cold]
    fn judge() {
        let quick = LEFT.take().is_some_and(|left| left.elapsed() < PATIENCE);
        RETURNS.set(if quick { RETURNS.get().saturating_add(1) } else { 0 });
    }
    if LEFT.get().is_some() {
        judge();
    }
}

/// One thread's wait.
pub(super) struct Stay {
    pub topic: Topic,
    pub deadline: Option<Instant>,
    /// How long it may spin after something has moved, and whether it has that time left now.
    pub spin: Duration,
    pub fresh: bool,
}

impl Stay {
    fn is_over(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    fn has_spun(&self, idle: Duration) -> bool {
        !self.fresh || idle >= self.spin
    }
}

impl Guard<'_> {
    #[inline(always)]
    fn chores_are_due(&mut self) -> bool {
        self.hub.chores_due.load(Relaxed) && {
            self.seat.polls = self.seat.polls.saturating_add(1);
            !self.hub.manual || self.seat.polls >= POLLS_PER_CLOCK
        }
    }

    /// Whether nobody drives and nothing else needs doing.
    #[inline(always)]
    pub(super) fn may_glance(&mut self) -> bool {
        let is_free = self.seat.driver.is_none() && self.parcels.is_empty() && !self.chores_are_due();
        if is_free {
            note_return();
        }
        is_free
    }

    /// Offers `take` the next parcel straight from shared memory, if nothing else needs doing. If
    /// `patient`, it waits a moment for one.
    #[inline(always)]
    pub fn glance<T>(
        &mut self,
        patient: bool,
        mut take: impl FnMut(Envelope, Span<'_>) -> Option<T>,
    ) -> Option<T> {
        if !self.may_glance() {
            return None;
        }
        let spins = if patient { self.seat.pacer.glances() - 1 } else { 0 };
        let Core { engine, links, .. } = &mut *self.endpoint.runtime.enter();
        if !engine.is_calm() || engine.has_waiting(SERVICE_SPACE) {
            return None;
        }
        let found = links.glance(
            #[inline(always)]
            |path, reader| engine.take_brief(path, reader, (SERVICE_SPACE, spins), &mut take),
        );
        if let Glance::Taken(taken) = found { Some(taken) } else { None }
    }

    /// One step of progress. Returns whether anything moved.
    fn turn(&mut self) -> bool {
        let mut moved = self.step();
        if self.chores_are_due() {
            self.seat.polls = 0;
            self.hub.chores_due.store(self.hub.manual, Relaxed);
            let only_if_stale = self.hub.manual;
            moved |= self.chores(only_if_stale);
        }
        moved
    }

    /// One step of progress by a thread that does not wait.
    pub fn help(&mut self) {
        if self.seat.is_held_by_stand_in() && !self.seat.has_tasks {
            self.seat.dismiss_stand_in();
            self.endpoint.runtime.enter().disarm();
        }
        self.turn();
        // Whoever armed the links must do so again.
        if self.seat.asleep || self.seat.watched {
            self.seat.disturb();
        }
    }

    /// Whether another thread waits for the lock.
    pub fn is_wanted(&self) -> bool {
        self.hub.wanted.load(Relaxed) > 0
    }

    /// How many polls are worth spinning for: few, if others need the core.
    pub fn spins(&self) -> u32 {
        if self.hub.spin.is_zero() { 0 } else { self.seat.pacer.glances() - 1 }
    }

    /// What `look` finds. If nothing, the task is woken when `topic` comes up.
    #[inline]
    pub fn poll<T>(
        mut self,
        topic: Topic,
        context: &mut Context<'_>,
        mut look: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        if let found @ Some(_) = look(&mut self) {
            return found;
        }
        let has_loop = self.hub.alarms.get().is_some();
        if self.hub.manual && !has_loop {
            // Nothing else would ever make progress.
            self.help();
            self.seat.defer(Errand::Wake(context.waker().clone()));
            return None;
        }
        self.seat.register(topic, context.waker());
        if self.seat.driver.is_none() && !has_loop && !self.seat.offer() {
            self.seat.defer(Errand::Summon);
        }
        None
    }

    /// Makes progress until `look` finds something or the time runs out. It looks again whenever
    /// `topic` comes up, and must find something once the endpoint is closed.
    #[inline]
    pub fn wait<T>(
        mut self,
        topic: Topic,
        timeout: Option<Duration>,
        mut look: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut found = look(&mut self);
        if found.is_none() {
            let op = if timeout == Some(Duration::ZERO) { Op::Poll } else { Op::Wait };
            let call = is_on().then(|| self.endpoint.enter(op, [0; 2]));
            self.wait_slowly(topic, timeout, &mut |state| {
                found = look(state);
                found.is_some()
            });
            crate::traced::end(call, found.is_some());
        }
        found
    }

    #[inline(never)]
    fn wait_slowly(
        mut self,
        topic: Topic,
        timeout: Option<Duration>,
        look: &mut dyn FnMut(&mut State) -> bool,
    ) {
        if timeout == Some(Duration::ZERO) {
            self.help();
            if !look(&mut self) {
                self.chores(false);
                look(&mut self);
            }
            return;
        }
        note_return();
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut stay = Stay { topic, deadline, spin: self.hub.spin, fresh: true };
        let mut done = self.drive(&mut stay, look);
        while !(done || look(&mut self) || stay.is_over()) {
            if self.seat.is_on_offer() {
                done = self.drive(&mut stay, look);
            } else {
                self.follow(&mut stay);
            }
        }
        if self.seat.driver.is_none() && self.leave() {
            drop(self);
            LEFT.set(Some(Instant::now()));
        }
    }

    /// Sees to the empty seat. Returns whether others depend on it.
    fn leave(&mut self) -> bool {
        let (hub, seat) = (self.hub, &mut self.seat);
        if seat.watched {
            seat.disturb();
        }
        let needed = seat.asleep || seat.has_tasks || !seat.followers.is_empty();
        seat.reserved = !hub.manual && (!needed || RETURNS.get() >= QUICK_RETURNS);
        if !seat.reserved && !seat.offer() && seat.has_tasks && hub.alarms.get().is_none() {
            seat.defer(Errand::Summon);
        }
        needed
    }

    /// Takes the seat until `look` is content, which it returns; or the stay is over, or another
    /// thread takes the seat.
    pub(super) fn drive(&mut self, stay: &mut Stay, look: &mut dyn FnMut(&mut State) -> bool) -> bool {
        let seat = &mut self.seat;
        seat.last_ticket += 1;
        let ticket = seat.last_ticket;
        (seat.driver, seat.reserved) = (Some(Driver { ticket, topic: stay.topic, woken: false }), false);
        if seat.asleep {
            seat.disturb();
        }
        let mut pacer = std::mem::take(&mut seat.pacer);
        pacer.reset();
        self.wake_stand_in();
        self.endpoint.runtime.enter().disarm();
        let mut yielding = pacer.glances() == 1;
        let done = loop {
            // Whoever has taken the seat may be asleep by now, and a turn could swallow its wake-up.
            if !self.seat.is_held_by(ticket) {
                break false;
            }
            let moved = self.turn();
            if self.seat.driver.as_mut().is_some_and(|driver| std::mem::take(&mut driver.woken)) && look(self)
            {
                break true;
            }
            let idle = if moved {
                pacer.reset();
                (stay.fresh, yielding) = (true, pacer.glances() == 1);
                stay.deadline.map(|_| Duration::ZERO)
            } else if stay.has_spun(Duration::ZERO) {
                Some(Duration::ZERO)
            } else if yielding {
                self.unlocked(|| pacer.relax(true))
            } else {
                pacer.relax(true)
            };
            self.let_others_in();
            let Some(idle) = idle.filter(|_| self.seat.is_held_by(ticket)) else { continue };
            if stay.is_over() {
                self.chores(false);
                break false;
            } else if !moved && stay.has_spun(idle) {
                stay.fresh = false;
                if self.seat.asleep {
                    // The sleeper that we displaced has yet to wake, and may as well have the seat back.
                    break false;
                }
                self.sleep(ticket, stay.deadline);
                pacer.reset();
            } else if idle >= PATIENCE {
                yielding = true;
                self.chores(true);
            }
        };
        self.seat.pacer = pacer;
        self.seat.driver.take_if(|driver| driver.ticket == ticket);
        done
    }

    #[inline(always)]
    fn let_others_in(&mut self) {
        let wanted = &self.hub.wanted;
        if self.seat.has_errands || wanted.load(Relaxed) > 0 {
            self.unlocked(|| {
                let taken = (0..COURTESY_SPINS).any(|_| {
                    std::hint::spin_loop();
                    wanted.load(Relaxed) == 0
                });
                if !taken {
                    std::thread::yield_now();
                }
            });
        }
    }

    fn sleep(&mut self, ticket: u64, deadline: Option<Instant>) {
        let hub = self.hub;
        if let Some(next) = self.arm().filter(|_| self.seat.driver.is_some_and(|driver| !driver.woken)) {
            (self.seat.asleep, self.seat.disturbed) = (true, false);
            let until = next.into_iter().chain(deadline).min();
            self.unlocked(|| sleep([hub.links.as_fd(), hub.rouse.as_fd()], until));
            self.seat.asleep = false;
            if std::mem::take(&mut self.seat.roused) {
                hub.rouse.clear();
            }
            self.wake_stand_in();
            if !self.seat.is_held_by(ticket) {
                return;
            }
            self.chores(false);
        }
        self.endpoint.runtime.enter().disarm();
    }

    fn wake_stand_in(&mut self) {
        if std::mem::take(&mut self.seat.stand_in_parked) {
            self.hub.unpark_stand_in();
        }
    }

    /// Waits for the driver to bring up the topic, or to offer the seat.
    fn follow(&mut self, stay: &mut Stay) {
        let follower = Follower::current();
        self.seat.followers.push((stay.topic, follower.clone()));
        self.unlocked(|| {
            let mut pacer = Pacer::default();
            while stay.fresh && !follower.is_woken() {
                stay.fresh = pacer.relax(true).is_none_or(|idle| !stay.has_spun(idle) && !stay.is_over());
            }
            while !follower.is_woken() && !stay.is_over() {
                match stay.deadline {
                    Some(deadline) => std::thread::park_timeout(deadline - Instant::now()),
                    None => std::thread::park(),
                }
            }
        });
        self.seat.followers.retain(|other| !Arc::ptr_eq(&other.1, &follower));
    }
}

impl State {
    /// Takes what has come, leaving what follows a short parcel in its ring for a glance.
    #[inline(always)]
    fn step(&mut self) -> bool {
        let mut core = self.endpoint.runtime.enter();
        let Core { engine, links, .. } = &mut *core;
        let mut moved = engine.pump(links);
        let (scratch, mut parcel) = (&mut self.parcels.scratch, None);
        let found = match engine.is_calm() && !engine.has_waiting(SERVICE_SPACE) {
            true => links.glance(
                #[inline(always)]
                |path, reader| {
                    let copy = |envelope, bytes: Span<'_>| {
                        scratch.clear();
                        bytes.append_to(scratch);
                        parcel = Some(envelope);
                        Some(())
                    };
                    match engine.take_brief(path, reader, (SERVICE_SPACE, 0), copy) {
                        Glance::More => engine.take_expected(path, reader),
                        found => found,
                    }
                },
            ),
            false => Glance::More,
        };
        moved |= if found == Glance::More { core.step() } else { found != Glance::Nothing };
        drop(core);
        if let Some(envelope) = parcel {
            self.on_parcel(envelope, None);
        }
        self.pass_on(moved)
    }

    #[inline(always)]
    pub(super) fn pass_on(&mut self, moved: bool) -> bool {
        if moved {
            self.report_raw();
        }
        self.dispatch() | moved
    }

    #[inline(never)]
    fn chores(&mut self, only_if_stale: bool) -> bool {
        let mut core = self.endpoint.runtime.enter();
        let moved = if only_if_stale { core.chores_if_stale() } else { core.chores().0 };
        drop(core);
        self.run_timers();
        self.pass_on(moved)
    }

    /// Arms the links. Unless something moved meanwhile, returns until when a sleep may last.
    pub(super) fn arm(&mut self) -> Option<Option<Instant>> {
        let timer = self.run_timers();
        let armed = self.endpoint.runtime.enter().arm();
        match (self.pass_on(matches!(armed, Armed::Busy)), armed) {
            (false, Armed::Until(next)) => Some(next.into_iter().chain(timer).min()),
            _ => None,
        }
    }
}
