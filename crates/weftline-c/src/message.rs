//! Tagged messages.

use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, null};

use weftline::raw::{Bytes, Post, Posted, Reach};
use weftline::{Filter, Header, Peer, Result};

use crate::address::{one_peer, peer_or_any, weftline_peer};
use crate::boundary::{attempt, bytes, call, given, offer, out, plain_bytes, slice, timeout, wait};
use crate::completion::weftline_envelope;
use crate::endpoint::weftline_endpoint;
use crate::options::weftline_options;
use crate::status::weftline_status;

/// Some bytes, laid out as `struct iovec`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct weftline_bytes {
    /// The first. It may be null if there are none.
    pub start: *mut c_void,
    /// How many there are.
    pub len: usize,
}

impl From<&[u8]> for weftline_bytes {
    fn from(bytes: &[u8]) -> Self {
        Self { start: bytes.as_ptr().cast_mut().cast(), len: bytes.len() }
    }
}

/// # Safety
/// `parts` is null, or valid for `count` elements during `'a`.
pub(crate) unsafe fn checked_parts<'a>(parts: *const weftline_bytes, count: usize) -> Result<&'a [Bytes]> {
    // SAFETY: as the caller says, and the two types are laid out alike.
    let parts = unsafe { slice(parts.cast::<Bytes>(), count, "parts") }?;
    parts.iter().try_for_each(|part| bytes(part.start.cast(), part.len, "parts[i].start").map(|_| ()))?;
    Ok(parts)
}

#[inline(always)]
fn filter(from: weftline_peer, tag: u64, ignore: u64) -> Filter {
    let filter = Filter::tag(tag).mask(!ignore);
    peer_or_any(from).map_or(filter, |peer| filter.peer(peer))
}

unsafe fn send(
    endpoint: *mut weftline_endpoint,
    to: weftline_peer,
    tag: u64,
    parts: &[Bytes],
    options: *const weftline_options,
) -> Result<()> {
    // SAFETY: the contract.
    unsafe {
        let (to, options) = (one_peer(to)?, weftline_options::read(options)?);
        let header = options.data().map_or(Header::tag(tag), |data| Header::tag(tag).data(data));
        given(endpoint, "endpoint")?.run(Some(to), &options, std::ptr::null_mut(), |raw, post| {
            raw.send(to, header.level(post.level), parts, post)
        })
    }
}

unsafe fn recv(
    endpoint: *mut weftline_endpoint,
    from: weftline_peer,
    tag: u64,
    parts: &[Bytes],
    options: *const weftline_options,
    envelope: *mut weftline_envelope,
) -> Result<()> {
    // SAFETY: the contract.
    unsafe {
        let options = weftline_options::read(options)?;
        given(endpoint, "endpoint")?.run(peer_or_any(from), &options, envelope, |raw, post| {
            raw.recv(filter(from, tag, options.ignore), parts, post).map(Posted::Pending)
        })
    }
}

/// Sends a message, connecting first if need be. It completes once the buffer is free, which for a
/// long message is once it has been received. One peer's messages arrive in the order sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_send(
    endpoint: *mut weftline_endpoint,
    to: weftline_peer,
    tag: u64,
    buffer: *const c_void,
    len: usize,
    options: *const weftline_options,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe {
        if options.is_null() {
            send_plainly(endpoint, to, tag, buffer, len, options)
        } else {
            start_send(endpoint, to, tag, buffer, len, options)
        }
    }
}

#[inline(never)]
unsafe extern "C" fn send_plainly(
    endpoint: *mut weftline_endpoint,
    to: weftline_peer,
    tag: u64,
    buffer: *const c_void,
    len: usize,
    _: *const weftline_options,
) -> weftline_status {
    // SAFETY: the contract.
    let sent = attempt(|| unsafe {
        send_now(Reach::Line, endpoint, (peer_or_any(to)?, tag), Bytes::new(buffer.cast(), len), None)
    });
    // SAFETY: the contract.
    sent.unwrap_or_else(|| unsafe { send_frame(endpoint, to, tag, buffer, len, null()) })
}

