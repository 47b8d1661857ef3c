//! Taking brief packets.

use std::ptr::NonNull;

use zerocopy::{FromBytes, IntoBytes};

use super::super::path::slot_of;
use super::super::receive::{Filled, RECEIVE_MARK};
use super::super::system::{RawQueue, sys};
use super::super::wire::PacketHead;
use super::super::{Rdma, path_id};
use super::{MOST_BYTES, MOST_PACKETS, NO_PATH, RdmaDriver};
use crate::{Head, PathId, Span, packet};

/// After so many turns the next is left to a poll, which serves the other rails and links too.
const TURNS_PER_POLL: u32 = 256;

type Words = [u64; MOST_BYTES / 8];

/// Packets of one path that can be taken with no grant of credits, and with nothing to deliver before them.
pub struct ReceiveBudget {
    left: u32,
    /// What the last look has returned, until that is taken. It is negative if the queue is broken.
    polled: i32,
    completion: sys::Completion,
    queue: RawQueue,
    buffers: Filled,
    path: PathId,
    /// The number of the queue pair that they come in on.
    pair: u32,
    /// The head of such a packet, if it grants nothing.
    head: u64,
    /// The buffers of those taken are from `left` to `size`.
    taken: [u32; MOST_PACKETS as usize],
    size: u32,
    /// The link's turn at its last poll.
    polled_in: u32,
}

impl Default for ReceiveBudget {
    fn default() -> Self {
        Self {
            left: 0,
            polled: 0,
            completion: sys::Completion::default(),
            queue: RawQueue::NONE,
            buffers: Filled::NONE,
            path: NO_PATH,
            pair: 0,
            head: 0,
            taken: [0; MOST_PACKETS as usize],
            size: 0,
            polled_in: 0,
        }
    }
}

impl ReceiveBudget {
    /// Frees what has been taken, and leaves what has not to the next poll.
    #[inline(always)]
    pub fn end(&mut self, link: &mut Rdma) {
        self.settle(link);
        if self.polled != 0 {
            link.rails[link.busy_rail].hold(std::mem::take(&mut self.polled), self.completion);
        }
    }

    /// Frees what has been taken. A completion stays held.
    #[inline(always)]
    pub fn settle(&mut self, link: &mut Rdma) {
        if self.left != self.size {
            let taken = &self.taken[self.left as usize..self.size as usize];
            link.rails[link.busy_rail].receiver.free_taken(taken);
            link.paths[self.path.slot()].credits.lent -= taken.len() as u32;
        }
        (self.left, self.size) = (0, 0);
    }

    /// Polls, unless a completion is held. Returns whether one is.
    #[inline(always)]
    fn look(&mut self) -> bool {
        debug_assert!(self.left > 0);
        if self.polled == 0 {
            // SAFETY: the budget ends before its rail can go.
            self.polled = unsafe { self.queue.poll(std::slice::from_mut(&mut self.completion)) };
        }
        self.polled != 0
    }

    /// The start of the packet whose completion is held.
    #[inline(always)]
    fn packet(&self) -> Option<NonNull<Words>> {
        let is_received = self.polled == 1 && self.completion.status == sys::WC_SUCCESS;
        // SAFETY: the budget ends before the receiver can change.
        Some(unsafe { self.buffers.start_of(is_received.then_some(self.completion.wr_id)?) }?.cast())
    }

    /// The next packet, if it is one of the budget's.
    #[inline(always)]
    fn next(&mut self) -> Option<NonNull<Words>> {
        if self.left == 0 {
            return None;
        }
        self.look();
        // SAFETY: a buffer is aligned and longer than that, and the device is done with it until it is posted again.
        self.packet()
            .filter(|words| self.completion.qp_num == self.pair && unsafe { words.as_ref() }[0] == self.head)
    }
}

impl Rdma {
    /// Whether nothing is to be done before the busy rail's next completion.
    #[inline(always)]
    fn is_quiet(&self) -> bool {
        self.news.is_empty()
            && self.unsettled.is_empty()
            && self.rails.get(self.busy_rail).is_some_and(|rail| rail.is_quiet())
    }
}

impl RdmaDriver {
    /// See [`InPlaceLink::take_packet`](crate::InPlaceLink::take_packet).
    #[inline(always)]
    pub fn take_brief<T>(&mut self, take: impl FnOnce(PathId, Head<'_>, Span<'_>) -> Option<T>) -> Option<T> {
        self.link.turn = self.link.turn.wrapping_add(1);
        // SAFETY: as in `next`.
        let words = unsafe { self.next_packet()?.as_ref() };
        let budget = &mut self.receiving;
        let (prefix, byte_len) = (words[1], budget.completion.byte_len as usize);
        // The frame, if it has so many words and fills the packet.
        let frame = |count: u16| {
            let head = Head { code: prefix as u16, words: &words[2..][..count.into()] };
            let payload = words.as_bytes()[packet::bytes_of(head, 0)..].get(..(prefix >> 32) as usize)?;
            let fills = (prefix >> 16) as u16 == count && packet::bytes_of(head, payload.len()) == byte_len;
            fills.then_some((head, Span::from(payload)))
        };
        let taken = if let Some((head, payload)) = frame(1) {
            take(budget.path, head, payload)?
        } else {
            std::hint::cold_path();
            let (head, payload) = frame(2)?;
            take(budget.path, head, payload)?
        };
        (budget.left, budget.polled) = (budget.left - 1, 0);
        budget.taken[(budget.left % MOST_PACKETS) as usize] = budget.completion.wr_id as u32;
        Some(taken)
    }

