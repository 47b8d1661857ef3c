//! An endpoint with its queue and its table of addresses, and the memory that is registered for it.

use std::cell::{Cell, UnsafeCell};
use std::io;
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Arc;
use weftline_sys::descriptor::{BorrowedFd, OwnedFd};

use weftline_fabric::*;
use weftline_mem::device::{Block, Vendor};
use weftline_sys::fork::Origin;

use super::offer::text;
use super::{Libfabric, Offer, blank};

/// Newer than the headers that the other constants are checked against.
const FI_OPT_MAX_MSG_SIZE: c_int = 12;
const MAX_NAME_BYTES: usize = 256;
const MOST_RECEIVES: usize = 128;
const MOST_SENDS: usize = 512;

/// Room that belongs to the provider while an operation is posted, and whose address names that operation.
#[derive(Default)]
#[repr(C)]
pub struct Context(UnsafeCell<[usize; 8]>);

/// Bytes of ours, with the descriptor of their registration if they have one.
#[derive(Clone, Copy, Default)]
pub struct Local {
    pub start: usize,
    pub len: usize,
    pub descriptor: usize,
}

#[derive(Clone, Copy)]
pub struct Remote {
    pub address: u64,
    pub key: u64,
}

#[derive(PartialEq, Eq)]
pub enum Posted {
    Yes,
    /// The provider is short of room, or is still connecting.
    Later,
}

/// The address of an operation's context, and its length or why it failed.
pub type Completion = (usize, Result<usize, String>);

pub struct Port {
    pub name: Vec<u8>,
    /// The most receives, and the most sends and reads, that may be posted. The queue holds all their completions.
    pub receives: usize,
    pub sends: usize,
    pub message_bytes: usize,
    pub inject_bytes: usize,
    pub read_bytes: usize,
    registration_mode: c_int,
    key_mask: u64,
    /// Null once it is closed.
    endpoint: Cell<*mut fid_ep>,
    queue: *mut fid_cq,
    addresses: *mut fid_av,
    domain: *mut fid_domain,
    fabric: *mut fid_fabric,
    libfabric: Libfabric,
    origin: Origin,
}

// SAFETY: one rail owns the port and all that shares it, and is used by one thread at a time.
unsafe impl Send for Port {}
// SAFETY: as above.
unsafe impl Sync for Port {}

/// # Safety
/// It is null, or an object of libfabric's that is not used again.
unsafe fn close<T>(object: *mut T) {
    // SAFETY: every object starts with a `fid`.
    unsafe { object.cast::<fid>().as_ref().map(|it| ((*it.ops).close)(object.cast())) };
}

/// # Safety
/// It is an object of libfabric's, and `argument` is what the command takes.
unsafe fn control<T>(object: *mut T, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: every object starts with a `fid`.
    unsafe { ((*(*object.cast::<fid>()).ops).control)(object.cast(), command, argument) }
}

/// # Safety
/// Both are objects of libfabric's.
unsafe fn bind<T, U>(object: *mut T, other: *mut U, flags: u64) -> c_int {
    // SAFETY: every object starts with a `fid`.
    unsafe { ((*(*object.cast::<fid>()).ops).bind)(object.cast(), other.cast(), flags) }
}

