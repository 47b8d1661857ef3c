//! Flushing the endpoints that are still open when the process calls `exit`.

use std::sync::{Arc, Mutex, Once, PoisonError, Weak};

use weftline_proto::limits::CLOSE_PATIENCE;

use super::Worker;
use super::core::Core;
use super::state::State;
use super::waiters::Topic;

static OPEN: Mutex<Vec<Weak<Worker>>> = Mutex::new(Vec::new());

pub(super) fn flush_at_exit(worker: &Arc<Worker>) {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| weftline_sys::process::run_at_exit(flush_all));
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if open.len() == open.capacity() {
        open.retain(|worker| worker.strong_count() > 0);
    }
    open.push(Arc::downgrade(worker));
}

extern "C" fn flush_all() {
    let _ = std::panic::catch_unwind(|| {
        // In a forked child, a thread that no longer exists may hold the lock.
        let open = OPEN.try_lock().map(|open| open.clone()).unwrap_or_default();
        for worker in open.iter().filter_map(Weak::upgrade).filter(|worker| !worker.is_inherited()) {
            // `exit` may come from a signal handler that interrupted a call, so never wait long for the lock.
            let Some(mut guard) = worker.lock.lock_briefly().and_then(|held| worker.guard(held)) else {
                continue;
            };
            // The lease is never ended, so that no other thread frees the worker while this one waits.
            let _lease = guard.lease();
            guard.state().trace_last_waits();
            guard.state().flush_service();
            let Core { engine, links, .. } = &mut *guard;
            engine.hand_over_copies(links);
            guard.disturb();
            let limit = worker.config.close_limit();
            let is_flushed = |state: &mut State| state.core.engine.is_flushed().then_some(());
            while guard.wait(Topic::News, limit.or(Some(CLOSE_PATIENCE)), is_flushed).is_none()
                && limit.is_none()
            {
                let Core { engine, links, .. } = &mut *guard;
                if engine.owes_nothing(links) {
                    break;
                }
                weftline_trace::log_later!(
                    WARN,
                    "exit waits for a peer that lives but has not taken all that was sent to it; \
                     WEFTLINE_CLOSE_TIMEOUT would give that up"
                );
            }
            weftline_link::Link::flush(&mut guard.links);
            let State { core, monitor, .. } = guard.state();
            monitor.finish(core);
        }
    });
}
