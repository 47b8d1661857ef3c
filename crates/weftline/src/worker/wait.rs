//! The one loop in which every call waits.
//!
//! The thread that began to wait last *leads*: it polls the links for everyone, and then sleeps on them.
//! The others follow, each until its own topic comes up. A leader that leaves passes the lead on, unless it
//! has a habit of coming straight back, as in a ping-pong. If it then does not, the progress thread notices
//! within two of its periods.

use std::cell::Cell;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};
use weftline_sys::descriptor::AsFd;

use weftline_proto::{Lane, RequestId};
use weftline_sys::poll::wait_readable;

use super::core::{Core, DISTURBED, HELD_SLOWLY, UNSETTLED};
use super::pace::{Company, Odds, PATIENCE, Pacer};
use super::progress::POLLS_PER_CLOCK;
use super::state::State;
use super::waiters::{Errand, Topic};
use super::{Guard, Worker};
use crate::expiry::LEAST_EXPLAINED;

/// After this many absences in a row that were shorter than `PATIENCE`, the lead is kept for a thread.
const QUICK_RETURNS: u8 = 4;
/// How long a leader spins for a thread that wants the lock to take it, before it yields its core.
const COURTESY_SPINS: u32 = 64;
/// If others began this many waits while a thread had yielded, they were hard at work.
const BUSY_LEADS: u64 = 16;
/// How often a thread on a crowded core takes the lead back, before it follows.
const MOST_TURNS: u8 = 32;
/// Company that lets a rank sleep this long is not about to answer. Spinning for it after each question that the ranks
/// then ask one another would take a hundredth of a core for each.
const LONG_SLEEP: Duration = Duration::from_millis(50);

thread_local! {
    /// When this thread last gave up a lead that others depend on, until it is back.
    static LEFT: Cell<Option<Instant>> = const { Cell::new(None) };
    static RETURNS: Cell<u8> = const { Cell::new(0) };
}

fn note_return() {
    if let Some(left) = LEFT.take() {
        RETURNS.set(if left.elapsed() < PATIENCE { RETURNS.get().saturating_add(1) } else { 0 });
    }
}

/// One thread's wait.
pub(super) struct Stay {
    topic: Topic,
    timeout: Option<Duration>,
    /// When the clock was first read. Most waits end before that.
    began: Option<Instant>,
    /// How long it may spin after something has moved, and whether it has that time left now.
    spin: Duration,
    fresh: bool,
    /// On a core that callers share: how many polls it has left before it first yields, once that is decided, and
    /// how often it has taken the lead back.
    polls_left: Option<u16>,
    turns: u8,
}

impl Stay {
    pub fn new(topic: Topic, timeout: Option<Duration>, spin: Duration) -> Self {
        Self { topic, timeout, began: None, spin, fresh: true, polls_left: None, turns: 0 }
    }

    fn deadline(&mut self) -> Option<Instant> {
        let timeout = self.timeout?;
        self.began.get_or_insert_with(Instant::now).checked_add(timeout)
    }

    fn is_over(&mut self) -> bool {
        self.deadline().is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Whether to poll again, though other callers want the core.
    #[cold]
    fn holds_on(&mut self, odds: &mut Odds, pacer: &Pacer) -> bool {
        let left = self.polls_left.get_or_insert_with(|| odds.polls(pacer));
        if *left == 1 {
            odds.settle(0);
        }
        *left = left.saturating_sub(1);
        std::hint::spin_loop();
        *left > 0
    }

    fn has_spun(&self, idle: Duration) -> bool {
        !self.fresh || idle >= self.spin
    }
}

impl Core {
    /// Whether others want the core that the callers wait on.
    #[inline(always)]
    pub fn is_crowded(&self) -> bool {
        self.waiters.pacer.is_contended()
    }

    /// Says whom the next wait is for.
    #[inline(always)]
    pub fn set_company(&mut self, company: Company) {
        self.waiters.pacer.company = company;
    }

    /// Whether a waker or the event loop must be told of something, which takes letting go of the lock.
    #[inline(always)]
    fn owes_others(&self) -> bool {
        self.waiters.has_errands() || (self.waiters.watched && self.waiters.unreported)
    }

    /// Has `waker` called when a request completes.
    fn wake_on_completion(&mut self, request: RequestId, waker: &Waker) {
        if let Some(old) = self.engine.requests().set_waker(request, waker) {
            self.defer(Errand::Forget(old));
        }
    }

