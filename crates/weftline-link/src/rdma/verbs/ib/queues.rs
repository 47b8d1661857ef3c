//! Completion queues, shared receive queues, queue pairs and XRC domains.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::{io, ptr};

use super::{Device, Handle, check, created, sys};

/// An operation from one of a driver's tables.
pub(super) fn offered<F>(call: &str, operation: Option<F>) -> io::Result<F> {
    operation.ok_or_else(|| io::Error::new(io::ErrorKind::Unsupported, format!("the driver has no {call}")))
}

impl Device {
    pub(super) fn operations(&self) -> &sys::Context {
        // SAFETY: the context is open, and we read only the tables, which never change.
        unsafe { &*self.context.raw() }
    }

    fn extension<F>(&self, call: &str, pick: fn(sys::Extensions) -> Option<F>) -> io::Result<F> {
        offered(call, self.extensions().and_then(pick))
    }
}

type PostSend = unsafe extern "C" fn(*mut sys::Qp, *mut sys::SendWr, *mut *mut sys::SendWr) -> c_int;

type Poll = unsafe extern "C" fn(*mut sys::Cq, c_int, *mut sys::Completion) -> c_int;

/// All that it takes to poll a queue. It does not keep that alive.
#[derive(Clone, Copy)]
pub struct RawQueue(Option<(Handle<sys::Cq>, Poll)>);

impl RawQueue {
    pub const NONE: Self = Self(None);

    /// As [`CompletionQueue::poll`].
    ///
    /// # Safety
    /// It is of a queue that is alive.
    #[inline(always)]
    pub unsafe fn poll(self, completions: &mut [sys::Completion]) -> c_int {
        // SAFETY: as the caller says. The call fills no more entries than it is told.
        unsafe {
            let (queue, poll) = self.0.unwrap_unchecked();
            poll(queue.raw(), completions.len() as c_int, completions.as_mut_ptr())
        }
    }
}

/// All that it takes to send on a pair. It does not keep that alive.
#[derive(Clone, Copy)]
pub struct RawPair(Option<(Handle<sys::Qp>, PostSend)>);

impl RawPair {
    pub const NONE: Self = Self(None);

    /// # Safety
    /// It is of a pair that is alive. `chain` is a valid list, whose buffers are the device's until they complete,
    /// unless inline.
    #[inline(always)]
    pub unsafe fn post_sends(self, chain: *mut sys::SendWr) -> io::Result<()> {
        // SAFETY: as the caller says. The call only writes its last argument.
        unsafe {
            let (pair, post) = self.0.unwrap_unchecked();
            check("ibv_post_send", post(pair.raw(), chain, MaybeUninit::uninit().as_mut_ptr()))
        }
    }
}

/// A completion queue with a channel to sleep on.
pub struct CompletionQueue {
    queue: Handle<sys::Cq>,
    poll: Poll,
    /// For its queue pairs.
    post_send: PostSend,
    channel: CompletionChannel,
}

struct CompletionChannel(Handle<sys::CompChannel>, Arc<Device>);

impl CompletionQueue {
    pub fn new(device: &Arc<Device>, entries: u32) -> io::Result<Arc<Self>> {
        let (api, context) = (&device.api, device.context.raw());
        let poll = offered("ibv_poll_cq", device.operations().poll_cq)?;
        let post_send = offered("ibv_post_send", device.operations().post_send)?;
        // SAFETY: the context is open.
        let channel = created("ibv_create_comp_channel", unsafe { (api.ibv_create_comp_channel)(context) })?;
        let channel = CompletionChannel(channel, Arc::clone(device));
        // Spreads the processes of a host over the device's interrupts.
        let vector = std::process::id() as c_int % device.operations().num_comp_vectors.max(1);
        // SAFETY: the context and the channel are open.
        let queue = unsafe { (api.ibv_create_cq)(context, entries as c_int, 0, channel.0.raw(), vector) };
        let queue = Self { queue: created("ibv_create_cq", queue)?, poll, post_send, channel };
        weftline_sys::descriptor::set_non_blocking(&queue)?;
        Ok(Arc::new(queue))
    }

    fn device(&self) -> &Arc<Device> {
        &self.channel.1
    }

    /// Fills the start of `completions`, and says how many there were. That is negative if the queue is broken.
    #[inline(always)]
    pub fn poll(&self, completions: &mut [sys::Completion]) -> c_int {
        // SAFETY: it is borrowed.
        unsafe { self.raw().poll(completions) }
    }

    #[inline(always)]
    pub fn raw(&self) -> RawQueue {
        RawQueue(Some((self.queue, self.poll)))
    }

    /// Makes the descriptor readable at the next completion. Those already queued do not count.
    pub fn arm(&self) -> io::Result<()> {
        let request = offered("ibv_req_notify_cq", self.device().operations().req_notify_cq)?;
        // SAFETY: the queue is alive.
        check("ibv_req_notify_cq", unsafe { request(self.queue.raw(), 0) })
    }