#[inline(always)]
unsafe fn send_now(
    reach: Reach,
    endpoint: *mut weftline_endpoint,
    (to, tag): (Peer, u64),
    bytes: Bytes,
    context: Option<u64>,
) -> Option<()> {
    NonNull::new(bytes.start)?;
    // SAFETY: the contract. A length that cannot be is too long to be read in place.
    unsafe { endpoint.as_ref()?.raw().send_now(reach, (to, Header::tag(tag)), bytes, context.map(Post::new)) }
        .then_some(())
}

#[inline(never)]
unsafe extern "C" fn start_send(
    endpoint: *mut weftline_endpoint,
    to: weftline_peer,
    tag: u64,
    buffer: *const c_void,
    len: usize,
    options: *const weftline_options,
) -> weftline_status {
    // SAFETY: the contract.
    let sent = attempt(|| unsafe {
        let (to, context) = (peer_or_any(to)?, weftline_options::if_only_async(options)?.context);
        send_now(Reach::Line, endpoint, (to, tag), Bytes::new(buffer.cast(), len), Some(context))
    });
    // SAFETY: the contract.
    sent.unwrap_or_else(|| unsafe { send_frame(endpoint, to, tag, buffer, len, options) })
}

/// It cannot unwind, so the call to it is a jump.
#[inline(never)]
unsafe extern "C" fn send_frame(
    endpoint: *mut weftline_endpoint,
    to: weftline_peer,
    tag: u64,
    buffer: *const c_void,
    len: usize,
    options: *const weftline_options,
) -> weftline_status {
    // SAFETY: the contract.
    let sent = attempt(|| unsafe {
        let (to, bytes) =
            (peer_or_any(to)?, Bytes::new(NonNull::new(buffer.cast_mut())?.as_ptr().cast(), len));
        if options.is_null() {
            return endpoint.as_ref()?.raw().send_soon(to, Header::tag(tag), bytes).then_some(());
        }
        send_now(
            Reach::Frame,
            endpoint,
            (to, tag),
            bytes,
            Some(weftline_options::if_only_async(options)?.context),
        )
    });
    // SAFETY: the contract.
    sent.unwrap_or_else(|| unsafe { send_any(endpoint, to, tag, buffer, len, options) })
}

#[inline(never)]
unsafe extern "C" fn send_any(
    endpoint: *mut weftline_endpoint,
    to: weftline_peer,
    tag: u64,
    buffer: *const c_void,
    len: usize,
    options: *const weftline_options,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe { send(endpoint, to, tag, &[bytes(buffer, len, "buffer")?], options) })
}

/// Sends the parts, end to end, as one message. The list itself need last only for the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_sendv(
    endpoint: *mut weftline_endpoint,
    to: weftline_peer,
    tag: u64,
    parts: *const weftline_bytes,
    count: usize,
    options: *const weftline_options,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe { send(endpoint, to, tag, checked_parts(parts, count)?, options) })
}

/// Receives the oldest message with this tag from a peer, or from `WEFTLINE_ANY_PEER`.
///
/// `envelope` may be null. It is also filled after `WEFTLINE_TRUNCATED`. With `WEFTLINE_ASYNC` it is
/// not used, and the completion has it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_recv(
    endpoint: *mut weftline_endpoint,
    from: weftline_peer,
    tag: u64,
    buffer: *mut c_void,
    len: usize,
    options: *const weftline_options,
    envelope: *mut weftline_envelope,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe {
        if options.is_null() {
            recv_plainly(endpoint, from, tag, buffer, len, options, envelope)
        } else {
            start_recv(endpoint, from, tag, buffer, len, options, envelope)
        }
    }
}

