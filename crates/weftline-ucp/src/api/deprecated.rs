//! The functions of `ucp_compat.h`, which the MPIs still call. Each is one of the newer ones.

use std::mem::MaybeUninit;

use super::Out;
use super::access::*;
use super::active::{set_handler, ucp_am_send_nbx};
use super::endpoint::ucp_ep_close_nbx;
use super::memory::{PackedKey, RemoteKey, pack};
use super::request::{release, ucp_request_check_status, ucp_tag_recv_request_test};
use super::stream::{ucp_stream_recv_nbx, ucp_stream_send_nbx};
use super::tag::*;
use super::worker::packed_address;
use crate::abi::*;
use crate::context::{Context, Memory};
use crate::datatype::{Buffer, contiguous};
use crate::status::{Outcome, call, guard};
use crate::worker::{Callback, Endpoint, Handle, Message, Told, Worker};

type Params = ucp_request_param_t;
type Key<'a> = Option<&'a RemoteKey>;
/// The function that a request's end is reported to.
type Function = *const c_void;

#[inline(always)]
fn params(cb: Function, flags: u64) -> Params {
    Params {
        cb,
        flags: flags as u32,
        ..Params::none().with(UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_FLAGS)
    }
}

/// For a call that always gives a request.
#[inline(always)]
fn with_request(datatype: u64, cb: Function) -> Params {
    params(cb, 0).with_datatype(datatype).with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
}

#[inline(always)]
fn own_request(datatype: u64, request: *mut c_void) -> Params {
    Params { request, ..Params::none().with_datatype(datatype).with(UCP_OP_ATTR_FIELD_REQUEST) }
}

fn wait(worker: &Worker, outcome: Outcome) -> Status {
    guard(UCS_ERR_IO_ERROR, || worker.wait(outcome))
}

/// Exports functions whose bodies pass their own arguments on to the newer ones.
macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the manual demands of these arguments what it does of the newer function's.
            unsafe { $body }
        }
    )*};
}

