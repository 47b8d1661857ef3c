//! Running a call: to its end with the GIL released, or bit by bit under asyncio.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use weftline::raw::{CANCEL_GRACE, INTERRUPT_GAP};
use weftline::{Error, Finished, Pending, Wait};

use crate::errors::{invalid, plain};
use crate::opened::Opened;
use crate::operation::{Answer, Operation};

/// Starting an operation may copy all its bytes. Past this many, other threads run meanwhile.
pub const LONG_BYTES: usize = 64 << 10;

/// How one call waits.
#[derive(Clone, Copy)]
pub enum Pace {
    /// It blocks, perhaps until a deadline.
    Blocking(Option<Instant>),
    /// It is a future, which asyncio times out by cancelling it.
    Deferred,
}

pub fn duration(seconds: Option<f64>) -> PyResult<Option<Duration>> {
    match seconds {
        Some(seconds) if seconds.is_nan() || seconds < 0.0 => {
            Err(invalid(format!("a timeout is None or seconds from 0 up, not {seconds}")))
        }
        _ => Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())),
    }
}

/// Runs `start`, which handles `len` bytes and does not wait.
#[inline(always)]
pub fn starting<R: Send>(len: usize, start: impl FnOnce() -> R + Send) -> R {
    if len > LONG_BYTES { Python::attach(|py| py.detach(start)) } else { start() }
}

impl Pace {
    #[inline(always)]
    pub fn blocking(timeout: Option<f64>) -> PyResult<Self> {
        Ok(Self::Blocking(duration(timeout)?.and_then(|timeout| Instant::now().checked_add(timeout))))
    }

    /// The same way of waiting, with no deadline.
    pub fn untimed(self) -> Self {
        if let Self::Deferred = self { self } else { Self::Blocking(None) }
    }

    /// The call's result, or the [`Operation`] that will give it.
    #[inline(always)]
    pub fn run<T: for<'py> IntoPyObject<'py>>(
        self,
        py: Python<'_>,
        call: impl Future<Output = PyResult<T>> + Send + 'static,
    ) -> Answer {
        if let Self::Deferred = self {
            let call = async { call.await.and_then(|value| Python::attach(|py| value.into_py_any(py))) };
            return Operation::new(call).into_py_any(py);
        }
        match pin!(call).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => result?.into_py_any(py),
            Poll::Pending => unreachable!("a blocking call waits within its poll"),
        }
    }

    /// Waits for `subject`, by whichever of the two ways suits. `None` is a timeout.
    #[inline(always)]
    pub async fn either<S: Send, T: Send>(
        self,
        subject: &mut S,
        wait_for: impl Fn(&mut S, Duration) -> Option<T> + Sync,
        poll: impl Fn(&mut S, &mut Context<'_>) -> Poll<T>,
    ) -> PyResult<Option<T>> {
        let Self::Blocking(deadline) = self else {
            return Ok(Some(poll_fn(move |context| poll(subject, context)).await));
        };
        Python::attach(|py| {
            loop {
                let left =
                    deadline.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
                match py.detach(|| wait_for(subject, left.min(INTERRUPT_GAP))) {
                    None if left > INTERRUPT_GAP => py.check_signals()?,
                    outcome => return Ok(outcome),
                }
            }
        })
    }

    #[inline(always)]
    async fn within<W: Wait<Output: Send> + Send>(self, future: &mut W) -> PyResult<Option<W::Output>> {
        self.either(future, W::wait_for, |future, context| Pin::new(future).poll(context)).await
    }

    /// Waits for a future that leaves its memory alone once it is dropped.
    #[inline(always)]
    pub async fn wait<W: Wait<Output: Send> + Send>(self, mut future: W) -> PyResult<W::Output> {
        self.within(&mut future).await?.ok_or_else(|| plain(Error::timed_out()))
    }

    /// Waits for a send, a reply or an access. However this ends, that has let go of its memory.
    #[inline(always)]
    pub async fn finish(self, opened: &Opened, pending: Pending) -> PyResult<Finished> {
        if pending.is_over() {
            return Ok(pending.wait());
        }
        let mut loan = Loan(Some(pending), opened);
        let pending = loan.0.as_mut().expect("it was just set");
        let finished = match self.within(pending).await? {
            Some(finished) => finished,
            None => {
                pending.cancel();
                let finished = Python::attach(|py| py.detach(|| pending.wait_for(CANCEL_GRACE)));
                let in_time = |finished: &Finished| !matches!(finished.result, Err(Error::Cancelled));
                finished.filter(in_time).ok_or_else(|| plain(Error::timed_out()))?
            }
        };
        loan.0 = None;
        Ok(finished)
    }
}

/// Merely dropped, such an operation would go on until the peer had agreed to cancel it.
struct Loan<'a>(Option<Pending>, &'a Opened);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        if let Some(pending) = self.0.take().filter(|_| !self.1.is_inherited()) {
            drop(pending.abandon());
        }
    }
}
