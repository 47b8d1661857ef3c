//! The counters that are always on.

use std::ffi::c_char;

use weftline::{Error, Traffic};

use crate::address::{peer_or_any, weftline_peer};
use crate::boundary::{call, given, given_mut, text};
use crate::endpoint::weftline_endpoint;
use crate::status::weftline_status;

/// What has been sent and received. Set `size` before passing it.
#[repr(C)]
pub struct weftline_counters {
    /// `sizeof(weftline_counters)`, so that later releases can add fields.
    pub size: usize,
    /// Messages sent.
    pub messages_sent: u64,
    /// Their bytes.
    pub bytes_sent: u64,
    /// Messages received.
    pub messages_received: u64,
    /// Their bytes.
    pub bytes_received: u64,
    /// How often a path took over from one that had stalled or died, whichever link it was on.
    pub failovers: u64,
}

/// Reads the counters for one peer, or for `WEFTLINE_ANY_PEER`; on one link, such as "shm", or with a
/// null `link` on all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_read_counters(
    endpoint: *mut weftline_endpoint,
    peer: weftline_peer,
    link: *const c_char,
    counters: *mut weftline_counters,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe {
        let size = *given(counters.cast::<usize>(), "counters")?;
        if size != size_of::<weftline_counters>() {
            return Err(Error::Invalid(format!(
                "the counters have a size of {size}: set it to their sizeof"
            )));
        }
        let link = (!link.is_null()).then(|| text(link, "link")).transpose()?;
        let (Traffic { messages_sent, bytes_sent, messages_received, bytes_received, .. }, failovers) =
            given(endpoint, "endpoint")?.shared().totals(peer_or_any(peer), link);
        *given_mut(counters, "counters")? = weftline_counters {
            size,
            messages_sent,
            bytes_sent,
            messages_received,
            bytes_received,
            failovers,
        };
        Ok(())
    })
}
