//! Packets: frames are gathered into them, and delivered out of them.
//!
//! The first frame after a flush leaves at once. Those behind it share packets until the next flush.

use zerocopy::{FromBytes, IntoBytes};

use super::exposures::TABLE_WORDS;
use super::path::{OpenPacket, Path, Stage, slot_of};
use super::rail::Rail;
use super::sizes::BUFFER_BYTES;
use super::transmit::{Ends, Request};
use super::wire::{NOTICES, Notice, PacketHead, RETRACTED, STARVED, message, method};
use super::{Rdma, Work, path_id, system::sys};
use crate::cipher::TAG_BYTES;
use crate::records::Rejected;
use crate::stream::{self, BULK_CODE, Decoder};
use crate::{Chunk, Flow, Head, MAX_PAYLOAD, PathEvent, PathId, Sink, Span, SpanMut};

const HEAD_BYTES: usize = size_of::<PacketHead>();
/// In a burst, this many full packets go behind one doorbell.
const CHAIN: usize = 4;
/// Further regions of one peer are accessed with frames.
const MAX_REGIONS: usize = 1 << 16;

/// A path that is connected, with what it sends through.
pub struct Lane<'a> {
    pub path: &'a mut Path,
    pub rail: &'a mut Rail,
    pub sender: usize,
    pub work: &'a mut Work,
}

impl Lane<'_> {
    /// The next `len` bytes of a packet of this kind.
    #[inline]
    fn reserve(&mut self, len: usize, flags: u8) -> Option<SpanMut<'_>> {
        if self.path.open.is_none_or(|open| open.len + len > BUFFER_BYTES - TAG_BYTES || open.flags != flags)
        {
            self.seal();
            if self.path.credits.spendable() == 0 {
                return None;
            }
            self.start(flags)?;
        }
        let open = self.path.open.as_mut()?;
        open.len += len;
        self.rail.transmitter.buffer(open.buffer).get(open.len - len, len)
    }

    #[inline]
    fn start(&mut self, flags: u8) -> Option<()> {
        self.path.open =
            Some(OpenPacket { buffer: self.rail.transmitter.take_buffer()?, len: HEAD_BYTES, flags });
        self.path.credits.spend(1);
        Some(())
    }

    /// Writes a frame's head, and returns the room for its payload.
    #[inline]
    fn reserve_frame(&mut self, head: Head<'_>, payload_len: usize) -> Option<SpanMut<'_>> {
        if !self.path.notices.is_empty() && !self.write_notices() {
            return None;
        }
        let mut room = self.reserve(8 + 8 * head.words.len() + payload_len, 0)?;
        for word in [stream::prefix(head, payload_len)].iter().chain(head.words) {
            room = room.skip(room.copy_from(word.to_le_bytes()[..].into()));
        }
        Some(room)
    }

    /// Returns whether all have been written.
    fn write_notices(&mut self) -> bool {
        while let Some(&notice) = self.path.notices.front() {
            let Some(room) = self.reserve(size_of::<Notice>(), NOTICES) else { return false };
            room.copy_from(notice.as_bytes().into());
            self.path.notices.pop_front();
        }
        true
    }

    /// Queues the open packet, if there is one.
    #[inline]
    pub fn seal(&mut self) {
        let Some(OpenPacket { buffer, len, flags }) = self.path.open.take() else { return };
        let credits = self.lend();
        let flags = flags | if self.path.credits.spendable() == 0 { STARVED } else { 0 };
        let transmitter = &mut self.rail.transmitter;
        let head = PacketHead { token: self.path.peer.token, credits, flags, reserved: [0; 2] };
        let mut bytes = transmitter.buffer(buffer).take(len);
        bytes.copy_from(head.as_bytes().into());
        if let Some(sealing) = &mut self.path.sealing {
            let tag = sealing.sending.next().seal_in_place(head.as_bytes(), bytes.skip(HEAD_BYTES));
            bytes = transmitter.buffer(buffer).take(len + TAG_BYTES);
            bytes.skip(len).copy_from(tag[..].into());
        }
        let (queue, ends) = (self.path.peer.queue.get(), Ends::Buffer(buffer));
        let packet = Request { queue, ends, ..transmitter.request(sys::WR_SEND, bytes) };
        let packets = &mut transmitter.senders[self.sender].packets;
        packets.push_back(packet);
        if packets.len() >= CHAIN {
            self.post();
        }
    }

    /// Posts the receives that the peer is owed, and returns their credits.
    #[inline]
    pub fn lend(&mut self) -> u8 {
        let pair = &self.rail.transmitter.senders[self.sender].pair;
        self.rail.receiver.lend(&mut self.path.credits, pair).unwrap_or_else(|error| {
            self.rail.broken.push((Some(self.sender), error.to_string()));
            0
        })
    }

    #[inline]
    pub fn post(&mut self) {
        if !self.rail.transmitter.senders[self.sender].is_idle() {
            self.rail.post(self.sender, self.work);
        }
    }

    /// Queues a packet that only grants credits, if a buffer is free. None may be open, and a credit must be held.
    #[inline]
    pub fn send_credits(&mut self) {
        if self.start(0).is_some() {
            self.seal();
        }
    }

    /// Sends all that it can. Returns whether that was all there is.
    #[inline]
    fn settle(&mut self) -> bool {
        let told_all = self.path.notices.is_empty() || self.write_notices();
        self.seal();
        if self.path.credits.must_grant() {
            self.send_credits();
        }
        self.post();
        told_all && !self.path.credits.must_grant()
    }
}

