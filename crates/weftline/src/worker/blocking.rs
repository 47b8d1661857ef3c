//! Sending and receiving, and calls that borrow their memory until they return.
//!
//! Each call first tries its work *in place*: on the biased lock, with no call and nothing to settle. What
//! that turns away goes to a function that is never inlined. There the same steps of the engine finish any
//! message of one frame *now*, however the lock is held. Only the rest need a request to wait on.

use std::time::Duration;

use weftline_link::{Answer, InPlace, InPlaceLink, Links, Reach, Span, SpanMut, overwrites_blindly};
use weftline_proto::{
    AccessOptions, Ahead, Completion, Engine, Envelope, Fault, Kind, Lane, Notification, OpId, Packet,
    Pattern, Peer, Place, Posted, Report, Request, RequestId, Room, Source,
};
use weftline_trace::{Op, is_on};

use super::core::Core;
use super::sighting::Detail;
use super::waiters::Topic;
use super::{Caller, Guard};
use crate::error::{Error, Result};
use crate::header::{Filter, Header};
use crate::status::What;

/// How long a call that has timed out waits to hear whether the peer could still cancel it.
pub(crate) const CANCEL_GRACE: Duration = Duration::from_millis(20);
/// The report of an operation whose caller looks at its request.
pub(crate) const BLOCKING: Report = Report::new(Lane::Caller, 0);
/// Up to this length, the steps of a pipeline cost more than its overlap gains, where copies are that fast.
const MOST_UNPIPED: usize = 256 << 10;
/// A send waits for its reader to move for this many times the usual spins, and once more for each frame's worth of
/// its bytes. That is some microseconds, and a few times what its copy takes.
const SPINS_FOR_ROOM: u32 = 3;

/// Whether a message that is too long for a plain frame is best sent as one long frame.
#[inline(always)]
fn goes_whole(len: usize) -> bool {
    len <= MOST_UNPIPED && overwrites_blindly()
}

/// A way to find a waiting message.
pub(crate) type Finder<T> = fn(&mut Engine, &mut Links, u16, Pattern) -> Result<Option<T>, Fault>;

/// A request that borrows its memory, with the lock. However the call ends, the request does first.
pub(crate) struct Loan<'a> {
    guard: Guard<'a>,
    request: RequestId,
}

impl Core {
    /// Posts a send.
    #[inline(always)]
    pub fn send(
        &mut self,
        to: Peer,
        header: Header,
        source: Source,
        inject: bool,
        report: Report,
    ) -> Result<Posted, Fault> {
        if source.whole().is_some_and(|bytes| self.send_now(to, header, bytes)) {
            return Ok(Posted::Done);
        }
        self.disturb();
        self.engine.send(&mut self.links, to, source, header.options(inject, report))
    }

    /// Completes a send at once, if it is short and the link has room. Returns whether it did.
    #[inline(always)]
    pub fn send_now(&mut self, to: Peer, header: Header, bytes: Span<'_>) -> bool {
        let (Self { engine, links, .. }, label) = (&mut *self, header.label());
        if !header.suits(Reach::Frame, bytes.len()) {
            return goes_whole(bytes.len()) && self.send_long(to, header, bytes);
        } else if !is_on() && engine.send_in_place(Reach::Frame, links, to, label, bytes) {
            // A sleeper has to watch over a packet.
            if self.flags != 0 && !self.engine.sends_in_place(to) {
                self.disturb();
            }
            return true;
        }
        let sent = engine.send_now(links, to, label, bytes);
        // A ring needs no timer and no flush.
        if sent && !engine.sends_in_place(to) {
            self.disturb();
        }
        sent
    }

    /// The same for a longer message, as one frame. The caller knows up to what length that is best.
    #[inline(never)]
    pub fn send_long(&mut self, to: Peer, header: Header, bytes: Span<'_>) -> bool {
        let (len, Self { engine, links, .. }) = (bytes.len(), self);
        let may_go = !is_on() && header.suits(Reach::Frame, 0);
        may_go && engine.fill_in_place(links, (to, header.label(), len), |room| room.overwrite(bytes) == len)
    }

    /// Posts a receive.
    #[inline(always)]
    pub fn receive(&mut self, filter: Filter, room: Room, report: Report) -> Result<RequestId, Fault> {
        let request = self.engine.receive(&mut self.links, filter.context, filter.pattern(), room, report);
        // A receive that merely waits, for a peer that has a channel, changes nothing for a sleeper.
        if self.engine.is_alert()
            || filter.source.is_some_and(|peer| self.engine.is_connected(peer) != Some(true))
        {
            self.disturb();
        }
        request
    }

