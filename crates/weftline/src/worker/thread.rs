//! The progress thread, which leads while no caller does.
//!
//! It raises a signal that callers lower by polling. If that is still up a period later, it leads until a
//! caller polls again. Of the user's code it runs only wakers and loggers, with the lock let go.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{JoinHandle, Thread};
use std::time::{Duration, Instant};

use weftline_link::Link;

use super::core::{Core, Signals};
use super::pace::PATIENCE;
use super::state::State;
use super::wait::Stay;
use super::waiters::{Errand, Topic};
use super::{Guard, Worker};

/// Callers are missed after one or two of these.
const PERIOD: Duration = Duration::from_micros(700);
/// Each wake-up takes 15 µs from a caller on the same core. So whenever callers have polled for this many periods
/// in a row, the next are longer by one, up to the second number.
const PERIODS_TO_STRETCH: u32 = 8;
const MOST_STRETCH: u32 = 3;
/// On a crowded core they hold up every rank in turn, for a quarter of a collective's time. There the periods double,
/// up to this many times, unless the thread has to keep slow paths' time.
const MOST_DOUBLINGS: u32 = 4;
/// Even so the wake-ups take a twelfth of a busy caller's time on a virtual machine. So where the caller says when it
/// [needs](ProgressThread::need) the thread, that dozes for this many periods at a time once it has not been needed for
/// the second number.
const DOZE_PERIODS: u32 = 16;
const PERIODS_TO_DOZE: u32 = 2;
/// A peer that has used a region may do so again with no word to its owner, so that is a need for this many periods.
const PERIODS_AFTER_ACCESS: u32 = 16;
/// The end of a burst, which a link holds back in the hope of more, is sent once it has stood for this long.
const SHORT_PERIOD: Duration = Duration::from_micros(25);
/// Between bursts the thread looks less often. On some virtual machines a wake-up takes most of a short period.
const CALM_PERIOD: Duration = Duration::from_micros(60);
/// After this many of those in a row, the thread goes back to long periods.
const CALM_PERIODS: u32 = 8;

#[derive(Default)]
pub(super) struct ProgressThread {
    thread: OnceLock<Thread>,
    handle: Mutex<Option<JoinHandle<()>>>,
    stopping: AtomicBool,
    /// It dropped the endpoint's last handle itself, and so frees the worker as it ends.
    owes_destroy: AtomicBool,
    /// Tasks wait, and it should lead at once.
    summoned: AtomicBool,
    /// Zero while no link holds frames back, and otherwise changed by each call that leaves it so.
    holding_calls: AtomicU32,
    /// It takes short periods.
    is_hurrying: AtomicBool,
    may_doze: AtomicBool,
    is_dozing: AtomicBool,
    /// There has been work that goes on while its caller is away, since the thread last looked.
    is_needed: AtomicBool,
    /// What is left of [`PERIODS_AFTER_ACCESS`].
    periods_to_serve: AtomicU32,
    may_double: AtomicBool,
}

impl ProgressThread {
    pub fn start(worker: &Arc<Worker>) -> io::Result<()> {
        // Under an instruction counter, a busy caller is so slow that it would seem to have gone away.
        let slowdown = std::env::var("WEFTLINE_TEST_SLOWDOWN").ok().and_then(|factor| factor.parse().ok());
        let (theirs, period) = (worker.clone(), PERIOD * slowdown.unwrap_or(1));
        let handle = weftline_sys::thread::spawn("weftline", move || run(&theirs, period))?;
        worker.thread.thread.get_or_init(|| handle.thread().clone());
        *worker.thread.handle.lock().unwrap_or_else(PoisonError::into_inner) = Some(handle);
        Ok(())
    }

    pub fn is_absent(&self) -> bool {
        self.thread.get().is_none()
    }

    /// Whether it would come to send frames that a call has left held.
    #[inline(always)]
    pub fn watches_held_frames(&self) -> bool {
        self.holding_calls.load(Relaxed) != 0
    }

