//! The endpoint: its life, its peers, and the Python signature of each of its calls.

use std::collections::BTreeMap;
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyTuple};
use weftline::{Atomic, Config, Event, SharedEndpoint, Wait};

use crate::closable::Closable;
use crate::errors::plain;
use crate::grant::Grant;
use crate::handle::{Endings, Handle, nothing};
use crate::indices;
use crate::memory::{MAX_LEN, Memory};
use crate::messages::{self, filter};
use crate::opened::Opened;
use crate::operation::Answer;
use crate::pace::duration;
use crate::parts::{Parts, is_list};
use crate::plan::Plan;
use crate::region::Region;
use crate::remote::{self, remote};
use crate::rpc::{self, Server};
use crate::site::Site;
use crate::stream::{self, StreamListener};
use crate::tensors::{Incoming, Outgoing};
use crate::values::{Address, Departure, Key, Notification, PathChange, Peer};

/// A keyword's value as a variable would hold it.
fn setting(value: &Bound<'_, PyAny>) -> PyResult<String> {
    if is_list(value) {
        return Ok(value.try_iter()?.map(|item| setting(&item?)).collect::<PyResult<Vec<_>>>()?.join(","));
    }
    match value.cast::<PyBool>() {
        Ok(flag) => Ok(if flag.is_true() { "yes" } else { "no" }.into()),
        Err(_) => value.str()?.extract(),
    }
}

#[pyclass(frozen, module = "weftline")]
pub struct Endpoint {
    pub site: Site,
}

#[pymethods]
impl Endpoint {
    #[new]
    #[pyo3(signature = (**settings))]
    fn new(py: Python<'_>, settings: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let given = settings.into_iter().flatten().filter(|(_, value)| !value.is_none());
        let pairs: Vec<_> =
            given.map(|(name, value)| Ok((name.to_string(), setting(&value)?))).collect::<PyResult<_>>()?;
        let mut config =
            Config::from_env_and(pairs.iter().map(|(name, value)| (&**name, &**value))).map_err(plain)?;
        config.log = Some(crate::log::start(py, config.log)?);
        py.import("weftline._children")?.call_method0("close_at_exit")?;
        let progress = config.progress;
        let endpoint = py.detach(|| SharedEndpoint::with_config(config)).map_err(plain)?;
        Ok(Self { site: Site::new(Opened::new(endpoint, progress)) })
    }

    /// The same endpoint, whose calls that would wait return an `Operation`. So do its handles'.
    fn _deferred(&self) -> Self {
        Self { site: self.site.deferred() }
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let (closed, interrupted) = self.site.opened().close(py);
        interrupted.and_then(|()| self.site.check(closed))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// A failure to deliver does not hide the exception that ended the block.
    #[pyo3(signature = (kind, _value, _traceback, /))]
    fn __exit__(&self, kind: &Bound<'_, PyAny>, _value: Py<PyAny>, _traceback: Py<PyAny>) -> PyResult<()> {
        self.close(kind.py()).or_else(|error| if kind.is_none() { Err(error) } else { Ok(()) })
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(pyo3::exceptions::PyTypeError::new_err("an Endpoint stays in its process: pickle its address"))
    }

    #[getter]
    fn address(&self) -> Address {
        Address(self.site.shared().address())
    }

    fn peer(&self, address: &Address) -> PyResult<Peer> {
        Ok(self.site.wrap(self.site.endpoint()?.peer(&address.0)))
    }

    fn peers(&self) -> PyResult<Vec<Peer>> {
        Ok(self.site.endpoint()?.peers().map(|peer| self.site.wrap(peer)).collect())
    }

    fn address_of(&self, peer: &Peer) -> PyResult<Option<Address>> {
        Ok(self.site.endpoint()?.address_of(self.site.own(peer)?).map(Address))
    }

    fn links(&self, peer: &Peer) -> PyResult<Vec<&'static str>> {
        Ok(self.site.endpoint()?.paths(self.site.own(peer)?).iter().map(|path| path.link).collect())
    }

