//! Grants: keys for one request, which can be taken back.

use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::{PyIterator, PyTuple, PyType};

use crate::parts::one_or_many;
use crate::region::{Region, rights_of};
use crate::site::Site;
use crate::values::Key;

/// Keys side by side, which a transfer reads far sooner than a list of objects.
#[pyclass(frozen, eq, sequence, module = "weftline")]
#[derive(PartialEq)]
pub struct Keys(pub Box<[weftline::Key]>);

#[pymethods]
impl Keys {
    #[new]
    fn new(values: Vec<u64>) -> Self {
        Self(values.into_iter().map(weftline::Key::from_bits).collect())
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn __getitem__(&self, index: isize) -> PyResult<Key> {
        let place = if index < 0 { self.0.len().wrapping_add_signed(index) } else { index as usize };
        self.0.get(place).copied().map(Key).ok_or_else(|| PyIndexError::new_err("there is no such key"))
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        PyTuple::new(py, self.0.iter().copied().map(Key))?.try_iter()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (Vec<u64>,)) {
        (py.get_type::<Self>(), (self.0.iter().map(|key| key.to_bits()).collect(),))
    }

    fn __repr__(&self) -> String {
        format!("<weftline.Keys, {} of them>", self.0.len())
    }
}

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
    fn keys(&self) -> Keys {
        Keys(self.grant.keys().into())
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
