//! GPU memory in transfers. Host memory never comes here.
//!
//! A short buffer is copied in one step and travels as host memory. A longer one, or one whose stream
//! is still busy, waits at the sender for its pull. The first pull is answered with a ticket if the
//! receiver or its network card might fetch the bytes, and any other with staged bulk. A GPU tells no
//! one when it has finished, so whatever waits for one is polled in each pump.

mod landing;
mod regions;
mod sending;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use weftline_link::{Span, SpanMut};
use weftline_mem::device::{DeviceError, Drivers, Memory};

pub(crate) use self::landing::Stage;
use crate::Fault;
use crate::receive::{Message, Receive};

/// How often a sleeper looks whether the program's stream has finished.
const STREAM_POLL: Duration = Duration::from_micros(100);
/// Starts a ticket of GPU memory on this host, where a link's has the link's index.
const GPU_TICKET: u8 = u8::MAX;
/// Enough for the longest list, in a few thousand allocations.
const MAX_TICKET_BYTES: usize = 2 << 20;

/// A source or a target on a GPU.
#[derive(Debug)]
pub(crate) struct Device {
    pub memory: Memory,
    /// A write has failed, and the next `settle` will say so.
    failed: bool,
    /// For a source: how many pulls have come, and whether the first was into GPU memory.
    pulls: u32,
    to_gpu: bool,
}

/// The user learns only that the GPU failed, so the log gets the driver's words.
fn fault(error: DeviceError) -> Fault {
    tracing::warn!("GPU memory could not be used: {error}");
    Fault::Device
}

impl Device {
    pub fn new(memory: Memory) -> Box<Self> {
        Box::new(Self { memory, failed: false, pulls: 0, to_gpu: false })
    }

    #[inline(never)]
    pub fn len(&self) -> usize {
        self.memory.len()
    }

    #[cold]
    pub fn address(&self) -> usize {
        self.memory.address()
    }

    #[cold]
    pub fn split_off_front(&mut self, len: usize) -> Memory {
        self.memory.split_off_front(len)
    }

    /// Stages as much of `bytes` for `offset` as fits, and returns how much that was.
    pub fn write(&mut self, offset: usize, bytes: Span<'_>) -> usize {
        let (mut done, len) = (0, bytes.len().min(self.len().saturating_sub(offset)));
        while done < len
            && let Some(part) =
                self.fill(offset + done, len - done, &mut |room| room[0].copy_from(bytes.skip(done)))
        {
            done += part;
        }
        len
    }

    /// Has `fill` stage up to `len` bytes for `offset`, and returns how many it did, unless there is
    /// no room because the GPU has failed.
    pub fn fill(
        &mut self,
        offset: usize,
        len: usize,
        fill: &mut dyn FnMut(&[SpanMut<'_>]) -> usize,
    ) -> Option<usize> {
        let room = (!self.failed).then(|| self.memory.room(offset, len).map_err(fault).ok()).flatten();
        let filled = room.map(|room| room.len().min(fill(&[room.into()])));
        self.failed = filled.is_none_or(|len| self.memory.wrote(len).map_err(fault).is_err());
        filled
    }

    /// Whether the program's stream is still at work on it. A failure shows in the next step.
    pub fn is_busy(&mut self) -> bool {
        self.memory.is_ready() == Ok(false)
    }

    fn is_ready(&mut self) -> Result<bool, Fault> {
        self.memory.is_ready().map_err(fault)
    }

    /// Whether all that was written or fetched is visible on the GPU.
    fn settle(&mut self) -> Result<bool, Fault> {
        if self.failed { Err(Fault::Device) } else { self.memory.settle().map_err(fault) }
    }
}

/// What one channel has going with GPUs.
#[derive(Default)]
pub(crate) struct ChannelDevices {
    /// The ops on a GPU that have been pulled.
    pub streams: VecDeque<u64>,
    /// The landings that wait for a GPU.
    landings: Vec<u64>,
    /// The parts so far of a ticket that is arriving.
    ticket: Vec<u8>,
}

impl ChannelDevices {
    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.streams.is_empty() || !self.landings.is_empty()
    }
}

/// What the whole engine has going with GPUs.
#[derive(Default)]
pub(crate) struct Devices {
    /// Eager messages whose receives wait for the program's stream.
    pub parked: Vec<(Message, Receive)>,
    /// The keys of the regions on a GPU.
    pub regions: HashMap<u64, &'static Drivers>,
    /// Something has waited for a GPU since the last tick.
    waits: bool,
    /// Whose caches may hold something, and when to sweep them.
    sweep: Option<(&'static Drivers, Option<Instant>)>,
}

impl Devices {
    fn note_use(&mut self, memory: &Memory) {
        self.sweep.get_or_insert((memory.drivers(), None));
    }

    /// Returns when to pump and tick again.
    #[inline]
    pub fn tick(&mut self, now: Instant, is_pumping: bool) -> Option<Instant> {
        if let Some((drivers, due)) = self.sweep
            && due.is_none_or(|due| due <= now)
        {
            self.sweep = drivers.sweep(now).map(|next| (drivers, Some(next)));
        }
        self.waits &= is_pumping;
        self.waits.then(|| now + STREAM_POLL).or(self.sweep.and_then(|sweep| sweep.1))
    }
}
