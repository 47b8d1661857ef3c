//! Completion queues, shared receive queues and queue pairs.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use weftline_sys::descriptor::{AsFd, BorrowedFd};
use weftline_sys::event::Event;

use super::connector::Connector;
use super::request::Request;
use super::spi::{self, Borrowed, Object, Raw, Status};
use super::{Device, sys};

/// All that it takes to poll a queue. It does not keep that alive.
#[derive(Clone, Copy)]
pub struct RawQueue(Option<Borrowed<spi::CompletionQueue>>);

impl RawQueue {
    pub const NONE: Self = Self(None);

    /// As [`CompletionQueue::poll`].
    ///
    /// # Safety
    /// It is of a queue that is alive.
    #[inline(always)]
    pub unsafe fn poll(self, results: &mut [sys::Completion]) -> i32 {
        // SAFETY: as the caller says. The call fills no more entries than it is told.
        unsafe {
            let queue = self.0.unwrap_unchecked();
            (queue.table().get_results)(queue.raw(), results.as_mut_ptr(), results.len() as u32) as i32
        }
    }
}

/// All that it takes to send on a pair. It does not keep that alive.
#[derive(Clone, Copy)]
pub struct RawPair(Option<Borrowed<spi::QueuePair>>);

impl RawPair {
    pub const NONE: Self = Self(None);

    /// # Safety
    /// It is of a pair that is alive. `chain` is a valid list, whose buffers are the adapter's until they complete,
    /// unless inline.
    #[inline(always)]
    pub unsafe fn post_sends(self, mut chain: *mut sys::SendWr) -> io::Result<()> {
        // SAFETY: as the caller says.
        unsafe {
            let pair = self.0.unwrap_unchecked();
            while let Some(request) = chain.as_ref() {
                let sys::SendWr { wr_id, sg_list, num_sge, remote_addr, remote_key, .. } = *request;
                let (table, pair, flags) =
                    (pair.table(), pair.raw(), request.send_flags ^ sys::SEND_SIGNALED);
                let direct = |post: unsafe extern "system" fn(_, _, _, _, _, _, _) -> Status| {
                    post(pair, wr_id, sg_list.cast_const(), num_sge, remote_addr, remote_key, flags)
                };
                match request.opcode {
                    sys::WR_SEND => (table.send)(pair, wr_id, sg_list, num_sge, flags).check("Send")?,
                    sys::WR_RDMA_READ => direct(table.read).check("Read")?,
                    sys::WR_RDMA_WRITE => direct(table.write).check("Write")?,
                    _ => return Err(io::ErrorKind::Unsupported.into()),
                }
                chain = request.next;
            }
        }
        Ok(())
    }
}

/// A completion queue with an event to sleep on.
pub struct CompletionQueue {
    notification: Mutex<Request>,
    event: Arc<Event>,
    queue: Object<spi::CompletionQueue>,
    device: Arc<Device>,
}

impl CompletionQueue {
    pub fn new(device: &Arc<Device>, entries: u32) -> io::Result<Arc<Self>> {
        // SAFETY: it is that method. No processor is named, so the provider takes this thread's.
        let queue = unsafe {
            device.create("CreateCompletionQueue", |adapter, interface, file, object| {
                (adapter.create_completion_queue)(adapter.raw(), interface, file, entries, 0, 0, object)
            })
        }?;
        let request = Request::new()?;
        let event = Arc::clone(request.event());
        Ok(Arc::new(Self { notification: Mutex::new(request), event, queue, device: Arc::clone(device) }))
    }

    /// Fills the start of `results`, and says how many there were.
    #[inline(always)]
    pub fn poll(&self, results: &mut [sys::Completion]) -> i32 {
        // SAFETY: it is borrowed.
        unsafe { self.raw().poll(results) }
    }

    #[inline(always)]
    pub fn raw(&self) -> RawQueue {
        RawQueue(Some(self.queue.borrowed()))
    }

    fn notification(&self) -> MutexGuard<'_, Request> {
        self.notification.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has the event raised at the next completion. A failure raises it too.
    pub fn arm(&self) -> io::Result<()> {
        let (mut request, queue) = (self.notification(), &self.queue);
        if request.is_idle() {
            // SAFETY: it is the queue's method.
            unsafe {
                request.start(queue, |overlapped| (queue.notify)(queue.raw(), spi::NOTIFY_ANY, overlapped))
            };
        }
        Ok(())
    }

