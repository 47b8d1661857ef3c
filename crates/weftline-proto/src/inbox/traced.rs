//! The activity records of receives and of the queues.

use weftline_trace::hook;
use weftline_trace::hook::{Origin, Ticks};

use super::Inbox;
use crate::completion::Fault;
use crate::message::{Incoming, Mode, Receive};
use crate::peer::Peer;
use crate::tracer;
use crate::tracer::{Activity, Note};

/// Queues are sampled no more often than this: every 5 to 30 µs, by the clock's rate.
const SAMPLE_TICKS: u64 = 1 << 15;
impl Inbox {
    #[inline]
    pub fn sample(&mut self, at: Ticks) {
        if at.since(self.tracer.sampled_at) >= SAMPLE_TICKS {
            self.sample_now(at);
        }
    }

    #[inline(never)]
    pub fn sample_now(&mut self, at: Ticks) {
        let [posted, unexpected] = self.depths();
        let depths = [posted, unexpected, self.tracer.sending];
        self.tracer.sampled_at = self.tracer.sampled_at.max(at);
        if std::mem::replace(&mut self.tracer.sampled, depths) != depths {
            let [posted, unexpected, sending] = depths.map(|depth| depth as u64);
            let (values, at) = ([self.tracer.name, posted, unexpected, sending], self.tracer.sampled_at);
            hook::record(weftline_trace::Op::Queues, Origin { at, correlation: 0 }, at, values);
        }
    }

    /// A receive is about to be posted.
    #[inline]
    pub fn trace_posting(&mut self, serial: u64) {
        self.tracer.note(serial, Origin::of_call(), Activity::Receive);
    }

    /// A receive has been posted, or a message has begun to wait.
    #[inline]
    pub fn trace_growth(&mut self) {
        self.sample(Origin::of_call().at);
    }

    /// A message has stopped waiting.
    #[inline(never)]
    pub fn trace_match(&mut self, peer: Peer, tag: u64, len: usize, arrival: u64) {
        if let Some(origin) = self.tracer.origin_of(arrival) {
            let (origin, now) = (Origin { correlation: hook::correlation(), ..origin }, hook::now());
            hook::record(
                weftline_trace::Op::Unexpected,
                origin,
                now,
                [self.tracer.name, tracer::peer_number(peer), tag, len as u64],
            );
        }
    }

    /// A receive has ended, with this message.
    #[inline(never)]
    pub fn trace_finish(&mut self, receive: &Receive, incoming: &Incoming, outcome: Result<(), Fault>) {
        let (tracer, now) = (&mut self.tracer, hook::now());
        let posted = match receive.mode {
            Mode::Part => tracer.origin_of(receive.serial),
            _ => tracer.take(receive.serial).map(|note| note.origin),
        };
        if outcome.is_ok() {
            self.trace_received(posted, now, incoming);
        } else {
            tracer.take(incoming.arrival);
        }
    }

    /// A message has reached its user.
    pub fn trace_received(&mut self, posted: Option<Origin>, now: Ticks, incoming: &Incoming) {
        if let Some(Note { work: Activity::Arrival { remote, link, number }, .. }) =
            self.tracer.take(incoming.arrival)
        {
            let values = tracer::message_values(
                [self.tracer.name, remote],
                incoming.peer,
                link,
                incoming.label,
                incoming.len,
                number,
            );
            hook::record(
                weftline_trace::Op::Received,
                posted.unwrap_or(Origin { at: now, correlation: 0 }),
                now,
                values,
            );
        }
        self.sample(now);
    }
}
