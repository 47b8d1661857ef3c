//! A stream's bytes in GPU memory. Each call stages some of them on the host.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use weftline_mem::device::Memory;

use super::Stream;
use crate::Result;
use crate::device::{DeviceSlice, DeviceSliceMut};

/// The most that one call moves. What a write does not take is copied again by the next.
const STAGE_BYTES: usize = 256 << 10;

/// These first wait, blocking and with no time limit, for the GPU stream that the memory names.
impl Stream {
    /// As [`Stream::read_for`], into GPU memory. The bytes are visible there when it returns.
    pub fn read_device<'a>(
        &self,
        room: impl Into<DeviceSliceMut<'a>>,
        timeout: Option<Duration>,
    ) -> Result<usize> {
        let mut stage = self.stage(room.into().0)?;
        let len = self.read_for(&mut stage.bytes, timeout)?;
        stage.copy_to_gpu(len)
    }

    /// As [`Stream::write_for`], from GPU memory.
    pub fn write_device<'a>(
        &self,
        bytes: impl Into<DeviceSlice<'a>>,
        timeout: Option<Duration>,
    ) -> Result<usize> {
        self.write_for(&self.stage(bytes.into())?.copy_from_gpu()?, timeout)
    }

    /// As [`Stream::read_device`], for any executor.
    pub fn poll_read_device<'a>(
        &self,
        context: &mut Context<'_>,
        room: impl Into<DeviceSliceMut<'a>>,
    ) -> Poll<Result<usize>> {
        let mut stage = self.stage(room.into().0)?;
        let len = ready!(self.poll_read(context, &mut stage.bytes))?;
        Poll::Ready(stage.copy_to_gpu(len))
    }

    /// As [`Stream::write_device`], for any executor.
    pub fn poll_write_device<'a>(
        &self,
        context: &mut Context<'_>,
        bytes: impl Into<DeviceSlice<'a>>,
    ) -> Poll<Result<usize>> {
        self.poll_write(context, &self.stage(bytes.into())?.copy_from_gpu()?)
    }

    /// It comes before a read, so that bad memory loses none of the stream's bytes.
    fn stage(&self, slice: DeviceSlice<'_>) -> Result<Stage> {
        let drivers = self.0.endpoint.lock().endpoint.drivers;
        // SAFETY: each caller drops the stage before it returns.
        let mut memory = unsafe { slice.lend(drivers, None) }?;
        memory.as_mut().map_or(Ok(()), Memory::wait_until_ready)?;
        Ok(Stage { bytes: vec![0; memory.as_ref().map_or(0, Memory::len).min(STAGE_BYTES)], memory })
    }
}

/// The host's copy of the start of some GPU memory, which is `None` if it is empty.
struct Stage {
    memory: Option<Memory>,
    bytes: Vec<u8>,
}

impl Stage {
    fn copy_from_gpu(mut self) -> Result<Vec<u8>> {
        self.memory.map_or(Ok(()), |memory| memory.read_now(0, &mut self.bytes))?;
        Ok(self.bytes)
    }

    fn copy_to_gpu(self, len: usize) -> Result<usize> {
        self.memory.map_or(Ok(()), |memory| memory.write_now(0, &self.bytes[..len]))?;
        Ok(len)
    }
}
