//! Takes in a rail's completions, puts packets back in order, and delivers their frames.

use zerocopy::FromBytes;

use super::path::{Path, Stage, slot_of};
use super::rail::{Operation, Request};
use super::wire::{NOTICES, Notice, PacketHead, TRAILER, URGENT, WINDOW, message};
use super::{Ofi, path_id};
use crate::records::Rejected;
use crate::{Flow, PathEvent, PathId, Sink};

const HEAD_BYTES: usize = size_of::<PacketHead>();

impl Ofi {
    /// Does all that needs no sink, and says whether anything had completed.
    #[inline]
    pub(super) fn gather(&mut self, index: usize) -> bool {
        let mut any = false;
        while let Some(rail) = &mut self.rails[index] {
            let more = rail.post_receives().and_then(|()| rail.port.poll(&mut self.completions));
            if !self.completions.is_empty() {
                any = true;
                let mut completions = std::mem::take(&mut self.completions);
                completions.drain(..).for_each(|(context, outcome)| self.complete(index, context, outcome));
                self.completions = completions;
            }
            match more {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => self.lose_rail(index, &error.to_string()),
            }
        }
        any
    }

    #[inline]
    fn slot_with(&self, token: u64, rail: usize) -> Option<usize> {
        self.paths
            .get(slot_of(token))
            .filter(|path| (path.token, path.rail) == (token, rail))
            .map(|_| slot_of(token))
    }

    #[inline]
    fn complete(&mut self, index: usize, context: usize, outcome: Result<usize, String>) {
        let Some(rail) = &mut self.rails[index] else { return };
        match rail.complete(context) {
            // Whoever has lost a packet by it gets no acknowledgement.
            None => {}
            Some(Operation::Receive(buffer)) => self.take_packet(index, buffer, outcome.unwrap_or(0)),
            Some(Operation::Of(token, Request::Send { buffer, .. })) => {
                rail.return_buffer(buffer);
                let Some(path) = self.paths.get_mut(slot_of(token)).filter(|path| path.token == token) else {
                    return rail.orphans -= 1;
                };
                path.outgoing.buffers -= 1;
                outcome
                    .err()
                    .into_iter()
                    .for_each(|why| self.fail(slot_of(token), &format!("a send failed: {why}")));
            }
            Some(Operation::Of(token, Request::Read { fetch, .. })) => {
                self.end_read(slot_of(token), fetch, outcome)
            }
        }
    }

    #[inline]
    fn take_packet(&mut self, index: usize, buffer: u32, len: usize) {
        let Some(rail) = &mut self.rails[index] else { return };
        let Ok((head, body)) = PacketHead::read_from_prefix(rail.received(buffer, len)) else {
            return rail.return_buffer(buffer);
        };
        let frames_len = match head.flags & (NOTICES | TRAILER) {
            0 => body.len(),
            TRAILER => body.len().saturating_sub(size_of::<Notice>()),
            _ => 0,
        };
        let notices = match &body[frames_len..] {
            [] => Vec::new(),
            bytes => <[Notice]>::ref_from_bytes(bytes).unwrap_or_default().to_vec(),
        };
        match head.flags & NOTICES {
            0 => rail.arrivals.push_back((buffer, HEAD_BYTES + frames_len)),
            _ => rail.return_buffer(buffer),
        }
        let Some(slot) =
            self.slot_with(head.token.get(), index).filter(|&slot| self.paths[slot].peer.is_some())
        else {
            return;
        };
        let path = &mut self.paths[slot];
        if path.stage == Stage::SettingUp {
            self.news.push(path_id(slot), path.come_up());
        }
        path.outgoing.acknowledge(head.acknowledged.get());
        if head.flags & URGENT != 0 {
            path.incoming.must_answer = true;
            self.list(slot);
        }
        for notice in notices {
            let outcome = self.take_notice(slot, notice);
            self.check(slot, outcome);
        }
    }

    /// Delivers a rail's arrivals: all of them if `thorough`, or else until the sink asks for a pause.
    #[inline]
    pub(super) fn deliver(&mut self, index: usize, thorough: bool, sink: &mut dyn Sink) {
        while let Some(rail) = &mut self.rails[index]
            && let Some((buffer, len)) = rail.arrivals.pop_front()
        {
            let packet = rail.received(buffer, len);
            let token = PacketHead::read_from_prefix(packet).map_or(0, |(head, _)| head.token.get());
            let slot = slot_of(token);
            let path = self
                .paths
                .get_mut(slot)
                .filter(|path| (path.token, path.rail) == (token, index) && path.peer.is_some());
            let outcome =
                path.map(|path| (path.take(path_id(slot), packet, sink), path.incoming.owes_answer()));
            rail.return_buffer(buffer);
            (self.is_stirred, self.busy_rail) = (true, index);
            match outcome {
                Some((Ok(flow), owes_answer)) => {
                    if owes_answer {
                        self.list(slot);
                    }
                    if flow == Flow::Pause && !thorough {
                        return;
                    }
                }
                Some((Err(reason), _)) => {
                    self.fail(slot, &reason);
                    self.paths[slot].incoming.is_spoilt = true;
                }
                None => {}
            }
        }
    }
}

impl Path {
    /// Delivers a numbered packet and those that have waited for it, or has it wait.
    #[inline]
    fn take(&mut self, id: PathId, packet: &mut [u8], sink: &mut dyn Sink) -> Result<Flow, String> {
        let number = PacketHead::read_from_prefix(packet).map_or(0, |(head, _)| head.number.get());
        match number.wrapping_sub(self.incoming.next) {
            _ if self.incoming.is_spoilt => return Ok(Flow::Continue),
            0 => {}
            1..WINDOW => {
                self.incoming.early.insert(number, packet.into());
                return Ok(Flow::Continue);
            }
            _ => return Err("the peer sent a packet twice, or beyond its window".into()),
        }
        let mut flow = self.take_next(id, packet, sink)?;
        while !self.incoming.early.is_empty()
            && let Some(mut packet) = self.incoming.early.remove(&self.incoming.next)
        {
            flow = self.take_next(id, &mut packet, sink)?;
        }
        Ok(flow)
    }

    #[inline]
    fn take_next(&mut self, id: PathId, packet: &mut [u8], sink: &mut dyn Sink) -> Result<Flow, String> {
        self.incoming.next = self.incoming.next.wrapping_add(1);
        let (head, body) = packet.split_at_mut(HEAD_BYTES);
        let opened = match &mut self.sealing {
            Some(sealing) => sealing.receiving.next().open_in_place(head, body),
            None => Some(&*body),
        };
        let Some(body) = opened else {
            let _ = self.tell(message::REJECTION, &[]);
            if self.stage == Stage::Up {
                sink.event(id, PathEvent::Rejected(1));
            }
            return Err(Rejected::Here.to_string());
        };
        if !matches!(self.stage, Stage::Up | Stage::Failed) {
            return Ok(Flow::Continue);
        }
        let mut joined = std::mem::take(&mut self.incoming.carried);
        let mut rest = if joined.is_empty() {
            body
        } else {
            joined.extend_from_slice(body);
            &joined[..]
        };
        let mut flow = Flow::Continue;
        while !rest.is_empty() {
            let (used, now) =
                self.incoming.decoder.feed(id, rest, sink).map_err(|error| error.to_string())?;
            (rest, flow) = (&rest[used..], now);
            if flow == Flow::Continue {
                break;
            }
        }
        self.incoming.carried = rest.into();
        Ok(flow)
    }
}
