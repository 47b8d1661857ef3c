//! Running an operation at once or in the background, and reporting how it ended.

use std::ffi::c_int;
use std::ptr::NonNull;

use weftline::raw::{Ahead, Completion, Post, Posted, Raw};
use weftline::{Envelope, Error, Fault, Peer, Result};

use crate::address::{WEFTLINE_ANY_PEER, weftline_peer};
use crate::boundary::{attempt, call, given, offer, out, timeout};
use crate::endpoint::weftline_endpoint;
use crate::options::{WEFTLINE_ASYNC, weftline_options};
use crate::status::{self, WEFTLINE_OK, weftline_status};

/// What is known of a message.
#[repr(C)]
pub struct weftline_envelope {
    /// Its tag.
    pub tag: u64,
    /// Its immediate data, if `has_data`.
    pub data: u64,
    /// Its true length, even if it was truncated.
    pub len: usize,
    /// Its sender.
    pub peer: weftline_peer,
    /// Whether the sender gave immediate data.
    pub has_data: bool,
}

impl From<Envelope> for weftline_envelope {
    #[inline(always)]
    fn from(Envelope { peer, tag, data, len, .. }: Envelope) -> Self {
        Self { tag, data: data.unwrap_or(0), len, peer: peer.index(), has_data: data.is_some() }
    }
}

/// The end of an operation that had `WEFTLINE_ASYNC`.
#[repr(C)]
pub struct weftline_completion {
    /// As in its options.
    pub context: u64,
    /// How it ended. After a failure `weftline_last_error` says more.
    pub status: weftline_status,
    /// A receive's message. For any other operation only `peer` is set.
    pub envelope: weftline_envelope,
}

impl weftline_completion {
    #[inline(always)]
    fn of(completion: &Completion, status: weftline_status) -> Self {
        let &Completion { context, tag, data, has_data, full_len: len, .. } = completion;
        let peer = completion.peer.map_or(WEFTLINE_ANY_PEER, Peer::index);
        // All but the peer is zero in any other success.
        let envelope = if completion.fault.is_none() || completion.message().is_some() {
            weftline_envelope { tag, data, len, peer, has_data }
        } else {
            weftline_envelope { tag: 0, data: 0, len: 0, peer, has_data: false }
        };
        Self { context, status, envelope }
    }
}

/// Hands a blocking call's message, if it had one, to its caller.
///
/// # Safety
/// `envelope` is null or valid.
#[inline(always)]
unsafe fn deliver(end: Result<Option<Envelope>>, envelope: *mut weftline_envelope) -> Result<()> {
    if let Ok(Some(message)) | Err(Error::Truncated { envelope: message, .. }) = end {
        // SAFETY: as the caller says.
        unsafe { offer(envelope, message.into()) };
    }
    end.map(|_| ())
}

impl weftline_endpoint {
    /// Runs what `start` posts, as the options say. A blocking receive fills `envelope`.
    ///
    /// # Safety
    /// `envelope` is null or valid.
    #[inline(always)]
    pub(crate) unsafe fn run(
        &self,
        peer: Option<Peer>,
        options: &weftline_options,
        envelope: *mut weftline_envelope,
        start: impl FnOnce(&mut Raw<'_>, Post) -> Result<Posted, Fault>,
    ) -> Result<()> {
        let mut raw = self.raw();
        if options.has(WEFTLINE_ASYNC) {
            let posted = start(&mut raw, options.post().always_polled());
            return posted.map(|_| ()).map_err(|fault| raw.explain(peer, fault));
        }
        // SAFETY: as the caller says.
        unsafe { deliver(raw.block((peer, options.post()), self.timeout(), start), envelope) }
    }

    fn cancel(&self, context: u64) {
        if let Some(op) = self.raw().find(context) {
            self.raw().cancel(op);
        }
    }
}

/// Waits for the next completion of an operation that had `WEFTLINE_ASYNC`. It returns
/// `WEFTLINE_OK` if there is one, whatever that one's own status is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_wait(
    endpoint: *mut weftline_endpoint,
    timeout_ms: c_int,
    completion: *mut weftline_completion,
) -> weftline_status {
    // SAFETY: the contract.
    unsafe {
        let (Some(this), Some(room)) = (endpoint.as_ref(), NonNull::new(completion)) else {
            return wait_any(endpoint, timeout_ms, completion);
        };
        attempt(|| pop(this, Ahead::Nowhere, room))
            .unwrap_or_else(|| wait_in_place::<false>(this, timeout_ms, room))
    }
}

type Room = NonNull<weftline_completion>;

/// # Safety
/// The room is valid. So for those below.
#[inline(always)]
unsafe fn pop(endpoint: &weftline_endpoint, ahead: Ahead, room: Room) -> Option<()> {
    endpoint.raw().pop_in_place(
        ahead,
        // SAFETY: as the caller says.
        #[inline(always)]
        move |done| unsafe { room.write(weftline_completion::of(done, WEFTLINE_OK)) },
    )
}

/// Apart from `weftline_wait`, which then needs few registers. A look at an adapter needs yet more, so it comes second.
#[inline(never)]
unsafe extern "C" fn wait_in_place<const AT_ADAPTER: bool>(
    endpoint: &weftline_endpoint,
    timeout_ms: c_int,
    room: Room,
) -> weftline_status {
    let ahead = if AT_ADAPTER { Ahead::Anywhere } else { Ahead::InRing };
    let next = if AT_ADAPTER { wait_soon } else { wait_in_place::<true> };
    // SAFETY: as the caller says.
    unsafe { attempt(|| pop(endpoint, ahead, room)).unwrap_or_else(|| next(endpoint, timeout_ms, room)) }
}

#[inline(never)]
unsafe extern "C" fn wait_soon(
    endpoint: &weftline_endpoint,
    timeout_ms: c_int,
    room: Room,
) -> weftline_status {
    // SAFETY: as the caller says.
    let taken = attempt(|| unsafe {
        endpoint.raw().match_soon(timeout(timeout_ms));
        pop(endpoint, Ahead::Anywhere, room)
    });
    // SAFETY: as the caller says.
    taken.unwrap_or_else(|| unsafe {
        wait_any(std::ptr::from_ref(endpoint).cast_mut(), timeout_ms, room.as_ptr())
    })
}

#[inline(never)]
unsafe extern "C" fn wait_any(
    endpoint: *mut weftline_endpoint,
    timeout_ms: c_int,
    completion: *mut weftline_completion,
) -> weftline_status {
    call(|| {
        // SAFETY: the contract.
        let (mut raw, completion) =
            unsafe { (given(endpoint, "endpoint")?.raw(), out(completion, "completion")?) };
        let done = raw.wait_in_loop(timeout(timeout_ms)).ok_or_else(Error::timed_out)?;
        let status = raw.check(done).map_or_else(|error| status::report(&error), |()| WEFTLINE_OK);
        completion.write(weftline_completion::of(&done, status));
        Ok(())
    })
}

/// Asks the operation with this context to end early. Its completion still comes: with
/// `WEFTLINE_CANCELLED`, or as usual if it was too far along. If there is none, nothing happens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_cancel(endpoint: *mut weftline_endpoint, context: u64) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe { given(endpoint, "endpoint") }.map(|endpoint| endpoint.cancel(context)))
}
