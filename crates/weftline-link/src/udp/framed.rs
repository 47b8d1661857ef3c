//! Frames and bulk over a [`Pipe`]: all of a udp path that needs no socket.

use super::pipe::{Pipe, Pool, Terms, Wire};
use crate::meter::Meter;
use crate::records::Rejected;
use crate::stream::{self, BULK_HEAD_BYTES, Decoder, MAX_FRAME_BYTES};
use crate::{Chunk, Head, Pace, PathEvent, PathId, PathInfo, Sink, Span};

/// Bulk is taken while less than this waits for the congestion window. So up to two offloaded runs wait.
const BULK_QUEUE_BYTES: usize = 64 << 10;
/// Frames may queue further, so that bulk never shuts them out.
const FRAME_QUEUE_BYTES: usize = 3 * BULK_QUEUE_BYTES;
/// A path that has never been answered gives up after this long: something filters UDP.
const FIRST_ANSWER_NS: u64 = 3_000_000_000;
/// How long a closed path goes on delivering what it has taken, as the kernel does for TCP.
const LINGER_NS: u64 = 200_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Unanswered {
        since: u64,
    },
    Up,
    Stalled,
    /// Its user has closed it, and hears no more of it.
    Lingering {
        until: u64,
    },
    Down,
}

/// One end of a udp path.
pub struct FramedPipe {
    /// The stream beneath.
    pub pipe: Pipe,
    path: PathId,
    /// Handed over with `Up`.
    info: Option<PathInfo>,
    state: State,
    has_rejected: bool,
    decoder: Decoder,
    /// The start of a frame whose end has not come.
    partial: Vec<u8>,
    head: Vec<u8>,
    meter: Meter,
}

impl FramedPipe {
    /// Opens one end. It comes up when the first datagram arrives.
    pub fn new(path: PathId, info: PathInfo, terms: Terms, now: u64) -> Self {
        Self {
            pipe: Pipe::new(terms, now),
            path,
            info: Some(info),
            state: State::Unanswered { since: now },
            has_rejected: false,
            decoder: Decoder::default(),
            partial: Vec::new(),
            head: Vec::new(),
            meter: Meter::default(),
        }
    }

    /// Whether it has reported [`PathEvent::Down`], or has finished lingering.
    pub fn is_down(&self) -> bool {
        self.state == State::Down
    }

    /// Reports datagrams that have failed their integrity check. Returns false if it is too early or too late for news.
    pub fn report_rejected(&mut self, count: u64, sink: &mut dyn Sink) -> bool {
        let is_heard = matches!(self.state, State::Up | State::Stalled);
        if is_heard {
            sink.event(self.path, PathEvent::Rejected(count));
        }
        self.has_rejected = true;
        is_heard
    }

    /// Goes on sending in silence, if a peer that answers has yet to get some bytes. Returns whether so.
    pub fn linger(&mut self, now: u64) -> bool {
        let lingers = self.state == State::Up && self.pipe.backlog_bytes() > 0;
        if lingers {
            self.state = State::Lingering { until: now + LINGER_NS };
        }
        lingers
    }

    /// Queues a frame, if there is room.
    pub fn send(&mut self, head: Head<'_>, payload: Span<'_>, pool: &mut Pool) -> bool {
        if self.is_down() || self.pipe.unsent_bytes() >= FRAME_QUEUE_BYTES {
            return false;
        }
        self.queue(head, payload, pool);
        true
    }

    /// Queues a frame, room or not.
    pub fn queue(&mut self, head: Head<'_>, payload: Span<'_>, pool: &mut Pool) {
        self.head.clear();
        stream::encode_head(head, payload.len(), &mut self.head);
        self.pipe.write(self.head[..].into(), pool);
        self.pipe.write(payload, pool);
    }

    /// See [`crate::Link::bulk_room`].
    pub fn bulk_room(&self) -> usize {
        let is_full = self.is_down() || self.pipe.unsent_bytes() >= BULK_QUEUE_BYTES;
        if is_full { 0 } else { self.pipe.room_in_run(BULK_HEAD_BYTES) }
    }

