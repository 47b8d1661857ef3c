//! A group's operation that is under way, for which any thread may wait.

use std::sync::{Mutex, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use weftline::group::{self, Group};
use weftline::raw::INTERRUPT_GAP;
use weftline::{Error, Pending, Wait};

use crate::errors::plain;
use crate::memory::Memory;
use crate::pace::duration;
use crate::site::Site;

/// A send or a receive, which lets go of its memory before that is freed.
pub struct Transfer {
    pub pending: Option<Pending>,
    pub group: Group,
    pub memory: Memory,
}

impl Drop for Transfer {
    fn drop(&mut self) {
        drop(self.pending.take().map(Pending::abandon));
    }
}

pub enum Work {
    Collective(group::Handle<Vec<Memory>>),
    Transfer(Transfer),
    /// With the rank that a receive has heard from.
    Over(PyResult<Option<usize>>),
}

#[pyclass(frozen, module = "weftline")]
pub struct Handle {
    work: Mutex<Work>,
    site: Site,
}

impl Handle {
    pub fn new(work: Work, site: &Site) -> Self {
        Self { work: work.into(), site: site.clone() }
    }

    /// Returns whether it is over. The GIL is not held, and is taken only for an error.
    fn advance(&self, work: &mut Work, timeout: Duration) -> bool {
        let outcome = match work {
            Work::Collective(handle) => handle.wait_for(timeout).map(|outcome| outcome.map(|_| None)),
            Work::Transfer(Transfer { pending, group, .. }) => {
                let finished = pending.as_mut().and_then(|pending| pending.wait_for(timeout));
                finished.map(|it| it.result.map(|envelope| group.rank_of(envelope?.peer)))
            }
            Work::Over(_) => return true,
        };
        outcome.map(|outcome| *work = Work::Over(self.site.check(outcome))).is_some()
    }
}

#[pymethods]
impl Handle {
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<usize>> {
        self.site.endpoint()?;
        let deadline = duration(timeout)?.and_then(|timeout| Instant::now().checked_add(timeout));
        let work = || self.work.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            let left = deadline.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
            if py.detach(|| self.advance(&mut work(), left.min(INTERRUPT_GAP))) {
                break;
            } else if left <= INTERRUPT_GAP {
                return Err(plain(Error::TimedOut));
            }
            py.check_signals()?;
        }
        // Once it is over, nobody holds the lock while waiting for the GIL.
        match &*work() {
            Work::Over(Err(error)) => Err(error.clone_ref(py)),
            Work::Over(Ok(source)) => Ok(*source),
            _ => unreachable!("it is over"),
        }
    }

    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        self.site.endpoint()?;
        Ok(py.detach(|| match self.work.try_lock() {
            Ok(mut work) => self.advance(&mut work, Duration::ZERO),
            Err(TryLockError::Poisoned(work)) => self.advance(&mut work.into_inner(), Duration::ZERO),
            Err(TryLockError::WouldBlock) => false,
        }))
    }
}