#[inline(never)]
unsafe extern "C" fn recv_plainly(
    endpoint: *mut weftline_endpoint,
    from: weftline_peer,
    tag: u64,
    buffer: *mut c_void,
    len: usize,
    _: *const weftline_options,
    envelope: *mut weftline_envelope,
) -> weftline_status {
    // SAFETY: the contract.
    let received = attempt(|| unsafe {
        let (filter, room) = (filter(from, tag, 0), plain_bytes(buffer, len)?);
        endpoint.as_ref()?.raw().recv_in_place(filter, room).map(|message| offer(envelope, message.into()))
    });
    // SAFETY: the contract.
    received
        .unwrap_or_else(|| unsafe { recv_frame::<true>(endpoint, from, tag, buffer, len, null(), envelope) })
}

#[inline(never)]
unsafe extern "C" fn recv_frame<const IN_PACKET: bool>(
    endpoint: *mut weftline_endpoint,
    from: weftline_peer,
    tag: u64,
    buffer: *mut c_void,
    len: usize,
    _: *const weftline_options,
    envelope: *mut weftline_envelope,
) -> weftline_status {
    // SAFETY: the contract.
    let received = attempt(|| unsafe {
        let (this, filter, room) = (endpoint.as_ref()?, filter(from, tag, 0), plain_bytes(buffer, len)?);
        let received = match IN_PACKET {
            true => this.raw().recv_packet(filter, room, this.timeout()),
            false => this.raw().recv_now(filter, room, this.timeout()),
        };
        received.map(|message| offer(envelope, message.into()))
    });
    let next = if IN_PACKET { recv_frame::<false> } else { recv_any };
    // SAFETY: the contract.
    received.unwrap_or_else(|| unsafe { next(endpoint, from, tag, buffer, len, null(), envelope) })
}

#[inline(never)]
unsafe extern "C" fn start_recv(
    endpoint: *mut weftline_endpoint,
    from: weftline_peer,
    tag: u64,
    buffer: *mut c_void,
    len: usize,
    options: *const weftline_options,
    envelope: *mut weftline_envelope,
) -> weftline_status {
    // SAFETY: the contract.
    let posted = attempt(|| unsafe {
        let (options, room) = (weftline_options::if_only_async(options)?, plain_bytes(buffer, len)?);
        endpoint
            .as_ref()?
            .raw()
            .post_in_place(room, || (filter(from, tag, options.ignore), Post::new(options.context)))
            .map(drop)
    });
    // SAFETY: the contract.
    posted.unwrap_or_else(|| unsafe { recv_any(endpoint, from, tag, buffer, len, options, envelope) })
}

#[inline(never)]
unsafe extern "C" fn recv_any(
    endpoint: *mut weftline_endpoint,
    from: weftline_peer,
    tag: u64,
    buffer: *mut c_void,
    len: usize,
    options: *const weftline_options,
    envelope: *mut weftline_envelope,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe { recv(endpoint, from, tag, &[bytes(buffer, len, "buffer")?], options, envelope) })
}

/// As `weftline_recv`, filling each part before the next.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_recvv(
    endpoint: *mut weftline_endpoint,
    from: weftline_peer,
    tag: u64,
    parts: *const weftline_bytes,
    count: usize,
    options: *const weftline_options,
    envelope: *mut weftline_envelope,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe { recv(endpoint, from, tag, checked_parts(parts, count)?, options, envelope) })
}

/// Waits for a message that `weftline_recv` would take, and leaves it. Of the options it reads `ignore`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_probe(
    endpoint: *mut weftline_endpoint,
    from: weftline_peer,
    tag: u64,
    options: *const weftline_options,
    timeout_ms: c_int,
    envelope: *mut weftline_envelope,
) -> weftline_status {
    call(|| {
        // SAFETY: the contract.
        let (endpoint, options, envelope) = unsafe {
            (given(endpoint, "endpoint")?, weftline_options::read(options)?, out(envelope, "envelope")?)
        };
        let found = wait(endpoint.shared().probe(filter(from, tag, options.ignore)), timeout(timeout_ms));
        envelope.write(found??.into());
        Ok(())
    })
}
