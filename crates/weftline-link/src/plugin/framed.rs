//! Frames and bulk over a plug-in's stream of bytes.

use std::io;

use super::calls::Pipe;
use crate::stream::{self, Decoder};
use crate::{Chunk, Flow, Head, Interest, PathId, Sink, Span, Watched};

const INBOX_BYTES: usize = 32 << 10;
/// With this much waiting for the plug-in, the path is full. It is also the longest piece of bulk.
const FULL_BYTES: usize = 128 << 10;
/// So that a stream leaves time for other peers, and for the caller.
const READS_PER_POLL: usize = 8;

pub struct Framed {
    pipe: Watched<Pipe>,
    /// What the plug-in has yet to take.
    outbox: Vec<u8>,
    inbox: Box<[u8]>,
    /// The bytes of the inbox that are not yet delivered.
    start: usize,
    end: usize,
    decoder: Decoder,
    /// Why it can send no more. What has come is delivered first.
    pub fault: Option<io::Error>,
}

impl Framed {
    pub fn new(pipe: Watched<Pipe>) -> Self {
        let (inbox, decoder) = (vec![0; INBOX_BYTES].into(), Decoder::default());
        Self { pipe, outbox: Vec::new(), inbox, start: 0, end: 0, decoder, fault: None }
    }

    pub fn send(&mut self, head: Head<'_>, payload: Span<'_>, more: bool) -> bool {
        let fits = self.bulk_room() > 0;
        if fits {
            stream::encode(head, payload, &mut self.outbox);
        }
        if !(fits && more) {
            self.flush();
        }
        fits
    }

    pub fn bulk_room(&self) -> usize {
        if self.fault.is_none() && self.outbox.len() < FULL_BYTES { FULL_BYTES } else { 0 }
    }

    /// Copies only what the plug-in does not take at once.
    pub fn send_bulk(&mut self, chunk: Chunk, parts: &[Span<'_>]) {
        stream::encode_bulk_head(chunk, parts.iter().map(|part| part.len()).sum(), &mut self.outbox);
        self.flush();
        for &part in parts.iter().filter(|part| !part.is_empty()) {
            let taken = if self.outbox.is_empty() { offer(&self.pipe, part, &mut self.fault) } else { 0 };
            part.skip(taken).append_to(&mut self.outbox);
        }
    }

    /// Returns whether anything went.
    pub fn flush(&mut self) -> bool {
        let taken = offer(&self.pipe, self.outbox[..].into(), &mut self.fault);
        self.outbox.drain(..taken);
        taken > 0
    }

    pub fn arm(&mut self) {
        let armed = self.pipe.arm(!self.outbox.is_empty());
        if let Err(error) = armed.and_then(|interest| self.pipe.set_interest(interest)) {
            self.fault.get_or_insert(error);
        }
    }

    /// Room is mostly there, and would keep the descriptor ready.
    pub fn disarm(&mut self) {
        if let Err(error) = self.pipe.set_interest(Interest::Read) {
            self.fault.get_or_insert(error);
        }
    }

    /// Delivers what has come, and returns whether anything had.
    pub fn deliver(&mut self, path: PathId, sink: &mut dyn Sink) -> io::Result<bool> {
        let mut moved = false;
        for _ in 0..READS_PER_POLL {
            let unread = &self.inbox[self.start..self.end];
            let (used, flow) = self.decoder.feed(path, unread, sink).map_err(io::Error::other)?;
            self.start += used;
            moved |= used > 0;
            if flow == Flow::Pause
                || (used > 0 && self.decoder.bulk_ahead().is_none() && self.end < INBOX_BYTES)
            {
                return Ok(true);
            }
            match self.read(path, sink)? {
                None => return if moved { Ok(true) } else { self.fault.take().map_or(Ok(false), Err) },
                Some(Flow::Pause) => return Ok(true),
                Some(Flow::Continue) => moved = true,
            }
        }
        Ok(true)
    }

    /// One call of the plug-in, straight to where the bytes belong if that is known. `None` if none came.
    fn read(&mut self, path: PathId, sink: &mut dyn Sink) -> io::Result<Option<Flow>> {
        self.inbox.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        let mut result = Ok(0);
        let landed = self.decoder.bulk_ahead().and_then(|(chunk, left)| {
            sink.land(path, chunk, left, &mut |parts| {
                let mut total = 0;
                for &part in parts.iter().filter(|part| !part.is_empty()) {
                    match self.pipe.receive(part) {
                        Ok(len) if len == part.len() => total += len,
                        Ok(len) => {
                            total += len;
                            break;
                        }
                        Err(error) => {
                            result = Err(error);
                            return total;
                        }
                    }
                }
                result = Ok(total);
                total
            })
        });
        let len = if landed.is_some() {
            result.inspect(|&len| self.decoder.bulk_arrived(len))?
        } else {
            self.pipe.receive((&mut self.inbox[self.end..]).into()).inspect(|len| self.end += len)?
        };
        Ok((len > 0).then(|| landed.unwrap_or(Flow::Continue)))
    }
}

/// Gives the plug-in as much of `bytes` as it takes, and returns how much that was.
fn offer(pipe: &Pipe, bytes: Span<'_>, fault: &mut Option<io::Error>) -> usize {
    let mut taken = 0;
    while taken < bytes.len() && fault.is_none() {
        match pipe.send(bytes.skip(taken)) {
            Ok(0) => break,
            Ok(len) => taken += len,
            Err(error) => *fault = Some(error),
        }
    }
    taken
}