    /// The same, into one piece of host memory.
    #[inline(always)]
    pub fn receive_into(
        &mut self,
        filter: Filter,
        room: SpanMut<'static>,
        report: Report,
    ) -> Result<RequestId, Fault> {
        let Self { engine, links, .. } = self;
        let posted =
            (!is_on()).then(|| engine.post_in_place(links, filter.context, filter.pattern(), room, report));
        posted.flatten().map_or_else(|| self.receive(filter, Room::Given(room.into()), report), Ok)
    }

    /// What `find` finds among the waiting messages. It fails if none can ever come.
    pub fn find_message<T>(&mut self, filter: Filter, find: Finder<T>) -> Result<Option<T>, Fault> {
        if filter.source.is_some_and(|peer| self.has_lost(peer)) {
            // It may be about to connect.
            self.disturb();
        }
        find(&mut self.engine, &mut self.links, filter.context, filter.pattern())
    }

    /// The same, as a waiter looks for it.
    pub fn look_for_message<T>(&mut self, filter: Filter, find: Finder<T>) -> Option<Result<T>> {
        let (found, (tag, mask)) = (self.find_message(filter, find), filter.pattern().tag_and_mask());
        self.note_look(
            (What::Probe, filter.source, Detail::Tag(filter.context, tag, mask)),
            !matches!(found, Ok(None)),
        );
        found.map_err(|fault| Error::of_fault(&self.engine, filter.source, fault)).transpose()
    }

    /// The oldest notification from this peer and with this data, as far as those are given.
    pub fn look_for_notification(
        &mut self,
        source: Option<Peer>,
        data: Option<u64>,
    ) -> Option<Result<Notification>> {
        if source.is_some_and(|peer| self.has_lost(peer)) {
            // It may be about to connect.
            self.disturb();
        }
        let found = self.engine.find_notification(&mut self.links, source, data);
        self.note_look((What::Notification, source, Detail::Data(data)), !matches!(found, Ok(None)));
        found.map_err(|fault| Error::of_fault(&self.engine, source, fault)).transpose()
    }

    /// Ends a request now, whatever the peer does.
    pub fn stop(&mut self, request: RequestId) {
        self.redirect(request, Lane::Caller);
        let op = self.engine.requests()[request].id();
        self.engine.abandon(&mut self.links, op);
        self.disturb();
    }

    #[inline(always)]
    pub fn is_complete(&mut self, request: RequestId) -> bool {
        self.engine.requests()[request].completion().is_some()
    }
}

impl<'a> Caller<'a> {
    /// Completes a send in place, if it can, with a completion on the raw lane if there is a `report`.
    #[inline(always)]
    pub fn send_in_place(self, to: Peer, header: Header, bytes: Span<'_>, report: Option<Report>) -> bool {
        let Some(mut entered) =
            header.suits(Reach::Line, bytes.len()).then(|| self.enter_untraced()).flatten()
        else {
            return false;
        };
        let Core { engine, links, .. } = entered.core();
        let sent = match report {
            Some(report) => engine
                .send_and_report(
                    (Reach::Line, Packet::Apart),
                    links,
                    (to, header.label(), bytes),
                    report,
                    |_| (),
                )
                .is_some(),
            None => engine.send_in_place(Reach::Line, links, to, header.label(), bytes),
        };
        entered.leave();
        sent
    }

    /// As [`Self::send_in_place`] for any message of one frame. In a trace it is the call `op`.
    #[inline(always)]
    pub fn send_now(self, op: Op, to: Peer, header: Header, bytes: Span<'_>, report: Option<Report>) -> bool {
        if is_on() {
            return header.suits(Reach::Frame, bytes.len())
                && self.send_traced(op, (to, header), bytes, report);
        }
        let Some(mut guard) = self.try_lock() else { return false };
        let core = &mut guard.state().core;
        let sent = core.send_now(to, header, bytes);
        if let Some(report) = report.filter(|_| sent) {
            core.engine.requests().report(report, Kind::Send, Some(to), Ok(0));
        }
        sent
    }

    /// As [`Self::send_now`]. A ring that is full has a moment to drain, since a send that is kept is copied twice.
    #[inline(always)]
    pub fn send_soon(self, op: Op, to: Peer, header: Header, bytes: Span<'_>) -> bool {
        self.send_now(op, to, header, bytes, None) || self.send_after_wait(to, header, bytes)
    }