impl Port {
    pub fn open(offer: &Offer) -> io::Result<Arc<Self>> {
        let ((sending, receiving, limits, domain, _), libfabric) = (offer.parts(), offer.libfabric);
        let mut port = Self {
            name: vec![0; MAX_NAME_BYTES],
            receives: receiving.size.clamp(1, MOST_RECEIVES),
            sends: sending.size.clamp(1, MOST_SENDS),
            message_bytes: limits.max_msg_size,
            inject_bytes: sending.inject_size,
            read_bytes: limits.max_msg_size.max(1),
            registration_mode: domain.mr_mode,
            key_mask: u64::MAX
                >> (65 - 8 * if domain.mr_key_size == 0 { 8 } else { domain.mr_key_size.min(8) }),
            endpoint: Cell::new(null_mut()),
            queue: null_mut(),
            addresses: null_mut(),
            domain: null_mut(),
            fabric: null_mut(),
            libfabric,
            origin: Origin::here(),
        };
        let (info, none) = (offer.info.as_ptr(), null_mut());
        // SAFETY: each call is given objects that the calls before it have opened, and fills what it is lent.
        unsafe {
            libfabric
                .check("fi_fabric", (libfabric.fabric)((*info).fabric_attr, &raw mut port.fabric, none))?;
            libfabric.check(
                "fi_domain",
                ((*(*port.fabric).ops).domain)(port.fabric, info, &raw mut port.domain, none),
            )?;
            let (calls, mut table, mut queue) =
                ((*port.domain).ops, blank::<fi_av_attr>(), blank::<fi_cq_attr>());
            table.0.r#type = FI_AV_TABLE;
            libfabric.check(
                "fi_av_open",
                ((*calls).av_open)(port.domain, table.as_ptr(), &raw mut port.addresses, none),
            )?;
            (queue.0.size, queue.0.format, queue.0.wait_obj) =
                (port.receives + port.sends, FI_CQ_FORMAT_MSG, FI_WAIT_FD);
            if ((*calls).cq_open)(port.domain, queue.as_ptr(), &raw mut port.queue, none) != 0 {
                (port.queue, queue.0.wait_obj) = (null_mut(), FI_WAIT_NONE);
                libfabric.check(
                    "fi_cq_open",
                    ((*calls).cq_open)(port.domain, queue.as_ptr(), &raw mut port.queue, none),
                )?;
            }
            libfabric
                .check("fi_endpoint", ((*calls).endpoint)(port.domain, info, port.endpoint.as_ptr(), none))?;
            let endpoint = port.endpoint.get();
            libfabric.check("fi_ep_bind", bind(endpoint, port.addresses, 0))?;
            libfabric.check("fi_ep_bind", bind(endpoint, port.queue, FI_SEND | FI_RECV))?;
            libfabric.check("fi_enable", control(endpoint, FI_ENABLE, none))?;
            let mut len = port.name.len();
            libfabric.check(
                "fi_getname",
                ((*(*endpoint).cm).getname)(endpoint.cast(), port.name.as_mut_ptr().cast(), &raw mut len),
            )?;
            port.name.truncate(len);
            // On efa-direct, the endpoint's attributes give the limit of a read, and messages have a far lower one.
            let (mut limit, mut len, ask) = (0_usize, size_of::<usize>(), (*(*endpoint).ops).getopt);
            if ask(
                endpoint.cast(),
                FI_OPT_ENDPOINT,
                FI_OPT_MAX_MSG_SIZE,
                (&raw mut limit).cast(),
                &raw mut len,
            ) == 0
                && limit > 0
            {
                port.message_bytes = limit;
            }
        }
        Ok(Arc::new(port))
    }

    pub fn needs_local_registrations(&self) -> bool {
        self.registration_mode & FI_MR_LOCAL != 0
    }

    /// Ends all its operations, as early as it may be closed. One that has registrations bound to it closes after them.
    pub fn halt(&self) {
        if self.registration_mode & FI_MR_ENDPOINT == 0 && !self.origin.is_inherited() {
            // SAFETY: the pointer is gone with it.
            unsafe { close(self.endpoint.replace(null_mut())) };
        }
    }

    /// The descriptor that [`Port::may_sleep`] prepares, if the provider has one.
    pub fn descriptor(&self) -> Option<OwnedFd> {
        let mut descriptor: c_int = -1;
        // SAFETY: the command fills a descriptor, which is open as long as the queue is.
        unsafe {
            (control(self.queue, FI_GETWAIT, (&raw mut descriptor).cast()) == 0 && descriptor >= 0)
                .then(|| BorrowedFd::borrow_raw(descriptor).try_clone_to_owned().ok())?
        }
    }

    pub fn may_sleep(&self) -> bool {
        let mut queue = self.queue.cast();
        // SAFETY: both are open.
        unsafe { ((*(*self.fabric).ops).trywait)(self.fabric, &raw mut queue, 1) != -FI_EAGAIN }
    }

