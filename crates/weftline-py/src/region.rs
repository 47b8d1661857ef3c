//! Regions: memory of ours that peers may read, write and run atomics on.

use std::ffi::c_int;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use weftline::Rights;
use weftline::raw::Registration;

use crate::closable::Closable;
use crate::errors::invalid;
use crate::memory::Memory;
use crate::site::Site;
use crate::values::Key;

#[pyclass(frozen, module = "weftline")]
pub struct Region {
    pub key: weftline::Key,
    #[pyo3(get)]
    nbytes: usize,
    storage: Storage,
    site: Site,
}

enum Storage {
    /// With what keeps a tensor's storage from freeing it.
    Registered(Closable<(Memory, Py<PyAny>)>),
    /// It stays mapped after `close()`, since arrays over it may still be in use.
    Allocated { start: usize, _region: Closable<weftline::Region> },
}

pub fn rights_of(letters: &str) -> PyResult<Rights> {
    letters.trim().chars().try_fold(Rights::NONE, |rights, letter| match letter.to_ascii_lowercase() {
        'r' => Ok(rights | Rights::READ),
        'w' => Ok(rights | Rights::WRITE),
        'a' => Ok(rights | Rights::ATOMIC),
        _ => Err(invalid(format!(
            "rights are of the letters r (read), w (write) and a (atomics), not {letters:?}"
        ))),
    })
}

impl Region {
    pub fn register(site: &Site, buffer: &Bound<'_, PyAny>, rights: &str) -> PyResult<Self> {
        let (endpoint, mut registration) = (site.endpoint()?, Registration::new(rights_of(rights)?));
        let only_read = registration.rights | Rights::READ == Rights::READ;
        let memory = if only_read { Memory::of(buffer) } else { Memory::writable(buffer) }?;
        let hold = buffer.py().import("weftline._torch")?.call_method1("hold", (buffer,))?.unbind();
        (registration.location, registration.is_writable) = (memory.location(), memory.writable);
        let lent = &memory;
        // SAFETY: the region keeps the memory until it has revoked the key.
        let key =
            site.check(buffer.py().detach(|| unsafe { endpoint.register_raw(lent.bytes, registration) }))?;
        Ok(Self {
            key,
            nbytes: memory.len(),
            storage: Storage::Registered(Closable::new((memory, hold))),
            site: site.clone(),
        })
    }

    pub fn allocate(py: Python<'_>, site: &Site, nbytes: usize, rights: &str) -> PyResult<Self> {
        let (endpoint, rights) = (site.endpoint()?, rights_of(rights)?);
        let region = site.check(py.detach(|| endpoint.allocate(nbytes, rights)))?;
        let (key, start) = (region.key(), region.as_ptr().expose_provenance());
        Ok(Self {
            key,
            nbytes,
            storage: Storage::Allocated { start, _region: Closable::new(region) },
            site: site.clone(),
        })
    }
}

#[pymethods]
impl Region {
    #[getter]
    fn key(&self) -> Key {
        Key(self.key)
    }

    fn close(&self) {
        if !self.site.is_inherited() {
            self.site.shared().revoke(self.key);
        }
        if let Storage::Registered(memory) = &self.storage {
            drop(memory.take());
        }
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close();
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let Self { storage: Storage::Allocated { start, .. }, nbytes, .. } = *this.get() else {
            return Err(PyBufferError::new_err(
                "only an allocated region is a buffer: use what was registered",
            ));
        };
        // SAFETY: the view holds the region, which keeps the bytes mapped.
        match unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), start as *mut _, nbytes as isize, 0, flags)
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.close();
    }
}