    /// The moment starts again whenever the reader has read a frame. A long frame that went in pieces would slow a reader
    /// that is behind already, and so would all that follow (`weftline bench rewrite`).
    #[inline(never)]
    fn send_after_wait(self, to: Peer, header: Header, bytes: Span<'_>) -> bool {
        let frames = bytes.len().div_ceil(Reach::Frame as usize).max(1);
        let is_one_frame = header.suits(Reach::Frame, 0) && (frames == 1 || goes_whole(bytes.len()));
        let Some(mut guard) = is_one_frame.then(|| self.lock_in_place()).flatten() else { return false };
        let mut least_unread = u64::MAX;
        loop {
            let Core { engine, links, .. } = &mut guard.state().core;
            match engine.unread_in_place(links, to) {
                Some(unread) if unread + Reach::Frame as u64 <= least_unread => least_unread = unread,
                _ => return false,
            }
            for _ in 0..(SPINS_FOR_ROOM + frames as u32) * guard.spins() {
                // It may be credit that is short.
                guard.help();
                if guard.state().core.send_now(to, header, bytes) {
                    return true;
                } else if !guard.engine.sends_in_place(to) || guard.is_wanted() {
                    return false;
                }
                std::hint::spin_loop();
            }
        }
    }

    /// Posts a receive on a raw lane in place, if it can. What `wanted` loads takes no register until the lock is
    /// held.
    #[inline(always)]
    pub fn post_in_place(
        self,
        room: SpanMut<'static>,
        wanted: impl FnOnce() -> (Filter, Report),
    ) -> Option<OpId> {
        let mut entered = self.enter_untraced()?;
        let (filter, report) = wanted();
        let Core { engine, links, .. } = entered.core();
        let mut op = None;
        if engine.requests().is_indexing() {
            std::hint::cold_path();
        } else if let Some(request) =
            engine.post_in_place(links, filter.context, filter.pattern(), room, report)
        {
            op = Some(engine.requests()[request].id());
        }
        entered.leave();
        op
    }

    /// Receives the next message in place, if it has come and nothing else wants it.
    #[inline(always)]
    pub fn receive_in_place(self, filter: Filter, room: SpanMut<'_>) -> Option<Envelope> {
        let mut entered = self.enter_untraced()?;
        let Core { engine, links, .. } = entered.core();
        let mut taken = None;
        if self.worker.signals.get() == 0 {
            taken = engine.take_at_once(links, (filter.context, filter.pattern(), room));
        }
        entered.leave();
        taken
    }

    /// The same from an adapter, within a moment.
    #[inline(always)]
    pub fn receive_packet(
        self,
        filter: Filter,
        room: SpanMut<'_>,
        timeout: Option<Duration>,
    ) -> Option<Envelope> {
        let (mut entered, mut taken) = (self.enter_untraced()?, None);
        let mut may_wait = true;
        while self.worker.signals.get() == 0 {
            let Core { engine, links, .. } = entered.core();
            taken = engine.take_packet(links, (filter.context, filter.pattern(), room));
            let waits =
                taken.is_none() && std::mem::take(&mut may_wait) && !engine.has_waiting(filter.context);
            if !(waits && entered.0.await_packet(timeout)) {
                break;
            }
        }
        entered.leave();
        taken
    }

    /// The same for any message of one frame that waits, or comes next and within a moment.
    #[inline(always)]
    pub fn receive_now(
        self,
        filter: Filter,
        room: SpanMut<'_>,
        timeout: Option<Duration>,
    ) -> Option<Envelope> {
        let mut guard = (!is_on()).then(|| self.try_lock())??;
        guard.receive_awaited(
            filter,
            room,
            timeout,
            #[inline(always)]
            |frames, spins| _ = frames.wait(spins, Answer::PLAIN, || ()),
        )
    }

    /// Completes the receives whose messages are in place, if the caller `must_wait`, spinning for a moment
    /// for the first.
    #[inline(always)]
    pub fn match_soon(self, timeout: Option<Duration>, must_wait: impl FnOnce(&mut Core) -> bool) {
        let Some(mut entered) = self.enter_untraced() else { return };
        if self.worker.signals.get() == 0 && must_wait(entered.core()) {
            let (spins, Core { engine, links, .. }) = (entered.0.spins_in_place(timeout), entered.core());
            if let Some(mut frames) = links.in_place() {
                frames.wait(spins, Answer::PLAIN, || ());
            }
            if !engine.match_in_place(links) {
                entered.0.await_packet(timeout);
            }
        }
        entered.leave();
    }

