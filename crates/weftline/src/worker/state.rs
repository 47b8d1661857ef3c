//! What the lock guards, and passing on what the engine has done to those who wait for it.

use std::any::{Any, TypeId};
use std::time::Instant;

use weftline_proto::{Lane, OpId, Peer};

use super::core::{Core, Timer, UNSETTLED};
use super::monitor::{Monitor, Witness};
use super::sighting::Sighting;
use super::waiters::{Errand, Topic};
use crate::config::Config;
use crate::finished::Finished;
use crate::status::Snapshot;

/// Why the service started an operation, in its own terms.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Purpose {
    pub kind: u8,
    pub peer: Option<Peer>,
    pub number: u64,
}

/// A layer above the worker that runs under its lock, whichever thread makes progress.
pub(crate) trait Service: Any + Send + Witness {
    /// Takes the messages that have come for it. Returns whether there were any.
    fn take_messages(&mut self, core: &mut Core) -> bool;

    /// An operation that it [detached](Core::detach) has ended.
    fn on_finished(&mut self, core: &mut Core, purpose: Purpose, finished: Finished);

    /// A request that it [watches](Core::watch) has completed, and is still its own.
    fn on_watched(&mut self, core: &mut Core, number: u64);

    /// Sends what it has [held back](Core::hold_for_service).
    fn flush(&mut self, core: &mut Core);

    /// A timer that it set has run out.
    fn on_timer(&mut self, core: &mut Core, number: u64);

    /// The channel to a peer has ended.
    fn on_peer_ended(&mut self, core: &mut Core, peer: Peer);

    /// The endpoint is about to close.
    fn on_close(&mut self, core: &mut Core);
}

pub(crate) struct State {
    pub core: Core,
    service: Option<Box<dyn Service>>,
    /// Its type, which would otherwise take a call to learn.
    service_type: TypeId,
    /// The newest requests of the polled lanes, when last passed on.
    seen_newest: [Option<OpId>; 2],
    pub monitor: Box<Monitor>,
}

fn witness(service: &Option<Box<dyn Service>>) -> Option<&dyn Witness> {
    service.as_deref().map(|service| service as _)
}

impl State {
    pub(super) fn new(mut core: Core, config: &Config) -> Self {
        let monitor = Monitor::new(&mut core, config).into();
        Self { core, service: None, service_type: TypeId::of::<()>(), seen_newest: [None; 2], monitor }
    }

    /// What the endpoint has counted, and what it waits for.
    pub fn totals(&self) -> Snapshot {
        self.monitor.totals(&self.core, witness(&self.service))
    }

    /// Keeps the words for a wait that has run out: on this, or else on whatever has this topic.
    pub fn explain_expiry(&self, this: Result<Sighting, Topic>) {
        self.monitor.explain_expiry(&self.core, witness(&self.service), this);
    }

    /// Has a trace show what has never ended.
    pub(super) fn trace_last_waits(&self) {
        self.monitor.begin_closing(&self.core, witness(&self.service));
    }

    fn serve_monitor(&mut self) -> (bool, Option<Instant>) {
        self.monitor.serve(&mut self.core, witness(&self.service))
    }

    pub fn install<S: Service>(&mut self, service: S) {
        self.service = Some(Box::new(service));
        self.service_type = TypeId::of::<S>();
        self.core.disturb();
    }

    /// The core, and the service that was installed.
    #[inline(always)]
    pub fn with_service<S: Service>(&mut self) -> (&mut Core, &mut S) {
        let service = self.service.as_deref_mut().filter(|_| self.service_type == TypeId::of::<S>());
        let service = std::ptr::from_mut(service.expect("a shared endpoint has its service"));
        // SAFETY: it has that type.
        (&mut self.core, unsafe { &mut *service.cast() })
    }

    /// Has the service send what it holds back. Returns whether it may have held something.
    #[inline(always)]
    pub(super) fn flush_service(&mut self) -> bool {
        let Some(service) = self.service.as_mut().filter(|_| self.core.service_holds) else { return false };
        self.core.service_holds = false;
        service.flush(&mut self.core);
        self.core.disturb();
        self.dispatch();
        true
    }

