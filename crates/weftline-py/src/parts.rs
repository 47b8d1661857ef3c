//! The memory of a message: one buffer, or a list of them end to end.

use pyo3::prelude::*;
use pyo3::types::{PyList, PySequence, PyTuple};
use weftline::raw::{Foreign, Keeper, Location};
use weftline::{Buffer, SharedEndpoint};

use crate::errors::invalid;
use crate::memory::Memory;

pub enum Parts {
    One(Memory),
    Many(Vec<Memory>),
}

/// Any thread may drop a Python object: without the GIL, that waits for the next call.
#[pyclass(frozen)]
struct Kept(Parts);

/// What `read` makes of each of a list, or of a thing on its own.
pub fn one_or_many<T>(
    given: &Bound<'_, PyAny>,
    read: impl Fn(&Bound<'_, PyAny>) -> PyResult<T>,
) -> PyResult<Vec<T>> {
    if !is_list(given) {
        return Ok(vec![read(given)?]);
    }
    let items = given.cast::<PySequence>()?.to_tuple()?;
    let mut all = Vec::with_capacity(items.len());
    for item in items.iter_borrowed() {
        all.push(read(&item)?);
    }
    Ok(all)
}

#[inline(always)]
pub fn is_list(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>()
}

impl Parts {
    /// `read` is [`Memory::of`] or [`Memory::writable`].
    #[inline(always)]
    pub fn of(object: &Bound<'_, PyAny>, read: fn(&Bound<'_, PyAny>) -> PyResult<Memory>) -> PyResult<Self> {
        if is_list(object) { Self::of_list(object, read) } else { read(object).map(Self::One) }
    }

    fn of_list(list: &Bound<'_, PyAny>, read: fn(&Bound<'_, PyAny>) -> PyResult<Memory>) -> PyResult<Self> {
        let parts = list.try_iter()?.map(|part| read(&part?)).collect::<PyResult<Vec<_>>>()?;
        let mut streams = parts.iter().filter_map(|part| part.gpu);
        match streams.next() {
            Some(first) if streams.any(|other| other != first) => {
                Err(invalid("the parts of a message name different GPU streams"))
            }
            _ => Ok(Self::Many(parts)),
        }
    }

    fn all(&self) -> &[Memory] {
        match self {
            Self::One(memory) => std::slice::from_ref(memory),
            Self::Many(parts) => parts,
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.all().iter().map(Memory::len).sum()
    }

    /// # Safety
    /// As for [`Memory::lend`].
    #[inline(always)]
    pub unsafe fn lend(&self, endpoint: &SharedEndpoint) -> Buffer {
        // SAFETY: as the caller says.
        unsafe {
            if let Self::One(memory) = self { memory.lend(endpoint) } else { self.gather(endpoint, None) }
        }
    }

    /// # Safety
    /// As for [`Memory::lend`], or the keeper keeps this.
    unsafe fn gather(&self, endpoint: &SharedEndpoint, keeper: Option<Keeper>) -> Buffer {
        let (parts, stream) = (self.all(), self.all().iter().find_map(|part| part.gpu));
        let mut places = parts.iter().filter(|part| part.len() > 0).map(Memory::location);
        let location = places.next().map_or(Location::Host, |first| {
            if places.all(|it| it == first) { first } else { Location::Unknown }
        });
        let bytes = Vec::from_iter(parts.iter().map(|part| part.bytes));
        // SAFETY: as the caller says.
        unsafe { Foreign::gathered(endpoint, &bytes, (location, stream), keeper) }.into()
    }

    /// A buffer that keeps the memory itself.
    pub fn into_buffer(self, py: Python<'_>, endpoint: &SharedEndpoint) -> PyResult<Buffer> {
        let kept = Py::new(py, Kept(self))?;
        // SAFETY: the keeper has the parts.
        Ok(unsafe { kept.get().0.gather(endpoint, Some(Box::new(kept.clone_ref(py)))) })
    }
}