impl Rdma {
    #[inline]
    pub(super) fn lane(&mut self, slot: usize) -> Option<Lane<'_>> {
        let path = self.paths.get_mut(slot)?;
        Some(Lane { rail: &mut self.rails[path.rail?], sender: path.sender?, path, work: &mut self.work })
    }

    /// The lane of a path that is up, which the next flush will look at. Also whether it would have anyway.
    #[inline]
    pub(super) fn sending_lane(&mut self, slot: usize) -> Option<(Lane<'_>, bool)> {
        let path = self.paths.get_mut(slot).filter(|path| path.stage == Stage::Up)?;
        let was_listed = std::mem::replace(&mut path.listed, true);
        if !was_listed {
            self.unsettled.push(slot);
        }
        Some((self.lane(slot)?, was_listed))
    }

    #[inline]
    pub(super) fn send_frame(&mut self, slot: usize, head: Head<'_>, payload: Span<'_>, more: bool) -> bool {
        let turn = self.turn;
        let Some((mut lane, _)) = self.sending_lane(slot) else { return false };
        let Some(room) = lane.reserve_frame(head, payload.len()) else {
            // Other paths' open packets may hold the buffers, and only a posted one wakes anybody.
            self.flush_all();
            let Some((mut lane, _)) = self.sending_lane(slot) else { return false };
            return lane.reserve_frame(head, payload.len()).map(|room| room.copy_from(payload)).is_some();
        };
        room.copy_from(payload);
        if !more && std::mem::replace(&mut lane.path.sent_in, turn) != turn {
            self.flush_last(slot);
        }
        true
    }

    pub(super) fn room_for_bulk(&mut self, slot: usize) -> usize {
        let packets = |link: &mut Self| {
            let (mut lane, _) = link.sending_lane(slot)?;
            lane.write_notices()
                .then(|| lane.rail.transmitter.free_buffers().min(lane.path.credits.spendable() as usize))
        };
        if packets(self).unwrap_or(0) == 0 {
            self.flush_all();
        }
        packets(self).unwrap_or(0) * MAX_PAYLOAD
    }

    pub(super) fn send_chunk(&mut self, slot: usize, chunk: Chunk, parts: &[Span<'_>], more: bool) {
        let Some((mut lane, _)) = self.sending_lane(slot) else { return };
        let total: usize = parts.iter().map(|part| part.len()).sum();
        let (mut parts, mut part) = (parts.iter(), Span::EMPTY);
        for done in (0..total).step_by(MAX_PAYLOAD) {
            let head = Head { code: BULK_CODE, words: &[chunk.transfer, chunk.offset + done as u64] };
            let mut room =
                lane.reserve_frame(head, MAX_PAYLOAD.min(total - done)).expect("bulk_room promised it");
            while !room.is_empty() {
                if part.is_empty() {
                    part = *parts.next().expect("the parts add up to the total");
                }
                let copied = room.copy_from(part);
                (room, part) = (room.skip(copied), part.skip(copied));
            }
        }
        if !more {
            lane.seal();
            lane.post();
        }
    }

    /// Sends all that a path can. Returns whether that was all there is.
    #[inline]
    pub(super) fn settle(&mut self, slot: usize) -> bool {
        self.lane(slot).is_none_or(|mut lane| lane.path.stage != Stage::Up || lane.settle())
    }

    #[inline]
    pub(super) fn flush_all(&mut self) {
        self.turn = self.turn.wrapping_add(1);
        for place in (0..self.unsettled.len()).rev() {
            if self.settle(self.unsettled[place]) {
                self.unlist(place);
            }
        }
    }

    /// Sends all that one path can. It has mostly just been listed, and then leaves nothing for a flush.
    fn flush_last(&mut self, slot: usize) {
        if self.settle(slot) && self.unsettled.last() == Some(&slot) {
            self.unlist(self.unsettled.len() - 1);
        }
    }

    fn unlist(&mut self, place: usize) {
        let path = &mut self.paths[self.unsettled.swap_remove(place)];
        (path.listed, path.health.idle_pulses) = (false, 0);
    }

    /// Delivers a rail's arrivals: all of them if `thorough`, or else until the sink asks for a pause.
    pub(super) fn deliver(&mut self, rail: usize, thorough: bool, sink: &mut dyn Sink) {
        self.busy_rail = rail;
        loop {
            let receiver = &mut self.rails[rail].receiver;
            let Some((arrival, bytes)) = receiver.oldest() else { return };
            let came_by = |path: &Path| {
                path.rail == Some(rail)
                    && (path.inbound == arrival.pair || path.route.own.method == method::XRC)
            };
            let Ok((head, _)) = PacketHead::read_from_prefix(bytes) else {
                let path =
                    self.paths.iter_mut().find(|(_, path)| came_by(path) && path.inbound == arrival.pair);
                receiver.finish_oldest(path.map(|(_, path)| &mut path.credits));
                continue;
            };
            let slot = slot_of(head.token.get());
            let Some(path) =
                self.paths.get_mut(slot).filter(|path| path.token == head.token.get() && came_by(path))
            else {
                receiver.finish_oldest(None);
                continue;
            };
            let Some(body) = open(path, head, &mut bytes[HEAD_BYTES..], arrival.delivered) else {
                receiver.finish_oldest(Some(&mut path.credits));
                let _ = path.tell(message::REJECTION, &[]);
                if path.stage == Stage::Up {
                    sink.event(path_id(slot), PathEvent::Rejected(1));
                }
                self.fail_at_packet(slot, &Rejected::Here.to_string());
                continue;
            };
            // A packet proves the path too. It can overtake the dialler's word of that, or the end of its read.
            if path.setup.as_ref().is_some_and(|setup| setup.said_ready) {
                sink.event(path_id(slot), path.come_up());
            }
            let rest = &body[arrival.delivered as usize..];
            let outcome = match path.stage {
                Stage::Up | Stage::Failed if path.credits.lent == 0 => {
                    Err("the peer sent a packet without a credit".into())
                }
                Stage::Up | Stage::Failed if head.flags & NOTICES != 0 => {
                    take_notices(path, path_id(slot), rest, sink)
                }
                Stage::Up | Stage::Failed => take_frames(path_id(slot), rest, sink),
                _ => Ok((rest.len(), Flow::Continue)),
            };
            let (used, flow) = *outcome.as_ref().unwrap_or(&(rest.len(), Flow::Continue));
            if used < rest.len() {
                receiver.arrivals[0].delivered += used as u32;
            } else {
                receiver.finish_oldest(Some(&mut path.credits));
                path.credits.earn(head.credits);
                if head.flags & STARVED != 0 && path.stage == Stage::Up {
                    receiver.resize(&mut path.credits);
                }
                if path.credits.must_grant() && !std::mem::replace(&mut path.listed, true) {
                    self.unsettled.push(slot);
                }
            }
            if let Err(reason) = outcome {
                self.fail_at_packet(slot, &reason);
            }
            if flow == Flow::Pause && !thorough {
                return;
            }
        }
    }

    fn fail_at_packet(&mut self, slot: usize, reason: &str) {
        self.fail(slot, reason);
        // Nothing that follows a bad packet may be delivered.
        self.paths[slot].token = !self.paths[slot].token;
    }
}

