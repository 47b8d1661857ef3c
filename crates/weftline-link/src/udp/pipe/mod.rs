//! A reliable, ordered stream over datagrams that may be lost, repeated or reordered.
//!
//! A [`Pipe`] has no socket and no clock. Its owner feeds it datagrams with [`Pipe::receive`], calls
//! [`Pipe::transmit`] afterwards and at [`Pipe::deadline`], and passes the time in nanoseconds. The
//! udp link does so with a socket, and the simulator with a made-up wire.

mod congestion;
mod flight;
#[cfg(test)]
mod fuzz;
pub(super) mod header;
mod inbox;
mod outbox;
mod size;
#[cfg(test)]
mod tests;

use zerocopy::IntoBytes;

use self::congestion::Congestion;
use self::flight::Flight;
use self::header::{
    FIRST, FLAG_DUPLICATE, FLAG_PARTIAL, FLAG_URGENT, HEADER_BYTES, Header, VERSION, kind, widen,
};
pub(super) use self::inbox::ACK_DELAY_NS;
use self::inbox::Inbox;
use self::outbox::Outbox;
pub use self::outbox::Pool;
use self::size::SizeSearch;
use crate::Span;

/// The most that one datagram, or one offloaded run of them, carries. The kernel offloads no run that exceeds 64 KiB
/// with its headers, and sends each of its datagrams alone.
pub const MAX_DATAGRAM_BYTES: usize = 65_400;
/// The most datagrams in such a run.
const MAX_RUN: usize = 64;
/// What every IPv4 host accepts. A full acknowledgement fits in it.
pub const MIN_DATAGRAM_BYTES: usize = 548;
/// A receiver holds at most this much that came early.
const WINDOW_DATAGRAMS: usize = 4096;
const WINDOW_BYTES: usize = 4 << 20;
const _: () = assert!(HEADER_BYTES + WINDOW_DATAGRAMS / 8 <= MIN_DATAGRAM_BYTES);

/// The pipe has stalled when this long and this many pings have brought no answer.
const STALL_NS: u64 = 200_000_000;
const STALL_PINGS: u32 = 5;
const MAX_PING_PAUSE_NS: u64 = 500_000_000;
/// A datagram lost this often while answers get through no longer fits the path.
const HOPELESS_LOSSES: u8 = 32;
/// With less than this unacknowledged, the pipe is waiting on latency and not on its speed.
const BUSY_BYTES: usize = 8 << 10;
/// When to try again after the wire had no room.
const BLOCKED_RETRY_NS: u64 = 100_000;

/// Where datagrams go.
pub trait Wire {
    /// How many datagrams one [`Wire::send`] may carry.
    fn max_run(&self) -> usize;
    /// Sends `run` cut into datagrams of `stride` bytes, or returns false if there is no room now.
    fn send(&mut self, run: &[u8], stride: usize) -> bool;
    /// Sends one datagram that may well be too large for the path.
    fn probe(&mut self, datagram: &[u8]);
}

/// What the two ends settled before the first datagram.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The peer's name for this pipe.
    pub token: u64,
    /// The largest datagram that both ends' interfaces take.
    pub max_datagram_bytes: usize,
    /// What the wire adds to each datagram.
    pub overhead_bytes: usize,
    /// How much the peer's socket can queue.
    pub max_in_flight_bytes: usize,
    /// An idle pipe asks after its peer this often.
    pub keepalive_ns: u64,
}

/// Why a pipe has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Ended {
    /// The peer closed its end.
    #[error("the peer closed the path")]
    Closed,
    /// The path has become too narrow for datagrams that are already cut.
    #[error("datagrams of {0} bytes no longer get through; the path's MTU may have shrunk")]
    TooNarrow(usize),
}

/// One end of a stream.
pub struct Pipe {
    terms: Terms,
    outbox: Outbox,
    inbox: Inbox,
    flight: Flight,
    congestion: Congestion,
    size: SizeSearch,
    /// The last transmission sent, and the last that brought a full report.
    serial: u64,
    report_serial: u64,
    /// Since when, and until when before the next ping, we have been waiting for an answer.
    waiting_since: Option<u64>,
    ping_at: u64,
    last_ping: (u64, u64),
    unanswered_pings: u32,
    /// What has been sent since the last [`FLAG_URGENT`].
    unurged_bytes: usize,
    blocked_until: u64,
    size_to_confirm: Option<usize>,
    closed: bool,
    repeats: u64,
    delivered_bytes: u64,
    busy_ns: u64,
    busy_since: Option<u64>,
}

