//! The endpoint: opening and closing it, and joining it to an event loop.

use std::ffi::{c_char, c_int};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use weftline_sys::descriptor::AsRawFd;

use weftline::raw::Raw;
use weftline::{Config, Error, Log, RawEndpoint, Result, SharedEndpoint};

use crate::boundary::{self, call, create, given, out, take, text};
use crate::status::weftline_status;

/// A process's way to every peer.
pub struct weftline_endpoint {
    endpoint: RawEndpoint,
    timeout_ms: AtomicI32,
}

impl weftline_endpoint {
    #[inline(always)]
    pub(crate) fn timeout(&self) -> Option<Duration> {
        boundary::timeout(self.timeout_ms.load(Relaxed))
    }

    #[inline(always)]
    pub(crate) fn shared(&self) -> &SharedEndpoint {
        self.endpoint.shared()
    }

    #[inline(always)]
    pub(crate) fn raw(&self) -> Raw<'_> {
        // SAFETY: each call from C uses it on its own thread, and keeps nothing.
        unsafe { self.endpoint.raw() }
    }
}

/// # Safety
/// `settings` is null, or a list of C strings that a null ends.
unsafe fn config(settings: *const *const c_char) -> Result<Config> {
    let mut pairs = Vec::new();
    // SAFETY: as the caller says.
    while let Some(&setting) = unsafe { settings.wrapping_add(pairs.len()).as_ref() }.filter(|s| !s.is_null())
    {
        // SAFETY: as the caller says.
        let setting = unsafe { text(setting, "settings[i]") }?;
        let malformed = || Error::Invalid(format!("the setting {setting:?} is not NAME=value"));
        pairs.push(setting.split_once('=').ok_or_else(malformed)?);
    }
    let mut config = Config::from_env_and(pairs)?;
    config.log.get_or_insert(Log::Warn);
    Ok(config)
}

/// Opens an endpoint, with the settings in the environment's `WEFTLINE_*` variables.
///
/// `settings` is null, or a list that overrides those and ends with a null, as in
/// `{"WEFTLINE_LINKS=tcp", NULL}`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_open(
    settings: *const *const c_char,
    endpoint: *mut *mut weftline_endpoint,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe {
        create(endpoint, "endpoint", || {
            let endpoint = RawEndpoint::new(SharedEndpoint::with_config(config(settings)?)?);
            Ok(weftline_endpoint { endpoint, timeout_ms: (-1).into() })
        })
    }
}

/// Delivers what has been sent, within `WEFTLINE_CLOSE_TIMEOUT` if that is set, and frees the endpoint.
/// Receives are abandoned, regions and streams closed, and calls on its other handles get
/// `WEFTLINE_CLOSED`. A failure names a peer that may not have got
/// everything; the endpoint is freed even so.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_close(endpoint: *mut weftline_endpoint) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe { take(endpoint) }.map_or(Ok(()), |endpoint| endpoint.shared().close()))
}

/// Limits each later blocking call that has no `timeout_ms` of its own. The default, -1, waits for
/// as long as the peer lives.
///
/// A call that times out is cancelled. A receive loses nothing by it. A send or a remote access that
/// the peer had begun may still take effect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_set_timeout(
    endpoint: *mut weftline_endpoint,
    timeout_ms: c_int,
) -> weftline_status {
    call(|| {
        // SAFETY: the contract.
        unsafe { given(endpoint, "endpoint") }.map(|endpoint| endpoint.timeout_ms.store(timeout_ms, Relaxed))
    })
}

/// A descriptor for an event loop to poll for reading. It belongs to the endpoint: never read or close
/// it. Call `weftline_arm` before each sleep.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_descriptor(
    endpoint: *mut weftline_endpoint,
    descriptor: *mut c_int,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe {
        out(descriptor, "descriptor")?.write(given(endpoint, "endpoint")?.shared().descriptor()?.as_raw_fd());
        Ok(())
    })
}

/// Has whatever happens next make the descriptor readable, until the next call on this endpoint.
///
/// It returns false if something has happened already. Either then or after the sleep, try with a
/// timeout of 0 all that you are waiting for, and call it again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_arm(endpoint: *mut weftline_endpoint) -> bool {
    let mut armed = false;
    // SAFETY: the contract.
    call(|| unsafe { given(endpoint, "endpoint") }.map(|endpoint| armed = endpoint.raw().arm()));
    armed
}
