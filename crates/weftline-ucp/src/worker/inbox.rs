//! Taking notes as they come, and passing each peer's on in order. A long one holds up only its own sender's.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::slice::from_raw_parts;
use std::time::Duration;

use hashbrown::HashMap;
use weftline::raw::{Bytes, ClaimId, Reach};
use weftline::{Envelope, Event, Filter, Peer};

use super::active::EAGER_BYTES;
use super::block::{Kept, Payload};
use super::connection::Loss;
use super::endpoint::{Endpoint, State};
use super::note::{Note, SPACE, Topic};
use super::request::{Ending, Kind};
use super::stream::Receive;
use super::{BATCH, Worker};
use crate::abi::*;
use crate::datatype::Buffer;
use crate::staging::Staging;
use crate::status::{Outcome, Result};

/// That of the bytes which a link lends.
const LENT_ALIGNMENT: usize = 64;
const ANY_NOTE: Filter = Filter::ANY.space(SPACE);

enum Arrival {
    Filling,
    Note(Note, Kept),
    Loss(Loss),
    Nothing,
}

pub struct Inbox {
    /// Where a note of one frame is read, and what keeps that memory.
    room: Bytes,
    _staging: Staging,
    /// A note is being passed on, and its handler may be making progress.
    is_passing: Cell<bool>,
    /// What must wait behind a note that is still coming.
    held: RefCell<HashMap<Peer, VecDeque<Rc<Cell<Arrival>>>>>,
    /// Channels that have ended, until the notes that came before have been taken.
    losses: RefCell<Vec<(Peer, Loss)>>,
    /// The endpoints whose streams may have unread bytes.
    readable: RefCell<VecDeque<std::rc::Weak<Endpoint>>>,
}

impl Inbox {
    pub fn new(alignment: usize) -> Result<Self> {
        let mut staging = Staging::new(EAGER_BYTES, alignment)?;
        let (is_passing, held, losses, readable) = Default::default();
        Ok(Self { room: staging.bytes(), _staging: staging, is_passing, held, losses, readable })
    }
}

impl Worker {
    /// Passes on the notes that are in place: a run of short ones, or a long one from where it has landed. Returns how
    /// many.
    #[inline(always)]
    pub(super) fn take_notes_in_place<const IS_LONG: bool>(&self) -> u32 {
        if self.inbox.is_passing.replace(true) {
            return 0;
        }
        let count = if IS_LONG {
            self.borrow_note().into()
        } else {
            match self.copy_notes::<true>() {
                0 => self.copy_notes::<false>(),
                count => count,
            }
        };
        self.inbox.is_passing.set(false);
        count
    }

    #[inline(never)]
    fn copy_notes<const ARE_BRIEF: bool>(&self) -> u32 {
        let (room, mut count) = (self.inbox.room, 0);
        let reach = if ARE_BRIEF { Reach::Line } else { Reach::Frame };
        // SAFETY: the room is ours, and no other note is in it.
        while let Some((envelope, has_more)) = unsafe { self.raw().copy_next(reach, SPACE, room) } {
            // SAFETY: it has been copied there.
            self.arrive(envelope, unsafe { from_raw_parts(room.start, envelope.len) });
            count += 1;
            if !has_more || count == BATCH {
                break;
            }
        }
        count
    }

    #[inline(never)]
    fn borrow_note(&self) -> bool {
        let lent = (self.alignment <= LENT_ALIGNMENT).then(|| self.raw().borrow(SPACE));
        let Some((envelope, bytes)) = lent.flatten() else { return false };
        // SAFETY: they are lent until below.
        self.arrive(envelope, unsafe { from_raw_parts(bytes.start, bytes.len) });
        self.raw().end_loan();
        true
    }

