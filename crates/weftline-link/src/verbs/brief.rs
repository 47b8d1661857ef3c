//! The usual packet: one short frame, in clear, on a path that has nothing else to do.
//!
//! It needs no send buffer and waits in no queue. Whatever these steps turn away goes through `packets`, which
//! reads and writes the same bytes.

use zerocopy::IntoBytes;

use super::ib::sys::Completion;
use super::path::{Path, Stage, slot_of};
use super::wire::PacketHead;
use super::{Verbs, path_id};
use crate::{Head, PathId, Span, SpanMut, stream};

/// A packet's head, and a frame's prefix.
const HEADS_BYTES: usize = size_of::<PacketHead>() + 8;
/// As many as a message's head has.
const MOST_WORDS: usize = 2;
/// No adapter is asked to take more with a work request.
const MOST_BYTES: usize = 192;
pub const BRIEF_WORDS: usize = (HEADS_BYTES + MOST_BYTES) / 8 + MOST_WORDS;
/// One look in this many is left to a poll, which serves the other rails and links too.
const TURNS_PER_POLL: u32 = 256;

impl Path {
    #[inline(always)]
    fn is_plain(&self) -> bool {
        self.stage == Stage::Up && self.sealing.is_none()
    }
}

impl Verbs {
    /// Posts a frame that begins a burst, if it fits a work request. Returns whether it did.
    #[inline(always)]
    pub fn send_brief(&mut self, slot: usize, head: Head<'_>, payload: Span<'_>) -> bool {
        self.try_send_brief(slot, head, payload).is_some()
    }

    #[inline(always)]
    fn try_send_brief(&mut self, slot: usize, head: Head<'_>, payload: Span<'_>) -> Option<()> {
        let path = self.paths.get_mut(slot)?;
        // The last credit but one goes in a packet that says so.
        let is_free =
            path.is_plain() && !path.listed && path.sent_in != self.turn && path.credits.spendable() > 1;
        if !is_free || head.words.len() > MOST_WORDS || payload.len() > MOST_BYTES {
            return None;
        }
        let (rail, index) = (self.rails.get_mut(path.rail?)?, path.sender?);
        let start = HEADS_BYTES + 8 * head.words.len();
        let brief = rail.transmitter.brief(index, start + payload.len())?;
        let credits = match rail.receiver.lend(&mut path.credits, brief.pair()) {
            Ok(credits) => credits,
            Err(error) => {
                rail.fail_sender(index, error);
                return None;
            }
        };
        path.credits.spend();
        (path.sent_in, path.health.idle_pulses) = (self.turn, 0);
        let posted = brief.post(
            path.peer.queue.get(),
            &mut self.work,
            #[inline(always)]
            |words| {
                words[0] = (u64::from(path.peer.token.get()) | u64::from(credits) << 32).to_le();
                words[1] = stream::prefix(head, payload.len()).to_le();
                words[2..].iter_mut().zip(head.words).for_each(|(to, word)| *to = word.to_le());
                SpanMut::from(words.as_mut_bytes()).skip(start).copy_from(payload);
            },
        );
        if let Err(error) = posted {
            rail.fail_sender(index, error);
        }
        Some(())
    }

    /// See [`InPlaceLink::take_packet`](crate::InPlaceLink::take_packet).
    #[inline(always)]
    pub fn take_brief<T>(&mut self, take: impl FnOnce(PathId, Head<'_>, Span<'_>) -> Option<T>) -> Option<T> {
        self.turn = self.turn.wrapping_add(1);
        if !(self.news.is_empty() && self.unsettled.is_empty()) || self.turn.is_multiple_of(TURNS_PER_POLL) {
            return None;
        }
        let mut rail = self.rails.get_mut(self.busy_rail)?;
        if !rail.holds_packet() {
            if rail.polled == 0 || !self.await_brief(0) {
                return None;
            }
            rail = &mut self.rails[self.busy_rail];
        }
        let &Completion { wr_id, byte_len, qp_num, .. } = rail.held_packet();
        let taken = rail.receiver.take_at_once(
            wr_id,
            #[inline(always)]
            |words| {
                let word = |at: usize| u64::from_le(words[at]);
                let (token, prefix) = (word(0) as u32, word(1));
                let path = self.paths.get_mut(slot_of(token))?;
                let is_ours =
                    path.token == token && path.inbound == qp_num && path.rail == Some(self.busy_rail);
                let has_flags = word(0) >> 40 != 0;
                if !is_ours || has_flags || !path.is_plain() || !path.credits.has_many_lent() {
                    return None;
                }
                // All of the prefix but its code, if one frame with so many words fills the packet.
                let fills = |count: u64| {
                    prefix >> 16
                        == count | u64::from(byte_len).wrapping_sub(HEADS_BYTES as u64 + 8 * count) << 16
                };
                let payload = |count: usize| {
                    words.as_bytes().get(HEADS_BYTES + 8 * count..byte_len as usize).map(Span::from)
                };
                let (id, code) = (path_id(slot_of(token)), prefix as u16);
                let taken = if fills(1) {
                    take(id, Head { code, words: &[word(2)] }, payload(1)?)?
                } else if fills(2) {
                    take(id, Head { code, words: &[word(2), word(3)] }, payload(2)?)?
                } else {
                    return None;
                };
                path.credits.lent -= 1;
                path.credits.earn((word(0) >> 32) as u8);
                Some(taken)
            },
        )?;
        rail.polled = 0;
        Some(taken)
    }

    /// Polls up to `spins` more times, and returns whether the busy rail then holds a packet, with nothing before it.
    #[cold]
    pub fn await_brief(&mut self, spins: u32) -> bool {
        let mut spins = 0..spins;
        while let Some(rail) = self.rails.get_mut(self.busy_rail)
            && self.unsettled.is_empty()
            && rail.receiver.arrivals.is_empty()
        {
            if rail.holds_packet() {
                return true;
            } else if !rail.take_in(&mut self.work) && spins.next().is_none() {
                break;
            } else if !(rail.finished.is_empty() && rail.broken.is_empty()) {
                self.apply_outcomes(self.busy_rail);
                break;
            }
        }
        false
    }
}
