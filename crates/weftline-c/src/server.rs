//! Serving remote procedure calls.

use std::ffi::{c_char, c_int};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::time::Instant;

use weftline::rpc::{Request, Server};

use crate::address::{WEFTLINE_ANY_PEER, weftline_peer};
use crate::body::{Mover, weftline_transfer};
use crate::boundary::{call, create, free, given, given_mut, offer, slice, taken, text, timeout};
use crate::endpoint::weftline_endpoint;
use crate::message::weftline_bytes;
use crate::options::weftline_options;
use crate::status::weftline_status;

/// Takes the calls to one port of an endpoint.
pub struct weftline_server {
    server: Server,
    mover: Mover,
}

/// A call to be answered, at any time. One thread at a time may use it.
pub struct weftline_request {
    request: Request,
    mover: Mover,
}

/// Starts taking calls at a port. Ports are the endpoint's own, apart from TCP's and from those of streams.
/// Its requests wait for bodies to move for as long as `weftline_set_timeout` now allows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_serve(
    endpoint: *mut weftline_endpoint,
    port: u16,
    server: *mut *mut weftline_server,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe {
        create(server, "server", || {
            let endpoint = given(endpoint, "endpoint")?;
            let mover = Mover { endpoint: endpoint.shared().clone(), timeout: endpoint.timeout() };
            Ok(weftline_server { server: Server::new(&mover.endpoint, port)?, mover })
        })
    }
}

/// Waits for the next request. Any number of threads may wait, and each request goes to one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_server_recv(
    server: *mut weftline_server,
    timeout_ms: c_int,
    request: *mut *mut weftline_request,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe {
        create(request, "request", || {
            let weftline_server { server, mover } = given(server, "server")?;
            Ok(weftline_request { request: server.recv_for(timeout(timeout_ms))?, mover: mover.clone() })
        })
    }
}

/// Stops taking calls, while other threads may be using the server: they get `WEFTLINE_CLOSED`. Requests
/// that have been taken can still be answered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_server_stop(server: *mut weftline_server) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe { given(server, "server") }.map(|server| server.server.close()))
}

/// Stops a server and frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_server_free(server: *mut weftline_server) {
    // SAFETY: the contract.
    unsafe { free(server) }
}

/// Who called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_request_peer(request: *const weftline_request) -> weftline_peer {
    // SAFETY: the contract.
    unsafe { request.as_ref() }.map_or(WEFTLINE_ANY_PEER, |request| request.request.peer().index())
}

/// A request's header, which lasts as long as the request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_request_header(request: *const weftline_request) -> weftline_bytes {
    // SAFETY: the contract.
    unsafe { request.as_ref() }.map_or(&[][..], |request| request.request.header()).into()
}

/// The length of a request's body, in bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_request_body_len(request: *const weftline_request) -> usize {
    // SAFETY: the contract.
    unsafe { request.as_ref() }.map_or(0, |request| request.request.body_len())
}

/// Whether the caller wants no reply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_request_is_one_way(request: *const weftline_request) -> bool {
    // SAFETY: the contract.
    unsafe { request.as_ref() }.is_some_and(|request| request.request.is_one_way())
}

/// Whether the caller has given up or gone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_request_is_cancelled(request: *const weftline_request) -> bool {
    let mut cancelled = false;
    // SAFETY: the contract.
    call(|| unsafe { given(request, "request") }.map(|request| cancelled = request.request.is_cancelled()));
    cancelled
}

/// The milliseconds until the caller gives up, or -1 if it has no limit of under an hour.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_request_time_left(request: *const weftline_request) -> c_int {
    // SAFETY: the contract.
    let deadline = unsafe { request.as_ref() }.and_then(|request| request.request.deadline());
    deadline.map_or(-1, |deadline| deadline.saturating_duration_since(Instant::now()).as_millis() as c_int)
}

/// As `weftline_reply_read`, for a request's body. It fails as `WEFTLINE_CANCELLED` if the caller has
/// given up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_request_read(
    request: *mut weftline_request,
    room: weftline_bytes,
    options: *const weftline_options,
    transfer: *mut *mut weftline_transfer,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe {
        offer(transfer, null_mut());
        let weftline_request { request, mover } = given_mut(request, "request")?;
        mover.read(request, room, options, transfer)
    })
}

/// Answers a request and frees it, even on failure. The options say only where the body is.
///
/// A long body is not copied, and is in use until the caller has read or discarded it. With a null
/// `transfer` this waits for that. Otherwise it returns at once, and that transfer ends then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_request_reply(
    request: *mut weftline_request,
    header: weftline_bytes,
    body: weftline_bytes,
    options: *const weftline_options,
    transfer: *mut *mut weftline_transfer,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe {
        offer(transfer, null_mut());
        // The header may be the request's own, so it stays where it is until it has been sent.
        let mut room = given_mut(request, "request")
            .map(|_| Box::from_raw(request.cast::<ManuallyDrop<weftline_request>>()))?;
        let weftline_request { request, mover } = ManuallyDrop::take(&mut room);
        let header = slice(header.start.cast(), header.len, "header")?;
        mover.see_through(request.reply_with(header, mover.lend(body, options)?), transfer)
    })
}

/// Fails a call and frees its request. The caller gets `WEFTLINE_CALL_FAILED`, with `reason` in its
/// `weftline_last_error`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_request_fail(
    request: *mut weftline_request,
    reason: *const c_char,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe {
        // The reason may be the request's own header.
        let reason = text(reason, "reason").map(str::to_owned);
        taken(request, "request")?.request.fail(&reason?)
    })
}

/// Frees a request that has not been answered. Unless it is one-way, that fails the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_request_free(request: *mut weftline_request) {
    // SAFETY: the contract.
    unsafe { free(request) }
}