impl Pipe {
    /// Opens one end.
    pub fn new(terms: Terms, now: u64) -> Self {
        let block_bytes = MAX_DATAGRAM_BYTES - MAX_RUN * terms.overhead_bytes;
        let ceiling_bytes = terms.max_datagram_bytes.max(MIN_DATAGRAM_BYTES) - terms.overhead_bytes;
        Self {
            terms,
            outbox: Outbox::new(block_bytes),
            inbox: Inbox::new(),
            flight: Flight::new(),
            congestion: Congestion::new(terms.max_in_flight_bytes.min(WINDOW_BYTES)),
            size: SizeSearch::new(ceiling_bytes.min(block_bytes), terms.overhead_bytes, now),
            serial: FIRST - 1,
            report_serial: FIRST - 1,
            waiting_since: None,
            // The first ping measures the round trip, and shows whether datagrams get through at all.
            ping_at: now,
            last_ping: (0, 0),
            unanswered_pings: 0,
            unurged_bytes: 0,
            blocked_until: 0,
            size_to_confirm: None,
            closed: false,
            repeats: 0,
            delivered_bytes: 0,
            busy_ns: 0,
            busy_since: None,
        }
    }

    /// Appends to the stream. The caller bounds memory by [`Pipe::unsent_bytes`].
    pub fn write(&mut self, bytes: Span<'_>, pool: &mut Pool) {
        self.outbox.write(bytes, self.size.proven_bytes, pool);
    }

    /// How much has been written and not yet sent once.
    pub fn unsent_bytes(&self) -> usize {
        self.outbox.unsent_bytes
    }

    /// How many bytes would fill the run that the next `head_bytes` begin, after those. A call to the kernel costs as
    /// much for a short run as for a full one.
    pub fn room_in_run(&self, head_bytes: usize) -> usize {
        self.outbox.room_in_block(head_bytes, self.size.proven_bytes)
    }

    /// How much has been written and not yet acknowledged.
    pub fn backlog_bytes(&self) -> usize {
        self.outbox.unsent_bytes + self.outbox.sent_bytes
    }

    /// The size at which the stream is being cut.
    pub fn datagram_bytes(&self) -> usize {
        self.size.proven_bytes
    }

    /// The totals of bytes acknowledged, and of time spent waiting for more than a short message's worth.
    pub fn progress(&self, now: u64) -> (u64, u64) {
        (self.delivered_bytes, self.busy_ns + self.busy_since.map_or(0, |since| now.saturating_sub(since)))
    }

    fn count_busy_time(&mut self, now: u64) {
        self.busy_ns = self.progress(now).1;
        self.busy_since = (self.outbox.sent_bytes > BUSY_BYTES).then_some(now);
    }

    /// How many datagrams have been sent again.
    pub fn repeats(&self) -> u64 {
        self.repeats
    }

    /// Whether the peer has stopped answering. It may be cut off, dead or only busy.
    pub fn is_stalled(&self, now: u64) -> bool {
        self.unanswered_pings >= STALL_PINGS
            && self.waiting_since.is_some_and(|since| now >= since + STALL_NS)
    }

    /// Why the pipe is of no more use, if so.
    pub fn ended(&self) -> Option<Ended> {
        if self.closed {
            return Some(Ended::Closed);
        }
        (self.flight.worst_losses >= HOPELESS_LOSSES).then_some(Ended::TooNarrow(self.size.proven_bytes))
    }

    /// Takes in a run of datagrams of `stride` bytes that bear this pipe's token, and hands over whatever is now in
    /// order. Payloads that follow each other are first joined, over the headers between them.
    pub fn receive(
        &mut self,
        (run, stride): (&mut [u8], usize),
        now: u64,
        pool: &mut Pool,
        mut deliver: impl FnMut(&[u8]),
    ) {
        let mut joined = 0..0;
        for start in (0..run.len()).step_by(stride.max(1)) {
            let end = run.len().min(start + stride);
            if !self.take_datagram(&run[start..end], now, pool) {
                continue;
            }
            let payload = start + HEADER_BYTES..end;
            if joined.is_empty() {
                joined = payload;
            } else {
                run.copy_within(payload.clone(), joined.end);
                joined.end += payload.len();
            }
            while let Some(held) = self.inbox.take_early() {
                deliver(&run[std::mem::take(&mut joined)]);
                deliver(&held);
            }
        }
        deliver(&run[joined]);
    }

    /// Returns whether its payload is the next in the stream. One that makes no sense is ignored.
    fn take_datagram(&mut self, datagram: &[u8], now: u64, pool: &mut Pool) -> bool {
        let Some((header, payload)) = Header::split(datagram) else { return false };
        let serial = widen(header.serial, self.report_serial);
        match header.kind & kind::MASK {
            kind::DATA if self.take_report(header, serial, &[], now, pool) => {
                return self.inbox.accept(header, serial, payload, now);
            }
            kind::PING if self.take_report(header, serial, payload, now, pool) => {
                self.inbox.owe_answer(serial, now, now);
            }
            kind::ACK => drop(self.take_report(header, serial, payload, now, pool)),
            kind::SIZE_PROBE => self.size_to_confirm = self.size_to_confirm.max(Some(datagram.len())),
            kind::SIZE_SEEN => self.size.seen(header.number.get() as usize),
            kind::CLOSE => self.closed = true,
            _ => {}
        }
        false
    }

