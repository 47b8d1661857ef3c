//! Driving a shared endpoint from an event loop, which spares each wake-up a trip through our thread.

use std::os::fd::{AsFd, BorrowedFd};

use super::SharedEndpoint;
use super::state::Hub;
use crate::runtime::Alarms;
use crate::{Error, Result};

impl SharedEndpoint {
    /// A descriptor for an event loop to poll for reading. Call [`SharedEndpoint::arm`] before each
    /// sleep: from now on futures count on that, and else wait a millisecond longer.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.hub().descriptor()
    }

    /// Makes progress, calls the wakers that are due, and has whatever happens next make the descriptor
    /// readable. Returns `false` if something has happened since it was last called: look for that,
    /// and call it again.
    #[must_use]
    pub fn arm(&self) -> bool {
        self.hub().arm().unwrap_or(true)
    }

    /// A task that drives this endpoint on the tokio runtime that it is spawned on, until the endpoint
    /// closes. Futures work without it, but each wake-up then passes through a thread of ours.
    #[cfg(feature = "tokio")]
    pub fn drive_on_tokio(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        use std::io;

        use tokio::io::Interest;
        use tokio::io::unix::AsyncFd;

        let hub = self.0.hub.clone();
        async move {
            let failed = || Error::system("watching the endpoint's descriptor");
            let descriptor = hub.descriptor()?;
            // SAFETY: `hub` keeps it open, and is borrowed for as long as it is registered.
            let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
            let descriptor = descriptor.map_err(io::Error::from).map_err(failed())?;
            while let Some(armed) = hub.arm() {
                if armed {
                    descriptor.readable().await.map_err(failed())?.clear_ready();
                } else {
                    tokio::task::yield_now().await;
                }
            }
            Ok(())
        }
    }
}

impl Hub {
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let (_, descriptor) = match self.alarms.get() {
            Some(alarms) => alarms,
            None => {
                let alarms = Alarms::new(self.links.as_fd());
                let alarms = alarms.map_err(Error::system("making the endpoint's descriptor"))?;
                self.alarms.get_or_init(|| alarms)
            }
        };
        Ok(descriptor.as_fd())
    }

    /// `None` once it is closed, and that has been reported.
    fn arm(&self) -> Option<bool> {
        let (mut state, alarms) = (self.lock(), self.alarms.get().map(|(alarms, _)| alarms));
        if let Some(alarms) = alarms.filter(|_| std::mem::take(&mut state.seat.alarmed)) {
            alarms.finished.clear();
        }
        if state.seat.is_held_by_stand_in() {
            state.seat.dismiss_stand_in();
        }
        // A thread that waits drives for us too, and tells us when it stops.
        let next = if state.seat.driver.is_some() { Some(None) } else { state.arm() };
        if state.seat.driver.is_none() {
            self.chores_due.store(self.manual, std::sync::atomic::Ordering::Relaxed);
        }
        let armed = !std::mem::take(&mut state.seat.unreported) && next.is_some();
        if let Some(alarms) = alarms.filter(|_| armed) {
            alarms.set_timer(next.flatten());
        }
        // What we disturbed is no reason to wake ourselves.
        state.seat.watched = false;
        state.signal(self);
        state.seat.watched = armed;
        (!(armed && state.closed)).then_some(armed)
    }
}