    /// Answers what a poll has brought, and passes it on. Returns whether anything moved.
    #[inline(never)]
    pub(super) fn follow_up(&mut self) -> bool {
        let Core { engine, links, flags, .. } = &mut self.core;
        engine.take_alert();
        // The engine may have logged.
        *flags |= UNSETTLED;
        engine.pump(links) | self.dispatch()
    }

    /// Passes on all that the engine has done. Returns whether there was anything.
    #[inline(always)]
    pub(super) fn dispatch(&mut self) -> bool {
        let core = &mut self.core;
        let newest = [Lane::Raw, Lane::Owned].map(|lane| core.engine.requests().newest(lane));
        let is_new = |lane: usize| newest[lane].is_some() && newest[lane] != self.seen_newest[lane];
        if is_new(0) || is_new(1) {
            self.seen_newest = newest;
            core.wake(Topic::News);
        }
        let any = core.news() != core.seen_news
            || core.engine.has_completion(Lane::Woken)
            || core.engine.has_completion(Lane::Detached);
        if any {
            self.dispatch_all();
        }
        any
    }

    #[inline(never)]
    fn dispatch_all(&mut self) {
        let Self { core, service, .. } = self;
        loop {
            if let Some(service) = service {
                while service.take_messages(core) {}
            }
            if let Some(number) = core.next_watched() {
                service.iter_mut().for_each(|service| service.on_watched(core, number));
            } else if let Some((purpose, finished)) = core.next_detached() {
                match (purpose, &mut *service) {
                    (Some(purpose), Some(service)) => service.on_finished(core, purpose, finished),
                    _ => core.defer(Errand::Free(finished.buffer)),
                }
            } else if let Some(peer) = core.engine.next_ending()
                && let Some(service) = service
            {
                service.on_peer_ended(core, peer);
            } else {
                break;
            }
        }
        while let Some(request) = core.engine.requests().first(Lane::Woken) {
            core.waiters.unreported = true;
            if let Some(waker) = core.engine.requests().redirect(request, Lane::Caller) {
                core.defer(Errand::Wake(waker));
            }
        }
        let news = core.news();
        if std::mem::replace(&mut core.seen_news, news) != news {
            core.wake(Topic::News);
        }
    }

    /// Runs the timers that are due. Returns whether there were any, and when the next is.
    fn run_timers(&mut self) -> (bool, Option<Instant>) {
        let mut any = false;
        while let Some(&(at, timer)) = self.core.timers.first() {
            if at > Instant::now() {
                return (any, Some(at));
            }
            self.core.timers.pop_first();
            any = true;
            match (timer, &mut self.service) {
                (Timer::Service(number), Some(service)) => service.on_timer(&mut self.core, number),
                (Timer::Operation(slot), _) => self.core.on_deadline(slot),
                _ => self.core.wake(Topic::News),
            }
        }
        (any, None)
    }

    /// Serves timers and, with `descriptors`, quiet paths and callers. Returns whether anything moved.
    pub(super) fn keep_house(&mut self, descriptors: bool) -> bool {
        let moved = self.flush_service() | self.core.keep_house(descriptors).0;
        moved | self.serve_monitor().0 | self.run_timers().0 | self.dispatch()
    }

    /// Arms the links. Unless something moved meanwhile, returns until when a sleep may last.
    pub(super) fn arm(&mut self) -> Option<Option<Instant>> {
        let flushed = self.flush_service();
        let (ran, timer) = self.run_timers();
        let next = self.core.arm_links();
        let (told, monitor) = self.serve_monitor();
        let moved = self.dispatch() | ran | flushed | told;
        next.filter(|_| !moved).map(|next| [next, timer, monitor].into_iter().flatten().min())
    }

    /// Refuses all that follows, and has the channels close once what is pending has been delivered.
    pub(super) fn begin_closing(&mut self) {
        self.trace_last_waits();
        if let Some(service) = &mut self.service {
            service.on_close(&mut self.core);
        }
        self.core.closed = true;
        self.core.engine.begin_closing(&mut self.core.links);
        self.core.disturb();
        self.dispatch();
    }
}
