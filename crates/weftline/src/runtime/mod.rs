//! Who runs the engine, and when: the caller in its own calls, and a helper while it is away.

mod core;
mod exit;
mod helper;
mod pace;
mod signal;
mod turn;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use weftline_link::{Glance, Poller, SpanMut};
use weftline_proto::{Envelope, Pattern};
use weftline_trace::hook::{self, Mirror};

pub(crate) use self::core::{Armed, Core};
pub(crate) use self::helper::{PERIOD, without_signals};
pub(crate) use self::pace::{PATIENCE, Pacer};
pub(crate) use self::signal::{Alarms, Signal, sleep};
use self::turn::{Owned, Turn};
use crate::{Config, Progress};

/// With no helper to keep time, the clock is read once in this many polls.
pub(crate) const POLLS_PER_CLOCK: u8 = 16;

/// What the owner shares with the helper and with other visitors.
pub(crate) struct Shared {
    /// Raised by the helper each period, and lowered by the owner's next poll. With no helper it stays up.
    chores_due: AtomicBool,
    core: Turn<Core>,
    owner_sleeps: AtomicBool,
    /// The helper waits for the owner to wake; stands in for it; or does that, asleep on the links.
    helper_parked: AtomicBool,
    standing_in: AtomicBool,
    helper_sleeps: AtomicBool,
    kick: Signal,
    stopping: AtomicBool,
    process: u32,
    close_timeout: Duration,
    /// The endpoint's public name, as traces give it.
    pub name: u64,
}

impl Shared {
    /// Whether this is a forked child's copy, which shares the parent's sockets and must leave them be.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// Runs `work` from any thread, unless the endpoint is closed.
    pub fn visit<R>(&self, work: impl FnOnce(&mut Core) -> R) -> Option<R> {
        let mut core = (!self.is_inherited()).then(|| self.core.visit()).flatten()?;
        let result = work(&mut core);
        core.nudge();
        Some(result)
    }

    /// Runs `work` while no thread of this process serves the endpoint.
    pub fn excluding<R>(&self, work: impl FnOnce() -> R) -> R {
        let _visit = (!self.is_inherited()).then(|| self.core.visit());
        work()
    }
}

impl Mirror for Shared {
    fn switch(&self, on: bool) {
        self.core.divert(on);
    }
}

/// The owner's side of an endpoint.
pub(crate) struct Runtime {
    pub shared: Arc<Shared>,
    pacer: Pacer,
    polls: u8,
    helper: Option<JoinHandle<()>>,
    spin: Duration,
    links: Poller,
    descriptor: Option<OwnedFd>,
}

/// Polls until `done` or the timeout, with no help and hardly any spinning. Returns whether it is done.
fn finish(core: &mut Core, timeout: Duration, done: impl Fn(&Core) -> bool) -> bool {
    let deadline = Instant::now().checked_add(timeout);
    loop {
        let armed = core.arm();
        if done(core) || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            core.nudge();
            return done(core);
        }
        if let Armed::Until(next) = armed {
            sleep([core.links.poller().as_fd()], next.into_iter().chain(deadline).min());
        }
    }
}

impl Runtime {
    pub fn start(mut core: Core, config: &Config) -> io::Result<Self> {
        core.owes_stats = config.stats;
        let (links, kick) = (core.links.poller().clone(), Signal::new()?);
        let shared = Arc::new(Shared {
            name: core.links.address().id().to_bits(),
            chores_due: true.into(),
            core: Turn::new(core),
            owner_sleeps: false.into(),
            helper_parked: false.into(),
            standing_in: false.into(),
            helper_sleeps: false.into(),
            kick,
            stopping: false.into(),
            process: std::process::id(),
            close_timeout: config.close_timeout,
        });
        exit::flush_at_exit(&shared);
        hook::mirror(Arc::<Shared>::downgrade(&shared));
        let mut runtime = Self {
            shared,
            pacer: Pacer::default(),
            polls: 0,
            helper: None,
            spin: config.spin,
            links,
            descriptor: None,
        };
        if config.progress != Progress::Manual {
            runtime.helper = Some(helper::spawn(runtime.shared.clone(), runtime.links.clone())?);
        }
        Ok(runtime)
    }

    /// Whether what a link holds back would be sent even if the owner made no further call.
    #[inline(always)]
    pub fn has_helper(&self) -> bool {
        self.helper.is_some()
    }

