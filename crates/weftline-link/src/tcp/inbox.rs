//! A connection's way in: frames through a buffer, and bulk straight to where it belongs unless it is sealed.

use std::io;

use weftline_sys::memory::is_bad_address;
use weftline_sys::net::Socket;

use super::socket;
use crate::records::{self, MAX_RECORD_BYTES, Reader, Tally};
use crate::stream::{Decoder, MAX_FRAME_BYTES};
use crate::{Flow, PathId, Sink};

/// A buffer starts small and grows whenever a read fills it, so quiet peers cost little.
const FIRST_BYTES: usize = 2 * MAX_FRAME_BYTES;
const MOST_BYTES: usize = 160 << 10;
const _: () = assert!(MOST_BYTES > MAX_RECORD_BYTES);
/// A read that ends some bulk takes this much more: enough for the frames before the next. If nothing has come
/// yet we are ahead of the sender, and have the time to copy the start of that.
const BYTES_BEFORE_BULK: usize = 512;
/// So that a stream leaves time for other peers, and for the caller.
const READS_PER_POLL: usize = 8;
const BYTES_PER_POLL: usize = 2 << 20;

#[derive(Default)]
pub(super) struct Inbox {
    bytes: Vec<u8>,
    /// The bytes that are not yet delivered.
    start: usize,
    end: usize,
    records: Option<Box<Reader>>,
    decoder: Decoder,
    /// The sink paused, so whole frames may be waiting here, unknown to `epoll`.
    pub paused: bool,
    /// The last delivery ended with a pause, whether or not anything was left.
    pub ended_in_pause: bool,
}

impl Inbox {
    pub fn new(records: Option<Box<Reader>>) -> Self {
        Self { records, ..Self::default() }
    }

    pub fn tally(&self) -> Tally {
        self.records.as_ref().map(|records| records.tally).unwrap_or_default()
    }

    /// Delivers what has come, and returns whether anything had.
    pub fn deliver<S: Sink + ?Sized>(
        &mut self,
        socket: &Socket,
        path: PathId,
        sink: &mut S,
    ) -> io::Result<bool> {
        let (was_paused, mut total) = (self.paused, 0);
        self.ended_in_pause = false;
        if was_paused && self.decode(path, sink)? == Flow::Pause {
            return Ok(true);
        }
        for _ in 0..READS_PER_POLL {
            let (read, more_likely, flow) = self.read(socket, path, sink)?;
            total += read;
            self.note(flow);
            let goes_on = more_likely && total < BYTES_PER_POLL;
            if read == 0 || flow == Flow::Pause || self.decode(path, sink)? == Flow::Pause || !goes_on {
                break;
            }
        }
        Ok(was_paused || total > 0)
    }

    fn decode<S: Sink + ?Sized>(&mut self, path: PathId, sink: &mut S) -> io::Result<Flow> {
        let bytes = &mut self.bytes[self.start..self.end];
        let (used, flow) = records::feed(self.records.as_deref_mut(), &mut self.decoder, path, bytes, sink)?;
        self.start += used;
        self.note(flow);
        Ok(flow)
    }

    fn note(&mut self, flow: Flow) {
        self.ended_in_pause = flow == Flow::Pause;
        self.paused = self.ended_in_pause && self.start < self.end;
    }

    /// One system call. Returns how much came, whether it filled all that was offered, and what the
    /// sink said if some went straight to it.
    fn read<S: Sink + ?Sized>(
        &mut self,
        socket: &Socket,
        path: PathId,
        sink: &mut S,
    ) -> io::Result<(usize, bool, Flow)> {
        if self.start > 0 || self.end == self.bytes.len() {
            self.make_room();
        }
        if let Some((chunk, left)) = self.decoder.bulk_ahead().filter(|_| self.records.is_none()) {
            let (mut result, mut landed, mut offered) = (Ok(0), 0, 0);
            let flow = sink.land(path, chunk, left, &mut |parts| {
                let room: usize = parts.iter().map(|part| part.len()).sum();
                let tail = if room == left { BYTES_BEFORE_BULK } else { 0 };
                result = socket::read(socket, parts, &mut self.bytes[..tail]);
                (landed, offered) = (room.min(*result.as_ref().unwrap_or(&0)), room + tail);
                landed
            });
            // If the kernel cannot write there, our own copy faults, as on any other link.
            if let Some(flow) = flow.filter(|_| !result.as_ref().is_err_and(is_bad_address)) {
                let read = result?;
                self.decoder.bulk_arrived(landed);
                self.end = read - landed;
                return Ok((read, read == offered, flow));
            }
        }
        let offered = self.bytes.len() - self.end;
        let read = socket::read(socket, &[], &mut self.bytes[self.end..])?;
        self.end += read;
        Ok((read, read == offered, Flow::Continue))
    }

    /// Moves the part of a frame or record that is left to the front.
    fn make_room(&mut self) {
        let was_full = self.end == self.bytes.len();
        self.bytes.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        if was_full {
            self.bytes.resize((4 * self.bytes.len()).clamp(FIRST_BYTES, MOST_BYTES), 0);
        }
    }

    /// Frees the buffer of a connection that has gone quiet.
    pub fn shrink(&mut self) {
        if self.start == self.end {
            (self.bytes, self.start, self.end) = (Vec::new(), 0, 0);
        }
    }
}
