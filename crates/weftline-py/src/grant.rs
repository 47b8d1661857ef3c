//! Grants: keys for one request, which can be taken back.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::plan::one_or_many;
use crate::region::{Region, rights_of};
use crate::site::Site;
use crate::values::Key;

#[pyclass(frozen, module = "weftline")]
pub struct Grant {
    grant: weftline::Grant,
    /// It keeps them open.
    _regions: Vec<Py<Region>>,
}

impl Grant {
    pub fn new(site: &Site, regions: &Bound<'_, PyAny>, rights: &str) -> PyResult<Self> {
        let regions = one_or_many(regions, |region| Ok(region.cast::<Region>()?.clone().unbind()))?;
        let keys = Vec::from_iter(regions.iter().map(|region| region.get().key));
        Ok(Self { grant: site.check(site.endpoint()?.grant(&keys, rights_of(rights)?))?, _regions: regions })
    }
}

#[pymethods]
impl Grant {
    #[getter]
    fn keys<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.grant.keys().iter().copied().map(Key))
    }

    #[getter]
    fn key(&self) -> Key {
        Key(self.grant.keys()[0])
    }

    fn revoke(&self, py: Python<'_>) {
        py.detach(|| self.grant.revoke());
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyTuple>) {
        self.revoke(exception.py());
    }
}
