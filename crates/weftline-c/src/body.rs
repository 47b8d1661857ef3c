//! Moving the bodies of requests and replies, at once or in the background.

use std::ffi::c_int;
use std::time::Duration;

use weftline::raw::Foreign;
use weftline::rpc::Message;
use weftline::{Buffer, Error, Pending, Result, SharedEndpoint, Wait};

use crate::boundary::{bytes, call, free, given_mut, offer, timeout};
use crate::message::weftline_bytes;
use crate::options::{WEFTLINE_ASYNC, weftline_options};
use crate::status::{self, WEFTLINE_IN_PROGRESS, weftline_status};

/// A body that is moving in the background. One thread at a time may use it.
pub struct weftline_transfer(Option<Pending>);

impl weftline_transfer {
    fn wait(&mut self, timeout: Option<Duration>) -> Option<Result<()>> {
        Some(self.0.as_mut()?.wait_for(timeout.unwrap_or(Duration::MAX))?.result.map(|_| ()))
    }
}

impl Drop for weftline_transfer {
    fn drop(&mut self) {
        // Merely dropped, a reply would go on reading the program's memory.
        drop(self.0.take().map(Pending::abandon));
    }
}

/// What a request or a reply needs to move a body.
#[derive(Clone)]
pub(crate) struct Mover {
    pub endpoint: SharedEndpoint,
    pub timeout: Option<Duration>,
}

impl Mover {
    /// # Safety
    /// The contract.
    pub unsafe fn lend(&self, body: weftline_bytes, options: *const weftline_options) -> Result<Buffer> {
        // SAFETY: the contract.
        unsafe {
            let options = weftline_options::read(options)?;
            if options.has(WEFTLINE_ASYNC) {
                return Err(Error::Invalid(
                    "calls take no WEFTLINE_ASYNC: ask for a handle to wait on".into(),
                ));
            }
            let post = options.post();
            Ok(Foreign::new(&self.endpoint, bytes(body.start, body.len, "body")?, post.location, post.after)
                .into())
        }
    }

    /// Waits for `moving`, unless the caller has asked for it.
    ///
    /// # Safety
    /// `transfer` is null or valid.
    pub unsafe fn see_through(&self, moving: Pending, transfer: *mut *mut weftline_transfer) -> Result<()> {
        let mut moving = weftline_transfer(Some(moving));
        if transfer.is_null() {
            return moving.wait(self.timeout).ok_or_else(Error::timed_out)?;
        }
        // SAFETY: as the caller says.
        unsafe { offer(transfer, Box::into_raw(Box::new(moving))) };
        Ok(())
    }

    /// # Safety
    /// The contract.
    pub unsafe fn read(
        &self,
        message: &mut Message,
        room: weftline_bytes,
        options: *const weftline_options,
        transfer: *mut *mut weftline_transfer,
    ) -> Result<()> {
        // SAFETY: the contract.
        unsafe { self.see_through(message.recv_body(self.lend(room, options)?), transfer) }
    }
}

/// Runs a wait that may end with its operation still going on.
pub(crate) fn patiently(wait: impl FnOnce() -> Result<Option<()>>) -> weftline_status {
    let mut over = true;
    let status = call(|| wait().map(|outcome| over = outcome.is_some()));
    if over { status } else { status::fail(WEFTLINE_IN_PROGRESS, "it is still going on".into()) }
}

/// Waits for a transfer to end, and returns how it did. After `WEFTLINE_IN_PROGRESS`, wait again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_transfer_wait(
    transfer: *mut weftline_transfer,
    timeout_ms: c_int,
) -> weftline_status {
    // SAFETY: the contract.
    patiently(|| unsafe { given_mut(transfer, "transfer") }?.wait(timeout(timeout_ms)).transpose())
}

/// Frees a transfer, ending it if it is still going on. Nothing touches its memory afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftline_transfer_free(transfer: *mut weftline_transfer) {
    // SAFETY: the contract.
    unsafe { free(transfer) }
}
