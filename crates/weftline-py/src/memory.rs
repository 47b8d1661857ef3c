//! The bytes of a Python object, by whichever protocol it offers.

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use pyo3::{ffi, intern};
use weftline::device::{DeviceSlice, DeviceSliceMut, Stream};
use weftline::raw::{Bytes, Foreign, Location};
use weftline::{Buffer, SharedEndpoint};

use crate::dlpack;
use crate::errors::invalid;
use crate::shape::{contiguous_len, not_contiguous};

/// The most that a message or a body may make us allocate, unless the caller says otherwise.
pub const MAX_LEN: usize = 1 << 30;

/// Contiguous bytes that stay where they are until this is dropped.
pub struct Memory {
    pub bytes: Bytes,
    /// If they are on a GPU, the stream whose work comes first.
    pub gpu: Option<Stream>,
    pub writable: bool,
    #[expect(dead_code, reason = "it keeps the bytes")]
    owner: Owner,
}

#[expect(dead_code, reason = "either keeps the bytes")]
enum Owner {
    View(View),
    Object(Py<PyAny>),
}

// SAFETY: the owner keeps the bytes for any thread, and takes the GIL to let go of them.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

struct View(ffi::Py_buffer);

impl View {
    #[inline(always)]
    fn of(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Self> {
        let mut view = MaybeUninit::uninit();
        // SAFETY: the GIL is held, and success fills the view.
        unsafe {
            if ffi::PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), flags) != 0 {
                return Err(PyErr::fetch(object.py()));
            }
            // This comes before the view moves, since its shape may point into it.
            let contiguous = ffi::PyBuffer_IsContiguous(view.as_ptr(), b'C' as _) != 0;
            let view = Self(view.assume_init());
            if contiguous { Ok(view) } else { Err(not_contiguous()) }
        }
    }

    /// Whether its format has Python objects, outside the `:names:` of fields.
    fn holds_objects(&self) -> bool {
        // SAFETY: a format is a C string that lasts as long as its view.
        let format = (!self.0.format.is_null()).then(|| unsafe { CStr::from_ptr(self.0.format) }.to_bytes());
        format.unwrap_or_default().split(|&byte| byte == b':').step_by(2).any(|codes| codes.contains(&b'O'))
    }
}

impl Drop for View {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the view is live, and the protocol allows releasing a copy.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut self.0) });
    }
}