    /// Learns what the peer has received. Returns false if it claims what was never sent.
    fn take_report(
        &mut self,
        header: &Header,
        serial: u64,
        bitmap: &[u8],
        now: u64,
        pool: &mut Pool,
    ) -> bool {
        let ack = widen(header.ack, self.outbox.first);
        let echo = widen(header.echo, self.serial);
        if ack > self.outbox.unsent || echo > self.serial || bitmap.len() > WINDOW_DATAGRAMS / 8 {
            return false;
        }
        let mut answered = ack > self.outbox.first;
        if answered {
            self.delivered_bytes += self.outbox.release(ack, pool) as u64;
            self.count_busy_time(now);
        }
        if header.kind & FLAG_DUPLICATE != 0 {
            self.flight.saw_reordering(self.congestion.rtt.smooth_ns);
        }
        if header.kind & FLAG_PARTIAL == 0 && serial > self.report_serial {
            self.report_serial = serial;
            self.flight.reported(ack, bitmap);
            if echo > self.flight.echo {
                self.take_echo(echo, u64::from(header.delay_us.get()) * 1000, now);
                answered = true;
            }
        }
        // Hearing the peer is not enough: the path may be cut in one direction only.
        if answered {
            self.flight.settle(now, self.serial, &mut self.outbox, &mut self.congestion);
            self.unanswered_pings = 0;
            self.waiting_since = None;
            self.ping_at = now + self.terms.keepalive_ns;
            if self.outbox.sent_bytes > 0 {
                self.start_waiting(now);
            }
        }
        true
    }

    fn take_echo(&mut self, echo: u64, delay_ns: u64, now: u64) {
        let (ping_serial, ping_sent_at) = self.last_ping;
        let sent_at = if echo == ping_serial { Some(ping_sent_at) } else { self.flight.sent_at(echo) };
        let rtt_ns = sent_at.map(|sent_at| now.saturating_sub(sent_at));
        if let Some(rtt_ns) = rtt_ns.filter(|&rtt_ns| rtt_ns > delay_ns) {
            self.congestion.measured(rtt_ns - delay_ns, now);
        }
        self.flight.echoed(echo, rtt_ns.unwrap_or(self.congestion.rtt.smooth_ns));
    }

    fn start_waiting(&mut self, now: u64) {
        if self.waiting_since.is_none() {
            self.waiting_since = Some(now);
            self.ping_at = now + self.congestion.rtt.patience_ns();
        }
    }

    /// When [`Pipe::transmit`] next has something to do, which may be in the past.
    pub fn deadline(&self) -> u64 {
        let data_at =
            (self.may_send_new() || self.flight.has_lost()) && self.congestion.room(self.flight.bytes) > 0;
        let times = [
            data_at.then(|| self.congestion.send_at()),
            self.size_to_confirm.map(|_| 0),
            self.inbox.ack_at,
            self.flight.loss_at(),
            self.size.probe_at(),
        ];
        times.into_iter().flatten().fold(self.ping_at, u64::min).max(self.blocked_until)
    }

    /// Makes a delayed acknowledgement due now, for an owner that is about to sleep or leave.
    pub fn hurry(&mut self) {
        self.inbox.ack_at = self.inbox.ack_at.map(|_| 0);
    }

    /// Sends whatever is due.
    pub fn transmit(&mut self, now: u64, wire: &mut impl Wire) {
        self.flight.settle(now, self.serial, &mut self.outbox, &mut self.congestion);
        let all_sent = self.send_data(now, wire, false) && self.send_report(now, wire);
        self.blocked_until = if all_sent { 0 } else { now + BLOCKED_RETRY_NS };
        if let Some(bytes) = self.size_to_confirm.take() {
            let header = Header { number: (bytes as u32).into(), ..self.header(kind::SIZE_SEEN) };
            wire.send(header.as_bytes(), HEADER_BYTES);
        }
        if self.size.probe_at().is_some_and(|at| now >= at) {
            for bytes in self.size.start_round(now) {
                let mut probe = vec![0; bytes];
                probe[..HEADER_BYTES].copy_from_slice(self.header(kind::SIZE_PROBE).as_bytes());
                wire.probe(&probe);
            }
        }
    }

    /// Tells the peer, once, that this end is going. Unacknowledged bytes may never arrive.
    pub fn close(&mut self, now: u64, wire: &mut impl Wire) {
        // The last bytes hold the answer that the peer's own close waits for, and get no later turn.
        if self.outbox.unsent_bytes <= MIN_DATAGRAM_BYTES {
            self.send_data(now, wire, true);
        }
        wire.send(self.header(kind::CLOSE).as_bytes(), HEADER_BYTES);
    }

