//! Regions: memory of ours that peers may read, write and run atomics on.

use std::ffi::{c_int, c_void};

use weftline::raw::Registration;
use weftline::{Error, Grant, Key, Notification, Region, Result, Rights, SharedEndpoint};

use crate::address::{WEFTLINE_ANY_PEER, one_peer, weftline_peer};
use crate::boundary::{bytes, call, create, free, given, out, slice, timeout, wait};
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

/// Keys to some regions that can be taken back while the regions stay open.
pub struct weftline_grant {
    _grant: Grant,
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

/// # Safety
/// The contract.
pub(crate) unsafe fn keys_of(regions: *const *mut weftline_region, count: usize) -> Result<Vec<Key>> {
    // SAFETY: the contract.
    unsafe { slice(regions, count, "regions")?.iter().map(|&it| Ok(given(it, "a region")?.key)).collect() }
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
            registration.is_writable = true;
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

/// Makes new keys to `count` regions, with some of their rights, for one request. `keys` gets one for each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_grant_new(
    endpoint: *mut weftline_endpoint,
    regions: *const *mut weftline_region,
    count: usize,
    rights: u32,
    keys: *mut u64,
    grant: *mut *mut weftline_grant,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe {
        create(grant, "grant", || {
            let grant =
                given(endpoint, "endpoint")?.shared().grant(&keys_of(regions, count)?, rights_of(rights)?)?;
            for (index, key) in grant.keys().iter().enumerate() {
                out(keys.wrapping_add(index), "keys")?.write(key.to_bits());
            }
            Ok(weftline_grant { _grant: grant })
        })
    }
}

/// Revokes a grant. Once this returns, no byte is written through its keys on any link, and its
/// notifications that have not been taken are gone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_grant_free(grant: *mut weftline_grant) {
    // SAFETY: the contract.
    unsafe { free(grant) }
}

/// Waits for the next notification, in any of the endpoint's regions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_wait_notification(
    endpoint: *mut weftline_endpoint,
    timeout_ms: c_int,
    notification: *mut weftline_notification,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe {
        weftline_wait_notification_from(
            endpoint,
            WEFTLINE_ANY_PEER,
            std::ptr::null(),
            timeout_ms,
            notification,
        )
    }
}

/// Waits for one from `source`, which may be `WEFTLINE_ANY_PEER`, and with the value at `data`, unless
/// that is null. Others stay, in their order. It fails once `source` has gone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_wait_notification_from(
    endpoint: *mut weftline_endpoint,
    source: weftline_peer,
    data: *const u64,
    timeout_ms: c_int,
    notification: *mut weftline_notification,
) -> weftline_status {
    call(|| {
        // SAFETY: the contract.
        let (endpoint, data, notification) =
            unsafe { (given(endpoint, "endpoint")?, data.as_ref(), out(notification, "notification")?) };
        let source = (source != WEFTLINE_ANY_PEER).then(|| one_peer(source)).transpose()?;
        let Notification { peer, data, offset, len, key, .. } =
            wait(endpoint.shared().notification_from(source, data.copied()), timeout(timeout_ms))??;
        notification.write(weftline_notification { data, key, offset, len, peer: peer.index() });
        Ok(())
    })
}
