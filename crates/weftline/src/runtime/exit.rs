//! Flushing the endpoints that are still open when the process calls `exit`.

use std::sync::{Arc, Mutex, Once, PoisonError, Weak};

use super::Shared;

static OPEN: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

pub(super) fn flush_at_exit(shared: &Arc<Shared>) {
    static REGISTERED: Once = Once::new();
    // SAFETY: the C library runs the handler at exit, or before it unloads this code.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(flush_all) });
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    open.retain(|endpoint| endpoint.strong_count() > 0);
    open.push(Arc::downgrade(shared));
}

extern "C" fn flush_all() {
    let _ = std::panic::catch_unwind(|| {
        // In a forked child, a thread that no longer exists may hold the lock.
        let open = OPEN.try_lock().map(|open| open.clone()).unwrap_or_default();
        for shared in open.iter().filter_map(Weak::upgrade).filter(|shared| !shared.is_inherited()) {
            // `exit` may come from a signal handler that interrupted the owner, so never wait long for it.
            let visit = (0..1000).find_map(|_| {
                shared.core.try_visit().or_else(|| {
                    std::thread::yield_now();
                    None
                })
            });
            if let Some(mut core) = visit {
                super::finish(&mut core, shared.close_timeout, |core| core.engine.is_flushed());
                core.print_stats();
            }
        }
    });
}
