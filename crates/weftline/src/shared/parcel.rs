//! Parcels: the messages of streams and calls. `docs/services.md` lists them.
//!
//! They travel in [`SERVICE_SPACE`], where no receive is ever posted, and are taken as they come so
//! that none holds the peer's credit. The top byte of a parcel's tag is its kind, and the rest an id.

use std::collections::VecDeque;

use hashbrown::HashMap;
use weftline_link::Span;
use weftline_proto::limits::{MAX_INJECT, SERVICE_SPACE};
use weftline_proto::{ClaimId, Lane, Posted, Report};
use zerocopy::TryFromBytes;

use super::state::{Purpose, State};
use crate::runtime::Core;
use crate::{Claim, Envelope, Fault, Finished, Header, Operation, Peer, lend};

const KIND_SHIFT: u32 = 56;
/// How many of one line's parcels are fetched at once.
const LANDINGS: usize = 16;
const NOBODY: Report = Report::new(Lane::Nobody, 0);

/// A change to what a kind means takes a new number, and an unknown one is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub(crate) enum Kind {
    Open = 1,
    Accept = 2,
    Refuse = 3,
    Data = 4,
    Credit = 5,
    Shut = 6,
    Call = 16,
    OneWay = 17,
    Reply = 18,
    Fail = 19,
    Cancel = 20,
    Receipt = 21,
}

impl Kind {
    #[inline(always)]
    pub const fn tag(self, id: u64) -> u64 {
        (self as u64) << KIND_SHIFT | id
    }

    #[inline(always)]
    pub const fn header(self, id: u64) -> Header {
        Header::tag(self.tag(id)).space(SERVICE_SPACE)
    }

    /// The id in a tag of this kind.
    #[inline(always)]
    pub fn id_in(self, tag: u64) -> Option<u64> {
        (tag >> KIND_SHIFT == self as u64).then_some(id_of(tag))
    }

    #[inline(always)]
    pub fn split(tag: u64) -> Option<(Self, u64)> {
        Some((Self::try_read_from_bytes(&[(tag >> KIND_SHIFT) as u8]).ok()?, id_of(tag)))
    }
}

#[inline(always)]
pub(crate) fn id_of(tag: u64) -> u64 {
    tag & ((1 << KIND_SHIFT) - 1)
}

/// Parcels that must keep their order: one stream's, or with `None` those of a peer's calls.
pub(crate) type Line = (Peer, Option<u64>);

enum Contents {
    Here(Vec<u8>),
    AtSender(ClaimId),
    Landing(Operation),
    Lost,
}

/// The lines in which a parcel's bytes have yet to come.
#[derive(Default)]
pub(crate) struct Parcels {
    lines: HashMap<Line, VecDeque<(Envelope, Contents)>>,
    /// The bytes of the parcel that has just been taken.
    pub scratch: Vec<u8>,
}

impl Parcels {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }
}

impl State {
    /// Sends a parcel, in order with all others, without waiting. It keeps a copy if it must.
    #[inline(always)]
    pub fn post(&mut self, to: Peer, header: Header, bytes: &[u8]) -> Result<(), Fault> {
        if self.endpoint.send_short_if(weftline_trace::is_on(), to, header, bytes.into())
            || self.inject(to, header, bytes)?
        {
            return Ok(());
        }
        self.post_copy(to, header, bytes);
        Ok(())
    }

    #[cold]
    fn post_copy(&mut self, to: Peer, header: Header, bytes: &[u8]) {
        let operation = self.endpoint.start_send(to, header, bytes.to_vec());
        self.assign(operation, Purpose::Orphan);
    }

    /// As [`State::post`], unless the parcel is long or many wait already. Returns whether it went.
    #[inline(never)]
    pub fn inject(&mut self, to: Peer, header: Header, bytes: &[u8]) -> Result<bool, Fault> {
        if bytes.len() > MAX_INJECT {
            return Ok(false);
        }
        self.seat.disturb();
        let Core { engine, links, .. } = &mut *self.endpoint.runtime.enter();
        // SAFETY: an injected send has let go of the bytes when it returns.
        let source = unsafe { lend::span(bytes) }.into();
        Ok(engine.send(links, to, source, header.options(true, NOBODY))? != Posted::Busy)
    }

    /// Sends a parcel that has no bytes. If the peer has gone, that shows elsewhere.
    #[inline(never)]
    pub fn tell(&mut self, to: Peer, kind: Kind, id: u64, data: u64) {
        let _ = self.post(to, kind.header(id).data(data), &[]);
    }

    pub fn discard(&mut self, claim: ClaimId) {
        self.seat.disturb();
        let Core { engine, links, .. } = &mut *self.endpoint.runtime.enter();
        // It fails only for another endpoint's claim.
        let _ = engine.receive_claimed(links, claim, None, NOBODY);
    }

    /// Handles the oldest parcel that waits in the engine. Returns whether there was one.
    #[inline]
    pub(super) fn take_parcel(&mut self) -> bool {
        let taken = {
            let Core { engine, links, .. } = &mut *self.endpoint.runtime.enter();
            engine.take_oldest(links, SERVICE_SPACE, &mut self.parcels.scratch)
        };
        let Some((envelope, claim)) = taken else { return false };
        self.news += 1;
        self.on_parcel(envelope, claim);
        true
    }

