//! Posting remote accesses, and opening memory to them.

use std::sync::Arc;

use weftline_link::{Rights, SharedMemory, SpanMut};
use weftline_proto::{AccessCounts, AccessOptions, AtomicRequest, Fault, Peer, Place, RegionSpec, Request};
use weftline_trace::Op;

use super::{AtomicOp, Bytes, Datatype, Location, Post, Posted, Raw, posted};
use crate::parts::{on_gpu, source, target};
use crate::remote::{Key, Remote};
use crate::traced::{calls_for, end};
use crate::transfer::Transfer;
use crate::worker::Core;

/// How memory is opened to peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Registration {
    /// What peers may do.
    pub rights: Rights,
    /// Its key, if that is not to be random.
    pub key: Option<Key>,
    /// The offset by which peers name its first byte, such as its address.
    pub base: u64,
    /// A network card may run atomics on it. Those are not atomic against a processor's, and one
    /// whose link breaks ends in [`Fault::OutcomeUnknown`].
    pub native_atomics: bool,
    /// Where the memory is.
    pub location: Location,
    /// The gets of our own [plans](crate::Plan) may write it.
    pub is_writable: bool,
    /// Peers' accesses are [counted](Raw::take_access_counts). This processor then serves them all.
    pub is_counted: bool,
}

impl Registration {
    /// With these rights, a random key, and offsets from 0.
    pub fn new(rights: Rights) -> Self {
        Self {
            rights,
            key: None,
            base: 0,
            native_atomics: false,
            location: Location::Host,
            is_writable: rights.contains(Rights::WRITE),
            is_counted: false,
        }
    }

    pub(super) fn spec(self, bytes: SpanMut<'static>, backing: Option<Arc<SharedMemory>>) -> RegionSpec {
        RegionSpec {
            bytes,
            base: self.base,
            rights: self.rights,
            is_writable: self.is_writable,
            native_atomics: self.native_atomics,
            is_counted: self.is_counted,
            backing,
        }
    }
}

/// A transfer that has been checked.
#[derive(Debug)]
pub struct Prepared(Remote, Request);