    #[inline(always)]
    fn next_packet(&mut self) -> Option<NonNull<Words>> {
        match self.receiving.next() {
            None => self.look_further(),
            packet => packet,
        }
    }

    /// Takes in the completions of sends, and begins a budget for the next packet or takes its credits.
    #[cold]
    #[inline(never)]
    fn look_further(&mut self) -> Option<NonNull<Words>> {
        let Self { receiving: budget, link, .. } = self;
        if budget.polled == 0 && (budget.left > 0 || !budget.may_begin(link)) {
            return None;
        }
        let rail = &mut link.rails[link.busy_rail];
        while budget.polled == 0 || budget.completion.wr_id & RECEIVE_MARK == 0 {
            if budget.polled != 0 && !(budget.polled == 1 && rail.complete_plain_send(&budget.completion)) {
                budget.end(link);
                return None;
            }
            budget.polled = rail.completions.poll(std::slice::from_mut(&mut budget.completion));
            if budget.polled == 0 {
                return None;
            }
        }
        budget.buffers = rail.receiver.filled();
        let admitted = budget.admit(link);
        if admitted.is_none() {
            budget.end(link);
        }
        admitted
    }

    /// Polls up to `spins` more times, and returns whether the busy rail then holds a packet, with nothing before it.
    pub fn await_brief(&mut self, spins: u32) -> bool {
        for _ in 0..=spins {
            if self.next_packet().is_some() {
                return true;
            } else if self.receiving.left == 0 && !self.receiving.may_begin(&self.link) {
                break;
            }
        }
        false
    }

    /// Counts as a poll. Returns whether it is plain that one would find nothing, so that the budgets can stand.
    #[inline(always)]
    pub(in super::super) fn polls_nothing(&mut self) -> bool {
        let Self { receiving: budget, link, .. } = self;
        link.turn = link.turn.wrapping_add(1);
        budget.polled_in = link.turn;
        budget.left > 0 && link.rails.len() == 1 && !budget.look()
    }
}

impl ReceiveBudget {
    #[inline(always)]
    fn may_begin(&self, link: &Rdma) -> bool {
        link.turn.wrapping_sub(self.polled_in) < TURNS_PER_POLL && link.is_quiet()
    }

    /// Begins one for a path that is likely to answer.
    #[inline(always)]
    pub fn resume(&mut self, link: &Rdma, id: PathId) {
        if link.paths[id.slot()].rail == Some(link.busy_rail) && self.may_begin(link) {
            self.begin(link, id.slot());
        }
    }

    /// For a plain path of the busy rail, once the last is settled.
    #[inline(always)]
    fn begin(&mut self, link: &Rdma, slot: usize) {
        let (path, rail) = (&link.paths[slot], &link.rails[link.busy_rail]);
        self.size = path.credits.quiet_packets().min(MOST_PACKETS);
        (self.left, self.queue, self.buffers) = (self.size, rail.completions.raw(), rail.receiver.filled());
        (self.path, self.pair, self.head) =
            (path_id(slot), path.inbound, PacketHead::word(path.token.into(), 0));
    }

    /// Makes the packet that is held one of the budget's, if its path allows.
    fn admit(&mut self, link: &mut Rdma) -> Option<NonNull<Words>> {
        let mut packet = self.packet()?;
        // SAFETY: as in `next`.
        let word = unsafe { &mut packet.as_mut()[0] };
        let head = PacketHead::read_from_bytes(word.as_bytes()).ok()?;
        let (slot, pair) = (slot_of(head.token.get()), self.completion.qp_num);
        let path = link.paths.get(slot)?;
        let is_ours =
            path.token == head.token.get() && path.inbound == pair && path.rail == Some(link.busy_rail);
        let is_whole = self.completion.byte_len as usize >= size_of::<PacketHead>();
        if !(is_ours && is_whole && path.is_plain()) || head.flags != 0 {
            return None;
        }
        if self.left == 0 || self.path != path_id(slot) {
            self.settle(link);
            self.begin(link, slot);
        }
        // It may yet be left to a poll, which must not count them again.
        link.paths[slot].credits.earn(head.credits);
        *word = self.head;
        (self.left > 0).then_some(packet)
    }
}