    fn unpark(&self, core: &mut Core) {
        if let Some(thread) = self.thread.get() {
            core.defer(Errand::Unpark(thread.clone()));
        }
    }

    pub fn summon(&self, core: &mut Core) {
        if !self.summoned.swap(true, Relaxed) {
            self.unpark(core);
        }
    }

    fn may_doze(&self) -> bool {
        self.may_doze.load(Relaxed)
    }

    /// Ends a doze. If it misses one that is just beginning, the thread is only late.
    pub fn need(&self, core: &mut Core) {
        self.is_needed.store(true, Relaxed);
        if self.is_dozing.load(Relaxed) {
            self.is_dozing.store(false, Relaxed);
            self.unpark(core);
        }
    }

    /// Says, once in a period, whether there is work for it. It keeps slow paths' time, and peers fetch sends.
    pub fn review_need(&self, core: &mut Core) {
        let left = if core.engine.take_served() {
            PERIODS_AFTER_ACCESS
        } else {
            self.periods_to_serve.load(Relaxed)
        };
        self.periods_to_serve.store(left.saturating_sub(1), Relaxed);
        let has_slow_paths = core.links.has_slow_paths();
        self.may_double.store(core.is_crowded() && !has_slow_paths, Relaxed);
        if self.may_doze() && (left > 0 || has_slow_paths || core.engine.is_sending()) {
            self.need(core);
        }
    }

    pub fn unpark_if_parked(&self, core: &mut Core) {
        if std::mem::take(&mut core.waiters.thread_parked) {
            self.unpark(core);
        }
    }

    pub fn destroy_at_end(&self) {
        self.owes_destroy.store(true, Relaxed);
    }

    /// In a forked child, the thread is the parent's.
    pub fn disown(&self) {
        std::mem::forget(self.handle.try_lock().map(|mut handle| handle.take()).ok());
    }
}

impl Worker {
    pub fn allow_dozing(&self) {
        self.thread.may_doze.store(true, Relaxed);
    }

    /// Ends the progress thread. Returns `false` if this is that very thread.
    pub(super) fn stop_thread(&self) -> bool {
        let this = &self.thread;
        let Some(thread) = this.thread.get() else { return true };
        if !this.stopping.swap(true, SeqCst)
            && let Some(mut guard) = self.visit()
        {
            guard.disturb();
        }
        if thread.id() == std::thread::current().id() {
            return false;
        }
        thread.unpark();
        if let Some(handle) = this.handle.lock().unwrap_or_else(PoisonError::into_inner).take() {
            // If it panicked, that has been reported already.
            let _ = handle.join();
        }
        true
    }

    /// Sees that what a link holds back is sent, even if the caller makes no further call.
    #[inline(never)]
    pub(super) fn send_held_frames_soon(&self, core: &mut Core) {
        if self.thread.is_absent() {
            return core.links.flush();
        }
        let ProgressThread { holding_calls, is_hurrying, .. } = &self.thread;
        holding_calls.store(holding_calls.load(Relaxed).wrapping_add(1).max(1), Relaxed);
        if core.waiters.asleep || core.waiters.watched {
            core.disturb();
        } else if !is_hurrying.load(Relaxed) {
            is_hurrying.store(true, Relaxed);
            self.thread.unpark(core);
        }
    }

    /// Sends what the service and the links hold back.
    pub(super) fn send_held_frames_now(&self, state: &mut State) {
        if state.flush_service() | self.thread.watches_held_frames() {
            self.thread.holding_calls.store(0, Relaxed);
            state.core.links.flush();
        }
    }
}

