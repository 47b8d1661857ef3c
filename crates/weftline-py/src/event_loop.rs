//! What `weftline.aio` needs: a way to poll operations, and word of which are worth polling.

use std::sync::{Arc, Mutex};
use std::task::Wake;

use pyo3::prelude::*;
use weftline_sys::descriptor::{AsFd, AsRawFd, OwnedFd, RawFd};
use weftline_sys::event::Event;
use weftline_sys::poll::{is_readable, wait_readable};

use crate::closable::locked;
use crate::endpoint::Endpoint;
use crate::operation::Operation;
use crate::site::Site;

/// Wakers run on any thread, so they never take the GIL: they leave an id here.
struct Rung {
    ids: Mutex<Ids>,
    signal: Event,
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
        let mut ids = locked(&self.0.ids);
        ids.due.push(self.1);
        if !std::mem::replace(&mut ids.alert, true) {
            self.0.signal.raise();
            ids.signalled = true;
        }
    }
}

/// Joins one endpoint to one event loop.
#[pyclass(frozen, weakref, module = "weftline._native")]
pub struct Bell {
    rung: Arc<Rung>,
    site: Site,
}

#[pymethods]
impl Bell {
    #[new]
    fn new(endpoint: &Endpoint) -> PyResult<Self> {
        let signal = Event::new()?;
        Ok(Self { rung: Arc::new(Rung { ids: Mutex::default(), signal }), site: endpoint.site.clone() })
    }

    /// What the loop should watch for reading.
    fn descriptors(&self) -> PyResult<(RawFd, RawFd)> {
        let links = self.site.check(self.site.endpoint()?.descriptor())?;
        Ok((links.as_fd().as_raw_fd(), self.rung.signal.as_fd().as_raw_fd()))
    }

    /// The same for a loop that cannot watch them, and has a thread wait.
    fn watch(&self) -> PyResult<Watch> {
        let links = self.site.check(self.site.endpoint()?.descriptor())?.as_fd().try_clone_to_owned()?;
        Ok(Watch { links, rung: self.rung.clone(), stop: Event::new()? })
    }

    /// The operation's result in a tuple. If it has none yet, a later `turn` will give its `id()`.
    fn poll(&self, mut operation: PyRefMut<'_, Operation>) -> PyResult<Option<(Py<PyAny>,)>> {
        let id = operation.as_ptr().addr();
        operation.poll(|| Arc::new(Ringer(self.rung.clone(), id)).into())
    }

    /// Makes progress. Returns whether the loop may sleep, and the operations to poll.
    fn turn(&self) -> PyResult<(bool, Vec<usize>)> {
        let (endpoint, ids) = (self.site.endpoint()?, || locked(&self.rung.ids));
        ids().alert = true;
        // The first try usually only reports what it has just done.
        let armed = endpoint.arm() || endpoint.arm();
        let mut ids = ids();
        if ids.signalled {
            self.rung.signal.clear();
        }
        Ok((armed, std::mem::take(&mut *ids).due))
    }
}

/// A bell's descriptors. It does not keep the endpoint open.
#[pyclass(frozen, module = "weftline._native")]
pub struct Watch {
    links: OwnedFd,
    rung: Arc<Rung>,
    stop: Event,
}

#[pymethods]
impl Watch {
    /// Sleeps until the loop should take a turn. Returns `False` once it has been stopped.
    fn wait(&self, py: Python<'_>) -> PyResult<bool> {
        py.detach(|| wait_readable([self.links.as_fd(), self.rung.signal.as_fd(), self.stop.as_fd()], None))?;
        Ok(!is_readable(&self.stop))
    }

    fn stop(&self) {
        self.stop.raise();
    }
}