    /// See [`crate::Link::pace`].
    pub fn pace(&mut self, now: u64) -> Pace {
        let (delivered_bytes, busy_ns) = self.pipe.progress(now);
        self.meter.look(delivered_bytes, busy_ns, self.pipe.backlog_bytes())
    }

    /// Queues bulk bytes.
    pub fn send_bulk(&mut self, chunk: Chunk, parts: &[Span<'_>], pool: &mut Pool) {
        self.head.clear();
        stream::encode_bulk_head(chunk, parts.iter().map(|part| part.len()).sum(), &mut self.head);
        self.pipe.write(self.head[..].into(), pool);
        for part in parts {
            self.pipe.write(*part, pool);
        }
    }

    /// See [`Pipe::receive`].
    pub fn receive(&mut self, run: (&mut [u8], usize), now: u64, pool: &mut Pool, sink: &mut dyn Sink) {
        if self.is_down() {
            return;
        }
        if let State::Lingering { .. } = self.state {
            return self.pipe.receive(run, now, pool, |_| {});
        }
        if let Some(info) = self.info.take() {
            self.state = State::Up;
            sink.event(self.path, PathEvent::Up(info));
        }
        let mut outcome = Ok(());
        let Self { pipe, decoder, partial, path, .. } = self;
        pipe.receive(run, now, pool, |bytes| {
            if outcome.is_ok() && !bytes.is_empty() {
                outcome = decode(decoder, partial, *path, bytes, sink);
            }
        });
        if let Err(error) = outcome {
            self.fail(error.to_string(), sink);
        }
    }

    /// Sends what is due, and reports any change of health.
    pub fn service(&mut self, now: u64, wire: &mut impl Wire, sink: &mut dyn Sink) {
        if let Some(ended) = self.pipe.ended() {
            self.fail(ended.to_string(), sink);
        }
        if self.is_down() {
            return;
        }
        self.pipe.transmit(now, wire);
        let (state, event) = match (self.state, self.pipe.is_stalled(now)) {
            (State::Unanswered { since }, true) if now > since + FIRST_ANSWER_NS => {
                let reason = if self.has_rejected {
                    Rejected::Here.to_string()
                } else {
                    "no datagram came from the peer; does a firewall block UDP?".into()
                };
                return self.fail(reason, sink);
            }
            (State::Lingering { until }, _) if now >= until || self.pipe.backlog_bytes() == 0 => {
                return self.state = State::Down;
            }
            (State::Up, true) => (State::Stalled, PathEvent::Stalled),
            (State::Stalled, false) => (State::Up, PathEvent::Healed),
            _ => return,
        };
        self.state = state;
        sink.event(self.path, event);
    }

    /// Ends the path, unless it has ended.
    pub fn fail(&mut self, reason: String, sink: &mut dyn Sink) {
        if !matches!(std::mem::replace(&mut self.state, State::Down), State::Down | State::Lingering { .. }) {
            sink.event(self.path, PathEvent::Down(reason));
        }
    }
}

/// Delivers from `bytes` in place, and copies only a frame that straddles two runs.
fn decode(
    decoder: &mut Decoder,
    partial: &mut Vec<u8>,
    path: PathId,
    mut bytes: &[u8],
    sink: &mut dyn Sink,
) -> Result<(), stream::Malformed> {
    if !partial.is_empty() {
        let held = partial.len();
        partial.extend_from_slice(&bytes[..bytes.len().min(MAX_FRAME_BYTES)]);
        let (used, _) = decoder.feed(path, partial, sink)?;
        if used == 0 {
            return Ok(());
        }
        bytes = &bytes[used - held..];
        partial.clear();
    }
    // The run's buffer is about to be reused, so a request to pause cannot be honoured.
    loop {
        let (used, _) = decoder.feed(path, bytes, sink)?;
        if used == 0 {
            partial.extend_from_slice(bytes);
            return Ok(());
        }
        bytes = &bytes[used..];
    }
}