fn run(worker: &Worker, period: Duration) {
    let this = &worker.thread;
    weftline_sys::thread::sleep_precisely();
    let (mut answered, mut unneeded, mut has_deferred) = (0u32, 0u32, false);
    while !this.stopping.load(SeqCst) {
        // Asking here spares callers a system call.
        let is_ready = weftline_sys::poll::is_readable(&worker.links);
        worker.signals.set(Signals::DUE | if is_ready { Signals::DESCRIPTORS } else { 0 });
        let is_needed = this.is_needed.swap(false, Relaxed) || is_ready || !this.may_doze();
        unneeded = if is_needed { 0 } else { unneeded.saturating_add(1) };
        if unneeded < PERIODS_TO_DOZE {
            let stretch = match this.may_double.load(Relaxed) {
                true => 1 << answered.min(MOST_DOUBLINGS),
                false => (1 + answered / PERIODS_TO_STRETCH).min(MOST_STRETCH),
            };
            pass_period(worker, period * stretch, false);
        } else {
            this.is_dozing.store(true, Relaxed);
            pass_period(worker, period * DOZE_PERIODS, true);
            if !this.is_dozing.swap(false, Relaxed) {
                // Whoever needs it has just called, and has a period to poll in.
                answered = 0;
                continue;
            }
        }
        if this.stopping.load(SeqCst) || !(this.summoned.load(Relaxed) || worker.signals.get() != 0) {
            (answered, has_deferred) = (answered.saturating_add(1), false);
            continue;
        }
        answered = 0;
        // A caller that is in a long copy or system call has not gone away, and gets one more period to poll in.
        has_deferred = !(has_deferred || this.summoned.load(Relaxed)) && worker.lock.is_held();
        if has_deferred {
            continue;
        }
        let Some(mut guard) = worker.visit() else { break };
        this.summoned.store(false, Relaxed);
        let waiters = &mut guard.state().core.waiters;
        if !waiters.has_leader() && !waiters.offer() {
            lead(&mut guard);
        } else if waiters.has_leader() && waiters.asleep {
            waiters.thread_parked = true;
            drop(guard);
            std::thread::park();
        }
    }
    if this.owes_destroy.load(Relaxed) {
        // SAFETY: the last handle has gone, and this thread waits no more.
        unsafe { worker.destroy() };
    }
}

/// Sleeps for a period, or until it is called for. Meanwhile it sends the ends of bursts.
fn pass_period(worker: &Worker, period: Duration, dozes: bool) {
    let this = &worker.thread;
    let (end, mut seen, mut calm) = (Instant::now() + period, 0, 0);
    while !(this.stopping.load(SeqCst) || this.summoned.load(Relaxed))
        && this.is_dozing.load(Relaxed) == dozes
    {
        let Some(left) = end.checked_duration_since(Instant::now()) else { return };
        let calls = this.holding_calls.load(Relaxed);
        if calls == 0 && !this.is_hurrying.load(Relaxed) {
            std::thread::park_timeout(left);
            continue;
        }
        calm = if calls == 0 { calm + 1 } else { 0 };
        if calm == CALM_PERIODS {
            this.is_hurrying.store(false, Relaxed);
        } else if std::mem::replace(&mut seen, calls) == calls
            && calls != 0
            && let Some(mut guard) = worker.visit()
        {
            worker.send_held_frames_now(guard.state());
        }
        std::thread::park_timeout(if calls == 0 { CALM_PERIOD } else { SHORT_PERIOD });
    }
}

fn lead(guard: &mut Guard<'_>) {
    let stopping = &guard.worker().thread.stopping;
    let Core { presence, engine, .. } = &mut guard.state().core;
    presence.take_over(engine.fingerprint());
    loop {
        // An executor needs the cores more than we do.
        let had_tasks = guard.waiters.has_tasks;
        let spin = if had_tasks { Duration::ZERO } else { PATIENCE.min(guard.worker().config.spin) };
        let is_changed =
            &mut |guard: &mut Guard<'_>| stopping.load(SeqCst) || guard.waiters.has_tasks != had_tasks;
        guard.lead(&mut Stay::new(Topic::Nothing, None, spin), is_changed);
        let core = &mut guard.state().core;
        if !core.waiters.is_on_offer()
            || core.waiters.offer()
            || !core.waiters.has_tasks
            || stopping.load(SeqCst)
        {
            return;
        }
    }
}
