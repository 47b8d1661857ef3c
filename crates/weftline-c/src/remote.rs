//! Access to peers' regions.

use std::ffi::c_void;
use std::ptr::null_mut;

use weftline::raw::{AtomicOp, Bytes, Datatype, List, Post, Posted, Raw};
use weftline::{Error, Fault, Key, Piece, Remote, Result, limits};

use crate::address::{one_peer, weftline_peer};
use crate::boundary::{bytes, call, given, slice};
use crate::endpoint::weftline_endpoint;
use crate::options::{WEFTLINE_ASYNC, WEFTLINE_DELIVERED, weftline_options};
use crate::status::weftline_status;

/// A place in a peer's region.
#[repr(C)]
pub struct weftline_remote {
    /// Whose region it is.
    pub peer: weftline_peer,
    /// The region's key.
    pub key: u64,
    /// Bytes from the region's start.
    pub offset: u64,
}

/// One piece of a list.
#[repr(C)]
pub struct weftline_piece {
    /// Where it is in the local buffer.
    pub local: usize,
    /// Where it is in the region, from the `weftline_remote`'s offset.
    pub remote: u64,
    /// Its length in bytes.
    pub len: usize,
}

/// What an atomic does to each element. Integers wrap.
pub type weftline_atomic_op = u32;
/// Adds the operand.
pub const WEFTLINE_ADD: weftline_atomic_op = 0;
/// Stores the operand.
pub const WEFTLINE_SWAP: weftline_atomic_op = 1;
/// Stores the operand, if the element equals its `expected`.
pub const WEFTLINE_COMPARE_SWAP: weftline_atomic_op = 2;
/// Keeps the lesser.
pub const WEFTLINE_MIN: weftline_atomic_op = 3;
/// Keeps the greater.
pub const WEFTLINE_MAX: weftline_atomic_op = 4;
/// `&`, on integers.
pub const WEFTLINE_AND: weftline_atomic_op = 5;
/// `|`, on integers.
pub const WEFTLINE_OR: weftline_atomic_op = 6;
/// `^`, on integers.
pub const WEFTLINE_XOR: weftline_atomic_op = 7;

/// The type of an atomic's elements. Those that are not aligned are atomic only against other remote atomics.
pub type weftline_datatype = u32;
/// `uint64_t`.
pub const WEFTLINE_U64: weftline_datatype = 0;
/// `int64_t`.
pub const WEFTLINE_I64: weftline_datatype = 1;
/// `uint32_t`.
pub const WEFTLINE_U32: weftline_datatype = 2;
/// `int32_t`.
pub const WEFTLINE_I32: weftline_datatype = 3;
/// `double`.
pub const WEFTLINE_F64: weftline_datatype = 4;
/// `float`.
pub const WEFTLINE_F32: weftline_datatype = 5;

#[inline(always)]
unsafe fn access(
    endpoint: *mut weftline_endpoint,
    at: weftline_remote,
    options: *const weftline_options,
    start: impl FnOnce(&mut Raw<'_>, Remote, Option<u64>, Post) -> Result<Posted, Fault>,
) -> Result<()> {
    // SAFETY: the contract.
    let (endpoint, mut options) = unsafe { (given(endpoint, "endpoint")?, weftline_options::read(options)?) };
    if !options.has(WEFTLINE_ASYNC) {
        options.flags |= WEFTLINE_DELIVERED;
    }
    let peer = one_peer(at.peer)?;
    let remote = Remote::new(peer, Key::from_bits(at.key)).at(at.offset);
    // SAFETY: there is no envelope.
    unsafe {
        endpoint.run(Some(peer), &options, null_mut(), |raw, post| start(raw, remote, options.data(), post))
    }
}

unsafe fn list(buffer: Bytes, pieces: *const weftline_piece, count: usize) -> Result<List> {
    // SAFETY: the contract.
    let pieces = unsafe { slice(pieces, count, "pieces") }?;
    List::new(
        buffer,
        pieces.iter().map(|&weftline_piece { local, remote, len }| Piece { local, remote, len }),
    )
}

/// Writes to a peer's region, and returns once the bytes are visible there. With `WEFTLINE_ASYNC`,
/// and no `WEFTLINE_DELIVERED`, it completes once the buffer is free: see `weftline_flush`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_put(
    endpoint: *mut weftline_endpoint,
    to: weftline_remote,
    buffer: *const c_void,
    len: usize,
    options: *const weftline_options,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe {
        let parts = [bytes(buffer, len, "buffer")?];
        access(endpoint, to, options, |raw, to, notify, post| raw.put(to, None, &parts, notify, post))
    })
}

