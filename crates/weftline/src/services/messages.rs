//! The messages of streams, calls and groups. `docs/services.md` and `docs/collectives.md` list them.
//!
//! They travel in [`SERVICE_SPACE`], where no receive is ever posted, and are taken as they come so
//! that none holds the peer's credit. The top byte of a message's tag is its kind, and the rest an id.

use std::collections::VecDeque;

use hashbrown::HashMap;
use weftline_proto::{ClaimId, Envelope, Expectation, Fault, Lane, Peer, Posted, Report};
use zerocopy::TryFromBytes;

use super::{CALL_BYTES, STREAM_BYTES, Services};
use crate::finished::{Finished, Operation};
use crate::header::Header;
use crate::lend;
use crate::limits::{MAX_INJECT, SERVICE_SPACE};
use crate::worker::Core;

const KIND_SHIFT: u32 = 56;
/// How many of one line's messages are fetched at once.
const FETCHES: usize = 16;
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
    Ask = 32,
    Tell = 33,
    Abort = 34,
    Board = 35,
    Wake = 36,
}

impl Kind {
    #[inline(always)]
    pub const fn tag(self, id: u64) -> u64 {
        (self as u64) << KIND_SHIFT | id
    }

    #[inline(always)]
    pub const fn header(self, id: u64) -> Header {
        Header::tag(self.tag(id)).space(SERVICE_SPACE).expectation(Expectation::Expected)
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
pub fn id_of(tag: u64) -> u64 {
    tag & ((1 << KIND_SHIFT) - 1)
}

/// Messages that must keep their order: one stream's, or with `None` those of a peer's calls.
pub(crate) type Line = (Peer, Option<u64>);

enum Contents {
    Here(Vec<u8>),
    AtSender(ClaimId),
    Fetching(Operation),
    Lost,
}

/// The lines in which a message's bytes have yet to come.
#[derive(Default)]
pub(crate) struct Lines {
    waiting: HashMap<Line, VecDeque<(Envelope, Contents)>>,
    /// The bytes of the message that has just been taken.
    pub scratch: Vec<u8>,
}

impl Lines {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }
}

/// Sends a message, in order with all others, without waiting. It keeps a copy if it must.
#[inline(always)]
pub fn post(core: &mut Core, to: Peer, header: Header, bytes: &[u8]) -> Result<(), Fault> {
    if core.send_now(to, header, bytes.into()) || inject(core, to, header, bytes)? {
        return Ok(());
    }
    post_copy(core, to, header, bytes);
    Ok(())
}

#[cold]
fn post_copy(core: &mut Core, to: Peer, header: Header, bytes: &[u8]) {
    let request = core.start_send(Lane::Caller, to, header, bytes.to_vec().into());
    core.detach(request, None);
}

/// As [`post`], unless the message is long or many wait already. Returns whether it went.
#[inline(never)]
pub fn inject(core: &mut Core, to: Peer, header: Header, bytes: &[u8]) -> Result<bool, Fault> {
    if bytes.len() > MAX_INJECT {
        return Ok(false);
    }
    // SAFETY: an injected send has let go of the bytes when it returns.
    let source = unsafe { lend::span(bytes) }.into();
    Ok(core.send(to, header, source, true, NOBODY)? != Posted::Busy)
}

impl Services<'_> {
    /// Sends a message that has no bytes. If the peer has gone, that shows elsewhere.
    #[inline(never)]
    pub fn tell(&mut self, to: Peer, kind: Kind, id: u64, data: u64) {
        let _ = post(self.core, to, kind.header(id).data(data), &[]);
    }

    /// Handles the oldest message that waits in the engine. Returns whether there was one.
    #[inline]
    pub fn take_message(&mut self) -> bool {
        let taken =
            self.core.engine.take_oldest(&mut self.core.links, SERVICE_SPACE.into(), &mut self.lines.scratch);
        let Some((envelope, claim)) = taken else { return false };
        self.core.note_taken();
        self.on_message(envelope, claim);
        true
    }

    /// With no claim, its bytes are in the scratch.
    #[inline]
    pub fn on_message(&mut self, envelope: Envelope, claim: Option<ClaimId>) {
        let line = Kind::split(envelope.tag).and_then(|(kind, id)| match kind {
            Kind::Data => self.admit_bytes(envelope.peer, id, envelope.len).then_some(Some(id)),
            _ if envelope.len > MAX_INJECT => None,
            Kind::Shut => Some(Some(id)),
            _ => Some(None),
        });
        let Some(line) = line.map(|stream| (envelope.peer, stream)) else {
            if let Some(claim) = claim {
                self.core.discard(claim);
            }
            return;
        };
        let mut bytes = std::mem::take(&mut self.lines.scratch);
        if claim.is_none() && (self.lines.is_empty() || !self.lines.waiting.contains_key(&line)) {
            self.deliver(envelope, &mut bytes);
        } else {
            let contents =
                claim.map_or_else(|| Contents::Here(std::mem::take(&mut bytes)), Contents::AtSender);
            self.lines.waiting.entry(line).or_default().push_back((envelope, contents));
            self.advance(line);
        }
        self.lines.scratch = bytes;
    }

    pub fn on_fetched(&mut self, line: Line, finished: Finished) {
        let mut messages = self.lines.waiting.get_mut(&line).into_iter().flatten();
        let landed = messages
            .find(|message| matches!(message.1, Contents::Fetching(its) if its == finished.operation));
        if let Some((_, contents)) = landed {
            *contents = finished.into_vec().map_or(Contents::Lost, Contents::Here);
        }
        self.advance(line);
    }

    /// Delivers the messages at the head of a line, and fetches the next few.
    fn advance(&mut self, line: Line) {
        while let Some(messages) = self.lines.waiting.get_mut(&line) {
            match messages.pop_front_if(|message| matches!(message.1, Contents::Here(_) | Contents::Lost)) {
                Some((envelope, Contents::Here(mut bytes))) => self.deliver(envelope, &mut bytes),
                // What follows a gap must not be read. The peer has gone, or is about to.
                Some(_) => {
                    if let Some(stream) = line.1 {
                        self.break_stream(stream);
                    }
                }
                None if messages.is_empty() => _ = self.lines.waiting.remove(&line),
                None => break,
            }
        }
        let purpose = line.1.map_or((CALL_BYTES, 0), |stream| (STREAM_BYTES, stream));
        for (envelope, contents) in self.lines.waiting.get_mut(&line).into_iter().flatten().take(FETCHES) {
            if let Contents::AtSender(claim) = *contents {
                let room = self.streams.pool.room(envelope.len);
                let request = self.core.start_receive_claimed(Lane::Caller, claim, room.into());
                *contents = Contents::Fetching(Operation(self.core.engine.requests()[request].id()));
                self.core.detach(request, Some(purpose));
            }
        }
    }
}
