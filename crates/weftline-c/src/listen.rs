//! Servers and clients that meet at a `host:port`, and prove a shared key to each other.

use std::ffi::{c_char, c_int, c_void};

use weftline::{Listener, Result};

use crate::address::weftline_peer;
use crate::boundary::{call, create, free, given, out, slice, text, timeout, wait};
use crate::endpoint::weftline_endpoint;
use crate::status::weftline_status;

/// A port on which peers that hold the key are let in.
pub struct weftline_listener(Listener);

unsafe fn key_of<'a>(key: *const c_void, len: usize) -> Result<Option<&'a [u8]>> {
    // SAFETY: the contract.
    (!key.is_null() || len > 0).then(|| unsafe { slice(key.cast(), len, "key") }).transpose()
}

/// Listens at "host:port" for peers that hold a key. A null `key` means the one in
/// `WEFTLINE_KEY_FILE`, by default a private file of the user's that is made on first use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_listen(
    endpoint: *mut weftline_endpoint,
    at: *const c_char,
    key: *const c_void,
    key_len: usize,
    listener: *mut *mut weftline_listener,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe {
        create(listener, "listener", || {
            let (at, key) = (text(at, "at")?, key_of(key, key_len)?);
            given(endpoint, "endpoint")?.shared().listen(at, key).map(weftline_listener)
        })
    }
}

/// The port that it listens on, which the system chose if it was given 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_listener_port(listener: *const weftline_listener) -> u16 {
    // SAFETY: the contract.
    unsafe { listener.as_ref() }.map_or(0, |listener| listener.0.local_addr().port())
}

/// Stops listening. Peers that came in stay.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_listener_free(listener: *mut weftline_listener) {
    // SAFETY: the contract.
    unsafe { free(listener) }
}

/// Waits for the next peer to come in through a listener. Its messages can be received either way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_accept(
    endpoint: *mut weftline_endpoint,
    listener: *mut weftline_listener,
    timeout_ms: c_int,
    peer: *mut weftline_peer,
) -> weftline_status {
    call(|| {
        // SAFETY: the contract.
        let (endpoint, listener, peer) =
            unsafe { (given(endpoint, "endpoint")?, given(listener, "listener")?, out(peer, "peer")?) };
        let found = wait(endpoint.shared().accept(&listener.0), timeout(timeout_ms));
        peer.write(found??.index());
        Ok(())
    })
}

/// Connects to whoever listens at "host:port" with the same key. The channel then takes the best
/// link that the two have, so on one host shared memory. If the endpoint has a timeout, this waits
/// that long for a server that is not up yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_connect(
    endpoint: *mut weftline_endpoint,
    to: *const c_char,
    key: *const c_void,
    key_len: usize,
    peer: *mut weftline_peer,
) -> weftline_status {
    call(|| {
        // SAFETY: the contract.
        let (endpoint, to, key, peer) = unsafe {
            (given(endpoint, "endpoint")?, text(to, "to")?, key_of(key, key_len)?, out(peer, "peer")?)
        };
        let found = wait(endpoint.shared().connect_within(to, key, endpoint.timeout()), None);
        peer.write(found??.index());
        Ok(())
    })
}