    /// The number by which operations address the endpoint that has this name.
    pub fn insert(&self, name: &[u8]) -> io::Result<u64> {
        // The provider is not told the length, and a name that is text ends at a zero.
        let (mut padded, mut number) = ([0_u8; MAX_NAME_BYTES + 1], FI_ADDR_NOTAVAIL);
        padded.iter_mut().zip(name.iter().take(MAX_NAME_BYTES)).for_each(|(to, from)| *to = *from);
        // SAFETY: the table is open, and no name is longer.
        let count = unsafe {
            ((*(*self.addresses).ops).insert)(
                self.addresses,
                padded.as_ptr().cast(),
                1,
                &raw mut number,
                0,
                null_mut(),
            )
        };
        self.libfabric.check("fi_av_insert", count)?;
        (count == 1)
            .then_some(number)
            .ok_or_else(|| io::Error::other("the provider refuses the peer's address"))
    }

    pub fn remove(&self, mut number: u64) {
        // SAFETY: the table is open.
        unsafe { ((*(*self.addresses).ops).remove)(self.addresses, &raw mut number, 1, 0) };
    }

    #[inline]
    fn posted(&self, call: &str, status: isize) -> io::Result<Posted> {
        match status {
            0 => Ok(Posted::Yes),
            _ if status == -FI_EAGAIN as isize => Ok(Posted::Later),
            _ => self.libfabric.check(call, status as i64).map(|()| Posted::Yes),
        }
    }

    /// # Safety
    /// The port has not halted. The bytes and the context are the provider's until they complete, or it is dropped.
    #[inline]
    pub unsafe fn receive(&self, into: Local, context: &Context) -> io::Result<Posted> {
        let (endpoint, (start, descriptor)) = (self.endpoint.get(), into.pointers());
        // SAFETY: the caller's promise.
        self.posted("fi_recv", unsafe {
            ((*(*endpoint).msg).recv)(
                endpoint,
                start,
                into.len,
                descriptor,
                FI_ADDR_UNSPEC,
                context.0.get().cast(),
            )
        })
    }

    /// With no `context`, the bytes are copied at once and nothing completes.
    ///
    /// # Safety
    /// As for [`Port::receive`].
    #[inline]
    pub unsafe fn send(&self, from: Local, to: u64, context: Option<&Context>) -> io::Result<Posted> {
        let (endpoint, (start, descriptor)) = (self.endpoint.get(), from.pointers());
        // SAFETY: the caller's promise.
        self.posted("fi_send", unsafe {
            match context {
                Some(context) => ((*(*endpoint).msg).send)(
                    endpoint,
                    start,
                    from.len,
                    descriptor,
                    to,
                    context.0.get().cast(),
                ),
                None => ((*(*endpoint).msg).inject)(endpoint, start, from.len, to),
            }
        })
    }

    /// # Safety
    /// As for [`Port::receive`].
    pub unsafe fn read(&self, into: Local, peer: u64, from: Remote, context: &Context) -> io::Result<Posted> {
        let (endpoint, (start, descriptor)) = (self.endpoint.get(), into.pointers());
        // SAFETY: the caller's promise.
        self.posted("fi_read", unsafe {
            ((*(*endpoint).rma).read)(
                endpoint,
                start,
                into.len,
                descriptor,
                peer,
                from.address,
                from.key,
                context.0.get().cast(),
            )
        })
    }

    /// Lets the provider work, and appends some of what has completed. Returns whether there may be more.
    #[inline]
    pub fn poll(&self, completions: &mut Vec<Completion>) -> io::Result<bool> {
        const BATCH: usize = 32;
        let mut entries = std::mem::MaybeUninit::<[fi_cq_msg_entry; BATCH]>::uninit();
        // SAFETY: the queue is open, and fills as many entries as it says.
        unsafe {
            match ((*(*self.queue).ops).read)(self.queue, entries.as_mut_ptr().cast(), BATCH) {
                count @ 0.. => {
                    let entries = std::slice::from_raw_parts(
                        entries.as_ptr().cast::<fi_cq_msg_entry>(),
                        count as usize,
                    );
                    completions.extend(entries.iter().map(|entry| (entry.op_context.addr(), Ok(entry.len))));
                    Ok(entries.len() == BATCH)
                }
                status if status == -FI_EAGAIN as isize => Ok(false),
                status if status == -FI_EAVAIL as isize => {
                    self.take_failure().map(|failure| completions.push(failure)).map(|()| true)
                }
                status => self.libfabric.check("fi_cq_read", status as i64).map(|()| false),
            }
        }
    }

