//! The post-and-poll layer, for faces in other languages and for programs that manage their own memory.
//!
//! Posting is `unsafe` because nothing ties an operation to its memory. Unless a post returns an
//! error, [`Posted::Done`] or [`Posted::Busy`], its memory must stay valid until its [`Completion`]
//! has been polled, [`Raw::abandon`] has returned, or the endpoint has closed. Until then the caller
//! must not write memory that is being read, nor touch memory that is being written. The slices that
//! list the memory need last only for the call.

use std::time::Duration;

use weftline_link::{Span, SpanMut};
use weftline_mem::device::{DeviceError, Drivers, Memory};
use weftline_proto::{
    AccessOptions, AtomicRequest, Lane, Place, RegionSpec, Report, Request, Room, Source, Target,
};
pub use weftline_proto::{AtomicOp, ClaimId, Completion, Datatype, Kind, OpId, Posted};
use weftline_trace::{Op, is_on};

use crate::device::Stream;
pub use crate::foreign::{Foreign, List};
use crate::runtime::Core;
use crate::traced::{calls_for, end};
use crate::{
    Endpoint, Envelope, Error, Fault, Filter, Header, Key, Level, Notification, Peer, Remote, Rights,
};

/// How long a call that has timed out waits to hear whether the peer could still cancel it.
#[doc(hidden)]
pub const CANCEL_GRACE: Duration = crate::endpoint::CANCEL_GRACE;

/// An address and a length, laid out as C's `struct iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Bytes {
    /// The first byte. It may be null if there are none.
    pub start: *mut u8,
    /// How many there are.
    pub len: usize,
}

impl Bytes {
    /// `len` bytes from `start`.
    #[inline(always)]
    pub const fn new(start: *const u8, len: usize) -> Self {
        Self { start: start.cast_mut(), len }
    }

    #[inline(always)]
    unsafe fn span(&self) -> Span<'static> {
        // SAFETY: the poster vouches for the bytes.
        unsafe { Span::from_raw(self.start, self.len) }
    }

    #[inline(always)]
    unsafe fn span_mut(&self) -> SpanMut<'static> {
        // SAFETY: the poster vouches for the bytes.
        unsafe { SpanMut::from_raw(self.start, self.len) }
    }
}

fn total_len(parts: &[Bytes]) -> usize {
    parts.iter().fold(0, |sum, part| sum.saturating_add(part.len))
}

/// Where an operation's memory is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// All on the host, pinned or not. No driver is asked.
    #[default]
    Host,
    /// All on a GPU. Anything else is an error.
    Device,
    /// Each part may be on either, and the drivers that the program has loaded are asked.
    Unknown,
}

/// The parts as GPU memory, unless none of them is.
#[cold]
unsafe fn on_gpu(
    drivers: &'static Drivers,
    parts: &[Bytes],
    location: Location,
    after: Option<Stream>,
) -> Result<Option<Memory>, DeviceError> {
    let pieces = parts.iter().map(|part| (part.start.expose_provenance(), part.len));
    // SAFETY: the poster vouches for the bytes.
    unsafe {
        match location {
            Location::Host => Ok(None),
            Location::Device => Memory::on_device(drivers, pieces, after),
            Location::Unknown => Memory::new(drivers, pieces, after),
        }
    }
}

#[cold]
fn device_fault(error: DeviceError) -> Fault {
    tracing::warn!("GPU memory could not be used: {error}");
    Fault::Device
}

#[inline(always)]
unsafe fn source(drivers: &'static Drivers, parts: &[Bytes], post: Post) -> Result<Source, Fault> {
    // SAFETY: the poster vouches for the bytes.
    unsafe {
        if post.location != Location::Host
            && let Some(memory) = on_gpu(drivers, parts, post.location, post.after).map_err(device_fault)?
        {
            return Ok(memory.into());
        }
        Ok(host_source(parts))
    }
}

#[inline(always)]
unsafe fn target(drivers: &'static Drivers, parts: &[Bytes], post: Post) -> Result<Target, Fault> {
    // SAFETY: the poster vouches for the bytes.
    unsafe {
        if post.location != Location::Host
            && let Some(memory) = on_gpu(drivers, parts, post.location, post.after).map_err(device_fault)?
        {
            return Ok(memory.into());
        }
        Ok(host_target(parts))
    }
}

#[inline(always)]
unsafe fn host_source(parts: &[Bytes]) -> Source {
    // SAFETY: the poster vouches for the bytes.
    unsafe {
        if let [only] = parts {
            only.span().into()
        } else {
            Source::gather(parts.iter().map(|part| part.span()))
        }
    }
}