    /// With no claim, its bytes are in the scratch.
    #[inline]
    pub(super) fn on_parcel(&mut self, envelope: Envelope, claim: Option<ClaimId>) {
        let line = Kind::split(envelope.tag).and_then(|(kind, id)| match kind {
            Kind::Data => self.admit_bytes(envelope.peer, id, envelope.len).then_some(Some(id)),
            _ if envelope.len > MAX_INJECT => None,
            Kind::Shut => Some(Some(id)),
            _ => Some(None),
        });
        let Some(line) = line.map(|stream| (envelope.peer, stream)) else {
            return claim.into_iter().for_each(|claim| self.discard(claim));
        };
        let mut bytes = std::mem::take(&mut self.parcels.scratch);
        if claim.is_none() && (self.parcels.is_empty() || !self.parcels.lines.contains_key(&line)) {
            self.deliver(envelope, &mut bytes);
        } else {
            let contents =
                claim.map_or_else(|| Contents::Here(std::mem::take(&mut bytes)), Contents::AtSender);
            self.parcels.lines.entry(line).or_default().push_back((envelope, contents));
            self.advance(line);
        }
        self.parcels.scratch = bytes;
    }

    /// `bytes` starts with the parcel's, and may be taken.
    #[inline]
    fn deliver(&mut self, envelope: Envelope, bytes: &mut Vec<u8>) {
        let Some((kind, id)) = Kind::split(envelope.tag) else { return };
        let (peer, data) = (envelope.peer, envelope.data.unwrap_or(0));
        let span = Span::from(&bytes[..envelope.len]);
        match kind {
            Kind::Data => self.on_stream_bytes(id, bytes, envelope.len),
            Kind::Open => self.on_open(peer, id, data),
            Kind::Accept | Kind::Refuse | Kind::Credit | Kind::Shut => {
                self.on_stream_word(peer, kind, id, data)
            }
            Kind::Call | Kind::OneWay => self.on_request(peer, kind, id, data, span),
            Kind::Reply | Kind::Fail => self.on_answer(peer, kind, id, data, span),
            Kind::Cancel => self.on_cancel(peer, id),
            Kind::Receipt => self.on_receipt(peer, data),
        }
    }

    pub(super) fn on_landed(&mut self, line: Line, finished: Finished) {
        let mut parcels = self.parcels.lines.get_mut(&line).into_iter().flatten();
        let landed =
            parcels.find(|parcel| matches!(parcel.1, Contents::Landing(its) if its == finished.operation));
        if let Some((_, contents)) = landed {
            *contents =
                finished.result.map_or(Contents::Lost, |_| Contents::Here(finished.buffer.into_vec()));
        }
        self.advance(line);
    }

    /// Delivers the parcels at the head of a line, and fetches the next few.
    fn advance(&mut self, line: Line) {
        while let Some(parcels) = self.parcels.lines.get_mut(&line) {
            match parcels.pop_front_if(|parcel| matches!(parcel.1, Contents::Here(_) | Contents::Lost)) {
                Some((envelope, Contents::Here(mut bytes))) => self.deliver(envelope, &mut bytes),
                // What follows a gap must not be read. The peer has gone, or is about to.
                Some(_) => line.1.into_iter().for_each(|stream| self.break_stream(stream)),
                None if parcels.is_empty() => _ = self.parcels.lines.remove(&line),
                None => break,
            }
        }
        let Self { parcels, endpoint, purposes, streams, seat, .. } = self;
        for (envelope, contents) in parcels.lines.get_mut(&line).into_iter().flatten().take(LANDINGS) {
            if let Contents::AtSender(id) = *contents {
                let room = streams.pool.room(envelope.len);
                let operation = endpoint.start_recv_claimed(Claim { id, envelope: *envelope }, room);
                purposes.insert(operation, Purpose::Landing(line));
                *contents = Contents::Landing(operation);
                seat.disturb();
            }
        }
    }
}

/// A slab whose ids are not reused for a long time, so that a late parcel finds nothing.
pub(crate) struct Slots<T> {
    slab: slab::Slab<(u64, T)>,
    last_serial: u32,
}

/// An id is a slot below this, and a serial number above.
pub(crate) const MAX_SLOTS: usize = 1 << 20;

#[inline(always)]
pub(crate) fn slot_of(id: u64) -> usize {
    id as usize % MAX_SLOTS
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self { slab: slab::Slab::new(), last_serial: 0 }
    }
}

impl<T> Slots<T> {
    /// The id that the next `insert` should use, unless it is full. None is zero.
    #[inline(always)]
    pub fn next_id(&mut self) -> Option<u64> {
        self.last_serial = self.last_serial.wrapping_add(1).max(1);
        let slot = self.slab.vacant_key();
        (slot < MAX_SLOTS).then_some(u64::from(self.last_serial) * MAX_SLOTS as u64 + slot as u64)
    }

    #[inline(always)]
    pub fn insert(&mut self, id: u64, item: T) {
        let slot = self.slab.insert((id, item));
        debug_assert_eq!(slot, slot_of(id));
    }

    #[inline(always)]
    pub fn get(&mut self, id: u64) -> Option<&mut T> {
        self.slab.get_mut(slot_of(id)).filter(|entry| entry.0 == id).map(|entry| &mut entry.1)
    }

    #[inline(always)]
    pub fn remove(&mut self, id: u64) -> Option<T> {
        self.get(id)?;
        Some(self.slab.remove(slot_of(id)).1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.slab.iter().map(|(_, (id, item))| (*id, item))
    }
}
