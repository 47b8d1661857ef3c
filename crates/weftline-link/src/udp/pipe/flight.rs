//! Transmissions whose fate is not known yet, and the verdict on each.
//!
//! A datagram is lost once a later transmission has been answered and a little time has passed for
//! reordering. Silence alone never proves a loss, so a peer that is merely busy is sent no repeats.

use std::collections::VecDeque;

use super::congestion::Congestion;
use super::header::FIRST;
use super::outbox::Outbox;

struct Transmission {
    serial: u64,
    number: u64,
    sent_at: u64,
    bytes: usize,
}

pub struct Flight {
    /// In the order sent.
    pending: VecDeque<Transmission>,
    pub bytes: usize,
    /// Numbers of the datagrams to send again.
    lost: VecDeque<u64>,
    /// The newest full report from the peer: bit `i` stands for datagram `report_base + i`.
    report: Vec<u8>,
    report_base: u64,
    /// The latest transmission known to have arrived, and how long the answer took.
    pub echo: u64,
    echo_rtt_ns: u64,
    reordering_ns: u64,
    /// The most often that any one datagram has been lost.
    pub worst_losses: u8,
}

impl Flight {
    pub fn new() -> Self {
        Self {
            pending: VecDeque::new(),
            bytes: 0,
            lost: VecDeque::new(),
            report: Vec::new(),
            report_base: FIRST,
            echo: FIRST - 1,
            echo_rtt_ns: 0,
            reordering_ns: 0,
            worst_losses: 0,
        }
    }

    pub fn sent(&mut self, serial: u64, number: u64, bytes: usize, now: u64) {
        self.pending.push_back(Transmission { serial, number, sent_at: now, bytes });
        self.bytes += bytes;
    }

    pub fn sent_at(&self, serial: u64) -> Option<u64> {
        let index = self.pending.binary_search_by_key(&serial, |transmission| transmission.serial).ok()?;
        Some(self.pending[index].sent_at)
    }

    pub fn reported(&mut self, ack: u64, bitmap: &[u8]) {
        self.report_base = ack;
        self.report.clear();
        self.report.extend_from_slice(bitmap);
    }

    pub fn echoed(&mut self, echo: u64, rtt_ns: u64) {
        (self.echo, self.echo_rtt_ns) = (echo, rtt_ns);
    }

    /// We may have sent a repeat too soon, so wait longer from now on.
    pub fn saw_reordering(&mut self, smooth_rtt_ns: u64) {
        self.reordering_ns = (2 * self.reordering_ns).clamp(smooth_rtt_ns / 8, smooth_rtt_ns);
    }

    fn has_arrived(&self, number: u64, outbox: &Outbox) -> bool {
        let Some(index) = number.checked_sub(self.report_base).filter(|_| number >= outbox.first) else {
            return true;
        };
        self.report.get(index as usize / 8).is_some_and(|bits| bits >> (index % 8) & 1 == 1)
    }

    /// When the oldest transmission will count as lost, if a later one has overtaken it.
    pub fn loss_at(&self) -> Option<u64> {
        let oldest = self.pending.front().filter(|oldest| oldest.serial < self.echo)?;
        Some(oldest.sent_at + self.echo_rtt_ns + self.reordering_ns)
    }

    pub fn settle(&mut self, now: u64, newest_serial: u64, outbox: &mut Outbox, congestion: &mut Congestion) {
        while let Some(&Transmission { serial, number, bytes, .. }) = self.pending.front() {
            let lost = !self.has_arrived(number, outbox);
            if lost {
                if self.loss_at().is_none_or(|at| now < at) {
                    return;
                }
                self.lost.push_back(number);
                self.worst_losses = self.worst_losses.max(outbox.count_loss(number));
                self.reordering_ns -= self.reordering_ns / 64;
            }
            self.pending.pop_front();
            self.bytes -= bytes;
            congestion.settled(serial, lost, newest_serial, now);
        }
    }

    pub fn has_lost(&self) -> bool {
        !self.lost.is_empty()
    }

    /// The next range of datagrams to repeat, at most `max` long.
    pub fn next_lost(&mut self, outbox: &Outbox, max: usize) -> Option<(u64, u64)> {
        while self.has_arrived(*self.lost.front()?, outbox) {
            self.lost.pop_front();
        }
        let start = self.lost[0];
        let count = self.lost.iter().zip(start..).take(max).take_while(|(lost, next)| *lost == next).count();
        Some((start, start + count as u64))
    }

    pub fn repeated(&mut self, count: usize) {
        self.lost.drain(..count);
    }
}
