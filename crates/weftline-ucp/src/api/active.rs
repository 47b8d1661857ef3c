//! Active messages.

use crate::abi::*;
use crate::datatype::Buffer;
use crate::status::{Outcome, call, guard, invalid, operation};
use crate::worker::{Callback, Endpoint, Handler, Worker};

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_recv_handler(
    worker: &Worker,
    param: Masked<'_, ucp_am_handler_param_t>,
) -> Status {
    call(|| {
        let id = get!(param.id if UCP_AM_HANDLER_PARAM_FIELD_ID).and_then(|id| u16::try_from(id).ok());
        let (Some(id), Some(callback)) = (id, get!(param.cb if UCP_AM_HANDLER_PARAM_FIELD_CB)) else {
            return Err(invalid("an active message's handler needs a callback, and an id of up to 65535"));
        };
        let flags = get!(param.flags if UCP_AM_HANDLER_PARAM_FIELD_FLAGS).unwrap_or(0);
        let arg = get!(param.arg if UCP_AM_HANDLER_PARAM_FIELD_ARG).unwrap_or_default();
        set_handler(worker, id, callback.map(Callback::New), arg, flags);
        Ok(())
    })
}

pub fn set_handler(worker: &Worker, id: u16, callback: Option<Callback>, arg: *mut c_void, flags: u32) {
    let (_entered, keeps_data) = (worker.enter(), u64::from(flags) & UCP_AM_FLAG_PERSISTENT_DATA != 0);
    worker.set_handler(id, callback.map(|callback| Handler { callback, arg, keeps_data }));
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_send_nbx(
    endpoint: &Endpoint,
    id: c_uint,
    header: *const u8,
    header_len: usize,
    start: *const u8,
    count: usize,
    param: Param<'_>,
) -> Outcome {
    // SAFETY: these are the call's own.
    let bytes =
        unsafe { Buffer::plain(start, count, param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_FLAGS) };
    if let (Some(peer), Some(bytes), Ok(id), 0) =
        (endpoint.plain_peer.get(), bytes, u16::try_from(id), header_len)
        && guard(false, || endpoint.worker().send_active_in_place(peer, id, bytes))
    {
        return Outcome::DONE;
    }
    // SAFETY: as above.
    unsafe { send(endpoint, id, header, header_len, start, count, param) }
}

#[inline(never)]
unsafe extern "C" fn send(
    endpoint: &Endpoint,
    id: c_uint,
    header: *const u8,
    header_len: usize,
    start: *const u8,
    count: usize,
    param: Param<'_>,
) -> Outcome {
    operation(|| {
        // SAFETY: these are the call's own.
        let (header, buffer) = unsafe {
            (
                if header_len == 0 { &[] } else { std::slice::from_raw_parts(header, header_len) },
                Buffer::new(start, count, param),
            )
        };
        let _entered = endpoint.worker().enter();
        endpoint.send_active(id, header, endpoint.worker().locate(buffer), param)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: &Worker,
    descriptor: *mut u8,
    start: *mut u8,
    count: usize,
    param: Param<'_>,
) -> Outcome {
    operation(|| {
        let _entered = worker.enter();
        // SAFETY: these are the call's own.
        worker.receive_data(descriptor, worker.locate(unsafe { Buffer::new(start, count, param) }), param)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_am_data_release(worker: &Worker, descriptor: *mut u8) {
    guard((), || {
        let _entered = worker.enter();
        worker.release_data(descriptor);
    });
}
