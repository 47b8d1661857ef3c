//! Cuts a path's stream of frames into numbered packets, and hands those to the provider.
//!
//! The first frame after a flush leaves at once. Those behind it share packets until the next flush.

use std::io;

use zerocopy::IntoBytes;

use super::Ofi;
use super::path::{Path, Stage};
use super::rail::{Rail, Request};
use super::wire::{NOTICES, Notice, PacketHead, TRAILER, URGENT, WINDOW};
use crate::cipher::TAG_BYTES;
use crate::stream::{self, BULK_CODE};
use crate::{Chunk, Head, MAX_HEAD_WORDS, Span};

const HEAD_BYTES: usize = size_of::<PacketHead>();
/// Bulk is taken this many packets at a time.
const BULK_PACKETS: u32 = 16;

/// A path that has met its peer, with what it sends through.
pub struct Lane<'a> {
    pub path: &'a mut Path,
    pub rail: &'a mut Rail,
    address: u64,
    peer_token: u64,
    packet_bytes: usize,
}

impl Lane<'_> {
    /// How many more packets may be started.
    #[inline]
    fn room(&self) -> u32 {
        let outgoing = &self.path.outgoing;
        if outgoing.spill.is_empty() { WINDOW - outgoing.unacknowledged() } else { 0 }
    }

    #[inline]
    fn take_buffer(&mut self) -> Option<u32> {
        let buffer = self.rail.take_buffer(self.path.outgoing.buffers)?;
        self.path.outgoing.buffers += 1;
        Some(buffer)
    }

    /// The packet that is being filled, if there is one or one may be started.
    #[inline]
    pub fn open(&mut self) -> Option<(u32, usize)> {
        if self.path.outgoing.open.is_none() && self.path.outgoing.unacknowledged() < WINDOW {
            self.path.outgoing.open = Some((self.take_buffer()?, HEAD_BYTES));
        }
        self.path.outgoing.open
    }

    /// Puts as much of `bytes` into packets as they take, and returns the rest.
    #[inline]
    fn fill<'b>(&mut self, mut bytes: Span<'b>) -> Span<'b> {
        while !bytes.is_empty()
            && let Some((buffer, len)) = self.open()
        {
            let copied = self.rail.buffer(buffer).take(self.packet_bytes).skip(len).copy_from(bytes);
            (self.path.outgoing.open, bytes) = (Some((buffer, len + copied)), bytes.skip(copied));
            if len + copied == self.packet_bytes {
                self.seal();
            }
        }
        bytes
    }

    #[inline]
    fn append(&mut self, bytes: Span<'_>) {
        let rest = if self.path.outgoing.spill.is_empty() { self.fill(bytes) } else { bytes };
        if !rest.is_empty() {
            rest.append_to(&mut self.path.outgoing.spill);
        }
    }

    #[inline]
    fn append_head(&mut self, head: Head<'_>, payload_len: usize) {
        let mut words = [stream::prefix(head, payload_len).to_le(); 1 + MAX_HEAD_WORDS];
        words[1..].iter_mut().zip(head.words).for_each(|(to, word)| *to = word.to_le());
        self.append(words[..=head.words.len()].as_bytes().into());
    }

    #[inline]
    fn head(&mut self, flags: u8) -> PacketHead {
        let Path { incoming, outgoing, .. } = &mut *self.path;
        (incoming.told, incoming.must_answer) = (incoming.next, false);
        let flags = flags | if std::mem::take(&mut outgoing.is_urgent) { URGENT } else { 0 };
        PacketHead {
            token: self.peer_token.into(),
            number: outgoing.next.into(),
            acknowledged: incoming.next.into(),
            flags,
        }
    }

    /// Queues the open packet, if there is one.
    #[inline]
    fn seal(&mut self) {
        let Some((buffer, mut len)) = self.path.outgoing.open.take() else { return };
        let (has_room, notices) =
            (len + size_of::<Notice>() <= self.packet_bytes, &mut self.path.outgoing.notices);
        let trailer = (has_room && notices.len() == 1 && self.path.sealing.is_none())
            .then(|| notices.pop_front())
            .flatten();
        let head = self.head(if trailer.is_some() { TRAILER } else { 0 });
        let bytes = self.rail.buffer(buffer);
        len += trailer.map_or(0, |notice| bytes.skip(len).copy_from(notice.as_bytes().into()));
        bytes.copy_from(head.as_bytes().into());
        if let Some(sealing) = &mut self.path.sealing {
            let tag = sealing.sending.next().seal_in_place(head.as_bytes(), bytes.take(len).skip(HEAD_BYTES));
            len += bytes.skip(len).copy_from(tag[..].into());
        }
        self.path.outgoing.next = self.path.outgoing.next.wrapping_add(1);
        self.path.outgoing.requests.push_back(Request::Send { buffer, len });
    }

    /// Queues a packet with no number. Returns whether there was a buffer for it.
    fn seal_notices(&mut self) -> bool {
        let Some(buffer) = self.take_buffer() else { return false };
        let head = self.head(NOTICES);
        let (bytes, notices) = (self.rail.buffer(buffer), &mut self.path.outgoing.notices);
        let mut len = bytes.copy_from(head.as_bytes().into());
        for notice in notices.drain(..notices.len().min((self.packet_bytes - len) / size_of::<Notice>())) {
            len += bytes.skip(len).copy_from(notice.as_bytes().into());
        }
        self.path.outgoing.requests.push_back(Request::Send { buffer, len });
        true
    }

    #[inline]
    fn post(&mut self) -> io::Result<()> {
        let Path { outgoing, token, .. } = &mut *self.path;
        while let Some(&request) = outgoing.requests.front() {
            // SAFETY: the engine keeps a fetch's memory until it hears of the end, or `close_path` has dropped the rail.
            let Some(completes) = unsafe { self.rail.post(*token, self.address, request) }? else { break };
            outgoing.requests.pop_front();
            if let (Request::Send { buffer, .. }, false) = (request, completes) {
                outgoing.buffers -= 1;
                self.rail.return_buffer(buffer);
            }
        }
        Ok(())
    }

    /// Sends all that it can. Returns whether that was all there is.
    #[inline]
    fn settle(&mut self) -> io::Result<bool> {
        // The end of a fetch should be there no later than the frame that lets its memory go.
        if self.path.outgoing.notices.len() == 1 {
            self.seal();
        }
        while !self.path.outgoing.notices.is_empty() && self.seal_notices() {}
        if !self.path.outgoing.spill.is_empty() {
            let spill = std::mem::take(&mut self.path.outgoing.spill);
            self.path.outgoing.spill = self.fill(spill[..].into()).to_vec();
        }
        self.seal();
        let has_answered =
            !(self.path.incoming.owes_answer() || self.path.outgoing.is_urgent) || self.seal_notices();
        self.post()?;
        let outgoing = &self.path.outgoing;
        Ok(has_answered
            && outgoing.requests.is_empty()
            && outgoing.spill.is_empty()
            && outgoing.notices.is_empty())
    }
}

