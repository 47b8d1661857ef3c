//! The helper thread, which makes progress while the endpoint's owner is away.
//!
//! It raises a flag that the owner lowers by polling. If the flag is still up a period later, it
//! stands in until the owner's next call. It never runs the user's code.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use weftline_link::Poller;

use super::Shared;
use super::core::Armed;
use super::pace::{PATIENCE, Pacer};
use super::signal::sleep;

/// The owner is missed after one or two of these.
pub(crate) const PERIOD: Duration = Duration::from_micros(700);

pub(super) fn spawn(shared: Arc<Shared>, links: Poller) -> io::Result<JoinHandle<()>> {
    without_signals(|| {
        std::thread::Builder::new().name("weftline".into()).spawn(move || watch(&shared, &links))
    })
}

/// Threads started by `start` never handle the host program's signals.
pub(crate) fn without_signals<R>(start: impl FnOnce() -> R) -> R {
    // SAFETY: a signal set is plain bits.
    let (mut all, mut old) = unsafe { std::mem::zeroed() };
    // SAFETY: both sets are ours, and only this thread's mask changes.
    unsafe { (libc::sigfillset(&mut all), libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut old)) };
    let started = start();
    // SAFETY: as above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &old, std::ptr::null_mut()) };
    started
}

fn watch(shared: &Shared, links: &Poller) {
    while !shared.stopping.load(SeqCst) {
        shared.chores_due.store(true, Relaxed);
        std::thread::park_timeout(PERIOD);
        if !shared.chores_due.load(Relaxed) {
            continue;
        }
        // Pairs with the two in `Runtime::sleep`: either we see it awake, or it sees us parked.
        shared.helper_parked.store(true, SeqCst);
        if shared.owner_sleeps.load(SeqCst) {
            std::thread::park();
        } else if shared.helper_parked.swap(false, SeqCst) {
            stand_in(shared, links);
        }
    }
}

fn stand_in(shared: &Shared, links: &Poller) {
    let (mut pacer, mut first, mut idle) = (Pacer::default(), true, true);
    // The owner clears the flag before it takes its turn back.
    while std::mem::take(&mut first) || shared.standing_in.load(SeqCst) {
        let Some(mut core) = shared.core.try_visit() else { return };
        if shared.owner_sleeps.load(SeqCst) || shared.stopping.load(SeqCst) {
            return;
        }
        let newly = !shared.standing_in.swap(true, SeqCst);
        let armed = if idle || newly { Some(core.arm()) } else { None };
        let moved =
            matches!(armed, Some(Armed::Busy)) || (armed.is_none() && (core.step() | core.chores_if_stale()));
        if moved {
            core.disarm();
            pacer.reset();
        }
        core.alarm_if_news();
        if let Some(Armed::Until(deadline)) = armed {
            shared.helper_sleeps.store(true, SeqCst);
            drop(core);
            sleep([links.as_fd(), shared.kick.as_fd()], deadline);
            shared.helper_sleeps.store(false, SeqCst);
            shared.kick.clear();
        } else {
            drop(core);
            idle = !moved && pacer.relax(true).is_some_and(|idle| idle >= PATIENCE);
        }
    }
}
