//! An operation that is under way, which any thread may poll, wait for or cancel.
//!
//! Polling reads a flag that the operation's waker sets, so it neither takes a lock nor moves bytes.

use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock, TryLockError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyGenericAlias, PyType};
use weftline::raw::{CANCEL_GRACE, INTERRUPT_GAP};
use weftline::{Error, Finished, Pending, Wait};

use crate::closable::locked;
use crate::errors::{exception_named, invalid, plain};
use crate::operation::Answer;
use crate::pace::duration;
use crate::site::Site;
use crate::starter::Submitted;

/// How long a wait for any of several makes the progress itself, before it sleeps.
const SPIN: Duration = Duration::from_micros(100);

/// Says that an operation is worth polling.
#[derive(Default)]
pub struct Signal {
    is_due: AtomicBool,
    /// The threads in [`wait_any`].
    sleepers: Mutex<Vec<Thread>>,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_due.store(true, SeqCst);
        locked(&self.sleepers).iter().for_each(Thread::unpark);
    }
}

/// Ends an operation now, and gives its output unless it was cancelled.
type Cancel<W> = fn(W) -> Option<<W as Future>::Output>;

/// How one kind of operation ends early.
pub struct Endings<W: Wait> {
    /// Some cannot be cancelled.
    cancel: Option<Cancel<W>>,
    /// Sees to it once its handle has been dropped.
    forsake: fn(W),
}

impl<W: Wait> Endings<W> {
    /// A receive lets go of its memory when it is dropped, and loses nothing.
    pub const RECEIVE: Self = Self { cancel: Some(|_| None), forsake: drop };
    pub const COLLECTIVE: Self = Self { cancel: None, forsake: drop };
}

fn cancel_pending(mut pending: Pending) -> Option<Finished> {
    pending.cancel();
    let finished = pending.wait_for(CANCEL_GRACE).unwrap_or_else(|| pending.abandon());
    Some(finished).filter(|finished| !matches!(finished.result, Err(Error::Cancelled)))
}

impl Endings<Pending> {
    /// Its buffer keeps its memory, so it goes on with no handle.
    pub const KEPT: Self = Self { cancel: Some(cancel_pending), forsake: Pending::detach };
    pub const LENT: Self = Self { cancel: Some(cancel_pending), forsake: |pending| drop(pending.abandon()) };
}

impl Endings<Submitted> {
    pub const PLANNED_PUT: Self =
        Self { cancel: Some(|it| cancel_pending(it.into_pending())), forsake: drop };
    pub const PLANNED_GET: Self =
        Self { forsake: |it| drop(it.into_pending().abandon()), ..Self::PLANNED_PUT };
}

/// Each call but `value` is made with the GIL let go, and returns whether the operation has ended.
trait Work: Send {
    fn wait_for(&mut self, timeout: Duration) -> bool;
    fn poll(&mut self, waker: &Waker) -> bool;
    fn cancel(&mut self) -> bool;
    /// `None` if it was cancelled.
    fn value(self: Box<Self>, py: Python<'_>, site: &Site) -> Option<Answer>;
}

struct Running<W: Wait, F> {
    future: Option<W>,
    output: Option<W::Output>,
    endings: Endings<W>,
    /// It may hold the operation's memory.
    value: Option<F>,
}

impl<W: Wait, F> Running<W, F> {
    fn advance(&mut self, step: impl FnOnce(&mut W) -> Option<W::Output>) -> bool {
        if let output @ Some(_) = self.future.as_mut().and_then(step) {
            (self.future, self.output) = (None, output);
        }
        self.future.is_none()
    }
}

impl<W, F, T> Work for Running<W, F>
where
    W: Wait<Output: Send> + Send,
    F: FnOnce(&Site, W::Output) -> PyResult<T> + Send,
    T: for<'py> IntoPyObject<'py>,
{
    fn wait_for(&mut self, timeout: Duration) -> bool {
        self.advance(|future| future.wait_for(timeout))
    }

    fn poll(&mut self, waker: &Waker) -> bool {
        self.advance(|future| match Pin::new(future).poll(&mut Context::from_waker(waker)) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        })
    }

