//! This process's open endpoints, and what a fork or an exit does to them.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use pyo3::prelude::*;
use weftline::{Progress, RawEndpoint, SharedEndpoint};

use crate::closable::locked;
use crate::starter::Starter;

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);
/// Held only with the GIL, so never across a fork.
static OPENED: Mutex<Vec<Weak<Opened>>> = Mutex::new(Vec::new());

#[pyfunction]
pub fn note_fork() {
    GENERATION.fetch_add(1, Relaxed);
    locked(&OPENED).clear();
}

#[pyfunction]
pub fn close_all(py: Python<'_>) -> PyResult<()> {
    let all = std::mem::take(&mut *locked(&OPENED));
    // The engine has logged any peer that failed.
    let closed = all.iter().filter_map(Weak::upgrade).try_for_each(|opened| opened.close(py).1);
    crate::log::finish_log(py);
    closed
}

pub struct Opened {
    pub endpoint: RawEndpoint,
    pub starter: Arc<Starter>,
    pub serial: u32,
    generation: u32,
}

impl Opened {
    /// Lists it for [`close_all`].
    pub fn new(endpoint: SharedEndpoint, progress: Progress) -> Arc<Self> {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let opened = Arc::new(Self {
            endpoint: RawEndpoint::new(endpoint),
            starter: Starter::new(progress),
            serial: SERIAL.fetch_add(1, Relaxed),
            generation: GENERATION.load(Relaxed),
        });
        let mut all = locked(&OPENED);
        all.retain(|opened| opened.strong_count() > 0);
        all.push(Arc::downgrade(&opened));
        opened
    }

    /// If a signal's handler raises meanwhile, what is left is given up, and that comes second.
    pub fn close(&self, py: Python<'_>) -> (weftline::Result<()>, PyResult<()>) {
        let mut interrupted = Ok(());
        let closed = py.detach(|| {
            if !self.is_inherited() {
                self.starter.stop();
            }
            self.endpoint.shared().close_unless(|| {
                interrupted = Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()));
                interrupted.is_err()
            })
        });
        (closed, interrupted)
    }

    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.generation != GENERATION.load(Relaxed)
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        // Dropping the endpoint would close it too, but with the GIL.
        Python::try_attach(|py| {
            if let Err(interruption) = self.close(py).1 {
                interruption.write_unraisable(py, None);
            }
        });
    }
}
