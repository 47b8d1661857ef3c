//! Tagged messages. Each call first tries its work in place, and leaves the rest to a function that is never inlined.

use weftline::Filter;

use super::Out;
use crate::abi::*;
use crate::datatype::Buffer;
use crate::status::{Outcome, guard, invalid, operation};
use crate::worker::{Endpoint, Kind, Message, Worker};

/// What a probe gives for a message that it leaves where it is.
const SEEN: *mut Message = std::ptr::dangling_mut();

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nbx(
    endpoint: &Endpoint,
    start: *const u8,
    count: usize,
    tag: u64,
    param: Param<'_>,
) -> Outcome {
    // SAFETY: these are the call's own.
    let bytes = unsafe { Buffer::plain(start, count, param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL) };
    match (endpoint.plain_peer.get(), bytes) {
        (Some(peer), Some(bytes)) if guard(false, || endpoint.send_in_place(peer, tag, bytes)) => {
            Outcome::DONE
        }
        // SAFETY: as above.
        (Some(_), Some(bytes)) => unsafe { send_plain(endpoint, bytes.start, bytes.len, tag, param) },
        // SAFETY: as above.
        _ => unsafe { send(endpoint, start, count, tag, param) },
    }
}

#[inline(never)]
unsafe extern "C" fn send_plain(
    endpoint: &Endpoint,
    start: *const u8,
    len: usize,
    tag: u64,
    param: Param<'_>,
) -> Outcome {
    // SAFETY: as the caller says.
    operation(
        #[inline(always)]
        || endpoint.send(tag.into(), unsafe { Buffer::on_host_at(start, len) }, param),
    )
}

#[inline(never)]
unsafe extern "C" fn send(
    endpoint: &Endpoint,
    start: *const u8,
    count: usize,
    tag: u64,
    param: Param<'_>,
) -> Outcome {
    operation(|| {
        let worker = endpoint.worker();
        // SAFETY: these are the call's own.
        let (_entered, buffer) = (worker.enter(), worker.locate(unsafe { Buffer::new(start, count, param) }));
        if let (false, Some(peer), Some(bytes)) = (worker.is_plain(), endpoint.open_peer(), buffer.on_host())
            && endpoint.send_in_place(peer, tag, bytes)
        {
            return Ok(worker.done(param));
        }
        endpoint.send(tag.into(), buffer, param)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_sync_nbx(
    endpoint: &Endpoint,
    start: *const u8,
    count: usize,
    tag: u64,
    param: Param<'_>,
) -> Outcome {
    operation(|| {
        let worker = endpoint.worker();
        let _entered = worker.enter();
        // SAFETY: these are the call's own.
        endpoint.send_synchronously(tag, worker.locate(unsafe { Buffer::new(start, count, param) }), param)
    })
}

/// A receive with any of these first looks for its message.
const EAGER_TO_END: u64 = UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: &Worker,
    start: *mut u8,
    count: usize,
    tag: u64,
    mask: u64,
    param: Param<'_>,
) -> Outcome {
    if let (true, Some(room)) =
        // SAFETY: these are the call's own.
        (worker.is_plain() && !worker.is_for_reply(mask), unsafe {
            Buffer::plain(start, count, param, EAGER_TO_END)
        })
        && let Some(outcome) = guard(None, || worker.post_in_place(Filter::tag(tag).mask(mask), room, param))
    {
        return outcome;
    }
    // SAFETY: as above.
    unsafe { receive(worker, start, count, tag, mask, param) }
}

#[inline(never)]
unsafe extern "C" fn receive(
    worker: &Worker,
    start: *mut u8,
    count: usize,
    tag: u64,
    mask: u64,
    param: Param<'_>,
) -> Outcome {
    operation(|| {
        // SAFETY: these are the call's own.
        let (_entered, buffer) = (worker.enter(), worker.locate(unsafe { Buffer::new(start, count, param) }));
        let filter = Filter::tag(tag).mask(mask);
        if let Some(room) = buffer.on_host() {
            let is_reply = worker.is_for_reply(mask);
            let take = || worker.receive_now(filter, room, param, is_reply);
            let post = || {
                (!param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL))
                    .then(|| worker.post_in_place(filter, room, param))?
            };
            // A plain worker has tried to post any other kind already.
            let takes_first = is_reply || param.has(EAGER_TO_END) || worker.is_plain();
            if let Some(outcome) = if takes_first { take().or_else(post) } else { post().or_else(take) } {
                return Ok(outcome);
            }
        }
        worker.receive(filter, buffer, param)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_probe_nb(
    worker: &Worker,
    tag: u64,
    mask: u64,
    removes: c_int,
    info: Out<'_, ucp_tag_recv_info_t>,
) -> *mut Message {
    guard(std::ptr::null_mut(), || {
        let _entered = worker.enter();
        let Some((claim, envelope)) = worker.probe(tag, mask, removes != 0) else {
            return std::ptr::null_mut();
        };
        info.write(ucp_tag_recv_info_t { sender_tag: envelope.tag, length: envelope.len });
        claim.map_or(SEEN, |claim| Box::into_raw(Box::new(Message(claim))))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: &Worker,
    start: *mut u8,
    count: usize,
    message: *mut Message,
    param: Param<'_>,
) -> Outcome {
    operation(|| {
        if message == SEEN || message.is_null() {
            return Err(invalid("ucp_tag_msg_recv needs a message that its probe has removed"));
        }
        // SAFETY: a probe gave the message, which is not used again, and the rest are the call's own.
        let (message, buffer) = unsafe { (Box::from_raw(message), Buffer::new(start, count, param)) };
        let _entered = worker.enter();
        worker.receive_claimed(Kind::Tag, message.0, worker.locate(buffer), param)
    })
}
