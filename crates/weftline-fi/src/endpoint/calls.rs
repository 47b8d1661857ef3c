//! The C signatures of the transfers, each put into the one form that its kind of operation has.

use weftline::limits::MAX_ATOMIC_BYTES;
use weftline::raw::Bytes;

use super::Flags::{Default, Given, Inject};
use super::access::{Access, Atomic, Family, operation};
use super::messages::Message;
use super::{Ep, Flags};
use crate::abi::*;
use crate::boundary::*;

type Pointer = *mut c_void;
type Constant = *const c_void;
type Iov = *const libc::iovec;
type Ioc = *const fi_ioc;
type Descriptors = *mut Pointer;

const NO_CONTEXT: Pointer = std::ptr::null_mut();
const DATA: u64 = FI_REMOTE_CQ_DATA;

/// Defines C functions that take an endpoint's handle and then these arguments, and call its method.
macro_rules! transfers {
    ($($name:ident($($argument:tt: $type:ty),*) => $method:ident($($value:expr),*);)*) => {$(
        unsafe extern "C" fn $name(handle: *mut fid_ep, $($argument: $type),*) -> isize {
            // SAFETY: the caller's contract, which is also all that the method and its arguments need.
            count(|| unsafe { Ep::of(handle).with(|endpoint, bound| endpoint.$method(bound, $($value),*)) }.map(|()| 0))
        }
    )*};
}

#[inline(always)]
fn one(start: Constant, len: usize) -> [Bytes; 1] {
    [Bytes::new(start.cast(), len)]
}

/// # Safety
/// As for [`slice`].
#[inline(always)]
pub(super) unsafe fn many<'a>(parts: Iov, count: usize) -> &'a [Bytes] {
    // SAFETY: promised by the caller, and `Bytes` is laid out as an `iovec`.
    unsafe { slice(parts.cast(), count) }
}

#[inline(always)]
fn message(
    parts: &[Bytes],
    address: fi_addr_t,
    tag: Option<u64>,
    word: u64,
    context: Pointer,
    flags: Flags,
) -> Message<'_> {
    Message { parts, address, tag, word, context, flags }
}

/// # Safety
/// The caller's contract for the list in `m`.
#[inline(always)]
unsafe fn untagged<'a>(m: fi_msg, word: u64, flags: u64) -> Message<'a> {
    // SAFETY: promised by the caller.
    message(unsafe { many(m.msg_iov, m.iov_count) }, m.addr, None, word, m.context, Given(flags))
}

/// # Safety
/// The caller's contract for the list in `m`, which a peek or a discard need not have.
#[inline(always)]
unsafe fn tagged<'a>(m: fi_msg_tagged, word: u64, flags: u64) -> Message<'a> {
    let count = if flags & (FI_PEEK | FI_DISCARD) == 0 { m.iov_count } else { 0 };
    // SAFETY: promised by the caller.
    message(unsafe { many(m.msg_iov, count) }, m.addr, Some(m.tag), word, m.context, Given(flags))
}

fn access(address: fi_addr_t, offset: u64, key: u64, context: Pointer, flags: Flags) -> Access {
    Access { address, offset, key, context, flags }
}

/// # Safety
/// The caller's contract for the lists in `m`.
unsafe fn rma_access(m: fi_msg_rma, flags: u64) -> Result<Access> {
    // SAFETY: promised by the caller.
    let (local, remote) = unsafe { (many(m.msg_iov, m.iov_count), slice(m.rma_iov, m.rma_iov_count)) };
    let len = local.iter().fold(0usize, |len, part| len.saturating_add(part.len));
    match remote {
        [only] if len <= only.len => Ok(access(m.addr, only.addr, only.key, m.context, Given(flags))),
        _ => Err(Errno(FI_EINVAL)),
    }
}

/// # Safety
/// The caller's contract for the lists in `m`.
unsafe fn atomic_access(m: fi_msg_atomic, flags: u64) -> Result<Access> {
    // SAFETY: promised by the caller.
    match unsafe { slice(m.rma_iov, m.rma_iov_count) } {
        [only] => Ok(access(m.addr, only.addr, only.key, m.context, Given(flags))),
        _ => Err(Errno(FI_EINVAL)),
    }
}

fn elements(start: Constant, count: usize) -> [fi_ioc; 1] {
    [fi_ioc { addr: start.cast_mut(), count }]
}

fn update(datatype: u32, op: u32, operands: &[fi_ioc]) -> Atomic<'_> {
    Atomic { family: Family::Write, datatype, op, operands, compared: &[], results: &[] }
}

fn fetch<'a>(datatype: u32, op: u32, operands: &'a [fi_ioc], results: &'a [fi_ioc]) -> Atomic<'a> {
    Atomic { family: Family::Fetch, results, ..update(datatype, op, operands) }
}

fn compare<'a>(datatype: u32, op: u32, [operands, compared, results]: [&'a [fi_ioc]; 3]) -> Atomic<'a> {
    Atomic { family: Family::Compare, datatype, op, operands, compared, results }
}

