//! Joining a group, perhaps through a store that is a Python object.

use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use weftline::group::{self, Store};

use crate::endpoint::Endpoint;
use crate::errors::plain;
use crate::group::Ranks;
use crate::pace::duration;
use crate::raised::Raised;

struct PythonStore(Py<PyAny>, Raised);

impl Store for PythonStore {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        let set = self.1.catch(|py| self.0.call_method1(py, "set", (key, PyBytes::new(py, value))).map(drop));
        set.ok_or(io::ErrorKind::Other.into())
    }

    fn get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.1
            .catch(|py| self.0.call_method1(py, "get", (key,))?.extract(py))
            .ok_or(io::ErrorKind::Other.into())
    }
}

#[pyclass(module = "weftline._native")]
pub struct Meeting {
    /// Python's borrow flag guards it. The mutex only makes it `Sync`.
    meeting: Mutex<group::Meeting>,
    raised: Raised,
}

impl Meeting {
    fn with<T: Send>(
        &mut self,
        py: Python<'_>,
        work: impl FnOnce(&mut group::Meeting) -> weftline::Result<T> + Send,
    ) -> PyResult<T> {
        let meeting = self.meeting.get_mut().unwrap_or_else(PoisonError::into_inner);
        self.raised.check(py.detach(|| work(meeting)))
    }
}

#[pymethods]
impl Meeting {
    #[new]
    fn new(
        place: Option<(usize, usize)>,
        at: Option<&str>,
        store: Option<Py<PyAny>>,
        job: Option<String>,
        key: Option<&[u8]>,
        timeout: Option<f64>,
    ) -> PyResult<Self> {
        let meeting =
            place.map_or_else(group::Meeting::from_env, |(rank, size)| group::Meeting::new(rank, size));
        let (raised, timeout) = (Raised::default(), duration(timeout)?.unwrap_or(Duration::MAX));
        let watcher = raised.clone();
        let mut meeting = meeting.map_err(plain)?.timeout(timeout).unless(move || watcher.is_interrupted());
        if let Some(store) = store {
            meeting = meeting.in_store(PythonStore(store, raised.clone()));
        } else if let Some(at) = at {
            meeting = meeting.at(at.into());
        }
        if let Some(job) = job {
            meeting = meeting.job(job);
        }
        if let Some(key) = key {
            meeting = meeting.key(key);
        }
        Ok(Self { meeting: meeting.into(), raised })
    }

    fn join(&mut self, py: Python<'_>, endpoint: &Endpoint, again: bool) -> PyResult<Ranks> {
        let shared = endpoint.site.endpoint()?;
        let group =
            self.with(py, |meeting| if again { meeting.rejoin(shared) } else { meeting.join(shared) })?;
        Ok(Ranks { group, site: endpoint.site.clone() })
    }

    fn admit(&mut self, py: Python<'_>, ranks: &Ranks) -> PyResult<Option<Ranks>> {
        ranks.site.endpoint()?;
        Ok(self.with(py, |meeting| ranks.group.admit(meeting))?.map(|group| ranks.beside(group)))
    }
}
