//! Tensors with their types and shapes. `weftline._tensors` knows the array libraries.

use pyo3::prelude::*;
use weftline::tensor::{Manifest, Received, Receiving, Spec};
use weftline::{Buffer, Error, Filter, Pending};

use crate::memory::Memory;
use crate::pace::starting;
use crate::parts::Parts;
use crate::raised::Raised;
use crate::site::Site;
use crate::values::Envelope;

/// A name, a type, a shape and an order.
type Described = (String, String, Vec<u64>, Vec<u8>);

/// A message that is ready to be sent. Its buffer keeps the tensors.
pub struct Outgoing(Manifest, usize, Buffer);

impl Outgoing {
    pub fn new(site: &Site, tensors: &Bound<'_, PyAny>) -> PyResult<Self> {
        let flattened = tensors.py().import("weftline._tensors")?.call_method1("flatten", (tensors,))?;
        let (specs, note, buffers): (Vec<Described>, String, Bound<'_, PyAny>) = flattened.extract()?;
        let spec = |(name, dtype, shape, order): Described| Spec::new(name, dtype, shape).in_order(order);
        let (mut manifest, parts) =
            (Manifest::from(Vec::from_iter(specs.into_iter().map(spec))), Parts::of(&buffers, Memory::of)?);
        manifest.note = note;
        Ok(Self(manifest, parts.len(), parts.into_buffer(tensors.py(), site.endpoint()?)?))
    }

    pub fn send(self, site: &Site, to: weftline::Peer, tag: u64) -> Pending {
        starting(self.1, || site.shared().send_tensors(to, tag, self.0, self.2))
    }
}

/// Where a message is to go.
pub struct Incoming {
    room: Py<PyAny>,
    max_len: usize,
    raised: Raised,
}

impl Incoming {
    pub fn new(
        py: Python<'_>,
        into: Option<&Bound<'_, PyAny>>,
        device: Option<&Bound<'_, PyAny>>,
        max_len: usize,
    ) -> PyResult<Self> {
        let room = py.import("weftline._tensors")?.call_method1("Room", (into, device))?.unbind();
        Ok(Self {
            room,
            max_len: if into.is_some() { usize::MAX } else { max_len },
            raised: Raised::default(),
        })
    }

    pub fn receive(&self, site: &Site, filter: Filter) -> Receiving {
        let room = Python::attach(|py| self.room.clone_ref(py));
        let (endpoint, max_len, raised) = (site.shared().clone(), self.max_len, self.raised.clone());
        site.shared().recv_tensors_with(filter, Buffer::default(), move |manifest, envelope, buffer| {
            Error::check_len(envelope, max_len)?;
            let specs = manifest.specs.iter().map(|spec| (&spec.name, &spec.dtype, &spec.shape, &spec.order));
            let made = raised.catch(|py| {
                let buffers = room.bind(py).call_method1("make", (Vec::from_iter(specs), &manifest.note))?;
                Parts::of(&buffers, Memory::writable)?.into_buffer(py, &endpoint)
            });
            *buffer = made.ok_or(Error::Cancelled)?;
            Ok(())
        })
    }

    pub fn value(self, site: &Site, received: Received) -> PyResult<(Py<PyAny>, Envelope)> {
        self.raised.take().map_or(Ok(()), Err)?;
        let envelope = site.envelope(site.check(received.result)?);
        Python::attach(|py| Ok((self.room.call_method0(py, "finish")?, envelope)))
    }
}
