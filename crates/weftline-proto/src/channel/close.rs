//! Closing a channel: delivering what is pending, saying goodbye, and what is kept of it afterwards.

use std::time::{Duration, Instant};

use weftline_link::{Address, Link, Span, Transport};

use super::{Channel, Phase, Scope};
use crate::common::Common;
use crate::completion::{Fault, Kind};
use crate::frame::Frame;
use crate::limits::CLOSE_PATIENCE;
use crate::peers::{Ending, Past};

/// How often an endpoint that is closing looks whether a channel has moved.
const CHECK: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Closing {
    /// Once this is set, the channel ends at the next pump.
    ending: Option<Ending>,
    /// The bytes sent and the sends unfinished, and since when those have been so.
    stillness: Option<((u64, usize), Instant)>,
    /// The next pump stops waiting, if it may.
    is_overdue: bool,
    has_given_up: bool,
    has_warned: bool,
}

fn given_up(common: &Common) -> String {
    let timeout = common.settings.close_timeout.unwrap_or(CLOSE_PATIENCE);
    format!("it had not taken all that was sent to it after {timeout:?} (WEFTLINE_CLOSE_TIMEOUT)")
}

impl Channel {
    /// Whether new operations may be posted.
    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    /// It or its successor, whichever is open.
    #[inline]
    pub fn taker(&mut self) -> Option<&mut Self> {
        let mut channel = self;
        while !channel.is_open() {
            channel = channel.successor()?;
        }
        Some(channel)
    }