    #[cold]
    fn take_failure(&self) -> io::Result<Completion> {
        // SAFETY: the queue is open, and the provider's own data lasts until it is next read.
        unsafe {
            let (calls, mut entry, mut room) = ((*self.queue).ops, blank::<fi_cq_err_entry>(), [0; 256]);
            self.libfabric
                .check("fi_cq_readerr", ((*calls).readerr)(self.queue, entry.as_ptr(), 0) as i64)?;
            let fi_cq_err_entry { op_context, err, prov_errno, err_data, .. } = entry.0;
            let detail = text(((*calls).strerror)(
                self.queue,
                prov_errno,
                err_data,
                room.as_mut_ptr(),
                room.len() - 1,
            ));
            Ok((op_context.addr(), Err(format!("{} ({detail})", self.libfabric.explain(err.abs())))))
        }
    }

    /// Registers `range`, which lies in `gpu` if that is given, for our own use or else for peers to read.
    ///
    /// # Safety
    /// The port has not halted. If it `is_remote`, whoever is given the key can read the bytes until this is dropped.
    pub unsafe fn register(
        self: &Arc<Self>,
        range: Range<usize>,
        gpu: Option<&Block>,
        is_remote: bool,
    ) -> io::Result<Registration> {
        let bytes = iovec { iov_base: with_exposed_provenance_mut(range.start), iov_len: range.len() };
        // SAFETY: the domain is open, and the provider checks the range.
        unsafe {
            let mut wish = blank::<fi_mr_attr>();
            (wish.0.mr_iov, wish.0.iov_count) = (&raw const bytes, 1);
            wish.0.access = if is_remote { FI_REMOTE_READ } else { FI_SEND | FI_RECV | FI_READ };
            wish.0.requested_key = getrandom::u64().map_err(io::Error::other)? & self.key_mask;
            if let Some(Block { allocation, .. }) = gpu {
                wish.0.iface = if allocation.vendor == Vendor::Cuda { FI_HMEM_CUDA } else { FI_HMEM_ROCR };
                wish.0.device = allocation.ordinal as u64;
            }
            let mut region = null_mut();
            self.libfabric.check(
                "fi_mr_regattr",
                ((*(*self.domain).mr).regattr)(self.domain.cast(), wish.as_ptr(), 0, &raw mut region),
            )?;
            let base = if self.registration_mode & FI_MR_VIRT_ADDR == 0 { 0 } else { range.start as u64 };
            let registration = Registration { region, base, port: Arc::clone(self) };
            if self.registration_mode & FI_MR_ENDPOINT != 0 {
                self.libfabric.check("fi_mr_bind", bind(region, self.endpoint.get(), 0))?;
                self.libfabric.check("fi_mr_enable", control(region, FI_ENABLE, null_mut()))?;
            }
            Ok(registration)
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            // SAFETY: each is null or open, and every registration held this value, and so has gone.
            unsafe {
                close(self.endpoint.get());
                close(self.queue);
                close(self.addresses);
                close(self.domain);
                close(self.fabric);
            }
        }
    }
}

impl Local {
    #[inline]
    fn pointers(self) -> (*mut c_void, *mut c_void) {
        (with_exposed_provenance_mut(self.start), with_exposed_provenance_mut(self.descriptor))
    }
}

pub struct Registration {
    region: *mut fid_mr,
    /// What peers call its first byte.
    base: u64,
    port: Arc<Port>,
}

// SAFETY: as for `Port`.
unsafe impl Send for Registration {}
// SAFETY: as for `Port`.
unsafe impl Sync for Registration {}

impl Registration {
    pub fn descriptor(&self) -> usize {
        // SAFETY: it is open.
        unsafe { (*self.region).mem_desc }.expose_provenance()
    }

    pub fn remote(&self) -> Remote {
        // SAFETY: it is open.
        Remote { address: self.base, key: unsafe { (*self.region).key } }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !self.port.origin.is_inherited() {
            // SAFETY: it is ours, and goes once.
            unsafe { close(self.region) };
        }
    }
}
