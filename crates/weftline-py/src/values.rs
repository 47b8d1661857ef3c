//! Plain values: addresses, peers and keys, and what is known of an arrival.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString, PyType};

use crate::errors::plain;

#[pyclass(frozen, eq, module = "weftline")]
#[derive(PartialEq)]
pub struct Address(pub weftline::Address);

#[pymethods]
impl Address {
    #[new]
    fn new(value: &Bound<'_, PyAny>) -> PyResult<Self> {
        let parsed = match (value.cast::<PyString>(), value.cast::<PyBytes>()) {
            (Ok(text), _) => text.to_cow()?.parse(),
            (_, Ok(bytes)) => weftline::Address::from_bytes(bytes.as_bytes()),
            _ => return Err(PyTypeError::new_err("an Address is made from its str() or its bytes()")),
        };
        parsed.map(Self).map_err(plain)
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.0.to_bytes())
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (Bound<'py, PyBytes>,)) {
        (py.get_type::<Self>(), (self.__bytes__(py),))
    }

    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        self.__bytes__(py).hash()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<weftline.Address {:?}>", self.0)
    }
}

#[pyclass(frozen, eq, hash, module = "weftline")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Peer {
    /// The serial of the endpoint that gave it out.
    pub endpoint: u32,
    pub peer: weftline::Peer,
}

#[pymethods]
impl Peer {
    fn __repr__(&self) -> String {
        format!("<weftline.Peer {}>", self.peer.index())
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(PyTypeError::new_err("a Peer means nothing to another endpoint: pickle its Address"))
    }
}

#[pyclass(frozen, eq, hash, module = "weftline")]
#[derive(PartialEq, Eq, Hash)]
pub struct Key(pub weftline::Key);

#[pymethods]
impl Key {
    #[new]
    pub fn new(value: u64) -> Self {
        Self(weftline::Key::from_bits(value))
    }

    fn __int__(&self) -> u64 {
        self.0.to_bits()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (u64,)) {
        (py.get_type::<Self>(), (self.__int__(),))
    }

    fn __repr__(&self) -> &'static str {
        "<weftline.Key>"
    }
}

#[pyclass(frozen, get_all, module = "weftline")]
pub struct Envelope {
    pub peer: Peer,
    pub tag: u64,
    pub data: Option<u64>,
    pub nbytes: usize,
}

#[pymethods]
impl Envelope {
    fn __repr__(&self) -> String {
        format!(
            "<weftline.Envelope of {} bytes with tag {} from {:?}>",
            self.nbytes, self.tag, self.peer.peer
        )
    }
}

#[pyclass(frozen, module = "weftline")]
pub struct Notification {
    #[pyo3(get)]
    pub peer: Peer,
    #[pyo3(get)]
    pub data: u64,
    #[pyo3(get)]
    pub offset: u64,
    #[pyo3(get)]
    pub nbytes: usize,
    pub key: u64,
}

#[pymethods]
impl Notification {
    #[getter]
    fn key(&self) -> Key {
        Key::new(self.key)
    }
}

#[pyclass(frozen, get_all, module = "weftline")]
pub struct Departure {
    pub peer: Peer,
    pub orderly: bool,
    pub reason: String,
}

#[pyclass(frozen, get_all, module = "weftline")]
pub struct PathChange {
    pub peer: Peer,
    pub link: &'static str,
    pub route: String,
    pub change: String,
    pub reason: String,
}

#[pymethods]
impl PathChange {
    fn __repr__(&self) -> String {
        format!(
            "<weftline.PathChange {} of {} {} to {:?}>",
            self.change, self.link, self.route, self.peer.peer
        )
    }
}
