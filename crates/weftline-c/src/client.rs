//! Making remote procedure calls.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::time::Duration;

use weftline::rpc::{Call, Client, Message};
use weftline::{Buffer, Result, Wait};

use crate::address::{one_peer, weftline_peer};
use crate::body::{Mover, patiently, weftline_transfer};
use crate::boundary::{call, create, free, given, given_mut, offer, out, slice, timeout};
use crate::endpoint::weftline_endpoint;
use crate::message::weftline_bytes;
use crate::options::weftline_options;
use crate::status::weftline_status;

/// The most bytes in the header of a request or a reply.
pub const WEFTLINE_MAX_HEADER: usize = 4096;
const _: () = assert!(WEFTLINE_MAX_HEADER == weftline::rpc::MAX_HEADER);

/// Where a call goes, and how long it may take.
#[repr(C)]
pub struct weftline_callee {
    /// Who serves it.
    pub peer: weftline_peer,
    /// The port of that peer's server.
    pub port: u16,
    /// After this long the call is cancelled, and fails as `WEFTLINE_TIMED_OUT`. The server is told.
    pub timeout_ms: c_int,
}

/// A call in flight. One thread at a time may use it.
pub struct weftline_pending_call {
    call: Call,
    mover: Mover,
}

/// A call's answer. One thread at a time may use it.
pub struct weftline_reply {
    message: Message,
    mover: Mover,
}

unsafe fn start(
    endpoint: *mut weftline_endpoint,
    to: weftline_callee,
    [header, body]: [weftline_bytes; 2],
    options: *const weftline_options,
    how: fn(&Client, &[u8], Buffer) -> Call,
) -> Result<weftline_pending_call> {
    // SAFETY: the contract; and a call lets go of its body when it is dropped.
    unsafe {
        let mover = Mover {
            endpoint: given(endpoint, "endpoint")?.shared().clone(),
            timeout: timeout(to.timeout_ms),
        };
        let client = Client::new(&mover.endpoint, one_peer(to.peer)?, to.port).with_timeout(mover.timeout);
        let call =
            how(&client, slice(header.start.cast(), header.len, "header")?, mover.lend(body, options)?);
        Ok(weftline_pending_call { call, mover })
    }
}

/// Makes a call and waits for its reply. The options say only where the body is.
///
/// The body is not copied, unless it and the header together fit `WEFTLINE_MAX_HEADER`. After
/// `WEFTLINE_NOT_LISTENING` and `WEFTLINE_OVERLOADED` the server has not seen the request; after
/// `WEFTLINE_TIMED_OUT` and `WEFTLINE_PEER_FAILED` it may have. It never sees one twice.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_call(
    endpoint: *mut weftline_endpoint,
    to: weftline_callee,
    header: weftline_bytes,
    body: weftline_bytes,
    options: *const weftline_options,
    reply: *mut *mut weftline_reply,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe {
        create(reply, "reply", || {
            let weftline_pending_call { call, mover } =
                start(endpoint, to, [header, body], options, Client::start_call)?;
            Ok(weftline_reply { message: call.wait()?, mover })
        })
    }
}

/// Makes a call that has no reply. It waits only while the server is far behind, and for it to take a
/// long body. If the port has no server, the call is dropped there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_call_one_way(
    endpoint: *mut weftline_endpoint,
    to: weftline_callee,
    header: weftline_bytes,
    body: weftline_bytes,
    options: *const weftline_options,
) -> weftline_status {
    call(|| {
        // SAFETY: the contract.
        unsafe { start(endpoint, to, [header, body], options, Client::start_notify) }?.call.wait().map(|_| ())
    })
}

/// Starts a `weftline_call`. Any number may be in flight. The body is in use until the call has ended or
/// been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_call_start(
    endpoint: *mut weftline_endpoint,
    to: weftline_callee,
    header: weftline_bytes,
    body: weftline_bytes,
    options: *const weftline_options,
    pending: *mut *mut weftline_pending_call,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe { create(pending, "pending", || start(endpoint, to, [header, body], options, Client::start_call)) }
}

/// Waits for a call to end, and returns how it did. After `WEFTLINE_IN_PROGRESS`, wait again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_call_wait(
    pending: *mut weftline_pending_call,
    timeout_ms: c_int,
    reply: *mut *mut weftline_reply,
) -> weftline_status {
    patiently(|| {
        // SAFETY: the contract.
        let (reply, weftline_pending_call { call, mover }) =
            unsafe { (out(reply, "reply")?.write(null_mut()), given_mut(pending, "pending")?) };
        let message = call.wait_for(timeout(timeout_ms).unwrap_or(Duration::MAX)).transpose()?;
        let mover = mover.clone();
        Ok(message.map(|message| *reply = Box::into_raw(Box::new(weftline_reply { message, mover }))))
    })
}

/// Frees a call, cancelling it if it is still going on. A server that has not yet taken the request never
/// sees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_call_free(pending: *mut weftline_pending_call) {
    // SAFETY: the contract.
    unsafe { free(pending) }
}

/// A reply's header, which lasts as long as the reply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_reply_header(reply: *const weftline_reply) -> weftline_bytes {
    // SAFETY: the contract.
    unsafe { reply.as_ref() }.map_or(&[][..], |reply| reply.message.header()).into()
}

/// The length of a reply's body, in bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_reply_body_len(reply: *const weftline_reply) -> usize {
    // SAFETY: the contract.
    unsafe { reply.as_ref() }.map_or(0, |reply| reply.message.body_len())
}

/// Moves a reply's body to the start of `room`. A long one comes straight from the server's buffer, so it
/// can be read only once. If it does not fit, it still waits.
///
/// With a null `transfer` this waits, for at most the call's `timeout_ms`. Otherwise it returns at once,
/// and `room` is in use until that transfer has ended or been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_reply_read(
    reply: *mut weftline_reply,
    room: weftline_bytes,
    options: *const weftline_options,
    transfer: *mut *mut weftline_transfer,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe {
        offer(transfer, null_mut());
        let weftline_reply { message, mover } = given_mut(reply, "reply")?;
        mover.read(message, room, options, transfer)
    })
}

/// Frees a reply. A body that has not been read is discarded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_reply_free(reply: *mut weftline_reply) {
    // SAFETY: the contract.
    unsafe { free(reply) }
}