    fn metrics(&self) -> PyResult<String> {
        Ok(self.site.endpoint()?.metrics())
    }

    fn disconnect(&self, peer: &Peer) -> PyResult<()> {
        self.site.endpoint()?.disconnect(self.site.own(peer)?);
        Ok(())
    }

    #[pyo3(signature = (peer=None, *, link=None))]
    fn counters(&self, peer: Option<&Peer>, link: Option<&str>) -> PyResult<BTreeMap<&'static str, u64>> {
        let (endpoint, only) = (self.site.endpoint()?, peer.map(|peer| self.site.own(peer)).transpose()?);
        let (sum, failovers) = endpoint.totals(only, link);
        Ok(BTreeMap::from([
            ("messages_sent", sum.messages_sent),
            ("bytes_sent", sum.bytes_sent),
            ("messages_received", sum.messages_received),
            ("bytes_received", sum.bytes_received),
            ("failovers", failovers),
        ]))
    }

    #[pyo3(signature = (*, timeout=None))]
    fn departure(&self, py: Python<'_>, timeout: Option<f64>) -> Answer {
        let (site, pace) = self.site.pace(timeout)?;
        pace.run(py, async move {
            loop {
                if let Event::Gone { peer, orderly, reason, .. } =
                    site.check(pace.wait(site.shared().event()).await?)?
                {
                    return Ok(Departure { peer: site.wrap(peer), orderly, reason });
                }
            }
        })
    }

    #[pyo3(signature = (*, timeout=None))]
    fn path_change(&self, py: Python<'_>, timeout: Option<f64>) -> Answer {
        let (site, pace) = self.site.pace(timeout)?;
        pace.run(py, async move {
            let weftline::PathChange { peer, link, route, change, reason, .. } =
                site.check(pace.wait(site.shared().path_change()).await?)?;
            let change = format!("{change:?}").to_lowercase();
            Ok(PathChange { peer: site.wrap(peer), link, route, change, reason })
        })
    }

    #[pyo3(signature = (at, *, key=None))]
    fn listen(&self, py: Python<'_>, at: &str, key: Option<&[u8]>) -> PyResult<Listener> {
        let endpoint = self.site.endpoint()?;
        let listener = self.site.check(py.detach(|| endpoint.listen(at.trim(), key)))?;
        let port = listener.local_addr().port();
        Ok(Listener { listener: Closable::new(listener), port, site: self.site.clone() })
    }

    #[pyo3(signature = (to, *, key=None, timeout=None))]
    fn connect(&self, py: Python<'_>, to: &str, key: Option<&[u8]>, timeout: Option<f64>) -> Answer {
        let ((site, pace), timeout) = (self.site.pace(timeout)?, duration(timeout)?);
        // It keeps the time itself, so that it can say how its calls failed.
        let (connecting, pace) =
            (py.detach(|| site.shared().connect_within(to.trim(), key, timeout)), pace.untimed());
        pace.run(py, async move { Ok(site.wrap(site.check(pace.wait(connecting).await?)?)) })
    }

    #[pyo3(signature = (to, tag, buffer, *, data=None, until="buffered", timeout=None))]
    fn send(
        &self,
        to: &Peer,
        tag: u64,
        buffer: &Bound<'_, PyAny>,
        data: Option<u64>,
        until: &str,
        timeout: Option<f64>,
    ) -> Answer {
        let (to, header) = (self.site.own(to)?, messages::header(tag, data, until)?);
        let memory = Parts::of(buffer, Memory::of)?;
        if let Parts::One(memory) = &memory
            && self.site.may_work_in_place(memory, timeout)
            && messages::send_in_place(&self.site, to, header, memory)
        {
            return Ok(buffer.py().None());
        }
        let (site, pace) = self.site.pace(timeout)?;
        pace.run(buffer.py(), messages::send(site, pace, to, header, memory))
    }

    #[pyo3(signature = (tag=None, *, source=None, mask=None, max_len=MAX_LEN, timeout=None))]
    fn recv(
        &self,
        py: Python<'_>,
        tag: Option<u64>,
        source: Option<&Peer>,
        mask: Option<u64>,
        max_len: usize,
        timeout: Option<f64>,
    ) -> Answer {
        let (filter, (site, pace)) = (filter(&self.site, tag, source, mask)?, self.site.pace(timeout)?);
        pace.run(py, messages::recv(site, pace, filter, max_len))
    }

    #[pyo3(signature = (buffer, tag=None, *, source=None, mask=None, timeout=None))]
    fn recv_into(
        &self,
        buffer: &Bound<'_, PyAny>,
        tag: Option<u64>,
        source: Option<&Peer>,
        mask: Option<u64>,
        timeout: Option<f64>,
    ) -> Answer {
        let (py, filter, mut memory) =
            (buffer.py(), filter(&self.site, tag, source, mask)?, Parts::of(buffer, Memory::writable)?);
        if let Parts::One(memory) = &mut memory
            && self.site.may_work_in_place(memory, timeout)
            && let Some(envelope) = messages::recv_in_place(py, &self.site, filter, memory)
        {
            return self.site.envelope(envelope).into_py_any(py);
        }
        let (site, pace) = self.site.pace(timeout)?;
        pace.run(py, messages::recv_into(site, pace, filter, memory))
    }

    #[pyo3(signature = (to, tag, buffer, *, data=None, until="buffered"))]
    fn isend(
        &self,
        to: &Peer,
        tag: u64,
        buffer: &Bound<'_, PyAny>,
        data: Option<u64>,
        until: &str,
    ) -> PyResult<Handle> {
        let (to, header) = (self.site.own(to)?, messages::header(tag, data, until)?);
        messages::isend(buffer.py(), &self.site, to, header, Parts::of(buffer, Memory::of)?)
    }

    #[pyo3(signature = (tag=None, *, source=None, mask=None, max_len=MAX_LEN))]
    fn irecv(
        &self,
        tag: Option<u64>,
        source: Option<&Peer>,
        mask: Option<u64>,
        max_len: usize,
    ) -> PyResult<Handle> {
        messages::irecv(&self.site, filter(&self.site, tag, source, mask)?, max_len)
    }

    #[pyo3(signature = (buffer, tag=None, *, source=None, mask=None))]
    fn irecv_into(
        &self,
        buffer: &Bound<'_, PyAny>,
        tag: Option<u64>,
        source: Option<&Peer>,
        mask: Option<u64>,
    ) -> PyResult<Handle> {
        let filter = filter(&self.site, tag, source, mask)?;
        messages::irecv_into(buffer.py(), &self.site, filter, Parts::of(buffer, Memory::writable)?)
    }

    #[pyo3(signature = (to, tag, buffer, *, into=None, source=None, recv_tag=None, max_len=MAX_LEN, timeout=None))]
    fn sendrecv(
        &self,
        to: &Peer,
        tag: u64,
        buffer: &Bound<'_, PyAny>,
        into: Option<&Bound<'_, PyAny>>,
        source: Option<&Peer>,
        recv_tag: Option<u64>,
        max_len: usize,
        timeout: Option<f64>,
    ) -> Answer {
        let sent = (self.site.own(to)?, tag.into(), Parts::of(buffer, Memory::of)?);
        let filter = filter(&self.site, recv_tag.or(Some(tag)), source.or(Some(to)), None)?;
        let (into, (site, pace)) =
            (into.map(|into| Parts::of(into, Memory::writable)).transpose()?, self.site.pace(timeout)?);
        pace.run(buffer.py(), messages::sendrecv(site, pace, sent, (filter, into, max_len)))
    }

    #[pyo3(signature = (to, tag, tensors, *, timeout=None))]
    fn send_tensors(&self, to: &Peer, tag: u64, tensors: &Bound<'_, PyAny>, timeout: Option<f64>) -> Answer {
        let (to, outgoing, (site, pace)) =
            (self.site.own(to)?, Outgoing::new(&self.site, tensors)?, self.site.pace(timeout)?);
        pace.run(tensors.py(), async move {
            nothing(&site, pace.finish(site.opened(), outgoing.send(&site, to, tag)).await?)
        })
    }

    fn isend_tensors(&self, to: &Peer, tag: u64, tensors: &Bound<'_, PyAny>) -> PyResult<Handle> {
        let sending = Outgoing::new(&self.site, tensors)?.send(&self.site, self.site.own(to)?, tag);
        Ok(Handle::new(&self.site, sending, Endings::KEPT, nothing))
    }

    #[pyo3(signature = (tag=None, *, source=None, mask=None, into=None, device=None, max_len=MAX_LEN, timeout=None))]
    fn recv_tensors(
        &self,
        py: Python<'_>,
        tag: Option<u64>,
        source: Option<&Peer>,
        mask: Option<u64>,
        into: Option<&Bound<'_, PyAny>>,
        device: Option<&Bound<'_, PyAny>>,
        max_len: usize,
        timeout: Option<f64>,
    ) -> Answer {
        let (filter, (site, pace)) = (filter(&self.site, tag, source, mask)?, self.site.pace(timeout)?);
        let incoming = Incoming::new(py, into, device, max_len)?;
        pace.run(py, async move {
            let received = pace.wait(incoming.receive(&site, filter)).await?;
            incoming.value(&site, received)
        })
    }

    #[pyo3(signature = (tag=None, *, source=None, mask=None, into=None, device=None, max_len=MAX_LEN))]
    fn irecv_tensors(
        &self,
        py: Python<'_>,
        tag: Option<u64>,
        source: Option<&Peer>,
        mask: Option<u64>,
        into: Option<&Bound<'_, PyAny>>,
        device: Option<&Bound<'_, PyAny>>,
        max_len: usize,
    ) -> PyResult<Handle> {
        let (filter, incoming) =
            (filter(&self.site, tag, source, mask)?, Incoming::new(py, into, device, max_len)?);
        self.site.endpoint()?;
        let receiving = incoming.receive(&self.site, filter);
        Ok(Handle::new(&self.site, receiving, Endings::RECEIVE, |site, received| {
            incoming.value(site, received)
        }))
    }

    #[pyo3(signature = (tag=None, *, source=None, mask=None, timeout=None))]
    fn probe(
        &self,
        py: Python<'_>,
        tag: Option<u64>,
        source: Option<&Peer>,
        mask: Option<u64>,
        timeout: Option<f64>,
    ) -> Answer {
        let (filter, (site, pace)) = (filter(&self.site, tag, source, mask)?, self.site.pace(timeout)?);
        pace.run(
            py,
            async move { Ok(site.envelope(site.check(pace.wait(site.shared().probe(filter)).await?)?)) },
        )
    }

    #[pyo3(signature = (buffer, rights="rw"))]
    fn register(&self, buffer: &Bound<'_, PyAny>, rights: &str) -> PyResult<Region> {
        Region::register(&self.site, buffer, rights)
    }

    #[pyo3(signature = (nbytes, rights="rw"))]
    fn allocate(&self, py: Python<'_>, nbytes: usize, rights: &str) -> PyResult<Region> {
        Region::allocate(py, &self.site, nbytes, rights)
    }

    #[pyo3(signature = (to, key, buffer, *, offset=0, pieces=None, notify=None, timeout=None))]
    fn put(
        &self,
        to: &Peer,
        key: &Key,
        buffer: &Bound<'_, PyAny>,
        offset: u64,
        pieces: Option<&Bound<'_, PyAny>>,
        notify: Option<u64>,
        timeout: Option<f64>,
    ) -> Answer {
        let (to, pieces) = (remote(&self.site, to, key, offset)?, pieces.map(indices::pieces).transpose()?);
        let (site, pace) = self.site.pace(timeout)?;
        pace.run(buffer.py(), remote::put(site, pace, to, Memory::of(buffer)?, pieces, notify))
    }

    #[pyo3(signature = (source, key, buffer, *, offset=0, pieces=None, timeout=None))]
    fn get(
        &self,
        source: &Peer,
        key: &Key,
        buffer: &Bound<'_, PyAny>,
        offset: u64,
        pieces: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> Answer {
        let (from, pieces) =
            (remote(&self.site, source, key, offset)?, pieces.map(indices::pieces).transpose()?);
        let (site, pace) = self.site.pace(timeout)?;
        pace.run(buffer.py(), remote::get(site, pace, from, Memory::writable(buffer)?, pieces))
    }

    #[pyo3(signature = (to, key, buffer, *, offset=0, pieces=None, notify=None))]
    fn iput(
        &self,
        to: &Peer,
        key: &Key,
        buffer: &Bound<'_, PyAny>,
        offset: u64,
        pieces: Option<&Bound<'_, PyAny>>,
        notify: Option<u64>,
    ) -> PyResult<Handle> {
        let (to, pieces) = (remote(&self.site, to, key, offset)?, pieces.map(indices::pieces).transpose()?);
        remote::iput(buffer.py(), &self.site, to, Memory::of(buffer)?, pieces, notify)
    }

    #[pyo3(signature = (source, key, buffer, *, offset=0, pieces=None))]
    fn iget(
        &self,
        source: &Peer,
        key: &Key,
        buffer: &Bound<'_, PyAny>,
        offset: u64,
        pieces: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Handle> {
        let (from, pieces) =
            (remote(&self.site, source, key, offset)?, pieces.map(indices::pieces).transpose()?);
        remote::iget(buffer.py(), &self.site, from, Memory::writable(buffer)?, pieces)
    }

    #[pyo3(signature = (buffers, *, page_bytes=0, pieces=None))]
    fn prepare(
        &self,
        buffers: &Bound<'_, PyAny>,
        page_bytes: usize,
        pieces: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Plan> {
        Plan::new(&self.site, buffers, page_bytes, pieces)
    }

    #[pyo3(signature = (regions, rights="w"))]
    fn grant(&self, regions: &Bound<'_, PyAny>, rights: &str) -> PyResult<Grant> {
        Grant::new(&self.site, regions, rights)
    }

    #[pyo3(signature = (at, key, value, *, offset=0, dtype="int64", timeout=None))]
    fn fetch_add(
        &self,
        at: &Peer,
        key: &Key,
        value: &Bound<'_, PyAny>,
        offset: u64,
        dtype: &str,
        timeout: Option<f64>,
    ) -> Answer {
        remote::atomic(
            &self.site,
            remote(&self.site, at, key, offset)?,
            Atomic::FetchAdd(value),
            dtype,
            timeout,
        )
    }

    #[pyo3(signature = (at, key, value, *, offset=0, dtype="int64", timeout=None))]
    fn swap(
        &self,
        at: &Peer,
        key: &Key,
        value: &Bound<'_, PyAny>,
        offset: u64,
        dtype: &str,
        timeout: Option<f64>,
    ) -> Answer {
        remote::atomic(&self.site, remote(&self.site, at, key, offset)?, Atomic::Swap(value), dtype, timeout)
    }

    #[pyo3(signature = (at, key, expected, new, *, offset=0, dtype="int64", timeout=None))]
    fn compare_swap(
        &self,
        at: &Peer,
        key: &Key,
        expected: &Bound<'_, PyAny>,
        new: &Bound<'_, PyAny>,
        offset: u64,
        dtype: &str,
        timeout: Option<f64>,
    ) -> Answer {
        remote::atomic(
            &self.site,
            remote(&self.site, at, key, offset)?,
            Atomic::CompareSwap { expected, new },
            dtype,
            timeout,
        )
    }

    #[pyo3(signature = (data=None, *, source=None, timeout=None))]
    fn notification(
        &self,
        py: Python<'_>,
        data: Option<u64>,
        source: Option<&Peer>,
        timeout: Option<f64>,
    ) -> Answer {
        let (source, (site, pace)) =
            (source.map(|peer| self.site.own(peer)).transpose()?, self.site.pace(timeout)?);
        pace.run(py, async move {
            let found = pace.wait(site.shared().notification_from(source, data)).await?;
            Ok(remote::notification(&site, site.check(found)?))
        })
    }

    #[pyo3(signature = (data=None, *, source=None))]
    fn poll_notification(
        &self,
        py: Python<'_>,
        data: Option<u64>,
        source: Option<&Peer>,
    ) -> PyResult<Option<Notification>> {
        let (source, endpoint) = (source.map(|peer| self.site.own(peer)).transpose()?, self.site.endpoint()?);
        let found = py.detach(|| endpoint.notification_from(source, data).wait_for(Duration::ZERO));
        Ok(self.site.check(found.transpose())?.map(|found| remote::notification(&self.site, found)))
    }

    fn listen_for_streams(&self, port: u16) -> PyResult<StreamListener> {
        StreamListener::new(&self.site, port)
    }

    #[pyo3(signature = (to, port, *, timeout=None))]
    fn open_stream(&self, py: Python<'_>, to: &Peer, port: u16, timeout: Option<f64>) -> Answer {
        let (to, (site, pace)) = (self.site.own(to)?, self.site.pace(timeout)?);
        let opening = weftline::stream::Stream::start_open(site.shared(), to, port);
        pace.run(py, stream::opened(site, pace, opening))
    }

    fn serve(&self, port: u16) -> PyResult<Server> {
        Server::new(&self.site, port)
    }

    #[pyo3(signature = (to, port, header, body=None, *, into=None, max_len=MAX_LEN, timeout=None))]
    fn call(
        &self,
        to: &Peer,
        port: u16,
        header: &Bound<'_, PyAny>,
        body: Option<&Bound<'_, PyAny>>,
        into: Option<&Bound<'_, PyAny>>,
        max_len: usize,
        timeout: Option<f64>,
    ) -> Answer {
        let (client, (site, pace)) = (rpc::client(&self.site, to, port, timeout)?, self.site.pace(timeout)?);
        let (request, into) = (rpc::Outgoing::new(header, body)?, into.map(Memory::writable).transpose()?);
        pace.run(header.py(), rpc::call(site, pace, client, request, into, max_len))
    }

    #[pyo3(signature = (to, port, header, body=None, *, timeout=None))]
    fn call_one_way(
        &self,
        to: &Peer,
        port: u16,
        header: &Bound<'_, PyAny>,
        body: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> Answer {
        let (client, (site, pace)) = (rpc::client(&self.site, to, port, None)?, self.site.pace(timeout)?);
        pace.run(header.py(), rpc::call_one_way(site, pace, client, rpc::Outgoing::new(header, body)?))
    }
}

#[pyclass(frozen, module = "weftline")]
pub struct Listener {
    listener: Closable<weftline::Listener>,
    #[pyo3(get)]
    port: u16,
    site: Site,
}

#[pymethods]
impl Listener {
    #[pyo3(signature = (*, timeout=None))]
    fn accept(&self, py: Python<'_>, timeout: Option<f64>) -> Answer {
        let (site, pace) = self.site.pace(timeout)?;
        let accepting = self.listener.with(|listener| site.shared().accept(listener))?;
        pace.run(py, async move { Ok(site.wrap(site.check(pace.wait(accepting).await?)?)) })
    }

    fn close(&self) {
        drop(self.listener.take());
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close();
    }
}
