//! Sending and receiving in place while calls are traced. Each leaves one [paired](Paired) record.

use std::time::Duration;

use weftline_link::{Answer, Reach, Span, SpanMut};
use weftline_proto::{Envelope, Kind, Label, Peer, Report};
use weftline_trace::Op;
use weftline_trace::hook::{Paired, Ticks};

use super::Caller;
use super::core::Core;
use crate::header::{Filter, Header};

impl Caller<'_> {
    /// As [`Caller::send_now`], as the call `op`.
    #[inline(always)]
    pub(super) fn send_traced(
        self,
        op: Op,
        (to, header): (Peer, Header),
        bytes: Span<'_>,
        report: Option<Report>,
    ) -> bool {
        let is_brief = bytes.len() <= Reach::Line as usize;
        let Some(call) = (if is_brief { Paired::begin_brief(op) } else { Paired::begin(op) }) else {
            return false;
        };
        let Some(mut guard) = self.try_lock() else { return false };
        let Core { engine, links, .. } = &mut guard.state().core;
        let sent = match is_brief {
            true => engine.send_in_place(Reach::Line, links, to, header.label(), bytes),
            false => engine.send_in_place(Reach::Frame, links, to, header.label(), bytes),
        };
        if !sent {
            return false;
        }
        let ended = Paired::now();
        if let Some(report) = report {
            engine.requests().report(report, Kind::Send, Some(to), Ok(0));
        }
        call.end(ended, engine.moved_values(Op::Sent, to, header.label(), bytes.len()), 0);
        true
    }

    /// As [`Caller::receive_now`], as an [`Op::Recv`] that the caller enters if this finds nothing.
    #[inline(always)]
    pub fn receive_traced(
        self,
        filter: Filter,
        room: SpanMut<'_>,
        timeout: Option<Duration>,
    ) -> Option<Envelope> {
        let call = Paired::begin(Op::Recv)?;
        // A message that has waited has a record of that.
        let mut guard = self.try_lock().filter(|guard| !guard.engine.has_waiting(filter.context))?;
        let mut looked = Ticks::default();
        let has_come = room.len() <= Reach::Frame as usize
            && guard.await_frame_with(timeout, Answer::TRACED, || looked = Paired::now());
        let Some(envelope @ Envelope { peer, tag, data, len, .. }) = guard.receive_awaited(filter, room)
        else {
            call.hand_over();
            return None;
        };
        let label = Label { context: filter.context, tag, data };
        // A brief message costs no more than the look that found it.
        let ended = if has_come && len <= Reach::Line as usize { looked } else { Paired::now() };
        call.end(ended, guard.state().core.engine.moved_values(Op::Received, peer, label, len), filter.mask);
        Some(envelope)
    }
}
