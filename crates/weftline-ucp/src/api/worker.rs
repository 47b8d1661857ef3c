//! Workers: making them, their addresses, progress and sleep.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use weftline::Address;
use weftline_sys::poll::{add_to_foreign_set, wait_readable};

use super::{File, Out, name_of};
use crate::abi::*;
use crate::context::Context;
use crate::status::{Result, call, complain, guard, invalid};
use crate::worker::{MAX_HEADER_BYTES, Options, Worker};

/// The most that `ucp_request_query` says of a request.
pub const MAX_DESCRIPTION_BYTES: usize = 16;

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_create(
    context: *const Context,
    params: Masked<'_, ucp_worker_params_t>,
    worker: Out<'_, *mut Worker>,
) -> Status {
    call(|| {
        let name = get!(params.name if UCP_WORKER_PARAM_FIELD_NAME);
        let options = Options {
            // SAFETY: the manual makes it a string.
            name: unsafe { name_of(name) },
            thread_mode: get!(params.thread_mode if UCP_WORKER_PARAM_FIELD_THREAD_MODE)
                .unwrap_or(UCS_THREAD_MODE_SINGLE),
            alignment: get!(params.am_alignment if UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT).unwrap_or(1),
            client_id: get!(params.client_id if UCP_WORKER_PARAM_FIELD_CLIENT_ID).unwrap_or(0),
        };
        if !options.alignment.is_power_of_two() || options.thread_mode > UCS_THREAD_MODE_MULTI {
            return Err(invalid("a worker's am_alignment is no power of two, or its thread_mode is unknown"));
        }
        // SAFETY: `ucp_init_version` gave it, and the worker gets a count of its own.
        let context = unsafe {
            Arc::increment_strong_count(context);
            Arc::from_raw(context)
        };
        let opened = Worker::open(context, options)?;
        if let Some(set) = get!(params.event_fd if UCP_WORKER_PARAM_FIELD_EVENT_FD).filter(|&set| set >= 0) {
            let token = get!(params.user_data if UCP_WORKER_PARAM_FIELD_USER_DATA)
                .map_or(0, |data| data.addr() as u64);
            let events = get!(params.events if UCP_WORKER_PARAM_FIELD_EVENTS).map_or(0, u64::from);
            // SAFETY: the caller keeps it open.
            let set = unsafe { BorrowedFd::borrow_raw(set) };
            add_to_foreign_set(set, opened.wakeup()?.descriptor(), token, events & UCP_WAKEUP_EDGE != 0)
                .map_err(|error| invalid(format_args!("cannot add a worker to its event_fd: {error}")))?;
        }
        worker.write(Box::into_raw(opened));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_destroy(worker: *mut Worker) {
    // SAFETY: `ucp_worker_create` gave it, and it is not used again.
    guard((), || drop(unsafe { Box::from_raw(worker) }));
}

pub fn packed_address(worker: &Worker) -> *mut PackedAddress {
    let bytes = worker.shared().address().to_bytes();
    Box::into_raw(Box::new(std::array::from_fn(|at| bytes[at])))
}

pub fn unpacked_address(packed: &PackedAddress) -> Result<Address> {
    let remedy = "does every process have Weftline's library preloaded?";
    let refuse = |error| {
        complain(
            UCS_ERR_INVALID_ADDR,
            format_args!("a worker's address is not Weftline's ({error}); {remedy}"),
        )
    };
    Address::from_bytes(packed).map_err(refuse)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_query(worker: &Worker, attr: Masked<'_, ucp_worker_attr_t>) -> Status {
    set!(attr.thread_mode = worker.thread_mode, if UCP_WORKER_ATTR_FIELD_THREAD_MODE);
    set!(attr.address = packed_address(worker), if UCP_WORKER_ATTR_FIELD_ADDRESS);
    set!(attr.address_length = size_of::<PackedAddress>(), if UCP_WORKER_ATTR_FIELD_ADDRESS);
    set!(attr.max_am_header = MAX_HEADER_BYTES, if UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER);
    set!(attr.name = worker.name, if UCP_WORKER_ATTR_FIELD_NAME);
    set!(attr.max_debug_string = MAX_DESCRIPTION_BYTES, if UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING);
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_release_address(_worker: *const Worker, _address: Option<Box<PackedAddress>>) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_address_query(
    address: &PackedAddress,
    attr: Masked<'_, ucp_worker_address_attr_t>,
) -> Status {
    call(|| {
        set!(attr.worker_uid = unpacked_address(address)?.id().to_bits(), if UCP_WORKER_ADDRESS_ATTR_FIELD_UID);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_print_info(worker: &Worker, file: File) {
    guard((), || file.print(&format!("UCP worker on the Weftline endpoint {:?}", worker.shared())));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_progress(worker: &Worker) -> c_uint {
    if worker.is_plain() { guard(0, || worker.progress()) } else { progress_in_turn(worker) }
}

#[inline(never)]
extern "C" fn progress_in_turn(worker: &Worker) -> c_uint {
    guard(0, || {
        worker.give_way();
        let _entered = worker.enter();
        worker.progress()
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_efd(worker: &Worker, descriptor: Out<'_, c_int>) -> Status {
    call(|| worker.wakeup().map(|wakeup| _ = descriptor.write(wakeup.descriptor().as_raw_fd())))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_arm(worker: &Worker) -> Status {
    call(|| {
        let _entered = worker.enter();
        if worker.arm()? { Ok(()) } else { Err(UCS_ERR_BUSY) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait(worker: &Worker) -> Status {
    match ucp_worker_arm(worker) {
        UCS_OK => call(|| {
            let slept = wait_readable([worker.wakeup()?.descriptor()], None);
            slept.map(drop).map_err(|error| {
                complain(UCS_ERR_IO_ERROR, format_args!("cannot wait for a worker: {error}"))
            })
        }),
        UCS_ERR_BUSY => UCS_OK,
        failure => failure,
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_signal(worker: &Worker) -> Status {
    call(|| worker.wakeup().map(|wakeup| wakeup.signal.raise()))
}

/// It may return at any time, and does at once.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait_mem(_worker: &Worker, _address: *const c_void) {
    std::hint::spin_loop();
}
