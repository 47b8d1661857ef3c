//! Addresses, and the peers that they stand for.

use std::ffi::c_char;

use weftline::{Address, Error, Event, Peer, Result};

use crate::boundary::{self, call, given, out, write_text};
use crate::endpoint::weftline_endpoint;
use crate::status::{self, WEFTLINE_PEER_FAILED, weftline_status};

/// Room for an address as text, with its terminator.
pub const WEFTLINE_ADDRESS_TEXT_SIZE: usize = 128;

/// All that a peer needs to reach an endpoint. It holds a secret: pass it on by private means.
#[repr(C)]
pub struct weftline_address {
    /// Copy them as they are.
    pub bytes: [u8; 64],
}

impl From<Address> for weftline_address {
    fn from(address: Address) -> Self {
        Self { bytes: address.to_bytes() }
    }
}

/// An endpoint's number for another endpoint. It means nothing to any other, and is never reused.
pub type weftline_peer = u32;

/// Has a receive take a message from anyone.
pub const WEFTLINE_ANY_PEER: weftline_peer = 0xffff_ffff;

pub(crate) fn unknown(peer: weftline_peer) -> Error {
    Error::Invalid(format!("peer {peer} is not one that this endpoint gave out"))
}

#[inline(always)]
pub(crate) fn peer_or_any(peer: weftline_peer) -> Option<Peer> {
    Peer::from_index_or_none(peer)
}

#[inline(always)]
pub(crate) fn one_peer(peer: weftline_peer) -> Result<Peer> {
    peer_or_any(peer).ok_or_else(|| Error::Invalid("only a receive can name WEFTLINE_ANY_PEER".into()))
}

/// Writes an address as text. `WEFTLINE_ADDRESS_TEXT_SIZE` bytes are enough.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_address_format(
    address: *const weftline_address,
    text: *mut c_char,
    size: usize,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe {
        write_text(&Address::from_bytes(&given(address, "address")?.bytes)?.to_string(), text, size)
    })
}

/// Reads the text of an address. Space around it is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_address_parse(
    text: *const c_char,
    address: *mut weftline_address,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe {
        out(address, "address")?.write(boundary::text(text, "text")?.parse::<Address>()?.into());
        Ok(())
    })
}

/// The endpoint's own address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_own_address(
    endpoint: *mut weftline_endpoint,
    address: *mut weftline_address,
) -> weftline_status {
    call(|| {
        // SAFETY: the contract.
        let (endpoint, address) = unsafe { (given(endpoint, "endpoint")?, out(address, "address")?) };
        address.write(endpoint.shared().address().into());
        Ok(())
    })
}

/// The peer at an address, which may be the endpoint's own. Nothing is sent until it is used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_peer_at(
    endpoint: *mut weftline_endpoint,
    address: *const weftline_address,
    peer: *mut weftline_peer,
) -> weftline_status {
    call(|| {
        // SAFETY: the contract.
        let (endpoint, address, peer) =
            unsafe { (given(endpoint, "endpoint")?, given(address, "address")?, out(peer, "peer")?) };
        let address = Address::from_bytes(&address.bytes)?;
        peer.write(endpoint.shared().peer(&address).index());
        Ok(())
    })
}

/// A peer's address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_peer_address(
    endpoint: *mut weftline_endpoint,
    peer: weftline_peer,
    address: *mut weftline_address,
) -> weftline_status {
    call(|| {
        // SAFETY: the contract.
        let (endpoint, address) = unsafe { (given(endpoint, "endpoint")?, out(address, "address")?) };
        let found = endpoint.shared().address_of(Peer::from_index(peer));
        address.write(found.ok_or_else(|| unknown(peer))?.into());
        Ok(())
    })
}

/// Writes the links that now reach a peer, with commas between them, as in "shm" or "verbs,tcp".
/// The text is empty until the peer has been used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_peer_links(
    endpoint: *mut weftline_endpoint,
    peer: weftline_peer,
    text: *mut c_char,
    size: usize,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe {
        let paths = given(endpoint, "endpoint")?.shared().paths(Peer::from_index(peer));
        write_text(&Vec::from_iter(paths.iter().map(|path| path.link)).join(","), text, size)
    })
}

/// Writes the endpoint's counters and the depths of its queues, in the text format that Prometheus
/// scrapes. 32 KiB is always enough.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_metrics(
    endpoint: *mut weftline_endpoint,
    text: *mut c_char,
    size: usize,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe { write_text(&given(endpoint, "endpoint")?.shared().metrics(), text, size) })
}

/// Closes the channel to one peer, once what is pending has been delivered. Operations on the peer
/// then fail, until either side asks for the other again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_disconnect(
    endpoint: *mut weftline_endpoint,
    peer: weftline_peer,
) -> weftline_status {
    call(|| {
        // SAFETY: the contract.
        let (endpoint, peer) = (unsafe { given(endpoint, "endpoint") }?, one_peer(peer)?);
        endpoint.shared().disconnect(peer);
        Ok(())
    })
}

/// Waits until a peer has gone, and names it. `orderly`, which may be null, tells whether either
/// side closed on purpose. `weftline_last_error` then gives the reason.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_wait_departure(
    endpoint: *mut weftline_endpoint,
    timeout_ms: std::ffi::c_int,
    peer: *mut weftline_peer,
    orderly: *mut bool,
) -> weftline_status {
    call(|| {
        // SAFETY: the contract.
        let (endpoint, who) = unsafe { (given(endpoint, "endpoint")?, out(peer, "peer")?) };
        let event = boundary::wait(endpoint.shared().event(), boundary::timeout(timeout_ms))??;
        let Event::Gone { peer, orderly: on_purpose, reason, .. } = event else {
            return Err(Error::timed_out());
        };
        who.write(peer.index());
        // SAFETY: the contract.
        unsafe { boundary::offer(orderly, on_purpose) };
        status::fail(WEFTLINE_PEER_FAILED, reason);
        Ok(())
    })
}
