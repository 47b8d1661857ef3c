//! Queues a list of copies on a stream, and follows it to its end.

use super::Result;
use super::activity::{Activity, Way};
use super::context::{CHUNK_BYTES, Chunk, Context, Inside, Lane};
use super::driver::ListEntry;
use super::mark::Mark;

/// From this many pieces on, one launch is quicker than a call for each.
const LIST_FROM: usize = 4;
/// One block of threads copies one entry, so longer pieces are cut to keep the whole GPU busy.
const ENTRY_BYTES: usize = 64 << 10;
/// The driver may run a copy into the GPU on its cores, which belong to one process at a time. Up to this
/// length we ask for a copy engine instead. Within a GPU an engine is far slower for long copies.
const ENGINE_BYTES: usize = 128 << 10;
const CHUNK_ENTRIES: usize = CHUNK_BYTES / size_of::<ListEntry>();

/// Copies that are under way. Dropping it waits for them.
pub(super) struct Flight {
    end: Option<Mark>,
    activity: Option<Activity>,
    _lists: Vec<Chunk>,
}

impl Flight {
    pub(super) fn has_landed(&mut self) -> Result<bool> {
        if self.end.as_ref().map_or(Ok(false), Mark::is_passed)? {
            (self.end, self.activity) = (None, None);
        }
        Ok(self.end.is_none())
    }

    pub(super) fn wait(&mut self) -> Result<()> {
        let _ends_after_the_wait = self.activity.take();
        self.end.take().map_or(Ok(()), |end| end.wait())
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        _ = self.wait();
    }
}

/// What to copy.
#[derive(Clone, Copy)]
pub(super) struct Copies<'a> {
    pub entries: &'a [ListEntry],
    /// Every range is in pinned memory, or mapped on this context's GPU, so a kernel can reach it.
    pub reachable: bool,
    pub way: Way,
}

impl Copies<'_> {
    /// # Safety
    /// The ranges stay valid, and out of others' way, until the flight has landed or is dropped.
    pub(super) unsafe fn start(self, context: &'static Context) -> Result<Flight> {
        let lane = match self.way {
            Way::ToHost | Way::MappedToHost => Lane::ToHost,
            Way::ToDevice | Way::MappedToDevice => Lane::ToDevice,
            Way::Direct => Lane::Direct,
        };
        let activity = self.begin();
        let inside = context.enter()?;
        let mut lists = Vec::new();
        // SAFETY: the flight holds the lists, and after a failure we wait here.
        let queued = unsafe { self.queue(context, lane, &mut lists, &inside) };
        match queued.and_then(|()| context.mark(context.stream(lane), &inside)) {
            Ok(end) => Ok(Flight { end: Some(end), activity, _lists: lists }),
            Err(error) => {
                _ = context.drain(lane, &inside);
                Err(error)
            }
        }
    }

    /// Copies and waits, which costs one call less than a flight.
    ///
    /// # Safety
    /// The ranges are valid, and out of others' way.
    pub(super) unsafe fn run(self, context: &'static Context) -> Result<()> {
        let _activity = self.begin();
        let inside = context.enter()?;
        let mut lists = Vec::new();
        // SAFETY: the copies end before this returns.
        let queued = unsafe { self.queue(context, Lane::Small, &mut lists, &inside) };
        queued.and(context.drain(Lane::Small, &inside))
    }

    fn begin(self) -> Option<Activity> {
        Activity::begin(self.way, || self.entries.iter().map(|entry| entry.len).sum())
    }

    unsafe fn queue(
        self,
        context: &'static Context,
        lane: Lane,
        lists: &mut Vec<Chunk>,
        inside: &Inside,
    ) -> Result<()> {
        let (specific, stream) = (&context.driver.specific, context.stream(lane));
        let kernel = (self.reachable && self.entries.len() >= LIST_FROM).then(|| context.list_kernel(inside));
        // The entries that are left, and how much of the first of them is listed already.
        let (mut rest, mut done) = (self.entries, 0);
        while !rest.is_empty()
            && let Some(Some(kernel)) = kernel
            && let Some(chunk) = context.chunk()
        {
            // SAFETY: the chunk is ours, aligned to a page, and initialised.
            let list =
                unsafe { std::slice::from_raw_parts_mut(chunk.address as *mut ListEntry, CHUNK_ENTRIES) };
            lists.push(chunk);
            let mut listed = 0;
            while let (Some(place), [entry, later @ ..]) = (list.get_mut(listed), rest) {
                *place = entry.skip(done);
                (rest, done) = if place.len <= ENTRY_BYTES { (later, 0) } else { (rest, done + ENTRY_BYTES) };
                (place.len, listed) = (place.len.min(ENTRY_BYTES), listed + 1);
            }
            // SAFETY: the caller vouches for the ranges, and keeps `lists`.
            unsafe { specific.copy_list(kernel, &list[..listed], stream)? };
        }
        for entry in rest {
            let entry = entry.skip(std::mem::take(&mut done));
            if self.way != Way::ToHost && entry.len <= ENGINE_BYTES {
                // SAFETY: the caller vouches for the ranges, and the stream is ours.
                unsafe { specific.copy_by_engine(entry, stream)? };
            } else {
                // SAFETY: the caller vouches for the ranges.
                unsafe { specific.copy(entry, stream)? };
            }
        }
        Ok(())
    }
}
