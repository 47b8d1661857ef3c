//! The thread that drives a shared endpoint while no caller does. It takes the helper's place, and
//! unlike it calls wakers.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use super::seat::Topic;
use super::state::{Guard, Hub};
use super::waiting::Stay;
use crate::runtime::{PATIENCE, PERIOD, without_signals};

pub(super) fn spawn(hub: &Arc<Hub>) -> io::Result<JoinHandle<()>> {
    let theirs = hub.clone();
    let thread = without_signals(|| {
        std::thread::Builder::new().name("weftline".into()).spawn(move || watch(&theirs))
    })?;
    hub.stand_in.get_or_init(|| thread.thread().clone());
    Ok(thread)
}

fn watch(hub: &Hub) {
    loop {
        hub.chores_due.store(true, Relaxed);
        std::thread::park_timeout(PERIOD);
        if !hub.summoned.swap(false, Relaxed) && !hub.chores_due.load(Relaxed) {
            continue;
        }
        let mut state = hub.lock();
        if state.closed {
            return;
        }
        if state.seat.driver.is_none() && !state.seat.offer() {
            stand_in(&mut state);
        } else if state.seat.driver.is_some() && state.seat.asleep {
            state.seat.stand_in_parked = true;
            drop(state);
            std::thread::park();
        }
    }
}

fn stand_in(state: &mut Guard<'_>) {
    loop {
        // An executor needs the cores more than we do.
        let spin = if state.seat.has_tasks { Duration::ZERO } else { PATIENCE.min(state.hub.spin) };
        let mut stay = Stay { topic: Topic::Nothing, deadline: None, spin, fresh: false };
        state.drive(&mut stay, &mut |_| true);
        if state.closed || !state.seat.is_on_offer() || state.seat.offer() || !state.seat.has_tasks {
            return;
        }
    }
}
