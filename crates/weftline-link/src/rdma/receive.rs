//! A port's receive buffers, and the promise that every credit stands for one that is posted.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;
use std::{io, ptr, slice};

use super::credits::{Credits, MAX_WINDOW, MIN_WINDOW};
use super::memory::Pages;
use super::sizes::{BUFFER_BYTES, Sizes};
use super::system::{Device, QueuePair, SharedQueue, sys};

/// Marks the `wr_id` of a receive. The rest is the buffer's index and its count of uses.
pub const RECEIVE_MARK: u64 = 1 << 63;
const FIRST_WINDOW: u32 = 8;
/// Buffers beyond all windows, so that they can be posted again in batches.
const SLACK: u32 = 8;
/// See [`Receiver::release`].
const MAX_WRITTEN_OFF: u32 = 64;

/// A packet that has come and is not wholly delivered.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub buffer: u32,
    pub len: u32,
    pub delivered: u32,
    pub pair: u32,
}

#[repr(C, align(64))]
struct Buffer {
    /// Its `wr_id` tells a completion from one that a destroyed queue pair left behind.
    request: sys::RecvWr,
    sge: sys::Sge,
    /// The queue pair that it is posted on, where there is no shared queue.
    pair: Option<u32>,
}

/// Finds the buffers that receives have filled, until their [`Receiver`] changes.
#[derive(Clone, Copy)]
pub struct Filled(NonNull<[Buffer]>);

// SAFETY: it is used only by whoever holds the receiver.
unsafe impl Send for Filled {}

impl Filled {
    pub const NONE: Self = Self(NonNull::from_ref(&[]));

    /// # Safety
    /// The receiver has not changed.
    #[inline(always)]
    pub unsafe fn start_of(self, wr_id: u64) -> Option<NonNull<u8>> {
        // SAFETY: as the caller says. No buffer lies at address zero.
        unsafe {
            let (buffers, index) = (self.0.as_ref(), wr_id as u32 as usize);
            let is_ours = index < buffers.len() && buffers[index].request.wr_id == wr_id;
            is_ours.then(|| {
                NonNull::new_unchecked(ptr::with_exposed_provenance_mut(buffers[index].sge.addr as usize))
            })
        }
    }
}

pub struct Receiver {
    /// Missing on devices that have none, as many iWARP adapters.
    pub shared: Option<Arc<SharedQueue>>,
    pub arrivals: VecDeque<Arrival>,
    buffers: Vec<Buffer>,
    free: Vec<u32>,
    /// Posted on the shared queue, with no credit given for them. Without that queue it is zero between calls.
    spare: u32,
    /// Buffers that paths may ask for: for each, the greater of its window and what it has been lent.
    committed: u32,
    paths: u32,
    written_off: u32,
    pages: Vec<Pages>,
    device: Arc<Device>,
    node: Option<u32>,
    sizes: Sizes,
}

// SAFETY: the pointers in the buffers' requests point into the vector that holds them.
unsafe impl Send for Receiver {}

impl Receiver {
    pub fn new(
        device: &Arc<Device>,
        node: Option<u32>,
        sizes: Sizes,
        shared: Option<Arc<SharedQueue>>,
    ) -> Self {
        Self {
            shared,
            arrivals: VecDeque::new(),
            buffers: Vec::new(),
            free: Vec::new(),
            spare: 0,
            committed: 0,
            paths: 0,
            written_off: 0,
            pages: Vec::new(),
            device: Arc::clone(device),
            node,
            sizes,
        }
    }

    /// Sets buffers aside for a new path, and returns its window.
    pub fn admit(&mut self) -> io::Result<u32> {
        let window = self.fair_window().min(FIRST_WINDOW);
        self.commit(window)?;
        self.paths += 1;
        Ok(window)
    }

    /// Takes back the buffers of a path that can receive no more, and whose arrivals are all gone.
    pub fn release(&mut self, credits: &Credits, pair: u32) {
        self.paths -= 1;
        self.committed -= credits.window.max(credits.lent);
        if self.shared.is_none() {
            for (index, buffer) in
                self.buffers.iter_mut().enumerate().filter(|(_, buffer)| buffer.pair == Some(pair))
            {
                buffer.pair = None;
                buffer.request.wr_id = buffer.request.wr_id.wrapping_add(1 << 32) | RECEIVE_MARK;
                self.free.push(index as u32);
            }
            return;
        }
        // A pair that is destroyed in the middle of a packet may take that buffer with it, unreported.
        let doubtful =
            credits.lent > 0 && self.written_off < MAX_WRITTEN_OFF.min(self.sizes.receive_share / 8);
        self.written_off += u32::from(doubtful);
        self.committed += u32::from(doubtful);
        self.spare += credits.lent - u32::from(doubtful);
    }

    fn fair_window(&self) -> u32 {
        let limit = if self.shared.is_some() { MAX_WINDOW } else { MAX_WINDOW.min(self.sizes.pair_requests) };
        (self.sizes.receive_share / self.paths.max(1)).min(limit).max(MIN_WINDOW)
    }

    /// Moves the window of a path that has run out towards its fair share.
    #[cold]
    pub fn resize(&mut self, credits: &mut Credits) {
        let (before, window) = (credits.window.max(credits.lent), self.fair_window().min(credits.window * 2));
        let after = window.max(credits.lent);
        if after <= before {
            self.committed -= before - after;
            credits.window = window;
        // Idle paths keep their windows, so leave half the queue for paths to come.
        } else if self.committed < self.sizes.receive_limit / 2 && self.commit(after - before).is_ok() {
            credits.window = window;
        }
    }

