//! A worker's life: opening it, closing it, and keeping it for the futures that still need it.

use std::cell::UnsafeCell;
use std::io;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use weftline_link::{Links, Options};
use weftline_proto::{Engine, Fault, Settings};
use weftline_sys::event::Event;
use weftline_sys::fork::Origin;
use weftline_sys::limits;
use weftline_trace::Op;

use super::core::{Core, HELD_SLOWLY, Signals};
use super::lock::{BiasedLock, Token};
use super::state::State;
use super::thread::ProgressThread;
use super::waiters::Topic;
use super::{Caller, Guard, Worker};
use crate::config::{Config, CrossCopy, Progress};
use crate::device::DeviceError;
use crate::error::{Error, Result};

/// How long a wait goes without asking whether it has been interrupted.
pub const INTERRUPT_GAP: Duration = Duration::from_millis(50);

/// For `weftline selftest` too, which tests a link below the API.
#[doc(hidden)]
pub fn link_options(config: &Config) -> Options {
    Options {
        shm: config.allows_link("shm"),
        verbs: config.allows_link("verbs").then(|| config.verbs_settings()),
        nd: config.allows_link("nd").then(|| config.nd_settings()),
        ofi: config.allows_link("ofi").then(|| config.ofi_settings()),
        tcp: config.allows_link("tcp"),
        udp: config.allows_link("udp"),
        plugins: config.plugins().into_iter().filter(|plugin| config.allows_link(&plugin.name)).collect(),
        encryption: config.encryption,
        interfaces: config.interfaces.clone(),
        ports: config.ports.clone(),
        advertise: config.advertise.clone(),
        socket_dir: config.socket_dir.clone(),
        peer_timeout: config.peer_timeout,
        idle_paths: config.idle_paths,
        keep_bbr: config.keep_bbr,
        cross_copy: (config.cross_copy != CrossCopy::Auto).then_some(config.cross_copy == CrossCopy::Always),
    }
}

/// Keeps a worker open. Dropping it closes the worker, once no [`Lease`] is left.
pub(crate) struct Owner(Arc<Worker>);

/// Keeps a worker open, as a count under its lock, so that a future needs no locked instruction.
#[must_use]
pub(crate) struct Lease(NonNull<Worker>);

// SAFETY: it stands for a shared reference to the worker.
unsafe impl Send for Lease {}
// SAFETY: as above.
unsafe impl Sync for Lease {}

/// The pool, cut down to suit a limit on the process's memory, since an allocation that failed would abort.
fn pool_that_fits(wanted_bytes: usize) -> io::Result<usize> {
    /// For threads, links and the first peers.
    const OTHER_BYTES: usize = 32 << 20;
    const LEAST_BYTES: usize = 64 << 10;
    let Some(limit) = limits::memory_limit() else { return Ok(wanted_bytes) };
    let most_bytes = wanted_bytes.min(limit as usize / 16);
    let mut halves =
        std::iter::successors(Some(most_bytes), |&bytes| (bytes > LEAST_BYTES).then_some(bytes / 2));
    // The pool may be overdrawn, and its table grows by doubling.
    halves.find(|bytes| limits::can_allocate(OTHER_BYTES + 8 * bytes)).ok_or_else(|| {
        let advice = "raise that with `ulimit -v` and `ulimit -d`";
        let cause = format!("under 32 MiB is left of the {limit} bytes that this process may map; {advice}");
        io::Error::new(io::ErrorKind::OutOfMemory, cause)
    })
}

impl Owner {
    pub fn open(config: Config) -> Result<Self> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        config.check()?;
        if let Some(log) = config.log {
            log.install();
        }
        let drivers = config.gpu_drivers();
        drivers.require().map_err(DeviceError::from)?;
        let failed = || Error::system("opening an endpoint");
        let eager_budget = pool_that_fits(config.eager_budget).map_err(failed())?;
        let links = Links::open(&link_options(&config));
        weftline_trace::log::flush();
        let (links, is_manual) = (links.map_err(failed())?, config.progress == Progress::Manual);
        let (address, poller) = (*links.address(), links.poller().clone());
        let peer_timeout = config.peer_timeout;
        let mut engine =
            Engine::new(Settings { eager_budget, peer_timeout, close_timeout: config.close_limit() });
        engine.set_name(address.id());
        engine.requests().start_serials_at((OPENED.fetch_add(1, Relaxed) % (1 << 14)) << 48);
        let rouse = Event::new().map_err(failed())?;
        let owner = Self(Arc::new_cyclic(|this| Worker {
            this: this.clone(),
            rouse,
            lock: BiasedLock::new(),
            signals: Signals::new(if is_manual { Signals::MANUAL } else { 0 }),
            state: UnsafeCell::new(ManuallyDrop::new(State::new(Core::new(engine, links), &config))),
            hold: Default::default(),
            leases: Default::default(),
            is_destroyed: false.into(),
            origin: Origin::here(),
            thread: ProgressThread::default(),
            links: poller,
            alarms: OnceLock::new(),
            name: address.id().to_bits(),
            address,
            drivers,
            config,
        }));
        weftline_sys::fork::watch(owner.0.this.clone());
        weftline_trace::hook::mirror(owner.0.this.clone());
        super::exit::flush_at_exit(&owner.0);
        if !is_manual {
            ProgressThread::start(&owner.0).map_err(failed())?;
        }
        Ok(owner)
    }

    #[inline(always)]
    pub fn worker(&self) -> &Arc<Worker> {
        &self.0
    }

    /// The calling thread. It must not leave this thread.
    #[inline(always)]
    pub fn this_thread(&self) -> Caller<'_> {
        // SAFETY: the token is this thread's alone, and the worker lasts as long as its owner.
        unsafe { self.0.caller(Token::thread()) }
    }
}

