//! Streams.

use std::mem::MaybeUninit;

use super::Out;
use super::active::ucp_am_data_release;
use crate::abi::*;
use crate::datatype::Buffer;
use crate::status::{Outcome, guard, operation};
use crate::worker::{Data, Endpoint, Note, State, Topic, Worker};

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_send_nbx(
    endpoint: &Endpoint,
    start: *const u8,
    count: usize,
    param: Param<'_>,
) -> Outcome {
    operation(|| {
        let (worker, header) =
            (endpoint.worker(), Note::new(Topic::Stream, Some(endpoint.connection)).header());
        let _entered = worker.enter();
        // SAFETY: these are the call's own.
        endpoint.send(header, worker.locate(unsafe { Buffer::new(start, count, param) }), param)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_nbx(
    endpoint: &Endpoint,
    start: *mut u8,
    count: usize,
    len: Out<'_, usize>,
    param: Param<'_>,
) -> Outcome {
    operation(|| {
        let worker = endpoint.worker();
        // SAFETY: these are the call's own.
        let (_entered, buffer) = (worker.enter(), worker.locate(unsafe { Buffer::new(start, count, param) }));
        let (outcome, received) = worker.receive_stream(endpoint, buffer, param)?;
        len.write(received);
        Ok(outcome)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_data_nb(endpoint: &Endpoint, len: Out<'_, usize>) -> Outcome {
    operation(|| {
        let _entered = endpoint.worker().enter();
        let chunk = endpoint.stream.borrow_mut().pop();
        match (chunk, endpoint.state.get()) {
            (Some(chunk), _) => {
                len.write(chunk.range.len());
                Ok(Outcome(endpoint.worker().lend(Data::Here(chunk)).cast()))
            }
            (None, State::Failed(status)) => Err(status),
            (None, _) => Ok(Outcome::DONE),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_data_release(endpoint: &Endpoint, data: *mut u8) {
    ucp_am_data_release(endpoint.worker(), data);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_worker_poll(
    worker: &Worker,
    found: *mut MaybeUninit<ucp_stream_poll_ep_t>,
    most: usize,
    _flags: c_uint,
) -> isize {
    guard(UCS_ERR_IO_ERROR.into(), || {
        let (_entered, mut count) = (worker.enter(), 0);
        for endpoint in std::iter::from_fn(|| worker.next_readable()).take(most) {
            let user_data = endpoint.settings.get().user_data;
            let entry =
                ucp_stream_poll_ep_t { ep: endpoint.handle(), user_data, flags: 0, reserved: [0; 16] };
            // SAFETY: the caller has room for `most`.
            unsafe { found.offset(count).write(MaybeUninit::new(entry)) };
            count += 1;
        }
        count
    })
}
