//! The C signatures of the transfers, each put into the one form that its kind of operation has.

use weftline::limits::MAX_ATOMIC_BYTES;
use weftline::raw::Bytes;

use super::Ep;
use crate::abi::*;
use crate::boundary::*;
use crate::endpoint::Descriptors::{List, One};
use crate::endpoint::Flags::{Default, Given, Inject};
use crate::endpoint::{
    Access, Atomic, Descriptors, Elements, Endpoint, Family, Flags, Message, operation, total_len,
};

type Pointer = *mut c_void;
type Constant = *const c_void;
type Iov = *const iovec;
type Ioc = *const fi_ioc;
type Pointers = *mut Pointer;

const NO_CONTEXT: Pointer = std::ptr::null_mut();
const HOST: Descriptors = Descriptors::None;
const DATA: u64 = FI_REMOTE_CQ_DATA;

/// Defines C functions that take an endpoint's handle and then these arguments, and call its method.
macro_rules! transfers {
    ($with:ident: $($(#[$attribute:meta])? $name:ident($($argument:tt: $type:ty),*) => $method:ident($($value:expr),*);)*) => {$(
        $(#[$attribute])?
        unsafe extern "C" fn $name(handle: *mut fid_ep, $($argument: $type),*) -> isize {
            // SAFETY: the caller's contract, which is also all that the method and its arguments need.
            count(|| unsafe { Ep::of(handle).$with(|endpoint, bound| endpoint.$method(bound, $($value),*)) }.map(|()| 0))
        }
    )*};
}

/// The same for messages, which first try the method for [plain](crate::endpoint) ones.
macro_rules! messages {
    ($($name:ident($($argument:tt: $type:ty),*) => $method:ident($message:expr);)*) => {$(
        unsafe extern "C" fn $name(handle: *mut fid_ep, $($argument: $type),*) -> isize {
            transfers! { with: #[inline(never)] $name($($argument: $type),*) => $method($message); }
            // SAFETY: as above.
            let done = attempt(#[inline(always)] || unsafe {
                Ep::of(handle)
                    .with_unlocked(#[inline(always)] |endpoint| plainly!($method)(endpoint, $message))
                    .map(|()| 0)
            });
            // SAFETY: as above.
            done.unwrap_or_else(|| unsafe { $name(handle, $($argument),*) })
        }
    )*};
}

macro_rules! plainly {
    (send) => {
        Endpoint::send_plainly
    };
    (receive) => {
        Endpoint::receive_plainly
    };
}

#[inline(always)]
fn one(start: Constant, len: usize) -> [Bytes; 1] {
    [Bytes::new(start.cast(), len)]
}

#[inline(always)]
fn message(
    (parts, descriptors): (&[Bytes], Descriptors),
    address: fi_addr_t,
    tag: Option<u64>,
    word: u64,
    context: Pointer,
    flags: Flags,
) -> Message<'_> {
    Message { parts, descriptors, address, tag, word, context, flags }
}

/// # Safety
/// The caller's contract for the list in `m`.
#[inline(always)]
unsafe fn untagged<'a>(m: fi_msg, word: u64, flags: u64) -> Message<'a> {
    // SAFETY: promised by the caller.
    message(
        (unsafe { many(m.msg_iov, m.iov_count) }, List(m.desc)),
        m.addr,
        None,
        word,
        m.context,
        Given(flags),
    )
}

/// # Safety
/// The caller's contract for the list in `m`, which a peek or a discard need not have.
#[inline(always)]
unsafe fn tagged<'a>(m: fi_msg_tagged, word: u64, flags: u64) -> Message<'a> {
    let count = if flags & (FI_PEEK | FI_DISCARD) == 0 { m.iov_count } else { 0 };
    // SAFETY: promised by the caller.
    message(
        (unsafe { many(m.msg_iov, count) }, List(m.desc)),
        m.addr,
        Some(m.tag),
        word,
        m.context,
        Given(flags),
    )
}

fn access(address: fi_addr_t, offset: u64, key: u64, context: Pointer, flags: Flags) -> Access {
    Access { address, offset, key, context, flags }
}

/// # Safety
/// The caller's contract for the lists in `m`.
unsafe fn rma_access(m: fi_msg_rma, flags: u64) -> Result<Access> {
    // SAFETY: promised by the caller.
    let (local, remote) = unsafe { (many(m.msg_iov, m.iov_count), slice(m.rma_iov, m.rma_iov_count)) };
    match remote {
        [only] if total_len(local) <= only.len => {
            Ok(access(m.addr, only.addr, only.key, m.context, Given(flags)))
        }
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

fn run_of(start: Constant, count: usize) -> [fi_ioc; 1] {
    [fi_ioc { addr: start.cast_mut(), count }]
}

fn elements(parts: &[fi_ioc], descriptors: Descriptors) -> Elements<'_> {
    Elements { parts, descriptors }
}

/// # Safety
/// The caller's contract for the list in `m`.
unsafe fn operands_of<'a>(m: fi_msg_atomic) -> Elements<'a> {
    // SAFETY: promised by the caller.
    elements(unsafe { slice(m.msg_iov, m.iov_count) }, List(m.desc))
}

fn update(datatype: u32, op: u32, operands: Elements<'_>) -> Atomic<'_> {
    Atomic {
        family: Family::Write,
        datatype,
        op,
        operands,
        compared: Elements::NONE,
        results: Elements::NONE,
    }
}

fn fetch<'a>(datatype: u32, op: u32, operands: Elements<'a>, results: Elements<'a>) -> Atomic<'a> {
    Atomic { family: Family::Fetch, results, ..update(datatype, op, operands) }
}

fn compare(datatype: u32, op: u32, [operands, compared, results]: [Elements<'_>; 3]) -> Atomic<'_> {
    Atomic { family: Family::Compare, datatype, op, operands, compared, results }
}

/// Defines the table of untagged transfers for the endpoints that `$with` reaches.
macro_rules! untagged_table {
    ($with:ident) => {{
        transfers! { $with:
            recv(start: Pointer, len: usize, desc: Pointer, from: fi_addr_t, context: Pointer)
                => receive(message((&one(start, len), One(desc)), from, None, 0, context, Default(0)));
            recvv(parts: Iov, descs: Pointers, count: usize, from: fi_addr_t, context: Pointer)
                => receive(message((many(parts, count), List(descs)), from, None, 0, context, Default(0)));
            recvmsg(m: *const fi_msg, flags: u64)
                => receive(untagged(*m, 0, flags));
            send(start: Constant, len: usize, desc: Pointer, to: fi_addr_t, context: Pointer)
                => send(message((&one(start, len), One(desc)), to, None, 0, context, Default(0)));
            sendv(parts: Iov, descs: Pointers, count: usize, to: fi_addr_t, context: Pointer)
                => send(message((many(parts, count), List(descs)), to, None, 0, context, Default(0)));
            sendmsg(m: *const fi_msg, flags: u64)
                => send(untagged(*m, (*m).data, flags));
            senddata(start: Constant, len: usize, desc: Pointer, data: u64, to: fi_addr_t, context: Pointer)
                => send(message((&one(start, len), One(desc)), to, None, data, context, Default(DATA)));
            inject(start: Constant, len: usize, to: fi_addr_t)
                => send(message((&one(start, len), HOST), to, None, 0, NO_CONTEXT, Inject(0)));
            injectdata(start: Constant, len: usize, data: u64, to: fi_addr_t)
                => send(message((&one(start, len), HOST), to, None, data, NO_CONTEXT, Inject(DATA)));
        }
        let size = size_of::<fi_ops_msg>();
        fi_ops_msg { size, recv, recvv, recvmsg, send, sendv, sendmsg, inject, senddata, injectdata }
    }};
}

pub const MSG: &fi_ops_msg = &untagged_table!(with);
/// A datagram has no room for completion data.
pub const DATAGRAMS: &fi_ops_msg =
    &fi_ops_msg { senddata: absent7, injectdata: absent5, ..untagged_table!(with_datagrams) };

messages! {
    trecv(start: Pointer, len: usize, desc: Pointer, from: fi_addr_t, tag: u64, ignore: u64, context: Pointer)
        => receive(message((&one(start, len), One(desc)), from, Some(tag), ignore, context, Default(0)));
    trecvv(parts: Iov, descs: Pointers, count: usize, from: fi_addr_t, tag: u64, ignore: u64, context: Pointer)
        => receive(message((many(parts, count), List(descs)), from, Some(tag), ignore, context, Default(0)));
    trecvmsg(m: *const fi_msg_tagged, flags: u64)
        => receive(tagged(*m, (*m).ignore, flags));
    tsend(start: Constant, len: usize, desc: Pointer, to: fi_addr_t, tag: u64, context: Pointer)
        => send(message((&one(start, len), One(desc)), to, Some(tag), 0, context, Default(0)));
    tsendv(parts: Iov, descs: Pointers, count: usize, to: fi_addr_t, tag: u64, context: Pointer)
        => send(message((many(parts, count), List(descs)), to, Some(tag), 0, context, Default(0)));
    tsendmsg(m: *const fi_msg_tagged, flags: u64)
        => send(tagged(*m, (*m).data, flags));
    tsenddata(start: Constant, len: usize, desc: Pointer, data: u64, to: fi_addr_t, tag: u64, context: Pointer)
        => send(message((&one(start, len), One(desc)), to, Some(tag), data, context, Default(DATA)));
    tinject(start: Constant, len: usize, to: fi_addr_t, tag: u64)
        => send(message((&one(start, len), HOST), to, Some(tag), 0, NO_CONTEXT, Inject(0)));
    tinjectdata(start: Constant, len: usize, data: u64, to: fi_addr_t, tag: u64)
        => send(message((&one(start, len), HOST), to, Some(tag), data, NO_CONTEXT, Inject(DATA)));
}

transfers! { with:
    read(start: Pointer, len: usize, desc: Pointer, from: fi_addr_t, at: u64, key: u64, context: Pointer)
        => read(access(from, at, key, context, Default(0)), &one(start, len), One(desc));
    readv(parts: Iov, descs: Pointers, count: usize, from: fi_addr_t, at: u64, key: u64, context: Pointer)
        => read(access(from, at, key, context, Default(0)), many(parts, count), List(descs));
    readmsg(m: *const fi_msg_rma, flags: u64)
        => read(rma_access(*m, flags)?, many((*m).msg_iov, (*m).iov_count), List((*m).desc));
    write(start: Constant, len: usize, desc: Pointer, to: fi_addr_t, at: u64, key: u64, context: Pointer)
        => write(access(to, at, key, context, Default(0)), &one(start, len), One(desc), 0);
    writev(parts: Iov, descs: Pointers, count: usize, to: fi_addr_t, at: u64, key: u64, context: Pointer)
        => write(access(to, at, key, context, Default(0)), many(parts, count), List(descs), 0);
    writemsg(m: *const fi_msg_rma, flags: u64)
        => write(rma_access(*m, flags)?, many((*m).msg_iov, (*m).iov_count), List((*m).desc), (*m).data);
    writedata(start: Constant, len: usize, desc: Pointer, data: u64, to: fi_addr_t, at: u64, key: u64,
              context: Pointer)
        => write(access(to, at, key, context, Default(DATA)), &one(start, len), One(desc), data);
    inject_write(start: Constant, len: usize, to: fi_addr_t, at: u64, key: u64)
        => write(access(to, at, key, NO_CONTEXT, Inject(0)), &one(start, len), HOST, 0);
    inject_writedata(start: Constant, len: usize, data: u64, to: fi_addr_t, at: u64, key: u64)
        => write(access(to, at, key, NO_CONTEXT, Inject(DATA)), &one(start, len), HOST, data);

    atomic(start: Constant, count: usize, desc: Pointer, to: fi_addr_t, at: u64, key: u64, datatype: u32,
           op: u32, context: Pointer)
        => atomic(access(to, at, key, context, Default(0)),
                  update(datatype, op, elements(&run_of(start, count), One(desc))));
    atomicv(parts: Ioc, descs: Pointers, count: usize, to: fi_addr_t, at: u64, key: u64, datatype: u32,
            op: u32, context: Pointer)
        => atomic(access(to, at, key, context, Default(0)),
                  update(datatype, op, elements(slice(parts, count), List(descs))));
    atomicmsg(m: *const fi_msg_atomic, flags: u64)
        => atomic(atomic_access(*m, flags)?, update((*m).datatype, (*m).op, operands_of(*m)));
    inject_atomic(start: Constant, count: usize, to: fi_addr_t, at: u64, key: u64, datatype: u32, op: u32)
        => atomic(access(to, at, key, NO_CONTEXT, Inject(0)),
                  update(datatype, op, elements(&run_of(start, count), HOST)));
    fetch_atomic(start: Constant, count: usize, desc: Pointer, results: Pointer, result_desc: Pointer,
                 to: fi_addr_t, at: u64, key: u64, datatype: u32, op: u32, context: Pointer)
        => atomic(access(to, at, key, context, Default(0)),
                  fetch(datatype, op, elements(&run_of(start, count), One(desc)),
                        elements(&run_of(results, count), One(result_desc))));
    fetch_atomicv(parts: Ioc, descs: Pointers, count: usize, results: *mut fi_ioc, result_descs: Pointers,
                  result_count: usize, to: fi_addr_t, at: u64, key: u64, datatype: u32, op: u32,
                  context: Pointer)
        => atomic(access(to, at, key, context, Default(0)),
                  fetch(datatype, op, elements(slice(parts, count), List(descs)),
                        elements(slice(results, result_count), List(result_descs))));
    fetch_atomicmsg(m: *const fi_msg_atomic, results: *mut fi_ioc, result_descs: Pointers,
                    result_count: usize, flags: u64)
        => atomic(atomic_access(*m, flags)?,
                  fetch((*m).datatype, (*m).op, operands_of(*m),
                        elements(slice(results, result_count), List(result_descs))));
    compare_atomic(start: Constant, count: usize, desc: Pointer, compared: Constant, compared_desc: Pointer,
                   results: Pointer, result_desc: Pointer, to: fi_addr_t, at: u64, key: u64, datatype: u32,
                   op: u32, context: Pointer)
        => atomic(access(to, at, key, context, Default(0)),
                  compare(datatype, op, [elements(&run_of(start, count), One(desc)),
                                         elements(&run_of(compared, count), One(compared_desc)),
                                         elements(&run_of(results, count), One(result_desc))]));
    compare_atomicv(parts: Ioc, descs: Pointers, count: usize, compared: Ioc, compared_descs: Pointers,
                    compared_count: usize, results: *mut fi_ioc, result_descs: Pointers, result_count: usize,
                    to: fi_addr_t, at: u64, key: u64, datatype: u32, op: u32, context: Pointer)
        => atomic(access(to, at, key, context, Default(0)),
                  compare(datatype, op, [elements(slice(parts, count), List(descs)),
                                         elements(slice(compared, compared_count), List(compared_descs)),
                                         elements(slice(results, result_count), List(result_descs))]));
    compare_atomicmsg(m: *const fi_msg_atomic, compared: Ioc, compared_descs: Pointers, compared_count: usize,
                      results: *mut fi_ioc, result_descs: Pointers, result_count: usize, flags: u64)
        => atomic(atomic_access(*m, flags)?,
                  compare((*m).datatype, (*m).op,
                          [operands_of(*m), elements(slice(compared, compared_count), List(compared_descs)),
                           elements(slice(results, result_count), List(result_descs))]));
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

pub unsafe extern "C" fn query_atomic(
    _domain: *mut fid_domain,
    datatype: u32,
    op: u32,
    attributes: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    status(|| {
        let family = match flags {
            0 => Family::Write,
            FI_FETCH_ATOMIC => Family::Fetch,
            FI_COMPARE_ATOMIC => Family::Compare,
            _ => return Err(Errno(if flags & FI_TAGGED != 0 { FI_EOPNOTSUPP } else { FI_EBADFLAGS })),
        };
        let size = operation(family, datatype, op)?.1.size();
        // SAFETY: the caller's contract.
        unsafe { attributes.as_mut() }
            .into_iter()
            .for_each(|out| *out = fi_atomic_attr { count: MAX_ATOMIC_BYTES / size, size });
        Ok(())
    })
}
