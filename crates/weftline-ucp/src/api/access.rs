//! Puts, gets, atomics, fences and flushes.

use weftline::raw::{AtomicOp, Datatype};

use super::memory::RemoteKey;
use crate::abi::*;
use crate::datatype::Buffer;
use crate::status::{Outcome, call, guard, invalid, operation};
use crate::worker::{Atomic, Endpoint, Told, Worker};

/// What a put or a get is given.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    pub endpoint: &'a Endpoint,
    pub buffer: Buffer,
    pub address: u64,
    /// One of no bytes needs none.
    pub key: Option<&'a RemoteKey>,
}

impl Transfer<'_> {
    pub fn start(self, is_put: bool, told: Told<'_>) -> Outcome {
        operation(|| {
            let (Self { endpoint, address, key, .. }, worker) = (self, self.endpoint.worker());
            let (_entered, buffer) = (worker.enter(), worker.locate(self.buffer));
            let is_copied = || {
                Some(endpoint.copy_in_place(
                    endpoint.open_peer()?,
                    key?.at(address),
                    buffer.on_host()?,
                    is_put,
                ))
            };
            if buffer.is_empty() || is_copied() == Some(true) {
                return Ok(if let Told::ByRequest(param) = told {
                    worker.done(param)
                } else {
                    Outcome::DONE
                });
            }
            let place = key.ok_or_else(|| invalid("an access needs a key"))?.at(address);
            if is_put { endpoint.put(place, buffer, told) } else { endpoint.get(place, buffer, told) }
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put_nbx(
    endpoint: &Endpoint,
    start: *const u8,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    param: Param<'_>,
) -> Outcome {
    // SAFETY: these are the call's own.
    unsafe { copy::<true>(endpoint, start, count, address, key, param) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_nbx(
    endpoint: &Endpoint,
    start: *mut u8,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    param: Param<'_>,
) -> Outcome {
    // SAFETY: these are the call's own.
    unsafe { copy::<false>(endpoint, start, count, address, key, param) }
}

#[inline(always)]
unsafe fn copy<const IS_PUT: bool>(
    endpoint: &Endpoint,
    start: *const u8,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    param: Param<'_>,
) -> Outcome {
    // SAFETY: as the caller says.
    let bytes = unsafe { Buffer::plain(start, count, param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL) };
    if let (Some(peer), Some(bytes), Some(key)) = (endpoint.plain_peer.get(), bytes, key)
        && guard(false, || endpoint.copy_in_place(peer, key.at(address), bytes, IS_PUT))
    {
        return Outcome::DONE;
    }
    // SAFETY: as above.
    unsafe { transfer::<IS_PUT>(endpoint, start, count, address, key, param) }
}

#[inline(never)]
unsafe extern "C" fn transfer<const IS_PUT: bool>(
    endpoint: &Endpoint,
    start: *const u8,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    param: Param<'_>,
) -> Outcome {
    // SAFETY: as the caller says.
    Transfer { endpoint, buffer: unsafe { Buffer::new(start, count, param) }, address, key }
        .start(IS_PUT, Told::ByRequest(param))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_op_nbx(
    endpoint: &Endpoint,
    code: c_uint,
    operand: *const u8,
    count: usize,
    address: u64,
    key: &RemoteKey,
    param: Param<'_>,
) -> Outcome {
    operation(|| {
        let (worker, reply) = (endpoint.worker(), get!(param.reply_buffer if UCP_OP_ATTR_FIELD_REPLY_BUFFER));
        // SAFETY: these are the call's own.
        let buffer = |start| worker.locate(unsafe { Buffer::new(start, count, param) });
        let (datatype, len) = match buffer(operand).whole().filter(|_| count == 1).map(|bytes| bytes.len) {
            Some(4) => (Datatype::U32, 4),
            Some(8) => (Datatype::U64, 8),
            _ => return Err(invalid("an atomic operation takes one element of 4 or 8 bytes")),
        };
        // To compare and swap, the operand is what is compared, and the reply starts as the new value.
        let (op, values) = match (code, reply) {
            (UCP_ATOMIC_OP_ADD, _) => (AtomicOp::Add, [operand; 2]),
            (UCP_ATOMIC_OP_AND, _) => (AtomicOp::BitAnd, [operand; 2]),
            (UCP_ATOMIC_OP_OR, _) => (AtomicOp::BitOr, [operand; 2]),
            (UCP_ATOMIC_OP_XOR, _) => (AtomicOp::BitXor, [operand; 2]),
            (UCP_ATOMIC_OP_SWAP, Some(_)) => (AtomicOp::Swap, [operand; 2]),
            (UCP_ATOMIC_OP_CSWAP, Some(reply)) => (AtomicOp::SwapIfEqual, [reply.cast_const(), operand]),
            _ => return Err(invalid("an atomic operation is unknown, or swaps and has no reply_buffer")),
        };
        let (_entered, mut operands) = (worker.enter(), [0; 16]);
        for (value, room) in values.into_iter().zip(operands.chunks_mut(len)).take(op.arity()) {
            let bytes = buffer(value)
                .on_host()
                .ok_or_else(|| crate::status::unsupported("atomics' operands on a GPU"))?;
            // SAFETY: the caller vouches for that many bytes.
            room.copy_from_slice(unsafe { std::slice::from_raw_parts(bytes.start, len) });
        }
        let old = reply.map(|reply| buffer(reply).sink()).transpose()?.map(|sink| sink.parts);
        // With nothing to fetch, it is complete once its operand has been copied.
        let is_done = old.is_none() && !param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        let told = if is_done { Told::ByFlush } else { Told::ByRequest(param) };
        Ok(endpoint.atomic(key.at(address), Atomic { op, datatype, operands, old }, told))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_fence(worker: &Worker) -> Status {
    call(|| {
        let _entered = worker.enter();
        worker.fence();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_ep_flush_nbx(endpoint: &Endpoint, param: Param<'_>) -> Outcome {
    operation(|| {
        let _entered = endpoint.worker().enter();
        Ok(endpoint.worker().flush(&[endpoint.shared()], param))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_worker_flush_nbx(worker: &Worker, param: Param<'_>) -> Outcome {
    operation(|| {
        let _entered = worker.enter();
        Ok(worker.flush_all(param))
    })
}
