//! Byte streams, with the calls of a socket.

use std::net::Shutdown;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use weftline::{Error, Watch, stream};

use crate::closable::Closable;
use crate::errors::{invalid, plain};
use crate::memory::{Memory, bytes_object};
use crate::operation::Answer;
use crate::pace::Pace;
use crate::site::Site;
use crate::values::Peer;

/// `recv(n)` allocates for what has come, or else for this much.
const LEAST_ROOM: usize = 16 << 10;

#[pyclass(frozen, module = "weftline")]
pub struct StreamListener {
    listener: Closable<stream::Listener>,
    site: Site,
}

impl StreamListener {
    pub fn new(site: &Site, port: u16) -> PyResult<Self> {
        let listener = site.check(stream::Listener::new(site.endpoint()?, port))?;
        Ok(Self { listener: Closable::new(listener), site: site.clone() })
    }
}

#[pymethods]
impl StreamListener {
    #[pyo3(signature = (*, timeout=None))]
    fn accept(&self, py: Python<'_>, timeout: Option<f64>) -> Answer {
        let (site, pace) = self.site.pace(timeout)?;
        pace.run(py, opened(site, pace, self.listener.with(|listener| listener.start_accept())?))
    }

    fn close(&self) {
        self.listener.take();
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close();
    }
}

pub async fn opened(site: Site, pace: Pace, opening: Watch<stream::Stream>) -> PyResult<Stream> {
    let stream = site.check(pace.wait(opening).await?)?;
    Ok(Stream { peer: site.wrap(stream.peer()), stream: Closable::new(stream), site })
}

#[pyclass(frozen, module = "weftline")]
pub struct Stream {
    stream: Closable<stream::Stream>,
    #[pyo3(get)]
    peer: Peer,
    site: Site,
}

/// One call on a stream.
struct Turn {
    stream: stream::Stream,
    site: Site,
    pace: Pace,
}

/// Runs one slice of a wait.
fn in_time<T>(slice: impl FnOnce() -> weftline::Result<T>) -> Option<weftline::Result<T>> {
    let result = weftline::status::uncounted(slice);
    (!matches!(result, Err(Error::TimedOut))).then_some(result)
}

impl Turn {
    fn outcome<T>(&self, waited: Option<weftline::Result<T>>) -> PyResult<T> {
        self.site.check(waited.ok_or_else(|| plain(Error::timed_out()))?)
    }

    async fn read(&self, mut room: &mut [u8]) -> PyResult<usize> {
        let reading = self.pace.either(
            &mut room,
            |room, timeout| in_time(|| self.stream.read_for(room, Some(timeout))),
            |room, context| self.stream.poll_read(context, room),
        );
        self.outcome(reading.await?)
    }

    /// Once for each call, so that work which is queued later does not hold it up.
    async fn wait_for_gpu(&self, memory: &Memory) -> PyResult<()> {
        let Some(gpu_stream) = memory.gpu else { return Ok(()) };
        let ready = self.stream.device_ready(memory.device_slice(0).after(gpu_stream));
        self.site.check(self.pace.wait(ready).await?)
    }

    async fn read_into(&self, mut memory: Memory) -> PyResult<usize> {
        if memory.gpu.is_none() {
            return self.read(memory.as_mut_slice()).await;
        }
        self.wait_for_gpu(&memory).await?;
        let reading = self.pace.either(
            &mut memory,
            |memory, timeout| in_time(|| self.stream.read_device(memory.device_room(), Some(timeout))),
            |memory, context| self.stream.poll_read_device(context, memory.device_room()),
        );
        self.outcome(reading.await?)
    }

    async fn write(&self, memory: &Memory, offset: usize) -> PyResult<usize> {
        if memory.gpu.is_some() {
            let mut bytes = memory.device_slice(offset);
            let writing = self.pace.either(
                &mut bytes,
                |bytes, timeout| in_time(|| self.stream.write_device(*bytes, Some(timeout))),
                |bytes, context| self.stream.poll_write_device(context, *bytes),
            );
            return self.outcome(writing.await?);
        }
        let mut bytes = &memory.as_slice()[offset..];
        let writing = self.pace.either(
            &mut bytes,
            |bytes, timeout| in_time(|| self.stream.write_for(bytes, Some(timeout))),
            |bytes, context| self.stream.poll_write(context, bytes),
        );
        self.outcome(writing.await?)
    }
}

impl Stream {
    fn turn(&self, timeout: Option<f64>) -> PyResult<Turn> {
        let (site, pace) = self.site.pace(timeout)?;
        Ok(Turn { stream: self.stream.with(|stream| stream.clone())?, site, pace })
    }
}

#[pymethods]
impl Stream {
    #[pyo3(signature = (buffer, *, timeout=None))]
    fn send(&self, buffer: &Bound<'_, PyAny>, timeout: Option<f64>) -> Answer {
        let (turn, memory) = (self.turn(timeout)?, Memory::of(buffer)?);
        turn.pace.run(buffer.py(), async move {
            turn.wait_for_gpu(&memory).await?;
            turn.write(&memory, 0).await
        })
    }

    #[pyo3(signature = (buffer, *, timeout=None))]
    fn sendall(&self, buffer: &Bound<'_, PyAny>, timeout: Option<f64>) -> Answer {
        let (turn, memory) = (self.turn(timeout)?, Memory::of(buffer)?);
        turn.pace.run(buffer.py(), async move {
            turn.wait_for_gpu(&memory).await?;
            let mut done = 0;
            while done < memory.len() {
                done += turn.write(&memory, done).await?;
                if done < memory.len() {
                    Python::attach(|py| py.check_signals())?;
                }
            }
            Ok(None::<()>)
        })
    }

    #[pyo3(signature = (max_len, *, timeout=None))]
    fn recv(&self, py: Python<'_>, max_len: usize, timeout: Option<f64>) -> Answer {
        let turn = self.turn(timeout)?;
        turn.pace.run(py, async move {
            // Before the read, so that a lack of memory loses nothing.
            let (mut room, bytes) = Memory::fresh(max_len.min(turn.stream.unread().max(LEAST_ROOM)))?;
            let len = turn.read(room.as_mut_slice()).await?;
            if len == room.len() {
                Ok(bytes)
            } else {
                bytes_object(&room.as_slice()[..len]).map(Py::into_any)
            }
        })
    }

    #[pyo3(signature = (buffer, *, timeout=None))]
    fn recv_into(&self, buffer: &Bound<'_, PyAny>, timeout: Option<f64>) -> Answer {
        let (turn, memory) = (self.turn(timeout)?, Memory::writable(buffer)?);
        turn.pace.run(buffer.py(), async move { turn.read_into(memory).await })
    }

    fn shutdown(&self, how: i32) -> PyResult<()> {
        let how = match how {
            0 => Shutdown::Read,
            1 => Shutdown::Write,
            2 => Shutdown::Both,
            _ => return Err(invalid(format!("{how} is not socket.SHUT_RD, SHUT_WR or SHUT_RDWR"))),
        };
        self.site.check(self.turn(None)?.stream.shutdown(how))
    }

    fn close(&self) {
        if let Some(stream) = self.stream.take().filter(|_| !self.site.is_inherited()) {
            // This ends other threads' calls too. It fails only if the endpoint has ended them already.
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close();
    }
}