    /// Passes on the notes that wait. Returns how many.
    #[inline(never)]
    pub(super) fn take_notes(&self) -> u32 {
        if self.inbox.is_passing.replace(true) {
            self.has_chores.set(true);
            return 0;
        }
        let (mut count, room) = (0, self.inbox.room);
        while count < BATCH {
            // SAFETY: the room is ours, and no other note is in it.
            if let Some(envelope) = unsafe { self.raw().recv_now(ANY_NOTE, room, Some(Duration::ZERO)) } {
                // SAFETY: the receive has filled that much.
                self.arrive(envelope, unsafe { from_raw_parts(room.start, envelope.len) });
            } else if let Ok(Some((claim, envelope))) = self.raw().claim(ANY_NOTE) {
                self.fetch(claim, &envelope);
            } else {
                break;
            }
            count += 1;
        }
        self.inbox.is_passing.set(false);
        if count == BATCH {
            self.has_chores.set(true);
        } else {
            self.inbox
                .losses
                .take()
                .into_iter()
                .for_each(|(peer, loss)| self.hold(peer, Arrival::Loss(loss)));
        }
        count
    }

    #[inline(always)]
    fn arrive(&self, envelope: Envelope, bytes: &[u8]) {
        let Envelope { peer, tag, data, .. } = envelope;
        let is_plain = data.is_none() && self.inbox.held.borrow().is_empty();
        if !(is_plain && self.show_active(peer, Note::parse(tag, None), bytes)) {
            self.sort(peer, (tag, data), bytes);
        }
    }

    #[inline(never)]
    fn sort(&self, peer: Peer, (tag, data): (u64, Option<u64>), bytes: &[u8]) {
        let (note, payload) = (Note::parse(tag, data), Payload::Borrowed(bytes));
        if !self.inbox.held.borrow().contains_key(&peer) {
            self.pass_on(peer, note, payload);
        } else if let Ok(kept) = payload.keep(self.alignment) {
            self.hold(peer, Arrival::Note(note, kept));
        }
    }

    fn hold(&self, peer: Peer, arrival: Arrival) {
        self.inbox.held.borrow_mut().entry(peer).or_default().push_back(Rc::new(arrival.into()));
        self.defer(move |worker| worker.pass_on_held(peer));
    }

    fn fetch(&self, claim: ClaimId, envelope: &Envelope) {
        let Ok(mut block) = Staging::new(envelope.len, self.alignment) else { return self.discard(claim) };
        let (request, note, peer) =
            (self.own_request(), Note::parse(envelope.tag, envelope.data), envelope.peer);
        // SAFETY: the request keeps the block.
        if unsafe { self.raw().recv_claimed(claim, Some(&[block.bytes()]), request.post()) }.is_err() {
            return self.finish(request, Ending::of(UCS_OK));
        }
        let place = Rc::new(Cell::new(Arrival::Filling));
        self.inbox.held.borrow_mut().entry(peer).or_default().push_back(place.clone());
        request.add_epilogue(move |worker, ending| {
            // SAFETY: the receive has filled it. One that failed has been withdrawn, or has lost its sender.
            let note = (ending.status == UCS_OK).then(|| Arrival::Note(note, unsafe { Kept::new(block) }));
            place.set(note.unwrap_or(Arrival::Nothing));
            worker.defer(move |worker| worker.pass_on_held(peer));
        });
    }

    fn pass_on_held(&self, peer: Peer) {
        if self.inbox.is_passing.replace(true) {
            return self.defer(move |worker| worker.pass_on_held(peer));
        }
        loop {
            let mut held = self.inbox.held.borrow_mut();
            let Some(queue) = held.get_mut(&peer) else { break };
            let arrival = queue[0].replace(Arrival::Filling);
            if let Arrival::Filling = arrival {
                break;
            }
            queue.pop_front();
            if queue.is_empty() {
                held.remove(&peer);
            }
            drop(held);
            match arrival {
                Arrival::Note(note, kept) => self.pass_on(peer, note, Payload::Owned(kept)),
                Arrival::Loss(loss) => {
                    self.drop_refused(peer);
                    self.on_loss(peer, loss);
                }
                Arrival::Filling | Arrival::Nothing => {}
            }
        }
        self.inbox.is_passing.set(false);
    }

    pub(super) fn take_events(&self) {
        while let Some(Event::Gone { peer, was_reached, .. }) = self.raw().next_event() {
            let status = if was_reached { UCS_ERR_CONNECTION_RESET } else { UCS_ERR_UNREACHABLE };
            let loss = Loss { made: self.connections.borrow().made.get(), status };
            self.inbox.losses.borrow_mut().push((peer, loss));
            self.has_chores.set(true);
        }
    }