    /// Has a request, which may have a waker, end on `lane`.
    pub(super) fn redirect(&mut self, request: RequestId, lane: Lane) {
        if let Some(waker) = self.engine.requests().redirect(request, lane) {
            self.defer(Errand::Forget(waker));
        }
    }
}

impl Worker {
    /// As [`Guard::give_way`], unless the lock should be let go for that. Returns whether it did.
    #[inline(always)]
    pub fn give_way_holding(&self, core: &mut Core) -> bool {
        core.waiters.pacer.note_crowd();
        let may_hold = core.flags == 0 && !(self.lock.is_shared() || self.lock.is_wanted());
        may_hold.then(std::thread::yield_now).is_some()
    }

    /// Tells the sleeper and the event loop, if they need to look again.
    #[inline(always)]
    pub(super) fn signal(&self, core: &mut Core) {
        let (disturbed, waiters) = (core.flags & DISTURBED != 0, &mut core.waiters);
        core.flags &= !DISTURBED;
        if disturbed && waiters.asleep && !std::mem::replace(&mut waiters.roused, true) {
            self.rouse.raise();
        }
        if (disturbed || waiters.unreported)
            && std::mem::take(&mut waiters.watched)
            && let Some(alarms) = self.alarms.get()
        {
            alarms.raise();
            waiters.alarmed = true;
        }
    }
}

impl Guard<'_> {
    #[cold]
    pub(super) fn may_lead_briefly(&mut self) -> bool {
        if self.waiters.has_leader() && !self.waiters.may_dismiss_leader() {
            return false;
        }
        note_return();
        self.announce_poll();
        true
    }

    /// Whether another thread waits for the lock.
    pub fn is_wanted(&self) -> bool {
        self.worker().lock.is_wanted()
    }

    /// As [`Pacer::check`](super::pace::Pacer::check).
    pub(super) fn check_pace(&mut self, may_sleep: bool) -> Duration {
        let (lock, mut pacer, leads) = (&self.worker().lock, self.waiters.pacer, self.waiters.leads());
        pacer.is_shared = lock.is_shared();
        // A yield with the lock held would keep out the very thread that gets the core.
        let lets_go = (pacer.is_shared || self.flags & HELD_SLOWLY != 0) && pacer.may_yield();
        let mut idle =
            if lets_go { self.unlocked(|| pacer.check(may_sleep)) } else { pacer.check(may_sleep) };
        let core = &mut self.state().core;
        if core.waiters.leads() - leads >= BUSY_LEADS {
            pacer.note_busy_callers();
            idle = Duration::ZERO;
        }
        lock.set_crowded(pacer.is_crowded());
        core.engine.set_callers_take_turns(pacer.takes_turns());
        core.waiters.pacer = pacer;
        idle
    }

    /// Gives the core to one who is known to need it.
    pub fn give_way(&mut self) {
        if !self.worker().give_way_holding(&mut self.state().core) {
            self.unlocked(std::thread::yield_now);
        }
    }

    /// Whether a wait of this length may begin with a spin.
    #[inline(always)]
    pub fn may_spin(&self, timeout: Option<Duration>) -> bool {
        timeout != Some(Duration::ZERO) && !self.worker().config.spin.is_zero()
    }

    /// How many polls are worth spinning for: few, if others need the core.
    #[inline(always)]
    pub fn spins(&self) -> u32 {
        if self.worker().config.spin.is_zero() { 0 } else { self.waiters.pacer.spins() }
    }

    /// What `look` finds. If nothing, the task is woken when `topic` comes up.
    #[inline(always)]
    pub fn poll<T>(
        &mut self,
        topic: Topic,
        context: &mut Context<'_>,
        mut look: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        if let found @ Some(_) = look(self.state()) {
            return found;
        }
        // With the lock to itself, a task that finds what it wants here spares a trip through our thread.
        if self.flags & HELD_SLOWLY == 0 || self.waiters.is_empty() {
            self.help();
            if let found @ Some(_) = look(self.state()) {
                return found;
            }
        }
        self.register(topic, context.waker());
        None
    }

    /// Has a task woken when `topic` comes up.
    #[inline(never)]
    pub fn register(&mut self, topic: Topic, waker: &Waker) {
        let (worker, core) = (self.worker(), &mut self.state().core);
        let has_loop = worker.alarms.get().is_some();
        if worker.thread.is_absent() && !has_loop {
            // Nothing else would ever make progress.
            return core.defer(Errand::Wake(waker.clone()));
        }
        match topic {
            Topic::Request(request) => core.wake_on_completion(request, waker),
            topic => core.waiters.add_task(topic, waker),
        }
        core.waiters.has_tasks = true;
        core.flags |= UNSETTLED;
        if !core.waiters.has_leader() && !has_loop && !core.waiters.offer() {
            worker.thread.summon(core);
        }
    }

    /// Makes progress until `look` finds something or the time runs out. It looks again whenever `topic`
    /// comes up, and must find something once the endpoint is closed.
    #[inline(always)]
    pub fn wait<T>(
        &mut self,
        topic: Topic,
        timeout: Option<Duration>,
        mut look: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut found = look(self.state());
        if found.is_none() {
            self.wait_until(topic, timeout, &mut |guard| {
                found = look(guard.state());
                found.is_some()
            });
        }
        found
    }

