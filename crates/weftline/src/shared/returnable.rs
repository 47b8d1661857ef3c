//! A receive for an API that must copy the message, and may find no memory for that.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use weftline_proto::{Envelope, Standing};

use super::{Pending, SharedEndpoint, Wait};
use crate::finished::Finished;
use crate::header::Filter;

/// As [`SharedEndpoint::recv_vec`], and it gives what [`SharedEndpoint::put_back`] needs.
#[doc(hidden)]
pub struct Returnable(pub(crate) Pending);

#[doc(hidden)]
impl SharedEndpoint {
    pub fn recv_returnable(&self, filter: Filter, max_len: usize) -> Returnable {
        Returnable(self.recv_vec(filter, max_len))
    }

    /// Has a message that was received wait again, in its old place.
    pub fn put_back(&self, standing: Standing, envelope: Envelope, bytes: Vec<u8>) {
        if let Some(mut core) = self.try_lock() {
            core.engine.put_back(standing, envelope, bytes);
        }
    }
}

impl Future for Returnable {
    type Output = (Finished, Option<Standing>);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut standing = None;
        let polled =
            self.0.poll_then(context, |core, request| standing = Some(core.engine.standing(request)));
        polled.map(|finished| (finished, standing))
    }
}

impl Wait for Returnable {
    fn wait_for(&mut self, timeout: Duration) -> Option<Self::Output> {
        let mut standing = None;
        let finished =
            self.0.wait_then(timeout, |core, request| standing = Some(core.engine.standing(request)))?;
        Some((finished, standing))
    }
}
