//! Sending brief packets.

use std::io;

use super::super::Rdma;
use super::super::credits::MAX_WINDOW;
use super::super::system::{RawPair, sys};
use super::super::wire::PacketHead;
use super::{MOST_BYTES, MOST_PACKETS, NO_PATH, RdmaDriver};
use crate::{Head, LinkId, PathId, Span, packet};

/// Packets for which a path has spent credits, and its queue pair has set room aside.
pub struct SendBudget {
    /// The path, while any are left.
    open: PathId,
    left: u32,
    /// The link's turn in which the last one went.
    sent_in: u32,
    /// What the device copies as a request is posted.
    most_bytes: usize,
    head: u64,
    request: sys::SendWr,
    bytes: sys::Sge,
    pair: RawPair,
    /// The rail and the sender, until it ends.
    sender: Option<(usize, usize)>,
    /// The path of this budget or of the last.
    path: PathId,
}

// SAFETY: the pointers in the request are set afresh for each use.
unsafe impl Send for SendBudget {}

impl Default for SendBudget {
    fn default() -> Self {
        Self {
            open: NO_PATH,
            left: 0,
            sent_in: 0,
            most_bytes: 0,
            head: 0,
            request: sys::SendWr { num_sge: 1, opcode: sys::WR_SEND, ..Default::default() },
            bytes: sys::Sge::default(),
            pair: RawPair::NONE,
            sender: None,
            path: NO_PATH,
        }
    }
}

impl SendBudget {
    /// Gives back what is left.
    #[inline(always)]
    pub fn end(&mut self, link: &mut Rdma) {
        let Some((rail, sender)) = self.sender.take() else { return };
        let path = &mut link.paths[self.path.slot()];
        path.credits.earn(self.left as u8);
        path.sent_in = self.sent_in;
        link.rails[rail].transmitter.unreserve(sender, self.left, &mut link.work);
        self.open = NO_PATH;
    }

    /// Posts the first `len` bytes of a packet, which are no more than `most_bytes`. One must be left.
    #[inline(always)]
    fn post(&mut self, turn: u32, packet: &[u64], len: usize) -> io::Result<()> {
        (self.sent_in, self.left) = (turn, self.left - 1);
        if self.left == 0 {
            std::hint::cold_path();
            self.open = NO_PATH;
        }
        (self.bytes.addr, self.bytes.length) = (packet.as_ptr().expose_provenance() as u64, len as u32);
        self.request.sg_list = &raw mut self.bytes;
        // SAFETY: the budget ends before its pair can go. It is one request, whose bytes are inline.
        unsafe { self.pair.post_sends(&raw mut self.request) }
    }
}

impl RdmaDriver {
    /// See [`InPlaceLink::send_packet`](crate::InPlaceLink::send_packet). The frame must begin a burst.
    #[inline(always)]
    pub fn send_brief(
        &mut self,
        path: PathId,
        (head, payload): (Head<'_>, Span<'_>),
        kept: Option<&mut Vec<u64>>,
    ) -> bool {
        let (budget, len) = (&mut self.sending, packet::bytes_of(head, payload.len()));
        if budget.open != path {
            std::hint::cold_path();
            return path.link() == LinkId::RDMA
                && head.copied(|head| self.send_first(path, head, payload, kept).is_some());
        } else if budget.sent_in == self.link.turn || len > budget.most_bytes {
            return false;
        }
        let Some(packet) = packet::append(room(kept, &mut self.scratch), budget.head, head, payload) else {
            return false;
        };
        if let Err(error) = budget.post(self.link.turn, packet, len) {
            self.fail_to_send(error);
        }
        true
    }

    /// Begins a budget. Only its first packet grants credits, or asks for a completion.
    #[inline(never)]
    fn send_first(
        &mut self,
        id: PathId,
        head: Head<'_>,
        payload: Span<'_>,
        kept: Option<&mut Vec<u64>>,
    ) -> Option<()> {
        let Self { sending: budget, receiving, scratch, link } = self;
        let len = packet::bytes_of(head, payload.len());
        if len > MOST_BYTES || link.paths.get(id.slot()).is_none_or(|path| path.listed || !path.is_plain()) {
            return None;
        }
        budget.end(link);
        receiving.settle(link);
        let (path, room) = (&mut link.paths[id.slot()], room(kept, scratch));
        let (on, sender) = (path.rail?, path.sender?);
        let rail = &mut link.rails[on];
        let (pair, requests) = rail.transmitter.room_for_briefs(sender)?;
        // The last credit but one goes in a packet that says so.
        let (credits, most_bytes) = (path.credits.spendable().saturating_sub(1), pair.sizes.max_inline_data);
        let fits = len <= most_bytes as usize && packet::fits(room, head, payload.len());
        if !fits || credits == 0 || path.sent_in == link.turn {
            return None;
        }
        let is_busy = std::mem::replace(&mut budget.path, id) == id;
        let (window, is_answered) = (path.credits.window, path.credits.owed() * 4 >= path.credits.window);
        if is_busy && is_answered && budget.left == 0 && window < MAX_WINDOW {
            rail.receiver.resize(&mut path.credits);
        }
        let lent = match rail.receiver.lend(&mut path.credits, pair) {
            Ok(lent) => lent,
            Err(error) => {
                rail.fail_sender(sender, error);
                return None;
            }
        };
        // As many answers then call for no packet of credits alone.
        let wanted = if is_busy { path.credits.quiet_packets().clamp(1, MOST_PACKETS) } else { 1 };
        budget.left = wanted.min(credits).min(requests);
        (budget.open, budget.sender) = (id, Some((on, sender)));
        (budget.pair, budget.most_bytes) = (pair.raw(), MOST_BYTES.min(most_bytes as usize));
        path.credits.spend(budget.left);
        path.health.idle_pulses = 0;
        let (wr_id, flags) = rail.transmitter.reserve(sender, budget.left, &mut link.work);
        (budget.request.wr_id, budget.request.send_flags) = (wr_id, flags | sys::SEND_INLINE);
        budget.request.set_queue(path.peer.queue.get());

        let packet = packet::append(room, PacketHead::word(path.peer.token, lent), head, payload);
        let posted = budget.post(link.turn, packet.expect("it fits"), len);
        (budget.head, budget.request.send_flags) = (PacketHead::word(path.peer.token, 0), sys::SEND_INLINE);
        match posted {
            Ok(()) => receiving.resume(link, id),
            Err(error) => self.fail_to_send(error),
        }
        Some(())
    }

    #[cold]
    fn fail_to_send(&mut self, error: io::Error) {
        if let Some((rail, sender)) = self.sending.sender {
            self.rails[rail].fail_sender(sender, error);
        }
    }
}

#[inline(always)]
fn room<'a>(kept: Option<&'a mut Vec<u64>>, scratch: &'a mut Vec<u64>) -> &'a mut Vec<u64> {
    kept.unwrap_or_else(
        #[inline(always)]
        || {
            std::hint::cold_path();
            scratch.clear();
            scratch
        },
    )
}