    /// The same for a caller that has just looked. Returns whether `look` was content.
    #[inline(never)]
    pub fn wait_until(
        &mut self,
        topic: Topic,
        timeout: Option<Duration>,
        look: &mut dyn FnMut(&mut Self) -> bool,
    ) -> bool {
        if timeout == Some(Duration::ZERO) {
            self.help();
            return look(self) || {
                self.state().keep_house(true);
                look(self)
            };
        }
        // The service must claim a long message before the next poll brings its bytes.
        if self.engine.has_drained_waiting() && self.state().dispatch() && look(self) {
            return true;
        } else if self.flags & HELD_SLOWLY != 0 || self.waiters.has_tasks {
            note_return();
        }
        let mut stay = Stay::new(topic, timeout, self.worker().config.spin);
        let mut done = self.lead(&mut stay, look);
        while !done {
            done = look(self);
            if done || stay.is_over() {
                break;
            } else if self.waiters.is_on_offer() || self.may_take_turns(&mut stay) {
                done = self.lead(&mut stay, look);
            } else {
                self.follow(&mut stay);
            }
        }
        if !done && timeout >= Some(LEAST_EXPLAINED) {
            std::hint::cold_path();
            self.state().explain_expiry(Err(topic));
        }
        if stay.polls_left > Some(0) {
            self.state().core.waiters.odds.find_partner();
        }
        if (self.flags & HELD_SLOWLY != 0 || self.waiters.has_tasks) && !self.waiters.has_leader() {
            self.pass_the_lead();
        }
        done
    }

    /// Whether a thread that has lost the lead should take it back. On a crowded core the leader is seldom
    /// running, so each polls for itself for some turns.
    fn may_take_turns(&self, stay: &mut Stay) -> bool {
        stay.turns = stay.turns.saturating_add(1);
        self.waiters.pacer.is_crowded()
            && !self.waiters.asleep
            && stay.turns <= MOST_TURNS
            && !stay.has_spun(Duration::ZERO)
    }

    /// Sees that someone leads, if others depend on that.
    #[cold]
    fn pass_the_lead(&mut self) {
        let (worker, core) = (self.worker(), &mut self.state().core);
        if core.waiters.watched {
            core.disturb();
        }
        let waiters = &mut core.waiters;
        let needed = waiters.asleep || waiters.has_tasks || waiters.has_followers();
        let comes_back = RETURNS.get() >= QUICK_RETURNS && !waiters.pacer.is_crowded();
        waiters.reserved = !worker.thread.is_absent() && (!needed || comes_back);
        if !waiters.reserved && !waiters.offer() && waiters.has_tasks && worker.alarms.get().is_none() {
            worker.thread.summon(core);
        }
        core.flags |= UNSETTLED;
        if needed {
            LEFT.set(Some(Instant::now()));
        }
    }

