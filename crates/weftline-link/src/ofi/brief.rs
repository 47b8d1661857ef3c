//! The usual packet: one short frame, in clear, on a path that has nothing else to do.
//!
//! It takes no send buffer, and is shown to a receive where it has come. Whatever these steps turn away goes through
//! `send` and `receive`, which write and read the same bytes.

use zerocopy::{FromBytes, IntoBytes};

use super::fi::{Local, Posted};
use super::path::{Path, Stage, slot_of};
use super::wire::{PacketHead, WINDOW};
use super::{Ofi, path_id};
use crate::stream::BULK_CODE;
use crate::{Head, PathId, Span, packet};

const HEAD_BYTES: usize = size_of::<PacketHead>();
const MOST_BYTES: usize = 256;
/// What goes before a packet where it is built.
const LEAD_BYTES: usize = 24 - HEAD_BYTES;
pub const SCRATCH_WORDS: usize = (LEAD_BYTES + MOST_BYTES).div_ceil(8);
/// After so many packets the next is left to a poll, which serves the other rails and links too.
const PACKETS_PER_POLL: u32 = 256;

/// A frame that is alone in the oldest arrival.
pub struct Brief<'a> {
    pub path: PathId,
    code: u16,
    words: [u64; 2],
    count: usize,
    pub payload: Span<'a>,
}

impl Brief<'_> {
    #[inline(always)]
    pub fn head(&self) -> Head<'_> {
        Head { code: self.code, words: &self.words[..self.count] }
    }
}

impl Path {
    #[inline]
    fn is_plain(&self) -> bool {
        self.stage == Stage::Up && self.sealing.is_none()
    }
}

impl Ofi {
    /// Sends a frame that begins a burst, if the provider copies it at once.
    #[inline]
    pub(super) fn send_brief(&mut self, slot: usize, head: Head<'_>, payload: Span<'_>) -> Option<()> {
        // A path that has anything to send is listed.
        let path = self.paths.get_mut(slot).filter(|path| path.is_plain() && !path.listed)?;
        let (peer, port) = (path.peer.as_ref()?, &self.rails[path.rail].as_ref()?.port);
        let len = HEAD_BYTES + 8 + 8 * head.words.len() + payload.len();
        if len > MOST_BYTES.min(port.inject_bytes) || path.outgoing.unacknowledged() == WINDOW {
            return None;
        }
        let (number, acknowledged) = (path.outgoing.next.into(), path.incoming.next.into());
        let packet_head = PacketHead { token: peer.token.into(), number, acknowledged, flags: 0 };
        // The head ends where a word does, so that the frame is written in whole words.
        let mut words = [0_u64; 3];
        words.as_mut_bytes()[LEAD_BYTES..].copy_from_slice(packet_head.as_bytes());
        self.scratch.clear();
        self.scratch.extend_from_slice(&words[..2]);
        packet::append(&mut self.scratch, words[2], head, payload)?;
        let from =
            Local { start: self.scratch.as_ptr().expose_provenance() + LEAD_BYTES, len, descriptor: 0 };
        // SAFETY: a rail's port has not halted, and with no context the bytes are copied at once.
        unsafe { port.send(from, peer.address, None) }.ok().filter(|posted| *posted == Posted::Yes)?;
        (path.outgoing.next, path.incoming.told) = (path.outgoing.next.wrapping_add(1), path.incoming.next);
        self.list(slot);
        Some(())
    }

    /// Whether nothing is to be done before the busy rail's next packet is delivered.
    #[inline]
    fn is_quiet(&self) -> bool {
        self.news.is_empty()
            && self.unsettled.is_empty()
            && self.ahead.is_none()
            && self.taken_since_poll < PACKETS_PER_POLL
    }

    /// Polls the busy rail once, and up to `spins` more times. Returns whether it then has an arrival, with nothing before that.
    #[inline(never)]
    pub fn await_brief(&mut self, spins: u32) -> bool {
        if !self.unsettled.is_empty() {
            self.flush_all();
        }
        let mut polls = 0..=spins;
        while let Some(rail) = self.rails[self.busy_rail].as_ref().filter(|_| self.is_quiet()) {
            if !rail.arrivals.is_empty() {
                return true;
            } else if polls.next().is_none() {
                break;
            }
            self.gather(self.busy_rail);
        }
        false
    }

    /// The next frame, if it is brief. [Taking it](Self::take_brief) is a step apart.
    #[inline(never)]
    pub fn next_brief(&mut self) -> Option<Brief<'_>> {
        let rail = self.await_brief(0).then(|| self.rails[self.busy_rail].as_mut())??;
        let &(buffer, len) = rail.arrivals.front()?;
        let (head, frame) = PacketHead::read_from_prefix(rail.received(buffer, len)).ok()?;
        let (token, slot) = (head.token.get(), slot_of(head.token.get()));
        let path = self.paths.get(slot).filter(|path| (path.token, path.rail) == (token, self.busy_rail))?;
        if !path.is_plain() || !path.incoming.is_between_frames() || head.number != path.incoming.next {
            return None;
        }
        let (prefix, rest) = u64::read_from_prefix(frame).ok()?;
        let (code, count) = (prefix as u16, usize::from((prefix >> 16) as u16));
        let (words, payload) = match count {
            1 => u64::read_from_prefix(rest).ok().map(|(word, payload)| ([word, 0], payload))?,
            2 => <[u64; 2]>::read_from_prefix(rest).ok()?,
            _ => return None,
        };
        let fills = code != BULK_CODE && prefix >> 32 == payload.len() as u64 && len <= MOST_BYTES;
        fills.then(|| Brief { path: path_id(slot), code, words, count, payload: payload.into() })
    }

    /// Drops the frame that has just been [shown](Self::next_brief).
    #[inline(never)]
    pub fn take_brief(&mut self, path: PathId) {
        let rail = self.rails[self.busy_rail].as_mut().expect("it has a frame");
        let (buffer, _) = rail.arrivals.pop_front().expect("it has a frame");
        rail.return_buffer(buffer);
        let incoming = &mut self.paths[path.slot()].incoming;
        incoming.next = incoming.next.wrapping_add(1);
        (self.is_stirred, self.taken_since_poll) = (true, self.taken_since_poll + 1);
        if incoming.owes_answer() {
            self.list(path.slot());
            self.flush_all();
        }
    }
}