/// What follows a packet's head, if it is genuine. One of which some has been `delivered` is open already.
#[inline]
fn open<'a>(path: &mut Path, head: PacketHead, body: &'a mut [u8], delivered: u32) -> Option<&'a [u8]> {
    match &mut path.sealing {
        None => Some(body),
        Some(sealing) if delivered == 0 => sealing.receiving.next().open_in_place(head.as_bytes(), body),
        Some(_) => Some(&body[..body.len() - TAG_BYTES]),
    }
}

fn take_frames(path: PathId, bytes: &[u8], sink: &mut dyn Sink) -> Result<(usize, Flow), String> {
    let mut decoder = Decoder::default();
    let (used, flow) = decoder.feed(path, bytes, sink).map_err(|error| error.to_string())?;
    if decoder.bulk_ahead().is_some() || (used < bytes.len() && flow == Flow::Continue) {
        return Err("the peer sent a packet that ends inside a frame".into());
    }
    Ok((used, flow))
}

#[cold]
fn take_notices(
    path: &mut Path,
    id: PathId,
    bytes: &[u8],
    sink: &mut dyn Sink,
) -> Result<(usize, Flow), String> {
    for notice in <[Notice]>::ref_from_bytes(bytes).map_err(|_| "the peer sent part of a notice")? {
        if notice.access == RETRACTED {
            path.retracted.insert(notice.base.get() as u16 % TABLE_WORDS, notice.key.get());
        } else if notice.access == 0 {
            path.regions.remove(&notice.key.get());
            sink.event(id, PathEvent::Unshared(notice.key.get()));
        } else if path.regions.len() < MAX_REGIONS {
            path.regions.insert(notice.key.get(), *notice);
            sink.event(id, PathEvent::Shared(notice.key.get()));
        }
    }
    Ok((bytes.len(), Flow::Continue))
}
