//! Requests and datatypes.

use super::Out;
use super::worker::MAX_DESCRIPTION_BYTES;
use crate::abi::*;
use crate::datatype::{Buffer, Generic, generic_of};
use crate::status::{call, guard};
use crate::worker::{Handle, Request, Worker};

#[unsafe(no_mangle)]
pub extern "C" fn ucp_request_check_status(request: Handle) -> Status {
    Request::from(request).status()
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_tag_recv_request_test(
    request: Handle,
    info: Option<Out<'_, ucp_tag_recv_info_t>>,
) -> Status {
    let status = ucp_request_check_status(request);
    if let Some(info) = info.filter(|_| status != UCS_INPROGRESS) {
        info.write(Request::from(request).info());
    }
    status
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_request_test(request: Handle, len: Out<'_, usize>) -> Status {
    let status = ucp_request_check_status(request);
    if status != UCS_INPROGRESS {
        len.write(Request::from(request).info().length);
    }
    status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_query(request: Handle, attr: Masked<'_, ucp_request_attr_t>) -> Status {
    const DESCRIPTION: &[u8] = b"weftline";
    const _: () = assert!(DESCRIPTION.len() < MAX_DESCRIPTION_BYTES);
    set!(attr.status = ucp_request_check_status(request), if UCP_REQUEST_ATTR_FIELD_STATUS);
    if attr.has(UCP_REQUEST_ATTR_FIELD_MEM_TYPE) {
        return crate::status::unsupported("UCP_REQUEST_ATTR_FIELD_MEM_TYPE");
    }
    let size = get!(attr.debug_string_size if UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE);
    if let (Some(text), Some(size @ 1..)) =
        (get!(attr.debug_string if UCP_REQUEST_ATTR_FIELD_INFO_STRING), size)
    {
        let len = DESCRIPTION.len().min(size - 1);
        // SAFETY: the caller has room for `size` bytes.
        unsafe {
            text.copy_from(DESCRIPTION.as_ptr(), len);
            text.add(len).write(0);
        }
    }
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_cancel(worker: &Worker, request: Handle) {
    guard((), || {
        let _entered = worker.enter();
        worker.cancel(request.into());
    });
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_free(request: Handle) {
    let (request, worker) = (Request::from(request), Request::from(request).worker());
    if worker.is_plain() {
        request.forget_callback();
        worker.release(request);
    } else {
        release(request, true);
    }
}

#[inline(never)]
pub fn release(request: Request, forgets_callback: bool) {
    guard((), || {
        let _entered = request.worker().enter();
        if forgets_callback {
            request.forget_callback();
        }
        request.worker().release(request);
    });
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_create_generic(
    ops: &ucp_generic_dt_ops_t,
    context: *mut c_void,
    datatype: Out<'_, u64>,
) -> Status {
    datatype.write(
        Box::into_raw(Box::new(Generic { ops: *ops, context })).expose_provenance() as u64
            | UCP_DATATYPE_GENERIC,
    );
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_destroy(datatype: u64) {
    // SAFETY: `ucp_dt_create_generic` gave it, and it is not used again.
    drop(generic_of(datatype).map(|generic| unsafe { Box::from_raw(generic) }));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_query(datatype: u64, attr: Masked<'_, ucp_datatype_attr_t>) -> Status {
    call(|| {
        let start = get!(attr.buffer if UCP_DATATYPE_ATTR_FIELD_BUFFER).unwrap_or_default();
        let count = get!(attr.count if UCP_DATATYPE_ATTR_FIELD_COUNT).unwrap_or(1);
        if start.is_null() && datatype & UCP_DATATYPE_CLASS_MASK != UCP_DATATYPE_CONTIG {
            return Err(UCS_ERR_INVALID_PARAM);
        }
        let mut param = ucp_request_param_t::none().with_datatype(datatype);
        // SAFETY: these are the call's own.
        let buffer = unsafe { Buffer::new(start, count, Masked::new(&mut param)) };
        set!(attr.packed_size = buffer.packed_len()?, if UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE);
        Ok(())
    })
}