transfers! {
    recv(start: Pointer, len: usize, _: Pointer, from: fi_addr_t, context: Pointer)
        => receive(message(&one(start, len), from, None, 0, context, Default(0)));
    recvv(parts: Iov, _: Descriptors, count: usize, from: fi_addr_t, context: Pointer)
        => receive(message(many(parts, count), from, None, 0, context, Default(0)));
    recvmsg(m: *const fi_msg, flags: u64)
        => receive(untagged(*m, 0, flags));
    send(start: Constant, len: usize, _: Pointer, to: fi_addr_t, context: Pointer)
        => send(message(&one(start, len), to, None, 0, context, Default(0)));
    sendv(parts: Iov, _: Descriptors, count: usize, to: fi_addr_t, context: Pointer)
        => send(message(many(parts, count), to, None, 0, context, Default(0)));
    sendmsg(m: *const fi_msg, flags: u64)
        => send(untagged(*m, (*m).data, flags));
    senddata(start: Constant, len: usize, _: Pointer, data: u64, to: fi_addr_t, context: Pointer)
        => send(message(&one(start, len), to, None, data, context, Default(DATA)));
    inject(start: Constant, len: usize, to: fi_addr_t)
        => send(message(&one(start, len), to, None, 0, NO_CONTEXT, Inject(0)));
    injectdata(start: Constant, len: usize, data: u64, to: fi_addr_t)
        => send(message(&one(start, len), to, None, data, NO_CONTEXT, Inject(DATA)));

    trecv(start: Pointer, len: usize, _: Pointer, from: fi_addr_t, tag: u64, ignore: u64, context: Pointer)
        => receive(message(&one(start, len), from, Some(tag), ignore, context, Default(0)));
    trecvv(parts: Iov, _: Descriptors, count: usize, from: fi_addr_t, tag: u64, ignore: u64, context: Pointer)
        => receive(message(many(parts, count), from, Some(tag), ignore, context, Default(0)));
    trecvmsg(m: *const fi_msg_tagged, flags: u64)
        => receive(tagged(*m, (*m).ignore, flags));
    tsend(start: Constant, len: usize, _: Pointer, to: fi_addr_t, tag: u64, context: Pointer)
        => send(message(&one(start, len), to, Some(tag), 0, context, Default(0)));
    tsendv(parts: Iov, _: Descriptors, count: usize, to: fi_addr_t, tag: u64, context: Pointer)
        => send(message(many(parts, count), to, Some(tag), 0, context, Default(0)));
    tsendmsg(m: *const fi_msg_tagged, flags: u64)
        => send(tagged(*m, (*m).data, flags));
    tsenddata(start: Constant, len: usize, _: Pointer, data: u64, to: fi_addr_t, tag: u64, context: Pointer)
        => send(message(&one(start, len), to, Some(tag), data, context, Default(DATA)));
    tinject(start: Constant, len: usize, to: fi_addr_t, tag: u64)
        => send(message(&one(start, len), to, Some(tag), 0, NO_CONTEXT, Inject(0)));
    tinjectdata(start: Constant, len: usize, data: u64, to: fi_addr_t, tag: u64)
        => send(message(&one(start, len), to, Some(tag), data, NO_CONTEXT, Inject(DATA)));

    read(start: Pointer, len: usize, _: Pointer, from: fi_addr_t, at: u64, key: u64, context: Pointer)
        => read(access(from, at, key, context, Default(0)), &one(start, len));
    readv(parts: Iov, _: Descriptors, count: usize, from: fi_addr_t, at: u64, key: u64, context: Pointer)
        => read(access(from, at, key, context, Default(0)), many(parts, count));
    readmsg(m: *const fi_msg_rma, flags: u64)
        => read(rma_access(*m, flags)?, many((*m).msg_iov, (*m).iov_count));
    write(start: Constant, len: usize, _: Pointer, to: fi_addr_t, at: u64, key: u64, context: Pointer)
        => write(access(to, at, key, context, Default(0)), &one(start, len), 0);
    writev(parts: Iov, _: Descriptors, count: usize, to: fi_addr_t, at: u64, key: u64, context: Pointer)
        => write(access(to, at, key, context, Default(0)), many(parts, count), 0);
    writemsg(m: *const fi_msg_rma, flags: u64)
        => write(rma_access(*m, flags)?, many((*m).msg_iov, (*m).iov_count), (*m).data);
    writedata(start: Constant, len: usize, _: Pointer, data: u64, to: fi_addr_t, at: u64, key: u64,
              context: Pointer)
        => write(access(to, at, key, context, Default(DATA)), &one(start, len), data);
    inject_write(start: Constant, len: usize, to: fi_addr_t, at: u64, key: u64)
        => write(access(to, at, key, NO_CONTEXT, Inject(0)), &one(start, len), 0);
    inject_writedata(start: Constant, len: usize, data: u64, to: fi_addr_t, at: u64, key: u64)
        => write(access(to, at, key, NO_CONTEXT, Inject(DATA)), &one(start, len), data);

    atomic(start: Constant, count: usize, _: Pointer, to: fi_addr_t, at: u64, key: u64, datatype: u32,
           op: u32, context: Pointer)
        => atomic(access(to, at, key, context, Default(0)), update(datatype, op, &elements(start, count)));
    atomicv(parts: Ioc, _: Descriptors, count: usize, to: fi_addr_t, at: u64, key: u64, datatype: u32,
            op: u32, context: Pointer)
        => atomic(access(to, at, key, context, Default(0)), update(datatype, op, slice(parts, count)));
    atomicmsg(m: *const fi_msg_atomic, flags: u64)
        => atomic(atomic_access(*m, flags)?,
                  update((*m).datatype, (*m).op, slice((*m).msg_iov, (*m).iov_count)));
    inject_atomic(start: Constant, count: usize, to: fi_addr_t, at: u64, key: u64, datatype: u32, op: u32)
        => atomic(access(to, at, key, NO_CONTEXT, Inject(0)), update(datatype, op, &elements(start, count)));
    fetch_atomic(start: Constant, count: usize, _: Pointer, results: Pointer, _: Pointer, to: fi_addr_t,
                 at: u64, key: u64, datatype: u32, op: u32, context: Pointer)
        => atomic(access(to, at, key, context, Default(0)),
                  fetch(datatype, op, &elements(start, count), &elements(results, count)));
    fetch_atomicv(parts: Ioc, _: Descriptors, count: usize, results: *mut fi_ioc, _: Descriptors,
                  result_count: usize, to: fi_addr_t, at: u64, key: u64, datatype: u32, op: u32,
                  context: Pointer)
        => atomic(access(to, at, key, context, Default(0)),
                  fetch(datatype, op, slice(parts, count), slice(results, result_count)));
    fetch_atomicmsg(m: *const fi_msg_atomic, results: *mut fi_ioc, _: Descriptors, result_count: usize,
                    flags: u64)
        => atomic(atomic_access(*m, flags)?,
                  fetch((*m).datatype, (*m).op, slice((*m).msg_iov, (*m).iov_count),
                        slice(results, result_count)));
    compare_atomic(start: Constant, count: usize, _: Pointer, compared: Constant, _: Pointer,
                   results: Pointer, _: Pointer, to: fi_addr_t, at: u64, key: u64, datatype: u32, op: u32,
                   context: Pointer)
        => atomic(access(to, at, key, context, Default(0)),
                  compare(datatype, op,
                          [&elements(start, count), &elements(compared, count), &elements(results, count)]));
    compare_atomicv(parts: Ioc, _: Descriptors, count: usize, compared: Ioc, _: Descriptors,
                    compared_count: usize, results: *mut fi_ioc, _: Descriptors, result_count: usize,
                    to: fi_addr_t, at: u64, key: u64, datatype: u32, op: u32, context: Pointer)
        => atomic(access(to, at, key, context, Default(0)),
                  compare(datatype, op, [slice(parts, count), slice(compared, compared_count),
                                         slice(results, result_count)]));
    compare_atomicmsg(m: *const fi_msg_atomic, compared: Ioc, _: Descriptors, compared_count: usize,
                      results: *mut fi_ioc, _: Descriptors, result_count: usize, flags: u64)
        => atomic(atomic_access(*m, flags)?,
                  compare((*m).datatype, (*m).op,
                          [slice((*m).msg_iov, (*m).iov_count), slice(compared, compared_count),
                           slice(results, result_count)]));
}

