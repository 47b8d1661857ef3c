//! One step of progress: a poll of the links and all that follows it.

use weftline_link::{Answer, Span};
use weftline_proto::Envelope;

use super::core::{Core, HELD_SLOWLY, Signals, UNSETTLED};
use super::pace::PATIENCE;
use super::state::State;
use super::{Guard, Worker};

/// With no progress thread to keep time, the clock is read once in this many polls.
pub(super) const POLLS_PER_CLOCK: u8 = 16;

impl Worker {
    /// All that may follow a poll of the links. Returns whether anything moved.
    #[inline(never)]
    fn after_poll(&self, state: &mut State) -> bool {
        let moved = state.core.engine.is_alert() && state.follow_up();
        let signals = self.signals.get();
        if signals & Signals::MANUAL != 0 {
            let polls = &mut state.core.waiters.polls;
            *polls = (*polls + 1) % POLLS_PER_CLOCK;
            return (*polls == 0 && state.core.housekeeping_is_stale() && state.keep_house(true)) | moved;
        } else if signals != 0 {
            self.signals.set(0);
            self.thread.review_need(&mut state.core);
            return state.keep_house(signals & Signals::DESCRIPTORS != 0) | moved;
        }
        moved
    }

    #[inline(always)]
    pub(super) fn needs_more_than_poll(&self, core: &Core) -> bool {
        self.signals.get() != 0 || core.engine.is_alert()
    }
}

impl Guard<'_> {
    /// One step of progress. Returns whether anything moved.
    #[inline(always)]
    pub(super) fn step(&mut self) -> bool {
        let (worker, state) = (self.worker(), self.state());
        let moved = state.core.poll_links();
        (worker.needs_more_than_poll(&state.core) && worker.after_poll(state)) | moved
    }

    /// One step of progress by a thread that does not wait. Returns whether anything moved.
    #[inline(always)]
    pub fn help(&mut self) -> bool {
        if self.flags & HELD_SLOWLY != 0 {
            self.announce_poll();
        }
        self.step()
    }

    /// Sees to those who wait, before a thread that does not lead polls.
    #[cold]
    pub(super) fn announce_poll(&mut self) {
        let core = &mut self.state().core;
        if core.waiters.may_dismiss_leader() {
            core.dismiss_progress_thread();
        }
        // Whoever armed the links must do so again.
        if core.waiters.asleep || core.waiters.watched {
            core.disturb();
        } else {
            core.disarm();
        }
    }

    /// What `look` finds, after one step of progress if need be. A caller may spin on it: it yields a core
    /// that others need.
    #[inline(always)]
    pub fn test<T>(&mut self, mut look: impl FnMut(&mut State) -> Option<T>) -> Option<T> {
        if let found @ Some(_) = look(self.state()) {
            return found;
        }
        let moved = self.help();
        let found = look(self.state());
        let pacer = &mut self.state().core.waiters.pacer;
        if moved || found.is_some() {
            pacer.reset();
            return found;
        } else if !pacer.spin() {
            return None;
        }
        self.rest();
        self.help();
        look(self.state())
    }

    /// Gives up the core if others need it. Look again afterwards: an MPI yields too when we find nothing, which
    /// would waste this turn.
    #[cold]
    pub(super) fn rest(&mut self) {
        let idle = self.check_pace(false);
        let state = self.state();
        if idle >= PATIENCE && state.core.housekeeping_is_stale() {
            state.keep_house(true);
        }
    }

    /// Polls, unless another thread leads, and offers `take` the next short message for the service where it
    /// has landed. If it expects an `answer`, it goes on for a moment or until anything has moved.
    #[inline(always)]
    pub fn intercept<S: super::Service, T>(
        &mut self,
        answer: Option<Answer>,
        mut take: impl FnMut(&mut S, Envelope, Span<'_>) -> Option<T>,
    ) -> Option<T> {
        if self.flags & HELD_SLOWLY != 0 && !self.may_lead_briefly() {
            return None;
        }
        let (worker, spins) = (self.worker(), if answer.is_some() { self.spins() } else { 0 });
        let (mut taken, state) = (None, self.state());
        if state.core.flags != 0 || state.core.service_holds {
            worker.send_held_frames_now(state);
        }
        let (core, service) = state.with_service::<S>();
        if let Some(answer) = answer
            && core.flags == 0
            && spins > 0
            && core.links.may_wait_in_place()
            && !weftline_trace::is_on()
            && !worker.needs_more_than_poll(core)
        {
            let taken = core.engine.intercept_in_place(
                &mut core.links,
                (spins, answer),
                #[inline(always)]
                |envelope, bytes| take(service, envelope, bytes),
            );
            if taken.is_some() {
                return taken;
            }
        }
        let mut offer = |envelope, bytes: Span<'_>| {
            taken.is_none() && {
                taken = take(service, envelope, bytes);
                taken.is_some()
            }
        };
        core.poll_intercepting(worker, spins, &mut offer);
        // Otherwise the caller goes on to wait, and may first have to tell the service what for.
        if taken.is_some() && worker.needs_more_than_poll(core) {
            worker.after_poll(state);
        }
        taken
    }
}

impl Core {
    #[inline(never)]
    fn poll_intercepting(
        &mut self,
        worker: &Worker,
        spins: u32,
        take: &mut dyn FnMut(Envelope, Span<'_>) -> bool,
    ) {
        for spin in 0..=spins {
            if self.links.poll(&mut self.engine.intercept(take))
                || spin == spins
                || self.engine.is_alert()
                || worker.lock.is_wanted()
            {
                break;
            }
            std::hint::spin_loop();
        }
        if self.engine.is_alert() {
            self.engine.pump(&mut self.links);
            self.flags |= UNSETTLED;
        }
    }
}
