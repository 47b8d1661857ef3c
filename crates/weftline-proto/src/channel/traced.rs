//! The activity records of a channel's messages, accesses and paths.

use weftline_link::LinkId;
use weftline_trace::Op;
use weftline_trace::hook::{Origin, Ticks};
use weftline_trace::{hook, is_on};

use super::Channel;
use crate::changes::PathChange;
use crate::common::Common;
use crate::completion::{Fault, Kind, Lane};
use crate::frame::Label;
use crate::tracer;
use crate::tracer::{Activity, Note, Tracer};

impl Channel {
    /// A short message has gone straight to a receive. It is about to be counted.
    #[inline(never)]
    pub fn trace_taken(
        &self,
        tracer: &mut Tracer,
        posted: Option<(u64, Lane)>,
        link: LinkId,
        label: Label,
        len: usize,
    ) {
        let ending = if posted.is_none_or(|(_, lane)| lane == Lane::Caller) { Op::Recv } else { Op::Poll };
        let now = hook::end_of(ending);
        let origin = match posted {
            Some((serial, _)) => {
                tracer.take(serial).map_or(Origin { at: now, correlation: 0 }, |note| note.origin)
            }
            None => Origin::of_call(),
        };
        let number = self.messages_received();
        let values = tracer::message_values([tracer.name, self.name], self.peer, link, label, len, number);
        hook::record(Op::Received, origin, now, values);
    }

    #[inline(always)]
    fn messages_received(&self) -> u64 {
        self.traffic.iter().map(|traffic| traffic.messages_received).sum()
    }

    /// The values of the record of a message that is moved in place: the last, or else the next.
    #[inline(always)]
    pub fn moved_values(
        &self,
        common: &Common,
        (op, is_last): (Op, bool),
        label: Label,
        len: usize,
    ) -> [u64; 8] {
        let count = if op == Op::Sent { self.messages_sent() } else { self.messages_received() };
        let names = [common.inbox.tracer.name, self.name];
        tracer::message_values(names, self.peer, LinkId::IN_PLACE, label, len, count - u64::from(is_last))
    }

    #[inline(always)]
    fn messages_sent(&self) -> u64 {
        self.traffic.iter().map(|traffic| traffic.messages_sent).sum()
    }

    /// A message has just been counted as sent.
    #[inline(always)]
    pub fn trace_sent(&self, common: &Common, (origin, end): (Origin, Ticks), label: Label, len: usize) {
        let number = self.messages_sent() - 1;
        let names = [common.inbox.tracer.name, self.name];
        hook::record(
            Op::Sent,
            origin,
            end,
            tracer::message_values(names, self.peer, self.paths.active_link(), label, len, number),
        );
    }

    /// A send must wait before it is issued.
    #[inline(never)]
    pub(super) fn trace_queued(&self, common: &mut Common, id: u64) {
        common.inbox.tracer.note(id, Origin::of_call(), Activity::QueuedSend);
        common.inbox.tracer.sending += 1;
        common.inbox.trace_growth();
    }

    /// A send has been counted, and is about to go. It may stay open until the receiver answers.
    #[inline(never)]
    pub(super) fn trace_issue(
        &self,
        common: &mut Common,
        id: u64,
        label: Label,
        len: usize,
        stays_open: bool,
    ) {
        let tracer = &mut common.inbox.tracer;
        let queued = tracer.take(id).map(|note| note.origin);
        let origin = queued.unwrap_or_else(Origin::of_call);
        let at = if queued.is_some() { hook::now() } else { origin.at };
        tracer.sending = (tracer.sending + usize::from(stays_open)).saturating_sub(queued.is_some().into());
        if stays_open {
            tracer.note(id, Origin { at, ..origin }, Activity::Rendezvous(len));
        }
        self.trace_sent(common, (origin, at), label, len);
        common.inbox.sample(at);
    }

    /// A message has begun to arrive, and is about to be counted.
    #[inline(never)]
    pub(super) fn trace_arrival(&self, common: &mut Common, arrival: u64, link: LinkId) {
        let work = Activity::Arrival { remote: self.name, link, number: self.messages_received() };
        common.inbox.tracer.note(arrival, Origin::now(), work);
    }

    /// An access has been posted. With no id it has been done too.
    #[inline(never)]
    pub(super) fn trace_access(&self, common: &mut Common, id: Option<u64>, kind: Kind, len: usize) {
        let id_or_spare = id.unwrap_or_else(|| common.next_serial());
        common.inbox.tracer.note(id_or_spare, Origin::of_call(), Activity::Access(kind, len));
        if id.is_none() {
            self.record_end(common, id_or_spare, Ok(()));
        }
    }

    /// A send or an access of ours has ended.
    #[inline(always)]
    pub(super) fn trace_end(&self, common: &mut Common, id: u64, outcome: Result<(), Fault>) {
        if is_on() {
            self.record_end(common, id, outcome);
        }
    }

    #[inline(never)]
    fn record_end(&self, common: &mut Common, id: u64, outcome: Result<(), Fault>) {
        let tracer = &mut common.inbox.tracer;
        let Some(Note { origin, work, .. }) = tracer.take(id) else { return };
        let (now, peer, error) = (hook::now(), tracer::peer_number(self.peer), Fault::to_wire(outcome));
        match work {
            Activity::Access(kind, len) => {
                let values = [
                    tracer.name,
                    self.name,
                    peer,
                    self.paths.active_link().index() as u64,
                    len as u64,
                    error,
                ];
                return hook::record_text(Op::Access, origin, now, values, kind.name().as_bytes());
            }
            Activity::Rendezvous(len) => {
                hook::record(Op::Rendezvous, origin, now, [tracer.name, peer, len as u64, error])
            }
            _ => {}
        }
        tracer.sending = tracer.sending.saturating_sub(1);
        common.inbox.sample(now);
    }

    /// Long data has landed, or never will. `serial` is our operation's, if it is for one.
    #[inline(never)]
    pub(super) fn trace_transfer(
        &self,
        common: &mut Common,
        began: Origin,
        serial: Option<u64>,
        len: usize,
        fault: Option<Fault>,
    ) {
        let tracer = &mut common.inbox.tracer;
        let correlation =
            serial.and_then(|serial| tracer.origin_of(serial)).map_or(0, |posted| posted.correlation);
        let values =
            [tracer.name, tracer::peer_number(self.peer), len as u64, fault.map_or(0, |fault| fault as u64)];
        hook::record(Op::Transfer, Origin { correlation, ..began }, hook::now(), values);
    }

    /// The active path, which has this name, has failed.
    pub(super) fn trace_lost_active_path(&self, common: &mut Common, name: u64) {
        if let Some(origin) = tracer::begin() {
            common.inbox.tracer.note(name, origin, Activity::Failover);
        }
    }

    /// A path on `link` has taken over from it.
    pub(super) fn trace_failover(&self, common: &mut Common, name: u64, link: LinkId) {
        let tracer = &mut common.inbox.tracer;
        if let Some(Note { origin, .. }) = tracer.take(name) {
            hook::record(
                Op::Failover,
                origin,
                hook::now(),
                [tracer.name, tracer::peer_number(self.peer), link.index() as u64],
            );
        }
    }

    pub(super) fn trace_path(&self, common: &Common, link: LinkId, change: &PathChange) {
        if let Some(origin) = tracer::begin() {
            let values = [common.inbox.tracer.name, tracer::peer_number(self.peer), link.index() as u64];
            hook::record_text(Op::Path, origin, origin.at, values, change.to_string().as_bytes());
        }
    }
}
