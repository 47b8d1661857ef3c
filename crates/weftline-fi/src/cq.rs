//! Completion queues. A completion goes straight into the reader's buffer when it can, and waits in a
//! backlog that grows when it cannot.

use std::collections::VecDeque;
use std::sync::Arc;

use weftline::Peer;

use crate::abi::*;
use crate::boundary::*;
use crate::failure::Failure;
use crate::wait::Waiter;

/// The longest format. Each of the others is a prefix of it.
pub type Entry = fi_cq_tagged_entry;

/// Who sent what an entry reports.
#[derive(Clone, Copy)]
pub enum Origin {
    Unknown,
    /// A peer of the endpoint with this index. It is looked up only if the program asks.
    Peer(usize, Peer),
    Address(fi_addr_t),
}

pub struct Failed {
    pub entry: Entry,
    /// The bytes of a message that did not fit.
    pub lost: usize,
    pub failure: Failure,
}

enum Waiting {
    Done(Entry),
    Failed(Failed),
}

pub struct Queue {
    backlog: VecDeque<(Waiting, Origin)>,
    /// What the last error entry pointed to.
    pub error_data: Vec<u8>,
    pub endpoints: Vec<usize>,
    pub poll_sets: usize,
    full_reads: u8,
    pub waiter: Option<Arc<Waiter>>,
}

/// The free part of the buffer of a read that is under way.
#[derive(Clone)]
pub struct Reader {
    queue: usize,
    format: u32,
    next: *mut u8,
    /// Zero whenever the queue has a backlog, so that order is kept.
    room: usize,
    written: usize,
}

impl Reader {
    pub const NONE: Self =
        Self { queue: usize::MAX, format: 0, next: std::ptr::null_mut(), room: 0, written: 0 };

    /// # Safety
    /// While the reader is in use, `buffer` is valid for `room` entries of `format`.
    #[inline(always)]
    pub unsafe fn new(queue: usize, format: u32, buffer: *mut c_void, room: usize) -> Self {
        Self { queue, format, next: buffer.cast(), room, written: 0 }
    }

    #[inline(always)]
    pub fn has_room_for(&self, queue: usize) -> bool {
        self.queue == queue && self.room > 0
    }

    #[inline(always)]
    pub fn written(&self) -> usize {
        self.written
    }

    /// Whether it has found something, and can take no more.
    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.written > 0 && self.room == 0
    }

    /// Whether this is a read that has found nothing so far.
    #[inline(always)]
    pub fn is_untouched(&self) -> bool {
        self.written == 0 && self.room > 0
    }

    /// Stops writing for `queue`, whose backlog is about to get an entry.
    pub fn pass(&mut self, queue: usize) {
        if self.queue == queue {
            self.room = 0;
        }
    }

    #[inline(always)]
    pub fn write(&mut self, entry: Entry) {
        #[inline(always)]
        unsafe fn prefix<const BYTES: usize>(entry: &Entry, to: *mut u8) -> usize {
            // SAFETY: an entry is at least this long, and the caller vouches for `to`.
            unsafe { to.copy_from_nonoverlapping((&raw const *entry).cast(), BYTES) };
            BYTES
        }
        self.room = self.room.checked_sub(1).expect("the caller saw room");
        // SAFETY: a reader with room is made only from a buffer for that many entries of its format.
        let len = unsafe {
            match self.format {
                FI_CQ_FORMAT_TAGGED => prefix::<{ size_of::<Entry>() }>(&entry, self.next),
                FI_CQ_FORMAT_DATA => prefix::<{ std::mem::offset_of!(Entry, tag) }>(&entry, self.next),
                FI_CQ_FORMAT_MSG => prefix::<{ std::mem::offset_of!(Entry, buf) }>(&entry, self.next),
                _ => prefix::<{ std::mem::offset_of!(Entry, flags) }>(&entry, self.next),
            }
        };
        self.next = self.next.wrapping_add(len);
        self.written += 1;
    }
}

impl Queue {
    pub fn new(waiter: Option<Arc<Waiter>>) -> Self {
        Self {
            backlog: VecDeque::new(),
            error_data: Vec::new(),
            endpoints: Vec::new(),
            poll_sets: 0,
            full_reads: 0,
            waiter,
        }
    }

    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Counts a read that needs no progress. One in 64 still makes progress, for the peers' sake.
    #[inline(always)]
    pub fn may_skip_progress(&mut self) -> bool {
        self.full_reads = self.full_reads.wrapping_add(1);
        !self.full_reads.is_multiple_of(64)
    }

    #[inline]
    pub fn push(&mut self, entry: Entry, origin: Origin) {
        self.backlog.push_back((Waiting::Done(entry), origin));
        self.waiter.iter().for_each(|waiter| waiter.notify());
    }

    pub fn push_failed(&mut self, failed: Failed, origin: Origin) {
        self.backlog.push_back((Waiting::Failed(failed), origin));
        self.waiter.iter().for_each(|waiter| waiter.notify());
    }

    /// Takes the oldest entry, if it is an error.
    pub fn take_failed(&mut self) -> Option<(Failed, Origin)> {
        match self.backlog.pop_front_if(|(waiting, _)| matches!(waiting, Waiting::Failed(_)))? {
            (Waiting::Failed(failed), origin) => Some((failed, origin)),
            (Waiting::Done(_), _) => None,
        }
    }

    /// An endpoint has closed, and another may get its index.
    pub fn forget_origins(&mut self, endpoint: usize) {
        for (_, origin) in &mut self.backlog {
            if matches!(*origin, Origin::Peer(index, _) if index == endpoint) {
                *origin = Origin::Unknown;
            }
        }
    }

    /// Moves the oldest entry to the reader, unless it is an error or there is no room.
    #[inline(always)]
    pub fn move_one(&mut self, reader: &mut Reader) -> Option<Origin> {
        let &(Waiting::Done(entry), origin) = self.backlog.front().filter(|_| reader.room > 0)? else {
            return None;
        };
        self.backlog.pop_front();
        reader.write(entry);
        Some(origin)
    }

    /// What a read returns once `reader` has all that it will get.
    #[inline(always)]
    pub fn outcome(&self, reader: &Reader) -> Result<usize> {
        match self.backlog.front() {
            _ if reader.written > 0 => Ok(reader.written),
            None => Err(Errno(FI_EAGAIN)),
            Some((Waiting::Failed(_), _)) => Err(Errno(FI_EAVAIL)),
            // The read was for no entries.
            Some((Waiting::Done(_), _)) => Ok(0),
        }
    }
}