forward! {
    fn ucp_tag_send_nb(ep: &Endpoint, start: *const u8, count: usize, datatype: u64, tag: u64, cb: Function) -> Outcome {
        ucp_tag_send_nbx(ep, start, count, tag, Masked::new(&mut params(cb, 0).with_datatype(datatype)))
    }
    fn ucp_tag_send_nbr(ep: &Endpoint, start: *const u8, count: usize, datatype: u64, tag: u64, own: *mut c_void) -> Status {
        ucp_tag_send_nbx(ep, start, count, tag, Masked::new(&mut own_request(datatype, own))).status()
    }
    fn ucp_tag_send_sync_nb(ep: &Endpoint, start: *const u8, count: usize, datatype: u64, tag: u64, cb: Function) -> Outcome {
        ucp_tag_send_sync_nbx(ep, start, count, tag, Masked::new(&mut with_request(datatype, cb)))
    }
    fn ucp_tag_recv_nb(worker: &Worker, start: *mut u8, count: usize, datatype: u64, tag: u64, mask: u64, cb: Function) -> Outcome {
        ucp_tag_recv_nbx(worker, start, count, tag, mask, Masked::new(&mut with_request(datatype, cb)))
    }
    fn ucp_tag_recv_nbr(worker: &Worker, start: *mut u8, count: usize, datatype: u64, tag: u64, mask: u64, own: *mut c_void) -> Status {
        let mut params = own_request(datatype, own).with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        ucp_tag_recv_nbx(worker, start, count, tag, mask, Masked::new(&mut params)).status().min(UCS_OK)
    }
    fn ucp_tag_msg_recv_nb(worker: &Worker, start: *mut u8, count: usize, datatype: u64, message: *mut Message, cb: Function) -> Outcome {
        ucp_tag_msg_recv_nbx(worker, start, count, message, Masked::new(&mut with_request(datatype, cb)))
    }

    fn ucp_am_send_nb(ep: &Endpoint, id: u16, start: *const u8, count: usize, datatype: u64, cb: Function, flags: c_uint) -> Outcome {
        let mut params = params(cb, u64::from(flags) | UCP_AM_SEND_FLAG_EAGER).with_datatype(datatype);
        ucp_am_send_nbx(ep, id.into(), std::ptr::null(), 0, start, count, Masked::new(&mut params))
    }
    fn ucp_stream_send_nb(ep: &Endpoint, start: *const u8, count: usize, datatype: u64, cb: Function, flags: c_uint) -> Outcome {
        ucp_stream_send_nbx(ep, start, count, Masked::new(&mut params(cb, flags.into()).with_datatype(datatype)))
    }
    fn ucp_stream_recv_nb(ep: &Endpoint, start: *mut u8, count: usize, datatype: u64, cb: Function, len: Out<'_, usize>, flags: c_uint) -> Outcome {
        ucp_stream_recv_nbx(ep, start, count, len, Masked::new(&mut params(cb, flags.into()).with_datatype(datatype)))
    }

    fn ucp_ep_close_nb(ep: *const Endpoint, mode: c_uint) -> Outcome {
        let flags = if mode == UCP_EP_CLOSE_MODE_FORCE { UCP_EP_CLOSE_FLAG_FORCE } else { 0 };
        ucp_ep_close_nbx(ep, Masked::new(&mut params(std::ptr::null(), flags)))
    }
    fn ucp_disconnect_nb(ep: *const Endpoint) -> Outcome {
        ucp_ep_close_nbx(ep, Masked::new(&mut Params::none()))
    }
    fn ucp_ep_destroy(ep: *const Endpoint) -> () {
        wait((*ep).worker(), ucp_disconnect_nb(ep));
    }

    fn ucp_put_nb(ep: &Endpoint, start: *const u8, len: usize, address: u64, key: Key<'_>, cb: Function) -> Outcome {
        ucp_put_nbx(ep, start, len, address, key, Masked::new(&mut params(cb, 0)))
    }
    fn ucp_get_nb(ep: &Endpoint, start: *mut u8, len: usize, address: u64, key: Key<'_>, cb: Function) -> Outcome {
        ucp_get_nbx(ep, start, len, address, key, Masked::new(&mut params(cb, 0)))
    }
    fn ucp_put(ep: &Endpoint, start: *const u8, len: usize, address: u64, key: Key<'_>) -> Status {
        wait(ep.worker(), ucp_put_nb(ep, start, len, address, key, std::ptr::null()))
    }
    fn ucp_get(ep: &Endpoint, start: *mut u8, len: usize, address: u64, key: Key<'_>) -> Status {
        wait(ep.worker(), ucp_get_nb(ep, start, len, address, key, std::ptr::null()))
    }
    fn ucp_put_nbi(endpoint: &Endpoint, start: *const u8, len: usize, address: u64, key: Key<'_>) -> Status {
        let buffer = Buffer::new(start, len, Masked::new(&mut Params::none()));
        Transfer { endpoint, buffer, address, key }.start(true, Told::ByFlush).status()
    }
    fn ucp_get_nbi(endpoint: &Endpoint, start: *mut u8, len: usize, address: u64, key: Key<'_>) -> Status {
        let buffer = Buffer::new(start, len, Masked::new(&mut Params::none()));
        Transfer { endpoint, buffer, address, key }.start(false, Told::ByFlush).status()
    }

    fn ucp_atomic_post(ep: &Endpoint, code: c_uint, value: u64, size: usize, address: u64, key: &RemoteKey) -> Status {
        let codes = [UCP_ATOMIC_OP_ADD, UCP_ATOMIC_OP_AND, UCP_ATOMIC_OP_OR, UCP_ATOMIC_OP_XOR];
        let code = codes.get(code as usize).copied().unwrap_or(c_uint::MAX);
        atomic((ep, address, key), code, value, size, Params::none()).status()
    }
    fn ucp_atomic_fetch_nb(ep: &Endpoint, code: c_uint, value: u64, old: *mut u8, size: usize, address: u64, key: &RemoteKey, cb: Function) -> Outcome {
        let params = Params { reply_buffer: old, ..params(cb, 0).with(UCP_OP_ATTR_FIELD_REPLY_BUFFER) };
        atomic((ep, address, key), code, value, size, params)
    }
}

/// # Safety
/// As for `ucp_atomic_op_nbx`.
unsafe fn atomic(
    (ep, address, key): (&Endpoint, u64, &RemoteKey),
    code: c_uint,
    value: u64,
    size: usize,
    params: Params,
) -> Outcome {
    let (narrow, mut params) = (value as u32, params.with_datatype(contiguous(size)));
    let operand = if size == 4 { (&raw const narrow).cast() } else { (&raw const value).cast() };
    // SAFETY: as the caller says, and the operand is copied.
    unsafe { ucp_atomic_op_nbx(ep, code, operand, 1, address, key, Masked::new(&mut params)) }
}

