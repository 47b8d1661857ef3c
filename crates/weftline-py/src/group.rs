//! A group, under `weftline.Group` and the back end for PyTorch.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use weftline::group::{Collective, Datatype, Group, Kind, Operands, Reduction};
use weftline::raw::Location;

use crate::errors::invalid;
use crate::handle::{Endings, Handle};
use crate::memory::Memory;
use crate::pace::{duration, starting};
use crate::raised::Raised;
use crate::site::Site;
use crate::values::Peer;

#[pyclass(frozen, module = "weftline._native")]
pub struct Ranks {
    pub group: Group,
    pub site: Site,
}

fn named<T: Copy>(all: &[T], name_of: fn(T) -> &'static str, name: &str, what: &str) -> PyResult<T> {
    all.iter().copied().find(|&it| name_of(it).eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
        invalid(format!(
            "{name:?} is no {what}: those are {}",
            Vec::from_iter(all.iter().map(|&it| name_of(it))).join(", ")
        ))
    })
}

/// A tuple gives host memory by its address.
fn memory_of(buffer: &Bound<'_, PyAny>, is_written: bool) -> PyResult<Memory> {
    match (buffer.is_exact_instance_of::<PyTuple>(), is_written) {
        (true, _) => Ok(Memory::at(buffer.extract()?)),
        (false, true) => Memory::writable(buffer),
        (false, false) => Memory::of(buffer),
    }
}

/// Adds a buffer, a list of them, or none.
fn add(all: &mut Vec<Memory>, side: &Bound<'_, PyAny>, is_written: bool) -> PyResult<()> {
    if let Ok(list) = side.cast_exact::<PyList>() {
        list.iter().try_for_each(|buffer| memory_of(&buffer, is_written).map(|memory| all.push(memory)))?;
    } else if !side.is_none() {
        all.push(memory_of(side, is_written)?);
    }
    Ok(())
}

impl Ranks {
    pub fn beside(&self, group: Group) -> Self {
        Self { group, site: self.site.clone() }
    }

    fn transfer(
        &self,
        memory: Memory,
        start: impl FnOnce(weftline::Buffer) -> weftline::Pending + Send,
    ) -> PyResult<Handle> {
        let endpoint = self.site.endpoint()?;
        // SAFETY: the transfer ends the loan before it drops the memory.
        let (pending, group) =
            (starting(memory.len(), || start(unsafe { memory.lend(endpoint) })), self.group.clone());
        Ok(Handle::new(&self.site, pending, Endings::LENT, move |site, finished| {
            drop(memory);
            Ok(site.check(finished.result)?.and_then(|envelope| group.rank_of(envelope.peer)))
        }))
    }
}

#[pymethods]
impl Ranks {
    #[getter]
    fn rank(&self) -> usize {
        self.group.rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.group.size()
    }

    #[getter]
    fn timeout(&self) -> Option<f64> {
        self.group.timeout().map(|timeout| timeout.as_secs_f64())
    }

    #[setter]
    fn set_timeout(&self, timeout: Option<f64>) -> PyResult<()> {
        duration(timeout).map(|timeout| self.group.set_timeout(timeout))
    }

    fn hosts(&self) -> Vec<String> {
        self.group.hosts()
    }

    fn job_ranks(&self) -> Vec<usize> {
        self.group.job_ranks()
    }

    fn peer(&self, rank: usize) -> PyResult<Peer> {
        self.site.check(self.group.peer(rank)).map(|peer| self.site.wrap(peer))
    }

    /// With no input, it is in place.
    #[pyo3(signature = (kind, datatype, input, output, reduction="sum", root=0, input_counts=None, output_counts=None, timeout=None))]
    fn start(
        &self,
        kind: &str,
        datatype: &str,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        reduction: &str,
        root: usize,
        input_counts: Option<Vec<usize>>,
        output_counts: Option<Vec<usize>>,
        timeout: Option<f64>,
    ) -> PyResult<Handle> {
        self.site.endpoint()?;
        let kind = named(Kind::ALL, Kind::name, kind, "collective")?;
        let datatype = named(Datatype::ALL, Datatype::name, datatype, "type of element")?;
        let collective =
            Collective::new(kind, root, named(Reduction::ALL, Reduction::name, reduction, "reduction")?);
        let collective = collective.both_counts(input_counts.as_deref(), output_counts.as_deref());
        let collective = duration(timeout)?.map_or(collective, |timeout| collective.timeout(timeout));
        let mut all = Vec::new();
        add(&mut all, input, false)?;
        let (inputs, is_in_place) = (all.len(), input.is_none());
        add(&mut all, output, true)?;
        let after = all.iter().find_map(|memory| memory.gpu);
        let len = if after.is_some() { usize::MAX } else { all.iter().map(Memory::len).sum() };
        let started = starting(len, || {
            let parts = Vec::from_iter(all.iter().map(|memory| memory.bytes));
            let mut operands =
                Operands::new(datatype, (!is_in_place).then(|| &parts[..inputs]), &parts[inputs..]);
            (operands.location, operands.after) =
                (after.map_or(Location::Host, |_| Location::Unknown), after);
            // SAFETY: the handle keeps the memory, and the program is told not to touch it meanwhile.
            unsafe { self.group.start_raw(collective, operands, all) }
        });
        let nothing = |site: &Site, outcome| site.check(outcome).map(|_| None::<()>);
        Ok(Handle::new(&self.site, self.site.check(started)?, Endings::COLLECTIVE, nothing))
    }

    fn send(&self, to: usize, tag: u32, buffer: &Bound<'_, PyAny>) -> PyResult<Handle> {
        self.transfer(memory_of(buffer, false)?, |buffer| self.group.send(to, tag, buffer))
    }

    fn recv(&self, source: Option<usize>, tag: u32, buffer: &Bound<'_, PyAny>) -> PyResult<Handle> {
        self.transfer(memory_of(buffer, true)?, |buffer| self.group.recv(source, tag, buffer))
    }

    fn split(&self, py: Python<'_>, colour: Option<i64>, key: i64) -> PyResult<Option<Self>> {
        Ok(self.site.check(py.detach(|| self.group.split(colour, key)))?.map(|group| self.beside(group)))
    }

    fn subgroup(&self, py: Python<'_>, ranks: Vec<usize>) -> PyResult<Option<Self>> {
        Ok(self.site.check(py.detach(|| self.group.subgroup(&ranks)))?.map(|group| self.beside(group)))
    }

    fn shrink(&self, py: Python<'_>) -> PyResult<Self> {
        let raised = Raised::default();
        raised
            .check(py.detach(|| self.group.shrink_unless(|| raised.is_interrupted())))
            .map(|group| self.beside(group))
    }

    fn abort(&self) {
        self.group.abort();
    }
}