    fn header(&self, kind: u8) -> Header {
        Header { version: VERSION, kind, token: self.terms.token.into(), ..Header::default() }
    }

    fn may_send_new(&self) -> bool {
        self.outbox.unsent < self.outbox.sendable_end()
            && self.outbox.sent_bytes + MAX_DATAGRAM_BYTES <= WINDOW_BYTES
    }

    fn send_data(&mut self, now: u64, wire: &mut impl Wire, is_last: bool) -> bool {
        loop {
            let room = if is_last { usize::MAX } else { self.congestion.room(self.flight.bytes) };
            if room == 0 || (now < self.congestion.send_at() && !is_last) {
                return true;
            }
            let lost = self.flight.next_lost(&self.outbox, wire.max_run());
            let (start, end) = match lost {
                Some(range) => range,
                None if self.may_send_new() => (
                    self.outbox.unsent,
                    self.outbox.sendable_end().min(self.outbox.unsent + wire.max_run() as u64),
                ),
                None => return true,
            };
            let mut header = self.header(kind::DATA);
            self.inbox.stamp(&mut header, now, false);
            let stride = self.outbox.len_of(start);
            let run = self.outbox.run(start, end, room.min(self.congestion.burst_bytes()));
            let (bytes, count) = (run.len(), run.len().div_ceil(stride));
            let is_urgent = self.unurged_bytes + bytes >= self.congestion.answer_bytes();
            for (index, datagram) in (0..).zip(run.chunks_mut(stride)) {
                if is_urgent && index + 1 == count as u64 {
                    header.kind |= FLAG_URGENT;
                }
                header.number.set((start + index) as u32);
                header.serial.set((self.serial + 1 + index) as u32);
                datagram[..HEADER_BYTES].copy_from_slice(header.as_bytes());
            }
            if !wire.send(run, stride) {
                self.congestion.refused(self.serial);
                // A wire that never has room is as silent as one that loses everything.
                self.start_waiting(now);
                self.send_report(now, wire);
                return false;
            }
            for (number, datagram) in (start..).zip(run.chunks(stride)) {
                self.serial += 1;
                self.flight.sent(self.serial, number, datagram.len(), now);
            }
            self.unurged_bytes = if is_urgent { 0 } else { self.unurged_bytes + bytes };
            if lost.is_some() {
                self.flight.repeated(count);
                self.repeats += count as u64;
                if weftline_trace::is_on() {
                    let values = [crate::LinkId::UDP.index() as u64, bytes as u64];
                    weftline_trace::hook::record_moment(weftline_trace::Op::Retransmit, values);
                }
            } else {
                self.outbox.unsent += count as u64;
                self.outbox.unsent_bytes -= bytes;
                self.outbox.sent_bytes += bytes;
                self.count_busy_time(now);
            }
            self.congestion.sent(bytes, self.flight.bytes, now);
            self.inbox.answered(false);
            self.start_waiting(now);
        }
    }

    /// Doubles, since a silent peer may have more to read than it can. But one ping falls on the moment of a stall,
    /// and the later ones notice its end.
    fn ping_pause_ns(&self, waited_ns: u64) -> u64 {
        // With nothing to deliver there is no hurry.
        let least_ns = if self.backlog_bytes() == 0 { STALL_NS >> (STALL_PINGS - 2) } else { 0 };
        let most_ns = if waited_ns < STALL_NS { STALL_NS - waited_ns } else { MAX_PING_PAUSE_NS };
        waited_ns.max(least_ns).min(most_ns).max(self.congestion.rtt.patience_ns())
    }

    /// Sends an acknowledgement or a ping, if either is due.
    fn send_report(&mut self, now: u64, wire: &mut impl Wire) -> bool {
        let ping = now >= self.ping_at;
        if !ping && self.inbox.ack_at.is_none_or(|at| now < at) {
            return true;
        }
        self.serial += 1;
        let mut header = self.header(if ping { kind::PING } else { kind::ACK });
        header.serial.set(self.serial as u32);
        self.inbox.stamp(&mut header, now, true);
        let mut datagram = [0; HEADER_BYTES + WINDOW_DATAGRAMS / 8];
        datagram[..HEADER_BYTES].copy_from_slice(header.as_bytes());
        let len = HEADER_BYTES + self.inbox.list_early(&mut datagram[HEADER_BYTES..]);
        if ping {
            let waited_ns = now.saturating_sub(*self.waiting_since.get_or_insert(now));
            self.ping_at = now + self.ping_pause_ns(waited_ns);
            self.last_ping = (self.serial, now);
            self.unanswered_pings += 1;
        }
        let sent = wire.send(&datagram[..len], len);
        if sent {
            self.inbox.answered(true);
        }
        sent
    }
}
