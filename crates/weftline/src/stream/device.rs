//! A stream's bytes in GPU memory. Each call stages some of them on the host.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use weftline_mem::device::{Mark, Memory};

use super::Stream;
use crate::device::{DeviceSlice, DeviceSliceMut};
use crate::error::{Error, Result};
use crate::shared::Watch;
use crate::worker::{State, Topic};

/// The most that one call moves. What a write does not take is copied again by the next.
const STAGE_BYTES: usize = 256 << 10;
/// A GPU tells no one when it has finished, so a waiter looks this often.
const GPU_POLL: Duration = Duration::from_micros(100);

/// Each call moves nothing until the work that was queued on the memory's GPU stream has ended. That
/// wait counts against the timeout, and leaves a poll pending.
impl Stream {
    /// As [`Stream::read_for`], into GPU memory. The bytes are visible there when it returns.
    pub fn read_device<'a>(
        &self,
        room: impl Into<DeviceSliceMut<'a>>,
        timeout: Option<Duration>,
    ) -> Result<usize> {
        let mut stage = self.stage(room.into().0)?;
        let left = self.wait_for_gpu(&stage, timeout)?;
        let len = self.read_for(stage.room(), left)?;
        stage.copy_to_gpu(len)
    }

    /// As [`Stream::write_for`], from GPU memory.
    pub fn write_device<'a>(
        &self,
        bytes: impl Into<DeviceSlice<'a>>,
        timeout: Option<Duration>,
    ) -> Result<usize> {
        let stage = self.stage(bytes.into())?;
        let left = self.wait_for_gpu(&stage, timeout)?;
        self.write_for(&stage.copy_from_gpu()?, left)
    }

    /// As [`Stream::read_device`], for any executor. See also [`Stream::device_ready`].
    pub fn poll_read_device<'a>(
        &self,
        context: &mut Context<'_>,
        room: impl Into<DeviceSliceMut<'a>>,
    ) -> Poll<Result<usize>> {
        let mut stage = self.stage(room.into().0)?;
        ready!(self.poll_gpu(&stage, context))?;
        let len = ready!(self.poll_read(context, stage.room()))?;
        Poll::Ready(stage.copy_to_gpu(len))
    }

    /// As [`Stream::write_device`], for any executor. See also [`Stream::device_ready`].
    pub fn poll_write_device<'a>(
        &self,
        context: &mut Context<'_>,
        bytes: impl Into<DeviceSlice<'a>>,
    ) -> Poll<Result<usize>> {
        let stage = self.stage(bytes.into())?;
        ready!(self.poll_gpu(&stage, context))?;
        self.poll_write(context, &stage.copy_from_gpu()?)
    }

    /// Ends when the work that is now queued on the memory's GPU stream has.
    ///
    /// Each poll of a read or a write is a new call, and so waits for later work too. If the GPU's
    /// stream may never be idle, await this once and then pass the memory without the stream.
    pub fn device_ready<'a>(&self, bytes: impl Into<DeviceSlice<'a>>) -> Watch<()> {
        match self.stage(bytes.into()) {
            Ok(stage) => Watch::new(&self.0.endpoint, Topic::News, look_at(stage.busy_until())),
            Err(error) => Watch::failed(&self.0.endpoint, error),
        }
    }

    /// Returns what is left of `timeout`.
    fn wait_for_gpu(&self, stage: &Stage, timeout: Option<Duration>) -> Result<Option<Duration>> {
        let Some(mark) = stage.busy_until() else { return Ok(timeout) };
        let start = Instant::now();
        self.0
            .endpoint
            .lock()?
            .wait(Topic::News, timeout, look_at(Some(mark)))
            .ok_or_else(Error::timed_out)??;
        Ok(timeout.map(|timeout| timeout.saturating_sub(start.elapsed())))
    }

    fn poll_gpu(&self, stage: &Stage, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Some(mark) = stage.busy_until() else { return Poll::Ready(Ok(())) };
        let outcome = self.0.endpoint.lock()?.poll(Topic::News, context, look_at(Some(mark)));
        outcome.map_or(Poll::Pending, Poll::Ready)
    }

    /// It comes before a read, so that bad memory loses none of the stream's bytes.
    fn stage(&self, slice: DeviceSlice<'_>) -> Result<Stage> {
        let drivers = self.0.endpoint.worker().drivers;
        // SAFETY: each caller drops the stage before it returns.
        let memory = unsafe { slice.lend(drivers, None) }?;
        Ok(Stage { memory, bytes: Vec::new() })
    }
}

/// Looks whether a GPU's stream has passed `mark`, and if not sets a timer for the next look.
fn look_at(mark: Option<Arc<Mark>>) -> impl FnMut(&mut State) -> Option<Result<()>> {
    move |state| {
        if state.core.is_closed() {
            return Some(Err(Error::Closed));
        }
        match mark.as_deref().map_or(Ok(true), Mark::is_passed) {
            Ok(true) => Some(Ok(())),
            Err(error) => Some(Err(error.into())),
            Ok(false) => {
                state.core.wake_for_news_by(Instant::now() + GPU_POLL);
                None
            }
        }
    }
}

/// The host's copy of the start of some GPU memory, which is `None` if it is empty.
struct Stage {
    memory: Option<Memory>,
    bytes: Vec<u8>,
}

impl Stage {
    fn busy_until(&self) -> Option<Arc<Mark>> {
        self.memory.as_ref()?.busy_until()
    }

    fn room(&mut self) -> &mut [u8] {
        self.bytes = vec![0; self.memory.as_ref().map_or(0, Memory::len).min(STAGE_BYTES)];
        &mut self.bytes
    }

    fn copy_from_gpu(mut self) -> Result<Vec<u8>> {
        self.room();
        self.memory.map_or(Ok(()), |memory| memory.read_now(0, &mut self.bytes))?;
        Ok(self.bytes)
    }

    fn copy_to_gpu(self, len: usize) -> Result<usize> {
        self.memory.map_or(Ok(()), |memory| memory.write_now(0, &self.bytes[..len]))?;
        Ok(len)
    }
}
