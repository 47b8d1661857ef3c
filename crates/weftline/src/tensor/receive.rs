//! Receiving tensors: first their manifest, and then their bytes into the room that it calls for.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use weftline_proto::{Engine, Envelope, Lane, Standing};

use super::{MANIFESTS, MAX_MANIFEST_BYTES, Manifest, Spec, TENSORS, check_len};
use crate::buffer::Buffer;
use crate::error::{Error, Result};
use crate::finished::{Finished, spent};
use crate::header::{Claim, Filter};
use crate::shared::{OnDrop, Pending, Returnable, SharedEndpoint, Wait};

/// The end of a receive of tensors.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct Received {
    /// Whether it succeeded, and with which message. Tensors that did not fit still wait.
    pub result: Result<Envelope>,
    /// What the message has, if one came.
    pub manifest: Manifest,
    /// The buffer that it was given, or else [`Buffer::Parts`] with a vector for each tensor.
    pub buffer: Buffer,
}

type Room = dyn FnMut(&Manifest, Envelope, &mut Buffer) -> Result<()> + Send;

/// A manifest that has been taken, and what is needed to put it back.
struct Announcement(Standing, Envelope, Vec<u8>);

enum Stage {
    Manifest(Returnable),
    Body(Pending, Announcement),
    Over,
}

/// A receive of tensors. Dropping it loses nothing.
///
/// It asks for the bytes only when it is polled or waited for.
#[must_use = "dropping it cancels the receive"]
pub struct Receiving {
    stage: Stage,
    filter: Filter,
    room: Box<Room>,
    manifest: Manifest,
    buffer: Buffer,
    endpoint: SharedEndpoint,
}

/// How a stage is waited for.
enum Way<'a, 'b> {
    Poll(&'a mut Context<'b>),
    Until(Option<Instant>),
}

impl Way<'_, '_> {
    fn finish<W: Wait>(&mut self, future: &mut W) -> Option<W::Output> {
        match self {
            Self::Poll(context) => match Pin::new(future).poll(context) {
                Poll::Ready(output) => Some(output),
                Poll::Pending => None,
            },
            Self::Until(end) => future
                .wait_for(end.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()))),
        }
    }
}

impl Receiving {
    fn advance(&mut self, mut way: Way<'_, '_>) -> Option<Received> {
        let result = loop {
            match &mut self.stage {
                Stage::Manifest(receive) => {
                    let (finished, standing) = way.finish(receive)?;
                    match self.take_body(finished, standing) {
                        Ok(Some(stage)) => self.stage = stage,
                        Ok(None) => self.stage = Stage::Manifest(self.endpoint.recv_manifest(self.filter)),
                        Err(error) => break Err(error),
                    }
                }
                Stage::Body(receive, Announcement(_, envelope, _)) => {
                    let Finished { result, buffer, .. } = way.finish(receive)?;
                    let mut envelope = *envelope;
                    (envelope.len, envelope.data, self.buffer) = (buffer.len(), None, buffer);
                    break result.map(|_| envelope);
                }
                Stage::Over => break Err(spent()),
            }
        };
        self.stage = Stage::Over;
        Some(Received {
            result,
            manifest: std::mem::take(&mut self.manifest),
            buffer: std::mem::take(&mut self.buffer),
        })
    }