#[inline(always)]
unsafe fn host_target(parts: &[Bytes]) -> Target {
    // SAFETY: the poster vouches for the bytes.
    unsafe {
        if let [only] = parts {
            only.span_mut().into()
        } else {
            Target::scatter(parts.iter().map(|part| part.span_mut()))
        }
    }
}

/// How an operation is posted and reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Post {
    /// Comes back in the completion.
    pub context: u64,
    /// So does this.
    pub label: u32,
    /// Only a failure has a completion.
    pub quiet: bool,
    /// The memory of a send or a put, of up to [`MAX_INJECT`](crate::limits::MAX_INJECT) bytes, is
    /// free on return, even if the peer is not yet connected.
    pub inject: bool,
    /// An access starts only once every earlier access to the peer has completed. Without it, only
    /// atomics, and puts and gets of up to 8 KiB, keep their order.
    pub fence: bool,
    /// When a put completes. A send's level is in its [`Header`].
    pub level: Level,
    /// Where the parts are. An atomic's operands are always on the host.
    pub location: Location,
    /// GPU memory is not touched until the work now queued on this stream has ended.
    pub after: Option<Stream>,
}

impl Post {
    /// With this context, and all else off.
    #[inline(always)]
    pub fn new(context: u64) -> Self {
        Self { context, ..Self::default() }
    }

    #[inline(always)]
    fn report(self) -> Report {
        Report { context: self.context, label: self.label, lane: Lane::Raw, quiet: self.quiet }
    }
}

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
}

impl Registration {
    /// With these rights, a random key, and offsets from 0.
    pub fn new(rights: Rights) -> Self {
        Self { rights, key: None, base: 0, native_atomics: false, location: Location::Host }
    }
}

/// An endpoint's raw layer. Its completions are apart from those of the other calls.
#[derive(Debug)]
pub struct Raw<'a>(&'a mut Endpoint);

impl Endpoint {
    /// The [raw](crate::raw) layer.
    #[inline(always)]
    pub fn raw(&mut self) -> Raw<'_> {
        Raw(self)
    }
}

