//! Access to peers' regions.

use pyo3::prelude::*;
use weftline::{Atomic, Buffer, Pending, Piece, Remote, Word};

use crate::errors::invalid;
use crate::handle::{Endings, Handle, nothing};
use crate::memory::Memory;
use crate::operation::Answer;
use crate::pace::{Pace, starting};
use crate::parts::Parts;
use crate::site::Site;
use crate::values::{Key, Notification, Peer};

pub fn remote(site: &Site, peer: &Peer, key: &Key, offset: u64) -> PyResult<Remote> {
    Ok(Remote::new(site.own(peer)?, key.0).at(offset).until_visible())
}

fn start_put(
    site: &Site,
    to: Remote,
    buffer: Buffer,
    pieces: Option<&[Piece]>,
    notify: Option<u64>,
) -> Pending {
    match pieces {
        Some(pieces) => site.shared().put_list(to, buffer, pieces, notify),
        None => site.shared().put(to, buffer, notify),
    }
}

fn start_get(site: &Site, from: Remote, buffer: Buffer, pieces: Option<&[Piece]>) -> Pending {
    match pieces {
        Some(pieces) => site.shared().get_list(from, buffer, pieces),
        None => site.shared().get(from, buffer),
    }
}

pub fn iput(
    py: Python<'_>,
    site: &Site,
    to: Remote,
    memory: Memory,
    pieces: Option<Vec<Piece>>,
    notify: Option<u64>,
) -> PyResult<Handle> {
    let (len, buffer) = (memory.len(), Parts::One(memory).into_buffer(py, site.endpoint()?)?);
    Ok(Handle::new(
        site,
        starting(len, || start_put(site, to, buffer, pieces.as_deref(), notify)),
        Endings::KEPT,
        nothing,
    ))
}

pub fn iget(
    py: Python<'_>,
    site: &Site,
    from: Remote,
    memory: Memory,
    pieces: Option<Vec<Piece>>,
) -> PyResult<Handle> {
    let (len, buffer) = (memory.len(), Parts::One(memory).into_buffer(py, site.endpoint()?)?);
    Ok(Handle::new(
        site,
        starting(len, || start_get(site, from, buffer, pieces.as_deref())),
        Endings::LENT,
        nothing,
    ))
}

pub async fn put(
    site: Site,
    pace: Pace,
    to: Remote,
    memory: Memory,
    pieces: Option<Vec<Piece>>,
    notify: Option<u64>,
) -> PyResult<Option<()>> {
    // SAFETY: `finish` ends the loan.
    let buffer = unsafe { memory.lend(site.shared()) };
    let putting = starting(memory.len(), || start_put(&site, to, buffer, pieces.as_deref(), notify));
    nothing(&site, pace.finish(site.opened(), putting).await?)
}

pub async fn get(
    site: Site,
    pace: Pace,
    from: Remote,
    memory: Memory,
    pieces: Option<Vec<Piece>>,
) -> PyResult<Option<()>> {
    // SAFETY: `finish` ends the loan.
    let buffer = unsafe { memory.lend(site.shared()) };
    let getting = starting(memory.len(), || start_get(&site, from, buffer, pieces.as_deref()));
    nothing(&site, pace.finish(site.opened(), getting).await?)
}

type Operand<'a, 'py> = &'a Bound<'py, PyAny>;

pub fn atomic(
    site: &Site,
    at: Remote,
    atomic: Atomic<Operand<'_, '_>>,
    dtype: &str,
    timeout: Option<f64>,
) -> Answer {
    match dtype {
        "int64" => typed_atomic::<i64>(site, at, atomic, timeout),
        "uint64" => typed_atomic::<u64>(site, at, atomic, timeout),
        "int32" => typed_atomic::<i32>(site, at, atomic, timeout),
        "uint32" => typed_atomic::<u32>(site, at, atomic, timeout),
        _ => Err(invalid(format!(
            r#"an atomic's dtype is "int32", "uint32", "int64" or "uint64", not {dtype:?}"#
        ))),
    }
}

fn typed_atomic<W>(site: &Site, at: Remote, atomic: Atomic<Operand<'_, '_>>, timeout: Option<f64>) -> Answer
where
    W: Word + Send + 'static + for<'py> IntoPyObject<'py> + for<'a, 'py> FromPyObject<'a, 'py, Error = PyErr>,
{
    let (py, atomic) = match atomic {
        Atomic::FetchAdd(value) => (value.py(), Atomic::FetchAdd(value.extract::<W>()?)),
        Atomic::Swap(value) => (value.py(), Atomic::Swap(value.extract()?)),
        Atomic::CompareSwap { expected, new } => {
            (new.py(), Atomic::CompareSwap { expected: expected.extract()?, new: new.extract()? })
        }
        _ => unreachable!("Python has no other"),
    };
    let (site, pace) = site.pace(timeout)?;
    pace.run(py, async move {
        let finished = pace.finish(site.opened(), site.shared().atomic(at, atomic)).await?;
        site.check(finished.result)?;
        Ok(W::read_from_bytes(&finished.buffer.into_vec()).expect("it holds the old word"))
    })
}

pub fn notification(site: &Site, notification: weftline::Notification) -> Notification {
    let weftline::Notification { peer, data, offset, len, key, .. } = notification;
    Notification { peer: site.wrap(peer), data, offset, nbytes: len, key }
}
