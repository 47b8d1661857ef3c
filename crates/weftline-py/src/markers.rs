//! The markers of `weftline.trace`.

use pyo3::prelude::*;
use pyo3::types::PyString;

/// A name with lone surrogates is still a name.
type Name<'a, 'py> = &'a Bound<'py, PyString>;

#[pyfunction]
pub fn mark(name: Name<'_, '_>) {
    weftline_trace::mark(&*name.to_string_lossy());
}

#[pyfunction]
pub fn push_range(name: Name<'_, '_>) -> u32 {
    weftline_trace::push_range(&*name.to_string_lossy())
}

#[pyfunction]
pub fn pop_range() -> Option<u32> {
    weftline_trace::pop_range()
}

#[pyfunction]
pub fn start_range(name: Name<'_, '_>) -> u64 {
    weftline_trace::start_range(&*name.to_string_lossy()).0
}

#[pyfunction]
pub fn stop_range(range_id: u64) {
    weftline_trace::stop_range(weftline_trace::RangeId(range_id));
}
