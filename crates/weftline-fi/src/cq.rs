//! Completion queues. A completion goes straight into the reader's buffer when it can, and waits in a
//! backlog that grows when it cannot.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use weftline::Peer;

use crate::abi::*;
use crate::boundary::*;
use crate::domain::{Domain, Member, State};
use crate::failure::{self, Failure};
use crate::wait::{self, Waiter};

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
    error_data: Vec<u8>,
    pub endpoints: Vec<usize>,
    pub poll_sets: usize,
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

    #[inline(always)]
    pub fn has_room_for(&self, queue: usize) -> bool {
        self.queue == queue && self.room > 0
    }

    #[inline(always)]
    pub fn written(&self) -> usize {
        self.written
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
    #[inline]
    pub fn push(&mut self, entry: Entry, origin: Origin) {
        self.backlog.push_back((Waiting::Done(entry), origin));
        self.waiter.iter().for_each(|waiter| waiter.notify());
    }

    pub fn push_failed(&mut self, failed: Failed, origin: Origin) {
        self.backlog.push_back((Waiting::Failed(failed), origin));
        self.waiter.iter().for_each(|waiter| waiter.notify());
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
    fn move_one(&mut self, reader: &mut Reader) -> Option<Origin> {
        let &(Waiting::Done(entry), origin) = self.backlog.front().filter(|_| reader.room > 0)? else {
            return None;
        };
        self.backlog.pop_front();
        reader.write(entry);
        Some(origin)
    }

    #[inline(always)]
    fn outcome(&self, reader: &Reader) -> Result<usize> {
        match self.backlog.front() {
            _ if reader.written > 0 => Ok(reader.written),
            None => Err(Errno(FI_EAGAIN)),
            Some((Waiting::Failed(_), _)) => Err(Errno(FI_EAVAIL)),
            // The read was for no entries.
            Some((Waiting::Done(_), _)) => Ok(0),
        }
    }
}

impl State {
    #[inline(always)]
    fn drive(&mut self, queue: usize, reader: &mut Reader) {
        let mut at = 0;
        while let Some(&endpoint) = self.bound.queues[queue].endpoints.get(at) {
            self.endpoints[endpoint].progress(&mut self.bound, reader);
            at += 1;
        }
    }

    fn source(&mut self, origin: Origin) -> fi_addr_t {
        match origin {
            Origin::Unknown => FI_ADDR_NOTAVAIL,
            Origin::Address(address) => address,
            Origin::Peer(endpoint, peer) => (self.endpoints[endpoint].reliable())
                .and_then(|endpoint| endpoint.source(&self.bound, peer))
                .unwrap_or(FI_ADDR_NOTAVAIL),
        }
    }
}

pub struct Cq {
    pub member: Member,
    format: u32,
    pub waiter: Option<Arc<Waiter>>,
    /// Set by `fi_cq_signal`, which any thread may call without the domain's lock.
    signalled: AtomicBool,
}

impl Private for Cq {
    type Public = fid_cq;
    const CLASS: usize = FI_CLASS_CQ;
    const OPS: &'static fi_ops = &fi_ops { control, ..only_close(close) };
}

const OPS: &fi_ops_cq = &fi_ops_cq {
    size: size_of::<fi_ops_cq>(),
    read,
    readfrom,
    readerr,
    sread,
    sreadfrom,
    signal,
    strerror: failure::describe,
};

impl Cq {
    /// Prepares to sleep, and says whether there is nothing to read.
    pub fn is_idle(&self) -> bool {
        self.member.with(|state, index| {
            let idle = state.arm(&state.bound.queues[index].endpoints.clone());
            idle && state.bound.queues[index].backlog.is_empty()
        })
    }

    /// Makes progress, and says whether there is something to read.
    pub fn poll(&self) -> bool {
        self.member.with(|state, index| {
            state.drive(index, &mut Reader::NONE.clone());
            !state.bound.queues[index].backlog.is_empty()
        })
    }

    /// # Safety
    /// While the reader is in use, `buffer` is valid for `room` entries of this queue's format.
    #[inline(always)]
    unsafe fn reader(&self, buffer: *mut c_void, room: usize) -> Reader {
        Reader { queue: self.member.index, format: self.format, next: buffer.cast(), room, written: 0 }
    }
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_cq_attr,
    opened: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's contract.
    let (domain, attributes, opened) = unsafe { (Arc::<Domain>::of(domain), &mut *attributes, &mut *opened) };
    status(|| {
        require(attributes.format <= FI_CQ_FORMAT_TAGGED, FI_EINVAL)?;
        require(attributes.flags & !FI_AFFINITY == 0, FI_EBADFLAGS)?;
        if attributes.format == FI_CQ_FORMAT_UNSPEC {
            attributes.format = FI_CQ_FORMAT_CONTEXT;
        }
        // SAFETY: the caller's contract.
        let waiter = unsafe { Waiter::of_kind(attributes.wait_obj, attributes.wait_set) }?;
        let queue = Queue {
            backlog: VecDeque::new(),
            error_data: Vec::new(),
            endpoints: Vec::new(),
            poll_sets: 0,
            waiter: waiter.clone(),
        };
        let member = Member::new(domain, |state| state.bound.queues.insert(queue));
        let cq = Cq {
            member,
            format: attributes.format,
            waiter: waiter.clone(),
            signalled: AtomicBool::new(false),
        };
        *opened = cq.publish(fid_cq { fid: Cq::fid(context), ops: OPS });
        wait::join(waiter.as_deref(), *opened);
        Ok(())
    })
}

unsafe extern "C" fn close(cq: *mut fid) -> c_int {
    status(|| {
        // SAFETY: the caller's contract.
        let Cq { member, waiter, .. } = unsafe { Cq::of(cq) };
        let is_unused = |queue: &Queue| queue.endpoints.is_empty() && queue.poll_sets == 0;
        wait::leave(waiter.as_deref(), cq, || member.remove(|bound| &mut bound.queues, is_unused))?;
        // SAFETY: the caller's contract.
        drop(unsafe { Cq::free(cq) });
        Ok(())
    })
}

unsafe extern "C" fn control(cq: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the caller's contract.
    status(|| unsafe { wait::control(Cq::of(cq).waiter.as_deref(), command, argument) })
}

unsafe extern "C" fn read(cq: *mut fid_cq, buffer: *mut c_void, room: usize) -> isize {
    // SAFETY: the caller's contract.
    let (cq, mut reader) = unsafe { (Cq::of(cq), Cq::of(cq).reader(buffer, room)) };
    count(|| {
        cq.member.with(|state, index| {
            let queue = &mut state.bound.queues[index];
            while queue.move_one(&mut reader).is_some() {}
            if !queue.backlog.is_empty() {
                reader.pass(index);
            }
            // Even with a backlog, or a loop of probes that find nothing would never see its message.
            state.drive(index, &mut reader);
            state.bound.queues[index].outcome(&reader)
        })
    })
}

unsafe extern "C" fn readfrom(
    cq: *mut fid_cq,
    buffer: *mut c_void,
    room: usize,
    sources: *mut fi_addr_t,
) -> isize {
    // SAFETY: the caller's contract.
    let (cq, mut reader) = unsafe { (Cq::of(cq), Cq::of(cq).reader(buffer, room)) };
    count(|| {
        cq.member.with(|state, index| {
            state.drive(index, &mut Reader::NONE.clone());
            while let Some(origin) = state.bound.queues[index].move_one(&mut reader) {
                if !sources.is_null() {
                    // SAFETY: there is one for each entry that there is room for.
                    unsafe { sources.add(reader.written - 1).write(state.source(origin)) };
                }
            }
            state.bound.queues[index].outcome(&reader)
        })
    })
}

unsafe extern "C" fn sread(
    cq: *mut fid_cq,
    buffer: *mut c_void,
    room: usize,
    threshold: *const c_void,
    timeout_ms: c_int,
) -> isize {
    // SAFETY: the caller's contract.
    unsafe { sreadfrom(cq, buffer, room, std::ptr::null_mut(), threshold, timeout_ms) }
}

/// The threshold is only a hint, by the manual.
unsafe extern "C" fn sreadfrom(
    handle: *mut fid_cq,
    buffer: *mut c_void,
    room: usize,
    sources: *mut fi_addr_t,
    _threshold: *const c_void,
    timeout_ms: c_int,
) -> isize {
    // SAFETY: the caller's contract.
    let cq = unsafe { Cq::of(handle) };
    let attempt = || {
        // SAFETY: the caller's contract is the same for both calls.
        let entries = unsafe { readfrom(handle, buffer, room, sources) };
        match usize::try_from(entries).map_err(|_| Errno(-entries as c_int)) {
            Err(Errno(FI_EAGAIN)) if cq.signalled.swap(false, SeqCst) => Ok(None),
            outcome => outcome.map(Some),
        }
    };
    // Arming silences the bell, so the flag is looked at afterwards.
    let is_idle = || cq.is_idle() && !cq.signalled.load(SeqCst);
    count(|| {
        cq.waiter
            .as_ref()
            .ok_or(Errno(FI_EINVAL))?
            .block(timeout_ms, attempt, is_idle)?
            .ok_or(Errno(FI_EAGAIN))
    })
}

unsafe extern "C" fn signal(cq: *mut fid_cq) -> c_int {
    // SAFETY: the caller's contract.
    let cq = unsafe { Cq::of(cq) };
    status(|| {
        let waiter = cq.waiter.as_ref().ok_or(Errno(FI_EINVAL))?;
        cq.signalled.store(true, SeqCst);
        waiter.ring();
        Ok(())
    })
}

unsafe extern "C" fn readerr(cq: *mut fid_cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    // SAFETY: the caller's contract.
    let (cq, out_fields) = unsafe { (Cq::of(cq), &mut *out) };
    let api_version = cq.member.domain.fabric.api_version();
    count(|| {
        cq.member.with(|state, index| {
            let queue = &mut state.bound.queues[index];
            let oldest = queue.backlog.pop_front_if(|(waiting, _)| matches!(waiting, Waiting::Failed(_)));
            let Some((Waiting::Failed(Failed { entry, lost, failure }), origin)) = oldest else {
                return Err(Errno(FI_EAGAIN));
            };
            let fi_cq_err_entry {
                op_context,
                flags,
                len,
                buf,
                data,
                tag,
                olen,
                err,
                prov_errno,
                err_data,
                err_data_size,
            } = out_fields;
            Entry { op_context: *op_context, flags: *flags, len: *len, buf: *buf, data: *data, tag: *tag } =
                entry;
            (*olen, *err, *prov_errno) = (lost, failure.errno.0, failure.provider_errno(true));
            queue.error_data = failure.error_data();
            // SAFETY: the caller's contract.
            unsafe { failure::hand_over(&mut queue.error_data, true, api_version, err_data, err_data_size) };
            if api_version >= version(1, 20) {
                // SAFETY: from that version on, the entry ends with the source.
                unsafe { out.add(1).cast::<fi_addr_t>().write(state.source(origin)) };
            }
            Ok(1)
        })
    })
}
