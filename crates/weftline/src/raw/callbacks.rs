//! What an API whose users spin on a progress call, and get callbacks from it, needs of the raw layer.

use std::sync::Arc;
use std::time::Duration;

pub use weftline_link::Glance;
use weftline_link::{Link, Reach, SharedMemory, SpanMut};
use weftline_proto::{Borrowed, Envelope, Fault, Lane, OpId, Peer, Plain};
use weftline_sys::memory::SharedMapping;
use weftline_trace::Op;

use super::{Post, Raw, Registration};
use crate::error::Result;
use crate::event::Event;
use crate::header::{Filter, Header};
use crate::parts::{Bytes, on_gpu};
use crate::remote::{Key, Remote};
use crate::traced::end;
pub use crate::worker::Waiting;
use crate::worker::{Core, State, Topic};

/// What a [step](Raw::step) has found to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Found {
    /// A completion is ready.
    pub completion: bool,
    /// Some message has begun to wait, or an event has come.
    pub news: bool,
}

/// A peer's region in this process. It stays mapped for as long as this lasts, even if it is revoked.
#[derive(Debug)]
pub struct Mapped {
    /// Where it is.
    pub bytes: Bytes,
    _mapping: Arc<SharedMapping>,
}

#[doc(hidden)]
impl Raw<'_> {
    /// Lets the progress thread look seldom whether callers have gone, while all is done in place. The caller
    /// [says](Raw::expect_long) when it has posted a receive that should go on without it.
    pub fn let_thread_doze(&mut self) {
        self.0.worker.allow_dozing();
    }

    /// A long message may come while the caller is away.
    pub fn expect_long(&mut self) {
        self.0.try_lock().into_iter().for_each(|mut guard| guard.state().core.disturb());
    }

    /// What [`Raw::step`] would find. If all is still, it does as well as that. `None` calls for a [rest](Raw::rest).
    #[inline(always)]
    pub fn glance(&mut self, seen: u64, waiting: Waiting) -> Option<Glance> {
        self.0.glance(seen, waiting)
    }

    /// Gives up a core that others need, and glances again.
    #[inline]
    pub fn rest(&mut self, seen: u64, waiting: Waiting) -> Glance {
        self.0.rest(seen, waiting)
    }

    /// Takes a step of progress, if a frame has come and this thread was the last to call.
    pub fn serve(&mut self) {
        self.0.serve();
    }

    /// Sends host memory as one frame, if that can be done within a moment.
    ///
    /// # Safety
    /// The bytes can be read.
    #[inline(always)]
    pub unsafe fn send_soon(&mut self, to: Peer, header: Header, bytes: Bytes) -> bool {
        // SAFETY: as the caller says.
        self.0.send_soon(weftline_trace::Op::StartSend, to, header, unsafe { bytes.span() })
    }

    /// Sends `len` bytes that `fill` writes straight into the link, if that has room for them now and `fill` succeeds.
    /// It must not call the endpoint.
    #[inline(always)]
    pub fn send_filled(&mut self, to: (Peer, Header), len: usize, fill: impl FnOnce(Bytes) -> bool) -> bool {
        self.0.send_filled(
            to,
            len,
            #[inline(always)]
            |room| fill(Bytes::new(room.as_ptr(), len)),
        )
    }

    /// Ends the receive that the next frame is for, if that is long and in place. Returns the receive's context and
    /// the message. If its label is `lent`, its room is not filled: the bytes are returned, as by [`Raw::borrow`].
    #[inline(always)]
    pub fn finish_long(&mut self, lent: u32) -> Option<(u64, Envelope, Option<Bytes>)> {
        self.0.match_borrowed(
            #[inline(always)]
            |Borrowed { context, label, envelope, bytes, room }| {
                let bytes = Bytes::new(bytes, envelope.len);
                if label != lent {
                    // SAFETY: the loan has not ended.
                    room.copy_from(unsafe { bytes.span() });
                }
                ((context, envelope, (label == lent).then_some(bytes)), label == lent)
            },
        )
    }

    /// Copies the next message into the room, if it is in place, within `reach`, and in a space that has no receives.
    /// It also returns whether a frame follows.
    ///
    /// # Safety
    /// The room can be written.
    #[inline(always)]
    pub unsafe fn copy_next(&mut self, reach: Reach, space: u8, room: Bytes) -> Option<(Envelope, bool)> {
        // SAFETY: as the caller says.
        self.0.copy_next(reach, (space.into(), unsafe { room.span_mut() }))
    }

    /// The next message in such a space, if it is long and in place. Its bytes are aligned to 64, and stay in the link
    /// until [`Raw::end_loan`].
    #[inline(always)]
    pub fn borrow(&mut self, space: u8) -> Option<(Envelope, Bytes)> {
        self.0.borrow_next(space.into()).map(|(envelope, start)| (envelope, Bytes::new(start, envelope.len)))
    }

    /// Gives those bytes back to the link.
    #[inline(always)]
    pub fn end_loan(&mut self) {
        self.0.try_lock().into_iter().for_each(|mut guard| guard.state().core.links.end_loan());
    }

    /// One step of progress, unless there is something to do already. `seen` counts the news. A caller that
    /// `may_yield` gives up a core that others need.
    #[inline(always)]
    pub fn step(&mut self, seen: &mut u64, may_yield: bool) -> Found {
        let call = self.0.worker.enter_call(Op::Poll, [0; 2]);
        #[inline(always)]
        fn look(State { core: Core { engine, .. }, .. }: &mut State, seen: &mut u64) -> Option<Found> {
            let news = std::mem::replace(seen, engine.news()) != engine.news();
            let completion = engine.has_completion(Lane::Raw);
            (completion || news).then_some(Found { completion, news })
        }
        let found = self.0.try_lock().and_then(|mut guard| {
            if may_yield {
                return guard.test(
                    #[inline(always)]
                    |state| look(state, seen),
                );
            }
            guard.help();
            look(guard.state(), seen)
        });
        end(call, found.is_some());
        found.unwrap_or_default()
    }

    /// Sends host memory to this very endpoint, if a lone receive takes it at once. That one then has no
    /// completion: this returns its context and label.
    ///
    /// # Safety
    /// The bytes can be read.
    #[inline(always)]
    pub unsafe fn send_to_own_receive(
        &mut self,
        to: Peer,
        header: Header,
        bytes: Bytes,
    ) -> Option<(u64, u32)> {
        // SAFETY: as the caller says.
        self.0.send_to_own_receive(to, header, unsafe { bytes.span() })
    }

    /// Does a put of host memory, or else a get, if that takes no call. All accesses to the peer are then visible.
    ///
    /// # Safety
    /// The bytes can be read, or for a get written.
    #[inline(always)]
    pub unsafe fn copy_in_place(&mut self, remote: Remote, bytes: Bytes, is_put: bool) -> bool {
        // SAFETY: as the caller says.
        self.0.copy_in_place(remote, unsafe {
            if is_put { Plain::Put(bytes.span()) } else { Plain::Get(bytes.span_mut()) }
        })
    }

    /// As [`Raw::probe`], for a message that has yet to leave its link. One of another sender's may overtake it.
    #[inline(always)]
    pub fn peek(&mut self, filter: Filter) -> Option<Envelope> {
        self.0.peek_in_place(filter)
    }

    /// Cancels a receive that has matched nothing, and returns whether it did. It then has no completion.
    pub fn withdraw_receive(&mut self, op: OpId) -> bool {
        let _call = self.0.worker.enter_call(Op::Cancel, [0; 2]);
        let Some(mut guard) = self.0.try_lock() else { return false };
        let core = &mut guard.state().core;
        core.engine.cancel(&mut core.links, op);
        // MPICH does this for each message from anyone that comes by its own shared memory, so that was no idle wait.
        core.end_idleness();
        if core.engine.is_alert() || core.links.holds_frames() {
            core.disturb();
        }
        let requests = core.engine.requests();
        let is_cancelled = |&request: &_| {
            let record: &weftline_proto::Record = &requests[request];
            record.completion().is_some_and(|done| done.fault == Some(Fault::Cancelled))
        };
        requests.resolve(op).filter(is_cancelled).map(|request| requests.release(request)).is_some()
    }

    /// Completes a pending send from host memory now, by copying it. Its message still goes.
    pub fn inject_late(&mut self, op: OpId) {
        if let Some(mut guard) = self.0.try_lock() {
            let Core { engine, links, .. } = &mut *guard;
            engine.inject_late(links, op);
        }
    }

    /// As [`Endpoint::next_event`](crate::Endpoint::next_event).
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        let mut guard = self.0.try_lock()?;
        guard.engine.has_event().then(|| Event::next(&mut guard.state().core.engine))?
    }

    /// Whether a message waits in this space.
    #[inline]
    pub fn has_waiting(&mut self, space: u8) -> bool {
        self.0.try_lock().is_some_and(|guard| guard.engine.has_waiting(space.into()))
    }

    /// As [`Raw::register`], for memory that peers on this host then map.
    pub fn register_shared(&mut self, memory: &Arc<SharedMemory>, registration: Registration) -> Result<Key> {
        // SAFETY: the engine keeps the memory for as long as it uses it.
        let bytes = unsafe { SpanMut::from_raw(memory.bytes().as_ptr(), memory.bytes().len()) };
        self.0.register(registration.key, registration.spec(bytes, Some(memory.clone())), None)
    }

    /// A peer's region that it has allocated, if that peer is on this host. `start` is any place in it.
    pub fn map(&mut self, start: Remote, timeout: Duration) -> Option<Mapped> {
        // The first access has its owner share it, before it answers the second.
        for _ in 0..2 {
            let mut byte = 0;
            // SAFETY: the call blocks until the get has ended.
            let get =
                |raw: &mut Self, post| unsafe { raw.get(start, None, &[Bytes::new(&raw mut byte, 1)], post) };
            self.block((Some(start.peer), Post::new(0)), Some(timeout), get).ok()?;
        }
        let mut guard = self.0.try_lock()?;
        // A wait that is over at once serves the descriptors, by which the segment comes.
        guard.wait(Topic::News, Some(Duration::ZERO), |_| None::<()>);
        let Core { engine, links, .. } = &mut guard.state().core;
        let window = engine.window(links, start.peer, start.key.to_bits())?;
        Some(Mapped {
            bytes: Bytes::new(window.bytes.as_ptr(), window.bytes.len()),
            _mapping: window.mapping.clone(),
        })
    }

    /// Copies bytes into the parts, end to end, from `offset` on. They fit.
    ///
    /// # Safety
    /// The parts can be written.
    pub unsafe fn fill(
        &mut self,
        parts: &[Bytes],
        mut offset: usize,
        mut bytes: &[u8],
        post: Post,
    ) -> Result<()> {
        // SAFETY: as the caller says.
        if let Some(memory) = unsafe { on_gpu(self.0.worker.drivers, parts, post.location, None) }? {
            return Ok(memory.write_now(offset, bytes)?);
        }
        for part in parts {
            let skipped = offset.min(part.len);
            // SAFETY: as the caller says.
            let copied = unsafe { part.span_mut() }.skip(skipped).copy_from(bytes.into());
            (offset, bytes) = (offset - skipped, &bytes[copied..]);
        }
        Ok(())
    }
}