    fn cancel(&mut self) -> bool {
        if let (false, Some(cancel)) = (self.wait_for(Duration::ZERO), self.endings.cancel) {
            self.output = self.future.take().and_then(cancel);
        }
        self.future.is_none()
    }

    fn value(mut self: Box<Self>, py: Python<'_>, site: &Site) -> Option<Answer> {
        Some(self.value.take()?(site, self.output.take()?).and_then(|value| value.into_py_any(py)))
    }
}

impl<W: Wait, F> Drop for Running<W, F> {
    fn drop(&mut self) {
        self.future.take().map(self.endings.forsake);
    }
}

#[pyclass(frozen, module = "weftline")]
pub struct Handle {
    signal: Arc<Signal>,
    /// Nobody who holds the GIL waits for this lock.
    work: Mutex<Option<Box<dyn Work>>>,
    /// `None` if it was cancelled.
    outcome: OnceLock<Option<Answer>>,
    site: Site,
}

impl Handle {
    /// `value` makes what `wait()` returns.
    pub fn new<W: Wait<Output: Send> + Send + 'static, T: for<'py> IntoPyObject<'py>>(
        site: &Site,
        future: W,
        endings: Endings<W>,
        value: impl FnOnce(&Site, W::Output) -> PyResult<T> + Send + 'static,
    ) -> Self {
        Self::watched(
            site,
            Signal { is_due: true.into(), ..Signal::default() }.into(),
            future,
            endings,
            value,
        )
    }

    /// One whose operation has succeeded, with nothing to tell.
    pub fn over(py: Python<'_>, site: &Site) -> Self {
        Self {
            signal: Arc::default(),
            work: Mutex::new(None),
            outcome: Some(Ok(py.None())).into(),
            site: site.clone(),
        }
    }

    /// As [`Handle::new`], for one that will raise this signal.
    pub fn watched<W: Wait<Output: Send> + Send + 'static, T: for<'py> IntoPyObject<'py>>(
        site: &Site,
        signal: Arc<Signal>,
        future: W,
        endings: Endings<W>,
        value: impl FnOnce(&Site, W::Output) -> PyResult<T> + Send + 'static,
    ) -> Self {
        let work = Box::new(Running { future: Some(future), output: None, endings, value: Some(value) });
        Self { signal, work: Mutex::new(Some(work)), outcome: OnceLock::new(), site: site.clone() }
    }

    /// Runs `step` with the GIL let go. If another thread has the operation, that happens only if it `may_wait`.
    fn advance(
        &self,
        py: Python<'_>,
        may_wait: bool,
        step: impl FnOnce(&mut dyn Work) -> bool + Send,
    ) -> bool {
        py.detach(|| {
            let mut work = match self.work.try_lock() {
                Ok(work) => work,
                Err(TryLockError::WouldBlock) if !may_wait => return,
                Err(_) => locked(&self.work),
            };
            if let Some(ended) = work.take_if(|work| step(&mut **work)) {
                let outcome = Python::attach(|py| ended.value(py, &self.site));
                self.outcome.get_or_init(|| outcome);
                self.signal.wake_by_ref();
            }
        });
        self.outcome.get().is_some()
    }

    fn finish(&self, py: Python<'_>, deadline: Option<Instant>) -> PyResult<()> {
        self.site.endpoint()?;
        while self.outcome.get().is_none() {
            let left = time_left(deadline);
            let has_ended = self.advance(py, true, |work| work.wait_for(left.min(INTERRUPT_GAP)));
            if has_ended {
                break;
            }
            // Waiting may have displaced the waker.
            self.signal.wake_by_ref();
            if left <= INTERRUPT_GAP {
                return Err(plain(Error::timed_out()));
            }
            py.check_signals()?;
        }
        Ok(())
    }

    fn result(&self, py: Python<'_>) -> Answer {
        match self.outcome.get().expect("it has ended") {
            Some(Ok(value)) => Ok(value.clone_ref(py)),
            Some(Err(error)) => Err(error.clone_ref(py)),
            None => Err(exception_named("CancelledError", &Error::Cancelled)),
        }
    }
}