impl Memory {
    /// To be read.
    #[inline(always)]
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            let (bytes, owner) = (bytes.as_bytes(), Owner::Object(object.clone().unbind()));
            return Ok(Self {
                bytes: Bytes::new(bytes.as_ptr(), bytes.len()),
                gpu: None,
                writable: false,
                owner,
            });
        }
        // SAFETY: the GIL is held.
        if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
            return Self::of_tensor(object)?.ok_or_else(|| no_protocol(object));
        }
        match View::of(object, ffi::PyBUF_RECORDS_RO) {
            Ok(view) if view.holds_objects() => {
                Err(invalid("an array of Python objects has no bytes to move"))
            }
            Ok(view) => Ok(Self::of_view(view)),
            Err(refusal) => Self::despite(object, refusal),
        }
    }

    /// Host memory by its address and length, with whatever keeps it. Asking a tensor for those is ten times as quick as
    /// DLPack.
    pub fn at((start, len, owner): (usize, usize, Py<PyAny>)) -> Self {
        let bytes = Bytes::new(std::ptr::with_exposed_provenance(start), len);
        Self { bytes, gpu: None, writable: true, owner: Owner::Object(owner) }
    }

    /// To be written.
    #[inline(always)]
    pub fn writable(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let memory = Self::of(object)?;
        if memory.writable {
            Ok(memory)
        } else {
            Err(invalid("the buffer is read-only, and would be written"))
        }
    }

    #[inline(always)]
    fn of_view(view: View) -> Self {
        let (bytes, writable) = (Bytes::new(view.0.buf.cast(), view.0.len as usize), view.0.readonly == 0);
        Self { bytes, gpu: None, writable, owner: Owner::View(view) }
    }

    /// CuPy has the buffer protocol and refuses it. NumPy does so for types that have no format code,
    /// such as dates and bfloat16.
    #[cold]
    fn despite(object: &Bound<'_, PyAny>, refusal: PyErr) -> PyResult<Self> {
        let py = object.py();
        if !object.hasattr("__array_interface__")? {
            let declined =
                refusal.is_instance_of::<PyTypeError>(py) || refusal.is_instance_of::<PyBufferError>(py);
            return if declined { Self::of_tensor(object)?.ok_or(refusal) } else { Err(refusal) };
        }
        match object.getattr("dtype").and_then(|dtype| dtype.getattr("hasobject")?.is_truthy()) {
            Ok(false) => View::of(object, ffi::PyBUF_STRIDES).map(Self::of_view),
            _ => Err(refusal),
        }
    }

    /// DLPack comes first, since only through it does PyTorch order us after its current stream.
    fn of_tensor(object: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let py = object.py();
        if object.hasattr(intern!(py, "__dlpack__"))? {
            let dlpack::Imported { bytes, gpu, writable, capsule } = dlpack::import(object)?;
            return Ok(Some(Self { bytes, gpu, writable, owner: Owner::Object(capsule) }));
        }
        let interface = object.getattr_opt(intern!(py, "__cuda_array_interface__"))?;
        interface.map(|interface| Self::of_cuda_array(object, interface.cast()?)).transpose()
    }

    fn of_cuda_array(object: &Bound<'_, PyAny>, interface: &Bound<'_, PyDict>) -> PyResult<Self> {
        let optional = |name| PyResult::Ok(interface.get_item(name)?.filter(|value| !value.is_none()));
        let required = |name| {
            optional(name)?.ok_or_else(|| invalid(format!("__cuda_array_interface__ has no {name:?}")))
        };
        if optional("mask")?.is_some() {
            return Err(invalid("a masked GPU array cannot be moved"));
        }
        let kind: String = required("typestr")?.extract()?;
        let digits = kind.get(2..).and_then(|size| size.split('[').next()?.parse::<i64>().ok());
        let item = digits.and_then(|size| size.checked_mul(if kind.contains('U') { 4 } else { 1 }));
        let item = item.ok_or_else(|| invalid(format!("the type {kind:?} has no size")))?;
        let strides: Option<Vec<i64>> = optional("strides")?.map(|strides| strides.extract()).transpose()?;
        let len = contiguous_len(&required("shape")?.extract::<Vec<i64>>()?, strides.as_deref(), item, 1)?;
        let (start, read_only): (usize, bool) = required("data")?.extract()?;
        let stream = match optional("stream")?.map(|stream| stream.extract::<usize>()).transpose()? {
            // 1 is the protocol's name for it. An array that names none may still be busy there.
            None | Some(0 | 1) => Stream::DEFAULT,
            // SAFETY: the protocol has the array keep its stream alive.
            Some(handle) => unsafe { Stream::from_raw(handle as *mut _) },
        };
        let (bytes, owner) = (Bytes::new(start as *const u8, len), Owner::Object(object.clone().unbind()));
        Ok(Self { bytes, gpu: Some(stream), writable: !read_only, owner })
    }

    pub fn len(&self) -> usize {
        self.bytes.len
    }

    pub fn location(&self) -> Location {
        if self.gpu.is_some() { Location::Device } else { Location::Host }
    }

    /// # Safety
    /// The operation that takes the buffer has let go of it before this is dropped.
    #[inline(always)]
    pub unsafe fn lend(&self, endpoint: &SharedEndpoint) -> Buffer {
        // SAFETY: as the caller says. The program is told not to touch the bytes meanwhile.
        unsafe { Foreign::new(endpoint, self.bytes, self.location(), self.gpu) }.into()
    }

    /// For bytes that the processor must reach: `what` they are.
    pub fn on_host(self, what: &str) -> PyResult<Self> {
        if self.gpu.is_some() { Err(invalid(format!("{what} cannot be in GPU memory"))) } else { Ok(self) }
    }

    /// Its bytes from `offset`, which are on a GPU. They wait for no stream.
    pub fn device_slice(&self, offset: usize) -> DeviceSlice<'_> {
        let (start, len) = (self.bytes.start.wrapping_add(offset), self.len() - offset);
        // SAFETY: the owner keeps them, and the program is told not to touch them meanwhile.
        unsafe { DeviceSlice::from_raw(start, len) }
    }

    pub fn device_room(&mut self) -> DeviceSliceMut<'_> {
        assert!(self.writable);
        // SAFETY: as in `device_slice`.
        unsafe { DeviceSliceMut::from_raw(self.bytes.start, self.len()) }
    }

    /// As with a socket, it is for the program not to change the bytes during a call.
    pub fn as_slice(&self) -> &[u8] {
        assert!(self.gpu.is_none());
        let Bytes { start, len } = self.bytes;
        // SAFETY: the owner keeps them, on the host. An empty buffer may have no address.
        if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
    }

    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        assert!(self.gpu.is_none() && self.writable);
        let Bytes { start, len } = self.bytes;
        // SAFETY: as in `as_slice`.
        if len == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(start, len) } }
    }

    /// Zeros, in a `bytes` that may be filled until Python is given it.
    pub fn fresh(len: usize) -> PyResult<(Self, Py<PyAny>)> {
        Python::attach(|py| {
            // Unlike `PyBytes::new_with`, this leaves the zeroing to the kernel.
            let bytes = py.get_type::<PyBytes>().call1((len,))?;
            Ok((Self { writable: true, ..Self::of(&bytes)? }, bytes.unbind()))
        })
    }
}

/// As [`PyBytes::new`], which panics if there is no memory.
pub fn bytes_object(bytes: &[u8]) -> PyResult<Py<PyBytes>> {
    Python::attach(|py| {
        // SAFETY: the GIL is held, and it returns a new `bytes` or else null with an exception set.
        unsafe {
            let copy = ffi::PyBytes_FromStringAndSize(bytes.as_ptr().cast(), bytes.len() as ffi::Py_ssize_t);
            Ok(Bound::from_owned_ptr_or_err(py, copy)?.cast_into_unchecked().unbind())
        }
    })
}

#[cold]
fn no_protocol(object: &Bound<'_, PyAny>) -> PyErr {
    PyTypeError::new_err(format!(
        "{} has no buffer protocol, __dlpack__ or __cuda_array_interface__",
        object.get_type().name().map_or_else(|_| "the object".into(), |name| name.to_string())
    ))
}