impl Raw<'_> {
    /// Posts a send of the parts, end to end.
    ///
    /// # Safety
    /// See the [module](self).
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        to: Peer,
        header: Header,
        parts: &[Bytes],
        post: Post,
    ) -> Result<Posted, Fault> {
        // SAFETY: as the caller says.
        unsafe {
            if self.send_short(false, to, header, parts, post) {
                Ok(Posted::Done)
            } else {
                self.send_otherwise(to, header, parts, post)
            }
        }
    }

    #[inline(always)]
    unsafe fn send_short(
        &mut self,
        traced: bool,
        to: Peer,
        header: Header,
        parts: &[Bytes],
        post: Post,
    ) -> bool {
        let ([only], Location::Host) = (parts, post.location) else { return false };
        // SAFETY: as the caller says.
        self.0.send_short_if(traced, to, header, unsafe { only.span() })
    }

    #[inline(never)]
    unsafe fn send_otherwise(
        &mut self,
        to: Peer,
        header: Header,
        parts: &[Bytes],
        post: Post,
    ) -> Result<Posted, Fault> {
        let call = is_on().then(|| self.0.enter(Op::StartSend, header.values(to, total_len(parts))));
        // SAFETY: as the caller says.
        unsafe {
            let is_done = call.is_some() && self.send_short(true, to, header, parts, post);
            end(call, if is_done { Ok(Posted::Done) } else { self.send_in_general(to, header, parts, post) })
        }
    }

    #[inline(always)]
    unsafe fn send_in_general(
        &mut self,
        to: Peer,
        header: Header,
        parts: &[Bytes],
        post: Post,
    ) -> Result<Posted, Fault> {
        let Core { engine, links, .. } = &mut *self.0.runtime.enter();
        // SAFETY: as the caller says.
        engine.send(
            links,
            to,
            unsafe { source(self.0.drivers, parts, post) }?,
            header.options(post.inject, post.report()),
        )
    }

    /// Posts a receive. It always has a completion, even if the message was waiting.
    ///
    /// # Safety
    /// See the [module](self).
    #[inline(always)]
    pub unsafe fn recv(&mut self, filter: Filter, parts: &[Bytes], post: Post) -> Result<OpId, Fault> {
        // SAFETY: as the caller says.
        unsafe {
            match self.recv_plain(false, filter, parts, post) {
                Some(op) => Ok(op),
                None => self.recv_otherwise(filter, parts, post),
            }
        }
    }

    #[inline(always)]
    unsafe fn recv_plain(
        &mut self,
        traced: bool,
        filter: Filter,
        parts: &[Bytes],
        post: Post,
    ) -> Option<OpId> {
        let ([only], Location::Host) = (parts, post.location) else { return None };
        // SAFETY: as the caller says.
        let (room, engine) = (unsafe { only.span_mut() }, &mut self.0.runtime.enter_if(traced)?.engine);
        engine.receive_plain(filter.space, filter.pattern(), room, post.report(), traced)
    }

    #[inline(never)]
    unsafe fn recv_otherwise(&mut self, filter: Filter, parts: &[Bytes], post: Post) -> Result<OpId, Fault> {
        let call = is_on().then(|| self.0.enter(Op::StartRecv, filter.values(total_len(parts))));
        // SAFETY: as the caller says.
        unsafe {
            let posted = call.as_ref().and_then(|_| self.recv_plain(true, filter, parts, post));
            end(call, posted.map_or_else(|| self.recv_in_general(filter, parts, post), Ok))
        }
    }

    #[inline(always)]
    unsafe fn recv_in_general(&mut self, filter: Filter, parts: &[Bytes], post: Post) -> Result<OpId, Fault> {
        let Core { engine, links, .. } = &mut *self.0.runtime.enter();
        // SAFETY: as the caller says.
        engine.receive(
            links,
            filter.space,
            filter.pattern(),
            Room::Given(unsafe { target(self.0.drivers, parts, post) }?),
            post.report(),
        )
    }

    /// Posts a buffer that takes messages one after another, until fewer than `least` bytes remain or
    /// one does not fit. Each has a completion. A [`Kind::Release`] follows them all, and frees it.
    ///
    /// # Safety
    /// See the [module](self).
    pub unsafe fn recv_many(
        &mut self,
        filter: Filter,
        buffer: Bytes,
        least: usize,
        post: Post,
    ) -> Result<OpId, Fault> {
        let _call = is_on().then(|| self.0.enter(Op::StartRecv, filter.values(buffer.len)));
        let Core { engine, links, .. } = &mut *self.0.runtime.enter();
        // SAFETY: as the caller says.
        engine.receive(
            links,
            filter.space,
            filter.pattern(),
            Room::Many(unsafe { target(self.0.drivers, &[buffer], post) }?, least),
            post.report(),
        )
    }

    /// The oldest waiting message that `filter` accepts. It makes no progress itself.
    pub fn probe(&mut self, filter: Filter) -> Result<Option<Envelope>, Fault> {
        self.0.traced(
            || (Op::Probe, filter.values(0)),
            |this, _| {
                let Core { engine, links, .. } = &mut *this.runtime.enter();
                engine.probe(links, filter.space, filter.pattern())
            },
        )
    }

    /// As [`Raw::probe`], and sets the message aside.
    pub fn claim(&mut self, filter: Filter) -> Result<Option<(ClaimId, Envelope)>, Fault> {
        self.0.traced(
            || (Op::Probe, filter.values(0)),
            |this, _| {
                let Core { engine, links, .. } = &mut *this.runtime.enter();
                engine.claim(links, filter.space, filter.pattern())
            },
        )
    }

    /// Posts the receive of a claimed message, or with `None` discards it.
    ///
    /// # Safety
    /// See the [module](self).
    pub unsafe fn recv_claimed(
        &mut self,
        claim: ClaimId,
        parts: Option<&[Bytes]>,
        post: Post,
    ) -> Result<OpId, Fault> {
        let _call =
            is_on().then(|| self.0.enter(Op::StartRecv, Filter::ANY.values(parts.map_or(0, total_len))));
        let Core { engine, links, .. } = &mut *self.0.runtime.enter();
        // SAFETY: as the caller says.
        let target = parts.map(|parts| unsafe { target(self.0.drivers, parts, post) }).transpose()?;
        engine.receive_claimed(links, claim, target.map(Room::Given), post.report())
    }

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
        let call = is_on().then(|| self.0.enter_access(calls_for(&request).1, remote, request.len()));
        let posted = {
            let Core { engine, links, .. } = &mut *self.0.runtime.enter();
            engine.access(links, remote.peer, request, place, options)
        };
        end(call, posted)
    }

    /// Posts a put of the parts, end to end: at `to`, or into `pieces`, each an offset from there
    /// and a length. With `notify`, the peer then gets a notification with that data.
    ///
    /// # Safety
    /// See the [module](self).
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
        self.access(to, Request::Put(unsafe { source(self.0.drivers, parts, post) }?, notify), pieces, post)
    }

    /// Posts a get, with `pieces` as for [`Raw::put`].
    ///
    /// # Safety
    /// See the [module](self).
    #[inline]
    pub unsafe fn get(
        &mut self,
        from: Remote,
        pieces: Option<&[[u64; 2]]>,
        parts: &[Bytes],
        post: Post,
    ) -> Result<Posted, Fault> {
        // SAFETY: as the caller says.
        self.access(from, Request::Get(unsafe { target(self.0.drivers, parts, post) }?), pieces, post)
    }

    /// Posts an atomic operation on each of `count` elements, of up to
    /// [`MAX_ATOMIC_BYTES`](crate::limits::MAX_ATOMIC_BYTES) in all. `operands` holds every operand
    /// and then every value to compare, and is copied. `old` gets what the elements were.
    ///
    /// # Safety
    /// See the [module](self).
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
        let old = old.map(|parts| unsafe { target(self.0.drivers, parts, post) }).transpose()?;
        self.access(
            at,
            Request::Atomic(AtomicRequest { op, datatype, count, operands: operands.into(), old }),
            None,
            post,
        )
    }

    /// Posts a [`flush`](Endpoint::flush).
    pub fn flush(&mut self, peer: Peer, post: Post) -> Result<Posted, Fault> {
        self.access(Remote::whole(peer), Request::Flush, None, post)
    }

    /// Opens memory to peers, and returns its key.
    ///
    /// # Safety
    /// The memory stays valid, and writable if the rights need it, until [`Raw::revoke`] or the
    /// endpoint's close. It may be touched at any time, by another thread too.
    pub unsafe fn register(&mut self, bytes: Bytes, registration: Registration) -> crate::Result<Key> {
        let Registration { rights, key, base, native_atomics, location } = registration;
        // SAFETY: as the caller says.
        let gpu = unsafe { on_gpu(self.0.drivers, &[bytes], location, None) }?.map(|memory| memory.drivers());
        // SAFETY: as the caller says.
        let bytes = unsafe { bytes.span_mut() };
        self.0.register_spec(key, RegionSpec { bytes, base, rights, native_atomics, backing: None }, gpu)
    }

    /// Closes the region with this key. Accesses under way fail, and nothing touches it afterwards.
    pub fn revoke(&mut self, key: Key) {
        let _call = is_on().then(|| self.0.enter(Op::Revoke, [0; 2]));
        let Core { engine, links, .. } = &mut *self.0.runtime.enter();
        engine.revoke(links, key.to_bits());
    }

    /// An operation with this context that could still be cancelled. It looks at all that are pending.
    pub fn find(&mut self, context: u64) -> Option<OpId> {
        self.0.runtime.enter().engine.find(Lane::Raw, context)
    }

    /// Asks an operation to end early. It completes as [`Fault::Cancelled`], or as usual.
    pub fn cancel(&mut self, op: OpId) {
        let _call = is_on().then(|| self.0.enter(Op::Cancel, [0; 2]));
        let Core { engine, links, .. } = &mut *self.0.runtime.enter();
        engine.cancel(links, op);
    }

    /// Ends an operation now, whatever the peer does. Its completion is ready, and its memory free.
    /// A send or an access may still take effect.
    pub fn abandon(&mut self, op: OpId) {
        let _call = is_on().then(|| self.0.enter(Op::Cancel, [0; 2]));
        let Core { engine, links, .. } = &mut *self.0.runtime.enter();
        engine.abandon(links, op);
    }

    /// The next completion that is ready. It makes no progress itself.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Completion> {
        self.0.runtime.enter().engine.next_completion(Lane::Raw)
    }

    /// The next completion, making progress if none is ready. A caller may spin on it: it yields a
    /// core that others need.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        if !self.0.runtime.enter().engine.has_completion(Lane::Raw) {
            self.progress();
        }
        self.take()
    }

    /// Makes progress as [`Raw::poll`] does, and returns whether a completion is ready.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.0.traced_as(
            Op::Poll,
            #[inline(always)]
            |this| this.runtime.poll(|core| core.engine.has_completion(Lane::Raw).then_some(())).is_some(),
        )
    }

    /// Waits for the next completion: spinning, and then asleep.
    #[inline]
    pub fn wait(&mut self, timeout: Option<Duration>) -> Option<Completion> {
        if !self.0.runtime.enter().engine.has_completion(Lane::Raw) {
            self.0.traced_as(
                Op::Wait,
                #[inline(always)]
                |this| this.runtime.wait(timeout, |core| core.engine.has_completion(Lane::Raw).then_some(())),
            );
        }
        self.take()
    }

    /// The next notification that is ready. It makes no progress itself.
    #[inline]
    pub fn take_notification(&mut self) -> Option<Notification> {
        self.0.runtime.enter().engine.next_notification()
    }

    /// A fault in words, naming the peer and what happened to it.
    pub fn explain(&mut self, peer: Option<Peer>, fault: Fault) -> Error {
        Error::of_fault(&self.0.runtime.enter().engine, peer, fault)
    }
}