    /// Starts to receive the bytes of a manifest, unless its sender has cancelled them.
    fn take_body(&mut self, finished: Finished, standing: Option<Standing>) -> Result<Option<Stage>> {
        let (Some(envelope), Some(standing)) = (finished.result?, standing) else { return Err(spent()) };
        let encoded = finished.buffer.into_vec();
        let body = Filter::tag(envelope.data.unwrap_or_default()).peer(envelope.peer).in_context(TENSORS);
        let Ok(Some(waiting)) = self.endpoint.lock()?.find_message(body, Engine::probe) else {
            return Ok(None);
        };
        let claim = || {
            let claimed = self.endpoint.try_lock()?.find_message(body, Engine::claim).ok()??;
            Some(Claim { id: claimed.0, envelope: claimed.1 })
        };
        let discard = |_: &Error| claim().into_iter().for_each(|claim| self.endpoint.discard(claim));
        self.manifest = Manifest::decode(&encoded, waiting.len).inspect_err(discard)?;
        let mut message = envelope;
        (message.len, message.data) = (waiting.len, None);
        let fitted = (self.room)(&self.manifest, message, &mut self.buffer);
        // SAFETY: the target is not used.
        let usable = |buffer: &mut Buffer| buffer.check_unspent().and_then(|()| unsafe { buffer.target() });
        if let Err(error) = fitted
            .and_then(|()| check_len(&self.manifest, &self.buffer))
            .and_then(|()| usable(&mut self.buffer))
        {
            self.endpoint.put_back(standing, envelope, encoded);
            return Err(error);
        }
        let Some(claim) = claim() else { return Ok(None) };
        let receive = self.endpoint.recv_claimed(claim, std::mem::take(&mut self.buffer));
        Ok(Some(Stage::Body(receive, Announcement(standing, envelope, encoded))))
    }
}

impl Drop for Receiving {
    fn drop(&mut self) {
        if let Stage::Body(receive, Announcement(standing, envelope, encoded)) =
            std::mem::replace(&mut self.stage, Stage::Over)
        {
            // The bytes go back first, or the manifest would seem cancelled.
            drop(receive);
            self.endpoint.put_back(standing, envelope, encoded);
        }
    }
}

impl Future for Receiving {
    type Output = Received;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Received> {
        self.advance(Way::Poll(context)).map_or(Poll::Pending, Poll::Ready)
    }
}

impl Wait for Receiving {
    fn wait_for(&mut self, timeout: Duration) -> Option<Received> {
        self.advance(Way::Until(Instant::now().checked_add(timeout)))
    }
}

impl std::fmt::Debug for Receiving {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Receiving").field("filter", &self.filter).finish_non_exhaustive()
    }
}

impl SharedEndpoint {
    fn recv_manifest(&self, filter: Filter) -> Returnable {
        let filter = filter.in_context(MANIFESTS);
        Returnable(self.start(Buffer::NONE, OnDrop::PutBack, |core, buffer| {
            core.start_receive(Lane::Caller, filter, buffer, Some(MAX_MANIFEST_BYTES))
        }))
    }

    /// Receives tensors of up to `max_len` bytes in all, into a new vector for each.
    pub fn recv_tensors(&self, filter: impl Into<Filter>, max_len: usize) -> Receiving {
        self.recv_tensors_with(filter, Buffer::NONE, move |manifest, envelope, buffer| {
            Error::check_len(envelope, max_len)?;
            let zeros = |spec: &Spec| {
                zerocopy::FromZeros::new_vec_zeroed(spec.len()?).map_err(|_| Error::TooLong { envelope })
            };
            *buffer = Buffer::Parts(manifest.specs.iter().map(zeros).collect::<Result<_>>()?);
            Ok(())
        })
    }

    /// Receives just these tensors into `buffer`, end to end. Any others are an error that says how they differ.
    pub fn recv_tensors_into(
        &self,
        filter: impl Into<Filter>,
        specs: Vec<Spec>,
        buffer: impl Into<Buffer>,
    ) -> Receiving {
        self.recv_tensors_with(filter, buffer, move |manifest, _, _| manifest.check(&specs))
    }

    /// Receives tensors into `buffer`, which `room` may first replace, or refuse with an error.
    pub fn recv_tensors_with(
        &self,
        filter: impl Into<Filter>,
        buffer: impl Into<Buffer>,
        room: impl FnMut(&Manifest, Envelope, &mut Buffer) -> Result<()> + Send + 'static,
    ) -> Receiving {
        let (filter, buffer, room) = (filter.into(), buffer.into(), Box::new(room));
        let stage = Stage::Manifest(self.recv_manifest(filter));
        Receiving { stage, filter, room, manifest: Manifest::default(), buffer, endpoint: self.clone() }
    }
}