    /// Leads until `look` is content, which it returns; or the stay is over, or another thread leads.
    #[inline(always)]
    pub(super) fn lead(&mut self, stay: &mut Stay, look: &mut dyn FnMut(&mut Self) -> bool) -> bool {
        /// Gives up the lead even if a waker or a logger panics.
        struct Leading<'g, 'a>(&'g mut Guard<'a>, u64);
        impl Drop for Leading<'_, '_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.state().core.waiters.resign(self.1);
            }
        }
        let (worker, core) = (self.worker(), &mut self.state().core);
        let ticket = core.waiters.lead(stay.topic);
        if core.flags != 0 || core.service_holds || worker.thread.watches_held_frames() {
            self.prepare_to_lead();
        }
        let Leading(this, _) = &mut Leading(self, ticket);
        this.state().core.waiters.pacer.reset();
        let mut busy_polls = 0u8;
        loop {
            let moved = this.step();
            if (moved || this.flags != 0) && look(this) {
                return true;
            }
            let state = this.state();
            let pacer = &mut state.core.waiters.pacer;
            let mut checks = true;
            if moved {
                pacer.reset();
                stay.fresh = true;
                busy_polls = busy_polls.wrapping_add(1);
                checks = busy_polls.is_multiple_of(POLLS_PER_CLOCK);
                if state.core.flags & HELD_SLOWLY != 0 {
                    state.dispatch();
                }
            } else if !stay.has_spun(Duration::ZERO) {
                checks = pacer.spin()
                    && !(pacer.takes_turns() && stay.holds_on(&mut state.core.waiters.odds, pacer));
            }
            if checks || this.owes_others() || worker.lock.is_wanted() {
                std::hint::cold_path();
                if let Some(done) = this.linger(stay, ticket, (checks, moved), look) {
                    return done;
                }
            }
        }
    }

    #[cold]
    fn prepare_to_lead(&mut self) {
        let (worker, core) = (self.worker(), &mut self.state().core);
        if core.waiters.asleep {
            core.disturb();
            worker.signal(core);
        }
        worker.thread.unpark_if_parked(core);
        core.disarm();
        worker.send_held_frames_now(self.state());
    }

    /// The slow part of leading: lets others in, and with `checks` reads the clock, yields or sleeps.
    /// Returns whether `look` is content, if the lead has ended.
    #[inline(never)]
    fn linger(
        &mut self,
        stay: &mut Stay,
        ticket: u64,
        (checks, moved): (bool, bool),
        look: &mut dyn FnMut(&mut Self) -> bool,
    ) -> Option<bool> {
        let worker = self.worker();
        let mut idle = Duration::ZERO;
        if checks && !moved && !stay.has_spun(idle) {
            idle = self.check_pace(true);
        }
        if self.owes_others() || worker.lock.is_wanted() || weftline_trace::log::is_pending() {
            self.unlocked(|| {
                let is_taken = |_| {
                    std::hint::spin_loop();
                    !worker.lock.is_wanted()
                };
                if worker.lock.is_wanted() && !(0..COURTESY_SPINS).any(is_taken) {
                    std::thread::yield_now();
                }
            });
        }
        // Whoever has taken the lead may be asleep by now, and a poll could swallow its wake-up.
        if !self.waiters.is_led_by(ticket) {
            return Some(false);
        } else if look(self) {
            return Some(true);
        } else if !checks {
            return None;
        }
        if stay.is_over() {
            self.state().keep_house(true);
            return Some(false);
        } else if !moved && stay.has_spun(idle) {
            stay.fresh = false;
            if self.waiters.asleep {
                // The sleeper that we displaced has yet to wake, and may as well lead again.
                return Some(false);
            }
            return self.sleep(stay, ticket, look);
        } else if idle >= PATIENCE && self.housekeeping_is_stale() && self.state().keep_house(true) {
            self.state().core.waiters.pacer.reset();
        }
        None
    }

    /// Sleeps on the links, unless something moves first. Returns as `linger` does.
    fn sleep(
        &mut self,
        stay: &mut Stay,
        ticket: u64,
        look: &mut dyn FnMut(&mut Self) -> bool,
    ) -> Option<bool> {
        /// Ends the sleep even if a waker or a logger panics.
        struct Sleeping<'g, 'a>(&'g mut Guard<'a>);
        impl Drop for Sleeping<'_, '_> {
            fn drop(&mut self) {
                let (worker, core) = (self.0.worker(), &mut self.0.state().core);
                core.waiters.asleep = false;
                if std::mem::take(&mut core.waiters.roused) {
                    worker.rouse.clear();
                }
                worker.thread.unpark_if_parked(core);
            }
        }
        let (worker, next) = (self.worker(), self.state().arm());
        let found = look(self);
        if let Some(next) = next.filter(|_| !found) {
            let core = &mut self.state().core;
            worker.signal(core);
            core.waiters.asleep = true;
            let until = next.into_iter().chain(stay.deadline()).min();
            let began = Sleeping(self).0.unlocked(|| {
                let now = Instant::now();
                let left = until.map(|until| until.saturating_duration_since(now));
                let _ = wait_readable([worker.links.as_fd(), worker.rouse.as_fd()], left);
                now
            });
            if !self.waiters.is_led_by(ticket) {
                return Some(false);
            } else if began.elapsed() >= LONG_SLEEP {
                self.state().core.set_company(Company::None);
            }
            stay.fresh |= self.state().keep_house(true);
        } else {
            stay.fresh = true;
        }
        let core = &mut self.state().core;
        core.disarm();
        core.waiters.pacer.reset();
        found.then_some(true)
    }

    /// Waits for the leader to bring up the topic, or to offer the lead.
    #[cold]
    fn follow(&mut self, stay: &mut Stay) {
        let core = &mut self.state().core;
        let follower = core.waiters.add_follower(stay.topic);
        if let Topic::Request(request) = stay.topic {
            core.wake_on_completion(request, &follower.clone().into());
        }
        let mut pacer = core.waiters.pacer;
        pacer.reset();
        self.unlocked(|| {
            while stay.fresh && !follower.is_woken() {
                stay.fresh = !pacer.spin() || !(stay.has_spun(pacer.check(true)) || stay.is_over());
            }
            if !follower.is_woken() {
                follower.sleep(stay.deadline());
            }
        });
        let core = &mut self.state().core;
        core.waiters.remove_follower(follower);
        if let Topic::Request(request) = stay.topic {
            core.redirect(request, Lane::Caller);
        }
    }
}