    fn commit(&mut self, count: u32) -> io::Result<()> {
        let needed = self.committed + count;
        let slack = if self.sizes.receive_step > SLACK { SLACK } else { 0 };
        while (self.buffers.len() as u32) < needed + slack {
            match self.grow() {
                Err(error) if (self.buffers.len() as u32) < needed => return Err(error),
                Err(_) => break,
                Ok(()) => {}
            }
        }
        self.committed = needed;
        Ok(())
    }

    fn grow(&mut self) -> io::Result<()> {
        let count =
            self.sizes.receive_step.min(self.sizes.receive_limit - self.buffers.len() as u32) as usize;
        if count == 0 {
            return Err(io::Error::other(format!("the receive queue is full with {} peers", self.paths)));
        }
        let access = sys::ACCESS_LOCAL_WRITE | sys::ACCESS_RELAXED_ORDERING;
        let pages = Pages::new(&self.device, count * BUFFER_BYTES, self.node, access)?;
        for place in 0..count {
            let addr = (pages.start() + place * BUFFER_BYTES) as u64;
            let wr_id = RECEIVE_MARK | self.buffers.len() as u64;
            self.free.push(wr_id as u32);
            let request = sys::RecvWr { wr_id, num_sge: 1, ..Default::default() };
            let sge = sys::Sge { addr, length: BUFFER_BYTES as u32, lkey: pages.local_key() };
            self.buffers.push(Buffer { request, sge, pair: None });
        }
        // The vector may have moved.
        self.buffers.iter_mut().for_each(|buffer| buffer.request.sg_list = &raw mut buffer.sge);
        self.pages.push(pages);
        Ok(())
    }

    /// Lends a path what it is owed, as posted receives, and returns the credits to send it.
    #[inline(always)]
    pub fn lend(&mut self, credits: &mut Credits, pair: &QueuePair) -> io::Result<u8> {
        let mut count = credits.owed();
        if self.spare < count {
            count = self.post_spares(count, pair)?;
        }
        self.spare -= count;
        credits.lent += count;
        Ok(count as u8)
    }

    /// Returns how many of those `wanted` there are now. A pair's own queue gets no more than that.
    #[inline(never)]
    fn post_spares(&mut self, wanted: u32, pair: &QueuePair) -> io::Result<u32> {
        let mut kept = 0;
        if self.shared.is_none() {
            kept = self.free.len().saturating_sub(wanted as usize);
            self.free[kept..].iter().for_each(|&index| self.buffers[index as usize].pair = Some(pair.number));
        }
        let (count, buffers, mut links) =
            (self.free.len() - kept, self.buffers.as_mut_ptr(), ptr::null_mut());
        for &index in &self.free[kept..] {
            // SAFETY: `free` holds indices of buffers.
            unsafe {
                let buffer = buffers.add(index as usize);
                (*buffer).request.next = links;
                links = &raw mut (*buffer).request;
            }
        }
        self.free.truncate(kept);
        // SAFETY: the chain is whole, and its buffers were free. They are read only after their completions.
        unsafe {
            match &self.shared {
                _ if count == 0 => {}
                Some(shared) => shared.post(links)?,
                None => pair.post_receives(links)?,
            }
        }
        self.spare += count as u32;
        Ok(wanted.min(self.spare))
    }

    pub fn filled(&self) -> Filled {
        Filled(self.buffers[..].into())
    }

    /// Frees buffers whose packets have been taken where they came, and were never arrivals.
    #[inline(always)]
    pub fn free_taken(&mut self, taken: &[u32]) {
        if self.shared.is_none() {
            taken.iter().for_each(|&index| self.buffers[index as usize].pair = None);
        }
        self.free.extend_from_slice(taken);
    }

    /// Takes in a receive's completion. A failed one is an arrival of no bytes.
    #[inline]
    pub fn complete(&mut self, completion: &sys::Completion) {
        let (wr_id, index) = (completion.wr_id, completion.wr_id as u32);
        if let Some(buffer) =
            self.buffers.get_mut(index as usize).filter(|buffer| buffer.request.wr_id == wr_id)
        {
            buffer.pair = None;
            let len = if completion.status == sys::WC_SUCCESS {
                completion.byte_len.min(BUFFER_BYTES as u32)
            } else {
                0
            };
            self.arrivals.push_back(Arrival { buffer: index, len, delivered: 0, pair: completion.qp_num });
        }
    }

    /// The oldest arrival, and all its bytes.
    #[inline]
    pub fn oldest(&mut self) -> Option<(Arrival, &mut [u8])> {
        let arrival = *self.arrivals.front()?;
        let start = ptr::with_exposed_provenance_mut(self.buffers[arrival.buffer as usize].sge.addr as usize);
        // SAFETY: the device is done with the buffer until it is posted again, which needs `&mut self`.
        Some((arrival, unsafe { slice::from_raw_parts_mut(start, arrival.len as usize) }))
    }

    /// Frees the oldest arrival, which used one of `credits`, or none that we know of.
    #[inline]
    pub fn finish_oldest(&mut self, credits: Option<&mut Credits>) {
        self.free.extend(self.arrivals.pop_front().map(|arrival| arrival.buffer));
        match credits.filter(|credits| credits.lent > 0) {
            Some(credits) => {
                self.committed -= u32::from(credits.lent > credits.window);
                credits.lent -= 1;
            }
            None => self.spare = self.spare.saturating_sub(1),
        }
    }
}
