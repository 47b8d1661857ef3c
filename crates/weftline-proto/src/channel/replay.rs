//! Numbering, acknowledging and replaying frames.
//!
//! Frames are numbered by their place. They travel on one path at a time, the *active path*, and stay in
//! the log until acknowledged, so that another path can take over.

use std::time::{Duration, Instant};

use weftline_link::{Head, InPlaceLink, Link, LinkId, PathId, Span};

use super::{Channel, Phase, Violation};
use crate::common::Common;
use crate::frame::Frame;
use crate::limits::{BACKLOG_BYTES, MAX_ANSWER_BYTES};
use crate::log::{Log, LogPool};

/// An acknowledgement joins an outgoing frame once this much is owed, and goes alone at eight times it.
const ACK_BYTES: usize = 32 << 10;
/// What a frame adds to that beyond its payload.
const ACK_BYTES_PER_FRAME: usize = 32;
/// New operations wait once this much is unacknowledged.
const MAX_KEPT_BYTES: usize = 4 << 20;
/// An acknowledgement waits this long for a frame to travel with.
const ACK_DELAY: Duration = Duration::from_millis(20);

#[derive(Debug, Default)]
pub(super) struct Replay {
    /// Every frame that the active path has not taken, or that may have to be sent again.
    log: Log,
    /// The active path loses nothing, so it is never replaced and the log keeps nothing that it has taken.
    needs_no_replay: bool,
    /// The number of its next frame, until the active path has been told that. No frame goes before.
    resume: Option<u64>,
    /// The peer has received every frame below this. It never passes the log's next number.
    acknowledged: u64,
    /// The frames below this hold all that our user has been told is complete.
    owed: u64,
    /// How much bulk the active path has taken behind those.
    bulk_behind: usize,
    /// The number of the next frame expected, until `is_unnumbered`.
    received: u64,
    /// The path that [leads](crate::common::PathState::leading_peer), or that last did.
    leader: Option<PathId>,
    /// The peer's frames come on a path that needs no replay from now on, and are not counted.
    is_unnumbered: bool,
    /// The next pump sends an acknowledgement.
    ack_due: bool,
    /// Roughly how many bytes the peer keeps for lack of an acknowledgement.
    ack_owed: usize,
    /// The first tick that found `ack_owed` above zero.
    ack_owed_since: Option<Instant>,
}

impl Replay {
    pub fn needs_no_replay(&self) -> bool {
        self.needs_no_replay
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn next_number(&self) -> u64 {
        self.log.next_number()
    }

    pub fn keeps_frames(&self) -> bool {
        self.log.kept_bytes() > 0
    }

    /// The last frame is of an operation that has completed.
    #[inline(always)]
    pub fn owe(&mut self) {
        (self.owed, self.bulk_behind) = (self.log.next_number(), 0);
    }

    pub fn count_bulk(&mut self, len: usize) {
        self.bulk_behind += len;
    }

    /// The number of the oldest frame that the peer has yet to acknowledge.
    pub fn oldest_awaited(&self) -> Option<u64> {
        (!self.needs_no_replay && self.acknowledged < self.log.next_number()).then_some(self.acknowledged)
    }

    pub fn is_ack_due(&self) -> bool {
        self.ack_due
    }

    /// Whether the peer may say that a path's next frame has this number.
    pub fn may_resume_at(&self, next: u64) -> bool {
        next <= self.received || self.is_unnumbered
    }

    /// Starts again from the oldest frame kept, for a new active path. Returns how many bytes go twice.
    pub fn restart(&mut self, needs_no_replay: bool) -> usize {
        let unsent = self.log.unsent_bytes();
        (self.resume, self.needs_no_replay) = (Some(self.log.rewind()), needs_no_replay);
        // The last acknowledgement may have died with the old path.
        (self.ack_due, self.bulk_behind) = (true, 0);
        self.log.unsent_bytes().saturating_sub(unsent)
    }

    /// Drops the frames of a channel that has ended.
    pub fn discard(&mut self, pool: &mut LogPool) {
        std::mem::take(&mut self.log).discard(pool);
    }
}

/// Out of line, since only a path that the user trusts is both an adapter's and in need of no replay.
#[inline(never)]
fn send_unlogged(links: &mut impl InPlaceLink, path: PathId, head: Head<'_>, payload: Span<'_>) -> bool {
    links.send_packet(path, (head, payload), None)
}

impl Channel {
    /// The active path, if it has taken every frame so far.
    pub(super) fn ready_path(&self) -> Option<PathId> {
        self.paths.active().filter(|_| self.replay.resume.is_none() && self.replay.log.unsent_bytes() == 0)
    }

    /// Whether a new operation may add frames.
    pub(super) fn takes_frames(&self) -> bool {
        self.credit.is_greeted()
            && self.paths.active().is_some()
            && self.replay.log.unsent_bytes() < BACKLOG_BYTES
            && self.replay.log.kept_bytes() < MAX_KEPT_BYTES
    }