fn deadline(timeout: Option<f64>) -> PyResult<Option<Instant>> {
    Ok(duration(timeout)?.and_then(|timeout| Instant::now().checked_add(timeout)))
}

fn time_left(deadline: Option<Instant>) -> Duration {
    deadline.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()))
}

#[pymethods]
impl Handle {
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Answer {
        self.finish(py, deadline(timeout)?).and_then(|()| self.result(py))
    }

    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        self.site.endpoint()?;
        let poll = |work: &mut dyn Work| {
            self.signal.is_due.store(false, SeqCst);
            work.poll(&self.signal.clone().into())
        };
        Ok(self.outcome.get().is_some() || (self.signal.is_due.load(SeqCst) && self.advance(py, false, poll)))
    }

    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        self.site.endpoint()?;
        self.advance(py, true, |work| work.cancel());
        Ok(matches!(self.outcome.get(), Some(None)))
    }

    #[classmethod]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        value: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyGenericAlias>> {
        PyGenericAlias::new(class.py(), class, value)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // The operation is the parent's, whose threads may have held its locks at the fork.
        if self.site.is_inherited() {
            std::mem::forget(self.work.get_mut().map(Option::take));
        }
    }
}

fn collect<'py>(handles: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, Handle>>> {
    handles.try_iter()?.map(|handle| Ok(handle?.cast_into()?)).collect()
}

/// Waits until one of the handles is worth polling.
fn sleep(handles: &[&Handle], timeout: Duration) {
    let (start, this) = (Instant::now(), std::thread::current());
    let is_due = || handles.iter().any(|handle| handle.signal.is_due.load(SeqCst));
    while !is_due() && start.elapsed() < SPIN.min(timeout) {
        handles[0].site.raw().progress();
    }
    handles.iter().for_each(|handle| locked(&handle.signal.sleepers).push(this.clone()));
    if !is_due() {
        std::thread::park_timeout(timeout.saturating_sub(start.elapsed()));
    }
    handles
        .iter()
        .for_each(|handle| locked(&handle.signal.sleepers).retain(|thread| thread.id() != this.id()));
}

#[pyfunction]
#[pyo3(signature = (handles, timeout=None))]
pub fn wait_any<'py>(handles: &Bound<'py, PyAny>, timeout: Option<f64>) -> PyResult<Bound<'py, Handle>> {
    let (py, deadline, handles) = (handles.py(), deadline(timeout)?, collect(handles)?);
    if handles.is_empty() {
        return Err(invalid("there is no handle to wait for"));
    }
    let plain_handles = Vec::from_iter(handles.iter().map(Bound::get));
    loop {
        let left = time_left(deadline);
        for handle in &handles {
            if handle.get().done(py)? {
                return Ok(handle.clone());
            }
        }
        if left.is_zero() {
            return Err(plain(Error::timed_out()));
        }
        py.detach(|| sleep(&plain_handles, left.min(INTERRUPT_GAP)));
        py.check_signals()?;
    }
}

#[pyfunction]
#[pyo3(signature = (handles, timeout=None))]
pub fn wait_all(handles: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<Vec<Py<PyAny>>> {
    let (py, deadline, handles) = (handles.py(), deadline(timeout)?, collect(handles)?);
    handles.iter().try_for_each(|handle| handle.get().finish(py, deadline))?;
    handles.iter().map(|handle| handle.get().result(py)).collect()
}

/// The value of a send, a put or a get.
pub fn nothing(site: &Site, finished: Finished) -> PyResult<Option<()>> {
    site.check(finished.result).map(|_| None)
}