    /// Shows `take` the oldest raw completion and takes it, if it is a success. If it looks `ahead`, it may be one
    /// that the next frame brings in place. Its label must be wanted. A caller that `minds_notifications` gets none
    /// ahead of one.
    #[inline(always)]
    pub fn pop_in_place<T>(
        self,
        ahead: Ahead,
        (is_wanted, minds_notifications): (impl Fn(u32) -> bool + Copy, bool),
        mut take: impl FnMut(&Completion) -> T,
    ) -> Option<T> {
        let mut entered = self.enter_untraced()?;
        let Core { engine, links, .. } = entered.core();
        let mut taken = None;
        if minds_notifications && engine.has_notification() {
            std::hint::cold_path();
        } else if engine.has_completion(Lane::Raw) {
            taken = engine.requests().pop(
                Lane::Raw,
                #[inline(always)]
                |done| {
                    if done.fault.is_some() || !is_wanted(done.label) {
                        std::hint::cold_path();
                        return None;
                    }
                    Some(take(done))
                },
            );
        } else if ahead != Ahead::Nowhere && self.worker.signals.get() == 0 {
            taken = engine.finish_next(
                ahead,
                links,
                move |_, record| record.lane() == Lane::Raw && is_wanted(record.label()),
                #[inline(always)]
                move |_, done, _| take(done),
            );
        }
        entered.leave();
        taken
    }

    /// Has `post` start an operation with [`BLOCKING`], and waits for it. On return nothing touches its
    /// memory. There is no completion if it was done at once.
    #[inline(always)]
    pub fn block(
        self,
        peer: Option<Peer>,
        timeout: Option<Duration>,
        post: impl FnOnce(&mut Core) -> Result<Option<RequestId>, Fault>,
    ) -> Result<Option<Completion>> {
        let mut guard = self.lock()?;
        match post(&mut guard.state().core) {
            Ok(Some(request)) => Loan { guard, request }.finish(timeout).map(Some),
            Ok(None) => Ok(None),
            Err(fault) => Err(Error::of_fault(&guard.engine, peer, fault)),
        }
    }
}