impl Caller<'_> {
    /// Closes every channel, once what is pending has been delivered or the engine has given it up.
    pub fn close(self) -> Result<()> {
        self.close_unless(&mut || false)
    }

    /// The same, unless the wait `is_interrupted`, which is asked with the lock let go.
    pub fn close_unless(self, is_interrupted: &mut dyn FnMut() -> bool) -> Result<()> {
        if self.try_lock().is_none_or(|guard| guard.is_closed()) {
            return Ok(());
        }
        let call = self.worker.enter_call(Op::Close, [0; 2]);
        let outcome = self.lock_open().map_or(Ok(()), |mut guard| guard.close(is_interrupted));
        self.worker.stop_thread();
        crate::traced::end(call, outcome)
    }
}

impl Guard<'_> {
    fn close(&mut self, is_interrupted: &mut dyn FnMut() -> bool) -> Result<()> {
        let open: Vec<_> = self.engine.open_peers().collect();
        self.state().begin_closing();
        let have_ended = |state: &mut State| state.core.engine.open_peers().next().is_none().then_some(());
        while self.wait(Topic::News, Some(INTERRUPT_GAP), have_ended).is_none()
            && !self.unlocked(&mut *is_interrupted)
        {}
        let Core { engine, links, .. } = &mut **self;
        for peer in Vec::from_iter(engine.open_peers()) {
            engine.give_up(
                links,
                peer,
                "the close was interrupted before it had taken all that was sent to it",
            );
        }
        engine.revoke(links, engine.region_keys());
        let State { core, monitor, .. } = self.state();
        monitor.finish(core);
        // Its handles may live on, and must not keep its ports.
        core.links.shut_down();
        self.state().dispatch();
        self.waiters.wake_everyone();
        let engine = &self.engine;
        let failed = open.into_iter().find(|&peer| engine.ending(peer).is_some_and(|ending| !ending.orderly));
        failed.map_or(Ok(()), |peer| Err(Error::of_fault(engine, Some(peer), Fault::PeerFailed)))
    }

    #[inline(always)]
    fn leases(&mut self) -> &mut Leases {
        // SAFETY: this guard has the lock.
        unsafe { &mut *self.worker().leases.get() }
    }

    #[inline(always)]
    pub fn lease(&mut self) -> Lease {
        self.leases().count += 1;
        Lease(self.worker().into())
    }
}

/// How many leases there are, and the owner if it has been dropped meanwhile.
#[derive(Default)]
pub(super) struct Leases {
    count: usize,
    owner: Option<Owner>,
}

impl Lease {
    /// The calling thread. It must not leave this thread.
    #[inline(always)]
    pub fn this_thread(&self) -> Caller<'_> {
        // SAFETY: the token is this thread's alone, and the lease keeps the worker.
        unsafe { self.0.as_ref().caller(Token::thread()) }
    }

    /// Runs `work` under the lock, and ends the lease in `slot` if that finds something. In a forked child
    /// there is no lock to give it.
    #[inline(always)]
    pub fn end_if<T>(
        slot: &mut Option<Self>,
        work: impl FnOnce(Option<&mut Guard<'_>>) -> Option<T>,
    ) -> Option<T> {
        let worker = slot.as_ref()?.0;
        // SAFETY: as in `this_thread`. The worker is kept below until the guard has gone.
        let Some(mut guard) = unsafe { worker.as_ref().caller(Token::thread()) }.try_lock() else {
            return work(None).inspect(|_| *slot = None);
        };
        let found = work(Some(&mut guard))?;
        *slot = None;
        guard.leases().count -= 1;
        // Letting go of the mutex may touch it after another thread has taken it.
        if guard.flags & HELD_SLOWLY != 0 || guard.leases().owner.is_some() {
            leave_last(guard);
        }
        Some(found)
    }
}

/// Lets go of the lock with a count of our own on the worker, and then of the owner if it waited for us.
#[cold]
fn leave_last(mut guard: Guard<'_>) {
    let _kept = guard.worker().this.upgrade();
    let leases = guard.leases();
    let owner = leases.owner.take_if(|_| leases.count == 0);
    drop(guard);
    drop(owner);
}

impl Drop for Owner {
    fn drop(&mut self) {
        let Some(mut guard) = self.0.visit() else { return self.0.thread.disown() };
        let leases = guard.leases();
        if leases.count > 0 {
            leases.owner = Some(Self(self.0.clone()));
            return;
        }
        drop(guard);
        /// Frees the worker even if a logger panics in the close.
        struct Destroy<'a>(&'a Worker);
        impl Drop for Destroy<'_> {
            fn drop(&mut self) {
                if self.0.stop_thread() {
                    // SAFETY: no handle and no lease is left, and the progress thread has ended.
                    unsafe { self.0.destroy() };
                } else {
                    self.0.thread.destroy_at_end();
                }
            }
        }
        let _destroy = Destroy(&self.0);
        // The engine has logged which peer failed, and why.
        let _ = self.this_thread().close();
    }
}
