//! Running an operation at once or in the background, and reporting how it ended.

use std::ffi::c_int;

use weftline::raw::{Post, Posted, Raw};
use weftline::{Envelope, Fault, Peer, Result};

use crate::address::{WEFTLINE_ANY_PEER, weftline_peer};
use crate::boundary::{call, given, offer, out, timeout};
use crate::endpoint::weftline_endpoint;
use crate::mailbox::Ended;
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
        if options.has(WEFTLINE_ASYNC) {
            return self.mailbox.queue(peer, options.post(), start);
        }
        let Some(ticket) = self.mailbox.begin(peer, options.post(), start)? else { return Ok(()) };
        let ended = self.mailbox.finish(ticket, self.timeout())?;
        if let Some(message) = ended.envelope {
            // SAFETY: as the caller says.
            unsafe { offer(envelope, message.into()) };
        }
        self.mailbox.check(&ended)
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
    call(|| {
        // SAFETY: the contract.
        let (endpoint, completion) =
            unsafe { (given(endpoint, "endpoint")?, out(completion, "completion")?) };
        let ended @ Ended { context, peer, envelope, .. } = endpoint.mailbox.next(timeout(timeout_ms))?;
        let peer = peer.map_or(WEFTLINE_ANY_PEER, Peer::index);
        let only_peer = weftline_envelope { tag: 0, data: 0, len: 0, peer, has_data: false };
        completion.write(weftline_completion {
            context,
            status: endpoint
                .mailbox
                .check(&ended)
                .map_or_else(|error| status::report(&error), |()| WEFTLINE_OK),
            envelope: envelope.map_or(only_peer, Into::into),
        });
        Ok(())
    })
}

/// Asks the operation with this context to end early. Its completion still comes: with
/// `WEFTLINE_CANCELLED`, or as usual if it was too far along. If there is none, nothing happens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_cancel(endpoint: *mut weftline_endpoint, context: u64) -> weftline_status {
    // SAFETY: the contract.
    call(|| unsafe { given(endpoint, "endpoint") }.map(|endpoint| endpoint.mailbox.cancel(context)))
}
