//! Puts arriving datagrams back in order, and decides when to acknowledge them.

use std::collections::VecDeque;

use super::header::{FIRST, FLAG_DUPLICATE, FLAG_PARTIAL, FLAG_URGENT, Header, widen};
use super::{WINDOW_BYTES, WINDOW_DATAGRAMS};

/// How long an acknowledgement waits for a reply to ride on.
pub const ACK_DELAY_NS: u64 = 200_000;

pub struct Inbox {
    /// The first datagram that has not arrived.
    pub next: u64,
    /// Entry `i` is datagram `next + i`. Empty unless something came early.
    early: VecDeque<Option<Box<[u8]>>>,
    early_bytes: usize,
    echo: u64,
    echo_at: u64,
    saw_duplicate: bool,
    pub ack_at: Option<u64>,
}

impl Inbox {
    pub fn new() -> Self {
        Self {
            next: FIRST,
            early: VecDeque::new(),
            early_bytes: 0,
            echo: FIRST - 1,
            echo_at: 0,
            saw_duplicate: false,
            ack_at: None,
        }
    }

    /// Notes a transmission that wants an answer by `deadline`.
    pub fn owe_answer(&mut self, serial: u64, now: u64, deadline: u64) {
        if serial > self.echo {
            (self.echo, self.echo_at) = (serial, now);
        }
        self.ack_at = Some(self.ack_at.map_or(deadline, |at| at.min(deadline)));
    }

    /// Returns whether this datagram is the next. One that is early is kept.
    pub fn accept(&mut self, header: &Header, serial: u64, payload: &[u8], now: u64) -> bool {
        let number = widen(header.number, self.next);
        let is_next = number == self.next;
        let may_wait = is_next && self.early.is_empty() && header.kind & FLAG_URGENT == 0;
        self.owe_answer(serial, now, if may_wait { now + ACK_DELAY_NS } else { now });
        if is_next {
            self.next += 1;
            self.early.pop_front();
        } else {
            self.hold(number, payload);
        }
        is_next
    }

    /// The payload of the next datagram, if that came early.
    pub fn take_early(&mut self) -> Option<Box<[u8]>> {
        let held = self.early.pop_front_if(|held| held.is_some())??;
        self.early_bytes -= held.len();
        self.next += 1;
        Some(held)
    }

    fn hold(&mut self, number: u64, payload: &[u8]) {
        let Some(index) = number.checked_sub(self.next).map(|index| index as usize) else {
            self.saw_duplicate = true;
            return;
        };
        // Only a sender that ignores the window gets here. To it, the datagram was lost.
        if index >= WINDOW_DATAGRAMS || self.early_bytes + payload.len() > WINDOW_BYTES {
            return;
        }
        if self.early.len() <= index {
            self.early.resize(index + 1, None);
        }
        if self.early[index].is_some() {
            self.saw_duplicate = true;
        } else {
            self.early[index] = Some(payload.into());
            self.early_bytes += payload.len();
        }
    }

    /// Fills in what has arrived. `listed` says that [`Self::list_early`] follows the header.
    pub fn stamp(&self, header: &mut Header, now: u64, listed: bool) {
        header.ack.set(self.next as u32);
        header.echo.set(self.echo as u32);
        header.delay_us.set(u16::try_from(now.saturating_sub(self.echo_at) / 1000).unwrap_or(u16::MAX));
        if !listed && !self.early.is_empty() {
            header.kind |= FLAG_PARTIAL;
        }
        if self.saw_duplicate {
            header.kind |= FLAG_DUPLICATE;
        }
    }

    /// Sets a bit in the zeroed `bitmap` for each early datagram, and returns the bytes used.
    pub fn list_early(&self, bitmap: &mut [u8]) -> usize {
        for (index, held) in self.early.iter().enumerate() {
            bitmap[index / 8] |= u8::from(held.is_some()) << (index % 8);
        }
        self.early.len().div_ceil(8)
    }

    /// A header from [`Self::stamp`] has gone out.
    pub fn answered(&mut self, listed: bool) {
        self.saw_duplicate = false;
        if listed || self.early.is_empty() {
            self.ack_at = None;
        }
    }
}
