//! Reads a NumPy array's own header. With cold caches, the buffer protocol takes 4 µs to describe one.

use std::ffi::{c_char, c_int, c_long};

use pyo3::ffi::{PyObject, PyTypeObject};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

/// The start of `PyArrayObject`, and of `PyArray_Descr`. Both are the same in NumPy 1 and 2.
#[repr(C)]
struct Array {
    object: PyObject,
    data: *const c_long,
    dimensions: c_int,
    shape: *const usize,
    strides: *const isize,
    base: *const PyObject,
    element: *const Element,
}

#[repr(C)]
struct Element {
    object: PyObject,
    class: *const PyTypeObject,
    kind: c_char,
    code: u8,
    byte_order: u8,
}

fn is_array(object: &Bound<'_, PyAny>) -> bool {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let (py, class) = (object.py(), object.get_type());
    if let Some(known) = CLASS.get(py) {
        return class.is(known);
    }
    // NumPy is not ours to import, and a class that merely has its name must not pass.
    let known =
        py.import("sys").and_then(|sys| sys.getattr("modules")?.get_item("numpy")?.getattr("ndarray"));
    known.is_ok_and(|known| known.is(&class)) && CLASS.get_or_init(py, || class.clone().unbind()).is(&class)
}

/// The numbers of a flat, dense array of NumPy's usual integers.
///
/// # Safety
/// Nothing changes the array while they are in use.
pub unsafe fn integers<'a>(object: &'a Bound<'_, PyAny>) -> Option<&'a [c_long]> {
    // SAFETY: it has that type, whose pointers are valid for as many dimensions as it has.
    unsafe {
        let array = &*is_array(object).then(|| object.as_ptr().cast::<Array>())?;
        let Element { code, byte_order, .. } = *array.element;
        let is_flat = array.dimensions == 1 && *array.strides == size_of::<c_long>() as isize;
        (is_flat && (code, byte_order) == (b'l', b'=') && array.data.is_aligned() && !array.data.is_null())
            .then(|| std::slice::from_raw_parts(array.data, *array.shape))
    }
}
