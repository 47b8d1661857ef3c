//! What `weftline.aio` needs: operations to poll, and word of which are worth polling.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::endpoint::{Endpoint, Site};
use crate::pace::Answer;

type Call = Pin<Box<dyn Future<Output = Answer> + Send>>;

/// A call that starts when it is first polled.
#[pyclass(module = "weftline._native")]
pub struct Operation {
    /// Python's borrow flag guards it. The mutex only makes it `Sync`.
    call: Mutex<Option<Call>>,
    waker: Option<Waker>,
}

impl Operation {
    pub fn new(call: impl Future<Output = Answer> + Send + 'static) -> Self {
        Self { call: Mutex::new(Some(Box::pin(call))), waker: None }
    }
}

#[pymethods]
impl Operation {
    /// Its result in a tuple. If it has none yet, `bell` will give its `id()`.
    fn poll(mut this: PyRefMut<'_, Self>, bell: &Bell) -> PyResult<Option<(Py<PyAny>,)>> {
        let id = this.as_ptr().addr();
        let Self { call, waker } = &mut *this;
        let waker = waker.get_or_insert_with(|| Arc::new(Ringer(bell.rung.clone(), id)).into());
        let call = call.get_mut().unwrap_or_else(PoisonError::into_inner);
        match call.as_mut().map(|call| call.as_mut().poll(&mut Context::from_waker(waker))) {
            Some(Poll::Ready(result)) => {
                *call = None;
                Ok(Some((result?,)))
            }
            _ => Ok(None),
        }
    }

    /// Ends it, and frees its memory.
    fn cancel(&mut self) {
        self.call = Mutex::new(None);
    }
}

/// Wakers run on any thread, so they never take the GIL: they leave an id here.
struct Rung {
    ids: Mutex<Ids>,
    signal: OwnedFd,
}

#[derive(Default)]
struct Ids {
    due: Vec<usize>,
    /// The loop is about to take them, or has been signalled.
    alert: bool,
    signalled: bool,
}

struct Ringer(Arc<Rung>, usize);

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        let mut ids = self.0.ids.lock().unwrap_or_else(PoisonError::into_inner);
        ids.due.push(self.1);
        if !std::mem::replace(&mut ids.alert, true) {
            ids.signalled = rustix::io::write(&self.0.signal, &1u64.to_ne_bytes()).is_ok();
        }
    }
}

/// Joins one endpoint to one event loop.
#[pyclass(frozen, module = "weftline._native")]
pub struct Bell {
    rung: Arc<Rung>,
    site: Site,
}

#[pymethods]
impl Bell {
    #[new]
    fn new(endpoint: &Endpoint) -> PyResult<Self> {
        let signal =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(std::io::Error::from)?;
        Ok(Self { rung: Arc::new(Rung { ids: Mutex::default(), signal }), site: endpoint.site.clone() })
    }

    /// What the loop should watch for reading.
    fn descriptors(&self) -> PyResult<(RawFd, RawFd)> {
        let links = self.site.check(self.site.endpoint()?.descriptor())?;
        Ok((links.as_raw_fd(), self.rung.signal.as_raw_fd()))
    }

    /// Makes progress. Returns whether the loop may sleep, and the operations to poll.
    fn turn(&self) -> PyResult<(bool, Vec<usize>)> {
        let (endpoint, ids) =
            (self.site.endpoint()?, || self.rung.ids.lock().unwrap_or_else(PoisonError::into_inner));
        ids().alert = true;
        // The first try usually only reports what it has just done.
        let armed = endpoint.arm() || endpoint.arm();
        let mut ids = ids();
        if ids.signalled {
            rustix::io::read(&self.rung.signal, &mut [0; 8]).map_err(std::io::Error::from)?;
        }
        Ok((armed, std::mem::take(&mut *ids).due))
    }
}