    /// Whether it ends at the next pump.
    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.closing.ending.is_some()
    }

    /// Ends the channel at the next pump.
    pub fn close(&mut self, common: &mut Common, reason: String, orderly: bool) {
        self.closing.ending.get_or_insert(Ending::new(&reason, orderly));
        self.inline_limit = 0;
        self.mark(common);
    }

    pub(super) fn on_bye(&mut self, common: &mut Common, is_final: bool) {
        self.closing.ending.get_or_insert(Ending { is_final, ..Ending::new("it closed the channel", true) });
        self.inline_limit = 0;
        self.ack_soon(common);
    }

    /// Takes no new operations, and hands the sends in `scope` over.
    pub fn begin_closing(&mut self, common: &mut Common, scope: Scope) {
        if self.phase == Phase::Open {
            (self.phase, self.inline_limit) = (Phase::Closing, 0);
            // Or two sides that close at once would each wait for the other's receives.
            for id in self.unreceived_ids() {
                self.turn_away(common, id, Fault::PeerClosing);
            }
        }
        self.hand_over(common, scope);
        self.start_timers(common);
    }

    /// Has a channel that is closing followed by another.
    pub fn reopen(&mut self, common: &mut Common) {
        // The peer may want what follows before it receives those.
        self.hand_over(common, Scope::Everything);
        self.successor = Some(Self::new(common, self.peer, self.receives));
    }

    /// That one, once this has ended.
    pub fn into_successor(self: Box<Self>, common: &mut Common) -> Option<Box<Self>> {
        let mut next = self.successor?;
        // What was asked in its name went to this one.
        (next.marked, next.is_timed) = (false, false);
        next.mark(common);
        next.start_timers(common);
        Some(next)
    }

    /// Whether all that this side started has been done, or handed to the log.
    fn is_settled(&self) -> bool {
        !self.outbound.has_queued() && !self.accesses.has_queued() && !self.ops.any_awaited()
    }

    /// Whether all that has completed would reach the peer if this process ended now.
    pub fn owes_nothing(&self, links: &mut impl Link) -> bool {
        !self.holds_copies() && self.has_delivered_owed(links)
    }

    /// Sees whether the endpoint's close has waited long enough for this channel. Returns when to look again.
    pub(super) fn check_close(&mut self, common: &mut Common, now: Instant) -> Option<Instant> {
        let start = *common.is_closing.then(|| common.closing_since.get_or_insert(now))?;
        let state = (self.total_traffic().bytes_sent, self.unfinished_sends());
        let stillness = self.closing.stillness.filter(|still| still.0 == state).unwrap_or((state, now));
        self.closing.stillness = Some(stillness);
        let due =
            common.settings.close_timeout.map_or(stillness.1 + CLOSE_PATIENCE, |timeout| start + timeout);
        if due <= now {
            self.closing.is_overdue = true;
            self.mark(common);
            return Some(now + CHECK);
        }
        Some(due.min(now + CHECK))
    }

    pub(super) fn go_on_closing(&mut self, common: &mut Common, links: &mut impl Link) -> bool {
        let (before, is_overdue) = (self.phase, std::mem::take(&mut self.closing.is_overdue));
        // MPI lets a program free the request of a send, which must then arrive as any other.
        let outwaits_sends = common.follows_mpi && common.settings.close_timeout.is_none();
        if is_overdue {
            let requests = &common.requests;
            let gives_up = |request| !(outwaits_sends && requests[request].kind() == Kind::Send);
            for id in self.pending_ids(|request| request.is_some_and(gives_up)) {
                self.closing.has_given_up = true;
                self.abandon(common, links, id, Fault::PeerFailed);
            }
        }
        if self.phase == Phase::Closing && self.is_settled() {
            self.phase = Phase::SaidBye(self.replay.next_number());
            // After a final one the peer would turn the successor away, with the sends that have completed on it.
            let is_final = common.is_closing && self.successor.is_none();
            self.emit(common, links, Frame::Bye { is_final }, Span::EMPTY, false);
        }
        // With no path, `Bye` is not worth waiting for.
        let is_done = self.phase != Phase::Closing
            && (!self.replay.keeps_frames() || (self.paths.active().is_none() && self.is_flushed()));
        if is_done || (is_overdue && self.owes_nothing(links) && (self.is_settled() || !outwaits_sends)) {
            self.send_log(common, links);
            self.close(common, "this endpoint closed the channel".into(), true);
        } else if is_overdue && common.settings.close_timeout.is_some() {
            self.close(common, given_up(common), false);
        } else if is_overdue && !std::mem::replace(&mut self.closing.has_warned, true) {
            weftline_trace::log_later!(
                WARN,
                "closing waits for {}, which lives but has not taken all that was sent to it; \
                 WEFTLINE_CLOSE_TIMEOUT would give that up",
                self.title()
            );
        }
        self.phase != before
    }

    /// Fails all that is pending on a closed channel but its posted receives, and returns what is to be kept of it.
    pub fn end(
        &mut self,
        common: &mut Common,
        links: &mut impl Transport,
        address: &Address,
    ) -> Option<Past> {
        let (mut ending, received) = (self.closing.ending.take()?, self.replay.received());
        // A peer that vanishes once it has everything has cost nothing.
        let has_everything = self.is_flushed() || (self.has_confirmed_owed() && !self.holds_copies());
        ending.orderly |= !self.is_open() && self.is_settled() && has_everything;
        ending.had_begun = self.credit.is_greeted() || received > 0;
        ending.retryable = !ending.had_begun && !self.holds_copies() && self.is_open();
        if self.closing.has_given_up {
            (ending.orderly, ending.reason) = (false, given_up(common).into());
        }
        if let Some(active) = self.paths.active().filter(|_| self.replay.is_ack_due()) {
            // The peer's close may wait for it.
            links.send_last(active, Frame::last_ack(received).encode().head());
        }
        let tried = links.forget(address);
        if self.paths.is_timing_out() && !tried.is_empty() && !ending.orderly {
            ending.reason = format!("{}; {tried}", ending.reason).into();
        }
        let has_unflushed_puts = self.accesses.has_unanswered() && !ending.orderly;
        self.close_paths(common, links);
        self.fail_everything(common);
        self.replay.discard(&mut common.logs);
        self.leave_regions(common);
        for exposure in common.retractions.drain(..) {
            links.retract(exposure);
        }
        self.set_deadline(common, None);
        common.inbox.budget.remove_peer(self.credit.share);

        if ending.orderly {
            weftline_trace::log_later!(DEBUG, "{}: channel ended: {}", self.title(), ending.reason);
        } else {
            weftline_trace::log_later!(
                WARN,
                "peer failed: {}: {} ({address:?})",
                self.title(),
                ending.reason
            );
        }
        Some(Past {
            ending,
            identity: self.identity.take(),
            counters: self.paths.counters(),
            traffic: self.traffic_by_link().collect(),
            protections: self.paths.protections().into(),
            received,
            epoch: self.epoch,
            has_unflushed_puts,
        })
    }

    /// The last channel's puts may have been lost, which the next flush must say.
    pub fn inherit_unflushed_puts(&mut self) {
        self.accesses.on_unanswered_end(Err(Fault::PeerFailed));
    }
}