    /// Clears the event. An error means that the queue and its pairs are of no more use.
    pub fn take_notification(&self) -> io::Result<()> {
        self.notification().outcome().map_or(Ok(()), |status| self.device.check("Notify", status))
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// # Safety
/// `receive` is a method of `queue`. `chain` is a valid list, whose buffers are the adapter's until they complete.
unsafe fn post_receives(
    queue: Raw,
    receive: unsafe extern "system" fn(Raw, u64, *const sys::Sge, u32) -> Status,
    mut chain: *mut sys::RecvWr,
) -> io::Result<()> {
    // SAFETY: as the caller says.
    unsafe {
        while let Some(request) = chain.as_ref() {
            receive(queue, request.wr_id, request.sg_list, request.num_sge).check("Receive")?;
            chain = request.next;
        }
    }
    Ok(())
}

/// A receive queue that serves many queue pairs.
pub struct SharedQueue {
    queue: Object<spi::SharedReceiveQueue>,
    _device: Arc<Device>,
}

impl SharedQueue {
    pub fn new(completions: &CompletionQueue, entries: u32) -> io::Result<Arc<Self>> {
        // SAFETY: it is that method.
        let queue = unsafe {
            completions.device.create("CreateSharedReceiveQueue", |adapter, interface, file, object| {
                (adapter.create_shared_receive_queue)(
                    adapter.raw(),
                    interface,
                    file,
                    entries,
                    1,
                    0,
                    0,
                    0,
                    object,
                )
            })
        }?;
        Ok(Arc::new(Self { queue, _device: Arc::clone(&completions.device) }))
    }

    /// # Safety
    /// `chain` must be a valid list, whose buffers are the adapter's until they complete.
    pub unsafe fn post(&self, chain: *mut sys::RecvWr) -> io::Result<()> {
        // SAFETY: the caller vouches for the chain.
        unsafe { post_receives(self.queue.raw(), self.queue.receive, chain) }
    }
}

/// A queue pair. Releasing it ends its connection.
pub struct QueuePair {
    /// Its context, which its completions carry.
    pub number: u32,
    /// The sizes that it got.
    pub sizes: sys::QpCap,
    /// It may hold the pair too, so it goes first. Then the adapter is done with the pair once that is dropped.
    pub connector: Option<Connector>,
    pub pair: Object<spi::QueuePair>,
    _queues: (Arc<CompletionQueue>, Option<Arc<SharedQueue>>),
}

impl QueuePair {
    pub fn new(
        completions: &Arc<CompletionQueue>,
        shared: Option<&Arc<SharedQueue>>,
        sizes: sys::QpCap,
    ) -> io::Result<Self> {
        static MADE: AtomicU32 = AtomicU32::new(1);
        let sys::QpCap {
            max_send_wr: sends,
            max_recv_wr: receives,
            max_send_sge: send_parts,
            max_recv_sge: receive_parts,
            max_inline_data: inline,
        } = sizes;
        let (number, queue) = (MADE.fetch_add(1, Relaxed), completions.queue.raw());
        let context = number as usize;
        // SAFETY: it is one of those methods. The queues are alive, and the new pair holds them.
        let pair = unsafe {
            completions.device.create("CreateQueuePair", |adapter, interface, _, object| match shared {
                None => (adapter.create_queue_pair)(
                    adapter.raw(),
                    interface,
                    queue,
                    queue,
                    context,
                    receives,
                    sends,
                    receive_parts,
                    send_parts,
                    inline,
                    object,
                ),
                Some(shared) => (adapter.create_queue_pair_with_srq)(
                    adapter.raw(),
                    interface,
                    queue,
                    queue,
                    shared.queue.raw(),
                    context,
                    sends,
                    send_parts,
                    inline,
                    object,
                ),
            })
        }?;
        Ok(Self { number, sizes, connector: None, pair, _queues: (Arc::clone(completions), shared.cloned()) })
    }

    /// Cancels what it has begun. Some of that may complete later.
    pub fn halt(&self) {
        // SAFETY: the pair is alive.
        unsafe { (self.pair.flush)(self.pair.raw()) };
    }

    #[inline(always)]
    pub fn raw(&self) -> RawPair {
        RawPair(Some(self.pair.borrowed()))
    }

    /// # Safety
    /// As for [`SharedQueue::post`].
    pub unsafe fn post_receives(&self, chain: *mut sys::RecvWr) -> io::Result<()> {
        // SAFETY: the caller vouches for the chain.
        unsafe { post_receives(self.pair.raw(), self.pair.receive, chain) }
    }
}