    #[inline(always)]
    pub fn enter(&mut self) -> Owned<'_, Core> {
        // SAFETY: `&mut self` makes this the owner, holding no other guard.
        unsafe { enter(&self.shared) }
    }

    /// The same for a shortcut, unless that is not `traced` and should be. Telling costs nothing.
    #[inline(always)]
    pub fn enter_if(&mut self, traced: bool) -> Option<Owned<'_, Core>> {
        // SAFETY: as in `enter`.
        unsafe { enter_if(traced, &self.shared) }
    }

    /// One step of progress, then `look`. Returns what that found, and whether anything moved.
    #[inline(always)]
    fn step<T>(&mut self, look: impl FnOnce(&mut Core) -> T) -> (T, bool) {
        // SAFETY: as in `enter`.
        let mut core = unsafe { enter(&self.shared) };
        let mut moved = core.step();
        if chores_are_due(&self.shared, self.helper.is_some(), &mut self.polls) {
            self.polls = 0;
            self.shared.chores_due.store(self.helper.is_none(), Relaxed);
            moved |= if self.helper.is_some() { core.chores().0 } else { core.chores_if_stale() };
        }
        (look(&mut core), moved)
    }

    /// One step for a caller that spins by itself, and so cannot be put to sleep.
    #[inline(always)]
    pub fn poll<T>(&mut self, mut look: impl FnMut(&mut Core) -> Option<T>) -> Option<T> {
        let mut may_idle = true;
        loop {
            let (found, moved) = match self.glance() {
                Glance::More => self.step(&mut look),
                glanced => (look(&mut self.enter()), glanced != Glance::Nothing),
            };
            if moved || found.is_some() {
                self.pacer.reset();
                return found;
            }
            // After a yield, look again: an MPI yields too when we find nothing, which would waste this turn.
            if !(std::mem::take(&mut may_idle) && self.idle()) {
                return None;
            }
        }
    }

    /// Returns whether it may have given up the core.
    #[inline(always)]
    fn idle(&mut self) -> bool {
        let idle = self.pacer.relax(false);
        if idle.is_some_and(|idle| idle >= PATIENCE) {
            self.enter().chores_if_stale();
        }
        idle.is_some()
    }

    /// Takes the short messages that receives expect. `Glance::More` calls for a `poll`.
    #[inline(never)]
    fn glance(&mut self) -> Glance<()> {
        // SAFETY: as in `enter`.
        let mut core = unsafe { enter(&self.shared) };
        let Core { engine, links, .. } = &mut *core;
        if !engine.is_calm() || chores_are_due(&self.shared, self.helper.is_some(), &mut self.polls) {
            return Glance::More;
        }
        links.glance(
            #[inline(always)]
            |path, reader| engine.take_expected(path, reader),
        )
    }

    /// Receives a short message with no receive posted, if one is next and comes within a moment.
    #[inline(always)]
    pub fn receive_short(
        &mut self,
        space: u8,
        pattern: Pattern,
        room: SpanMut<'_>,
        traced: bool,
    ) -> Option<Envelope> {
        // SAFETY: as in `enter`.
        let Core { engine, links, .. } = &mut *unsafe { enter_if(traced, &self.shared) }?;
        if !(engine.is_calm() && engine.is_vacant(space))
            || chores_are_due(&self.shared, self.helper.is_some(), &mut self.polls)
        {
            return None;
        }
        let spins = self.pacer.glances() - 1;
        let found = links.glance(
            #[inline(always)]
            |path, reader| engine.take_for_caller(path, reader, (space, pattern), room, spins, traced),
        );
        if let Glance::Taken(envelope) = found { Some(envelope) } else { None }
    }

    /// Makes progress until `look` finds something or the time runs out: spinning, and then asleep.
    #[inline]
    pub fn wait<T>(
        &mut self,
        timeout: Option<Duration>,
        mut look: impl FnMut(&mut Core) -> Option<T>,
    ) -> Option<T> {
        if timeout != Some(Duration::ZERO) {
            // Most waits are short, and end with a short message.
            for _ in 1..self.pacer.glances() {
                if let found @ Some(_) = look(&mut self.enter()) {
                    return found;
                }
                match self.glance() {
                    Glance::Taken(()) => self.pacer.reset(),
                    Glance::Nothing => _ = self.idle(),
                    Glance::More => break,
                }
            }
        }
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.pacer.reset();
        loop {
            let (found, moved) = self.step(&mut look);
            if found.is_some() {
                return found;
            }
            if moved {
                self.pacer.reset();
            }
            let idle = if moved { deadline.map(|_| Duration::ZERO) } else { self.pacer.relax(true) };
            if let Some(idle) = idle.or(timeout.filter(Duration::is_zero))
                && let Some(ended) = self.linger(idle, deadline, &mut look)
            {
                return ended;
            }
        }
    }

    /// The slow part of a wait. Returns its result, if it is over.
    #[cold]
    fn linger<T>(
        &mut self,
        idle: Duration,
        deadline: Option<Instant>,
        look: &mut dyn FnMut(&mut Core) -> Option<T>,
    ) -> Option<Option<T>> {
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            let mut core = self.enter();
            core.chores();
            return Some(look(&mut core));
        }
        if idle >= self.spin {
            return self.sleep(deadline, look).map(Some);
        }
        if idle >= PATIENCE && self.enter().chores_if_stale() {
            self.pacer.reset();
        }
        None
    }

    fn sleep<T>(
        &mut self,
        deadline: Option<Instant>,
        look: &mut dyn FnMut(&mut Core) -> Option<T>,
    ) -> Option<T> {
        let shared = &*self.shared;
        // SAFETY: as in `enter`.
        let mut core = unsafe { enter(shared) };
        let (armed, found) = (core.arm(), look(&mut core));
        if let (Armed::Until(next), None) = (armed, &found) {
            shared.owner_sleeps.store(true, SeqCst);
            drop(core);
            sleep([self.links.as_fd()], next.into_iter().chain(deadline).min());
            // SAFETY: as in `enter`; the last guard was dropped.
            core = unsafe { enter(shared) };
            shared.owner_sleeps.store(false, SeqCst);
            if shared.helper_parked.swap(false, SeqCst) {
                self.helper.iter().for_each(|helper| helper.thread().unpark());
            }
            core.chores();
        }
        core.disarm();
        self.pacer.reset();
        found
    }

    pub fn descriptor(&mut self) -> io::Result<BorrowedFd<'_>> {
        let descriptor = match self.descriptor.take() {
            Some(descriptor) => descriptor,
            None => {
                let (alarms, descriptor) = Alarms::new(self.links.as_fd())?;
                self.enter().alarms = Some(alarms);
                descriptor
            }
        };
        Ok((*self.descriptor.insert(descriptor)).as_fd())
    }

    /// Prepares for the user's own sleep. `collect` takes the completions that need no more polling.
    pub fn arm(&mut self, collect: impl FnOnce(&mut Core)) -> bool {
        let mut core = self.enter();
        core.enter_slowly_next();
        let (armed, news) = (core.arm(), core.take_news());
        collect(&mut core);
        let Armed::Until(next) = armed else { return false };
        core.set_alarm_timer(next);
        !news
    }

    pub fn stop_helper(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        if let Some(helper) = self.helper.take() {
            self.shared.standing_in.store(false, SeqCst);
            self.shared.kick.raise();
            helper.thread().unpark();
            // If it panicked, that has been reported already.
            let _ = helper.join();
        }
    }

    /// Closes every channel, waiting up to the close timeout for what is pending.
    pub fn close_channels(&mut self) {
        self.stop_helper();
        let timeout = self.shared.close_timeout;
        let core = &mut *self.enter();
        core.engine.begin_closing(&mut core.links);
        finish(core, timeout, |core| core.engine.open_peers().next().is_none());
        let reason =
            format!("it had not taken all that was sent to it after {timeout:?} (WEFTLINE_CLOSE_TIMEOUT)");
        let Core { engine, links, .. } = core;
        Vec::from_iter(engine.open_peers()).into_iter().for_each(|peer| engine.give_up(links, peer, &reason));
        engine.region_keys().into_iter().for_each(|key| engine.revoke(links, key));
        core.print_stats();
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if self.shared.is_inherited() {
            return std::mem::forget(self.helper.take());
        }
        self.stop_helper();
        // SAFETY: this is the owner's last act.
        drop(unsafe { self.shared.core.take() });
    }
}