    /// Takes one notification off the descriptor, if it has any.
    pub fn take_notification(&self) -> io::Result<()> {
        let (api, mut queue, mut unused) = (&self.device().api, ptr::null_mut(), 0);
        // SAFETY: the channel is open, and its one queue is ours.
        unsafe {
            if (api.ibv_get_cq_event)(self.channel.0.raw(), &raw mut queue, &raw mut unused) == 0 {
                (api.ibv_ack_cq_events)(queue, 1);
            }
        }
        Ok(())
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.channel.0.raw()).fd) }
    }
}

/// The domain in which a host's processes share their receiving XRC queue pairs.
pub struct XrcDomain(Handle<sys::Xrcd>, Arc<Device>);

impl XrcDomain {
    /// Opens the domain that belongs to the inode of `file`.
    pub fn open(device: &Arc<Device>, file: BorrowedFd<'_>) -> io::Result<Arc<Self>> {
        let open = device.extension("ibv_open_xrcd", |table| table.open_xrcd)?;
        let comp_mask = sys::XRCD_INIT_ATTR_FD | sys::XRCD_INIT_ATTR_OFLAGS;
        let mut wish = sys::XrcdInitAttr { comp_mask, fd: file.as_raw_fd(), oflags: libc::O_CREAT };
        // SAFETY: the context is open.
        let domain = created("ibv_open_xrcd", unsafe { open(device.context.raw(), &raw mut wish) })?;
        Ok(Arc::new(Self(domain, Arc::clone(device))))
    }
}

/// A receive queue that serves many queue pairs.
pub struct SharedQueue {
    /// What senders call it under XRC.
    pub number: u32,
    queue: Handle<sys::Srq>,
    completions: Arc<CompletionQueue>,
    domain: Option<Arc<XrcDomain>>,
}

impl SharedQueue {
    pub fn new(
        completions: &Arc<CompletionQueue>,
        entries: u32,
        domain: Option<&Arc<XrcDomain>>,
    ) -> io::Result<Arc<Self>> {
        let device = completions.device();
        let owning =
            |queue| Self { number: 0, queue, completions: Arc::clone(completions), domain: domain.cloned() };
        let mut wish = sys::SrqInitAttrEx { max_wr: entries, max_sge: 1, ..Default::default() };
        let Some(domain) = domain else {
            // SAFETY: the protection domain is alive.
            let queue = unsafe { (device.api.ibv_create_srq)(device.domain(), &raw mut wish) };
            return Ok(Arc::new(owning(created("ibv_create_srq", queue)?)));
        };
        let create = device.extension("ibv_create_srq_ex", |table| table.create_srq_ex)?;
        let get_number = device.extension("ibv_get_srq_num", |table| table.get_srq_num)?;
        wish.comp_mask =
            sys::SRQ_INIT_ATTR_TYPE | sys::SRQ_INIT_ATTR_PD | sys::SRQ_INIT_ATTR_XRCD | sys::SRQ_INIT_ATTR_CQ;
        (wish.srq_type, wish.pd) = (sys::SRQT_XRC, device.domain());
        (wish.xrcd, wish.cq) = (domain.0.raw(), completions.queue.raw());
        // SAFETY: every object that it names is alive, and the new queue holds them.
        let mut queue =
            owning(created("ibv_create_srq_ex", unsafe { create(device.context.raw(), &raw mut wish) })?);
        // SAFETY: the call fills the number.
        check("ibv_get_srq_num", unsafe { get_number(queue.queue.raw(), &raw mut queue.number) })?;
        Ok(Arc::new(queue))
    }

    /// # Safety
    /// `chain` must be a valid list, whose buffers are the device's until they complete.
    pub unsafe fn post(&self, chain: *mut sys::RecvWr) -> io::Result<()> {
        let post = offered("ibv_post_srq_recv", self.completions.device().operations().post_srq_recv)?;
        // SAFETY: the caller vouches for the chain.
        check("ibv_post_srq_recv", unsafe { post(self.queue.raw(), chain, &mut ptr::null_mut()) })
    }
}

/// A queue pair: reliably connected, or one end of an XRC connection.
pub struct QueuePair {
    pub number: u32,
    /// The sizes that it got.
    pub sizes: sys::QpCap,
    pub(super) pair: Handle<sys::Qp>,
    post_send: PostSend,
    completions: Arc<CompletionQueue>,
    _shared: Option<Arc<SharedQueue>>,
}

impl QueuePair {
    /// Creates one of the type `kind`. `XRC_RECV` takes its domain from `shared`.
    pub fn new(
        kind: u32,
        completions: &Arc<CompletionQueue>,
        shared: Option<&Arc<SharedQueue>>,
        cap: sys::QpCap,
    ) -> io::Result<Self> {
        let (device, queue) = (completions.device(), completions.queue.raw());
        let mut wish = sys::QpInitAttrEx { qp_type: kind, cap, ..Default::default() };
        let pair = if kind == sys::QPT_XRC_RECV {
            let create = device.extension("ibv_create_qp_ex", |table| table.create_qp_ex)?;
            (wish.comp_mask, wish.xrcd) = (sys::QP_INIT_ATTR_XRCD, domain_of(shared)?);
            // SAFETY: the domain is alive, and the new pair holds it.
            unsafe { create(device.context.raw(), &raw mut wish) }
        } else {
            wish.send_cq = queue;
            if kind == sys::QPT_RC {
                (wish.recv_cq, wish.srq) =
                    (queue, shared.map_or(ptr::null_mut(), |shared| shared.queue.raw()));
            }
            // SAFETY: the queues are alive, and the new pair holds them.
            unsafe { (device.api.ibv_create_qp)(device.domain(), &raw mut wish) }
        };
        Ok(Self::of(created("ibv_create_qp", pair)?, wish.cap, completions, shared))
    }