impl Guard<'_> {
    /// As [`Engine::fill_in_place`].
    #[inline(always)]
    pub fn send_filled(
        &mut self,
        (to, header): (Peer, Header),
        len: usize,
        fill: impl FnOnce(SpanMut<'_>) -> bool,
    ) -> bool {
        if self.engine.lacks_credit(to, len) {
            // The peer's next grant may have come.
            self.help();
        }
        let Core { engine, links, .. } = &mut self.state().core;
        header.suits(Reach::Frame, 0) && engine.fill_in_place(links, (to, header.label(), len), fill)
    }

    /// Whether a frame may be taken with no poll. Housekeeping that is due is left to the wait loop.
    #[inline(always)]
    pub fn may_take_in_place(&self) -> bool {
        self.worker().signals.get() == 0 && !is_on()
    }

    /// How many looks for a frame in place are worth their time: none, if anything else is to be done. A message
    /// that is then taken in place is answered sooner than one that comes through the wait loop.
    #[inline(always)]
    pub fn spins_in_place(&mut self, timeout: Option<Duration>) -> u32 {
        let is_idle =
            self.flags == 0 && timeout != Some(Duration::ZERO) && !self.worker().needs_more_than_poll(self);
        if is_idle && self.state().core.links.may_wait_in_place() { self.spins() } else { 0 }
    }

    /// Spins for a moment at an adapter, if there is one and nothing else is to be done. Returns whether a packet has come.
    #[inline(always)]
    fn await_packet(&mut self, timeout: Option<Duration>) -> bool {
        self.links.has_packets() && self.may_spin(timeout) && !self.worker().needs_more_than_poll(self) && {
            let spins = self.spins();
            self.state().core.links.await_packet(spins)
        }
    }

    /// As [`Self::receive_now`], where a reply may hang on it. It first has `wait` spend some looks.
    #[inline(always)]
    pub(super) fn receive_awaited(
        &mut self,
        filter: Filter,
        room: SpanMut<'_>,
        timeout: Option<Duration>,
        wait: impl FnOnce(&mut InPlace<'_>, u32),
    ) -> Option<Envelope> {
        let (spins, worker) = (self.spins_in_place(timeout), self.worker());
        let Core { engine, links, .. } = &mut self.state().core;
        if room.len() > Reach::Line as usize {
            // A longer message should find its receive posted.
            if room.len() <= Reach::Frame as usize
                && !engine.has_waiting(filter.context)
                && let Some(mut frames) = links.in_place()
            {
                wait(&mut frames, spins);
            }
        } else if worker.signals.get() == 0
            && let taken @ Some(_) = engine.take_next(
                Reach::Line,
                links,
                (filter.context, filter.pattern(), room),
                #[inline(always)]
                |frames| wait(frames, spins),
            )
        {
            return taken;
        }
        self.receive_now(filter, room)
    }

    /// Receives a message of one frame that waits, or comes next. The caller sees to tracing.
    #[inline(always)]
    pub fn receive_now(&mut self, filter: Filter, room: SpanMut<'_>) -> Option<Envelope> {
        self.take_now(
            filter,
            #[inline(always)]
            |engine, links| {
                engine.take_next(Reach::Frame, links, (filter.context, filter.pattern(), room), |_| ())
            },
        )
    }

    /// Has `take` do that.
    #[inline(always)]
    pub fn take_now<T>(
        &mut self,
        filter: Filter,
        take: impl FnOnce(&mut Engine, &mut Links) -> Option<T>,
    ) -> Option<T> {
        let (worker, state) = (self.worker(), self.state());
        let Core { engine, links, .. } = &mut state.core;
        // Housekeeping that is due is left to the wait loop.
        if worker.signals.get() != 0 && !engine.has_waiting(filter.context) {
            return None;
        }
        let taken = take(engine, links);
        if engine.is_alert() {
            state.core.disturb();
            state.follow_up();
        }
        taken
    }
}

impl Core {
    /// Posts an access.
    #[inline(always)]
    pub fn access(
        &mut self,
        peer: Peer,
        request: Request,
        place: Place,
        options: AccessOptions,
    ) -> Result<Posted, Fault> {
        let posted = self.engine.access(&mut self.links, peer, request, place, options);
        // A store into a mapped region needs no timer and no flush.
        if !(posted == Ok(Posted::Done) && self.engine.sends_in_place(peer) && !self.engine.is_alert()) {
            self.disturb();
        }
        posted
    }

    /// The request of an operation that is pending.
    #[inline(always)]
    pub fn request_of(&mut self, posted: Posted) -> Option<RequestId> {
        if let Posted::Pending(op) = posted { self.engine.requests().resolve(op) } else { None }
    }
}

impl<'a> Loan<'a> {
    /// For a request on [`Lane::Caller`].
    pub fn new(guard: Guard<'a>, request: RequestId) -> Self {
        Self { guard, request }
    }

    /// The lock, once the request has been released.
    #[inline(always)]
    fn into_guard(self) -> Guard<'a> {
        let this = std::mem::ManuallyDrop::new(self);
        // SAFETY: the loan is not dropped, so this is the only copy.
        unsafe { std::ptr::read(&this.guard) }
    }

    /// Waits for the request, and gives it up when the time runs out.
    #[inline(never)]
    pub fn finish(mut self, timeout: Option<Duration>) -> Result<Completion> {
        let request = self.request;
        let timed_out = !self.wait(timeout);
        if timed_out {
            self.give_up();
        }
        let mut guard = self.into_guard();
        let requests = guard.state().core.engine.requests();
        let completion = *requests[request].completion().expect("it has ended, or been abandoned");
        requests.release(request);
        match completion.fault {
            None => Ok(completion),
            Some(Fault::Cancelled) if timed_out => Err(Error::timed_out()),
            Some(_) => Error::check(&guard.engine, completion),
        }
    }

    #[inline(always)]
    fn wait(&mut self, timeout: Option<Duration>) -> bool {
        let request = self.request;
        let look = &mut |guard: &mut Guard<'_>| guard.state().core.is_complete(request);
        look(&mut self.guard) || self.guard.wait_until(Topic::Request(request), timeout, look)
    }

    /// Ends a request that has timed out, unless it is too far along to cancel.
    #[cold]
    fn give_up(&mut self) {
        let Core { engine, links, .. } = &mut *self.guard;
        let record = &engine.requests()[self.request];
        let (op, peer_decides) = (record.id(), record.kind() != Kind::Receive);
        engine.cancel(links, op);
        if !self.wait(Some(if peer_decides { CANCEL_GRACE } else { Duration::ZERO })) {
            self.guard.stop(self.request);
        }
    }
}

/// Only a panic comes this way.
impl Drop for Loan<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        fn abandon(core: &mut Core, request: RequestId) {
            core.stop(request);
            core.engine.requests().release(request);
        }
        abandon(&mut self.guard, self.request);
    }
}