/// The atomics that block, on words of one type.
macro_rules! blocking_atomics {
    ($word:ty: $add:ident $fetch_add:ident $swap:ident $compare_swap:ident) => {
        forward! {
            fn $add(ep: &Endpoint, value: $word, address: u64, key: &RemoteKey) -> Status {
                atomic((ep, address, key), UCP_ATOMIC_OP_ADD, value.into(), size_of::<$word>(), Params::none()).status()
            }
            fn $fetch_add(ep: &Endpoint, value: $word, address: u64, key: &RemoteKey, old: Out<'_, $word>) -> Status {
                fetch((ep, address, key), UCP_ATOMIC_OP_ADD, value, old)
            }
            fn $swap(ep: &Endpoint, value: $word, address: u64, key: &RemoteKey, old: Out<'_, $word>) -> Status {
                fetch((ep, address, key), UCP_ATOMIC_OP_SWAP, value, old)
            }
            fn $compare_swap(ep: &Endpoint, expected: $word, new: $word, address: u64, key: &RemoteKey, old: Out<'_, $word>) -> Status {
                old.write(new);
                fetch((ep, address, key), UCP_ATOMIC_OP_CSWAP, expected, old)
            }
        }
    };
}

blocking_atomics!(u32: ucp_atomic_add32 ucp_atomic_fadd32 ucp_atomic_swap32 ucp_atomic_cswap32);
blocking_atomics!(u64: ucp_atomic_add64 ucp_atomic_fadd64 ucp_atomic_swap64 ucp_atomic_cswap64);

/// # Safety
/// To compare and swap, `old` holds the new value.
unsafe fn fetch<W: Into<u64>>(
    (ep, address, key): (&Endpoint, u64, &RemoteKey),
    code: c_uint,
    value: W,
    old: &mut MaybeUninit<W>,
) -> Status {
    let (old, none) = (old.as_mut_ptr().cast(), std::ptr::null());
    // SAFETY: `old` lasts until the wait is over.
    wait(ep.worker(), unsafe {
        ucp_atomic_fetch_nb(ep, code, value.into(), old, size_of::<W>(), address, key, none)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nb(endpoint: &Endpoint, _flags: c_uint, cb: Function) -> Outcome {
    ucp_ep_flush_nbx(endpoint, Masked::new(&mut params(cb, 0)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nb(worker: &Worker, _flags: c_uint, cb: Function) -> Outcome {
    ucp_worker_flush_nbx(worker, Masked::new(&mut params(cb, 0)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush(endpoint: &Endpoint) -> Status {
    wait(endpoint.worker(), ucp_ep_flush_nb(endpoint, 0, std::ptr::null()))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush(worker: &Worker) -> Status {
    wait(worker, ucp_worker_flush_nb(worker, 0, std::ptr::null()))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_address(
    worker: &Worker,
    address: Out<'_, *mut PackedAddress>,
    len: Out<'_, usize>,
) -> Status {
    address.write(packed_address(worker));
    len.write(size_of::<PackedAddress>());
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_handler(
    worker: &Worker,
    id: u16,
    callback: Option<OldActiveCallback>,
    arg: *mut c_void,
    flags: u32,
) -> Status {
    call(|| {
        set_handler(worker, id, callback.map(Callback::Old), arg, flags);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_pack(
    _context: &Context,
    memory: &Memory,
    packed: Out<'_, Box<PackedKey>>,
    len: Out<'_, usize>,
) -> Status {
    pack(memory, packed, len)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_buffer_release(_packed: Option<Box<PackedKey>>) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_is_completed(request: Handle) -> c_int {
    (ucp_request_check_status(request) != UCS_INPROGRESS).into()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_test(request: Handle, info: Option<Out<'_, ucp_tag_recv_info_t>>) -> Status {
    ucp_tag_recv_request_test(request, info)
}

/// Unlike `ucp_request_free`, it leaves the callback.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_release(request: Handle) {
    release(request.into(), false);
}

/// The manual has it always give null.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_alloc(_worker: &Worker) -> *mut c_void {
    std::ptr::null_mut()
}