    /// Logs a frame for the next pump.
    pub(super) fn queue(&mut self, common: &mut Common, frame: Frame, payload: Span<'_>) {
        self.queue_head(common, frame.encode().head(), payload);
    }

    fn queue_head(&mut self, common: &mut Common, head: Head<'_>, payload: Span<'_>) {
        self.inline_limit = 0;
        self.mark(common);
        if self.replay.log.kept_bytes() > MAX_ANSWER_BYTES {
            return self.close(common, "it keeps asking, and reads no answers".into(), false);
        }
        self.replay.log.push_unsent(&mut common.logs, head, payload);
    }

    /// Sends a frame now if the active path takes it, and otherwise at a later pump.
    pub(super) fn emit(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        frame: Frame,
        payload: Span<'_>,
        more: bool,
    ) {
        let encoded = frame.encode();
        let Some(active) = self.ready_path() else { return self.queue_head(common, encoded.head(), payload) };
        if self.replay.ack_owed >= ACK_BYTES {
            self.acknowledge(common, links);
        }
        if !self.write(common, links, active, (encoded.head(), payload), more) {
            self.queue_head(common, encoded.head(), payload);
        }
    }

    /// Gives a frame to the active path, which has taken all before it. Returns whether it had room.
    #[inline(always)]
    pub fn write(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        active: PathId,
        (head, payload): (Head<'_>, Span<'_>),
        more: bool,
    ) -> bool {
        let sent = links.send(active, head, payload, more);
        if sent && !self.replay.needs_no_replay {
            // After the send, so that the copy overlaps the frame's time on the wire.
            self.replay.log.push_sent(&mut common.logs, head, payload);
        }
        sent
    }

    /// The same for a whole message that is [alone in a packet](InPlaceLink::send_packet), whose send is then complete.
    /// It takes the path for short messages. The log does not grow, so its limit needs no check.
    #[inline(always)]
    pub fn write_packet(&mut self, links: &mut impl InPlaceLink, frame: (Head<'_>, Span<'_>)) -> bool {
        let replay = &mut self.replay;
        let sent = replay.ack_owed < ACK_BYTES
            && if replay.needs_no_replay {
                std::hint::cold_path();
                frame.0.copied(|head| send_unlogged(links, self.inline_path, head, frame.1))
            } else {
                replay.log.push_packet(links, self.inline_path, frame)
            };
        if sent {
            replay.owe();
            self.count_short(LinkId::RDMA, frame.1.len());
        }
        sent
    }

    /// The same out of line, for a caller that has few registers to spare.
    #[inline(never)]
    pub fn write_packet_apart<const WORDS: usize>(
        &mut self,
        links: &mut impl InPlaceLink,
        (code, words): (u16, [u64; WORDS]),
        payload: Span<'_>,
    ) -> bool {
        self.write_packet(links, (Head { code, words: &words }, payload))
    }

    /// Has `take` make something of a frame from such a packet, if that is new and calls for no acknowledgement.
    #[inline(always)]
    pub fn take_packet<T>(
        &mut self,
        common: &mut Common,
        (path, len): (PathId, usize),
        take: impl FnOnce(&mut Self, &mut Common) -> Option<T>,
    ) -> Option<T> {
        let (state, owed) =
            (common.paths.get(path.index())?, self.replay.ack_owed + len + ACK_BYTES_PER_FRAME);
        if state.leading_peer != Some(self.peer) || owed >= 8 * ACK_BYTES {
            std::hint::cold_path();
            state.unnumbered_peer.filter(|&peer| peer == self.peer)?;
        }
        let taken = take(self, common)?;
        if !self.replay.is_unnumbered {
            (self.replay.received, self.replay.ack_owed) = (self.replay.received + 1, owed);
            self.start_timers(common);
        }
        Some(taken)
    }

    /// That was a message, whose send has completed.
    #[inline(always)]
    pub fn owe_last_frame(&mut self) {
        self.replay.owe();
    }

    /// Whether a frame may be written with no acknowledgement to send first, or to wait for.
    #[inline(always)]
    pub fn may_log_more(&self) -> bool {
        self.replay.needs_no_replay
            || (self.replay.ack_owed < ACK_BYTES && self.replay.log.kept_bytes() < MAX_KEPT_BYTES)
    }

    /// Counts a numbered frame. Returns whether it has not come before.
    #[inline]
    pub fn count_frame(&mut self, common: &mut Common, path: PathId, payload_len: usize) -> bool {
        // What still comes on other paths is sent again on the unnumbered one.
        if self.replay.is_unnumbered {
            return false;
        }
        let state = common.paths[path.index()];
        let is_new = state.leading_peer.is_some() || self.catch_up(common, path);
        self.replay.received += u64::from(is_new);
        if !state.needs_no_replay {
            self.owe_ack(common, payload_len);
        }
        is_new
    }