impl Raw<'_> {
    #[inline(always)]
    fn access(
        &mut self,
        remote: Remote,
        request: Request,
        pieces: Option<&[[u64; 2]]>,
        post: Post,
    ) -> Result<Posted, Fault> {
        let place = match pieces {
            Some(pieces) if pieces.len() > crate::limits::MAX_PIECES => return Err(Fault::Invalid),
            Some(pieces) => Place::List(
                pieces.iter().map(|&[offset, len]| [offset.saturating_add(remote.offset), len]).collect(),
            ),
            None => remote.place(),
        };
        let options = AccessOptions {
            inject: post.inject,
            fence: post.fence,
            ..remote.options(post.level, post.report())
        };
        let what = (request.kind(), remote.peer, request.len());
        let call = self.0.worker.enter_call(calls_for(request.kind()).1, remote.values(request.len()));
        let outcome = self.lock().and_then(|mut guard| {
            let core = &mut guard.state().core;
            let outcome = core.access(remote.peer, request, place, options)?;
            Ok(posted(core, outcome, what, post))
        });
        end(call, outcome)
    }

    /// The key of a [counted](Registration::is_counted) region that has had accesses since it was last given here, and those.
    pub fn take_access_counts(&mut self) -> Option<(Key, AccessCounts)> {
        let (key, counts) = self.lock().ok()?.state().core.engine.take_access_counts()?;
        Some((Key::from_bits(key), counts))
    }

    /// Posts a put of the parts, end to end: at `to`, or into `pieces`, each an offset from there
    /// and a length. With `notify`, the peer then gets a notification with that data.
    ///
    /// # Safety
    /// See the [module](super).
    #[inline]
    pub unsafe fn put(
        &mut self,
        to: Remote,
        pieces: Option<&[[u64; 2]]>,
        parts: &[Bytes],
        notify: Option<u64>,
        post: Post,
    ) -> Result<Posted, Fault> {
        // SAFETY: as the caller says.
        self.access(
            to,
            Request::Put(unsafe { source(self.0.worker.drivers, parts, post.memory()) }?, notify),
            pieces,
            post,
        )
    }

    /// Posts a get, with `pieces` as for [`Raw::put`].
    ///
    /// # Safety
    /// See the [module](super).
    #[inline]
    pub unsafe fn get(
        &mut self,
        from: Remote,
        pieces: Option<&[[u64; 2]]>,
        parts: &[Bytes],
        post: Post,
    ) -> Result<Posted, Fault> {
        // SAFETY: as the caller says.
        self.access(
            from,
            Request::Get(unsafe { target(self.0.worker.drivers, parts, post.memory()) }?),
            pieces,
            post,
        )
    }

    /// Posts an atomic operation on each of `count` elements, of up to
    /// [`MAX_ATOMIC_BYTES`](crate::limits::MAX_ATOMIC_BYTES) in all. `operands` holds every operand
    /// and then every value to compare, and is copied. `old` gets what the elements were.
    ///
    /// # Safety
    /// See the [module](super).
    pub unsafe fn atomic(
        &mut self,
        at: Remote,
        (op, datatype, count): (AtomicOp, Datatype, usize),
        operands: &[u8],
        old: Option<&[Bytes]>,
        post: Post,
    ) -> Result<Posted, Fault> {
        if operands.len() > 2 * crate::limits::MAX_ATOMIC_BYTES {
            return Err(Fault::Invalid);
        }
        // SAFETY: as the caller says.
        let old =
            old.map(|parts| unsafe { target(self.0.worker.drivers, parts, post.memory()) }).transpose()?;
        self.access(
            at,
            Request::Atomic(AtomicRequest { op, datatype, count, operands: operands.into(), old }),
            None,
            post,
        )
    }

    /// Checks a transfer against this endpoint's regions, for [`Raw::transfer`].
    pub fn prepare(&mut self, transfer: Transfer) -> crate::error::Result<Prepared> {
        Ok(Prepared(transfer.remote(), self.0.lock_open()?.state().core.prepare(transfer)?))
    }

    /// Posts a [`transfer`](crate::Endpoint::transfer). Of `post` it heeds the context, the label, `quiet` and `fence`.
    pub fn transfer(&mut self, Prepared(remote, request): Prepared, post: Post) -> Result<Posted, Fault> {
        self.access(remote, request, None, Post { inject: false, ..post })
    }

    /// Posts a [`flush`](crate::Endpoint::flush).
    pub fn flush(&mut self, peer: Peer, post: Post) -> Result<Posted, Fault> {
        self.access(Remote::whole(peer), Request::Flush, None, post)
    }

    /// Opens memory to peers, and returns its key.
    ///
    /// # Safety
    /// The memory stays valid, and writable if the registration needs it, until [`Raw::revoke`] or the
    /// endpoint's close. It may be touched at any time, by another thread too.
    pub unsafe fn register(&mut self, bytes: Bytes, registration: Registration) -> crate::error::Result<Key> {
        // SAFETY: as the caller says.
        let gpu = unsafe { on_gpu(self.0.worker.drivers, &[bytes], registration.location, None) }?
            .map(|memory| memory.drivers());
        // SAFETY: as the caller says.
        let bytes = unsafe { bytes.span_mut() };
        self.0.register(registration.key, registration.spec(bytes, None), gpu)
    }

    /// Closes the region with this key. Accesses under way fail, and nothing touches it afterwards.
    pub fn revoke(&mut self, key: Key) {
        let _call = self.0.worker.enter_call(Op::Revoke, [0; 2]);
        if let Some(mut guard) = self.0.try_lock() {
            let Core { engine, links, .. } = &mut *guard;
            engine.revoke(links, [key.to_bits()]);
        }
    }
}
