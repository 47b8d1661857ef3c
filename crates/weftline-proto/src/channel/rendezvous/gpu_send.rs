//! Bytes that leave a GPU.

use weftline_link::{Chunk, Link, LinkId, MAX_PAYLOAD, PathId, Span};

use super::{GPU_TICKET, MAX_TICKET_BYTES, SLICE_BYTES};
use crate::channel::Channel;
use crate::channel::ops::Op;
use crate::common::Common;
use crate::completion::Fault;
use crate::frame::{Frame, SERVED};
use crate::memory::{Device, device_fault};

/// How many ops read ahead at once, so that one's copy hides behind another's sending.
const READING_AHEAD: usize = 4;
impl Channel {
    /// Answers the pulls of GPU memory as far as it can. Returns whether anything moved, or is moving.
    pub(super) fn stream_devices(&mut self, common: &mut Common, links: &mut impl Link) -> bool {
        let (mut index, mut active, mut budget, mut moved) = (0, 0, SLICE_BYTES, false);
        while let Some(&id) = self.rendezvous.gpu_streams.get(index).filter(|_| active < READING_AHEAD) {
            let shares = self.shares(links);
            let Some(mut op) = self.ops.remove(id) else {
                self.rendezvous.gpu_streams.remove(index);
                continue;
            };
            let outcome = op.source.device().map_or(Ok(true), Device::is_ready).and_then(|ready| {
                let is_early = self.is_on_this_host()
                    && op.source.device().is_some_and(|it| it.memory.can_give_ticket());
                let has_ticket = (ready || is_early) && self.offer_ticket(common, links, id, &mut op)?;
                if ready && !has_ticket {
                    moved |= self.stream_staged(links, id, &mut op, |path| shares.of(path), &mut budget)?;
                    active += usize::from(!op.pull.is_empty());
                }
                Ok(ready)
            });
            // A stream that fails is noticed only here, so a busy one is watched though its ticket has gone.
            op.streaming = outcome.is_ok_and(|ready| !ready || !op.pull.is_empty());
            if op.streaming {
                index += 1;
            } else {
                if let Some(device) = op.source.device() {
                    device.memory.end_reading();
                }
                self.rendezvous.gpu_streams.remove(index);
                moved = true;
            }
            self.ops.insert(id, op);
            match outcome {
                Err(fault) if id & SERVED == 0 => self.abandon(common, links, id, fault),
                Err(fault) => {
                    self.stop_serving(common, id);
                    self.queue(common, Frame::Done { id: id & !SERVED, outcome: Err(fault) }, Span::EMPTY);
                }
                Ok(_) => {}
            }
        }
        moved
    }

    fn is_on_this_host(&self) -> bool {
        self.paths.active().is_some_and(|active| [LinkId::SHM, LinkId::SELF].contains(&active.link()))
    }

    /// Answers an op's first pull with a ticket, if there is one that the peer might use.
    fn offer_ticket(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        id: u64,
        op: &mut Op,
    ) -> Result<bool, Fault> {
        let Some(device) = op.source.device() else { return Ok(false) };
        let Some(to_gpu) = device.take_first_pull() else { return Ok(false) };
        let mut ticket = Vec::new();

        common.devices.note_use(&device.memory);
        if self.is_on_this_host() {
            ticket.push(GPU_TICKET);
            let may_map = self.paths.active().is_some_and(|active| links.may_map(active));
            let is_made = to_gpu && may_map && device.memory.ticket(&mut ticket).map_err(device_fault)?;
            // Pieces so small that their list rivals them are as well gathered and staged.
            if !is_made || ticket.len() > MAX_TICKET_BYTES.min(op.len / 4 + 256) {
                return Ok(false);
            }
        } else if let Some(block) = device.memory.as_block() {
            let paths = self.paths.usable();
            let nearest = paths
                .filter_map(|path| Some((links.for_gpus(path.link())?.distance(path, &block), path)))
                .min();
            // SAFETY: the op keeps its source until `Channel::release_source` has the exposure retracted.
            op.exposure = nearest.and_then(|(_, path)| unsafe {
                links.for_gpus(path.link())?.expose(path, &block, &mut ticket)
            });
        }
        for (index, part) in ticket.chunks(MAX_PAYLOAD).enumerate() {
            let more = (index + 1) * MAX_PAYLOAD < ticket.len();
            self.emit(common, links, Frame::Ticket { id, more }, part.into(), more);
            op.pull = 0..0;
        }
        Ok(!ticket.is_empty())
    }

    /// Sends what has come from the GPU. Returns whether anything moved, or a copy is about to end.
    fn stream_staged(
        &mut self,
        links: &mut impl Link,
        id: u64,
        op: &mut Op,
        share: impl Fn(PathId) -> usize,
        budget: &mut usize,
    ) -> Result<bool, Fault> {
        let (active, mut moved) = (self.ready_path(), false);
        let Some(Device { memory, .. }) = op.source.device() else { return Ok(false) };
        while !op.pull.is_empty() {
            let Some(mut bytes) = memory.read(op.pull.start, op.pull.end).map_err(device_fault)? else {
                return Ok(true);
            };
            let before = op.pull.start;
            // Frames go before any bulk.
            for path in
                self.paths.usable().filter(|&path| active.is_some() || Some(path) != self.paths.active())
            {
                let part;
                (part, bytes) =
                    bytes.split_at(links.bulk_room(path).min(share(path)).min(bytes.len()).min(*budget));
                if !part.is_empty() {
                    let chunk = Chunk { transfer: id, offset: op.pull.start as u64 };
                    op.pull.start += part.len();
                    let more = self.paths.count() == 1 && !op.pull.is_empty();
                    links.send_bulk(path, chunk, &[part.into()], more);
                    self.traffic[path.link().index()].bytes_sent += part.len() as u64;
                    (op.streamed, *budget) = (op.streamed + part.len(), *budget - part.len());
                }
            }
            moved |= op.pull.start != before;
            // Shares hold for one round.
            if op.pull.start == before || self.paths.count() > 1 {
                break;
            }
        }
        Ok(moved)
    }

    /// The peer has fetched with a GPU's ticket. Unless we gave the memory up meanwhile, which it has
    /// then been told, what it read is good.
    pub(in crate::channel) fn on_fetched(&mut self, common: &mut Common, id: u64) {
        match self.ops.get(id) {
            // The receiver had claimed the message, and so did not heed the first.
            Some(op) if op.is_abandoned() => {
                self.queue(common, Frame::Withdraw { id, abandoned: true }, Span::EMPTY)
            }
            Some(_) => self.queue(common, Frame::Intact { id }, Span::EMPTY),
            None => {}
        }
    }
}
