//! Driving a worker from the user's event loop, which spares each wake-up a trip through our thread.

use std::io;
use std::time::Instant;
use weftline_sys::descriptor::{AsFd, BorrowedFd, Waitable, waitable};

use weftline_proto::Lane;
use weftline_sys::event::{Event, Timer};
use weftline_sys::poll::PollSet;

use super::{Guard, Worker};
use crate::error::{Error, Result};

/// What an event loop waits for: the links, a timer, and news that another thread has found.
pub(super) struct Alarms {
    news: Event,
    timer: Timer,
    all: PollSet,
}

impl Alarms {
    fn new(links: BorrowedFd<'_>) -> io::Result<Self> {
        let alarms = Self { news: Event::new()?, timer: Timer::new()?, all: PollSet::new()? };
        for part in [links, alarms.news.as_fd(), alarms.timer.as_fd()] {
            alarms.all.add(part, 0)?;
        }
        Ok(alarms)
    }

    pub fn raise(&self) {
        self.news.raise();
    }
}

impl Worker {
    /// A descriptor that is readable when, after [`Guard::arm`], there is something to do.
    pub fn descriptor(&self) -> Result<Waitable<'_>> {
        let failed = || Error::system("making the endpoint's descriptor");
        let alarms = match self.alarms.get() {
            Some(alarms) => alarms,
            None => {
                let alarms = Alarms::new(self.links.as_fd()).map_err(failed())?;
                self.alarms.get_or_init(|| alarms)
            }
        };
        waitable(alarms.all.as_fd()).map_err(failed())
    }
}

impl Guard<'_> {
    /// Makes progress, and has whatever happens next make the descriptor readable. Returns `false` if
    /// something has happened since it was last called or, with `raw`, a raw completion waits.
    pub fn arm(&mut self, raw: bool) -> bool {
        let (worker, state) = (self.worker(), self.state());
        let alarms = worker.alarms.get();
        if let Some(alarms) = alarms.filter(|_| std::mem::take(&mut state.core.waiters.alarmed)) {
            alarms.news.clear();
        }
        if state.core.waiters.leader_awaits(super::Topic::Nothing) {
            state.core.dismiss_progress_thread();
        }
        // A thread that waits polls for us too, and tells us when it stops.
        let next = if state.core.waiters.has_leader() { Some(None) } else { state.arm() };
        let core = &mut state.core;
        if !core.waiters.has_leader() && !worker.thread.is_absent() {
            worker.signals.set(0);
        }
        let has_news =
            std::mem::take(&mut core.waiters.unreported) || (raw && core.engine.has_completion(Lane::Raw));
        let armed = !has_news && next.is_some();
        if let Some(alarms) = alarms.filter(|_| armed) {
            alarms.timer.set(next.flatten().map(|next| next.saturating_duration_since(Instant::now())));
            alarms.all.refresh();
        }
        // What we disturbed is no reason to wake ourselves.
        core.waiters.watched = false;
        worker.signal(core);
        core.waiters.watched = armed;
        core.flags |= super::core::UNSETTLED;
        if !armed && !core.waiters.asleep {
            core.disarm();
        }
        armed
    }
}