/// # Safety
/// As for [`Turn::try_enter`].
#[inline(always)]
unsafe fn enter(shared: &Shared) -> Owned<'_, Core> {
    #[cold]
    unsafe fn reclaim(shared: &Shared) -> Owned<'_, Core> {
        // Once, so that the helper lets go; and again, in case it was just taking over.
        shared.standing_in.store(false, SeqCst);
        // SAFETY: as the caller says.
        let mut core = unsafe { shared.core.enter_slowly() };
        shared.standing_in.store(false, SeqCst);
        if shared.helper_sleeps.swap(false, SeqCst) {
            shared.kick.raise();
        }
        core.reclaim();
        core
    }
    // SAFETY: as the caller says.
    unsafe { shared.core.try_enter().unwrap_or_else(|| reclaim(shared)) }
}

/// # Safety
/// As for [`Turn::try_enter`].
#[inline(always)]
unsafe fn enter_if(traced: bool, shared: &Shared) -> Option<Owned<'_, Core>> {
    #[cold]
    unsafe fn unless_traced(shared: &Shared) -> Option<Owned<'_, Core>> {
        // SAFETY: as the caller says.
        (!weftline_trace::is_on()).then(|| unsafe { enter(shared) })
    }
    // SAFETY: as the caller says.
    unsafe {
        if traced {
            Some(enter(shared))
        } else {
            shared.core.try_enter_undiverted().or_else(|| unless_traced(shared))
        }
    }
}

#[inline(always)]
fn chores_are_due(shared: &Shared, has_helper: bool, polls: &mut u8) -> bool {
    shared.chores_due.load(Relaxed) && {
        *polls = polls.saturating_add(1);
        has_helper || *polls >= POLLS_PER_CLOCK
    }
}