impl Ofi {
    #[inline]
    pub(super) fn lane(&mut self, slot: usize) -> Option<Lane<'_>> {
        let path =
            self.paths.get_mut(slot).filter(|path| !matches!(path.stage, Stage::Failed | Stage::Down))?;
        let peer = path.peer.as_ref()?;
        let (address, peer_token) = (peer.address, peer.token);
        let packet_bytes = peer.packet_bytes - if path.sealing.is_some() { TAG_BYTES } else { 0 };
        Some(Lane { rail: self.rails[path.rail].as_mut()?, path, address, peer_token, packet_bytes })
    }

    /// Has the next flush look at a path. Returns whether it would have anyway.
    #[inline]
    pub(super) fn list(&mut self, slot: usize) -> bool {
        let was_listed = std::mem::replace(&mut self.paths[slot].listed, true);
        if !was_listed {
            self.unsettled.push(slot);
        }
        self.is_stirred = true;
        was_listed
    }

    /// How many packets a path that is up may start, after a flush if that is what it takes.
    #[inline]
    fn room(&mut self, slot: usize) -> u32 {
        let room = |link: &mut Self| {
            link.lane(slot).filter(|lane| lane.path.stage == Stage::Up).map_or(0, |lane| lane.room())
        };
        match room(self) {
            0 => {
                self.flush_all();
                room(self)
            }
            room => room,
        }
    }

    #[inline]
    pub(super) fn send_frame(&mut self, slot: usize, head: Head<'_>, payload: Span<'_>, more: bool) -> bool {
        if self.room(slot) == 0 {
            return false;
        }
        let in_burst = self.list(slot);
        let Some(mut lane) = self.lane(slot) else { return false };
        lane.append_head(head, payload.len());
        lane.append(payload);
        let outcome = if more || in_burst { lane.post() } else { lane.settle().map(drop) };
        self.check(slot, outcome);
        true
    }

    pub(super) fn room_for_bulk(&mut self, slot: usize) -> usize {
        let packets = self.room(slot).min(BULK_PACKETS) as usize;
        self.lane(slot).map_or(0, |lane| packets * lane.packet_bytes)
    }

    pub(super) fn send_chunk(&mut self, slot: usize, chunk: Chunk, parts: &[Span<'_>], more: bool) {
        let Some(mut lane) = self.lane(slot) else { return };
        let head = Head { code: BULK_CODE, words: &[chunk.transfer, chunk.offset] };
        lane.append_head(head, parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| lane.append(*part));
        let outcome = if more { lane.post() } else { lane.settle().map(drop) };
        self.list(slot);
        self.check(slot, outcome);
    }

    #[inline]
    pub(super) fn flush_all(&mut self) {
        for place in (0..self.unsettled.len()).rev() {
            let slot = self.unsettled[place];
            let outcome = self.lane(slot).map_or(Ok(true), |mut lane| lane.settle());
            if !matches!(outcome, Ok(false)) {
                self.paths[slot].listed = false;
                self.unsettled.swap_remove(place);
            }
            self.check(slot, outcome.map(drop));
        }
        if self.sleep.is_some() {
            self.shorten_sleep();
        }
    }
}
