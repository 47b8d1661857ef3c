//! Regions: memory of ours that peers may read, write and run atomics on.

use std::ffi::{c_int, c_void};

use weftline::raw::Registration;
use weftline::{Error, Key, Notification, Region, Result, Rights, SharedEndpoint};

use crate::address::weftline_peer;
use crate::boundary::{bytes, call, create, free, given, out, timeout, wait};
use crate::endpoint::weftline_endpoint;
use crate::options::weftline_options;
use crate::status::weftline_status;

/// Peers may get from the region.
pub const WEFTLINE_READ: u32 = 1;
/// Peers may put into it.
pub const WEFTLINE_WRITE: u32 = 2;
/// Peers may run atomics on it.
pub const WEFTLINE_ATOMIC: u32 = 4;

/// Memory that is open to peers.
pub struct weftline_region {
    key: Key,
    start: *mut u8,
    endpoint: SharedEndpoint,
    _allocated: Option<Region>,
}

impl Drop for weftline_region {
    fn drop(&mut self) {
        self.endpoint.revoke(self.key);
    }
}

/// A put with `WEFTLINE_WITH_DATA` has become visible in one of our regions.
#[repr(C)]
pub struct weftline_notification {
    /// The value that came with it.
    pub data: u64,
    /// The region's key.
    pub key: u64,
    /// Where it, or its first piece, starts.
    pub offset: u64,
    /// Its length in bytes.
    pub len: usize,
    /// Who made it.
    pub peer: weftline_peer,
}

fn rights_of(bits: u32) -> Result<Rights> {
    let all =
        [(WEFTLINE_READ, Rights::READ), (WEFTLINE_WRITE, Rights::WRITE), (WEFTLINE_ATOMIC, Rights::ATOMIC)];
    if bits > WEFTLINE_READ | WEFTLINE_WRITE | WEFTLINE_ATOMIC {
        return Err(Error::Invalid(format!("the rights, {bits:#x}, have unknown bits")));
    }
    Ok(all.iter().filter(|(bit, _)| bits & bit != 0).fold(Rights::NONE, |sum, &(_, right)| sum | right))
}

/// Opens the program's own memory to peers, who may touch it at any time until `weftline_region_free`.
/// `rights` joins `WEFTLINE_READ`, `WEFTLINE_WRITE` and `WEFTLINE_ATOMIC`. The options say only where
/// the memory is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_register(
    endpoint: *mut weftline_endpoint,
    start: *mut c_void,
    len: usize,
    rights: u32,
    options: *const weftline_options,
    region: *mut *mut weftline_region,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe {
        create(region, "region", || {
            let mut registration = Registration::new(rights_of(rights)?);
            registration.location = weftline_options::read(options)?.post().location;
            let endpoint = given(endpoint, "endpoint")?.shared().clone();
            let key = endpoint.register_raw(bytes(start, len, "start")?, registration)?;
            Ok(weftline_region { key, start: start.cast(), endpoint, _allocated: None })
        })
    }
}

/// Allocates page-aligned zeros and opens them to peers. Peers on this host that may read them map
/// them, so that their accesses are plain loads, stores and atomic instructions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_allocate(
    endpoint: *mut weftline_endpoint,
    len: usize,
    rights: u32,
    region: *mut *mut weftline_region,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe {
        create(region, "region", || {
            let endpoint = given(endpoint, "endpoint")?.shared().clone();
            let open = endpoint.allocate(len, rights_of(rights)?)?;
            Ok(weftline_region { key: open.key(), start: open.as_ptr(), endpoint, _allocated: Some(open) })
        })
    }
}

/// What a peer needs to use a region. It is random: keep it as a password.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_region_key(region: *const weftline_region) -> u64 {
    // SAFETY: the contract.
    unsafe { region.as_ref() }.map_or(0, |region| region.key.to_bits())
}

/// A region's first byte.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_region_start(region: *const weftline_region) -> *mut c_void {
    // SAFETY: the contract.
    unsafe { region.as_ref() }.map_or(std::ptr::null_mut(), |region| region.start.cast())
}

/// Closes a region to peers. Accesses under way fail, and nothing touches it afterwards. Memory from
/// `weftline_allocate` is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_region_free(region: *mut weftline_region) {
    // SAFETY: the contract.
    unsafe { free(region) }
}

/// Waits for the next notification, in any of the endpoint's regions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_wait_notification(
    endpoint: *mut weftline_endpoint,
    timeout_ms: c_int,
    notification: *mut weftline_notification,
) -> weftline_status {
    call(|| {
        // SAFETY: the contract.
        let (endpoint, notification) =
            unsafe { (given(endpoint, "endpoint")?, out(notification, "notification")?) };
        let Notification { peer, data, offset, len, key, .. } =
            wait(endpoint.shared().notification(), timeout(timeout_ms))??;
        notification.write(weftline_notification { data, key, offset, len, peer: peer.index() });
        Ok(())
    })
}
