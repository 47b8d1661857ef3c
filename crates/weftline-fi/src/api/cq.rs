//! The calls on a completion queue.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use weftline::raw::Ahead;

use super::wait;
use crate::abi::*;
use crate::boundary::*;
use crate::cq::{Entry, Failed, Queue, Reader};
use crate::domain::{Domain, Member};
use crate::failure;
use crate::wait::Waiter;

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
    read: read_any,
    readfrom,
    readerr,
    sread,
    sreadfrom,
    signal,
    strerror: failure::describe,
};

/// An MPI reads entries of this format.
const TAGGED_OPS: &fi_ops_cq = &fi_ops_cq { read: read_tagged, ..*OPS };

impl Cq {
    /// Prepares to sleep, and says whether there is nothing to read.
    pub fn is_idle(&self) -> bool {
        self.member.with(|state, index| {
            let idle = state.arm(&state.bound.queues[index].endpoints.clone());
            idle && !state.bound.queues[index].has_backlog()
        })
    }

    /// Makes progress, and says whether there is something to read.
    pub fn poll(&self) -> bool {
        self.member.with(|state, index| {
            state.drive(index, &mut Reader::NONE.clone());
            state.bound.queues[index].has_backlog()
        })
    }

    /// Takes tagged entries from the queue's one endpoint, if nothing is ahead of them. Returns how many.
    ///
    /// # Safety
    /// As for [`Self::reader`].
    #[inline(always)]
    unsafe fn read_plainly(&self, ahead: Ahead, buffer: *mut c_void, room: usize) -> Option<usize> {
        self.member.domain.state.try_unlocked(
            #[inline(always)]
            |state| {
                let queue = state.bound.queues.get_mut(self.member.index)?;
                let &[endpoint] = &queue.endpoints[..] else { return None };
                if room == 0 || queue.has_backlog() || !queue.may_skip_progress() {
                    return None;
                }
                // SAFETY: promised by the caller.
                let mut reader = unsafe { Reader::new(self.member.index, FI_CQ_FORMAT_TAGGED, buffer, room) };
                state.endpoints.get_mut(endpoint)?.reliable()?.read_plainly(ahead, &mut reader);
                Some(reader.written()).filter(|&written| written > 0)
            },
        )
    }

    /// # Safety
    /// While the reader is in use, `buffer` is valid for `room` entries of this queue's format.
    #[inline(always)]
    unsafe fn reader(&self, buffer: *mut c_void, room: usize) -> Reader {
        // SAFETY: promised by the caller.
        unsafe { Reader::new(self.member.index, self.format, buffer, room) }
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
        let waiter = unsafe { wait::waiter_for(attributes.wait_obj, attributes.wait_set) }?;
        let member = Member::new(domain, |state| state.bound.queues.insert(Queue::new(waiter.clone())));
        let cq = Cq {
            member,
            format: attributes.format,
            waiter: waiter.clone(),
            signalled: AtomicBool::new(false),
        };
        let ops = if attributes.format == FI_CQ_FORMAT_TAGGED { TAGGED_OPS } else { OPS };
        *opened = cq.publish(fid_cq { fid: Cq::fid(context), ops });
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

unsafe extern "C" fn read_tagged(cq: *mut fid_cq, buffer: *mut c_void, room: usize) -> isize {
    // SAFETY: the caller's contract.
    let entries = attempt(|| unsafe { Cq::of(cq).read_plainly(Ahead::InRing, buffer, room) });
    // SAFETY: the caller's contract.
    entries.unwrap_or_else(|| unsafe { read_packet(cq, buffer, room) })
}

/// Apart, since it makes calls.
#[inline(never)]
unsafe extern "C" fn read_packet(cq: *mut fid_cq, buffer: *mut c_void, room: usize) -> isize {
    // SAFETY: the caller's contract.
    let entries = attempt(|| unsafe { Cq::of(cq).read_plainly(Ahead::Anywhere, buffer, room) });
    // SAFETY: the caller's contract.
    entries.unwrap_or_else(|| unsafe { read_any(cq, buffer, room) })
}

#[inline(never)]
unsafe extern "C" fn read_any(cq: *mut fid_cq, buffer: *mut c_void, room: usize) -> isize {
    // SAFETY: the caller's contract.
    let (cq, mut reader) = unsafe { (Cq::of(cq), Cq::of(cq).reader(buffer, room)) };
    count(|| {
        cq.member.with(|state, index| {
            let queue = &mut state.bound.queues[index];
            while queue.move_one(&mut reader).is_some() {}
            if reader.is_full() && queue.may_skip_progress() {
                return Ok(reader.written());
            } else if queue.has_backlog() {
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
                    unsafe { sources.add(reader.written() - 1).write(state.source(origin)) };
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
            let (Failed { entry, lost, failure }, origin) = queue.take_failed().ok_or(Errno(FI_EAGAIN))?;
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
