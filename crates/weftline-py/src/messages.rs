//! Tagged messages.

use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use weftline::raw::{Bytes, Reach, Standing};
use weftline::{Filter, Finished, Header, Level};

use crate::errors::invalid;
use crate::handle::{Endings, Handle, nothing};
use crate::memory::{Memory, bytes_object};
use crate::operation::Answer;
use crate::pace::{Pace, starting};
use crate::parts::Parts;
use crate::site::Site;
use crate::values::{Envelope, Peer};

#[inline(always)]
pub fn header(tag: u64, data: Option<u64>, until: &str) -> PyResult<Header> {
    let level = match until {
        "buffered" => Level::Buffered,
        "delivered" => Level::Delivered,
        "matched" => Level::Matched,
        _ => return Err(invalid(format!(r#"until is "buffered", "delivered" or "matched", not {until:?}"#))),
    };
    let header = Header::tag(tag).level(level);
    Ok(data.map_or(header, |data| header.data(data)))
}

#[inline(always)]
pub fn filter(site: &Site, tag: Option<u64>, source: Option<&Peer>, mask: Option<u64>) -> PyResult<Filter> {
    let filter = match (tag, mask) {
        (Some(tag), mask) => Filter::tag(tag).mask(mask.unwrap_or(u64::MAX)),
        (None, None) => Filter::ANY,
        (None, Some(_)) => return Err(invalid("a mask needs a tag")),
    };
    source.map_or(Ok(filter), |source| Ok(filter.peer(site.own(source)?)))
}

/// Completes a send of host memory, if that takes no operation.
#[inline(always)]
pub fn send_in_place(site: &Site, to: weftline::Peer, header: Header, memory: &Memory) -> bool {
    let bytes = memory.as_slice();
    // SAFETY: they are a slice's bytes.
    unsafe { site.raw().send_now(Reach::Frame, (to, header), Bytes::new(bytes.as_ptr(), bytes.len()), None) }
}

/// Receives into host memory, if the message has come or comes within a moment, and that takes no operation.
#[inline(always)]
pub fn recv_in_place(
    py: Python<'_>,
    site: &Site,
    filter: Filter,
    memory: &mut Memory,
) -> Option<weftline::Envelope> {
    let room = memory.as_mut_slice();
    // SAFETY: they are a slice's bytes.
    let mut receive =
        |timeout| unsafe { site.raw().recv_now(filter, Bytes::new(room.as_mut_ptr(), room.len()), timeout) };
    receive(Some(Duration::ZERO)).or_else(|| py.detach(|| receive(None)))
}

pub async fn send(
    site: Site,
    pace: Pace,
    to: weftline::Peer,
    header: Header,
    memory: Parts,
) -> PyResult<Option<()>> {
    // SAFETY: `finish` ends the loan.
    let sending =
        starting(memory.len(), || site.shared().send(to, header, unsafe { memory.lend(site.shared()) }));
    site.check(pace.finish(site.opened(), sending).await?.result).map(|_| None)
}

fn received(site: &Site, result: weftline::Result<Option<weftline::Envelope>>) -> PyResult<Envelope> {
    Ok(site.envelope(site.check(result)?.expect("a receive succeeds only with a message")))
}

pub async fn recv_into(site: Site, pace: Pace, filter: Filter, memory: Parts) -> PyResult<Envelope> {
    // SAFETY: a receive lets go of its buffer when it is dropped.
    let receiving =
        starting(memory.len(), || site.shared().recv(filter, unsafe { memory.lend(site.shared()) }));
    received(&site, pace.wait(receiving).await?.result)
}

pub async fn recv(
    site: Site,
    pace: Pace,
    filter: Filter,
    max_len: usize,
) -> PyResult<(Py<PyBytes>, Envelope)> {
    new_bytes(&site, pace.wait(site.shared().recv_returnable(filter, max_len)).await?)
}

fn new_bytes(
    site: &Site,
    (finished, standing): (Finished, Option<Standing>),
) -> PyResult<(Py<PyBytes>, Envelope)> {
    let message = finished.result.as_ref().ok().copied().flatten();
    let (envelope, bytes) = (received(site, finished.result)?, finished.buffer.into_vec());
    let copy = bytes_object(&bytes);
    if let (Err(_), Some(standing), Some(message)) = (&copy, standing, message) {
        site.shared().put_back(standing, message, bytes);
    }
    Ok((copy?, envelope))
}

/// The receive is posted first, so two peers that both do this cannot wait for each other.
pub async fn sendrecv(
    site: Site,
    pace: Pace,
    (to, header, sent): (weftline::Peer, Header, Parts),
    (filter, into, max_len): (Filter, Option<Parts>, usize),
) -> Answer {
    let sending = send(site.clone(), pace, to, header, sent);
    if let Some(into) = &into {
        // SAFETY: a receive lets go of its buffer when it is dropped.
        let receiving = site.shared().recv(filter, unsafe { into.lend(site.shared()) });
        sending.await?;
        let envelope = received(&site, pace.wait(receiving).await?.result)?;
        return Python::attach(|py| envelope.into_py_any(py));
    }
    let receiving = site.shared().recv_returnable(filter, max_len);
    sending.await?;
    let message = new_bytes(&site, pace.wait(receiving).await?)?;
    Python::attach(|py| message.into_py_any(py))
}

pub fn isend(
    py: Python<'_>,
    site: &Site,
    to: weftline::Peer,
    header: Header,
    memory: Parts,
) -> PyResult<Handle> {
    if matches!(&memory, Parts::One(one) if site.may_work_in_place(one, None) && send_in_place(site, to, header, one))
    {
        return Ok(Handle::over(py, site));
    }
    let (endpoint, len) = (site.endpoint()?, memory.len());
    let buffer = memory.into_buffer(py, endpoint)?;
    Ok(Handle::new(site, starting(len, || endpoint.send(to, header, buffer)), Endings::KEPT, nothing))
}

pub fn irecv(site: &Site, filter: Filter, max_len: usize) -> PyResult<Handle> {
    Ok(Handle::new(site, site.endpoint()?.recv_returnable(filter, max_len), Endings::RECEIVE, new_bytes))
}

pub fn irecv_into(py: Python<'_>, site: &Site, filter: Filter, memory: Parts) -> PyResult<Handle> {
    let (endpoint, len) = (site.endpoint()?, memory.len());
    let buffer = memory.into_buffer(py, endpoint)?;
    let value = |site: &Site, finished: Finished| received(site, finished.result);
    Ok(Handle::new(site, starting(len, || endpoint.recv(filter, buffer)), Endings::RECEIVE, value))
}