    /// Counts a frame on a path that does not lead. Returns whether it is new, which gives that path the lead.
    #[cold]
    fn catch_up(&mut self, common: &mut Common, path: PathId) -> bool {
        let (received, peer) = (self.replay.received, Some(self.peer));
        common.paths[path.index()].next += 1;
        if common.paths[path.index()].next <= received {
            return false;
        }
        let last = self.replay.leader.replace(path).map(|last| &mut common.paths[last.index()]);
        if let Some(last) = last.filter(|last| last.leading_peer == peer) {
            (last.leading_peer, last.next) = (None, received);
        }
        let state = &mut common.paths[path.index()];
        self.replay.is_unnumbered = state.needs_no_replay;
        *if state.needs_no_replay { &mut state.unnumbered_peer } else { &mut state.leading_peer } = peer;
        true
    }

    /// Notes a numbered frame from a path that may die.
    fn owe_ack(&mut self, common: &mut Common, payload_len: usize) {
        self.replay.ack_owed += payload_len + ACK_BYTES_PER_FRAME;
        self.start_timers(common);
        if self.replay.ack_owed >= 8 * ACK_BYTES {
            self.ack_soon(common);
        }
    }

    #[cold]
    pub(super) fn ack_soon(&mut self, common: &mut Common) {
        self.replay.ack_due = true;
        self.mark(common);
    }

    /// Has an acknowledgement go alone once it has waited long enough. Returns when that is.
    pub(super) fn check_ack_delay(&mut self, common: &mut Common, now: Instant) -> Option<Instant> {
        if self.replay.ack_owed == 0 || self.replay.ack_due {
            return None;
        }
        let due = *self.replay.ack_owed_since.get_or_insert(now) + ACK_DELAY;
        if due <= now {
            self.ack_soon(common);
        }
        Some(due)
    }

    pub(super) fn acknowledge(&mut self, common: &Common, links: &mut impl Link) {
        let window = common.inbox.budget.window(self.credit.share).saturating_sub(self.staged_bytes());
        let eager_limit = self.credit.limit_for(window);
        let notifications = self.accesses.notifications_taken();
        let ack = Frame::Ack { received: self.replay.received, eager_limit, notifications }.encode();
        if self.paths.active().is_some_and(|active| links.send(active, ack.head(), Span::EMPTY, true)) {
            self.credit.note_grant(eager_limit);
            (self.replay.ack_due, self.replay.ack_owed, self.replay.ack_owed_since) = (false, 0, None);
        }
    }

    pub(super) fn on_ack(
        &mut self,
        common: &mut Common,
        received: u64,
        eager_limit: u64,
        notifications: u64,
    ) -> Result<(), Violation> {
        if !self.replay.needs_no_replay {
            if received > self.replay.log.next_number() {
                return Err(Violation("acknowledged frames that were never sent"));
            }
            self.replay.acknowledged = self.replay.acknowledged.max(received);
            self.replay.log.release(&mut common.logs, self.replay.acknowledged);
        }
        self.accesses.on_notifications_taken(notifications);
        if self.credit.on_grant(eager_limit) {
            common.note_news();
        }
        self.mark(common);
        Ok(())
    }

    /// Gives the active path what it will take of the log. Returns whether it took anything.
    pub(super) fn send_log(&mut self, common: &mut Common, links: &mut impl Link) -> bool {
        let Some(active) = self.paths.active() else { return false };
        if let Some(next) = self.replay.resume
            && links.send(active, Frame::Resume { next }.encode().head(), Span::EMPTY, true)
        {
            self.replay.resume = None;
        }
        let sent = self.replay.resume.is_none()
            && self.replay.log.send_with(|head, payload| links.send(active, head, payload, true));
        if sent {
            self.replay.log.release(
                &mut common.logs,
                if self.replay.needs_no_replay { u64::MAX } else { self.replay.acknowledged },
            );
        }
        sent
    }

    /// Whether the peer, or at least its host, has every frame of the operations that have completed. A process that
    /// is stopped acknowledges nothing, but reads what its kernel holds when it goes on.
    pub(super) fn has_delivered_owed(&self, links: &mut impl Link) -> bool {
        let Replay { log, owed, bulk_behind, needs_no_replay, .. } = &self.replay;
        let mut has_left_host =
            |path| links.pace(path).is_some_and(|pace| pace.backlog_bytes <= *bulk_behind);
        self.has_confirmed_owed()
            || (*owed <= log.first_unsent()
                && (*needs_no_replay || self.paths.active().is_some_and(&mut has_left_host)))
    }

    /// Whether the peer has confirmed every frame of the operations that have completed. Our answers to it may be left.
    pub(super) fn has_confirmed_owed(&self) -> bool {
        self.replay.owed <= self.replay.acknowledged
    }

    /// Whether every frame so far will reach the peer even if this process ends now.
    pub fn is_flushed(&self) -> bool {
        self.replay.log.kept_bytes() == 0
            || (!self.replay.needs_no_replay
                && matches!(self.phase, Phase::SaidBye(bye) if self.replay.acknowledged >= bye))
    }
}
