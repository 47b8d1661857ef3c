//! Plans: transfers between many regions, checked once and run many times.

use std::ptr::null_mut;

use weftline::{Error, Key, Peer, Plan, Result, Row, Transfer, limits};

use crate::address::{one_peer, weftline_peer};
use crate::boundary::{call, create, free, given, slice};
use crate::endpoint::weftline_endpoint;
use crate::options::weftline_options;
use crate::region::{keys_of, weftline_region};
use crate::status::weftline_status;

/// Pieces of some of our regions, each with its place in one of a peer's.
pub struct weftline_plan(Plan);

/// One piece of a plan.
#[repr(C)]
pub struct weftline_row {
    /// Which of the plan's regions it is in.
    pub region: u32,
    /// Which of a transfer's keys it is under.
    pub key: u32,
    /// Where it is in our region.
    pub local: usize,
    /// Where it is in the peer's.
    pub remote: u64,
    /// Its length in bytes.
    pub len: usize,
}

/// Pairs of page numbers. Every piece is moved once for each pair: from `local[i]` pages further in our
/// region, and `remote[i]` pages further in the peer's.
#[repr(C)]
pub struct weftline_pages {
    /// Ours.
    pub local: *const u32,
    /// The peer's.
    pub remote: *const u32,
    /// How many of each there are.
    pub count: usize,
}

/// # Safety
/// The contract.
unsafe fn list<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count > limits::MAX_PIECES {
        let limit = limits::MAX_PIECES;
        return Err(Error::Invalid(format!("a list has {count} {name}, and the limit is {limit}")));
    }
    // SAFETY: the contract.
    unsafe { slice(start, count, name) }
}

/// Makes a plan of up to 4,194,304 rows in some of the endpoint's regions. With null `rows`, it has one
/// whole page of each region, under a key for each. `page_bytes` is 0 if it takes no page numbers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_plan_new(
    endpoint: *mut weftline_endpoint,
    regions: *const *mut weftline_region,
    region_count: usize,
    rows: *const weftline_row,
    row_count: usize,
    page_bytes: usize,
    plan: *mut *mut weftline_plan,
) -> weftline_status {
    let row = |&weftline_row { region, key, local, remote, len }| Row { region, key, local, remote, len };
    // SAFETY: the contract.
    unsafe {
        create(plan, "plan", || {
            let (endpoint, regions) =
                (given(endpoint, "endpoint")?.shared(), keys_of(regions, region_count)?);
            let plan = if rows.is_null() && row_count == 0 {
                endpoint.paged_plan(&regions, page_bytes)
            } else {
                endpoint.plan(&regions, list(rows, row_count, "rows")?.iter().map(row).collect(), page_bytes)
            };
            plan.map(weftline_plan)
        })
    }
}

/// # Safety
/// The contract.
unsafe fn run(
    (endpoint, plan): (*mut weftline_endpoint, *const weftline_plan),
    direction: fn(&Plan, Peer, &[Key]) -> Transfer,
    (peer, keys, key_count): (weftline_peer, *const u64, usize),
    pages: *const weftline_pages,
    options: *const weftline_options,
) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe {
        let (endpoint, options, peer) =
            (given(endpoint, "endpoint")?, weftline_options::read(options)?, one_peer(peer)?);
        let keys = Vec::from_iter(list(keys, key_count, "keys")?.iter().map(|&key| Key::from_bits(key)));
        let mut transfer = direction(&given(plan, "plan")?.0, peer, &keys);
        if let Some(&weftline_pages { local, remote, count }) = pages.as_ref() {
            transfer = transfer.pages(list(local, count, "pages")?, list(remote, count, "pages")?);
        }
        transfer = options.data().into_iter().fold(transfer, Transfer::notify);
        transfer = options.post().after.into_iter().fold(transfer, Transfer::after);
        let prepared = endpoint.raw().prepare(transfer)?;
        endpoint.run(Some(peer), &options, null_mut(), |raw, post| raw.transfer(prepared, post))
    })
}

/// Writes a plan's pieces to the regions that a peer has under `keys`, and completes once all are
/// visible. `pages` may be null. The lists need last only for the call. With `WEFTLINE_WITH_DATA` the
/// peer gets one notification. One that fails or is cancelled may have been written in part.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_plan_put(
    endpoint: *mut weftline_endpoint,
    plan: *const weftline_plan,
    to: weftline_peer,
    keys: *const u64,
    key_count: usize,
    pages: *const weftline_pages,
    options: *const weftline_options,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe { run((endpoint, plan), Plan::put, (to, keys, key_count), pages, options) }
}

/// Fills a plan's pieces from a peer's regions. Ours must be memory that can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_plan_get(
    endpoint: *mut weftline_endpoint,
    plan: *const weftline_plan,
    from: weftline_peer,
    keys: *const u64,
    key_count: usize,
    pages: *const weftline_pages,
    options: *const weftline_options,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe { run((endpoint, plan), Plan::get, (from, keys, key_count), pages, options) }
}

/// Frees a plan. Its transfers go on; freeing one of their regions cancels them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_plan_free(plan: *mut weftline_plan) {
    // SAFETY: the contract.
    unsafe { free(plan) }
}
