//! The side of a rendezvous that has the bytes, in host memory.

use std::ops::Range;

use weftline_link::{Chunk, Link, Span};

use crate::channel::ops::Op;
use crate::channel::{Channel, Violation};
use crate::common::Common;
use crate::frame::Frame;
use crate::limits::ALWAYS_EAGER;
use crate::memory::with_parts;
use crate::tracer;

impl Channel {
    /// Announces the bytes of `op` with the frame that `header` makes of how many are pushed.
    pub(in crate::channel) fn start_transfer(
        &mut self,
        common: &mut Common,
        links: &mut impl Link,
        id: u64,
        mut op: Op,
        push_bytes: usize,
        header: impl FnOnce(u64) -> Frame,
    ) {
        op.push = 0..op.len.min(if op.source.is_device() { 0 } else { self.limit_push(push_bytes) });
        let mut ticket = std::mem::take(&mut common.scratch);
        ticket.clear();
        if op.push.end < op.len {
            self.expose(links, &mut op, &mut ticket);
        }
        let pushes = !op.push.is_empty();
        self.rendezvous.caution.note_transfer(self.ops.sends() == 0, pushes);
        // Bytes that must be pulled wait for our next poll anyway, so behind others their header may too.
        let more = pushes || (ticket.is_empty() && self.ops.sends() > 0);
        self.emit(common, links, header(op.push.end as u64), ticket[..].into(), more);
        common.scratch = ticket;
        self.ops.insert(id, op);
        if pushes {
            self.list_stream(common, id);
            if !self.stream(common, links) {
                links.flush();
            }
        }
    }

    pub(in crate::channel) fn expose(&self, links: &mut impl Link, op: &mut Op, ticket: &mut Vec<u8>) {
        let Some(active) = self.paths.active().filter(|_| op.len > ALWAYS_EAGER && !op.source.is_device())
        else {
            return;
        };
        // SAFETY: the op keeps its source until `Channel::release_source` has the exposure retracted.
        op.exposure = op.source.with_all_parts(|parts| unsafe { links.expose(active, parts, ticket) });
    }

    fn list_stream(&mut self, common: &mut Common, id: u64) {
        if self.ops.get_mut(id).is_some_and(|op| !std::mem::replace(&mut op.streaming, true)) {
            self.rendezvous.streams.push_back(id);
            self.mark(common);
        }
    }

    pub(in crate::channel) fn on_pull(
        &mut self,
        common: &mut Common,
        id: u64,
        range: Range<usize>,
        to_gpu: bool,
    ) -> Result<(), Violation> {
        match self.ops.get_mut(id) {
            // The receiver had claimed the message, and so did not heed the first.
            Some(op) if op.is_abandoned() => {
                self.queue(common, Frame::Withdraw { id, abandoned: true }, Span::EMPTY)
            }
            Some(op) if range.end > op.source.len() => {
                return Err(Violation("pulled bytes that were not offered"));
            }
            Some(op) => {
                if range.start < op.push.end {
                    self.rendezvous.caution.note_vain_push();
                }
                op.pull = range;
                let Some(device) = op.source.device() else {
                    self.list_stream(common, id);
                    return Ok(());
                };
                device.on_pull(to_gpu);
                if !std::mem::replace(&mut op.streaming, true) {
                    self.rendezvous.gpu_streams.push_back(id);
                }
                self.mark(common);
            }
            None => {}
        }
        Ok(())
    }

    /// How many bytes the next `count` transfers have to push, and how many have been pulled.
    pub(in crate::channel) fn bulk_ahead(&self, count: usize) -> (usize, usize) {
        let ids = self.rendezvous.streams.iter().chain(&self.rendezvous.gpu_streams).take(count);
        let waiting = ids.filter_map(|&id| self.ops.get(id));
        waiting.fold((0, 0), |sums, op| (sums.0 + op.push.len(), op.pull.len().saturating_add(sums.1)))
    }

    /// Sends bulk on every path that has room. Returns whether any had.
    pub(in crate::channel) fn stream(&mut self, common: &Common, links: &mut impl Link) -> bool {
        let (mut sent, active) = (0, self.ready_path());
        while let Some(&id) = self.rendezvous.streams.front() {
            let (others_wait, shares) = (self.rendezvous.streams.len() > 1, self.shares(links));
            let Some(op) = self.ops.get_mut(id).filter(|op| !(op.push.is_empty() && op.pull.is_empty()))
            else {
                if let Some(op) = self.ops.get_mut(id) {
                    op.streaming = false;
                }
                self.rendezvous.streams.pop_front();
                continue;
            };
            // Only now, so that a transfer that ends with its slice is off the list, and the next can be pushed.
            if sent > 0 && self.paths.active().is_none_or(|path| sent >= links.limits(path).slice_bytes) {
                break;
            }
            let before = sent;
            for path in self.paths.usable() {
                // Pushed bytes must follow their header, and frames go before any bulk.
                let (range, share) = match (op.push.is_empty(), Some(path) == self.paths.active()) {
                    (_, true) if active.is_none() => continue,
                    (false, true) => (&mut op.push, usize::MAX),
                    _ if op.pull.is_empty() => continue,
                    _ => (&mut op.pull, shares.of(path)),
                };
                let room = links.bulk_room(path).min(share);
                let (began, offset) = (tracer::begin(), range.start as u64);
                let len = with_parts(op.source.range(range.start, range.len().min(room)), |parts| {
                    let len: usize = parts.iter().map(|part| part.len()).sum();
                    if len > 0 {
                        let chunk = Chunk { transfer: id, offset };
                        // The rest may take another rail, and a tail held back on this one stalls BBR.
                        let more = self.paths.count() == 1 && (others_wait || len < range.len());
                        links.send_bulk(path, chunk, parts, more);
                    }
                    len
                });
                common.inbox.tracer.copied(self.peer, began, path.link(), offset, len);
                self.traffic[path.link().index()].bytes_sent += len as u64;
                self.replay.count_bulk(if Some(path) == active { len } else { 0 });
                (range.start, op.streamed, sent) = (range.start + len, op.streamed + len, sent + len);
            }
            if sent == before {
                break;
            }
        }
        sent > 0
    }
}
