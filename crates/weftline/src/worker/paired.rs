//! Sending and receiving in place while calls are traced. Each leaves one [paired](Paired) record.

use std::time::Duration;

use weftline_link::{Answer, Reach, Span, SpanMut};
use weftline_proto::{Engine, Envelope, Kind, Label, Peer, Report};
use weftline_trace::hook::{Paired, Ticks};
use weftline_trace::{Op, is_on};

use super::Caller;
use super::core::Core;
use crate::header::{Filter, Header};

#[inline(never)]
fn end_send(call: Paired, engine: &mut Engine, (to, context): (Peer, u16), tag: u64, len: usize) {
    let ended = Paired::now();
    call.end(ended, engine.moved_values((Op::Sent, true), to, Label { context, tag, data: None }, len), 0);
}

impl Caller<'_> {
    /// As [`Caller::send_in_place`] with no report, as an [`Op::Send`]. It takes the same steps while that is
    /// traced, so that a reply is not held up.
    #[inline(always)]
    pub fn send_line(self, to: Peer, header: Header, bytes: Span<'_>) -> bool {
        if !header.suits(Reach::Line, bytes.len()) {
            return false;
        }
        let mut call = None;
        let Some(mut entered) = self.enter_asking(
            #[inline(always)]
            || {
                call = is_on().then(|| Paired::begin_brief(Op::Send)).flatten();
                call.is_some()
            },
        ) else {
            return false;
        };
        let (Core { engine, links, .. }, label) = (entered.core(), header.label());
        // There are two calls, so that the first needs no test afterwards.
        let sent = match call {
            None => engine.send_in_place(Reach::Line, links, to, label, bytes),
            Some(call) => {
                std::hint::cold_path();
                let sent = engine.send_in_ring(Reach::Line, links, (to, label), bytes);
                sent.then(|| end_send(call, engine, (to, label.context), label.tag, bytes.len())).is_some()
            }
        };
        entered.leave();
        sent
    }

    /// As [`Caller::send_now`], as the call `op`.
    #[inline(always)]
    pub(super) fn send_traced(
        self,
        op: Op,
        (to, header): (Peer, Header),
        bytes: Span<'_>,
        report: Option<Report>,
    ) -> bool {
        let Some(call) = Paired::begin(op) else { return false };
        let Some(mut guard) = self.try_lock() else { return false };
        let Core { engine, links, .. } = &mut guard.state().core;
        if !engine.send_in_ring(Reach::Frame, links, (to, header.label()), bytes) {
            return false;
        }
        if let Some(report) = report {
            engine.requests().report(report, Kind::Send, Some(to), Ok(0));
        }
        end_send(call, engine, (to, header.label().context), header.label().tag, bytes.len());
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
        let mut guard = self.try_lock()?;
        if guard.engine.has_waiting(filter.context) {
            return None;
        }
        let label = |tag| Label { context: filter.context, tag, data: None };
        let draft = filter.exact().map(|(peer, tag)| {
            call.draft(
                guard.state().core.engine.moved_values((Op::Received, false), peer, label(tag), 0),
                filter.mask,
            )
        });
        let (mut looked, mut has_come) = (Ticks::default(), false);
        let received = guard.receive_awaited(
            filter,
            room,
            timeout,
            #[inline(always)]
            |frames, spins| has_come = frames.wait(spins, Answer::TRACED, || looked = Paired::now()),
        );
        let Some(envelope @ Envelope { peer, tag, len, .. }) = received else {
            call.hand_over();
            return None;
        };
        // A brief message costs no more than the look that found it.
        let ended = if has_come && len <= Reach::Line as usize { looked } else { Paired::now() };
        match draft {
            Some(draft) => draft.end(ended, len as u64),
            None => {
                let values =
                    guard.state().core.engine.moved_values((Op::Received, true), peer, label(tag), len);
                call.end(ended, values, filter.mask);
            }
        }
        Some(envelope)
    }
}