/// Fills a buffer from a peer's region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_get(
    endpoint: *mut weftline_endpoint,
    from: weftline_remote,
    buffer: *mut c_void,
    len: usize,
    options: *const weftline_options,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe {
        let parts = [bytes(buffer, len, "buffer")?];
        access(endpoint, from, options, |raw, from, _, post| raw.get(from, None, &parts, post))
    })
}

/// Writes up to 4,194,304 pieces of a buffer as one put, with at most one notification. If any piece
/// is out of bounds, none is written. The list itself need last only for the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_put_list(
    endpoint: *mut weftline_endpoint,
    to: weftline_remote,
    buffer: *const c_void,
    len: usize,
    pieces: *const weftline_piece,
    count: usize,
    options: *const weftline_options,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe {
        let List { parts, pieces, .. } = list(bytes(buffer, len, "buffer")?, pieces, count)?;
        access(endpoint, to, options, |raw, to, notify, post| {
            raw.put(to, Some(&pieces), &parts, notify, post)
        })
    })
}

/// Fills pieces of a buffer as one get.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_get_list(
    endpoint: *mut weftline_endpoint,
    from: weftline_remote,
    buffer: *mut c_void,
    len: usize,
    pieces: *const weftline_piece,
    count: usize,
    options: *const weftline_options,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe {
        let List { parts, pieces, .. } = list(bytes(buffer, len, "buffer")?, pieces, count)?;
        access(endpoint, from, options, |raw, from, _, post| raw.get(from, Some(&pieces), &parts, post))
    })
}

/// Completes once every access to a peer that has been started is visible there. It reports a put
/// that failed after its own completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_flush(
    endpoint: *mut weftline_endpoint,
    peer: weftline_peer,
    options: *const weftline_options,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe {
        let (peer, options) = (one_peer(peer)?, weftline_options::read(options)?);
        given(endpoint, "endpoint")?.run(Some(peer), &options, null_mut(), |raw, post| raw.flush(peer, post))
    })
}

fn numbered<T: Copy>(table: &[T], number: u32, what: &str) -> Result<T> {
    table.get(number as usize).copied().ok_or_else(|| Error::Invalid(format!("{number} is not {what}")))
}

/// Changes `count` elements of a peer's region, each atomically.
///
/// `operands` has one value for each, and so has `expected` for `WEFTLINE_COMPARE_SWAP`. Both are
/// on the host, and are copied. `old`, which may be null, gets what the elements were.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_atomic(
    endpoint: *mut weftline_endpoint,
    at: weftline_remote,
    op: weftline_atomic_op,
    datatype: weftline_datatype,
    count: usize,
    operands: *const c_void,
    expected: *const c_void,
    old: *mut c_void,
    options: *const weftline_options,
) -> weftline_status {
    use {AtomicOp::*, Datatype::*};
    // SAFETY: the contract.
    call(|| unsafe {
        let op =
            numbered(&[Add, Swap, SwapIfEqual, Min, Max, BitAnd, BitOr, BitXor], op, "an atomic operation")?;
        let datatype = numbered(&[U64, I64, U32, I32, F64, F32], datatype, "a datatype")?;
        let len = count.saturating_mul(datatype.size());
        if len > limits::MAX_ATOMIC_BYTES {
            let limit = limits::MAX_ATOMIC_BYTES;
            return Err(Error::Invalid(format!("an atomic has {len} bytes, and the limit is {limit}")));
        }
        let (both, mut operands) = (op == SwapIfEqual, slice(operands.cast::<u8>(), len, "operands")?);
        let joined;
        if both {
            joined = [operands, slice(expected.cast(), len, "expected")?].concat();
            operands = &joined;
        }
        let room = [Bytes::new(old.cast(), len)];
        let old = (!old.is_null()).then_some(&room[..]);
        access(endpoint, at, options, |raw, at, _, post| {
            raw.atomic(at, (op, datatype, count), operands, old, post)
        })
    })
}
