//! News of the paths to peers.

use std::ffi::{c_char, c_int};

use weftline::Change;

use crate::address::weftline_peer;
use crate::boundary::{call, given, out, timeout, wait};
use crate::endpoint::weftline_endpoint;
use crate::status::weftline_status;

/// What happened to a path. Later releases may add more.
pub type weftline_change = u32;
/// It began to work.
pub const WEFTLINE_PATH_UP: weftline_change = 1;
/// Short messages take it from now on.
pub const WEFTLINE_PATH_LEADS: weftline_change = 2;
/// Nothing gets through, but it may recover.
pub const WEFTLINE_PATH_STALLED: weftline_change = 3;
/// It recovered.
pub const WEFTLINE_PATH_HEALED: weftline_change = 4;
/// It is dead. A new path is dialled in its place.
pub const WEFTLINE_PATH_DOWN: weftline_change = 5;

/// News of one path to one peer. Its texts are terminated, and cut short if need be.
#[repr(C)]
pub struct weftline_path_change {
    /// Whom the path leads to.
    pub peer: weftline_peer,
    /// What happened.
    pub change: weftline_change,
    /// Its link, such as "tcp".
    pub link: [c_char; 32],
    /// Its two ends, for people.
    pub route: [c_char; 160],
    /// Why it stalled or died, for people. Otherwise empty.
    pub reason: [c_char; 256],
}

fn fitted<const N: usize>(text: &str) -> [c_char; N] {
    let bytes = &text.as_bytes()[..text.floor_char_boundary(N - 1)];
    std::array::from_fn(|index| bytes.get(index).map_or(0, |&byte| byte as c_char))
}

/// Waits for the oldest news of any peer's paths that has not been taken. The latest 4,096 are kept.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_wait_path_change(
    endpoint: *mut weftline_endpoint,
    timeout_ms: c_int,
    change: *mut weftline_path_change,
) -> weftline_status {
    call(|| {
        // SAFETY: the contract.
        let (endpoint, change) = unsafe { (given(endpoint, "endpoint")?, out(change, "change")?) };
        let news = wait(endpoint.shared().path_change(), timeout(timeout_ms))??;
        change.write(weftline_path_change {
            peer: news.peer.index(),
            change: match news.change {
                Change::Up => WEFTLINE_PATH_UP,
                Change::Leads => WEFTLINE_PATH_LEADS,
                Change::Stalled => WEFTLINE_PATH_STALLED,
                Change::Healed => WEFTLINE_PATH_HEALED,
                Change::Down => WEFTLINE_PATH_DOWN,
                _ => 0,
            },
            link: fitted(news.link),
            route: fitted(&news.route),
            reason: fitted(&news.reason),
        });
        Ok(())
    })
}