    /// Takes a share in an `XRC_RECV` pair of this host, which then outlives the process that made it.
    pub fn open(shared: &Arc<SharedQueue>, qp_num: u32) -> io::Result<Self> {
        let device = shared.completions.device();
        let open = device.extension("ibv_open_qp", |table| table.open_qp)?;
        let comp_mask = sys::QP_OPEN_ATTR_NUM
            | sys::QP_OPEN_ATTR_XRCD
            | sys::QP_OPEN_ATTR_CONTEXT
            | sys::QP_OPEN_ATTR_TYPE;
        let xrcd = domain_of(Some(shared))?;
        let mut wish = sys::QpOpenAttr { comp_mask, qp_num, xrcd, qp_context: 0, qp_type: sys::QPT_XRC_RECV };
        // SAFETY: the domain is alive, and the new share holds it.
        let pair = created("ibv_open_qp", unsafe { open(device.context.raw(), &raw mut wish) })?;
        Ok(Self::of(pair, sys::QpCap::default(), &shared.completions, Some(shared)))
    }

    fn of(
        pair: Handle<sys::Qp>,
        sizes: sys::QpCap,
        completions: &Arc<CompletionQueue>,
        shared: Option<&Arc<SharedQueue>>,
    ) -> Self {
        // SAFETY: the library has just filled it.
        let number = unsafe { (*pair.raw()).qp_num };
        let (post_send, completions) = (completions.post_send, Arc::clone(completions));
        Self { number, sizes, pair, post_send, completions, _shared: shared.cloned() }
    }

    /// Moves it to `change.qp_state`, and sets the attributes in `mask`.
    pub fn modify(&self, mut change: sys::QpAttr, mask: c_int) -> io::Result<()> {
        let call = match change.qp_state {
            sys::QPS_INIT => "ibv_modify_qp to INIT",
            sys::QPS_RTR => "ibv_modify_qp to RTR",
            sys::QPS_RTS => "ibv_modify_qp to RTS",
            _ => "ibv_modify_qp",
        };
        // SAFETY: the pair is alive, and the kernel checks the attributes.
        check(call, unsafe {
            (self.completions.device().api.ibv_modify_qp)(self.pair.raw(), &raw mut change, mask)
        })
    }

    /// Stops all its traffic. What it had begun completes as flushed.
    pub fn halt(&self) {
        // It fails only where the device has gone, which stops the traffic as well.
        let _ = self.modify(sys::QpAttr { qp_state: sys::QPS_ERR, ..Default::default() }, sys::QP_STATE);
    }

    #[inline(always)]
    pub fn raw(&self) -> RawPair {
        RawPair(Some((self.pair, self.post_send)))
    }

    /// # Safety
    /// As for [`SharedQueue::post`].
    pub unsafe fn post_receives(&self, chain: *mut sys::RecvWr) -> io::Result<()> {
        let post = offered("ibv_post_recv", self.completions.device().operations().post_recv)?;
        // SAFETY: the caller vouches for the chain.
        check("ibv_post_recv", unsafe { post(self.pair.raw(), chain, &mut ptr::null_mut()) })
    }
}

fn domain_of(shared: Option<&Arc<SharedQueue>>) -> io::Result<*mut sys::Xrcd> {
    offered("XRC domain", shared.and_then(|shared| shared.domain.as_ref()).map(|domain| domain.0.raw()))
}

/// Implements `Drop` as one call of the library's on the value's handle.
macro_rules! destroy_on_drop {
    ($($owner:ty: |$this:ident| $device:expr, $handle:expr, $call:ident;)*) => {$(
        impl Drop for $owner {
            fn drop(&mut self) {
                let $this = self;
                if !$device.origin.is_inherited() {
                    // SAFETY: whatever was made from the object held this value, and so has gone.
                    unsafe { ($device.api.$call)($handle.raw()) };
                }
            }
        }
    )*};
}

destroy_on_drop! {
    CompletionChannel: |this| this.1, this.0, ibv_destroy_comp_channel;
    CompletionQueue: |this| this.device(), this.queue, ibv_destroy_cq;
    SharedQueue: |this| this.completions.device(), this.queue, ibv_destroy_srq;
    QueuePair: |this| this.completions.device(), this.pair, ibv_destroy_qp;
}

impl Drop for XrcDomain {
    fn drop(&mut self) {
        if let Some(close) =
            self.1.extensions().and_then(|table| table.close_xrcd).filter(|_| !self.1.origin.is_inherited())
        {
            // SAFETY: whatever was made in the domain held this value, and so has gone.
            unsafe { close(self.0.raw()) };
        }
    }
}