    fn pass_on(&self, peer: Peer, note: Note, payload: Payload<'_>) {
        match (note.topic, note.connection) {
            (Topic::Active, _) => _ = self.on_active(peer, note, payload),
            (Topic::Announcement, _) => _ = self.on_announcement(peer, note, payload.bytes()),
            (Topic::Refusal, _) => self.on_refusal(peer, note),
            (Topic::Stream, Some(connection)) => {
                let endpoint = self.endpoint_for(peer, connection).filter(|it| !self.has_closed(peer, it));
                match (endpoint, payload.keep(1)) {
                    (Some(endpoint), Ok(kept)) => self.on_stream_bytes(&endpoint, kept),
                    (Some(endpoint), Err(status)) => self.fail(&endpoint, status),
                    (None, _) => {}
                }
            }
            (Topic::Connect, Some(connection)) => self.on_connect(peer, connection, note.id, payload.bytes()),
            (Topic::Accept | Topic::Reject, Some(connection)) => {
                self.on_answer(peer, connection, note.topic == Topic::Accept);
            }
            (Topic::Close, Some(connection)) => {
                let endpoint = self.connections.borrow().find(peer, connection);
                endpoint.into_iter().for_each(|endpoint| self.fail(&endpoint, UCS_ERR_CONNECTION_RESET));
            }
            _ => {}
        }
    }

    fn on_stream_bytes(&self, endpoint: &Rc<Endpoint>, kept: Kept) {
        endpoint.stream.borrow_mut().push(kept);
        let serve = || endpoint.stream.borrow_mut().serve(&mut self.raw());
        while let Some((receive, filled)) = serve() {
            let (request, ending) = receive.finish(filled);
            self.finish(request, ending);
        }
        self.list_if_readable(endpoint);
    }

    pub fn receive_stream(
        &self,
        endpoint: &Endpoint,
        buffer: Buffer,
        param: Param<'_>,
    ) -> Result<(Outcome, usize)> {
        self.expects_notes.set(true);
        let (sink, waits_for_all) = (buffer.sink()?, param.has_flag(UCP_STREAM_RECV_FLAG_WAITALL));
        let (request, mut stream) = (self.request(Kind::Length, param), endpoint.stream.borrow_mut());
        stream.receives.push_back(Receive { request, sink, unit: buffer.unit(), waits_for_all });
        let refusal = match endpoint.state.get() {
            State::Failed(status) => Some(status),
            _ => param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL).then_some(UCS_ERR_NO_RESOURCE),
        };
        let served = (stream.receives.len() == 1).then(|| stream.serve(&mut self.raw())).flatten();
        let ended =
            served.or_else(|| refusal.and_then(|status| Some((stream.receives.pop_back()?, Err(status)))));
        drop(stream);
        let Some((receive, filled)) = ended else { return Ok((request.outcome(), 0)) };
        let (_, ending) = receive.finish(filled);
        Ok((self.finish_now(request, param, ending), ending.len))
    }

    pub(super) fn list_if_readable(&self, endpoint: &Endpoint) {
        let mut stream = endpoint.stream.borrow_mut();
        if stream.has_unread()
            && endpoint.settings.get().is_callers
            && !std::mem::replace(&mut stream.is_listed, true)
        {
            let mut readable = self.inbox.readable.borrow_mut();
            // A caller that never asks would keep every endpoint that it has had.
            if readable.len() == readable.capacity() {
                readable.retain(|endpoint| endpoint.strong_count() > 0);
            }
            readable.push_back(endpoint.this.clone());
        }
    }

    pub fn next_readable(&self) -> Option<Rc<Endpoint>> {
        let listed = std::iter::from_fn(|| self.inbox.readable.borrow_mut().pop_front());
        listed.filter_map(|endpoint| endpoint.upgrade()).find(|endpoint| {
            let mut stream = endpoint.stream.borrow_mut();
            stream.is_listed = false;
            stream.has_unread() && endpoint.settings.get().is_callers
        })
    }
}
