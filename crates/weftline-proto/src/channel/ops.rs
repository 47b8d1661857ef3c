//! The operations that the peer has been told of, until it answers.

use std::ops::Range;

use hashbrown::HashMap;
use weftline_link::Exposure;

use super::Channel;
use crate::common::Common;
use crate::completion::{Fault, Kind};
use crate::frame::SERVED;
use crate::memory::Source;
use crate::request::RequestId;

/// An operation that the peer has been told of, or a long get of the peer's that we are serving.
#[derive(Debug)]
pub(crate) struct Op {
    pub kind: Kind,
    /// `None` if nobody waits for it.
    pub request: Option<RequestId>,
    pub len: usize,
    pub source: Source,
    pub exposure: Option<Exposure>,
    /// The bytes still to send behind the header, on its path, and those that the peer has asked for.
    pub push: Range<usize>,
    pub pull: Range<usize>,
    /// How many bytes have gone as frames or bulk.
    pub streamed: usize,
    /// It is queued to send bulk.
    pub streaming: bool,
    /// Its user has gone, and its memory with them. It stays only to be answered.
    abandoned: bool,
    /// Its source is our own copy.
    pub held: bool,
    /// It is a send at [`Level::Matched`](crate::Level::Matched).
    pub needs_match: bool,
    /// Its receiver has been asked to keep it.
    pub handed_over: bool,
    /// Its share of the limit on accesses.
    pub weight: u16,
    /// A send's context and tag.
    pub tag: Option<(u16, u64)>,
    /// The id of the series that it is, or is a segment of; or zero.
    pub series: u64,
}

impl Op {
    pub fn new(kind: Kind, request: Option<RequestId>, len: usize) -> Self {
        let (push, pull, source) = (0..0, 0..0, Source::EMPTY);
        Self {
            kind,
            request,
            len,
            source,
            exposure: None,
            push,
            pull,
            streamed: 0,
            streaming: false,
            abandoned: false,
            held: false,
            needs_match: false,
            handed_over: false,
            weight: 0,
            tag: None,
            series: 0,
        }
    }

    pub fn is_abandoned(&self) -> bool {
        self.abandoned
    }

    /// Gives it up, by value since the table counts those that are not.
    pub fn into_abandoned(self) -> Self {
        Self { abandoned: true, ..self }
    }
}

#[derive(Debug, Default)]
pub(super) struct Ops {
    /// The id of a get that we serve has [`SERVED`] set.
    by_id: HashMap<u64, Op>,
    /// How many of them are sends.
    sends: usize,
    /// How many are ours and have not been abandoned.
    awaited: usize,
}

impl Ops {
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn sends(&self) -> usize {
        self.sends
    }

    /// Whether one of ours, which has not been abandoned, has yet to be answered.
    pub fn any_awaited(&self) -> bool {
        self.awaited > 0
    }

    pub fn get(&self, id: u64) -> Option<&Op> {
        self.by_id.get(&id)
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut Op> {
        self.by_id.get_mut(&id)
    }

    /// Those that we started, in no particular order.
    pub fn ours(&self) -> impl Iterator<Item = (u64, &Op)> {
        self.by_id.iter().map(|(&id, op)| (id, op)).filter(|(id, _)| id & SERVED == 0)
    }

    /// No op in the table has this id.
    pub fn insert(&mut self, id: u64, op: Op) {
        self.sends += usize::from(op.kind == Kind::Send);
        self.awaited += usize::from(id & SERVED == 0 && !op.abandoned);
        let old = self.by_id.insert(id, op);
        debug_assert!(old.is_none());
    }

    pub fn remove(&mut self, id: u64) -> Option<Op> {
        let op = self.by_id.remove(&id)?;
        self.sends -= usize::from(op.kind == Kind::Send);
        self.awaited -= usize::from(id & SERVED == 0 && !op.abandoned);
        Some(op)
    }

    pub fn into_exposures(self) -> impl Iterator<Item = Exposure> {
        self.by_id.into_values().filter_map(|op| op.exposure)
    }
}

impl Channel {
    /// Lets go of an op's memory.
    pub(super) fn release_source(&mut self, common: &mut Common, op: &mut Op) {
        common.retractions.extend(op.exposure.take());
        (op.source, op.push, op.pull) = (Source::EMPTY, 0..0, 0..0);
        self.outbound.unhold(std::mem::take(&mut op.held), op.len);
        self.mark(common);
    }

    /// Completes an operation of ours.
    pub(super) fn end_op(&mut self, common: &mut Common, id: u64, outcome: Result<(), Fault>) {
        let Some(mut op) = self.ops.remove(id) else { return };
        self.release_source(common, &mut op);
        self.trace_end(common, id, outcome);
        if op.kind == Kind::Send {
            self.handover.note_end(&op);
            // The answer then says only that it has arrived.
            let is_unproved = op.handed_over && op.needs_match;
            common
                .requests
                .end(op.request, outcome.and(if is_unproved { Err(Fault::Cancelled) } else { Ok(op.len) }));
        } else if op.series != 0 {
            self.on_series_op_end(common, id, &op, outcome);
        } else {
            self.accesses.ended(&mut common.requests, id, &op, outcome);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn served_and_abandoned_ops_are_not_awaited() {
        let mut ops = Ops::default();
        ops.insert(1 | SERVED, Op::new(Kind::Get, None, 0));
        assert!(!ops.any_awaited());
        ops.insert(1, Op::new(Kind::Send, None, 0));
        assert!(ops.any_awaited());
        let send = ops.remove(1).unwrap();
        ops.insert(1, send.into_abandoned());
        assert_eq!((ops.any_awaited(), ops.sends()), (false, 1));
        ops.remove(1);
        assert_eq!((ops.any_awaited(), ops.sends()), (false, 0));
    }
}