/// `fi_atomicvalid` and its kin.
unsafe extern "C" fn valid<const FAMILY: usize>(
    _: *mut fid_ep,
    datatype: u32,
    op: u32,
    most: *mut usize,
) -> c_int {
    status(|| {
        let (_, datatype) = operation([Family::Write, Family::Fetch, Family::Compare][FAMILY], datatype, op)?;
        // SAFETY: the caller's contract.
        unsafe { most.as_mut() }.into_iter().for_each(|most| *most = MAX_ATOMIC_BYTES / datatype.size());
        Ok(())
    })
}

pub const MSG: &fi_ops_msg = &fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv,
    recvv,
    recvmsg,
    send,
    sendv,
    sendmsg,
    inject,
    senddata,
    injectdata,
};

pub const TAGGED: &fi_ops_tagged = &fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv: trecv,
    recvv: trecvv,
    recvmsg: trecvmsg,
    send: tsend,
    sendv: tsendv,
    sendmsg: tsendmsg,
    inject: tinject,
    senddata: tsenddata,
    injectdata: tinjectdata,
};

pub const RMA: &fi_ops_rma = &fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read,
    readv,
    readmsg,
    write,
    writev,
    writemsg,
    inject: inject_write,
    writedata,
    injectdata: inject_writedata,
};

pub const ATOMIC: &fi_ops_atomic = &fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    write: atomic,
    writev: atomicv,
    writemsg: atomicmsg,
    inject: inject_atomic,
    readwrite: fetch_atomic,
    readwritev: fetch_atomicv,
    readwritemsg: fetch_atomicmsg,
    compwrite: compare_atomic,
    compwritev: compare_atomicv,
    compwritemsg: compare_atomicmsg,
    writevalid: valid::<0>,
    readwritevalid: valid::<1>,
    compwritevalid: valid::<2>,
};
